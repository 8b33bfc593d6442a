"""Inferring the stride (`step`) of a patch grid from the patches' coordinates."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

GRID_TOLERANCE = 0.02
"""The deviation from the grid, as a fraction of the step, that rounded coordinates can have."""
MIN_OUTLIER_FRACTION = 0.1
"""The fraction of irregular patches above which tissue borders are not a plausible cause."""


class Spacing(NamedTuple):
    step: float | None
    """The median Chebyshev distance from a patch to its nearest neighbour."""
    sparse: bool = False
    """Whether the patches appear to be sampled from a grid with a smaller step."""
    overlapping: bool = False
    """Whether many patches are closer than `step`, which then does not estimate their size."""


def estimate_spacing(coords: NDArray[Any]) -> Spacing:
    """Estimate the spacing of (N, 2) `coords`.

    CLAM starts a new lattice at each contour, so the minimum gap and the GCD would be wrong.
    """
    points = np.sort(coords[:, 0] + 1j * coords[:, 1], kind="stable")
    points = np.concatenate([points[:1], points[1:][points[1:] != points[:-1]]])
    if len(points) < 2:
        return Spacing(None)
    if step := _find_lattice_step(points):
        return Spacing(step)

    from scipy.spatial import KDTree

    positions = points.view(np.float64).reshape(-1, 2)
    distances, nearest = (
        result[:, 0] for result in KDTree(positions).query(positions, k=[2], p=np.inf)
    )
    # The lower median is an observed distance, unlike the mean of the middle two.
    step = float(np.quantile(distances, 0.5, method="lower"))
    offsets = (positions[nearest] - positions) / step
    off_grid_fraction = (np.abs(offsets - offsets.round()) > GRID_TOLERANCE).any(axis=1).mean()
    isolated_fraction = (distances > step * (1 + GRID_TOLERANCE)).mean()
    crowded_fraction = (distances < step * (1 - GRID_TOLERANCE)).mean()
    # Random sampling isolates patches, and taking every k-th patch gives an oblique lattice.
    sparse = min(isolated_fraction, off_grid_fraction) >= MIN_OUTLIER_FRACTION or (
        off_grid_fraction > 0.5 and crowded_fraction < MIN_OUTLIER_FRACTION
    )
    return Spacing(step, bool(sparse), bool(crowded_fraction >= MIN_OUTLIER_FRACTION))


def _find_lattice_step(points: NDArray[np.complex128]) -> float | None:
    """Return the step if `points` form one dense, exact lattice. This avoids the k-d tree.

    `points` are sorted by x and then y, so consecutive points are usually neighbours.
    """
    gaps = points[1:] - points[:-1]
    step = np.abs(gaps).min()
    steps = (points - points[0]).view(np.float64) / step
    mostly_adjacent = 2 * np.count_nonzero(gaps == 1j * step) >= len(points)
    return float(step) if mostly_adjacent and (steps == steps.round()).all() else None


def infer_step(coords: NDArray[Any]) -> float | None:
    """Return the distance between neighbouring patches, or None for a single position."""
    return estimate_spacing(coords).step
