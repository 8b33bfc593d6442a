"""TRIDENT's and CLAM's coordinate files, and how each tool reads the patches that they list."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np

from bagshift.core.errors import InputError
from bagshift.data.features.attributes import GEOMETRY_KEYS, parse_extraction, parse_geometry
from bagshift.slides.reader import PatchSpec, SlideReader

TRIDENT_KEYS = {"patch_size", "level0_magnification", "target_magnification"}
CLAM_KEYS = {"patch_size", "patch_level"}
TRIDENT_LEVEL_TOLERANCE = 0.1


@dataclass(frozen=True, eq=False)
class CoordinateFile:
    """The patches that another tool chose for one slide.

    Attributes:
        coords: (N, 2) int64 level-0 top-left (x, y), in the file's order.
        attributes: the HDF5 attributes of the dataset `coords`.
    """

    path: Path
    coords: np.ndarray
    attributes: Mapping[str, Any]

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Read `path`, or raise `InputError` if it is not a TRIDENT or CLAM coordinate file."""
        try:
            with h5py.File(path, "r") as file:
                coords, attributes = file["coords"][()], dict(file["coords"].attrs)
        except (OSError, KeyError, TypeError) as error:
            raise InputError(f"Cannot read the dataset 'coords' of {path}: {error}.") from error
        keys = TRIDENT_KEYS if attributes.keys() >= TRIDENT_KEYS else CLAM_KEYS
        if not attributes.keys() >= keys:
            raise InputError(
                f"{path} states no patch size and scale. Its 'coords' needs TRIDENT's attributes "
                f"({', '.join(sorted(TRIDENT_KEYS))}) or CLAM's ({', '.join(sorted(CLAM_KEYS))})."
            )
        for key in keys:
            value = attributes[key]
            if not isinstance(value, np.number) or not (value > 0 or key == "patch_level"):
                raise InputError(f"{path}: {key} must be a positive number, not {value!r}.")
        coords = coords if np.size(coords) else np.empty((0, 2), np.int64)
        if coords.shape[1:] != (2,) or coords.dtype.kind not in "iuf" or (coords % 1 != 0).any():
            raise InputError(f"{path}: 'coords' must be (N, 2) whole numbers of level-0 pixels.")
        return cls(path, coords.astype(np.int64), attributes)

    @property
    def is_trident(self) -> bool:
        return self.attributes.keys() >= TRIDENT_KEYS

    @property
    def tiling(self) -> dict[str, Any]:
        """Its entries of the extraction record, which all slides of one run must share.

        CLAM states no magnification, and its cohorts vary `patch_size` with the scanner's.
        """
        if not self.is_trident:
            return {"patch_source": "clam"}
        attributes = {name: np.asarray(value).tolist() for name, value in self.attributes.items()}
        return {"patch_source": "trident"} | (parse_extraction(None, attributes) or {})

    def get_patch_spec(self, reader: SlideReader) -> PatchSpec:
        """Return how the tool reads a patch of this slide. Both drop the alpha channel.

        Raises:
            InputError: if the file describes another slide.
        """
        patch_size = int(self.attributes["patch_size"])
        if not self.is_trident:
            level = int(self.attributes["patch_level"])
            self._check_slide(reader, level, self.attributes.get("level_dim"))
            return PatchSpec(level, patch_size, white_background=False)
        size = [self.attributes.get(f"level0_{name}") for name in ("width", "height")]
        self._check_slide(reader, 0, None if None in size else size)
        downsample = (
            self.attributes["level0_magnification"] / self.attributes["target_magnification"]
        )
        level = _select_trident_level(reader.level_downsamples, downsample)
        # TRIDENT truncates the level's downsample.
        side_px = round(round(patch_size * downsample) / int(reader.level_downsamples[level]))
        return PatchSpec(level, side_px, resized_px=patch_size, white_background=False)

    def get_grid_attributes(self, reader: SlideReader) -> dict[str, Any]:
        """Return the attributes that state the patch geometry, to store with the features."""
        attributes = {
            name: self.attributes[name] for name in sorted(self.attributes.keys() & GEOMETRY_KEYS)
        }
        if not self.is_trident:
            downsample = reader.level_downsamples[int(attributes["patch_level"])]
            attributes.setdefault("downsample", np.array([downsample, downsample]))
        return attributes

    def get_step_and_footprint(self, reader: SlideReader) -> tuple[float | None, float]:
        """Return the stride, if it is stated, and the patch side, in level-0 pixels."""
        grid = parse_geometry(self.get_grid_attributes(reader), self.coords, self.path)
        return grid.get("step"), grid["footprint"]

    def _check_slide(self, reader: SlideReader, level: int, level_size: Any) -> None:
        if not 0 <= level < len(reader.level_sizes):
            mismatch = f"level {level}, but the slide has {len(reader.level_sizes)} levels"
        elif level_size is not None and tuple(level_size) != reader.level_sizes[level]:
            stated = tuple(map(int, level_size))
            mismatch = f"a level {level} of {stated} pixels, not {reader.level_sizes[level]}"
        elif (self.coords >= reader.size).any():
            mismatch = f"patches outside the slide's {reader.size} pixels"
        else:
            return
        raise InputError(f"{self.path} was made for another slide: it has {mismatch}.")


def _select_trident_level(level_downsamples: Sequence[float], downsample: float) -> int:
    """Return the level that matches `downsample`, or else the coarsest that is finer."""
    differences = np.subtract(level_downsamples, downsample)
    if (matches := np.flatnonzero(np.abs(differences) <= TRIDENT_LEVEL_TOLERANCE)).size:
        return int(matches[0])
    return max(0, int((differences <= 0).sum()) - 1)
