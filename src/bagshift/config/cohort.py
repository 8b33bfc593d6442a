"""The settings of `load_cohort`, shared by the CLI and the `data` section of params.yaml."""

from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveFloat

from bagshift.config.keywords import KeywordSettings


class CohortFileSettings(KeywordSettings):
    """Where a cohort's files are and how to read them. These may differ between cohorts."""

    features: Path = Field(description="A directory with one feature file for each slide.")
    labels: Path | None = Field(
        default=None, description="A table of slides or patients: CSV, TSV, Excel or Parquet."
    )
    label_column: str | None = Field(
        default=None, description="The column of classes or regression targets, if ambiguous."
    )
    id_column: str | None = Field(default=None, description="The column of slide ids.")
    patient_column: str | None = Field(default=None, description="The column of patient ids.")
    time_column: str | None = Field(
        default=None, description="For survival, the column of times to event or censoring."
    )
    event_column: str | None = Field(
        default=None, description="For survival, a column in which 1 means an observed event."
    )
    censored_column: str | None = Field(
        default=None, description="For survival, a column in which 1 means censored."
    )
    slide_table: Path | None = Field(
        default=None, description="STAMP's slide table, if the labels are in its clinical table."
    )
    skip_missing: bool = Field(
        default=False, description="Skip slides whose feature file is missing or empty."
    )
    skip_other_classes: bool = Field(
        default=False, description="Skip slides whose label is not among the declared classes."
    )
    step: PositiveFloat | None = Field(
        default=None, description="The stride between patches, in the coordinates' unit."
    )
    footprint: PositiveFloat | None = Field(
        default=None, description="A patch's side length, in the coordinates' unit."
    )
    mpp: PositiveFloat | None = Field(default=None, description="Micrometres per level-0 pixel.")
    annotations: Path | None = Field(
        default=None, description="A directory of lesion annotations, as ASAP XML or GeoJSON."
    )
    evidence: Path | None = Field(
        default=None, description="A table of evidence labels for individual images."
    )


class CohortSettings(CohortFileSettings):
    """A cohort's files, its prediction task and its splits."""

    task: str | None = Field(
        default=None, description="classification, ordinal, regression, survival or embedding."
    )
    bag: Literal["slide", "patient"] = Field(
        default="slide", description="With `patient`, each patient's slides form one bag."
    )
    classes: tuple[str, ...] | None = Field(
        default=None, description="The class names, in the order of the model's outputs."
    )
    ordinal: bool = Field(default=False, description="The classes are ordered grades.")
    split_column: str | None = Field(
        default=None, description="The column of train, val and test, such as fold_0."
    )
    splits: Path | None = Field(default=None, description="A split file, from CLAM or a study.")
