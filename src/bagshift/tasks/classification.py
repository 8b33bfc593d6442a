"""Binary, multiclass, ordinal and sigmoid-per-class classification. Outputs are logits."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import scipy

from bagshift.core.errors import InputError, raise_problems, suggest_name
from bagshift.core.parameters import Parameter
from bagshift.data.tables.labels import find_unknown_labels, map_labels_to_indices, to_label_key
from bagshift.stats.curves import FALSE_POSITIVE_RATES, compute_reliability_curve, compute_roc_curve
from bagshift.stats.metrics import METRICS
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
from bagshift.tasks.base import NO_TARGETS, Task, compute_kl_divergence

if TYPE_CHECKING:
    from torch import Tensor

    from bagshift.models.base import MILModel
    from bagshift.selection.views import Views

NEGATIVE_CLASS_PATTERN = re.compile(
    r"(normal|benign|healthy|control|neg(ative)?|non?|wt|wild.?type)([\W_].*)?"
)
NO_CLASS_NAME = "none of them"
MAX_LOGIT = 1e100
"""A finite logit that exceeds any model's."""
THRESHOLD_TOLERANCE = 2e-7
"""A logit this close to a threshold counts as equal to it: the precision of float32."""
TIE_DECIMALS = 12
"""Decimals to round to, so that equal probabilities still tie after a logarithm."""


@dataclass(frozen=True)
class Classification(Task):
    """The base of tasks with classes. The decision is the most probable class."""

    decision_noun = "prediction"
    classes: tuple[str, ...] = ()

    def read_targets(self, slides: pd.DataFrame) -> Targets:
        if "label" not in slides:
            return NO_TARGETS
        labels = slides["label"].tolist()
        raise_problems(find_unknown_labels(slides["slide_id"].tolist(), labels, self.classes))
        index = map_labels_to_indices(labels, self.classes)
        return np.array([index[label] for label in labels], dtype=np.int64)

    def get_default_strata(self, targets: Targets) -> Ints | None:
        return targets

    def group_targets(self, targets: Targets) -> dict[str, Mask]:
        return {self.classes[index]: targets == index for index in np.unique(targets)}

    def is_positive(self, targets: Targets) -> Mask:
        """With more than two classes, all but the first are positive."""
        return targets != 1 - self.positive

    def outputs(self, model: MILModel, raw: Tensor, slide_id: str) -> Floats:
        logits, model_classes = model.logits(raw).cpu().numpy(), model.card.classes
        if model_classes is None or model_classes == self.classes:
            if logits.shape[1] != len(self.classes):
                raise InputError(
                    f"{model.card.name} predicts {logits.shape[1]} classes on slide {slide_id!r}, "
                    f"but the audit has {len(self.classes)}. Check {Parameter('classes')}."
                )
            return logits
        expanded = np.full((len(logits), len(self.classes)), -np.inf)
        expanded[:, [self.classes.index(name) for name in model_classes]] = logits
        return expanded

    @property
    def columns(self) -> list[str]:
        return [f"prob_{index}" for index in range(len(self.classes))]

    @property
    def output_columns(self) -> list[str]:
        return [f"logit_{index}" for index in range(len(self.classes))]

    def to_probabilities(self, outputs: Floats) -> Floats:
        return scipy.special.softmax(outputs, axis=-1)

    def to_ranking(self, outputs: Floats) -> Floats:
        """Return the log odds. For a dominant class, log(1 − p) is the others' log-sum-exp."""
        if outputs.shape[-1] == 2:
            return (outputs - outputs[..., ::-1]).round(TIE_DECIMALS)
        log_p = scipy.special.log_softmax(outputs, axis=-1)
        is_dominant = log_p > np.log(0.6)
        with np.errstate(divide="ignore"):
            others = scipy.special.logsumexp(
                np.where(is_dominant, -np.inf, log_p), axis=-1, keepdims=True
            )
            return (log_p - np.where(is_dominant, others, np.log1p(-np.exp(log_p)))).round(
                TIE_DECIMALS
            )

    def to_scalar(self, values: Floats) -> Floats:
        return (values @ np.arange(values.shape[-1])).round(TIE_DECIMALS)

    def get_tracked_values(self, scores: Scores, targets: Targets) -> Floats:
        return scores.get_probability(targets if len(targets) else scores.reference.decisions)

    def _average_segments(self, outputs: Floats, starts: Ints, counts: Ints) -> Floats:
        return _average_log_segments(scipy.special.log_softmax(outputs, axis=-1), starts, counts)

    @property
    def decisions(self) -> tuple[str, ...]:
        return self.classes

    def compute_decision_scores(self, outputs: Floats) -> Floats:
        return outputs

    def get_true_decisions(self, targets: Targets) -> Ints | None:
        return targets if len(targets) else None

    def compute_margins(self, outputs: Floats, decision: int) -> Floats:
        """Return the margins as differences of probabilities."""
        logits = self.compute_decision_scores(outputs).clip(max=MAX_LOGIT)
        return compute_margin(scipy.special.softmax(logits, axis=-1), decision)

    @property
    def metric_kinds(self) -> set[str]:
        return {"classification", *super().metric_kinds}

    def build_tables(
        self, scores: Mapping[str, Scores], targets: Targets, weights: Floats
    ) -> dict[str, pd.DataFrame]:
        """Return each selector's ROC and reliability curve, unless only one class is present."""
        sample, roc_curves, reliability_curves = Sample(self, targets, weights[:, None]), [], []
        for selector, view_scores in scores.items():
            if (rates := compute_roc_curve(sample, view_scores)) is None:
                return {}
            key, area = {"selector": selector}, METRICS["auroc"](sample, view_scores).mean()
            roc = {"false_positive_rate": FALSE_POSITIVE_RATES, "true_positive_rate": rates}
            roc_curves.append(pd.DataFrame({**key, **roc, "auroc": area}))
            reliability = compute_reliability_curve(sample, view_scores)
            reliability_curves.append(pd.DataFrame({**key, **reliability}))
        return {
            "roc_curves": pd.concat(roc_curves, ignore_index=True),
            "reliability_curves": pd.concat(reliability_curves, ignore_index=True),
        }

    def make_constant_outputs(self, targets: Targets) -> Floats:
        """Return the log prevalences."""
        prevalences = np.bincount(targets, minlength=len(self.classes)) / len(targets)
        return np.log(prevalences.clip(min=np.finfo(float).eps))

    def make_ideal_outputs(self, targets: Targets, slide_count: int) -> Floats:
        return np.where(np.arange(len(self.classes)) == targets[:, None], 0, -MAX_LOGIT)

    def make_pseudo_observations(self, targets: Targets, reference: Floats) -> PseudoObservations:
        """Return one per class present, misclassified as another class, preferably one present."""
        present = np.unique(targets)
        preferences = self.competing_classes * (1 + np.isin(np.arange(len(self.classes)), present))
        np.fill_diagonal(preferences, 0)
        wrong_classes = preferences[present].argmax(axis=1)
        correct = self.make_ideal_outputs(present, len(present))
        incorrect = self.make_ideal_outputs(wrong_classes, len(present))
        incorrect[np.arange(len(present)), present] *= 2
        return PseudoObservations(present, correct, incorrect, np.full(len(present), 0.5))

    def find_missing_classes(self, targets: Targets) -> list[str]:
        required = np.flatnonzero(self.competing_classes[np.unique(targets)].any(axis=0))
        return [self.classes[index] for index in np.setdiff1d(required, targets)]

    def find_candidate_orders(self, scores: Scores, targets: Targets) -> list[Ints]:
        """Return the optimal assignments of outputs to classes, by decision and by probability."""
        from scipy.optimize import linear_sum_assignment

        classes = np.arange(len(self.classes))
        is_class = classes[:, None] == targets
        class_weights = is_class / is_class.sum(axis=1, keepdims=True).clip(min=1)
        orders = []
        for predicted in (scores.decisions[0, 0, :, None] == classes, scores.values[0, 0]):
            agreement = class_weights @ predicted - ~self.competing_classes * len(classes)
            agreement += 1e-9 * np.eye(len(classes))  # Ties keep the stated order.
            orders.append(linear_sum_assignment(agreement, maximize=True)[1])
        return [order for order in np.unique(orders, axis=0) if (order != classes).any()]

    @property
    def card(self) -> dict[str, Any]:
        return {"classes": self.classes, "ordinal": self.ordered}

    def compute_losses(
        self, model: MILModel, state: Any, views: Views, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the cross-entropy, plus the architecture's own auxiliary loss if it has one."""
        return model.losses(state, views, targets)

    def compute_divergence(self, model: MILModel, teacher: Tensor, student: Tensor) -> Tensor:
        student_probabilities = model.probabilities(student.flatten(0, 1)).unflatten(
            0, student.shape[:2]
        )
        return compute_kl_divergence(model.probabilities(teacher), student_probabilities)


@dataclass(frozen=True)
class Binary(Classification):
    """Two classes. The decision is positive if its probability is at least `threshold`."""

    kind, primary, has_positive_class = "binary", "auroc", True
    positive: int = 1
    threshold: Any = None

    def __post_init__(self) -> None:
        if isinstance(self.threshold, float | int) and not 0 < self.threshold < 1:
            raise InputError(
                f"{Parameter('threshold')} is a probability between 0 and 1, not {self.threshold}."
            )

    def with_positive_class(self, name: str | None) -> Self:
        """By default the second class is positive, unless it alone is named like "normal"."""
        keys = list(map(to_label_key, self.classes))
        if name is None:
            is_negative = [bool(NEGATIVE_CLASS_PATTERN.fullmatch(key)) for key in keys]
            return replace(self, positive=int(is_negative != [False, True]))
        if to_label_key(name) not in keys:
            raise InputError(
                f"{Parameter('positive')}: {name!r} is not a class. "
                f"{suggest_name(name, self.classes)}"
            )
        return replace(self, positive=keys.index(to_label_key(name)))

    def compute_decision_scores(self, outputs: Floats) -> Floats:
        if self.threshold is None:
            return outputs
        scores = outputs.copy()
        scores[..., self.positive] += THRESHOLD_TOLERANCE - scipy.special.logit(self.threshold)
        return scores

    def tune_threshold(self, rule: str, outputs: Floats, targets: Targets) -> float:
        """Return the threshold that `rule` selects on the validation slides.

        `youden` maximises sensitivity + specificity. `sensitivity=0.95` selects the highest
        threshold that reaches that value, and `specificity=0.95` the lowest.
        """
        log_odds, is_positive = (
            self.to_ranking(outputs)[:, self.positive],
            self.is_positive(targets),
        )
        if is_positive.all() or not is_positive.any():
            raise InputError(
                f"{Parameter('threshold')}: {rule!r} needs validation slides of both classes."
            )
        thresholds = np.unique(log_odds)[::-1]
        positives, negatives = np.sort(log_odds[is_positive]), np.sort(log_odds[~is_positive])
        sensitivity = 1 - positives.searchsorted(thresholds) / len(positives)
        specificity = negatives.searchsorted(thresholds) / len(negatives)
        name, _, level = rule.partition("=")
        if name == "youden":
            best = (sensitivity + specificity).round(TIE_DECIMALS).argmax()
        elif name == "sensitivity":
            best = np.flatnonzero(sensitivity.round(TIE_DECIMALS) >= float(level))[0]
        elif len(feasible := np.flatnonzero(specificity.round(TIE_DECIMALS) >= float(level))):
            best = feasible[-1]
        else:
            raise InputError(
                f"{Parameter('threshold')}: no threshold reaches {rule} on the validation slides."
            )
        # Round down, so that the slide at the threshold is positive even if its softmax saturates.
        probability = scipy.special.softmax([0, min(thresholds[best], MAX_LOGIT)])[1] * (
            1 - 4 * np.finfo(float).eps
        )
        return float(max(probability, np.finfo(float).tiny))

    def compute_chance_level(self, targets: Targets, slide_count: int) -> float:
        return 0.5

    def find_candidate_orders(self, scores: Scores, targets: Targets) -> list[Ints]:
        return [np.array([1, 0])]

    @property
    def card(self) -> dict[str, Any]:
        positive = None if self.threshold is None else self.classes[self.positive]
        return super().card | {"threshold": self.threshold, "positive": positive}


@dataclass(frozen=True)
class Multiclass(Classification):
    kind, primary = "multiclass", "balanced_accuracy"
    groups: tuple[str, ...] = ()

    def compute_chance_level(self, targets: Targets, slide_count: int) -> float:
        return float(np.mean(1 / self.competing_classes.sum(axis=1)[np.unique(targets)]))


@dataclass(frozen=True)
class Ordinal(Classification):
    """Ordered grades."""

    kind, primary, decision_noun, ordered = "ordinal", "qwk", "grade", True

    def get_default_strata(self, targets: Targets) -> Ints | None:
        """QWK depends on the grade distribution, so stratifying would make intervals too narrow."""
        return None

    def get_dispersion_values(self, scores: Scores, targets: Targets) -> Floats:
        return scores.value / (len(self.classes) - 1)

    def make_pseudo_observations(self, targets: Targets, reference: Floats) -> PseudoObservations:
        """Return one at each extreme grade, predicted as the opposite extreme."""
        extremes = np.array([0, len(self.classes) - 1])
        correct = self.make_ideal_outputs(extremes, 2)
        return PseudoObservations(extremes, correct, correct[::-1], np.full(2, 0.25))

    def find_missing_classes(self, targets: Targets) -> list[str]:
        return []


@dataclass(frozen=True)
class SigmoidPerClass(Classification):
    """DSMIL's rule: each output has a sigmoid and a threshold. The last class is "none".

    Outputs are the log sigmoids, followed by the log probability that no class is present. If
    several classes reach their thresholds, the decision is the one with the largest margin.
    """

    kind, primary = "sigmoid_per_class", "balanced_accuracy"
    threshold: Any = None

    def with_threshold(self, threshold: Any) -> Self:
        if isinstance(threshold, float | int):
            threshold = [threshold] * (len(self.classes) - 1)
        return super().with_threshold(
            tuple(threshold) if isinstance(threshold, list) else threshold
        )

    def outputs(self, model: MILModel, raw: Tensor, slide_id: str) -> Floats:
        log_p = model.logits(raw).cpu().numpy()
        return np.column_stack([log_p, _compute_log_complement(log_p).sum(axis=1)])

    def to_probabilities(self, outputs: Floats) -> Floats:
        """Return the sigmoids, which need not sum to 1."""
        return np.exp(outputs)

    def to_ranking(self, outputs: Floats) -> Floats:
        return outputs - _compute_log_complement(outputs)

    def _average_segments(self, outputs: Floats, starts: Ints, counts: Ints) -> Floats:
        return _average_log_segments(outputs, starts, counts)

    def compute_decision_scores(self, outputs: Floats) -> Floats:
        scores = self.to_ranking(outputs)
        scores[..., :-1] += THRESHOLD_TOLERANCE - scipy.special.logit(self.threshold)
        scores[..., -1] = 0
        return scores

    def is_certifiable(self, model: MILModel) -> bool:
        return False

    def is_positive(self, targets: Targets) -> Mask:
        return targets < len(self.classes) - 1

    def compute_chance_level(self, targets: Targets, slide_count: int) -> float:
        return 1 / (len(self.classes) - 1)

    def find_missing_classes(self, targets: Targets) -> list[str]:
        return [name for name in super().find_missing_classes(targets) if name != self.classes[-1]]

    def find_candidate_orders(self, scores: Scores, targets: Targets) -> list[Ints]:
        orders = super().find_candidate_orders(scores, targets)
        return [order for order in orders if order[-1] == len(order) - 1]

    @property
    def card(self) -> dict[str, Any]:
        return {"classes": self.classes[:-1], "output_thresholds": self.threshold}


def make_classification_task(classes: tuple[str, ...], ordinal: bool = False) -> Classification:
    """Return the ordinal, binary or multiclass task for `classes`."""
    if ordinal:
        return Ordinal(classes)
    return Binary(classes).with_positive_class(None) if len(classes) == 2 else Multiclass(classes)


def _average_log_segments(logs: Floats, starts: Ints, counts: Ints) -> Floats:
    with np.errstate(invalid="ignore"):  # Outputs are NaN where a selector does not apply.
        return np.logaddexp.reduceat(logs, starts, axis=-2) - np.log(counts)


def _compute_log_complement(log_p: Floats) -> Floats:
    """Return log(1 − p), clipped to be finite."""
    return np.log(np.maximum(-np.expm1(log_p), np.finfo(float).tiny))
