"""A real Dask scheduler with worker processes on loopback, which run in another directory."""

import os
from contextlib import ExitStack

import factories
import numpy as np
import pandas as pd
import pytest
from lab_module import write_lab_files
from slides.factories import TISSUE_BOX, read_dataset, render_slide, save_encoder, write_slide
from study import studies

import bagshift
from bagshift.core.atomic_io import read_json
from bagshift.parallel import Compute
from bagshift.slides.extraction import extract
from bagshift.slides.settings import ExtractSettings
from bagshift.study import layout

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.slow

SELECTOR_THAT_KILLS_ONE_WORKER = """
import os, signal

def pick(bag):
    if bag.id == "s05" and os.getpid() != {pid}:
        try:
            os.rename("armed", "fired")
        except FileNotFoundError:
            return [0, 1]
        os.kill(os.getpid(), signal.SIGKILL)
    return [0, 1]
"""


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    """Two workers, each of which restarts when it is killed."""
    directory = tmp_path_factory.mktemp("cluster")
    loopback_options = (
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    )
    shared_options = (*loopback_options, "--scheduler-file", "scheduler.json")
    with ExitStack() as stack:
        scheduler_process = stack.enter_context(
            studies.start_program(directory, "dask", "scheduler", "--port", 0, *shared_options)
        )
        sizes = (
            "--nworkers",
            2,
            "--nthreads",
            1,
            "--memory-limit",
            0,
            "--local-directory",
            directory,
        )
        stack.enter_context(
            studies.start_program(directory, "dask", "worker", *sizes, *shared_options)
        )
        file = directory / "scheduler.json"
        studies.wait_until(
            lambda: file.exists() and file.read_text().endswith("}"), scheduler_process
        )
        address = read_json(file)["address"]
        with distributed.Client(
            address, timeout=studies.TIMEOUT_SECONDS, set_as_default=False
        ) as client:
            client.wait_for_workers(2, timeout=studies.TIMEOUT_SECONDS)
        yield address


def test_a_study_equals_the_serial_one_although_a_worker_is_killed(scheduler, tmp_path):
    train = {"policies": ["window(8)", "custom(mine.py:pick)"], "seeds": [1]}
    serial = studies.create_tiny_study(tmp_path / "serial")
    parallel = studies.create_tiny_study(tmp_path / "spread", compute={"scheduler": scheduler})
    for directory in (serial, parallel):
        (directory / "mine.py").write_text(SELECTOR_THAT_KILLS_ONE_WORKER.format(pid=os.getpid()))
        studies.edit_params(directory, train=train)
        (directory / "armed").touch()
        studies.run_stages(directory, "evaluate")
    assert (parallel / "fired").exists()
    process_query = (
        "SELECT value FROM tags WHERE key = 'mlflow.bagshift.process' AND run_uuid NOT IN "
        "(SELECT run_uuid FROM tags WHERE key = 'kind' AND value = 'study')"
    )
    pids = [
        int(value.rpartition(":")[2]) for (value,) in studies.query_mlflow(parallel, process_query)
    ]
    assert len(pids) == 2
    assert os.getpid() not in pids
    assert set(studies.summarize_mlflow(parallel)[0].values()) == {"FINISHED"}
    assert studies.read_checkpoints(parallel) == studies.read_checkpoints(serial)
    for directory in (layout.STORE, layout.EVALUATION):
        assert studies.read_files(parallel / directory) == studies.read_files(serial / directory)


def test_workers_fine_tune_a_module_to_the_serial_weights(scheduler, tmp_path):
    train = {"architecture": "lab_mil.py:LabMIL", "model_args": {"in_dim": 8}, "alphas": [0.5]}
    train |= {"init_checkpoint": "lab.pt", "probes": ["lab_mil.py:LabMIL"], "seeds": [1]}
    checkpoints = []
    for name, compute in (("serial", {}), ("spread", {"scheduler": scheduler})):
        directory = studies.create_tiny_study(tmp_path / name, train=train, compute=compute)
        write_lab_files(directory)
        studies.run_stages(directory, "evaluate")
        checkpoints.append(studies.read_checkpoints(directory))
    assert len(checkpoints[0]) == 4  # The original, one fine-tuned run, and two from scratch.
    assert checkpoints[0] == checkpoints[1]


def test_an_audit_equals_the_serial_one(scheduler):
    model, cohort = factories.make_model(), factories.make_cohort()
    settings = {"selectors": ["window(8)"], "draws": 2, "bootstrap": 20}
    serial = bagshift.audit(model, cohort, **settings)
    parallel = bagshift.audit(model, cohort, **settings, scheduler=scheduler)
    pd.testing.assert_frame_equal(parallel.predictions, serial.predictions)
    pd.testing.assert_frame_equal(parallel.contrasts, serial.contrasts)


def test_large_models_are_sent_in_fewer_jobs(scheduler, monkeypatch):
    model, sizes, original_map = factories.make_model(), [], Compute.map

    def record_job_sizes(self, function, jobs):
        sizes.extend(len(fold.cohort) for fold, _ in jobs)
        return original_map(self, function, jobs)

    model_bytes = sum(parameter.nbytes for parameter in model.parameters())
    monkeypatch.setattr("bagshift.inference.streaming.MAX_SCHEDULER_BYTES", 2 * model_bytes)
    monkeypatch.setattr("bagshift.inference.streaming.SLIDES_PER_BATCH", 1)
    monkeypatch.setattr(Compute, "map", record_job_sizes)
    bagshift.audit(model, factories.make_cohort(40), [], bootstrap=0, scheduler=scheduler)
    assert sizes == [20, 20]


def test_an_extraction_equals_the_serial_one(scheduler, tmp_path):
    for seed, name in enumerate("ab"):
        write_slide(tmp_path / f"slides/{name}.tiff", render_slide(TISSUE_BOX, seed=seed))
    settings = ExtractSettings(encoder=str(save_encoder(tmp_path / "encoder")))
    serial = extract(tmp_path / "slides", tmp_path / "serial", settings)
    parallel = extract(tmp_path / "slides", tmp_path / "spread", settings, Compute(1, scheduler))
    for name in "ab":
        np.testing.assert_allclose(
            read_dataset(parallel, name), read_dataset(serial, name), rtol=1e-5, atol=1e-6
        )


def test_input_error_of_a_worker_reaches_the_caller(scheduler):
    with pytest.raises(bagshift.InputError, match="windw"):
        list(Compute(scheduler=scheduler).map(bagshift.selector, ["window(8)", "windw(8)"]))
