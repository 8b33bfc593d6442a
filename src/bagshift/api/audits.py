"""`audit` and `plan`, which take models and cohorts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from bagshift.analyses.base import Analysis
from bagshift.api.audit_runner import find_rules, run_audit
from bagshift.api.keywords import Columns, document_keywords, parse_settings
from bagshift.config.audit import AuditSettings, PlanSettings
from bagshift.core.errors import InputError, format_names
from bagshift.core.parameters import Parameter
from bagshift.data.cohort import Cohort
from bagshift.early_exit.priority_tables import PrioritySpec, resolve_priority
from bagshift.inference.fold_factory import make_folds, require_cohort
from bagshift.inference.folds import Fold
from bagshift.inference.leakage import exclude_training_rows
from bagshift.parallel import Compute
from bagshift.report.results import AuditResult
from bagshift.selection.parser import SelectorSpec
from bagshift.selection.presets import get_default_policies
from bagshift.tasks.base import Task


@document_keywords
def audit(
    model: Any,
    cohort: Cohort | Sequence[Cohort],
    selectors: Iterable[SelectorSpec] | SelectorSpec | None = None,
    *,
    validation: Cohort | Sequence[Cohort] | None = None,
    bag: str = "slide",
    task: str | Task | None = None,
    output: int | None = None,
    ensemble: bool = False,
    threshold: float | str | None = None,
    positive: str | None = None,
    draws: int = 10,
    seed: int = 0,
    cap: int | None = None,
    cap_check: bool = False,
    controls: bool = True,
    scan: Mapping[str, int] | None = None,
    groups: Mapping[str, Columns] | None = None,
    metrics: Columns = (),
    bootstrap: int = 2000,
    level: str = "slide",
    strata: Columns = (),
    by: Columns = (),
    stage: str | None = None,
    mean_prediction: bool = False,
    max_drop: Mapping[Any, float] | None = None,
    held_out: bool = False,
    allow_seen: bool = False,
    priority: PrioritySpec | None = None,
    analyses: Sequence[Analysis] = (),
    workers: int = 1,
    scheduler: str | None = None,
    device: str = "auto",
) -> AuditResult:
    """Measure how the model's predictions change when only the selector changes.

    Args:
        model: a loaded model, or any callable from (N, D) features to its outputs. Several, in a
            list, are seeds of one configuration.
        cohort: from `load_cohort` or `Cohort.of`. Rows that its table marks `train` are left out.
            A list holds the folds of a cross-validation:
            each model predicts only the cohort at the same index, and the results are pooled.
        selectors: expressions such as "window(128)", or functions of a bag. By default, the paper's
            five policies. `reference` and each selector's count-matched control are added.
        priority: for a selector `adaptive(...)`, the one that its rule was calibrated with.

    Returns:
        The tables, the verdicts and the report. `save` writes them to a directory.

    Raises:
        InputError: if an input is invalid, if the features are not of one kind, or if the model
            trained on these slides.
    """
    settings = parse_settings(
        AuditSettings,
        threshold=threshold,
        positive=positive,
        draws=draws,
        seed=seed,
        cap=cap,
        cap_check=cap_check,
        controls=controls,
        scan=scan,
        groups=groups,
        metrics=metrics,
        bootstrap=bootstrap,
        level=level,
        strata=strata,
        by=by,
        stage=stage,
        mean_prediction=mean_prediction,
        max_drop=max_drop,
        held_out=held_out,
        allow_seen=allow_seen,
    )
    specs = _to_list(selectors)
    cohorts = _apply_rule_classes(_list_cohorts(cohort, bag), specs, settings)
    folds = _prepare_folds(model, cohorts, validation, bag, task, output, ensemble, settings)
    run = run_audit(
        folds,
        _add_gated_functions(specs, max_drop, folds),
        settings,
        Compute(workers, scheduler, device),
        priority=resolve_priority(priority),
        analyses=analyses or (),
    )
    return AuditResult.from_tables(run.result)


@document_keywords
def plan(
    model: Any,
    cohort: Cohort | Sequence[Cohort],
    tolerance: float,
    *,
    sizes: Sequence[int] | None = None,
    repeats: Sequence[int] | None = None,
    window: int | None = None,
    selectors: Iterable[SelectorSpec] = (),
    validation: Cohort | Sequence[Cohort] | None = None,
    bag: str = "slide",
    task: str | Task | None = None,
    output: int | None = None,
    ensemble: bool = False,
    threshold: float | str | None = None,
    positive: str | None = None,
    draws: int = 10,
    seed: int = 0,
    cap: int | None = None,
    cap_check: bool = False,
    controls: bool = True,
    scan: Mapping[str, int] | None = None,
    groups: Mapping[str, Columns] | None = None,
    metrics: Columns = (),
    bootstrap: int = 2000,
    level: str = "slide",
    strata: Columns = (),
    by: Columns = (),
    stage: str | None = None,
    mean_prediction: bool = False,
    max_drop: Mapping[Any, float] | None = None,
    held_out: bool = False,
    allow_seen: bool = False,
    priority: PrioritySpec | None = None,
    analyses: Sequence[Analysis] = (),
    workers: int = 1,
    scheduler: str | None = None,
    device: str = "auto",
) -> AuditResult:
    """Find the smallest budget, window and union of windows that lose at most `tolerance`.

    They are chosen on validation slides. The result is the audit of those choices on the test
    slides, with the plan in `tables["plan"]`.

    Args:
        model: as for `audit`.
        cohort: with both validation and test slides.
        selectors: to audit beside the plan's own.
        priority: as for `audit`.

    Returns:
        The tables, the verdicts and the report. `save` writes them to a directory.

    Raises:
        InputError: if an input is invalid, if the features are not of one kind, or if the model
            trained on these slides.
    """
    settings = parse_settings(
        AuditSettings,
        threshold=threshold,
        positive=positive,
        draws=draws,
        seed=seed,
        cap=cap,
        cap_check=cap_check,
        controls=controls,
        scan=scan,
        groups=groups,
        metrics=metrics,
        bootstrap=bootstrap,
        level=level,
        strata=strata,
        by=by,
        stage=stage,
        mean_prediction=mean_prediction,
        max_drop=max_drop,
        held_out=held_out,
        allow_seen=allow_seen,
    )
    grid = parse_settings(
        PlanSettings, tolerance=tolerance, sizes=sizes, repeats=repeats, window=window
    )
    specs = _to_list(selectors)
    cohorts = _apply_rule_classes(_list_cohorts(cohort, bag), specs, settings)
    folds = _prepare_folds(model, cohorts, validation, bag, task, output, ensemble, settings, grid)
    run = run_audit(
        folds,
        _add_gated_functions(specs, max_drop, folds),
        settings,
        Compute(workers, scheduler, device),
        plan=grid,
        priority=resolve_priority(priority),
        analyses=analyses or (),
    )
    return AuditResult.from_tables(run.result)


def _to_list(selectors: Iterable[SelectorSpec] | SelectorSpec | None) -> list[SelectorSpec] | None:
    if isinstance(selectors, str) or callable(selectors):
        return [selectors]
    return None if selectors is None else list(selectors)


def _apply_rule_classes(
    cohorts: list[Cohort], specs: list[SelectorSpec] | None, settings: AuditSettings
) -> list[Cohort]:
    """Give the class names of the first stopping rule that has any to cohorts that have none."""
    for rule in find_rules([*(specs or []), *(gate.selector for gate in settings.gates)]):
        classes = rule.decision_rule.task.classes
        if classes != tuple(map(str, range(len(classes)))):
            return [replace(cohort, classes=cohort.classes or classes) for cohort in cohorts]
    return cohorts


def _add_gated_functions(
    specs: list[SelectorSpec] | None,
    max_drop: Mapping[Any, float] | None,
    folds: Sequence[Fold],
) -> list[SelectorSpec] | None:
    """Return `specs` with every gated function, of which a gate holds only the name."""
    if not (functions := [key for key in max_drop or () if callable(key)]):
        return specs
    if specs is None:
        has_coords = any(fold.shapes["has_coords"].any() for fold in folds)
        return [*get_default_policies(coords=has_coords), *functions]
    return [*specs, *functions]


def _prepare_folds(
    model: Any,
    cohorts: list[Cohort],
    validation: Any,
    bag: str,
    task: str | Task | None,
    output: int | None,
    ensemble: bool,
    settings: AuditSettings,
    grid: PlanSettings | None = None,
) -> list[Fold]:
    """Pair the models with their held-out slides, and with any validation slides."""
    folds = make_folds(model, cohorts, task, output, ensemble)
    validations: Sequence[Cohort | None] = _list_cohorts(validation, bag) or [None] * len(folds)
    if len(validations) != len(folds):
        raise InputError("needs one cohort for each fold.", parameter="validation")
    needs_validation = grid is not None or isinstance(settings.threshold, str)
    folds = [
        _separate_splits(
            replace(fold, validation=fold_validation), needs_validation, len(folds) > 1
        )
        for fold, fold_validation in zip(folds, validations, strict=True)
    ]
    if grid is not None and any(fold.validation is None for fold in folds):
        raise InputError(
            "A plan is chosen on validation slides and confirmed on test slides. Give a split "
            f"column that has both val and test, or {Parameter('splits')}, and do not choose one "
            "split."
        )
    if settings.allow_seen:
        return folds
    return [replace(fold, cohort=exclude_training_rows(fold.cohort)) for fold in folds]


def _list_cohorts(cohorts: Any, bag: str) -> list[Cohort]:
    if bag not in ("slide", "patient"):
        raise InputError(f"must be slide or patient, not {bag!r}.", parameter="bag")
    if not isinstance(cohorts, list | tuple):
        cohorts = [] if cohorts is None else [cohorts]
    return [c.by_patient() if bag == "patient" else c for c in map(require_cohort, cohorts)]


def _separate_splits(fold: Fold, needs_validation: bool, is_pooled: bool) -> Fold:
    """Where something is selected on validation, or folds are pooled, audit only test slides."""
    splits = set(fold.cohort.table.get("split", ()))
    if needs_validation and fold.validation is None and {"val", "test"} <= splits:
        fold = replace(fold, validation=fold.cohort.select_split("val"))
    if (is_pooled or fold.validation is not None) and "test" in splits:
        fold = replace(fold, cohort=fold.cohort.select_split("test"))
    if fold.validation is not None:
        patients = ({*cohort.table["patient_id"]} for cohort in (fold.cohort, fold.validation))
        if shared := sorted(set.intersection(*patients)):
            raise InputError(
                f"The patients {format_names(shared, 3)} are among both the validation slides and "
                "the audited ones. Keep each patient in one."
            )
    return fold
