"""Selectors that wrap another selector."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Annotated

from pydantic import Field

from bagshift.core.errors import InputError
from bagshift.selection.base import Selector, spelled
from bagshift.selection.sampled import sample_rows
from bagshift.selection.sampler import Sampler
from bagshift.selection.views import Rows

MAX_REPEATS = 1000
MAX_VIEWS_PER_DRAW = 10_000
"""The maximum number of views per draw. The repeat counts of nested `union` and `mean` multiply."""
MAX_DEPTH = 10


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InputError(
            f"A selector is nested more than {MAX_DEPTH} deep, which is the limit. "
            "Use one union() with a larger count."
        )


@dataclass(frozen=True)
class Composed(Selector):
    inner: Selector

    def __post_init__(self) -> None:
        if isinstance(self.inner, Mean):
            raise InputError(
                f"{self.inner} averages predictions and has no single view, so it cannot go inside "
                f"{self.name}(). Put mean() outermost."
            )
        check_depth(len(list(self.inner.walk())))
        if self.cost > MAX_VIEWS_PER_DRAW:
            raise InputError(
                f"{self} takes {self.cost:,} views for each draw, and the limit is "
                f"{MAX_VIEWS_PER_DRAW:,}. Nested counts multiply, so use smaller ones."
            )


@spelled("matched")
@dataclass(frozen=True)
class Matched(Composed):
    """As many patches as the selector in brackets takes, but drawn at random."""

    def draw(self, sampler: Sampler, draws: Sequence[str]) -> list[Rows]:
        sizes = map(len, sampler.views(self.inner, draws))
        keys_and_sizes = zip(sampler.keys(self, draws), sizes, strict=True)
        return [
            rows
            for size, group in groupby(keys_and_sizes, itemgetter(1))
            for rows in sample_rows([key for key, _ in group], sampler, size)
        ]


@dataclass(frozen=True)
class Repeated(Composed):
    repeats: Annotated[int, Field(ge=1, le=MAX_REPEATS)]

    @property
    def cost(self) -> int:
        return self.repeats * self.inner.cost

    def _draw_repeats(self, sampler: Sampler, draws: Sequence[str]) -> list[list[Rows]]:
        """Return `repeats` views of `inner` per draw.

        Repeat 0 is the plain draw of `inner`. No key includes `repeats`, so the views for 5 repeats
        are a prefix of those for 20.
        """
        expression = str(self.inner)
        suffixes = ["", *(f"/{expression}#{repeat}" for repeat in range(1, self.repeats))]
        views = sampler.views(self.inner, [draw + suffix for draw in draws for suffix in suffixes])
        return [views[start : start + self.repeats] for start in range(0, len(views), self.repeats)]


@spelled("union")
@dataclass(frozen=True)
class Union(Repeated):
    """The patches of that many draws, joined into one bag."""

    def draw(self, sampler: Sampler, draws: Sequence[str]) -> list[Rows]:
        return [sampler.union(views) for views in self._draw_repeats(sampler, draws)]

    @property
    def control(self) -> Selector | None:
        return self.inner.control and Matched(self)

    @property
    def extra_baselines(self) -> tuple[Selector, ...]:
        return (Mean(self.inner, self.repeats),)


@spelled("mean")
@dataclass(frozen=True)
class Mean(Repeated):
    """The average of the separate predictions on that many draws.

    They are the same draws that `union` joins.
    """

    def draw_view_groups(self, sampler: Sampler, draws: Sequence[str]) -> list[list[Rows]]:
        return self._draw_repeats(sampler, draws)

    def draw(self, sampler: Sampler, draws: Sequence[str]) -> list[Rows]:
        raise InputError(
            f"{self} averages the predictions of {self.repeats} views, so it has no rows of its "
            f"own. {Union(self.inner, self.repeats)} gives the patches that those views hold."
        )

    @property
    def control(self) -> Selector | None:
        return self.inner.control and Mean(self.inner.control, self.repeats)
