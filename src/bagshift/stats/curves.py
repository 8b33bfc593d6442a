"""A classifier's ROC and reliability curves, and the one-vs-rest problems that they share."""

from collections.abc import Iterator

import numpy as np

from bagshift.stats.sample import Floats, Ints, Sample, Scores, Targets

CALIBRATION_BIN_COUNT = 10
FALSE_POSITIVE_RATES = np.arange(201) / 200


def iterate_one_vs_rest(sample: Sample) -> Iterator[tuple[int, Ints, Ints]]:
    """Yield a class index, its slides and those of the classes that it competes with.

    A task with a positive class has only that one problem. Otherwise each class present has one.
    """
    task = sample.task
    for target in [task.positive] if task.has_positive_class else range(len(task.classes)):
        is_target = sample.is_class[target]
        if is_target.any():
            is_rest = task.competing_classes[target][sample.labels] & ~is_target
            yield target, np.flatnonzero(is_target), np.flatnonzero(is_rest)


def compute_roc_curve(sample: Sample, scores: Scores) -> Floats | None:
    """Return the true-positive rate at each of `FALSE_POSITIVE_RATES`, for one weighting.

    Curves are averaged vertically over models, draws and `iterate_one_vs_rest`. None if only one
    class is present.
    """
    weights, curves = sample.weights[:, 0], []
    for target, positives, negatives in iterate_one_vs_rest(sample):
        for row in scores.ranking[..., target].reshape(-1, len(weights)) if len(negatives) else ():
            thresholds, ranks = np.unique(-row, return_inverse=True)
            false_rates, true_rates = (
                np.r_[0, np.bincount(ranks[slides], weights[slides], len(thresholds)).cumsum()]
                / weights[slides].sum()
                for slides in (negatives, positives)
            )
            # On a vertical segment, `np.interp` returns its upper end.
            curves.append(np.interp(FALSE_POSITIVE_RATES, false_rates.round(12), true_rates))
    return np.mean(curves, axis=0) if curves else None


def bin_probabilities(scores: Scores, labels: Targets) -> tuple[Ints, Floats, Floats]:
    """Return each view's bin, its probability, and whether that class is the label: (M, D, S).

    The class is the positive one if the task has one, and otherwise the predicted one. The bins
    are of equal width, and include their upper edge.
    """
    task = scores.task
    classes = np.array(task.positive) if task.has_positive_class else scores.decisions
    probabilities = scores.get_probability(classes)
    edges = np.arange(1, CALIBRATION_BIN_COUNT) / CALIBRATION_BIN_COUNT
    outcomes = np.broadcast_to(classes == labels, probabilities.shape).astype(np.float64)
    return edges.searchsorted(probabilities.round(12)), probabilities, outcomes


def compute_reliability_curve(sample: Sample, scores: Scores) -> dict[str, Floats]:
    """Return each non-empty bin's mean `probability`, `frequency` and `fraction` of all views.

    Models and draws are pooled. `sample` has one weighting.
    """
    bins, probabilities, outcomes = bin_probabilities(scores, sample.labels)
    totals, probability_sums, outcome_sums = (
        np.bincount(bins.ravel(), (values * sample.weights[:, 0]).ravel())
        for values in (np.ones(bins.shape), probabilities, outcomes)
    )
    is_filled = totals > 0
    return {
        "probability": probability_sums[is_filled] / totals[is_filled],
        "frequency": outcome_sums[is_filled] / totals[is_filled],
        "fraction": totals[is_filled] / totals.sum(),
    }
