"""`LazyBag`: a slide whose patches are read and encoded only when a prediction requests them."""

import copy
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bagshift.core.errors import InputError
from bagshift.data.bag import Bag
from bagshift.data.values import parse_coords, to_numeric_array
from bagshift.selection.views import Rows

type Features = NDArray[np.float32]
"""(patches, D)."""


class LazyBag:
    """A slide of N patches, with your own reader and encoder. `predict` and `predict_all` take it.

    Only the patches that the stopping rule reads are requested, each of them once. The answer
    equals that of a `Bag` with the same id, coordinates and features.

    Args:
        id: the slide's id. It seeds the reading order.
        coords: (N, 2) top-left corners (x, y).
        encode_patches: maps an int64 array of ascending row indices to their (len(indices), D)
            features, as an array or a tensor.
        read_patches: instead of `encode_patches`, maps the indices to an array, a tensor or a list
            with one image each. `predict_all` joins several slides' images for `encode_batch`.
        version: any text that changes when the slide's pixels or the encoder do. `predict_all`
            resumes a finished slide only if it has one.
        step: as for `Bag`.
        footprint: as for `Bag`.
        unit: as for `Bag`.
        mpp: as for `Bag`.
        extent: as for `Bag`.
        bounds_origin: as for `Bag`.
        resampled: as for `Bag`.
        simulated: as for `Bag`.
        extraction: as for `Bag`, such as {"encoder": "uni_v1"}. It must agree with the rule's.

    Raises:
        InputError: if the geometry is invalid, or not exactly one of the two functions is given.
    """

    def __init__(
        self,
        id: str,
        coords: Any,
        encode_patches: Callable[[Rows], Any] | None = None,
        *,
        read_patches: Callable[[Rows], Any] | None = None,
        version: str | None = None,
        step: float | None = None,
        footprint: float | None = None,
        unit: str = "px",
        mpp: float | None = None,
        extent: tuple[int, int] | None = None,
        bounds_origin: tuple[int, int] = (0, 0),
        resampled: bool = False,
        simulated: bool = False,
        extraction: Mapping[str, str | float] | None = None,
    ) -> None:
        self.id = str(id)
        functions = [value for value in (encode_patches, read_patches) if value is not None]
        if len(functions) != 1 or not callable(functions[0]):
            raise InputError(
                f"Slide {self.id!r}: give either `encode_patches` or `read_patches`, as a function "
                "of an array of row indices."
            )
        self.encode_patches, self.read_patches = encode_patches, read_patches
        self.version = None if version is None else str(version)
        coords = to_numeric_array(coords, np.float64, f"Slide {self.id!r}: coordinates")
        self.coords = parse_coords(np.atleast_1d(coords), f"Slide {self.id!r}")
        self._keywords: dict[str, Any] = {
            "step": step,
            "footprint": footprint,
            "unit": unit,
            "mpp": mpp,
            "extent": extent,
            "bounds_origin": bounds_origin,
            "resampled": resampled,
            "simulated": simulated,
            "extraction": extraction,
        }
        self._layout = Bag(self.id, np.zeros((len(self), 1)), self.coords, **self._keywords)

    def __len__(self) -> int:
        return len(self.coords)

    def __repr__(self) -> str:
        return f"LazyBag({self.id!r}, {len(self)} patches)"

    def get_layout(self, feature_dim: int) -> Bag:
        """Return a bag with this geometry, whose (N, `feature_dim`) zeros take no memory."""
        layout = copy.copy(self._layout)
        layout.features = np.broadcast_to(np.float32(0), (len(self), feature_dim))
        return layout

    def build_bag(self, rows: Rows, features: Features) -> Bag:
        """Return the bag of `rows`. An inferred step is that of the whole slide."""
        keywords = dict(self._keywords)
        if len(rows) < len(self):
            keywords["step"] = self._layout.step
        return Bag(self.id, features, self.coords[rows], **keywords)

    def request_whole_bag(self) -> PatchRequests[Bag]:
        """Request every patch, and return their bag."""
        rows = np.arange(len(self))
        return self.build_bag(rows, (yield PatchRequest(self, rows)))


class PatchRequest(NamedTuple):
    """A request for the features of ascending `rows`."""

    bag: LazyBag
    rows: Rows


type PatchRequests[Result] = Generator[PatchRequest, Features, Result]


class FeatureCache:
    """The features of one slide that have been encoded so far. No row is requested twice.

    Args:
        bag: the slide. A `Bag` has all its features already.
        feature_dim: the dimension that the encoder must return.
    """

    def __init__(self, bag: Bag | LazyBag, feature_dim: int) -> None:
        self._bag = bag
        self._rows: Rows = np.arange(0)
        self._features: Features = np.empty((0, feature_dim), np.float32)

    def request_rows(self, rows: Rows) -> PatchRequests[tuple[Bag, Rows]]:
        """Return a bag that holds the ascending `rows`, and their indices in it."""
        bag = self._bag
        if isinstance(bag, Bag):
            return bag, rows
        if len(new_rows := np.setdiff1d(rows, self._rows, assume_unique=True)):
            features = yield PatchRequest(bag, new_rows)
            if features.shape[1] != self._features.shape[1]:
                raise InputError(
                    f"Slide {bag.id!r}: the encoder returned {features.shape[1]} features a patch, "
                    f"not {self._features.shape[1]}. Use the encoder that the model was trained on."
                )
            positions = np.searchsorted(self._rows, new_rows)
            self._rows = np.insert(self._rows, positions, new_rows)
            self._features = np.insert(self._features, positions, features, axis=0)
        return bag.build_bag(self._rows, self._features), np.searchsorted(self._rows, rows)

    def get_features(self, rows: Rows) -> Features:
        """Return the features of `rows`, which have been requested."""
        if isinstance(self._bag, Bag):
            return self._bag.features[rows]
        return self._features[np.searchsorted(self._rows, rows)]


def parse_features(values: Any, patch_count: int, source: str) -> Features:
    """Return a copy of what the function `source` returned, as (`patch_count`, D) float32."""
    features = to_numeric_array(values, np.float32, f"The features from `{source}`")
    if features.ndim != 2 or len(features) != patch_count:
        raise InputError(
            f"`{source}` returned shape {features.shape} for {patch_count} patches. It must "
            f"return ({patch_count}, D), with one row for each."
        )
    return features.copy()  # The encoder may reuse its output buffer.
