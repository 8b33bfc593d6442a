"""Streaming slides through inference, on every core or on a cluster, in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import batched, chain
from threading import Lock

import torch

from bagshift.core.devices import limit_torch_threads, resolve_device
from bagshift.core.errors import InputError, raise_problems
from bagshift.core.progress import track_progress
from bagshift.data.bag import Bag
from bagshift.inference.folds import Fold
from bagshift.parallel import Compute, choose_fork_count, map_in_forks, map_in_threads

type Processor[R] = Callable[[Fold, Sequence[Bag], AbstractContextManager[object]], list[R]]
"""Its last argument is a lock to hold during work that is mostly Python. Threads that do such work
at once contend for the GIL. If they take turns, the other multiplies matrices meanwhile."""
type SlideBatch = list[str]
"""The ids of slides that are encoded together: one slide, or several small ones."""

PATCHES_PER_BATCH = 2048
SLIDES_PER_BATCH = 32
MAX_CONCURRENT_BATCHES = 4
"""Each batch in flight holds its features, so further cores go to torch instead."""
SMALL_SLIDE_PATCHES = 256
"""Up to about this many patches a slide's work is mostly Python, which threads cannot share."""
MAX_JOBS = 64
MIN_BATCHES_PER_JOB = 4
MAX_SCHEDULER_BYTES = 1 << 30
"""Each job carries the models, and a Dask scheduler holds all jobs at once."""


def stream_slides[R](
    processor: Processor[R], fold: Fold, compute: Compute, title: str, thread_safe: bool = True
) -> Iterator[tuple[str, R]]:
    """Yield each slide's id and what `processor` returns for it, in the cohort's order.

    Raises:
        InputError: at the end, listing every slide that could not be read.
    """
    batches = _make_batches(fold)
    process_locally = partial(_process_batches, processor, compute.device, thread_safe)
    outcomes: Iterator[R | InputError | None]
    if compute.is_distributed:
        groups = map(
            list, batched(batches, _count_batches_per_job(fold, len(batches)), strict=False)
        )
        jobs = [(_slice_fold(fold, group), group) for group in groups]
        outcomes = chain.from_iterable(compute.map(lambda job: list(process_locally(*job)), jobs))
    else:
        is_small = fold.shapes["n_patches"].mean() <= SMALL_SLIDE_PATCHES
        fork_count = choose_fork_count(len(fold.cohort)) if is_small else 0
        outcomes = process_locally(fold, batches, fork_count)
    problems = []
    for index, outcome in enumerate(track_progress(outcomes, title, len(fold.cohort))):
        if isinstance(outcome, InputError):
            problems.append(str(outcome))
        elif outcome is not None:
            yield fold.cohort.ids[index], outcome
    raise_problems(list(dict.fromkeys(problems)))


def _make_batches(fold: Fold) -> list[SlideBatch]:
    """Batch by the cohort alone, so that no rounding depends on where the work runs."""
    batches: list[SlideBatch] = []
    capacity = PATCHES_PER_BATCH if all(model.supports_packing for model in fold.models) else 0
    remaining = 0
    for slide_id, patch_count in zip(
        fold.cohort.ids, fold.shapes["n_patches"].tolist(), strict=True
    ):
        if patch_count > remaining or len(batches[-1]) == SLIDES_PER_BATCH:
            batches.append([])
            remaining = capacity
        batches[-1].append(slide_id)
        remaining -= patch_count
    return batches


def _count_batches_per_job(fold: Fold, batch_count: int) -> int:
    model_bytes = sum(weight.nbytes for model in fold.models for weight in model.parameters())
    job_count = max(1, min(MAX_JOBS, MAX_SCHEDULER_BYTES // max(model_bytes, 1)))
    return max(MIN_BATCHES_PER_JOB, -(-batch_count // job_count))


def _slice_fold(fold: Fold, batches: list[SlideBatch]) -> Fold:
    """Return only what a worker needs for `batches`."""
    cohort = replace(fold.cohort.subset(chain.from_iterable(batches)), development_sources={})
    return replace(fold, cohort=cohort, validation=None, validation_task=None)


def _process_batches[R](
    processor: Processor[R],
    device_name: str,
    thread_safe: bool,
    fold: Fold,
    batches: list[SlideBatch],
    fork_count: int = 0,
) -> Iterator[R | InputError | None]:
    """Yield each slide's result, its error, or None if it was skipped after another's error."""
    device = resolve_device(device_name)
    models = [model.to_device(device, device_name != "auto") for model in fold.models]
    fold, has_failed, python_lock = replace(fold, models=models), False, Lock()

    def read_bag(slide_id: str) -> Bag | InputError:
        try:
            return fold.cohort[slide_id]
        except InputError as error:
            return error.copy_without_traceback()

    def read_batch(batch: SlideBatch) -> list[Bag | InputError]:
        return list(map(read_bag, batch))

    def process_bags(bags: Sequence[Bag | InputError]) -> Sequence[R | InputError | None]:
        # After one error the remaining files are only read, to list the other bad ones quickly.
        nonlocal has_failed
        readable = [bag for bag in bags if isinstance(bag, Bag)]
        has_failed |= len(readable) < len(bags)
        if has_failed:
            return [None if isinstance(bag, Bag) else bag for bag in bags]
        try:
            return processor(fold, readable, python_lock)
        except InputError as error:
            has_failed = True
            return [error.copy_without_traceback()] * len(bags)

    def process_batch(batch: SlideBatch) -> Sequence[R | InputError | None]:
        return process_bags(read_batch(batch))

    core_count = torch.get_num_threads()
    concurrency = min(core_count, MAX_CONCURRENT_BATCHES, len(batches))
    is_on_cpu = device.type == "cpu"
    # On a GPU, reading bounds a model with cheap pooling. Any other needs the device's memory.
    if not thread_safe or not all(
        model.thread_safe and (is_on_cpu or model.has_cheap_pooling) for model in models
    ):
        reader_count = 1 if is_on_cpu else concurrency
        prefetched = map_in_threads(read_batch, batches, reader_count, reader_count)
        yield from chain.from_iterable(map(process_bags, prefetched))
    elif fork_count and is_on_cpu:
        yield from chain.from_iterable(map_in_forks(process_batch, batches, fork_count))
    else:
        # A spare thread uses the core of one that is waiting for the GIL.
        thread_count = min(concurrency + 1, MAX_CONCURRENT_BATCHES) if concurrency > 1 else 0
        with limit_torch_threads(core_count // concurrency):
            results = map_in_threads(process_batch, batches, thread_count, 2 * concurrency)
            yield from chain.from_iterable(results)
