"""The lesion annotations that inference passes to analyses. This module must not import torch."""

from collections.abc import Callable
from dataclasses import dataclass

from bagshift.data.bag import Bag
from bagshift.stats.sample import Floats


@dataclass(frozen=True, eq=False)
class LesionOverlap:
    """One bag's lesion annotations, laid over its patches.

    Attributes:
        overlap: (N,) the fraction of each stored patch that is tumour.
        repaired: the number of invalid polygons that were repaired.
        skipped: the number that were skipped.
        footprint_assumed: whether the stride stood in for an unknown patch size.
    """

    overlap: Floats
    repaired: int
    skipped: int
    footprint_assumed: bool


type LesionReader = Callable[[Bag], LesionOverlap | None]
