"""Locating a table within its file: the sheet, the header row and the column names."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile, zip_longest
from pathlib import Path

import pandas as pd

from bagshift.core.errors import Diagnostics, InputError, format_names, raise_problems
from bagshift.data.limits import check_table_size
from bagshift.data.tables.column_aliases import HEADER_KEYS, to_column_key
from bagshift.data.tables.formats import SAMPLE_ROW_COUNT, Row, Sheet, convert_frame, read_sheets

type TableSource = str | Path | pd.DataFrame

UNNAMED_PREFIX = "unnamed_"
CAMELYON_ROW = re.compile(r"(test|normal|tumor)_\d+\S*\t(tumor|normal)\t.*\t.*", re.IGNORECASE)
"""A row of CAMELYON16's reference.csv, which has no header."""
CAMELYON_HEADER = ["slide_id", "label", "histotype", "stage"]


@dataclass(frozen=True, eq=False)
class TextTable:
    """A table whose cells are strings.

    Attributes:
        name: the table's name in messages.
        cells: the body, indexed by line number.
        notes: the choices that were made in reading it.
        duplicate_headers: the original header of each column that was renamed to be unique.
        delimiter: as in `Sheet`.
        typed_values: as in `Sheet`.
    """

    name: str
    cells: pd.DataFrame
    notes: tuple[str, ...] = ()
    duplicate_headers: Mapping[str, str] = field(default_factory=dict)
    delimiter: str = ""
    typed_values: set[str] = field(default_factory=set)

    def find_columns(self, *names: str) -> list[str]:
        """Return the columns that have one of `names`, ignoring case and separators."""
        keys = set(map(to_column_key, names))
        return [
            column
            for column in self.cells.columns
            if to_column_key(self.duplicate_headers.get(column, column)) in keys
        ]


def open_table(
    source: TableSource,
    expect: Iterable[str | None] = (),
    score_sheet: Callable[[TextTable], tuple[int, ...]] | None = None,
) -> TextTable:
    """Read the table in a file or a DataFrame.

    Args:
        source: a path or a DataFrame.
        expect: column names that identify the header and the sheet, besides the known aliases.
        score_sheet: ranks the sheets of a workbook that have equally many of those columns.

    Raises:
        InputError: if there is no table, or several sheets rank equally.
    """
    if isinstance(source, pd.DataFrame):
        sheet = convert_frame(source)
        (_, header), *body = sheet.rows or [(0, [])]
        return _build_table("The table", sheet, header, body)
    path, expected_names = Path(source), [name for name in expect if name]
    header_keys = HEADER_KEYS | set(map(to_column_key, expected_names))
    tables, diagnostics = {}, Diagnostics()
    for sheet in read_sheets(path):
        with diagnostics.collect_errors():
            if sheet.rows:
                tables[sheet.title] = _parse_sheet(path, sheet, header_keys)
    if not tables:
        raise InputError(next(iter(diagnostics.problems), f"{path} is empty."))
    if len(tables) == 1:
        return next(iter(tables.values()))
    scores = {
        title: (
            sum(bool(table.find_columns(name)) for name in expected_names),
            score_sheet(table) if score_sheet else (len(table.find_columns(*header_keys)),),
        )
        for title, table in tables.items()
    }
    title, *tied_titles = (title for title in tables if scores[title] == max(scores.values()))
    if tied_titles:
        missing_names = [
            name
            for name in expected_names
            if not any(table.find_columns(name) for table in tables.values())
        ]
        detail = f" None has a column {format_names(missing_names)}." if missing_names else ""
        raise InputError(
            f"{path} has several tables: {format_names([title, *tied_titles])}.{detail} Name a "
            "column that only one of them has, or save one sheet as CSV."
        )
    note = f"{path.name}: the sheet {title!r} was read."
    return replace(tables[title], notes=(note, *tables[title].notes))


def _parse_sheet(path: Path, sheet: Sheet, header_keys: frozenset[str]) -> TextTable:
    """Return the table that follows the sheet's comment and title rows."""
    rows = sheet.rows
    # If every row starts with "#", none is a comment.
    comment_count = len(list(takewhile(lambda row: row[1][0].startswith("#"), rows))) % len(rows)
    sample = [cells for _, cells in rows[comment_count : comment_count + SAMPLE_ROW_COUNT]]
    header_index = comment_count + _find_header_index(sample, header_keys)
    (line_number, header), *body = rows[header_index:]
    has_title = header_index > comment_count
    if CAMELYON_ROW.fullmatch("\t".join(header)):
        header, body = CAMELYON_HEADER, rows[header_index:]
    elif comment_count and not _is_header(header, header_keys):
        # Some tools write the header as the last comment line.
        first_cell, *other_cells = rows[comment_count - 1][1]
        last_comment = [first_cell.lstrip("# ") or first_cell, *other_cells]
        if _is_header(last_comment, header_keys):
            header, body, has_title = last_comment, rows[comment_count:], False
    note = f"{path.name}: the text above line {line_number} was skipped as a title."
    return replace(_build_table(str(path), sheet, header, body), notes=(note,) if has_title else ())


def _is_header(cells: list[str], header_keys: frozenset[str]) -> bool:
    return any(to_column_key(cell) in header_keys for cell in cells)


def _find_header_index(sample: list[list[str]], header_keys: frozenset[str]) -> int:
    """Return the first row that has a known column name, or the full cell count, or both."""
    cell_counts = Counter(map(len, sample))
    column_count = max(cell_counts, key=lambda count: (cell_counts[count], count))
    scores = [(_is_header(cells, header_keys), len(cells) >= column_count) for cells in sample]
    return scores.index(max(scores))


def _build_table(name: str, sheet: Sheet, header: list[str], body: list[Row]) -> TextTable:
    if not body:
        raise InputError(f"{name} has a header ({format_names(header)}) but no rows.")
    # In delimited text, extra cells mean that an unquoted delimiter has shifted the row.
    raise_problems(
        [
            f"{name}, line {line_number}: there are {len(cells)} cells under a header of "
            f"{len(header)}. Name every column, and quote text that contains the delimiter."
            for line_number, cells in body
            if len(cells) > len(header) and sheet.delimiter
        ]
    )
    lines = [header, *(cells for _, cells in body)]
    check_table_size(name, cell_count=len(lines) * max(map(len, lines)))
    line_numbers = pd.Index([line_number for line_number, _ in body])
    columns, duplicate_headers, header_counts = {}, {}, Counter(header)
    for position, (heading, *cells) in enumerate(zip_longest(*lines, fillvalue=""), start=1):
        column = heading or f"{UNNAMED_PREFIX}{position}"
        if heading and header_counts[heading] > 1:
            column = f"{heading} (column {position})"
            duplicate_headers[column] = heading
        if heading or any(cells):
            columns[column] = pd.Series(cells, index=line_numbers, dtype=str)
    return TextTable(
        name, pd.DataFrame(columns), (), duplicate_headers, sheet.delimiter, sheet.typed_values
    )
