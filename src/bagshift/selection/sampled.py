"""Selectors that do not use patch coordinates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, PositiveInt

from bagshift.core.errors import InputError
from bagshift.core.parameters import Parameter
from bagshift.selection.base import Selector, spelled
from bagshift.selection.rng import sample_uniform_rows
from bagshift.selection.sampler import Sampler
from bagshift.selection.views import Rows


def sample_rows(keys: Sequence[int], sampler: Sampler, size: int) -> list[Rows]:
    """Return a uniform sample of `size` rows per key, or all rows if the bag has no more."""
    if size >= sampler.size:
        return [sampler.whole] * len(keys)
    return sample_uniform_rows(keys, sampler.size, size)


@spelled("reference")
@dataclass(frozen=True)
class Reference(Selector):
    """All patches, or a fixed subset under a cap. Changes are measured from it."""

    def draw(self, sampler: Sampler, draws: Sequence[str]) -> list[Rows]:
        return [sampler.whole] * len(draws)


@spelled("keep")
@dataclass(frozen=True)
class Keep(Selector):
    """That fraction of the patches, rounded up, drawn at random from the whole slide."""

    fraction: Annotated[float, Field(gt=0, le=1)]

    def draw(self, sampler: Sampler, draws: Sequence[str]) -> list[Rows]:
        # In floating point 0.07 × 100 is just over 7, and would round up to 8.
        size = math.ceil(Decimal(str(self.fraction)) * sampler.size)
        return sample_rows(sampler.keys(self, draws), sampler, size)


@spelled("budget")
@dataclass(frozen=True)
class Budget(Selector):
    """That many patches, drawn at random from the whole slide."""

    size: PositiveInt

    def draw(self, sampler: Sampler, draws: Sequence[str]) -> list[Rows]:
        return sample_rows(sampler.keys(self, draws), sampler, self.size)


@spelled("evidence")
@dataclass(frozen=True)
class Evidence(Selector):
    """One image: labelled as showing the diagnosis, as not showing it, or either."""

    kind: Literal["positive", "negative", "random"]

    def draw(self, sampler: Sampler, draws: Sequence[str]) -> list[Rows]:
        evidence_values = {"positive": [1], "negative": [0], "random": [0, 1]}[self.kind]
        rows = np.flatnonzero(np.isin(self._get_evidence(sampler), evidence_values))
        return [rows[[key % len(rows)]] for key in sampler.keys(self, draws)]

    def applies(self, sampler: Sampler) -> bool:
        return {0, 1} <= set(self._get_evidence(sampler).tolist())

    @property
    def control(self) -> Selector | None:
        return None if self.kind == "random" else Evidence("random")

    @property
    def extra_baselines(self) -> tuple[Selector, ...]:
        return (Evidence("negative"),) if self.kind == "positive" else ()

    def _get_evidence(self, sampler: Sampler) -> np.ndarray:
        if sampler.bag.evidence is None:
            raise InputError(
                f"{self} needs a table of evidence labels. Give it with {Parameter('evidence')}."
            )
        return sampler.take_reference_rows(sampler.bag.evidence)
