"""The parser of selector expressions, such as `union(window(128), 5)`."""

import re
from collections.abc import Callable
from importlib import import_module
from typing import Any

from pydantic import TypeAdapter, ValidationError

from bagshift.core.errors import InputError, suggest_name
from bagshift.selection import composed, regions, sampled, spatial  # noqa: F401 (they register)
from bagshift.selection.base import SELECTORS, Selector
from bagshift.selection.custom import Custom

type SelectorSpec = str | Selector | Callable[..., Any]

EXTENSION_MODULES = {"adaptive": "bagshift.early_exit.selector"}
"""Selectors that higher layers register, by name. Each module is imported on first use."""
EXPRESSION_PATTERN = re.compile(r"\s*(\w+)\s*(?:\((.*)\))?\s*", re.DOTALL)


def selector(spec: SelectorSpec) -> Selector:
    """Return the selector that an expression or a function describes.

    Args:
        spec: an expression such as "window(128)", a selector, or a function `f(bag)` or
            `f(bag, rng)` that returns row indices or a Boolean mask.

    Returns:
        A selector. Call it as `selector(bag, draw=0)` to get a view's row indices.

    Raises:
        InputError: if the expression is malformed, or has an unknown name or an invalid argument.
    """
    if isinstance(spec, Selector):
        return spec
    if callable(spec):
        return Custom.from_function(spec)
    if not isinstance(spec, str):
        raise InputError(f"A selector must be an expression or a function of a bag, not {spec!r}.")
    return _parse_expression(spec, depth=0)


def _parse_expression(expression: str, depth: int) -> Selector:
    composed.check_depth(depth)
    match = EXPRESSION_PATTERN.fullmatch(expression)
    if match is None:
        raise InputError(
            f"Cannot read the selector {expression!r}. Expected an expression like window(128)."
        )
    name, argument_text = match[1].lower(), (match[2] or "").strip()
    if name in EXTENSION_MODULES:
        import_module(EXTENSION_MODULES[name])
    if name not in SELECTORS:
        raise InputError(
            f"Unknown selector {name!r} in {expression!r}. "
            f"{suggest_name(name, SELECTORS | EXTENSION_MODULES)}"
        )
    fields = SELECTORS[name].get_argument_fields()
    # Only the first argument can be a selector or a path, so only it can contain a comma.
    arguments = argument_text.rsplit(",", max(len(fields) - 1, 0)) if argument_text else []
    usage = f"{name}({', '.join(field.name for field in fields)})".removesuffix("()")
    if len(arguments) != len(fields):
        raise InputError(f"The selector {expression!r} must have the form {usage}.")
    values = []
    for field, argument in zip(fields, arguments, strict=True):
        text = argument.strip().strip("'\"")
        field_type: Any = field.type
        try:
            if field_type is Selector:
                values.append(_parse_expression(text, depth + 1))
            else:
                values.append(TypeAdapter(field_type).validate_python(text))
        except ValidationError as error:
            reason = error.errors()[0]["msg"].replace("Input", field.name)
            raise InputError(
                f"In the selector {expression!r}, of the form {usage}, {reason}."
            ) from None
    return SELECTORS[name].from_arguments(*values)
