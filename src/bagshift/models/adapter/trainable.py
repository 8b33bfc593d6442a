"""Adapts a user's torch module for training: its per-patch layers run once a step."""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bagshift.core.errors import InputError
from bagshift.data.bag import Bag
from bagshift.models.adapter import output_scale
from bagshift.models.adapter.invoker import ModelInvoker
from bagshift.models.adapter.module_tracking import get_placement
from bagshift.models.adapter.op_rules import OP_RULES
from bagshift.models.adapter.signature import BagInputs, get_owner_module
from bagshift.models.adapter.wrapper import CallableModel, wrap_model
from bagshift.models.base import MILModel
from bagshift.models.derived import DerivedModel
from bagshift.models.pooling import promote_to_float32
from bagshift.selection.views import Rows, Views

logger = logging.getLogger(__name__)

GRADIENT_TOLERANCE = 0.01
"""The allowed relative difference between a parameter's shared and plain gradients."""
NEGLIGIBLE_GRADIENT = 1e-3
"""Below this fraction of the largest gradient's norm, a gradient may be rounding error alone."""


def copy_for_training(model: object) -> MILModel:
    """Return a trainable copy of a `MILModel` or of a torch module.

    Raises:
        InputError: for a plain function, an ensemble, or a model without trainable parameters.
    """
    wrapped = wrap_model(model)
    if isinstance(wrapped, DerivedModel):
        raise InputError(
            f"{wrapped.card.name} is derived from other models. Train each of those on its own."
        )
    trainable = (
        TrainableModule(wrapped) if isinstance(wrapped, CallableModel) else copy.deepcopy(wrapped)
    )
    if not any(parameter.requires_grad for parameter in trainable.parameters()):
        raise InputError(f"{wrapped.card.name} has no parameter with requires_grad=True to train.")
    return trainable


class TrainableModule(MILModel[list[BagInputs]]):
    """A deep copy of a user's module, `module`, whose `pool` is differentiable.

    Its state holds each slide of a minibatch. The views of one slide share their per-patch
    activations, and thus their per-patch dropout masks, as in the built-in architectures.
    Declared probabilities are returned as logits.

    Args:
        model: the wrapper of the module, or of one of its methods.
    """

    has_cheap_pooling = False
    thread_safe = False

    def __init__(self, model: CallableModel) -> None:
        super().__init__(None, None)
        if get_owner_module(model.function) is None:
            raise InputError(
                f"{model.card.name} is a function, whose weights cannot be copied and saved. "
                "Wrap it in a torch.nn.Module that holds its layers."
            )
        self._function = (copy.deepcopy(model.function),)
        """In a tuple, so that it is not registered as a second submodule."""
        self.module = get_owner_module(self._function[0])
        self.card, self._keywords = model.card, model.keywords
        self.needs_coords, self.coords_unit = model.needs_coords, model.coords_unit
        self._invokers: dict[Any, ModelInvoker] = {}
        self._verified_sizes, self._plain_reason = (np.inf, 0), ""

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_invokers": {}}

    def to_callable(self) -> CallableModel:
        """Return the inference wrapper of `module`, which shares its weights."""
        model = CallableModel(self._function[0], **self._keywords)
        model.card = self.card
        return model

    def for_task(self, task: str) -> TrainableModule:
        model = copy.copy(self)
        model._keywords = self._keywords | {"task": task}
        return model

    def execution(self) -> dict[str, str]:
        if self._plain_reason:
            return {"way": "plain", "why": self._plain_reason}
        return {"way": "shared", "why": "Per-patch operations ran once per step."}

    def encode(self, features: Tensor, coords: Tensor | None = None) -> list[BagInputs]:
        return [self.to_callable().encode(features, coords)]

    def encode_bag(self, bag: Bag, rows: Rows | None = None) -> list[BagInputs]:
        return [self.to_callable().encode_bag(bag, rows)]

    def encode_bags(self, bags: Sequence[Bag], features: Tensor) -> list[BagInputs]:
        return [
            BagInputs(bag_features, self.get_coordinates(bag), bag)
            for bag, bag_features in zip(bags, features.split(list(map(len, bags))), strict=True)
        ]

    def pool(self, state: list[BagInputs], views: Views) -> Tensor:
        starts = np.cumsum([0, *(len(inputs.features) for inputs in state)])
        slide_indices = np.searchsorted(starts, views.rows[views.offsets[:-1]], side="right") - 1
        view_rows = list(views)
        results: dict[int, Tensor] = {}
        # Largest view first: the first shared call computes the whole bag in any case.
        order = np.argsort(-views.sizes, kind="stable")
        for slide_index, inputs in enumerate(state):
            view_indices = order[slide_indices[order] == slide_index]
            if slide_views := [view_rows[index] - starts[slide_index] for index in view_indices]:
                results.update(
                    zip(view_indices, self._pool_slide(inputs, slide_views), strict=True)
                )
        outputs = promote_to_float32(torch.stack([results[index] for index in range(len(views))]))
        if not self._keywords["probabilities"]:
            return outputs
        output_scale.check_probabilities(outputs, self.card.name, self._keywords["task"])
        limits = torch.finfo(outputs.dtype)
        if outputs.shape[1] == 1:
            return outputs.logit(limits.eps)
        return outputs.clamp(min=limits.tiny).log()

    def _pool_slide(self, inputs: BagInputs, sorted_views: list[Rows]) -> list[Tensor]:
        invoker = self._get_invoker(inputs, sorted_views[0])
        use_sharing = torch.is_grad_enabled() and sum(map(len, sorted_views)) > len(inputs.features)
        if use_sharing and not self._plain_reason:
            self._verify_sharing(invoker, inputs, sorted_views)
        if use_sharing and not self._plain_reason:
            try:
                return [invoker.call_shared(inputs, rows) for rows in sorted_views]
            except Exception as error:
                self._disable_sharing(f"It cannot take a shared tensor ({type(error).__name__}).")
        return [invoker.call_plain(inputs, rows) for rows in sorted_views]

    def _get_invoker(self, inputs: BagInputs, rows: Rows) -> ModelInvoker:
        """Return the invoker for the current mode, in which the module's result may differ."""
        key = (self.training, get_placement([self]))
        if key not in self._invokers:
            is_embedding = self._keywords["task"] == "embedding"
            invoker = ModelInvoker(self._function[0], self._keywords["output"], is_embedding)
            invoker.model_name = self.card.name
            with torch.no_grad(), self._isolate_calls():
                invoker.detect_convention(inputs, rows)
            self._invokers[key] = invoker
        return self._invokers[key]

    def _verify_sharing(
        self, invoker: ModelInvoker, inputs: BagInputs, sorted_views: list[Rows]
    ) -> None:
        """Compare shared and plain gradients at each new extreme of view size."""
        smallest, largest = self._verified_sizes
        sizes = len(sorted_views[-1]), len(sorted_views[0])
        if not self.training or (2 * sizes[0] > smallest and sizes[1] < 2 * largest):
            return
        self._verified_sizes = min(smallest, sizes[0]), max(largest, sizes[1])
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]

        def compute_gradients(call: Any) -> list[Tensor]:
            fresh_inputs = BagInputs(inputs.features, inputs.coords, inputs.bag, inputs.rows)
            with self._isolate_calls(), _DropoutDisabled():
                outputs = torch.stack([call(fresh_inputs, rows) for rows in sorted_views])
                weights = torch.linspace(1, 2, outputs.numel()).to(outputs).view_as(outputs)
                for parameter in parameters:
                    parameter.grad = torch.zeros_like(parameter)
                # `torch.autograd.grad` would fail on a reentrant checkpoint.
                outputs.backward(weights)
                return [cast(Tensor, parameter.grad) for parameter in parameters]

        expected = compute_gradients(invoker.call_plain)
        try:
            actual = compute_gradients(invoker.call_shared)
        except Exception as error:
            self._disable_sharing(f"It cannot take a shared tensor ({type(error).__name__}).")
            return
        norms = torch.stack([gradient.norm() for gradient in expected])
        errors = torch.stack([(a - b).norm() for a, b in zip(actual, expected, strict=True)])
        if not (errors <= GRADIENT_TOLERANCE * (norms + NEGLIGIBLE_GRADIENT * norms.max())).all():
            self._disable_sharing("Shared and plain calls gave different gradients.")

    def _disable_sharing(self, reason: str) -> None:
        self._plain_reason = reason
        logger.info("%s is trained with one full pass per view. %s", self.card.name, reason)

    @contextmanager
    def _isolate_calls(self) -> Iterator[None]:
        """Run the block without autocast, then restore buffers, gradients and the random state."""
        device = next(self.parameters()).device
        buffers = [(buffer, buffer.clone()) for buffer in self.buffers()]
        gradients = [(parameter, parameter.grad) for parameter in self.parameters()]
        with (
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.autocast(device.type, enabled=False),
        ):
            try:
                yield
            finally:
                for parameter, gradient in gradients:
                    parameter.grad = gradient
                for buffer, value in buffers:
                    # A write through `data` leaves this step's earlier graphs valid.
                    buffer.data.copy_(value)


class _DropoutDisabled(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rule = OP_RULES.get(func)
        return args[0] if rule and rule.category == "dropout" else func(*args, **kwargs or {})
