"""The report as one self-contained HTML file."""

import base64
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from bagshift.core.atomic_io import write_text
from bagshift.report.explorer import SlideExplorer
from bagshift.report.formatting import SIMULATED, Row, is_missing, is_significant
from bagshift.report.glossary import Glossary
from bagshift.report.plots import HALF_WIDTH, Plot
from bagshift.report.sections import Section
from bagshift.report.selectors import REFERENCE
from bagshift.report.summary import ReportSummary
from bagshift.report.tables import ReportTable

FILE_LINK = '<a class="file" href="'
"""The prefix of every file link. User-supplied text cannot contain it, since < is escaped."""


def render_page(
    summary: ReportSummary,
    sections: Sequence[Section],
    svgs: Mapping[str, bytes],
    files: Sequence[str] = (),
) -> str:
    """Return the report's HTML.

    Args:
        summary: The top of the page.
        sections: The sections below it.
        svgs: Each figure's SVG, by name.
        files: The paths to list in the last section, relative to the page.
    """
    glossary = Glossary(summary.selectors, *summary.nouns)
    opening = [summary.subject, *(item.text for item in summary.headlines), *summary.caveats]
    opening += summary.table.columns[1:] if summary.table else []
    directories: dict[str, list[str]] = {}
    for file in sorted(files):
        directories.setdefault(file.rpartition("/")[0], []).append(file)
    return _render_template(
        "page.html",
        summary,
        first_terms=glossary.collect_new_terms(" ".join(opening)),
        sections=[
            (item, glossary.collect_new_terms("\n".join(_iterate_texts(item)))) for item in sections
        ],
        terms=dict(sorted(glossary.defined.items(), key=lambda term: term[0].lower())),
        images={name: base64.b64encode(svg).decode() for name, svg in svgs.items()},
        minor=[summary.nouns[1].title()],
        bars=_layout_bars(summary.changes),
        directories=dict(sorted(directories.items())),
    )


def render_summary(summary: ReportSummary) -> str:
    """Return the HTML that a notebook displays."""
    return _render_template("summary.html", summary)


def copy_page(source: Path, target: Path) -> None:
    """Copy a page to another directory, adjusting its relative file links."""
    prefix = quote(Path(os.path.relpath(source.parent, target.parent)).as_posix())
    write_text(target, source.read_text("utf-8").replace(FILE_LINK, f"{FILE_LINK}{prefix}/"))


def _render_template(template: str, summary: ReportSummary, **content: Any) -> str:
    environment = Environment(
        loader=PackageLoader("bagshift.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    expressions = sorted(
        set(summary.selectors) - {REFERENCE}, key=lambda expression: (-len(expression), expression)
    )
    code_pattern = re.compile(f"({'|'.join([*map(re.escape, expressions), '`[^`]+`'])})")

    def mark_code(sentence: str) -> Markup:
        """Wrap selectors and `commands`, the odd-numbered parts of the split, in <code>."""
        return Markup().join(
            Markup("<code>%s</code>") % part.strip("`") if index % 2 else escape(part)
            for index, part in enumerate(code_pattern.split(sentence))
        )

    def make_link(path: str, text: str) -> Markup:
        return Markup(f'{FILE_LINK}%s">%s</a>') % (quote(path), text)

    environment.filters["prose"] = mark_code
    environment.tests["plot"] = lambda block: isinstance(block, Plot)
    environment.tests["half_width"] = lambda plot: plot.width <= HALF_WIDTH
    environment.tests["explorer"] = lambda block: isinstance(block, SlideExplorer)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    shared = {"summary": summary, "link": make_link, "simulated": SIMULATED * summary.simulated}
    return environment.get_template(template).render(shared | content)


def _iterate_texts(section: Section) -> Iterable[str]:
    yield from section.sentences
    for block in section.blocks:
        if isinstance(block, Plot):
            yield from (block.title, block.caption)
        elif isinstance(block, ReportTable):
            yield from (block.title, block.note, *block.columns)
            yield from {
                cell for row in block.rows for cell in row.values() if isinstance(cell, str)
            }
        else:
            yield from (block.note, *block.frame)


def _layout_bars(changes: Sequence[Row | None]) -> list[dict[str, Any] | None]:
    """Return the positions of zero, each estimate and its interval, in percent of one axis."""
    keys = "estimate", "low", "high"
    values = [0, *(row[key] for row in filter(None, changes) for key in keys)]
    start, span = np.nanmin(values), (np.nanmax(values) - np.nanmin(values)) or 1

    def layout_bar(row: Row) -> dict[str, Any]:
        points = {key: row["estimate"] if is_missing(row[key]) else row[key] for key in keys} | {
            "zero": 0
        }
        positions = {key: round(100 * (value - start) / span, 1) for key, value in points.items()}
        return positions | {"filled": is_significant(row)}

    return [layout_bar(row) if row and not is_missing(row["estimate"]) else None for row in changes]
