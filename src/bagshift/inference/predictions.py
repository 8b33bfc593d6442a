"""The result of inference. Every statistic, verdict and figure is a function of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd

from bagshift.inference.records import InferenceMetadata, ModelRecord
from bagshift.stats.sample import Floats, Mask, Scores, Targets
from bagshift.tasks.base import Task

VIEW_STATISTICS = ("n_patches", "coverage", "tumour_patches")
"""Patches in one forward pass; the fraction of the reference bag seen; tumour patches seen."""
REFERENCE, UNCAPPED = "reference", "uncapped"
STANDARD_COLUMNS = ["slide_id", "patient_id", "label", "survival_time", "survival_event"]
POOLED_MODEL_NAME = "out of fold"


@dataclass(frozen=True, eq=False)
class Predictions:
    """Arrays by selector, over M models, D draws and S slides in the order of their ids.

    A slide that several folds held out has one row for each.

    Attributes:
        task: without thresholds, which belong to the models.
        slides: ids, targets, and the columns of the user's table that the audit reads.
        slide_metadata: for the same rows, the fold's name as `part`, patch counts, hashes of the
            features, and the split.
        outputs: (M, D, S, K), NaN on slides that the selector does not apply to.
        views: (M, D, S, `VIEW_STATISTICS`).
        models: for each fold, the records of its M models.
        metadata: the settings and the inputs.
        kept: tables that analyses computed during inference, since they need model or features.
    """

    task: Task
    slides: pd.DataFrame
    slide_metadata: pd.DataFrame
    outputs: dict[str, Floats]
    views: dict[str, Floats]
    models: dict[str, list[ModelRecord]]
    metadata: InferenceMetadata
    kept: dict[str, pd.DataFrame] = field(default_factory=dict)

    @cached_property
    def targets(self) -> Targets:
        return self.task.read_targets(self.slides)

    @property
    def model_names(self) -> list[str]:
        """One for each of the M models. Under cross-validation, it stands for one in every fold."""
        seeds = [
            {record.name for record in seed} for seed in zip(*self.models.values(), strict=True)
        ]
        return [
            names.pop() if len(names) == 1 else POOLED_MODEL_NAME + f" #{number}" * (len(seeds) > 1)
            for number, names in enumerate(seeds, start=1)
        ]

    def get_model_field(self, name: str) -> np.ndarray:
        """Return (M, S, ...), a field of the `ModelRecord` that predicted each slide."""
        by_fold = np.array([[*map(attrgetter(name), records)] for records in self.models.values()])
        return by_fold[self._fold_indices].swapaxes(0, 1)

    @cached_property
    def decision_task(self) -> Task:
        """The task, with each model's threshold for each slide."""
        first, *others = (
            record.threshold for records in self.models.values() for record in records
        )
        if all(threshold == first for threshold in others):
            return self.task.with_threshold(first)
        return self.task.with_threshold(self.get_model_field("threshold")[:, None])

    def with_metadata(self, **changes: Any) -> Predictions:
        """Return a copy with these fields of `metadata` changed."""
        return replace(self, metadata=self.metadata.model_copy(update=changes))

    def with_thresholds(self, thresholds: Mapping[str, Sequence[Any]]) -> Predictions:
        """Return a copy whose models decide at `thresholds`, which has M for each fold."""
        models = {
            fold_name: [
                record.model_copy(update={"threshold": threshold})
                for record, threshold in zip(records, thresholds[fold_name], strict=True)
            ]
            for fold_name, records in self.models.items()
        }
        return replace(self, models=models)

    def with_default_thresholds(self) -> Predictions:
        """Give each model without a threshold the task's default, such as its median risk."""
        thresholds = {
            fold_name: [
                self.task.compute_default_threshold(outputs[self.get_fold_mask(fold_name)])
                if record.threshold is None
                else record.threshold
                for record, [outputs] in zip(records, self.outputs[REFERENCE], strict=True)
            ]
            for fold_name, records in self.models.items()
        }
        return self.with_thresholds(thresholds)

    def get_scores(self, selector: str) -> Scores:
        """Return the outputs under `selector`, paired with those of the reference view."""
        reference = Scores(self.decision_task, self.outputs[REFERENCE])
        if selector == REFERENCE:
            return reference
        return Scores(self.decision_task, self.outputs[selector], reference)

    def get_fold_mask(self, fold_name: str) -> Mask:
        """Return (S,), which slides belong to the fold."""
        return (self.slide_metadata["part"] == fold_name).to_numpy()

    def get_view_statistic(self, selector: str, name: str) -> Floats:
        """Return (M, D, S), one of `VIEW_STATISTICS`."""
        return self.views[selector][..., VIEW_STATISTICS.index(name)]

    def get_applicable_mask(self, selector: str) -> Mask:
        """Return (S,), which slides `selector` applies to."""
        return ~np.isnan(self.get_view_statistic(selector, "n_patches")[0, 0])

    def get_restricted_mask(self, selector: str) -> Mask:
        """Return (S,), which slides lost a patch in any draw of `selector`."""
        patch_counts = self.slide_metadata["n_reference"].to_numpy()
        return (self.get_view_statistic(selector, "n_patches") < patch_counts).any(axis=(0, 1))

    def select_models(self, model_indices: Sequence[int]) -> Predictions:
        """Return the predictions of these models of every fold."""
        return self._select_by_fold({fold_name: list(model_indices) for fold_name in self.models})

    def select_deployed(self) -> Predictions:
        """Return the predictions of each fold's candidate or, if none is marked, of all models."""
        candidates = {
            fold_name: [index for index, record in enumerate(records) if record.candidate]
            for fold_name, records in self.models.items()
        }
        return self._select_by_fold(candidates) if all(candidates.values()) else self

    def to_table(self) -> pd.DataFrame:
        """Return one row for each selector, model, draw and slide."""
        task, frames = self.decision_task, []
        name_codes, names = pd.factorize(self.get_model_field("name").ravel())
        name_codes = name_codes.reshape(-1, len(self.slides))
        for selector, outputs in self.outputs.items():
            applicable = np.flatnonzero(self.get_applicable_mask(selector))
            model, draw, offset = np.indices((*outputs.shape[:2], len(applicable))).reshape(3, -1)
            slide = applicable[offset]
            index = model, draw, slide
            columns = {
                "model": pd.Index(names).take(name_codes[model, slide]),
                "slide_id": pd.Index(self.slides["slide_id"]).take(slide),
                "selector": selector,
                "draw": draw,
                **dict(zip(VIEW_STATISTICS, self.views[selector][index].T, strict=True)),
                "label": self.targets[slide]
                if "label" in self.slides and len(self.targets)
                else pd.array([None] * len(slide), "Int64"),
                **dict(zip(task.columns, task.to_probabilities(outputs[index]).T, strict=True)),
                **dict(zip(task.output_columns, outputs[index].T, strict=True)),
            }
            columns["n_patches"] = columns["n_patches"].round().astype(np.int64)
            if task.decisions:
                columns["decision"] = task.decide(outputs)[index]
            frames.append(pd.DataFrame(columns))
        table = pd.concat(frames, ignore_index=True)
        return table.drop(columns="tumour_patches") if table.tumour_patches.isna().all() else table

    def with_table(self, table: pd.DataFrame) -> Predictions:
        """Return a copy with the outputs and views in `table`, which `to_table` wrote."""
        names, ids = self.get_model_field("name"), self.slides["slide_id"].to_numpy()
        keys = pd.MultiIndex.from_arrays([names.ravel(), np.tile(ids, len(names))])

        def unstack_columns(columns: list[str]) -> dict[str, Floats]:
            arrays = {}
            for selector, rows in table.groupby("selector", sort=False):
                offsets = keys.get_indexer(pd.MultiIndex.from_frame(rows[["model", "slide_id"]]))
                model, slide = np.divmod(offsets, len(ids))
                array = np.full(
                    (len(names), rows["draw"].max() + 1, len(ids), len(columns)), np.nan
                )
                array[model, rows["draw"], slide] = rows.reindex(columns=columns).to_numpy(float)
                arrays[str(selector)] = array
            return arrays

        return replace(
            self,
            outputs=unstack_columns(self.task.output_columns),
            views=unstack_columns(list(VIEW_STATISTICS)),
        )

    @property
    def _fold_indices(self) -> np.ndarray:
        return pd.Index(self.models).get_indexer(self.slide_metadata["part"])

    def _select_by_fold(self, model_indices: Mapping[str, list[int]]) -> Predictions:
        index = np.array(list(model_indices.values()))[self._fold_indices].T[:, None, :, None]

        def take_models(arrays: Mapping[str, Floats]) -> dict[str, Floats]:
            return {
                name: np.take_along_axis(array, index, axis=0) for name, array in arrays.items()
            }

        return replace(
            self,
            outputs=take_models(self.outputs),
            views=take_models(self.views),
            models={
                fold_name: [self.models[fold_name][model_index] for model_index in indices]
                for fold_name, indices in model_indices.items()
            },
        )
