"""Models, paired with the slides that they held out and the task that both have."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from bagshift.data.cohort import Cohort
from bagshift.data.feature_spec import FeatureSpec
from bagshift.data.header_scan import scan_headers
from bagshift.data.provenance import Provenance
from bagshift.inference.predictions import STANDARD_COLUMNS
from bagshift.stats.sample import Targets
from bagshift.tasks.base import Task

if TYPE_CHECKING:
    from bagshift.models.base import MILModel


@dataclass(frozen=True)
class Fold:
    """Seeds of one configuration, with slides that none of them trained on.

    A plain audit has one fold. Cross-validation, or a model per hospital, has several, and the n-th
    model of each counts as the same seed.

    Attributes:
        models: the seeds.
        cohort: the slides that they predict.
        task: without a threshold.
        name: "" if there is only one fold.
        candidate: the index of the model that would be deployed. By default gates judge each.
        group: a gate pools the folds of one group. Each hospital with its own model is a group.
        thresholds: each model's, once they are resolved.
        validation: slides on which a threshold or a plan may be selected.
        validation_task: the task on those slides, if it differs, as a retrieval gallery does.
        development: the training and validation slides that `cohort` might hold copies of.
        feature_specs: the distinct specs that inference has met, by slide id. `replace` shares it,
            so the slides that select a threshold or a plan are compared with those tested.
    """

    models: Sequence[MILModel]
    cohort: Cohort
    task: Task
    name: str = ""
    candidate: int | None = None
    group: str = ""
    thresholds: Sequence[Any] = ()
    validation: Cohort | None = None
    validation_task: Task | None = None
    development: Provenance = field(default_factory=Provenance)
    feature_specs: dict[str, FeatureSpec] = field(default_factory=dict)

    def get_decision_task(self, model_index: int) -> Task:
        """Return the task with that model's threshold."""
        return self.task.with_threshold(self.thresholds[model_index] if self.thresholds else None)

    @cached_property
    def shapes(self) -> pd.DataFrame:
        """Each bag's `n_patches`, `n_features` and `has_coords`, from the files' headers."""
        return scan_headers(self.cohort)

    @property
    def feature_dim(self) -> int:
        return int(self.shapes["n_features"].iloc[0])

    @cached_property
    def targets(self) -> Targets:
        return self.task.read_targets(self.cohort.table)

    @cached_property
    def slide_indices(self) -> dict[str, int]:
        return {slide_id: index for index, slide_id in enumerate(self.cohort.ids)}

    @cached_property
    def model_names(self) -> list[str]:
        return deduplicate_names([model.card.name or "model" for model in self.models])


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Number the names that repeat, since every seed's checkpoint may have the same one."""
    counts = Counter(names)
    return [
        name if counts[name] == 1 else f"{name} #{number}"
        for number, name in enumerate(names, start=1)
    ]


def build_slide_tables(
    folds: Sequence[Fold], columns: Sequence[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the folds' slides sorted by id, and the metadata that their tables give.

    The first table is indexed by each slide's offset among all folds' slides.
    """
    tables, metadata = [], []
    for fold in folds:
        cohort = fold.cohort
        table = cohort.table.filter(STANDARD_COLUMNS)
        tables.append(table.assign(**{name: cohort.column(name) for name in columns}))
        metadata.append(
            table[["slide_id"]].assign(
                part=fold.name,
                patient_known=[slide_id not in cohort.unknown_patients for slide_id in cohort.ids],
                split=cohort.split_marks(),
            )
        )
    slides = pd.concat(tables, ignore_index=True).sort_values("slide_id", kind="stable")
    return slides, pd.concat(metadata, ignore_index=True).take(slides.index).reset_index(drop=True)
