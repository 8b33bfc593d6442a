"""From files to predictions, against a baseline loop of one forward pass per view.

The baseline is the faster of plain PyTorch and torchmil. It receives precomputed views, and
validates nothing. BagShift's time is that of a whole `bagshift.audit` without intervals.
"""

import math
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np
import torch
import torchmil.models as torchmil
from torch import nn

import bagshift
from bagshift.data.features import hdf5
from bagshift.models.base import MILModel
from bagshift.models.checkpoint import save_model
from bagshift.models.linear import Linear
from bagshift.selection import presets
from bagshift.selection.sampler import Sampler
from benchmarks import common
from benchmarks.common import (
    CAMELYON_PATCH_COUNT,
    CORE_PATCH_COUNT,
    FEATURE_DIM,
    PANDA_PATCH_COUNT,
    format_speedup,
    measure_interleaved,
    measure_time,
)
from tests.reference_implementations import plain_forward

POLICIES = presets.add_reference_and_controls(presets.get_default_policies())
PROTOCOL = presets.add_reference_and_controls(
    [*POLICIES, *presets.make_component_selectors(), *presets.make_aggregation_selectors(128)]
)
MIN_BASELINE_SECONDS = 0.3
SLOW_SECONDS = 4
"""Work that takes this long is timed once."""
Forward = Callable[[torch.Tensor], torch.Tensor]


def make_torchmil_forward(architecture: str) -> Forward | None:
    """Return torchmil's model of the same sizes, or None if it has none."""
    embed = nn.Sequential(nn.Linear(FEATURE_DIM, 512), nn.ReLU())
    gated = {"in_shape": (FEATURE_DIM,), "att_dim": 256, "gated": True, "feat_ext": embed}
    factories = {
        "attention": lambda: torchmil.ABMIL(**gated),
        "clam_sb": lambda: torchmil.CLAM_SB(**gated),
        "dsmil": lambda: torchmil.DSMIL((FEATURE_DIM,), att_dim=128, nonlinear_q=True),
        "transmil": lambda: torchmil.TransMIL((FEATURE_DIM,), n_heads=8, n_landmarks=256),
    }
    if architecture not in factories:
        return None
    network = factories[architecture]().eval()
    return lambda features: network(features[None])[0]


def run_baseline(
    model: MILModel, forward: Forward, file: Path, view_groups: list[list[np.ndarray]]
) -> np.ndarray:
    """Return each view group's mean probabilities. A shared view is predicted once."""
    with h5py.File(file) as h5_file, torch.inference_mode():
        features = torch.from_numpy(h5_file["features"][()])
        views = {id(rows): rows for group in view_groups for rows in group}
        bags = (
            features if len(rows) == len(features) else features[rows] for rows in views.values()
        )
        outputs = torch.stack([forward(bag).reshape(-1) for bag in bags])
        by_view = dict(zip(views, model.probabilities(outputs).numpy(), strict=True))
    return np.array(
        [np.mean([by_view[id(rows)] for rows in group], axis=0) for group in view_groups]
    )


def compare_with_baseline(
    architecture: str, directory: Path, selectors: list, slide_count: int
) -> tuple[float, float]:
    """Return seconds per slide for the baseline, which runs only a few, and for BagShift."""
    model = common.make_model(architecture)
    cohort = bagshift.load_cohort(directory / "features", directory / "labels.csv")
    cohort = cohort.subset(cohort.ids[:slide_count])
    files = [directory / f"features/{slide_id}.h5" for slide_id in cohort.ids]
    sampler, draws = Sampler(cohort[cohort.ids[0]]), list(map(str, range(10)))
    view_groups = [
        [sampler.whole],
        *(
            group
            for selector in selectors[1:]
            for group in selector.draw_view_groups(sampler, draws)
        ),
    ]

    def run_audit() -> bagshift.AuditResult:
        hdf5._layout_cache.clear()  # Each round opens the files, as a first audit does.
        return bagshift.audit(model, cohort, selectors, bootstrap=0)

    seconds, result = measure_time(run_audit)
    baseline_seconds, expected = measure_time(
        lambda: run_baseline(model, plain_forward(model), files[0], view_groups)
    )
    actual = result.predictions[result.predictions["slide_id"] == cohort.ids[0]]
    np.testing.assert_allclose(actual[["prob_0", "prob_1"]], expected, rtol=0, atol=1e-5)

    baseline_files = files[: math.ceil(MIN_BASELINE_SECONDS / baseline_seconds)]
    is_slow = baseline_seconds > SLOW_SECONDS
    forwards = [None if is_slow else plain_forward(model), make_torchmil_forward(architecture)]
    baselines = [
        lambda forward=forward: [
            run_baseline(model, forward, file, view_groups) for file in baseline_files
        ]
        for forward in filter(None, forwards)
    ]
    repeat_seconds, *baseline_times = measure_interleaved(
        [run_audit, *baselines], rounds=1 if is_slow or seconds > SLOW_SECONDS else 2
    )
    return min([baseline_seconds, *(total / len(baseline_files) for total in baseline_times)]), min(
        seconds, repeat_seconds
    ) / slide_count


def measure_lower_bound(directory: Path, patch_count: int) -> float:
    """Return seconds per slide to read its bytes and run the encoder's matmuls at peak rate."""
    files = sorted(directory.glob("features/*.h5"))
    buffer = bytearray(files[0].stat().st_size)

    def read_files() -> None:
        for file in files:
            with file.open("rb", buffering=0) as raw:
                raw.readinto(buffer)

    x = torch.randn(1024, FEATURE_DIM)
    with torch.inference_mode():
        layers = [Linear(FEATURE_DIM, 512), nn.Linear(FEATURE_DIM, 512)]
        product = min(measure_time(lambda layer=layer: layer(x), rounds=50)[0] for layer in layers)
    return (
        measure_time(read_files, rounds=3)[0] / len(files)
        + product * patch_count / 1024 * (FEATURE_DIM + 512) / FEATURE_DIM
    )


def measure_command(*arguments: object) -> float:
    command = [str(Path(sys.executable).with_name("bagshift")), *map(str, arguments)]
    return measure_time(lambda: subprocess.run(command, check=True, capture_output=True))[0]


def measure_audit_command(directory: Path, slide_count: int, patch_count: int) -> tuple[str, str]:
    save_model(common.make_model(), model := directory / "model.safetensors")
    inputs = ["--features", directory / "features", "--labels", directory / "labels.csv"]
    seconds = measure_command("audit", "--model", model, *inputs, "--out", directory / "out")
    return f"bagshift audit, {slide_count:,} slides of {patch_count:,} patches", f"{seconds:.1f} s"


def run() -> Iterator[tuple[str, str]]:
    yield "CPU", common.describe_cpu()
    yield "bagshift --help", f"{measure_command('--help'):.2f} s"
    for patch_count, slide_count in ((PANDA_PATCH_COUNT, 200), (CAMELYON_PATCH_COUNT, 64)):
        with TemporaryDirectory() as temporary:
            yield from _measure_trident_cohort(Path(temporary), patch_count, slide_count)
        with TemporaryDirectory() as temporary:
            common.write_cohort(directory := Path(temporary), slide_count // 2, patch_count, "CLAM")
            speedup = format_speedup(
                *compare_with_baseline("attention", directory, POLICIES, slide_count // 2)
            )
            yield f"attention, 41 views, {patch_count:,} patches, CLAM's files", speedup
    with TemporaryDirectory() as temporary:
        common.write_cohort(directory := Path(temporary), 6000, CORE_PATCH_COUNT, "TRIDENT")
        yield measure_audit_command(directory, 6000, CORE_PATCH_COUNT)


def _measure_trident_cohort(
    directory: Path, patch_count: int, slide_count: int
) -> Iterator[tuple[str, str]]:
    common.write_cohort(directory, slide_count, patch_count, "TRIDENT")
    timings, lower_bound = {}, measure_lower_bound(directory, patch_count)
    for name, selectors in (("41 views", POLICIES), ("full protocol", PROTOCOL)):
        timings[name] = compare_with_baseline("attention", directory, selectors, slide_count)
        lower_bound = min(
            lower_bound, measure_lower_bound(directory, patch_count)
        )  # Background load would inflate it.
    for name, (baseline_seconds, seconds) in timings.items():
        yield (
            f"attention, {name}, {patch_count:,} patches",
            format_speedup(baseline_seconds, seconds, " a slide"),
        )
        yield "  as a multiple of the floor", f"{seconds / lower_bound:.2f}"
    subset_size = slide_count // (4 if patch_count > PANDA_PATCH_COUNT else 2)
    for name, count in {
        "clam_sb": subset_size,
        "clam_mb": subset_size,
        "dsmil": subset_size,
        "transmil": 1,
    }.items():
        speedup = format_speedup(*compare_with_baseline(name, directory, POLICIES, count))
        yield f"{name}, 41 views, {patch_count:,} patches", speedup
    yield measure_audit_command(directory, slide_count, patch_count)
