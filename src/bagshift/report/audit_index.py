"""An audit's tables, indexed for the lookups that sentences, tables and figures share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bagshift.analyses.criteria import Criteria
from bagshift.config.audit import AuditSettings
from bagshift.inference.records import ModelRecord
from bagshift.report.formatting import Row, Scale, is_missing, is_significant_loss
from bagshift.report.selectors import (
    CAP_CHECK,
    REFERENCE,
    choose_main_selectors,
    describe_selector,
    find_curves,
    get_family,
    get_window_size,
)
from bagshift.results.audit_tables import AuditTables
from bagshift.results.schema import AuditMetadata, SelectedRun
from bagshift.results.verdict import Verdict
from bagshift.tasks.base import Task

FLIP_RATE, ABSOLUTE_SHIFT = Scale.from_name("flip_rate"), Scale.from_name("absolute_shift")


def to_rows(table: pd.DataFrame) -> list[Row]:
    return table.to_dict("records")


def filter_rows(table: pd.DataFrame, **values: Any) -> pd.DataFrame:
    """Return the rows in which each named column has the given value."""
    for column, value in values.items():
        table = table[table[column] == value]
    return table


def index_rows(table: pd.DataFrame, keys: Sequence[str]) -> dict[tuple[Any, ...], Row]:
    """Return each row of `table` by its values in the columns `keys`."""
    return {tuple(row[key] for key in keys): row for row in to_rows(table)}


@dataclass(frozen=True, eq=False)
class IndexedAudit:
    """The argument of every section and headline function.

    Attributes:
        result: The audit's metadata and tables.
        selected_seed: The seed that levels, changes and views are restricted to. If empty, levels
            and changes are means over all seeds.
        selected_metric: The metric to present. If empty, see `main_metric`.
        selected_selectors: The selectors to present. If empty, see `choose_main_selectors`.
    """

    result: AuditTables
    selected_seed: str = ""
    selected_metric: str = ""
    selected_selectors: Sequence[str] = ()

    @property
    def metadata(self) -> AuditMetadata:
        return self.result.metadata

    @cached_property
    def settings(self) -> AuditSettings:
        assert self.metadata.inference is not None, "a comparison has no audit settings"
        return self.metadata.inference.settings

    @property
    def scan_size(self) -> int:
        """The number of patches in a scanned window."""
        assert self.settings.scan is not None, "the audit has no scan"
        return self.settings.scan.size

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return self.result.tables

    @cached_property
    def task(self) -> Task:
        return self.result.task

    @property
    def simulated(self) -> bool:
        return self.metadata.simulated

    @property
    def is_single_slide(self) -> bool:
        return self.metadata.slide_count == 1

    @property
    def has_intervals(self) -> bool:
        return self.settings.bootstrap > 0 and self.metadata.patient_count > 1

    # Models

    @property
    def seeds(self) -> list[str]:
        """Each seed's name, which under cross-validation denotes that seed in every fold."""
        return self.metadata.seeds

    @cached_property
    def folds(self) -> dict[str, list[ModelRecord]]:
        """For each fold or hospital, the record of each seed's model."""
        return self.metadata.models_by_fold

    def filter_seed(self, table: pd.DataFrame, seed: str) -> pd.DataFrame:
        """Return the rows of `table` whose `model` is `seed`'s model in any fold."""
        names = [models[self.seeds.index(seed)].name for models in self.folds.values()]
        return table[table["model"].isin(names)]

    @cached_property
    def candidates(self) -> list[str]:
        """The seeds that a study selected for deployment: one, or one per fold."""
        seeds = zip(self.seeds, zip(*self.folds.values(), strict=True), strict=True)
        return [seed for seed, models in seeds if any(model.candidate for model in models)]

    @cached_property
    def deployed(self) -> IndexedAudit:
        """This audit, restricted to the deployment candidate if there is exactly one."""
        has_one_candidate = len(self.candidates) == 1 and len(self.seeds) > 1
        return replace(self, selected_seed=self.candidates[0]) if has_one_candidate else self

    @property
    def selected_runs(self) -> list[SelectedRun]:
        """The run that a study selected in each fold or hospital. Empty outside a study."""
        return self.metadata.study.selected if self.metadata.study else []

    @property
    def configurations(self) -> list[str]:
        return list(dict.fromkeys(run.configuration for run in self.selected_runs))

    # Metrics

    @cached_property
    def primary(self) -> Scale:
        """The task's primary metric, or a label-free one if the cohort has no labels."""
        scale = Scale.from_name(self.metadata.primary_metric)
        return scale if scale.name == self.task.primary else self._label_free_metric or scale

    @cached_property
    def main_metric(self) -> Scale:
        """The metric that the report presents: `primary`, or a label-free one if undefined."""
        if self.selected_metric:
            return Scale.from_name(self.selected_metric)
        is_undefined = is_missing(self.get_level(REFERENCE, self.primary)["mean"])
        return (self._label_free_metric if is_undefined else None) or self.primary

    @property
    def is_label_free(self) -> bool:
        """Whether `main_metric` measures only the deviation from the reference view."""
        lacks_labels = self.main_metric != self.primary or not self.metadata.labelled
        return lacks_labels and not self.get_level(REFERENCE)["mean"]

    @cached_property
    def scales(self) -> list[Scale]:
        return [Scale.from_name(name) for name in self.result.metrics["metric"].unique()]

    def get_level(self, selector: str, scale: Scale | None = None) -> Row:
        """Return the selector's row of `metrics` for `scale`, by default `main_metric`."""
        return self._levels[selector, (scale or self.main_metric).name]

    def get_change(
        self, selector: str, baseline: str = REFERENCE, scale: Scale | None = None
    ) -> Row:
        """Return the selector's row of `contrasts` for `scale`, by default `main_metric`."""
        return self._changes[selector, baseline, (scale or self.main_metric).name]

    def has_contrast(self, selector: str, baseline: str) -> bool:
        return (selector, baseline, self.main_metric.name) in self._changes

    # Criteria

    @cached_property
    def criteria(self) -> list[Scale]:
        """The metrics that advice is based on: `main_metric` and the other defined criteria."""
        scales = map(Scale.from_name, Criteria.from_result(self.result).names)
        defined = (
            scale
            for scale in scales
            if scale in self.scales and not is_missing(self.get_level(REFERENCE, scale)["mean"])
        )
        return list(dict.fromkeys([self.main_metric, *defined]))

    @cached_property
    def verdicts(self) -> list[Verdict]:
        """The gates' verdicts, the most severe first."""
        return sorted(self.metadata.gates, key=lambda verdict: verdict.sort_key)

    def find_losses(self, selector: str, baseline: str = REFERENCE) -> list[tuple[Scale, Row]]:
        """Return each criterion that is significantly worse than `baseline`'s, with its change."""
        changes = ((scale, self.get_change(selector, baseline, scale)) for scale in self.criteria)
        return [(scale, row) for scale, row in changes if is_significant_loss(scale, row)]

    # Selectors

    @cached_property
    def selectors(self) -> dict[str, Row]:
        """Each selector's row of the `selectors` table, by its expression."""
        rows = to_rows(self.tables["selectors"])
        return {row["selector"]: row for row in rows if row["selector"] != CAP_CHECK}

    def get_control(self, selector: str) -> str:
        """Return the count-matched random selector, or "" if there is none."""
        return self.selectors[selector]["control"]

    def find_curves(self, name: str) -> list[dict[int, str]]:
        return find_curves(selector for selector in self.selectors if get_family(selector) == name)

    @cached_property
    def restricted(self) -> list[str]:
        """The selectors to present, without the reference."""
        if self.selected_selectors:
            return [selector for selector in self.selected_selectors if selector != REFERENCE]
        controls = {selector: self.get_control(selector) for selector in self.selectors}
        return choose_main_selectors(controls, {verdict.selector for verdict in self.verdicts})

    @property
    def deployable(self) -> list[str]:
        """`restricted`, without the count-matched controls."""
        return [
            selector for selector in self.restricted if get_family(selector) != "matched"
        ] or self.restricted

    @property
    def main_selectors(self) -> list[str]:
        """The reference, followed by `restricted`."""
        return [REFERENCE, *self.restricted]

    def select_largest_changes(self, limit: int) -> list[str]:
        """Return the `limit` restricted selectors with the largest changes, in audit order."""
        if self.selected_selectors:
            return self.restricted
        magnitudes = np.nan_to_num(
            [abs(self.get_change(selector)["estimate"]) for selector in self.restricted]
        )
        return [
            self.restricted[index]
            for index in sorted(np.argsort(-magnitudes, kind="stable")[:limit])
        ]

    @cached_property
    def evidence_pairs(self) -> list[tuple[str, str]]:
        pairs = dict.fromkeys(key[:2] for key in self._changes)
        return [
            (selector, baseline)
            for selector, baseline in pairs
            if get_family(selector) == get_family(baseline) == "evidence"
        ]

    @property
    def controlled(self) -> list[str]:
        """The restricted selectors that have a count-matched control, except `evidence`."""
        evidence_selectors = {selector for selector, _ in self.evidence_pairs}
        return [
            selector
            for selector in self.restricted
            if self.get_control(selector) and selector not in evidence_selectors
        ]

    # Predictions

    @property
    def decisions(self) -> list[str]:
        """The names of the possible decisions. Empty if the task makes none."""
        return list(self.task.decisions)

    @cached_property
    def has_true_decisions(self) -> bool:
        """Whether each slide's label determines the correct decision."""
        labels = self.get_views(REFERENCE)["label"].to_numpy()
        return self.metadata.labelled and self.task.get_true_decisions(labels) is not None

    def get_views(self, selector: str) -> pd.DataFrame:
        """Return the selector's rows of the predictions."""
        return self._views.get_group(selector)

    @property
    def capped_slide_count(self) -> int:
        """The number of slides with more patches than their reference bag."""
        return int((self.tables["slides"]["n_stored"] > self.tables["slides"]["n_reference"]).sum())

    # Wording

    @cached_property
    def bag_noun(self) -> str:
        """The word for a bag: "slide", "patient" or "case"."""
        has_images = "hit" in self.task.columns or "evidence" in map(get_family, self.selectors)
        return "case" if has_images else self.metadata.bag

    @property
    def level_noun(self) -> str:
        """The word for what a metric counts: `bag_noun`, or "patient" at the patient level."""
        return "patient" if self.settings.level == "patient" else self.bag_noun

    @property
    def patch_noun(self) -> str:
        """The plural word for a bag's members: "patches" or "images"."""
        return "images" if self.bag_noun == "case" else "patches"

    @property
    def decision_noun(self) -> str:
        """The word for the model's decision, such as "grade"."""
        return self.task.decision_noun

    @property
    def cohort_kind(self) -> str:
        """A study's cohort: "test" or "external"."""
        study = self.metadata.study
        return "external" if study and study.cohort != "test" else "test"

    def describe(self, selector: str, with_size: bool = False) -> str:
        """Describe what `selector` selects. `with_size` adds a window's width, if it is known."""
        if selector == REFERENCE and self.capped_slide_count:
            return f"all {self.patch_noun} up to the cap of {self.settings.cap:,}"
        text, stride_um = describe_selector(selector, self.patch_noun), self.metadata.stride_um
        # A cap thins the patches, so that a window's width differs by slide.
        if (
            with_size
            and stride_um
            and not self.capped_slide_count
            and (size := get_window_size(selector))
        ):
            text += f" (about {2 * math.sqrt(size / math.pi) * stride_um / 1000:.2g} mm across)"
        return text

    def describe_intervals(self, marks: str) -> str:
        """Return the sentence that `marks`, such as "Bars", show intervals, or "" without any."""
        return f"{marks} are 95% CIs." * self.has_intervals

    @property
    def level_note(self) -> str:
        """A table note that says how levels are aggregated."""
        seed_count = len(self.seeds)
        models = f"Mean ± SD over {seed_count} seeds" if seed_count > 1 else "One model"
        return f"{models}, per {self.level_noun}."

    @property
    def _label_free_metric(self) -> Scale | None:
        return next((scale for scale in (FLIP_RATE, ABSOLUTE_SHIFT) if scale in self.scales), None)

    @cached_property
    def _views(self) -> Any:
        rows = self.result.predictions
        return (self.filter_seed(rows, self.selected_seed) if self.selected_seed else rows).groupby(
            "selector", sort=False
        )

    @cached_property
    def _levels(self) -> dict[tuple[Any, ...], Row]:
        levels = index_rows(self.result.metrics, ["selector", "metric"])
        for (selector, baseline, metric), seed_row in self._seed_rows.items():
            if not baseline:
                statistics = {"mean": seed_row["estimate"], "sd": np.nan}
                levels[selector, metric] = {**levels[selector, metric], **seed_row, **statistics}
        return levels

    @cached_property
    def _changes(self) -> dict[tuple[Any, ...], Row]:
        changes = index_rows(self.result.contrasts, ["selector", "baseline", "metric"])
        return {key: {**row, **self._seed_rows.get(key, {})} for key, row in changes.items()}

    @cached_property
    def _seed_rows(self) -> dict[tuple[Any, ...], Row]:
        rows = filter_rows(self.tables["seeds"], model=self.selected_seed)
        return index_rows(rows, ["selector", "baseline", "metric"])
