"""Writing a report's page, figures, tables and maps to a directory."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from bagshift.core.atomic_io import write_text
from bagshift.data.csv_files import write_csv
from bagshift.report.audit_index import IndexedAudit
from bagshift.report.explorer import SlideExplorer
from bagshift.report.latex import render_latex
from bagshift.report.maps import (
    WindowLegend,
    get_fragile_slides,
    make_blind_spot_plot,
    make_file_stems,
    rank_scanned_slides,
    render_geojson,
)
from bagshift.report.page import render_page
from bagshift.report.plots import Plot, export_plots
from bagshift.report.sections import Section
from bagshift.report.summary import ReportSummary
from bagshift.report.views import describe_mapped_model

PNG_FIGURE = "response"
"""The one figure that is also saved as a PNG, for READMEs and slides."""


def write_report(
    summary: ReportSummary, report_sections: Sequence[Section], directory: Path, files: list[str]
) -> None:
    """Write the page, figures and tables to `directory`. The page also links to `files` there."""
    svgs, block_files = _write_blocks(report_sections, directory, summary.simulated)
    page = render_page(summary, report_sections, svgs, [*files, *block_files])
    write_text(directory / "report.html", page)


def _write_blocks(
    report_sections: Sequence[Section], directory: Path, simulated: bool
) -> tuple[dict[str, bytes], list[str]]:
    """Write figures/ and tables/. Return each figure's SVG, and the files' relative paths."""
    files = []

    def add_file(file: str) -> Path:
        files.append(file)
        (directory / file).parent.mkdir(exist_ok=True)
        return directory / file

    def write_frame(name: str, frame: pd.DataFrame) -> None:
        # A CSV has no caption, so a column marks simulated data.
        frame = frame.assign(Data="simulated") if simulated else frame
        write_csv(frame, add_file(f"tables/{name}.csv"))

    blocks = [block for section in report_sections for block in section.blocks]
    plots = [block for block in blocks if isinstance(block, Plot)]
    requests = [(plot, ["svg", "pdf", *["png"] * (plot.name == PNG_FIGURE)]) for plot in plots]
    requests += [(narrow, ["svg"]) for plot in plots if (narrow := plot.narrow)]
    names = (plot.name for plot, _ in requests)
    images = dict(zip(names, export_plots(requests, simulated), strict=True))
    for block in blocks:
        if isinstance(block, Plot):
            for suffix, content in images[block.name].items():
                add_file(f"figures/{block.name}.{suffix}").write_bytes(content)
        elif isinstance(block, SlideExplorer):
            write_frame("fragile-slides", block.frame)
        else:
            write_frame(block.name, block.frame)
            write_text(add_file(f"tables/{block.name}.tex"), render_latex(block, simulated))
    return {name: by_format["svg"] for name, by_format in images.items()}, files


def write_maps(audit: IndexedAudit, directory: Path) -> Iterator[str]:
    """Write the blind-spot maps as GeoJSON and PNG, and yield their paths in `directory`."""
    if "blind_spots" not in audit.tables:
        return
    (directory / "maps").mkdir(exist_ok=True)
    slides, size = rank_scanned_slides(audit).to_dict("index"), audit.scan_size
    stems, legend = make_file_stems(slides), WindowLegend.from_audit(audit)
    for slide_id, anchors in audit.tables["blind_spots"].groupby("slide_id"):
        if slides[slide_id]["in_pixels"]:
            text = render_geojson(anchors, size, slides[slide_id]["exact"], audit.simulated, legend)
            (directory / (file := f"maps/{stems[slide_id]}.geojson")).write_bytes(text.encode())
            yield file
    fragile_slides, model = get_fragile_slides(audit), describe_mapped_model(audit)
    requests = [
        (make_blind_spot_plot([slide], size, model, legend), ["png"])
        for slide in fragile_slides.values()
    ]
    for slide_id, image in zip(
        fragile_slides, export_plots(requests, audit.simulated), strict=True
    ):
        (directory / (file := f"maps/{stems[slide_id]}.png")).write_bytes(image["png"])
        yield file
