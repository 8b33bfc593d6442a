"""The options that several commands share, and the loading of models from them."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import bagshift
from bagshift.cli.options import (
    Keywords,
    OptionGroup,
    OptionSpec,
    derive_option,
    derive_options,
    filter_keywords,
)
from bagshift.config.audit import AuditSettings, LesionGroups
from bagshift.config.cohort import CohortSettings
from bagshift.config.compute import ComputeSettings
from bagshift.config.models import ModelLoadingSettings, ModelSettings
from bagshift.core.errors import InputError
from bagshift.core.parameters import Parameter


def _parse_classes(text: str) -> list[str]:
    from bagshift.data.tables.labels import parse_class_names

    return list(parse_class_names(text) or ())


def _parse_gates(assignments: list[str]) -> dict[str, str]:
    tolerances = dict(assignment.rpartition("=")[::2] for assignment in assignments)
    if "" in tolerances or len(tolerances) < len(assignments):
        raise InputError(
            f"{Parameter('max_drop')} takes SELECTOR=LOSS, such as 'window(128)=0.05', once for "
            "each selector."
        )
    return tolerances


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        message = f"""must be JSON, such as '{{"dim": 1024}}', not {text!r}."""
        raise InputError(message, parameter="model_args") from error


def make_out_option(contents: str, required: bool = True) -> OptionSpec:
    """Return the `--out` option of a command that writes `contents`."""
    return OptionSpec(
        "out", Path, f"The output directory for {contents}.", "DIR", required=required
    )


def make_model_group(model_help: str) -> OptionGroup:
    """Return the options that `load_models` takes, with `model_help` for `--model`."""
    options = [
        OptionSpec("model", list[str], model_help, "CHECKPOINT", required=True),
        *derive_options(ModelSettings, "ensemble", "output"),
        *MODEL_LOADING,
    ]
    return OptionGroup("Model", options, ModelSettings)


def load_models(sources: Iterable[str | Path], model_values: Keywords) -> Keywords:
    """Load `sources`, and return the `model`, `ensemble` and `output` keywords of the API."""
    loading_keywords = filter_keywords(model_values, ModelLoadingSettings.model_fields)
    models = [bagshift.load_model(source, **loading_keywords) for source in sources]
    return {"model": models, **filter_keywords(model_values, ("ensemble", "output"))}


def make_cohort_group(*options: OptionSpec) -> OptionGroup:
    """Return the keywords of `load_cohort` as options. Each of `options` replaces or adds one."""
    derived_options = [
        derive_option(CohortSettings, name, **_COHORT_SYNTAX.get(name, {}))
        for name in CohortSettings.model_fields
    ]
    options_by_name = {option.name: option for option in (*derived_options, *options)}
    return OptionGroup("Cohort", list(options_by_name.values()))


def make_optional_features(help_text: str) -> OptionSpec:
    """Return `--features` for a command that has another source of bags."""
    return derive_option(CohortSettings, "features", metavar="DIR", required=False, help=help_text)


def _derive_lesion_group(kind: str) -> OptionSpec:
    option = derive_option(LesionGroups, kind, metavar="NAME", flags=f"--{kind}-group")
    return option.extend_help("Repeatable.")


_COHORT_SYNTAX: dict[str, dict[str, Any]] = {
    "features": {"metavar": "DIR"},
    "annotations": {"metavar": "DIR"},
    "task": {"metavar": "NAME"},
    "classes": {"metavar": "A,B", "value_type": str, "parse": _parse_classes},
}
MODEL_LOADING = [
    derive_option(ModelSettings, "weights", metavar="FILE"),
    derive_option(ModelSettings, "model_args", metavar="JSON", parse=_parse_json),
    derive_option(ModelSettings, "trust_code"),
    derive_option(ModelSettings, "nystrom", metavar="0.0.9|current"),
    derive_option(ModelSettings, "average"),
    derive_option(ModelSettings, "probabilities", flags="--probabilities/--logits"),
]
SPLIT = OptionSpec("split", str, "Use only the train, val or test split.", "NAME")
THRESHOLD = derive_option(AuditSettings, "threshold", metavar="VALUE")
NUMERIC_THRESHOLD = replace(THRESHOLD, help="The decision threshold: a probability, value or risk.")
POSITIVE = derive_option(AuditSettings, "positive", metavar="CLASS")
MAX_DROP = derive_option(
    AuditSettings,
    "max_drop",
    value_type=list[str],
    metavar="SELECTOR[:METRIC]=LOSS",
    parse=_parse_gates,
).extend_help("Repeatable, as in 'window(128)=0.05'.")

COHORT = make_cohort_group(SPLIT)
LESION_GROUPS = OptionGroup(
    "Annotations", [_derive_lesion_group(kind) for kind in LesionGroups.model_fields]
)
COMPUTE = OptionGroup(
    "Compute",
    [
        derive_option(ComputeSettings, "workers"),
        derive_option(ComputeSettings, "scheduler", metavar="ADDRESS"),
        derive_option(ComputeSettings, "device"),
    ],
    ComputeSettings,
)
