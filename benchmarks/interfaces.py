"""Every feature through Python, the command line and `dvc repro`, on two simulated cohorts.

A Python call includes loading its inputs and saving its result, in a process that has already
imported the libraries. A command also includes start-up.
"""

import logging
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import chdir
from itertools import chain, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np
import pandas as pd

import bagshift
from bagshift.simulation.tissue import Tissue
from benchmarks.common import measure_time

FEATURE_DIM = 768
COHORT_SIZES = ((100, 200), (400, 1500))
"""The slide count and the median patch count."""
INPUTS = "--features features --labels labels.csv"
MODEL = f"--model python/train/model.safetensors {INPUTS}"
ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
}


def write_cohort(slide_count: int, median_patch_count: int) -> None:
    """Write TRIDENT's layout. Bag sizes are log-normal, and a positive slide has one lesion."""
    Path("features").mkdir()
    rng, rows = np.random.default_rng(slide_count), []
    for index in range(slide_count):
        coords = Tissue.generate(rng, int(median_patch_count * rng.lognormal(0, 0.6)), 2).coords
        features = rng.random((len(coords), FEATURE_DIM), dtype=np.float32) - 0.5
        distances = np.hypot(*(coords - rng.choice(coords)).T)
        features[distances < np.quantile(distances, 0.2), :64] += index % 2
        with h5py.File(f"features/slide_{index}.h5", "w") as file:
            file.create_dataset("features", data=features, chunks=(1, FEATURE_DIM))
            file.create_dataset("coords", data=coords.astype(int)).attrs["patch_size_level0"] = 256
        split = ("train", "val", "val", "test", "test")[index % 5]
        rows.append((f"slide_{index}", f"patient_{index}", index % 2, split, f"site {index % 3}"))
    columns = ["slide_id", "patient_id", "label", "split", "site"]
    pd.DataFrame(rows, columns=columns).to_csv("labels.csv", index=False)


def load_split(split: str) -> bagshift.Cohort:
    return bagshift.load_cohort("features", "labels.csv", split=split)


def load_model() -> object:
    return bagshift.load_model("python/train/model.safetensors")


def list_features() -> dict[str, tuple[Callable[[Path], object], str]]:
    """Return each feature's Python call, and its command's arguments without `--out`."""
    sizes = {"hidden": 256, "attention": 128}
    return {
        "train": (
            lambda out: bagshift.train(
                "attention",
                load_split("train"),
                validation=load_split("val"),
                epochs=2,
                out=out,
                **sizes,
            ),
            f"--model attention {INPUTS} --epochs 2 --hidden 256 --attention 128",
        ),
        "audit": (
            lambda out: bagshift.audit(load_model(), load_split("test")).save(out),
            f"{MODEL} --split test",
        ),
        "scan": (
            lambda out: bagshift.audit(load_model(), load_split("test"), scan={"size": 128}).save(
                out
            ),
            f"{MODEL} --split test --size 128",
        ),
        "plan": (
            lambda out: bagshift.plan(
                load_model(), load_split("test"), validation=load_split("val"), tolerance=0.05
            ).save(out),
            f"{MODEL} --split test --tolerance 0.05",
        ),
        "analyse": (
            lambda out: bagshift.analyse("python/audit", labels="labels.csv", by=["site"]).save(
                out
            ),
            "python/audit --labels labels.csv --by site",
        ),
        "compare": (
            lambda out: bagshift.compare("python/audit", "python/scan").save(out),
            "python/audit python/scan",
        ),
        "heatmap": (
            lambda out: bagshift.heatmap(load_model(), load_split("test")["slide_3"]).save(out),
            f"{MODEL} --slide slide_3",
        ),
        "calibrate": (
            lambda out: bagshift.calibrate(load_model(), load_split("test"), risk=0.1).save(out),
            f"{MODEL} --split test --risk 0.1",
        ),
        "predict": (
            lambda out: bagshift.predict_all(
                load_model(),
                load_split("val"),
                out,
                rule=bagshift.load_rule("python/calibrate"),
                verify_fraction=0.5,
            ),
            f"{MODEL} --split val --rule python/calibrate --verify-fraction 0.5",
        ),
        "monitor": (
            lambda out: bagshift.monitor(["python/predict"]).save(out),
            "python/predict",
        ),
    }


def run_command(command: str) -> None:
    subprocess.run(shlex.split(command), check=True, stdout=subprocess.DEVNULL, env=ENVIRONMENT)


def measure_features() -> Iterator[tuple[str, str]]:
    for name, (call, arguments) in list_features().items():
        command = f"bagshift {name} {arguments} --out command/{name}"
        call_seconds, _ = measure_time(lambda call=call, name=name: call(Path("python", name)))
        command_seconds, _ = measure_time(lambda command=command: run_command(command))
        yield name, f"Python {call_seconds:.1f} s, command {command_seconds:.1f} s"
    seconds, _ = measure_time(lambda: run_command(f"bagshift inspect {INPUTS}"))
    yield "inspect", f"command {seconds:.1f} s"


def measure_study() -> Iterator[tuple[str, str]]:
    """Time each stage of a default study with one seed, and then a rerun with nothing to do."""
    run_command(f"bagshift init study {INPUTS} --seed 1 --epochs 2")
    for title in ("dvc repro", "dvc repro, up to date"):
        options = {"cwd": "study", "stdout": subprocess.PIPE, "text": True, "env": ENVIRONMENT}
        starts = [("", time.perf_counter())]
        with subprocess.Popen(["dvc", "repro"], **options) as process:
            for line in process.stdout:
                if match := re.match(r"Running stage '(\w+)'", line):
                    starts.append((match[1], time.perf_counter()))
        assert process.returncode == 0
        starts.append(("", time.perf_counter()))
        stages = (f"{name} {end - start:.1f}" for (name, start), (_, end) in pairwise(starts[1:]))
        yield title, f"{starts[-1][1] - starts[0][1]:.1f} s: {', '.join(stages)}"


def run() -> Iterator[tuple[str, str]]:
    logging.getLogger("bagshift").setLevel(logging.ERROR)
    for index, (slide_count, patch_count) in enumerate(COHORT_SIZES):
        with TemporaryDirectory() as temporary, chdir(temporary):
            write_cohort(slide_count, patch_count)
            if not index:  # This imports the libraries.
                list_features()["train"][0](Path("warm-up"))
            for name, measurement in chain(measure_features(), measure_study()):
                yield f"{name}, {slide_count} slides of about {patch_count:,} patches", measurement
