"""An audited rule's saving and disagreement rates, with their confidence intervals."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy

from bagshift.analyses.estimator import Estimator
from bagshift.early_exit.conformal import compute_slide_weights
from bagshift.early_exit.trials import get_patient_indices
from bagshift.inference.predictions import REFERENCE, Predictions
from bagshift.results.schema import MISSING_GROUP, split_into_groups
from bagshift.stats.estimates import CI_QUANTILES
from bagshift.stats.sample import Floats, Mask


def estimate_saving(
    predictions: Predictions, estimator: Estimator, selector: str
) -> dict[str, float]:
    """Estimate all patches over patches read, which is the encoder's saving."""
    read_counts = predictions.get_view_statistic(selector, "n_patches")[0]
    patch_counts = predictions.slide_metadata["n_reference"].to_numpy()
    units = estimator.build_units(estimator.all_slides)
    counts, bootstrap = np.stack([patch_counts, read_counts.mean(axis=0)]), units.bootstrap
    by_unit = np.add.reduceat(counts[:, units.slides], units.starts, 1)
    resampled = [np.divide(*by_unit @ bootstrap.draw_weights(block)) for block in bootstrap.blocks]
    low, high = (
        np.quantile(np.concatenate(resampled), CI_QUANTILES) if resampled else (np.nan, np.nan)
    )
    return {
        "saving": np.divide(*by_unit @ bootstrap.base_weights).item(),
        "low": low,
        "high": high,
        "mean_patches": read_counts.mean(),
        "median_patches": np.median(read_counts),
        "read_in_full": (read_counts == patch_counts).mean(),
    }


def estimate_disagreement(
    predictions: Predictions, estimator: Estimator, selector: str
) -> Iterator[dict[str, Any]]:
    """Yield rates by whole-slide decision, then by stage, and for a fixed view among answers."""
    rates = _DisagreementRates(predictions, estimator, selector)
    stages = {"": estimator.all_slides}
    if estimator.settings.stage is not None:
        stages |= split_into_groups(predictions.slides[estimator.settings.stage])
        stages.pop(MISSING_GROUP, None)  # Negative slides have no stage.
    for stage, stage_mask in stages.items():
        for decision, rate in rates.estimate_by_decision(stage_mask):
            yield {"measure": "differs", "decision": decision, "stage": stage} | rate
    table = predictions.kept.get("stopping_answered")
    if table is not None and len(rows := table[table["selector"] == selector]):
        answered = rows["answered"].to_numpy()
        measures = {
            "answered": (answered, np.ones(len(answered))),
            "differs among answers": (rates.flip_rates, answered),
        }
        for measure, counts in measures.items():
            key = {"measure": measure, "decision": "", "stage": ""}
            yield key | rates.estimate_rate(*counts, estimator.all_slides)


def estimate_breakdown(
    predictions: Predictions, estimator: Estimator, selector: str
) -> Iterator[dict[str, Any]]:
    """Yield rates by whole-slide decision, within each value of each column of `by`."""
    rates = _DisagreementRates(predictions, estimator, selector)
    for column in estimator.settings.by:
        for value, slide_mask in split_into_groups(predictions.slides[column]).items():
            for decision, rate in rates.estimate_by_decision(slide_mask):
                yield {"column": column, "value": value, "decision": decision} | rate


class _DisagreementRates:
    """Rates over subsets of the slides, in which each patient has a weight of 1."""

    def __init__(self, predictions: Predictions, estimator: Estimator, selector: str) -> None:
        self._task, self._patients = predictions.decision_task, get_patient_indices(estimator)
        self._decisions = self._task.decide(predictions.outputs[REFERENCE])[0, 0]
        answers = self._task.decide(predictions.outputs[selector])[0]
        self.flip_rates = (answers != self._decisions).mean(axis=0)

    def estimate_rate(self, events: Floats, trials: Floats, slide_mask: Mask) -> dict[str, float]:
        weights = compute_slide_weights(patients := self._patients[slide_mask])
        totals = (float(weights @ values[slide_mask]) for values in (events, trials))
        return {"patients": len({*patients})} | _compute_exact_interval(*totals)

    def estimate_by_decision(self, group_mask: Mask) -> Iterator[tuple[str, dict[str, float]]]:
        trials = np.ones(len(group_mask))
        for index, decision in enumerate(self._task.decisions):
            if (slide_mask := group_mask & (self._decisions == index)).any():
                yield decision, self.estimate_rate(self.flip_rates, trials, slide_mask)


def _compute_exact_interval(event_count: float, patient_count: float) -> dict[str, float]:
    """Return the Clopper-Pearson interval, as if each patient had one draw."""
    if not patient_count:
        return dict.fromkeys(("rate", "low", "high"), np.nan)
    other_count = patient_count - event_count
    return {
        "rate": event_count / patient_count,
        "low": scipy.special.betaincinv(event_count, other_count + 1, CI_QUANTILES[0])
        if event_count > 0
        else 0.0,
        "high": scipy.special.betaincinv(event_count + 1, other_count, CI_QUANTILES[1])
        if other_count > 0
        else 1.0,
    }
