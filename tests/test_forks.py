"""Many small slides, and a report's figures, go to forked processes, with the same results."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import factories
import h5py
import numpy as np
import pandas as pd
import pytest

import bagshift
from bagshift import parallel
from bagshift.analyses.base import Analysis
from bagshift.core.devices import limit_torch_threads
from bagshift.core.errors import InputError
from bagshift.data.features import hdf5

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks.")


@pytest.fixture(autouse=True)
def allow_forks(monkeypatch):
    """Hide pytest's parent process, and any threads that libraries started in other tests."""
    monkeypatch.setattr(parallel.multiprocessing, "parent_process", lambda: None)
    list_threads, existing_threads = threading.enumerate, set(threading.enumerate())
    monkeypatch.setattr(threading, "enumerate", lambda: [*set(list_threads()) - existing_threads])


@pytest.fixture
def features_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(parallel, "MIN_SLIDES_PER_FORK", 5)
    monkeypatch.setattr(hdf5, "MIN_CACHE_AGE_SECONDS", -1)
    for bag in factories.make_cohort(40, patches=30):
        with h5py.File(tmp_path / f"{bag.id}.h5", "w") as file:
            file["features"], file["coords"] = bag.features, bag.coords
    return tmp_path


def run_audit(features_directory, thread_count, **settings):
    with limit_torch_threads(thread_count):
        cohort = bagshift.load_cohort(features_directory)
        return bagshift.audit(
            factories.make_model(), cohort, ["window(8)"], bootstrap=0, **settings
        )


@pytest.mark.slow
def test_forked_audit_equals_the_serial_audit(features_directory):
    class ProcessIds(Analysis):
        name = "process_ids"

        def on_slide(self, slide):
            return {"process": os.getpid()}

    forked = run_audit(features_directory, 2, analyses=[ProcessIds()])
    assert os.getpid() not in set(forked.tables["process_ids"]["process"])
    assert sum(str(features_directory) in version[0] for version in hdf5._layout_cache) == 40
    pd.testing.assert_frame_equal(
        forked.predictions, run_audit(features_directory, 1).predictions, check_exact=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["damaged", "NaN"])
def test_every_invalid_file_is_reported(features_directory, fault):
    first, *_, last = sorted(features_directory.iterdir())
    for path in (first, last):
        with h5py.File(path, "r+") as file:
            file["features"][0] = np.nan
        if fault == "damaged":
            path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(InputError, match=rf"(?s){first.name}.*{fault}.*{last.name}"):
        run_audit(features_directory, 2)


@pytest.mark.slow
def test_forked_report_equals_the_serial_report(features_directory, tmp_path_factory):
    result = run_audit(features_directory, 1, scan={"size": 8})

    def save_files(thread_count):
        directory = tmp_path_factory.mktemp("report")
        with limit_torch_threads(thread_count):
            assert parallel.limit_fork_count(4) == (thread_count if thread_count > 1 else 0)
            result.save(directory)
        paths = [directory / "report.html", *directory.glob("figures/*"), *directory.glob("maps/*")]
        return {path.relative_to(directory): path.read_bytes() for path in paths}

    forked = save_files(2)
    assert {".svg", ".pdf", ".png"} <= {path.suffix for path in forked}
    assert forked == save_files(1)


def test_threaded_application_does_not_fork():
    with limit_torch_threads(2):
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(parallel.limit_fork_count, 4).result() == 0
            assert parallel.limit_fork_count(4) == 0
        assert parallel.limit_fork_count(4) == 2
