"""Slide files as a source for `predict_all`. This module needs the extra `slides`."""

import logging
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from bagshift.core.errors import InputError, format_count
from bagshift.core.parameters import Parameter
from bagshift.data.bag import Bag
from bagshift.early_exit.lazy_bag import LazyBag
from bagshift.early_exit.predictor import check_bag
from bagshift.early_exit.reading_map import MAX_IMAGE_PX
from bagshift.early_exit.rule import Rule
from bagshift.early_exit.scheduler import MIN_WAITING_BATCHES, BatchEncoder
from bagshift.early_exit.sources import LocatedSlide, OpenedSlide, SlideSource, SlideStream
from bagshift.models.fingerprinting import probe_bags
from bagshift.slides.encoder_loading import resolve_encoder_location
from bagshift.slides.encoder_pool import EncoderPool
from bagshift.slides.reader import open_slide
from bagshift.slides.recipes import RECIPES, find_recipe_by_name
from bagshift.slides.settings import ExtractSettings
from bagshift.slides.sources import BagSource, find_sources
from bagshift.slides.tiled import Extractor, get_shared_extractor
from bagshift.slides.tiled_slide import encode_patches

logger = logging.getLogger("bagshift")

MAX_BATCHES_PER_CALL = 256
"""A slide that is read in full goes to the pool in long runs, where reading overlaps encoding."""
MAX_OPENING_THREADS = 8
"""Each holds a thumbnail and its masks, which take up to about 300 MB."""


@dataclass(frozen=True)
class SlideFileSource(SlideSource):
    """Slide files, of which only the requested patches are read and encoded."""

    sources: dict[str, BagSource]
    settings: ExtractSettings
    run_id: str
    extraction: dict[str, Any] | None
    """The record that the bags carry, in the terms of the tool that made the rule's features."""
    extractor_fingerprint: str = ""

    @classmethod
    def from_path(cls, path: Path, settings: ExtractSettings, rule: Rule | None) -> Self:
        """Find the slides at `path`, a file or a directory, and load the encoder."""
        _check_patch_source(settings, rule)
        sources, ignored = find_sources(path.absolute(), settings)
        if sources[0].is_case:
            raise InputError(
                f"{path} holds ordinary images, and no slides. Extract them, and give "
                f"{Parameter('features')}."
            )
        if ignored:
            logger.warning("Ignored %s, as no part of a slide.", format_count(len(ignored), "file"))
        settings = settings.model_copy(
            update={
                "encoder": resolve_encoder_location(settings.encoder),
                "coords": settings.coords and settings.coords.absolute(),
            }
        )
        extractor = get_shared_extractor(settings, run_id := uuid.uuid4().hex)
        return cls(
            {source.id: source for source in sources},
            settings,
            run_id,
            _translate_record(extractor, rule),
            extractor.record["recipe"],
        )

    @property
    def ids(self) -> list[str]:
        return list(self.sources)

    def select_slides(self, ids: Sequence[str]) -> Self:
        return replace(self, sources={slide_id: self.sources[slide_id] for slide_id in ids})

    def load_example(self, rule: Rule | None) -> Bag:
        """Return a bag of noise with the encoder's dimension and record, checked against `rule`."""
        noise = next(probe_bags(get_shared_extractor(self.settings, self.run_id).feature_dim))
        bag = Bag(self.ids[0], noise.features, noise.coords, mpp=1, extraction=self.extraction)
        check_bag(bag, None, rule)
        return bag

    @contextmanager
    def open_stream(self, device: str) -> Iterator[SlideStream]:
        extractor = get_shared_extractor(self.settings, self.run_id)
        if extractor.record["recipe"] != self.extractor_fingerprint:
            raise InputError(
                f"A worker loaded another version of {self.settings.encoder}. Give all workers "
                "the same weights and releases of BagShift, timm and torch."
            )
        with extractor.create_pool(device) as pool:
            slides = (
                (slide_id, partial(self._locate_slide, source, extractor, pool))
                for slide_id, source in self.sources.items()
            )
            encoder = BatchEncoder(
                partial(encode_patches, pool),
                pool.batch_size,
                max(pool.thread_count, MIN_WAITING_BATCHES),
                MAX_BATCHES_PER_CALL,
            )
            yield SlideStream(slides, encoder, min(pool.thread_count, MAX_OPENING_THREADS))

    def _locate_slide(
        self, source: BagSource, extractor: Extractor, pool: EncoderPool
    ) -> LocatedSlide:
        def open_file(stack: ExitStack) -> OpenedSlide:
            slide = extractor.tile_slide(source, stack.enter_context(open_slide(source)), pool)
            slide.check_not_empty()
            bag = LazyBag(
                slide.id,
                slide.coords,
                # The pool's threads read the pixels, so a batch holds only their addresses.
                read_patches=lambda rows: [(slide, row) for row in rows.tolist()],
                **slide.geometry,
                extraction=self.extraction,
            )
            return OpenedSlide(bag, slide.release_thumbnail(MAX_IMAGE_PX))

        try:
            # Hashing would read the whole file, and every write to it changes its ctime.
            stats = [path.stat() for path in source.input_files]
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
        versions = [[stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for stat in stats]
        settings = self.settings.model_dump(mode="json", exclude={"batch_size"})
        return LocatedSlide([versions, source.mpp, settings], open_file)


def _check_patch_source(settings: ExtractSettings, rule: Rule | None) -> None:
    """Raise an `InputError` if only one of the calibration and this run uses BagShift's grid."""
    calibrated = (rule and rule.extraction) or {}
    is_own_grid = "recipe" in calibrated and "patch_source" not in calibrated
    if calibrated and is_own_grid == bool(settings.coords):
        raise InputError(
            f"The rule was calibrated on BagShift's own grid. Leave {Parameter('coords')} out."
            if is_own_grid
            else "The rule was calibrated on another tool's patches. Give that tool's directory "
            f"`patches` as {Parameter('coords')}."
        )


def _translate_record(extractor: Extractor, rule: Rule | None) -> dict[str, Any] | None:
    """Return the extractor's record or, on another tool's patches, the one that tool would write.

    The tools name encoders differently, so only known recipes can be compared. Otherwise only one
    of the two records names an encoder, and the caller warns that it cannot be checked.

    Raises:
        InputError: if the rule is for another known encoder.
    """
    record, calibrated = dict(extractor.record), (rule and rule.extraction) or {}
    if rule is None or "recipe" in calibrated or not extractor.settings.coords:
        return record
    tiling = {name: value for name, value in extractor.tiling.items() if name != "patch_source"}
    expected = find_recipe_by_name(calibrated.get("encoder", ""))
    actual = extractor.encoder.recipe_name
    if not rule.feature_spec.records_encoder:
        return tiling | {"encoder": extractor.encoder.name}
    if expected is None or actual not in RECIPES:
        return tiling or None
    if expected != actual:
        raise InputError(
            f"is {actual}, and the rule was calibrated on {calibrated['encoder']!r}.",
            parameter="encoder",
        )
    return tiling | {"encoder": calibrated["encoder"]}
