"""All windows of a slide, against one plain forward pass per window."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.spatial import KDTree

import bagshift
from bagshift.selection.geometry import find_nearest_rows
from benchmarks import common
from benchmarks.common import CAMELYON_PATCH_COUNT, format_speedup, measure_time
from tests.reference_implementations import plain_forward


def run() -> Iterator[tuple[str, str]]:
    yield "CPU", common.describe_cpu()
    model, bag = common.make_model(), common.make_bag(CAMELYON_PATCH_COUNT)
    forward, features = plain_forward(model), torch.from_numpy(bag.features)
    windows = find_nearest_rows(bag.coords, bag.coords, 128)

    def run_baseline() -> np.ndarray:
        # The baseline is charged for a k-d tree search, but uses BagShift's windows so ties agree.
        KDTree(bag.coords).query(bag.coords, 128, workers=-1)
        with torch.inference_mode():
            return np.array([forward(features[rows]).softmax(-1) for rows in windows])

    baseline_seconds, expected = measure_time(run_baseline)
    seconds, scan = measure_time(lambda: bagshift.scan(model, bag), rounds=5)
    np.testing.assert_allclose(scan.probabilities, expected, rtol=0, atol=1e-5)
    yield f"All {CAMELYON_PATCH_COUNT:,} windows of 128", format_speedup(baseline_seconds, seconds)
    yield (
        "A certificate",
        f"{measure_time(lambda: bagshift.certify(model, bag), rounds=3)[0] * 1e3:.0f} ms",
    )
