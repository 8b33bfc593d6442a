"""A priority order on CAMELYON16's real grids and lesions, with a simulated detector and score."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

import bagshift
from bagshift.models.base import MILModel
from bagshift.selection.rng import make_key
from bagshift.selection.views import Views
from benchmarks.stopping.replay import Replay, Results

RISK = 0.02
DETECTED_FRACTION = 0.2
"""The detector finds any tile with at least this fraction of tumour."""
SMOOTHING_TILES = 3
SEED_COUNT = 8
"""A few of the smallest lesions set the limit, so the saving varies much with their noise."""
MAX_SMALL_LESION_TILES = 5


class TumourDetector(MILModel[torch.Tensor]):
    """Its logit is positive if any tile of a view has `DETECTED_FRACTION` of tumour."""

    def __init__(self) -> None:
        super().__init__(n_features=2, n_outputs=1)

    def encode(self, features: torch.Tensor, coords: torch.Tensor | None = None) -> torch.Tensor:
        return torch.where(features[:, 1:] >= DETECTED_FRACTION, 4.0, -4.0)

    def pool(self, state: torch.Tensor, views: Views) -> torch.Tensor:
        return torch.from_numpy(np.maximum.reduceat(state.numpy()[views.rows], views.offsets[:-1]))


def simulate_score(
    bag: bagshift.Bag, seed: int, separation: float, use_contrast: bool = False
) -> np.ndarray:
    """Return separation × √(tumour fraction), plus noise whose unit variance is half smooth.

    With `use_contrast`, subtract the mean score of each tile's neighbourhood.
    """
    rng = np.random.default_rng(make_key("score", seed, bag.id))
    cells = np.rint((bag.coords - bag.coords.min(axis=0)) / bag.step).astype(int)
    shape, indices = cells.max(axis=0) + 1, tuple(cells.T)
    smooth = gaussian_filter(rng.standard_normal(shape), SMOOTHING_TILES, mode="wrap")
    noise = (smooth[indices] / smooth.std() + rng.standard_normal(len(bag))) / np.sqrt(2)
    scores = separation * np.sqrt(bag.features[:, 1]) + noise
    if not use_contrast:
        return scores
    sums, weights = np.zeros((2, *shape))
    sums[indices], weights[indices] = scores, 1
    sums, weights = (gaussian_filter(grid, SMOOTHING_TILES)[indices] for grid in (sums, weights))
    return scores - sums / weights


def measure_priority(data_directory: Path) -> Results:
    directory = data_directory / "camelyon16_tiles"
    cohort = bagshift.load_cohort(
        directory / "features", directory / "labels.csv", labelled=False, patient_column="slide_id"
    )
    is_micro = (cohort.table["stage"].str.lower() == "micro").to_numpy()
    cohort = bagshift.Cohort.of(cohort, patients=cohort.ids, task="classification")
    tile_counts = np.array([(bag.features[:, 1] >= DETECTED_FRACTION).sum() for bag in cohort])
    groups = {
        "positives": tile_counts > 0,
        "known micrometastases": (tile_counts > 0) & is_micro,
        f"with up to {MAX_SMALL_LESION_TILES} tiles": (tile_counts > 0)
        & (tile_counts <= MAX_SMALL_LESION_TILES),
    }
    scores = {
        "the even order": None,
        "a simulated score with patch AUROC 0.95": partial(simulate_score, separation=2.3),
        "that score less its local mean": partial(
            simulate_score, separation=2.3, use_contrast=True
        ),
        "a useless score": partial(simulate_score, separation=0),
        "a reversed score": partial(simulate_score, separation=-2.3),
    }
    for name, score in scores.items():
        savings, disagreements = [], []
        for seed in range(SEED_COUNT):
            if score or not seed:
                priority = score and partial(score, seed=seed)
                replay = Replay.from_cohort(TumourDetector(), cohort, priority=priority)
            read_counts, disagreement = replay.cross_validate(RISK)
            savings.append(replay.patch_counts.sum() / read_counts.sum())
            disagreements.append(disagreement)
        yield (
            f"CAMELYON16, simulated detector, risk {RISK:.0%}, {name}",
            f"saves {np.median(savings):.1f}× ({min(savings):.1f} to {max(savings):.1f})",
        )
        misses = np.mean(disagreements, axis=0)
        yield (
            "  missed",
            "; ".join(
                f"{misses[mask].mean():.1%} of {mask.sum()} {group}"
                for group, mask in groups.items()
            ),
        )
