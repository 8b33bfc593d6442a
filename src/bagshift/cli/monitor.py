"""`bagshift monitor`, which reads the directories that `predict` wrote."""

from pathlib import Path
from typing import Annotated

from typer import Argument, echo

import bagshift
from bagshift.cli.option_groups import make_out_option
from bagshift.cli.options import OptionGroup, OptionSpec, OptionValues, add_options, derive_option
from bagshift.config.cohort import CohortSettings
from bagshift.core.errors import GateError

PredictionDirectories = Annotated[
    list[Path], Argument(help="The directories that predict wrote with --verify-fraction.")
]
GROUPS = OptionGroup(
    "Patients and groups",
    [
        derive_option(CohortSettings, "labels", help="A table with patients and group columns."),
        OptionSpec("by", list[str], "Also test each value of this column. Repeatable.", "COLUMN"),
        derive_option(CohortSettings, "id_column", help="That table's slide or patient ids."),
        derive_option(CohortSettings, "patient_column"),
    ],
)
OUTPUT = OptionGroup(
    "Output",
    [
        make_out_option("the rates and the page", required=False),
        OptionSpec("mlflow", bool, "Log the rates and the page to MLflow."),
    ],
)


@add_options(GROUPS, OUTPUT)
def monitor(values: OptionValues, directories: PredictionDirectories) -> None:
    """Test a deployed stopping rule on its verified slides. An alarm exits with status 3."""
    result = bagshift.monitor(directories, **values[GROUPS])
    echo(result)
    try:
        if (out := values[OUTPUT].get("out")) is not None:
            result.save(out)
            echo(f"Report: {out / 'report.html'}")
        if values[OUTPUT].get("mlflow"):
            from bagshift.tracking.monitoring import publish_monitoring

            run_ids = publish_monitoring(result.rules, result.rates, result.save)
            echo(f"Logged to MLflow as run {', '.join(run_ids)}.")
    except (bagshift.InputError, OSError) as error:
        if not result.alarm:
            raise
        echo(f"Error: {error}", err=True)  # A scheduler must still see the alarm's status.
    if result.alarm:
        raise GateError
