"""Survival of the risk groups under each selector."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bagshift.core.errors import format_count
from bagshift.report.audit_index import IndexedAudit, filter_rows
from bagshift.report.formatting import capitalize_first, format_percent, join_words
from bagshift.report.plots import BLUE, RED, Plot, add_legend, add_panels, format_label
from bagshift.report.sections import Content, section
from bagshift.report.selectors import REFERENCE
from bagshift.report.tables import Cell, Number, ReportTable, make_level_cell
from bagshift.report.views import describe_mapped_model

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PANELS = 6


@section("Survival", order=32)
def survival(audit: IndexedAudit) -> Content:
    if "survival_curves" not in audit.tables:
        return
    curves, slides = audit.tables["survival_curves"], audit.tables["slides"]
    selectors = [
        selector for selector in audit.main_selectors if selector in set(curves["selector"])
    ]
    events = slides[slides["survival_event"] == 1].drop_duplicates("patient_id")
    time = float((events if len(events) else slides)["survival_time"].median())
    survival_rates = {
        selector: get_survival_at(filter_rows(curves, selector=selector), time)
        for selector in selectors
    }

    def describe_groups(selector: str) -> str:
        return join_words(
            f"{format_percent(fraction)} at {group}"
            for group, fraction in survival_rates[selector].items()
        )

    opening = f"At time {time:.4g}, survival is {describe_groups(REFERENCE)} on the reference view"
    half = ", half of them by that time" * (len(events) > 1)
    worst = [selector for selector in audit.select_largest_changes(1) if selector in survival_rates]
    clauses = (f", and {describe_groups(selector)} under {selector}" for selector in worst)
    yield f"{opening}{''.join(clauses)}."
    yield (
        f"{format_count(len(events), 'patient')} had the event{half}. "
        "Times are in the table's unit."
    )
    yield make_survival_plot(
        audit,
        [
            selector
            for selector in [REFERENCE, *audit.select_largest_changes(MAX_PANELS - 1)]
            if selector in survival_rates
        ],
    )
    rows = []
    for selector in selectors:
        row: dict[str, Cell] = {"Selector": selector}
        row[audit.main_metric.label] = make_level_cell(audit.main_metric, audit.get_level(selector))
        for group in audit.decisions:
            row[f"Survival, {group}"] = Number(
                format_percent(survival_rates[selector].get(group, np.nan))
            )
        rows.append(row)
    note = (
        f"{audit.level_note} Survival is the Kaplan-Meier estimate for "
        f"{describe_mapped_model(audit)}."
    )
    yield ReportTable("survival", f"Risk groups at time {time:.4g}", note, rows)


def get_survival_at(curves: pd.DataFrame, time: float) -> dict[str, float]:
    """Return each risk group's survival at `time`. NaN if its follow-up is shorter."""
    return {
        group: curve["survival"][curve["time"] <= time].iloc[-1]
        if curve["time"].max() >= time or not curve["survival"].iloc[-1]
        else np.nan
        for group, curve in curves.groupby("group", sort=False)
    }


def make_survival_plot(audit: IndexedAudit, selectors: Sequence[str]) -> Plot:
    curves = audit.tables["survival_curves"]
    colours = dict(zip(audit.decisions, (BLUE, RED), strict=True))

    def draw(figure: Figure) -> None:
        panels = add_panels(figure, len(selectors), 3)
        for axes, selector in zip(panels, selectors, strict=True):
            for group, colour in colours.items():
                curve, reference = (
                    filter_rows(curves, selector=name, group=group)
                    for name in (selector, REFERENCE)
                )
                style: dict[str, Any] = {"where": "post", "color": colour}
                if selector != REFERENCE:
                    axes.step(
                        reference["time"], 100 * reference["survival"], lw=0.7, ls=":", **style
                    )
                axes.step(
                    curve["time"], 100 * curve["survival"], label=capitalize_first(group), **style
                )
            axes.set(title=format_label(selector), ylim=(0, 102), xlabel="Time")
        figure.supylabel("Survival (%)", size=8)
        add_legend(figure, panels[0])

    caption = (
        f"Kaplan-Meier curves for {describe_mapped_model(audit)}. Dotted lines repeat the "
        f"reference view's. A {audit.bag_noun} counts in a group by the fraction of its draws "
        "that fall there."
    )
    height = 0.4 + 2 * -(-len(selectors) // 3)
    return Plot("survival", "Risk groups under each selector", caption, height, draw)
