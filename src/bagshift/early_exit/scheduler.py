"""Dynamic batching: the patch requests of many slides are joined into full encoder batches."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from bagshift.core.errors import InputError
from bagshift.early_exit.lazy_bag import Features, PatchRequest, PatchRequests, parse_features

DEFAULT_BATCH_SIZE = 128
MIN_WAITING_BATCHES = 4
"""With fewer, slides that need many rounds start late, and end the run in partial batches."""
MAX_SLIDES_IN_FLIGHT = 128
"""Each holds an open file. A round adds at least 3 patches, so these fill a batch of 384."""


class BatchEncoder(NamedTuple):
    """How the images from `LazyBag.read_patches` become features.

    Attributes:
        encode_batch: maps the joined images of several slides to (images, D) features.
        batch_size: a call gets a multiple of this many images, unless fewer are left.
        min_batch_count: slides are started until this many batches are waiting.
        max_batch_count: the most batches in one call.
    """

    encode_batch: Callable[[Any], Any] | None = None
    batch_size: int = DEFAULT_BATCH_SIZE
    min_batch_count: int = MIN_WAITING_BATCHES
    max_batch_count: int = 1


def encode_request(request: PatchRequest, batch_size: int = DEFAULT_BATCH_SIZE) -> Features:
    """Call the bag's `encode_patches`, on at most `batch_size` rows at a time."""
    bag, rows = request
    if bag.encode_patches is None:
        raise InputError(
            f"Slide {bag.id!r} has `read_patches`, which needs `encode_batch` of "
            "bagshift.predict_all. Give that, or give the bag `encode_patches`."
        )
    with torch.no_grad():
        return np.concatenate(
            [
                parse_features(bag.encode_patches(batch.copy()), len(batch), "encode_patches")
                for batch in np.split(rows, range(batch_size, len(rows), batch_size))
            ]
        )


@dataclass(eq=False)
class _WaitingJob[Result]:
    """A job, its request, and the features of the request's first `offset` rows."""

    job: PatchRequests[Result]
    request: PatchRequest
    offset: int = 0
    blocks: list[Features] = field(default_factory=list)
    error: InputError | None = None

    @property
    def remaining_count(self) -> int:
        return len(self.request.rows) - self.offset


def run_jobs[Result](
    jobs: Iterable[PatchRequests[Result]], encoder: BatchEncoder
) -> Iterator[Result]:
    """Yield each job's result as it finishes. Jobs start only as batches need them.

    If a slide cannot be read, an `InputError` is raised in its job, and the others continue.
    """
    new_jobs, batch_size = iter(jobs), encoder.batch_size
    queue: deque[_WaitingJob[Result]] = deque()

    def resume_job(job: PatchRequests[Result], response: Any) -> Iterator[Result]:
        """Run `job` until it has to wait for a batch, or yield its result."""
        while True:
            try:
                request = (job.throw if isinstance(response, InputError) else job.send)(response)
            except StopIteration as stop:
                result = stop.value
                break
            if request.bag.read_patches is not None and encoder.encode_batch is not None:
                queue.append(_WaitingJob(job, request))
                return
            response = _call_reader(encode_request, request, batch_size)
        yield result

    def count_waiting_rows() -> int:
        return sum(waiting.remaining_count for waiting in queue)

    try:
        while True:
            while (
                count_waiting_rows() < encoder.min_batch_count * batch_size
                and len(queue) < MAX_SLIDES_IN_FLIGHT
                and (job := next(new_jobs, None))
            ):
                yield from resume_job(job, None)
            if not queue:
                return
            row_count = min(count_waiting_rows(), encoder.max_batch_count * batch_size)
            _encode_rows(queue, row_count - row_count % batch_size or row_count, encoder)
            for waiting in [w for w in queue if w.error or not w.remaining_count]:
                queue.remove(waiting)
                yield from resume_job(waiting.job, waiting.error or np.concatenate(waiting.blocks))
    finally:
        for waiting in queue:
            waiting.job.close()


def _encode_rows(queue: Iterable[_WaitingJob[Any]], row_count: int, encoder: BatchEncoder) -> None:
    """Read and encode the first `row_count` waiting rows, and store the outcome in each job."""
    images_by_job: dict[_WaitingJob[Any], Any] = {}
    for waiting in queue:
        if not len(rows := waiting.request.rows[waiting.offset :][:row_count]):
            break
        images = _call_reader(_read_images, waiting.request._replace(rows=rows))
        if isinstance(images, InputError):
            waiting.error = images
        else:
            images_by_job[waiting] = images
            row_count -= len(rows)
    if images_by_job:
        _encode_images(images_by_job, encoder)


def _encode_images(images_by_job: dict[_WaitingJob[Any], Any], encoder: BatchEncoder) -> None:
    assert encoder.encode_batch is not None
    counts = list(map(len, images_by_job.values()))
    batch = _join_images(list(images_by_job.values()))
    try:
        with torch.no_grad():
            values = encoder.encode_batch(batch)
    except InputError as error:
        # Only one slide may be at fault, so each is tried separately.
        for waiting, images in images_by_job.items():
            if len(counts) == 1:
                waiting.error = error
            else:
                _encode_images({waiting: images}, encoder)
        return
    blocks = np.split(parse_features(values, sum(counts), "encode_batch"), np.cumsum(counts)[:-1])
    for waiting, block in zip(images_by_job, blocks, strict=True):
        waiting.blocks.append(block)
        waiting.offset += len(block)


def _read_images(request: PatchRequest) -> Any:
    bag, rows = request
    assert bag.read_patches is not None
    if len(images := bag.read_patches(rows.copy())) != len(rows):
        raise InputError(f"`read_patches` returned {len(images)} images for {len(rows)} indices.")
    # The next slide's reader may reuse the buffer, before the batch is joined.
    return (
        list(map(_copy_array, images)) if isinstance(images, list | tuple) else _copy_array(images)
    )


def _copy_array(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def _call_reader[T](function: Callable[..., T], *arguments: Any) -> T | InputError:
    """Return the result, or the error. Readers of damaged slides raise errors of many types."""
    try:
        return function(*arguments)
    except InputError as error:
        return error
    except Exception as error:
        return InputError(f"Reading its patches raised {type(error).__name__}: {error}")


def _join_images(parts: Sequence[Any]) -> Any:
    """Concatenate tensors, arrays or lists into one of the same type."""
    is_tensor = isinstance(parts[0], torch.Tensor)
    if not (is_tensor or isinstance(parts[0], np.ndarray)):
        return list(chain.from_iterable(parts))
    if len(shapes := {tuple(part.shape[1:]) for part in parts}) > 1:
        raise InputError(
            f"`read_patches` returned images of the shapes {sorted(shapes)}, which cannot share a "
            "batch. Resize them there, or return a list."
        )
    return torch.cat(list(parts)) if is_tensor else np.concatenate(parts)
