"""Command-line options derived from the settings classes, and their grouping in `--help`.

An option that the user omits is not passed on, so the Python function's default applies.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from bagshift.config.keywords import KeywordSettings

type Keywords = dict[str, Any]
type OptionValues = dict[OptionGroup, Keywords]
"""For each group, the values of the options that were given, by their Python keywords."""


@dataclass(frozen=True)
class OptionSpec:
    """One option of a command.

    Attributes:
        name: the keyword under which the command receives the value.
        value_type: the type that Typer converts to. A list makes the option repeatable.
        help: the text in `--help`.
        metavar: the placeholder for the value in `--help`.
        flags: Typer's declarations, separated by spaces, such as "--probabilities/--logits". By
            default, from `name`.
        required: whether the command refuses to run without it.
        default: the value that the command receives if the option is omitted.
        parse: converts the value to that of the Python keyword.
    """

    name: str
    value_type: Any
    help: str
    metavar: str | None = None
    flags: str | None = None
    required: bool = False
    default: Any = None
    parse: Callable[[Any], Any] | None = None

    def extend_help(self, sentence: str) -> OptionSpec:
        """Return a copy whose help text ends with `sentence`."""
        return replace(self, help=f"{self.help} {sentence}")

    def to_parameter(self, group_title: str) -> inspect.Parameter:
        """Return the function parameter from which Typer builds this option."""
        option = typer.Option(
            *(self.flags or format_flag(self.name)).split(),
            help=self.help,
            metavar=self.metavar,
            rich_help_panel=group_title,
        )
        return inspect.Parameter(
            self.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if self.required else self.default,
            annotation=Annotated[self.value_type | None, option],
        )


@dataclass(frozen=True, eq=False)
class OptionGroup:
    """Options that a command receives together. Groups with one title share a help section.

    Attributes:
        title: the heading in `--help`.
        options: the options, in the order shown.
        validator: a settings class that checks its fields' values before the command runs, so
            that an invalid value is reported without waiting for torch to import.
    """

    title: str
    options: Sequence[OptionSpec]
    validator: type[KeywordSettings] | None = None

    def pop_values(self, raw_values: Keywords) -> Keywords:
        """Remove this group's options from `raw_values`, and return those given, parsed."""
        values = {
            option.name: option.parse(raw_value) if option.parse else raw_value
            for option in self.options
            if (raw_value := raw_values.pop(option.name)) is not None
        }
        if self.validator:
            self.validator.from_keywords(filter_keywords(values, self.validator.model_fields))
        return values


def derive_option(
    settings_class: type[BaseModel],
    field_name: str,
    show_default: bool = True,
    description: str | None = None,
    **overrides: Any,
) -> OptionSpec:
    """Return the option for a field, with the field's name, type, description and default.

    Args:
        settings_class: the class that declares the field.
        field_name: the field's name.
        show_default: whether the help text ends with the field's default.
        description: replaces the field's description.
        **overrides: attributes of `OptionSpec` that the declaration does not determine.
    """
    field = settings_class.model_fields[field_name]
    help_text = str(description or field.description).replace("`", "'")
    if show_default and (default := _format_default(field)):
        help_text += f" Default: {default}."
    option = OptionSpec(field_name, str, help_text, required=field.is_required())
    flag = format_flag(field_name)
    field_type = _unwrap_type(field.annotation)
    if field_type is bool and field.default is not False:
        option = replace(option, value_type=bool, flags=f"{flag}/--no-{flag[2:]}")
    elif field_type in (bool, int, float):
        option = replace(option, value_type=field_type)
    elif field_type is Path:
        option = replace(option, value_type=Path, metavar="TABLE")
    elif get_origin(field_type) is Literal:
        option = replace(option, metavar="|".join(get_args(field_type)))
    elif get_origin(field_type) is tuple and get_args(field_type)[0] is str:
        option = replace(option, value_type=list[str])
    elif get_origin(field_type) is tuple:
        option = replace(option, metavar="N,N", parse=lambda text: text.split(",") if text else ())
    elif field_name.endswith("_column"):
        option = replace(option, metavar="COLUMN")
    return replace(option, **overrides)


def derive_options(settings_class: type[BaseModel], *field_names: str) -> list[OptionSpec]:
    """Return `derive_option` for each of `field_names`, or for every field if none is named."""
    return [
        derive_option(settings_class, name) for name in field_names or settings_class.model_fields
    ]


def add_options(*groups: OptionGroup) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add `groups` to a command, whose first parameter receives their `OptionValues`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run_command(**raw_values: Any) -> None:
            command({group: group.pop_values(raw_values) for group in groups}, **raw_values)

        _, *parameters = inspect.signature(command).parameters.values()
        for group in groups:
            parameters += [option.to_parameter(group.title) for option in group.options]
        vars(run_command)["__signature__"] = inspect.Signature(parameters)
        run_command.__annotations__ = {
            parameter.name: parameter.annotation for parameter in parameters
        }
        return run_command

    return decorate


def merge_values(values: OptionValues, *groups: OptionGroup) -> Keywords:
    """Return the values of all `groups` in one dictionary."""
    return {name: value for group in groups for name, value in values[group].items()}


def filter_keywords(keywords: Keywords, names: Iterable[str]) -> Keywords:
    """Return the entries of `keywords` for those of `names` that it has."""
    return {name: keywords[name] for name in names if name in keywords}


def format_flag(keyword: str) -> str:
    """Return "--id-column" for "id_column"."""
    return "--" + keyword.replace("_", "-")


def _unwrap_type(annotation: Any) -> Any:
    """Strip `Annotated` and `| None`. A union of several other types is returned as `str`."""
    if get_origin(annotation) is Annotated:
        return _unwrap_type(get_args(annotation)[0])
    if NoneType in get_args(annotation):
        members = [member for member in get_args(annotation) if member is not NoneType]
        return _unwrap_type(members[0]) if len(members) == 1 else str
    return annotation


def _format_default(field: FieldInfo) -> str:
    """Return the default as a user would type it, or "" if there is none to show."""
    if field.default is True:
        return "on"
    if isinstance(field.default, tuple):
        return ",".join(map(str, field.default))
    return str(field.default) if type(field.default) in (int, float, str) else ""
