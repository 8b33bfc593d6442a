"""Decode the tiles of a TIFF pyramid level directly, without OpenSlide's compositing."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import BinaryIO

import numpy as np
import simplejpeg
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, TiffPage

type Region = tuple[int, int, int, int]
"""Left, top, width and height, in the pixels of one level."""

RGB_COMPRESSIONS = {
    COMPRESSION.NONE,
    COMPRESSION.LZW,
    COMPRESSION.ADOBE_DEFLATE,
    COMPRESSION.DEFLATE,
    COMPRESSION.ZSTD,
    COMPRESSION.JPEG,
    COMPRESSION.APERIO_JP2000_RGB,
}
START_OF_IMAGE = b"\xff\xd8"
ADOBE_SEGMENT = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"
"""A JPEG APP14 segment, without its last byte: the colour transform, 0 for RGB and 1 for YCbCr."""


class TiffLevel:
    """One tiled 8-bit RGB image of a TIFF file. Several threads may read it at once.

    Attributes:
        size: its (width, height).
    """

    def __init__(self, path: Path, page: TiffPage) -> None:
        self.size = page.imagewidth, page.imagelength
        self._path, self._decode_segment = path, page.decode
        self._offsets, self._byte_counts = page.dataoffsets, page.databytecounts
        self._tile_width, self._tile_height = page.tilewidth, page.tilelength
        self._column_count = -(-page.imagewidth // page.tilewidth)
        self._jpeg_header = None
        if page.compression == COMPRESSION.JPEG:
            # Tiles omit the shared tables, and Aperio's RGB tiles do not state their colour space.
            tables = page.jpegtables[:-2] if page.jpegtables else START_OF_IMAGE
            transform = bytes([page.photometric == PHOTOMETRIC.YCBCR])
            self._jpeg_header = tables + ADOBE_SEGMENT + transform

    @staticmethod
    def is_supported(page: TiffPage) -> bool:
        """Return whether `page` has a layout and a codec that this class decodes."""
        is_rgb = page.photometric == PHOTOMETRIC.RGB and page.compression in RGB_COMPRESSIONS
        is_ycbcr = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
        return (
            (is_rgb or is_ycbcr)
            and page.is_tiled
            and len(page.dataoffsets) == len(page.databytecounts) == math.prod(page.chunked)
            and (page.samplesperpixel, page.bitspersample, page.imagedepth) == (3, 8, 1)
            and page.planarconfig == PLANARCONFIG.CONTIG
        )

    @property
    def has_all_tiles(self) -> bool:
        return all(self._byte_counts)

    def find_largest_tile(self) -> Region:
        """Return the region of the tile with the most bytes, and so with the most detail."""
        left, top = self._get_tile_origin(int(np.argmax(self._byte_counts)))
        width, height = self.size[0] - left, self.size[1] - top
        return left, top, min(self._tile_width, width), min(self._tile_height, height)

    def read_regions(self, regions: Sequence[Region | None]) -> Iterator[np.ndarray | None]:
        """Yield each region as (height, width, 3) uint8.

        Each tile is decoded once, and kept only until the last region that overlaps it. The result
        is None for a region that is None, leaves the image, or has a missing or damaged tile.
        """
        tile_lists = [self._list_tiles(region) if region else [] for region in regions]
        use_counts = Counter(index for indices in tile_lists for index in indices)
        tiles: dict[int, np.ndarray | None] = {}
        with self._path.open("rb") as file:
            for region, indices in zip(regions, tile_lists, strict=True):
                for index in indices:
                    if index not in tiles:
                        tiles[index] = self._decode_tile(file, index)
                region_tiles = {i: tile for i in indices if (tile := tiles[i]) is not None}
                for index in indices:
                    use_counts[index] -= 1
                    if not use_counts[index]:
                        del tiles[index]
                is_complete = 0 < len(indices) == len(region_tiles)
                yield self._stitch_tiles(region, region_tiles) if region and is_complete else None

    def _list_tiles(self, region: Region) -> list[int]:
        """Return the indices of the tiles under `region`, or none if it leaves the image."""
        left, top, width, height = region
        if min(left, top) < 0 or left + width > self.size[0] or top + height > self.size[1]:
            return []
        rows = range(top // self._tile_height, (top + height - 1) // self._tile_height + 1)
        columns = range(left // self._tile_width, (left + width - 1) // self._tile_width + 1)
        return [row * self._column_count + column for row, column in product(rows, columns)]

    def _get_tile_origin(self, index: int) -> tuple[int, int]:
        row, column = divmod(index, self._column_count)
        return column * self._tile_width, row * self._tile_height

    def _decode_tile(self, file: BinaryIO, index: int) -> np.ndarray | None:
        if not self._byte_counts[index]:
            return None
        try:
            file.seek(self._offsets[index])
            encoded = file.read(self._byte_counts[index])
            if self._jpeg_header is None:
                tile = np.asarray(self._decode_segment(encoded, index)[0])[0]
            else:
                # imagecodecs ignores libjpeg's warnings, and would fill a damaged tile with grey.
                tile = simplejpeg.decode_jpeg(self._jpeg_header + encoded[2:], strict=True)
        except OSError, ValueError, RuntimeError:
            return None
        return tile if tile.shape == (self._tile_height, self._tile_width, 3) else None

    def _stitch_tiles(self, region: Region, tiles: dict[int, np.ndarray]) -> np.ndarray:
        left, top, width, height = region
        pixels = np.empty((height, width, 3), np.uint8)
        for index, tile in tiles.items():
            tile_left, tile_top = self._get_tile_origin(index)
            x, y = tile_left - left, tile_top - top
            overlap = tile[max(-y, 0) : height - y, max(-x, 0) : width - x]
            x, y = max(x, 0), max(y, 0)
            pixels[y : y + overlap.shape[0], x : x + overlap.shape[1]] = overlap
        return pixels
