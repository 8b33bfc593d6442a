"""Calibration of a stopping rule, with one read and one encoding of each slide."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from bagshift.analyses.estimator import Estimator
from bagshift.analyses.thresholds import resolve_thresholds
from bagshift.config.audit import AuditSettings
from bagshift.core.errors import InputError
from bagshift.core.parameters import Parameter
from bagshift.data.feature_spec import FeatureSpec
from bagshift.data.provenance import Provenance, list_ids
from bagshift.early_exit.calibration_checks import (
    check_inputs,
    check_predictions,
    describe_assumptions,
    describe_shortfalls,
)
from bagshift.early_exit.conformal import compute_limits, compute_view_limits
from bagshift.early_exit.input_range import InputRange
from bagshift.early_exit.priority import Priority
from bagshift.early_exit.rule import Limits, PriorityRecord, ReadingOrder, Rule
from bagshift.early_exit.sequential_test import (
    compute_evidence,
    compute_round_sizes,
    find_stopping_rounds,
)
from bagshift.early_exit.trials import SlideTrials, TrialCollector, get_patient_indices
from bagshift.inference.folds import Fold
from bagshift.inference.leakage import attach_development_provenance, hash_slides
from bagshift.inference.predictions import REFERENCE, Predictions
from bagshift.inference.runner import run_inference
from bagshift.inference.validation import resolve_cap
from bagshift.models.fingerprinting import compute_fingerprint
from bagshift.parallel import Compute
from bagshift.selection import presets
from bagshift.selection.base import Selector
from bagshift.stats.sample import Floats, Ints

logger = logging.getLogger("bagshift")

OTHER_RISKS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2)


def calibrate_fold(
    fold: Fold,
    risk: float,
    settings: AuditSettings,
    compute: Compute,
    view: Selector | None = None,
    output: int | None = None,
    priority: Priority | None = None,
) -> Rule:
    """Return the rule of the fold's one model, which may be this `output` of a larger one."""
    if view is not None and priority is not None:
        raise InputError(
            f"orders a whole slide, and {Parameter('select')} is a fixed view. Give only one.",
            parameter="priority",
        )
    settings = resolve_cap([fold], settings)
    check_inputs(fold, settings, view)
    fold = resolve_thresholds(attach_development_provenance(fold), settings, compute)
    if not (fold.get_decision_task(0).decisions or fold.task.has_default_threshold):
        # This raises an error that names what a decision would need.
        fold.task.compute_decision_scores(np.empty(0))
    fingerprint = compute_fingerprint(fold.models[0], fold.feature_dim)
    if not fingerprint.is_identifiable:
        raise InputError(
            f"{fingerprint.name} shows no weights and fails on bags of noise, so a rule could not "
            "tell it from another model. Give it as a torch module, or let it take any bag."
        )
    order: ReadingOrder = "even" if fold.shapes["has_coords"].all() else "shuffled"
    collector = TrialCollector(view, order, priority, settings)
    # The rule records only the calibration slides' specs, which the pass collects in the fold.
    other_specs, fold = fold.feature_specs, replace(fold, feature_specs={})
    predictions = run_inference(
        [fold], [presets.REFERENCE], settings, compute, [collector], title="Calibrating"
    )
    estimator, trials = Estimator.from_predictions(predictions, settings), collector.trials
    FeatureSpec.merge([*other_specs.items(), *fold.feature_specs.items()])  # It raises for a mix.
    check_predictions(predictions, estimator)

    task, patients = predictions.decision_task, get_patient_indices(estimator)
    patch_counts = predictions.slide_metadata["n_reference"].to_numpy()
    decisions = task.decide(predictions.outputs[REFERENCE])[0, 0]
    scores = [task.compute_decision_scores(slide.outputs) for slide in trials]
    scales = np.concatenate([slide.feature_scales.ravel() for slide in trials])
    if view is None:
        fitted = _fit_sequential(scores, patch_counts, decisions, patients, risk)
        if priority is not None:
            baseline = [
                task.compute_decision_scores(slide.baseline_outputs)
                for slide in trials
                if slide.baseline_outputs is not None
            ]
            saving = _fit_sequential(baseline, patch_counts, decisions, patients, risk)["saving"]
            record = _merge_priority_records(predictions.slides["slide_id"], trials)
            fitted |= {"priority": record, "saving_without_priority": saving}
    else:
        view_sizes = [slide.view_sizes for slide in trials]
        limits, rates = compute_view_limits(np.stack(scores)[:, :, 0], decisions, patients, risk)
        fitted = {
            "limits": _serialize_limits(limits),
            "saving": patch_counts.mean() / np.mean(view_sizes),
            "smallest_view": int(np.min(view_sizes)),
            "among_answers": rates,
        }
    rule = Rule(
        risk=risk,
        decisions=task.decisions,
        patients=tuple(
            len({*patients[decisions == index]}) for index in range(len(task.decisions))
        ),
        view=str(view) if view else None,
        model=fingerprint,
        output=output,
        task=task.kind,
        task_settings=task.to_dict(),
        feature_spec=FeatureSpec.merge(fold.feature_specs.items()),
        input_range=InputRange(
            patch_count=(patch_counts.min(), patch_counts.max()),
            feature_scale=(scales.min(), scales.max()),
        ),
        order=order,
        bag=fold.cohort.bag,
        cap=settings.cap,
        simulated=bool(predictions.slide_metadata["simulated"].any()),
        provenance=_record_provenance(fold, predictions, trials, settings),
        **fitted,
    )
    warnings = list(describe_shortfalls(rule))
    for warning in warnings:
        logger.warning("Warning: %s", warning)
    assumptions = describe_assumptions(rule, fold, predictions, settings)
    return rule.model_copy(update={"notes": (*warnings, *assumptions)})


def _fit_sequential(
    scores: list[Floats], patch_counts: Ints, decisions: Ints, patients: Ints, risk: float
) -> dict[str, Any]:
    # The evidence is computed twice, since keeping all slides' would double the memory.
    evidence = map(compute_evidence, scores, patch_counts, strict=True)
    max_evidence = np.stack([by_round.max(axis=1) for by_round in evidence])
    limits = compute_limits(max_evidence, decisions, patients, risk)
    evidence = map(compute_evidence, scores, patch_counts, strict=True)
    read_count = sum(
        compute_round_sizes(count)[
            find_stopping_rounds(by_round, slide_scores.argmax(-1), limits)
        ].mean()
        for by_round, slide_scores, count in zip(evidence, scores, patch_counts, strict=True)
    )
    return {
        "limits": _serialize_limits(limits),
        "saving": patch_counts.sum() / read_count,
        "other_risks": {
            other: _serialize_limits(compute_limits(max_evidence, decisions, patients, other))
            for other in OTHER_RISKS
            if other != risk
        },
    }


def _merge_priority_records(slide_ids: Iterable[str], trials: list[SlideTrials]) -> PriorityRecord:
    """Return the record that all slides share."""
    first = trials[0].priority_records[0]
    for slide_id, slide in zip(slide_ids, trials, strict=True):
        if other := next(filter(first.differs_from, slide.priority_records), None):
            raise InputError(
                f"mixes {first} with {other}, as for slide {slide_id!r}. Score every slide with "
                "one model.",
                parameter="priority",
            )
    return first


def _serialize_limits(limits: Floats) -> Limits:
    return tuple(limit if np.isfinite(limit) else None for limit in limits.tolist())


def _record_provenance(
    fold: Fold, predictions: Predictions, trials: list[SlideTrials], settings: AuditSettings
) -> Provenance:
    """Record the calibration slides, and any others that the threshold was tuned on."""
    content_hashes = [value for slide in trials for value in slide.part_hashes]
    content_hashes = content_hashes or predictions.slide_metadata["likeness"].tolist()
    patients, validation = list_ids(fold.cohort)["patient_id"], fold.validation
    if isinstance(settings.threshold, str) and validation not in (None, fold.cohort):
        assert validation is not None
        content_hashes += [value for bag in validation for value, _ in hash_slides(bag)]
        patients += list_ids(validation)["patient_id"]
    by_content = Provenance.from_content_hashes("calibration", content_hashes)
    return by_content | Provenance.from_ids("calibration", "patient_id", patients)
