"""A comparison's summary, tables and figures."""

from collections.abc import Sequence
from itertools import cycle, product
from typing import TYPE_CHECKING

from bagshift.core.errors import format_count
from bagshift.report.audit_index import to_rows
from bagshift.report.comparison_headlines import build_comparison_headlines
from bagshift.report.comparison_index import IndexedComparison
from bagshift.report.formatting import (
    Row,
    Scale,
    capitalize_first,
    format_p_value,
    is_missing,
    join_words,
)
from bagshift.report.plots import (
    LINE_STYLES,
    MODEL_COLOURS,
    Plot,
    draw_size_curve,
    format_label,
    format_size_axes,
    make_forest_plot,
)
from bagshift.report.sections import Content, Section
from bagshift.report.selectors import find_size_series
from bagshift.report.summary import ReportSummary
from bagshift.report.tables import QUANTITIES, Cell, Number, ReportTable, make_change_cell

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_INTERVAL_COLUMNS = 5
"""A table of scores with more columns than this has no room for their intervals."""


def summarize_comparison(comparison: IndexedComparison) -> ReportSummary:
    metadata = comparison.result.metadata
    scale = comparison.scale
    baseline, *models = comparison.models
    rows: list[dict[str, Cell]] = []
    for selector in comparison.main_selectors:
        row: dict[str, Cell] = {"Selector": selector}
        for model in comparison.models:
            row[model] = _make_score_cell(comparison, model, selector, with_interval=False)
        if len(models) == 1:
            difference = comparison.get_difference(models[0], selector)
            row["Difference (95% CI)"] = make_change_cell(scale, difference, brief=True)
        rows.append(row)
    note = f"{scale.label}. {_describe_asterisk(comparison)}"
    return ReportSummary(
        "Comparison",
        "Which model is better under each selector?",
        (
            f"{join_words(models)} against {baseline}. {comparison.legend}The same "
            f"{format_count(metadata.slide_count, 'slide')} from "
            f"{format_count(metadata.patient_count, 'patient')}."
        ),
        metadata.simulated,
        list(build_comparison_headlines(comparison)),
        ReportTable("summary", "At a glance", note, rows),
        [capitalize_first(comparison.describe(selector)) for selector in comparison.main_selectors],
        [
            comparison.get_difference(models[0], selector) if len(models) == 1 else None
            for selector in comparison.main_selectors
        ],
        metadata.notes,
        comparison.selectors,
    )


def build_comparison_section(comparison: IndexedComparison) -> Section:
    def generate_content() -> Content:
        yield (
            "All models were given the same views of the same slides. A model may lose less only "
            "because it had less to lose, so choose by the score."
        )
        yield from (make_models_table(comparison), make_difference_plot(comparison))
        yield from (make_size_plot(comparison), make_differences_table(comparison))
        rows = _tabulate_differences(to_rows(comparison.differences), "Metric", "Quantity")
        note = f"{_describe_tests(comparison)} Each metric and quantity is adjusted separately."
        yield ReportTable("comparison", "Differences in every metric", note, rows, folded=True)

    return Section.from_content("comparison", "Scores and differences", generate_content(), False)


def make_models_table(comparison: IndexedComparison) -> ReportTable:
    """Return the scores of models by selectors, transposed if that saves many columns."""
    models, selectors = comparison.models, comparison.main_selectors
    is_transposed = len(selectors) > max(len(models), MAX_INTERVAL_COLUMNS)
    with_interval = len(models if is_transposed else selectors) <= MAX_INTERVAL_COLUMNS
    rows: dict[str, dict[str, Cell]] = {}
    for model, selector in product(models, selectors):
        row, column = (selector, model) if is_transposed else (model, selector)
        cells = rows.setdefault(row, {"Selector" if is_transposed else "Model": row})
        cells[column] = _make_score_cell(comparison, model, selector, with_interval)
    has_intervals = with_interval and not is_missing(
        comparison.get_level(models[0], selectors[0])["low"]
    )
    note = comparison.legend + "With 95% CIs over patients. " * has_intervals
    note += _describe_asterisk(comparison)
    title = f"{comparison.scale.label} by model and selector"
    return ReportTable("models", title, note, list(rows.values()))


def make_differences_table(comparison: IndexedComparison) -> ReportTable:
    title = f"Differences from {comparison.models[0]}: {comparison.scale.label}"
    rows = _tabulate_differences(_list_main_differences(comparison))
    return ReportTable("differences", title, _describe_tests(comparison), rows)


def make_difference_plot(comparison: IndexedComparison) -> Plot:
    scale, (baseline, *models) = comparison.scale, comparison.models
    colours = _get_model_colours(comparison)
    rows = [
        (format_label(row["selector"]) * (model == models[0]), colours[model], row)
        for row in _list_main_differences(comparison)
        for model in [row["configuration"]]
    ]
    subject = format_label(models[0]) if len(models) == 1 else "Model"
    x_label = f"{subject} − {format_label(baseline)},\nin {scale.noun}{' (pp)' * scale.in_points}"
    legend = {format_label(model): colours[model] for model in models if len(models) > 1}
    caption = comparison.legend + "A point is filled if the difference is significant."
    if any(not is_missing(row["low"]) for *_, row in rows):
        caption += " Bars are 95% CIs, which are not adjusted."
    title = "The difference under each selector"
    dividers = range(len(models), len(rows), len(models)) if legend else ()
    return make_forest_plot("comparison", title, caption, scale, rows, x_label, legend, dividers)


def make_size_plot(comparison: IndexedComparison) -> Plot | None:
    series = find_size_series(comparison.selected_selectors or comparison.selectors)
    if not series or "mean_patches" not in comparison.result.tables["configurations"]:
        return None
    scale, colours = comparison.scale, _get_model_colours(comparison)

    def draw(axes: Axes) -> None:
        for model, colour in colours.items():
            axes.plot([], [], color=colour, label=format_label(model))
        for (name, selectors), dashes in zip(series.items(), cycle(LINE_STYLES)):
            axes.plot([], [], color="black", ls=dashes, label=format_label(name))
            for model, colour in colours.items():
                levels = [comparison.get_level(model, selector) for selector in selectors]
                draw_size_curve(axes, scale, levels, colour, ls=dashes)
        format_size_axes(axes, scale, "patches")

    caption = comparison.legend + "A line is one model under one family of selectors."
    caption += " Bands are 95% CIs." * _has_p_values(comparison)
    return Plot.from_panel("sizes", f"{scale.title} against the patch count", caption, 3.2, draw)


def _get_model_colours(comparison: IndexedComparison) -> dict[str, str]:
    return dict(zip(comparison.models, cycle(MODEL_COLOURS)))


def _make_score_cell(
    comparison: IndexedComparison, model: str, selector: str, with_interval: bool
) -> Number:
    scale, level = comparison.scale, comparison.get_level(model, selector)
    mean, low, high = (
        scale.format_level(level[key], brief=True) for key in ("mean", "low", "high")
    )
    interval = f" ({low} to {high})" * (with_interval and not is_missing(level["low"]))
    is_baseline = model == comparison.models[0]
    is_different = not is_baseline and comparison.get_difference(model, selector)["significant"]
    return Number(mean + "*" * is_different + interval)  # In a paper, bold would mean the best.


def _list_main_differences(comparison: IndexedComparison) -> list[Row]:
    pairs = product(comparison.main_selectors, comparison.models[1:])
    return [comparison.get_difference(model, selector) for selector, model in pairs]


def _tabulate_differences(differences: Sequence[Row], *key_columns: str) -> list[dict[str, Cell]]:
    """Return table rows that start with `key_columns`, and have no column that is all empty."""
    rows: list[dict[str, Cell]] = []
    for row in differences:
        scale = Scale.from_name(row["metric"])
        keys = {"Metric": scale.label, "Quantity": QUANTITIES[row["quantity"]]}
        rows.append(
            {
                "Selector": row["selector"],
                "Model": row["configuration"],
                **{column: keys[column] for column in key_columns},
                "Difference (95% CI)": make_change_cell(scale, row),
                "CI over seeds": Number(scale.format_interval(row["seed_low"], row["seed_high"])),
                "p": Number(format_p_value(row["p_value"])),
                "Adjusted p": Number(format_p_value(row["p_adjusted"])),
            }
        )
    columns = [column for column in rows[0] if any(str(row[column]) for row in rows)]
    return [{column: row[column] for column in columns} for row in rows]


def _has_p_values(comparison: IndexedComparison) -> bool:
    return bool(comparison.differences["p_value"].notna().any())


def _describe_adjustment(comparison: IndexedComparison) -> str:
    clause = (
        ", with Holm's adjustment over all models and "
        f"{format_count(len(comparison.selectors), 'selector')}"
    )
    return clause * _has_p_values(comparison)


def _describe_asterisk(comparison: IndexedComparison) -> str:
    return (
        f"* Differs from {comparison.models[0]} at the 5% level{_describe_adjustment(comparison)}."
    )


def _describe_tests(comparison: IndexedComparison) -> str:
    text = (
        f"{comparison.legend}Each model minus {comparison.models[0]}, paired by patient and draw."
    )
    if _has_p_values(comparison):
        text += f" The p-values are from the patient bootstrap{_describe_adjustment(comparison)}."
    if comparison.differences["seed_low"].notna().any():
        text += " A significant difference also needs its CI over seeds to exclude 0."
    return text
