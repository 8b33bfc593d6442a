"""The answer to the page's question, for the model that would be deployed."""

from collections.abc import Iterator

import numpy as np

from bagshift.core.errors import format_count
from bagshift.report.audit_index import FLIP_RATE, IndexedAudit
from bagshift.report.formatting import (
    Row,
    Scale,
    describe_insignificance,
    format_percent,
    format_whole_percent,
    is_missing,
    is_significant,
    join_words,
)
from bagshift.report.sections import ANSWER, Headline, headline
from bagshift.report.sections.scan import warn_of_missing_geojson
from bagshift.report.selectors import REFERENCE, get_family
from bagshift.report.views import ViewTable

MATERIAL_CHANGE, MATERIAL_FLIP_RATE = 0.01, 0.05
"""The answer is yes from a change of one point, or else from one flipped decision in twenty."""
SMALL_CHANGE = 0.02
"""It is "little" only if every selector's whole interval is within two points."""
MAX_UNRESTRICTED_FRACTION = 0.5
SHIFT_TEMPLATES = {
    "absolute_shift": "the predicted value moves by {} on average",
    "embedding_distance": "the embedding moves by a cosine distance of {}",
}
MIN_PATIENTS = 30
"""Below this, intervals are called rough."""
NEIGHBOUR_METRIC = "neighbour_change"


@headline(order=10)
def state_answer(audit: IndexedAudit) -> Iterator[Headline]:
    deployed = audit.deployed
    if deployed.is_single_slide and deployed.decisions:
        yield Headline(ANSWER, " ".join(describe_single_slide(deployed)))
    elif (worst := find_worst_selector(deployed)) is None:
        yield Headline(ANSWER, "No selector could be compared with the reference view.")
    else:
        sentences = [get_short_answer(deployed), describe_effect(deployed, worst, first=True)]
        if (control := deployed.get_control(worst)) and not is_missing(
            deployed.get_change(control)["estimate"]
        ):
            sentences.append(describe_effect(deployed, control))
        yield Headline(ANSWER, " ".join(filter(None, sentences)))


def get_loss(audit: IndexedAudit, row: Row) -> float:
    """Return the change in the main metric, signed so that positive is a deterioration."""
    return row["estimate"] if audit.is_label_free else audit.main_metric.to_loss(row["estimate"])


def is_harmful_change(audit: IndexedAudit, row: Row) -> bool:
    return is_significant(row) and get_loss(audit, row) > 0


def get_material_change(scale: Scale) -> float:
    """Return the change in a criterion from which the answer is yes."""
    return MATERIAL_FLIP_RATE if scale.name.endswith(FLIP_RATE.name) else MATERIAL_CHANGE


def find_secondary_loss(audit: IndexedAudit, selector: str) -> tuple[Scale, Row] | None:
    """Return the largest significant and material loss in a criterion but the main metric."""
    return max(
        (
            (scale, row)
            for scale, row in audit.find_losses(selector)
            if scale != audit.main_metric and abs(row["estimate"]) >= get_material_change(scale)
        ),
        key=lambda entry: abs(entry[1]["estimate"]),
        default=None,
    )


def get_flip_rate(audit: IndexedAudit, selector: str) -> float:
    """Return the flip rate of decisions or nearest neighbours. NaN if the task has neither."""
    scale = next(
        (metric for metric in audit.scales if metric.name in (FLIP_RATE.name, NEIGHBOUR_METRIC)),
        None,
    )
    return audit.get_level(selector, scale)["mean"] if scale else np.nan


def describe_flipped_draws(audit: IndexedAudit, selector: str) -> str:
    """Return the flip rate as a count, for a single slide: 3 of 10 draws."""
    draw_count = len(audit.get_views(selector))
    flipped_count = round(get_flip_rate(audit, selector) * draw_count)
    return f"{flipped_count} of {format_count(draw_count, 'draw')}"


def get_flip_noun(audit: IndexedAudit) -> str:
    return "flip rate" if audit.decisions else "nearest-neighbour flip rate"


def find_worst_selector(audit: IndexedAudit) -> str | None:
    """Return the selector with the largest significant loss, or else the highest flip rate.

    A window is preferred if its loss exceeds 80% of the largest, as it is the easiest to explain.
    """

    def get_sort_key(selector: str) -> tuple[float, float, float]:
        row = audit.get_change(selector)
        secondary = find_secondary_loss(audit, selector)
        return (
            max(
                get_loss(audit, row) * is_harmful_change(audit, row),
                abs(secondary[1]["estimate"]) if secondary else 0,
            ),
            np.nan_to_num(get_flip_rate(audit, selector)),
            get_loss(audit, row),
        )

    defined = [
        selector
        for selector in audit.deployable
        if not is_missing(audit.get_change(selector)["estimate"])
    ]
    if (worst := max(defined, key=get_sort_key, default=None)) is None:
        return None
    windows = [selector for selector in defined if get_family(selector) == "window"]
    min_loss = 0.8 * get_sort_key(worst)[0]
    return next((window for window in windows if get_sort_key(window)[0] > min_loss), worst)


def get_short_answer(audit: IndexedAudit) -> str:
    rows = [audit.get_change(selector) for selector in audit.deployable]
    flips_often = any(
        get_flip_rate(audit, selector) >= MATERIAL_FLIP_RATE for selector in audit.deployable
    )
    if all(audit.selectors[selector]["unrestricted"] >= 0.9 for selector in audit.restricted):
        return f"This audit cannot tell, as its selectors left nearly every {audit.bag_noun} whole."
    if audit.is_label_free and audit.main_metric != FLIP_RATE:
        return "Yes." * flips_often  # A shift in the target's own units is for the reader to weigh.
    if audit.main_metric == FLIP_RATE:
        if flips_often:
            return "Yes."
        is_small = all(row["high"] < MATERIAL_FLIP_RATE for row in rows)
        return "Little." if is_small else f"Little, on these {audit.bag_noun}s."
    changes = [
        row for row in rows if is_significant(row) and abs(row["estimate"]) >= MATERIAL_CHANGE
    ]
    if may_be_chance(audit) and not any(is_harmful_change(audit, row) for row in changes):
        return "This audit cannot tell, as the model may have no skill to lose."
    if changes or any(find_secondary_loss(audit, selector) for selector in audit.deployable):
        return "Yes."
    if flips_often:
        return f"For single {audit.bag_noun}s, yes."
    is_small = all(max(-row["low"], row["high"]) <= SMALL_CHANGE for row in rows) and all(
        scale.to_loss(audit.get_change(selector, scale=scale)[end])
        <= max(SMALL_CHANGE, get_material_change(scale))
        for selector in audit.deployable
        for scale in audit.criteria
        for end in ("low", "high")
    )
    return "Little." if is_small else f"These {audit.bag_noun}s cannot tell."


def describe_effect(audit: IndexedAudit, selector: str, first: bool = False) -> str:
    scale = audit.main_metric
    row = audit.get_change(selector)
    flip_rate = get_flip_rate(audit, selector)
    clauses = []
    if not is_missing(flip_rate):
        clauses.append(f"the {get_flip_noun(audit)} is {format_whole_percent(flip_rate)}")
    if scale != FLIP_RATE and audit.is_label_free:
        template = SHIFT_TEMPLATES.get(scale.name, f"{scale.noun} is {{}}")
        clauses.append(template.format(scale.format_magnitude(row["estimate"])))
    elif scale != FLIP_RATE:
        change = f"{scale.noun} {scale.describe_change(row['estimate'])}"
        if first:
            change = change.replace(" pp", " percentage points")
        is_uncertain = not is_significant(row) and "does not" not in change
        clauses.append(change + f" ({describe_insignificance(row)})" * is_uncertain)
    is_lead_lost = is_harmful_change(audit, row) and get_loss(audit, row) >= MATERIAL_CHANGE
    if not is_lead_lost and (secondary := find_secondary_loss(audit, selector)):
        scale, row = secondary
        clauses[-1] += f", but {scale.noun} {scale.describe_change(row['estimate'])}"
    is_control = not first and get_family(selector) == "matched"
    description = (
        f"as many random {audit.patch_noun}" if is_control else audit.describe(selector, first)
    )
    return f"With {description}, {', and '.join(clauses)}."


def describe_single_slide(audit: IndexedAudit) -> Iterator[str]:
    """Describe counts of draws, since one slide supports no inference about a cohort."""
    reference = ViewTable.from_selector(audit, REFERENCE)
    decisions = join_words(
        (f"“{audit.decisions[index]}”" for index in np.unique(reference.decisions)), "or"
    )
    flip_rates = {selector: get_flip_rate(audit, selector) for selector in audit.deployable}
    scan_flips = "scan" in audit.tables and audit.tables["scan"]["flip_probability"].any()
    if scan_flips or any(flip_rates.values()):
        yield f"For this {audit.bag_noun}, yes."
    elif flip_rates or "scan" in audit.tables:
        yield f"Not for this {audit.bag_noun}, in what was tried."
    label_clause = (
        f", and its label is “{audit.tables['slides']['label'].iloc[0]}”"
        if audit.has_true_decisions
        else ""
    )
    yield f"With {audit.describe(REFERENCE)} the model predicts {decisions}{label_clause}."
    if any(flip_rates.values()):
        worst = max(flip_rates, key=lambda selector: flip_rates[selector])
        changed = describe_flipped_draws(audit, worst)
        yield f"With {audit.describe(worst, True)}, the {audit.decision_noun} flips in {changed}."
    elif flip_rates:
        yield "No draw of any selector flips it."


def compute_chance_level(audit: IndexedAudit) -> float:
    return audit.task.compute_chance_level(
        audit.task.read_targets(audit.tables["slides"]), audit.metadata.slide_count
    )


def may_be_chance(audit: IndexedAudit) -> bool:
    """Return whether the reference view's interval reaches down to the chance level."""
    level = audit.get_level(REFERENCE)
    lowest = np.fmin(level["low"], level["mean"])
    return not audit.is_label_free and lowest <= compute_chance_level(audit)


def warn_of_chance_level(audit: IndexedAudit) -> Iterator[str]:
    """Warn if only the interval reaches chance. The audit's notes cover the estimate."""
    scale, mean = audit.main_metric, audit.get_level(REFERENCE)["mean"]
    if may_be_chance(audit) and mean > compute_chance_level(audit):
        yield (
            f"With {audit.describe(REFERENCE)}, {scale.noun} is "
            f"{scale.describe_level(mean, True)}, not significantly above chance "
            f"({scale.describe_level(compute_chance_level(audit), True)}). There may be no skill "
            "to lose."
        )


def list_caveats(audit: IndexedAudit) -> list[str]:
    """Return the audit's notes, and any other limitation of its numbers."""
    caveats, settings, patient_count = [], audit.settings, audit.metadata.patient_count
    if audit.main_metric != audit.primary and not audit.is_single_slide:
        reason = audit.get_level(REFERENCE, audit.primary)["undefined"]
        caveats.append(f"{audit.primary.title} is undefined, since {reason}.")
    elif not audit.metadata.labelled and audit.is_label_free:
        caveats.append("There are no labels, so this report measures changes and not accuracy.")
    caveats += warn_of_missing_geojson(audit)
    unrestricted = {
        selector: fraction
        for selector in audit.restricted
        if (fraction := audit.selectors[selector]["unrestricted"]) >= MAX_UNRESTRICTED_FRACTION
    }
    if audit.is_single_slide:
        if unrestricted:
            caveats.append(f"{join_words(unrestricted)} left the {audit.bag_noun} whole.")
        return [*audit.metadata.notes, *caveats, f"One {audit.bag_noun} says nothing about others."]
    if unrestricted:
        clauses = (f"{name} left {format_percent(unrestricted[name])}" for name in unrestricted)
        caveats.append(
            f"{join_words(clauses)} "
            f"of {audit.bag_noun}s whole, so a small change may only mean that little was "
            "removed."
        )
    if patient_count == 1:
        caveats.append("With one patient, no effect is tested.")
    elif patient_count < MIN_PATIENTS:
        caveats.append(
            f"With only {patient_count} patients, these estimates and their intervals are "
            "imprecise."
        )
    if not settings.bootstrap:
        caveats.append("The bootstrap was off, so no effect is tested.")
    if len(audit.metadata.models) == 1:
        caveats.append("One model was audited. Another seed may differ.")
    if settings.level == "patient":
        caveats.append(
            f"Metrics are per patient, on the mean of their {audit.bag_noun}s' predictions."
        )
    return [*warn_of_chance_level(audit.deployed), *audit.metadata.notes, *caveats]
