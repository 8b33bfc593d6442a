"""The registry of sections and headlines. Each module of this package presents one analysis.

A section is a generator decorated with `@section`, and appears if it yields anything:

    @section("Calibration")
    def calibration(audit):
        if "calibration" in audit.tables:
            yield "The first sentence is visible even while the section is collapsed."
            yield ReportTable.of("calibration", "By selector", audit.tables["calibration"])

A generator decorated with `@headline` adds to the summary. Modules of this package are imported
automatically. Any other module registers its sections when it is imported.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from bagshift.report.audit_index import IndexedAudit
from bagshift.report.explorer import SlideExplorer
from bagshift.report.plots import Plot
from bagshift.report.tables import ReportTable

type Block = Plot | ReportTable | SlideExplorer
type Content = Iterator[str | Block | None]
"""The items that a section yields. None, empty strings and empty tables are omitted."""

ANSWER, VERDICT, ADVICE, SERIOUS = "Answer", "Verdict", "What to do", "Most serious"


@dataclass(frozen=True)
class Headline:
    """One or two sentences of the summary.

    Attributes:
        label: A short heading. Only the first headline with each label is shown, so that a report
            has one answer and one recommendation.
        text: The sentences.
        tone: Determines the label's colour.
    """

    label: str
    text: str
    tone: Literal["", "good", "doubtful", "bad"] = ""


@dataclass(frozen=True)
class Section:
    name: str
    title: str
    sentences: list[str]
    blocks: list[Block]
    folded: bool = True

    @classmethod
    def from_content(cls, name: str, title: str, content: Content, folded: bool = True) -> Section:
        items = [item for item in content if item]
        sentences = [item for item in items if isinstance(item, str)]
        blocks = [item for item in items if not isinstance(item, str)]
        return cls(name, title, sentences, blocks, folded)


# Keyed by qualified name, so that rerunning a notebook cell replaces its entry.
SECTIONS: dict[str, tuple[float, Callable[[IndexedAudit], Section]]] = {}
HEADLINES: dict[str, tuple[float, Callable[[IndexedAudit], Iterable[Headline]]]] = {}


def section[Writer: Callable[[IndexedAudit], Content]](
    title: str | Callable[[IndexedAudit], str], *, order: float = 80, folded: bool = True
) -> Callable[[Writer], Writer]:
    """Return a decorator that adds a section to every report.

    The decorated function's name is the section's anchor on the page.

    Args:
        title: The heading, or a function of the audit that returns it.
        order: The sort key. The response is at 10, other metrics at 90, and the methods at 100.
        folded: Whether only the heading and the first sentence show until the section is opened.
    """

    def register(generate: Writer) -> Writer:
        def build(audit: IndexedAudit) -> Section:
            heading = title if isinstance(title, str) else title(audit)
            return Section.from_content(generate.__name__, heading, generate(audit), folded)

        SECTIONS[f"{generate.__module__}.{generate.__name__}"] = order, build
        return generate

    return register


def headline[Writer: Callable[[IndexedAudit], Iterable[Headline]]](
    *, order: float = 80
) -> Callable[[Writer], Writer]:
    """Return a decorator that adds the headlines that a function yields to every summary.

    Args:
        order: The sort key. The answer is at 10, the verdict at 20, the advice at 30, and the most
            serious change at 40.
    """

    def register(generate: Writer) -> Writer:
        HEADLINES[f"{generate.__module__}.{generate.__name__}"] = order, generate
        return generate

    return register


def build_sections(audit: IndexedAudit) -> list[Section]:
    """Return the non-empty sections of `audit`'s report, in order."""
    _import_builtin_sections()
    built = (build(audit) for _, build in sorted(SECTIONS.values(), key=lambda entry: entry[0]))
    return [entry for entry in built if entry.sentences or entry.blocks]


def build_headlines(audit: IndexedAudit) -> list[Headline]:
    """Return the first headline with each label, in order."""
    _import_builtin_sections()
    by_label: dict[str, Headline] = {}
    for _, generate in sorted(HEADLINES.values(), key=lambda entry: entry[0]):
        for entry in generate(audit):
            by_label.setdefault(entry.label, entry)
    return list(by_label.values())


def _import_builtin_sections() -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
