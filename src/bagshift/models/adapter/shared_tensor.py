"""Shares activations between views for any torch code, without tracing or modifying it.

The model is called once per view on a `SharedTensor`, which represents some rows of a tensor over
the whole bag. An operation in `OP_RULES` that treats each patch independently runs once on the
whole bag, is cached, and returns another `SharedTensor`. Any other operation receives the view's
rows as an ordinary tensor, so an unknown operation costs time and not correctness.
"""

from collections.abc import Callable
from functools import lru_cache
from types import EllipsisType, NoneType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor, nn

from bagshift.models.adapter.activation_cache import (
    ActivationCache,
    FullBagTensor,
    LazyRows,
    ViewCall,
)
from bagshift.models.adapter.op_rules import OP_RULES, SOFTMAX_OPS, OpRule, infer_patch_axis
from bagshift.models.linear import linear
from bagshift.selection.views import Rows

MAX_FUSED_QUERIES = 4
"""Up to this many weighted sums are faster one by one than after a copy of the view's rows."""
CHUNK_ROWS = 256
"""Longer weighted sums are split, which bounds their rounding error and lets threads share them."""
SCALAR_TYPES = {bool, int, float, str, NoneType, EllipsisType, torch.dtype, torch.device}

type Function = Callable[..., Any]


class SharedTensor(Tensor):
    lazy_rows: LazyRows

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rule, kwargs = OP_RULES.get(func), kwargs or {}
        if rule is None or kwargs.get("out") is not None:
            resolve = LazyRows.materialize
        elif rule.category == "metadata":
            resolve = LazyRows.get_metadata_tensor
        else:
            is_in_place = rule.is_in_place or kwargs.get("inplace", False)
            try:
                result = _run_cached(func, rule, args, kwargs, is_in_place)
            except RuntimeError, TypeError, IndexError, ValueError:
                result = None  # The uncached call below raises again if the model is at fault.
            if result is not None:
                return result
            resolve = LazyRows.materialize if is_in_place or rule.may_alias else LazyRows.read
        return func(*_unwrap(args, resolve), **_unwrap(kwargs, resolve))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reject compiled code, which skips `__torch_function__` and would read a placeholder."""
        if func.overloadpacket is torch.ops.aten.to and type(args[0]) is cls:  # From `as_tensor`.
            tensor = args[0].lazy_rows.get_metadata_tensor()
            if func(tensor, *args[1:], **kwargs or {}) is tensor:
                return args[0]
        raise NotImplementedError(f"{func} was called from compiled code")


def create_view_inputs(cache: ActivationCache, rows: Rows) -> list[Tensor]:
    """Return the tensors to call the model on, instead of `rows` of each of the cache's inputs."""
    call = ViewCall(cache, rows)
    return [_wrap(LazyRows(call, source)) for source in cache.inputs]


def _wrap(lazy_rows: LazyRows) -> Tensor:
    tensor = lazy_rows.placeholder.as_subclass(SharedTensor)
    tensor.lazy_rows = lazy_rows
    return tensor


def _unwrap(value: Any, resolve: Callable[[LazyRows], Tensor]) -> Any:
    """Return the arguments with each `SharedTensor` replaced by an ordinary tensor."""
    value_type = type(value)
    if value_type is SharedTensor:
        return resolve(value.lazy_rows)
    if value_type is tuple or value_type is list:
        return value_type([_unwrap(element, resolve) for element in value])
    if value_type is dict:
        return value and {name: _unwrap(element, resolve) for name, element in value.items()}
    return value


def _run_cached(func: Function, rule: OpRule, args: Any, kwargs: Any, is_in_place: bool) -> Any:
    """Return the operation's result from the cache, or None. Runs for every layer and view."""
    if rule.category == "dropout" and kwargs.get("training") is False:
        return args[0]
    if (
        rule.category == "matmul"
        and not kwargs
        and (sums := _fuse_weighted_sums(*args)) is not None
    ):
        return sums
    shared: list[LazyRows] = []
    unhashed: list[Tensor] = []
    parameters: list[Tensor] = []
    key: Any = (
        func,
        *kwargs,
        *_build_keys((*args, *kwargs.values()), shared, unhashed, parameters),
    )
    first, call, cache = shared[0], shared[0].call, shared[0].call.cache
    for operand in shared:
        if operand.materialized is not None or operand.call is not call:
            return None
    if torch.is_grad_enabled() != cache.is_differentiable:
        return None
    # Tensors with equal values may still have different gradients.
    if cache.is_differentiable and any(tensor.requires_grad for tensor in unhashed):
        return None
    if rule.category == "dropout":
        if not cache.is_differentiable:
            return None
        call.dropout_counts[key] = call.dropout_counts.get(key, 0) + 1
        key += (call.dropout_counts[key],)
    if (is_in_place or rule.may_alias) and type(args[0]) is not SharedTensor:
        return None
    if is_in_place and (first.base is not None or first.get_live_aliases()):
        return None
    if cache.hash_parameters:
        unhashed += parameters
    if rule.category in ("reshape", "slice"):
        is_cacheable = len(shared) == 1 and not unhashed
        return _run_aliasing_op(func, rule, args, kwargs, key) if is_cacheable else None

    key += (torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda"))
    if key in cache.mixing_keys:
        return None
    if unhashed or key not in cache.entries:
        axis = infer_patch_axis(rule, args, kwargs, _inspect_operand)
        if axis is None:
            cache.mixing_keys.add(key)
            # Some models mask their scores, which have one value per patch, before the softmax.
            is_masked = (
                func is Tensor.masked_fill and first.source.value.numel() == cache.patch_count
            )
            if (
                (func in SOFTMAX_OPS or is_masked)
                and call.is_full_bag
                and not cache.attention_scores
            ):
                cache.attention_scores = first.source
            return None
        key += tuple(map(_hash_tensor, unhashed))
    if key in cache.entries:
        cache.product_hit_count += rule.is_product
    elif call.admit_key(key):
        cache.entries[key] = _run_on_full_bag(func, args, kwargs, is_in_place, first, axis)
    else:
        return None
    result = cache.entries[key][0]
    if not is_in_place and result is not first.source:
        return _wrap(LazyRows(call, result))
    first.source = result
    return args[0]


def _run_on_full_bag(
    func: Function, args: Any, kwargs: Any, is_in_place: bool, first: LazyRows, axis: Any
) -> tuple[FullBagTensor, Any]:
    """Return a cache entry: the result, and the operands that must stay allocated."""
    args, kwargs = _unwrap((args, kwargs), lambda lazy_rows: lazy_rows.source.value)
    inputs = (args[0].clone(), *args[1:]) if is_in_place else args
    result = linear(*inputs) if func is F.linear and len(inputs) == 3 else func(*inputs, **kwargs)
    # A parameter's `data` may be replaced, so `detach` holds its storage too.
    operands = [
        (operand, operand.detach())
        for operand in (*args, *kwargs.values())
        if isinstance(operand, Tensor)
    ]
    if result is first.source.value:  # A conversion to the same dtype and device.
        return first.source, operands
    first.call.cache.free_bytes -= result.nbytes
    return FullBagTensor(result, axis), operands


def _run_aliasing_op(func: Function, rule: OpRule, args: Any, kwargs: Any, key: Any) -> Any:
    """Return the result of a reshape or slice, or None unless it preserves the patch axis."""
    base, other_args = args[0].lazy_rows, args[1:]
    call, cache, source = base.call, base.call.cache, base.source

    def derive(tensor: Tensor) -> Any:
        return func(tensor, *other_args, **kwargs)

    if rule.category == "reshape":
        # The arguments may contain the view's size, so the key is the resulting shape.
        placeholder = derive(base.placeholder)
        if (axis := _find_patch_axis(placeholder, base)) is None:
            return None
        key = (source, placeholder.shape[:axis], placeholder.shape[axis:][1:])
        if key not in cache.entries:
            value = source.value.reshape(*key[1], -1, *key[2])
            cache.free_bytes -= value.nbytes * (value.data_ptr() != source.value.data_ptr())
            cache.entries[key] = FullBagTensor(value, axis), ()
    elif key not in cache.entries:
        placeholder = derive(base.placeholder)
        chunks = [placeholder] if isinstance(placeholder, Tensor) else placeholder
        if not all(_find_patch_axis(chunk, base) for chunk in chunks):
            return None
        cache.entries[key] = (
            _to_full_bag_tensors(derive(source.value), placeholder, base),
            other_args,
        )
    result = cache.entries[key][0]
    if not isinstance(result, tuple):
        return result and _wrap(LazyRows(call, result, base, derive))
    return tuple(
        _wrap(LazyRows(call, chunk, base, lambda tensor, index=index: derive(tensor)[index]))
        for index, chunk in enumerate(result)
    )


def _to_full_bag_tensors(result: Any, placeholder: Any, base: LazyRows) -> Any:
    """Wrap a tensor or a tuple. Return None unless `result` and `placeholder` keep all rows."""
    if not isinstance(result, Tensor):
        chunks = tuple(
            _to_full_bag_tensors(*pair, base) for pair in zip(result, placeholder, strict=True)
        )
        return chunks if all(chunks) else None
    axis = _find_patch_axis(placeholder, base)
    has_all_rows = axis and result.shape[axis] == base.call.cache.patch_count
    return FullBagTensor(result, axis) if axis and has_all_rows else None


def _find_patch_axis(placeholder: Tensor, base: LazyRows) -> int | None:
    """Return the axis of `placeholder` that holds all rows of `base` in order, if there is one."""
    original, shape = base.placeholder, placeholder.shape
    if placeholder.data_ptr() != original.data_ptr() or placeholder.dtype != original.dtype:
        return None
    dims = [dim for dim, stride in enumerate(placeholder.stride()) if stride and shape[dim] != 1]
    has_all_rows = len(dims) == 1 and shape[dims[0]] == base.call.row_count and shape.numel()
    return dims[0] - len(shape) if has_all_rows else None


def _fuse_weighted_sums(left: Tensor, right: Tensor) -> Tensor | None:
    """Multiply ordinary weights and shared values along the patch axis, without a gather."""
    is_transposed = type(left) is SharedTensor
    weights, values = (right, left) if is_transposed else (left, right)
    if type(values) is not SharedTensor or type(weights) is not Tensor:
        return None
    lazy_rows, shape = values.lazy_rows, weights.shape
    call, source = lazy_rows.call, lazy_rows.source
    if lazy_rows.materialized is not None or source.axis != is_transposed - 2 or call.is_full_bag:
        return None
    matrix, query_count = source.matrix, weights.numel() // call.row_count
    inner_size = shape[-2] if is_transposed and len(shape) > 1 else shape[-1]
    if matrix is None or inner_size != call.row_count or shape[:-2].numel() != 1:
        return None
    if query_count > MAX_FUSED_QUERIES or weights.dtype != matrix.dtype:
        return None
    if torch.is_autocast_enabled("cpu") or torch.is_grad_enabled():
        return None
    flat_weights = (weights.mT if is_transposed and query_count > 1 else weights).reshape(-1)
    rows = call.rows.repeat(query_count) if query_count > 1 else call.rows
    offsets = _get_chunk_offsets(query_count, call.row_count)
    sums = torch.embedding_bag(matrix, rows, offsets, False, 0, False, flat_weights)[0]
    if len(offsets) > query_count:
        sums = sums.unflatten(0, (query_count, -1)).sum(1)
    if len(shape) == 1:
        return sums.view(*source.value.shape[:-2], -1)
    sums = sums.T.contiguous() if is_transposed else sums
    return sums.view(*[1] * (max(source.value.ndim, len(shape)) - 2), *sums.shape)


@lru_cache(64)
def _get_chunk_offsets(query_count: int, row_count: int) -> Tensor:
    """Return where each chunk starts, in `query_count` concatenated copies of a view."""
    starts = np.arange(query_count)[:, None] * row_count + np.arange(0, row_count, CHUNK_ROWS)
    return torch.from_numpy(starts.ravel())


def _build_keys(
    operands: Any, shared: list[LazyRows], unhashed: list[Tensor], parameters: list[Tensor]
) -> list[Any]:
    """Return a cache key for each operand, and append each tensor to the list for its type.

    The key of a parameter is its address and version counter. Keys do not distinguish the tensors
    in `unhashed`.
    """
    keys: list[Any] = []
    for operand in operands:
        operand_type = type(operand)
        if operand_type is SharedTensor:
            shared.append(operand.lazy_rows)
            keys.append(operand.lazy_rows.source)
        elif operand_type in SCALAR_TYPES or isinstance(operand, np.number):
            keys.append((operand_type, operand))
        elif operand_type is nn.Parameter and not operand.is_inference():
            parameters.append(operand)
            keys.append((id(operand), operand.data_ptr(), operand._version))
        elif (
            operand_type is Tensor
            and type(operand._base) is nn.Parameter
            and not operand.is_inference()
        ):
            parameters.append(operand)
            layout = operand.shape, operand.stride(), operand.dtype
            keys.append((operand.data_ptr(), operand._version, *layout))
        elif operand_type is Tensor or operand_type is nn.Parameter:
            unhashed.append(operand)
            keys.append(Tensor)
        elif operand_type in (tuple, list, torch.Size, slice):
            elements = (
                (operand.start, operand.stop, operand.step) if operand_type is slice else operand
            )
            keys.append((operand_type, *_build_keys(elements, shared, unhashed, parameters)))
        else:
            raise TypeError(f"An operand of type {operand_type.__name__} has no cache key.")
    return keys


def _hash_tensor(tensor: Tensor) -> Any:
    data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return xxhash.xxh3_128_digest(data.data), tensor.shape, tensor.dtype, tensor.device


def _inspect_operand(tensor: Tensor) -> tuple[torch.Size, int | None]:
    if isinstance(tensor, SharedTensor):
        return tensor.lazy_rows.placeholder.shape, tensor.lazy_rows.source.axis
    return tensor.shape, None
