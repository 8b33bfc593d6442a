"""A slide as a lazy bag, whose patches are read and encoded only when they are requested."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bagshift.core.errors import InputError, format_names
from bagshift.data.bag import Bag
from bagshift.data.features.attributes import MPP_AT_1X
from bagshift.slides.coordinate_files import CoordinateFile
from bagshift.slides.encoder_pool import EncoderPool
from bagshift.slides.morphology import Mask
from bagshift.slides.previews import draw_contours
from bagshift.slides.reader import PatchSpec, SlideReader
from bagshift.slides.resolution import resolve_mpp
from bagshift.slides.settings import ExtractionRecord, ExtractSettings
from bagshift.slides.sources import BagSource
from bagshift.slides.tissue import compute_tissue_mask, find_tissue_patches

STRIPE_PATCH_COUNT = 16
"""Patches are read in vertical stripes of this width, so that consecutive ones share tiles."""
FALLBACK_THUMBNAIL_DOWNSAMPLE = 32

type Rows = Sequence[int] | np.ndarray


class TiledSlide:
    """An open slide, from `Extractor.open`. Its rows are those that `extract` stores, in order.

    The mask is computed when it is first needed, and a patch is read when its row is requested.

    Attributes:
        size: the slide's (width, height) in level-0 pixels.
        step: the stride between patches in level-0 pixels. None if a coordinate file omits it.
        footprint: a patch's side in level-0 pixels.
        mpp: micrometres per level-0 pixel. None if it is unknown, which only `coords` allows.
        bounds_origin: the level-0 corner of the scanned region, which is QuPath's origin.
        grid_attributes: the HDF5 attributes to store with `coords`.
    """

    def __init__(
        self,
        source: BagSource,
        reader: SlideReader,
        pool: EncoderPool,
        settings: ExtractSettings,
        tiling: Mapping[str, Any],
        record: ExtractionRecord,
    ) -> None:
        self.id, self.size, self.bounds_origin = source.id, reader.size, reader.bounds_origin
        self._reader, self._pool, self._settings, self._record = reader, pool, settings, record
        self._features_by_row: dict[int, np.ndarray] = {}
        self._coordinate_file: CoordinateFile | None = None
        self.mpp = source.mpp
        self.step: float | None
        self.footprint: float
        if self._settings.coords is None:
            self._plan_grid()
        else:
            self._adopt_coordinate_file(source.coords_path, tiling)
        self.grid_attributes: dict[str, Any]
        self.grid_attributes |= {
            "level0_width": self.size[0],
            "level0_height": self.size[1],
            "bounds_origin": self.bounds_origin,
            **({"mpp": self.mpp} if self.mpp else {}),
            "encoder": pool.encoder.name,
        }

    def __len__(self) -> int:
        return len(self.coords)

    @property
    def geometry(self) -> dict[str, Any]:
        """The keywords of `Bag` that describe the patches and the slide."""
        patches = {"step": self.step, "footprint": self.footprint}
        return patches | {"mpp": self.mpp, "extent": self.size, "bounds_origin": self.bounds_origin}

    @cached_property
    def thumbnail(self) -> Image.Image:
        """The whole of level 0, at the resolution of the mask."""
        settings = self._settings
        downsample = settings.mask_mpp / self.mpp if self.mpp else FALLBACK_THUMBNAIL_DOWNSAMPLE
        downsample = max(1, downsample, max(self.size) / settings.mask_max_px)
        # Otsu's mask must reproduce stored bags, whose thumbnails came from OpenSlide's levels.
        use_sub_levels = settings.mask_method != "otsu"
        return self._reader.read_thumbnail(downsample, use_sub_levels, self._pool.map)

    @cached_property
    def mask(self) -> Mask:
        """Whether each thumbnail pixel is tissue or, with a coordinate file, is in a patch."""
        if self._coordinate_file is None and self.mpp:
            mpp = self.mpp * max(self.size) / max(self.thumbnail.size)
            return compute_tissue_mask(np.asarray(self.thumbnail), mpp, self._settings)
        mask = np.zeros(self.thumbnail.size[::-1], bool)
        for left, top, right, bottom in self._get_boxes(self.coords).clip(0).round().astype(int):
            mask[top:bottom, left:right] = True
        return mask

    @cached_property
    def coords(self) -> np.ndarray:
        """(N, 2) int64 top-left corners (x, y) at level 0. A blank slide has none."""
        if self._coordinate_file is not None:
            return self._coordinate_file.coords
        min_fraction = self._settings.min_tissue_share
        return find_tissue_patches(self.mask, self.size, int(self.footprint), min_fraction)

    def check_not_empty(self, contours_path: Path | None = None) -> None:
        """Raise `InputError` if there are no patches. The message names `contours_path`."""
        if len(self) > 0:
            return
        if self._coordinate_file is not None:
            raise InputError(f"{self._coordinate_file.path} lists no patches.")
        reference = f"; see {contours_path}" if contours_path else ""
        raise InputError(
            f"No patch is at least {self._settings.min_tissue_share:.0%} tissue{reference}. "
            "Remove the slide if it is blank, or change the mask's settings."
        )

    def contours(self, rows: Rows | None = None) -> Image.Image:
        """Return the thumbnail with the mask's outline, and the patches of `rows` or all."""
        coords = self.coords if rows is None else self.coords[self._validate_rows(rows)]
        return draw_contours(self.thumbnail, self.mask, self._get_boxes(coords))

    def release_thumbnail(self, max_side_px: int) -> Image.Image:
        """Return a thumbnail of at most that size, and free the full-size one and the mask."""
        if self._coordinate_file is not None:  # No mask is needed, so a coarser level will do.
            downsample = max(1, max(self.size) / max_side_px)
            return self._reader.read_thumbnail(downsample, map_blocks=self._pool.map)
        self.check_not_empty()
        thumbnail = self.thumbnail
        del self.thumbnail, self.mask
        thumbnail.thumbnail((max_side_px, max_side_px), Image.Resampling.BOX)
        return thumbnail

    def argsort_for_reading(self, rows: Rows) -> np.ndarray:
        """Return the permutation of `rows` that is fastest to read."""
        x, y = self.coords[rows].T
        return np.lexsort([x, y, x // (STRIPE_PATCH_COUNT * self.footprint)])

    def read_patches(self, rows: Rows) -> Iterator[np.ndarray]:
        """Yield the (side, side, 3) uint8 pixels of each of `rows`."""
        return self._reader.read_patches(self.coords[rows].tolist(), self._patch_spec)

    @contextmanager
    def stream_features(self, rows: Rows) -> Iterator[Iterator[tuple[np.ndarray, np.ndarray]]]:
        """Yield an iterator of (row indices, features) blocks that cover `rows`, without caching.

        The rows come in the order that is fastest to read.
        """
        rows = self._validate_rows(rows)
        rows = rows[self.argsort_for_reading(rows)]

        def attach_rows(blocks: Iterator[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
            start = 0
            for features in blocks:
                yield rows[start : start + len(features)], features
                start += len(features)

        with self._pool.encode_items(rows.tolist(), self.read_patches) as blocks:
            yield attach_rows(blocks)

    def features(self, rows: Rows) -> np.ndarray:
        """Return the (len(rows), D) float32 features of `rows`. No row is encoded twice."""
        requested_rows = self._validate_rows(rows).tolist()
        new_rows = sorted(set(requested_rows) - self._features_by_row.keys())
        with self.stream_features(new_rows) as blocks:
            for block_rows, features in blocks:
                self._features_by_row.update(zip(block_rows.tolist(), features, strict=True))
        return np.stack([self._features_by_row[row] for row in requested_rows])

    def bag(self, rows: Rows | None = None) -> Bag:
        """Return the bag of `rows`, or of all rows, as its feature file would give it."""
        self.check_not_empty()
        rows = np.arange(len(self)) if rows is None else self._validate_rows(rows)
        features, coords = self.features(rows), self.coords[rows]
        return Bag(self.id, features, coords, **self.geometry, extraction=self._record)

    def _plan_grid(self) -> None:
        settings, reader = self._settings, self._reader
        self.mpp = self.mpp or resolve_mpp(reader.properties, self.size, settings.mpp)
        if self.mpp > settings.target_mpp * settings.max_upsampling:
            raise InputError(
                f"At {self.mpp:g} µm per pixel it is too coarse for target_mpp="
                f"{settings.target_mpp:g}. Raise target_mpp, or max_upsampling to upsample it."
            )
        step = max(1, round(settings.patch_px * settings.target_mpp / self.mpp))
        self.step = self.footprint = step
        level = reader.select_level(step / settings.patch_px)
        self._patch_spec = PatchSpec(level, round(step / reader.level_downsamples[level]))
        magnification = MPP_AT_1X / settings.target_mpp
        self.grid_attributes = {
            "patch_size": settings.patch_px,
            "patch_size_level0": step,
            # Readers derive the step from this ratio, so it follows the rounded step.
            "level0_magnification": magnification * step / settings.patch_px,
            "target_magnification": magnification,
            "overlap": 0,
        }

    def _adopt_coordinate_file(self, path: Path | None, expected_tiling: Mapping[str, Any]) -> None:
        if path is None:
            raise InputError(f"{self._settings.coords} has no coordinate file for it.")
        self._coordinate_file = file = CoordinateFile.from_path(path)
        if file.tiling != expected_tiling:
            actual, expected = (
                format_names(f"{name}={value}" for name, value in tiling.items())
                for tiling in (file.tiling, expected_tiling)
            )
            raise InputError(
                f"{path} has {actual}, but the first coordinate file has {expected}. Patch every "
                "slide in the same way."
            )
        self._patch_spec = file.get_patch_spec(self._reader)
        self.step, self.footprint = file.get_step_and_footprint(self._reader)
        self.grid_attributes = file.get_grid_attributes(self._reader)
        with suppress(InputError):  # The file states the scale, so the resolution is only metadata.
            self.mpp = self.mpp or resolve_mpp(
                self._reader.properties, self.size, self._settings.mpp
            )

    def _get_boxes(self, coords: np.ndarray) -> np.ndarray:
        """Return the (N, 4) left, top, right and bottom of patches, in thumbnail pixels."""
        scale = np.tile(np.divide(self.thumbnail.size, self.size), 2)
        return np.hstack([coords, coords + self.footprint]) * scale

    def _validate_rows(self, rows: Rows) -> np.ndarray:
        indices = np.asarray(rows)
        is_integer = indices.size == 0 or indices.dtype.kind in "iu"
        if indices.ndim != 1 or not is_integer or ((indices < 0) | (indices >= len(self))).any():
            raise InputError(f"Slide {self.id!r}: rows must be integers from 0 to {len(self) - 1}.")
        return indices.astype(np.int64)


def encode_patches(pool: EncoderPool, patches: Sequence[tuple[TiledSlide, int]]) -> np.ndarray:
    """Return the (len(patches), D) features of (slide, row) pairs. Batches may span slides."""

    def read_images(indices: Sequence[int]) -> Iterator[np.ndarray]:
        for slide, group in groupby(indices, lambda index: patches[index][0]):
            yield from slide.read_patches([patches[index][1] for index in group])

    order: list[int] = []
    for slide, group in groupby(patches, lambda patch: patch[0]):
        order += (len(order) + slide.argsort_for_reading([row for _, row in group])).tolist()
    with pool.encode_items(order, read_images) as blocks:
        return np.concatenate(list(blocks))[np.argsort(order)]
