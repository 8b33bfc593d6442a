"""Every metric, seed and selector, and the check of the cap."""

from bagshift.core.errors import format_count
from bagshift.report.audit_index import IndexedAudit, filter_rows, index_rows
from bagshift.report.sections import Content, section
from bagshift.report.sections.response import make_selector_table
from bagshift.report.selectors import CAP_CHECK, REFERENCE
from bagshift.report.tables import (
    CHANGE,
    Cell,
    Number,
    ReportTable,
    make_change_cell,
    make_level_cell,
    make_paired_rows,
)

MAX_COLUMNS = 6


@section("Other metrics", order=90)
def metrics(audit: IndexedAudit) -> Content:
    yield f"Every metric{', seed' * (len(audit.seeds) > 1)} and selector."
    yield describe_cap_check(audit)
    yield from (make_metrics_table(audit), make_changes_table(audit), make_seeds_table(audit))
    if len(audit.selectors) > len(audit.main_selectors):
        yield make_selector_table(audit, list(audit.selectors), "selectors", "Every selector")
    if "mean_prediction_metrics" in audit.tables:
        yield make_mean_prediction_table(audit)


def describe_cap_check(audit: IndexedAudit) -> str:
    if not audit.has_contrast(CAP_CHECK, REFERENCE):
        return ""
    scale, limit = audit.main_metric, f"more than {audit.settings.cap:,} {audit.patch_noun}"
    if not audit.capped_slide_count:
        return f"Cap check: no {audit.bag_noun} has {limit}."
    return (
        f"Cap check: {format_count(audit.capped_slide_count, audit.bag_noun)} had {limit}. Using "
        f"all of them changes the reference {scale.noun} by "
        f"{scale.describe_with_caveat(audit.get_change(CAP_CHECK))}."
    )


def make_metrics_table(audit: IndexedAudit) -> ReportTable:
    selectors = [REFERENCE, *audit.select_largest_changes(MAX_COLUMNS - 1)]
    rows: list[dict[str, Cell]] = [
        {"Metric": scale.label}
        | {
            selector: make_level_cell(scale, audit.get_level(selector, scale))
            for selector in selectors
        }
        for scale in audit.scales
    ]
    return ReportTable("metrics", "Every metric", audit.level_note, rows)


def make_changes_table(audit: IndexedAudit) -> ReportTable:
    rows: list[dict[str, Cell]] = [
        {
            "Metric": scale.label,
            "Selector": selector,
            "Baseline": baseline,
            "Difference (95% CI)": make_change_cell(
                scale, audit.get_change(selector, baseline, scale)
            ),
        }
        for scale in audit.scales
        for selector in audit.restricted
        for baseline in filter(None, [REFERENCE, audit.get_control(selector)])
    ]
    note = "The CIs are not adjusted for multiple comparisons." * audit.has_intervals
    return ReportTable("changes", "The change in every metric", note, rows, folded=True)


def make_seeds_table(audit: IndexedAudit) -> ReportTable | None:
    if len(audit.seeds) == 1:
        return None
    scale = audit.main_metric
    seed_rows = index_rows(
        filter_rows(audit.tables["seeds"], metric=scale.name),
        ["model", "selector", "baseline"],
    )
    rows: list[dict[str, Cell]] = [
        {
            "Selector": selector,
            "Model": model,
            scale.label: Number(scale.format_level(seed_rows[model, selector, ""]["estimate"])),
            CHANGE: make_change_cell(scale, seed_rows[model, selector, REFERENCE]),
        }
        for selector in audit.restricted
        for model in audit.seeds
    ]
    return ReportTable("seeds", "Each seed", "", rows, folded=True)


def make_mean_prediction_table(audit: IndexedAudit) -> ReportTable:
    rows = make_paired_rows(audit, "mean_prediction", audit.main_metric, audit.main_selectors)
    note = (
        "A different quantity from the rest of this report: predictions are averaged over draws "
        "and seeds first, like an ensemble, and the metric is taken once."
    )
    return ReportTable("mean-prediction", "The metric of the averaged prediction", note, rows)
