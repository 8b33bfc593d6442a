"""The base class of selectors, and the registry of their names."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import Field, dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Self

from bagshift.core.errors import InputError
from bagshift.data.bag import Bag
from bagshift.selection.sampler import Sampler
from bagshift.selection.views import Rows


@dataclass(frozen=True)
class Selector(ABC):
    """A rule that selects rows of a bag. Its fields are the arguments of its expression.

    A field with `repr=False` takes part in equality, but is not in the expression. The
    expression, `str(selector)`, seeds every draw, so changing it changes the views.
    """

    name: ClassVar[str]
    spatial: ClassVar[bool] = False
    """Whether it needs coordinates."""
    reads_model: ClassVar[bool] = False
    """Whether its views depend on the model's output, and so differ between models."""

    @abstractmethod
    def draw(self, sampler: Sampler, draws: Sequence[str]) -> list[Rows]:
        """Return one view per name in `draws`. All randomness must come from `sampler.keys`."""

    def draw_view_groups(self, sampler: Sampler, draws: Sequence[str]) -> list[list[Rows]]:
        """Return, per draw, the views whose predictions are averaged: one, except for `mean`."""
        return [[rows] for rows in sampler.views(self, draws)]

    def applies(self, sampler: Sampler) -> bool:
        """Return whether the sampler's slide is included in this selector's metrics."""
        return all(child.applies(sampler) for child in self._children)

    def check(self, slide_id: str) -> None:
        """Raise `InputError` for any problem that is detectable before the slide is read."""
        for child in self._children:
            child.check(slide_id)

    def files(self) -> list[Path]:
        """Return the user's files and directories that determine the views, besides the bags."""
        return [path for child in self._children for path in child.files()]

    @property
    def cost(self) -> int:
        """The number of views that one draw of this selector requires."""
        return max(1, sum(child.cost for child in self._children))

    @property
    def needs_coords(self) -> bool:
        return self.spatial or any(child.needs_coords for child in self._children)

    @property
    def thread_safe(self) -> bool:
        return all(child.thread_safe for child in self._children)

    @property
    def control(self) -> Selector | None:
        """The count-matched random selector, or None if this selector is itself random."""
        return None

    @property
    def extra_baselines(self) -> tuple[Selector, ...]:
        """Further selectors to contrast this one with, if the audit includes them."""
        return ()

    def walk(self) -> Iterator[Selector]:
        """Yield this selector and all nested ones, in pre-order."""
        yield self
        for child in self._children:
            yield from child.walk()

    def uses(self, *names: str) -> bool:
        """Return whether this selector, or a nested one, has one of `names`."""
        return any(node.name in names for node in self.walk())

    def __call__(self, bag: Bag, draw: int = 0, *, seed: int = 0, cap: int | None = None) -> Rows:
        """Draw one view of a bag.

        Args:
            bag: the slide.
            draw: the index of the draw.
            seed: the audit's seed.
            cap: the maximum size of the reference bag that the view is drawn from.

        Returns:
            The view's row indices into `bag.features`, in ascending order.

        Raises:
            InputError: if the selector does not apply to `bag`, or needs data that it lacks.
        """
        sampler = Sampler(bag, seed, cap)
        if not self.applies(sampler):
            raise InputError(f"{self} does not apply to slide {bag.id!r}.")
        [rows] = sampler.views(self, [str(draw)])
        return sampler.stored[rows]

    def __str__(self) -> str:
        values = (str(getattr(self, field.name)) for field in self.get_argument_fields())
        arguments = ", ".join(values)
        return f"{self.name}({arguments})" if arguments else self.name

    @classmethod
    def get_argument_fields(cls) -> list[Field[Any]]:
        """Return the fields that appear in the expression."""
        return [field for field in fields(cls) if field.repr]

    @classmethod
    def from_arguments(cls, *arguments: Any) -> Self:
        """Construct the selector from the validated arguments of its expression."""
        return cls(*arguments)

    @property
    def _children(self) -> list[Selector]:
        return [value for value in vars(self).values() if isinstance(value, Selector)]


SELECTORS: dict[str, type[Selector]] = {}


def spelled[S: type[Selector]](name: str) -> Callable[[S], S]:
    """Return a class decorator that registers a selector as `name`, for use in expressions."""

    def register(selector_class: S) -> S:
        selector_class.name = name
        SELECTORS[name] = selector_class
        return selector_class

    return register
