import os
import signal
import socket
import threading
import time

import numpy as np
import psutil
import pytest
import torch

from bagshift import InputError, parallel
from bagshift.core.devices import resolve_device
from bagshift.parallel import Compute, map_in_threads


def find_worker_processes():
    return [
        child for child in psutil.Process().children() if "LokyProcess" in " ".join(child.cmdline())
    ]


def test_results_keep_job_order_regardless_of_completion_order(tmp_path):
    def run_job(number):
        while number == 0 and not (tmp_path / "3").exists():
            time.sleep(0.01)
        (tmp_path / str(number)).touch()
        return number, os.getpid()

    numbers, pids = zip(*Compute(workers=2).map(run_job, range(4)), strict=True)
    assert numbers == (0, 1, 2, 3)
    assert len(set(pids) - {os.getpid()}) == 2
    assert not find_worker_processes()


@pytest.mark.parametrize("thread_count", [0, 1, 3])
def test_thread_map_is_ordered_and_reads_a_bounded_number_of_items_ahead(thread_count):
    items = iter(range(100))
    results = map_in_threads(lambda number: number**2, items, thread_count, buffer_size=4)
    assert [next(results) for _ in range(3)] == [0, 1, 4]
    results.close()
    assert next(items) <= 3 + 4 * bool(thread_count)


def test_job_of_a_killed_worker_is_retried(tmp_path):
    def run_job(number):
        if number == 2 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return number * number

    assert list(Compute(workers=2).map(run_job, range(5))) == [0, 1, 4, 9, 16]
    assert (tmp_path / "killed").exists()


@pytest.mark.filterwarnings("default")
@pytest.mark.slow
def test_worker_is_not_restarted_after_its_memory_grows():
    def run_job(_):
        os.allocation = b"x" * 400_000_000
        time.sleep(1.1)  # loky checks memory once a second.
        return os.getpid()

    assert len(set(Compute(workers=2).map(run_job, range(4)))) <= 2


@pytest.mark.slow
def test_job_that_kills_every_worker_is_reported():
    with pytest.raises(InputError, match="Workers keep dying"):
        list(Compute(workers=2).map(lambda _: os.kill(os.getpid(), signal.SIGKILL), range(2)))


def test_error_stops_the_other_workers():
    def run_job(number):
        if number == 0:
            raise InputError("bad slide")
        signal.pause()

    with pytest.raises(InputError, match="bad slide"):
        list(Compute(workers=2).map(run_job, range(2)))
    assert not find_worker_processes()


def test_unpicklable_job_is_refused_with_its_cause():
    def run_annotated_job(number: OnlyForCheckers):  # noqa: F821
        return number

    lock = threading.Lock()
    for run_job, cause in ((run_annotated_job, "OnlyForCheckers"), (lambda _: lock, "lock")):
        with pytest.raises(InputError, match=f"cannot be sent to workers.*{cause}"):
            list(Compute(workers=2).map(run_job, range(2)))


def test_unreachable_scheduler_is_an_input_error(monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(parallel, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        compute = Compute(scheduler=f"tcp://127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(InputError, match="No Dask scheduler answers"):
            list(compute.map(abs, [1]))


def test_compute_normalises_its_arguments():
    assert Compute(None, None, None) == Compute()
    assert Compute(np.int64(2), device=torch.device("cuda", 1)) == Compute(2, device="CUDA:1")


@pytest.mark.parametrize(
    "arguments",
    [
        *({"workers": value} for value in (0, -1, 1.5, "2", True)),
        *({"scheduler": value} for value in ("", 8786)),
        *({"device": value} for value in ("gpu", "meta", "xla", "cuda:", "cuda:-1", "cuda:01", 0)),
    ],
    ids=str,
)
def test_invalid_argument_is_refused_by_name(arguments):
    with pytest.raises(InputError, match=next(iter(arguments))):
        Compute(**arguments)


@pytest.mark.parametrize(
    ("name", "gpu_count", "message"),
    [("cuda", 0, "no GPU"), ("cuda:7", 2, "2 GPUs"), ("cuda:256", 2, "2 GPUs"), ("mps", 0, "cpu")],
)
def test_unavailable_device_is_refused(monkeypatch, name, gpu_count, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu_count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    with pytest.raises(InputError, match=message):
        resolve_device(name)
