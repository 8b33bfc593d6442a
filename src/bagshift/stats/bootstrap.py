"""The stratified patient bootstrap, expressed as columns of slide weights."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bagshift.stats.sample import Floats, Ints

MIN_STRATUM_SIZE = 5
WEIGHTS_PER_BLOCK = 1 << 20


@dataclass(frozen=True, eq=False)
class Bootstrap:
    """Resamples patients within strata. All slides of a patient get the same count.

    Drawing n patients from a stratum of n biases the variance by (n − 1) / n, which matters in
    small strata. So n − 1 are drawn, each with weight n / (n − 1).

    Attributes:
        patients: (S,) each slide's patient, numbered consecutively from 0.
        strata: (patients,) each patient's stratum. A small stratum merges with an adjacent one.
        replicates: The number of resamples.
        seed: The random seed.
        slide_weights: (S,) each slide's weight before resampling, below 1 for duplicates. None
            if all are 1.
    """

    patients: Ints
    strata: Ints
    replicates: int
    seed: int = 0
    slide_weights: Floats | None = None

    @property
    def base_weights(self) -> Floats:
        """(S, 1) the weights of the observed cohort."""
        if self.slide_weights is None:
            return np.ones((len(self.patients), 1))
        return self.slide_weights[:, None]

    @cached_property
    def blocks(self) -> list[range]:
        """The replicate indices, in blocks whose weights fit in the CPU cache."""
        if len(self.strata) < 2:
            return []
        block_size = max(16, WEIGHTS_PER_BLOCK // len(self.patients))
        indices = range(self.replicates)
        return [indices[start : start + block_size] for start in indices[::block_size]]

    def draw_weights(self, block: range) -> Floats:
        """Return the (S, len(block)) weights of one of `blocks`."""
        rng = np.random.default_rng([self.seed, block.start])
        block_size = len(block)
        weights = np.empty((len(self.strata), block_size))
        for members in self.merged_strata:
            size = len(members)
            draws = rng.integers(size, size=(size - 1, block_size), dtype=np.int32)
            flat_indices = draws * block_size + np.arange(block_size)
            counts = np.bincount(flat_indices.ravel(), minlength=size * block_size)
            weights[members] = counts.reshape(size, block_size) * (size / (size - 1))
        weights = weights[self.patients]
        return weights if self.slide_weights is None else weights * self.base_weights

    @cached_property
    def merged_strata(self) -> list[Ints]:
        """Each stratum's patients, after merging strata smaller than `MIN_STRATUM_SIZE`."""
        order = np.argsort(self.strata, kind="stable")
        offsets = [0]
        for boundary in np.flatnonzero(np.diff(self.strata[order])) + 1:
            if min(boundary - offsets[-1], len(order) - boundary) >= MIN_STRATUM_SIZE:
                offsets.append(int(boundary))
        return np.split(order, offsets[1:])
