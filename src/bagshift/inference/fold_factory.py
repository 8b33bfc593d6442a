"""Pairing a user's models with cohorts: wrapping the models, and inferring their task."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bagshift.core.errors import InputError, format_names
from bagshift.core.parameters import Parameter
from bagshift.data.cohort import Cohort
from bagshift.inference.folds import Fold
from bagshift.inference.predictions import STANDARD_COLUMNS
from bagshift.models.adapter.wrapper import wrap_model
from bagshift.models.base import MILModel
from bagshift.models.catalogue import get_architecture_name
from bagshift.models.derived import Ensemble, one_output
from bagshift.tasks.base import Task
from bagshift.tasks.resolution import find_declared_task, infer_classification_task


def make_folds(
    models: Any,
    cohorts: Sequence[Cohort],
    task: str | Task | None = None,
    output: int | None = None,
    ensemble: bool = False,
) -> list[Fold]:
    """Return one fold for one cohort, or one for each model and the cohort that it held out."""
    if len(cohorts) == 1:
        return [make_fold(models, cohorts[0], task, output, ensemble)]
    if not isinstance(models, list | tuple) or len(models) != len(cohorts) or not cohorts:
        raise InputError(
            "Folds pair each model with the slides that it held out, so give as many models as "
            "cohorts, in the same order."
        )
    if ensemble and not all(isinstance(members, list | tuple) for members in models):
        option = Parameter("ensemble", True)
        raise InputError(
            f"An ensemble of folds has trained on every fold's test slides. Give {option} one "
            f"cohort that all of its models held out, or leave {option} out."
        )
    folds = [
        replace(make_fold(model, cohort, task, output, ensemble), name=f"fold {index}")
        for index, (model, cohort) in enumerate(zip(models, cohorts, strict=True))
    ]
    if len({len(fold.models) for fold in folds}) > 1:
        raise InputError("Every fold needs the same number of seeds.")
    _check_same_configuration(
        [model for fold in folds for model in fold.models], [fold.task for fold in folds]
    )
    rows = pd.concat(fold.cohort.table.filter(STANDARD_COLUMNS) for fold in folds).drop_duplicates()
    if len(conflicts := rows["slide_id"][rows["slide_id"].duplicated()]):
        raise InputError(
            "The folds disagree on the label or the patient of "
            f"{format_names(conflicts.unique())}. Load each fold from the same table."
        )
    return folds


def make_fold(
    model_or_seeds: Any,
    cohort: Cohort,
    task: str | Task | None = None,
    output: int | None = None,
    ensemble: bool = False,
) -> Fold:
    """Return the fold of one model or a list of seeds, with the task that the labels imply."""
    require_cohort(cohort)
    models = wrap_models(model_or_seeds)
    if not models or not len(cohort):
        raise InputError("An audit needs at least one model and one slide.")
    stated_tasks = [find_declared_task(model, cohort, task) for model in models]
    kind = stated_tasks[0].kind if stated_tasks[0] else None
    models = select_outputs(models, kind, output)
    tasks = [
        stated or infer_classification_task(model, cohort, task, _count_outputs(model, cohort))  # type: ignore[arg-type]
        for stated, model in zip(stated_tasks, models, strict=True)
    ]
    if ensemble and len(models) > 1:
        models = [Ensemble(models, task=kind)]
    _check_same_configuration(models, tasks)
    fold = Fold(models, cohort, tasks[0])
    fold.targets  # noqa: B018 (it raises for a label that is none of the classes)
    return fold


def require_cohort(cohort: object) -> Cohort:
    """Return `cohort`, or raise an `InputError` if it is not a `Cohort`."""
    if not isinstance(cohort, Cohort):
        raise InputError("Give a cohort, from bagshift.load_cohort or bagshift.Cohort.of(bags).")
    return cohort


def wrap_models(model_or_list: Any) -> list[MILModel]:
    """Return one model or callable, or a list of them, as a list of `MILModel`."""
    is_list = isinstance(model_or_list, list | tuple)
    return [wrap_model(model) for model in (model_or_list if is_list else [model_or_list])]


def select_outputs(models: list[MILModel], kind: str | None, output: int | None) -> list[MILModel]:
    """Adapt `models` to the task `kind`, if it has no classes, and keep only column `output`."""
    if kind is not None:
        models = [model.for_task(kind) for model in models]
    if output is None:
        return models
    if not isinstance(output, int | np.integer):
        raise InputError(f"must be a whole number from 0, not {output!r}.", parameter="output")
    return [one_output(model, output) for model in models]


def _check_same_configuration(models: Sequence[MILModel], tasks: Sequence[Task]) -> None:
    if len(set(tasks)) > 1:
        raise InputError(
            "The models differ in their classes or their task, so they are not seeds or folds of "
            "one configuration. Audit them one at a time."
        )
    architectures = {
        get_architecture_name(model) or type(getattr(model, "function", model)).__name__
        for model in models
    }
    if len(architectures) > 1:
        raise InputError(
            f"The models differ in architecture ({format_names(sorted(architectures))}), so they "
            "are not seeds or folds of one configuration. Audit each alone and compare the "
            f"results, or give {Parameter('ensemble', True)} to audit their mean."
        )


def _count_outputs(model: MILModel, cohort: Cohort) -> int:
    return model.n_outputs or model.count_outputs(cohort[cohort.ids[0]])
