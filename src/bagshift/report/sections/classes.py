"""Which decisions change, and in which direction."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bagshift.report.audit_index import IndexedAudit, filter_rows
from bagshift.report.formatting import Scale, format_whole_percent
from bagshift.report.plots import (
    GREY,
    MARKERS,
    TEXT_COLOUR,
    Plot,
    add_panels,
    format_label,
    get_colour,
)
from bagshift.report.sections import SERIOUS, Content, Headline, headline, section
from bagshift.report.selectors import REFERENCE
from bagshift.report.views import ViewTable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_CLASSES = 12
MIN_SERIOUS_INCREASE = 0.02
"""The smallest increase in an error rate that the summary reports as serious."""


class ErrorRate(NamedTuple):
    """The rate of one kind of error on the reference view, and under a selector."""

    selector: str
    template: str
    """A description, with {} in place of the rate."""
    before: float
    after: float


@headline(order=40)
def state_most_serious_error(audit: IndexedAudit) -> Iterator[Headline]:
    """Report the largest increase in the most severe kind of error that increases."""
    deployed = audit.deployed
    if not deployed.decisions or deployed.is_single_slide or not deployed.restricted:
        return
    for rates in (
        compute_detection_errors(deployed)
        if deployed.task.has_positive_class and deployed.has_true_decisions
        else compute_error_rates(deployed)
    ):
        rising = [error for error in rates if error.after - error.before >= MIN_SERIOUS_INCREASE]
        if error := max(rising, key=lambda rate: rate.after - rate.before, default=None):
            description = error.template.replace("{}", format_whole_percent(error.after), 1)
            baseline = (
                f", against {format_whole_percent(error.before)} with "
                f"{deployed.describe(REFERENCE)}"
            )
            text = (
                f"With {deployed.describe(error.selector)}, "
                f"{description}{baseline * deployed.has_true_decisions}."
            )
            yield Headline(SERIOUS, text)
            return


@section(lambda audit: "Grades" if audit.decision_noun == "grade" else "Classes", order=35)
def classes(audit: IndexedAudit) -> Content:
    if audit.has_true_decisions:
        yield "Confusion matrices under each selector."
    yield make_grade_shift_plot(audit)
    yield make_confusion_plot(audit)


def compute_detection_errors(audit: IndexedAudit) -> Iterator[list[ErrorRate]]:
    """Yield the false-negative rates, then the false-positive rates."""
    unit, names = audit.level_noun, audit.decisions[:: 1 if audit.task.positive else -1]
    for metric, (true, other) in (("sensitivity", names[::-1]), ("specificity", names)):
        template = f"{metric} falls: {{}} of the {unit}s that are “{true}” are predicted “{other}”"
        rates = {
            selector: 1 - audit.get_level(selector, Scale.from_name(metric))["mean"]
            for selector in audit.main_selectors
        }
        yield [
            ErrorRate(selector, template, rates[REFERENCE], rates[selector])
            for selector in audit.deployable
        ]


def compute_error_rates(audit: IndexedAudit) -> Iterator[list[ErrorRate]]:
    """Yield each kind of error by severity. Without labels, an error is a flip."""
    matrices = {selector: count_confusions(audit, selector) for selector in audit.deployable}
    names, indices = [f"“{name}”" for name in audit.decisions], np.arange(len(audit.decisions))
    subject = (
        f"{{}} of the {audit.bag_noun}s "
        f"{'that are' if audit.has_true_decisions else 'otherwise predicted'}"
    )

    def compute_rates(template: str, sources: np.ndarray, outcomes: np.ndarray) -> list[ErrorRate]:
        return [
            ErrorRate(
                selector,
                template,
                *(counts[sources][:, outcomes].sum() / counts[sources].sum() for counts in pair),
            )
            for selector, pair in matrices.items()
            if pair[0][sources].any()
        ]

    if len(names) == 2:
        for index in (audit.task.positive, 1 - audit.task.positive):
            yield compute_rates(
                f"{subject} {names[index]} are predicted {names[1 - index]}",
                indices == index,
                indices != index,
            )
        return
    if audit.task.ordered:
        lowest = (
            f"{subject} above the lowest {audit.decision_noun} are given the lowest, {names[0]}"
        )
        yield compute_rates(lowest, indices > 0, indices == 0)
    class_errors = [
        (f"{subject} {names[index]} are assigned another class", indices == index)
        for index in indices
    ]
    yield [
        rate
        for template, class_mask in class_errors
        for rate in compute_rates(template, class_mask, ~class_mask)
    ]


def count_confusions(audit: IndexedAudit, selector: str) -> tuple[np.ndarray, np.ndarray]:
    """Return (label, decision) counts on the reference view, and under the selector.

    Without labels, the reference view's decision replaces the label.
    """
    views, size = ViewTable.from_selector(audit, selector), len(audit.decisions)

    def count_pairs(decisions: np.ndarray) -> np.ndarray:
        cells = views.expected_decisions * size + decisions
        return np.bincount(cells, minlength=size**2).reshape(size, size)

    return count_pairs(views.reference.decisions), count_pairs(views.decisions)


def compute_confusion_matrix(audit: IndexedAudit, selector: str) -> np.ndarray:
    """Return the (true, predicted) matrix, normalized by row. NaN for an absent class."""
    _, counts = count_confusions(audit, selector)
    totals = counts.sum(axis=1, keepdims=True)
    return counts / np.where(totals, totals, np.nan)


def make_grade_shift_plot(audit: IndexedAudit) -> Plot | None:
    if (
        "grade_shift" not in audit.result.metrics["metric"].array
        or not audit.has_true_decisions
        or not audit.restricted
    ):
        return None
    conditions = {"column": "label", "metric": "grade_shift", "baseline": REFERENCE}
    table = filter_rows(audit.tables["breakdown_contrasts"], **conditions)
    selectors = audit.select_largest_changes(len(MARKERS))
    grades = [name for name in audit.decisions if name in set(table["value"])]

    def draw(axes: Axes) -> None:
        axes.axhline(0, color=GREY, lw=0.6)
        for index, selector in enumerate(selectors):
            shifts = filter_rows(table, selector=selector).set_index("value").reindex(grades)
            x = np.arange(len(grades)) + 0.11 * (index - (len(selectors) - 1) / 2)
            axes.vlines(x, shifts["low"], shifts["high"], color=get_colour(selector))
            axes.plot(
                x,
                shifts["estimate"],
                MARKERS[index],
                color=get_colour(selector),
                label=format_label(selector, 20),
            )
        axes.set_xticks(range(len(grades)), [format_label(name, 12, 2) for name in grades])
        axes.set(xlabel="True grade", ylabel="Shift in expected grade")
        axes.legend(fontsize="small", ncols=2)

    caption = f"The change from the reference view. {audit.describe_intervals('Bars')}"
    return Plot.from_panel("grade-shift", "Shift in the expected grade", caption, 2.9, draw)


def make_confusion_plot(audit: IndexedAudit) -> Plot | None:
    if not audit.has_true_decisions:
        return None
    classes = audit.decisions
    names = [format_label(name, 16) for name in classes]
    selectors = [REFERENCE, *audit.select_largest_changes(5 if len(classes) <= MAX_CLASSES else 1)]
    is_narrow = len(classes) == 2 and max(map(len, selectors)) <= 14
    columns = len(selectors) if is_narrow or len(selectors) < 5 else 3
    rotates_labels = sum(map(len, names)) * columns > 70
    row_count = -(-len(selectors) // columns)

    def draw(figure: Figure) -> None:
        from matplotlib.colors import LinearSegmentedColormap

        for index, axes in enumerate(add_panels(figure, len(selectors), columns)):
            selector = selectors[index]
            matrix = compute_confusion_matrix(audit, selector)
            colormap = LinearSegmentedColormap.from_list("", ["#f7f8f9", get_colour(selector)])
            axes.imshow(matrix, cmap=colormap, vmin=0, vmax=1.5, interpolation="none")
            if len(classes) <= MAX_CLASSES:
                for true, predicted in np.argwhere(matrix > 0.005).tolist():
                    text = f"{matrix[true, predicted] * 100:.0f}"
                    style: dict[str, Any] = {"size": 7, "color": TEXT_COLOUR, "in_layout": False}
                    axes.text(predicted, true, text, ha="center", va="center", **style)
            is_left, is_bottom = index % columns == 0, index + columns >= len(selectors)
            axes.set_yticks(range(len(names) * is_left), names * is_left)
            axes.set_xticks(
                range(len(names) * is_bottom), names * is_bottom, rotation=90 * rotates_labels
            )
            axes.set_title(format_label(selector, 84 // columns, 2), size=7.5)
            axes.tick_params(length=0, labelsize=7)
            axes.spines[:].set_visible(False)
        figure.supxlabel("Predicted", size=8)
        figure.supylabel("True", size=8)

    caption = (
        f"Percentages of each true class's {audit.bag_noun}s, of those that the selector applies "
        "to, pooled over seeds and draws. Darker is more, and zeros are left blank."
    )
    side = min(6.2 / columns, 0.75 + 0.15 * len(classes))
    height = 0.75 + row_count * (0.3 + side) + 0.06 * max(map(len, names)) * rotates_labels
    return Plot("confusion", "Confusion matrices", caption, height, draw)
