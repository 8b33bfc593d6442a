"""Bootstrap p-values of paired differences, and Holm's adjustment for a family of them."""

import numpy as np
import scipy
from numpy.typing import ArrayLike

from bagshift.stats.estimates import Estimate
from bagshift.stats.metrics import Metric
from bagshift.stats.sample import Floats, Ints, Scores, Targets

SIGNIFICANCE_LEVEL = 0.05


def count_effective_patients(
    metric: Metric, scores: Scores, labels: Targets, patients: Ints
) -> int:
    """Return the patient count of the smallest group that `metric` rests on, such as a class.

    Args:
        metric: the metric.
        scores: of S slides.
        labels: their targets.
        patients: (S,) the index of each slide's patient.
    """
    masks = np.ones(len(patients), bool)
    if metric.denominator is not None:
        masks = metric.denominator(scores, labels)
    elif metric.groups is not None:
        masks = metric.groups(labels)
    return min(len(np.unique(patients[mask])) for mask in masks.reshape(-1, len(patients)))


def compute_p_value(difference: Estimate, patient_count: int) -> float:
    """Return the two-sided p-value of no difference, conditional on the models.

    The estimate over its bootstrap standard error is referred to a t distribution. Unlike a count
    of resamples, this can fall below 1 / resamples, which a large family's adjustment needs.
    `patient_count` is from `count_effective_patients`, since a few patients who all agree give a
    standard error of zero.

    Returns:
        At least 2 / 2^`patient_count`, the smallest p-value of an exact paired permutation test.
        NaN if `difference` has no interval.
    """
    if np.isnan(difference.mean + difference.interval[0]):
        return np.nan
    if not difference.mean or patient_count < 2:
        return 1.0
    with np.errstate(divide="ignore"):
        statistic = abs(difference.mean) / np.nanstd(difference.replicates.mean(axis=0))
    return float(
        max(2 * scipy.special.stdtr(patient_count - 1, -statistic), 2.0 ** (1 - patient_count))
    )


def adjust_holm(p_values: ArrayLike) -> Floats:
    """Return Holm's step-down adjustment of (N,) `p_values`. A NaN stays NaN, and is not a test."""
    adjusted = np.array(p_values, np.float64)
    order = np.argsort(adjusted)[: np.count_nonzero(~np.isnan(adjusted))]
    adjusted[order] = np.maximum.accumulate(adjusted[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)
