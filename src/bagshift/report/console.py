"""A report's summary as text for a terminal."""

import textwrap
from collections.abc import Callable

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from bagshift.report.formatting import SIMULATED, escape_unprintable
from bagshift.report.results import wrap_result
from bagshift.report.tables import Number, ReportTable
from bagshift.results.audit_tables import AuditTables

MIN_HEADING_WIDTH = 11
STYLES = {"": "bold", "good": "bold green", "doubtful": "bold yellow", "bad": "bold red"}
ASCII = str.maketrans({"±": "+/-", "“": '"', "”": '"', "α": "alpha", "…": "..."})


def format_summary(result: AuditTables, console: Console | None = None) -> str:
    """Return the headlines, table and caveats of `result`, without a final newline.

    Args:
        result: An audit or a comparison.
        console: Determines the width, colours and encoding. By default, those of standard output.
    """
    summary, console = wrap_result(result).summarize(), console or Console()

    def make_text(text: str, style: str = "") -> Text:
        """Return `text` without markup, in characters that the console can encode."""
        text = escape_unprintable(text).replace("−", "-").replace("`", "'")
        if not console.encoding.startswith("utf"):
            text = text.translate(ASCII).encode("ascii", "backslashreplace").decode()
        return Text(text, style)

    lines: list[Text | Table] = [make_text(f"BagShift: {summary.question}", "bold")]
    lines.append(make_text(summary.subject))
    if summary.simulated:
        lines.append(make_text(SIMULATED, "bold yellow"))
    for headline in summary.headlines:
        label = make_text(f"{headline.label}: ", STYLES[headline.tone])
        lines += [Text(), Text.assemble(label, make_text(headline.text))]
    if summary.table:
        lines += [Text(), _build_table(summary.table, make_text)]
        if summary.table.note:
            lines.append(make_text(summary.table.note, "dim"))
    if summary.caveats:
        lines += [Text(), *(make_text(f"Note: {caveat}") for caveat in summary.caveats)]
    with console.capture() as capture:
        console.print(Group(*lines))
    return capture.get().removesuffix("\n")


def _build_table(source: ReportTable, make_text: Callable[..., Text]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), pad_edge=False, show_edge=False)
    for title in source.columns:
        is_numeric = source.is_numeric(title)
        width = max(MIN_HEADING_WIDTH, *(len(str(row[title])) for row in source.rows))
        heading = Text("\n").join(map(make_text, textwrap.wrap(title, width)))
        table.add_column(
            heading, justify="right" if is_numeric else "left", no_wrap=is_numeric, overflow="fold"
        )
    for row in source.rows:
        styles = ["bold" * (isinstance(cell, Number) and cell.significant) for cell in row.values()]
        table.add_row(*map(make_text, map(str, row.values()), styles, strict=True))
    return table
