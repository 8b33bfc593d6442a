"""Adapts any callable to `MILModel`: one call per view, with per-patch activations shared."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bagshift.core.errors import InputError
from bagshift.data.bag import UNITS, Bag
from bagshift.models.adapter import output_scale
from bagshift.models.adapter.attention import merge_heads
from bagshift.models.adapter.invoker import ModelInvoker
from bagshift.models.adapter.op_rules import count_multiplications
from bagshift.models.adapter.output_parsing import check_finite
from bagshift.models.adapter.signature import BagInputs, get_owner_module
from bagshift.models.base import MILModel, ModelMetadata, SharingFailed
from bagshift.models.eval_mode import overrides_train, use_eval_mode
from bagshift.models.pooling import promote_to_float32
from bagshift.selection.views import Rows, Views

REPEAT_TOLERANCE = 1e-5
"""The allowed difference between two plain calls."""
SHARING_TOLERANCE = 1e-4
"""The allowed difference between a shared and a plain call, which sum in different orders."""
VERIFICATION_INTERVAL = 8
"""One in this many calls of `pool` compares a random view with a plain call."""
CHEAP_VIEW_FRACTION, CHEAP_VIEW_SIZE = 0.25, 128
"""A view of this size is cheap if sharing leaves at most this fraction of its multiplications."""
MAX_PERTURBED_PATCHES = 256


def wrap_model(model: object, *, probabilities: bool | None = None) -> MILModel:
    """Return a `MILModel` unchanged, and wrap any other callable as one.

    Args:
        model: a torch module or a function, which takes one view's features as (N, D) or
            (1, N, D), and also its `coords` and `patch_size` if it has parameters of those names.
        probabilities: whether it returns probabilities or logits. The default is its attribute
            `returns_probabilities`. Without either, the outputs must be recognisable as logits.

    Raises:
        InputError: if `model` is not callable, or requires an argument that cannot be supplied.
    """
    if isinstance(model, MILModel):
        if probabilities is not None and isinstance(model, CallableModel):
            return model.copy_with(probabilities=probabilities)
        if probabilities:
            name = model.card.name or type(model).__name__
            raise InputError(f"{name} returns logits. Do not declare them as probabilities.")
        return model
    if not callable(model) or isinstance(model, type):
        raise InputError(
            f"A model is a function or a torch module's instance, not a {type(model).__name__}. "
            "Open a checkpoint with bagshift.load_model(path)."
        )
    if probabilities is None:
        probabilities = getattr(model, "returns_probabilities", None)
    return CallableModel(model, probabilities)


class CallableModel(MILModel[BagInputs]):
    """A user's module or function.

    `pool` raises `InputError` for outputs that are non-deterministic, that are per patch, or that
    are not on the declared scale.

    Args:
        function: maps one view's features to its outputs, as `wrap_model` describes.
        probabilities: whether those are probabilities or logits, if that is known.
        output: the index of the only output to return.
        task: `regression`, `survival` or `embedding`, if the outputs are not class scores.
    """

    has_cheap_pooling = False
    thread_safe = False

    def __init__(
        self,
        function: Callable[..., Any],
        probabilities: bool | None = None,
        output: int | None = None,
        task: str | None = None,
    ) -> None:
        super().__init__(None, None, probabilities=bool(probabilities))
        self.settings |= {} if output is None else {"output": output}
        self.card = ModelMetadata(name=getattr(function, "__name__", type(function).__name__))
        self.returns_probabilities, self._task = probabilities, task
        # The module is not a submodule, so `to` and `train` on this wrapper do not affect it.
        self._invoker = ModelInvoker(function, output, is_embedding=task == "embedding")
        signature, module = self._invoker.signature, get_owner_module(function)
        self.needs_coords = signature.find_parameter("coords") is not None
        unit = getattr(module or function, "coords_unit", None)
        if unit not in (None, *UNITS):
            raise InputError(f"A model's `coords_unit` is 'px' or 'um', not {unit!r}.")
        self.coords_unit = "px" if signature.uses_level0_pixels else unit
        self._plain_reason = self._sharing_failure = ""
        self._pool_count, self._product_hit_count = 0, 0
        self._verified_sizes = dict.fromkeys((True, False), (np.inf, 0))
        """The smallest and largest view verified so far, with and without sharing."""
        self._returns_logits = False
        if module is not None:
            if any(map(nn.parameter.is_lazy, chain(module.parameters(), module.buffers()))):
                raise InputError(
                    f"{self.card.name} has layers without weights. Load its checkpoint."
                )
            if any(hasattr(layer, "_orig_mod") for layer in module.modules()):
                self._plain_reason = "The model is compiled."

    @property
    def function(self) -> Callable[..., Any]:
        return self._invoker.function

    @property
    def keywords(self) -> dict[str, Any]:
        """The constructor's arguments, other than `function`."""
        return {
            "probabilities": self.returns_probabilities,
            "output": self._invoker.output,
            "task": self._task,
        }

    def copy_with(self, **changes: Any) -> CallableModel:
        """Return a wrapper of the same function, with `changes` to the constructor's keywords."""
        model = CallableModel(self.function, **self.keywords | changes)
        model.card, model._plain_reason = self.card, self._plain_reason
        model._invoker.device = self._invoker.device
        return model.train(self.training)

    def for_task(self, task: str) -> CallableModel:
        return self.copy_with(task=task)

    def to_device(self, device: torch.device, explicit: bool = False) -> CallableModel:
        if not explicit or device == self._invoker.device:
            return self
        model = self.copy_with()
        model._invoker.move_to(device)
        return model

    def without_sharing(self, reason: str) -> CallableModel:
        model = self.copy_with()
        model._plain_reason = self._plain_reason or reason
        return model

    def confirm_sharing(self) -> None:
        if self._sharing_failure:
            raise SharingFailed(self._sharing_failure)

    def execution(self) -> dict[str, str]:
        if self._product_hit_count and not self._plain_reason:
            reason = "Per-patch operations ran once per slide, and matched sampled plain calls."
            return {"way": "shared", "why": reason}
        return {"way": "plain", "why": self._plain_reason or "No two views had work to share."}

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return the wrapped module's state in eval mode. Empty for a function."""
        module = get_owner_module(self.function)
        if module is None:
            return {}
        if not overrides_train(module):
            return module.state_dict(*args, **kwargs)
        with use_eval_mode(module):
            state = module.state_dict(*args, **kwargs)
            tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
            state.update({name: tensor.clone() for name, tensor in tensors.items()})
        return state

    def get_fingerprint_attributes(self) -> dict[str, Any]:
        attributes = super().get_fingerprint_attributes()
        del attributes["returns_probabilities"]  # `settings` has it, with None as False.
        public = {name: value for name, value in attributes.items() if not name.startswith("_")}
        return public | {"function": self.function}

    def encode(self, features: Tensor, coords: Tensor | None = None) -> BagInputs:
        if not self.needs_coords:
            return BagInputs(features)
        if coords is None:
            raise InputError(
                f"{self.card.name} takes coordinates, but this bag has none. Use feature files "
                "that hold them, or wrap the model in a function of the features alone."
            )
        return BagInputs(features, torch.as_tensor(coords))

    def encode_bag(self, bag: Bag, rows: Rows | None = None) -> BagInputs:
        return replace(super().encode_bag(bag, rows), bag=bag, rows=rows)

    def count_outputs(self, bag: Bag) -> int:
        with self._invoker.prepare_calls(self.card.name, self.encode_bag(bag), np.arange(len(bag))):
            return self._invoker.output_count if self._invoker.output is None else 1

    def attention(self, state: BagInputs) -> Tensor | None:
        """Return the attention that the model returns, or else the input of its softmax."""
        invoker, rows = self._invoker, np.arange(len(state.features))
        if invoker.attention_output:
            if state.attention is None:
                self.pool(state, Views.from_rows([rows]))
            return state.attention
        if not (self._plain_reason or invoker.get_activation_cache(state)):
            with invoker.prepare_calls(self.card.name, state, rows):
                self._pool_shared(state, [rows], verified={0})
        cache = invoker.get_activation_cache(state)
        scores = cache and not self._sharing_failure and cache.attention_scores
        return merge_heads(scores.value, scores.axis) if scores else state.attention

    def pool(self, state: BagInputs, views: Views) -> Tensor:
        # Largest view first: the first shared call computes the whole bag in any case.
        order, view_rows = np.argsort(-views.sizes, kind="stable"), list(views)
        sorted_views = [view_rows[index] for index in order]
        with self._invoker.prepare_calls(self.card.name, state, sorted_views[0]):
            has_cache = self._invoker.get_activation_cache(state) is not None
            use_sharing = not self._plain_reason and (len(views) > 1 or has_cache)
            verified = self._select_views_to_verify(sorted_views, use_sharing)
            results = self._pool_shared(state, sorted_views, verified) if use_sharing else None
            if results is None:
                results = [self._invoker.call_plain(state, rows) for rows in sorted_views]
                for index in verified:
                    self._check_deterministic(state, sorted_views[index], results[index])
            outputs = torch.stack([results[index] for index in np.argsort(order)])
            check_finite(outputs, self.card.name)
            self._check_scale(state, sorted_views[0], outputs)
        return promote_to_float32(outputs).to(state.features.device)

    def has_cheap_views(self, state: BagInputs) -> bool:
        rows, invoker = np.arange(min(CHEAP_VIEW_SIZE, len(state.features))), self._invoker
        if self._plain_reason or len(rows) < 2:
            return False
        # An error here occurs again in `pool`, which reports it.
        with suppress(Exception), invoker.prepare_calls(self.card.name, state, rows):
            plain_cost = count_multiplications(lambda: invoker.call_plain(state, rows))
            invoker.call_shared(state, np.arange(len(state.features)))
            shared_cost = count_multiplications(lambda: invoker.call_shared(state, rows))
            return plain_cost > 0 and shared_cost <= CHEAP_VIEW_FRACTION * plain_cost
        return False

    def logits(self, outputs: Tensor) -> Tensor:
        if not self.returns_probabilities:
            return super().logits(outputs)
        probabilities = outputs.double()
        if probabilities.shape[-1] == 1:
            probabilities = torch.cat([1 - probabilities, probabilities], -1)
        return probabilities.log()

    def _select_views_to_verify(self, sorted_views: list[Rows], use_sharing: bool) -> set[int]:
        """Return view indices. Models branch on size, so each new extreme size is included."""
        (smallest, largest), last = self._verified_sizes[use_sharing], len(sorted_views) - 1
        indices = set()
        if len(sorted_views[0]) >= 2 * largest:
            indices, largest = {0, last // 2}, len(sorted_views[0])
        if 2 * len(sorted_views[last]) <= smallest:
            indices, smallest = indices | {last}, len(sorted_views[last])
        self._verified_sizes[use_sharing] = smallest, largest
        self._pool_count += 1
        if not self._pool_count % VERIFICATION_INTERVAL:
            indices.add(int(np.random.default_rng(self._pool_count).integers(len(sorted_views))))
        return indices

    def _pool_shared(
        self, state: BagInputs, sorted_views: list[Rows], verified: set[int]
    ) -> list[Tensor] | None:
        """Return each view's outputs. If sharing fails, disable it and return None."""
        results = []
        for index, rows in enumerate(sorted_views):
            try:
                results.append(self._invoker.call_shared(state, rows))
            except Exception as error:
                self._invoker.call_plain(state, rows)  # Raises if the model itself is at fault.
                self._disable_sharing(
                    f"The model cannot take a shared tensor ({type(error).__name__})."
                )
                return None
            if index in verified:
                expected = self._invoker.call_plain(state, rows)
                if not self._are_close(results[-1], expected, REPEAT_TOLERANCE):
                    self._check_deterministic(state, rows, expected)
                if not self._are_close(results[-1], expected, SHARING_TOLERANCE):
                    self._disable_sharing("A shared call and a plain call gave different outputs.")
                    return None
        if cache := self._invoker.get_activation_cache(state):
            self._product_hit_count += cache.product_hit_count
        if not self._product_hit_count and sum(len(rows) > 1 for rows in sorted_views) > 2:
            self._plain_reason = "The model has no per-patch layer that views could share."
            self._verified_sizes[False] = self._verified_sizes[True]
        return results

    def _disable_sharing(self, reason: str) -> None:
        self._plain_reason = self._sharing_failure = reason

    def _check_deterministic(self, state: BagInputs, rows: Rows, outputs: Tensor) -> None:
        repeated = self._invoker.call_plain(state, rows)
        if not self._are_close(outputs, repeated, REPEAT_TOLERANCE):
            raise InputError(
                f"{self.card.name} is non-deterministic: two calls on the same {len(rows):,} "
                f"patches differ by {(outputs - repeated).abs().max():.3g} (tolerance "
                f"{REPEAT_TOLERANCE:g}), which would be mistaken for an effect of selection. "
                "Disable dropout and sampling in eval mode."
            )

    def _are_close(self, actual: Tensor, expected: Tensor, tolerance: float) -> bool:
        """Compare outputs. The tolerance is at least the epsilon of the model's dtype."""
        dtypes = (expected.dtype, self._invoker.convention.dtype)
        tolerance = max(tolerance, *(torch.finfo(dtype).eps for dtype in dtypes))
        return bool((actual - expected).abs().max() <= tolerance * (1 + expected.abs().max()))

    def _check_scale(self, state: BagInputs, rows: Rows, outputs: Tensor) -> None:
        def call_perturbed(scale: float, shift: float) -> Tensor:
            indices = np.arange(min(len(rows), MAX_PERTURBED_PATCHES))
            perturbed = state.perturb_features(rows[indices], scale, shift)
            return self._invoker.call_plain(perturbed, indices)

        if self._task is not None and (self._task != "survival" or outputs.shape[1] == 1):
            return
        if self.returns_probabilities:
            output_scale.check_probabilities(outputs, self.card.name, self._task)
        elif self.returns_probabilities is None and not self._returns_logits:
            output_scale.check_logits(outputs, self.card.name, call_perturbed)
            self._returns_logits = not output_scale.are_distributions(outputs)
