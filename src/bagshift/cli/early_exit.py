"""`bagshift calibrate` and `predict`: early-exit inference from a fraction of each slide."""

import logging
from pathlib import Path
from typing import Any

from typer import echo

import bagshift
from bagshift.cli.audit import PRIORITY
from bagshift.cli.extract import parse_assignments
from bagshift.cli.option_groups import (
    COHORT,
    COMPUTE,
    NUMERIC_THRESHOLD,
    POSITIVE,
    SPLIT,
    load_models,
    make_cohort_group,
    make_model_group,
    make_optional_features,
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
    filter_keywords,
    format_flag,
    merge_values,
)
from bagshift.config.audit import AuditSettings
from bagshift.config.early_exit import BatchSettings, PredictionSettings, StoppingSettings
from bagshift.core.errors import InputError, format_count
from bagshift.core.output_directory import OutputDirectory

logger = logging.getLogger("bagshift")

LABEL_KEYWORDS = ("label_column", "time_column", "event_column", "censored_column")

MODEL = make_model_group(
    "A checkpoint, models:/name@alias or module:factory. Repeat it for an --ensemble."
)
DECISION = OptionGroup(
    "Model",
    [NUMERIC_THRESHOLD, POSITIVE],
)
SEED = derive_option(AuditSettings, "seed", description="The random seed of the patch orders.")

CALIBRATION = OptionGroup(
    "Calibration",
    [
        derive_option(StoppingSettings, "risk"),
        OptionSpec(
            "priority",
            Path,
            "Tables of x, y and score, one <slide id>.csv each. The highest scores are read first.",
            "DIR",
        ),
        OptionSpec(
            "select", str, "A fixed view that cannot grow, such as 'core(1.5)'.", "SELECTOR"
        ),
        derive_option(
            AuditSettings, "draws", help="The number of patch orders or views to try on each slide."
        ),
        SEED,
        *derive_options(AuditSettings, "cap", "allow_seen"),
    ],
)
RULE_OUTPUT = OptionGroup("Output", [make_out_option("the stopping rule")])

PREDICTION = OptionGroup(
    "Early exit",
    [
        OptionSpec(
            "rule",
            str,
            "A rule from calibrate, or models:/name@alias. Without one, all patches are read.",
            "DIR",
        ),
        PRIORITY,
        *derive_options(PredictionSettings),
        SEED,
    ],
)
PREDICTION_OUTPUT = OptionGroup("Output", [make_out_option("the predictions and maps")])
SLIDE_FILES = OptionGroup(
    "Slide files",
    [
        OptionSpec("slides", Path, "A slide file or a directory of them. Needs --encoder.", "DIR"),
        OptionSpec("encoder", str, "hf-hub:OWNER/NAME, or a model's directory."),
        OptionSpec("coords", Path, "Read TRIDENT's or CLAM's patches, from this directory.", "DIR"),
        derive_option(BatchSettings, "batch_size"),
        OptionSpec(
            "assignments",
            list[str],
            "An extraction setting, as for extract. By default, the rule's settings apply.",
            "NAME=VALUE",
            flags="--set",
        ),
    ],
)
FEATURE_FILES = make_cohort_group(
    make_optional_features("A directory of feature files, instead of --slides."),
    SPLIT,
)


@add_options(CALIBRATION, MODEL, DECISION, RULE_OUTPUT, COHORT, COMPUTE)
def calibrate(values: OptionValues) -> None:
    """Calibrate a stopping rule for early-exit inference, with conformal risk control."""
    from bagshift.early_exit.rule import RULE_FILE

    out = values[RULE_OUTPUT]["out"]
    OutputDirectory(out, "rule").check_writable([RULE_FILE])
    if "select" in values[CALIBRATION]:
        bagshift.selector(values[CALIBRATION]["select"])
    rule = bagshift.calibrate(
        cohort=_load_calibration_cohort(values[COHORT]),
        **load_models(values[MODEL]["model"], values[MODEL]),
        **merge_values(values, CALIBRATION, DECISION, COMPUTE),
    )
    rule_path = rule.save(out) / RULE_FILE
    echo(f"{rule}\nRule: {rule_path}")


@add_options(PREDICTION, MODEL, DECISION, PREDICTION_OUTPUT, SLIDE_FILES, FEATURE_FILES, COMPUTE)
def predict(values: OptionValues) -> None:
    """Predict each slide from only the patches that a stopping rule requests."""
    slide_values, cohort_keywords = values[SLIDE_FILES], dict(values[FEATURE_FILES])
    if ("slides" in slide_values) == ("features" in cohort_keywords):
        raise InputError("Give either --slides, with --encoder, or --features.")
    keywords = merge_values(values, PREDICTION, DECISION, PREDICTION_OUTPUT, COMPUTE)
    if "rule" in keywords:
        keywords["rule"] = bagshift.load_rule(keywords["rule"])
    for name in cohort_keywords.keys() & {"task", "classes"}:
        keywords[name] = cohort_keywords.pop(name)
    extraction = parse_assignments({}, slide_values.get("assignments", []))
    if "features" in cohort_keywords:
        slides = bagshift.load_cohort(labelled=False, **cohort_keywords)
    elif unused_names := sorted(cohort_keywords.keys() - {"mpp"}):
        raise InputError(f"{format_flag(unused_names[0])} is for --features, not for --slides.")
    else:
        slides = slide_values["slides"]
        extraction |= cohort_keywords
    table = bagshift.predict_all(
        slides=slides,
        encoder=slide_values.get("encoder"),
        extraction=extraction,
        **filter_keywords(slide_values, ("coords", "batch_size")),
        **load_models(values[MODEL]["model"], values[MODEL]),
        **keywords,
    )
    if "rule" in keywords:
        _print_rule(keywords["rule"], values[PREDICTION]["rule"])
    _print_prediction_summary(table)
    echo(f"Answers: {keywords['out'] / 'answers.csv'}")
    if len(failed_rows := table[table["problem"] != ""]):
        causes = [f"  - {row.slide_id}: {row.problem}" for row in failed_rows.itertuples()]
        raise InputError("\n".join(["Prediction failed for these slides:", *causes]))


def _load_calibration_cohort(keywords: Keywords) -> bagshift.Cohort:
    """Load the cohort, without labels if its table has no label column.

    Calibration needs labels only to name the classes. Every other error in the table is raised.
    """
    from bagshift.data.loading import CohortError

    try:
        return bagshift.load_cohort(**keywords)
    except CohortError as error:
        # `origins` has the table columns that were identified, even if their values are invalid.
        lacks_label_column = error.cohort is not None and "label" not in error.cohort.origins
        if keywords.keys() & LABEL_KEYWORDS or not lacks_label_column:
            raise
    cohort = bagshift.load_cohort(labelled=False, **keywords)
    logger.info("No label column was identified, so the rule is calibrated without labels.")
    return cohort


def _print_rule(rule: Any, source: str) -> None:
    """Print `rule`, without the advice to audit it if `source` is an approved version."""
    from bagshift.early_exit.rule import AUDIT_ADVICE

    text = f"{rule}\n"
    is_approved = source.startswith("models:/") and source.endswith("@approved")
    echo(text.replace(f" {AUDIT_ADVICE}", "") if is_approved else text)


def _print_prediction_summary(table: Any) -> None:
    """Print the slide and patch counts, and the number of slides with each decision."""
    from bagshift.report.formatting import escape_unprintable

    finished_rows = table[table["problem"] == ""]
    if finished_rows.empty:
        return
    noun = "simulated slide" if "simulated_data" in table else "slide"
    summary = format_count(len(finished_rows), noun)
    if resumed_count := table.attrs["resumed"]:
        summary += f" ({resumed_count:,} already finished)"
    read_count, patch_count = finished_rows["patches_read"].sum(), finished_rows["patches"].sum()
    summary += f": read {read_count:,} of {patch_count:,} patches"
    if read_count < patch_count:
        summary += f", {patch_count / read_count:.3g} times fewer"
    echo(f"{summary}.")
    if "full_decision" in table:
        verified_rows = finished_rows[finished_rows["full_decision"].notna()]
        extra_count = (verified_rows["patches"] - verified_rows["patches_read"]).sum()
        differing_count = (verified_rows["decision"] != verified_rows["full_decision"]).sum()
        echo(
            f"Verified {format_count(len(verified_rows), 'slide')} with up to {extra_count:,} more "
            f"patches, and {differing_count:,} differed."
        )
    decisions = finished_rows["answer"]
    for decision, slide_count in decisions[decisions != ""].value_counts().items():
        echo(f"  {escape_unprintable(decision)}: {slide_count:,}")
