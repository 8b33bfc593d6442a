"""`bagshift heatmap`: each patch's attention and contribution."""

from typer import echo

import bagshift
from bagshift.cli.option_groups import (
    NUMERIC_THRESHOLD,
    POSITIVE,
    SPLIT,
    load_models,
    make_cohort_group,
    make_model_group,
    make_out_option,
)
from bagshift.cli.options import OptionGroup, OptionSpec, OptionValues, add_options, derive_option
from bagshift.config.compute import ComputeSettings
from bagshift.core.errors import InputError, format_count

MODEL = make_model_group("A checkpoint, models:/name@alias or module:factory.")
DECISION = OptionGroup(
    "Model",
    [
        NUMERIC_THRESHOLD,
        POSITIVE,
        OptionSpec(
            "label",
            str,
            "The decision to explain. Default: each slide's own.",
            "CLASS",
            "--explain",
        ),
        derive_option(ComputeSettings, "device"),
    ],
)
OUTPUT = OptionGroup("Output", [make_out_option("each slide's table, PNG and GeoJSON")])
COHORT = make_cohort_group(
    SPLIT,
    OptionSpec("slide", list[str], "Use only this slide or patient. Repeatable.", "ID"),
)


@add_options(MODEL, DECISION, OUTPUT, COHORT)
def heatmap(values: OptionValues) -> None:
    """Write each patch's attention, and its contribution to the decision where that is exact."""
    from bagshift.api.heatmaps import iter_heatmaps
    from bagshift.report.heatmaps import save_heatmaps

    if values[MODEL].get("ensemble") or len(values[MODEL]["model"]) > 1:
        raise InputError("A heatmap explains one model. Run the command once for each.")
    cohort_keywords = dict(values[COHORT])
    bag_ids, task = cohort_keywords.pop("slide", None), cohort_keywords.pop("task", None)
    cohort = bagshift.load_cohort(labelled=False, **cohort_keywords)
    cohort = cohort.subset(bag_ids) if bag_ids else cohort
    keywords = load_models(values[MODEL]["model"], values[MODEL])
    heatmaps = iter_heatmaps(cohort=cohort, task=task, **keywords, **values[DECISION])
    slide_ids = [slide_id for bag_id in cohort.ids for slide_id in cohort.members(bag_id)]
    directory = save_heatmaps(heatmaps, slide_ids, values[OUTPUT]["out"])
    echo(f"Heatmaps of {format_count(len(slide_ids), 'slide')}: {directory}")
