"""The metric registry, and the classification metrics. All are computed on weighted slides.

A metric maps a `Sample` and `Scores` to an array of shape (models, draws, weightings), with NaN
where it is undefined. To add one, decorate such a function with `@metric`. A metric of a single
task is defined in that task's module.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from bagshift.stats.curves import CALIBRATION_BIN_COUNT, bin_probabilities, iterate_one_vs_rest
from bagshift.stats.ranks import AveragePrecision, MannWhitney, compute_rank_correlation
from bagshift.stats.sample import Floats, Ints, Mask, Sample, Scores, Targets

type Formula = Callable[[Sample, Scores], Floats]
type Denominator = Callable[[Scores, Targets], Mask]
type Groups = Callable[[Targets], Mask]
type RankCurve = MannWhitney | AveragePrecision
type Direction = Literal["higher", "lower"]


@dataclass(frozen=True)
class Metric:
    """A registered metric. `metric` documents the fields."""

    name: str
    title: str
    formula: Formula
    kinds: tuple[str, ...]
    needs_labels: bool
    in_points: bool
    undefined: str
    better: Direction | None
    denominator: Denominator | None = None
    optional: bool = False
    groups: Groups | None = None

    def __call__(self, sample: Sample, scores: Scores) -> Floats:
        with np.errstate(divide="ignore", invalid="ignore"):
            values = self.formula(sample, scores)
        return np.where(np.isfinite(values), values, np.nan)

    def to_loss[T: (float, Floats)](self, change: T) -> T:
        """Return `change` with the sign that makes a deterioration positive, or the reverse."""
        return change if self.better == "lower" else -change


METRICS: dict[str, Metric] = {}


def metric(
    title: str,
    *kinds: str,
    needs_labels: bool = True,
    in_points: bool = True,
    undefined: str = "only one class is present",
    better: Direction | None = None,
    denominator: Denominator | None = None,
    optional: bool = False,
    groups: Groups | None = None,
) -> Callable[[Formula], Formula]:
    """Register the decorated function as a metric, under the function's name.

    Args:
        title: Its name in a report.
        *kinds: The tasks that report it, from their `metric_kinds`. By default, classification.
        needs_labels: Whether it reads `sample.labels`.
        in_points: Whether reports show it in percent, and its changes in percentage points.
        undefined: The reason to report when it is NaN.
        better: The direction of improvement. Without one, no gate can test it.
        denominator: For a rate among a subset of the slides, a function of (scores, labels) that
            returns the subset's mask, (..., S). A verdict reports the subset's patient count.
        optional: Whether it is computed only if the setting `metrics` or a gate names it.
        groups: For a metric whose precision the smallest of some groups limits, such as the
            classes, a function of the labels that returns their masks, (groups, S).
    """

    def register(formula: Formula) -> Formula:
        name, task_kinds = formula.__name__, kinds or ("classification",)
        METRICS[name] = Metric(
            name,
            title,
            formula,
            task_kinds,
            needs_labels,
            in_points,
            undefined,
            better,
            denominator,
            optional,
            groups,
        )
        return formula

    return register


def _get_class_masks(labels: Targets) -> Mask:
    return labels == np.unique(labels)[:, None]


@metric("QWK", "ordinal", better="higher")
def qwk(sample: Sample, scores: Scores) -> Floats:
    """Quadratic weighted kappa: 1 − E(y − ŷ)² / its value for independent y and ŷ."""
    labels, decisions = sample.labels, scores.decisions
    product_of_means = sample.mean(labels) * sample.mean(decisions)
    expected_error = sample.mean(labels**2 + decisions**2) - 2 * product_of_means
    return (1 - sample.mean((labels - decisions) ** 2) / expected_error) * sample.nan_if_constant


@metric("AUROC", better="higher", groups=_get_class_masks)
def auroc(sample: Sample, scores: Scores) -> Floats:
    """With more than two classes, the one-vs-rest macro average over the classes present."""
    return _average_one_vs_rest(MannWhitney, sample, scores)


@metric("AUPRC", better="higher", optional=True, groups=_get_class_masks)
def auprc(sample: Sample, scores: Scores) -> Floats:
    """The average precision of the positive class, or else its macro average, as for `auroc`."""
    return _average_one_vs_rest(AveragePrecision, sample, scores)


def _average_one_vs_rest(curve_class: type[RankCurve], sample: Sample, scores: Scores) -> Floats:
    """Return the mean area over the one-vs-rest problems of which a weighting has both sides."""
    model_count, draw_count = scores.outputs.shape[:2]
    area_sums = np.zeros((model_count * draw_count, len(sample.total_weight)))
    area_counts = np.zeros(len(sample.total_weight))
    for target, positives, negatives in iterate_one_vs_rest(sample):
        rest = np.unique(sample.labels[negatives])
        totals = sample.class_totals[target], sample.class_totals[rest].sum(axis=0)
        is_defined = totals[0] * totals[1] > 0
        curves, inverse = scores.call_cached(
            _build_curves, curve_class, target, positives, negatives
        )
        areas = np.array([curve.compute_area(sample.weights, *totals) for curve in curves])
        area_sums += np.where(is_defined, areas, 0)[inverse]
        area_counts += is_defined
    return (area_sums / area_counts).reshape(model_count, draw_count, -1)


def _build_curves(
    scores: Scores, curve_class: type[RankCurve], target: int, positives: Ints, negatives: Ints
) -> tuple[list[RankCurve], Ints]:
    """Return a curve for each distinct (model, draw) row of scores, and each row's index."""
    ranking, unique_rows = scores.ranking[..., target], dict[bytes, int]()
    rows = ranking.reshape(-1, ranking.shape[-1])
    inverse = np.array([unique_rows.setdefault(row.tobytes(), len(unique_rows)) for row in rows])
    curves = [
        curve_class(np.frombuffer(row, rows.dtype), positives, negatives) for row in unique_rows
    ]
    return curves, inverse


@metric("Accuracy", better="higher", optional=True)
def accuracy(sample: Sample, scores: Scores) -> Floats:
    return sample.mean(scores.decisions == sample.labels)


@metric(
    "F1",
    undefined="no slide is positive or predicted so",
    better="higher",
    optional=True,
    groups=_get_class_masks,
)
def f1(sample: Sample, scores: Scores) -> Floats:
    """The positive class's, or else the macro average over the classes present or predicted."""
    task, score_sums, class_counts = sample.task, np.zeros(1), np.zeros(1)
    for target in [task.positive] if task.has_positive_class else range(len(task.classes)):
        is_predicted = scores.decisions == target
        totals = sample.sum(is_predicted) + sample.class_totals[target]
        true_positives = sample.sum(is_predicted & sample.is_class[target])
        score_sums = score_sums + 2 * true_positives / np.where(totals, totals, 1)
        class_counts = class_counts + (totals > 0)
    return score_sums / class_counts


@metric("Brier score", in_points=False, better="lower", optional=True)
def brier(sample: Sample, scores: Scores) -> Floats:
    """The squared error summed over classes. For two it is halved, as in scikit-learn."""
    errors = ((scores.values - sample.is_class.T) ** 2).sum(axis=-1)
    return sample.mean(errors) / (2 if len(sample.task.classes) == 2 else 1)


@metric("ECE", better="lower", optional=True)
def ece(sample: Sample, scores: Scores) -> Floats:
    """The expected calibration error, over the bins of `bin_probabilities`."""
    bins, probabilities, outcomes = scores.call_cached(bin_probabilities, sample.labels)
    errors = outcomes - probabilities
    gaps = [sample.mean(errors * (bins == index)) for index in range(CALIBRATION_BIN_COUNT)]
    return np.abs(gaps).sum(axis=0)


@metric("Balanced accuracy", better="higher", groups=_get_class_masks)
def balanced_accuracy(sample: Sample, scores: Scores) -> Floats:
    return sample.class_balanced.mean(scores.decisions == sample.labels) * sample.nan_if_constant


@metric("Log loss", in_points=False, better="lower")
def log_loss(sample: Sample, scores: Scores) -> Floats:
    probabilities = scores.call_cached(Scores.get_probability, sample.labels)
    return sample.mean(-np.log(np.maximum(probabilities, np.finfo(float).eps)))


@metric("Ranked probability score", "ordinal", in_points=False, better="lower")
def ranked_probability_score(sample: Sample, scores: Scores) -> Floats:
    cumulative_errors = np.cumsum(scores.values - sample.is_class.T, axis=-1)[..., :-1]
    return sample.mean((cumulative_errors**2).mean(axis=-1))


@metric(
    "Spearman ρ",
    *("ordinal", "regression"),
    in_points=False,
    undefined="the labels or predictions are all equal",
    better="higher",
)
def spearman(sample: Sample, scores: Scores) -> Floats:
    model_count, draw_count, slide_count = scores.value.shape
    rows = scores.value.reshape(-1, slide_count)
    correlations = compute_rank_correlation(rows, sample.labels, sample.weights)
    return correlations.reshape(model_count, draw_count, -1) * sample.nan_if_constant


def _get_truth_mask(is_positive: bool, scores: Scores, labels: Targets) -> Mask:
    """Return the slides whose label is positive or, if not `is_positive`, negative."""
    is_truly_positive = np.asarray(scores.task.get_true_decisions(labels) == scores.task.positive)
    return is_truly_positive == is_positive


def _compute_recall(is_positive: bool, sample: Sample, scores: Scores) -> Floats:
    mask = _get_truth_mask(is_positive, scores, sample.labels)
    is_correct = (scores.decisions == scores.task.positive) == is_positive
    return sample.sum(is_correct & mask) / sample.sum(mask)


@metric(
    "Sensitivity",
    *("binary", "thresholded_regression"),
    undefined="no positive slide is present",
    better="higher",
    denominator=partial(_get_truth_mask, True),
)
def sensitivity(sample: Sample, scores: Scores) -> Floats:
    return _compute_recall(True, sample, scores)


@metric(
    "Specificity",
    *("binary", "thresholded_regression"),
    undefined="no negative slide is present",
    better="higher",
    denominator=partial(_get_truth_mask, False),
)
def specificity(sample: Sample, scores: Scores) -> Floats:
    return _compute_recall(False, sample, scores)


@metric("True-class probability", better="higher")
def true_probability(sample: Sample, scores: Scores) -> Floats:
    return sample.mean(scores.call_cached(Scores.get_probability, sample.labels))


@metric("True-class margin", better="higher")
def true_margin(sample: Sample, scores: Scores) -> Floats:
    return sample.mean(scores.call_cached(Scores.compute_probability_margin, sample.labels))


@metric(
    "Skill loss",
    undefined="the reference view is no better than chance",
    better="lower",
    groups=_get_class_masks,
)
def skill_loss(sample: Sample, scores: Scores) -> Floats:
    """The relative drop in (balanced accuracy − chance) / (1 − chance)."""
    class_counts = sample.task.competing_classes.sum(axis=1)[sample.labels]
    chance = sample.class_balanced.mean(1 / class_counts)
    reference_accuracy = balanced_accuracy(sample, scores.reference)
    skill = np.where(reference_accuracy - chance > 1e-9, reference_accuracy - chance, np.nan)
    return (reference_accuracy - balanced_accuracy(sample, scores)) / skill


@metric("Flip rate", "decision", needs_labels=False, better="lower")
def flip_rate(sample: Sample, scores: Scores) -> Floats:
    return sample.mean(scores.decisions != scores.reference.decisions)


@metric("Probability shift", needs_labels=False)
def probability_shift(sample: Sample, scores: Scores) -> Floats:
    """The change in the probability of the class that the reference view predicts."""
    classes = scores.reference.decisions
    return sample.mean(scores.get_probability(classes) - scores.reference.get_probability(classes))


@metric("Predicted-positive rate", "binary", needs_labels=False)
def positive_rate(sample: Sample, scores: Scores) -> Floats:
    return sample.mean(scores.decisions == sample.task.positive)


@metric("Expected-grade shift", "ordinal", needs_labels=False, in_points=False)
def grade_shift(sample: Sample, scores: Scores) -> Floats:
    return sample.mean(scores.value - scores.reference.value)


@metric(
    "Dispersion",
    *("classification", "value"),
    needs_labels=False,
    in_points=False,
    undefined="there is only one draw",
)
def dispersion(sample: Sample, scores: Scores) -> Floats:
    """The mean over slides of the SD across draws. Its contrast with a control is its excess."""
    values = sample.task.get_dispersion_values(scores, sample.labels)
    squares = ((values - values.mean(axis=1, keepdims=True)) ** 2).sum(axis=1, keepdims=True)
    degrees_of_freedom = values.shape[1] - 1 if scores.reference_scores else 1
    return sample.mean(np.sqrt(squares / degrees_of_freedom))
