"""Detection of bags that are visibly unlike a rule's calibration slides (distribution shift)."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bagshift.core.settings import Settings
from bagshift.selection.views import Rows
from bagshift.stats.sample import Floats

RANGE_FACTOR = 2
"""How far beyond the calibration's range a bag may lie. Reading 3% of ordinary slides in full
would cap the saving at 33 times, so the range itself is too strict."""


class InputRange(Settings):
    """The lowest and the highest values that calibration saw."""

    patch_count: tuple[int, int]
    """Of a whole slide, after any cap."""
    feature_scale: tuple[float, float]
    """The root mean square of the features of a view."""

    def describe_patch_count(self, patch_count: int) -> str:
        """Return why a slide of `patch_count` patches is out of range, or ""."""
        return _describe_outlier("patch count", patch_count, self.patch_count, ",")

    def describe_feature_scale(self, feature_scale: float) -> str:
        """Return why a view whose features have this scale is out of range, or ""."""
        return _describe_outlier("feature scale", feature_scale, self.feature_scale, ".3g")


def compute_feature_scales(features: NDArray[np.float32], views: Sequence[Rows]) -> Floats:
    """Return (V,), the root mean square of the (N, D) `features` in each view."""
    squares = np.einsum("nd,nd->n", features, features, dtype=np.float64) / features.shape[1]
    return np.sqrt([squares[rows].mean() for rows in views])


def _describe_outlier(name: str, value: float, bounds: tuple[float, float], style: str) -> str:
    low, high = bounds
    if low / RANGE_FACTOR <= value <= high * RANGE_FACTOR:
        return ""
    return f"{name} {value:{style}}; calibration saw {low:{style}} to {high:{style}}"
