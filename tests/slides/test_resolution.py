import numpy as np
import pytest
from slides.factories import TISSUE_BOX, render_slide, write_slide

from bagshift import InputError, load_cohort
from bagshift.slides.extraction import extract
from bagshift.slides.resolution import read_mpp_table, resolve_mpp


@pytest.mark.parametrize(
    ("size", "unit", "tag_mpp"),
    [(0.25, "µm", None), (250, "nm", None), (0.00025, "mm", 353), (0.25, "µm", 1)],
)
def test_ome_physical_size_overrides_tag_and_mpp(tmp_path, settings, size, unit, tag_mpp):
    metadata = {f"PhysicalSize{axis}": size for axis in "XY"}
    metadata |= {f"PhysicalSize{axis}Unit": unit for axis in "XY"}
    image = render_slide((0, 0, 1024, 512))
    slide = write_slide(tmp_path / "a.ome.tiff", image, tag_mpp, metadata=metadata)
    bag = load_cohort(extract(slide, tmp_path / "bags", settings, mpp=0.5).features)["a"]
    assert (bag.mpp, bag.coords.tolist()) == (pytest.approx(0.25), [[0, 0], [512, 0]])


@pytest.mark.parametrize(
    ("tag", "objective", "default_mpp", "expected"),
    [
        (None, 40, 0.23, 0.23),
        (None, "unknown", 0.5, 0.5),
        (0.24, 20, 0.5, 0.24),
        (0.1, None, None, 0.1),
        (0.01, None, 0.5, 0.5),
        (353, 20, 0.5, 0.5),
        (8, None, 0.5, 8),
        (None, 40, 0.5, r"40×.*0\.25.*mpp=0\.5"),
        (None, 20, 0.25, r"20×.*0\.5.*mpp=0\.25"),
        (None, 40, None, r"no resolution.*40×"),
        (0.025, None, 0.25, r"0\.025.*mpp_table"),
    ],
)
def test_resolution_is_resolved_or_rejected(tag, objective, default_mpp, expected):
    tags = {"openslide.mpp-x": tag, "openslide.objective-power": objective}
    properties = {name: str(value) for name, value in tags.items() if value}
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            resolve_mpp(properties, (1, 1), default_mpp)
    else:
        assert resolve_mpp(properties, (1, 1), default_mpp) == expected


def test_table_overrides_tags_and_reencodes_only_changed_slides(
    slide_directory, output_directory, settings, tmp_path
):
    write_slide(slide_directory / "c.tiff", render_slide(TISSUE_BOX), mpp=0.05)
    write_slide(slide_directory / "d.tiff", render_slide(TISSUE_BOX), mpp=None)
    assert list(extract(slide_directory, output_directory, settings).failed) == ["c", "d"]
    (tmp_path / "mpp.csv").write_text("slide_id,mpp\na,\nb.tiff,0.4\nc,0.5\nd,0.45\n")

    result = extract(slide_directory, output_directory, settings, mpp_table=tmp_path / "mpp.csv")

    assert (result.skipped, result.written) == (["a"], ["b", "c", "d"])
    np.testing.assert_allclose(
        [bag.mpp for bag in load_cohort(result.features)], [0.5, 0.4, 0.5, 0.45]
    )


@pytest.mark.parametrize(
    "text",
    [
        "wsi,mpp\nscans/007.svs,0.25\nb.ome.tiff,.5\n",
        "Cohort\n\nSlide ID;MPP\n007;0,25\nb;0,5 µm\nc;NA\n",
    ],
)
def test_table_formats_give_same_resolutions(tmp_path, text):
    (tmp_path / "mpp.csv").write_text(text, encoding="utf-8")
    assert read_mpp_table(tmp_path / "mpp.csv", ["007", "b", "c"]) == {"007": 0.25, "b": 0.5}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("slide_id,scale\na,0.5", "needs the columns"),
        ("slide_id,mpp\n,0.5", "line 2.*no slide"),
        ("slide_id,mpp\na,40", "line 2.*'40'"),
        ("slide_id,mpp\na,20x", "line 2.*'20x'"),
        ("slide_id,mpp\na,0.5\na.svs,0.25", "line 3.*earlier row"),
    ],
)
def test_invalid_table_is_rejected(tmp_path, text, message):
    (tmp_path / "mpp.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_mpp_table(tmp_path / "mpp.csv", ["a"])


def test_unmatched_table_row_is_logged(tmp_path, caplog):
    (tmp_path / "mpp.csv").write_text("slide_id,mpp\n7,0.25")
    assert read_mpp_table(tmp_path / "mpp.csv", ["a7"]) == {}
    assert "'7', which match no slide" in caplog.text
