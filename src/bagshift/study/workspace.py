"""The outputs of `ingest` and `split`, as the cohorts and tasks that later stages use."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd

from bagshift.core.atomic_io import read_json
from bagshift.core.hashing import hash_json
from bagshift.data.cohort import Cohort
from bagshift.data.text_embeddings import ReportEmbeddings
from bagshift.study import layout
from bagshift.study.cohorts import group_into_bags, open_cohort
from bagshift.study.params import Params
from bagshift.study.splitting import read_split, select_role
from bagshift.tasks.base import Task
from bagshift.tasks.classification import Multiclass
from bagshift.tasks.embeddings import Gallery, Retrieval
from bagshift.tasks.resolution import infer_cohort_task
from bagshift.training.run import TrainValidationData


def make_registered_names(study_name: str, parts: list[str]) -> dict[str, str]:
    """Return a distinct model name for each part: the study's, followed by the part's if any."""
    from bagshift.tracking.runs import sanitize_name  # `select` does not otherwise import MLflow.

    names = {
        part: sanitize_name(f"{study_name}-{part}".replace("/", "_")) if part else study_name
        for part in parts
    }
    counts = Counter(names.values())
    return {
        part: name if counts[name] == 1 else f"{name}-{hash_json(part)[:6]}"
        for part, name in names.items()
    }


@dataclass(frozen=True)
class Workspace:
    """Lazy access to the store and the split of the study in the working directory."""

    params: Params

    @cached_property
    def parts(self) -> list[str]:
        """A part is one fold of one group, and has its own models. Most studies have only ""."""
        return list(self._split["part"].unique())

    @cached_property
    def model_names(self) -> dict[str, str]:
        """The name that each part's candidate is exported and registered under."""
        return make_registered_names(self.params.name, self.parts)

    @cached_property
    def task(self) -> Task:
        if self.params.data.reports:
            return Retrieval()
        if self._has_classes_per_group:
            class_groups = dict(sorted(zip(self._cohort.table["label"], self._groups, strict=True)))
            return Multiclass(tuple(class_groups), tuple(class_groups.values()))
        return infer_cohort_task(self._cohort)

    @cached_property
    def simulated(self) -> bool:
        return bool(read_json(layout.ORIGIN)["simulated"])

    def get_training_data(self, part: str) -> TrainValidationData:
        """Return the part's training and validation slides, with the task of its models."""
        train, validation = self.get_cohort(part, "train"), self.get_cohort(part, "val")
        task, reports = self.task, None
        if task.groups:
            part_group, pairs = self.get_group(part), zip(task.classes, task.groups, strict=True)
            task = Multiclass(tuple(name for name, group in pairs if group == part_group))
        if self._reports is not None:
            reports = self._reports.subset([*train.ids, *validation.ids])
        return TrainValidationData(
            task, train, validation, self.params.views.cap, reports, self._gallery_column
        )

    def make_task(self, cohort: Cohort) -> Task:
        """Return the task on `cohort`. For retrieval, the gallery is that cohort's reports."""
        if self._reports is None:
            return self.task
        return Retrieval(Gallery(self._reports, cohort, self._gallery_column))

    def get_group(self, part: str) -> str:
        """Return the part's value in the column `split.per`, or "" if that is unset."""
        column = self.params.split.per
        return str(self.get_cohort(part, "train").column(column).iloc[0]) if column else ""

    def get_cohort(self, part: str, role: str) -> Cohort:
        """Return the part's bags in `role`, with `role` in place of the table's own split."""
        cohort = select_role(self._cohort, self._split[self._split["part"] == part], role)
        notes = cohort.notes
        if count := len(self._cohort) - self._split["slide_id"].nunique():
            notes += (f"{count} slides are in no set of the given split, and were left out.",)
        cohort = replace(cohort, table=cohort.table.assign(split=role), notes=notes)
        return group_into_bags(cohort, self.params.data)

    def is_marked_test(self, cohort: Cohort) -> bool:
        """Return whether the user's own table marks every slide of `cohort` as a test slide."""
        table = self._store.subset(cohort.by_slide().ids).table
        return set(table.get("split", ())) == {"test"}

    @cached_property
    def _store(self) -> Cohort:
        return open_cohort()

    @cached_property
    def _split(self) -> pd.DataFrame:
        return read_split()

    @cached_property
    def _reports(self) -> ReportEmbeddings | None:
        return ReportEmbeddings.load(layout.REPORTS) if self.params.data.reports else None

    @property
    def _gallery_column(self) -> str | None:
        return self.params.data.reports.gallery if self.params.data.reports else None

    @property
    def _groups(self) -> pd.Series:
        return self._store.column(str(self.params.split.per))

    @cached_property
    def _has_classes_per_group(self) -> bool:
        """Whether each group's model, such as a hospital's, predicts only that group's classes."""
        if self.params.split.per is None or self.params.data.reports:
            return False
        return isinstance(infer_cohort_task(self._store), Multiclass)

    @cached_property
    def _cohort(self) -> Cohort:
        """The store, with each label prefixed by its group if groups have their own classes."""
        store = self._store
        if not self._has_classes_per_group:
            return store
        table = store.table.assign(label=self._groups + ": " + store.table["label"])
        return replace(store, table=table, classes=None)
