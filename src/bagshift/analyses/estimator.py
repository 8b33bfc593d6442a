"""`Estimator`: metrics with patient-level confidence intervals, on any subset of the slides."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import scipy

from bagshift.config.audit import AuditSettings
from bagshift.core.errors import InputError, format_names, suggest_name
from bagshift.core.parameters import Parameter
from bagshift.inference.folds import Fold, build_slide_tables
from bagshift.inference.predictions import REFERENCE, Predictions
from bagshift.stats.bootstrap import Bootstrap
from bagshift.stats.estimates import Estimate, estimate_metrics
from bagshift.stats.metrics import METRICS, Metric
from bagshift.stats.sample import Ints, Mask, Sample, Scores, Targets
from bagshift.tasks.base import Task

MAX_GROUPS = 100


class Units(NamedTuple):
    """The units of analysis: slides or, at the patient level, each patient's slides in a fold.

    Attributes:
        slides: The slides' row indices, sorted so that each unit's are consecutive.
        starts: Each unit's first index in `slides`.
        targets: Each unit's target.
        bootstrap: The resamples of the units.
    """

    slides: Ints
    starts: Ints
    targets: Targets
    bootstrap: Bootstrap


@dataclass(frozen=True, eq=False)
class Estimator:
    """Estimates metrics by resampling patients.

    Slides with equal features count once, and their patients are resampled as one. Every `mask`
    argument is a Boolean array over the rows of `slides`.

    Attributes:
        task: The task, with the models' thresholds.
        settings: The audit's settings.
        slides: As in `Predictions`.
        slide_metadata: As in `Predictions`. Before inference, the columns that need features
            are absent.
        mean_prediction: Whether to average predictions over draws and seeds before each metric.
    """

    task: Task
    settings: AuditSettings
    slides: pd.DataFrame
    slide_metadata: pd.DataFrame
    mean_prediction: bool = False

    def __post_init__(self) -> None:
        valid_names = [metric.name for metric in self.task.list_metrics(True, METRICS)]
        for name in self.settings.metrics:
            if name not in valid_names:
                raise InputError(
                    f"the task {self.task.kind} has no metric {name!r}. "
                    f"{suggest_name(name, valid_names)}",
                    parameter="metrics",
                )
        for name in self.settings.columns:
            if (count := self.slides[name].nunique()) > MAX_GROUPS:
                raise InputError(
                    f"Column {name!r} has {count} distinct values. Strata and breakdowns take a "
                    f"column with at most {MAX_GROUPS}."
                )
        if self.settings.level == "patient" and self.labelled:
            label_counts = (
                pd.Series(self._target_codes).groupby(self.slides["patient_id"].array).nunique()
            )
            if len(mixed_patients := label_counts.index[label_counts > 1]):
                raise InputError(
                    "Patient-level metrics need one label a patient, but the slides of "
                    f"{format_names(mixed_patients)} disagree. Use {Parameter('level', 'slide')}."
                )

    @classmethod
    def from_predictions(cls, predictions: Predictions, settings: AuditSettings) -> Self:
        return cls(
            predictions.decision_task, settings, predictions.slides, predictions.slide_metadata
        )

    @classmethod
    def from_folds(cls, folds: Sequence[Fold], settings: AuditSettings) -> Self:
        """Build an estimator from the tables alone, for the checks that precede inference."""
        slides, slide_metadata = build_slide_tables(folds, settings.columns)
        return cls(
            folds[0].get_decision_task(0), settings, slides.reset_index(drop=True), slide_metadata
        )

    @cached_property
    def targets(self) -> Targets:
        return self.task.read_targets(self.slides)

    @property
    def labelled(self) -> bool:
        return len(self.targets) > 0

    @property
    def all_slides(self) -> Mask:
        return np.ones(len(self.slides), dtype=bool)

    @cached_property
    def metrics(self) -> list[Metric]:
        """The task's default metrics, and those that `settings.metrics` or a gate names."""
        gated = filter(None, (gate.metric for gate in self.settings.gates))
        return self.task.list_metrics(self.labelled, {*self.settings.metrics, *gated})

    @property
    def single_draw_metrics(self) -> list[Metric]:
        """The metrics that are defined for a single draw."""
        return [metric for metric in self.metrics if metric.name != "dispersion"]

    @property
    def primary(self) -> Metric:
        return self.metrics[0]

    @property
    def strata(self) -> tuple[str, ...]:
        """The columns that the bootstrap is stratified by."""
        return self.settings.strata or (() if self._default_strata is None else ("label",))

    def compute_chance_level(self, mask: Mask) -> float:
        """Return the primary metric's expected value for a model that guesses."""
        targets = self.targets[mask] if self.labelled else self.targets
        return self.task.compute_chance_level(targets, self.count_slides(mask))

    def count_patients(self, mask: Mask) -> int:
        return len(np.unique(self._cluster_codes[mask]))

    def count_slides(self, mask: Mask) -> int:
        return len(np.unique(self._slide_codes[mask]))

    def estimate[Arm: Hashable](
        self,
        arms: Mapping[Arm, tuple[Predictions, str]],
        metrics: Sequence[Metric],
        mask: Mask,
    ) -> dict[tuple[Arm, str], Estimate]:
        """Estimate each metric of each arm, on the same resamples.

        Args:
            arms: Under any keys, pairs of predictions and one of their selectors.
            metrics: The metrics to compute for every arm.
            mask: The slides to include.

        Returns:
            The estimates, keyed by (arm, metric name).
        """
        units = self.build_units(mask)
        sources = {id(predictions): predictions for predictions, _ in arms.values()}
        references = {
            key: self.get_scores(predictions, REFERENCE, units)
            for key, predictions in sources.items()
        }
        scores = {
            arm: references[id(predictions)]
            if selector == REFERENCE
            else self.get_scores(predictions, selector, units, references[id(predictions)])
            for arm, (predictions, selector) in arms.items()
        }
        return estimate_metrics(self.task, units.targets, scores, metrics, units.bootstrap)

    def compute_point_estimate(
        self, predictions: Predictions, selector: str, metric: Metric
    ) -> float:
        """Return `metric` on all slides, averaged over models and draws."""
        units = self.build_units(self.all_slides)
        reference = self.get_scores(predictions, REFERENCE, units)
        scores = self.get_scores(predictions, selector, units, reference)
        sample = Sample(self.task, units.targets, units.bootstrap.base_weights)
        return float(metric(sample, scores).mean())

    def paired(
        self, predictions: Predictions, selector: str, metrics: Sequence[Metric], mask: Mask
    ) -> list[tuple[Estimate, Estimate]]:
        """Return each metric's level on the reference view, and its change under `selector`."""
        arms = {name: (predictions, name) for name in (REFERENCE, selector)}
        estimates = self.estimate(arms, metrics, mask)
        levels = [
            (estimates[REFERENCE, metric.name], estimates[selector, metric.name])
            for metric in metrics
        ]
        return [(before, after - before) for before, after in levels]

    def build_units(self, mask: Mask) -> Units:
        """Group the slides in `mask` into the units of `settings.level`."""
        slides = np.flatnonzero(mask)
        # Duplicates of a slide, and its rows in several folds, share a total weight of 1.
        _, inverse, counts = np.unique(
            self._duplicate_codes[mask], return_inverse=True, return_counts=True
        )
        order = np.lexsort((self._patient_fold_codes[slides], self._cluster_codes[slides]))
        slides, weights = slides[order], 1 / counts[inverse[order]]
        _, cluster_starts, clusters = np.unique(
            self._cluster_codes[slides], return_index=True, return_inverse=True
        )
        starts = np.arange(len(slides))
        if self.settings.level == "patient":
            starts = np.flatnonzero(np.diff(self._patient_fold_codes[slides], prepend=-1))
            is_first_copy = ~pd.MultiIndex.from_arrays(
                [self._patient_fold_codes[slides], self._duplicate_codes[slides]]
            ).duplicated()
            weights = np.add.reduceat(weights, starts) / np.add.reduceat(is_first_copy * 1, starts)
        bootstrap = Bootstrap(
            clusters[starts],
            np.maximum.reduceat(self._stratum_codes[slides], cluster_starts),
            self.settings.bootstrap,
            self.settings.seed,
            None if (weights == 1).all() else weights,
        )
        targets = self.targets[slides[starts]] if self.labelled else self.targets
        return Units(slides, starts, targets, bootstrap)

    def get_scores(
        self, predictions: Predictions, selector: str, units: Units, reference: Scores | None = None
    ) -> Scores:
        """Return the `units`' scores under `selector`, paired with `reference` if it is given."""
        first_slides = units.slides[units.starts]
        task = predictions.decision_task.select_slides(first_slides)
        outputs = predictions.outputs[selector][:, :, units.slides]
        outputs = task.average_outputs(outputs, units.starts)
        if self.mean_prediction:
            views = outputs.reshape(-1, *outputs.shape[2:]).swapaxes(0, 1)
            outputs = task.average_outputs(views, np.array([0]))[None, None, :, 0]
            if np.ndim(task.threshold) > 1:
                task = task.with_threshold(task.threshold.mean(axis=0, keepdims=True))
        fold_indices = None
        if len(predictions.models) > 1:
            fold_indices = pd.factorize(predictions.slide_metadata["part"])[0][first_slides]
        return Scores(task, outputs, reference, fold_indices)

    @cached_property
    def _slide_codes(self) -> Ints:
        return pd.factorize(self.slides["slide_id"])[0]

    @cached_property
    def _content_codes(self) -> Ints:
        """Equal for slides with equal features, and for one slide in several folds."""
        codes = pd.factorize(self.slide_metadata.get("likeness", self.slide_metadata["slide_id"]))[
            0
        ]
        return codes[np.unique(self._slide_codes, return_index=True)[1]][self._slide_codes]

    @cached_property
    def _target_codes(self) -> Ints:
        if not self.labelled:
            return np.zeros(len(self.slides), dtype=np.int64)
        return np.unique(self.targets, axis=0, return_inverse=True)[1].ravel()

    @cached_property
    def _duplicate_codes(self) -> Ints:
        """Equal for slides with equal features and equal targets."""
        return self._content_codes * len(self.slides) + self._target_codes

    @cached_property
    def _patient_codes(self) -> Ints:
        return pd.factorize(self.slides["patient_id"], sort=True)[0]

    @cached_property
    def _patient_fold_codes(self) -> Ints:
        """Equal for the slides of one patient in one fold."""
        fold_codes, fold_names = pd.factorize(self.slide_metadata["part"])
        return self._patient_codes * len(fold_names) + fold_codes

    @cached_property
    def _cluster_codes(self) -> Ints:
        """Each slide's patient, after merging patients who have slides with equal features."""
        count = len(self.slides)
        edges = self._patient_codes, count + self._content_codes
        graph = scipy.sparse.coo_array((np.ones(count), edges), shape=(2 * count,) * 2)
        return scipy.sparse.csgraph.connected_components(graph, directed=False)[1][
            self._patient_codes
        ]

    @cached_property
    def _default_strata(self) -> Ints | None:
        return self.task.get_default_strata(self.targets) if self.labelled else None

    @cached_property
    def _stratum_codes(self) -> Ints:
        """Each slide's stratum. A patient's stratum is the maximum over their slides."""
        if not self.settings.strata:
            strata = self._default_strata
            return np.zeros_like(self._slide_codes) if strata is None else strata
        columns = self.slides[list(self.settings.strata)]
        # The label sorts by class index, so that a rare grade merges with an adjacent grade.
        keys = [
            self._target_codes if column.equals(self.slides.get("label")) else column
            for _, column in columns.items()
        ]
        return columns.groupby(keys, sort=True).ngroup().to_numpy()
