"""The page in headless Chromium."""

import io
import shutil
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlparse

import factories
import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageColor
from report.factories import (
    FAST_SETTINGS,
    MARKUP_CLASSES,
    MARKUP_IDS,
    make_audit,
    make_markup_audit,
    make_mislabelled_audit,
)

import bagshift
from bagshift.analyses.slide_maps import build_slide_map
from bagshift.report import explorer as explorer_data
from bagshift.report.audit_index import IndexedAudit
from bagshift.report.maps import WindowLegend, make_file_stems, rank_scanned_slides
from bagshift.report.page import copy_page, render_page
from bagshift.report.plots import get_colour
from bagshift.report.sections import Section
from bagshift.report.sections.slides import build_explorer
from bagshift.report.summary import ReportSummary

pytestmark = pytest.mark.slow

OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
READ_PIXELS_SCRIPT = """points => {
    const map = document.getElementById("map"), pen = map.getContext("2d");
    const { data } = pen.getImageData(0, 0, map.width, map.height);
    const at = ([x, y]) => 4 * (Math.floor(y * map.height) * map.width + Math.floor(x * map.width));
    return points.map(at).map(start => [...data.slice(start, start + 3)]);
}"""


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        pytest.skip("Chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=executable, args=OFFLINE_FLAGS)


@contextmanager
def open_page(browser, path, width=1280, **options):
    """Yield the page, then assert that it raised no error and requested no other resource."""
    page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **options)
    errors, requests = [], []
    for event in ("pageerror", "dialog"):
        page.on(event, lambda event_data: errors.append(event_data))
    page.on("console", lambda message: message.type == "error" and errors.append(message))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    yield page
    page.close()
    assert errors == []
    assert [url for url in requests if not url.startswith("blob:")] == [path.as_uri()]


def write_explorer_page(audit, directory, slides=None):
    outline = [Section("slides", "Slides", [], [slides or build_explorer(audit)], folded=False)]
    (directory / "report.html").write_text(
        render_page(ReportSummary.from_audit(audit), outline, {}), "utf-8"
    )
    return directory / "report.html"


def read_column(page, index):
    return page.locator(f"#slide-table td:nth-child({index})").all_text_contents()


def select_slide(page, slide_id):
    page.locator("#slide-table tbody tr").nth(read_column(page, 1).index(slide_id)).click()
    page.wait_for_function(
        "id => document.getElementById('chosen').textContent === id", arg=slide_id
    )


def read_colours(page, coords):
    """Return the map's colour near each patch's corner, which dots and outlines do not cover."""
    start = coords.min(axis=0)
    points = (coords - start + 50) / (coords.max(axis=0) - start + 256)
    return [tuple(pixel) for pixel in page.evaluate(READ_PIXELS_SCRIPT, points.tolist())]


@pytest.mark.parametrize(("width", "theme"), [(1280, "light"), (390, "dark")])
def test_page_is_self_contained_and_escapes_text(browser, report_directory, width, theme):
    with open_page(browser, report_directory / "report.html", width, color_scheme=theme) as page:
        assert page.locator(".answer").bounding_box()["y"] < 300
        page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
        assert sorted(read_column(page, 1)) == sorted(MARKUP_IDS)
        assert set(read_column(page, 3)) == set(MARKUP_CLASSES)
        assert "By <i>/site" in page.locator("#groups").text_content()
        select_slide(page, MARKUP_IDS[0])
        assert MARKUP_CLASSES[0] in page.text_content("#facts")
        assert page.locator("img").count() == len(list(report_directory.glob("figures/*.svg")))
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        for selector in ("#figure-response img", "#table-gates td:text-is('inconclusive')"):
            box = page.locator(selector).first.bounding_box()
            assert box["x"] + box["width"] <= width
        assert page.locator("#figure-confusion img").bounding_box()["width"] > 650
        background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (background == "rgb(255, 255, 255)") == (theme == "light")


def test_mobile_layout_has_a_menu_and_print_shows_every_table(browser, report_directory):
    with open_page(browser, report_directory / "report.html", 390) as page:
        assert not page.is_visible("#table-settings")
        page.click("#menu")
        page.click("nav >> text=Methods")
        assert 0 <= page.locator("#provenance").bounding_box()["y"] < 800
        assert not page.is_visible("#contents")
        page.evaluate("dispatchEvent(new Event('beforeprint'))")
        page.emulate_media(media="print")
        assert all(table.is_visible() for table in page.locator("table").all())


def test_links_resolve_in_the_original_and_the_copied_page(browser, report_directory, tmp_path):
    copy_page(report_directory / "report.html", tmp_path / "report.html")
    files = {path for path in report_directory.rglob("[!.]*.*") if path.name != "report.html"}
    names = make_file_stems(MARKUP_IDS)
    for path in (report_directory / "report.html", tmp_path / "report.html"):
        with open_page(browser, path) as page:
            select_slide(page, slide_id := MARKUP_IDS[3])
            links = page.evaluate("[...document.querySelectorAll('a.file')].map(link => link.href)")
            assert {Path(unquote(urlparse(link).path)) for link in links} == files
            assert links[0].endswith(f"/maps/{names[slide_id]}.geojson")


def test_section_links_work_in_a_sandboxed_frame_like_mlflows(browser, report_directory, tmp_path):
    (host := tmp_path / "host.html").write_text('<iframe sandbox="allow-scripts" width="1250">')
    show = """text => { document.querySelector("iframe").src =
        URL.createObjectURL(new Blob([text], { type: "text/html" })); }"""
    with open_page(browser, host) as page:
        page.evaluate(show, (report_directory / "report.html").read_text("utf-8"))
        frame = page.frame_locator("iframe")
        frame.locator("#layers button").first.wait_for(state="attached")
        frame.locator("nav >> text=Worst cases").dispatch_event("click")
        assert (
            abs(frame.locator("#scan").evaluate("s => s.open && s.getBoundingClientRect().y - 8"))
            < 3
        )


def test_table_is_ranked_by_scan_and_maps_colour_by_correctness(browser, tmp_path):
    audit = IndexedAudit(make_mislabelled_audit())
    colours = {words: colour for colour, words in WindowLegend.from_audit(audit).entries}
    meanings = {
        (False, True): "Keeps the decision",
        (True, False): "Changes it, and is wrong",
        (False, False): "Wrong, as the whole slide is",
        (True, True): "Right, unlike the whole slide",
    }
    with open_page(browser, write_explorer_page(audit, tmp_path)) as page:
        assert read_column(page, 1) == list(rank_scanned_slides(audit).index)
        for slide_id, anchors in audit.tables["blind_spots"].groupby("slide_id"):
            select_slide(page, slide_id)
            keys = zip(anchors.flipped, anchors.margin > 0, strict=True)
            expected = [ImageColor.getrgb(colours[meanings[key]]) for key in keys]
            assert read_colours(page, anchors[["x", "y"]].to_numpy()) == expected
        assert "Right, unlike the whole slide" in page.text_content("#key")


def test_a_map_shows_footprints_attention_and_lesions_over_the_thumbnail(browser, tmp_path):
    result, bag = make_audit(slides=4), factories.make_cohort(4)["s001"]
    Image.new("RGB", (50, 50), (200, 100, 150)).save(image := io.BytesIO(), "JPEG")
    rows = np.arange(len(bag))
    row = build_slide_map(bag, {"window(8)": rows[:8]}, (rows, rows * 1.0), rows[-3:])
    maps = pd.DataFrame([row, row | {"slide_id": "s002", "thumbnail": image.getvalue()}])
    audit = IndexedAudit(replace(result, tables=result.tables | {"slide_maps": maps}))
    with open_page(browser, write_explorer_page(audit, tmp_path)) as page:
        select_slide(page, "s001")
        assert "Annotated tumour" in page.text_content("#key")
        page.click("#layers >> text=window(8)")
        taken = [
            entry == ImageColor.getrgb(get_colour("window(8)"))
            for entry in read_colours(page, bag.coords)
        ]
        assert taken == list(rows < 8)
        page.click("#layers >> text=Attention")
        lightness = np.sum(read_colours(page, bag.coords), axis=1)
        assert (np.diff(lightness) <= 0).all()
        assert len(set(lightness)) == 7
        select_slide(page, "s002")
        page.click("#layers >> text=Tissue")
        assert read_colours(page, bag.coords)[0] == pytest.approx((200, 100, 150), abs=4)
        select_slide(page, "s003")
        assert page.is_visible("#no-map")


def test_size_limit_keeps_the_most_fragile_maps(monkeypatch):
    monkeypatch.setattr(explorer_data, "MAX_MAP_BYTES", 500)
    maps = build_explorer(IndexedAudit(make_markup_audit())).data()["maps"]
    assert [bool(entry) for entry in maps] == [True, True, False, False, False, False]


def test_large_table_sorts_filters_searches_and_paginates(browser, tmp_path):
    audit = IndexedAudit(make_audit())
    slides = build_explorer(audit)
    frame = slides.frame.sample(10_000, replace=True, random_state=0).assign(
        Slide=[f"slide {index}" for index in range(10_000)],
        Patches=np.random.default_rng(0).permutation(10_000),
        site=["<b>north", "south"] * 5000,
    )
    path = write_explorer_page(audit, tmp_path, replace(slides, frame=frame, filters=["site"]))
    patches = list(frame).index("Patches") + 1

    with open_page(browser, path) as page:
        page.click("#slide-table th >> text=Patches")
        assert read_column(page, patches)[:2] == ["9,999", "9,998"]
        page.click("#slide-table th >> text=Patches")
        page.click("#next")
        assert read_column(page, patches)[:2] == ["10", "11"]
        page.click("#slide-table th >> text=Slide")
        page.fill("#search", "SLIDE 999")
        assert read_column(page, 1) == ["slide 999", *(f"slide 999{digit}" for digit in range(9))]
        page.select_option("select", "<b>north")
        assert read_column(page, 1) == [f"slide 999{digit}" for digit in range(0, 10, 2)]
        page.fill("#search", "nobody")
        assert page.text_content("#range") == "No match"
        assert not page.is_visible("#map")
        assert page.text_content("#sort-order").startswith("Sorted by Slide, ascending.")


def test_filters_apply_after_going_back_and_all_columns_fit(browser, tmp_path):
    bags = [
        factories.make_focal_bag(f"TCGA-E2-A1{index:02d}-01Z-00-DX1", index % 2, index)
        for index in range(12)
    ]
    cohort = bagshift.Cohort.of(bags, [0, 1] * 6)
    columns = {"histology": ["ductal", "ductal", "lobular"] * 4, "er_status": ["positive", ""] * 6}
    cohort = replace(cohort, table=cohort.table.assign(**columns))
    result = bagshift.audit(factories.make_detector(), cohort, by=list(columns), **FAST_SETTINGS)
    path = write_explorer_page(IndexedAudit(result), tmp_path)
    (tmp_path / "other.html").write_text("<link rel='icon' href='data:,'>")
    page = browser.new_page(viewport={"width": 1280, "height": 800}, offline=True)
    page.goto(path.as_uri())
    assert page.locator("#slide-table").evaluate("t => t.offsetWidth <= t.parentNode.offsetWidth")
    assert read_column(page, 2) == [str(rank) for rank in range(1, 11)]
    page.select_option("select[aria-label=histology]", "lobular")
    expected = read_column(page, 1)
    page.goto((tmp_path / "other.html").as_uri())
    page.go_back()
    page.wait_for_function("document.getElementById('range').textContent === '1–4 of 4'")
    assert page.input_value("select[aria-label=histology]") == "lobular"
    assert read_column(page, 1) == expected
