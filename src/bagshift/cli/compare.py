"""`bagshift compare`, which reads saved audits."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import bagshift
from bagshift.cli.audit import METRICS, OPTIONAL_OUTPUT, save_and_print
from bagshift.cli.options import (
    OptionGroup,
    OptionSpec,
    OptionValues,
    add_options,
    derive_option,
    merge_values,
)
from bagshift.config.audit import AuditSettings
from bagshift.core.errors import InputError

Baseline = Annotated[Path, Argument(help="The directory of the baseline's saved audit.")]
Others = Annotated[list[Path], Argument(help="The directories of one or more other audits.")]
NAMES = OptionGroup(
    "Output",
    [
        OptionSpec(
            "names",
            str,
            "The models' names, in order. By default, from their checkpoints.",
            "A,B",
            parse=lambda text: [name.strip() for name in text.split(",")],
        )
    ],
)
COMPARISON = OptionGroup(
    "Analysis (by default, as in the first audit)",
    [
        METRICS,
        *(derive_option(AuditSettings, name, False) for name in ("bootstrap", "level")),
    ],
)


@add_options(OPTIONAL_OUTPUT, NAMES, COMPARISON)
def compare(values: OptionValues, first: Baseline, others: Others) -> None:
    """Compare audited models: which scores higher under each selector, and which loses less."""
    out = values[OPTIONAL_OUTPUT].get("out")
    if out is not None and out.resolve() in {audit.resolve() for audit in (first, *others)}:
        raise InputError("--out would replace one of the audits. Choose another directory.")
    keywords = merge_values(values, NAMES, COMPARISON)
    save_and_print(bagshift.compare(first, others[0], *others[1:], **keywords), out)
