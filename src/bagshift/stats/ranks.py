"""Rank statistics under many weightings, which share one sort."""

import math

import numpy as np
import scipy
from numpy.typing import NDArray

from bagshift.stats.sample import Floats, Ints, Mask

MAX_DENSE_SLIDES = 160
"""Up to this many slides, a dense matrix of all pairs is faster than another recursion."""


class MannWhitney:
    """The Mann-Whitney statistic of the slides at `positives` against those at `negatives`."""

    def __init__(self, scores: Floats, positives: Ints, negatives: Ints) -> None:
        self._positives = positives[np.argsort(scores[positives])]
        # Each negative is outranked by all sorted positives from some index on. Half its weight is
        # added at each end of its tie range, and `compute_u` takes the cumulative sum.
        sorted_scores, negative_scores = scores[self._positives], scores[negatives]
        indices = (
            sorted_scores.searchsorted(negative_scores, "left"),
            sorted_scores.searchsorted(negative_scores, "right"),
        )
        self._increments = scipy.sparse.csr_array(
            (np.full(2 * len(negatives), 0.5), (np.concatenate(indices), np.tile(negatives, 2))),
            shape=(len(positives) + 1, len(scores)),
        )

    def compute_u(self, weights: Floats) -> Floats:
        """Return the (R,) weight of pairs in which the positive scores higher. Ties count half."""
        outranked_weights = accumulate_rows((self._increments @ weights)[:-1])
        return np.einsum("pr,pr->r", outranked_weights, weights[self._positives])

    def compute_area(
        self, weights: Floats, positive_total: Floats, negative_total: Floats
    ) -> Floats:
        """Return the (R,) area under the ROC curve, given each side's (R,) total weight."""
        return self.compute_u(weights) / (positive_total * negative_total)


class AveragePrecision:
    """The average precision of the slides at `positives` against those at `negatives`."""

    def __init__(self, scores: Floats, positives: Ints, negatives: Ints) -> None:
        # Each positive score is a threshold. A slide is counted from the first one that it reaches.
        thresholds = np.unique(-scores[positives])
        self._positives, self._negatives = (
            scipy.sparse.csr_array(
                (np.ones(len(slides)), (thresholds.searchsorted(-scores[slides]), slides)),
                shape=(len(thresholds) + 1, len(scores)),
            )[:-1]
            for slides in (positives, negatives)
        )

    def compute_area(
        self, weights: Floats, positive_total: Floats, negative_total: Floats
    ) -> Floats:
        """Return the (R,) weighted mean, over the positives, of the precision at their score."""
        gains = self._positives @ weights
        true_positives = accumulate_rows(gains.copy())
        selected = true_positives + accumulate_rows(self._negatives @ weights)
        precisions = true_positives / np.where(selected, selected, 1)
        return np.einsum("tr,tr->r", gains, precisions) / positive_total


def count_concordant_pairs(
    scores: Floats, time_ranks: Ints, has_event: Mask, weights: Floats
) -> Floats:
    """Return the (R,) weight of pairs in which a slide with an event outscores a later slide.

    Slides must be sorted by `time_ranks`. Tied scores count half. The slides are split in two
    recursively, and pairs across a split are counted by rank, so the cost is subquadratic.
    """
    slide_count = len(time_ranks)
    if slide_count <= MAX_DENSE_SLIDES:
        is_comparable = time_ranks[has_event, None] < time_ranks
        concordance = (np.sign(scores[has_event, None] - scores) + 1) / 2 * is_comparable
        return np.einsum("pr,pr->r", concordance @ weights, weights[has_event])
    boundaries = np.flatnonzero(np.diff(time_ranks)) + 1
    if not len(boundaries):
        return np.zeros(weights.shape[1])
    split = boundaries[np.abs(boundaries - slide_count / 2).argmin()]
    earlier_events, later_slides = np.flatnonzero(has_event[:split]), np.arange(split, slide_count)
    total = MannWhitney(scores, earlier_events, later_slides).compute_u(weights)
    for half in (slice(split), slice(split, None)):
        total += count_concordant_pairs(
            scores[half], time_ranks[half], has_event[half], weights[half]
        )
    return total


def compute_rank_correlation(rows: Floats, targets: NDArray, weights: Floats) -> Floats:
    """Return the (N, R) Spearman correlation of (N, S) `rows` with (S,) `targets`.

    `weights` (S, R) are frequency weights.
    """
    tie_groups, ranks, target_squares = _compute_ranks(targets, weights)
    weighted_ranks = (tie_groups.T @ ranks) * weights
    correlations = []
    for values in rows:
        tie_groups, ranks, squares = _compute_ranks(values, weights)
        covariance = np.einsum("gr,gr->r", ranks, tie_groups @ weighted_ranks)
        correlations.append(covariance / np.sqrt(target_squares * squares))
    return np.array(correlations)


def _compute_ranks(
    values: NDArray, weights: Floats
) -> tuple[scipy.sparse.csr_array, Floats, Floats]:
    """Return the groups of tied values (G, S), their centred mid-ranks (G, R), and Σ w rank²."""
    _, group_indices = np.unique(values, return_inverse=True)
    tie_groups = scipy.sparse.csr_array(
        (np.ones(len(values)), (group_indices, np.arange(len(values))))
    )
    totals = tie_groups @ weights
    ranks = accumulate_rows(totals.copy())
    ranks -= ranks[-1] / 2
    ranks -= totals / 2
    return tie_groups, ranks, np.einsum("gr,gr,gr->r", totals, ranks, ranks)


def accumulate_rows(rows: Floats) -> Floats:
    """Compute the cumulative sum over axis 0 in place. Blocks of √n rows make it 5× `np.cumsum`."""
    block_size = max(1, math.isqrt(len(rows)))
    for offset in range(1, block_size):
        rows[offset::block_size] += rows[offset - 1 : -1 : block_size]
    for start in range(block_size, len(rows), block_size):
        rows[start : start + block_size] += rows[start - 1]
    return rows
