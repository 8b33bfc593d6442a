"""`Bag`: the patch features and coordinates of one slide, or of one patient's slides."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from bagshift.core.errors import InputError, format_names
from bagshift.core.parameters import Parameter
from bagshift.data.limits import check_bag_shape
from bagshift.data.stride_inference import Spacing, estimate_spacing
from bagshift.data.values import (
    parse_coords,
    parse_pixel_pair,
    parse_positive_number,
    to_numeric_array,
)

UNITS = ("px", "um")
STAMP_1_STEP, STAMP_1_MICROMETRES = 224, 256
"""STAMP 1 rescales a slide so that a tile of 256 µm is 224 pixels wide."""
HASH_BLOCK_SIZE = 2**18
"""The values hashed at a time: few enough to stay in the CPU cache for the finiteness check."""


class Bag:
    """A validated bag of N patches with D features each. Each argument is also an attribute.

    Args:
        id: the slide's id, or the patient's in a bag made by `joined`.
        features: (N, D) array or tensor. It is stored as a C-contiguous float32 array.
        coords: (N, 2) top-left corners (x, y). They are stored as float64.
        step: the stride between neighbouring patches. By default it is inferred from `coords`.
        footprint: the side of one patch. By default it equals `step`.
        unit: the unit of `coords`, `step` and `footprint`: "px" for level-0 pixels, or "um".
        mpp: micrometres per level-0 pixel.
        names: N instance names, in bags of images.
        evidence: (N,) instance labels: 1 positive, 0 negative, -1 unlabelled. Stored as int8.
        simulated: whether the features are synthetic. Every result from them is then labelled so.
        thumbnail: the path of an image of the whole slide, for the report's maps.
        extent: the slide's (width, height) in level-0 pixels.
        bounds_origin: the level-0 corner of the scanned region, which is QuPath's origin.
        resampled: whether `coords` refer to a rescaled image, which annotations do not align with.
        extraction: the encoder and tiling settings that produced the features.

    Attributes:
        stored_step: the `step` argument, without inference.
        stored_footprint: the `footprint` argument, without its default.
        fingerprint: a hash of `features` and `coords` at construction.
        parts: in a bag made by `joined`, (N,) each row's index into `part_ids`. Otherwise None.

    Raises:
        InputError: if the bag is empty, a value is not finite, or the shapes disagree.
    """

    def __init__(
        self,
        id: str,
        features: Any,
        coords: Any = None,
        *,
        step: float | None = None,
        footprint: float | None = None,
        unit: str = "px",
        mpp: float | None = None,
        names: Sequence[str] | None = None,
        evidence: Any = None,
        simulated: bool = False,
        thumbnail: Path | None = None,
        extent: tuple[int, int] | None = None,
        bounds_origin: tuple[int, int] = (0, 0),
        resampled: bool = False,
        extraction: Mapping[str, str | float] | None = None,
    ) -> None:
        self.id = str(id)
        context = f"Slide {self.id!r}"
        self.features: NDArray[np.float32] = to_numeric_array(
            features, np.float32, f"{context}: features"
        )
        check_bag_shape(self.features.shape, context)
        self.coords = None if coords is None else parse_coords(coords, context, len(self))
        self.stored_step = parse_positive_number(step, f"{context}: the step")
        self.stored_footprint = parse_positive_number(footprint, f"{context}: the footprint")
        self.mpp = parse_positive_number(mpp, f"{context}: mpp")
        if unit not in UNITS:
            raise InputError(f"{context}: unknown unit {unit!r}. Use 'px' or 'um'.")
        self.unit = unit
        self.resampled = resampled
        self.names = None if names is None else tuple(map(str, names))
        if self.names is not None and len(self.names) != len(self):
            raise InputError(f"{context} has {len(self)} rows but {len(self.names)} names.")
        self.evidence = None if evidence is None else _parse_evidence(evidence, len(self), context)
        self.simulated = bool(simulated)
        self.thumbnail = None if thumbnail is None else Path(thumbnail)
        self.extent = None if extent is None else parse_pixel_pair(extent, f"{context}: the extent")
        self.bounds_origin = parse_pixel_pair(bounds_origin, f"{context}: bounds_origin")
        self.extraction = dict(extraction) if extraction else None
        self.fingerprint = _hash_if_finite(self.features, self.coords, context)
        self.parts: NDArray[np.int64] | None = None
        self._slides: tuple[Bag, ...] = ()

    @classmethod
    def joined(cls, id: str, bags: Iterable[Bag]) -> Bag:
        """Concatenate several slides, such as a patient's, into one bag.

        Coordinates are unchanged, so those of different slides overlap. `parts` gives each row's
        slide, and `slides` has each slide's geometry.

        Args:
            id: the id of the new bag.
            bags: the slides, in the order of their rows in the new bag.

        Raises:
            InputError: if `bags` is empty, or its feature dimensions differ.
        """
        slides = [slide for bag in bags for slide in require_bag(bag).slides]
        if len({slide.features.shape[1] for slide in slides}) != 1:
            raise InputError(
                f"The bag {id!r} needs one or more slides of one feature dimension, and has "
                f"{format_names(slides) or 'none'}. Extract every slide with the same encoder."
            )

        def concatenate_attribute(name: str) -> Any:
            values = [getattr(slide, name) for slide in slides]
            return None if any(value is None for value in values) else np.concatenate(values)

        def get_common_attribute(name: str) -> Any:
            first, *others = (getattr(slide, name) for slide in slides)
            return first if all(value == first for value in others) else None

        bag = cls(
            id,
            concatenate_attribute("features"),
            concatenate_attribute("coords"),
            step=get_common_attribute("stored_step"),
            footprint=get_common_attribute("stored_footprint"),
            unit=slides[0].unit,
            mpp=get_common_attribute("mpp"),
            names=concatenate_attribute("names"),
            simulated=any(slide.simulated for slide in slides),
            extent=get_common_attribute("extent"),
            bounds_origin=get_common_attribute("bounds_origin") or (0, 0),
            thumbnail=get_common_attribute("thumbnail"),
            resampled=any(slide.resampled for slide in slides),
            extraction=get_common_attribute("extraction"),
        )
        bag.evidence = concatenate_attribute("evidence")
        sizes = list(map(len, slides))
        bag.parts = np.repeat(np.arange(len(slides)), sizes)
        # Each slide's features are a view of the joined array, so they are in memory only once.
        bag._slides = tuple(map(copy.copy, slides))
        for slide, end in zip(bag._slides, np.cumsum(sizes), strict=True):
            slide.features = bag.features[end - len(slide) : end]
        return bag

    @property
    def slides(self) -> tuple[Bag, ...]:
        """The slides of a joined bag. For any other bag, a tuple of the bag itself."""
        return self._slides or (self,)

    @property
    def part_ids(self) -> tuple[str, ...]:
        """The ids of `slides`, in the order of their rows."""
        return tuple(slide.id for slide in self.slides)

    def take(self, rows: NDArray[np.int64]) -> Bag:
        """Return a copy that contains only `rows`, with the same `step`.

        Args:
            rows: row indices, in ascending order.
        """
        if self.parts is not None:
            starts = np.searchsorted(self.parts, np.arange(len(self.slides)))
            slides = [
                slide.take(slide_rows - starts[part])
                for part, slide in enumerate(self.slides)
                if len(slide_rows := rows[self.parts[rows] == part])
            ]
            return Bag.joined(self.id, slides)
        bag = copy.copy(self)
        bag.features = self.features[rows]
        bag.coords = None if self.coords is None else self.coords[rows]
        bag.evidence = None if self.evidence is None else self.evidence[rows]
        bag.names = self.names and tuple(self.names[row] for row in rows)
        bag.stored_step = bag.step = self.step
        bag.fingerprint = _hash_if_finite(bag.features, bag.coords, f"Slide {self.id!r}")
        return bag

    def __len__(self) -> int:
        return len(self.features)

    def __repr__(self) -> str:
        preposition = "without" if self.coords is None else "with"
        return (
            f"Bag({self.id!r}, {len(self)} × {self.features.shape[1]}, {preposition} coordinates)"
        )

    @cached_property
    def step(self) -> float | None:
        """The stride between neighbouring patches, in `unit`. None if it cannot be inferred."""
        if self.stored_step is not None or self.coords is None:
            return self.stored_step
        if self.parts is not None:
            steps = {slide.step for slide in self.slides}
            return steps.pop() if len(steps) == 1 else None
        step, side = self._spacing.step, self.stored_footprint
        # The spacing of sparsely sampled patches overestimates the stride, so use their size.
        return side if step and side and self._spacing.sparse and step > side else step

    @cached_property
    def _spacing(self) -> Spacing:
        return estimate_spacing(self._require_coords())

    @property
    def step_doubt(self) -> str | None:
        """A message that explains why the inferred `step` is unreliable. None if it is reliable."""
        if self.parts is not None:
            return next(filter(None, (slide.step_doubt for slide in self.slides)), None)
        if not (self.step_inferred and self._spacing.sparse and self.step == self._spacing.step):
            return None
        return (
            f"Slide {self.id!r} looks like a sparse sample of its patches, so their spacing of "
            f"about {self.step:g} {self.unit} is not the grid's. Give {Parameter('step')}, the "
            "distance between neighbouring patches before sampling."
        )

    @property
    def step_inferred(self) -> bool:
        """Whether `step` was inferred from `coords`, because none was stored or given."""
        return any(slide.stored_step is None and slide.step is not None for slide in self.slides)

    @property
    def footprint(self) -> float | None:
        """The side of one patch, in `unit`. It exceeds `step` if patches overlap."""
        return self.stored_footprint or self.step

    @property
    def footprint_assumed(self) -> bool:
        """Whether `footprint` defaults to `step`, because none was stored or given."""
        return any(
            slide.stored_footprint is None and slide.step is not None for slide in self.slides
        )

    def micrometres(self) -> NDArray[np.float64]:
        """Return the (N, 2) corners in micrometres from each slide's origin, as STAMP uses them.

        Raises:
            InputError: if the bag has no coordinates, or their scale is unknown.
        """
        if self.parts is not None:
            return np.concatenate([slide.micrometres() for slide in self.slides])
        coords = self._require_coords()
        if self.unit == "um":
            return coords
        if self.resampled and self.stored_step == STAMP_1_STEP:
            return coords * (STAMP_1_MICROMETRES / STAMP_1_STEP)
        if self.resampled:
            raise InputError(
                f"Slide {self.id!r} has coordinates in a rescaled image of unknown scale. "
                "Extract the features again."
            )
        if self.mpp is None:
            raise InputError(
                f"Slide {self.id!r} has coordinates in pixels of unknown size, and micrometres "
                f"are needed. Give {Parameter('mpp')}, the slide's micrometres per level-0 pixel."
            )
        return coords * self.mpp

    def _require_coords(self) -> NDArray[np.float64]:
        if self.coords is None:
            raise InputError(
                f"Slide {self.id!r} has no coordinates. Use feature files that contain them, "
                "such as CLAM's h5_files."
            )
        return self.coords

    def patch_geometry(self) -> tuple[NDArray[np.float64], float]:
        """Return the (N, 2) corners and the footprint, in `unit`.

        Raises:
            InputError: if the bag joins several slides, has no coordinates, or has a footprint
                that is neither stored nor reliably inferred.
        """
        if len(self.slides) > 1:
            raise InputError(f"The bag {self.id!r} joins several slides. Use one of `bag.slides`.")
        coords, context = self._require_coords(), f"Slide {self.id!r}"
        if self.footprint is None:
            raise InputError(
                f"{context}: the patch size cannot be inferred from one position. Give "
                f"{Parameter('footprint')}."
            )
        if self.footprint_assumed and self.step_doubt:
            raise InputError(
                f"{self.step_doubt} If they overlap, give {Parameter('footprint')} too."
            )
        if self.footprint_assumed and self.step_inferred and self._spacing.overlapping:
            raise InputError(
                f"{context} stores no patch size, and its patches overlap, so it cannot be "
                f"inferred from their spacing. Give {Parameter('footprint')}, the side of a patch."
            )
        return coords, self.footprint

    def pixel_geometry(self) -> tuple[NDArray[np.float64], float]:
        """Return the (N, 2) corners and the footprint in level-0 pixels, the unit of annotations.

        Raises:
            InputError: as `patch_geometry` does, or if the scale of the coordinates is unknown.
        """
        context = f"Slide {self.id!r}"
        if self.resampled:
            raise InputError(
                f"{context} has coordinates in a rescaled image, as STAMP 1 writes them, so they "
                "cannot be mapped to level-0 pixels. Extract the features again with STAMP 2."
            )
        coords, side = self.patch_geometry()
        if self.unit == "px":
            return coords, side
        if self.mpp is None:
            raise InputError(
                f"{context} has coordinates in micrometres, and annotations are in pixels. Give "
                f"{Parameter('mpp')}, the slide's micrometres per level-0 pixel."
            )
        return coords / self.mpp, side / self.mpp


def require_bag(value: object) -> Bag:
    """Return `value`, or raise `InputError` if it is not a `Bag`."""
    if not isinstance(value, Bag):
        raise InputError(
            f"Give one slide's Bag, such as cohort[slide_id], not a {type(value).__name__}. "
            "To scan or certify a cohort, use audit(..., scan={'size': 128})."
        )
    return value


def _parse_evidence(values: Any, row_count: int, context: str) -> NDArray[np.int8]:
    evidence = np.asarray(values)
    if evidence.shape != (row_count,) or not np.isin(evidence, (-1, 0, 1)).all():
        raise InputError(
            f"{context}: evidence must be 1, 0 or -1 for each of its {row_count} rows."
        )
    return evidence.astype(np.int8)


def _hash_if_finite(
    features: NDArray[np.float32], coords: NDArray[np.float64] | None, context: str
) -> str:
    """Return the bag's fingerprint. Raise `InputError` if a feature is NaN or infinite."""
    hasher = xxhash.xxh3_128(repr(features.shape).encode())
    values = features.reshape(-1)
    for start in range(0, len(values), HASH_BLOCK_SIZE):
        block = values[start : start + HASH_BLOCK_SIZE]
        hasher.update(block.data)
        if not np.isfinite(block).all():
            invalid_rows = np.flatnonzero(~np.isfinite(features).all(axis=1))
            raise InputError(
                f"{context}: features are NaN or infinite in {len(invalid_rows)} of "
                f"{len(features)} rows, first in row {invalid_rows[0]}. Extract it again."
            )
    if coords is not None:
        hasher.update(coords.data)
    return hasher.hexdigest()
