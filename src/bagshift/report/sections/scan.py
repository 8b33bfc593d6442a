"""Worst cases: window scans, and certificates against any loss of patches."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bagshift.core.errors import format_count, format_names
from bagshift.report.audit_index import IndexedAudit, index_rows
from bagshift.report.formatting import format_percent, format_whole_percent, is_missing
from bagshift.report.maps import (
    MAX_FRAGILE_SLIDES,
    WindowLegend,
    get_fragile_slides,
    make_blind_spot_plot,
    rank_scanned_slides,
)
from bagshift.report.plots import BLUE, Plot
from bagshift.report.sections import Content, Headline, headline, section
from bagshift.report.selectors import REFERENCE
from bagshift.report.tables import ReportTable, make_paired_rows
from bagshift.report.views import describe_mapped_model

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@headline(order=50)
def state_worst_case(audit: IndexedAudit) -> Iterator[Headline]:
    if "scan" in audit.tables:
        yield Headline(
            "Every window",
            describe_windows(
                audit, "" if audit.deployed.selected_seed else describe_scanned_model(audit)
            ),
        )


@section("Worst cases", order=55)
def scan(audit: IndexedAudit) -> Content:
    if "scan" not in audit.tables:
        return
    size, table = audit.scan_size, audit.tables["scan"]
    yield describe_windows(audit, describe_scanned_model(audit))
    yield from describe_worst_window(audit)
    yield from describe_cap_limit(audit)
    if not is_missing(retention := table["retention"].mean()):
        yield f"Where tumour is annotated, {format_percent(retention)} of windows hold any of it."
    yield from describe_certificates(audit)
    contents = [f"images of the most fragile slides, up to {MAX_FRAGILE_SLIDES}"]
    if geojson_count := int(rank_scanned_slides(audit)["in_pixels"].sum()):
        contents.insert(0, f"GeoJSON for QuPath for {format_count(geojson_count, 'slide')}")
    yield (
        f"For {describe_mapped_model(audit)}, the directory maps/ holds {', and '.join(contents)}."
    )
    yield from warn_of_missing_geojson(audit)
    slides = list(get_fragile_slides(audit).values())
    yield make_blind_spot_plot(
        slides, size, describe_mapped_model(audit), WindowLegend.from_audit(audit)
    )
    yield make_scan_table(audit)
    yield make_certified_plot(audit) if "certified" in audit.tables else None


def get_deployed_scan(audit: IndexedAudit) -> pd.DataFrame:
    """Return the scan of the deployment candidate, or of every seed if there is none."""
    table, seed = audit.tables["scan"], audit.deployed.selected_seed
    return audit.filter_seed(table, seed) if seed else table


def describe_scanned_model(audit: IndexedAudit) -> str:
    if audit.deployed.selected_seed:
        return ", for the candidate"
    return f", as a mean over {len(audit.seeds)} seeds" * (len(audit.seeds) > 1)


def describe_value_range(audit: IndexedAudit, low: str, high: str) -> str:
    """Describe one slide's range of values, or a cohort's median range."""
    table = get_deployed_scan(audit)
    if audit.is_single_slide:
        return f"from {table[low].mean():.3g} to {table[high].mean():.3g}"
    return f"over a range of {(table[high] - table[low]).median():.3g} on the median slide"


def describe_windows(audit: IndexedAudit, suffix: str) -> str:
    table, size = get_deployed_scan(audit), audit.scan_size
    flips, sampled = table["flip_probability"], "sampled " * (not table["exact"].all())
    subject = f"the {audit.decision_noun}"
    caveat = " Windows outside the sample may be worse." * bool(sampled)
    if not WindowLegend.from_audit(audit).has_decisions:
        windows = f"Over the {sampled}windows of {size} patches"
        value_range = describe_value_range(audit, "lowest", "highest")
        return f"{windows}, the prediction runs {value_range}{suffix}.{caveat}"
    if audit.is_single_slide:
        if (patches := audit.tables["slides"]["n_reference"].iloc[0]) <= size:
            return f"The slide has only {patches:,} patches, so a window of {size} holds them all."
        window_count = int(table["anchors"].iloc[0])
        windows = f"{window_count:,} {sampled}windows of {size} patches"
        changed = flips.mean() * window_count
        if not changed:
            return f"All {windows} keep {subject}.{caveat}"
        verb = "flips" if changed == 1 else "flip"
        return f"Of {windows}, {round(changed, 1):,g} {verb} {subject}{suffix}.{caveat}"
    if not flips.any():
        return f"Every {sampled}window of {size} patches keeps {subject}, on every slide.{caveat}"
    # A slide that several folds held out counts once.
    flipping_fraction, mean = (
        values.groupby(table["slide_id"]).mean().mean() for values in (flips > 0, flips)
    )
    return (
        f"{format_whole_percent(flipping_fraction)} of {audit.bag_noun}s have a {sampled}window "
        f"of {size} patches that flips {subject}. On the average {audit.bag_noun}, "
        f"{format_whole_percent(mean)} of windows do{suffix}.{caveat}"
    )


def describe_worst_window(audit: IndexedAudit) -> Iterator[str]:
    if audit.is_label_free or audit.is_single_slide:
        return
    changes = index_rows(audit.tables["scan_contrasts"], ["selector", "baseline", "metric"])
    row = changes[f"worst window({audit.scan_size})", REFERENCE, audit.main_metric.name]
    sampled = "sampled " * (not audit.tables["scan"]["exact"].all())
    seeds = ", over all seeds," * (len(audit.seeds) > 1)
    yield (
        f"Taking each slide's worst {sampled}window, selected post hoc{seeds or ','} changes "
        f"{audit.main_metric.noun} by {audit.main_metric.describe_with_caveat(row)}."
    )


def describe_cap_limit(audit: IndexedAudit) -> list[str]:
    return [
        f"Worst cases are among the {audit.settings.cap:,} reference patches. They do not cover "
        f"the other patches of the {format_count(capped, 'slide')} above that cap."
        for capped in filter(None, [audit.capped_slide_count])
    ]


def describe_certificates(audit: IndexedAudit) -> Iterator[str]:
    table, size = get_deployed_scan(audit), audit.scan_size
    if "min_value" in table:
        value_range = describe_value_range(audit, "min_value", "max_value")
        yield f"Over every choice of {size} patches, the prediction runs {value_range}."
    if "certified" not in audit.tables:
        return
    certified_fraction = float((table["min_margin"] > 0).mean())
    choice = f"every choice of {size} {'reference ' * bool(audit.capped_slide_count)}patches"
    outcome = "is correct" if audit.has_true_decisions else f"keeps the {audit.decision_noun}"
    if audit.is_single_slide:
        subjects = "The slide is not", "For some seeds the slide is", "The slide is"
    else:
        subjects = (
            "No slide is",
            f"{format_percent(certified_fraction)} of slides are",
            "Every slide is",
        )
    subject = subjects[(certified_fraction > 0) + (certified_fraction == 1)]
    names_model = 0 < certified_fraction < 1 or bool(audit.deployed.selected_seed)
    yield (
        f"{subject} certified against {choice}{describe_scanned_model(audit) * names_model}. "
        f"Certified means that the model provably {outcome} even on the worst choice."
    )
    if certified_fraction and (
        small_count := int((audit.tables["slides"]["n_reference"] <= size).sum())
    ):
        yield (
            f"That figure covers {format_count(small_count, 'slide')} too small to lose any patch."
        )
    deletions = table["deletions_to_flip"].astype(float).fillna(np.inf).to_numpy()
    median = np.quantile(deletions, 0.5, method="inverted_cdf")
    flip = f"can flip the {audit.decision_noun}"
    if not np.isfinite(median):
        yield f"{'No' if audit.is_single_slide else 'On most slides, no'} loss of patches {flip}."
    elif audit.is_single_slide:
        yield f"Losing {median:,.0f} of its patches {flip}, if they are the worst to lose."
    else:
        lost = "a single patch" if median == 1 else f"{median:,.0f} patches or fewer"
        yield f"On at least half of slides, losing {lost} {flip}."


def warn_of_missing_geojson(audit: IndexedAudit) -> list[str]:
    anchors = audit.tables.get("blind_spots")
    if anchors is None or not len(slides := anchors["slide_id"][anchors["unit"] != "px"].unique()):
        return []
    return [
        (
            f"No GeoJSON is written for {format_count(len(slides), 'slide')} "
            f"({format_names(slides, 3)}), whose patches cannot be placed in level-0 pixels."
        )
    ]


def make_scan_table(audit: IndexedAudit) -> ReportTable:
    table = audit.tables["scan_metrics"]
    rows = make_paired_rows(audit, "scan", audit.main_metric, list(table["selector"].unique()))
    legend = WindowLegend.from_audit(audit)
    among = "" if table["exact"].all() else " among a sample of windows"
    note = (
        f"{audit.level_note} Worst and best are each slide's windows that are furthest from, and "
        f"nearest to, {legend.target_name}. They are selected post hoc, so no selector "
        "could aim for them."
    )
    return ReportTable("scan", f"The worst and best window{among}", note, rows)


def make_certified_plot(audit: IndexedAudit) -> Plot:
    table = audit.tables["certified"]
    outcome = "classified correctly" if audit.has_true_decisions else "decided as before"

    def draw(axes: Axes) -> None:
        from matplotlib.ticker import ScalarFormatter

        lost = table["patches_lost"].to_numpy()
        # Extend the last step, which would otherwise have zero width.
        x, steps = np.r_[lost, 1.3 * lost[-1] + 1], table.iloc[[*range(len(table)), -1]]
        accuracy, sd = steps["accuracy"] * 100, steps["sd"].fillna(0) * 100
        axes.fill_between(
            x, accuracy - sd, accuracy + sd, step="post", color=BLUE, alpha=0.13, lw=0
        )
        axes.step(x, accuracy, where="post", color=BLUE)
        axes.set_xscale("symlog", linthresh=1, linscale=0.3)
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.set(xlim=(0, x[-1]), ylim=(0, 102), ylabel="Certified slides (%)")
        axes.set_xlabel("Patches lost, in the worst case")

    caption = f"The fraction of slides that are still {outcome}, whichever patches are lost."
    if len(audit.seeds) > 1:
        caption += " The line is the mean over seeds, and shading is ± SD."
    caption = " ".join([caption, *describe_cap_limit(audit)])
    return Plot.from_panel("certified", "Certified accuracy", caption, 2.6, draw)
