"""The response within each true class, each value of a column, each stage and each fold."""

from collections.abc import Mapping, Sequence

import pandas as pd

from bagshift.analyses.base import Analysis, Tables
from bagshift.analyses.estimator import Estimator
from bagshift.analyses.response import estimate_response
from bagshift.inference.predictions import Predictions
from bagshift.results.schema import split_into_groups
from bagshift.stats.metrics import METRICS, Metric
from bagshift.stats.sample import Mask

type Groups = Mapping[tuple[str, str], tuple[Sequence[Metric], Mask]]
"""By (column, value), the subgroup's metrics and its slide mask."""

LABEL_METRICS = ("grade_shift", "true_probability", "flip_rate")
STAGE_METRICS = ("auroc", "sensitivity")


class Subgroups(Analysis):
    def tables(self, predictions: Predictions, estimator: Estimator) -> Tables:
        groups_by_kind = {
            "breakdown": _group_by_label(estimator) | _group_by_column(estimator),
            "stage": _group_by_stage(estimator),
            "fold": _group_by_fold(predictions, estimator),
        }
        tables = {}
        for kind, groups in groups_by_kind.items():
            results = {
                key: estimate_response(estimator, predictions, metrics, mask).to_tables()
                for key, (metrics, mask) in groups.items()
            }
            for name in ("metrics", "contrasts"):
                if frames := {
                    key: result[name] for key, result in results.items() if len(result[name])
                }:
                    stacked = pd.concat(frames, names=["column", "value"]).droplevel(-1)
                    tables[f"{kind}_{name}"] = stacked.reset_index()
        return tables


def _group_by_label(estimator: Estimator) -> dict[tuple[str, str], tuple[Sequence[Metric], Mask]]:
    metrics = [metric for metric in estimator.metrics if metric.name in LABEL_METRICS]
    groups = estimator.task.group_targets(estimator.targets)
    return {("label", name): (metrics, mask) for name, mask in groups.items()}


def _group_by_column(estimator: Estimator) -> dict[tuple[str, str], tuple[Sequence[Metric], Mask]]:
    return {
        (column, name): (estimator.metrics, mask)
        for column in estimator.settings.by
        for name, mask in split_into_groups(estimator.slides[column]).items()
    }


def _group_by_stage(estimator: Estimator) -> Groups:
    """Return each stage's positive slides together with all negative ones."""
    column = estimator.settings.stage
    if column is None or not (estimator.task.has_positive_class and estimator.labelled):
        return {}
    stages, is_negative = estimator.slides[column], ~estimator.task.is_positive(estimator.targets)
    metrics = [METRICS[name] for name in STAGE_METRICS]
    return {
        (column, stage): (metrics, is_negative | mask)
        for stage, mask in split_into_groups(stages).items()
        if mask[~is_negative].any()
    }


def _group_by_fold(predictions: Predictions, estimator: Estimator) -> Groups:
    parts = predictions.models if len(predictions.models) > 1 else ()
    return {("fold", part): (estimator.metrics, predictions.get_fold_mask(part)) for part in parts}
