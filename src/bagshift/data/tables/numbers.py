"""Numbers in table cells, with a decimal point or a decimal comma, and thousands separators."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import replace

import pandas as pd

from bagshift.core.errors import Diagnostics
from bagshift.data.tables.files import TextTable

THOUSANDS_SEPARATORS = {".": ",", ",": "."}
"""The thousands separator that accompanies each decimal mark, besides spaces and apostrophes."""
NUMBER_PATTERNS = {
    decimal_mark: re.compile(
        rf"[-+]?(([0-9]+[{decimal_mark}]?[0-9]*|[{decimal_mark}][0-9]+)([eE][-+]?[0-9]+)?"
        rf"|[1-9][0-9]{{0,2}}([ '’{separator}][0-9]{{3}})+([{decimal_mark}][0-9]*)?)"
    )
    for decimal_mark, separator in THOUSANDS_SEPARATORS.items()
}
AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
"""A number such as 1.234 or 1,234, whose value depends on the decimal mark."""
NONZERO_INTEGER = re.compile(r"[-+]?[1-9][0-9]{0,2}")
DECIMAL_MARKS_BY_DELIMITER = {",": ".", ";": ","}
"""Spreadsheets write CSV with semicolons in the locales that use a decimal comma."""


def parse_numbers(cells: pd.Series, decimal_mark: str) -> pd.Series:
    """Return `cells` as float64, with NaN for text that is not a number with `decimal_mark`."""
    pattern = NUMBER_PATTERNS[decimal_mark]
    translation = str.maketrans(decimal_mark, ".", f" '’{THOUSANDS_SEPARATORS[decimal_mark]}")
    values = [
        float(text.translate(translation) if pattern.fullmatch(text) else "nan")
        for text in map(_normalize_text, cells.tolist())
    ]
    return pd.Series(values, index=cells.index, dtype="float64")


def disambiguate_numbers(table: TextTable, column: str, diagnostics: Diagnostics) -> TextTable:
    """Rewrite each `1.234` or `1,234` in `column` as `1234`, or with a fourth decimal digit.

    Any subset of the rows then parses to the same values. If the table does not determine the
    decimal mark, the first such cell is recorded in `diagnostics.problems`.
    """
    cells = table.cells[column]
    texts = {cell: _normalize_text(cell) for cell in cells.unique().tolist()}
    ambiguous = {cell: text for cell, text in texts.items() if AMBIGUOUS_NUMBER.fullmatch(text)}
    # A value that was stored as a number was formatted here, with a decimal point.
    replacements = {cell: f"{cell}0" for cell in ambiguous if cell in table.typed_values}
    if ambiguous := {cell: text for cell, text in ambiguous.items() if cell not in replacements}:
        separators = {text[-4] for text in ambiguous.values()}
        decimal_mark = _infer_decimal_mark(table, column, separators)
        if decimal_mark is None:
            cell, text = next(iter(ambiguous.items()))
            diagnostics.problems.append(
                f"{table.name}, line {cells.eq(cell).idxmax()}: the separator in {cell!r} "
                f"(column {column!r}) could mark decimals or thousands. Write such values as "
                f"{text[:-4]}{text[-3:]}, or with a fourth decimal, as {text}0."
            )
        for cell, text in ambiguous.items():
            is_decimal = text[-4] == decimal_mark
            replacements[cell] = f"{text}0" if is_decimal else text[:-4] + text[-3:]
    if not replacements:
        return table
    rewritten = cells.map(lambda cell: replacements.get(cell, cell)).astype(str)
    return replace(table, cells=table.cells.assign(**{column: rewritten}))


def _infer_decimal_mark(table: TextTable, column: str, separators: set[str]) -> str | None:
    """Return the decimal mark of `column`, whose ambiguous cells contain `separators`, or None."""
    values = set(table.cells[column].tolist()) - table.typed_values
    if column_marks := _find_decimal_marks(values):
        return column_marks.pop() if len(column_marks) == 1 else None
    # Another column's "3,4" may be a list and its "8140.3" a code, so the delimiter must agree.
    table_marks = _find_decimal_marks(set(table.cells.to_numpy().ravel()) - table.typed_values)
    delimiter_mark = DECIMAL_MARKS_BY_DELIMITER.get(table.delimiter)
    if table_marks == {delimiter_mark} and (separators == {","} or delimiter_mark == ","):
        return delimiter_mark
    if separators != {"."} or "," in table_marks:
        return None
    # 987 beside 1.234 and 2.750, with no other number of decimals, suggests grouped integers.
    has_integers = any(map(NONZERO_INTEGER.fullmatch, values))
    return "." if table_marks or not (has_integers or delimiter_mark == ",") else None


def _find_decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return the decimal marks of those cells that are a number with only one of the two."""
    decimal_marks = set()
    for text in map(_normalize_text, cells):
        matches = [mark for mark, pattern in NUMBER_PATTERNS.items() if pattern.fullmatch(text)]
        if len(matches) == 1:
            decimal_marks.update(matches)
    return decimal_marks


def _normalize_text(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).replace("−", "-")
