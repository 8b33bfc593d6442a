"""Generated cohorts with the real shapes and chunk layouts, and timing helpers."""

import os
import platform
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import torch

import bagshift
from bagshift.models.base import MILModel
from bagshift.models.catalogue import build
from bagshift.simulation.tissue import Tissue

FEATURE_DIM = 1536
CORE_PATCH_COUNT, PANDA_PATCH_COUNT, CAMELYON_PATCH_COUNT = 40, 512, 5137
"""Patches in a small core, in a capped biopsy and in the median lymph node."""
CHUNK_ROWS = {"TRIDENT": 1, "CLAM": 32}


def describe_cpu() -> str:
    """Return the CPU's name, with its family and SIMD level, as a VM may hide the model."""
    path = Path("/proc/cpuinfo")
    cpu_info = dict(re.findall(r"(.+?)\s*: (.*)", path.read_text())) if path.exists() else {}
    name = cpu_info.get("model name") or platform.processor() or platform.machine()
    family = f" (family {cpu_info['cpu family']})" if "cpu family" in cpu_info else ""
    simd_level = torch.backends.cpu.get_cpu_capability()
    return f"{name}{family}, {simd_level}, {torch.get_num_threads()} threads"


def measure_time[T](function: Callable[[], T], rounds: int = 1) -> tuple[float, T]:
    """Return the minimum wall time of `function` over `rounds` calls, and its result."""
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def measure_interleaved(functions: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """Return each function's minimum wall time. Interleaving spreads background load evenly."""
    return np.min(
        [[measure_time(function)[0] for function in functions] for _ in range(rounds)], axis=0
    ).tolist()


def format_speedup(baseline_seconds: float, seconds: float, unit: str = "") -> str:
    times = f"{baseline_seconds * 1e3:,.0f} ms against {seconds * 1e3:,.1f} ms{unit}"
    return f"{baseline_seconds / seconds:.1f}×  ({times})"


def make_bag(patch_count: int, seed: int = 0) -> bagshift.Bag:
    rng = np.random.default_rng(seed)
    features = rng.random((patch_count, FEATURE_DIM), dtype=np.float32) - 0.5
    return bagshift.Bag(f"slide_{seed:05d}", features, Tissue.generate(rng, patch_count, 2).coords)


def write_cohort(
    directory: Path, slide_count: int, patch_count: int, layout: str
) -> bagshift.Cohort:
    (directory / "features").mkdir(parents=True)
    slide_ids = []
    for seed in range(slide_count):
        bag = make_bag(patch_count, seed)
        with h5py.File(directory / "features" / f"{bag.id}.h5", "w") as file:
            rows = CHUNK_ROWS[layout]
            file.create_dataset("features", data=bag.features, chunks=(rows, FEATURE_DIM))
            coords = file.create_dataset("coords", data=bag.coords.astype(int), chunks=(rows, 2))
            if layout == "TRIDENT":
                coords.attrs["patch_size_level0"] = 256
        slide_ids.append(bag.id)
    labels = pd.DataFrame({"slide_id": slide_ids, "label": np.arange(slide_count) % 2})
    labels.to_csv(directory / "labels.csv", index=False)
    os.sync()  # Otherwise write-back would overlap the measurement.
    return bagshift.load_cohort(
        directory / "features", directory / "labels.csv", patient_column="slide_id"
    )


def make_model(architecture: str = "attention") -> MILModel:
    """Return a seeded, untrained model with the architecture's published sizes."""
    torch.manual_seed(0)
    return build(architecture, FEATURE_DIM, 2).eval()
