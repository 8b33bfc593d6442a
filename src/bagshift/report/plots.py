"""The figure style, the selectors' colours, and shared plot elements.

matplotlib is imported only when a figure is drawn, here and in every section.
"""

import io
import textwrap
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bagshift.core.errors import InputError
from bagshift.parallel import limit_fork_count, map_in_forks
from bagshift.report.formatting import (
    Row,
    Scale,
    escape_unprintable,
    format_code_point,
    is_significant,
)
from bagshift.report.selectors import get_family, get_inner

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

WIDTH, HALF_WIDTH = 7.2, 3.5
"""The width of two journal columns, and of one, in inches."""

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
BLUE, SKY, GREEN, ORANGE, RED, PURPLE = (
    "#0072B2", "#56B4E9", "#009E73", "#E69F00", "#D55E00", "#CC79A7"
)  # fmt: skip
TEXT_COLOUR, GREY, LIGHT_GREY = "#22282e", "#6f7780", "#dfe2e5"
COLOURS = {
    "reference": "#4a525b",
    "keep": SKY,
    "budget": BLUE,
    "even": BLUE,
    "window": RED,
    "core": ORANGE,
    "stripe": ORANGE,
    "components": PURPLE,
    "union": GREEN,
    "matched": GREY,
    "evidence": GREY,
    "evidence(positive)": GREEN,
    "evidence(negative)": PURPLE,
}
MARKERS = "osD^vP"
LINE_STYLES = ("-", "--", ":", "-.")
MODEL_COLOURS = (COLOURS["reference"], BLUE, RED, GREEN, PURPLE, ORANGE, SKY)
FALLBACK_COLOURS = ("#332288", "#882255", "#999933", "#117733")
STYLE: dict[Any, Any] = {
    # DejaVu Sans ships with matplotlib and is the widest, so any substitute font fits.
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 8,
    "axes.titlesize": 8,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.titley": 1.0,
    "lines.linewidth": 1.4,
    "lines.markersize": 4,
    "svg.fonttype": "none",
    "svg.hashsalt": "bagshift",
    # Journals require TrueType fonts. Embedding one is slow, so figures use a single face.
    "pdf.fonttype": 42,
    **dict.fromkeys(
        ("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), TEXT_COLOUR
    ),
    **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color"), GREY),
}
UNDATED_METADATA = {"svg": {"Date": None}, "pdf": {"CreationDate": None}, "png": {}}
DRAWING_MODULES = ("matplotlib.backends.backend_pdf", "fontTools.subset")
"""Imported before forking, since every fork would otherwise import them."""


@dataclass(frozen=True)
class Plot:
    """A figure on the page and in figures/, which is drawn lazily.

    Attributes:
        name: The stem of its files, and the argument of `result.plot`.
        title: Its heading.
        caption: Its caption.
        height: In inches, as is `width`.
        draw: A function that fills an empty matplotlib figure.
        draw_panel: A function that draws its main panel on given axes, if it has one.
        narrow_height: The height of that panel at `HALF_WIDTH`, if narrow screens show it alone.
    """

    name: str
    title: str
    caption: str
    height: float
    draw: Callable[[Figure], None]
    width: float = WIDTH
    draw_panel: Callable[[Axes], None] | None = None
    narrow_height: float | None = None

    @classmethod
    def from_panel(
        cls,
        name: str,
        title: str,
        caption: str,
        height: float,
        draw_panel: Callable[[Axes], None],
        width: float = WIDTH,
    ) -> Self:
        """Return a figure of one panel, which can also be drawn on a user's axes."""

        def draw(figure: Figure) -> None:
            draw_panel(figure.add_subplot())

        return cls(name, title, caption, height, draw, width, draw_panel)

    @property
    def narrow(self) -> Plot | None:
        """The figure that replaces this one on a narrow screen, if any."""
        if self.draw_panel is None or self.narrow_height is None:
            return None
        name = f"{self.name}-narrow"
        return self.from_panel(name, "", "", self.narrow_height, self.draw_panel, HALF_WIDTH)

    def draw_on(self, axes: Axes, simulated: bool) -> None:
        """Draw the main panel on `axes`, under the caller's rcParams.

        Raises:
            InputError: if the figure has several panels and no main one.
        """
        if self.draw_panel is None:
            raise InputError(f"The figure {self.name!r} has several panels, so it takes no ax.")
        self.draw_panel(axes)
        if simulated:
            axes.set_title("SIMULATED DATA", loc="right", size=7, color=RED)

    def build_figure(self, simulated: bool) -> Figure:
        from matplotlib.text import Text

        from bagshift.report.notebook_figure import NotebookFigure

        with _use_report_style():
            figure = NotebookFigure((self.width, self.height), dpi=200, layout="constrained")
            self.draw(figure)
            if simulated:
                figure.suptitle("SIMULATED DATA", x=0.99, ha="right", size=7, color=RED)
            # A ligature makes a PDF embed the font twice, which is a third of its time.
            for text in figure.findobj(Text):
                text.set_fontfeatures(["-liga"])
            # Run the layout once, instead of once per file format.
            engine = figure.get_layout_engine()
            assert engine is not None
            engine.execute(figure)
            figure.set_layout_engine(None)
        return figure

    def export(self, simulated: bool, *formats: str) -> dict[str, bytes]:
        """Return the encoded figure in each of `formats`."""
        figure, files = self.build_figure(simulated), {}
        with _use_report_style():
            for file_format in formats:
                figure.savefig(
                    buffer := io.BytesIO(),
                    format=file_format,
                    metadata=UNDATED_METADATA[file_format],
                )
                files[file_format] = buffer.getvalue()
        return files


def export_plots(
    requests: Sequence[tuple[Plot, Sequence[str]]], simulated: bool
) -> list[dict[str, bytes]]:
    """Export each plot in its formats. Drawing holds the GIL, so forked processes share them."""

    def export_plot(index: int) -> dict[str, bytes]:
        plot, formats = requests[index]
        return plot.export(simulated, *formats)

    if fork_count := limit_fork_count(len(requests)):
        for module in DRAWING_MODULES:
            import_module(module)
    return list(map_in_forks(export_plot, range(len(requests)), fork_count))


@contextmanager
def _use_report_style() -> Iterator[None]:
    """Apply `STYLE` temporarily, independently of the user's rcParams."""
    import matplotlib as mpl

    defaults = {key: value for key, value in mpl.rcParamsDefault.items() if key != "backend"}
    with mpl.rc_context(defaults | STYLE):
        yield


def get_colour(selector: str) -> str:
    """Return a colour that depends only on the expression, so it is equal in all reports."""
    if get_family(selector) == "mean":
        selector = get_inner(selector)
    fallback = FALLBACK_COLOURS[zlib.crc32(selector.encode()) % len(FALLBACK_COLOURS)]
    return COLOURS.get(selector) or COLOURS.get(get_family(selector), fallback)


def format_label(text: str, width: int = 32, lines: int = 1) -> str:
    """Truncate and wrap `text`, escaping mathtext and characters that the font lacks."""
    drawable = "".join(
        char if ord(char) in _load_glyphs() else format_code_point(char)
        for char in escape_unprintable(text)
    )
    if len(drawable) > (max_length := width * lines):
        drawable = f"{drawable[: max_length // 2]}…{drawable[1 - max_length // 2 :]}"
    return "\n".join(textwrap.wrap(drawable, width)).replace("$", r"\$")


@cache
def _load_glyphs() -> frozenset[int]:
    import matplotlib as mpl
    from matplotlib.ft2font import FT2Font

    font = Path(mpl.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    return frozenset(FT2Font(str(font)).get_charmap())


def add_panels(figure: Any, count: int, columns: int, row_gap: float | None = None) -> list[Axes]:
    """Add `count` axes to `figure`, in rows of at most `columns`. `row_gap` is their `hspace`."""
    row_count = -(-count // columns)
    grid = figure.add_gridspec(row_count, min(count, columns), wspace=0.08, hspace=row_gap)
    return [figure.add_subplot(grid[index]) for index in range(count)]


def add_legend(figure: Figure, axes: Axes, columns: int = 4) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=columns)


def set_count_axis(axes: Axes, values: Any, title: str) -> None:
    """Make the x axis logarithmic if all `values` are positive, with ticks at them."""
    values = list(values)
    axes.set_xscale("log" if min(values) > 0 else "linear")
    axes.minorticks_off()
    # Skip ticks whose labels would overlap the previous one.
    positions = np.log(values) if min(values) > 0 else np.array(values)
    ticks: list[float] = []
    last_position = -np.inf
    for value, position in zip(values, positions, strict=True):
        if position - last_position >= np.ptp(positions) / 8:
            ticks, last_position = [*ticks, value], position
    axes.set_xticks(ticks, [f"{value:g}" for value in ticks])
    axes.set_xlabel(title)


def make_forest_plot(
    name: str,
    title: str,
    caption: str,
    scale: Scale,
    rows: Sequence[tuple[str, str, Row]],
    x_label: str = "",
    legend: Mapping[str, str] | None = None,
    divider_indices: Sequence[int] = (),
) -> Plot:
    """Return a forest plot, whose significant changes are filled.

    Args:
        name: The stem of its files.
        title: Its heading.
        caption: Its caption.
        scale: The metric of the changes.
        rows: Each row's label, colour and change.
        x_label: By default, that of a change in `scale`.
        legend: Colours by label.
        divider_indices: The rows above which to draw a dotted line.
    """

    def draw_panel(axes: Axes) -> None:
        axes.axvline(0, color=GREY, lw=0.6)
        for index, (_, colour, row) in enumerate(rows):
            low, high, estimate = (row[key] * scale.factor for key in ("low", "high", "estimate"))
            fill = colour if is_significant(row) else "white"
            axes.plot([low, high], [index, index], color=colour, lw=2, solid_capstyle="butt")
            axes.plot(estimate, index, "o", ms=6, mec=colour, mfc=fill, mew=1.3)
        for index in divider_indices:
            axes.axhline(index - 0.5, color=GREY, lw=0.5, ls=":")
        labels = {index: label for index, (label, *_) in enumerate(rows) if label}
        axes.set_yticks(list(labels), list(labels.values()))
        axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel=x_label or scale.change_label)
        axes.tick_params(axis="y", length=0)
        axes.locator_params(axis="x", nbins=5)
        axes.spines["left"].set_visible(False)
        if legend:
            handles = [axes.plot([], [], "o-", color=colour)[0] for colour in legend.values()]
            axes.legend(
                handles, legend, loc="lower center", bbox_to_anchor=(0.5, 1), fontsize="small"
            )

    def draw(figure: Figure) -> None:
        draw_panel(axes := figure.add_subplot())
        transform = axes.get_yaxis_transform()
        for index, (*_, row) in enumerate(rows):
            axes.text(1.03, index, scale.format_estimate(row), transform=transform, va="center")

    row_height = 0.29 if any("\n" in label for label, *_ in rows) else 0.21
    height = 0.8 + row_height * len(rows) + 0.15 * len(legend or ())
    return Plot(name, title, caption, height, draw, WIDTH, draw_panel, height)


def draw_size_curve(
    axes: Axes, scale: Scale, levels: Sequence[Row], colour: str, **style: Any
) -> None:
    """Draw the `mean` of each of `levels` against its `mean_patches`, with its interval."""
    rows = {row["mean_patches"]: {**row, "estimate": row["mean"]} for row in levels}
    draw_band(axes, scale, dict(sorted(rows.items())), colour, **style)
    if len(rows) == 1:  # A band of one point has no width.
        [(count, row)] = rows.items()
        axes.vlines(count, row["low"] * scale.factor, row["high"] * scale.factor, colour, lw=1)


def format_size_axes(axes: Axes, scale: Scale, patch_noun: str) -> None:
    """Give the axes of `draw_size_curve` their labels, legend, and ticks at powers of 2."""
    low, high = np.log2(axes.dataLim.intervalx.clip(min=1))
    counts = 2 ** np.arange(np.floor(low + 0.1), np.ceil(high - 0.1) + 1)
    set_count_axis(axes, counts, f"Mean {patch_noun} in a view")
    axes.set_ylabel(scale.label)
    axes.legend(fontsize="small")


def draw_band(axes: Axes, scale: Scale, rows: Mapping[Any, Row], colour: str, **style: Any) -> None:
    """Draw the changes in `rows` against their keys, with shaded 95% intervals."""
    x = list(rows)
    estimate, low, high = (
        np.array([row[key] for row in rows.values()], float) * scale.factor
        for key in ("estimate", "low", "high")
    )
    axes.fill_between(x, low, high, color=colour, alpha=0.13, lw=0)
    style.setdefault("marker", "o")
    axes.plot(x, estimate, color=colour, **style)
