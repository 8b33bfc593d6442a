"""Time and peak memory of each stage as the cohort grows tenfold, and of the largest bags."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from bagshift.core.atomic_io import write_json
from bagshift.models.checkpoint import save_model
from benchmarks import common
from benchmarks.common import FEATURE_DIM, measure_time

PATCH_COUNT = 320
"""So that 2,000 bags and their store fit in 10 GB."""
STAGES = [
    "check",
    "prepare",
    "ingest",
    "split",
    "annotate",
    "train",
    "select",
    "evaluate",
    "report",
]
PARAMS = {
    "data": {"features": "features", "labels": "labels.csv", "patient_column": "slide_id"},
    "train": {"seeds": [1], "objectives": ["matched"], "alphas": [1], "epochs": 1},
}
LOAD_BAG_SCRIPT = """
import bagshift
bag, model = bagshift.read_bag("features/slide_00000.h5"), bagshift.load_model("model.safetensors")
"""


def measure_process(directory: Path, *arguments: str) -> tuple[float, float]:
    """Return the wall seconds and peak resident gigabytes of one Python process."""
    # A child inherits its parent's peak RSS, so a small launcher process starts it.
    launcher = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", launcher, sys.executable, *arguments]
    seconds, peak = measure_time(lambda: subprocess.check_output(command, cwd=directory))
    return seconds, int(peak) * (1 if sys.platform == "darwin" else 1024) / 1e9


def measure_audit(directory: Path) -> tuple[float, float]:
    save_model(common.make_model(), directory / "model.safetensors")
    inputs = ["--model", "model.safetensors", "--features", "features", "--labels", "labels.csv"]
    return measure_process(directory, "-m", "bagshift", "audit", *inputs, "--out", "out")


def measure_study(slide_count: int) -> dict[str, tuple[float, float]]:
    with TemporaryDirectory() as temporary:
        directory = Path(temporary)
        common.write_cohort(directory, slide_count, PATCH_COUNT, "TRIDENT")
        write_json(directory / "params.yaml", PARAMS)
        measurements = {
            stage: measure_process(directory, "-m", "bagshift", "stage", stage) for stage in STAGES
        }
        return measurements | {"bagshift audit": measure_audit(directory)}


def run() -> Iterator[tuple[str, str]]:
    small, large = measure_study(200), measure_study(2000)
    for name in small:
        (seconds, peak), (large_seconds, large_peak) = small[name], large[name]
        measurement = f"{seconds:.1f} → {large_seconds:.1f} s, {peak:.2f} → {large_peak:.2f} GB"
        yield f"{name}, 200 → 2,000 bags of {PATCH_COUNT}", measurement
    for patch_count in (100_000, 300_000):
        with TemporaryDirectory() as temporary:
            directory = Path(temporary)
            common.write_cohort(directory, 1, patch_count, "TRIDENT")
            seconds, peak = measure_audit(directory)
            features = f"of which {patch_count * FEATURE_DIM * 4 / 1e9:.2f} are features"
            yield (
                f"bagshift audit, {patch_count:,} patches",
                f"{seconds:.1f} s, {peak:.2f} GB, {features}",
            )
            seconds, peak = measure_process(
                directory, "-c", LOAD_BAG_SCRIPT + "bagshift.scan(model, bag)"
            )
            yield f"A scan, {patch_count:,} patches", f"{seconds:.1f} s, {peak:.2f} GB, {features}"
