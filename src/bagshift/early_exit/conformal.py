"""Evidence limits from calibration slides, by conformal risk control (Angelopoulos et al., 2022).

Arrays begin with S slides, then D draws and then, where they have them, C decisions.
"""

import math
from typing import NamedTuple

import numpy as np

from bagshift.early_exit.sequential_test import compute_margins, is_decided
from bagshift.stats.sample import Floats, Ints

TIE_MARGIN = 1e-4
"""Limits are raised by this fraction, so that evidence which ties with one never exceeds it."""
SIGNIFICANCE_LEVEL = 0.05
"""The probability that a bound on the error among the answers is too low."""
ANSWERED_FRACTIONS = (0.9, 0.8, 0.65, 0.5, 0.3)
"""Of the views, those with the largest margins, which stricter limits would still answer."""
BETTING_FRACTION = 0.9


class AnswerRates(NamedTuple):
    """How a rule for a fixed view did on its calibration slides, with each patient counted once."""

    answered: float
    """The fraction of views."""
    error: float | None
    """The fraction of those answers that differ from the whole slide's."""
    bound: float | None
    """An upper confidence bound on `error`."""


def count_required_patients(risk: float) -> int:
    """Return the fewest patients with which a decision can be ruled out at `risk`."""
    return math.ceil(1 / risk - 1 - 1e-9)


def count_required_answers(risk: float) -> int:
    """Return the fewest patients, all answered correctly, that bring the error bound to `risk`."""
    return math.ceil(-math.log(SIGNIFICANCE_LEVEL / 2) / math.log1p(BETTING_FRACTION * risk))


def compute_slide_weights(patients: Ints) -> Floats:
    """Return (S,) weights that sum to 1 for each patient."""
    _, patient_indices, slide_counts = np.unique(patients, return_inverse=True, return_counts=True)
    return 1 / slide_counts[patient_indices]


def compute_limits(max_evidence: Floats, decisions: Ints, patients: Ints, risk: float) -> Floats:
    """Return each decision's lowest limit with (patients' losses + 1) / (patients + 1) ≤ `risk`.

    Args:
        max_evidence: (S, D, C) the highest evidence of any round.
        decisions: (S,) each whole slide's decision.
        patients: (S,) each slide's patient.
        risk: the allowed probability of ruling out the whole slide's decision.
    """
    draw_count, limits = max_evidence.shape[1], np.full(max_evidence.shape[2], np.inf)
    for decision in np.unique(decisions):
        slide_mask = decisions == decision
        patient_count = len(np.unique(patients[slide_mask]))
        if patient_count < count_required_patients(risk):
            continue
        evidence = max_evidence[slide_mask, :, decision].ravel()
        order = np.argsort(-evidence)
        weights = np.repeat(compute_slide_weights(patients[slide_mask]) / draw_count, draw_count)
        allowed_loss = risk * (patient_count + 1) - 1 + 1e-9
        rank = int(np.searchsorted(weights[order].cumsum(), allowed_loss, side="right"))
        limits[decision] = evidence[order[min(rank, len(order) - 1)]] * (1 + TIE_MARGIN)
    return limits


def compute_view_limits(
    scores: Floats, decisions: Ints, patients: Ints, risk: float
) -> tuple[Floats, AnswerRates]:
    """Return the limits for a fixed view, from its (S, D, C) `scores`.

    They are raised until the bound on the error among the answers is within `risk` too. The
    conformal limits take half of `SIGNIFICANCE_LEVEL`, and the stricter candidates share the rest.
    """
    margins, leaders = compute_margins(scores), scores.argmax(axis=-1)
    conformal_limits = compute_limits(margins, decisions, patients, risk)
    floors = np.quantile(np.sort(margins, axis=-1)[..., 1], 1 - np.array(ANSWERED_FRACTIONS))
    patient_indices = np.unique(patients, return_inverse=True)[1]
    weights, half_level = compute_slide_weights(patients), SIGNIFICANCE_LEVEL / 2
    for floor, level in [(0, half_level), *((floor, half_level / len(floors)) for floor in floors)]:
        limits = np.maximum(conformal_limits, floor * (1 + TIE_MARGIN))
        is_answered = is_decided(margins[:, :, None], leaders[:, :, None], limits)[..., 0]
        answers, errors = (
            np.bincount(patient_indices, weights * mask.mean(axis=1)).astype(np.float64)
            for mask in (is_answered, is_answered & (leaders != decisions[:, None]))
        )
        if (bound := compute_error_bound(errors, answers, level)) <= risk:
            return limits, AnswerRates(answers.mean(), errors.sum() / answers.sum(), bound)
    return np.full_like(conformal_limits, np.inf), AnswerRates(0, None, None)


def compute_error_bound(errors: Floats, answers: Floats, significance_level: float) -> float:
    """Return an upper bound on E[errors] / E[answers], from each patient's fractions of views.

    It is the lowest rate that a betting test rejects. If the true rate is r or more, a fixed bet on
    each patient's r × answers − errors multiplies wealth by 1 / `significance_level` with at most
    that probability.
    """
    from scipy.optimize import brentq

    def compute_log_excess(rate: float) -> float:
        log_wealth = np.log1p(BETTING_FRACTION * (rate * answers - errors)).sum()
        return float(log_wealth + np.log(significance_level))

    return float(brentq(compute_log_excess, 0, 1)) if compute_log_excess(1) > 0 else 1.0
