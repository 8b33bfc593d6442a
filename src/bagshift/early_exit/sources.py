"""Where `predict_all` gets its slides: from a cohort's feature files, or from the user's bags."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Self

from PIL import Image

from bagshift.core.errors import InputError, format_count, format_names
from bagshift.core.parameters import Parameter
from bagshift.data.bag import Bag
from bagshift.data.cohort import Cohort
from bagshift.early_exit.lazy_bag import LazyBag
from bagshift.early_exit.predictor import check_bag
from bagshift.early_exit.rule import Rule
from bagshift.early_exit.scheduler import BatchEncoder, run_jobs

logger = logging.getLogger("bagshift")

MAX_EXAMPLE_ATTEMPTS = 20
"""If none of this many slides is readable and suits the rule, the whole run is refused."""


class OpenedSlide(NamedTuple):
    """A slide whose patches can be read."""

    bag: Bag | LazyBag
    thumbnail: Image.Image | None = None


class LocatedSlide(NamedTuple):
    """A slide that has not been opened, since an earlier run may have predicted it."""

    content: Any
    """JSON values that change whenever the slide does. None if there are no such values."""
    open: Callable[[ExitStack], OpenedSlide]
    """Its argument receives the files to close after the prediction."""


class SlideStream(NamedTuple):
    """A source's slides in one process."""

    slides: Iterable[tuple[str, Callable[[], LocatedSlide]]]
    """Each slide's id, and the function that locates it."""
    encoder: BatchEncoder
    thread_count: int
    """The threads that may locate and open slides ahead of the prediction."""


class SlideSource(ABC):
    """The slides of one run. Workers receive pickled subsets."""

    extractor_fingerprint: str = ""
    """The hash of BagShift's encoder and tiling, if it encodes the patches."""

    @property
    @abstractmethod
    def ids(self) -> list[str]:
        """The slides' ids. Empty for an iterator, which is read only once."""

    @abstractmethod
    def select_slides(self, ids: Sequence[str]) -> Self:
        """Return the source of only these slides."""

    @abstractmethod
    def load_example(self, rule: Rule | None) -> Bag:
        """Return a bag of the slides' kind, or raise an `InputError` if they do not suit `rule`."""

    @abstractmethod
    def open_stream(self, device: str) -> AbstractContextManager[SlideStream]:
        """Return a context manager for the slides, with any encoder on `device`."""


def find_first_valid[T](slide_ids: Sequence[str], load: Callable[[str], T]) -> T:
    """Return `load` of the first slide for which it raises no `InputError`, or raise the first."""
    errors = []
    for slide_id in slide_ids[:MAX_EXAMPLE_ATTEMPTS]:
        try:
            return load(slide_id)
        except InputError as error:
            errors.append(error)
    raise errors[0]


@dataclass(frozen=True)
class CohortSource(SlideSource):
    """Slides whose features are already extracted."""

    cohort: Cohort

    @property
    def ids(self) -> list[str]:
        return self.cohort.ids

    def select_slides(self, ids: Sequence[str]) -> Self:
        return replace(self, cohort=replace(self.cohort.subset(ids), development_sources={}))

    def load_example(self, rule: Rule | None) -> Bag:
        if unlisted := self.cohort.unlisted_ids:
            logger.warning(
                "Warning: No answer is given for %s that the table does not list: %s. Leave %s "
                "out to predict every file.",
                format_count(len(unlisted), "feature file"),
                format_names(unlisted, 20),
                Parameter("labels"),
            )

        def load_bag(slide_id: str) -> Bag:
            check_bag(bag := self.cohort[slide_id], None, rule)
            return bag

        return find_first_valid(self.ids, load_bag)

    def open_stream(self, device: str) -> AbstractContextManager[SlideStream]:
        slides = ((slide_id, partial(self._locate_slide, slide_id)) for slide_id in self.ids)
        return nullcontext(SlideStream(slides, BatchEncoder(), thread_count=0))

    def _locate_slide(self, slide_id: str) -> LocatedSlide:
        return _locate_bag(self.cohort[slide_id])


@dataclass(frozen=True)
class IterableSource(SlideSource):
    """The user's `LazyBag`s or `Bag`s. An iterator's are created only as they are needed."""

    first_bag: Bag | LazyBag
    other_bags: Iterable[Bag | LazyBag]
    encoder: BatchEncoder

    @classmethod
    def from_bags(cls, bags: Iterable[Any], encoder: BatchEncoder, rule: Rule | None) -> Self:
        """Validate the first bag, and all of a sequence."""
        validated = _validate_bags(bags, encoder)
        if (first_bag := next(validated, None)) is None:
            raise InputError("There are no slides to predict.")
        other_bags = list(validated) if isinstance(bags, Sequence) else validated
        if rule is None and isinstance(first_bag, LazyBag):
            # Only real features reveal the task, and without a rule all are read in any case.
            [first_bag] = run_jobs([first_bag.request_whole_bag()], encoder)
        return cls(first_bag, other_bags, encoder)

    @property
    def ids(self) -> list[str]:
        return [bag.id for bag in self._iter_bags()] if isinstance(self.other_bags, list) else []

    def select_slides(self, ids: Sequence[str]) -> Self:
        selected_ids = set(ids)
        first_bag, *other_bags = (bag for bag in self._iter_bags() if bag.id in selected_ids)
        return replace(self, first_bag=first_bag, other_bags=other_bags)

    def load_example(self, rule: Rule | None) -> Bag:
        if isinstance(bag := self.first_bag, LazyBag):
            assert rule is not None
            bag = bag.get_layout(rule.n_features)
        check_bag(bag, None, rule)
        return bag

    def open_stream(self, device: str) -> AbstractContextManager[SlideStream]:
        slides = ((bag.id, partial(_locate_bag, bag)) for bag in self._iter_bags())
        # The user's reader need not be thread-safe.
        return nullcontext(SlideStream(slides, self.encoder, thread_count=0))

    def _iter_bags(self) -> Iterator[Bag | LazyBag]:
        return chain([self.first_bag], self.other_bags)


def _validate_bags(bags: Iterable[Any], encoder: BatchEncoder) -> Iterator[Bag | LazyBag]:
    seen_ids = set()
    for bag in bags:
        if not isinstance(bag, Bag | LazyBag):
            raise InputError(
                f"Each slide must be a LazyBag or a Bag, not a {type(bag).__name__}. For slide "
                "files, give the path of their directory."
            )
        if bag.id in seen_ids:
            raise InputError(f"Several bags have the id {bag.id!r}. Give each a unique id.")
        if isinstance(bag, LazyBag) and bag.read_patches and encoder.encode_batch is None:
            raise InputError(f"Slide {bag.id!r} has `read_patches`, so give `encode_batch` too.")
        seen_ids.add(bag.id)
        yield bag


def _locate_bag(bag: Bag | LazyBag) -> LocatedSlide:
    layout, version = (bag, "") if isinstance(bag, Bag) else (bag.get_layout(1), bag.version)
    geometry = [
        [s.stored_step, s.stored_footprint, s.unit, s.mpp, s.resampled, s.bounds_origin, s.extent]
        for s in layout.slides
    ]
    evidence = None if layout.evidence is None else layout.evidence.tolist()
    content = [layout.fingerprint, geometry, layout.extraction, layout.names, evidence]
    content += [layout.simulated, version]
    return LocatedSlide(None if version is None else content, lambda _: OpenedSlide(bag))
