"""References to parameters in messages, which each front end renders in its own syntax."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

type ParameterFormat = Callable[[Parameter], str]


@dataclass(frozen=True)
class Parameter:
    """A parameter of the public API, optionally with a value.

    In an f-string, `Parameter("split", "test")` is `split='test'` for a Python caller,
    `--split test` on the command line and `data.split: test` in a study.

    Attributes:
        name: the Python keyword. A dot separates it from a key of its mapping.
        value: the value that the message recommends, if any.
    """

    name: str
    value: str | float | None = None

    def __str__(self) -> str:
        return get_parameter_format()(self)


def format_as_keyword(parameter: Parameter) -> str:
    """Render `parameter` as a Python keyword argument."""
    keyword, _, key = parameter.name.partition(".")
    value = "" if parameter.value is None else repr(parameter.value)
    return f"{keyword}={{{key!r}: {value or '...'}}}" if key else f"{keyword}={value}"


_formats: list[ParameterFormat] = [format_as_keyword]


def get_parameter_format() -> ParameterFormat:
    """Return the format of the front end that runs this process."""
    return _formats[-1]


@contextmanager
def use_parameter_format(parameter_format: ParameterFormat) -> Iterator[None]:
    """Render parameters with `parameter_format` within the block, in all threads."""
    _formats.append(parameter_format)
    try:
        yield
    finally:
        _formats.pop()
