"""The fewest patches that stay within a tolerance."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from bagshift.report.audit_index import IndexedAudit, filter_rows, to_rows
from bagshift.report.formatting import Row, Scale, capitalize_first, format_percent, join_words
from bagshift.report.plots import (
    TEXT_COLOUR,
    Plot,
    draw_band,
    format_label,
    get_colour,
    set_count_axis,
)
from bagshift.report.sections import ANSWER, Content, Headline, headline, section
from bagshift.report.selectors import get_family
from bagshift.report.tables import BLANK, CHANGE, Cell, Number, ReportTable
from bagshift.report.views import describe_first_seed
from bagshift.results.verdict import STATUSES, Verdict

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FAMILIES = {"budget": "random budget", "window": "window", "union": "union of windows"}


def is_plan(audit: IndexedAudit) -> bool:
    """Return whether `audit` is the result of `bagshift.plan`, and not a study that has a plan."""
    return "plan" in audit.tables and audit.metadata.study is None


@headline(order=5)
def state_fewest_patches(audit: IndexedAudit) -> Iterator[Headline]:
    if not is_plan(audit):
        return
    tolerance = audit.primary.format_magnitude(audit.tables["plan"]["tolerance"].iloc[0], 2)
    best, slides = find_best_choice(audit), f"{audit.bag_noun}s"
    text = f"No smaller number is confirmed to stay within the tolerance of {tolerance}."
    if best and best.passed:
        text = (
            f"{capitalize_first(audit.describe(best.selector, with_size=True))}. That is the "
            f"smallest choice that the test {slides} confirm to stay within the tolerance of "
            f"{tolerance}."
        )
    elif best and best.verdict == "inconclusive":
        text = (
            f"Possibly {audit.describe(best.selector, with_size=True)}. That stays within the "
            f"tolerance of {tolerance} on the validation {slides}, but the test {slides} are "
            "inconclusive."
        )
    yield Headline(ANSWER, text)


@section("Budget plan", order=25)
def plan(audit: IndexedAudit) -> Content:
    if "plan" in audit.tables:
        yield from describe_choices(audit)
        yield from (make_plan_plot(audit), make_plan_table(audit), make_grid_table(audit))


def describe_full_cost(audit: IndexedAudit) -> str:
    """Describe the cost that `work_saved` is a fraction of."""
    cap = audit.settings.cap
    if not cap:
        return f"the work of encoding whole {audit.bag_noun}s"
    return f"the work of encoding the reference view (at most {cap:,} {audit.patch_noun})"


def describe_evaluated_model(audit: IndexedAudit) -> str:
    """Describe the model whose predictions the plan is based on."""
    if audit.candidates:
        return f"the candidate ({audit.candidates[0]}) alone"
    return "the weakest seed at each value" if len(audit.seeds) > 1 else describe_first_seed(audit)


def get_family_name(family: str) -> str:
    return FAMILIES.get(family, family)


def read_test_verdict(row: Row) -> Verdict:
    """Return the verdict in the `test_` columns of a row of the plan, with its deciding metric."""
    record = {key.removeprefix("test_"): row[key] for key in row if key.startswith("test_")}
    choice = {"selector": row["selector"], "tolerance": row["tolerance"]}
    return Verdict.model_validate(record | choice | {"metrics": [record | {"patients": None}]})


def find_best_choice(audit: IndexedAudit) -> Verdict | None:
    """Return the choice with the best verdict that saves most, unless something excludes it."""
    rows = [
        row
        for row in to_rows(audit.tables["plan"])
        if row["selector"]
        and not (is_control_better(audit, row["selector"]) or is_barred(audit, row["selector"]))
    ]
    rows.sort(key=lambda row: (-STATUSES.index(row["test_verdict"]), -row["work_saved"]))
    return read_test_verdict(rows[0]) if rows else None


def is_control_better(audit: IndexedAudit, selector: str) -> bool:
    """Return whether the control is significantly better on a criterion, on test or validation."""
    [grid_row] = to_rows(filter_rows(audit.tables["plan_curve"], selector=selector))
    control = audit.get_control(selector)
    return bool(
        grid_row.get("control_is_better")
        or (control and audit.deployed.find_losses(selector, control))
    )


def is_barred(audit: IndexedAudit, selector: str) -> bool:
    """Return whether a gate did not pass `selector`, or failed a larger selector of its kind."""
    patch_counts = {name: row["mean_patches"] for name, row in audit.selectors.items()}
    return any(
        verdict.selector == selector
        or (
            verdict.verdict == "failed"
            and get_family(verdict.selector) in ("budget", get_family(selector))
            and patch_counts[verdict.selector] >= patch_counts[selector]
        )
        for verdict in audit.verdicts
        if not verdict.passed
    )


def get_validation_scale(audit: IndexedAudit, selector: str) -> Scale:
    """Return the criterion whose validation change the plan gives for `selector`."""
    [name] = filter_rows(audit.tables["plan_curve"], selector=selector)["metric"]
    return Scale.from_name(name)


def describe_choices(audit: IndexedAudit) -> Iterator[str]:
    rows, slides = to_rows(audit.tables["plan"]), f"{audit.bag_noun}s"
    # A curve without bounds is from a release that chose by the primary metric alone.
    criteria = audit.criteria if "bound" in audit.tables["plan_curve"] else [audit.primary]
    yield (
        f"The plan looks for the fewest {audit.patch_noun} that lose no more than "
        f"{audit.primary.format_magnitude(rows[0]['tolerance'], 2)} in "
        f"{join_words((scale.noun for scale in criteria), 'or')}, for "
        f"{describe_evaluated_model(audit)}."
    )
    if unqualified := [get_family_name(row["family"]) for row in rows if not row["selector"]]:
        yield (
            f"No {join_words(unqualified, 'or')} on the grid qualifies on the validation {slides}."
        )
    for row in (row for row in rows if row["selector"]):
        verdict = read_test_verdict(row)
        scale = Scale.from_name(verdict.metric)
        caveat = ", though they are too few to pass it" * (row["verdict"] != "passed")
        outcome = {"passed": "confirm it", "failed": "do not confirm it"}.get(
            verdict.verdict, f"are inconclusive ({verdict.reason})"
        )
        yield (
            f"{row['selector']} stays within that on the validation {slides}, where it saves "
            f"{format_percent(row['work_saved'])} of {describe_full_cost(audit)}{caveat}. The "
            f"test {slides} {outcome}: {scale.noun} changes by "
            f"{scale.describe_estimate(dict(verdict))}."
        )


def make_plan_plot(audit: IndexedAudit) -> Plot:
    curve = audit.tables["plan_curve"]
    scale = Scale.from_name(curve["metric"].iloc[0])
    if curve["metric"].nunique() > 1:
        # Rows hold different metrics, so each is signed such that a loss is negative.
        scale = Scale("", "The worst criterion", in_points=True)
        signs = [-Scale.from_name(name).to_loss(1) for name in curve["metric"]]
        curve = curve.assign(**{key: curve[key] * signs for key in ("estimate", "low", "high")})
    grids = list(curve.groupby("family", sort=False))

    def draw(figure: Figure) -> None:
        panels = figure.subplots(1, len(grids), sharey=True, squeeze=False)[0]
        for axes, (name, grid) in zip(panels, grids, strict=True):
            rows = grid.set_index("value").to_dict("index")
            draw_band(axes, scale, rows, get_colour(grid["selector"].iloc[0]))
            allowed = scale.to_loss(grid["tolerance"].iloc[0]) * scale.factor
            axes.axhline(allowed, color=TEXT_COLOUR, lw=0.8, ls="--")
            [chosen] = filter_rows(audit.tables["plan"], family=name)["selector"]
            chosen_row = filter_rows(grid, selector=chosen)
            style = {"ms": 10, "mfc": "none", "mec": TEXT_COLOUR}
            axes.plot(chosen_row["value"], chosen_row["estimate"] * scale.factor, "o", **style)
            outcome = format_label(chosen) or "none qualifies"
            axes.set_title(f"{get_family_name(name).capitalize()}\n{outcome}")
            set_count_axis(axes, rows, "Windows" if name == "union" else audit.patch_noun.title())
            axes.tick_params(axis="x", labelsize=7)
        panels[0].set_ylabel(f"{scale.change_label}\non validation {audit.bag_noun}s")

    caption = (
        f"Each value's worst criterion on validation {audit.bag_noun}s, for "
        f"{describe_evaluated_model(audit)}, with 95% CIs shaded. The dashed line is the "
        "tolerance, and a ring marks a choice."
    )
    return Plot("plan", f"How few {audit.patch_noun} are enough", caption, 2.8, draw)


def make_plan_table(audit: IndexedAudit) -> ReportTable:
    columns = "Family", "Choice", "Split", "Verdict", "Metric", CHANGE, "Work saved"
    cells: list[list[Cell]] = []
    for row in to_rows(audit.tables["plan"]):
        family, selector = get_family_name(row["family"]), row["selector"]
        if not selector:
            cells.append([family, "none qualifies", "validation", "", "", BLANK, BLANK])
            continue
        test, saving = read_test_verdict(row), Number(format_percent(row["work_saved"]))
        for split, scale, result in (
            ("validation", get_validation_scale(audit, selector), row),
            ("test", Scale.from_name(test.metric), dict(test)),
        ):
            change = Number(scale.format_estimate(result))
            cells.append([family, selector, split, result["verdict"], scale.label, change, saving])
            saving = BLANK
    rows = [dict(zip(columns, row_cells, strict=True)) for row_cells in cells]
    note = (
        f"Changes for {describe_evaluated_model(audit)}, each in the metric beside it, which "
        "decided its verdict. A choice is the smallest grid value from which all larger ones "
        f"stay within the tolerance on validation {audit.bag_noun}s. The test never revises "
        f"it. Work saved is a fraction of {describe_full_cost(audit)}."
    )
    return ReportTable("plan", "The budget plan", note, rows)


def make_grid_table(audit: IndexedAudit) -> ReportTable:
    rows: list[dict[str, Cell]] = [
        {
            "Selector": row["selector"],
            "Work saved": Number(format_percent(row["work_saved"])),
            "Metric": scale.label,
            CHANGE: Number(scale.format_estimate(row)),
            "Bound": Number(scale.format_change(row.get("bound", row["low"]))),
            "Verdict": ": ".join(filter(None, [row["verdict"], row["reason"]])),
        }
        for row in to_rows(audit.tables["plan_curve"])
        for scale in [Scale.from_name(row["metric"])]
    ]
    note = (
        f"Each value's worst criterion, for {describe_evaluated_model(audit)}. A value passes if "
        "every criterion's bound is within the tolerance. If none of a family does, the "
        f"intervals decide. Work saved is a fraction of {describe_full_cost(audit)}."
    )
    title = f"The plan's grid on validation {audit.bag_noun}s"
    return ReportTable("plan-grid", title, note, rows, folded=True)
