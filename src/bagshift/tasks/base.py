"""The `Task` interface. Code outside this package never branches on the kind of task."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd

from bagshift.core.errors import InputError
from bagshift.core.parameters import Parameter
from bagshift.stats.metrics import METRICS, Metric
from bagshift.stats.sample import (
    Floats,
    Ints,
    Mask,
    PseudoObservations,
    Sample,
    Scores,
    Targets,
    compute_margin,
)

if TYPE_CHECKING:
    from torch import Tensor

    from bagshift.models.base import MILModel
    from bagshift.selection.views import Views

TASKS: dict[str, type[Task]] = {}
"""The task classes by `kind`, which is what saved audits record."""
NO_TARGETS = np.empty(0, np.int64)


class Task(ABC):
    """Defines a prediction problem's targets, outputs, decisions, metrics and training loss.

    A subclass is a frozen dataclass with JSON-serialisable fields. The last axis of an `outputs`
    array holds K numbers for each view: logits for classes, or one value. Wherever
    `is_certifiable` is true, `compute_decision_scores` must be affine in them, because
    certificates apply it to each patch.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    kind: ClassVar[str]
    primary: ClassVar[str]
    """The name of the metric that leads the report, and is the first criterion."""
    decision_noun: ClassVar[str] = "decision"
    ordered: ClassVar[bool] = False
    """Whether decisions are ordered by severity, as grades and risk groups are."""
    has_positive_class: ClassVar[bool] = False
    """Whether it separates positive from negative slides, so that stages can be compared."""
    needs_labels: ClassVar[bool] = True
    """Whether the primary metric needs labels."""
    is_scannable: ClassVar[bool] = True
    has_default_threshold: ClassVar[bool] = False
    """Whether `compute_default_threshold` returns a threshold."""

    classes: tuple[str, ...] = ()
    """The class names, in the order of the model's outputs. Empty except in classification."""
    groups: tuple[str, ...] = ()
    """With one model per hospital, each class's hospital. Classes compete only within a group."""
    positive: int = 1
    """The index of the positive one of two decisions, for sensitivity, stages and lesions."""
    threshold: Any = None
    """The decision threshold, if any. An (M, 1, S) array if it differs by model or slide."""

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            TASKS[cls.kind] = cls

    def to_dict(self) -> dict[str, Any]:
        """Return the constructor's arguments as JSON values."""
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.compare}
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in values.items()
        }

    # Targets

    def read_targets(self, slides: pd.DataFrame) -> Targets:
        """Return one target for each row of a cohort's table, or an empty array without labels."""
        return NO_TARGETS

    def get_default_strata(self, targets: Targets) -> Ints | None:
        """Return each slide's bootstrap stratum, or None to resample without stratification."""
        return None

    def group_targets(self, targets: Targets) -> dict[str, Mask]:
        """Return a slide mask for each group of targets that every audit reports separately."""
        return {}

    def is_positive(self, targets: Targets) -> Mask:
        """Return the mask of slides that are expected to contain a lesion."""
        return np.ones(len(targets), dtype=bool)

    # Outputs

    @abstractmethod
    def outputs(self, model: MILModel, raw: Tensor, slide_id: str) -> Floats:
        """Convert `model`'s `raw` outputs for V views of a slide to the (V, K) stored outputs."""

    def validate_outputs(self, model: MILModel, raw: Tensor, slide_id: str) -> Floats:
        """Return `outputs`, or raise `InputError` if `raw` contains NaN or infinity."""
        if not raw.isfinite().all():
            raise InputError(f"{model.card.name} gave NaN or infinity on slide {slide_id!r}.")
        return self.outputs(model, raw, slide_id)

    @property
    @abstractmethod
    def columns(self) -> list[str]:
        """The K columns of saved predictions that hold the result of `to_probabilities`."""

    @property
    def output_columns(self) -> list[str]:
        """The K columns of saved predictions that hold the stored outputs."""
        return self.columns

    def to_probabilities(self, outputs: Floats) -> Floats:
        """Return (..., K) `outputs` on their reported scale: probabilities, for classes."""
        return outputs

    def to_ranking(self, outputs: Floats) -> Floats:
        """Return (..., K) values that rank as `to_probabilities` does, and never saturate."""
        return outputs

    def to_scalar(self, values: Floats) -> Floats:
        """Reduce the (..., K) result of `to_probabilities` to one number for each view."""
        return values[..., 0]

    def get_tracked_values(self, scores: Scores, targets: Targets) -> Floats:
        """Return the (M, D, S) scalar whose change measures how a slide's prediction moved."""
        return scores.value

    def get_dispersion_values(self, scores: Scores, targets: Targets) -> Floats:
        """Return the (M, D, S) scalar whose SD across draws is the `dispersion` metric."""
        return self.get_tracked_values(scores, targets)

    def average_outputs(self, outputs: Floats, starts: Ints) -> Floats:
        """Average segments of rows, from (..., rows, K) to (..., segments, K).

        `starts` holds each segment's first row. A segment of identical rows returns exactly that
        row, so that rounding is never reported as a change.
        """
        counts = np.diff(starts, append=outputs.shape[-2])
        if (counts == 1).all():
            return outputs
        first_rows = outputs[..., starts, :]
        equals_first = (outputs == np.repeat(first_rows, counts, axis=-2)).all(-1, keepdims=True)
        is_constant = np.logical_and.reduceat(equals_first, starts, axis=-2)
        means = self._average_segments(outputs, starts, counts[:, None])
        return np.where(is_constant, first_rows, means)

    def _average_segments(self, outputs: Floats, starts: Ints, counts: Ints) -> Floats:
        return np.add.reduceat(outputs, starts, axis=-2) / counts

    def finalize_outputs(self, outputs: Mapping[str, Floats], patients: Ints) -> dict[str, Floats]:
        """Return each selector's outputs, after any step that needs those of the whole cohort."""
        return dict(outputs)

    # Decisions

    @property
    def decisions(self) -> tuple[str, ...]:
        """The names of the possible decisions. Empty for a value without a threshold."""
        return ()

    def compute_decision_scores(self, outputs: Floats) -> Floats:
        """Return (..., decisions) scores whose argmax is the decision.

        Raises:
            InputError: if the task makes no decision.
        """
        raise InputError(
            f"This task makes no decision. Give {Parameter('threshold')}, the value that separates "
            "low from high."
        )

    def decide(self, outputs: Floats) -> Ints:
        """Return the (...) index of each decision. A tie goes to the lower index."""
        return self.compute_decision_scores(outputs).argmax(axis=-1)

    def get_true_decisions(self, targets: Targets) -> Ints | None:
        """Return the correct decision for each target, or None if targets define none."""
        return None

    def compute_margins(self, outputs: Floats, decision: int) -> Floats:
        """Return the (...) margin of `decision`. It is negative where another decision is made."""
        return compute_margin(self.compute_decision_scores(outputs), decision)

    def is_certifiable(self, model: MILModel) -> bool:
        """Return whether `model`'s decision scores are affine in its raw outputs."""
        return True

    def with_threshold(self, threshold: Any) -> Self:
        """Return a copy that decides at `threshold`, or this task if `threshold` is None."""
        if threshold is None:
            return self
        if "threshold" not in self.__dataclass_fields__:
            raise InputError(
                f"{Parameter('threshold')} is for two classes, a value or a risk. This task is "
                f"{self.kind}."
            )
        return replace(self, threshold=threshold)

    def select_slides(self, slide_indices: Ints) -> Self:
        """Return the task with any per-slide thresholds restricted to `slide_indices`."""
        if np.ndim(self.threshold) <= 1:
            return self
        return self.with_threshold(self.threshold[:, :, slide_indices])

    def tune_threshold(self, rule: str, outputs: Floats, targets: Targets) -> float:
        """Return the threshold that `rule` selects on the validation slides' (S, K) `outputs`."""
        raise InputError(
            f"{Parameter('threshold')} takes a number here. {rule!r} is for two classes."
        )

    def compute_default_threshold(self, outputs: Floats) -> float | None:
        """Return the threshold to use if none is given, from the audited (S, K) `outputs`."""
        return None

    def with_positive_class(self, name: str | None) -> Self:
        """Return a copy whose positive class is `name`, or the default one if `name` is None."""
        if name is not None:
            raise InputError(
                f"{Parameter('positive')} is for two unordered classes. This task is {self.kind}."
            )
        return self

    # Metrics

    @property
    def metric_kinds(self) -> set[str]:
        """The task reports every metric that is registered for one of these kinds."""
        return {self.kind, *(["decision"] if self.decisions else [])}

    def list_metrics(self, labelled: bool, requested: Collection[str] = ()) -> list[Metric]:
        """Return the metrics, the primary one first.

        Args:
            labelled: Whether to include those that need labels.
            requested: The names of the optional ones to include.
        """
        metrics = [
            metric
            for metric in METRICS.values()
            if self.metric_kinds.intersection(metric.kinds)
            and (labelled or not metric.needs_labels)
            and (metric.name in requested or not metric.optional)
        ]
        return sorted(
            metrics, key=lambda metric: (metric.name != self.primary, metric.name == "dispersion")
        )

    def compute_chance_level(self, targets: Targets, slide_count: int) -> float:
        """Return the primary metric's expected value for a model that guesses."""
        return 0.0

    @property
    def competing_classes(self) -> Mask:
        """(C, C) whether two classes are outputs of the same model, and so can be confused."""
        groups = np.array(self.groups or [""] * len(self.classes))
        return groups[:, None] == groups

    def build_tables(
        self, scores: Mapping[str, Scores], targets: Targets, weights: Floats
    ) -> dict[str, pd.DataFrame]:
        """Return the task-specific tables, from the deployed models' `scores` by selector."""
        return {}

    # Criteria

    @property
    def score_criteria(self) -> tuple[str, ...]:
        """The metrics that must hold under a selector, the primary one first."""
        return (self.primary,)

    @property
    def decision_criteria(self) -> tuple[str, ...]:
        """The metrics that must also hold if the model is deployed with two decisions."""
        return ("sensitivity", "specificity")

    def compute_decision_skill(self, sample: Sample, scores: Scores) -> Floats:
        """Return the (M, D, R) skill of two decisions, which is 0 for guessing: Youden's J."""
        return METRICS["sensitivity"](sample, scores) + METRICS["specificity"](sample, scores) - 1

    def make_constant_outputs(self, targets: Targets) -> Floats:
        """Return the (K,) outputs of a baseline model that ignores the slide."""
        return np.zeros(len(self.columns))

    def make_ideal_outputs(self, targets: Targets, slide_count: int) -> Floats:
        """Return the (slide_count, K) outputs of a model that makes no error."""
        raise InputError(f"No gate can judge the task {self.kind}.")

    def make_pseudo_observations(self, targets: Targets, reference: Floats) -> PseudoObservations:
        """Return the prior of `stats.bound`, given the (S, K) `reference` outputs."""
        raise InputError(f"No gate can judge the task {self.kind}.")

    def find_missing_classes(self, targets: Targets) -> list[str]:
        """Return the classes that a gate needs patients of, and that `targets` lack."""
        return []

    def find_candidate_orders(self, scores: Scores, targets: Targets) -> list[Ints]:
        """Return permutations of the outputs that may fit `targets` better than their order."""
        return []

    # Training

    def fit_to_targets(self, targets: Targets) -> Self:
        """Return a copy with the statistics of the training `targets` that the loss needs."""
        return self

    @property
    def n_outputs(self) -> int:
        """The output count of a model that is trained for this task."""
        return len(self.columns)

    @property
    def card(self) -> dict[str, Any]:
        """The `ModelMetadata` fields that a checkpoint stores for this task."""
        return {"task": self.kind, "threshold": self.threshold}

    def compute_losses(
        self, model: MILModel, state: Any, views: Views, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each view's (V,) training loss against its target, and the raw outputs."""
        raise InputError(f"No model can be trained for the task {self.kind}.")

    def compute_divergence(self, model: MILModel, teacher: Tensor, student: Tensor) -> Tensor:
        """Return the mean KL(teacher ‖ student), from raw (slides, K) and (policies, slides, K)."""
        raise InputError(f"The teacher term is not defined for the task {self.kind}.")


def compute_kl_divergence(teacher: Tensor, student: Tensor) -> Tensor:
    """Return the mean KL(teacher ‖ student) of float64 probabilities on the last axis."""
    log_student = student.clamp_min(np.finfo(np.float64).tiny).log()
    return (teacher.xlogy(teacher) - teacher * log_student).sum(dim=-1).mean()
