"""`train`, which trains a new model or fine-tunes one, with the code that a study uses."""

import copy
import logging
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch

from bagshift.api.keywords import document_keywords, parse_settings
from bagshift.config.audit import AuditSettings
from bagshift.config.training import (
    Configuration,
    Objective,
    TrainingConfig,
    TrainingSettings,
    find_training_conflicts,
)
from bagshift.core.devices import resolve_device
from bagshift.core.errors import InputError, format_names, raise_problems
from bagshift.core.hashing import hash_json
from bagshift.core.output_directory import OutputDirectory
from bagshift.core.parameters import Parameter
from bagshift.data.cohort import Cohort
from bagshift.data.header_scan import scan_headers
from bagshift.data.text_embeddings import read_report_embeddings
from bagshift.inference.fold_factory import make_fold, require_cohort
from bagshift.inference.folds import Fold
from bagshift.inference.leakage import find_id_leakage
from bagshift.inference.validation import check_slides
from bagshift.models.adapter.wrapper import wrap_model
from bagshift.models.base import MILModel
from bagshift.models.catalogue import build, get_architecture_name
from bagshift.models.checkpoint import CHECKPOINT_FILE, check_savable
from bagshift.models.exporting import STATE_DICT_FILE, write_model
from bagshift.models.fingerprinting import compute_fingerprint
from bagshift.selection.parser import SelectorSpec
from bagshift.selection.presets import deduplicate_selectors, get_default_policies
from bagshift.tasks.base import Task
from bagshift.tasks.embeddings import Retrieval
from bagshift.tasks.resolution import infer_cohort_task
from bagshift.training.initialization import check_initial_model
from bagshift.training.run import Run, TrainValidationData
from bagshift.version import __version__

logger = logging.getLogger("bagshift")


@document_keywords
def train(
    model: Any,
    cohort: Cohort,
    *,
    validation: Cohort | None = None,
    objective: str = "matched",
    alpha: float = 1.0,
    selectors: Iterable[SelectorSpec] | SelectorSpec | None = None,
    epochs: int = 20,
    learning_rate: float = 1e-4,
    seed: int = 0,
    batch_size: int = 1,
    weight_decay: float = 1e-4,
    class_weights: bool = False,
    cap: int | None = None,
    hidden: int | None = None,
    attention: int | None = None,
    dropout: float | None = None,
    cvar: Mapping[str, Any] | None = None,
    teacher: Mapping[str, float] | None = None,
    report_embeddings: str | Path | None = None,
    temperature: float = 0.07,
    precision: str = "float32",
    threads: int | None = None,
    device: str = "auto",
    out: str | Path | None = None,
    mlflow: bool = False,
) -> MILModel:
    """Train a new model, or fine-tune a copy of one, on whole bags and on the selectors' views.

    Args:
        model: the name of an architecture, such as "attention", to train from scratch. Or a loaded
            model or a torch module, to fine-tune from its weights. It is left unchanged.
        cohort: the training slides. If its table marks some `train`, only those are used.
        validation: the slides that select the epoch. By default, those that `cohort` marks `val`.
        selectors: the restricted views to train on, as for `audit`. By default, the paper's four.
        seed: the seed of new weights, of dropout, of the slides' order and of the views.
        cap: the most patches in a training bag. By default, the model's own cap, or else none.
        threads: torch's CPU threads, on which the weights' last bits depend. By default, all.
        out: a directory for the checkpoint and the exported `state_dict`. If the call is
            interrupted, the same call resumes after the last finished epoch.
        mlflow: whether to log the parameters and the curves to MLflow.

    Returns:
        The model at its best epoch, on the CPU and in eval mode, which records its training
        patients. For a torch module, `function` is the trained copy of that module.

    Raises:
        InputError: if an input is invalid, if a patient is in both cohorts, if the model does not
            fit the features or the labels, or if training diverges.
    """
    settings = parse_settings(
        TrainingSettings,
        objective=objective,
        alpha=alpha,
        epochs=epochs,
        learning_rate=learning_rate,
        seed=seed,
        batch_size=batch_size,
        weight_decay=weight_decay,
        class_weights=class_weights,
        cap=cap,
        hidden=hidden,
        attention=attention,
        dropout=dropout,
        cvar=cvar,
        teacher=teacher,
        report_embeddings=report_embeddings,
        temperature=temperature,
        precision=precision,
        threads=torch.get_num_threads() if threads is None else threads,
    )
    resolve_device(device)
    output_directory = None if out is None else OutputDirectory(Path(out).expanduser(), "model")
    if output_directory:
        output_directory.check_writable([CHECKPOINT_FILE, STATE_DICT_FILE])
    run = _plan_run(model, *_select_splits(cohort, validation), selectors, settings)
    if output_directory and run.initial_model is not None:
        check_savable(run.initial_model)

    from bagshift.training.fit import fit  # Lightning takes seconds to import.

    name = f"{run.initial_model.card.name} fine-tuned" if run.initial_model else model
    key, resume_path, epoch_logger = _hash_run(run), None, None
    with ExitStack() as stack:
        if output_directory:
            stack.enter_context(output_directory.lock())
            resume_path = output_directory.path / f".resume-{key}.ckpt"
        if mlflow:
            from bagshift.tracking.live import LiveRun

            live_run = LiveRun.from_training(f"{name}, {objective}", key, run.params())
            epoch_logger = stack.enter_context(live_run.open_logger())
        trained = fit(run, device, epoch_logger, resume_path, show_progress=True)
        trained.card = replace(trained.card, name=name)
        if output_directory:
            with output_directory.stage(last=CHECKPOINT_FILE) as staging:
                write_model(trained, staging)
            for path in output_directory.path.glob(".resume-*.ckpt"):
                path.unlink()
    return trained


def _select_splits(cohort: Cohort, validation: Cohort | None) -> tuple[Cohort, Cohort]:
    """Return the training and the validation slides, which share no patient."""

    def select_split(slides: Cohort, split: str) -> Cohort:
        has_split = split in set(slides.table.get("split", ()))
        return slides.select_split(split) if has_split else slides

    require_cohort(cohort)
    if validation is None and not {"train", "val"} <= set(cohort.table.get("split", ())):
        raise InputError(
            "Training needs validation slides, to select the epoch. Give a table whose "
            f"{Parameter('split_column')} has both train and val, or {Parameter('splits')}; in "
            "Python, or a cohort as `validation`."
        )
    training = select_split(cohort, "train")
    validation = select_split(require_cohort(cohort if validation is None else validation), "val")
    if not (len(training) and len(validation)):
        raise InputError("Training needs at least one training slide and one validation slide.")
    for slides in (training, validation):
        slides.require_patients("Training keeps each patient in one split")
    if shared := sorted({*training.table["patient_id"]} & {*validation.table["patient_id"]}):
        raise InputError(
            f"The patients {format_names(shared, 3)} are among both the training and the "
            "validation slides. Keep each patient in one."
        )
    return _add_shapes(training), _add_shapes(validation)


def _add_shapes(cohort: Cohort) -> Cohort:
    """Return `cohort` with the header columns that a study's store has."""
    shapes = scan_headers(cohort).drop(columns="slide_id").set_axis(cohort.table.index)
    return replace(cohort, table=cohort.table.assign(**dict(shapes.items())))


def _plan_run(
    model: Any,
    training: Cohort,
    validation: Cohort,
    specs: Iterable[SelectorSpec] | SelectorSpec | None,
    settings: TrainingSettings,
) -> Run:
    """Return the run, once everything that can be checked before training has been."""
    initial = None if isinstance(model, str | Path) else wrap_model(model)
    config, cap, reports = _resolve_config(initial, settings), settings.cap, None
    if initial is None:
        _check_architecture(model, config)
    else:
        cap = cap or initial.card.training.get("cap")
    if settings.report_embeddings is not None:
        slide_ids = [*training.ids, *validation.ids]
        reports, _ = read_report_embeddings(slide_ids, None, settings.report_embeddings, None)
    task = Retrieval() if reports else _resolve_task(initial, training, validation)

    if specs is None:
        specs = get_default_policies(coords=bool(training.table["has_coords"].any()))
    policies = deduplicate_selectors(
        [specs] if isinstance(specs, str) or callable(specs) else specs
    )
    objective = Objective.parse(settings.objective)
    raise_problems(
        [*find_training_conflicts(objective, policies, config.batch_size, bool(reports))]
    )
    run = Run(
        TrainValidationData(task, training, validation, cap, reports),
        Configuration(
            (get_architecture_name(initial) or initial.card.name) if initial else model,
            objective,
            settings.alpha * objective.uses_policies,
        ),
        settings.seed,
        config,
        tuple(policies),
        initial,
        is_fine_tuning=initial is not None,
    )
    check_slides(
        [Fold([initial] if initial else [], slides, task) for slides in (training, validation)],
        run.training_selectors,
        AuditSettings(draws=1, allow_seen=True),
    )
    check_initial_model(run)
    if initial is not None and next(find_id_leakage([initial], validation), None):
        raise InputError(
            f"{initial.card.name} was trained on patients of the validation slides, which would "
            "bias the choice of epoch. Validate on patients that it held out."
        )
    if initial is not None and not initial.card.provenance.is_complete:
        logger.info(
            "Not all patients that trained %s are known. Audit the result only on slides that it "
            "held out too.",
            initial.card.name,
        )
    return run


def _check_architecture(name: str | Path, config: TrainingConfig) -> None:
    if not isinstance(name, str) or any(character in name for character in ".:/"):
        raise InputError(f"To fine-tune {name}, open it with bagshift.load_model first.")
    with torch.random.fork_rng(devices=[]):
        build(name, 1, 2, hidden=config.hidden, attention=config.attention)


def _resolve_config(initial: MILModel | None, settings: TrainingSettings) -> TrainingConfig:
    """Return the hyperparameters, and refuse those that `initial` itself determines."""
    values = {name: getattr(settings, name) for name in TrainingConfig.model_fields}
    if initial is None:
        return TrainingConfig(**values)
    is_built_in = get_architecture_name(initial) is not None
    for name in ("hidden", "attention", *["dropout"] * (not is_built_in)):
        if name in settings.model_fields_set:
            raise InputError(f"does not apply, since {initial.card.name} has its own.", name)
    if is_built_in and "dropout" not in settings.model_fields_set:
        values["dropout"] = initial.settings.get("dropout", 0.0)
    return TrainingConfig(**values)


def _resolve_task(initial: MILModel | None, training: Cohort, validation: Cohort) -> Task:
    """Return the task, with the classes in the order of the outputs of `initial`."""
    if initial is None:
        task = infer_cohort_task(training)
    else:
        model = copy.copy(initial)
        model.card = replace(model.card, output_thresholds=None)  # Training invalidates them.
        task = make_fold(model, training).task
    if not all(len(task.read_targets(slides.table)) for slides in (training, validation)):
        raise InputError(
            f"Training needs labels for both cohorts or, for retrieval, "
            f"{Parameter('report_embeddings')}."
        )
    return task


def _hash_run(run: Run) -> str:
    """Return a hash of all that determines the weights, or a random key if some of it is opaque."""
    data, model_key = run.data, ""
    if run.initial_model is not None:
        model_key = (
            compute_fingerprint(run.initial_model, data.feature_dim).cache_key or uuid4().hex
        )
    if any(policy.uses("custom", "regions", "covered") for policy in run.training_selectors):
        return uuid4().hex
    slides = [data.fingerprint(run.config.cvar.environment), sorted(data.provenance.hashes)]
    versions = [__version__, torch.__version__]
    return hash_json([run.params(), model_key, slides, data.feature_spec.model_dump(), versions])
