"""The model interface: a per-patch `encode`, a per-view `pool`, and metadata."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bagshift.core.devices import copy_to_device
from bagshift.core.errors import InputError
from bagshift.core.import_utils import get_signature
from bagshift.data.bag import Bag
from bagshift.data.feature_spec import FeatureSpec
from bagshift.data.provenance import Provenance
from bagshift.models.coordinates import get_coordinates
from bagshift.models.linear import BLOCK_ROWS
from bagshift.models.pooling import promote_to_float32
from bagshift.models.source import ModuleSource
from bagshift.selection.views import Rows, Views

GPU_BLOCK_ROWS = 8192
"""Rows per block on a GPU, where smaller blocks would be bound by kernel launches."""
DECISION_FIELDS = ("task", "threshold", "positive", "output_thresholds", "target_scale")
"""The fields of `ModelMetadata` that change a model's predictions."""


class SharingFailed(Exception):
    """A shared call differed from a plain call. Run again with `without_sharing`."""


@dataclass(frozen=True)
class ModelMetadata:
    """What is known about a model beyond its weights."""

    name: str = ""
    classes: tuple[str, ...] | None = None
    """Class names in the order of the outputs. None if the checkpoint does not record them."""
    ordinal: bool = False
    provenance: Provenance = field(default_factory=Provenance)
    """The slides and patients that it was fitted to, or selected on."""
    feature_spec: FeatureSpec | None = None
    """The kind of features that it was trained on, if that was recorded."""
    training: dict[str, Any] = field(default_factory=dict)
    """The training settings as JSON, such as objective, alpha and seed."""
    embeds: bool = False
    """Whether the outputs are an embedding for retrieval, not logits."""
    task: str | None = None
    """`regression` or `survival`, where the outputs are not logits of classes."""
    threshold: float | None = None
    """The decision threshold on the positive class's probability, the value or the risk."""
    positive: str | None = None
    """The class that `threshold` applies to, if it is not the default positive class."""
    output_thresholds: tuple[float, ...] | None = None
    """For independent sigmoid outputs, the probability at or above which each is positive."""
    target_scale: tuple[float, float] | None = None
    """The mean and standard deviation of the target, if the outputs are standardised by them."""
    source: ModuleSource | None = None
    """For a user's module from a factory, the code that builds it."""
    clam_keys: tuple[str, ...] = ()
    """The keys of the CLAM checkpoint that it was imported from, by which it is exported."""


class MILModel[State](nn.Module, ABC):
    """A model split into a per-patch and a per-view stage, so that all views share one encoding.

        state = model.encode(features)       # per patch, once per slide
        outputs = model.pool(state, views)   # per view

    `encode` never mixes patches: a view's outputs must not depend on patches outside it.

    Args:
        n_features: D, the feature dimension, if it is known.
        n_outputs: the number of raw outputs, if it is known.
        **settings: the subclass's other keywords, from which a checkpoint rebuilds it.
    """

    needs_coords: bool = False
    coords_unit: str | None = None
    """The unit of its training coordinates, "um" or "px". None takes them as stored."""
    supports_packing: bool = False
    """Whether several slides' features may be concatenated for one `encode`. Not inherited."""
    has_cheap_pooling: bool = True
    """Whether `pool` is cheap relative to `encode`, so that a scan can evaluate every window."""
    needs_threshold: bool = False
    """Whether its members have different thresholds, so that the user must give one."""
    thread_safe: bool = True
    """Whether several threads may call `encode` and `pool` at once."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.supports_packing = vars(cls).get("supports_packing", False)

    def __init__(self, n_features: int | None, n_outputs: int | None, **settings: Any) -> None:
        super().__init__()
        self.n_features = n_features
        self.n_outputs = n_outputs
        self.settings = settings
        self.card = ModelMetadata()

    @abstractmethod
    def encode(self, features: Tensor, coords: Tensor | None = None) -> State:
        """Return all per-patch results, from (N, D) `features` and (N, 2) `coords`."""

    @abstractmethod
    def pool(self, state: State, views: Views) -> Tensor:
        """Return the raw outputs (V, outputs) of the V `views`, from the result of `encode`."""

    def encode_bag(self, bag: Bag, rows: Rows | None = None) -> State:
        """Call `encode` on `rows` of `bag` (default: all), with coordinates if they are needed."""
        selected_rows = slice(None) if rows is None else rows
        features, coords = torch.from_numpy(bag.features[selected_rows]), self.get_coordinates(bag)
        return self.encode(features, None if coords is None else coords[selected_rows])

    def encode_bags(self, bags: Sequence[Bag], features: Tensor) -> State:
        """Call `encode` on a minibatch. `features` holds the rows of `bags`, concatenated."""
        coords = [rows for bag in bags if (rows := self.get_coordinates(bag)) is not None]
        return self.encode(features, torch.cat(coords) if coords else None)

    def get_coordinates(self, bag: Bag) -> Tensor | None:
        """Return the (N, 2) coordinates that `encode` takes for `bag`, or None if it takes none."""
        if not self.needs_coords:
            return None
        return torch.from_numpy(get_coordinates(bag, self.coords_unit, self.card.name))

    def count_outputs(self, bag: Bag) -> int:
        """Return the number of raw outputs. If it is unknown, run the model on `bag`."""
        if self.n_outputs is not None:
            return self.n_outputs
        return self.pool(self.encode_bag(bag), Views.from_rows([np.arange(len(bag))])).shape[1]

    def attention(self, state: State) -> Tensor | None:
        """Return scores (N,) whose softmax is the attention over the whole bag, or None."""
        return None

    def has_cheap_views(self, state: State) -> bool:
        """Whether a scan can evaluate every window of this slide."""
        return self.has_cheap_pooling

    def execution(self) -> dict[str, str]:
        """Return the stored keys `way` ("shared" or "plain") and `why` for the calls so far."""
        return {"way": "shared", "why": "The architecture encodes each patch once."}

    def confirm_sharing(self) -> None:
        """Raise `SharingFailed` if outputs that `pool` returned earlier may be wrong."""

    def without_sharing(self, reason: str) -> MILModel[State]:
        """Return the model with automatic activation sharing disabled for `reason`."""
        return self

    def for_task(self, task: str) -> MILModel[State]:
        """Return the model configured for the task `regression`, `survival` or `embedding`."""
        return self

    def to_device(self, device: torch.device, explicit: bool = False) -> MILModel[State]:
        """Return the model in eval mode on `device`, as a copy if either differs.

        A user's module is moved in place, and only if `explicit` is true.
        """
        tensors = chain(self.parameters(), self.buffers())
        if not self.training and all(tensor.device == device for tensor in tensors):
            return self
        return copy.deepcopy(self).to(device).eval()

    def get_fingerprint_attributes(self) -> dict[str, Any]:
        """Return the attributes that determine the outputs, other than layers and weights."""
        execution_flags = (
            "supports_packing",
            "has_cheap_pooling",
            "thread_safe",
            "needs_threshold",
        )
        attributes = vars(self) | {
            f"settings.{name}": value for name, value in self.settings.items()
        }
        attributes |= {f"card.{name}": getattr(self.card, name) for name in DECISION_FIELDS}
        for name in ("card", "settings", "settings.dropout", "dropout", *execution_flags):
            attributes.pop(name, None)
        return attributes

    def forward(self, features: Tensor, coords: Tensor | None = None) -> Tensor:
        """Return the raw outputs (outputs,) for the whole bag of (N, D) `features`."""
        state = self.encode(torch.as_tensor(features), coords)
        return self.pool(state, Views.from_rows([np.arange(len(features))]))[0]

    def logits(self, outputs: Tensor) -> Tensor:
        """Convert (V, outputs) to float64 (V, classes), whose softmax is the probabilities."""
        return to_class_logits(outputs.double())

    def probabilities(self, outputs: Tensor) -> Tensor:
        """Convert (V, outputs) to float64 (V, classes). One output gives (1 − σ, σ)."""
        return self.logits(outputs).softmax(-1)

    def values(self, outputs: Tensor) -> Tensor:
        """Convert (V, outputs) to float64, in the unit of a regression's target."""
        mean, deviation = self.card.target_scale or (0.0, 1.0)
        return outputs.double() * deviation + mean

    def risks(self, outputs: Tensor) -> Tensor:
        """Convert a survival model's (V, outputs) to float64 (V, 1), where higher is worse.

        Several outputs are logits z of discrete hazards, with the risk −Σₖ Πⱼ≤ₖ (1 − σ(zⱼ)).
        """
        values = self.values(outputs)
        if values.shape[-1] == 1:
            return values
        return -(-values).sigmoid().cumprod(-1).sum(-1, keepdim=True)

    def losses(self, state: State, views: Views, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return each view's loss (V,) for the class indices `labels`, and the raw outputs."""
        outputs = self.pool(state, views)
        return F.cross_entropy(to_class_logits(outputs), labels, reduction="none"), outputs

    def per_patch(
        self, function: Callable[[Tensor], tuple[Tensor, ...]], features: Tensor
    ) -> list[Tensor]:
        """Apply `function` to blocks of (N, D) `features`, and concatenate each of its results.

        Blocks bound the memory of intermediate results. Raises `InputError` for another shape.
        """
        if features.ndim != 2 or not len(features) or features.shape[1] != self.n_features:
            raise InputError(
                f"The model takes one or more patches of {self.n_features} features, but got "
                f"shape {tuple(features.shape)}. Use features from the encoder it was trained with."
            )
        weight = next(self.parameters())
        block_rows = GPU_BLOCK_ROWS if weight.is_cuda else BLOCK_ROWS
        blocks = [
            function(copy_to_device(block, weight.device, weight.dtype))
            for block in (features.split(block_rows) if len(features) > block_rows else [features])
        ]
        if len(blocks) == 1:
            return list(map(promote_to_float32, blocks[0]))
        return [promote_to_float32(torch.cat(parts)) for parts in zip(*blocks, strict=True)]


def get_non_default_settings(architecture: type, **settings: Any) -> dict[str, Any]:
    """Return the `settings` that differ from the constructor's defaults.

    Settings added after a release are recorded this way, so that stored hashes stay valid.
    """
    parameters = get_signature(architecture).parameters
    return {name: value for name, value in settings.items() if value != parameters[name].default}


def to_class_logits(outputs: Tensor) -> Tensor:
    """Return one logit per class. A single output is class 1's, and class 0 gets zero."""
    return F.pad(outputs, (1, 0)) if outputs.shape[-1] == 1 else outputs
