"""A priority: a cheap score for each patch, which a stopping rule reads in descending order."""

import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagshift.core.errors import InputError
from bagshift.data.bag import Bag
from bagshift.data.values import to_numeric_array
from bagshift.early_exit.rule import PriorityRecord
from bagshift.models.fingerprint import CodeFingerprint
from bagshift.models.introspection.code_analysis import hash_bytecode, hash_source
from bagshift.stats.sample import Floats


@dataclass(frozen=True, eq=False)
class SlideLayout:
    """What a priority function receives: a slide without its features. `len` is its patch count."""

    id: str
    coords: NDArray[np.float64] | None
    """(N, 2) top-left corners (x, y), in `unit`."""
    step: float | None
    footprint: float | None
    unit: str
    mpp: float | None
    patch_count: int

    def __len__(self) -> int:
        return self.patch_count


class Priority(ABC):
    """A source of patch scores."""

    thread_safe = True

    @abstractmethod
    def score_slide(self, slide: Bag) -> tuple[Floats, PriorityRecord]:
        """Return the (N,) scores of one slide's patches, and the identity of what scored them."""

    @abstractmethod
    def identify(self, slide_id: str) -> PriorityRecord:
        """Return the identity that `score_slide` would return."""

    def hash_inputs(self, slide_id: str) -> str | None:
        """Return a hash of all that the slide's scores depend on, or None if that is unknown."""
        return None

    def score_bag(self, bag: Bag) -> tuple[Floats, list[PriorityRecord]]:
        """Call `score_slide` on each slide of `bag`, which may hold all of a patient's."""
        scores, records = zip(*map(self.score_slide, bag.slides), strict=True)
        return np.concatenate(scores), list(records)


class FunctionPriority(Priority):
    """The user's function from a `SlideLayout` to (N,) scores. See `_identify_function`."""

    thread_safe = False

    def __init__(self, function: Callable[[SlideLayout], Any]) -> None:
        self._function, self._record = function, _identify_function(function)

    def identify(self, slide_id: str) -> PriorityRecord:
        return self._record

    def score_slide(self, slide: Bag) -> tuple[Floats, PriorityRecord]:
        coords = None if slide.coords is None else slide.coords.copy()
        layout = SlideLayout(
            slide.id, coords, slide.step, slide.footprint, slide.unit, slide.mpp, len(slide)
        )
        source = f"Slide {slide.id!r}: the scores from {self._record.name}"
        scores = to_numeric_array(self._function(layout), np.float64, source)
        if scores.shape != (len(slide),):
            raise InputError(f"{source} have shape {scores.shape}, not ({len(slide)},).")
        if np.isnan(scores).any():
            raise InputError(f"{source} hold NaN. Return -inf for a patch to be read last.")
        return scores, self._record


def _identify_function(function: Any) -> PriorityRecord:
    """Identify a callable by its name, its own code, and the numbers and modules bound to it.

    Other bound values, such as paths and arrays, may rightly differ from cohort to cohort.
    """
    from torch import nn

    from bagshift.models.introspection.value_hashing import hash_value

    bound_values: list[Any] = []
    while isinstance(function := inspect.unwrap(function), partial):
        bound_values += [*function.args, *(value for _, value in sorted(function.keywords.items()))]
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    if not hasattr(function, "__code__"):
        function = function.forward if isinstance(function, nn.Module) else function.__call__
    bound_values.append(getattr(function, "__self__", None))
    function, fingerprint = inspect.unwrap(function), None
    if code := getattr(function, "__code__", None):
        bound_values += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        bound_values += inspect.getclosurevars(function).nonlocals.values()
        fingerprint = CodeFingerprint(
            python=f"{sys.version_info.major}.{sys.version_info.minor}",
            bytecode=hash_bytecode(code),
            source=hash_source(code),
        )
    settings = tuple(
        tuple(value.state_dict().values()) if isinstance(value, nn.Module) else value
        for value in bound_values
        if isinstance(value, Real | nn.Module)
    )
    return PriorityRecord(
        kind="function", name=name, code=fingerprint, arguments=hash_value(settings)
    )
