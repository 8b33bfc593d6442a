"""The selector that wraps a user's function."""

import inspect
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from bagshift.core.errors import InputError
from bagshift.core.import_utils import (
    find_source_dependencies,
    get_signature,
    get_source_file,
    import_reference,
)
from bagshift.data.bag import Bag
from bagshift.selection.base import Selector, spelled
from bagshift.selection.composed import Matched
from bagshift.selection.sampler import Sampler
from bagshift.selection.views import Rows

type SelectorFunction = Callable[..., Any]


@spelled("custom")
@dataclass(frozen=True)
class Custom(Selector):
    """The patches that the user's own function picks.

    `function(bag)` or `function(bag, rng)` receives a copy of the reference bag, and a generator
    seeded by the slide and the draw. It returns row indices or a Boolean mask. Two instances are
    equal if they wrap the same function, under whatever name.
    """

    source: str = field(compare=False)
    """`module:function`, or the name of a function that was passed in Python."""
    function: SelectorFunction | None = field(repr=False, compare=False)
    """None for a bare name, until `deduplicate_selectors` resolves it."""
    identity: Hashable = field(repr=False)
    """The equality key. Unlike `function`, it compares equal after pickling."""
    module_file: Path | None = field(default=None, repr=False, compare=False)

    @classmethod
    def from_function(cls, function: SelectorFunction) -> Self:
        name = getattr(function, "__name__", type(function).__name__).strip("<>")
        module = sys.modules.get(getattr(function, "__module__", ""))
        file = _get_module_file(module) if getattr(module, name, None) is function else None
        identity = _make_definition_key(file, function) or _make_object_key(function)
        return cls(name, function, identity, file)

    @classmethod
    def from_arguments(cls, *arguments: Any) -> Self:
        [source] = arguments
        module_name, colon, name = source.rpartition(":")
        if not colon:
            return cls(source, None, source)
        with import_reference(source) as function:
            if get_source_file(source).is_file():
                # Each reference executes the file again, so object ids would differ.
                file = get_source_file(source).resolve()
                identity = _make_definition_key(file, function) or (file, name)
                return cls(source, function, identity, file)
            module_file = _get_module_file(sys.modules.get(module_name))
            return cls(source, function, cls.from_function(function).identity, module_file)

    def files(self) -> list[Path]:
        return [] if self.module_file is None else find_source_dependencies(self.module_file)

    def check(self, slide_id: str) -> None:
        self._require_function()

    def draw(self, sampler: Sampler, draws: Sequence[str]) -> list[Rows]:
        # Pass a copy, so that a function that modifies the bag in place cannot affect the audit.
        function, bag = self._require_function(), sampler.bag.take(sampler.stored)
        bag.evidence = None
        parameters = get_signature(function).parameters
        if "rng" in parameters:
            generators = map(np.random.default_rng, sampler.keys(self, draws))
            return [self._select_rows(function, bag, rng=rng) for rng in generators]
        if sum(parameter.default is parameter.empty for parameter in parameters.values()) > 1:
            raise InputError(f"{self} must take (bag), or (bag, rng) if it draws at random.")
        rows, repeated_rows = (self._select_rows(function, bag) for _ in range(2))
        if not np.array_equal(rows, repeated_rows):
            raise InputError(
                f"{self} is non-deterministic: it returned two different views of slide "
                f"{bag.id!r}. Take (bag, rng) and sample with that generator, so that the audit "
                "is reproducible."
            )
        return [rows] * len(draws)

    @property
    def control(self) -> Selector:
        return Matched(self)

    @property
    def thread_safe(self) -> bool:
        return False

    def _require_function(self) -> SelectorFunction:
        if not callable(self.function):
            raise InputError(f"{self} names no function. Write custom(module:function).")
        return self.function

    def _select_rows(
        self, function: SelectorFunction, bag: Bag, **keywords: np.random.Generator
    ) -> Rows:
        """Call `function`, and validate its result as a view of `bag`."""
        try:
            with _disable_inference_mode():
                result = function(bag, **keywords)
            rows = np.asarray(result.detach().cpu() if hasattr(result, "detach") else result)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"On slide {bag.id!r}, {self} failed with {cause}") from error
        if rows.dtype == bool and rows.shape == (len(bag),):
            rows = np.flatnonzero(rows)
        if rows.size == 0:
            problem = "no rows, but a view needs at least one"
        elif rows.ndim != 1 or rows.dtype.kind not in "iu":
            problem = f"{rows.dtype} of shape {rows.shape}, not row indices or a Boolean mask"
        elif rows.min() < 0 or rows.max() >= len(bag):
            problem = f"rows outside 0 to {len(bag) - 1}"
        elif len(unique_rows := np.unique(rows)) < len(rows):
            problem = "a row twice. Sample without replacement"
        else:
            return unique_rows.astype(np.int64)
        raise InputError(f"On slide {bag.id!r}, {self} returned {problem}.")


def _disable_inference_mode() -> AbstractContextManager[Any]:
    """Allow gradients, such as saliency, although the audit runs in torch's inference mode."""
    torch = sys.modules.get("torch")
    return torch.inference_mode(False) if torch else nullcontext()


def _get_module_file(module: object) -> Path | None:
    file = getattr(module, "__file__", None)
    return Path(file).resolve() if file else None


def _make_definition_key(file: Path | None, function: SelectorFunction) -> Hashable:
    """Return a key that is equal for each import of one definition.

    Return None if `function` has state beyond its source: a closure or a non-scalar default.
    """
    if file is None or not inspect.isfunction(function) or function.__closure__:
        return None
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    if not all(isinstance(default, int | float | str | None) for default in defaults):
        return None
    code = function.__code__
    constants = [value for value in code.co_consts if isinstance(value, int | float | str)]
    return file, code.co_firstlineno, code.co_code, code.co_names, repr(constants + defaults)


def _make_object_key(function: SelectorFunction) -> Hashable:
    """Return a key of object ids. A bound method is a new object at each attribute lookup."""
    if inspect.ismethod(function):
        return id(function.__self__), id(function.__func__)
    return (id(function),)
