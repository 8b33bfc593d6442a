"""Tables of formatted cells, and the rows that several sections share."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pandas as pd

from bagshift.report.audit_index import IndexedAudit, filter_rows, index_rows, to_rows
from bagshift.report.formatting import UNDEFINED, Row, Scale, is_significant
from bagshift.report.glossary import TABLE_TERMS
from bagshift.report.selectors import REFERENCE

INTERVAL_SUFFIX = " (95% CI)"
CHANGE = "Change" + INTERVAL_SUFFIX
QUANTITIES = {"level": "score", "change": "change from reference"}
"""The name of each value of `quantity` in the table `comparisons`."""


@dataclass(frozen=True)
class Number:
    """A formatted numeric cell. Any other cell is a plain string."""

    text: str
    significant: bool = False
    undefined: str = ""
    """Why the value is undefined, or ""."""

    def __str__(self) -> str:
        return self.text


type Cell = str | Number
BLANK = Number("")


def make_level_cell(scale: Scale, row: Row) -> Number:
    return Number(scale.format_mean_sd(row["mean"], row["sd"]), undefined=row.get("undefined", ""))


def make_change_cell(scale: Scale, row: Row, brief: bool = False) -> Number:
    return Number(scale.format_estimate(row, brief), is_significant(row), row.get("undefined", ""))


def make_difference_cell(scale: Scale, row: Row) -> Number:
    """Return the cell for a row of `comparisons`, whose `claim` column holds its significance."""
    return Number(scale.format_estimate(row), bool(row["claim"]))


@dataclass(frozen=True)
class ReportTable:
    """A table on the page, and in tables/ as CSV and LaTeX.

    Attributes:
        name: The stem of its files.
        title: Its heading.
        note: Its caption.
        rows: Mappings from column heading to cell, all with the same keys.
        folded: Whether the page shows it collapsed at first.
    """

    name: str
    title: str
    note: str
    rows: Sequence[Mapping[str, Cell]]
    folded: bool = False

    def __post_init__(self) -> None:
        """Drop `INTERVAL_SUFFIX` from the heading of a column that has no interval."""
        headings = {
            column: column.removesuffix(INTERVAL_SUFFIX)
            for column in (self.columns if self.rows else ())
            if column.endswith(INTERVAL_SUFFIX)
            and not any(" to " in str(row[column]) for row in self.rows)
        }
        rows = [{headings.get(key, key): cell for key, cell in row.items()} for row in self.rows]
        object.__setattr__(self, "rows", rows)

    @classmethod
    def of(cls, name: str, title: str, frame: pd.DataFrame, note: str = "") -> Self:
        """Return a table of `frame`'s columns, with floats rounded to three decimals."""

        def format_cell(value: Any, numeric: bool) -> Cell:
            if pd.isna(value):
                return Number(UNDEFINED) if numeric else ""
            text = f"{value:.3f}".replace("-", "−") if isinstance(value, float) else str(value)
            return Number(text) if numeric else text

        numeric = set(frame.select_dtypes("number"))
        rows = [
            {str(column): format_cell(value, column in numeric) for column, value in row.items()}
            for row in to_rows(frame)
        ]
        return cls(name, title, note, rows)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def columns(self) -> list[str]:
        return list(self.rows[0])

    def is_numeric(self, column: str) -> bool:
        return isinstance(self.rows[0][column], Number)

    @property
    def footnote(self) -> str:
        numbers = [cell for row in self.rows for cell in row.values() if isinstance(cell, Number)]
        reasons = dict.fromkeys(cell.undefined for cell in numbers if cell.undefined)
        texts = {cell for row in self.rows for cell in row.values() if isinstance(cell, str)}
        names = "\n".join([self.title, *self.columns, *texts])
        sentences = [self.note]
        if "(%)" in names and any(cell.text.startswith(("+", "−")) for cell in numbers):
            sentences.append("Differences of percentages are in percentage points.")
        sentences += (
            f"{term}: {meaning}"
            for term, meaning in TABLE_TERMS.items()
            if re.search(rf"^{term}\b", names, re.MULTILINE)
        )
        if any(cell.significant for cell in numbers):
            sentences.append("Bold marks a significant difference.")
        if reasons:
            sentences.append(f"Undefined: {'; or '.join(reasons)}.")
        return " ".join(filter(None, sentences))

    @property
    def frame(self) -> pd.DataFrame:
        """The cells as they are written to CSV."""
        return pd.DataFrame(
            [{column: _to_csv_text(cell) for column, cell in row.items()} for row in self.rows]
        )


def _to_csv_text(cell: Cell) -> str:
    if isinstance(cell, str):
        return cell
    # write_csv would escape a leading plus as a spreadsheet formula.
    return f"{cell}: {cell.undefined}" if cell.undefined else cell.text.removeprefix("+")


def make_paired_rows(
    audit: IndexedAudit, prefix: str, scale: Scale, selectors: Sequence[str], **group: str
) -> list[dict[str, Cell]]:
    """Return the rows of `{prefix}_metrics` and `{prefix}_contrasts` that match `group`."""
    levels = index_rows(
        filter_rows(audit.tables[f"{prefix}_metrics"], **group), ["selector", "metric"]
    )
    changes = {}
    if (contrasts := audit.tables.get(f"{prefix}_contrasts")) is not None:
        changes = index_rows(
            filter_rows(contrasts, baseline=REFERENCE, **group), ["selector", "metric"]
        )
    return [
        {
            "Selector": selector,
            f"{audit.bag_noun}s".title(): Number(f"{levels[key]['slides']:,}"),
            scale.label: make_level_cell(scale, levels[key]),
            CHANGE: make_change_cell(scale, changes[key]) if key in changes else BLANK,
        }
        for selector in selectors
        if (key := (selector, scale.name)) in levels
    ]


def make_grouped_rows(
    audit: IndexedAudit, prefix: str, scale: Scale, heading: str, **conditions: str
) -> list[dict[str, Cell]]:
    """Return `make_paired_rows` for each `value`, which the first column, `heading`, names."""
    selectors = audit.main_selectors
    return [
        {heading: value} | row
        for value in filter_rows(audit.tables[f"{prefix}_metrics"], **conditions)["value"].unique()
        for row in make_paired_rows(audit, prefix, scale, selectors, value=value, **conditions)
    ]
