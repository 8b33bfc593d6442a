"""Selectors that read a file for each slide."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bagshift.core.errors import InputError
from bagshift.data.bag import Bag
from bagshift.data.features.coordinates import find_coordinates, read_coordinates
from bagshift.selection.base import Selector, spelled
from bagshift.selection.composed import Matched
from bagshift.selection.geometry import Coords
from bagshift.selection.sampler import Sampler
from bagshift.selection.views import Rows


@dataclass(frozen=True)
class FileSelector(Selector):
    """The patches within an area that one file per slide describes."""

    directory: str
    base_directory: Path = field(default_factory=Path.cwd, repr=False)
    """The base of a relative `directory`, since a worker's working directory may differ."""
    spatial = True

    @abstractmethod
    def find_file(self, slide_id: str) -> Path:
        """Return the slide's file. Raise `InputError` if it is missing."""

    @abstractmethod
    def compute_mask(self, slide: Bag, file: Path) -> NDArray[np.bool_]:
        """Return whether each patch of `slide` is within the area that `file` describes."""

    @property
    def path(self) -> Path:
        return self.base_directory / Path(self.directory).expanduser()

    def check(self, slide_id: str) -> None:
        self.find_file(slide_id)

    def files(self) -> list[Path]:
        return [self.path]

    def draw(self, sampler: Sampler, draws: Sequence[str]) -> list[Rows]:
        files = {slide: self.find_file(slide.id) for slide in sampler.bag.slides}
        mask = np.concatenate([self.compute_mask(slide, file) for slide, file in files.items()])
        rows = np.flatnonzero(sampler.take_reference_rows(mask))
        if len(rows) == 0:
            raise InputError(
                f"The regions in {', '.join(map(str, files.values()))} hold no patch of slide "
                f"{sampler.bag.id!r}, but a view needs one. Check that they are in level-0 "
                "pixels, or leave the slide out of the labels."
            )
        return [rows] * len(draws)

    @property
    def control(self) -> Selector:
        return Matched(self)


@spelled("regions")
@dataclass(frozen=True)
class Regions(FileSelector):
    """The patches whose centres lie in the regions drawn on the slide, outside any exclusion."""

    exclusion: tuple[str, ...] = field(default=(), repr=False)
    """Additional annotation groups that are subtracted from the regions."""
    ignore: tuple[str, ...] = field(default=(), repr=False)
    """Annotation groups that are neither regions nor exclusions."""

    def find_file(self, slide_id: str) -> Path:
        from bagshift.data.annotations import find_annotation_file

        path = find_annotation_file(self.path, slide_id)
        if path is None:
            raise InputError(
                f"{self.directory} has no regions for slide {slide_id!r}. Add {slide_id}.geojson, "
                "or leave the slide out of the labels."
            )
        return path

    def compute_mask(self, slide: Bag, file: Path) -> NDArray[np.bool_]:
        from bagshift.data.annotations import find_rows_inside

        rows = find_rows_inside(slide, file, self.exclusion, self.ignore)
        return np.isin(np.arange(len(slide)), rows)


@spelled("covered")
@dataclass(frozen=True)
class Covered(FileSelector):
    """The patches that another tool's tissue detection or artefact filter also keeps."""

    def find_file(self, slide_id: str) -> Path:
        path = find_coordinates(self.path, slide_id)
        if path is None:
            raise InputError(
                f"{self.directory} has no coordinates for slide {slide_id!r}. Add {slide_id}.h5 or "
                f"{slide_id}_patches.h5, or leave the slide out of the labels."
            )
        return path

    def compute_mask(self, slide: Bag, file: Path) -> NDArray[np.bool_]:
        from scipy.spatial import KDTree

        fields = read_coordinates(file)
        if len(fields["coords"]) == 0:
            return np.zeros(len(slide), dtype=bool)
        covering = Bag(slide.id, np.zeros((len(fields["coords"]), 1)), **fields)
        if slide.unit == covering.unit and slide.resampled == covering.resampled:
            corners, patch_size = slide.patch_geometry()
            if covering.stored_footprint is None and _is_filtered_subset(covering, slide):
                covering.stored_footprint = patch_size
            covering_corners, covering_size = _require_geometry(covering.patch_geometry, file)
        else:
            slide, covering.mpp = copy.copy(slide), covering.mpp or slide.mpp
            slide.mpp = slide.mpp or covering.mpp
            corners, patch_size = slide.pixel_geometry()
            covering_corners, covering_size = _require_geometry(covering.pixel_geometry, file)
        # A centre on the boundary between two covering patches belongs to the later one.
        centres = corners + patch_size / 2 + covering_size * 1e-6
        distances, _ = KDTree(covering_corners + covering_size / 2).query(centres, p=np.inf)
        return distances <= covering_size / 2


def _is_filtered_subset(covering: Bag, slide: Bag) -> bool:
    """Return whether `covering` is a filtered subset of `slide`, and so has its patch size.

    Wider patches can share corners with the slide's, but they form a regular, coarser grid.
    """
    assert covering.coords is not None
    assert slide.coords is not None
    is_irregular = covering.step is None or covering.step_doubt is not None
    return is_irregular and bool(np.isin(covering.coords @ [1, 1j], slide.coords @ [1, 1j]).all())


def _require_geometry(
    get_geometry: Callable[[], tuple[Coords, float]], file: Path
) -> tuple[Coords, float]:
    """Call `get_geometry`, replacing its error, whose options apply only to audited features."""
    try:
        return get_geometry()
    except InputError as error:
        raise InputError(
            f"{file} does not show where its patches lie in level-0 pixels, or how large they are. "
            "Give HDF5 files whose `coords` have the attribute `patch_size_level0`."
        ) from error
