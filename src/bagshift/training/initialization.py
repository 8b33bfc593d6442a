"""The model that a run starts from: a new one, or a copy of the one that it fine-tunes."""

import copy
from dataclasses import replace

import numpy as np
import torch

from bagshift.config.training import MIN_GROUPED_BATCH_SIZE
from bagshift.core.errors import InputError, format_count
from bagshift.core.parameters import Parameter
from bagshift.models.adapter.trainable import copy_for_training
from bagshift.models.adapter.wrapper import wrap_model
from bagshift.models.base import MILModel, ModelMetadata
from bagshift.models.catalogue import build, get_architecture_name
from bagshift.models.checkpoint import build_empty_model, get_output_scale
from bagshift.tasks.base import Task
from bagshift.tasks.regression import Regression
from bagshift.tasks.survival import Survival
from bagshift.training.run import Run, adapt_to_task


def create_model(run: Run) -> MILModel:
    """Return the trainable model of `run`, with its card. New weights use torch's global RNG."""
    data, initial = run.data, run.initial_model
    if initial is None:
        sizes = run.config.model_dump(include={"hidden", "attention", "dropout"})
        model = build(run.configuration.architecture, data.feature_dim, data.output_count, **sizes)
    elif not run.is_fine_tuning:
        model = reinitialize_model(initial)
    elif architecture := get_architecture_name(initial):
        settings = initial.settings | {"dropout": run.config.dropout}
        model = build_empty_model(architecture, data.feature_dim, _count_outputs(run), **settings)
        model.load_state_dict(initial.state_dict())
    else:
        model = copy.copy(initial)
    # A stored threshold was tuned for the old weights, so only what describes the code is kept.
    model.card = ModelMetadata(name=f"seed {run.seed}", **fit_task(run).card)
    if initial is not None:
        fields = {name: getattr(initial.card, name) for name in ("source", "clam_keys", "positive")}
        model.card = replace(model.card, **fields)
    return copy_for_training(adapt_to_task(model, data.task))


def reinitialize_model(model: MILModel) -> MILModel:
    """Return another instance of a factory's `model`, with the weights that its code gives it."""
    if model.card.source is not None:
        return wrap_model(model.card.source.build(), probabilities=get_output_scale(model))
    assert model.n_features and model.n_outputs  # noqa: PT018
    architecture = str(get_architecture_name(model))
    return build(architecture, model.n_features, model.n_outputs, **model.settings)


def fit_task(run: Run) -> Task:
    """Return the task with the statistics of the training targets that its loss needs."""
    task, initial = run.data.task, run.initial_model
    if isinstance(task, Regression) and initial is not None and run.is_fine_tuning:
        # Standardising anew would change the meaning of the outputs that it has learned.
        return replace(task, scale=initial.card.target_scale or (0.0, 1.0))
    return task.fit_to_targets(task.read_targets(run.data.train.table))


def uses_cox_loss(run: Run) -> bool:
    """Return whether `run` trains a survival model that gives one risk, and not hazards."""
    return isinstance(run.data.task, Survival) and _count_outputs(run) == 1


def check_initial_model(run: Run) -> None:
    """Raise `InputError` if the initial model of `run` does not fit its slides or its task."""
    if (model := run.initial_model) is None:
        return
    data, name = run.data, model.card.name
    copy_for_training(model)  # It raises for a model that cannot be trained.
    if model.n_features not in (None, data.feature_dim):
        raise InputError(
            f"{name} takes {model.n_features} features a patch, but the slides have "
            f"{data.feature_dim}. Use features from the encoder that it was trained with."
        )
    data.feature_spec.check_model(data.train.ids[0], model.card.feature_spec, name)
    if (model_task := model.card.task) not in (None, data.task.kind):
        raise InputError(f"{name} is for {model_task}, and this task is {data.task.kind}.")
    is_survival = isinstance(data.task, Survival)
    counts = [data.output_count, *[1] * (is_survival or len(data.task.classes) == 2)]
    if (output_count := _count_outputs(run)) not in counts:
        raise InputError(
            f"{name} gives {format_count(output_count, 'output')}, and training for this "
            f"{data.task.kind} task needs {' or '.join(map(str, counts))}."
        )
    if is_survival and output_count == 1 and run.config.batch_size < MIN_GROUPED_BATCH_SIZE:
        raise InputError(
            f"{name} gives one risk, whose Cox loss compares the patients of a minibatch. Give "
            f"{Parameter('batch_size', MIN_GROUPED_BATCH_SIZE)} or more."
        )


def has_fixed_weights(model: MILModel) -> bool:
    """Return whether a factory loads weights: some matrix is the same under two seeds."""
    states = []
    with torch.random.fork_rng(devices=[]):
        for seed in (0, 1):
            torch.default_generator.manual_seed(seed)
            instance = copy_for_training(reinitialize_model(model))
            states.append([weight.detach() for weight in instance.parameters() if weight.ndim > 1])
    # A constant or an identity matrix is an initialisation, and repeats its values.
    return any(
        torch.equal(first, second) and len(np.unique(first.float())) > max(2, first.numel() / 100)
        for first, second in zip(*states, strict=True)
    )


def _count_outputs(run: Run) -> int:
    if run.initial_model is None:
        return run.data.output_count
    cohort = run.data.train
    return adapt_to_task(run.initial_model, run.data.task).count_outputs(cohort[cohort.ids[0]])
