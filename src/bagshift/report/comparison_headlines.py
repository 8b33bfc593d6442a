"""A comparison's headlines: which model scores higher, which loses less, and which to prefer."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bagshift.analyses.comparison import EXTRA_METRICS
from bagshift.analyses.criteria import Criteria
from bagshift.core.errors import format_count
from bagshift.report.audit_index import filter_rows, to_rows
from bagshift.report.comparison_index import IndexedComparison
from bagshift.report.formatting import Row, Scale, is_missing, join_words
from bagshift.report.sections import ADVICE, ANSWER, Headline
from bagshift.report.selectors import REFERENCE
from bagshift.stats.hypothesis_tests import SIGNIFICANCE_LEVEL, adjust_holm

MIN_PATIENTS = 10
"""With fewer patients, bootstrap intervals are too unreliable to support a preference."""
MAX_IGNORED_LOSS = 0.05
"""A model that is worse by more than this in a criterion is not preferred, even by chance."""


class Preference(NamedTuple):
    """The choice between one model and the baseline."""

    template: str
    """One sentence, with the fields `models` and `baseline`. Equal choices are joined in it."""
    explanation: str
    """The sentences to show if there are only two models."""


def build_comparison_headlines(comparison: IndexedComparison) -> Iterator[Headline]:
    worst = comparison.ranked_selectors[:1]
    if comparison.is_label_free:
        yield Headline(ANSWER, _describe_scores(comparison, [*worst, REFERENCE][0]))
        yield Headline(ADVICE, "Add labels before you choose: a stable model may still be wrong.")
        return
    sentences = (_describe_scores(comparison, selector) for selector in (REFERENCE, *worst))
    yield Headline(ANSWER, " ".join(sentences))
    yield Headline(ADVICE, _advise(comparison))
    for selector in worst:
        if not is_missing(comparison.get_level(comparison.models[0], selector)["change_estimate"]):
            yield Headline("Robustness", _describe_robustness(comparison, selector))


def _describe_scores(comparison: IndexedComparison, selector: str) -> str:
    scale, (baseline, *models) = comparison.scale, comparison.models
    opening = f"With {comparison.describe(selector)}, {scale.noun} is"
    if is_missing(level := comparison.get_level(baseline, selector)["mean"]):
        return f"{opening} undefined."
    groups = defaultdict(list)
    for model in models:
        row = comparison.get_difference(model, selector)
        direction = "higher" if row["estimate"] > 0 else "lower"
        outcome = (
            f"significantly {direction}" if row["significant"] else "not significantly different"
        )
        if not row["estimate"]:
            outcome = "equal"
        elif is_missing(row["low"]):
            outcome = f"{direction}, untested,"
        size = f" ({scale.format_change(row['estimate'], brief=True)}{scale.unit})"
        groups[outcome].append(model + size * bool(row["estimate"]))
    clauses = [f"{opening} {scale.describe_level(level, brief=True)} for {baseline}"]
    clauses += (f"{outcome} for {join_words(names)}" for outcome, names in groups.items())
    text = f"{', '.join(clauses[:-1])}, and {clauses[-1]}"
    if len(models) == 1:
        main_row = comparison.get_difference(models[0], selector)
        rows = _list_criterion_differences(comparison)
        exceptions = [
            f"{name} is better {_describe_leads(leads)}"
            for name in comparison.models
            if not (main_row["significant"] and _get_leader(main_row) == name)
            and (
                leads := [
                    r for r in _filter_leads(rows, name, "significant") if r["selector"] == selector
                ]
            )
        ]
        text += f", but {', and '.join(exceptions)}" * bool(exceptions)
    return f"{text}."


def _describe_robustness(comparison: IndexedComparison, selector: str) -> str:
    scale, (baseline, *models) = comparison.scale, comparison.models
    changes = (
        f"{scale.describe_change(comparison.get_level(model, selector)['change_estimate'])} for "
        f"{model}"
        for model in comparison.models
    )
    rows = [comparison.get_difference(model, selector, "change") for model in models]
    outcomes = [
        f"{row['configuration']} loses {'more' if _get_leader(row) == baseline else 'less'}"
        for row in rows
        if row["significant"]
    ]
    outcome = f"Against {baseline}, {join_words(outcomes)}" if outcomes else "No difference"
    return (
        f"With {comparison.describe(selector)}, {scale.noun} {join_words(changes)}. {outcome}"
        f"{', significantly' if outcomes else f' from {baseline} is significant'}."
    )


def _advise(comparison: IndexedComparison) -> str:
    compared = set(comparison.differences["metric"])
    patient_count = comparison.result.metadata.patient_count
    if absent := [n for n in Criteria.from_result(comparison.result).names if n not in compared]:
        nouns = join_words(Scale.from_name(name).noun for name in absent)
        return f"Run `bagshift compare` again before you choose: this one left out {nouns}."
    if patient_count < MIN_PATIENTS:
        count = format_count(patient_count, "patient")
        return f"Compare them on more than {count} before you choose."
    rows, (baseline, *models) = _list_criterion_differences(comparison), comparison.models
    groups = defaultdict(list)
    for model in models:
        pair_rows = [row for row in rows if row["configuration"] == model]
        preference = _choose_model(comparison, model, pair_rows)
        groups[preference.template].append(model)
    if len(models) == 1:
        return preference.explanation
    sentences = (
        template.format(models=join_words(names), baseline=baseline)
        for template, names in groups.items()
    )
    return f"{' '.join(sentences)} Only differences from {baseline} are tested."


def _choose_model(comparison: IndexedComparison, model: str, rows: list[Row]) -> Preference:
    """Prefer a model only if it is decisively better somewhere, and nothing speaks against it."""

    def describe_advantage(leads: list[Row], verb: str = "is") -> str:
        selector = leads[0]["selector"]
        sizes = _describe_leads([row for row in leads if row["selector"] == selector])
        return (
            f"With {comparison.describe(selector)}, {_get_leader(leads[0])} {verb} better {sizes}."
        )

    pair = comparison.models[0], model
    wins = {name: leads for name in pair if (leads := _filter_leads(rows, name, "decisive"))}
    advantages = " ".join(map(describe_advantage, wins.values()))
    if len(wins) == 2:
        first, second = ({row["selector"] for row in leads} for leads in wins.values())
        basis = "which errors cost more" if first & second else "how you deploy"
        return Preference(
            "Against {baseline}, there is a trade-off for {models}.",
            f"Neither is better throughout. Choose by {basis}. {advantages}",
        )
    # Without a winner, only a significant lead is a doubt. Against one, weaker evidence is too.
    doubts = [
        row
        for row in rows
        if _get_leader(row) not in wins
        and (
            row["claim"] or abs(row["estimate"]) > MAX_IGNORED_LOSS if wins else row["significant"]
        )
    ]
    if doubts:
        leads = [row for row in doubts if _get_leader(row) == _get_leader(doubts[0])]
        sentences = filter(None, [advantages, describe_advantage(leads, "may be")])
        return Preference(
            "Compare {baseline} with {models} on more patients.",
            f"Compare on more patients before you choose. {' '.join(sentences)}",
        )
    if not wins:
        return Preference(
            "These slides do not separate {baseline} from {models}.",
            "These slides give no reason to prefer either model.",
        )
    return Preference(
        "Prefer {models} to {baseline}." if model in wins else "Prefer {baseline} to {models}.",
        f"Prefer {next(iter(wins))}. {advantages} It is nowhere significantly worse.",
    )


def _list_criterion_differences(comparison: IndexedComparison) -> list[Row]:
    """Return the differences that a preference rests on, the largest first.

    A row is `decisive` if it is significant with all these rows, of every metric, as one family.
    """
    names = [*Criteria.from_result(comparison.result).names, *EXTRA_METRICS]
    table = filter_rows(comparison.differences, quantity="level").dropna(subset="estimate")
    table = table[table["metric"].isin(names)]
    is_rejected = ~(adjust_holm(table["p_value"]) > SIGNIFICANCE_LEVEL)
    table = table.assign(decisive=table["significant"] & is_rejected)
    return to_rows(table.sort_values("estimate", key=abs, ascending=False, kind="stable"))


def _filter_leads(rows: Sequence[Row], model: str, column: str) -> list[Row]:
    """Return the rows in which `model` is ahead, and the Boolean `column` is true."""
    return [row for row in rows if row[column] and _get_leader(row) == model]


def _get_leader(row: Row) -> str:
    """Return the model with the better point estimate in a row of `differences`."""
    is_gain = Scale.from_name(row["metric"]).to_loss(row["estimate"]) < 0
    return str(row["configuration" if is_gain else "baseline"])


def _describe_leads(rows: Sequence[Row]) -> str:
    return join_words(
        f"in {scale.noun} by {scale.format_magnitude(row['estimate'])}"
        for row in rows
        for scale in [Scale.from_name(row["metric"])]
    )
