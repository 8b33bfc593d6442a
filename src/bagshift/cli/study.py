"""`bagshift simulate`, `init` and `ui`, and the `stage` that dvc.yaml calls."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from bagshift.cli.option_groups import (
    MAX_DROP,
    MODEL_LOADING,
    make_cohort_group,
    make_optional_features,
)
from bagshift.cli.options import (
    Keywords,
    OptionGroup,
    OptionSpec,
    OptionValues,
    add_options,
    derive_option,
)
from bagshift.config.training import TrainingSettings
from bagshift.core.errors import InputError

PRESET_NAMES = "panda, camelyon16, nsclc, multi-image, retrieval, regression or survival."

Directory = Annotated[Path, Argument(metavar="DIR", help="The directory to write.")]

SIMULATION = OptionGroup(
    "Options",
    [
        OptionSpec("slides", int, "The number of slides. Default: the preset's."),
        OptionSpec("features", int, "The feature dimension. Default: 32.", flags="--width"),
        OptionSpec("seed", int, "The random seed. Default: 0."),
        OptionSpec(
            "shuffle_coords", bool, "Shuffle the coordinates, which removes spatial structure."
        ),
    ],
)
STUDY_COHORT = make_cohort_group(
    make_optional_features("A directory with one feature file for each slide. Default: simulated."),
    OptionSpec("no_ordinal", bool, "The classes are unordered, although the preset orders them."),
)
STUDY_GATES = OptionGroup("Options", [MAX_DROP])
STUDY_TRAINING = OptionGroup(
    "Training (by default, as in the preset)",
    [
        OptionSpec("seeds", list[int], "A seed to train with. Repeatable.", "N", "--seed"),
        derive_option(TrainingSettings, "epochs", show_default=False),
    ],
)
STUDY_MODEL = OptionGroup(
    "Model",
    [
        OptionSpec(
            "model",
            str,
            "An architecture or module:factory, to train from scratch. A checkpoint, or a factory "
            "with --weights, to fine-tune. Default: attention.",
            "MODEL",
        ),
        *MODEL_LOADING,
    ],
)
RETRIEVAL = OptionGroup(
    "Report retrieval",
    [
        OptionSpec("texts", Path, "A table of case_id and report.", "TABLE", flags="--reports"),
        OptionSpec(
            "encoder",
            str,
            "A sentence-transformers model, by name or directory.",
            flags="--text-encoder",
            parse=lambda encoder: Path(encoder) if encoder and Path(encoder).is_dir() else encoder,
        ),
        OptionSpec(
            "embeddings", Path, "One embedding for each case.", "NPZ", flags="--report-embeddings"
        ),
    ],
)


@add_options(SIMULATION)
def simulate(
    values: OptionValues,
    directory: Directory,
    preset: Annotated[str, Option(metavar="NAME", help=PRESET_NAMES)] = "panda",
) -> None:
    """Write a simulated cohort, in the same layout as real data."""
    from bagshift.simulation import cohorts
    from bagshift.study.presets import load_preset

    config = load_preset(preset).cohort
    cohorts.simulate(directory, config.parse(config.model_dump() | values[SIMULATION]))
    echo(f"Wrote a simulated cohort to {directory}.")


@add_options(STUDY_GATES, STUDY_MODEL, STUDY_TRAINING, STUDY_COHORT, RETRIEVAL)
def init(
    values: OptionValues,
    directory: Directory,
    preset: Annotated[
        str | None,
        Option(metavar="NAME", help=f"{PRESET_NAMES} Default: none, or panda if simulated."),
    ] = None,
    budget: Annotated[
        int | None,
        Option(
            min=1,
            help="The number of patches in a budget or window. Default: 128, or fewer for small "
            "bags.",
        ),
    ] = None,
    full: Annotated[bool, Option("--full", help="Add the preset's other objectives.")] = False,
) -> None:
    """Create a study directory in which `dvc repro` trains and audits models."""
    from bagshift.study.scaffold import create_study

    data = _resolve_paths(values[STUDY_COHORT])
    if data.pop("no_ordinal", False):
        if data.get("ordinal"):
            raise InputError("Give --ordinal or --no-ordinal, not both.")
        data["ordinal"] = False
    if values[RETRIEVAL]:
        data["reports"] = _resolve_paths(values[RETRIEVAL])
    overrides = {"evaluate": values[STUDY_GATES], "train": values[STUDY_TRAINING]}
    for note in create_study(directory, preset, full, budget, data, overrides, values[STUDY_MODEL]):
        echo(note)
    echo(f"Next: cd {shlex.quote(str(directory))} && dvc repro")


def ui(port: Annotated[int, Option(min=1, max=65535, help="On 127.0.0.1.")] = 5000) -> None:
    """Open MLflow's UI on this directory's mlruns/."""
    from bagshift.tracking.ui import exec_ui, prepare_ui

    tracking_uri, links = prepare_ui(port)
    for name, link in links.items():
        echo(f"{name}: {link}")
    echo("Starting MLflow's UI. Ctrl-C stops it.")
    exec_ui(tracking_uri, port)


def stage(name: str) -> None:
    """Run one stage of the study in the working directory."""
    from bagshift.study.stage_runner import exit_with_dvc, run_stage

    exit_with_dvc()
    run_stage(name)


def _resolve_paths(keywords: Keywords) -> Keywords:
    return {
        name: value.resolve() if isinstance(value, Path) else value
        for name, value in keywords.items()
    }
