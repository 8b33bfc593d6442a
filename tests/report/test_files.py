"""The files and figures of a result, for typical and edge-case cohorts."""

import inspect
import io
import json
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import factories
import matplotlib as mpl
import numpy as np
import pytest
import shapely
from PIL import Image
from report.factories import (
    FAST_SETTINGS,
    MARKUP_IDS,
    make_audit,
    make_certifiable_model,
    make_lesion_audit,
    make_markup_audit,
    make_study_audit,
    render_result,
)

import bagshift
from bagshift import Bag, Cohort, InputError
from bagshift.report.audit_index import IndexedAudit
from bagshift.report.maps import make_file_stems, merge_patches
from bagshift.report.sections.classes import compute_confusion_matrix
from bagshift.report.sections.lesions import compute_retention_and_shift
from bagshift.report.sections.scan import warn_of_missing_geojson


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


@pytest.mark.slow
def test_reloaded_result_writes_identical_bytes_under_any_rcparams(report_directory, tmp_path):
    with mpl.rc_context({"font.size": 20, "text.usetex": True, "savefig.bbox": "tight"}):
        before = dict(mpl.rcParams.copy())
        bagshift.load_result(report_directory).save(tmp_path)
        assert dict(mpl.rcParams.copy()) == before
    assert read_files(tmp_path) == read_files(report_directory)


@pytest.mark.slow
def test_simulated_data_is_labelled_in_every_figure_table_and_map(report_directory):
    patterns = ["figures/*.svg", "tables/*.csv", "tables/*.tex", "maps/*.geojson", "report.html"]
    for pattern in patterns:
        texts = [path.read_text("utf-8").lower() for path in report_directory.glob(pattern)]
        assert texts
        assert all("simulated" in text for text in texts), pattern
    assert "simulated" in repr(make_markup_audit())
    assert "Simulated" in make_markup_audit()._repr_html_()
    assert make_audit().plot().get_suptitle() == ""


def test_figure_labels_stay_text(report_directory):
    def read_texts(name):
        return set(ElementTree.parse(report_directory / f"figures/{name}.svg").getroot().itertext())

    assert {"<b>$x^$", "@[U+764C][/red]"} <= read_texts("confusion")
    assert r"$\frac{a}$ & 50%_#" in read_texts("blind-spots")


def test_maps_cover_exactly_the_flipping_anchors_and_the_worst_window(report_directory):
    names = make_file_stems(MARKUP_IDS)
    assert len(list(report_directory.glob("maps/*.png"))) == 6
    for slide_id, anchors in make_markup_audit().tables["blind_spots"].groupby("slide_id"):
        features = json.loads((report_directory / f"maps/{names[slide_id]}.geojson").read_text())[
            "features"
        ]
        shapes = {
            feature["properties"]["classification"]["name"]: shapely.geometry.shape(
                feature["geometry"]
            )
            for feature in features
        }
        for kind, column in (("Blind spot", "flipped"), ("Worst window", "in_worst")):
            shape = shapes.get(kind, shapely.Polygon())
            inside = shapely.contains_xy(shape, anchors.x + 128, anchors.y + 128)
            assert inside.tolist() == anchors[column].tolist()
            assert shape.area == anchors[column].sum() * 256**2
    assert make_markup_audit().tables["blind_spots"].flipped.any()


def test_outlines_merge_overlapping_and_unaligned_patches():
    corners = np.random.default_rng(0).integers(0, 12, (60, 2)) * 7.0
    expected = shapely.union_all(shapely.box(*corners.T, *(corners + 10).T))
    assert merge_patches(corners, 10).equals(expected)


def test_file_names_are_safe_and_distinct():
    ids = [*MARKUP_IDS, "a/b", "a_b", "A_b", "..", "x" * 300, "x" * 301, "TCGA-01.2"]
    names = make_file_stems(ids)
    assert len({name.lower() for name in names.values()}) == len(ids)
    assert names["TCGA-01.2"] == "TCGA-01.2"
    for name in names.values():
        assert not {"/", "\\", "<"} & set(name)
        assert not name.startswith(".")
        assert len(name) < 128
        assert name.lower() != "con"


def test_scan_result_plots_and_saves_geojson(tmp_path):
    scan = bagshift.scan(
        make_certifiable_model(), bag := factories.make_focal_bag("a", 1, 0), size=8
    )
    assert f"{scan.flip_probability:.1%} of 60 windows flip" in scan.plot().axes[0].get_title()
    scan.save_geojson(tmp_path / "a.geojson")
    worst = json.loads((tmp_path / "a.geojson").read_text())["features"][-1]["geometry"]
    assert shapely.geometry.shape(worst).equals(merge_patches(bag.coords[scan.worst_rows], 256))


@pytest.mark.slow
def test_slides_without_pixel_coordinates_are_reported(tmp_path):
    bag = factories.make_grid_bag("microns", unit="um")
    with pytest.raises(InputError, match="microns"):
        bagshift.scan(factories.make_model(), bag, size=8).save_geojson(tmp_path / "a.geojson")
    result = bagshift.audit(
        factories.make_model(), Cohort.of([bag]), [], scan={"size": 8}, **FAST_SETTINGS
    )
    result.save(tmp_path)
    assert [path.name for path in (tmp_path / "maps").iterdir()] == ["microns.png"]
    assert (
        "No GeoJSON is written for 1 slide ('microns')"
        in warn_of_missing_geojson(IndexedAudit(result))[0]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("labels", "coords", "expected"),
    [
        ([0, 1], True, "With only 2 patients"),
        ([1, 1], True, "AUROC is undefined, since only one class is present"),
        (None, True, "There are no labels"),
        ([0, 1], False, "no coordinates"),
    ],
)
def test_edge_case_cohorts_render_with_a_caveat(labels, coords, expected):
    bags = [factories.make_focal_bag(name, 1, index, 150) for index, name in enumerate("ab")]
    bags = bags if coords else [Bag(bag.id, bag.features) for bag in bags]
    cohort = Cohort.of(bags, labels, classes=labels and [0, 1])
    figures, page = render_result(
        bagshift.audit(factories.make_detector(), cohort, **FAST_SETTINGS)
    )
    assert expected in page
    assert bool(figures["response"].axes[0].images) == coords


@pytest.mark.slow
def test_studies_curves_and_grades_get_their_figures():
    assert {"alpha", "configurations"} <= set(render_result(make_study_audit())[0])
    families = ["union(window(8), {})", "mean(window(8), {})", "components({})"]
    selectors = [family.format(count) for family in families for count in (1, 2, 3)]
    result = make_audit("window(8)", *selectors, slides=9, classes=3)
    figures, _ = render_result(result)
    assert {"aggregation", "components", "footprints", "grade-shift", "examples"} <= set(figures)
    gaps = result.contrasts.query("metric == 'qwk' and baseline.str.startswith('mean(window')")
    assert figures["aggregation"].axes[1].lines[0].get_ydata() == pytest.approx(gaps.estimate * 100)


@pytest.mark.slow
def test_the_response_figure_shows_the_contrasts():
    result = make_audit()
    row = result.contrasts.query("selector == 'window(8)' and metric == 'auroc'").iloc[0]
    _, bar, point, *_ = result.plot().axes[-1].lines
    drawn = [*bar.get_xdata(), *point.get_xdata()]
    assert drawn == pytest.approx([100 * row.low, 100 * row.high, 100 * row.estimate])
    recall = np.diag(compute_confusion_matrix(IndexedAudit(result), "window(8)")).mean()
    level = result.metrics.set_index(["selector", "metric"])["mean"]
    assert recall == pytest.approx(level["window(8)", "balanced_accuracy"])
    assert result.plot()._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(InputError, match="confusion"):
        result.plot("confusoin")


@pytest.mark.slow
def test_the_retention_scatter_holds_the_views_that_its_table_counts(tmp_path):
    result = make_lesion_audit(tmp_path)
    figures, page = render_result(result)
    assert {"retention", "retention-shift"} <= set(figures)
    assert "Sensitivity by stage" in page
    retained, _ = compute_retention_and_shift(IndexedAudit(result), "window(8)")
    row = result.tables["retention"].query("stage == 'all' and selector == 'window(8)'").iloc[0]
    assert [(retained > 0).mean(), retained.mean()] == pytest.approx(
        [row.retention, row.share_retained]
    )


def test_footprints_lie_over_the_thumbnail_in_slide_pixels():
    result, image = make_audit(), io.BytesIO()
    Image.new("RGB", (40, 30), "pink").save(image, "JPEG")
    examples = result.tables["examples"].assign(width=4000.0, height=3000.0)
    thumbnails = dict.fromkeys(examples.slide_id, image.getvalue())
    result = replace(result, tables=result.tables | {"examples": examples}, thumbnails=thumbnails)
    thumbnail, patches = result.plot().axes[1].images
    slide_patches = result.tables["patches"].query(f"slide_id == '{examples.slide_id[0]}'")
    edges = [
        slide_patches.x.min(),
        slide_patches.x.max() + 256,
        slide_patches.y.max() + 256,
        slide_patches.y.min(),
    ]
    assert list(patches.get_extent()) == edges
    assert list(thumbnail.get_extent()) == pytest.approx(edges, abs=100)  # One of its pixels.
    assert (patches.get_array()[..., 3] > 0).sum() == 8 * 4**2


@pytest.mark.slow
def test_reading_a_result_imports_no_plotting_and_no_selectors_code(report_directory, tmp_path):
    (tmp_path / "trap.py").write_text("raise SystemExit('imported')")
    script = f"""
import sys
from bagshift.report.console import format_summary
from bagshift.report.results import AuditResult
result = AuditResult.read({str(report_directory)!r})
for name, table in result.tables.items():
    if not name.startswith("scan"):
        new = {{"window(8)": "custom(trap:pick)"}}
        result.tables[name] = table.replace(new).rename(columns=new)
print(format_summary(result), repr(result))
assert not {{"matplotlib", "jinja2"}} & set(sys.modules)
result.plot(), result._repr_html_()
assert "matplotlib.pyplot" not in sys.modules
"""
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
    assert b"custom(trap:pick)" in process.stdout


def test_public_methods_have_signatures_and_internal_ones_are_unlisted():
    audit = make_audit()
    scan = bagshift.scan(make_certifiable_model(), factories.make_focal_bag("a", 1, 0), size=8)
    for result in (audit, bagshift.compare(audit, audit), scan):
        names = {name for name in dir(result) if not name.startswith("_")}
        assert "plot" in names
        assert not names & {"like", "of", "sections", "summarize", "write", "write_tables"}
        for name in names:
            if callable(getattr(type(result), name, None)):
                assert "self" not in inspect.signature(getattr(result, name)).parameters
