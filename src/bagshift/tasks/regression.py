"""Regression of one value per slide, such as an HRD score, and its metrics."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from bagshift.core.errors import InputError
from bagshift.core.parameters import Parameter
from bagshift.stats.metrics import metric
from bagshift.stats.sample import Floats, Ints, PseudoObservations, Sample, Scores, Targets
from bagshift.tasks.base import NO_TARGETS, Task

if TYPE_CHECKING:
    from torch import Tensor

    from bagshift.models.base import MILModel
    from bagshift.selection.views import Views

EXTREME_QUANTILES = (0.02, 0.98)
CONSTANT_INPUT_REASON = "the labels or predictions are all equal"


@dataclass(frozen=True)
class ScalarTask(Task):
    """A task with one output. With a `threshold`, the decision is high at or above it."""

    ordered = True
    threshold: Any = None

    def outputs(self, model: MILModel, raw: Tensor, slide_id: str) -> Floats:
        values = model.values(raw).cpu().numpy().reshape(len(raw), -1)
        if values.shape[1] > 1:
            raise InputError(
                f"{model.card.name} gives {values.shape[1]} outputs, and {self.kind} takes one. "
                f"Choose it with {Parameter('output')}."
            )
        return values

    @property
    def columns(self) -> list[str]:
        return ["value"]

    @property
    def decisions(self) -> tuple[str, ...]:
        return () if self.threshold is None else ("low", "high")

    def compute_decision_scores(self, outputs: Floats) -> Floats:
        if self.threshold is None:
            return super().compute_decision_scores(outputs)
        excess = outputs[..., 0] - np.nextafter(self.threshold, -np.inf)
        return np.stack([np.zeros_like(excess), excess], axis=-1)

    @property
    def metric_kinds(self) -> set[str]:
        return {"value", *super().metric_kinds}


@dataclass(frozen=True)
class Regression(ScalarTask):
    kind, primary = "regression", "ccc"
    scale: tuple[float, float] = field(default=(0.0, 1.0), compare=False)
    """The training targets' mean and SD."""

    def read_targets(self, slides: pd.DataFrame) -> Targets:
        if "label" not in slides:
            return NO_TARGETS
        values = pd.to_numeric(slides["label"], errors="coerce").to_numpy(np.float64)
        if not np.isfinite(values).all():
            raise InputError(
                f"Regression needs labels that are numbers. Check {Parameter('label_column')}."
            )
        return values

    def get_true_decisions(self, targets: Targets) -> Ints | None:
        return self.decide(targets[:, None]) if len(targets) and self.decisions else None

    @property
    def metric_kinds(self) -> set[str]:
        return {*(["thresholded_regression"] if self.decisions else []), *super().metric_kinds}

    @property
    def score_criteria(self) -> tuple[str, ...]:
        """A biased model has a low CCC, which bounds its loss however far the correlation falls."""
        return self.primary, "pearson"

    def make_constant_outputs(self, targets: Targets) -> Floats:
        return np.median(targets)[None]

    def make_ideal_outputs(self, targets: Targets, slide_count: int) -> Floats:
        return targets[:, None]

    def make_pseudo_observations(self, targets: Targets, reference: Floats) -> PseudoObservations:
        """Return one at each of the `EXTREME_QUANTILES` of `targets`, predicted as the other.

        Errors are unbounded, so a worst case must be assumed. The minimum and maximum grow with
        the cohort, and with them no cohort under about 600 Gaussian targets could pass.
        """
        low, high = np.quantile(targets, EXTREME_QUANTILES, method="inverted_cdf")
        if self.decisions:  # Each decision needs a pseudo-observation, however rare it is.
            below, above = targets < np.min(self.threshold), targets >= np.max(self.threshold)
            low = min(low, max(targets[below], default=low))
            high = max(high, min(targets[above], default=high))
        outputs = np.array([[low], [high]])
        return PseudoObservations(outputs[:, 0], outputs, outputs[::-1], np.full(2, 0.25))

    def fit_to_targets(self, targets: Targets) -> Self:
        return replace(self, scale=(float(targets.mean()), float(targets.std()) or 1.0))

    @property
    def card(self) -> dict[str, Any]:
        return super().card | {"target_scale": self.scale}

    def compute_losses(
        self, model: MILModel, state: Any, views: Views, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the squared error in standardised targets."""
        outputs, (mean, sd) = model.pool(state, views), self.scale
        return (outputs[:, 0] - ((targets - mean) / sd).to(outputs.dtype)) ** 2, outputs

    def compute_divergence(self, model: MILModel, teacher: Tensor, student: Tensor) -> Tensor:
        """Treat each standardised value as the mean of a Gaussian of variance 1."""
        return ((student.double() - teacher.double()) ** 2).mean() / 2


def _compute_moments(sample: Sample, scores: Scores) -> tuple[Floats, Floats, Floats, Floats]:
    """Return the variances of labels and predictions, their covariance, and the mean error.

    Both are centred first, to avoid catastrophic cancellation.
    """
    label_offset, value_offset = sample.labels.mean(), scores.value.mean(axis=-1, keepdims=True)
    labels, values = sample.labels - label_offset, scores.value - value_offset
    label_mean, value_mean = sample.mean(labels), sample.mean(values)
    return (
        (sample.mean(labels**2) - label_mean**2) * sample.nan_if_constant,
        sample.mean(values**2) - value_mean**2,
        sample.mean(labels * values) - label_mean * value_mean,
        value_mean - label_mean + value_offset - label_offset,
    )


@metric("Concordance (CCC)", "regression", undefined="the labels are all equal", better="higher")
def ccc(sample: Sample, scores: Scores) -> Floats:
    """Lin's concordance correlation, which also falls with an offset or a change of scale."""
    label_variance, value_variance, covariance, mean_error = _compute_moments(sample, scores)
    return 2 * covariance / (label_variance + value_variance + mean_error**2)


@metric(
    "Pearson r", "regression", in_points=False, undefined=CONSTANT_INPUT_REASON, better="higher"
)
def pearson(sample: Sample, scores: Scores) -> Floats:
    label_variance, value_variance, covariance, _ = _compute_moments(sample, scores)
    return covariance / np.sqrt(label_variance * value_variance)


@metric("Mean absolute error", "regression", in_points=False, better="lower")
def mae(sample: Sample, scores: Scores) -> Floats:
    return sample.mean(np.abs(scores.value - sample.labels))


@metric("Bias", "regression", in_points=False)
def bias(sample: Sample, scores: Scores) -> Floats:
    return sample.mean(scores.value - sample.labels)


@metric("Mean absolute shift", "value", needs_labels=False, in_points=False, better="lower")
def absolute_shift(sample: Sample, scores: Scores) -> Floats:
    """The mean absolute difference from the reference view's value, in the target's unit."""
    return sample.mean(np.abs(scores.value - scores.reference.value))


@metric("Mean shift", "value", needs_labels=False, in_points=False)
def value_shift(sample: Sample, scores: Scores) -> Floats:
    return sample.mean(scores.value - scores.reference.value)
