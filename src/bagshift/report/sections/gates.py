"""Release gates: the overall verdict, and each gate's tests."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from bagshift.core.errors import format_count
from bagshift.report.audit_index import IndexedAudit
from bagshift.report.formatting import Scale, is_missing, join_words
from bagshift.report.sections import VERDICT, Content, Headline, headline, section
from bagshift.report.tables import BLANK, CHANGE, Cell, Number, ReportTable
from bagshift.results.verdict import Verdict

TONES: dict[str, Any] = {"failed": "bad", "inconclusive": "doubtful", "passed": "good"}
MAX_SENTENCES = 6


@headline(order=20)
def state_verdict(audit: IndexedAudit) -> Iterator[Headline]:
    if not (verdicts := audit.verdicts):
        return
    worst = verdicts[0]
    opening = (
        "Inconclusive, so not passed" if worst.verdict == "inconclusive" else worst.verdict.title()
    )
    if len(verdicts) > 1:
        status_counts = Counter(verdict.verdict for verdict in verdicts)
        counts = join_words(f"{count} {status}" for status, count in status_counts.items())
        opening += f": all {len(verdicts)} gates" if len(status_counts) == 1 else f" ({counts})"
    text = f"{opening}. {_describe_gate(audit, worst)}"
    others = [
        Scale.from_name(test.metric).noun for test in worst.metrics if test.metric != worst.metric
    ]
    if worst.passed and others:
        text += f" The same holds for {join_words(others)}."
    if worst.pooled:
        text += (
            " This tests the training procedure over all folds, and approves no single checkpoint."
        )
    yield Headline(VERDICT, text, TONES[worst.verdict])


@section("Gates", order=20)
def gates(audit: IndexedAudit) -> Content:
    for verdict in audit.verdicts[:MAX_SENTENCES]:
        yield f"{verdict.verdict.title()}. {_describe_gate(audit, verdict)}"
    rows: list[dict[str, Cell]] = [
        {
            "Selector": verdict.selector,
            "Verdict": test.verdict,
            "Metric": scale.label,
            CHANGE: Number(scale.format_estimate(dict(test))),
            "Bound": Number(scale.format_change(test.bound)),
            "Tolerance": Number(scale.format_change(scale.to_loss(verdict.tolerance))),
            "Patients": Number(f"{count:,}") if count is not None else BLANK,
            "Checkpoint": format_checkpoint(verdict.model, verdict.part),
        }
        for verdict in audit.verdicts
        for test in verdict.metrics
        for scale in [Scale.from_name(test.metric)]
        for count in [verdict.patients if test.patients is None else test.patients]
    ]
    note = "A gate passes if the bound of each of its metrics is within the tolerance."
    if any(verdict.pooled for verdict in audit.verdicts):
        note += (
            " A gate that is pooled over folds tests the training procedure, and approves no "
            "checkpoint."
        )
    reasons = (f" For {gate.selector}, {gate.reason}." for gate in audit.verdicts if gate.reason)
    note += "".join(dict.fromkeys(reasons))
    yield ReportTable("gates", "Release gates", note, rows)


def _describe_gate(audit: IndexedAudit, verdict: Verdict) -> str:
    has_several_models = len({(other.model, other.part) for other in audit.verdicts}) > 1
    qualifier = f" for {format_checkpoint(verdict.model, verdict.part)}" * has_several_models
    return f"With {audit.describe(verdict.selector)}, {describe_verdict(verdict, qualifier)}"


def describe_verdict(verdict: Verdict, qualifier: str = "") -> str:
    """Return the deciding metric's change beside the tolerance, and what a verdict still needs."""
    scale, change, tolerance = Scale.from_name(verdict.metric), verdict.estimate, verdict.tolerance
    if is_missing(change):
        return f"{scale.noun} is undefined{qualifier}. No verdict is possible: {verdict.reason}."
    loss = scale.to_loss(change)
    max_loss = loss if is_missing(verdict.bound) else scale.to_loss(verdict.bound)
    allowed = f"the tolerance of {scale.format_magnitude(tolerance, 2)}"
    # Enough decimals that a loss beyond the tolerance never reads as equal to it.
    decimals = 1 + (min(abs(loss - tolerance), abs(max_loss - tolerance)) < 0.001)
    text = f"{scale.noun} {scale.describe_change(change, decimals)}{qualifier}"
    bound = (
        f"the 97.5% upper bound on its loss is {scale.format_magnitude(max(max_loss, 0), decimals)}"
    )
    if loss > tolerance:
        text += f", beyond {allowed}"
    elif max_loss > tolerance:
        text += f", but {bound}, beyond {allowed}"
    elif verdict.passed:
        text += f", and {bound}, within {allowed}"
    if not (verdict.is_underpowered and verdict.patients_needed):
        return f"{text}." + f" No verdict is possible: {verdict.reason}." * bool(verdict.reason)
    needed = format_count(verdict.patients_needed, "patient")
    if (count := verdict.deciding_test.patients) not in (None, verdict.patients):
        text += f". It is measured on {count:,} of the {verdict.patients:,} patients"
        needed += " in all"
    return f"{text}. About {needed} would settle it."


def format_checkpoint(model: str, fold_name: str) -> str:
    """Return a model's name, with its fold or hospital if it has one."""
    return ", ".join(filter(None, [model, fold_name]))
