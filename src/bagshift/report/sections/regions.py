"""Curves over a count K: unions and means of regions, and the largest tissue components."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from bagshift.report.audit_index import IndexedAudit
from bagshift.report.formatting import format_percent
from bagshift.report.plots import (
    GREY,
    TEXT_COLOUR,
    Plot,
    add_legend,
    add_panels,
    draw_band,
    format_label,
    get_colour,
    set_count_axis,
)
from bagshift.report.sections import Content, section
from bagshift.report.selectors import get_family, get_inner, to_mean
from bagshift.report.tables import (
    BLANK,
    CHANGE,
    Cell,
    Number,
    ReportTable,
    make_change_cell,
    make_level_cell,
)
from bagshift.report.tissue import draw_footprints, find_footprint_slide, layout_footprints

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_FOOTPRINTS = 12


@section("Aggregation and components", order=50)
def regions(audit: IndexedAudit) -> Content:
    yield from describe_union_against_mean(audit)
    if audit.find_curves("components"):
        yield "The largest tissue components are compared with as many random patches."
    yield from (make_aggregation_plot(audit), make_aggregation_table(audit))
    yield from (
        make_components_plot(audit),
        make_components_table(audit),
        make_footprints_plot(audit),
    )


def describe_union_against_mean(audit: IndexedAudit) -> list[str]:
    """Describe the difference at the largest K, which unlike the widest gap is prespecified."""
    return [
        (
            f"Joining {max(curve)} draws of {get_inner(union)} into one bag, rather than averaging "
            f"their predictions, changes {audit.main_metric.noun} by "
            f"{audit.main_metric.describe_with_caveat(audit.get_change(union, to_mean(union)))}. "
            f"That bag holds {format_percent(audit.selectors[union]['coverage'])} of the reference "
            "bag on average."
        )
        for curve in audit.find_curves("union")
        for union in [curve[max(curve)]]
        if audit.has_contrast(union, to_mean(union))
    ]


def get_aggregation_arms(audit: IndexedAudit, union: str) -> dict[str, str]:
    """Return the selector of each of the four curves at one K, or "" if it was not audited."""
    mean = to_mean(union) if to_mean(union) in audit.selectors else ""
    return {
        "Union": union,
        "Mean": mean,
        "Random union": audit.get_control(union),
        "Random mean": mean and audit.get_control(mean),
    }


def _make_contrast_cell(audit: IndexedAudit, selector: str, baseline: str) -> Number:
    """Return the change from `baseline`, or a blank cell if that is ""."""
    if not baseline:
        return BLANK
    return make_change_cell(audit.main_metric, audit.get_change(selector, baseline))


def make_aggregation_table(audit: IndexedAudit) -> ReportTable:
    scale = audit.main_metric
    rows = []
    for curve in audit.find_curves("union"):
        for repeats, union in curve.items():
            arms = get_aggregation_arms(audit, union)
            row: dict[str, Cell] = {"Draws of": get_inner(union), "K": Number(str(repeats))}
            row["Coverage"] = Number(format_percent(audit.selectors[union]["coverage"]))
            row |= {
                arm: make_level_cell(scale, audit.get_level(selector)) if selector else BLANK
                for arm, selector in arms.items()
            }
            difference = _make_contrast_cell(audit, union, arms["Mean"])
            rows.append(row | {"Union − mean (95% CI)": difference})
    note = (
        f"{audit.level_note} Union and mean use the same K draws. Their random controls take as "
        f"many {audit.patch_noun}. Coverage is the union's mean fraction of the reference bag."
    )
    return ReportTable("aggregation", f"Union against mean: {scale.label}", note, rows)


def make_components_table(audit: IndexedAudit) -> ReportTable:
    rows: list[dict[str, Cell]] = [
        {
            "Selector": selector,
            "Median kept": Number(format_percent(audit.selectors[selector]["median_coverage"])),
            "Unrestricted": Number(format_percent(audit.selectors[selector]["unrestricted"])),
            audit.main_metric.label: make_level_cell(audit.main_metric, audit.get_level(selector)),
            CHANGE: make_change_cell(audit.main_metric, audit.get_change(selector)),
            "Against control (95% CI)": _make_contrast_cell(
                audit, selector, audit.get_control(selector)
            ),
        }
        for curve in audit.find_curves("components")
        for selector in curve.values()
    ]
    note = f"{audit.level_note} The control takes as many patches at random."
    return ReportTable("components", "The largest tissue components", note, rows)


def _draw_changes(
    axes: Axes, audit: IndexedAudit, curve: Mapping[int, str], label: str, **style: Any
) -> None:
    """Draw the change of each selector of `curve` against its count, skipping those that are ""."""
    if selectors := {count: selector for count, selector in curve.items() if selector}:
        rows = {count: audit.get_change(selector) for count, selector in selectors.items()}
        colour = get_colour(selectors[min(selectors)])
        draw_band(axes, audit.main_metric, rows, colour, label=label, **style)


def _format_axes(
    axes: Axes, audit: IndexedAudit, counts: Sequence[int], x_title: str, title: str
) -> None:
    axes.axhline(0, color=GREY, lw=0.6)
    set_count_axis(axes, counts, x_title)
    axes.set(title=title, ylabel=audit.main_metric.change_label)


def make_aggregation_plot(audit: IndexedAudit) -> Plot | None:
    if not (curves := audit.find_curves("union")):
        return None
    curve = curves[0]
    arms = {count: get_aggregation_arms(audit, union) for count, union in curve.items()}
    differences = {
        k: audit.get_change(selector, to_mean(selector))
        for k, selector in curve.items()
        if arms[k]["Mean"]
    }

    def draw(figure: Figure) -> None:
        left, *right = add_panels(figure, 1 + bool(differences), 2)
        for arm in arms[min(arms)]:
            style = {"ls": "--", "marker": "s"} if "mean" in arm.lower() else {}
            _draw_changes(left, audit, {count: arms[count][arm] for count in arms}, arm, **style)
        x_title = f"Draws of {format_label(get_inner(curve[min(curve)]))}, K"
        _format_axes(left, audit, list(curve), x_title, "Against the reference view")
        for axes in right:
            draw_band(axes, audit.main_metric, differences, TEXT_COLOUR)
            _format_axes(axes, audit, list(curve), x_title, "Union against mean")
        add_legend(figure, left)

    caption = (
        "Union joins K draws into one bag; mean averages their K predictions. The random controls "
        f"take as many {audit.patch_noun} at random. {audit.describe_intervals('Bands')}"
    )
    return Plot("aggregation", "Union against mean", caption, 3.1, draw)


def make_components_plot(audit: IndexedAudit) -> Plot | None:
    if not (curves := audit.find_curves("components")):
        return None
    [curve] = curves
    controls = {count: audit.get_control(selector) for count, selector in curve.items()}

    def draw(axes: Axes) -> None:
        _draw_changes(axes, audit, curve, "The K largest components")
        _draw_changes(axes, audit, controls, "Count-matched control")
        _format_axes(axes, audit, list(curve), "Tissue components, K", "")
        axes.legend()

    caption = f"The change from the reference view. {audit.describe_intervals('Bands')}"
    return Plot.from_panel("components", "The largest tissue components", caption, 2.8, draw)


def make_footprints_plot(audit: IndexedAudit) -> Plot | None:
    """Return the views of the selectors that the response figure omits."""
    if (example := find_footprint_slide(audit)) is None:
        return None
    omitted = {*audit.tables["patches"]} - {*audit.main_selectors}
    shown = [name for name in audit.selectors if name in omitted and get_family(name) != "matched"]
    shown = shown[:MAX_FOOTPRINTS]
    if not shown:
        return None
    columns, height = layout_footprints(audit, example, len(shown))
    return Plot(
        "footprints",
        "Footprints of the other selectors",
        f"Draw 0 on slide {example['slide_id']}.",
        0.2 + height,
        lambda figure: draw_footprints(figure, audit, example, shown, columns, pixels=0),
    )
