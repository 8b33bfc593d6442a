import h5py
import numpy as np
import pytest
from PIL import Image
from slides.factories import (
    TISSUE_BOX,
    TISSUE_COORDS,
    assert_same_features,
    compute_reference_features,
    read_dataset,
    render_slide,
    update_settings,
    write_slide,
)

from bagshift.data.loading import load_cohort
from bagshift.slides.extraction import extract


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mpp", "levels", "step", "level_downsample"),
    [
        (0.5, (1,), 256, 1),
        (0.4862, (1, 4), 263, 1),
        (0.25, (1, 2, 8), 512, 2),
        (0.25, (1, 4), 512, 1),
    ],
)
def test_features_match_reference_crops(
    tmp_path, output_directory, settings, mpp, levels, step, level_downsample
):
    image = render_slide((step, step, 4 * step, 3 * step), size=(4 * step + 96, 3 * step + 40))
    slide = write_slide(tmp_path / "TCGA-01.ab12.tiff", image, mpp, levels)

    result = extract(slide, output_directory, update_settings(settings, batch_size=4))

    coords = [[x * step, y * step] for y in (1, 2) for x in (1, 2, 3)]
    assert read_dataset(result, "TCGA-01.ab12", "coords").tolist() == coords
    crops = [image.crop((x, y, x + step, y + step)).reduce(level_downsample) for x, y in coords]
    assert_same_features(
        read_dataset(result, "TCGA-01.ab12"), compute_reference_features(settings.encoder, crops)
    )


@pytest.mark.slow
@pytest.mark.parametrize("mpp", [0.2431, 0.499, 128 / 256.5, 128 / 257.5, 0.6])
def test_trident_formula_reproduces_step(tmp_path, output_directory, settings, mpp):
    slide = write_slide(tmp_path / "a.tiff", render_slide((0, 0, 1280, 1024)), mpp)
    with h5py.File(extract(slide, output_directory, settings).features / "a.h5") as file:
        grid = dict(file["coords"].attrs)
        ratio = grid["level0_magnification"] / grid["target_magnification"]
        step = round(grid["patch_size"] * ratio) - round(grid["overlap"] * ratio)
        assert step == file["coords"][1, 0] - file["coords"][0, 0] == grid["patch_size_level0"]
        assert step * mpp == pytest.approx(128, abs=0.51 * mpp)
        assert grid["mpp"] == pytest.approx(mpp)
        assert (grid["encoder"], file.attrs["bagshift_extraction_format"]) == ("tiny", 1)
        assert (file["features"].dtype, file["features"].chunks) == (np.float32, None)


def test_output_directory_loads_as_cohort(slide_directory, output_directory, settings, tmp_path):
    result = extract(slide_directory, output_directory, settings)
    (tmp_path / "labels.csv").write_text("slide_id,label\na,0\nb,1\n")
    bag = load_cohort(output_directory, tmp_path / "labels.csv")["b"]
    assert np.array_equal(bag.features, read_dataset(result, "b"))
    assert (bag.coords.tolist(), bag.step, bag.mpp) == (TISSUE_COORDS, 256, 0.5)
    assert (tuple(bag.extent), bag.thumbnail) == (
        (1280, 1024),
        output_directory / "thumbnails" / "b.jpg",
    )


@pytest.mark.parametrize("levels", [(1,), (1, 4)])
def test_thumbnail_spans_exactly_level_0(tmp_path, output_directory, settings, levels):
    image = render_slide((1500, 900, 2504, 1404), size=(2504, 1404))
    extract(write_slide(tmp_path / "a.tiff", image, levels=levels), output_directory, settings)
    with (
        Image.open(output_directory / "thumbnails/a.jpg") as thumbnail,
        Image.open(output_directory / "contours/a.jpg") as contours,
    ):
        expected = np.asarray(image.resize(thumbnail.size, Image.Resampling.BOX), dtype=int)
        assert np.abs(thumbnail - expected).max() < 30
        assert np.abs(contours - expected).max() > 100


def test_transparent_regions_are_glass_in_the_mask_and_in_patches(
    tmp_path, output_directory, settings
):
    opaque = Image.new("L", (1280, 1024))
    opaque.paste(255, (256, 256, 700, 512))
    image = render_slide((0, 0, 1280, 1024))
    composited = Image.composite(image, Image.new("RGB", image.size, "white"), opaque)
    image.putalpha(opaque)

    result = extract(write_slide(tmp_path / "a.tiff", image), output_directory, settings)

    assert read_dataset(result, "a", "coords").tolist() == [[256, 256], [512, 256]]
    crops = [composited.crop((x, 256, x + 256, 512)) for x in (256, 512)]
    assert_same_features(
        read_dataset(result, "a"), compute_reference_features(settings.encoder, crops)
    )


def test_invalid_slides_fail_with_causes_and_others_finish(
    slide_directory, output_directory, settings
):
    tissue = render_slide(TISSUE_BOX)
    write_slide(slide_directory / "blank.tiff", render_slide())
    write_slide(slide_directory / "small.tiff", render_slide((0, 0, 99, 99), size=(99, 99)))
    write_slide(slide_directory / "unscaled.tiff", tissue, mpp=None)
    write_slide(slide_directory / "72dpi.tiff", tissue, mpp=25_400 / 72)
    write_slide(slide_directory / "coarse.tiff", tissue, mpp=2)
    write_slide(slide_directory / "oblong.tiff", tissue, mpp_y=0.25)
    (slide_directory / "text.svs").write_text("not a slide")
    (slide_directory / "dangling.svs").symlink_to(slide_directory / "gone")
    # Its small level is intact, so the damage is found only while features are written.
    corrupt = write_slide(
        slide_directory / "corrupt.tiff", tissue, levels=(1, 4), compression="zlib"
    )
    with corrupt.open("r+b") as file:
        file.seek(corrupt.stat().st_size // 2)
        file.write(bytes(20_000))

    result = extract(slide_directory, output_directory, settings)

    causes = {
        "blank": "No patch",
        "small": "No patch",
        "unscaled": "no resolution",
        "72dpi": "impossible",
    }
    causes |= {"coarse": "too coarse", "oblong": "square", "dangling": "Cannot read"}
    causes |= {"text": "OpenSlide cannot read", "corrupt": "OpenSlide cannot read"}
    assert result.failed.keys() == causes.keys()
    assert [name for name, cause in causes.items() if cause not in result.failed[name]] == []
    assert sorted(file.name for file in result.features.iterdir()) == ["a.h5", "b.h5"]
    assert (output_directory / "contours/blank.jpg").exists()
