"""The job that a worker runs: slides or cases in, one feature file each out."""

import functools
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import h5py
import numpy as np
from filelock import BaseFileLock, FileLock, Timeout

from bagshift.core.errors import InputError, format_names
from bagshift.core.hashing import hash_json
from bagshift.slides.encoder_pool import EncoderPool
from bagshift.slides.images import VIEW_COUNT, crop_centre_views, read_image
from bagshift.slides.output import ExtractionOutput, RowIndex, save_image
from bagshift.slides.previews import render_preview
from bagshift.slides.reader import open_slide
from bagshift.slides.settings import ExtractSettings
from bagshift.slides.sources import BagSource
from bagshift.slides.tiled import Extractor, get_shared_extractor

GPU_TYPES = ("cuda", "mps")
CONCURRENT_GPU_SOURCE_COUNT = 4
"""Sources in progress for one GPU, so that hashing and masking one overlaps encoding another."""


@dataclass(frozen=True)
class BagOutcome:
    """What a job did with one source."""

    written: bool = False
    """False for a bag that already existed, and for a failure."""
    failure: str | None = None
    displaced: tuple[Path, ...] = ()
    """Images that took another name, because another writer's file has their default one."""


@dataclass(frozen=True)
class ExtractionJob:
    """The state that all workers of one run share.

    Attributes:
        run_id: with `settings`, the key of the worker's shared extractor.
        use_otsu: whether to override `settings.mask_method` with "otsu".
        devices: the devices of the run. Each worker process claims one.
        lock_directory: where local workers record their claims.
    """

    run_id: str
    settings: ExtractSettings
    use_otsu: bool
    output: ExtractionOutput
    devices: Sequence[str]
    lock_directory: Path

    def __call__(self, sources: Sequence[BagSource]) -> list[BagOutcome]:
        return list(self.extract_sources(sources))

    def extract_sources(self, sources: Sequence[BagSource]) -> Generator[BagOutcome]:
        """Yield the outcome of each source, in order.

        Raises:
            InputError: for a fault of the whole run. A fault of one source is in its outcome.
        """
        extractor = get_run_extractor(self.settings, self.run_id, self.use_otsu)
        if extractor.record["recipe"] != self.output.recipe:
            raise InputError(
                f"A worker loaded another version of {self.settings.encoder}. "
                "Give all workers the same weights and releases of BagShift, timm and torch."
            )
        if not self.output.features_directory.is_dir():
            raise InputError(
                f"A worker cannot see {self.output.directory}. Use a shared file system."
            )
        slot = claim_worker_slot(self.lock_directory)[0] if len(self.devices) > 1 else 0
        # The pool closes first, which cancels the batches that the source threads are waiting for.
        with (
            ThreadPoolExecutor(CONCURRENT_GPU_SOURCE_COUNT) as source_threads,
            extractor.create_pool(self.devices[slot % len(self.devices)]) as pool,
        ):
            output = replace(self.output, record=extractor.build_record(pool.precision))
            write_bag = BagWriter(extractor, pool, output).write_bag
            map_sources = source_threads.map if pool.device.type in GPU_TYPES else map
            yield from map_sources(write_bag, sources)


def get_run_extractor(settings: ExtractSettings, run_id: str, use_otsu: bool) -> Extractor:
    """Return the shared extractor, with Otsu's mask if `use_otsu`. The encoder is loaded once."""
    extractor = get_shared_extractor(settings, run_id)
    if not use_otsu:
        return extractor
    return replace(extractor, settings=settings.model_copy(update={"mask_method": "otsu"}))


@functools.lru_cache(maxsize=1)
def claim_worker_slot(lock_directory: Path) -> tuple[int, BaseFileLock]:
    """Return the lowest slot that no other live process holds, and the lock that holds it."""
    for slot in count():
        with suppress(Timeout):
            lock = FileLock(lock_directory / f"{slot}.lock")
            lock.acquire(blocking=False)
            break
    return slot, lock


@dataclass(frozen=True)
class BagWriter:
    """Extracts one source at a time into `output`. Several threads may use it at once."""

    extractor: Extractor
    pool: EncoderPool
    output: ExtractionOutput

    def write_bag(self, source: BagSource) -> BagOutcome:
        """Write the bag of `source`, unless it exists. After a failure, it has no bag."""
        try:
            return self._write_case(source) if source.is_case else self._write_slide(source)
        except InputError as error:
            self.output.archive_bag(source.id)
            return BagOutcome(failure=str(error))

    def _write_slide(self, source: BagSource) -> BagOutcome:
        output, content_hash = self.output, source.hash_contents()
        default_paths = output.get_image_paths(source.id)
        with open_slide(source) as reader:
            slide = self.extractor.tile_slide(source, reader, self.pool)
            fingerprint = hash_json([content_hash, slide.mpp])
            is_current = output.has_bag(source.id, fingerprint)
            if is_current and all(path.exists() for path in default_paths):
                return BagOutcome()
            exists = is_current or output.restore_bag(source.id, fingerprint)
            preview = render_preview(slide.thumbnail, slide.mask, len(slide))
            images = preview, slide.thumbnail, slide.contours()
            saved_paths = list(map(save_image, images, default_paths, strict=True))
            slide.check_not_empty(contours_path=saved_paths[-1])
            if not exists:
                index = RowIndex("coords", slide.coords, slide.grid_attributes)
                with slide.stream_features(np.arange(len(slide))) as blocks:
                    output.write_bag(source.id, blocks, index, fingerprint)
        displaced = tuple(path for path in saved_paths if path not in default_paths)
        return BagOutcome(written=not exists, displaced=displaced)

    def _write_case(self, source: BagSource) -> BagOutcome:
        nested = [
            path.relative_to(source.path) for path in source.files if path.parent != source.path
        ]
        if nested:
            raise InputError(
                f"{source.path} has images in subdirectories ({format_names(nested)}), which may "
                "be other cases. Put a case's images directly in its directory."
            )
        if not source.files:
            raise InputError(f"{source.path} holds no images. Add some, or remove the directory.")
        output, fingerprint = self.output, source.hash_contents()
        if output.has_bag(source.id, fingerprint) or output.restore_bag(source.id, fingerprint):
            return BagOutcome()

        def read_views(paths: Sequence[Path]) -> Iterator[np.ndarray]:
            settings, resample = self.extractor.settings, self.pool.encoder.preprocessing.resample
            for path in paths:
                yield from map(np.array, crop_centre_views(read_image(path), settings, resample))

        with self.pool.encode_items(source.files, read_views, VIEW_COUNT) as blocks:
            features = np.concatenate(list(blocks))
        names = np.array([path.name for path in source.files], dtype=h5py.string_dtype())
        index = RowIndex("names", names, {})
        output.write_bag(source.id, [(np.arange(len(names)), features)], index, fingerprint)
        return BagOutcome(written=True)
