"""Time-to-event prediction and its metrics. The output is a risk, and higher is worse."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from bagshift.core.errors import InputError
from bagshift.core.parameters import Parameter
from bagshift.stats.metrics import metric
from bagshift.stats.ranks import accumulate_rows, count_concordant_pairs
from bagshift.stats.sample import Floats, Ints, Mask, PseudoObservations, Sample, Scores, Targets
from bagshift.tasks.base import NO_TARGETS, compute_kl_divergence
from bagshift.tasks.regression import ScalarTask

if TYPE_CHECKING:
    from torch import Tensor

    from bagshift.models.base import MILModel
    from bagshift.selection.views import Views

TIME_BIN_COUNT = 4


@dataclass(frozen=True)
class Survival(ScalarTask):
    """Targets are (S, 2): the time, and 1 for an event or 0 for a censored patient.

    A model gives a risk, or a hazard logit z for each time bin. The probability of surviving bin k
    is Sₖ = Πⱼ≤ₖ (1 − σ(zⱼ)), and the risk is −Σ Sₖ.
    """

    kind, primary, decision_noun = "survival", "c_index", "risk group"
    has_default_threshold = True
    edges: tuple[float, ...] = field(default=(), compare=False)
    """The boundaries of a trained model's time bins."""

    def read_targets(self, slides: pd.DataFrame) -> Targets:
        if "survival_time" in slides:
            return slides[["survival_time", "survival_event"]].to_numpy(np.float64)
        if "label" in slides:
            raise InputError(
                f"The model predicts survival. Give {Parameter('task', 'survival')}, with "
                f"{Parameter('time_column')} and either {Parameter('event_column')} or "
                f"{Parameter('censored_column')}."
            )
        return NO_TARGETS

    def outputs(self, model: MILModel, raw: Tensor, slide_id: str) -> Floats:
        return model.risks(raw).cpu().numpy()

    @property
    def decisions(self) -> tuple[str, ...]:
        return () if self.threshold is None else ("low risk", "high risk")

    def compute_default_threshold(self, outputs: Floats) -> float | None:
        return float(np.median(outputs))

    def is_certifiable(self, model: MILModel) -> bool:
        return model.n_outputs == 1

    def compute_chance_level(self, targets: Targets, slide_count: int) -> float:
        return 0.5

    def build_tables(
        self, scores: Mapping[str, Scores], targets: Targets, weights: Floats
    ) -> dict[str, pd.DataFrame]:
        """Return each risk group's Kaplan-Meier curve, weighting slides by their draws in it."""
        curves = [
            _estimate_kaplan_meier(targets, group_weights).assign(selector=selector, group=name)
            for selector, view_scores in scores.items()
            for group, name in enumerate(self.decisions)
            if (group_weights := weights * (view_scores.decisions[0] == group).mean(axis=0)).any()
        ]
        columns = ["selector", "group", "time", "survival", "at_risk"]
        return {"survival_curves": pd.concat(curves, ignore_index=True)[columns]}

    @property
    def metric_kinds(self) -> set[str]:
        return {*(["thresholded_survival"] if self.decisions else []), *super().metric_kinds}

    @property
    def decision_criteria(self) -> tuple[str, ...]:
        """No label gives the true risk group, so each group is compared with the reference view."""
        return "high_risk_flip_rate", "low_risk_flip_rate"

    def compute_decision_skill(self, sample: Sample, scores: Scores) -> Floats:
        """Return Somers' D of the risk groups, which is Youden's J for a binary outcome."""
        return 2 * _compute_concordance(sample, scores.decisions * 1.0, scores.fold_indices) - 1

    def make_ideal_outputs(self, targets: Targets, slide_count: int) -> Floats:
        return -_rank_times(targets)[:, None].astype(np.float64)

    def make_pseudo_observations(self, targets: Targets, reference: Floats) -> PseudoObservations:
        """Return the earliest event and the latest censoring, predicted as each other's risk."""
        extremes = np.array([[targets[:, 0].min() - 1, 1], [targets[:, 0].max() + 1, 0]])
        correct = np.array([[reference.max() + 1], [reference.min() - 1]])
        return PseudoObservations(extremes, correct, correct[::-1], np.full(2, 0.25))

    def fit_to_targets(self, targets: Targets) -> Self:
        times = targets[targets[:, 1] == 1, 0]
        if not len(times):
            raise InputError(
                f"No training patient has the event. Check {Parameter('event_column')}."
            )
        return replace(
            self, edges=tuple(np.quantile(times, np.arange(1, TIME_BIN_COUNT) / TIME_BIN_COUNT))
        )

    @property
    def n_outputs(self) -> int:
        return TIME_BIN_COUNT

    def compute_losses(
        self, model: MILModel, state: Any, views: Views, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the discrete-hazard negative log-likelihood, which allows a batch size of 1.

        A patient survived every bin before their last. In the last bin they had the event or, if
        censored, survived.
        """
        import torch

        outputs = model.pool(state, views)
        last_bin = torch.bucketize(targets[:, :1].contiguous(), targets.new_tensor(self.edges))
        bins = torch.arange(TIME_BIN_COUNT, device=last_bin.device)
        has_event = ((bins == last_bin) & (targets[:, 1:] == 1)).to(outputs.dtype)
        bin_losses = torch.nn.functional.binary_cross_entropy_with_logits(
            outputs, has_event, reduction="none"
        )
        return (bin_losses * (bins <= last_bin)).sum(dim=1), outputs

    def compute_divergence(self, model: MILModel, teacher: Tensor, student: Tensor) -> Tensor:
        """Compare the distributions over the event's time bin, with a last bin for no event."""
        from torch.nn.functional import pad

        def to_bin_probabilities(logits: Tensor) -> Tensor:
            survival = pad((-logits).sigmoid().cumprod(-1), (1, 0), value=1)
            return survival * pad(logits.sigmoid(), (0, 1), value=1)

        return compute_kl_divergence(
            to_bin_probabilities(teacher.double()), to_bin_probabilities(student.double())
        )


def _rank_times(targets: Targets) -> Ints:
    """Return each slide's rank by time. At equal times, events precede censoring."""
    return 2 * np.unique(targets[:, 0], return_inverse=True)[1] + (targets[:, 1] == 0)


@metric(
    "C-index",
    "survival",
    undefined="no event comes before another patient's time",
    better="higher",
    groups=lambda targets: targets[None, :, 1] == 1,
)
def c_index(sample: Sample, scores: Scores) -> Floats:
    """Harrell's C-index: the fraction of comparable pairs that the risks rank correctly."""
    return _compute_concordance(sample, scores.value, scores.fold_indices)


def _compute_concordance(sample: Sample, risks: Floats, fold_indices: Ints | None) -> Floats:
    """Return the (M, D, R) C-index of (M, D, S) `risks`, stratified by fold.

    Each fold's model has its own risk scale, so only slides of the same fold form a pair.
    """
    all_ranks = _rank_times(sample.labels)
    order = np.argsort(all_ranks, kind="stable")
    folds = np.zeros_like(order) if fold_indices is None else fold_indices[order]
    risk_rows = risks.reshape(-1, len(order))
    comparable = np.zeros(len(sample.total_weight))
    concordant = np.zeros((len(risk_rows), len(comparable)))
    for indices in (order[folds == fold] for fold in np.unique(folds)):
        ranks, weights = all_ranks[indices], sample.weights[indices]
        has_event = sample.labels[indices, 1] == 1
        cumulative = accumulate_rows(weights.copy())
        later = cumulative[-1] - cumulative[ranks.searchsorted(ranks[has_event], "right") - 1]
        comparable += np.einsum("pr,pr->r", later, weights[has_event])
        concordant += [
            count_concordant_pairs(row[indices], ranks, has_event, weights) for row in risk_rows
        ]
    return (concordant / comparable).reshape(*risks.shape[:2], -1)


def _get_group_mask(group: int, scores: Scores, labels: Targets) -> Mask:
    """Return the (M, 1, S) mask of slides that the reference view puts in risk group `group`."""
    return scores.reference.decisions == group


def _compute_group_flip_rate(group: int, sample: Sample, scores: Scores) -> Floats:
    mask = _get_group_mask(group, scores, sample.labels)
    return sample.sum(mask & (scores.decisions != group)) / sample.sum(mask)


@metric(
    "High-risk flip rate",
    "thresholded_survival",
    needs_labels=False,
    undefined="the reference view calls no slide high risk",
    better="lower",
    denominator=partial(_get_group_mask, 1),
)
def high_risk_flip_rate(sample: Sample, scores: Scores) -> Floats:
    """The fraction of the reference view's high-risk decisions that become low risk."""
    return _compute_group_flip_rate(1, sample, scores)


@metric(
    "Low-risk flip rate",
    "thresholded_survival",
    needs_labels=False,
    undefined="the reference view calls no slide low risk",
    better="lower",
    denominator=partial(_get_group_mask, 0),
)
def low_risk_flip_rate(sample: Sample, scores: Scores) -> Floats:
    """The fraction of the reference view's low-risk decisions that become high risk."""
    return _compute_group_flip_rate(0, sample, scores)


def _estimate_kaplan_meier(targets: Targets, weights: Floats) -> pd.DataFrame:
    """Return the curve, with rows for time 0, each event time and the last time."""
    targets, weights = targets[weights > 0], weights[weights > 0]
    times, time_indices = np.unique(targets[:, 0], return_inverse=True)
    events = np.bincount(time_indices, weights * targets[:, 1])
    at_risk = np.bincount(time_indices, weights)[::-1].cumsum()[::-1]
    is_step = (events > 0) | (times == times[-1])
    return pd.DataFrame(
        {
            "time": np.r_[0, times[is_step]],
            "survival": np.r_[1, np.cumprod(1 - events / at_risk)[is_step]].clip(min=0),
            "at_risk": np.r_[at_risk[0], at_risk[is_step]],
        }
    )
