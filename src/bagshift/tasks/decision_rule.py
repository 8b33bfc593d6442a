"""`DecisionRule`: how a model's raw outputs become scores and a decision.

Audits, stopping rules, `predict` and served models all apply thresholds through this class.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bagshift.core.errors import InputError, format_names
from bagshift.core.parameters import Parameter
from bagshift.stats.sample import Floats
from bagshift.tasks import classification, embeddings, regression, survival  # noqa: F401 (TASKS)
from bagshift.tasks.base import TASKS, Task

if TYPE_CHECKING:
    from torch import Tensor

    from bagshift.models.base import MILModel, ModelMetadata

type Threshold = float | tuple[float, ...] | None
"""A probability, value or risk; one probability per output; or None for the task's default."""


@dataclass(frozen=True, eq=False)
class Prediction:
    """A model's result for one bag.

    Attributes:
        scores: (K,) class probabilities, a value, a risk or an embedding.
        decision: the index into `DecisionRule.decisions`, or None if the rule decides nothing.
        name: the decision's name, or "" if there is none.
    """

    scores: Floats
    decision: int | None
    name: str


@dataclass(frozen=True)
class DecisionRule:
    """A task with its threshold and its positive class resolved."""

    task: Task

    @classmethod
    def from_metadata(
        cls,
        metadata: ModelMetadata,
        task: Task,
        threshold: Threshold = None,
        positive: str | None = None,
    ) -> Self:
        """Resolve the rule by which a model decides.

        Args:
            metadata: the model's `card`, whose threshold and positive class are the defaults.
            task: the model's task. Its own threshold is ignored.
            threshold: the caller's threshold, for the positive class.
            positive: the caller's positive class. A stored threshold that is for the other class
                is complemented, so that the decisions stay the same.

        Raises:
            InputError: if the task does not accept `threshold` or `positive`.
        """
        if positive is not None:
            task = task.with_positive_class(positive)
        elif task.has_positive_class and metadata.positive is not None:
            task = replace(task, positive=_get_positive_index(metadata, task))
        if task.threshold is not None:
            task = replace(task, threshold=None)
        if threshold is None:
            threshold = _get_stored_threshold(metadata, task)
        return cls(task.with_threshold(threshold))

    @classmethod
    def from_dict(cls, kind: str, settings: Mapping[str, Any]) -> Self:
        """Rebuild a rule from its `kind` and its `to_dict()`. Unknown keys are ignored.

        Raises:
            InputError: if no imported `Task` subclass has this `kind`.
        """
        if kind not in TASKS:
            raise InputError(f"The task {kind!r} is not defined. Import its class first.")
        task_class = TASKS[kind]
        return cls(
            task_class(
                **{
                    name: tuple(value) if isinstance(value, list) else value
                    for name, value in settings.items()
                    if name in task_class.__dataclass_fields__
                }
            )
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON values that stopping rules and audits store as `task_settings`."""
        return self.task.to_dict()

    @property
    def kind(self) -> str:
        """The task's kind, such as "binary"."""
        return self.task.kind

    @property
    def threshold(self) -> Any:
        """The `Threshold` that the rule decides at."""
        return self.task.threshold

    @property
    def decisions(self) -> tuple[str, ...]:
        """The names of the possible decisions. Empty for a value without a threshold."""
        return self.task.decisions

    def override(self, threshold: Threshold = None, positive: str | None = None) -> Self:
        """Return this rule with the caller's `threshold` and `positive`, where they are given.

        Changing only `positive` complements the threshold, so that the decisions stay the same.
        """
        task = self.task if positive is None else self.task.with_positive_class(positive)
        if threshold is None and task.threshold is not None and task.positive != self.task.positive:
            threshold = 1 - task.threshold
        return replace(self, task=task.with_threshold(threshold))

    def describe_difference(self, other: DecisionRule) -> str:
        """Describe how `other` decides differently from this rule, and how to make it agree.

        Returns:
            "" if both make the same decisions. Otherwise text, without a final period, that
            completes a sentence such as "The rule was calibrated for ...".
        """
        classes, other_classes = self.task.classes, other.task.classes
        if self.kind != other.kind and not (classes and other_classes):
            return (
                f"the task {self.kind}, and this one is {other.kind}. Give the same "
                f"{Parameter('task')}"
            )
        if len(classes) != len(other_classes) or (
            classes != other_classes and set(classes) == set(other_classes)
        ):
            return (
                f"the classes {format_names(classes, 20)}, and this task has "
                f"{format_names(other_classes, 20)}. Give the same {Parameter('task')} and "
                f"{Parameter('classes')}"
            )
        expected, actual = self._normalize_thresholds(), other._normalize_thresholds()
        if len(expected) == len(actual) and np.allclose(expected, actual, rtol=1e-9, atol=0):
            return ""
        if self.threshold is None:
            return f"another threshold. Leave {Parameter('threshold')} out"
        suffix = f" for {classes[self.task.positive]!r}" if self.task.has_positive_class else ""
        return f"another threshold. Give {Parameter('threshold', self.threshold)}{suffix}"

    def validate_outputs(self, model: MILModel, raw_outputs: Tensor, slide_id: str) -> Floats:
        """Convert `model`'s (V, outputs) raw outputs to the (V, K) outputs that an audit keeps.

        Raises:
            InputError: if a raw output is NaN or infinite, or the count does not fit the task.
        """
        return self.task.validate_outputs(model, raw_outputs, slide_id)

    def predict(self, outputs: Floats) -> Prediction:
        """Return the scores and the decision for one (K,) row of `validate_outputs`."""
        scores = self.task.to_probabilities(outputs)
        if not self.decisions:
            return Prediction(scores, None, "")
        decision = int(self.task.decide(outputs))
        return Prediction(scores, decision, self.decisions[decision])

    def attach_to(self, metadata: ModelMetadata) -> ModelMetadata:
        """Return a copy of `metadata` from which `from_metadata` resolves this rule.

        The model's own class names and target scale are kept. Class names that are only the
        outputs' indices are not recorded, so that a later audit may still name them.
        """
        fields = self.task.card
        updates: dict[str, Any] = {
            name: fields[name] for name in ("task", "ordinal") if name in fields
        }
        classes = fields.get("classes", ())
        if metadata.classes is None and classes != tuple(map(str, range(len(classes)))):
            updates["classes"] = classes
        if self.threshold != _get_stored_threshold(metadata, self.task):
            names = ("threshold", "positive", "output_thresholds")
            updates |= {name: fields.get(name) for name in names}
        return replace(metadata, **updates)

    def _normalize_thresholds(self) -> list[float]:
        """Return the thresholds as a list, a binary one as that of class 1."""
        threshold = self.threshold
        if self.task.has_positive_class:
            threshold = 0.5 if threshold is None else threshold
            threshold = threshold if self.task.positive else 1 - threshold
        return [] if threshold is None else np.ravel(threshold).tolist()


def _get_stored_threshold(metadata: ModelMetadata, task: Task) -> Threshold:
    """Return the checkpoint's threshold, complemented if it is for `task`'s negative class."""
    if metadata.threshold is None or not task.has_positive_class:
        return metadata.output_thresholds or metadata.threshold
    is_for_positive = _get_positive_index(metadata, task) == task.positive
    return metadata.threshold if is_for_positive else 1 - metadata.threshold


def _get_positive_index(metadata: ModelMetadata, task: Task) -> int:
    """Return the index of the class that a binary checkpoint's threshold is for."""
    if metadata.positive is None:
        return 1
    if metadata.classes is None and metadata.positive in ("0", "1"):
        return int(metadata.positive)
    return task.with_positive_class(metadata.positive).positive
