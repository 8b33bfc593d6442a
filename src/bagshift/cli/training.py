"""`bagshift train`: train a new model, or fine-tune a checkpoint or a module."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

from typer import echo

import bagshift
from bagshift.cli.option_groups import MODEL_LOADING, make_cohort_group, make_out_option
from bagshift.cli.options import (
    OptionGroup,
    OptionSpec,
    OptionValues,
    add_options,
    derive_option,
    derive_options,
    format_flag,
    merge_values,
)
from bagshift.config.compute import ComputeSettings
from bagshift.config.models import ModelLoadingSettings
from bagshift.config.training import CVaR, Teacher, TrainingSettings
from bagshift.core.errors import InputError

MODEL = OptionGroup(
    "Model",
    [
        OptionSpec(
            "model",
            str,
            "An architecture to train, such as attention. Or a checkpoint, models:/name@alias or "
            "module:factory, to fine-tune.",
            "MODEL",
            required=True,
        ),
        *MODEL_LOADING,
    ],
    ModelLoadingSettings,
)
OUTPUT = OptionGroup(
    "Output",
    [
        make_out_option("the checkpoint and the exported state_dict"),
        OptionSpec("mlflow", bool, "Log the run to MLflow."),
    ],
)
COHORT = make_cohort_group()
TRAINING = OptionGroup(
    "Training",
    [
        OptionSpec(
            "selectors",
            list[str],
            "A selector to train on. Repeatable. By default, the paper's four.",
            "SELECTOR",
            flags="--select",
        ),
        *derive_options(TrainingSettings, "objective", "alpha", "epochs", "learning_rate", "seed"),
        *derive_options(TrainingSettings, "batch_size", "weight_decay", "class_weights", "cap"),
        *derive_options(TrainingSettings, "hidden", "attention", "dropout", "temperature"),
        derive_option(TrainingSettings, "report_embeddings", metavar="NPZ"),
    ],
    TrainingSettings,
)
LOSS_TERMS = {
    term: OptionGroup(
        "Loss terms",
        [
            replace(option, name=f"{term}_{option.name}")
            for option in derive_options(settings_class)
        ],
    )
    for term, settings_class in (("cvar", CVaR), ("teacher", Teacher))
}
COMPUTE = OptionGroup(
    "Compute",
    [
        derive_option(TrainingSettings, "precision"),
        derive_option(TrainingSettings, "threads", False).extend_help("Default: all."),
        derive_option(ComputeSettings, "device"),
    ],
    ComputeSettings,
)


@add_options(MODEL, OUTPUT, COHORT, TRAINING, *LOSS_TERMS.values(), COMPUTE)
def train(values: OptionValues) -> None:
    """Train or fine-tune a model on the train split, and select its epoch on the val split."""
    loading_keywords, out = dict(values[MODEL]), values[OUTPUT]["out"]
    source = loading_keywords.pop("model")
    keywords = merge_values(values, OUTPUT, TRAINING, COMPUTE)
    for term, group in LOSS_TERMS.items():
        keywords[term] = {name.partition("_")[2]: value for name, value in values[group].items()}
    for path in filter(None, (source, loading_keywords.get("weights"))):
        if Path(path).exists() and out.resolve() in (
            Path(path).resolve(),
            Path(path).resolve().parent,
        ):
            raise InputError("--out would replace the starting weights. Choose another directory.")
    cohort = bagshift.load_cohort(labelled="report_embeddings" not in keywords, **values[COHORT])

    from bagshift.models.catalogue import ARCHITECTURES
    from bagshift.models.exporting import STATE_DICT_FILE
    from bagshift.models.loading import is_factory

    if source not in ARCHITECTURES and (Path(source).exists() or not source.isidentifier()):
        model = bagshift.load_model(source, **loading_keywords)
    elif loading_keywords:
        raise InputError(f"{format_flag(next(iter(loading_keywords)))} is not for a new {source}.")
    else:
        model = source
    card = bagshift.train(model, cohort, **keywords).card
    echo(f"Kept epoch {card.training['best_epoch']} of {card.training['epochs']}.")
    options = ["--model", str(out), *["--trust-code"] * (card.source is not None)]
    if card.source is not None and is_factory(source):  # Its stored copy may lack a file it reads.
        options = ["--model", source, "--weights", str(out)]
        options += ["--model-args", json.dumps(card.source.arguments)] * bool(card.source.arguments)
    echo(f"Other commands take it as: {shlex.join(options)}")
    if (out / STATE_DICT_FILE).exists():
        echo(f"For your own code: {out / STATE_DICT_FILE}")
