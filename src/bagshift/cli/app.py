"""The `bagshift` command: its subcommands, log output and exit statuses."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Annotated, Any, cast

import typer
from typer.core import TyperGroup

import bagshift
from bagshift.cli.parsing import Command, format_as_option
from bagshift.core.errors import GateError, InputError
from bagshift.core.gc_tuning import raise_gc_threshold
from bagshift.core.parameters import use_parameter_format

EXIT_INVALID_INPUT = 2
EXIT_GATE_NOT_PASSED = 3

COMMANDS = {
    "audit": ("audit", "Measure how predictions depend on the patch selector."),
    "inspect": ("inspect", "Check features and labels, and list every problem."),
    "scan": ("audit", "Predict on every window, and certify the worst case."),
    "heatmap": ("heatmap", "Map each patch's attention and contribution."),
    "plan": ("audit", "Find the smallest patch budget within a tolerance."),
    "analyse": ("audit", "Recompute a saved audit's subgroups, intervals or gates."),
    "compare": ("compare", "Compare the saved audits of two or more models."),
    "calibrate": ("early_exit", "Calibrate a stopping rule for early-exit inference."),
    "predict": ("early_exit", "Predict slides, optionally with a stopping rule."),
    "monitor": ("monitor", "Check a deployed stopping rule's disagreement rate."),
    "extract": ("extract", "Extract patch features from slides or images."),
    "train": ("training", "Train or fine-tune a model."),
    "simulate": ("study", "Write a simulated cohort."),
    "init": ("study", "Create a study directory for `dvc repro`."),
    "ui": ("study", "Open MLflow's UI."),
    "stage": ("study", None),
}
"""For each command, its module in this package and its summary. One without a summary is hidden."""


def load_command(name: str) -> Command:
    """Import the command `name`, and build its options."""
    module = import_module(f"bagshift.cli.{COMMANDS[name][0]}")
    command_app = typer.Typer(add_completion=False, rich_markup_mode=None)
    command_app.command(name, cls=Command)(getattr(module, name))
    return cast(Command, typer.main.get_command(command_app))


class LazyGroup(TyperGroup):
    """Lists `COMMANDS`, and imports only the one that runs, so that `--help` needs no pydantic."""

    def __init__(self, **attributes: Any) -> None:
        super().__init__(**attributes)
        for name, (_, summary) in COMMANDS.items():
            self.add_command(Command(name, short_help=summary, hidden=summary is None))

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, _, remaining_args = super().resolve_command(ctx, args)
        return name, name and load_command(name), remaining_args


class ConsoleHandler(logging.Handler):
    """Writes warnings and errors to stderr, and other messages to stdout."""

    def emit(self, record: logging.LogRecord) -> None:
        typer.echo(self.format(record), err=record.levelno >= logging.WARNING)


@contextmanager
def show_log_messages() -> Iterator[None]:
    """Print the library's log messages from level INFO within the block."""
    logger, handler = logging.getLogger("bagshift"), ConsoleHandler()
    previous_level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


app = typer.Typer(
    cls=LazyGroup,
    help="Measure how patch selection changes what a whole-slide MIL model predicts.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    # Rich's tracebacks can print local variables, which hold patient data.
    pretty_exceptions_enable=False,
)


@app.callback(invoke_without_command=True)
def _prepare_command(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    if version:
        typer.echo(f"bagshift {bagshift.__version__}")
        raise typer.Exit
    context.with_resource(show_log_messages())


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    with use_parameter_format(format_as_option), raise_gc_threshold():
        try:
            app()
        except (InputError, OSError) as error:
            typer.echo(f"Error: {error}", err=True)
            sys.exit(EXIT_INVALID_INPUT)
        except GateError:
            sys.exit(EXIT_GATE_NOT_PASSED)
