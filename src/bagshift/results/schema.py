"""The typed content of summary.json."""

from typing import Any, Literal

import pandas as pd
from pydantic import ConfigDict, Field

from bagshift.inference.records import InferenceMetadata, ModelRecord, Record
from bagshift.results.verdict import Verdict
from bagshift.stats.sample import Mask

MISSING_GROUP = "(missing)"


def name_groups(values: pd.Series) -> pd.Series:
    """Return each slide's subgroup, from its value in a column of the table.

    Values that differ only in case or in surrounding spaces take their most frequent spelling.
    """
    names = values.map(lambda value: "" if pd.isna(value) else str(value).strip()).astype(str)
    spellings = {name.casefold(): name for name in names.value_counts().index[::-1]}
    return names.map(lambda name: spellings[name.casefold()] or MISSING_GROUP)


def split_into_groups(values: pd.Series) -> dict[str, Mask]:
    """Return each subgroup's slide mask by its name, in the sorted order of `values`."""
    names = name_groups(values)
    return {name: (names == name).to_numpy() for name in names[values.sort_values().index].unique()}


class SelectedRun(Record):
    """What a study selected for one fold or group, on validation slides."""

    fold_name: str
    configuration: str
    alpha: float
    seed: int | None = None
    settings: dict[str, Any] = Field(default_factory=dict, exclude_if=lambda value: not value)
    """The swept training settings."""


class StudyMetadata(Record):
    """The study that an audit belongs to."""

    name: str
    cohort: str
    """"test", or the name of an external cohort."""
    fold_count: int | None = None
    selected: list[SelectedRun]


class ComparedAudit(Record):
    """One side of a comparison."""

    models: list[ModelRecord]
    input_fingerprint: str
    task_settings: dict[str, Any] | None = None


class AuditMetadata(Record):
    """What was audited and how, with the verdicts and the notes.

    Entries that a user's `Analysis.summary` adds are kept as extra fields.

    Attributes:
        task: the kind of task.
        task_settings: its classes, and the deployed model's threshold.
        classes: the class names, in the order of the outputs.
        class_groups: with a model for each hospital, each class's hospital.
        positive_class: its index.
        labelled: whether the slides have labels.
        simulated: whether any of the features are.
        slide_count: the number of distinct slides.
        bag: what one bag holds.
        models: the models of all folds.
        seeds: a name for each seed.
        architecture: the models' key in `ARCHITECTURES`, or "".
        stride_um: the median distance between neighbouring patches, if every slide gives it.
        input_fingerprint: a hash of the slides, their features and their labels.
        versions: of Python and the numerical libraries.
        inference: the settings and inputs of inference. None in a comparison.
        kept_tables: the tables that were computed during inference.
        primary_metric: its name.
        criteria: in a comparison, the metrics that its preference rests on.
        patient_count: the number of patients.
        patients_known: whether every slide's patient is known.
        strata: the columns that the bootstrap resampled within.
        gates: the verdict of each gate on each model.
        settings: the audit's settings, with its `selectors`.
        notes: what a reader must know.
        study: None outside a study.
        compared: in a comparison, each audit by its name.
    """

    model_config = ConfigDict(extra="allow")

    task: str
    task_settings: dict[str, Any] = Field(default_factory=dict)
    classes: list[str]
    class_groups: list[str]
    positive_class: int
    labelled: bool
    simulated: bool
    slide_count: int
    bag: Literal["slide", "patient"] = "slide"
    models: list[ModelRecord] = Field(default_factory=list)
    seeds: list[str] = Field(default_factory=list)
    architecture: str = ""
    stride_um: float | None = None
    input_fingerprint: str = ""
    versions: dict[str, str]
    inference: InferenceMetadata | None = None
    kept_tables: list[str] = Field(default_factory=list)
    primary_metric: str = ""
    criteria: list[str] | None = None
    patient_count: int = 0
    patients_known: bool = True
    strata: list[str] = Field(default_factory=list)
    gates: list[Verdict] = Field(default_factory=list)
    settings: dict[str, Any] = Field(default_factory=dict)
    notes: list[str] = Field(default_factory=list)
    study: StudyMetadata | None = None
    compared: dict[str, ComparedAudit] | None = None

    @property
    def models_by_fold(self) -> dict[str, list[ModelRecord]]:
        """For each fold or hospital, the record of each seed's model."""
        folds: dict[str, list[ModelRecord]] = {}
        for model in self.models:
            folds.setdefault(model.fold_name, []).append(model)
        return folds

    def with_entries(self, **entries: Any) -> AuditMetadata:
        """Return a validated copy with `entries`, by field name or by key of summary.json."""
        fields = {name: value for name, value in self if name in self.model_fields_set}
        names = {field.alias: name for name, field in AuditMetadata.model_fields.items()}
        return AuditMetadata(
            **fields | {names.get(key, key): value for key, value in entries.items()}
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the content of summary.json: the entries that this kind of result has."""
        return self.model_dump(mode="json", include=self.model_fields_set)
