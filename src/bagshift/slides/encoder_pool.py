"""A thread pool that reads images and runs an encoder on them, in overlapping batches."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from itertools import batched, islice
from typing import Self

import numpy as np
import torch

from bagshift.core.errors import InputError
from bagshift.slides.encoders import PatchEncoder
from bagshift.slides.settings import ExtractSettings

CPU_BATCH_SIZE, GPU_BATCH_SIZE = 8, 128
MAX_TASK_SIZE = 128
"""Patches that one thread reads in sequence, decoding each tile that they share only once."""
SPARE_GPU_THREAD_COUNT = 2
"""Threads beyond one per core, since some are waiting for the GPU."""


class EncoderPool:
    """One thread per core, each of which reads a batch and then encodes it. A context manager.

    Torch is limited to one thread in each. Its intra-op threads would synchronise at every layer,
    and would make features depend on the number of cores. On a GPU, the threads queue their
    batches asynchronously, so the others keep reading while it works.

    Attributes:
        precision: the autocast dtype that `settings` and the device resolve to.
        batch_size: the images in one forward pass.
        thread_count: the batches that can be in progress at once.
    """

    def __init__(
        self, encoder: PatchEncoder, settings: ExtractSettings, device: torch.device
    ) -> None:
        self.encoder, self.device = encoder, device
        self.precision = settings.precision or encoder.get_default_precision(device)
        is_cpu = device.type == "cpu"
        self.batch_size = settings.batch_size or (CPU_BATCH_SIZE if is_cpu else GPU_BATCH_SIZE)
        self._core_count = torch.get_num_threads()
        self.thread_count = self._core_count + (0 if is_cpu else SPARE_GPU_THREAD_COUNT)
        self._executor = ThreadPoolExecutor(self.thread_count, initializer=_limit_torch_threads)
        self._gpu_lock = threading.Lock()
        encoder.model.to(device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """Cancel the queued tasks, and wait for the running ones."""
        self._executor.shutdown(cancel_futures=True)
        torch.set_num_threads(self._core_count)

    @contextmanager
    def map[T, R](self, function: Callable[[T], R], tasks: Iterable[T]) -> Iterator[Iterator[R]]:
        """Yield an iterator of results in order, with a bounded number of tasks submitted ahead.

        No task is still running after the block, so the caller may then close what they read.
        """
        pending: deque[Future[R]] = deque()
        futures = (self._executor.submit(function, task) for task in tasks)

        def iterate_results() -> Iterator[R]:
            pending.extend(islice(futures, 2 * self.thread_count))
            while pending:
                result = pending[0].result()
                pending.popleft()
                pending.extend(islice(futures, 1))
                yield result

        try:
            yield iterate_results()
        finally:
            wait([future for future in pending if not future.cancel()])

    def encode_items[T](
        self,
        items: Sequence[T],
        read_images: Callable[[Sequence[T]], Iterable[np.ndarray]],
        view_count: int = 1,
    ) -> AbstractContextManager[Iterator[np.ndarray]]:
        """Return a context manager for an iterator of consecutive blocks of features.

        Args:
            items: what to encode, such as patch coordinates. Each becomes one float32 row.
            read_images: yields `view_count` (side, side, 3) uint8 arrays for each item of a slice.
            view_count: the images of one item, whose features are concatenated.
        """
        items_per_batch = max(1, self.batch_size // view_count)

        def encode_task(task_items: Sequence[T]) -> np.ndarray:
            images = map(self.encoder.preprocessing.prepare_image, read_images(task_items))
            batches = batched(images, items_per_batch * view_count, strict=False)
            features = np.concatenate([self._encode_batch(batch) for batch in batches])
            return features.reshape(len(task_items), -1)

        return self.map(encode_task, self._split_tasks(items, items_per_batch))

    def _split_tasks[T](self, items: Sequence[T], items_per_batch: int) -> Iterator[Sequence[T]]:
        """Yield slices of whole batches, which shrink near the end so that no thread is idle."""
        start = 0
        while start < len(items):
            size = min(MAX_TASK_SIZE, (len(items) - start) // self.thread_count)
            size = max(1, size // items_per_batch) * items_per_batch
            yield items[start : start + size]
            start += size

    def _encode_batch(self, images: Sequence[torch.Tensor]) -> np.ndarray:
        try:
            if self.device.type == "cuda":
                features = self._encode_on_cuda(images)
            elif self.device.type == "cpu":
                features = self.encoder(torch.stack(list(images)), self.precision).numpy()
            else:
                with self._gpu_lock:
                    batch = torch.stack(list(images)).to(self.device)
                    features = self.encoder(batch, self.precision).cpu().numpy()
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"{self.device} ran out of memory at batch_size={self.batch_size}. Lower it."
            ) from error
        if not np.isfinite(features).all():
            advice = "Check its weights" if self.precision == "float32" else "Set precision=float32"
            raise InputError(
                f"The encoder gave NaN or infinite features at precision={self.precision}. "
                f"{advice}."
            )
        return features

    def _encode_on_cuda(self, images: Sequence[torch.Tensor]) -> np.ndarray:
        """Queue the upload, the forward pass and the download, and wait outside the lock."""
        with torch.cuda.device(self.device):
            shape = len(images), *images[0].shape
            batch = torch.empty(shape, dtype=images[0].dtype, pin_memory=True)
            torch.stack(list(images), out=batch)
            finished = torch.cuda.Event(blocking=True)
            with self._gpu_lock:
                features = self.encoder(batch.to(self.device, non_blocking=True), self.precision)
                features = features.contiguous().to("cpu", non_blocking=True)
                finished.record()
            finished.synchronize()
        return features.numpy()


def _limit_torch_threads() -> None:
    # The first call initialises this thread from the process-wide count, which would undo the next.
    torch.get_num_threads()
    torch.set_num_threads(1)
