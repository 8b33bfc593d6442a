"""Tables as LaTeX that needs only booktabs and fits a page of the `article` class."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from bagshift.report.formatting import SIMULATED, escape_unprintable, format_code_point
from bagshift.report.tables import Cell, Number, ReportTable

ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # They would extend a preceding \\.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"−": "$-$", "±": r"$\pm$", "×": r"$\times$", "α": r"$\alpha$", "ρ": r"$\rho$", "–": "--"}
    | {"“": "``", "”": "''", "…": r"\ldots{}", "≥": r"$\geq$", "≤": r"$\leq$", "µ": r"$\mu$"}
    | {"†": r"\dag{}", "‡": r"\ddag{}", "—": "---", "’": "'", "·": r"$\cdot$"}
    | {"²": "$^2$", "→": r"$\to$", "≈": r"$\approx$", "°": r"$^\circ$"}
)
ACCENTED = "àáâãäåçèéêëìíîïñòóôõöøùúûüýÿæßčšžłśźżćńğışőűÀÁÂÃÄÅÇÈÉÊËÌÍÎÏÑÒÓÔÕÖØÙÚÛÜÝÆČŠŽŁ"
"""Beyond ASCII and the escapes, pdflatex sets these without a package. Others are spelled out."""

TEXT_WIDTH, PADDING = 345, 6
"""The text width, and the space between two columns, in points."""
LAYOUTS = (
    # (font size, em in points, maximum text column width in ems, whether numbers may wrap)
    ("small", 9.25, 16, False),
    ("footnotesize", 8.5, 14, False),
    ("footnotesize", 8.5, 12, True),
    ("scriptsize", 8.0, 10, True),
    ("scriptsize", 8.0, 7, True),
    ("tiny", 6.85, 6, True),
)
MAX_LINES = 30
"""The maximum number of lines in one float. Further rows continue in another."""


def render_latex(table: ReportTable, simulated: bool) -> str:
    """Return `table` in the first of `LAYOUTS` that fits the text width."""
    for size, em, max_ems, stacked in LAYOUTS:  # noqa: B007 (the last one tried is used)
        ems = {column: _measure_column(table, column, max_ems, stacked) for column in table.columns}
        if sum(ems.values()) * em + PADDING * (len(ems) - 1) <= TEXT_WIDTH:
            break
    caption = " ".join(filter(None, [f"{table.title}.", SIMULATED * simulated, table.footnote]))
    lines = [r"% Needs \usepackage{booktabs}."]
    for index, rows in enumerate(_paginate_rows(table, ems)):
        text = caption if not index else f"{table.title}, continued. {SIMULATED * simulated}"
        lines += [
            r"\begin{table}",
            rf"  \centering\{size}\setlength{{\tabcolsep}}{{{PADDING // 2}pt}}",
            r"  \setlength{\belowcaptionskip}{4pt}",
            rf"  \caption{{{_escape_cell(text.strip(), 20)}}}",
            rf"  \label{{tab:{table.name}{f'-{index + 1}' if index else ''}}}",
            *_render_tabular(table, rows, ems),
            r"\end{table}",
            *[r"\clearpage"] * (index % 8 == 7),  # LaTeX limits the pending floats.
        ]
    return "\n".join(lines) + "\n"


def _render_tabular(table: ReportTable, rows: Sequence[int], ems: dict[str, float]) -> list[str]:
    def render_cell(content: Cell, column: str, position: str) -> str:
        if _measure_ems(content) <= ems[column]:
            return _escape_cell(content, ems[column])
        text = r"\\".join(_escape_cell(line, ems[column]) for line in _split_cell(content))
        justification = r"\raggedleft" if table.is_numeric(column) else r"\raggedright"
        return rf"\parbox[{position}]{{{ems[column]:.2f}em}}{{{justification}\strut {text}\strut}}"

    def render_row(cells: Sequence[Cell], position: str) -> str:
        rendered = (
            render_cell(content, column, position)
            for content, column in zip(cells, ems, strict=True)
        )
        return "    " + " & ".join(rendered) + r" \\"

    alignment = "".join("r" if table.is_numeric(column) else "l" for column in ems)
    body = [render_row(list(table.rows[index].values()), "t") for index in rows]
    return [
        rf"  \begin{{tabular}}{{@{{}}{alignment}@{{}}}}",
        *(r"    \toprule", render_row(list(ems), "b"), r"    \midrule", *body, r"    \bottomrule"),
        r"  \end{tabular}",
    ]


def _split_cell(cell: Cell) -> list[Cell]:
    """Split a number from its interval or SD, to set them on separate lines."""
    if isinstance(cell, str):
        return [cell]
    return [replace(cell, text=line) for line in re.split(" (?=[(±])", cell.text)]


def _paginate_rows(table: ReportTable, ems: dict[str, float]) -> Iterator[list[int]]:
    group: list[int] = []
    used_lines = 0.0
    for index, row in enumerate(table.rows):
        lines = max(max(1, -(-_measure_ems(cell) // ems[column])) for column, cell in row.items())
        if group and used_lines + lines > MAX_LINES:
            yield group
            group, used_lines = [], 0
        group, used_lines = [*group, index], used_lines + lines
    yield group


def _measure_column(table: ReportTable, column: str, max_ems: float, stacked: bool) -> float:
    cells = [row[column] for row in table.rows]
    cell_ems = max(
        _measure_ems(line) for cell in cells for line in (_split_cell(cell) if stacked else [cell])
    )
    heading_ems = min(max(map(_measure_ems, column.split() or [""])), max_ems)
    return max(cell_ems if table.is_numeric(column) else min(cell_ems, max_ems), heading_ems, 1)


def _measure_ems(cell: Cell) -> float:
    """Return a slight overestimate of the text's width in Computer Modern, in ems."""
    widths = (
        0.36
        if char in " .,:;()ijlft'"
        else 0.82
        if char.isupper() or char in "mw%+−±=<>&#"
        else 0.53
        for char in _replace_unsupported(str(cell))
    )
    return sum(widths) * (1.15 if isinstance(cell, Number) and cell.significant else 1)


def _replace_unsupported(text: str) -> str:
    characters = (
        char
        if char.isascii() or char in ACCENTED or ord(char) in ESCAPES
        else format_code_point(char)
        for char in text
    )
    return escape_unprintable("".join(characters))


def _escape_cell(cell: Cell, ems: float) -> str:
    """Escape `cell` for LaTeX. A word wider than `ems` may break anywhere."""
    words = _replace_unsupported(str(cell)).split(" ")
    text = " ".join("\0".join(word) if _measure_ems(word) > ems else word for word in words)
    text = text.translate(ESCAPES).replace("\0", r"\allowbreak{}")
    return rf"\textbf{{{text}}}" if isinstance(cell, Number) and cell.significant else text
