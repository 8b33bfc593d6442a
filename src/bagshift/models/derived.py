"""Models derived from other models: one output of a model, and the mean of several."""

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bagshift.core.errors import InputError, format_names
from bagshift.core.parameters import Parameter
from bagshift.data.bag import Bag
from bagshift.data.provenance import Provenance
from bagshift.models.adapter.output_parsing import select_output
from bagshift.models.adapter.wrapper import CallableModel, wrap_model
from bagshift.models.architectures.attention import AttentionState, LinearAttention
from bagshift.models.architectures.dsmil import DSMIL
from bagshift.models.base import MILModel, ModelMetadata
from bagshift.models.checkpoint import hash_weights
from bagshift.models.pooling import average_sigmoid_logits
from bagshift.selection.views import Rows, Views

MIN_LOG_PROBABILITY = math.log(torch.finfo(torch.float64).tiny)
"""Replaces log(0), since raw outputs must be finite."""


class DerivedModel(MILModel[Any]):
    """A function of its members' outputs. Its state is the list of their states.

    Args:
        members: the underlying models, which take the same features.
        n_outputs: the number of its raw outputs, if that is known.
        **settings: any other value that changes its outputs, for `hash_weights`.
    """

    def __init__(self, members: list[MILModel], n_outputs: int | None, **settings: Any) -> None:
        feature_dims = {member.n_features for member in members} - {None}
        if len(feature_dims) > 1:
            raise InputError(
                f"The models take different numbers of features: {format_names(feature_dims)}."
            )
        hashes = [hash_weights(member) for member in members]
        super().__init__(next(iter(feature_dims), None), n_outputs, members=hashes, **settings)
        self._set_members(members)
        self.training = any(member.training for member in members)
        self.needs_coords = any(member.needs_coords for member in members)
        self.supports_packing = all(member.supports_packing for member in members)
        self.has_cheap_pooling = all(member.has_cheap_pooling for member in members)
        self.thread_safe = all(member.thread_safe for member in members)

    def encode(self, features: Tensor, coords: Tensor | None = None) -> Any:
        return [member.encode(features, coords) for member in self.members]

    def encode_bag(self, bag: Bag, rows: Rows | None = None) -> Any:
        return [member.encode_bag(bag, rows) for member in self.members]

    def attention(self, state: Any) -> Tensor | None:
        return self.members[0].attention(state[0]) if len(state) == 1 else None

    def has_cheap_views(self, state: Any) -> bool:
        return all(
            member.has_cheap_views(member_state)
            for member, member_state in zip(self.members, state, strict=True)
        )

    def execution(self) -> dict[str, str]:
        executions = [member.execution() for member in self.members]
        return next(
            (execution for execution in executions if execution["way"] == "plain"), executions[0]
        )

    def confirm_sharing(self) -> None:
        for member in self.members:
            member.confirm_sharing()

    def without_sharing(self, reason: str) -> Self:
        return self._map_members(lambda member: member.without_sharing(reason))

    def for_task(self, task: str) -> MILModel:
        return self._map_members(lambda member: member.for_task(task))

    def to_device(self, device: torch.device, explicit: bool = False) -> Self:
        return self._map_members(lambda member: member.to_device(device, explicit))

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return {} if a member's weights are unknown, since the others' would not identify it."""
        return super().state_dict(*args, **kwargs) if all(self.settings["members"]) else {}

    def get_fingerprint_attributes(self) -> dict[str, Any]:
        attributes = super().get_fingerprint_attributes()
        # The members are traversed as submodules. Their stored hashes date from construction.
        del attributes["members"], attributes["settings.members"]
        return attributes

    def _set_members(self, members: list[MILModel]) -> None:
        self.members = members
        self._modules = {"held": nn.ModuleList(members)}

    def _map_members(self, transform: Callable[[MILModel], MILModel]) -> Self:
        model = copy.copy(self)
        model._set_members([transform(member) for member in self.members])
        return model


class Ensemble(DerivedModel):
    """The mean of several models, as one model. Each member encodes a slide once.

    A classifier's outputs (V, classes) are the logarithms of the members' mean probabilities. For
    regression and survival, the output (V, 1) is their mean value or risk. A member's
    threshold does not apply to the mean, so it is kept only if all members have the same one.
    Members with a threshold for each output give the logits of their mean sigmoids.

    Args:
        models: loaded models or callables, with the same classes and task.
        task: `regression` or `survival`, for models that do not record their task.

    Raises:
        InputError: if the models differ in task, classes or feature dimension.
    """

    def __init__(self, models: Iterable[object], *, task: str | None = None) -> None:
        members = [wrap_model(model) for model in models]
        card = _merge_metadata(members, task)
        if card.task is not None:
            members = [member.for_task(card.task) for member in members]
        class_counts = {
            max(member.n_outputs, 2) for member in members if member.n_outputs and card.task is None
        }
        if len(class_counts) > 1:
            raise InputError(
                f"The models differ in their number of classes: {format_names(class_counts)}."
            )
        orders = [
            [*map((member.card.classes or ()).index, card.classes or ())] for member in members
        ]
        super().__init__(members, 1 if card.task else next(iter(class_counts), None), orders=orders)
        self.card = card
        self.sigmoids = any(map(_has_independent_outputs, members))
        """Whether each output is a sigmoid's logit, and not one class of a softmax."""
        if self.sigmoids and not all(
            _has_independent_outputs(member) or type(member) is DSMIL for member in members
        ):
            raise InputError(
                "Some of the models have an independent sigmoid per class and others a softmax, "
                "so they cannot be averaged. Audit them separately."
            )
        has_tuned_member = any(
            member.needs_threshold or _has_threshold(member.card) for member in members
        )
        self.needs_threshold = has_tuned_member and not _has_threshold(card)

    def pool(self, state: Any, views: Views) -> Tensor:
        pairs = [
            (member, member.pool(member_state, views).cpu())
            for member, member_state in zip(self.members, state, strict=True)
        ]
        if self.card.task is not None:
            return torch.stack([self._to_value(*pair) for pair in pairs]).mean(0)
        if self.sigmoids:
            return average_sigmoid_logits(
                self._align_classes([outputs.double() for _, outputs in pairs]), 0
            )
        log_probabilities = self._align_classes(
            [member.logits(outputs).log_softmax(-1) for member, outputs in pairs]
        )
        return (log_probabilities.logsumexp(0) - math.log(len(log_probabilities))).clamp(
            min=MIN_LOG_PROBABILITY
        )

    def logits(self, outputs: Tensor) -> Tensor:
        return F.logsigmoid(outputs.double()) if self.sigmoids else super().logits(outputs)

    def for_task(self, task: str) -> MILModel:
        if task not in ("regression", "survival"):
            raise InputError("Embeddings of different models cannot be averaged. Audit each alone.")
        return self if task == self.card.task else Ensemble(self.members, task=task)

    def _to_value(self, member: MILModel, outputs: Tensor) -> Tensor:
        if self.card.task == "survival":
            return member.risks(outputs)
        if outputs.shape[1] > 1:
            raise InputError(
                f"{self.card.name} gives several values. Choose one with {Parameter('output')}."
            )
        return member.values(outputs)

    def _align_classes(self, member_outputs: list[Tensor]) -> Tensor:
        """Return (members, V, classes), with the classes in the first member's order."""
        if len(class_counts := {outputs.shape[1] for outputs in member_outputs}) > 1:
            raise InputError(
                f"The models differ in their number of classes: {format_names(class_counts)}."
            )
        pairs = zip(member_outputs, self.settings["orders"], strict=True)
        return torch.stack([outputs[:, order] if order else outputs for outputs, order in pairs])


def _has_threshold(card: ModelMetadata) -> bool:
    return card.threshold is not None or card.output_thresholds is not None


def _has_independent_outputs(model: MILModel) -> bool:
    return model.card.output_thresholds is not None or getattr(model, "sigmoids", False)


def _merge_metadata(members: list[MILModel], task: str | None) -> ModelMetadata:
    cards = [member.card for member in members]
    if not cards or any(card.embeds for card in cards):
        raise InputError("An ensemble needs one or more models that predict, and do not embed.")
    tasks = {card.task or (None if card.classes else task) for card in cards}
    if len(tasks | ({task} if task else set())) > 1:
        names = (name or "classification" for name in tasks | {task or cards[0].task})
        raise InputError(f"The models are not for one task ({format_names(sorted(names))}).")
    if len({frozenset(card.classes or ()) for card in cards}) > 1:
        descriptions = (
            f"{card.name} has {format_names(card.classes or ()) or 'no names'}" for card in cards
        )
        raise InputError(f"The models differ in their classes: {'; '.join(descriptions)}.")
    decision_settings = {
        (card.classes, card.threshold, card.positive, card.output_thresholds) for card in cards
    }
    first = cards[0] if len(decision_settings) == 1 else ModelMetadata(classes=cards[0].classes)
    return replace(
        first,
        name=f"mean of {format_names((card.name for card in cards), 3)}".replace("'", ""),
        ordinal=any(card.ordinal for card in cards),
        provenance=Provenance.merge_members(card.provenance for card in cards),
        feature_spec=next(filter(None, (card.feature_spec for card in cards)), None),
        training={
            key: value
            for key, value in cards[0].training.items()
            if all(card.training.get(key) == value for card in cards)
        },
        task=tasks.pop(),
        target_scale=None,
    )


class OneOutput(DerivedModel):
    """Column `index` of a model's outputs, (V, 1)."""

    def __init__(self, model: MILModel, index: int) -> None:
        super().__init__([model], 1, output=index)
        self.index = index

    def pool(self, state: Any, views: Views) -> Tensor:
        return select_output(self.members[0].pool(state[0], views), self.index, self.card.name)


class OneAttendedOutput(OneOutput, LinearAttention[AttentionState]):
    """`OneOutput` for a `LinearAttention` model, which keeps its certificates."""

    def encode(self, features: Tensor, coords: Tensor | None = None) -> AttentionState:
        return self._select_output_column(*super().encode(features, coords))

    def encode_bag(self, bag: Bag, rows: Rows | None = None) -> AttentionState:
        return self._select_output_column(*super().encode_bag(bag, rows))

    pool = LinearAttention.pool
    attention = LinearAttention.attention
    has_cheap_views = LinearAttention.has_cheap_views

    def _select_output_column(self, state: AttentionState) -> AttentionState:
        return AttentionState(state.scores, select_output(state.logits, self.index, self.card.name))


def one_output(model: object, index: int) -> MILModel:
    """Return one sigmoid head of a multi-label model, as a binary model.

    Args:
        model: a loaded model or a callable.
        index: the index of the output, counted from 0.

    Raises:
        InputError: if `index` is out of range, or the outputs are the logits of one softmax.
    """
    base_model = wrap_model(model)
    card, output_count = base_model.card, base_model.n_outputs
    if isinstance(base_model, Ensemble):
        return Ensemble(
            [one_output(member, index) for member in base_model.members], task=card.task
        )
    if output_count is not None:
        select_output(torch.empty(output_count), index, card.name)
    if output_count == 1:
        return base_model
    if card.classes and not isinstance(base_model, DSMIL) and card.output_thresholds is None:
        raise InputError(
            f"The outputs of {card.name} compete in a softmax, so one alone is not a probability. "
            f"{Parameter('output')} is for a model with a sigmoid for each label."
        )
    selected: MILModel
    if isinstance(base_model, CallableModel):
        selected = base_model.copy_with(output=index)
    else:
        selected = (OneAttendedOutput if isinstance(base_model, LinearAttention) else OneOutput)(
            base_model, index
        )
    selected.card = replace(
        card,
        name=f"{card.name}[{index}]",
        classes=None,
        ordinal=False,
        positive=None,
        threshold=card.output_thresholds[index] if card.output_thresholds else None,
        output_thresholds=None,
    )
    return selected
