"""The smallest patch budgets that meet the criteria: chosen on validation, confirmed on test."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bagshift.analyses.base import Analysis, Tables
from bagshift.analyses.criteria import (
    MIN_RESTRICTED_FRACTION,
    Criteria,
    check_testable,
    find_worst_test,
    split_deployed_models,
)
from bagshift.analyses.estimator import Estimator
from bagshift.analyses.gates import evaluate_gate
from bagshift.config.audit import AuditSettings, Gate, PlanSettings
from bagshift.inference.folds import Fold
from bagshift.inference.predictions import Predictions
from bagshift.inference.runner import run_inference
from bagshift.inference.validation import check_slides
from bagshift.parallel import Compute
from bagshift.results.verdict import MetricVerdict
from bagshift.selection.base import Selector
from bagshift.selection.composed import Union
from bagshift.selection.presets import add_reference_and_controls
from bagshift.selection.sampled import Budget
from bagshift.selection.spatial import Window
from bagshift.stats.estimates import FLOAT_TOLERANCE
from bagshift.stats.metrics import METRICS

VALIDATION_COLUMNS = ["estimate", "low", "high", "patients", "verdict", "reason", "metric"]
TEST_COLUMNS = [*VALIDATION_COLUMNS, "bound", "patients_needed"]


class Plan(Analysis):
    """Tests each choice as a gate on the audited slides, which never change the choice."""

    def tables(self, predictions: Predictions, estimator: Estimator) -> Tables:
        if "plan_curve" not in predictions.kept:
            return {}
        plan = select_smallest_budgets(predictions.kept["plan_curve"])
        models, mask = split_deployed_models(predictions), estimator.all_slides

        def evaluate_worst_model(gate: Gate) -> dict[str, Any]:
            verdicts = (evaluate_gate(model, estimator, gate, mask) for model in models)
            return min(verdicts, key=lambda verdict: verdict.sort_key).model_dump()

        records = [
            evaluate_worst_model(Gate(selector, None, tolerance)) if selector else {}
            for selector, tolerance in zip(plan["selector"], plan["tolerance"], strict=True)
        ]
        tests = pd.DataFrame(records, columns=TEST_COLUMNS).astype({"patients_needed": "Int64"})
        text_columns = tests[["verdict", "reason", "metric"]].astype(str).fillna("")
        return {"plan": plan.join(tests.assign(**text_columns).add_prefix("test_"))}


def predict_plan_grid(
    folds: Sequence[Fold], grid: PlanSettings, settings: AuditSettings, compute: Compute
) -> Predictions:
    """Run inference on the folds' validation slides, under `grid`'s selectors and controls."""
    folds = [replace(fold, cohort=fold.validation or fold.cohort) for fold in folds]
    settings = settings.with_changes({"cap_check": False, "scan": None})
    check_testable(Estimator.from_folds(folds, settings), "A plan")
    has_coords = check_slides(folds, [], settings, all_or_none=True)
    selectors = [
        selector
        for selector in _expand_grid(grid).values()
        if has_coords or not selector.needs_coords
    ]
    check_slides(folds, selectors, settings)
    # The advice never recommends a choice that its control beats, even if the audit has none.
    selectors = add_reference_and_controls(selectors)
    return run_inference(folds, selectors, settings, compute, title="Planning")


def compute_plan_curve(
    predictions: Predictions, grid: PlanSettings, settings: AuditSettings
) -> pd.DataFrame:
    """Return a row for each selector of `grid`, from the result of `predict_plan_grid`."""
    estimator = Estimator.from_predictions(predictions, settings)
    criteria = Criteria.from_predictions(predictions, settings)
    return pd.DataFrame(
        {"family": family, "value": value}
        | _validate_selector(
            predictions.select_deployed(), estimator, criteria, selector, grid.tolerance
        )
        for (family, value), selector in _expand_grid(grid).items()
        if str(selector) in predictions.outputs
    )


def select_smallest_budgets(curve: pd.DataFrame) -> pd.DataFrame:
    """Return, for each family of `curve`, the smallest value from which all larger ones pass.

    If the validation slides are too few for any value to pass, a value qualifies if the 95% CI of
    every criterion is within the tolerance. One that leaves nearly all slides whole never does.
    """
    rows = []
    for family, grid in curve.groupby("family", sort=False):
        row = {"family": family, "selector": "", "metric": "", "verdict": "none"}
        row["reason"] = "no grid value qualifies"
        for qualifies in (grid["verdict"] == "passed", grid["within"]):
            all_larger_qualify = np.logical_and.accumulate(qualifies.to_numpy()[::-1])[::-1]
            candidates = grid[all_larger_qualify & (grid["restricted"] >= MIN_RESTRICTED_FRACTION)]
            if len(candidates):
                row = candidates.iloc[0].to_dict()
                break
        rows.append(row)
    columns = ["family", "value", "selector", "work_saved", *VALIDATION_COLUMNS]
    return pd.DataFrame(rows, columns=columns).assign(tolerance=curve["tolerance"].iloc[0])


def _expand_grid(grid: PlanSettings) -> dict[tuple[str, int], Selector]:
    """Return the selectors by (family, value), in ascending order within each family."""
    sizes, repeats = sorted(set(grid.sizes)), sorted(set(grid.repeats))
    return {
        **{("budget", size): Budget(size) for size in sizes},
        **{("window", size): Window(size) for size in sizes},
        **{("union", count): Union(Window(grid.window), count) for count in repeats},
    }


def _validate_selector(
    predictions: Predictions,
    estimator: Estimator,
    criteria: Criteria,
    selector: Selector,
    tolerance: float,
) -> dict[str, Any]:
    """Return a row of the plan's curve, with the worst criterion of the worst model."""
    name, mask = str(selector), estimator.all_slides
    tests = [
        test
        for model in split_deployed_models(predictions)
        for test in criteria.test_losses(
            model, estimator, name, tolerance, mask, estimate_sample_size=False
        )
    ]
    worst = find_worst_test(tests)
    is_undefined = math.isnan(worst.bound + worst.low)
    patch_count = predictions.get_view_statistic(name, "n_patches")[0].mean(axis=0).sum()
    return {
        "selector": name,
        "metric": worst.metric,
        "tolerance": tolerance,
        **worst.model_dump(include={"estimate", "low", "high", "bound"}),
        "patients": estimator.count_patients(mask),
        "restricted": float(predictions.get_restricted_mask(name).mean()),
        "within": all(_is_interval_within(test, tolerance) for test in tests),
        "verdict": worst.verdict,
        "reason": f"{METRICS[worst.metric].title} or its interval is undefined" * is_undefined,
        "work_saved": 1 - patch_count / predictions.slide_metadata["n_reference"].sum(),
        "control_is_better": _is_control_better(predictions, estimator, criteria, selector),
    }


def _is_interval_within(test: MetricVerdict, tolerance: float) -> bool:
    losses = METRICS[test.metric].to_loss(np.array([test.low, test.high]))
    return bool((losses <= tolerance + FLOAT_TOLERANCE).all())


def _is_control_better(
    predictions: Predictions, estimator: Estimator, criteria: Criteria, selector: Selector
) -> bool:
    """Return whether `selector` has a control that is significantly better on a criterion."""
    name, control = str(selector), str(selector.control)
    if control not in predictions.outputs:
        return False
    arms = {arm: (predictions, arm) for arm in (name, control)}
    levels = estimator.estimate(arms, criteria.metrics, estimator.all_slides)
    for metric in criteria.metrics:
        change = levels[name, metric.name] - levels[control, metric.name]
        if (metric.to_loss(np.array(change.interval)) > 0).all():
            return True
    return False
