"""One slide's reference bag, and a cache of the views drawn from it."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from bagshift.core.errors import InputError
from bagshift.data.bag import Bag
from bagshift.selection.geometry import Coords, find_nearest_rows, iter_windows, rank_components
from bagshift.selection.rng import make_key, make_keys, sample_uniform_rows
from bagshift.selection.views import Rows


class ViewSource(Protocol):
    """The part of a selector that a `Sampler` calls. It must be hashable."""

    def draw(self, sampler: Sampler, draws: Sequence[str]) -> list[Rows]: ...


class Sampler:
    """Draws views of one bag. Row indices refer to the reference bag, which is the capped bag.

    Views are cached, so a repeated request returns the same array object. Callers rely on that
    identity to pool a view once, however many selectors share it.

    Args:
        bag: the slide, or a patient's joined slides.
        stream: the seed, or another name for a sequence of random keys.
        cap: the maximum size of the reference bag.

    Attributes:
        size: the row count of the reference bag.
        whole: the view of all reference rows.
        stored: the index in `bag` of each reference row. It does not depend on `stream`.
    """

    def __init__(self, bag: Bag, stream: int | str = 0, cap: int | None = None) -> None:
        self.bag = bag
        self.stream = stream
        self.size = min(len(bag), cap or len(bag))
        self.whole: Rows = np.arange(self.size)
        self.stored: Rows = self.whole
        if self.size < len(bag):
            [self.stored] = sample_uniform_rows([make_key("cap", bag.id)], len(bag), self.size)
        self._view_cache: dict[ViewSource, dict[str, Rows]] = {}

    def views(self, selector: ViewSource, draws: Sequence[str]) -> list[Rows]:
        """Return the selector's view for each name in `draws`, drawing those not yet cached."""
        cache = self._view_cache.setdefault(selector, {})
        if missing_draws := [draw for draw in draws if draw not in cache]:
            for draw, rows in zip(missing_draws, selector.draw(self, missing_draws), strict=True):
                cache[draw] = self.whole if len(rows) == self.size else rows
        return [cache[draw] for draw in draws]

    def keys(self, selector: ViewSource | str, draws: Sequence[str]) -> list[int]:
        """Return a 64-bit key per draw, from the stream, the slide id and `str(selector)`."""
        return make_keys((self.stream, self.bag.id, selector), draws)

    def union(self, views: Sequence[Rows]) -> Rows:
        """Return the rows that are in any of `views`."""
        if len(views) == 1:
            return views[0]
        row_mask = np.zeros(self.size, dtype=bool)
        row_mask[np.concatenate(views)] = True
        return np.flatnonzero(row_mask)

    def take_reference_rows(self, values: NDArray) -> NDArray:
        """Return the reference rows of `values`, which has one row per stored patch."""
        return values if self.size == len(self.bag) else values[self.stored]

    @cached_property
    def parts(self) -> NDArray[np.int64] | None:
        """The slide index of each reference row in a joined bag, or None for a single slide."""
        return None if self.bag.parts is None else self.take_reference_rows(self.bag.parts)

    @cached_property
    def spans(self) -> list[slice]:
        """The range of reference rows of each slide that has any."""
        starts = [] if self.parts is None else (np.flatnonzero(np.diff(self.parts)) + 1).tolist()
        return [slice(start, stop) for start, stop in pairwise([0, *starts, self.size])]

    def find_slide_span(self, row: int) -> slice:
        """Return the range of reference rows of the slide that contains `row`."""
        return next(span for span in self.spans if row < span.stop)

    def windows(self, anchors: Sequence[int] | Rows, size: int) -> list[Rows]:
        """Return, per anchor, the `size` nearest rows of its slide, or all of a smaller slide."""
        anchors = np.asarray(anchors)
        if len(self.spans) == 1:
            if size >= len(self.coords):
                return [self.whole] * len(anchors)
            return list(find_nearest_rows(self.coords, self.coords[anchors], size))
        windows: dict[int, Rows] = {}
        for span in self.spans:
            indices = np.flatnonzero((span.start <= anchors) & (anchors < span.stop))
            if len(indices):
                coords, centres = self.coords[span], self.coords[anchors[indices]]
                rows = find_nearest_rows(coords, centres, min(size, len(coords)))
                windows.update(zip(indices.tolist(), rows + span.start, strict=True))
        return [windows[index] for index in range(len(anchors))]

    def iter_windows(self, size: int) -> Iterator[tuple[Rows, NDArray[np.int64]]]:
        """Yield batches of (anchors, windows), with each reference row as an anchor once.

        A batch lies on one slide, so its windows form an (anchors, window size) array.
        """
        for span in self.spans:
            coords = self.coords[span]
            for anchors, windows in iter_windows(coords, min(size, len(coords))):
                yield anchors + span.start, windows + span.start

    @property
    def used_step(self) -> bool:
        """Whether any view drawn so far depends on the bag's grid step."""
        return "components" in vars(self)

    @cached_property
    def features(self) -> NDArray[np.float32]:
        """The (size, feature_dim) features of the reference bag."""
        return self.take_reference_rows(self.bag.features)

    @cached_property
    def coords(self) -> Coords:
        """The (size, 2) coordinates of the reference bag. `InputError` if it has none."""
        if self.bag.coords is None:
            raise InputError(
                f"Slide {self.bag.id!r} has no coordinates. Use feature files that hold `coords` "
                "(CLAM's h5_files, not its pt_files), or only keep() and budget() selectors."
            )
        return self.take_reference_rows(self.bag.coords)

    @cached_property
    def components(self) -> NDArray[np.int64]:
        """The size rank of each reference row's connected component, with 0 for the largest.

        Components are measured before the cap, and those with no reference row are skipped.
        """
        if len(self.coords) == 1:
            return np.zeros(1, dtype=np.int64)
        if problem := self.bag.step_doubt:
            raise InputError(problem)
        grids = [
            (slide.coords, slide.step) for slide in self.bag.slides if slide.coords is not None
        ]
        ranks = self.take_reference_rows(rank_components(grids))
        return np.unique(ranks, return_inverse=True)[1]
