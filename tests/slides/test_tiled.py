import numpy as np
import pytest
from slides.factories import record_patch_reads, render_slide, update_settings, write_slide

from bagshift import InputError, read_bag
from bagshift.slides.extraction import extract
from bagshift.slides.settings import ExtractSettings
from bagshift.slides.tiled import Extractor


@pytest.fixture
def slide_file(tmp_path):
    image = render_slide((100, 100, 900, 600), (500, 700, 1200, 1000))
    return write_slide(tmp_path / "a.tiff", image, mpp=0.4862, levels=(1, 4))


def test_lazy_rows_match_extracted_rows_and_are_read_once(
    slide_file, output_directory, settings, monkeypatch
):
    settings = update_settings(settings, patch_px=96)
    whole = read_bag(extract(slide_file, output_directory, settings).features / "a.h5")
    read = record_patch_reads(monkeypatch)
    order = np.random.default_rng(0).permutation(len(whole))
    with Extractor.load(settings).open(slide_file) as slide:
        assert (slide.coords.tolist(), read) == (whole.coords.tolist(), [])
        for count in (1, 16, 23):
            rows = order[:count]
            np.testing.assert_allclose(slide.features(rows), whole.features[rows], atol=1e-5)
            assert sorted(read) == sorted(map(tuple, whole.coords[rows]))
        bag = slide.bag()
        assert slide.contours(order[:3]).size == slide.thumbnail.size
    np.testing.assert_allclose(bag.features, whole.features, atol=1e-5)
    for name in ("id", "step", "footprint", "mpp", "extent", "bounds_origin", "extraction"):
        assert getattr(bag, name) == getattr(whole, name), name


@pytest.mark.parametrize("rows", [[-1], [10_000], [0.5], [True], [[0]]])
def test_invalid_row_indices_are_rejected(slide_file, settings, rows):
    with (
        Extractor.load(settings).open(slide_file) as slide,
        pytest.raises(InputError, match="rows"),
    ):
        slide.features(rows)


def test_blank_slide_has_no_bag(tmp_path, settings):
    blank = write_slide(tmp_path / "a.tiff", render_slide())
    with Extractor.load(settings).open(blank) as slide, pytest.raises(InputError, match="No patch"):
        slide.bag()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"patch_px": 128, "margin_um": 0},
        {"input_px": 32, "crop_share": 0.9},
        {"mask_method": "otsu"},
        {"pooling": "layer3"},
    ],
)
def test_record_round_trips_through_settings(settings, changes):
    record = Extractor.load(update_settings(settings, **changes)).record
    assert Extractor.load(ExtractSettings.from_record(record, settings.encoder)).record == record
    assert (record["recipe"] == Extractor.load(settings).record["recipe"]) == (not changes)
