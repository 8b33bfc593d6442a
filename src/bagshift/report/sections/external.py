"""The same models on a study's external cohorts."""

from collections.abc import Iterator, Sequence

from bagshift.core.errors import format_count
from bagshift.report.audit_index import FLIP_RATE, IndexedAudit, filter_rows, to_rows
from bagshift.report.formatting import Row, is_missing, is_significant
from bagshift.report.sections import Content, Headline, headline, section
from bagshift.report.selectors import REFERENCE
from bagshift.report.tables import ReportTable, make_paired_rows


@headline(order=60)
def state_external_changes(audit: IndexedAudit) -> Iterator[Headline]:
    if sentences := [
        (
            f"On {row['cohort']}, {audit.main_metric.noun} "
            f"{audit.main_metric.describe_change(row['estimate'])} with "
            f"{audit.describe(row['selector'])}"
            f"{'' if is_significant(row) else ' (not significant)'}."
        )
        for row in get_external_changes(audit, audit.select_largest_changes(1))
        if not is_missing(row["estimate"])
    ]:
        seed_note = ["These are means over seeds."] * (len(audit.seeds) > 1)
        yield Headline("External", " ".join([*sentences[:3], *seed_note]))


@section("External cohorts", order=30)
def external(audit: IndexedAudit) -> Content:
    if "external_metrics" not in audit.tables:
        return
    yield "The same models, on cohorts that took no part in any choice."
    for row in get_external_changes(audit, audit.controlled or audit.select_largest_changes(1)):
        yield (
            f"On {row['cohort']} ({format_count(row['slides'], audit.bag_noun)}), "
            f"{row['selector']} changes {audit.main_metric.noun} by "
            f"{audit.main_metric.describe_with_caveat(row)}."
        )
    yield from make_cohort_tables(audit)


def get_external_changes(audit: IndexedAudit, selectors: Sequence[str]) -> list[Row]:
    if "external_contrasts" not in audit.tables or not selectors:
        return []
    table = filter_rows(
        audit.tables["external_contrasts"], baseline=REFERENCE, metric=audit.main_metric.name
    )
    return to_rows(table[table["selector"].isin(selectors)])


def make_cohort_tables(audit: IndexedAudit) -> list[ReportTable]:
    """Return a table per cohort. A cohort without labels shows only its flip rate."""
    tables = []
    cohorts = audit.tables["external_metrics"].groupby("cohort", sort=False)["metric"]
    for number, (name, metrics) in enumerate(cohorts, start=1):
        scale = audit.main_metric if audit.main_metric.name in set(metrics) else FLIP_RATE
        rows = make_paired_rows(audit, "external", scale, audit.main_selectors, cohort=name)
        tables.append(
            ReportTable(f"external-{number}", f"The external cohort {name}", audit.level_note, rows)
        )
    return tables
