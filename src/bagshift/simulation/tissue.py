"""Irregular tissue masks, spatially correlated patterns, and a simulated patch encoder."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from bagshift.data.bag import Bag
from bagshift.data.store import write_bag
from bagshift.simulation.config import Simulation

STEP = 256
"""The patch size and grid step, in level-0 pixels."""


@dataclass(frozen=True, eq=False)
class Tissue:
    """A mask of the grid cells that contain tissue. It is independent of any selector."""

    mask: NDArray[np.bool_]
    rng: np.random.Generator

    @classmethod
    def generate(cls, rng: np.random.Generator, patch_count: int, elongation: float) -> Tissue:
        """Threshold a noisy paraboloid, which gives one main component and some fragments."""
        height = int(np.sqrt(3 * patch_count / elongation)) + 1
        shape = height, int(height * elongation)
        y, x = np.meshgrid(*(np.linspace(-1, 1, length) for length in shape), indexing="ij")
        surface = _sample_gaussian_field(rng, shape, np.sqrt(patch_count) / 9) - 2.2 * (x**2 + y**2)
        return cls(surface >= np.sort(surface, axis=None)[-patch_count], rng)

    @property
    def coords(self) -> NDArray[np.int64]:
        return np.argwhere(self.mask)[:, ::-1] * STEP

    def sample_region(
        self, fraction: float, scale: float, within: NDArray[np.bool_] | None = None
    ) -> NDArray:
        """Return a mask of `fraction` of the patches, in clusters about `scale` patches wide.

        If the mask `within` is given, only its patches are candidates.
        """
        within = np.ones(self.mask.sum(), dtype=bool) if within is None else within
        field = _sample_gaussian_field(self.rng, self.mask.shape, scale)[self.mask]
        return within & (field >= np.quantile(field[within], 1 - fraction))


def _sample_gaussian_field(
    rng: np.random.Generator, shape: tuple[int, ...], scale: float
) -> NDArray[np.float64]:
    """Return standardised noise with a correlation length of about `scale` cells."""
    field = gaussian_filter(rng.standard_normal(shape), scale, mode="wrap")
    return (field - field.mean()) / field.std()


class SimulatedEncoder:
    """A patch encoder that maps each latent concept to an orthogonal direction, and adds noise."""

    def __init__(self, config: Simulation, rng: np.random.Generator, concept_count: int) -> None:
        self.config, self.rng = config, rng
        self.directions = np.linalg.qr(rng.standard_normal((config.features, concept_count)))[0].T

    def write_bag(
        self, directory: Path, slide_id: str, intensities: NDArray, coords: NDArray | None = None
    ) -> Bag:
        """Encode (patches, concepts) `intensities`, and write the bag to `directory`/features.

        Without `coords`, the rows are named images.
        """
        feature_dim = self.config.features
        stain = 0.1 * self.rng.standard_normal(feature_dim)
        noise = self.rng.standard_normal((len(intensities), feature_dim), dtype=np.float32)
        features = intensities @ self.directions + stain + noise
        if coords is None:
            names = [f"{slide_id}_{row + 1}.jpg" for row in range(len(intensities))]
            bag = Bag(slide_id, features, names=names, simulated=True)
        else:
            # Always drawn, so that `shuffle_coords` does not affect later random numbers.
            order = self.rng.permutation(len(coords))
            coords = coords[order] if self.config.shuffle_coords else coords
            bag = Bag(slide_id, features, coords, step=STEP, simulated=True)
        write_bag(directory / "features" / f"{slide_id}.h5", bag)
        return bag
