"""Minibatches: several slides concatenated into one feature matrix, with all their views."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from bagshift.core.devices import copy_to_device
from bagshift.data.bag import Bag
from bagshift.data.cohort import Cohort
from bagshift.parallel import map_in_threads
from bagshift.selection.base import Selector
from bagshift.selection.rng import sample_uniform_rows, shuffle_names
from bagshift.selection.sampler import Sampler
from bagshift.selection.views import Rows, Views

MAX_PRELOAD_BYTES = 64 << 20
"""A cohort up to this size is held in memory. A larger one is streamed, one chunk ahead."""
MAX_PREDRAWN_PATCHES = 1 << 21
"""A small cohort's views are drawn for several epochs in one call, which amortises its cost."""
MAX_CHUNK_BYTES = 16 << 20
MAX_CHUNK_STEPS = 32
"""Lightning's hooks cost an eighth of a small step, so it receives minibatches in chunks."""
CUDA_READER_COUNT = 4
"""A GPU outruns one reader. On a CPU, more would take cores from the training itself."""
MIN_FREE_DEVICE_FRACTION = 0.5
"""Slides stay on a GPU after their first epoch, while this fraction of its memory is free."""


def preload_if_small(cohort: Cohort) -> Cohort:
    """Return `cohort`, with its bags in memory if they fit in `MAX_PRELOAD_BYTES`."""
    if _count_feature_bytes(cohort) > MAX_PRELOAD_BYTES:
        return cohort
    return replace(cohort, sources={bag.id: bag for bag in cohort})


def _count_feature_bytes(cohort: Cohort) -> int:
    return 4 * int((cohort.table["n_patches"] * cohort.table["n_features"]).sum())


def _drop_features(bag: Bag) -> Bag:
    """Return a copy with the same geometry, and only the first column of the features."""
    if bag.parts is not None:
        return Bag.joined(bag.id, map(_drop_features, bag.slides))
    bag = copy.copy(bag)
    bag.features = bag.features[:, :1].copy()
    return bag


@dataclass(frozen=True)
class Deletion(Selector):
    """Patch dropout: a uniformly drawn number of patches, up to half, is deleted."""

    name = "deletion"

    def draw(self, sampler: Sampler, draws: Sequence[str]) -> list[Rows]:
        size = sampler.size
        return [
            sample_uniform_rows([key], size, size - key % (size // 2 + 1))[0]
            for key in sampler.keys(self, draws)
        ]


@dataclass(frozen=True, eq=False)
class Minibatch:
    slide_indices: list[int]
    """Indices into the training cohort."""
    features: torch.Tensor
    """The slides' capped features, concatenated, on the training device."""
    views: Views
    """The first selector's view of each slide, then the second's, and so on."""
    bags: list[Bag]
    """The capped bags, for their geometry, or none unless the loader has `with_bags`."""


class MinibatchLoader:
    """Iterates over the minibatches of `epoch`, in chunks of consecutive steps.

    The order and the views depend only on the seed and the epoch. For a CUDA `device`, parallel
    readers copy the features from pinned memory while earlier steps run.
    """

    def __init__(
        self,
        cohort: Cohort,
        selectors: Sequence[Selector],
        batch_size: int,
        seed: int,
        cap: int | None,
        with_bags: bool = False,
    ) -> None:
        self.cohort, self.selectors, self.with_bags = cohort, selectors, with_bags
        # The remainder is spread over the steps, so that no minibatch is below `batch_size`.
        self.step_count = max(1, len(cohort) // batch_size)
        steps_that_fit = MAX_CHUNK_BYTES * self.step_count // _count_feature_bytes(cohort)
        self.chunk_size = int(np.clip(steps_that_fit, 1, MAX_CHUNK_STEPS))
        self.stream, self.cap = f"training {seed}", cap
        self.epoch, self.device = 0, torch.device("cpu")
        self._resident_slides: dict[str, tuple[Bag, torch.Tensor]] = {}
        self._slide_indices = {slide_id: index for index, slide_id in enumerate(cohort.ids)}
        patch_count = cohort.table["n_patches"].sum()
        self._predrawn_epoch_count = int(np.clip(MAX_PREDRAWN_PATCHES // patch_count, 1, 10))
        self._predrawn_views: dict[tuple[str, int], Sequence[Rows]] = {}

    def __len__(self) -> int:
        return -(-self.step_count // self.chunk_size)

    def __iter__(self) -> Iterator[list[Minibatch]]:
        # This must be a generator: on resume, Lightning calls `iter` before `epoch` is set.
        slide_ids = np.array(shuffle_names(self.cohort.ids, self.stream, self.epoch), dtype=object)
        steps = np.array_split(slide_ids, self.step_count)
        chunks = (
            steps[start : start + self.chunk_size]
            for start in range(0, self.step_count, self.chunk_size)
        )
        reader_count = int(_count_feature_bytes(self.cohort) > MAX_PRELOAD_BYTES)
        if self.device.type == "cuda":
            reader_count = CUDA_READER_COUNT if all(s.thread_safe for s in self.selectors) else 1
            reader_count *= len(self._resident_slides) < len(self.cohort)
        yield from map_in_threads(
            lambda chunk: list(map(self._collate, chunk)), chunks, reader_count, reader_count
        )

    def _load_slide(self, slide_id: str) -> tuple[Sampler, torch.Tensor]:
        """Return the slide's sampler, and its capped features on the device."""
        if slide_id in self._resident_slides:
            bag, features = self._resident_slides[slide_id]
            return Sampler(bag, self.stream, self.cap), features
        sampler = Sampler(self.cohort[slide_id], self.stream, self.cap)
        features = torch.from_numpy(sampler.features)
        if self.device.type != "cuda":
            return sampler, features
        with torch.cuda.stream(self._copy_stream):
            features = copy_to_device(features, self.device)
        self._copy_stream.synchronize()  # Only this reader waits.
        features.record_stream(torch.cuda.default_stream(self.device))
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.device)
        if free_bytes > MIN_FREE_DEVICE_FRACTION * total_bytes:
            reads_features = any(selector.uses("custom") for selector in self.selectors)
            bag = sampler.bag if reads_features else _drop_features(sampler.bag)
            self._resident_slides[slide_id] = bag, features
        return sampler, features

    @cached_property
    def _copy_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def _collate(self, slide_ids: np.ndarray) -> Minibatch:
        samplers, matrices = zip(*map(self._load_slide, slide_ids), strict=True)
        offsets = np.cumsum([0, *(sampler.size for sampler in samplers[:-1])])
        views = [
            offset + rows
            for selector_views in zip(*map(self._take_views, samplers), strict=True)
            for offset, rows in zip(offsets, selector_views, strict=True)
        ]
        features = matrices[0] if len(matrices) == 1 else torch.cat(matrices)
        slide_indices = [self._slide_indices[slide_id] for slide_id in slide_ids]
        bags = [
            s.bag if s.size == len(s.bag) else _drop_features(s.bag).take(s.stored)
            for s in (samplers if self.with_bags else ())
        ]
        return Minibatch(slide_indices, features, Views.from_rows(views), bags)

    def _take_views(self, sampler: Sampler) -> Sequence[Rows]:
        """Return each selector's view of the sampler's slide for the current epoch."""
        slide_id = sampler.bag.id
        if (slide_id, self.epoch) not in self._predrawn_views:
            epochs = range(self.epoch, self.epoch + self._predrawn_epoch_count)
            draws = list(map(str, epochs))
            by_selector = [sampler.views(selector, draws) for selector in self.selectors]
            for epoch, views in zip(epochs, zip(*by_selector, strict=True), strict=True):
                self._predrawn_views[slide_id, epoch] = views
        return self._predrawn_views.pop((slide_id, self.epoch))
