"""The response within each true class, and within each value of a column."""

from bagshift.report.audit_index import IndexedAudit
from bagshift.report.formatting import Scale, join_words
from bagshift.report.sections import Content, section
from bagshift.report.tables import ReportTable, make_grouped_rows

MAX_UNFOLDED_ROWS = 24


@section("Subgroups", order=65)
def groups(audit: IndexedAudit) -> Content:
    if "breakdown_metrics" in audit.tables and not audit.is_single_slide:
        columns = audit.tables["breakdown_metrics"]["column"].unique()
        yield f"The same changes, by {join_words(columns)}."
        yield "Each group is estimated alone, and differences between groups are not tested."
    if "breakdown_metrics" in audit.tables:
        yield from make_breakdown_tables(audit)


def make_breakdown_tables(audit: IndexedAudit) -> list[ReportTable]:
    """Return a table per breakdown column, and one by true class."""
    tables = []
    for column, column_rows in audit.tables["breakdown_metrics"].groupby("column", sort=False):
        metrics = column_rows["metric"].unique()
        by_label = column == "label" and "true_probability" in metrics
        scale = Scale.from_name("true_probability") if by_label else audit.main_metric
        rows = make_grouped_rows(audit, "breakdown", scale, "Group", column=column)
        # A column's own name may not be fit for a file, so files are numbered.
        name = f"by-column-{audit.settings.by.index(column) + 1}" if not by_label else "by-class"
        title = "By true class" if by_label else f"By {column}"
        tables.append(
            ReportTable(name, title, audit.level_note, rows, len(rows) > MAX_UNFOLDED_ROWS)
        )
    return tables
