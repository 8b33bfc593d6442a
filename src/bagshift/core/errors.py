"""The exceptions that commands end with, and helpers that format their messages."""

import difflib
import importlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType

from bagshift.core.parameters import Parameter

MAX_LISTED_PROBLEMS = 20


class InputError(ValueError):
    """Invalid input. The message names the file, the slide or the value, and the fix.

    Attributes:
        parameter: the Python keyword whose value is invalid, or None if the error concerns no
            single parameter. The message starts with the front end's name for it.
    """

    def __init__(self, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter

    def __str__(self) -> str:
        message = super().__str__()
        if self.parameter is None:
            return message
        return f"{str(Parameter(self.parameter)).removesuffix('=')}: {message}"

    def copy_without_traceback(self) -> InputError:
        """Return a copy that keeps no frames, and so no features, alive."""
        return InputError(self.args[0], self.parameter)


class GateError(Exception):
    """A gate did not pass. The results have been written, and give the reason."""


@dataclass
class Diagnostics:
    """Messages from validation: `problems` abort the command, and `notes` go to the report."""

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Record an `InputError` from the block in `problems`, so that later checks still run."""
        try:
            yield
        except InputError as error:
            self.problems.append(str(error))


def raise_problems(problems: Sequence[str], limit: int | None = MAX_LISTED_PROBLEMS) -> None:
    """Raise one `InputError` that lists up to `limit` of `problems`, if there are any."""
    if problems:
        raise InputError(format_problems(problems, limit))


def format_problems(problems: Sequence[str], limit: int | None = MAX_LISTED_PROBLEMS) -> str:
    if len(problems) == 1:
        return problems[0]
    lines = [f"  - {problem}" for problem in problems[:limit]]
    if len(problems) > len(lines):
        lines.append(f"  ... and {len(problems) - len(lines)} more.")
    return "\n".join([f"{len(problems)} problems:", *lines])


def format_names(names: Iterable[object], limit: int = 5) -> str:
    """Return the first `limit` names, quoted, and the count of the rest."""
    quoted = [repr(str(name)) for name in names]
    remainder = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + remainder


def format_count(count: int, noun: str) -> str:
    """Return "1 slide" or "2,000 slides"."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence with the closest of `valid_names`, or with all if none is close."""
    choices = list(valid_names)
    matches = difflib.get_close_matches(name, choices, n=1)
    if matches:
        return f"Did you mean {matches[0]!r}?"
    return f"Choose from {format_names(choices, 20)}."


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an `InputError` that says how to install `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs the '{extra}' extra ({error.name} is not installed). "
            f'In your clone of BagShift, run: pip install ".[{extra}]"'
        ) from error
