"""Read and decode a slide's pixels, addressed in level-0 coordinates.

The pixels are always OpenSlide's. Where `TiffLevel` can decode identical ones, it does so faster.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from openslide import PROPERTY_NAME_VENDOR, OpenSlide, OpenSlideError
from PIL import Image

from bagshift.core.errors import InputError
from bagshift.slides.encoders import resize_pixels
from bagshift.slides.images import composite_on_white
from bagshift.slides.sources import BagSource
from bagshift.slides.tiff_tiles import Region, TiffLevel

THUMBNAIL_BLOCK_PX = 1024
LEVEL_TOLERANCE = 1.02
"""A level meant to have a downsample of 2 often has 2.0005, and should serve a request for 2."""
PLAIN_TIFF_VENDORS = ("aperio", "generic-tiff")
"""Formats whose levels are TIFF pages, without overlaps or offsets between their tiles."""

type ScopedMap = Callable[[Any, Any], AbstractContextManager[Iterator[Any]]]
"""A parallel `map` such as `EncoderPool.map`."""


@dataclass(frozen=True)
class PatchSpec:
    """How the pixels of a patch are read, given its top-left corner."""

    level: int
    side_px: int
    """In the pixels of `level`."""
    resized_px: int | None = None
    """The side after a bicubic resize that precedes the encoder's own, if there is one."""
    white_background: bool = True
    """Whether transparent pixels, such as those beyond the slide's edge, are white or black."""


class SlideReader:
    """An open slide, from `open_slide`. Several threads may read it at once.

    Attributes:
        size: the (width, height) of level 0.
        level_sizes: the (width, height) of each level.
        level_downsamples: the downsample of each level.
        properties: OpenSlide's metadata.
        bounds_origin: the level-0 corner of the scanned region, or (0, 0) if none is stated.
    """

    def __init__(self, path: Path, handle: OpenSlide) -> None:
        self._path, self._handle = path, handle
        self.size: tuple[int, int] = handle.dimensions
        self.level_sizes: Sequence[tuple[int, int]] = handle.level_dimensions
        self.level_downsamples: Sequence[float] = handle.level_downsamples
        self.properties: Mapping[str, str] = handle.properties
        left, top = (int(self.properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
        self.bounds_origin = left, top
        self._tiff_levels: dict[int, TiffLevel] = {}
        self._sub_levels: list[TiffLevel] = []
        if self.properties.get(PROPERTY_NAME_VENDOR) in PLAIN_TIFF_VENDORS:
            # OpenSlide alone reads a file that tifffile cannot parse, whatever error that raises.
            with suppress(Exception), tifffile.TiffFile(path) as tiff:
                self._find_tiff_levels(tiff)

    def select_level(self, downsample: float) -> int:
        """Return the coarsest level that has the detail for `downsample`."""
        return self._handle.get_best_level_for_downsample(downsample * LEVEL_TOLERANCE)

    def read_patches(
        self, coords: Sequence[Sequence[int]], spec: PatchSpec
    ) -> Iterator[np.ndarray]:
        """Yield the (side, side, 3) uint8 patch at each level-0 top-left (x, y) in `coords`."""
        size = spec.side_px, spec.side_px
        for pixels in self._read_regions(coords, spec.level, size, spec.white_background):
            if spec.resized_px in (None, spec.side_px):
                yield pixels
            else:
                yield resize_pixels(pixels, spec.resized_px, Image.Resampling.BICUBIC)

    def read_thumbnail(
        self, downsample: float, use_sub_levels: bool = True, map_blocks: ScopedMap | None = None
    ) -> Image.Image:
        """Return the whole of level 0, reduced by `downsample` with a box filter.

        It is read in blocks, to bound the memory for a slide that has no small level.

        Args:
            downsample: at least 1.
            use_sub_levels: whether to use an OME-TIFF's pyramid, which OpenSlide does not see.
            map_blocks: reads the blocks in parallel.
        """
        width, height = (max(1, round(side / downsample)) for side in self.size)
        scale_x, scale_y = self.size[0] / width, self.size[1] / height
        level = self.select_level(downsample)
        level_downsample, sub_level = self.level_downsamples[level], None
        for candidate in self._sub_levels if use_sub_levels else ():
            candidate_downsample = self.size[0] / candidate.size[0]
            if level_downsample < candidate_downsample <= downsample * LEVEL_TOLERANCE:
                level_downsample, sub_level = candidate_downsample, candidate
        block_px = max(1, int(THUMBNAIL_BLOCK_PX * level_downsample / downsample))

        def read_block(origin: tuple[int, int]) -> Image.Image:
            left, top = origin
            size = min(block_px, width - left), min(block_px, height - top)
            if sub_level is not None:
                scale = np.divide(sub_level.size, (width, height))
                return self._read_sub_level_block(sub_level, origin, size, scale)
            box = 0, 0, size[0] * scale_x / level_downsample, size[1] * scale_y / level_downsample
            corner = round(left * scale_x), round(top * scale_y)
            [pixels] = self._read_regions([corner], level, (math.ceil(box[2]), math.ceil(box[3])))
            return Image.fromarray(pixels).resize(size, Image.Resampling.BOX, box=box)

        thumbnail = Image.new("RGB", (width, height))
        origins = [(x, y) for y in range(0, height, block_px) for x in range(0, width, block_px)]
        results = (
            map_blocks(read_block, origins) if map_blocks else nullcontext(map(read_block, origins))
        )
        with results as blocks:
            for origin, block in zip(origins, blocks, strict=True):
                thumbnail.paste(block, origin)
        return thumbnail

    def _read_regions(
        self,
        coords: Sequence[Sequence[int]],
        level: int,
        size: tuple[int, int],
        white_background: bool = True,
    ) -> Iterator[np.ndarray]:
        def convert_to_level(x: int, y: int) -> Region | None:
            # At a fractional position OpenSlide interpolates, so its pixels are not the tiles'.
            downsample = int(self.level_downsamples[level])
            is_aligned = x % downsample == y % downsample == 0
            return (x // downsample, y // downsample, *size) if is_aligned else None

        decoded: Iterator[np.ndarray | None] = repeat(None, len(coords))
        if tiff_level := self._tiff_levels.get(level):
            decoded = tiff_level.read_regions([convert_to_level(x, y) for x, y in coords])
        for (x, y), pixels in zip(coords, decoded, strict=True):
            if pixels is None:
                with _convert_openslide_errors(self._path):
                    image = self._handle.read_region((x, y), level, size)
                image = composite_on_white(image) if white_background else image.convert("RGB")
                pixels = np.array(image)
            yield pixels

    def _read_sub_level_block(
        self, level: TiffLevel, origin: tuple[int, int], size: tuple[int, int], scale: np.ndarray
    ) -> Image.Image:
        """Return the thumbnail block at `origin`. `scale` is `level` pixels per thumbnail pixel."""
        start, end = origin * scale, np.minimum(np.add(origin, size) * scale, level.size)
        corner = np.floor(start).astype(int)
        left, top = corner.tolist()
        width, height = (np.ceil(end).astype(int) - corner).tolist()
        [pixels] = level.read_regions([(left, top, width, height)])
        if pixels is None:
            raise InputError(f"{self._path} has a damaged tile in its pyramid. Copy it again.")
        box = (*(start - corner), *(end - corner))
        return Image.fromarray(pixels).resize(size, Image.Resampling.BOX, box=box)

    def _find_tiff_levels(self, tiff: tifffile.TiffFile) -> None:
        """Enable direct decoding for each level where its most detailed tile equals OpenSlide's."""
        for page in (page.aspage() for page in tiff.pages):
            size = page.imagewidth, page.imagelength
            if size not in self.level_sizes or not TiffLevel.is_supported(page):
                continue
            level = self.level_sizes.index(size)
            downsample = self.level_downsamples[level]
            if level in self._tiff_levels or not downsample.is_integer():
                continue
            tiff_level = TiffLevel(self._path, page)
            left, top, width, height = region = tiff_level.find_largest_tile()
            [actual] = tiff_level.read_regions([region])
            corner = left * int(downsample), top * int(downsample)
            if actual is not None and np.array_equal(
                actual, next(self._read_regions([corner], level, (width, height)))
            ):
                self._tiff_levels[level] = tiff_level
        if 0 in self._tiff_levels:
            pages = [page.aspage() for page in tiff.pages.first.pages or ()]
            levels = [TiffLevel(self._path, page) for page in pages if TiffLevel.is_supported(page)]
            self._sub_levels = [level for level in levels if level.has_all_tiles]


@contextmanager
def open_slide(source: BagSource) -> Iterator[SlideReader]:
    """Yield a reader for `source`, and close it after the block.

    Raises:
        InputError: if the slide is unreadable. Damage may show only when a patch is read.
    """
    path = source.files[0]
    with _convert_openslide_errors(source.path):
        if source.path.is_dir():
            _check_single_dicom_series(source)
        with OpenSlide(path) as handle:
            yield SlideReader(path, handle)


@contextmanager
def _convert_openslide_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OpenSlideError as error:
        raise InputError(
            f"OpenSlide cannot read {path}: {str(error).rstrip('.')}. Copy it again if it is "
            "damaged. If it is striped or in an unsupported format, convert it to a tiled TIFF: "
            "vips tiffsave IN OUT.tiff --tile --pyramid --bigtiff"
        ) from error


def _check_single_dicom_series(source: BagSource) -> None:
    """OpenSlide opens the series of the file that it is given, and ignores any other series."""
    series_uids = set()
    for path in source.files:
        with OpenSlide(path) as handle:
            series_uids.add(handle.properties.get("dicom.SeriesInstanceUID"))
    if len(series_uids) > 1:
        raise InputError(
            f"{source.path} holds {len(series_uids)} DICOM slides. Give each its own directory."
        )
