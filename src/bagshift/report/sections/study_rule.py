"""The headline of a study's stopping rule, which has a separate audit."""

from collections.abc import Iterator
from dataclasses import replace

from bagshift.report.audit_index import IndexedAudit
from bagshift.report.sections import Headline, headline, stopping

RULE_TABLE_PREFIX = "adaptive_"
"""The prefix of each table that a study copies from the audit of its rule."""
RULE_REPORT = "results/adaptive/report.html"


def get_rule_audit(audit: IndexedAudit) -> IndexedAudit | None:
    """Return `audit` with the tables of the study's rule under their own names, if it has any."""
    tables = {
        name.removeprefix(RULE_TABLE_PREFIX): table
        for name, table in audit.tables.items()
        if name.startswith(RULE_TABLE_PREFIX)
    }
    if "stopping" not in tables:
        return None
    return IndexedAudit(replace(audit.result, tables=audit.tables | tables))


@headline(order=35)
def state_study_rule(audit: IndexedAudit) -> Iterator[Headline]:
    if rule_audit := get_rule_audit(audit):
        for outcome in stopping.state_rule_outcome(rule_audit):
            text = f"{outcome.text} Its own report is `{RULE_REPORT}`."
            yield replace(outcome, text=text)
