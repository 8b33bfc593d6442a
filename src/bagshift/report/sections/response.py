"""Each selector's effect, and its decomposition into patch count and geometry."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bagshift.core.errors import format_count
from bagshift.report import tissue
from bagshift.report.audit_index import FLIP_RATE, IndexedAudit
from bagshift.report.formatting import (
    Scale,
    describe_insignificance,
    format_patch_count,
    format_percent,
    is_missing,
    is_significant,
)
from bagshift.report.plots import Plot, format_label, get_colour, make_forest_plot
from bagshift.report.sections import Content, section
from bagshift.report.selectors import REFERENCE, is_spatial
from bagshift.report.tables import (
    BLANK,
    CHANGE,
    Cell,
    Number,
    ReportTable,
    make_change_cell,
    make_level_cell,
)

MAX_ROWS = 16
MAX_FOOTPRINTS = 7


@section("Effect of each selector", order=10, folded=False)
def response(audit: IndexedAudit) -> Content:
    if not audit.is_single_slide:
        yield describe_reference_level(audit)
        yield from describe_geometry(audit, limit=2)
        yield from describe_evidence(audit)
    yield make_response_plot(audit)
    yield make_response_table(audit)
    yield make_controls_table(audit)
    yield make_evidence_table(audit)


def describe_reference_level(audit: IndexedAudit) -> str:
    level, seed_count = audit.get_level(REFERENCE, audit.primary), len(audit.seeds)
    seed_note = (
        f" From here on, numbers are means over {seed_count} seeds unless a model is named."
        * (seed_count > 1)
    )
    if audit.main_metric != audit.primary:
        reason = f"{audit.primary.title} is undefined, since {level['undefined']}"
        return f"{reason}. This report measures what changes instead.{seed_note}"
    if audit.is_label_free:
        return f"There are no labels, so this report measures changes and not accuracy.{seed_note}"
    value = audit.main_metric.describe_level(level["mean"])
    return (
        f"On the reference view {audit.main_metric.noun} is "
        f"{value}{', on average' * (seed_count > 1)}.{seed_note}"
    )


def describe_geometry(audit: IndexedAudit, limit: int) -> list[str]:
    """Split a change into the control's (count) and the difference from it (geometry)."""
    sentences, described_controls = [], set()
    defined = [
        selector
        for selector in audit.controlled
        if not is_missing(audit.get_change(selector)["estimate"])
    ]
    for selector in sorted(
        defined, key=lambda selector: -abs(audit.get_change(selector)["estimate"])
    )[:limit]:
        control = audit.get_control(selector)
        difference = audit.get_change(selector, control)
        factor = "geometry" if is_spatial(selector) else f"the choice of {audit.patch_noun}"
        verdict = (
            "significant" if is_significant(difference) else describe_insignificance(difference)
        )
        sentence = (
            f"For {selector}, the effect of {factor} is {verdict}: {audit.main_metric.noun} "
            f"differs from its count-matched control, {control}, by "
            f"{audit.main_metric.describe_estimate(difference)}."
        )
        if control not in described_controls:
            sentence += (
                " The count alone changes it by "
                f"{audit.main_metric.describe_with_caveat(audit.get_change(control))}."
            )
        described_controls.add(control)
        sentences.append(sentence)
    return sentences


def _get_evidence_scale(audit: IndexedAudit) -> Scale:
    """Return the true-class probability if the audit has it, and otherwise the main metric."""
    scale = Scale.from_name("true_probability")
    return scale if scale in audit.scales else audit.main_metric


def describe_evidence(audit: IndexedAudit) -> list[str]:
    scale = _get_evidence_scale(audit)
    return [
        (
            f"On the {format_count(row['slides'], 'case')} that hold both kinds of image, {name} "
            f"against {baseline} changes {scale.noun} by {scale.describe_with_caveat(row)}."
        )
        for name, baseline in audit.evidence_pairs
        if name == "evidence(positive)"
        for row in [audit.get_change(name, baseline, scale)]
    ]


def make_response_plot(audit: IndexedAudit) -> Plot | None:
    if not (selectors := audit.select_largest_changes(MAX_ROWS)):
        return None
    rows = [
        (format_label(selector), get_colour(selector), audit.get_change(selector))
        for selector in selectors
    ]
    pairs = [
        (selector, audit.get_control(selector))
        for selector in audit.controlled
        if selector in selectors
    ]
    rows += [
        (
            f"{format_label(selector)}\n− {format_label(baseline, 28)}",
            get_colour(selector),
            audit.get_change(selector, baseline),
        )
        for selector, baseline in [*pairs, *audit.evidence_pairs]
    ]
    caption = "Each selector minus the reference view"
    caption += f", as a mean over {len(audit.seeds)} seeds" * (len(audit.seeds) > 1)
    dividers = [len(selectors)] * (len(rows) > len(selectors))
    caption += ". Under the dotted line, minus its count-matched control" * bool(dividers)
    caption += (
        ". Bars are 95% CIs, and a point is filled if its CI excludes 0" * audit.has_intervals
    )
    title, scale = "Paired change by selector", audit.main_metric
    forest = make_forest_plot(
        "response", title, f"{caption}.", scale, rows, divider_indices=dividers
    )
    if (example := tissue.find_footprint_slide(audit)) is None:
        return forest
    shown = [REFERENCE, *audit.select_largest_changes(MAX_FOOTPRINTS)]
    drawn = [selector for selector in shown if selector in audit.tables["patches"]]
    columns, height = tissue.layout_footprints(audit, example, len(drawn))

    def draw(figure: Any) -> None:
        above, below = figure.subfigures(2, 1, height_ratios=[height, forest.height])
        tissue.draw_footprints(above, audit, example, drawn, columns, pixels=220)
        forest.draw(below)

    caption = f"{forest.caption} The maps show one draw on slide {example['slide_id']}."
    return replace(forest, caption=caption, height=height + forest.height, draw=draw)


def make_response_table(audit: IndexedAudit) -> ReportTable:
    title = f"{audit.main_metric.title} under each selector"
    return make_selector_table(audit, audit.main_selectors, "response", title)


def make_selector_table(
    audit: IndexedAudit, selectors: Sequence[str], name: str, title: str
) -> ReportTable:
    has_unequal_counts = len({audit.selectors[selector]["slides"] for selector in selectors}) > 1
    rows = []
    for selector in selectors:
        statistics = audit.selectors[selector]
        change = None if selector == REFERENCE else audit.get_change(selector)
        row: dict[str, Cell] = {"Selector": selector}
        if has_unequal_counts:
            row[f"{audit.bag_noun}s".title()] = Number(f"{statistics['slides']:,}")
        row[audit.patch_noun.title()] = Number(format_patch_count(statistics["mean_patches"]))
        row["Unrestricted"] = (
            Number(format_percent(statistics["unrestricted"])) if change else BLANK
        )
        row[audit.main_metric.label] = make_level_cell(audit.main_metric, audit.get_level(selector))
        row[CHANGE] = make_change_cell(audit.main_metric, change) if change else BLANK
        if len(audit.seeds) > 1:
            has_sign = change and not is_missing(change["estimate"]) and change["estimate"] != 0
            agreeing = f"{change['seeds_agreeing']} of {change['seeds']}" if change else ""
            row["Seeds agreeing"] = Number(agreeing) if has_sign else BLANK
        if FLIP_RATE in audit.scales and audit.main_metric != FLIP_RATE:
            row[FLIP_RATE.title] = (
                Number(format_percent(audit.get_level(selector, FLIP_RATE)["mean"]))
                if change
                else BLANK
            )
        rows.append(row)
    note = (
        f"{audit.level_note} A change is from the reference view of the same {audit.bag_noun}s. "
        f"{audit.patch_noun.title()}: the mean in one view. Unrestricted: {audit.bag_noun}s that "
        "lost none."
    )
    return ReportTable(name, title, note, rows, folded=True)


def make_controls_table(audit: IndexedAudit) -> ReportTable:
    scale = audit.main_metric
    rows: list[dict[str, Cell]] = [
        {
            "Selector": selector,
            "Control": control,
            "Total": Number(scale.format_change(audit.get_change(selector)["estimate"])),
            "Count (95% CI)": make_change_cell(scale, audit.get_change(control)),
            "Geometry (95% CI)": make_change_cell(scale, audit.get_change(selector, control)),
        }
        for selector in audit.controlled
        for control in [audit.get_control(selector)]
    ]
    note = (
        "Count is the count-matched control minus the reference view. Geometry is the selector "
        "minus its control. The two add up to the total."
    )
    return ReportTable("controls", f"Count and geometry: {scale.label}", note, rows, True)


def make_evidence_table(audit: IndexedAudit) -> ReportTable:
    scales = dict.fromkeys([audit.main_metric, _get_evidence_scale(audit)])
    rows: list[dict[str, Cell]] = [
        {"Selector": selector, "Baseline": baseline}
        | {
            scale.label: make_change_cell(scale, audit.get_change(selector, baseline, scale))
            for scale in scales
        }
        for selector, baseline in audit.evidence_pairs
    ]
    note = "Differences with 95% CIs, on cases that hold both kinds. Each view is one image."
    return ReportTable("evidence", "Images with and without visible evidence", note, rows)
