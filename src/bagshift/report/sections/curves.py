"""The main metric against the patch count, and a classifier's ROC and reliability curves."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pandas as pd

from bagshift.report.audit_index import IndexedAudit, filter_rows
from bagshift.report.plots import (
    GREY,
    HALF_WIDTH,
    LINE_STYLES,
    Plot,
    draw_size_curve,
    format_label,
    format_size_axes,
    get_colour,
)
from bagshift.report.sections import Content, section
from bagshift.report.selectors import REFERENCE, find_size_series
from bagshift.stats.curves import CALIBRATION_BIN_COUNT

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_CURVES = 8
CURVE_HEIGHT = 3.3
MIN_CONNECTED_FRACTION = 0.03
"""A smaller bin of a reliability curve is too noisy to draw a line through."""


@section("Patch count", order=11)
def sizes(audit: IndexedAudit) -> Content:
    if plot := make_size_plot(audit):
        yield f"How {audit.main_metric.noun} depends on the number of {audit.patch_noun}."
        yield plot


@section("ROC and calibration", order=36)
def curves(audit: IndexedAudit) -> Content:
    if plot := make_roc_plot(audit):
        yield "ROC and reliability curves under each selector."
        yield from (plot, make_reliability_plot(audit))


def make_size_plot(audit: IndexedAudit) -> Plot | None:
    if not (series := find_size_series(audit.selected_selectors or audit.selectors)):
        return None
    scale = audit.main_metric

    def draw(axes: Axes) -> None:
        for name, selectors in series.items():
            levels = [{**audit.selectors[item], **audit.get_level(item)} for item in selectors]
            draw_size_curve(axes, scale, levels, get_colour(selectors[0]), label=format_label(name))
        level = audit.get_level(REFERENCE)["mean"] * scale.factor
        axes.axhline(level, color=get_colour(REFERENCE), lw=0.8, ls="--", label=REFERENCE)
        format_size_axes(axes, scale, audit.patch_noun)

    caption = f"A line is one family of selectors. {audit.describe_intervals('Bands')}"
    title = f"{scale.title} against the patch count"
    return Plot.from_panel("sizes", title, caption.strip(), 3.0, draw)


def make_roc_plot(audit: IndexedAudit) -> Plot | None:
    if "roc_curves" not in audit.tables:
        return None

    def draw(axes: Axes) -> None:
        for selector, curve, style in _iterate_curves(audit, "roc_curves"):
            rates = [0, *curve["false_positive_rate"]], [0, *curve["true_positive_rate"]]
            label = f"{format_label(selector, 24)}: {curve['auroc'].iloc[0]:.3f}"
            axes.plot(*rates, label=label, **style)
        _format_unit_axes(axes, "False-positive rate", "True-positive rate")
        axes.legend(loc="lower right", title="AUROC", fontsize="small", title_fontsize="small")

    classes = "" if audit.task.has_positive_class else " and one-vs-rest classes"
    caption = f"{_describe_models(audit)}, averaged vertically over draws{classes}."
    return Plot.from_panel("roc", "ROC curves", caption, CURVE_HEIGHT, draw, HALF_WIDTH)


def make_reliability_plot(audit: IndexedAudit) -> Plot | None:
    if "reliability_curves" not in audit.tables:
        return None
    labels = "Confidence", "Accuracy"
    if audit.task.has_positive_class:
        name = format_label(audit.decisions[audit.task.positive], 16)
        labels = f"Predicted probability of “{name}”", "Observed frequency"

    def draw(axes: Axes) -> None:
        for selector, curve, style in _iterate_curves(audit, "reliability_curves"):
            x, y = curve["probability"], curve["frequency"]
            is_connected = curve["fraction"] >= MIN_CONNECTED_FRACTION
            axes.plot(
                x[is_connected], y[is_connected], label=format_label(selector, 24), lw=1, **style
            )
            axes.scatter(x, y, s=2 + 100 * curve["fraction"], c=style["color"], lw=0, clip_on=False)
        _format_unit_axes(axes, *labels)
        axes.legend(fontsize="small")

    caption = (
        f"{_describe_models(audit)}, with draws pooled in {CALIBRATION_BIN_COUNT} equal bins. A "
        f"marker grows with its bin, and lines skip bins with under {MIN_CONNECTED_FRACTION:.0%} "
        "of the views."
    )
    title = "Reliability curves"
    return Plot.from_panel("reliability", title, caption, CURVE_HEIGHT, draw, HALF_WIDTH)


def _iterate_curves(
    audit: IndexedAudit, table_name: str
) -> Iterator[tuple[str, pd.DataFrame, dict[str, Any]]]:
    """Yield each selector, its rows and its line style. Lines of one colour differ in dashes."""
    colour_counts = Counter[str]()
    for selector in [REFERENCE, *audit.select_largest_changes(MAX_CURVES)]:
        if len(curve := filter_rows(audit.tables[table_name], selector=selector)):
            colour = get_colour(selector)
            dashes = LINE_STYLES[colour_counts[colour] % len(LINE_STYLES)]
            colour_counts[colour] += 1
            yield selector, curve, {"color": colour, "ls": dashes}


def _format_unit_axes(axes: Axes, x_label: str, y_label: str) -> None:
    axes.plot([0, 1], [0, 1], color=GREY, lw=0.5, zorder=1)
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), xlabel=x_label, ylabel=y_label)


def _describe_models(audit: IndexedAudit) -> str:
    if audit.candidates:
        return "The candidate"
    return "All models" if len(audit.metadata.models) > 1 else "One model"
