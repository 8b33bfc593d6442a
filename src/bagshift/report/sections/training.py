"""A study's model selection, and the effect of its training objective."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bagshift.config.training import FINE_TUNED, ORIGINAL
from bagshift.core.errors import format_count
from bagshift.report.audit_index import IndexedAudit, filter_rows, to_rows
from bagshift.report.formatting import (
    Row,
    Scale,
    explain_insignificance,
    is_missing,
    is_significant,
    join_words,
)
from bagshift.report.plots import (
    MARKERS,
    TEXT_COLOUR,
    Plot,
    add_legend,
    format_label,
    get_colour,
    set_count_axis,
)
from bagshift.report.sections import Content, section
from bagshift.report.selectors import REFERENCE
from bagshift.report.tables import (
    QUANTITIES,
    Cell,
    Number,
    ReportTable,
    make_difference_cell,
    make_level_cell,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

POLICY_MEAN = "policy mean"
TIE_TOLERANCE = 0.001
"""Validation scores this close are called tied."""


@section("Training", order=60)
def training(audit: IndexedAudit) -> Content:
    yield from describe_training_effect(audit)
    yield from describe_selection(audit)
    if "configurations" in audit.tables:
        yield from (make_configurations_plot(audit), make_configurations_table(audit))
    if "sweep" in audit.tables:
        yield from (make_alpha_plot(audit), make_sweep_table(audit))
    if "trials" in audit.tables:
        yield make_trials_table(audit)
    if "comparisons" in audit.tables:
        yield from (make_gains_table(audit), make_comparisons_table(audit))


def describe_selection(audit: IndexedAudit) -> Iterator[str]:
    if "sweep" not in audit.tables:
        return
    runs, sweep, scale = audit.selected_runs, audit.tables["sweep"], audit.primary
    rule = f"by the mean validation {scale.noun} over the policies"
    if sweep["alpha"].nunique() < 2:
        yield f"The audited configuration is {join_words(audit.configurations)}. No α was swept."
    elif len(runs) > 1:
        yield (
            f"Each of {len(runs)} folds or hospitals chose its own α, {rule}. The audit "
            "pools those choices, while each configuration below holds one α throughout."
        )
    else:
        yield (
            f"The study chose {runs[0].configuration}, {rule}; no test {audit.bag_noun} took "
            f"part. Its candidate for deployment is seed {runs[0].seed}."
        )
        yield from describe_ties(scale, filter_rows(sweep, selector=POLICY_MEAN), runs[0].alpha)


def describe_ties(scale: Scale, scores: pd.DataFrame, chosen: float) -> Iterator[str]:
    """Name the values of α whose validation score is indistinguishable from `chosen`'s."""
    by_alpha = scores.groupby("alpha")["value"]
    means, seed_sd = by_alpha.mean(), np.nan_to_num(by_alpha.std()[chosen])
    gaps = (means[chosen] - means.drop(chosen)).abs()

    def format_alphas(alphas: Iterable[float]) -> str:
        return "α=" + join_words(f"{alpha:g}" for alpha in sorted(alphas))

    if len(tied := gaps.index[gaps < TIE_TOLERANCE]):
        levels = join_words(scale.describe_level(means[alpha]) for alpha in sorted([chosen, *tied]))
        yield f"{format_alphas([chosen, *tied])} tied, at {levels}."
    if len(near := gaps.index[gaps.between(TIE_TOLERANCE, seed_sd)]):
        yield (
            f"{format_alphas(near)} came within "
            f"{scale.format_level(gaps[near].max())}{scale.unit} of the choice, which is less "
            f"than its seeds differ (SD {scale.format_level(seed_sd)})."
        )


def select_gains(tables: Mapping[str, pd.DataFrame], metric: str) -> pd.DataFrame:
    """Return each configuration's gains in `metric` over its baseline.

    That is the checkpoint that it fine-tuned, or else training on reference views.
    """
    baselines = filter_rows(tables["configurations"], objective="reference")["configuration"]
    table = filter_rows(tables["comparisons"], metric=metric, quantity="level")
    is_original = table["baseline"] == ORIGINAL
    is_fine_tuned = table["configuration"].isin(table["configuration"][is_original])
    return table[is_original | (table["baseline"].isin(baselines) & ~is_fine_tuned)]


def get_gains(audit: IndexedAudit) -> list[Row]:
    """Return each configuration's gains in the primary metric over its baseline."""
    if "comparisons" not in audit.tables:
        return []
    return to_rows(select_gains(audit.tables, audit.primary.name))


def sort_by_baseline_score(audit: IndexedAudit, gains: Sequence[Row]) -> list[Row]:
    """Sort one configuration's `gains` by its baseline's score under each policy, worst first."""
    scale, table = audit.primary, audit.tables["configurations"]
    levels = filter_rows(table, configuration=gains[0]["baseline"], metric=scale.name)
    scores = levels.set_index("selector")["mean"]
    return sorted(gains, key=lambda row: -scale.to_loss(scores[row["selector"]]))


def list_significant_differences(
    audit: IndexedAudit, name: str, baseline: str
) -> list[tuple[Scale, Row]]:
    """Return each significant difference between two configurations' scores, with its metric."""
    table = filter_rows(audit.tables["comparisons"], configuration=name, baseline=baseline)
    rows = to_rows(filter_rows(table, quantity="level", claim=True))
    return [(Scale.from_name(row["metric"]), row) for row in rows]


def describe_training_effect(audit: IndexedAudit) -> Iterator[str]:
    """Describe the effect of the configuration selected on validation slides, and no other.

    The policy under which the baseline scores lowest comes first.
    """
    rows = [row for row in get_gains(audit) if [row["configuration"]] == audit.configurations]
    if not rows:
        return
    scale, name, baseline = audit.primary, rows[0]["configuration"], rows[0]["baseline"]
    worst_row, *rest = sort_by_baseline_score(audit, rows)
    for index, row in enumerate(
        [worst_row, *(row for row in rest if row["selector"] == REFERENCE)]
    ):
        subject = f"training as {name} rather than {baseline}"
        if baseline == ORIGINAL:
            subject = f"fine-tuning the original checkpoint as {name.partition(' ')[2]}"
        subject = "it" if index else subject
        seeds = scale.format_interval(row["seed_low"], row["seed_high"])
        patients = scale.format_interval(row["low"], row["high"])
        intervals = [f"{patients} over patients"] * bool(patients)
        intervals += [f"{seeds} over {format_count(row['seeds'], 'seed')}"] * bool(seeds)
        caveat = f" That is not significant, as {_explain_insignificance(row)}."
        yield (
            f"Under {row['selector']}, {subject} changes {scale.noun} by "
            f"{scale.format_change(row['estimate'])}{scale.unit} "
            f"({'95% CI ' + ', and '.join(intervals) if intervals else 'no interval'})."
            + ("" if row["claim"] else caveat)
        )
    if others := [row for row in rest if row["selector"] != REFERENCE]:
        changes = [
            f"{scale.format_change(row['estimate'])} under {row['selector']}"
            + (" (significant)" if row["claim"] else "")
            for row in others
        ]
        caveat = "" if any(row["claim"] for row in others) else " None of these is significant."
        yield f"The other changes are {join_words(changes)}.{caveat}"
    yield from describe_other_criteria(audit, name, baseline)
    if baseline == ORIGINAL:
        yield from describe_control(audit, name, worst_row["selector"])


def describe_control(audit: IndexedAudit, name: str, selector: str) -> Iterator[str]:
    """Separate the effect of the objective from that of any further training on these slides."""
    scale, table = audit.primary, audit.tables["comparisons"]
    table = filter_rows(table, configuration=name, selector=selector, metric=scale.name)
    for row in to_rows(filter_rows(table, quantity="level", baseline=f"{FINE_TUNED} reference")):
        interval = scale.format_interval(row["low"], row["high"])
        yield (
            f"Against fine-tuning on reference views only, the change under {selector} is "
            f"{scale.format_change(row['estimate'])}{scale.unit}"
            + (f" (95% CI {interval} over patients)." if interval else ".")
        )


def describe_other_criteria(audit: IndexedAudit, name: str, baseline: str) -> Iterator[str]:
    """Name each significant difference beyond the primary metric, the losses first."""
    rows = list_significant_differences(audit, name, baseline)
    for word, is_loss in (("worse", True), ("better", False)):
        if differences := [
            (
                f"{scale.noun} under {row['selector']} "
                f"({scale.format_change(row['estimate'])}{scale.unit})"
            )
            for scale, row in rows
            if scale != audit.primary and (scale.to_loss(row["estimate"]) > 0) == is_loss
        ]:
            yield f"It is significantly {word} in {join_words(differences)}."


def _explain_insignificance(row: Row) -> str:
    if not is_significant(row):
        return explain_insignificance(row)
    if is_missing(row["seed_low"]):
        return "one seed cannot show an effect of training"
    return "the interval over seeds does not bear it out"


def make_configurations_plot(audit: IndexedAudit) -> Plot:
    scale = audit.primary
    table = filter_rows(audit.tables["configurations"], metric=audit.primary.name)
    names, selectors = list(table["configuration"].unique()), list(table["selector"].unique())
    changes = table.pivot(index="configuration", columns="selector", values="change_estimate")
    changes = changes.loc[names, selectors].to_numpy()
    max_change = np.nan_to_num(np.abs(changes)).max() or 1.0

    def draw(figure: Figure) -> None:
        axes = figure.add_subplot()
        # Only the paler half of the colours is used, so that dark text reads on every cell.
        axes.pcolormesh(
            changes / max_change, cmap="RdBu", vmin=-2, vmax=2, edgecolors="white", lw=1.5
        )
        for row in to_rows(table):
            x, y = selectors.index(row["selector"]), names.index(row["configuration"])
            text = scale.format_level(row["mean"])
            text += f" ({scale.format_change(row['change_estimate'])})" if x else ""
            axes.text(x + 0.5, y + 0.5, text, ha="center", va="center", size=7, in_layout=False)
        width = 75 // len(selectors)
        axes.set_xticks(
            np.arange(len(selectors)) + 0.5,
            [format_label(selector, width, 2) for selector in selectors],
        )
        ticks = [
            format_label(name, 44) + "\n(audited)" * ([name] == audit.configurations)
            for name in names
        ]
        axes.set_yticks(np.arange(len(names)) + 0.5, ticks)
        axes.invert_yaxis()
        axes.tick_params(length=0, labeltop=True, labelbottom=False)
        axes.set_xlabel(f"{scale.label} on {audit.cohort_kind} {audit.bag_noun}s, and its change")
        axes.spines[:].set_visible(False)

    caption = "Means over seeds. Brackets and colour give the change from the reference view."
    title = "Every configuration under every policy"
    return Plot("configurations", title, caption, 0.8 + 0.3 * len(names), draw)


def make_alpha_plot(audit: IndexedAudit) -> Plot | None:
    sweep, scale, runs = audit.tables["sweep"], audit.primary, audit.selected_runs
    if len(alphas := sorted(sweep["alpha"].unique())) < 2:
        return None
    test = filter_rows(audit.tables["configurations"], metric=scale.name)
    test = test[test["configuration"].isin(sweep["configuration"])]

    def draw_policies(axes: Axes, table: pd.DataFrame, column: str) -> None:
        means = table.pivot_table(index="alpha", columns="selector", values=column, sort=False)
        for index, (selector, values) in enumerate(means.sort_index().items()):
            line, name = f"-{MARKERS[index % len(MARKERS)]}", format_label(selector, 24)
            axes.plot(
                values * scale.factor, line, color=get_colour(selector), lw=1, ms=3, label=name
            )

    def draw(figure: Figure) -> None:
        left, right = figure.subplots(1, 2, sharey=True)
        if len(runs) == 1:
            draw_policies(left, sweep[sweep["selector"] != POLICY_MEAN], "value")
        draw_policies(right, test, "mean")
        for run in runs:
            scores = filter_rows(sweep, selector=POLICY_MEAN, part=run.fold_name)
            mean = scores.groupby("alpha")["value"].mean() * scale.factor
            left.plot(mean, color=TEXT_COLOUR, lw=2.2 if len(runs) == 1 else 0.8)
            left.plot(run.alpha, mean[run.alpha], "o", ms=10, mfc="none", mec=TEXT_COLOUR)
        right.plot([], [], color=TEXT_COLOUR, lw=2.2, label="Policy mean")
        right.plot([], [], "o", ms=8, mfc="none", mec=TEXT_COLOUR, label="Chosen")
        left.set(title="Validation, which chooses α", ylabel=scale.label)
        right.set_title(f"{audit.cohort_kind.title()}, which does not")
        for axes in (left, right):
            set_count_axis(axes, alphas, "Weight of restricted views, α")
        add_legend(figure, right)

    caption = "Means over seeds." + " On the left, a line is one fold or hospital." * (
        len(runs) > 1
    )
    return Plot("alpha", "The choice of α", caption, 3.3, draw)


def make_configurations_table(audit: IndexedAudit) -> ReportTable:
    table = filter_rows(audit.tables["configurations"], metric=audit.primary.name)
    rows: list[dict[str, Cell]] = [
        {"Configuration": name}
        | {row["selector"]: make_level_cell(audit.primary, row) for row in to_rows(scores)}
        for name, scores in table.groupby("configuration", sort=False)
    ]
    return ReportTable(
        "configurations",
        f"{audit.cohort_kind.title()} scores by configuration: {audit.primary.label}",
        audit.level_note,
        rows,
    )


def make_sweep_table(audit: IndexedAudit) -> ReportTable:
    chosen = {(run.fold_name, run.alpha) for run in audit.selected_runs}
    has_several_folds, rows = len(audit.selected_runs) > 1, []
    for (fold_name, alpha), scores in audit.tables["sweep"].groupby(["part", "alpha"], sort=False):
        row: dict[str, Cell] = {"Part": fold_name} if has_several_folds else {}
        row["α"] = f"{alpha:g}" + (" (chosen)" if (fold_name, alpha) in chosen else "")
        for selector, values in scores.groupby("selector", sort=False)["value"]:
            row[selector] = make_level_cell(
                audit.primary, {"mean": values.mean(), "sd": values.std()}
            )
        rows.append(row)
    note = "Mean ± SD over seeds. These scores chose the checkpoints and α, so they are optimistic."
    return ReportTable(
        "sweep", f"Validation scores by α: {audit.primary.label}", note, rows, has_several_folds
    )


def make_trials_table(audit: IndexedAudit) -> ReportTable:
    rows = []
    for trial in map(dict, to_rows(audit.tables["trials"])):
        fold_name, score, best = (trial.pop(key) for key in ("part", "validation", "best"))
        row: dict[str, Cell] = {"Part": fold_name} if len(audit.selected_runs) > 1 else {}
        row["Configuration"] = trial.pop("configuration") + " (best)" * best
        row |= {setting: str(value) for setting, value in trial.items()}
        rows.append(row | {audit.primary.label: Number(audit.primary.format_level(score))})
    note = "Means over seeds and policies. Each configuration's best point stands for it elsewhere."
    return ReportTable("trials", "Validation scores of each point of the sweep", note, rows, True)


def make_gains_table(audit: IndexedAudit) -> ReportTable:
    gains, baseline = get_gains(audit), "training on reference views only"
    if any(row["baseline"] == ORIGINAL for row in gains):
        baseline = "the original checkpoint or, from scratch, reference training"
    return _make_difference_table("gains", f"Against {baseline}: {audit.primary.label}", gains)


def make_comparisons_table(audit: IndexedAudit) -> ReportTable:
    rows = to_rows(audit.tables["comparisons"])
    return _make_difference_table("comparisons", "Every pair of configurations", rows)


def _make_difference_table(name: str, title: str, differences: Sequence[Row]) -> ReportTable:
    rows: list[dict[str, Cell]] = [
        {
            "Configuration": row["configuration"],
            "Against": row["baseline"],
            "Selector": row["selector"],
            "Metric": scale.label,
            "In its": QUANTITIES[row["quantity"]],
            "Difference (95% CI)": make_difference_cell(scale, row),
            "CI over seeds": Number(scale.format_interval(row["seed_low"], row["seed_high"])),
        }
        for row in differences
        for scale in [Scale.from_name(row["metric"])]
    ]
    note = (
        "Paired by seed and by patient. A difference is significant only if its intervals over "
        "patients and over seeds both exclude zero."
    )
    return ReportTable(name, title, note, rows, folded=True)
