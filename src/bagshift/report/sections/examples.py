"""Example slides, selected by fixed rules."""

from typing import TYPE_CHECKING

from bagshift.report.audit_index import IndexedAudit, to_rows
from bagshift.report.formatting import format_percent
from bagshift.report.plots import Plot, add_panels, format_label
from bagshift.report.sections import Content, section
from bagshift.report.selectors import REFERENCE, get_family
from bagshift.report.tissue import compute_aspect_ratio, draw_view, get_example_patches
from bagshift.report.views import ViewTable, describe_first_seed

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@section("Examples", order=45)
def examples(audit: IndexedAudit) -> Content:
    if "examples" in audit.tables and (plot := make_examples_plot(audit)):
        yield "Single slides illustrate the effect. They do not estimate its size."
        yield plot


def make_examples_plot(audit: IndexedAudit) -> Plot | None:
    window = next(
        (selector for selector in audit.selectors if get_family(selector) == "window"), None
    )
    cases = [row for row in to_rows(audit.tables["examples"]) if row["role"] != "footprint"]
    if not cases or window is None:
        return None
    selectors = list(filter(None, [REFERENCE, audit.get_control(window), window]))
    aspect_ratios = [
        compute_aspect_ratio(get_example_patches(audit, case), case["side"]) for case in cases
    ]
    heights = [0.65 + 2.2 * min(aspect_ratio, 0.85) for aspect_ratio in aspect_ratios]
    labels = audit.tables["slides"].set_index("slide_id").get("label", {})

    def describe_prediction(selector: str, slide_id: str) -> str:
        view = ViewTable.from_first_seed(audit, selector, slide_id=slide_id, draw=0)
        title = format_label(selector)
        if audit.decisions:
            title += f": predicts {format_label(audit.decisions[view.decisions[0]], 14)}"
        if not audit.task.classes:
            return f"{title}\nvalue {view.values[0]:.4g}"
        probability = view.get_probabilities(view.expected_decisions)[0]
        return f"{title}\ntrue-class probability {format_percent(probability)}"

    def draw(figure: Figure) -> None:
        subfigures = figure.subfigures(len(cases), 1, height_ratios=heights, squeeze=False)[:, 0]
        for subfigure, case in zip(subfigures, cases, strict=True):
            slide_id = case["slide_id"]
            for axes, selector in zip(
                add_panels(subfigure, len(selectors), 3), selectors, strict=True
            ):
                draw_view(axes, audit, case, selector, pixels=360, tumour=True)
                axes.set_title(describe_prediction(selector, slide_id), size=7.5)
            heading = f"{case['role'].title()}: {format_label(slide_id, 44)}"
            if slide_id in labels:
                heading += f", labelled {format_label(str(labels[slide_id]), 24)}"
            subfigure.suptitle(heading, x=0.01, ha="left")

    rules = " ".join(f"{case['role'].title()}: {case['rule']}" for case in cases)
    caption = (
        f"Single cases for {describe_first_seed(audit)} and draw 0, chosen by fixed rules. {rules}"
    )
    if audit.tables["patches"]["tumour"].any():
        caption += " Annotated tumour is black where the view holds it, and pink where it does not."
    return Plot("examples", "Example cases", caption, 0.2 + sum(heights), draw)
