"""Shifts of predicted values and embeddings, in their own units."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from bagshift.report.audit_index import ABSOLUTE_SHIFT, IndexedAudit
from bagshift.report.formatting import Scale
from bagshift.report.plots import GREY, TEXT_COLOUR, Plot, format_label, get_colour
from bagshift.report.sections import SERIOUS, Content, Headline, headline, section
from bagshift.report.selectors import REFERENCE
from bagshift.report.tables import Cell, ReportTable, make_level_cell
from bagshift.report.views import ViewTable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PANELS, MAX_POINTS = 4, 3000
VALUE_METRICS = ("absolute_shift", "value_shift", "mae", "bias")
EMBEDDING_METRICS = ("embedding_distance", "neighbour_change", "self_lost")


@headline(order=41)
def state_largest_shifts(audit: IndexedAudit) -> Iterator[Headline]:
    """Report the 95th percentile of the shifts, unless a decision's headline precedes it."""
    deployed = audit.deployed
    if ABSOLUTE_SHIFT not in deployed.scales or deployed.is_single_slide or not deployed.restricted:
        return
    tails = {
        selector: np.quantile(
            np.abs(ViewTable.from_selector(deployed, selector).compute_shifts()), 0.95
        )
        for selector in deployed.deployable
    }
    worst = max(tails, key=lambda selector: tails[selector])
    if tails[worst]:
        cohort_sd = ViewTable.from_selector(deployed, REFERENCE).values.std()
        text = (
            f"With {deployed.describe(worst)}, the 95th percentile of the absolute shift is "
            f"{tails[worst]:.3g}. For scale, predictions differ between {deployed.bag_noun}s "
            f"with an SD of {cohort_sd:.3g}."
        )
        yield Headline(SERIOUS, text)


@section("Predicted values", order=33)
def values(audit: IndexedAudit) -> Content:
    if ABSOLUTE_SHIFT not in audit.scales or not audit.restricted:
        return
    worst = max(
        audit.restricted, key=lambda selector: audit.get_level(selector, ABSOLUTE_SHIFT)["mean"]
    )
    size, signed = (
        audit.get_change(worst, scale=Scale.from_name(name)) for name in VALUE_METRICS[:2]
    )
    yield (
        f"Under {worst} the prediction moves by "
        f"{ABSOLUTE_SHIFT.format_rounded(size['estimate'])} on average, in its own units. "
        f"Its signed shift is {ABSOLUTE_SHIFT.describe_with_caveat(signed)}."
    )
    yield make_values_plot(audit)
    yield make_shifts_table(
        audit, "values", "Shifts and errors, in the prediction's own units", VALUE_METRICS
    )


@section("Embeddings", order=33)
def embeddings(audit: IndexedAudit) -> Content:
    if audit.primary.name == EMBEDDING_METRICS[0]:
        yield (
            f"Each view's embedding is compared with those of all {audit.bag_noun}s' reference "
            "views. A cosine distance is 0 for the same direction, and 1 for an unrelated one."
        )
        yield make_shifts_table(audit, "embeddings", "Embedding drift", EMBEDDING_METRICS)


def make_shifts_table(
    audit: IndexedAudit, name: str, title: str, metrics: Sequence[str]
) -> ReportTable:
    scales = [scale for scale in map(Scale.from_name, metrics) if scale in audit.scales]
    rows: list[dict[str, Cell]] = [
        {"Selector": selector}
        | {
            metric.label: make_level_cell(metric, audit.get_level(selector, metric))
            for metric in scales
        }
        for selector in audit.main_selectors
    ]
    return ReportTable(name, title, audit.level_note, rows)


def make_values_plot(audit: IndexedAudit) -> Plot:
    deployed, selectors = audit.deployed, audit.select_largest_changes(MAX_PANELS)
    threshold = (
        audit.task.threshold if deployed.selected_seed or len(audit.metadata.models) == 1 else None
    )

    def draw(figure: Figure) -> None:
        panels = figure.subplots(1, len(selectors), sharex=True, sharey=True, squeeze=False)[0]
        for axes, selector in zip(panels, selectors, strict=True):
            views = ViewTable.from_selector(deployed, selector)
            after, before = views.values, views.reference.values
            sample = np.random.default_rng(0).permutation(len(after))[:MAX_POINTS]
            style = {"ms": 2.5, "mew": 0, "alpha": 0.4, "rasterized": True}
            axes.plot(before[sample], after[sample], "o", color=get_colour(selector), **style)
            axes.axline((before[0], before[0]), slope=1, color=TEXT_COLOUR, lw=0.6)
            for line in (axes.axhline, axes.axvline) if threshold is not None else ():
                line(threshold, color=GREY, lw=0.6, ls="--")
            axes.locator_params(axis="x", nbins=4)
            axes.set_title(format_label(selector, 24))
        panels[0].set_ylabel("Under the selector")
        figure.supxlabel("Prediction on the reference view", size=8)

    caption = (
        f"A dot is one view{', for the candidate' * bool(deployed.selected_seed)}, of at most "
        f"{MAX_POINTS:,}."
    )
    caption += " The solid line is the identity." + " The dashed lines are the threshold." * (
        threshold is not None
    )
    return Plot("values", "Each view against its reference view", caption, 2.6, draw)
