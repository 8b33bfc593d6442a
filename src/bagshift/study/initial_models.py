"""The user's models that a study starts from: a checkpoint to fine-tune, and modules to train.

Each is stored among the study's checkpoints, so that later stages, workers and clones need neither
the user's file nor their code.
"""

from dataclasses import replace
from pathlib import Path

import torch

from bagshift.config.study import TrainSection
from bagshift.config.training import FINE_TUNED
from bagshift.core.errors import InputError, format_names
from bagshift.core.parameters import Parameter
from bagshift.data.cohort import Cohort
from bagshift.data.tables.labels import resolve_classes
from bagshift.inference.leakage import find_id_leakage
from bagshift.models.base import MILModel
from bagshift.models.checkpoint import check_savable, read_header
from bagshift.models.loading import load_model
from bagshift.study import checkpoints, inputs, layout
from bagshift.study.params import Params
from bagshift.study.workspace import Workspace
from bagshift.training.initialization import has_fixed_weights


def load_user_model(train: TrainSection, architecture: str) -> MILModel:
    """Return a model of `train.user_models`, from the user's files.

    Raises:
        InputError: if it cannot be loaded, or could not be stored and registered.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # The stored bytes are the same on every run.
        model = load_model(**train.user_models[architecture])
        check_savable(model)
        if model.card.source is not None:
            model.card.source.build()
    if architecture != FINE_TUNED and has_fixed_weights(model):
        raise InputError(
            f"{architecture} returns the same weights under every seed, so its runs would not be "
            "trained from scratch. Leave the seeding to the study, and give any trained weights "
            "as train.init_checkpoint."
        )
    if missing_files := model.card.provenance.missing_files:
        raise InputError(
            f"Put the provenance file {format_names(missing_files)} beside train.init_checkpoint. "
            "Without it, leakage cannot be checked."
        )
    # The study's own cap and decisions apply to it, as they do to the models that it trains.
    name = Path(model.card.name).name
    model.card = replace(model.card, name=name, training={}, output_thresholds=None)
    return model


def store_initial_model(params: Params, architecture: str) -> str:
    """Return the name of the checkpoint of a user's model, which is written if it is missing."""
    recorded_inputs = inputs.read_inputs()["training"]
    key = recorded_inputs["models"][architecture]
    file_name = checkpoints.find_checkpoint(key)
    if file_name and not read_header(layout.CHECKPOINTS / file_name)[1].provenance.missing_files:
        return file_name
    model = load_user_model(params.train, architecture)
    if inputs.describe_inputs(params)["training"] != recorded_inputs:
        raise InputError(
            f"{architecture} has changed since `check` read it. Run `dvc repro` again."
        )
    checkpoints.save_checkpoint(model, Path.cwd(), key)
    return checkpoints.require_checkpoint(key)


def check_class_order(model: MILModel, declared: tuple[str, ...] | None, cohort: Cohort) -> None:
    """Raise `InputError` unless the outputs of `model` are known to be the classes of `cohort`."""
    if labels := cohort.label_values():
        classes = resolve_classes(labels, declared, model.card.classes, None)
        if classes != cohort.classes:
            raise InputError(
                f"{model.card.name} predicts {format_names(classes, 20)}, in that order, and the "
                f"study {format_names(cohort.classes or (), 20)}. Correct {Parameter('classes')}."
            )


def check_fine_tuning(workspace: Workspace, model: MILModel) -> None:
    """Raise `InputError` if the study's classes or its held-out patients do not suit `model`."""
    params = workspace.params
    for part in workspace.parts:
        data = workspace.get_training_data(part)
        check_class_order(
            model, params.data.classes, replace(data.train, classes=data.task.classes)
        )
        for role in ("test", "calibration", "val") if not params.evaluate.allow_seen else ():
            if next(find_id_leakage([model], workspace.get_cohort(part, role)), None):
                raise InputError(
                    f"{model.card.name} was trained on patients of the study's {role} set. Give a "
                    "split in the labels that keeps them out of it, or leave them out of the table."
                )
    if params.calibrates and not (model.card.provenance.is_complete or params.evaluate.held_out):
        raise InputError(
            "evaluate.adaptive calibrates on some of the training patients, and "
            f"{model.card.name} may have been trained on them. If it has seen none of this "
            f"study's patients, set {Parameter('held_out', True)}."
        )
