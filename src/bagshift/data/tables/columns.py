"""Inferring which columns hold the slide ids, patients, splits and labels.

Only the columns that are used must be unambiguous. `excluded` always lists the columns that
already have another role, and `name` is the column that the user specified, if any.
"""

import re
from collections.abc import Callable, Collection, Sequence

import numpy as np
import pandas as pd

from bagshift.core.errors import InputError, format_names, suggest_name
from bagshift.core.parameters import Parameter
from bagshift.data.tables.column_aliases import (
    LABEL_ALIASES,
    PATIENT_ALIASES,
    SLIDE_ALIASES,
    SPLIT_ALIASES,
    SPLITS_BY_NAME,
    AliasTiers,
)
from bagshift.data.tables.files import UNNAMED_PREFIX, TextTable
from bagshift.data.tables.formats import SAMPLE_ROW_COUNT
from bagshift.data.tables.labels import MISSING_VALUES, NUMERIC_LABEL, is_index, to_label_key
from bagshift.data.tables.patients import parse_barcode_patient

type Columns = Collection[str | None]

MAX_NON_CLASS_VALUES = 100
"""A column with more distinct values than this besides the classes is not a label column."""
SLIDE_BARCODE_SUFFIX = re.compile(r"-(DX|[TBM]S)\w|^C3[LN]-\d{5}-2\d", re.IGNORECASE)


def get_named_column(table: TextTable, name: str, parameter: str) -> str:
    """Return the column `name`, which the user gave as `parameter`, or raise `InputError`."""
    matches = [name] if name in table.cells else table.find_columns(name)
    if not matches:
        hint = suggest_name(name, table.cells.columns)
        raise InputError(f"{table.name} has no column {name!r} ({Parameter(parameter)}). {hint}")
    return _require_unique(table, matches, f"column {name!r}", parameter)


def find_column_by_alias(
    table: TextTable,
    aliases: AliasTiers,
    role: str,
    parameter: str | None = None,
    excluded: Columns = (),
) -> str | None:
    """Return the column that matches the first tier of `aliases` with a match, if any.

    Raises:
        InputError: if several different columns match. It names `role` and `parameter`.
    """
    matches = _match_first_tier(table, aliases, excluded)
    return _require_unique(table, matches, role, parameter) if matches else None


def choose_slide_column(
    table: TextTable, name: str | None, has_known_slide: Callable[[pd.Series], bool]
) -> str:
    """Return the column of slide ids. `has_known_slide` tests a column against the known ids."""
    if name is not None:
        return get_named_column(table, name, "id_column")
    aliases = SLIDE_ALIASES[:2]
    has_slide_alias = bool(_match_first_tier(table, aliases))
    first_row = table.cells.iloc[0]
    if not has_slide_alias:
        # The bags may be identified by a slide barcode under any header, or by sample or patient.
        barcode_columns = tuple(
            str(column)
            for column, cell in first_row.items()
            if parse_barcode_patient(cell) and SLIDE_BARCODE_SUFFIX.search(cell)
        )
        aliases = (barcode_columns[:1], *SLIDE_ALIASES, *PATIENT_ALIASES)
    unmatched_columns = [
        column
        for column in table.find_columns(*(alias for tier in aliases for alias in tier))
        if not has_known_slide(table.cells[column])
    ]
    matches = _match_first_tier(table, aliases, unmatched_columns)
    if not matches and not has_slide_alias:
        # Numeric columns are skipped, because they can match file names by chance.
        matches = [
            column
            for column in table.cells.columns
            if not NUMERIC_LABEL.fullmatch(first_row[column])
            and has_known_slide(table.cells[column].head(SAMPLE_ROW_COUNT))
        ]
    if matches := matches or _match_first_tier(table, aliases):
        return _require_unique(table, matches, "slide ids", "id_column")
    raise InputError(
        f"{table.name} has no column of slide ids among {format_names(table.cells.columns, 20)}. "
        f"Name it with {Parameter('id_column')}, or add a header row if there is none."
    )


def choose_patient_column(table: TextTable, name: str | None, excluded: Columns = ()) -> str | None:
    """Return the column of patient ids, if there is one."""
    if name is not None:
        return get_named_column(table, name, "patient_column")
    if not (matches := _match_first_tier(table, PATIENT_ALIASES, excluded)):
        return None
    groupings = [table.cells[column].factorize()[0] for column in matches]
    if all(np.array_equal(groupings[0], grouping) for grouping in groupings):
        # GDC's UUIDs and barcodes are equivalent, but only barcodes match other tables.
        return max(matches, key=lambda name: bool(parse_barcode_patient(table.cells[name].iloc[0])))
    return _require_unique(table, matches, "patients", "patient_column")


def choose_split_column(table: TextTable, name: str | None, excluded: Columns) -> str | None:
    """Return the column called `split`, or else the only one that contains only split names."""
    if name is not None:
        return get_named_column(table, name, "split_column")
    if column := find_column_by_alias(table, SPLIT_ALIASES, "splits", "split_column", excluded):
        return column
    candidates = [column for column in find_split_candidates(table) if column not in excluded]
    # A column whose only value is "valid" is more likely a quality check.
    if len(candidates) == 1 and _collect_label_keys(table.cells[candidates[0]]) != {"valid"}:
        return candidates[0]
    return None


def find_split_candidates(table: TextTable) -> list[str]:
    """Return the columns that contain only split names and missing values."""
    allowed_values = SPLITS_BY_NAME.keys() | MISSING_VALUES
    return [
        column
        for column, cells in table.cells.items()
        if cells.iloc[0].casefold() in allowed_values
        and set() < _collect_label_keys(cells) <= SPLITS_BY_NAME.keys()
    ]


def choose_label_column(
    table: TextTable, name: str | None, excluded: Columns, classes: Sequence[str] | None
) -> str:
    """Return the column that contains `classes`, has a label alias, or is the only one left."""
    if name is not None:
        return get_named_column(table, name, "label_column")
    used_columns = {*excluded, *find_split_candidates(table)}
    unused_columns = [
        column
        for column in table.cells.columns
        if column not in used_columns and not column.startswith(UNNAMED_PREFIX)
    ]
    alias_columns = _match_first_tier(table, LABEL_ALIASES, excluded)
    matches = _match_classes(table, classes, alias_columns, unused_columns) if classes else []
    if matches := matches or alias_columns or unused_columns:
        return _require_unique(table, matches, "labels", "label_column")
    raise InputError(
        f"{table.name} has no column of labels, only {format_names(table.cells.columns, 8)}. Add "
        "a label column."
    )


def _match_classes(
    table: TextTable, classes: Sequence[str], alias_columns: list[str], unused_columns: list[str]
) -> list[str]:
    """Return the columns whose values match `classes`, preferring `alias_columns`."""
    class_keys = set(map(to_label_key, classes))
    max_value_count = len(class_keys) + MAX_NON_CLASS_VALUES
    candidates = [name for name in unused_columns if table.cells[name].nunique() <= max_value_count]
    keys = {
        name: _collect_label_keys(table.cells[name], classes) for name in alias_columns + candidates
    }
    indices = set(map(str, range(len(class_keys))))
    label_columns = table.find_columns(*LABEL_ALIASES[0])
    if matches := [name for name in alias_columns if keys[name] & class_keys] or [
        name for name in alias_columns if name in label_columns and keys[name] & indices
    ]:
        return matches
    if all(map(is_index, class_keys)):
        # Any count or score contains small integers, so a partial match is not sufficient.
        matches = [name for name in candidates if len(keys[name]) > 1 and keys[name] <= class_keys]
        return [] if alias_columns else matches
    scores = {name: min(2, len(keys[name] & class_keys)) for name in candidates}
    return [name for name in candidates if 0 < scores[name] == max(scores.values())]


def _collect_label_keys(cells: pd.Series, classes: Sequence[str] = ()) -> set[str]:
    missing_values = MISSING_VALUES - set(map(to_label_key, classes))
    return set(map(to_label_key, cells.unique().tolist())) - missing_values


def _match_first_tier(table: TextTable, aliases: AliasTiers, excluded: Columns = ()) -> list[str]:
    for tier in aliases:
        if matches := [column for column in table.find_columns(*tier) if column not in excluded]:
            return matches
    return []


def _require_unique(table: TextTable, columns: list[str], role: str, parameter: str | None) -> str:
    """Return the first of `columns`, or raise `InputError` if their values differ."""
    if all(table.cells[column].equals(table.cells[columns[0]]) for column in columns[1:]):
        return columns[0]
    fix = f"Choose one with {Parameter(parameter)}." if parameter else "Keep one."
    raise InputError(
        f"{table.name}: any of {format_names(columns, 20)} could hold the {role}. {fix}"
    )
