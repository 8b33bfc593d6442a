"""`run_audit`: predict once, then analyse. Python, the command line and studies all call it."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from bagshift.analyses.annotations import make_lesion_reader
from bagshift.analyses.base import Analysis
from bagshift.analyses.caveats import Caveats
from bagshift.analyses.estimator import Estimator
from bagshift.analyses.examples import Examples
from bagshift.analyses.gates import Gates, find_underpowered_gates
from bagshift.analyses.plan import (
    Plan,
    compute_plan_curve,
    predict_plan_grid,
    select_smallest_budgets,
)
from bagshift.analyses.response import Response
from bagshift.analyses.retention import Retention
from bagshift.analyses.scan import WorstCases
from bagshift.analyses.slide_maps import SlideMaps
from bagshift.analyses.subgroups import Subgroups
from bagshift.analyses.thresholds import resolve_thresholds
from bagshift.config.audit import AuditSettings, PlanSettings
from bagshift.core.errors import InputError, format_names
from bagshift.early_exit.analysis import EarlyExitAnalysis
from bagshift.early_exit.priority import Priority
from bagshift.early_exit.rule import Rule
from bagshift.early_exit.selector import bind_priority, find_adaptive_selectors
from bagshift.inference.folds import Fold
from bagshift.inference.leakage import attach_development_provenance
from bagshift.inference.lesion_overlap import LesionReader
from bagshift.inference.predictions import Predictions
from bagshift.inference.runner import run_inference
from bagshift.inference.validation import check_slides, resolve_cap
from bagshift.parallel import Compute
from bagshift.results.audit_tables import AuditTables, tabulate_predictions
from bagshift.selection.base import Selector
from bagshift.selection.parser import SelectorSpec, selector
from bagshift.selection.presets import (
    add_reference_and_controls,
    deduplicate_selectors,
    get_default_policies,
)

logger = logging.getLogger("bagshift")

type Predict = Callable[[AuditSettings], Predictions]
type PredictionLoader = Callable[[Any, Sequence[Fold], AuditSettings, Predict], Predictions]
"""Returns the predictions for a key, folds and settings: from a cache, or by calling `Predict`."""


class AuditRun(NamedTuple):
    predictions: Predictions
    result: AuditTables


def run_audit(
    folds: Sequence[Fold],
    specs: Iterable[SelectorSpec] | None,
    settings: AuditSettings,
    compute: Compute,
    *,
    plan: PlanSettings | None = None,
    analyses: Sequence[Analysis] = (),
    priority: Priority | None = None,
    read_lesions: LesionReader | None = None,
    load_predictions: PredictionLoader = lambda key, folds, settings, predict: predict(settings),
) -> AuditRun:
    """Validate the request, run inference, and analyse the predictions.

    Args:
        folds: the models and their slides.
        specs: the selectors. None for the paper's five policies.
        settings: the audit's. Without a cap, that of a stopping rule or the checkpoints is used.
        compute: where inference runs.
        plan: a grid to choose from on the folds' `validation` slides.
        analyses: the user's own.
        priority: for the stopping rules that were calibrated with one.
        read_lesions: by default, from the cohort's annotations.
        load_predictions: a study's cache.
    """
    from bagshift.core.devices import resolve_device

    if compute.scheduler is None:
        resolve_device(compute.device)
    specs = None if specs is None else list(specs)
    settings = _rename_gated_functions(settings, specs or [])
    gated = [gate.selector for gate in settings.gates]
    rules = find_rules([*(specs or []), *gated])
    _check_priority(rules, priority)
    if not rules:
        settings = resolve_cap(folds, settings)
    elif settings.cap is None:
        settings = settings.with_changes({"cap": rules[0].cap})
    read_lesions = read_lesions or make_lesion_reader(folds[0].cohort, settings.groups)

    @cache
    def prepare_folds() -> tuple[list[Fold], list[Selector]]:
        prepared = list(folds)
        if not isinstance(settings.threshold, str):  # That is quick, and the checks depend on it.
            prepared = [resolve_thresholds(fold, settings, compute) for fold in prepared]
        selectors = check_audit(prepared, specs, settings, analyses)
        prepared = list(map(attach_development_provenance, prepared))
        return [resolve_thresholds(fold, settings, compute) for fold in prepared], selectors

    curve, planned = None, []
    if plan is not None:
        grid_predictions = load_predictions(
            ["plan", plan.model_dump(exclude={"tolerance"})],
            list(map(_make_validation_fold, folds)),
            settings,
            lambda inference_settings: predict_plan_grid(
                list(map(_make_validation_fold, prepare_folds()[0])),
                plan,
                inference_settings,
                compute,
            ),
        )
        curve = compute_plan_curve(grid_predictions, plan, settings)
        planned = list(filter(None, select_smallest_budgets(curve)["selector"]))

    def predict(inference_settings: AuditSettings) -> Predictions:
        prepared, selectors = prepare_folds()
        if plan is not None:
            selectors = add_reference_and_controls([*selectors[1:], *planned], settings.controls)
        if priority is not None:
            selectors = [bind_priority(unbound, priority) for unbound in selectors]
        hooks = [*list_built_in_analyses(settings, selectors), *analyses]
        predictions = run_inference(
            prepared, selectors, inference_settings, compute, hooks, read_lesions
        )
        if unused := [
            s for s in predictions.outputs if not predictions.get_applicable_mask(s).any()
        ]:
            raise InputError(
                f"{format_names(unused)} found no slide to apply to. Check the evidence labels."
            )
        if specs is not None or any(s.needs_coords for s in selectors):
            return predictions
        note = "The slides have no coordinates, so window(128) was not run."
        return predictions.with_metadata(notes=[*predictions.metadata.notes, note])

    key = ["audit", list(dict.fromkeys(map(str, [*(specs or []), *gated, *planned])))]
    predictions = load_predictions(key, folds, settings, predict)
    if curve is not None:
        predictions.kept["plan_curve"] = curve
    return AuditRun(predictions, analyse_predictions(predictions, settings, analyses))


def find_rules(specs: Iterable[SelectorSpec]) -> list[Rule]:
    """Load the stopping rules in `specs`, at any depth."""
    # Only these are parsed, since a gate may name a function that has no expression yet.
    candidates = (spec for spec in specs if re.search(r"(?i)\badaptive\s*\(", str(spec)))
    return [found.rule for found in find_adaptive_selectors(map(selector, candidates))]


def _check_priority(rules: Sequence[Rule], priority: Priority | None) -> None:
    """Raise if a rule lacks its priority, or none takes one. Each slide verifies its identity."""
    if priority is None:
        for rule in rules:
            rule.check_priority(None)
    elif not any(rule.priority for rule in rules):
        raise InputError(
            "is for a selector adaptive(RULE) whose rule was calibrated with one.",
            parameter="priority",
        )


def list_built_in_analyses(
    settings: AuditSettings, selectors: Sequence[Selector] = ()
) -> list[Analysis]:
    """Return the analyses of every audit. One that does not apply adds nothing."""
    scan = [WorstCases(settings.scan)] if settings.scan else []
    return [
        *(Response(), Caveats(), Gates(), Subgroups(), *scan, Retention(), Plan()),
        *(EarlyExitAnalysis(selectors, settings.draws), Examples(tuple(selectors)), SlideMaps()),
    ]


def check_audit(
    folds: Sequence[Fold],
    specs: Iterable[SelectorSpec] | None,
    settings: AuditSettings,
    analyses: Sequence[Analysis] = (),
) -> list[Selector]:
    """Raise for what tables and headers show to be wrong, and warn of gates that cannot pass.

    The folds need hold no models yet.

    Returns:
        The selectors to run: `specs` or the paper's five policies, with the gated ones and the
        controls.
    """
    estimator = Estimator.from_folds(folds, settings)
    for analysis in (*list_built_in_analyses(settings), *analyses):
        analysis.check(estimator)
    gated = [gate.selector for gate in settings.gates]

    def complete_selectors(requested: Iterable[SelectorSpec]) -> list[Selector]:
        groups = settings.groups.model_dump(include={"exclusion", "ignore"})
        selectors = deduplicate_selectors([*requested, *gated], **groups)
        return add_reference_and_controls(selectors, settings.controls)

    selectors = complete_selectors(get_default_policies(coords=False) if specs is None else specs)
    if check_slides(folds, selectors, settings, all_or_none=specs is None) and specs is None:
        selectors = complete_selectors(get_default_policies())
    for warning in find_underpowered_gates(estimator):
        logger.warning("Warning: %s", warning)
    return selectors


def analyse_predictions(
    predictions: Predictions, settings: AuditSettings, analyses: Sequence[Analysis] = ()
) -> AuditTables:
    """Return every table and verdict, from the predictions alone."""
    estimator = Estimator.from_predictions(predictions, settings)
    analyses = [*list_built_in_analyses(settings), *analyses]
    for analysis in analyses:
        analysis.check(estimator)
    result = tabulate_predictions(predictions.with_metadata(settings=settings))
    entries, notes = dict[str, Any](), list[str]()
    for analysis in analyses:
        result.tables.update(analysis.tables(predictions, estimator))
        entries |= analysis.summary(predictions, estimator)
        notes += analysis.notes(predictions, estimator)
    entries["settings"] = {"selectors": list(predictions.outputs)} | settings.model_dump(
        mode="json"
    )
    return replace(result, metadata=result.metadata.with_entries(**entries | {"notes": notes}))


def _make_validation_fold(fold: Fold) -> Fold:
    """Return the fold's deployed models on its validation slides."""
    assert fold.validation is not None
    task = fold.validation_task or fold.task
    fold = replace(fold, cohort=fold.validation, task=task)
    if fold.candidate is None:
        return fold
    candidate = slice(fold.candidate, fold.candidate + 1)
    return replace(
        fold, models=fold.models[candidate], thresholds=fold.thresholds[candidate], candidate=0
    )


def _rename_gated_functions(settings: AuditSettings, specs: list[SelectorSpec]) -> AuditSettings:
    """Give each gate on a user's function the expression under which that function is audited."""
    gates, max_drop = settings.gates, dict[str, float]()
    selectors = deduplicate_selectors([*specs, *(gate.selector for gate in gates)])[len(specs) :]
    for gated, gate in zip(selectors, gates, strict=True):
        key = ":".join(filter(None, [str(gated), gate.metric]))
        max_drop[key] = min(gate.tolerance, max_drop.get(key, gate.tolerance))
    return settings.with_changes({"max_drop": max_drop})
