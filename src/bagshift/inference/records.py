"""What inference records about its models and its inputs."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from bagshift.config.audit import AuditSettings

STORED_KEYS = {
    "fold_name": "part",
    "fold_count": "folds",
    "slide_count": "slides",
    "patient_count": "patients",
    "inference": "pass",
    "leaked_feature_count": "seen_features",
    "leaked_id_count": "seen_ids",
    "has_complete_provenance": "knows_its_slides",
}
"""The keys of summary.json that differ from their fields' names."""


class Record(BaseModel):
    """An immutable value that is stored as JSON."""

    model_config = ConfigDict(
        frozen=True,
        alias_generator=lambda name: STORED_KEYS.get(name, name),
        validate_by_name=True,
        serialize_by_alias=True,
    )


class ModelRecord(Record):
    """One model of one fold.

    Attributes:
        name: its name in tables.
        fold_name: the fold that it predicted, or "" if there is only one.
        group: a gate pools the folds of one group.
        weights_hash: None for a function without weights.
        candidate: whether it is the seed that would be deployed.
        threshold: the one that it decided at.
        has_stored_threshold: whether its checkpoint stores a scalar threshold.
        training: how it was trained, from its checkpoint.
        execution: whether its views shared one encoding, and why.
        leaked_feature_count: the bags whose features its provenance holds.
        leaked_id_count: the slides or patients whose ids its provenance holds.
        has_complete_provenance: whether slides that its provenance lacks were held out.
        missing_provenance_files: the sidecar files of its checkpoint that were not found.
        same_model_as_fold: an earlier fold that was given this very model, if any.
    """

    name: str
    fold_name: str = ""
    group: str = ""
    weights_hash: str | None = None
    candidate: bool = False
    threshold: float | list[float] | None = None
    has_stored_threshold: bool = False
    training: dict[str, Any] = Field(default_factory=dict)
    execution: dict[str, str] = Field(default_factory=dict)
    leaked_feature_count: int = 0
    has_complete_provenance: bool = False
    leaked_id_count: int = 0
    missing_provenance_files: list[str] = Field(default_factory=list)
    same_model_as_fold: str | None = None


class InferenceMetadata(Record):
    """The settings and the inputs of one inference run.

    Attributes:
        settings: the audit's.
        pairs: the (selector, baseline) pairs to contrast.
        controls: each selector's count-matched control.
        origins: the user's name for each column that came from their table.
        notes: what was skipped, chosen or assumed.
        patient_candidates: columns that might name patients, if those are unknown.
        split_columns: columns that mark some of the slides as training or validation slides.
        has_explicit_split: whether the user named the split's column or file.
        bag: what one bag holds.
    """

    settings: AuditSettings
    pairs: list[tuple[str, str]] = Field(default_factory=list)
    controls: dict[str, str] = Field(default_factory=dict)
    origins: dict[str, str] = Field(default_factory=dict)
    notes: list[str] = Field(default_factory=list)
    patient_candidates: list[str] = Field(default_factory=list)
    split_columns: list[str] = Field(default_factory=list)
    has_explicit_split: bool = False
    bag: Literal["slide", "patient"] = "slide"
