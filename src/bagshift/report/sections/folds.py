"""Each fold beside the pooled result."""

from collections.abc import Sequence

import pandas as pd

from bagshift.core.errors import format_count
from bagshift.report.audit_index import IndexedAudit, filter_rows, to_rows
from bagshift.report.formatting import Row
from bagshift.report.plots import GREY, Plot, format_label, get_colour, make_forest_plot
from bagshift.report.sections import Content, section
from bagshift.report.selectors import REFERENCE
from bagshift.report.tables import (
    BLANK,
    CHANGE,
    Cell,
    Number,
    ReportTable,
    make_change_cell,
    make_grouped_rows,
)

MAX_SELECTORS, MAX_UNFOLDED_ROWS = 2, 24


@section(lambda audit: "Hospitals and folds" if audit.task.groups else "Folds", order=28)
def folds(audit: IndexedAudit) -> Content:
    if "fold_contrasts" not in audit.tables:
        return
    scale = audit.main_metric
    table = filter_rows(audit.tables["fold_contrasts"], baseline=REFERENCE, metric=scale.name)
    selectors = audit.select_largest_changes(MAX_SELECTORS)
    for selector in audit.select_largest_changes(1):
        if len(changes := filter_rows(table, selector=selector)["estimate"].dropna()):
            yield (
                f"Under {selector}, the change in {scale.noun} runs from "
                f"{scale.format_change(changes.min())} to "
                f"{scale.format_change(changes.max())}{scale.unit} over "
                f"{format_count(len(changes), 'fold')}. Pooled, it is "
                f"{scale.describe_with_caveat(audit.get_change(selector))}."
            )
    yield (
        f"Each {audit.bag_noun} is predicted only by its own folds' models, and a patient counts "
        "once. A pooled result describes the training procedure, and no single checkpoint."
    )
    yield make_folds_plot(audit, table, selectors)
    rows = make_grouped_rows(audit, "fold", scale, "Fold")
    yield ReportTable("folds", "Each fold", audit.level_note, rows, len(rows) > MAX_UNFOLDED_ROWS)
    if "candidates" in audit.tables:
        yield make_candidates_table(audit)


def make_candidates_table(audit: IndexedAudit) -> ReportTable:
    scale = audit.primary
    rows: list[dict[str, Cell]] = [
        {
            "Fold": row["part"],
            "Candidate": row["model"],
            "Selector": row["selector"],
            scale.label: Number(scale.format_level(row["mean"])),
            CHANGE: BLANK if row["selector"] == REFERENCE else make_change_cell(scale, row),
        }
        for row in to_rows(audit.tables["candidates"])
    ]
    note = f"The one checkpoint that each fold registered, on that fold's {audit.bag_noun}s."
    return ReportTable("candidates", "Each fold's candidate alone", note, rows, folded=True)


def make_folds_plot(audit: IndexedAudit, table: pd.DataFrame, selectors: Sequence[str]) -> Plot:
    rows: list[tuple[str, str, Row]] = []
    for selector in selectors:
        fold_rows = to_rows(filter_rows(table, selector=selector))
        rows += [(format_label(row["value"], 24), GREY, row) for row in fold_rows]
        rows.append(
            (f"{format_label(selector)}, pooled", get_colour(selector), audit.get_change(selector))
        )
    caption = (
        "Each selector's folds are in grey, above its pooled change. "
        f"{audit.describe_intervals('Bars')}"
    )
    return make_forest_plot("folds", "The change in each fold", caption, audit.main_metric, rows)
