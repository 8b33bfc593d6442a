"""Tumour retention in views, its effect on predictions, and metrics by stage."""

from typing import TYPE_CHECKING

import numpy as np

from bagshift.analyses.retention import ALL_STAGES
from bagshift.core.errors import format_count
from bagshift.report.audit_index import IndexedAudit, filter_rows, to_rows
from bagshift.report.formatting import Scale, format_percent
from bagshift.report.plots import GREY, Plot, add_panels, format_label, get_colour
from bagshift.report.sections import Content, section
from bagshift.report.tables import Cell, Number, ReportTable, make_grouped_rows, make_level_cell
from bagshift.report.views import ViewTable, describe_first_seed

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_BARS = 8


@section("Lesions", order=40)
def lesions(audit: IndexedAudit) -> Content:
    if "retention" in audit.tables:
        overall = filter_rows(audit.tables["retention"], stage=ALL_STAGES)
        for row in to_rows(
            overall[overall["selector"].isin(audit.restricted)].nsmallest(1, "retention")
        ):
            yield (
                f"On slides with annotated tumour, {format_percent(row['retention'])} of the "
                f"views of {row['selector']} hold any of it, which is the least of any selector."
            )
        yield "Annotations are read only to describe what each view held."
        yield from (make_retention_plot(audit), make_shift_plot(audit), make_retention_table(audit))
    if "stage_metrics" in audit.tables:
        yield "Each stage of disease is scored against all the negative slides."
        yield from make_stage_tables(audit)


def make_retention_plot(audit: IndexedAudit) -> Plot | None:
    table = audit.tables["retention"]
    selectors = [
        selector
        for selector in audit.select_largest_changes(MAX_BARS)
        if selector in set(table["selector"])
    ]
    stages = list(table.groupby("stage", sort=False))
    if not selectors:
        return None

    def draw(figure: Figure) -> None:
        for index, axes in enumerate(add_panels(figure, len(stages), 3)):
            stage, stage_rows = stages[index]
            retained = stage_rows.set_index("selector")["retention"].reindex(selectors)
            y = range(len(selectors))
            bars = axes.barh(
                y, retained * 100, 0.62, color=[get_colour(selector) for selector in selectors]
            )
            axes.bar_label(
                bars, [format_percent(fraction) for fraction in retained], padding=2, size=7
            )
            axes.set_yticks(
                y, [format_label(selector) * (index % 3 == 0) for selector in selectors]
            )
            axes.set(xlim=(0, 128), xticks=[0, 50, 100], ylim=(len(y) - 0.5, -0.5))
            name = "All stages" if stage == ALL_STAGES else format_label(stage, 16)
            axes.set_title(
                f"{name}, {format_count(stage_rows['slides'].max(), 'slide')}", loc="left"
            )
            axes.spines["bottom"].set_bounds(0, 100)
            axes.tick_params(axis="y", length=0)
        figure.supxlabel("Views that hold any annotated tumour (%)", size=8)

    height = 0.5 + -(-len(stages) // 3) * (0.5 + 0.22 * len(selectors))
    caption = "Over all draws, on slides whose reference bag holds annotated tumour."
    return Plot("retention", "Views that contain tumour", caption, height, draw)


def compute_retention_and_shift(
    audit: IndexedAudit, selector: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the tumour fraction kept and the shift, per first-seed view of a positive."""
    views = ViewTable.from_first_seed(audit, selector)
    tumour_counts = views.reference.rows["tumour_patches"].to_numpy()
    is_positive = tumour_counts > 0
    classes = views.expected_decisions if audit.task.classes else None
    if classes is not None and audit.has_true_decisions:
        is_positive &= audit.task.is_positive(classes)
    retained = views.rows["tumour_patches"].to_numpy()[is_positive] / tumour_counts[is_positive]
    return retained, views.compute_shifts(classes)[is_positive]


def make_shift_plot(audit: IndexedAudit) -> Plot | None:
    rows = to_rows(filter_rows(audit.tables["retention"], stage=ALL_STAGES))
    pairs = [
        selector
        for spatial in audit.controlled
        for selector in (audit.get_control(spatial), spatial)
    ]
    shown = [
        row for row in rows if row["selector"] in (pairs[:4] or audit.select_largest_changes(4))
    ]
    if not shown:
        return None
    class_name = "True-class" if audit.has_true_decisions else "Predicted-class"
    y_label = (
        f"{class_name} probability\nshift (pp)" if audit.task.classes else "Shift in the prediction"
    )
    factor = 100 if audit.task.classes else 1

    def draw(figure: Figure) -> None:
        panels = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0]
        for axes, row in zip(panels, shown, strict=True):
            retained, shift = compute_retention_and_shift(audit, selector := row["selector"])
            axes.axhline(0, color=GREY, lw=0.6)
            style = {"ms": 2.5, "mew": 0, "alpha": 0.45, "rasterized": True}
            axes.plot(retained * 100, shift * factor, "o", color=get_colour(selector), **style)
            rho = Scale.from_name("spearman").format_mean_sd(row["spearman"], row["spearman_sd"])
            axes.set_title(f"{format_label(selector, 24)}\nρ: {rho}", size=7.5)
            axes.set(xlim=(-5, 105), xticks=[0, 50, 100])
        panels[0].set_ylabel(y_label)
        figure.supxlabel("Tumour patches kept (%)", size=8)

    caption = (
        f"A dot is one view, for {describe_first_seed(audit)}. Spearman's ρ is averaged over all "
        "seeds."
    )
    return Plot(
        "retention-shift", "Tumour retention against the shift in prediction", caption, 2.7, draw
    )


def make_retention_table(audit: IndexedAudit) -> ReportTable:
    rho = Scale.from_name("spearman")
    rows: list[dict[str, Cell]] = [
        {
            "Stage": row["stage"],
            "Selector": row["selector"],
            "Slides": Number(f"{row['slides']:,}"),
            "Views with any tumour": Number(format_percent(row["retention"])),
            "Tumour patches kept": Number(format_percent(row["share_retained"])),
            rho.title: make_level_cell(rho, {"mean": row["spearman"], "sd": row["spearman_sd"]}),
        }
        for _, stage_rows in audit.tables["retention"].groupby("stage", sort=False)
        for row in to_rows(stage_rows[stage_rows["selector"].isin(audit.restricted)])
    ]
    note = (
        "Over slides with annotated tumour. Spearman ρ relates the fraction of tumour patches "
        "that a view keeps to its probability shift, as mean ± SD over seeds. It is undefined "
        "where either never varies."
    )
    return ReportTable("retention", "Tumour retention", note, rows)


def make_stage_tables(audit: IndexedAudit) -> list[ReportTable]:
    table, tables = audit.tables["stage_metrics"], []
    note = (
        f"{audit.level_note} Each stage is scored, and counted, together with all negative slides."
    )
    for scale in map(Scale.from_name, table["metric"].unique()):
        rows = make_grouped_rows(audit, "stage", scale, "Stage")
        tables.append(ReportTable(f"stages-{scale.name}", f"{scale.title} by stage", note, rows))
    return tables
