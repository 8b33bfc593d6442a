"""Selectors that use patch coordinates, or the slides of a patient bag."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveInt

from bagshift.core.errors import InputError
from bagshift.core.parameters import Parameter
from bagshift.selection.base import Selector, spelled
from bagshift.selection.composed import Matched
from bagshift.selection.geometry import find_stripe_rows, iter_even_orders
from bagshift.selection.rng import make_key, sample_uniform_rows
from bagshift.selection.sampled import Budget
from bagshift.selection.sampler import Sampler
from bagshift.selection.views import Rows


@dataclass(frozen=True)
class Anchored(Selector):
    """A fixed number of patches around an anchor patch that is drawn uniformly."""

    size: PositiveInt
    spatial = True

    @property
    def control(self) -> Selector:
        return Budget(self.size)

    @property
    def extra_baselines(self) -> tuple[Selector, ...]:
        return (Matched(self),)


@spelled("window")
@dataclass(frozen=True)
class Window(Anchored):
    """That many neighbouring patches: one region of interest, placed at random."""

    def draw(self, sampler: Sampler, draws: Sequence[str]) -> list[Rows]:
        anchors = [key % sampler.size for key in sampler.keys(self, draws)]
        return sampler.windows(anchors, self.size)


@spelled("stripe")
@dataclass(frozen=True)
class Stripe(Anchored):
    """That many patches along one horizontal or vertical line, placed at random."""

    def draw(self, sampler: Sampler, draws: Sequence[str]) -> list[Rows]:
        views = []
        for key in sampler.keys(self, draws):
            anchor, axis = (key >> 1) % sampler.size, key & 1
            span = sampler.find_slide_span(anchor)
            coords = sampler.coords[span]
            size = min(self.size, len(coords))
            views.append(span.start + find_stripe_rows(coords, anchor - span.start, axis, size))
        return views


@spelled("core")
@dataclass(frozen=True)
class Core(Selector):
    """A disc that many millimetres wide, placed at random, like a tissue microarray's core."""

    millimetres: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    spatial = True

    def draw(self, sampler: Sampler, draws: Sequence[str]) -> list[Rows]:
        points = sampler.take_reference_rows(sampler.bag.micrometres())
        # In micrometres, with a margin so that rounding cannot exclude a patch on the boundary.
        radius = 500 * self.millimetres * (1 + 1e-9)
        views = []
        for key in sampler.keys(self, draws):
            span = sampler.find_slide_span(anchor := key % sampler.size)
            x, y = (points[span] - points[anchor]).T
            views.append(span.start + np.flatnonzero(x * x + y * y <= radius * radius))
        return views

    @property
    def control(self) -> Selector:
        return Matched(self)


def make_even_order_key(stream: int | str, slide_id: str, draw: int | str) -> int:
    """Return the key of an even order. It omits the size, so `even(16)` is within `even(32)`."""
    return make_key(stream, slide_id, "even", draw)


@spelled("even")
@dataclass(frozen=True)
class Even(Selector):
    """That many patches, spread evenly over the tissue."""

    size: PositiveInt

    def draw(self, sampler: Sampler, draws: Sequence[str]) -> list[Rows]:
        coords = None if sampler.bag.coords is None else sampler.coords
        keys = [make_even_order_key(sampler.stream, sampler.bag.id, draw) for draw in draws]
        orders = iter_even_orders(coords, sampler.size, keys, sampler.parts)
        return [np.sort(order[: self.size]) for order in orders]

    @property
    def control(self) -> Selector:
        return Budget(self.size)


@spelled("components")
@dataclass(frozen=True)
class Components(Selector):
    """Only that many of the largest pieces of tissue."""

    count: PositiveInt
    spatial = True

    def draw(self, sampler: Sampler, draws: Sequence[str]) -> list[Rows]:
        return [np.flatnonzero(sampler.components < self.count)] * len(draws)

    @property
    def control(self) -> Selector:
        return Matched(self)


@spelled("slides")
@dataclass(frozen=True)
class Slides(Selector):
    """That many of the patient's slides, drawn at random, each with all its patches."""

    count: PositiveInt

    def draw(self, sampler: Sampler, draws: Sequence[str]) -> list[Rows]:
        if sampler.parts is None:
            raise InputError(
                f"{self} chooses among a patient's slides, but each bag is one slide. Give "
                f"{Parameter('bag', 'patient')}."
            )
        spans = sampler.spans
        slide_samples = sample_uniform_rows(
            sampler.keys(self, draws), len(spans), min(self.count, len(spans))
        )
        return [
            np.concatenate([sampler.whole[spans[index]] for index in slide_indices])
            for slide_indices in slide_samples
        ]

    @property
    def control(self) -> Selector:
        return Matched(self)
