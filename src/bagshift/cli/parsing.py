"""The command class, and the names that messages give to options. Neither imports pydantic."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand

from bagshift.core.errors import InputError
from bagshift.core.parameters import Parameter

OPTION_NAMES = {
    "label": "explain",
    "metrics": "metric",
    "selectors": "select",
    "window": "size",
    **{f"groups.{kind}": f"{kind}-group" for kind in ("tumour", "exclusion", "ignore")},
}
"""The options whose names differ from their Python keywords."""


class Command(TyperCommand):
    """A command that refuses repeated single-value options, and groups options in `--help`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # By default, the last value of a repeated option would silently replace the others.
        *_, given_options = self.make_parser(ctx).parse_args(list(args))
        for option in given_options:
            is_plain_flag = getattr(option, "is_flag", False) and not option.secondary_opts
            if given_options.count(option) > 1 and not (option.multiple or is_plain_flag):
                flags = " or ".join([*option.opts, *option.secondary_opts])
                raise InputError(f"{flags} is given more than once, and takes one value. Keep one.")
        return super().parse_args(ctx, args)

    def get_help_sections(self, ctx: Any) -> dict[str, list[tuple[str, str]]]:
        """Return the (flags, help text) records under each heading of `--help`."""
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                default_title = "Options" if parameter.param_type_name == "option" else "Arguments"
                sections[getattr(parameter, "rich_help_panel", None) or default_title].append(
                    record
                )
        return sections

    def format_options(self, ctx: Any, formatter: Any) -> None:
        # Typer itself shows groups only in its Rich output, which is slower to import.
        for title, records in self.get_help_sections(ctx).items():
            with formatter.section(title):
                formatter.write_dl(records)


def format_as_option(parameter: Parameter) -> str:
    """Render `parameter` as a command-line option."""
    if (parameter.name, parameter.value) == ("probabilities", False):
        return "--logits"
    name = OPTION_NAMES.get(parameter.name, parameter.name.replace("_", "-"))
    if isinstance(parameter.value, bool):
        return f"--{name}" if parameter.value else f"--no-{name}"
    return f"--{name}" if parameter.value is None else f"--{name} {parameter.value}"
