"""The manifest: a table of slides, and the steps that validate and filter it for a cohort."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from bagshift.core.errors import (
    MAX_LISTED_PROBLEMS,
    Diagnostics,
    InputError,
    format_count,
    format_names,
)
from bagshift.core.parameters import Parameter
from bagshift.data.tables.column_aliases import SPLITS_BY_NAME
from bagshift.data.tables.labels import is_blank, to_label_key
from bagshift.data.tables.matching import SlideIndex, is_group_barcode
from bagshift.data.tables.merging import merge_rows_by_key
from bagshift.data.tables.patients import (
    find_spelling_conflicts,
    is_patient_column,
    resolve_patients,
    to_patient_key,
)
from bagshift.data.tables.splits import VAL_AND_TEST, SplitFile, read_split_file
from bagshift.data.tables.targets import TARGET_COLUMNS

MAX_SUGGESTION_CANDIDATES = 2_000


@dataclass(eq=False)
class Manifest:
    """A table of slides. Each method updates `rows`, and records its problems in `diagnostics`.

    Attributes:
        name: the table's name in messages.
        rows: text cells, with the columns that have a role renamed to `RESERVED_COLUMNS`.
        diagnostics: the notes and problems so far.
        line_numbers: each row's line in the user's file, by its label in `rows.index`.
        origins: the user's name for each renamed column.
        split_candidates: the columns that contain only split names.
        patients_without_slides: patients in the table who match no slide.
        samples_without_slides: samples that stay in `rows` only for the leakage check.
        allows_duplicates: whether the table lists patients, who can have a row per treatment.
        unknown_patients: the slides that `assign_patients` found no patient for.
        split_ranks: by slide id, the split rank in each other split-like column.
        development_splits: "train" or "val" by slide id, as `check_splits` found them.
    """

    name: str
    rows: pd.DataFrame
    diagnostics: Diagnostics
    line_numbers: Sequence[int] = ()
    origins: dict[str, str] = field(default_factory=dict)
    split_candidates: list[str] = field(default_factory=list)
    patients_without_slides: list[str] = field(default_factory=list)
    samples_without_slides: set[str] = field(default_factory=set)
    allows_duplicates: bool = False
    unknown_patients: frozenset[str] = frozenset()
    split_ranks: pd.DataFrame = field(default_factory=pd.DataFrame)
    development_splits: dict[str, str] = field(default_factory=dict)

    def normalize_splits(self) -> None:
        """Rewrite each split as "train", "val", "test", `VAL_AND_TEST` or ""."""
        if "split" not in self.rows:
            return
        cells = self.rows["split"]
        splits = cells.str.casefold().map(SPLITS_BY_NAME | {VAL_AND_TEST: VAL_AND_TEST})
        self.diagnostics.problems += [
            f"{self._format_location(row)}: {value!r} is not a split. Write train, val or test in "
            f"{self.origins.get('split')!r}, or choose another column with "
            f"{Parameter('split_column')}."
            for row, value in cells[splits.isna() & ~is_blank(cells)].drop_duplicates().items()
        ]
        self.rows = self.rows.assign(split=splits.fillna("").astype(str))

    def merge_duplicate_slides(self, skip_several_labels: bool) -> None:
        """Leave one row for each slide. Its rows must agree in every column that has a role."""
        rows = self.rows
        duplicates = rows[rows["slide_id"].duplicated(keep=False)]
        if duplicates.empty:
            return
        # Rows that differ only in columns without a role describe a patient's treatments or visits.
        role_rows = duplicates[list(self.origins)].drop_duplicates()
        is_clinical = (
            "patient_id" in role_rows
            and role_rows["slide_id"].is_unique
            and not rows.duplicated().any()
        )
        if not (self.allows_duplicates or is_clinical or skip_several_labels):
            for slide_id, group in duplicates.groupby("slide_id"):
                splits = sorted(set(group.get("split", ())) - {""})
                detail = f", and in the splits {format_names(splits)}" if len(splits) > 1 else ""
                lines = ", ".join(str(self.line_numbers[row]) for row in group.index[:10])
                self.diagnostics.problems.append(
                    f"{self.name}: slide {slide_id!r} is a duplicate, on lines {lines}{detail}. "
                    "Keep one row for each slide."
                )
            self.rows = rows.drop_duplicates("slide_id")
            return
        for column in rows.columns.intersection(TARGET_COLUMNS):
            groups = rows[column].groupby([rows["slide_id"], rows[column].map(to_label_key)])
            rows = rows.assign(**{column: groups.transform("first")})
        self.rows, conflicts = merge_rows_by_key(rows, "slide_id")
        if skip_several_labels and "label" in conflicts:
            excluded_ids = conflicts.pop("label").index
            self.rows = self.rows[~self.rows["slide_id"].isin(excluded_ids)]
            self.diagnostics.notes.append(
                f"Excluded {len(excluded_ids)} cases with several labels."
            )
        retained_ids = set(self.rows["slide_id"])
        self.diagnostics.problems += [
            f"{self.name}: the rows for {slide_id!r} disagree in {column!r} ({values}). "
            "Correct them, or keep one."
            for role, column in self.origins.items()
            for slide_id, values in conflicts.get(role, {}).items()
            if slide_id in retained_ids
        ]

    def assign_patients(self) -> None:
        """Fill in `patient_id`. A slide without a patient gets its slide id."""
        rows, slide_ids = self.rows, self.rows["slide_id"]
        patients = resolve_patients(slide_ids, rows.get("patient_id"), self.name, self.diagnostics)
        is_known, column = patients != "", self.origins.get("patient_id", "")
        # Slides 007 and 7 are different patients if the slide ids were given as the patient ids.
        if column != self.origins.get("slide_id") or is_patient_column(column):
            self.diagnostics.problems += find_spelling_conflicts(patients[is_known], self.name)
        self.rows = rows.drop(columns="patient_id", errors="ignore")
        self.rows.insert(1, "patient_id", patients.where(is_known, slide_ids))
        self._note_omitted(self.patients_without_slides, "patient", "without a slide")
        self.unknown_patients = frozenset(slide_ids[~is_known])

    def apply_split_file(self, path: Path, split: str | None, skip_missing: bool) -> None:
        """Set the `split` column from a file that lists slides or patients.

        Entries of the requested `split` that match no row are a problem, unless they are patients
        or `skip_missing` is set.
        """
        split_file = read_split_file(path)
        slides_by_entry, lists_patients = self._match_split_entries(split_file)
        noun = "patient" if lists_patients else "slide"
        splits: dict[str, str] = {}
        for entry, entry_split in split_file.entries:
            for slide_id in slides_by_entry[entry]:
                if splits.setdefault(slide_id, entry_split) != entry_split:
                    self.diagnostics.problems.append(
                        f"{path}: {noun} {entry!r} is in both {splits[slide_id]} and "
                        f"{entry_split}. Keep it in one."
                    )
                    break
        self.rows = self.rows.drop(columns="split", errors="ignore")
        position = 2 + len(self.rows.columns.intersection(TARGET_COLUMNS))
        cells = self.rows["slide_id"].map(splits).fillna("").astype(str)
        self.rows.insert(position, "split", cells)
        requested_split = SPLITS_BY_NAME.get((split or "").strip().casefold(), "")
        if unmatched := [
            entry
            for entry, entry_split in split_file.entries
            if not slides_by_entry[entry] and requested_split in entry_split
        ]:
            message = (
                f"{path.name} names {format_count(len(unmatched), noun)} that the cohort lacks: "
                f"{format_names(unmatched)}."
            )
            if splits and (skip_missing or lists_patients):
                self.diagnostics.notes.append(message)
            else:
                fix = f"Add them to {self.name}, or use {Parameter('skip_missing', True)}."
                self.diagnostics.problems.append(f"{message} {fix}")

    def _match_split_entries(self, split_file: SplitFile) -> tuple[dict[str, list[str]], bool]:
        """Return the slides of each entry, and whether the entries are patients."""
        entries = {entry for entry, _ in split_file.entries}
        slides_by_patient: dict[str, list[str]] = {}
        for slide_id, patient_id in self.rows[["slide_id", "patient_id"]].to_numpy():
            slides_by_patient.setdefault(to_patient_key(patient_id), []).append(slide_id)
        index = SlideIndex(set(self.rows["slide_id"]))
        as_slides = {entry: index.find_slides(entry) for entry in entries}
        as_patients = {entry: slides_by_patient.get(to_patient_key(entry), []) for entry in entries}
        margin = sum(map(bool, as_patients.values())) - sum(map(bool, as_slides.values()))
        if margin > 0 or (margin == 0 and split_file.lists_patients):
            return as_patients, True
        return as_slides, all(map(is_group_barcode, entries))

    def check_splits(self) -> None:
        """Record a problem for each patient in two splits (leakage), and note slides in none."""
        if "split" not in self.rows:
            if self.split_candidates:
                self.diagnostics.notes.append(
                    f"No split was read, as any of {format_names(self.split_candidates)} could "
                    f"hold it. Choose one with {Parameter('split_column')}."
                )
            return
        rows = self.rows[["slide_id", "patient_id", "split"]]
        rows = rows.replace({"split": {VAL_AND_TEST: "val"}})
        development = rows[rows["split"].isin(["train", "val"])]
        self.development_splits = dict(development[["slide_id", "split"]].to_numpy())
        pairs = rows[rows["split"] != ""].drop_duplicates(["patient_id", "split"])
        leaked_rows = pairs[pairs.duplicated("patient_id", keep=False)]
        for patient_id, group in leaked_rows.groupby("patient_id"):
            splits = " and ".join(
                f"{row.split} (slide {row.slide_id!r})" for row in group.itertuples()
            )
            self.diagnostics.problems.append(
                f"{self.name}: patient {patient_id!r} is in {splits}. Keep each patient in one "
                "split."
            )
        if unassigned_ids := rows["slide_id"][rows["split"] == ""].tolist():
            self.diagnostics.notes.append(
                f"No split is given for {format_count(len(unassigned_ids), 'slide')}: "
                f"{format_names(unassigned_ids)}."
            )

    def filter_by_split(self, split: str | None) -> None:
        """Keep the slides of `split`, or all if it is None. `VAL_AND_TEST` then becomes "val"."""
        self.rows = self.rows[~self.rows["slide_id"].isin(self.samples_without_slides)]
        self._note_omitted(sorted(self.samples_without_slides), "sample", "without a slide")
        if split is not None:
            self.rows = self.rows[self._build_split_mask(split)]
        if "split" in self.rows and (is_repeated := self.rows["split"] == VAL_AND_TEST).any():
            self.rows = self.rows.assign(split=self.rows["split"].mask(is_repeated, "val"))
            self.diagnostics.notes.append(
                "The test column repeats the validation column, so its "
                f"{format_count(is_repeated.sum(), 'slide')} count as validation slides, on which "
                "no gate passes."
            )

    def _build_split_mask(self, split_name: str) -> pd.Series:
        split = SPLITS_BY_NAME.get(split_name.strip().casefold())
        if split is None:
            raise InputError(f"must be train, val or test, not {split_name!r}.", "split")
        if "split" not in self.rows:
            candidates = format_names(self.split_candidates)
            raise InputError(
                f"{Parameter('split', split_name)} requires each slide's split. Name a column of "
                f"the table with {Parameter('split_column')}, or give {Parameter('splits')} a "
                f"split file. If every slide is held out, omit {Parameter('split')}."
                + (f" Candidates: {candidates}." if candidates else "")
            )
        mask = self.rows["split"].str.contains(split)
        if not mask.any():
            splits = format_names(sorted(set(self.rows["split"]) - {""})) or "none"
            raise InputError(f"{self.name} has no slide in {split!r}. Its splits: {splits}.")
        return mask

    def filter_by_files(
        self, files: Mapping[str, Path], unlisted_ids: list[str], skip_missing: bool
    ) -> None:
        """Keep the slides in `files`. `unlisted_ids` are the files that have no row."""
        missing_ids = self.rows["slide_id"][~self.rows["slide_id"].isin(files.keys())]
        self._note_omitted(unlisted_ids, "feature file", "without a row in the table")
        if skip_missing and 0 < len(missing_ids) < len(self.rows):
            self.diagnostics.notes.append(
                f"Skipped {format_count(len(missing_ids), 'slide')} without a feature file: "
                f"{format_names(missing_ids)}."
            )
        elif len(missing_ids):
            self.diagnostics.problems += self._describe_missing(missing_ids, files, unlisted_ids)
        self.rows = self.rows.drop(missing_ids.index)

    def _describe_missing(
        self, missing_ids: pd.Series, files: Mapping[str, Path], unlisted_ids: list[str]
    ) -> list[str]:
        """Return a message for each slide without a file, suggesting a similar unlisted file."""
        directory = next(iter(files.values())).parent
        if len(missing_ids) == len(self.rows) > 1:
            return [
                f"No slide of {self.name} has a file in {directory}. The table has "
                f"{format_names(missing_ids, 3)}, and the directory has {format_names(files, 3)}. "
                f"Check {Parameter('features')} and {Parameter('id_column')}, or give "
                f"{Parameter('slide_table')} if the table lists patients."
            ]
        candidates = unlisted_ids if len(unlisted_ids) <= MAX_SUGGESTION_CANDIDATES else []
        return [
            f"{self._format_location(row)}: slide {slide_id!r} has no file in {directory}. "
            f"{_suggest_slide(slide_id, candidates) if index < MAX_LISTED_PROBLEMS else ''}"
            f"Add the file, or skip such slides with {Parameter('skip_missing', True)}."
            for index, (row, slide_id) in enumerate(missing_ids.items())
        ]

    def _format_location(self, row: int) -> str:
        return f"{self.name}, line {self.line_numbers[row]}" if self.line_numbers else self.name

    def _note_omitted(self, names: Collection[str], noun: str, reason: str) -> None:
        if names:
            self.diagnostics.notes.append(
                f"Left out {format_count(len(names), noun)} {reason}: {format_names(names)}."
            )


def _suggest_slide(slide_id: str, candidates: list[str]) -> str:
    # Spreadsheets drop leading zeros, which can leave too few characters for a fuzzy match.
    matches = [name for name in candidates if to_label_key(name) == to_label_key(slide_id)]
    matches = matches or difflib.get_close_matches(slide_id, candidates, n=1, cutoff=0.8)
    return f"Did you mean {matches[0]!r}? " if matches else ""
