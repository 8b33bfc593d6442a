"""Ordered parallel maps: over threads, forked processes, worker processes or a Dask cluster.

Each takes a function and its items, and lazily yields the results in the order of the items.
"""

import gc
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import (
    BrokenExecutor,
    CancelledError,
    Executor,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)
from contextlib import AbstractContextManager, chdir, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import cloudpickle

from bagshift.core.device_names import parse_device_name
from bagshift.core.errors import InputError, import_extra
from bagshift.core.gc_tuning import GC_THRESHOLD
from bagshift.core.parameters import (
    Parameter,
    ParameterFormat,
    get_parameter_format,
    use_parameter_format,
)

logger = logging.getLogger("bagshift")

CONNECT_TIMEOUT_SECONDS = 10
MAX_ATTEMPTS = 3
"""How many times a job may kill the local worker pool before the map fails."""
MIN_SLIDES_PER_FORK = 200
"""With fewer slides, starting a process costs about as much time as it saves."""
MAX_FORKS = 16
CAN_FORK = sys.platform == "linux"
"""Forking is unsafe or unavailable on other platforms."""

_job_lock = threading.Lock()
_inherited_function: Callable[[Any], Any]
"""In a forked process, the function that `map_in_forks` applies."""


@dataclass(frozen=True)
class Compute:
    """Where work runs. Workers must see the same files at the same absolute paths."""

    workers: int = 1
    """The number of local processes. For this and the other fields, None means the default."""
    scheduler: str | None = None
    """A Dask scheduler's address, such as tcp://127.0.0.1:8786. It overrides `workers`."""
    device: str = "auto"
    """cpu, cuda, cuda:N, or "auto" for CUDA if it is available."""

    def __post_init__(self) -> None:
        workers = 1 if self.workers is None else self.workers
        if isinstance(workers, bool) or not isinstance(workers, Integral) or workers < 1:
            raise InputError(f"must be a positive integer, not {workers!r}.", parameter="workers")
        if self.scheduler is not None and not (self.scheduler and isinstance(self.scheduler, str)):
            raise InputError(
                "must be a Dask scheduler's address, such as tcp://127.0.0.1:8786 or "
                f"`cluster.scheduler_address`, not {self.scheduler!r}.",
                parameter="scheduler",
            )
        object.__setattr__(self, "workers", int(workers))
        object.__setattr__(self, "device", parse_device_name(self.device))

    @property
    def is_distributed(self) -> bool:
        """Whether jobs are sent to other processes."""
        return self.scheduler is not None or self.workers > 1

    def map[T, R](
        self, function: Callable[[T], R], items: Iterable[T], *, use_fork_server: bool = False
    ) -> Iterator[R]:
        """Yield `function(item)` for each item, in order. A job is retried if its worker dies.

        With `use_fork_server`, local workers on Linux are forks of `start_fork_server`'s process.

        Raises:
            InputError: if the job cannot be pickled, the scheduler cannot be reached, or workers
                die repeatedly.
        """
        jobs = list(items)
        if self.scheduler is None and min(self.workers, len(jobs)) <= 1:
            yield from map(function, jobs)
            return
        _check_picklable(function, jobs[:1])
        run_job = partial(_run_job, Path.cwd(), get_parameter_format(), function)
        finished_count, crash_count = 0, 0
        while pending_jobs := jobs[finished_count:]:
            try:
                with self._open_executor(len(pending_jobs), use_fork_server) as executor:
                    futures = deque(executor.submit(run_job, job) for job in pending_jobs)
                    while futures:
                        result = futures.popleft().result()
                        finished_count, crash_count = finished_count + 1, 0
                        yield result
            except BrokenExecutor as error:
                # Dask raises only after it has retried the job on several workers.
                crash_count += 1
                if self.scheduler is not None or crash_count == MAX_ATTEMPTS:
                    raise InputError(
                        "Workers keep dying, most likely for lack of memory. Use fewer workers, "
                        "or give each more memory."
                    ) from error

    def _open_executor(
        self, job_count: int, use_fork_server: bool
    ) -> AbstractContextManager[Executor]:
        if self.scheduler is None:
            return _start_local_pool(min(self.workers, job_count), use_fork_server and CAN_FORK)
        return _connect_to_cluster(self.scheduler)


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int, buffer_size: int = 1
) -> Iterator[R]:
    """Yield `function(item)` in order, computing up to `buffer_size` results ahead.

    With a `thread_count` of 0, it runs in the calling thread. With 1, it prefetches.
    """
    if not thread_count:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(function, items, buffersize=buffer_size)


def map_in_forks[T, R](
    function: Callable[[T], R], items: Iterable[T], fork_count: int
) -> Iterator[R]:
    """Yield `function(item)` in order, from forked processes, for work that holds the GIL.

    A fork inherits the imported libraries, the models and `function`, so it starts immediately
    and `function` is never pickled. With a `fork_count` of 0, it runs in this process.
    """
    if not fork_count:
        yield from map(function, items)
        return
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(fork_count, context, _init_fork, (function, os.getpid())) as pool:
        with warnings.catch_warnings():
            # Python warns if other threads exist. The forks use none of those threads' locks.
            warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
            pool.submit(int)  # The first job starts the processes.
        yield from map(pickle.loads, pool.map(_call_in_fork, items, buffersize=2 * fork_count))


def choose_fork_count(slide_count: int) -> int:
    """Return the number of forks that speeds up work on `slide_count` slides: 0, or at least 2."""
    return limit_fork_count(slide_count // MIN_SLIDES_PER_FORK)


def limit_fork_count(job_count: int) -> int:
    """Return how many forks can run `job_count` jobs at once: 0, or at least 2."""
    if not CAN_FORK or multiprocessing.parent_process():  # A pool's worker has no spare cores.
        return 0
    # In a threaded application, a fork could inherit a held lock, such as matplotlib's.
    main_thread = threading.main_thread()
    if threading.current_thread() is not main_thread or any(
        not thread.daemon for thread in threading.enumerate() if thread is not main_thread
    ):
        return 0
    fork_count = min(job_count, MAX_FORKS)
    if fork_count > 1:
        torch = sys.modules.get("torch")
        fork_count = min(fork_count, torch.get_num_threads() if torch else count_cores())
    return fork_count if fork_count > 1 else 0


def start_fork_server(module: str) -> None:
    """Import `module` in a background process, so that workers forked from it need not.

    Such workers import `__main__` again, so only the command line can use them.
    """
    if CAN_FORK:
        from multiprocessing import forkserver

        forkserver.set_forkserver_preload([module])
        with _ignore_sigint():
            forkserver.ensure_running()


def count_cores() -> int:
    """Return the number of usable cores, within any container quota or SLURM CPU affinity."""
    from joblib import cpu_count

    return int(cpu_count())


def exit_with_process(pid: int) -> None:
    """Exit this process when process `pid` exits, since a killed parent cannot stop it."""
    import psutil

    def wait_and_exit() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()


def _check_picklable(*values: object) -> None:
    try:
        cloudpickle.dumps(values)
    except Exception as error:  # Pickling runs the user's code.
        raise InputError(
            f"A model, selector or analysis cannot be sent to workers ({error}). Its attributes, "
            "and the names in its annotations, must exist and be picklable. Fix that, or omit "
            f"{Parameter('workers')} and {Parameter('scheduler')}."
        ) from error


def _run_job[T, R](
    working_directory: Path, parameter_format: ParameterFormat, function: Callable[[T], R], item: T
) -> R:
    """Run one job in a worker, in the caller's `working_directory` if the worker can see it.

    Jobs run one at a time, since a Dask worker's threads share torch's seed and thread count.
    """
    with (
        _job_lock,
        use_parameter_format(parameter_format),
        chdir(working_directory if working_directory.is_dir() else Path.cwd()),
    ):
        return function(item)


@contextmanager
def _start_local_pool(worker_count: int, use_fork_server: bool) -> Iterator[Executor]:
    from joblib.externals import loky

    thread_count = max(1, count_cores() // worker_count)
    pool = loky.ProcessPoolExecutor(
        worker_count,
        context=multiprocessing.get_context("forkserver") if use_fork_server else None,
        initializer=_init_worker,
        initargs=(os.getpid(), thread_count),
        env={"OMP_NUM_THREADS": str(thread_count)},
    )
    try:
        # Start workers with SIGINT ignored, so that Ctrl-C prints no worker traceback.
        # Forks inherit that from their server, and waiting for it must be interruptible.
        with nullcontext() if use_fork_server else _ignore_sigint():
            pool.submit(int)
        yield pool
    finally:
        pool.shutdown(kill_workers=True)


def _init_worker(parent_pid: int, thread_count: int) -> None:
    from joblib.externals.loky import process_executor
    from threadpoolctl import threadpool_limits

    threadpool_limits(thread_count)  # A fork server has loaded its libraries without `env`.
    # loky restarts a worker that grows by 300 MB, with a warning, and importing torch does that.
    process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize
    gc.set_threshold(GC_THRESHOLD)
    exit_with_process(parent_pid)


@contextmanager
def _ignore_sigint() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield  # Only the main thread can set a signal handler.
        return
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)


@contextmanager
def _connect_to_cluster(address: str) -> Iterator[Executor]:
    distributed = import_extra("distributed", "cluster")
    try:
        client = distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address}: {error}") from error
    # Jobs include models by design, and their total size is bounded.
    warnings.filterwarnings("ignore", "Sending large graph", UserWarning)
    with client:
        if not client.nthreads():
            logger.warning("Waiting for a worker to join %s.", address)
        try:
            yield client.get_executor(pure=False)
        except distributed.KilledWorker as error:
            raise BrokenExecutor from error
        except CancelledError as error:
            raise InputError(
                f"The connection to the Dask scheduler at {address} was lost. Run again."
            ) from error


def _init_fork(function: Callable[[Any], Any], parent_pid: int) -> None:
    global _inherited_function
    _inherited_function = function
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP would deadlock, as its threads are not forked.
    gc.freeze()  # A collection would write to, and so copy, every inherited page.
    # Reopen the streams, since a progress bar's thread may have held their locks at the fork.
    sys.stdout, sys.stderr = (os.fdopen(fd, "w", buffering=1, closefd=False) for fd in (1, 2))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_with_process(parent_pid)


def _call_in_fork(item: Any) -> bytes:
    return cloudpickle.dumps(_inherited_function(item))
