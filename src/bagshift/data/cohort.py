"""`Cohort`: a table of slides, with the source of each slide's bag."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from bagshift.core.errors import InputError, format_names, raise_problems, suggest_name
from bagshift.core.parameters import Parameter
from bagshift.data.bag import Bag, require_bag
from bagshift.data.features.files import BagFile
from bagshift.data.tables import labels as label_rules
from bagshift.data.tables.column_aliases import to_column_key
from bagshift.data.tables.evidence import SlideEvidence, build_evidence_array, read_evidence
from bagshift.data.tables.in_memory import build_manifest
from bagshift.data.tables.merging import merge_patient_rows
from bagshift.data.tables.splits import SPLITS_BY_RANK
from bagshift.data.tables.targets import Target, parse_targets


@dataclass(frozen=True, slots=True)
class PatientSlides:
    """A patient's bag that has not been read yet."""

    id: str
    slides: tuple[BagFile | Bag, ...]

    def read(self) -> Bag:
        return Bag.joined(self.id, map(read_source, self.slides))


type BagSource = BagFile | Bag | PatientSlides


@dataclass(frozen=True, eq=False, repr=False)
class Cohort:
    """A table of slides, sorted by id, whose bags are read on access and never cached.

    `cohort[slide_id]` returns a `Bag`, and iteration yields the bags in the order of `ids`. Create
    a cohort with `load_cohort` or `Cohort.of`.
    """

    table: pd.DataFrame
    """`slide_id` and `patient_id`; `label`, or `survival_time` and `survival_event`, and `split`
    where given; then the user's other columns. A label is text or, for regression, a float."""
    sources: Mapping[str, BagSource]
    """Each bag's file or in-memory value, by id."""
    classes: tuple[str, ...] | None = None
    """The class names in the order of the model's outputs. None if they were not given."""
    ordinal: bool = False
    """Whether the classes are ordered grades."""
    annotations: Path | None = None
    """The directory of lesion annotations."""
    evidence: Path | None = None
    """The path of the table of instance-level evidence labels."""
    notes: tuple[str, ...] = ()
    """Sentences for the report on what loading skipped, inferred or assumed."""
    origins: Mapping[str, str] = field(default_factory=dict)
    """The original name of each column of `table` that was renamed."""
    marks: Mapping[str, SlideEvidence] = field(default_factory=dict)
    """Each slide's rows of the evidence table."""
    task_name: str | None = None
    """The name of the task. None if it was not given."""
    unknown_patients: frozenset[str] = frozenset()
    """The ids of the slides whose patient is unknown. Their `patient_id` is their slide id."""
    patient_candidates: tuple[str, ...] = ()
    """Columns of the user's table that might identify the patients of `unknown_patients`."""
    other_splits: pd.DataFrame = field(default_factory=pd.DataFrame)
    """By slide id, the split rank in each other split-like column. Only those in `table` count."""
    slides: Cohort | None = None
    """If each bag is a patient, the slide-level cohort that was joined. Otherwise None."""
    selected_split: str | None = None
    """The split that the cohort was filtered to, if any."""
    has_explicit_split: bool = False
    """Whether the user named the split's column or file."""
    development_sources: Mapping[str, tuple[str, BagFile | Bag]] = field(default_factory=dict)
    """The split and the source of each training or validation slide outside `selected_split`.
    Audits check that no audited slide is a copy of one."""
    unlisted_ids: tuple[str, ...] = ()
    """The ids of the feature files that the table does not list."""

    @classmethod
    def of(
        cls,
        bags: Iterable[Bag],
        labels: Iterable[Any] | Mapping[str, Any] | None = None,
        patients: Iterable[Any] | Mapping[str, Any] | None = None,
        classes: Sequence[Any] | None = None,
        ordinal: bool = False,
        *,
        task: str | None = None,
        times: Iterable[Any] | Mapping[str, Any] | None = None,
        events: Iterable[Any] | Mapping[str, Any] | None = None,
    ) -> Cohort:
        """Return a cohort of in-memory bags.

        Give each per-slide argument as a sequence in the order of `bags`, or as a mapping by id.

        Args:
            bags: one bag per slide.
            labels: each slide's class or, for regression, its value.
            patients: each slide's patient. By default, it is parsed from slide ids that are
                barcodes, and is otherwise unknown.
            classes: the class names, in the order of the model's outputs.
            ordinal: the classes are ordered grades.
            task: as for `load_cohort`.
            times: for survival, the time to the event or to censoring.
            events: for survival, true or 1 where the event was observed.

        Raises:
            InputError: if `bags` is empty, an id repeats, or a value is missing or invalid.
        """
        bags = list(map(require_bag, bags))
        ids = [bag.id for bag in bags]
        if not ids:
            raise InputError("A cohort needs at least one bag.")
        if duplicate_ids := [slide_id for slide_id, count in Counter(ids).items() if count > 1]:
            raise InputError(
                f"Several bags share an id: {format_names(duplicate_ids)}. Give each a unique id."
            )
        target = Target.from_options(
            task, classes, ordinal, has_times=times is not None or events is not None
        )
        has_stray_labels = target.task == "survival" and labels is not None
        if (times is None) != (events is None) or has_stray_labels:
            raise InputError("Survival takes both times= and events=, and no labels=.")
        manifest = build_manifest(
            ids, patient_id=patients, label=labels, survival_time=times, survival_event=events
        )
        manifest.assign_patients()
        diagnostics = manifest.diagnostics
        table = parse_targets(
            manifest.rows, target, manifest.name, diagnostics, flag_column="events"
        )
        raise_problems(diagnostics.problems)
        retained_ids = set(table["slide_id"])
        return cls(
            table.sort_values("slide_id", ignore_index=True),
            {bag.id: bag for bag in bags if bag.id in retained_ids},
            target.classes,
            target.ordinal,
            notes=tuple(diagnostics.notes),
            task_name=target.task,
            unknown_patients=manifest.unknown_patients,
        )

    @property
    def labels(self) -> pd.Series | None:
        """Each slide's label, indexed by slide id. None for a cohort without labels."""
        return self.table.set_index("slide_id").get("label")

    @property
    def patients_known(self) -> bool:
        """Whether a column, a barcode or the user has named every slide's patient."""
        return self.unknown_patients.isdisjoint(self.ids)

    def require_patients(self, reason: str) -> None:
        """Raise an `InputError` that starts with `reason`, unless every patient is known."""
        if unknown_ids := sorted(self.unknown_patients.intersection(self.ids)):
            candidates = self.patient_candidates
            hint = f" (perhaps {format_names(candidates)})" if candidates else ""
            by_slide = Parameter("patient_column", self.origins.get("slide_id", "slide_id"))
            raise InputError(
                f"{reason}, and the patients of {format_names(unknown_ids, 3)} are unknown. Name "
                f"their column with {Parameter('patient_column')}{hint}, or give {by_slide} if "
                "each slide is from a different patient. For `Cohort.of`, give `patients`."
            )

    def split_marks(self) -> pd.Series:
        """Return the split of each row of `table`: "train", "val", "test" or "".

        Unless the user named the split's column or file, every column counts, and a slide is a
        test slide only if none of them marks it as a training or validation slide.
        """
        max_ranks = self._get_split_ranks().to_numpy(dtype=int).max(axis=1, initial=0)
        return pd.Series(np.array(SPLITS_BY_RANK)[max_ranks], index=self.table.index, dtype=str)

    @property
    def split_columns(self) -> tuple[str, ...]:
        """The user's columns that mark some of these slides as training or validation slides."""
        has_development_slides = self._get_split_ranks().ge(SPLITS_BY_RANK.index("val")).any()
        return tuple(
            self.origins.get(name, name)
            for name in has_development_slides.index[has_development_slides]
        )

    def _get_split_ranks(self) -> pd.DataFrame:
        columns = [column for column in self.other_splits if column in self.table]
        ranks = self.other_splits[columns].reindex(self.ids, fill_value=0)
        if "split" in self.table:
            ranks_by_split = {split: rank for rank, split in enumerate(SPLITS_BY_RANK)}
            ranks.insert(0, "split", self.table["split"].map(ranks_by_split).fillna(0).to_numpy())
        return ranks

    @cached_property
    def _row_indices(self) -> dict[str, int]:
        return {slide_id: row for row, slide_id in enumerate(self.table["slide_id"].tolist())}

    @cached_property
    def ids(self) -> list[str]:
        """The ids of the bags, in the order of `table`."""
        return list(self._row_indices)

    def __len__(self) -> int:
        return len(self.table)

    def __repr__(self) -> str:
        if self.slides is not None:
            return f"Cohort({len(self)} patients, each one bag)"
        return f"Cohort({len(self)} slides of {self.table['patient_id'].nunique()} patients)"

    def __contains__(self, slide_id: object) -> bool:
        return slide_id in self._row_indices

    def __iter__(self) -> Iterator[Bag]:
        return (self[slide_id] for slide_id in self.ids)

    def __getitem__(self, slide_id: str) -> Bag:
        self._check_ids([slide_id])
        source = self.sources[slide_id]
        if isinstance(source, PatientSlides):
            return Bag.joined(slide_id, map(self._read_slide, source.slides))
        return self._read_slide(source)

    def _read_slide(self, source: BagFile | Bag) -> Bag:
        bag = read_source(source)
        if self.evidence is not None and bag.parts is None:
            bag = copy.copy(bag)
            bag.evidence = build_evidence_array(bag, self.marks.get(bag.id, {}), self.evidence)
        return bag

    def select_split(self, split: str) -> Cohort:
        """Return the slides of one split, with the others recorded in `development_sources`.

        Args:
            split: "train", "val" or "test". `table` must have a `split` column.
        """
        slides = self.by_slide()
        development = {
            slide_id: (other, slides.slide_source(slide_id))
            for slide_id, other in zip(slides.ids, slides.table["split"], strict=True)
            if other in ("train", "val") and other != split
        }
        return replace(
            self.subset(self.table["split"] == split),
            selected_split=split,
            development_sources={**self.development_sources, **development},
        )

    def subset(self, ids: Iterable[str] | Iterable[bool]) -> Cohort:
        """Return a cohort of only these slides, sorted by id.

        Args:
            ids: slide ids, or a Boolean mask over the rows of `table`. A mask that is a Series
                indexed by slide id, such as `cohort.labels == "tumour"`, is aligned by id.

        Raises:
            InputError: if an id is unknown, or a mask has the wrong length.
        """
        values: list[Any] = list(ids)
        if values and all(isinstance(value, bool | np.bool_) for value in values):
            if len(values) != len(self):
                raise InputError(f"The mask has {len(values)} values, for {len(self)} slides.")
            index = self.ids
            if isinstance(ids, pd.Series) and pd.api.types.is_string_dtype(ids.index):
                index = list(ids.index)
            elif isinstance(ids, pd.Series):
                values = list(ids.sort_index())
            values = list(compress(index, values))
        retained_ids = sorted(set(values))
        self._check_ids(retained_ids)
        row_indices = sorted(self._row_indices[bag_id] for bag_id in retained_ids)
        return replace(
            self,
            table=self.table.take(row_indices).reset_index(drop=True),
            sources={bag_id: self.sources[bag_id] for bag_id in retained_ids},
            marks={
                slide_id: self.marks[slide_id]
                for bag_id in retained_ids
                for slide_id in self.members(bag_id)
                if slide_id in self.marks
            },
        )

    @property
    def bag(self) -> Literal["slide", "patient"]:
        """The unit of one bag: "slide" or "patient"."""
        return "slide" if self.slides is None else "patient"

    def members(self, bag_id: str) -> list[str]:
        """Return the ids of the slides in the bag `bag_id`, in the order of their rows.

        Raises:
            InputError: if the cohort has no such bag.
        """
        self._check_ids([bag_id])
        return [bag_id] if self.slides is None else list(self.slides._slide_ids_by_patient[bag_id])

    @cached_property
    def _slide_ids_by_patient(self) -> dict[str, list[str]]:
        slide_ids: dict[str, list[str]] = {}
        for slide_id, patient in zip(self.ids, self.table["patient_id"].tolist(), strict=True):
            slide_ids.setdefault(patient, []).append(slide_id)
        return slide_ids

    def by_patient(self) -> Cohort:
        """Return a cohort with one row and one bag per patient, whose `slide_id` is the patient id.

        `n_patches` is summed, and `fingerprint` is a hash of the slides' fingerprints. Any other
        column in which a patient's slides differ lists their values.

        Raises:
            InputError: if a patient is unknown, or has slides with different labels or splits.
        """
        if self.slides is not None:
            return self
        self.require_patients("A patient's slides form one bag")
        patients = self.table["patient_id"].to_numpy()
        return replace(
            self,
            table=merge_patient_rows(self.table, self.origins),
            sources={
                patient: PatientSlides(patient, tuple(map(self.slide_source, slides)))
                for patient, slides in self._slide_ids_by_patient.items()
            },
            unknown_patients=frozenset(),
            other_splits=self.other_splits.reindex(self.ids, fill_value=0).groupby(patients).max(),
            slides=self,
        )

    def by_slide(self) -> Cohort:
        """Return a cohort with one bag per slide. This inverts `by_patient`."""
        if self.slides is None:
            return self
        slides = self.slides.subset(
            slide_id for bag_id in self.ids for slide_id in self.members(bag_id)
        )
        table = slides.table[[column for column in slides.table if column in self.table]]
        if "split" in self.table:
            splits = self.table.set_index("slide_id")["split"]
            table = table.assign(split=table["patient_id"].map(splits))
        other_splits = slides.other_splits[self.other_splits.columns]
        return replace(
            self, table=table, sources=slides.sources, other_splits=other_splits, slides=None
        )

    def slide_source(self, slide_id: str) -> BagFile | Bag:
        """Return the file or in-memory bag of `slide_id`, which may be part of a patient's bag."""
        source = (self.slides or self).sources[slide_id]
        assert not isinstance(source, PatientSlides)
        return source

    def _check_ids(self, ids: Sequence[str]) -> None:
        if unknown_ids := [slide_id for slide_id in ids if slide_id not in self._row_indices]:
            hint = suggest_name(str(unknown_ids[0]), self.ids)
            raise InputError(f"The cohort has no slide {format_names(unknown_ids)}. {hint}")

    def column(self, name: str) -> pd.Series:
        """Return a column of `table`, by its name there or its original name, ignoring case.

        Raises:
            InputError: if `name` matches no column, or several.
        """
        columns = {original: column for column, original in self.origins.items()}
        columns |= {column: column for column in self.table.columns}
        matches = {
            columns[alias] for alias in columns if to_column_key(alias) == to_column_key(name)
        }
        match = columns.get(name) or (matches.pop() if len(matches) == 1 else None)
        if match is None and matches:
            raise InputError(
                f"{name!r} could be any of {format_names(sorted(matches))}. Write it exactly."
            )
        if match is None:
            raise InputError(f"The table has no column {name!r}. {suggest_name(name, columns)}")
        return self.table[match]

    def label_values(self) -> list[str]:
        """Return the distinct class labels: numbers ascending, then text. Empty without classes."""
        if "label" not in self.table or self.task_name == "regression":
            return []
        return label_rules.sort_labels(self.table["label"].unique())

    def with_evidence(self, table_path: str | Path) -> Cohort:
        """Return a copy whose bags have `evidence` labels.

        Args:
            table_path: a table with a slide id, an instance name or row index, and a label.

        Raises:
            InputError: if the table is invalid, or lists none of the cohort's slides.
        """
        path = Path(table_path)
        slide_ids = self.by_slide().ids
        labels_by_slide = read_evidence(path, set(slide_ids))
        notes = self.notes
        if missing_ids := [slide_id for slide_id in slide_ids if slide_id not in labels_by_slide]:
            notes += (
                f"{len(missing_ids)} of {len(slide_ids)} slides are not in the evidence table: "
                f"{format_names(missing_ids)}.",
            )
        return replace(self, evidence=path.absolute(), marks=labels_by_slide, notes=notes)


def read_source(source: BagFile | Bag) -> Bag:
    """Return the bag, reading its file if it is not in memory."""
    return source if isinstance(source, Bag) else source.read()
