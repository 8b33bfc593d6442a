"""Helpers that create, edit and run a tiny study, and read its outputs."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import chdir, closing, contextmanager, suppress
from pathlib import Path

import factories
import pandas as pd
import psutil

from bagshift.core.atomic_io import read_json
from bagshift.data.store import write_bag
from bagshift.study import layout
from bagshift.study.params import Params
from bagshift.study.presets import merge_values
from bagshift.study.scaffold import create_study, write_params
from bagshift.study.stage_runner import STAGES, run_stage
from bagshift.study.yaml_files import format_yaml, read_yaml

SCRIPTS_DIRECTORY = Path(sys.executable).parent
TIMEOUT_SECONDS = 900
"""The limit of any wait for a process or a condition."""
TINY_PARAMS = {
    "name": "tiny",
    "data": {"features": "data/features", "labels": "data/labels.csv"},
    "views": {"budget": 8, "policies": ["budget(8)", "window(8)"]},
    "train": {"seeds": [1, 2], "objectives": ["matched"], "alphas": [0.5, 2], "epochs": 2}
    | {"batch_size": 8, "learning_rate": 0.03, "hidden": 8, "attention": 4},
    "select": {"draws": 2},
    "evaluate": {"draws": 2, "bootstrap": 100},
    "compute": {"workers": 1, "device": "cpu"},
}
ONE_RUN = {"seeds": [1], "alphas": [0.5]}


def write_cohort(directory, prefix="s", roles=("train",) * 24 + ("val",) * 8 + ("test",) * 32):
    rows = []
    for index, role in enumerate(roles):
        name, label = f"{prefix}{index:02d}", index % 2
        bag = factories.make_focal_bag(name, label, seed=[ord(prefix), index], patches=30)
        write_bag(directory / "features" / f"{name}.h5", bag)
        rows.append((name, f"patient {name}", label, role, "AB"[index // 2 % 2]))
    table = pd.DataFrame(rows, columns=["slide_id", "patient_id", "label", "split", "site"])
    table.to_csv(directory / "labels.csv", index=False)


def create_tiny_study(directory, **changes):
    create_study(directory, "panda", full=False, budget=None, data={})
    write_cohort(directory / "data")
    write_params(directory, Params.parse(merge_values(TINY_PARAMS, changes)))
    return directory


def shrink_study(directory, **changes):
    """Reduce a preset to one small run."""
    edit_params(directory, **{key: TINY_PARAMS[key] for key in ("select", "evaluate", "compute")})
    edit_params(directory, train=ONE_RUN | {"epochs": 1, "hidden": 16, "attention": 8})
    edit_params(directory, **changes)


def edit_params(directory, **changes):
    path = directory / layout.PARAMS
    path.write_text(format_yaml(merge_values(read_yaml(path), changes)))


@contextmanager
def edit_labels(directory):
    table = pd.read_csv(directory / "data/labels.csv", dtype=str)
    yield table
    table.to_csv(directory / "data/labels.csv", index=False)


def run_stages(directory, last="register", first="check"):
    """Run the stages in this process. `check` comes first, as it does under DVC."""
    with chdir(directory):
        for name in dict.fromkeys(["check", *STAGES[STAGES.index(first) : STAGES.index(last) + 1]]):
            run_stage(name)


def copy_study(source, target):
    return Path(shutil.copytree(source, target))


def read_checkpoints(directory):
    """Return each listed checkpoint's bytes, by part, configuration and seed index."""
    return {
        (part, configuration, seed_index): (directory / layout.CHECKPOINTS / file).read_bytes()
        for part, configurations in read_json(directory / layout.RUNS).items()
        for configuration, files in configurations.items()
        for seed_index, file in enumerate(files)
    }


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.name[0] != ".")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def query_mlflow(directory, sql):
    with closing(sqlite3.connect(directory / "mlruns/mlflow.db")) as connection:
        return connection.execute(sql).fetchall()


def summarize_mlflow(directory):
    """Return each active run's status by its id, and the number of model versions."""
    runs = query_mlflow(
        directory, "SELECT run_uuid, status FROM runs WHERE lifecycle_stage = 'active'"
    )
    return dict(runs), len(query_mlflow(directory, "SELECT version FROM model_versions"))


def wait_until(condition, process=None):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        assert process is None or process.poll() is None, "the process ended early"
        time.sleep(0.05)
    return result


def make_environment(**changes):
    path = f"{SCRIPTS_DIRECTORY}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path, "OMP_NUM_THREADS": "1"} | changes


def run_program(directory, program, *arguments, status=0, **options):
    """Run a program that is installed beside Python, and return all that it printed."""
    with start_program(
        directory, program, *arguments, stdout=subprocess.PIPE, **options
    ) as process:
        output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
    assert process.returncode == status, output
    return output


@contextmanager
def start_program(directory, program, *arguments, **options):
    """Start a program in a new process group, and kill that group after the block."""
    defaults = {
        "env": make_environment(),
        "stdout": subprocess.DEVNULL,
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    }
    with subprocess.Popen(
        [SCRIPTS_DIRECTORY / program, *map(str, arguments)],
        cwd=directory,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **defaults | options,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
