"""Detects a model whose outputs are in another class order than the stated one."""

from dataclasses import replace

from bagshift.analyses.estimator import Estimator
from bagshift.inference.predictions import REFERENCE, Predictions
from bagshift.stats.estimates import estimate_metrics
from bagshift.stats.sample import Mask, Scores

REPLICATES = 500
STATED_ORDER = -1


def find_better_class_order(
    model: Predictions, estimator: Estimator, mask: Mask
) -> list[str] | None:
    """Return the classes in an order that significantly improves the primary metric, if any.

    Each fold is also tested alone, since pooling could hide a single fold in another order.
    """
    if not estimator.labelled:
        return None
    fold_masks = [mask & model.get_fold_mask(part) for part in model.models]
    fold_masks = [fold_mask for fold_mask in fold_masks if fold_mask.any()]
    masks = [mask, *fold_masks] if len(fold_masks) > 1 else [mask]
    return next(filter(None, (_test_orders(model, estimator, subset) for subset in masks)), None)


def _test_orders(model: Predictions, estimator: Estimator, mask: Mask) -> list[str] | None:
    units, primary, task = estimator.build_units(mask), estimator.primary, estimator.task
    scores = estimator.get_scores(model, REFERENCE, units)
    orders = task.find_candidate_orders(scores, units.targets)
    if not orders:
        return None
    arms = dict(enumerate(Scores(scores.task, scores.outputs[..., order]) for order in orders))
    bootstrap = replace(units.bootstrap, replicates=REPLICATES)
    levels = estimate_metrics(
        scores.task, units.targets, arms | {STATED_ORDER: scores}, [primary], bootstrap
    )
    gains = [levels[arm, primary.name] - levels[STATED_ORDER, primary.name] for arm in arms]
    significant_arms = [arm for arm in arms if gains[arm].interval[0] > 0]
    if not significant_arms:
        return None
    best_order = orders[max(significant_arms, key=lambda arm: gains[arm].mean)]
    return [task.classes[index] for index in best_order.argsort()]
