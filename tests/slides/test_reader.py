"""The reader's pixels against OpenSlide's."""

import numpy as np
import pytest
import tifffile
from openslide import OpenSlide
from PIL import Image
from slides.factories import render_texture, write_slide

from bagshift.core.errors import InputError
from bagshift.slides.reader import PatchSpec, open_slide
from bagshift.slides.sources import BagSource


def render_noise(width=800, height=640):
    noise = np.random.default_rng(0).integers(0, 20, (height, width, 3), np.uint8)
    return Image.fromarray(np.asarray(render_texture(width, height)) - noise)


def open_path(path):
    return open_slide(BagSource("a", path, (path,)))


def compare_with_openslide(path, monkeypatch, level=0, stride=1):
    """Assert equal pixels for random patches. Return the fraction that bypassed OpenSlide."""
    with OpenSlide(path) as handle, open_path(path) as reader:
        limit = np.subtract(handle.dimensions, 90 * handle.level_downsamples[level]) // stride
        coords = (np.random.default_rng(0).integers(0, limit + 1, (24, 2)) * stride).tolist()
        coords.append([side - 8 for side in handle.dimensions])
        expected = [handle.read_region(corner, level, (90, 90)).convert("RGB") for corner in coords]
        calls, read_region = [], OpenSlide.read_region
        monkeypatch.setattr(OpenSlide, "read_region", lambda *a: calls.append(a) or read_region(*a))
        actual = list(reader.read_patches(coords, PatchSpec(level, 90, white_background=False)))
    np.testing.assert_array_equal(actual, expected)
    return 1 - (len(calls) - 1) / 24


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "zlib", "predictor": True},
        {"compression": "lzw"},
        {"compression": "jpeg"},
        {"compression": "jpeg", "subsampling": (2, 1)},
        {"compression": "jpeg", "compressionargs": {"outcolorspace": "rgb"}},
        {"compression": "jpeg", "tile": (48, 112)},
    ],
    ids=str,
)
@pytest.mark.parametrize("level", [0, 1])
def test_direct_decoding_matches_openslide(tmp_path, monkeypatch, options, level):
    path = write_slide(tmp_path / "a.tiff", render_noise(), levels=(1, 2), **options)
    assert compare_with_openslide(path, monkeypatch, level, stride=2) == 1


@pytest.mark.parametrize("width", [800, 801])
def test_fractional_positions_match_openslide(tmp_path, monkeypatch, width):
    path = write_slide(tmp_path / "a.tiff", render_noise(width), levels=(1, 2))
    assert compare_with_openslide(path, monkeypatch, level=1) < 0.5


def test_missing_tiles_match_openslide(tmp_path, monkeypatch):
    tile = np.asarray(render_noise(160, 160))
    tiles = (None if index % 7 == 3 else tile for index in range(20))
    options = {"shape": (640, 800, 3), "dtype": "u1", "tile": (160, 160), "compression": "zlib"}
    tifffile.imwrite(tmp_path / "a.tiff", tiles, **options)
    assert 0 < compare_with_openslide(tmp_path / "a.tiff", monkeypatch) < 1


@pytest.mark.parametrize(
    "name", ["cmu-1-small-region.svs", "no-resolution.svs", "panda-biopsy.tiff"]
)
@pytest.mark.slow
def test_real_slides_match_openslide(public_data, monkeypatch, name):
    path = public_data / "slides" / name
    assert compare_with_openslide(path, monkeypatch) == 1
    with OpenSlide(path) as handle, open_path(path) as reader:
        side = min(handle.dimensions)
        [actual] = reader.read_patches([(0, 0)], PatchSpec(0, side))
        assert np.array_equal(actual, handle.read_region((0, 0), 0, (side, side)).convert("RGB"))


def test_damaged_jpeg_tile_raises_error(tmp_path):
    path = write_slide(tmp_path / "a.tiff", render_noise(), compression="jpeg")
    with tifffile.TiffFile(path) as tiff:
        offsets, byte_counts = tiff.pages.first.dataoffsets, tiff.pages.first.databytecounts
    index = int(np.argmin(byte_counts))
    with path.open("r+b") as file:
        file.seek(offsets[index] + byte_counts[index] // 2)
        file.write(bytes(byte_counts[index] // 2))
    with pytest.raises(InputError, match="OpenSlide cannot read"), open_path(path) as reader:
        list(reader.read_patches([(index % 5 * 160, index // 5 * 160)], PatchSpec(0, 90)))


def test_thumbnail_uses_ome_pyramid(tmp_path):
    image = render_texture(4403, 700)
    with tifffile.TiffWriter(tmp_path / "a.ome.tiff") as writer:
        writer.write(np.asarray(image), tile=(128, 128), subifds=1)
        # An inverted level shows which one was read.
        writer.write(255 - np.asarray(image.reduce(4)), tile=(128, 128), subfiletype=1)
    with open_path(tmp_path / "a.ome.tiff") as reader:
        from_level_0, from_pyramid = (
            np.asarray(reader.read_thumbnail(8, flag), int) for flag in (False, True)
        )
    assert np.abs(255 - from_pyramid - from_level_0).max() < 8
