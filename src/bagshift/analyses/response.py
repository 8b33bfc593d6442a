"""The response: each metric under each selector, and each selector's paired change."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bagshift.analyses.base import Analysis, Tables
from bagshift.analyses.criteria import Criteria
from bagshift.analyses.estimator import Estimator
from bagshift.core.errors import InputError, format_names
from bagshift.core.parameters import Parameter
from bagshift.inference.encoded_slide import EncodedSlide
from bagshift.inference.predictions import Predictions
from bagshift.stats.estimates import Estimate
from bagshift.stats.metrics import METRICS, Metric
from bagshift.stats.sample import Mask

METRIC_COLUMNS = ["selector", "metric", "mean", "sd", "low", "high", "draw_sd"]
CONTRAST_COLUMNS = ["selector", "baseline", "metric", "estimate", "low", "high", "sd"]
AUDIT_FACTS = "audit_facts"
"""The table whose one row holds the fields of `AuditMetadata` that only inference can read."""


class Response(Analysis):
    def check(self, estimator: Estimator) -> None:
        if estimator.settings.cap_check and estimator.settings.cap is None:
            raise InputError(
                f"The cap check compares capped with uncapped bags, so it needs {Parameter('cap')}."
            )

    def on_slide(self, slide: EncodedSlide) -> tuple[str, float]:
        """Return the models' architecture, or "", and the stride in micrometres, or NaN."""
        from bagshift.models.catalogue import get_architecture_name

        bag = slide.bag
        scale = 1 if bag.unit == "um" else None if bag.resampled else bag.mpp
        stride = bag.step * scale if scale and bag.step and not bag.step_doubt else np.nan
        return get_architecture_name(slide.fold.models[0]) or "", stride

    def keep(self, slide_results: list[tuple[str, float]], predictions: Predictions) -> Tables:
        architectures, strides = zip(*slide_results, strict=True)
        row = {"architecture": architectures[0], "stride_um": np.median(strides)}
        return {AUDIT_FACTS: pd.DataFrame([row])}

    def tables(self, predictions: Predictions, estimator: Estimator) -> Tables:
        mask = estimator.all_slides
        response = estimate_response(estimator, predictions, estimator.metrics, mask)
        tables = response.to_tables() | {
            "seeds": response.to_seed_table(predictions.model_names),
            "selectors": _summarize_coverage(predictions, estimator),
        }
        if estimator.settings.mean_prediction:
            averaging = replace(estimator, mean_prediction=True)
            response = estimate_response(
                averaging, predictions, estimator.single_draw_metrics, mask
            )
            tables |= response.to_tables("mean_prediction_")
        if estimator.labelled:
            deployed, units = predictions.select_deployed(), estimator.build_units(mask)
            scores = {
                selector: estimator.get_scores(deployed, selector, units)
                for selector in predictions.outputs
                if predictions.get_applicable_mask(selector).all()
            }
            weights = units.bootstrap.base_weights[:, 0]
            tables |= estimator.task.build_tables(scores, units.targets, weights)
        return tables

    def summary(self, predictions: Predictions, estimator: Estimator) -> dict[str, Any]:
        facts = predictions.kept.get(AUDIT_FACTS, pd.DataFrame()).dropna(axis="columns")
        return {
            **{name: value for name, [value] in facts.to_dict("list").items()},
            "primary_metric": estimator.primary.name,
            "criteria": list(Criteria.from_predictions(predictions, estimator.settings).names),
            "patients": estimator.count_patients(estimator.all_slides),
            "patients_known": bool(predictions.slide_metadata["patient_known"].all()),
            "strata": list(estimator.strata),
        }

    def notes(self, predictions: Predictions, estimator: Estimator) -> list[str]:
        computed = {metric.name for metric in estimator.metrics}
        skipped = [name for name in estimator.settings.metrics if name not in computed]
        return [f"Not computed without labels: {format_names(skipped)}."] if skipped else []


@dataclass(frozen=True)
class ResponseEstimates:
    """Estimates, each with its counts of `slides` and `patients`.

    Attributes:
        levels: By (selector, metric).
        changes: By (selector, baseline, metric).
    """

    levels: dict[tuple[str, str], tuple[Estimate, dict[str, int]]]
    changes: dict[tuple[str, str, str], tuple[Estimate, dict[str, int]]]

    def to_tables(self, prefix: str = "") -> Tables:
        """Return the tables `metrics` and `contrasts`, with `prefix` before their names."""
        metrics = [
            dict(zip(METRIC_COLUMNS, (*key, *values), strict=True))
            | counts
            | _explain_undefined(level, key[-1])
            for key, (level, counts) in self.levels.items()
            for values in [(level.mean, level.sd, *level.interval, level.draw_sd)]
        ]
        contrasts = [
            dict(zip(CONTRAST_COLUMNS[:3], key, strict=True))
            | describe_change(change)
            | counts
            | _explain_undefined(change, key[-1])
            for key, (change, counts) in self.changes.items()
        ]
        return {
            f"{prefix}metrics": pd.DataFrame(metrics),
            f"{prefix}contrasts": pd.DataFrame(
                contrasts, columns=None if contrasts else CONTRAST_COLUMNS
            ),
        }

    def to_seed_table(self, models: Sequence[str]) -> pd.DataFrame:
        """Return each seed's value and interval: levels, with an empty baseline, then contrasts."""
        levels = {(selector, "", name): entry for (selector, name), entry in self.levels.items()}
        rows = [
            (model, *key, seed_estimate.mean, *seed_estimate.interval)
            for key, (estimate, _) in (levels | self.changes).items()
            for index, model in enumerate(models)
            for seed_estimate in [estimate.select_seed(index)]
        ]
        return pd.DataFrame(rows, columns=["model", *CONTRAST_COLUMNS[:-1]])


def estimate_response(
    estimator: Estimator, predictions: Predictions, metrics: Sequence[Metric], mask: Mask
) -> ResponseEstimates:
    """Estimate each selector, and each contrast, on the slides in `mask` that it applies to."""
    requests = [*((name,) for name in predictions.outputs), *predictions.metadata.pairs]
    masks = {
        arms: np.all([mask, *map(predictions.get_applicable_mask, arms)], axis=0)
        for arms in requests
    }
    # Requests on the same slides share one set of resamples.
    mask_keys = {arms: subset.tobytes() for arms, subset in masks.items() if subset.any()}
    arms_by_mask: dict[bytes, dict[str, tuple[Predictions, str]]] = defaultdict(dict)
    for arms, key in mask_keys.items():
        arms_by_mask[key] |= {name: (predictions, name) for name in arms}
    estimates, counts = {}, {}
    for key, shared_arms in arms_by_mask.items():
        subset = np.frombuffer(key, dtype=bool)
        estimates[key] = estimator.estimate(shared_arms, metrics, subset)
        counts[key] = {
            "slides": estimator.count_slides(subset),
            "patients": estimator.count_patients(subset),
        }
    response = ResponseEstimates({}, {})
    for arms, key in mask_keys.items():
        for name in (metric.name for metric in metrics):
            level, *baseline = (estimates[key][arm, name] for arm in arms)
            if baseline:
                response.changes[arms[0], arms[-1], name] = level - baseline[0], counts[key]
            else:
                response.levels[arms[0], name] = level, counts[key]
    return response


def describe_change(change: Estimate) -> dict[str, float]:
    """Return the columns of a contrast's row."""
    low, high = change.interval
    return {
        "estimate": change.mean,
        "low": low,
        "high": high,
        "sd": change.sd,
        "seeds_agreeing": change.agreeing_seed_count,
        "seeds": change.seed_count,
    }


def _explain_undefined(estimate: Estimate, metric: str) -> dict[str, str]:
    return {"undefined": METRICS[metric].undefined if np.isnan(estimate.mean) else ""}


def _summarize_coverage(predictions: Predictions, estimator: Estimator) -> pd.DataFrame:
    """Return each selector's patch counts, to distinguish no effect from no patches removed."""
    rows = []
    for selector in predictions.views:
        mask = predictions.get_applicable_mask(selector)
        coverage = predictions.get_view_statistic(selector, "coverage")[..., mask]
        rows.append(
            {
                "selector": selector,
                "control": predictions.metadata.controls.get(selector, ""),
                "slides": estimator.count_slides(mask),
                "mean_patches": predictions.get_view_statistic(selector, "n_patches")[
                    ..., mask
                ].mean(),
                "coverage": coverage.mean(),
                "median_coverage": np.median(coverage),
                "unrestricted": 1 - predictions.get_restricted_mask(selector)[mask].mean(),
            }
        )
    return pd.DataFrame(rows)
