"""The cache of one bag's per-patch activations, and each view's lazy slices of them."""

import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bagshift.selection.views import Rows

MIN_CAPACITY_BYTES = 256 << 20
CAPACITY_PER_FEATURE_BYTE = 4
"""A cache holds this multiple of the features' size, or `MIN_CAPACITY_BYTES` if that is more."""
MAX_INSERTING_CALLS = 3
"""How many calls may add entries. An entry that depends on the view is never used again."""


class FullBagTensor:
    """A read-only tensor over all patches of a bag. `axis` is its negative patch axis."""

    def __init__(self, value: Tensor, axis: int) -> None:
        self.value, self.axis = value, axis
        self._zeros = value.new_zeros(value.shape[axis])
        self._placeholder: tuple[int, Tensor] = 0, self._zeros

    def get_placeholder(self, row_count: int) -> Tensor:
        """Return zeros in the shape of `row_count` rows. Only the patch axis has a stride."""
        if self._placeholder[0] != row_count:
            shape, strides = list(self.value.shape), [0] * self.value.ndim
            shape[self.axis], strides[self.axis] = row_count, 1
            self._placeholder = row_count, self._zeros.as_strided(shape, strides)
        return self._placeholder[1]

    @cached_property
    def matrix(self) -> Tensor | None:
        """The value as (N, features), if it is such a contiguous float32 matrix on the CPU."""
        value = self.value.movedim(self.axis, 0)
        is_matrix = self.value.ndim > 1 and self.value.shape[:-2].numel() == 1
        is_supported = value.is_cpu and value.dtype == torch.float32 and value.is_contiguous()
        return value.flatten(1) if is_matrix and is_supported else None

    def gather(self, rows: Tensor) -> Tensor:
        """Return a copy of `rows`, with the memory layout that an uncached call would give."""
        value, rows = self.value, rows.to(self.value.device)
        if value.is_contiguous():
            return value.index_select(self.axis, rows)
        order = sorted(range(value.ndim), key=value.stride, reverse=True)
        selected = value.permute(order).index_select(order.index(self.axis % value.ndim), rows)
        return selected.permute([order.index(dim) for dim in range(value.ndim)])


class ActivationCache:
    """The results of per-patch operations on one whole bag.

    Args:
        inputs: the model's per-patch inputs, each (N, ...).
        hash_parameters: identify a parameter by its contents instead of its version counter,
            which a write through `.data` or NumPy does not increment.
        is_differentiable: cache the operations that run with gradients, instead of those without.
    """

    def __init__(
        self, inputs: list[Tensor], hash_parameters: bool = False, is_differentiable: bool = False
    ) -> None:
        self.inputs = [FullBagTensor(tensor, -tensor.ndim) for tensor in inputs]
        self.hash_parameters, self.is_differentiable = hash_parameters, is_differentiable
        self.patch_count = len(inputs[0])
        self.free_bytes = max(MIN_CAPACITY_BYTES, CAPACITY_PER_FEATURE_BYTE * inputs[0].nbytes)
        self.entries: dict[Any, tuple[Any, Any]] = {}
        """Each operation's result, and its operands, held so that no address is reused."""
        self.mixing_keys: set[Any] = set()
        """Keys of operations that mix patches."""
        self.missed_key_hashes: set[int] = set()
        self.inserting_call_count = 0
        self.product_hit_count = 0
        self.attention_scores: FullBagTensor | None = None
        """The first scores that the call on the whole bag normalised over the patches."""


class ViewCall:
    """One call of the model, on the view that has these `rows`."""

    def __init__(self, cache: ActivationCache, rows: Rows) -> None:
        self.cache, self.row_count, self.rows = cache, len(rows), torch.from_numpy(rows.copy())
        self.is_full_bag = len(rows) == cache.patch_count and bool((np.diff(rows) == 1).all())
        self.dropout_counts: dict[Any, int] = {}
        """How often each dropout has been applied to the same operand, each with its own mask."""
        self._is_inserting = False

    def admit_key(self, key: Any) -> bool:
        """Return whether to cache `key`. After the first call, a key must have missed before."""
        cache = self.cache
        if not self._is_inserting and cache.inserting_call_count < MAX_INSERTING_CALLS:
            is_first_call = not cache.inserting_call_count
            self._is_inserting = is_first_call or hash(key) in cache.missed_key_hashes
            cache.inserting_call_count += self._is_inserting
            cache.missed_key_hashes.add(hash(key))
        return self._is_inserting and cache.free_bytes > 0


class LazyRows:
    """A view's rows of a `FullBagTensor`, copied only when an uncached operation needs them.

    Args:
        call: the call that they belong to.
        source: the tensor over the whole bag.
        base: the rows whose memory these would share in an uncached call.
        derive: computes these rows from those of `base`.
    """

    def __init__(
        self, call: ViewCall, source: FullBagTensor, base: Any = None, derive: Any = None
    ) -> None:
        self.call, self.source = call, source
        self.placeholder = source.get_placeholder(call.row_count)
        self.materialized: Tensor | None = None
        self.base: LazyRows | None = base
        self.derive: Callable[[Tensor], Tensor] = derive
        self._aliases: list[weakref.ref[LazyRows]] = []
        if base is not None:
            base._aliases.append(weakref.ref(self))

    def read(self) -> Tensor:
        """Return the rows, for an operation that neither modifies nor aliases them."""
        if self.materialized is not None:
            return self.materialized
        return self.source.value if self.call.is_full_bag else self.source.gather(self.call.rows)

    def materialize(self) -> Tensor:
        """Return a writable copy. Aliases are materialized too, so that they see its writes."""
        if self.materialized is None and self.base is not None:
            self.base.materialize()
        elif self.materialized is None:
            # The first use may be under `no_grad`, and a later one may need the gradient.
            with torch.set_grad_enabled(self.call.cache.is_differentiable):
                self._set_materialized(self.source.gather(self.call.rows))
        assert self.materialized is not None
        return self.materialized

    def get_metadata_tensor(self) -> Tensor:
        """Return a tensor with the right shape, dtype and device, without copying rows."""
        return self.placeholder if self.materialized is None else self.materialized

    def get_live_aliases(self) -> list[LazyRows]:
        return [alias for reference in self._aliases if (alias := reference()) is not None]

    def _set_materialized(self, tensor: Tensor) -> None:
        self.materialized = tensor
        for alias in self.get_live_aliases():
            alias._set_materialized(alias.derive(tensor))
