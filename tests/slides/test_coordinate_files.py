"""`coords`, against each tool's way of reading patches, in OpenSlide and Pillow."""

import h5py
import numpy as np
import pytest
from openslide import OpenSlide
from PIL import Image
from slides.factories import (
    assert_same_features,
    compute_reference_features,
    render_texture,
    write_slide,
)

from bagshift import InputError, read_bag
from bagshift.slides.extraction import extract
from bagshift.slides.tiled import Extractor

COORDS = [[512, 512], [0, 0], [1100, 900], [0, 512], [384, 0]]
"""Not in reading order, and one patch crosses the slide's edge."""
TRIDENT = {"patch_size": 128, "patch_size_level0": 256, "overlap": 32}
TRIDENT |= {"level0_magnification": 40, "target_magnification": 20}
CLAM = {"patch_size": 96, "patch_level": 1, "level_dim": (320, 256)}


@pytest.fixture
def slide_path(tmp_path):
    image = render_texture(1280, 1024)
    noise = (
        np.random.default_rng(0).integers(0, 40, (256, 320, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    )
    return write_slide(tmp_path / "slides/a.tiff", Image.fromarray(image - noise), None, (1, 4))


def write_coordinates(path, attributes, coords=COORDS):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_dataset("coords", data=coords).attrs.update(attributes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "attributes", "level", "side", "resized_side", "footprint", "tiling"),
    [
        (
            "a_patches.h5",
            TRIDENT,
            0,
            256,
            128,
            256,
            {"patch_px": 128, "target_mpp": 0.5, "overlap": 32},
        ),
        (
            "a_patches.h5",
            TRIDENT | {"target_magnification": 10, "patch_size_level0": 512},
            1,
            128,
            128,
            512,
            {"target_mpp": 1},
        ),
        ("a.h5", CLAM, 1, 96, 96, 384, {"patch_source": "clam"}),
    ],
)
def test_features_match_tool_in_file_order(
    slide_path, tmp_path, settings, name, attributes, level, side, resized_side, footprint, tiling
):
    write_coordinates(tmp_path / "run/patches" / name, attributes)
    settings = settings.model_copy(update={"coords": tmp_path / "run"})

    bag = read_bag(extract(slide_path, tmp_path / "bags", settings).features / "a.h5")

    with OpenSlide(slide_path) as slide:
        regions = [slide.read_region(corner, level, (side, side)) for corner in COORDS]
    images = [region.convert("RGB").resize((resized_side, resized_side)) for region in regions]
    assert_same_features(bag.features, compute_reference_features(settings.encoder, images))
    assert (bag.coords.tolist(), bag.footprint, bag.mpp) == (COORDS, footprint, None)
    assert tiling.items() <= bag.extraction.items()
    with Extractor.load(settings).open(slide_path) as slide:
        lazy_bag = slide.bag()
    assert (lazy_bag.extraction, lazy_bag.step) == (bag.extraction, bag.step)


def test_changed_coordinate_file_reencodes_slide(slide_path, tmp_path, settings):
    written = []
    for coords in (COORDS, COORDS, COORDS[::-1]):
        write_coordinates(tmp_path / "patches/a.h5", CLAM, coords)
        result = extract(slide_path, tmp_path / "bags", settings, coords=tmp_path / "patches")
        written.append(result.written)
    assert written == [["a"], [], ["a"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attributes", "coords", "cause"),
    [
        (None, None, "no coordinate file"),
        (TRIDENT, [], "lists no patches"),
        (TRIDENT, [[1280, 0]], "another slide"),
        (TRIDENT, [[0.5, 0]], "whole numbers"),
        (TRIDENT | {"level0_width": 999, "level0_height": 1024}, COORDS, "another slide"),
        (TRIDENT | {"patch_size": 224}, COORDS, "patch_px=224"),
        (TRIDENT | {"target_magnification": 0}, COORDS, "positive number"),
        (CLAM, COORDS, "patch_source=clam"),
        ({}, COORDS, "no patch size"),
    ],
)
def test_invalid_coordinate_file_fails_only_its_slide(
    slide_directory, tmp_path, settings, attributes, coords, cause
):
    write_coordinates(tmp_path / "patches/a_patches.h5", TRIDENT)
    if attributes is not None:
        write_coordinates(tmp_path / "patches/b_patches.h5", attributes, coords)
    result = extract(slide_directory, tmp_path / "bags", settings, coords=tmp_path / "patches")
    assert result.written == ["a"]
    assert cause in result.failed["b"]


def test_conflicting_patch_size_is_rejected(slide_path, tmp_path, settings):
    write_coordinates(tmp_path / "patches/a_patches.h5", TRIDENT)
    with pytest.raises(InputError, match="patch_px=512 does not apply"):
        extract(slide_path, tmp_path / "bags", settings, coords=tmp_path / "patches", patch_px=512)
