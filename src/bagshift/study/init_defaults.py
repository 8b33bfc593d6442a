"""Adapting a preset to the user's cohort, and the notes that `bagshift init` prints about it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from bagshift.config.study import DataSection, TrainSection
from bagshift.config.training import FINE_TUNED, Objective
from bagshift.core.errors import InputError, format_names
from bagshift.core.import_utils import get_source_file
from bagshift.core.parameters import Parameter, use_parameter_format
from bagshift.data.cohort import Cohort
from bagshift.data.header_scan import scan_headers
from bagshift.data.loading import load_cohort
from bagshift.data.tables.column_aliases import to_column_key
from bagshift.data.tables.files import TextTable, open_table
from bagshift.data.tables.labels import is_index
from bagshift.models.base import MILModel
from bagshift.models.catalogue import ARCHITECTURES, get_architecture_name
from bagshift.models.loading import is_factory
from bagshift.selection.parser import selector
from bagshift.selection.presets import get_default_policies
from bagshift.study.checks import check_cohorts, find_calibration_shortfalls, find_gate_shortfalls
from bagshift.study.cohorts import load_main_cohort
from bagshift.study.initial_models import check_class_order, load_user_model
from bagshift.study.params import (
    COLUMN_PARAMETERS,
    Params,
    Values,
    format_as_key,
    get_column_names,
    locate_key,
)
from bagshift.study.presets import Preset, merge_values
from bagshift.study.splitting import split_cohort
from bagshift.tasks.base import Task
from bagshift.tasks.embeddings import Retrieval
from bagshift.tasks.resolution import infer_cohort_task

TYPICAL_TOLERANCE = 0.05
MIN_DEEP_FEATURE_DIM = 64
"""Features of a lower dimension are not from a deep encoder, and suit a small model."""


def adopt_model(values: Values, keywords: Values) -> tuple[Values, MILModel | None]:
    """Return `values` with the user's model, and that model if the study is to fine-tune it.

    Args:
        values: the preset's parameters.
        keywords: `model`, and any keywords of `load_model`.
    """
    loading, train = dict(keywords), dict[str, Any]()
    source, weights = loading.pop("model", None), loading.pop("weights", None)
    if source is None or (source in ARCHITECTURES and len(keywords) > 1):
        name = next(name for name in keywords if name != "model")
        raise InputError(f"needs a checkpoint or a factory as {Parameter('model')}.", name)
    if source in ARCHITECTURES:
        return merge_values(values, {"train": {"architecture": source}}), None
    if is_factory(source):
        file = get_source_file(source)
        reference = f"{file.resolve()}:{source.rpartition(':')[2]}" if file.is_file() else source
        train |= {"architecture": reference, "init_checkpoint": weights and weights.resolve()}
    elif weights or not Path(source).expanduser().exists():
        raise InputError(
            f"{source} is no architecture, module:factory, or path of a whole checkpoint.", "model"
        )
    else:
        train["init_checkpoint"] = Path(source).expanduser().resolve()
    train |= {"model_args": loading.pop("model_args", {}), "loading": loading}
    section = TrainSection.parse(train)
    model = load_user_model(section, section.main_architecture)
    if section.main_architecture != FINE_TUNED:
        return merge_values(values, {"train": train}), None
    if architecture := get_architecture_name(model):
        train |= {"dropout": model.settings.get("dropout", 0.0)}
        train.setdefault("architecture", architecture)
    return merge_values(values, {"train": train}), model


def adapt_to_cohort(
    values: Values, user_data: Values, preset: Preset, initial_model: MILModel | None = None
) -> tuple[Values, list[str]]:
    """Merge the user's `data` section into a preset, and drop settings that the cohort cannot use.

    Args:
        values: the preset's parameters.
        user_data: the keys of `data` that the user gave.
        preset: the source of `values`.
        initial_model: the model to fine-tune, whose outputs determine the order of the classes.

    Returns:
        The parameters, and notes for the user.
    """
    columns = [column for key, column in user_data.items() if key.endswith("_column")]
    table = open_table(user_data["labels"], expect=columns)
    labels = _match_preset_labels(values["data"], table, user_data)
    if initial_model is not None:
        labels["classes"] = initial_model.card.classes
    values, notes = merge_values(values, {"data": labels | user_data}), list[str]()
    data = values["data"]
    if data.get("task") or data.get("time_column"):
        data["ordinal"] = user_data.get("ordinal", False)
    reports = data.get("reports")
    if reports is not None and not ("embeddings" in reports or {"texts", "encoder"} <= {*reports}):
        raise InputError(
            f"Retrieval needs {Parameter('reports')} with {Parameter('text_encoder')}, or "
            f"{Parameter('report_embeddings')}."
        )

    cohort = _load_unfiltered_cohort(data, can_order_classes=initial_model is None)
    if initial_model is not None:
        check_class_order(initial_model, DataSection.parse(data).classes, cohort)
    has_patients = cohort.patients_known or "patient_column" in user_data
    if not has_patients and _is_challenge_table(cohort, preset):
        data["patient_column"] = cohort.origins["slide_id"]
        notes.append("This challenge's table names no patients, so each slide counts as one.")
    notes += _drop_missing_columns(values, cohort)
    if data.get("ordinal") and len(cohort.classes or ()) == 2:
        data["ordinal"] = False
        cohort = replace(cohort, ordinal=False)
        notes.append("The labels have two classes, so the task is binary.")
    if "split" in cohort.table and values.get("split", {}).get("folds"):
        values["split"]["given"] = False
        notes.append("The preset cross-validates, so the table's own split is not used.")
    if not data.get("evidence"):
        expressions = values["evaluate"].get("selectors", [])
        values["evaluate"]["selectors"] = [
            expression for expression in expressions if not selector(expression).uses("evidence")
        ]
    task, shapes = Retrieval() if reports else infer_cohort_task(cohort), scan_headers(cohort)
    if preset.adapts_to_cohort:
        values = merge_values(values, _choose_defaults(values, cohort, task, shapes, notes))
    if not values["views"].get("policies"):
        if not shapes["has_coords"].all():
            _disable_spatial_selectors(values)
            notes.append("The features have no coordinates, so the spatial selectors are off.")
        if (median := shapes["n_patches"].median()) <= (budget := values["views"]["budget"]):
            notes.append(
                f"The median bag has {median:g} patches, so a budget of {budget} leaves most bags "
                f"whole. Start again with a smaller {Parameter('budget')}."
            )
    params = Params.parse(values)
    with use_parameter_format(format_as_key):
        try:
            preview = list(_preview_split(params))
        except InputError as error:
            preview = [f"Edit params.yaml first, or `dvc repro` will stop: {error}"]
    return values, [*preview, _describe_task(task), *notes]


def _match_preset_labels(preset_data: Values, table: TextTable, user_data: Values) -> Values:
    """Return the preset's `label_column` and `classes`, each None unless `table` has it."""
    column, classes = preset_data.get("label_column"), preset_data.get("classes")
    if column and not table.find_columns(column):
        column = None
    label_column = user_data.get("label_column") or column
    has_classes = any(
        set(map(to_column_key, table.cells[name])) == set(map(to_column_key, classes or ()))
        for name in (table.find_columns(label_column) if label_column else table.cells)
    )
    return {
        "label_column": None if user_data.get("time_column") else column,
        "classes": classes if has_classes else None,
    }


def _load_unfiltered_cohort(data: Values, can_order_classes: bool) -> Cohort:
    """Return the cohort without exclusions by count. Two text classes may be added to `data`."""
    skip_several_labels = data.get("exclude", {}).get("several_labels", False)
    overrides = {"exclude": {"several_labels": skip_several_labels}}
    section = DataSection.parse(data | overrides)
    if can_order_classes and section.classes is None and not (section.ordinal or section.reports):
        keywords = section.model_dump(exclude={"exclude", "reports", "external", "bag", "evidence"})
        labels = load_cohort(**keywords, skip_several_labels=skip_several_labels).label_values()
        if len(labels) == 2 and not all(map(is_index, labels)):
            data["classes"] = labels
    return load_main_cohort(DataSection.parse(data | overrides))


def _list_column_keys(cohort: Cohort) -> set[str]:
    return {to_column_key(str(name)) for name in [*cohort.table, *cohort.origins.values()]}


def _is_challenge_table(cohort: Cohort, preset: Preset) -> bool:
    return (
        (signature := preset.challenge_table) is not None
        and set(map(to_column_key, signature.columns)) <= _list_column_keys(cohort)
        and all(re.fullmatch(signature.id_pattern, slide_id) for slide_id in cohort.ids)
    )


def _drop_missing_columns(values: Values, cohort: Cohort) -> list[str]:
    """Remove from `values` the columns that `cohort` lacks, and return a note for each column."""
    column_keys, paths_by_column = _list_column_keys(cohort), dict[str, list[str]]()
    for path in COLUMN_PARAMETERS:
        if not (names := get_column_names(values, path)):
            continue
        section, key = locate_key(values, path)
        present = [name for name in names if to_column_key(name) in column_keys]
        section[key] = present if isinstance(section[key], list) else next(iter(present), None)
        for name in names:
            paths_by_column.setdefault(name, []).append(path)
    return [
        f"The table has column {name!r}, which is used in {', '.join(paths)}."
        if to_column_key(name) in column_keys
        else f"The table has no column {name!r}: left out of {', '.join(paths)}."
        for name, paths in paths_by_column.items()
        if name != "label"
    ]


def _choose_defaults(
    values: Values, cohort: Cohort, task: Task, shapes: pd.DataFrame, notes: list[str]
) -> Values:
    """Return settings that suit the task and the bags, and append their reasons to `notes`."""
    defaults: Values = {"train": {}, "views": {}, "evaluate": {}}
    if not values["views"].get("budget"):
        quarter_bag_size = max(1, int(shapes["n_patches"].median()) // 4)
        defaults["views"]["budget"] = min(128, 2 ** (quarter_bag_size.bit_length() - 1))
    if shapes["n_features"].iloc[0] < MIN_DEEP_FEATURE_DIM:
        defaults["train"] |= {"hidden": 64, "attention": 32, "learning_rate": 0.001}
        is_user_model = "model_args" in values["train"]
        effect = (
            "train.learning_rate is high" if is_user_model else "the model is small (train.hidden)"
        )
        notes.append(f"The feature dimension is low, so {effect}.")
    if task.classes and not task.ordered:
        class_sizes = cohort.table["label"].value_counts()
        if class_sizes.max() > 2 * class_sizes.min():
            defaults["train"]["class_weights"] = True
            notes.append(
                "The classes are unbalanced, so training weights them (train.class_weights)."
            )
    if "survival_time" in cohort.table and values["data"].get("bag") != "patient":
        outcomes = cohort.table[["patient_id", "survival_time", "survival_event"]].drop_duplicates()
        if outcomes["patient_id"].is_unique:
            defaults["evaluate"]["level"] = "patient"
    if values["data"].get("reports"):
        defaults["train"]["batch_size"] = 64
    return defaults


def _disable_spatial_selectors(values: Values) -> None:
    policies = get_default_policies(values["views"]["budget"], coords=False)
    values["views"]["policies"] = list(map(str, policies))
    values["evaluate"].update(selectors=[], aggregation=[], components=[], scan=None)
    if objectives := values.get("train", {}).get("objectives"):
        values["train"]["objectives"] = [
            name for name in objectives if "window" not in Objective.parse(name).held_out
        ]


def _preview_split(params: Params) -> Iterator[str]:
    """Yield the sizes and the warnings that `ingest` and `split` will find, or raise as they do."""
    cohort = load_main_cohort(params.data, params.split.per)
    split = split_cohort(cohort, params.split, [], params.calibrates)
    check_cohorts(params, {None: cohort})
    yield f"Found {len(cohort)} slides of {cohort.table['patient_id'].nunique()} patients."
    if cohort.classes:
        yield f"The classes are {format_names(cohort.classes, 12)}."
    if not params.split.folds:
        counts = split.groupby("role")["slide_id"].nunique()
        is_given = params.split.given and "split" in cohort.table
        yield (
            f"{'With the given split' if is_given else 'Split by patient'}, "
            f"{'about ' if params.data.reports else ''}{counts['train']} train, "
            + (f"{counts['calibration']} calibrate, " if params.calibrates else "")
            + f"{counts['val']} validate and {counts['test']} test."
        )
    yield from cohort.notes
    max_drop, prefix = params.evaluate.max_drop, "Warning:"
    if not max_drop:
        max_drop = {params.views.restricted[-1]: TYPICAL_TOLERANCE}
        prefix = f"No gate is set (evaluate.max_drop). Were one set at {TYPICAL_TOLERANCE}:"
    for warning in find_gate_shortfalls(params, cohort, split, max_drop):
        yield f"{prefix} {warning}"
    for warning in find_calibration_shortfalls(params, cohort, split):
        yield f"Warning: {warning}"


def _describe_task(task: Task) -> str:
    text = f"The task is {task.kind}, and its primary metric is {task.list_metrics(True)[0].title}."
    if task.classes and task.ordered:
        return f"{text} If the classes have no order, start again with {Parameter('no_ordinal')}."
    if task.has_positive_class:
        return f"{text} The positive class is {task.classes[task.positive]!r} (evaluate.positive)."
    return text
