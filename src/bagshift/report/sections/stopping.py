"""A stopping rule's saving, and its rate of disagreement with the full slide."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from bagshift.report.audit_index import IndexedAudit, filter_rows, to_rows
from bagshift.report.formatting import (
    Row,
    format_patch_count,
    format_percent,
    format_rate,
    is_missing,
    join_words,
)
from bagshift.report.plots import (
    BLUE,
    GREEN,
    GREY,
    TEXT_COLOUR,
    Plot,
    add_legend,
    format_label,
    set_count_axis,
)
from bagshift.report.sections import Content, Headline, headline, section
from bagshift.report.tables import BLANK, CHANGE, Cell, Number, ReportTable, make_change_cell

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DECISION_METRICS = (
    *("qwk", "balanced_accuracy", "sensitivity", "specificity", "flip_rate", "positive_rate"),
    *("high_risk_flip_rate", "low_risk_flip_rate"),
)
"""The metrics that depend only on decisions. A rule's guarantee covers no others."""
LABEL = "Stopping rule"


def list_rules(audit: IndexedAudit) -> list[Row]:
    if "stopping" not in audit.tables:
        return []
    return to_rows(audit.tables["stopping"].merge(audit.tables["stopping_rules"]))


def get_rates(audit: IndexedAudit, rule: Row, measure: str = "differs") -> list[Row]:
    table = audit.tables["stopping_disagreement"]
    return to_rows(filter_rows(table, selector=rule["selector"], measure=measure, stage=""))


def get_controlled_rates(audit: IndexedAudit, rule: Row) -> list[Row]:
    """Return the disagreement rates that the rule's risk bounds."""
    answered_rates = get_rates(audit, rule, "differs among answers")
    return [
        row for row in (*get_rates(audit, rule), *answered_rates) if not is_missing(row["rate"])
    ]


def format_risk(rule: Row) -> str:
    return f"{100 * rule['risk']:g}%"


def format_speedup(saving: float) -> str:
    return f"{saving:,.0f}" if saving >= 10 else f"{saving:.2g}" if saving >= 2 else f"{saving:.2f}"


@headline(order=15)
def state_rule_outcome(audit: IndexedAudit) -> Iterator[Headline]:
    for rule in list_rules(audit)[:1]:
        rows = get_controlled_rates(audit, rule)
        is_violated = any(row["low"] > rule["risk"] for row in rows)
        is_doubtful = any(row["rate"] > rule["risk"] for row in rows) or rule["calibration_slides"]
        text = f"{describe_rule(audit, rule)} It was calibrated for at most {format_risk(rule)}."
        yield Headline(LABEL, text, "bad" if is_violated else "doubtful" if is_doubtful else "")


def describe_rule(audit: IndexedAudit, rule: Row) -> str:
    if rule["view"]:
        [answered], [disagreement] = (
            get_rates(audit, rule, measure) for measure in ("answered", "differs among answers")
        )
        opening = f"From {audit.describe(rule['view'])}, the rule"
        if is_missing(disagreement["rate"]):
            return f'{opening} always said "too little tissue".'
        return (
            f"{opening} answered {format_percent(answered['rate'])} of the time, and "
            f"{format_percent(disagreement['rate'])} of its answers differed from the whole "
            f"{audit.bag_noun}'s."
        )
    rates = (
        f"{format_percent(row['rate'])} of those decided “{row['decision']}”"
        for row in get_rates(audit, rule)
    )
    return (
        f"The rule read {format_speedup(rule['saving'])} times fewer {audit.patch_noun}. Its "
        f"answer differed from the whole {audit.bag_noun}'s for {join_words(rates)}."
    )


@section("Stopping rule", order=12, folded=False)
def stopping(audit: IndexedAudit) -> Content:
    if not (rules := list_rules(audit)):
        return
    for rule in rules:
        yield f"{rule['selector']}: {describe_rule(audit, rule)}"
        yield from (f"At calibration: {note}" for note in rule["notes"].splitlines())
    yield (
        "A rule promises agreement with the model, not with the truth. The promise is for each "
        f"whole-{audit.bag_noun} decision, for patients like the calibration ones, and on average "
        "over calibration sets. It covers no score, no stage and no other hospital."
    )
    yield from (
        make_stopping_plot(audit),
        make_saving_table(audit),
        make_rate_table(audit),
        make_breakdown_table(audit),
        make_metric_table(audit),
    )


def make_stopping_plot(audit: IndexedAudit) -> Plot | None:
    if "stopping_curve" not in audit.tables:
        return None
    rule = next(row for row in list_rules(audit) if not row["view"])
    curve = filter_rows(audit.tables["stopping_curve"], selector=rule["selector"])
    risks, chosen = 100 * curve["risk"], filter_rows(curve, risk=rule["risk"])

    def draw(figure: Figure) -> None:
        saving_axes, rate_axes = figure.subplots(1, 2)
        saving_axes.plot(
            risks, curve["saving"], "o-", color=GREEN, label=format_label(rule["selector"])
        )
        saving_axes.plot(risks, curve["fixed_saving"], "s--", color=BLUE, label="Best fixed budget")
        saving_axes.set(yscale="log", ylabel=f"Times fewer {audit.patch_noun}")
        saving_axes.yaxis.set_major_formatter("{x:g}")
        rate_axes.plot(risks, risks, ":", color=GREY)
        rate_axes.plot(risks, 100 * curve["highest_rate"], "o-", color=GREEN)
        rate_axes.set_ylabel("Differs, in the worst decision (%)")
        for axes, value in (
            (saving_axes, chosen["saving"]),
            (rate_axes, 100 * chosen["highest_rate"]),
        ):
            axes.plot(100 * chosen["risk"], value, "o", ms=10, mfc="none", mec=TEXT_COLOUR)
            set_count_axis(axes, risks, "Risk (%)")
        add_legend(figure, saving_axes)

    caption = (
        f"The same calibration {audit.bag_noun}s give a rule for each risk, and a ring marks "
        f"yours. The fixed budget is the smallest count of evenly spaced {audit.patch_noun} that "
        f"kept every decision within the risk on these very {audit.bag_noun}s, so it has the "
        "benefit of hindsight. A rule saves little at a risk for which its patients are too "
        "few. On the right, the dotted line is the risk."
    )
    return Plot("stopping", "Saving against risk", caption, 2.9, draw)


def make_saving_table(audit: IndexedAudit) -> ReportTable:
    def format_saving(rule: Row) -> str:
        bounds = (
            ""
            if is_missing(rule["low"])
            else f" ({format_speedup(rule['low'])} to {format_speedup(rule['high'])})"
        )
        return f"{format_speedup(rule['saving'])}×{bounds}"

    rows: list[dict[str, Cell]] = [
        {
            "Selector": rule["selector"],
            "Risk": Number(format_risk(rule)),
            "Saving (95% CI)": Number(format_saving(rule)),
            "Mean read": Number(format_patch_count(rule["mean_patches"])),
            "Median read": Number(format_patch_count(rule["median_patches"])),
            "Read in full": Number(format_percent(rule["read_in_full"])),
        }
        for rule in list_rules(audit)
    ]
    note = f"A saving is all {audit.patch_noun} over those read."
    return ReportTable("stopping-saving", f"{audit.patch_noun.title()} saved", note, rows)


def _make_rate_cells(row: Row) -> dict[str, Cell]:
    rate = Number(format_rate(row, missing="no answers"))
    return {"Patients": Number(f"{row['patients']:,}"), "Rate (95% CI)": rate}


def make_rate_table(audit: IndexedAudit) -> ReportTable:
    table = audit.tables["stopping_disagreement"]
    rows: list[dict[str, Cell]] = [
        {
            "Selector": row["selector"],
            "Measure": row["measure"].capitalize(),
            f"Whole {audit.bag_noun}": row["decision"] or "any",
            **({"Stage": row["stage"] or "all"} if (table["stage"] != "").any() else {}),
            **_make_rate_cells(row),
        }
        for row in to_rows(table)
    ]
    note = (
        "Each patient counts once in a row. The intervals treat all of a patient's draws as one, "
        "so they are wide. Only the rows over all stages are promised."
    )
    title = f"How often the rule differs from the whole {audit.bag_noun}"
    return ReportTable("stopping-disagreement", title, note, rows)


def make_breakdown_table(audit: IndexedAudit) -> ReportTable | None:
    if "stopping_breakdown" not in audit.tables:
        return None
    rows: list[dict[str, Cell]] = [
        {
            "Selector": row["selector"],
            "Column": row["column"],
            "Group": row["value"],
            f"Whole {audit.bag_noun}": row["decision"],
            **_make_rate_cells(row),
        }
        for row in to_rows(audit.tables["stopping_breakdown"])
    ]
    note = "The risk does not bound these rates, and each interval is for one group alone."
    return ReportTable("stopping-breakdown", "The disagreement rate in each group", note, rows)


def make_metric_table(audit: IndexedAudit) -> ReportTable:
    rows: list[dict[str, Cell]] = []
    for rule in list_rules(audit):
        name, control = rule["selector"], audit.get_control(rule["selector"])
        rows += [
            {
                "Selector": name,
                "Metric": scale.label + " †" * (scale.name not in DECISION_METRICS),
                CHANGE: make_change_cell(scale, audit.get_change(name, scale=scale)),
                "As many at random": make_change_cell(scale, audit.get_change(control, scale=scale))
                if control
                else BLANK,
            }
            for scale in sorted(
                audit.scales, key=lambda metric: metric.name not in DECISION_METRICS
            )
            if len(filter_rows(audit.result.contrasts, selector=name, metric=scale.name))
        ]
    note = (
        f"Changes from the whole {audit.bag_noun}. † It ranks or reads scores. An early score is "
        f"not the whole {audit.bag_noun}'s, and the rule promises nothing about it."
    )
    return ReportTable("stopping-metrics", "The change in each metric", note, rows)
