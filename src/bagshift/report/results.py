"""The results that the API returns, which can save and display themselves.

matplotlib and Jinja2 are imported only by the methods that need them, to keep start-up fast.
"""

from __future__ import annotations  # `inspect.signature` cannot evaluate TYPE_CHECKING imports.

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, cast

from bagshift.analyses.scan import build_blind_spot_table
from bagshift.analyses.windows import Scan
from bagshift.core.atomic_io import write_text
from bagshift.core.errors import InputError, format_names, suggest_name
from bagshift.core.gc_tuning import freeze_existing_objects
from bagshift.core.output_directory import OutputDirectory, OutputKind
from bagshift.data.bag import Bag
from bagshift.report import comparison
from bagshift.report.audit_index import IndexedAudit
from bagshift.report.comparison_index import IndexedComparison
from bagshift.report.formatting import escape_unprintable, format_percent
from bagshift.report.latex import render_latex
from bagshift.report.maps import WindowLegend, make_blind_spot_plot, render_geojson
from bagshift.report.plots import Plot
from bagshift.report.sections import Section, build_sections, curves, response
from bagshift.report.summary import ReportSummary
from bagshift.report.tables import ReportTable
from bagshift.results.audit_tables import SUMMARY, AuditTables
from bagshift.stats.metrics import METRICS

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

INTERNAL_MEMBERS = {"like", "of", "output_kind", "sections", "summarize", "write", "write_tables"}
"""The members that other packages call, and that tab completion omits."""
METRIC_FREE_FIGURES = ("roc", "reliability")
REQUIREMENTS = {
    "sizes": "It needs one family of selectors at several sizes.",
    **dict.fromkeys(
        METRIC_FREE_FIGURES,
        "It needs a classifier's audit with labels of two or more classes. For an audit of an "
        "earlier release, call bagshift.analyse first.",
    ),
}
"""Why a result may lack a figure."""


class ReportedTables(AuditTables, ABC):
    """Tables that have a report."""

    output_kind: ClassVar[OutputKind]
    _index_class: ClassVar[type[IndexedAudit | IndexedComparison]]
    _choice_table: ClassVar[str]
    """The table that has a row for each selector and metric."""
    _plot_builders: ClassVar[dict[str, Callable[[Any], Plot | None]]]
    """The figures that take `metric` or `selectors`. The first is the default."""
    _table_builders: ClassVar[dict[str, Callable[[Any], ReportTable]]]
    """Likewise for tables."""

    @abstractmethod
    def summarize(self) -> ReportSummary:
        """Return the summary at the top of the page."""

    @abstractmethod
    def sections(self) -> list[Section]:
        """Return the sections below the summary."""

    def write(self, directory: Path) -> None:
        """Write the tables and the report into an existing `directory`, non-atomically."""
        from bagshift.report.writing import write_maps, write_report

        # Plotting triggers many garbage collections, and each would traverse torch's objects.
        with freeze_existing_objects():
            files = [*self.write_tables(directory), *write_maps(IndexedAudit(self), directory)]
            write_report(self.summarize(), self.sections(), directory, files)

    def save(self, folder: str | Path) -> None:
        """Write the tables and the report atomically, replacing any earlier result.

        Args:
            folder: The output directory.

        Raises:
            InputError: if `folder` has contents that this result may not replace.
        """
        with OutputDirectory(folder, self.output_kind).stage(last=SUMMARY) as staging:
            self.write(staging)

    def plot(
        self,
        name: str | None = None,
        *,
        metric: str | None = None,
        selectors: str | Sequence[str] | None = None,
        ax: Axes | None = None,
    ) -> Figure:
        """Draw one of the report's figures.

        Args:
            name: The stem of its file in figures/, such as `sizes`, `roc` or `reliability`. By
                default `response` for an audit, and `comparison` for a comparison.
            metric: The metric to show in the default figure or `sizes`. By default the primary one.
            selectors: The selectors to show in those figures, `roc` or `reliability`.
            ax: The axes to draw the figure's main panel on, under the current rcParams.

        Returns:
            A new figure, or that of `ax`.

        Raises:
            InputError: if the result has no such figure, metric or selector, or if the figure does
                not take one of the arguments.
        """
        plot = self._find_block(Plot, self._plot_builders, name, metric, selectors)
        if ax is None:
            return plot.build_figure(self.metadata.simulated)
        plot.draw_on(ax, self.metadata.simulated)
        return cast("Figure", ax.get_figure(root=True))

    def to_latex(
        self,
        name: str | None = None,
        *,
        metric: str | None = None,
        selectors: str | Sequence[str] | None = None,
    ) -> str:
        """Return one of the report's tables as a LaTeX float, which needs `booktabs`.

        Args:
            name: The stem of its file in tables/. By default `response` for an audit, and `models`
                for a comparison.
            metric: The metric to show in the default table or `differences`. By default the
                primary one.
            selectors: The selectors to show in those tables.

        Raises:
            InputError: as `plot` does.
        """
        table = self._find_block(ReportTable, self._table_builders, name, metric, selectors)
        return render_latex(table, self.metadata.simulated)

    def _find_block[Block: (Plot, ReportTable)](
        self,
        block_class: type[Block],
        builders: Mapping[str, Callable[[Any], Block | None]],
        name: str | None,
        metric: str | None,
        selectors: str | Sequence[str] | None,
    ) -> Block:
        name, noun = name or next(iter(builders)), "figure" if block_class is Plot else "table"
        if metric and name in METRIC_FREE_FIGURES:
            raise InputError(f"The figure {name!r} shows no metric, so it takes none.")
        if name in builders and (block := builders[name](self._select(metric, selectors))):
            return block
        all_blocks = (block for section in self.sections() for block in section.blocks)
        blocks = {block.name: block for block in all_blocks if isinstance(block, block_class)}
        if name not in blocks:
            hint = REQUIREMENTS.get(name) or (suggest_name(name, blocks) if blocks else "")
            raise InputError(f"This result has no {noun} {name!r}. {hint}".strip())
        if name in builders:
            raise InputError(f"The selectors {selectors!r} are too few for the {noun} {name!r}.")
        if metric or selectors:
            raise InputError(
                f"The {noun} {name!r} takes no metric or selectors. {format_names(builders)} do."
            )
        return blocks[name]

    def _select(self, metric: str | None, selectors: str | Sequence[str] | None) -> Any:
        """Return the index that presents `metric` and `selectors`, after validating them."""
        table = self.tables[self._choice_table]
        if metric and metric not in (metrics := list(table["metric"].unique())):
            hint = suggest_name(metric, metrics)
            if metric in METRICS:
                function_name = "compare" if self.metadata.compared else "analyse"
                hint = f"Call bagshift.{function_name} with metrics=[{metric!r}] to add it."
            raise InputError(f"This result has no metric {metric!r}. {hint}")
        available = {name.replace(" ", ""): name for name in self._index_class(self).selectors}
        selected = []
        for name in map(str, [selectors] if isinstance(selectors, str) else selectors or ()):
            if (key := name.replace(" ", "")) not in available:
                hint = suggest_name(name, available.values())
                raise InputError(f"This result has no selector {name!r}. {hint}")
            selected.append(available[key])
        return self._index_class(self, selected_metric=metric or "", selected_selectors=selected)

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in INTERNAL_MEMBERS]

    def _repr_html_(self) -> str:
        from bagshift.report.page import render_summary

        return render_summary(self.summarize())

    def __repr__(self) -> str:
        summary = self.summarize()
        lines = [
            f"{type(self).__name__}{' of simulated data' * summary.simulated}. {summary.subject}"
        ]
        lines += [f"  {headline.label}: {headline.text}" for headline in summary.headlines]
        return "\n".join(map(escape_unprintable, lines))


class AuditResult(ReportedTables):
    """The result of an audit. `tables` holds each table by the stem of its file."""

    output_kind, _index_class, _choice_table = "audit", IndexedAudit, "metrics"
    _plot_builders: ClassVar = {
        "response": response.make_response_plot,
        "sizes": curves.make_size_plot,
        "roc": curves.make_roc_plot,
        "reliability": curves.make_reliability_plot,
    }
    _table_builders: ClassVar = {"response": response.make_response_table}

    def summarize(self) -> ReportSummary:
        return ReportSummary.from_audit(IndexedAudit(self))

    def sections(self) -> list[Section]:
        return build_sections(IndexedAudit(self))


class ComparisonResult(ReportedTables):
    """Several audits side by side. Each difference is a model's score minus the first model's."""

    output_kind, _index_class, _choice_table = "comparison", IndexedComparison, "configurations"
    _plot_builders: ClassVar = {
        "comparison": comparison.make_difference_plot,
        "sizes": comparison.make_size_plot,
    }
    _table_builders: ClassVar = {
        "models": comparison.make_models_table,
        "differences": comparison.make_differences_table,
    }

    @property
    def comparisons(self) -> pd.DataFrame:
        """By model, selector and metric: the difference in the score and in its change, tested."""
        return self.tables["comparisons"]

    def summarize(self) -> ReportSummary:
        return comparison.summarize_comparison(IndexedComparison(self))

    def sections(self) -> list[Section]:
        return [comparison.build_comparison_section(IndexedComparison(self))]


def wrap_result(result: AuditTables) -> AuditResult | ComparisonResult:
    """Return `result` as the class that reports its kind."""
    return (ComparisonResult if result.metadata.compared else AuditResult).from_tables(result)


@dataclass(frozen=True, eq=False, repr=False)
class ScanResult(Scan):
    """The result of `bagshift.scan` on one slide, with a map to plot or export to QuPath."""

    bag: Bag
    """The slide that was scanned."""

    @classmethod
    def of(cls, scan: Scan, bag: Bag) -> ScanResult:
        return cls(**{field.name: getattr(scan, field.name) for field in fields(scan)}, bag=bag)

    def plot(self) -> Figure:
        """Return the blind-spot map: anchors coloured by whether their window flips."""
        slide = build_blind_spot_table(self, self.bag), self.exact
        return make_blind_spot_plot([slide], self.size, "", self._legend).build_figure(
            self.bag.simulated
        )

    def save_geojson(self, path: str | Path) -> None:
        """Write the blind-spot map as QuPath annotations, in level-0 pixels.

        Args:
            path: The GeoJSON file to write.

        Raises:
            InputError: if the slide's coordinates cannot be converted to level-0 pixels.
        """
        self.bag.pixel_geometry()  # Raises unless the coordinates convert to pixels.
        anchors = build_blind_spot_table(self, self.bag)
        write_text(
            Path(path),
            render_geojson(anchors, self.size, self.exact, self.bag.simulated, self._legend),
        )

    @property
    def _legend(self) -> WindowLegend:
        if self.target is None:
            return WindowLegend(has_decisions=False, labelled=self.aim != self.whole[0])
        return WindowLegend(
            has_decisions=True, labelled=self.target != self.task.decide(self.whole)
        )

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in INTERNAL_MEMBERS]

    def __repr__(self) -> str:
        windows = f"{len(self.anchors):,} {'' if self.exact else 'sampled '}windows of {self.size}"
        slide = repr(self.slide_id) + " (simulated)" * self.bag.simulated
        if self.target is None:
            value_range = f"{self.outputs.min():.3g} to {self.outputs.max():.3g}"
            return f"ScanResult of {slide}: {windows} give {value_range}"
        return f"ScanResult of {slide}: {format_percent(self.flip_probability)} of {windows} flip"
