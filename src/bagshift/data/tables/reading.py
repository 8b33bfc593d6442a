"""Building a `Manifest` from the user's label table and optional slide table."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from itertools import chain

import pandas as pd

from bagshift.core.errors import Diagnostics, InputError, format_names, raise_problems
from bagshift.core.parameters import Parameter
from bagshift.data.limits import check_slide_count
from bagshift.data.tables import columns
from bagshift.data.tables.column_aliases import (
    LABEL_ALIASES,
    PATIENT_ALIASES,
    RESERVED_COLUMNS,
    SLIDE_ALIASES,
    to_column_key,
)
from bagshift.data.tables.files import TableSource, TextTable, open_table
from bagshift.data.tables.labels import is_blank
from bagshift.data.tables.manifest import Manifest
from bagshift.data.tables.matching import SlideIndex, is_group_barcode
from bagshift.data.tables.numbers import disambiguate_numbers
from bagshift.data.tables.patients import is_patient_column, normalize_patient_id, to_patient_key
from bagshift.data.tables.splits import melt_fold_table
from bagshift.data.tables.targets import Target

COLUMN_PARAMETERS = {
    "slide_id": Parameter("id_column"),
    "patient_id": Parameter("patient_column"),
    "label": Parameter("label_column"),
    "split": Parameter("split_column"),
    "survival_time": Parameter("time_column"),
}


@dataclass(frozen=True)
class ColumnOptions:
    """The column that the user specified for each role, or None to infer it."""

    slide_id: str | None = None
    patient_id: str | None = None
    label: str | None = None
    split: str | None = None
    survival_time: str | None = None
    event: str | None = None
    censored: str | None = None


def read_manifest(
    labels: TableSource,
    slide_table: TableSource | None,
    options: ColumnOptions,
    target: Target | None,
    index: SlideIndex,
    diagnostics: Diagnostics,
    *,
    with_split: bool,
) -> Manifest:
    """Return the rows of `labels`, matched to slides and renamed, but not yet validated.

    Args:
        labels: a table of slides or of patients.
        slide_table: a table that lists the slides of each patient in `labels`, or None.
        options: the columns that the user specified.
        target: the task, or None to read no labels.
        index: the slides that have feature files.
        diagnostics: receives notes, and the problems that do not prevent further checks.
        with_split: whether to look for a split column.

    Raises:
        InputError: if a table is unreadable, or its slides cannot be identified.
    """

    def open_source(source: TableSource, target: Target | None) -> TextTable:
        table = open_table(
            source, astuple(options), lambda sheet: _score_sheet(sheet, options, target, index)
        )
        check_slide_count(len(table.cells), table.name)
        diagnostics.notes += table.notes
        return table

    table = melt_fold_table(open_source(labels, target))
    roles: dict[str, str | None] = {}
    label_columns = table.find_columns(options.label or "")
    if slide_table is None:
        roles["slide_id"] = columns.choose_slide_column(table, options.slide_id, index.matches_any)
        with diagnostics.collect_errors():
            roles["patient_id"] = columns.choose_patient_column(
                table, options.patient_id, label_columns
            )
    else:
        table, roles["slide_id"], roles["patient_id"] = _join_slide_table(
            table, open_source(slide_table, None), options, index
        )
    if with_split:
        with diagnostics.collect_errors():
            excluded = [*label_columns, *roles.values()]
            roles["split"] = columns.choose_split_column(table, options.split, excluded)
    if target is not None:
        with diagnostics.collect_errors():
            roles |= _choose_target_columns(table, options, target, list(roles.values()))
        if column := roles.get("label" if target.task == "regression" else "survival_time"):
            table = disambiguate_numbers(table, column, diagnostics)
    if (label := roles.get("label")) and options.label is None and to_column_key(label) != "label":
        diagnostics.notes.append(f"Labels were taken from the column {label!r}.")

    origins = {role: column for role in RESERVED_COLUMNS if (column := roles.get(role))}
    rows = _rename_columns(table.cells, origins, diagnostics)
    id_column = origins["slide_id"]
    lists_patients = id_column in table.find_columns(*chain(*PATIENT_ALIASES[:2]))
    manifest = _match_slides(rows, table.name, index, lists_patients, diagnostics)
    manifest.origins = origins
    manifest.allows_duplicates |= slide_table is not None or is_patient_column(id_column)
    manifest.split_candidates = columns.find_split_candidates(table) if with_split else []
    return manifest


def _score_sheet(
    table: TextTable, options: ColumnOptions, target: Target | None, index: SlideIndex
) -> tuple[int, ...]:
    """Rank a sheet by whether it has ids, labels, known slides and a label alias, in that order."""
    aliases = chain(*SLIDE_ALIASES, *PATIENT_ALIASES)
    id_columns = table.find_columns(*aliases, options.slide_id or "", "train", "test")
    has_labels = has_label_alias = False
    with suppress(InputError):
        if target is not None:
            label = _choose_target_columns(table, options, target, id_columns).get("label")
            has_labels, has_label_alias = True, label in table.find_columns(*chain(*LABEL_ALIASES))
    has_slides = any(index.matches_any(table.cells[column]) for column in id_columns)
    return bool(id_columns), has_labels, has_slides, has_label_alias


def _choose_target_columns(
    table: TextTable, options: ColumnOptions, target: Target, excluded: Sequence[str | None]
) -> dict[str, str | None]:
    if target.task == "survival":
        flag_column = options.event or options.censored
        has_both_flags = options.event and options.censored
        if not options.survival_time or not flag_column or has_both_flags or options.label:
            raise InputError(
                f"Survival needs {Parameter('time_column')}, and either "
                f"{Parameter('event_column')} (1 means that the event happened) or "
                f"{Parameter('censored_column')} (1 means censored). It takes no "
                f"{Parameter('label_column')}."
            )
        flag_parameter = "event_column" if options.event else "censored_column"
        return {
            "survival_time": columns.get_named_column(table, options.survival_time, "time_column"),
            "survival_event": columns.get_named_column(table, flag_column, flag_parameter),
        }
    if target.task == "embedding" and options.label is None and target.classes is None:
        label = columns.find_column_by_alias(table, LABEL_ALIASES[:1], "labels", "label_column")
        return {"label": label}
    if target.task == "regression" and options.label is None:
        # Aliases such as "grade" and "diagnosis" do not indicate a regression target.
        used_columns = {*excluded, *columns.find_split_candidates(table)}
        candidates = [column for column in table.cells if column not in used_columns]
        if len(candidates) > 1 and not table.find_columns(*LABEL_ALIASES[0], "target"):
            raise InputError(
                f"{table.name}: any of {format_names(candidates, 20)} could hold the values. "
                f"Choose one with {Parameter('label_column')}."
            )
    return {"label": columns.choose_label_column(table, options.label, excluded, target.classes)}


def _join_slide_table(
    patients: TextTable, slides: TextTable, options: ColumnOptions, index: SlideIndex
) -> tuple[TextTable, str, str]:
    """Left-join STAMP's two tables. Return the result, its slide column and its patient column."""
    left_column = _choose_join_column(patients, options.patient_id)
    right_column = _choose_join_column(slides, options.patient_id)
    has_slide_column = options.slide_id or slides.find_columns(*chain(*SLIDE_ALIASES))
    if not (left_column and right_column and has_slide_column):
        raise InputError(
            f"With {Parameter('slide_table')}, {patients.name} needs a PATIENT column, and "
            f"{slides.name} needs PATIENT and FILENAME. Name others with "
            f"{Parameter('patient_column')} and {Parameter('id_column')}."
        )
    slide_column = columns.choose_slide_column(slides, options.slide_id, index.matches_any)
    left_ids, right_ids = (
        cells.map(normalize_patient_id)[~is_blank(cells).to_numpy()]
        for cells in (patients.cells[left_column], slides.cells[right_column])
    )
    unmatched_ids = {to_patient_key(name): name for name in set(right_ids) - set(left_ids)}
    raise_problems(
        [
            f"The patient {patient_id!r} of {patients.name} may be {other_id!r} of {slides.name}. "
            "Use the same id in both tables."
            for patient_id in left_ids.unique()
            if (other_id := unmatched_ids.get(to_patient_key(patient_id)))
        ]
    )
    if not left_ids.isin(right_ids).any():
        raise InputError(f"{slides.name} and {patients.name} have no patient in common.")
    left_keys = set(map(to_column_key, patients.cells.columns))
    new_names = {
        column: f"{column}_in_slide_table" if to_column_key(column) in left_keys else column
        for column in slides.cells
        if column != right_column or column == slide_column
    }
    right = slides.cells.loc[right_ids.index, list(new_names)].rename(columns=new_names)
    left = patients.cells.loc[left_ids.index].assign(**{"": left_ids})
    cells = left.join(right.set_axis(right_ids.tolist()), on="").drop(columns="").fillna("")
    table = replace(
        patients,
        name=f"{patients.name} with {slides.name}",
        cells=cells,
        typed_values=patients.typed_values | slides.typed_values,
    )
    return table, new_names[slide_column], left_column


def _choose_join_column(table: TextTable, name: str | None) -> str | None:
    """Return the patient column. The specified `name` may exist in only one of the two tables."""
    if name and table.find_columns(name):
        return columns.choose_patient_column(table, name)
    return columns.choose_patient_column(table, None) or columns.choose_patient_column(table, name)


def _rename_columns(
    cells: pd.DataFrame, origins: dict[str, str], diagnostics: Diagnostics
) -> pd.DataFrame:
    """Name the columns in `origins` by their roles, and rename others with reserved names."""
    renamed = {role: cells[column] for role, column in origins.items()}
    reserved_keys = set(map(to_column_key, RESERVED_COLUMNS))
    for column in cells.columns.difference(list(origins.values()), sort=False):
        name = column
        while to_column_key(name) in reserved_keys or (name != column and name in cells):
            name += "_in_table"
        if name != column:
            diagnostics.notes.append(f"The table's column {column!r} was renamed to {name!r}.")
        renamed[name] = cells[column]
    return pd.DataFrame(renamed)


def _match_slides(
    rows: pd.DataFrame,
    table_name: str,
    index: SlideIndex,
    lists_patients: bool,
    diagnostics: Diagnostics,
) -> Manifest:
    """Repeat each row for every slide that it refers to. A patient can have several, or none."""
    references = rows["slide_id"]
    patient_ids = rows.get("patient_id", references)
    row_indices, slide_ids, unmatched_patients, unmatched_samples = [], [], [], set()
    has_group_barcodes = False
    for row_index, (reference, is_missing, patient_id) in enumerate(
        zip(references.tolist(), is_blank(references), patient_ids.tolist(), strict=True)
    ):
        with diagnostics.collect_errors():
            is_group = reference not in index.slide_ids and is_group_barcode(reference)
            is_optional = is_missing or lists_patients or is_group
            matches = (index.find_slides if is_optional else index.resolve_slides)(reference)
            if is_group and not matches and index.has_patient(reference):
                # Another sample of this patient has slides, so this row's split can show leakage.
                matches = [reference]
                unmatched_samples.add(reference)
            if not matches and not patient_id:
                raise InputError(
                    f"{table_name}, line {rows.index[row_index]}: the slide id is empty. "
                    "Fill it in, or delete the row."
                )
            has_group_barcodes |= is_group
            row_indices += [row_index] * len(matches)
            slide_ids += matches
            if not matches:
                unmatched_patients.append(patient_id)
    if unmatched_samples.issuperset(slide_ids):
        raise InputError(
            f"No row of {table_name} has a feature file. The table has "
            f"{format_names(references, 3)}, and the directory has "
            f"{format_names(index.slide_ids, 3)}. Check {Parameter('features')} and "
            f"{Parameter('id_column')}, or give {Parameter('slide_table')} if the table lists "
            "patients."
        )
    matched_rows = rows.iloc[row_indices]
    matched_patients = set(patient_ids.iloc[row_indices])
    return Manifest(
        table_name,
        matched_rows.reset_index(drop=True).assign(slide_id=pd.Series(slide_ids, dtype=str)),
        diagnostics,
        line_numbers=matched_rows.index.tolist(),
        patients_without_slides=[
            name for name in dict.fromkeys(unmatched_patients) if name not in matched_patients
        ],
        samples_without_slides=unmatched_samples,
        allows_duplicates=has_group_barcodes,
    )
