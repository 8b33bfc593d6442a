"""`bagshift audit`, `scan` and `plan`, and `analyse`, which reads a saved audit."""

from dataclasses import replace
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any

from typer import Argument, echo

import bagshift
from bagshift.cli.option_groups import (
    COMPUTE,
    LESION_GROUPS,
    MAX_DROP,
    NUMERIC_THRESHOLD,
    POSITIVE,
    SPLIT,
    THRESHOLD,
    load_models,
    make_cohort_group,
    make_model_group,
    make_out_option,
)
from bagshift.cli.options import (
    Keywords,
    OptionGroup,
    OptionSpec,
    OptionValues,
    add_options,
    derive_option,
    derive_options,
    merge_values,
)
from bagshift.config.audit import AuditSettings, PlanSettings, ScanSettings
from bagshift.config.cohort import CohortSettings
from bagshift.core.errors import GateError, InputError, format_count
from bagshift.core.output_directory import OutputDirectory

DEFAULT_PLAN_TOLERANCE = 0.02
FOLD_KEYWORDS = ("splits", "split_column")
"""The keywords of `load_cohort` whose options repeat, once for each cross-validation fold."""

SavedAudit = Annotated[Path, Argument(help="The directory of a saved audit.")]
METRICS = derive_option(AuditSettings, "metrics", metavar="NAME", flags="--metric").extend_help(
    "Repeatable."
)


def _derive_fold_option(name: str) -> OptionSpec:
    option = derive_option(CohortSettings, name)
    return replace(
        option,
        value_type=GenericAlias(list, option.value_type),
        help=f"{option.help} For cross-validation, repeat it once for each --model.",
    )


def _derive_analysis_options(show_default: bool) -> list[OptionSpec]:
    return [
        METRICS,
        *(derive_option(AuditSettings, name, show_default) for name in ("bootstrap", "level")),
        *(
            derive_option(AuditSettings, name, metavar="COLUMN")
            for name in ("strata", "by", "stage")
        ),
        derive_option(AuditSettings, "mean_prediction"),
    ]


MODEL = make_model_group(
    "A checkpoint, a CLAM results directory, models:/name@alias or module:factory. Repeat it for "
    "seeds or, with as many --splits, for folds."
)
FOLDS = make_cohort_group(*map(_derive_fold_option, FOLD_KEYWORDS), SPLIT)
OUTPUT = OptionGroup(
    "Output",
    [
        make_out_option("the results"),
        OptionSpec("mlflow", bool, "Log the audit to MLflow."),
        OptionSpec("register", str, "Log the audit, and register the checkpoint.", "NAME"),
    ],
)
PRIORITY = OptionSpec(
    "priority", Path, "The score tables, for a stopping rule that was calibrated with some.", "DIR"
)
SELECTORS = OptionGroup(
    "Patch selection",
    [
        OptionSpec(
            "select",
            list[str],
            "A selector expression, such as 'window(128)'. Repeatable. By default, audit uses the "
            "paper's five policies.",
            "SELECTOR",
        ),
        PRIORITY,
    ],
)
SAMPLING = OptionGroup(
    "Patch selection",
    derive_options(AuditSettings, "draws", "seed", "cap", "cap_check", "controls"),
    AuditSettings,
)
ANALYSIS = OptionGroup(
    "Analysis", [THRESHOLD, POSITIVE, *_derive_analysis_options(show_default=True)], AuditSettings
)
# No validator: a gate may name a selector class that the model's factory module defines.
GATES = OptionGroup(
    "Release gates", [MAX_DROP, *derive_options(AuditSettings, "held_out", "allow_seen")]
)
AUDIT_GROUPS = (MODEL, OUTPUT, FOLDS, SELECTORS, SAMPLING, ANALYSIS, GATES, LESION_GROUPS, COMPUTE)

SCAN = OptionGroup("Scan", derive_options(ScanSettings), ScanSettings)
PLAN = OptionGroup(
    "Plan",
    [
        derive_option(PlanSettings, "tolerance", required=False, default=DEFAULT_PLAN_TOLERANCE),
        *derive_options(PlanSettings, "sizes", "repeats"),
        derive_option(PlanSettings, "window", flags="--size"),
    ],
    PlanSettings,
)

OPTIONAL_OUTPUT = OptionGroup("Output", [make_out_option("the results", required=False)])
EXTRA_COLUMNS = OptionGroup(
    "Cohort",
    [
        derive_option(CohortSettings, "labels", help="A table with additional columns."),
        derive_option(CohortSettings, "id_column", help="That table's slide or patient ids."),
    ],
)
REANALYSIS = OptionGroup(
    "Analysis (by default, as saved)",
    [
        NUMERIC_THRESHOLD,
        *_derive_analysis_options(show_default=False),
        MAX_DROP,
        derive_option(AuditSettings, "held_out"),
    ],
)


@add_options(*AUDIT_GROUPS)
def audit(values: OptionValues) -> None:
    """Measure how a model's predictions depend on the patch selector."""
    _run_audit("audit", values, default_selectors=None)


@add_options(SCAN, *AUDIT_GROUPS)
def scan(values: OptionValues) -> None:
    """Predict on every window of every slide, and certify the worst case."""
    settings = ScanSettings.from_keywords(values[SCAN])
    selectors = [f"budget({settings.size})", f"window({settings.size})"]
    _run_audit("audit", values, default_selectors=selectors, scan=settings.model_dump())


@add_options(PLAN, *AUDIT_GROUPS)
def plan(values: OptionValues) -> None:
    """Find the smallest patch budget that keeps the loss within a tolerance."""
    _run_audit("plan", values, default_selectors=[], **values[PLAN])


@add_options(OPTIONAL_OUTPUT, EXTRA_COLUMNS, REANALYSIS)
def analyse(values: OptionValues, audit: SavedAudit) -> None:
    """Recompute a saved audit's subgroups, intervals or gates, without the model or features."""
    result = bagshift.analyse(audit, **merge_values(values, EXTRA_COLUMNS, REANALYSIS))
    save_and_print(result, values[OPTIONAL_OUTPUT].get("out"))
    if not result.gates_passed:
        raise GateError


def _run_audit(
    function_name: str, values: OptionValues, default_selectors: list[str] | None, **keywords: Any
) -> None:
    """Load the inputs, call `bagshift.audit` or `bagshift.plan`, and save and log the result."""
    # The cheap checks come first, so that a typo is reported before torch is imported.
    for expression in values[SELECTORS].get("select", []):
        bagshift.selector(expression)
    keywords |= merge_values(values, SAMPLING, ANALYSIS, GATES, COMPUTE)
    keywords["selectors"] = values[SELECTORS].get("select", default_selectors)
    keywords["priority"] = values[SELECTORS].get("priority")
    keywords["groups"] = values[LESION_GROUPS]

    cohort_keywords = dict(values[FOLDS])
    threshold = AuditSettings.from_keywords(values[ANALYSIS]).threshold
    needs_validation = function_name == "plan" or isinstance(threshold, str)
    if needs_validation and cohort_keywords.get("split") == "test":
        # The API chooses on the validation split, and then audits only the test split.
        del cohort_keywords["split"]
    sources, folds = _pair_models_with_folds(values[MODEL], _expand_folds(cohort_keywords))
    cohorts = [bagshift.load_cohort(**fold) for fold in folds]

    from bagshift.results.audit_tables import ALWAYS_WRITTEN

    out, registered_name = values[OUTPUT]["out"], values[OUTPUT].get("register")
    output_directory = OutputDirectory(out, "audit")
    output_directory.check_writable(ALWAYS_WRITTEN)
    keywords |= load_models(sources, values[MODEL])
    if registered_name is not None:
        from bagshift.tracking.registration import check_registrable

        if "output" in keywords:
            raise InputError("--register stores the whole checkpoint, so leave --output out.")
        check_registrable(registered_name, keywords["model"])
    with output_directory.lock():
        result = getattr(bagshift, function_name)(cohort=cohorts, **keywords)
        save_and_print(result, out)
        if values[OUTPUT].get("mlflow") or registered_name:
            from bagshift.tracking.audits import publish_audit

            is_tuned = registered_name and isinstance(threshold, str)
            validation = cohorts[0].select_split("val") if is_tuned else None
            messages = publish_audit(
                result, out, keywords["model"], registered_name, validation, cohorts[0]
            )
            echo("\n".join(messages))
    if not result.gates_passed:
        raise GateError


def _expand_folds(cohort_keywords: Keywords) -> list[Keywords]:
    """Return the keywords of `load_cohort` for each `--splits` or `--split-column` given."""
    repeated_names = [name for name in FOLD_KEYWORDS if name in cohort_keywords]
    if len(repeated_names) > 1:
        raise InputError("Give --splits or --split-column, not both.")
    folds = [
        cohort_keywords | {name: value}
        for name in repeated_names
        for value in cohort_keywords[name]
    ]
    return folds or [cohort_keywords]


def _pair_models_with_folds(
    model_values: Keywords, folds: list[Keywords]
) -> tuple[list[str | Path], list[Keywords]]:
    """Return the checkpoints and their folds. A CLAM results directory supplies both."""
    sources = list(model_values["model"])
    if len(sources) == 1 and Path(sources[0]).is_dir():
        from bagshift.models.importers.clam import find_fold_checkpoints

        if clam_folds := find_fold_checkpoints(Path(sources[0])):
            sources = [checkpoint for checkpoint, _ in clam_folds]
            if len(folds) == 1 and not model_values.get("ensemble"):
                if folds[0].keys() & FOLD_KEYWORDS:
                    raise InputError(
                        "A CLAM results directory has a split file for each checkpoint. Leave out "
                        "--splits and --split-column, or give one for each checkpoint."
                    )
                folds = [folds[0] | {"splits": split_file} for _, split_file in clam_folds]
    if 1 < len(folds) != len(sources):
        raise InputError(
            f"There are {format_count(len(folds), 'split')} but "
            f"{format_count(len(sources), 'model')}. For folds, give one --splits for each "
            "--model, in the same order."
        )
    return sources, folds


def save_and_print(result: Any, out: Path | None) -> None:
    """Save `result` in `out`, if it is given, and print its summary."""
    from bagshift.report.console import format_summary

    if out is not None:
        result.save(out)
    echo(format_summary(result))
    if out is not None:
        echo(f"Report: {out / 'report.html'}")
