"""The report's recommendation, which follows the verdicts.

The gates' verdicts come first. A stopping rule or a plan may add to them, and never overrides one.
"""

from collections.abc import Iterator

from bagshift.core.errors import format_count
from bagshift.core.parameters import Parameter
from bagshift.report.audit_index import IndexedAudit, to_rows
from bagshift.report.formatting import Row, Scale, format_whole_percent, join_words
from bagshift.report.sections import ADVICE, Headline, answer, headline, plan, stopping
from bagshift.report.sections.gates import describe_verdict
from bagshift.report.sections.study_rule import RULE_REPORT, get_rule_audit
from bagshift.report.selectors import is_spatial
from bagshift.results.verdict import STATUSES, Verdict

MIN_RULE_SPEEDUP = 1.1


@headline(order=30)
def advise(audit: IndexedAudit) -> Iterator[Headline]:
    rule_audit = get_rule_audit(audit) or audit
    rule = next(iter(stopping.list_rules(rule_audit)), None)
    warning = "" if rule is None else _find_rule_problem(rule_audit, rule)
    sentences = list(_advise_on_gates(audit, rule["selector"] if rule and warning else ""))
    rule_advice = warning or ("" if rule is None else _recommend_rule(audit, rule))
    # Beside advice on a rule, only a confirmed plan has something to add.
    best = plan.find_best_choice(audit) if "plan" in audit.tables else None
    plan_advice = (
        "" if rule_advice and not (best and best.passed) else " ".join(_advise_on_plan(audit))
    )
    sentences += filter(None, [plan_advice, rule_advice])
    if not (plan_advice or rule_advice):
        sentences += _advise_on_selectors(audit.deployed)
    if text := " ".join(sentences):
        yield Headline(ADVICE, text)


def _advise_on_gates(audit: IndexedAudit, rejected_rule: str) -> Iterator[str]:
    """Restate the verdicts. `rejected_rule` is a rule's selector that must not be recommended."""
    worst: dict[str, Verdict] = {}
    for verdict in audit.verdicts:
        worst.setdefault(verdict.selector, verdict)
    failed, inconclusive, passed = (
        [selector for selector, verdict in worst.items() if verdict.verdict == status]
        for status in STATUSES
    )
    if failed:
        yield f"Do not deploy on {join_words(map(audit.describe, failed), 'or')}."
    if inconclusive:
        verdict, subject = worst[inconclusive[0]], audit.describe(inconclusive[0])
        if not verdict.is_underpowered:
            yield f"Supply what the verdict lacks before you deploy on {subject}."
        elif verdict.patients_needed:
            yield f"Audit more patients before you deploy on {subject}."
        else:
            yield f"Do not deploy on {subject}: its loss is too close to the tolerance to settle."
    if failed or inconclusive:
        return
    if approved := [name for name in passed if not rejected_rule or rejected_rule not in name]:
        subjects = join_words(map(audit.describe, approved), "or")
        if any(verdict.pooled for verdict in audit.verdicts):
            yield (
                f"On {audit.bag_noun}s like these, models trained this way may run on {subjects}. "
                "Gate the checkpoint that you deploy."
            )
        else:
            yield f"On {audit.bag_noun}s like these, the model may run on {subjects}."
    for selector in approved:
        yield from _warn_of_untested_criteria(audit, selector)
    if len(approved) < len(passed):
        yield "The stopping rule passed its gate, which does not test its risk."


def _warn_of_untested_criteria(audit: IndexedAudit, selector: str) -> Iterator[str]:
    """Name the criteria that a gate on one metric left out, and that clearly exceed its margin."""
    verdicts = [verdict for verdict in audit.verdicts if verdict.selector == selector]
    tested = dict.fromkeys(test.metric for verdict in verdicts for test in verdict.metrics)
    tolerance = min(answer.MATERIAL_FLIP_RATE, *(verdict.tolerance for verdict in verdicts))
    losses = [
        f"{scale.noun} {scale.describe_change(row['estimate'])}"
        for scale, row in audit.deployed.find_losses(selector)
        if scale.name not in tested and scale.to_loss(row["estimate"]) > tolerance
    ]
    if losses:
        names = join_words(Scale.from_name(name).noun for name in tested)
        yield f"That holds only for {names}: with {audit.describe(selector)}, {join_words(losses)}."


def _find_rule_problem(audit: IndexedAudit, rule: Row) -> str:
    """Return why these slides do not support using the stopping rule, or ""."""
    rates, slides = stopping.get_controlled_rates(audit, rule), f"{audit.bag_noun}s"
    if any(row["low"] > rule["risk"] for row in rates):
        return (
            f"Do not use the stopping rule on {slides} like these: it differs clearly more often "
            f"than its risk allows. Calibrate it on such {slides}."
        )
    if rule["calibration_slides"]:
        return f"Audit the stopping rule on {slides} that did not calibrate it."
    if rule["saving"] < MIN_RULE_SPEEDUP:
        return f"Do not use the stopping rule: it saves next to nothing on these {slides}."
    remedy = "Audit the stopping rule on more patients before relying on it"
    if (patient_count := audit.metadata.patient_count) < answer.MIN_PATIENTS:
        return f"{remedy}: {format_count(patient_count, 'patient')} cannot test its risk."
    # With fewer than 1 / risk patients, a rate at the risk would not be expected to show once.
    if sparse := [row for row in rates if row["decision"] and row["patients"] * rule["risk"] < 1]:
        counts = (f"{row['patients']} decided “{row['decision']}”" for row in sparse)
        return f"{remedy}: {join_words(counts)} cannot test its risk."
    if any(row["rate"] > rule["risk"] for row in rates) and not _is_gated(audit, rule):
        return (
            "The stopping rule differed more often than its risk, though within chance. Audit it "
            f"on more {slides} before relying on it."
        )
    return ""


def _is_gated(audit: IndexedAudit, rule: Row) -> bool:
    return any(rule["selector"] in verdict.selector for verdict in audit.verdicts)


def _recommend_rule(audit: IndexedAudit, rule: Row) -> str:
    """Return "" if a gate decides on the rule, or has found these slides or this model unfit."""
    is_unfit = any(verdict.reason and not verdict.is_underpowered for verdict in audit.verdicts)
    if is_unfit or _is_gated(audit, rule) or answer.may_be_chance(audit.deployed):
        return ""
    condition = f"you accept a risk of {stopping.format_risk(rule)}"
    if audit.verdicts and get_rule_audit(audit):  # A study with gates gates its rule separately.
        condition = f"the rule passed its own gate, in `{RULE_REPORT}`, and {condition}"
    return (
        f"If {condition}, `bagshift predict` applies the stopping rule to new {audit.bag_noun}s "
        "like these. Use its decisions, and not its scores."
    )


def _advise_on_plan(audit: IndexedAudit) -> Iterator[str]:
    """Recommend the confirmed choice that saves most, unless a gate or its control excludes it."""
    if "plan" not in audit.tables:
        return
    rows = to_rows(audit.tables["plan"])
    savings = {row["selector"]: row["work_saved"] for row in rows}
    verdicts = [plan.read_test_verdict(row) for row in rows if row["selector"]]
    approved = {verdict.selector for verdict in audit.verdicts if verdict.passed}
    best = plan.find_best_choice(audit)
    if not (best and best.passed) and (approved or (audit.verdicts and best is None)):
        return  # The gates' advice stands alone.
    if best:
        choice = f"{audit.describe(best.selector)}: {best.selector}"
        saving = (
            f"{format_whole_percent(savings[best.selector])} of {plan.describe_full_cost(audit)}"
        )
        if best.passed:
            yield f"Use {choice}. It saves {saving}."
        else:
            outcome = "failed" if best.verdict == "failed" else "is not confirmed"
            yield f"Keep all {audit.patch_noun} for now. The plan chose {choice}."
            yield f"It would save {saving}, but it {outcome}."
        yield f"On the test {audit.bag_noun}s {describe_verdict(best)}"
    elif verdicts:
        yield f"Keep all {audit.patch_noun} for now."
    else:
        yield (
            f"Keep all {audit.patch_noun}: no smaller budget was shown to stay within "
            f"{audit.primary.format_magnitude(rows[0]['tolerance'], 2)}."
        )
    others = {
        verdict.selector: verdict.verdict
        for verdict in verdicts
        if verdict.selector not in {*approved, best and best.selector}
    }
    if failed := [name for name, status in others.items() if status == "failed"]:
        yield f"Do not use {join_words(failed, 'or')}, which failed on the test {audit.bag_noun}s."
    if inferior := [n for n in others if n not in failed and plan.is_control_better(audit, n)]:
        yield f"As many random {audit.patch_noun} do better than {join_words(inferior, 'or')}."


def _advise_on_selectors(audit: IndexedAudit) -> Iterator[str]:
    """Advise from the selectors' changes, if there is no gate or one has failed."""
    has_failed = any(verdict.verdict == "failed" for verdict in audit.verdicts)
    if audit.is_single_slide or (audit.verdicts and not has_failed):
        return
    if (worst := answer.find_worst_selector(audit)) is None:
        return
    if answer.may_be_chance(audit) and not has_failed:
        yield "First show that the model works: it is not significantly above chance."
        return
    is_harmful = has_failed or answer.get_flip_rate(audit, worst) >= answer.MATERIAL_FLIP_RATE
    is_harmful = is_harmful or answer.get_short_answer(audit) == "Yes."
    if is_harmful and not has_failed:
        yield f"Do not rely on {audit.describe(worst)}."
    control = audit.get_control(worst)
    if control and is_spatial(worst) and not plan.is_barred(audit, control):
        is_inferior = bool(audit.find_losses(worst, control))
        if is_inferior:
            yield f"If you must read less, random {audit.patch_noun} do better."
        is_harmful = is_harmful or is_inferior
    if audit.is_label_free:
        if audit.decisions:
            yield "`bagshift calibrate` finds how little can be read, and needs no labels."
    elif not is_harmful:
        option = "evaluate.max_drop" if audit.selected_runs else Parameter("max_drop")
        yield f"For a verdict, set a tolerance with `{option}`."
    elif "plan" not in audit.tables:
        command = "evaluate.plan" if audit.selected_runs else "bagshift plan"
        yield f"`{command}` finds how few {audit.patch_noun} are enough."
