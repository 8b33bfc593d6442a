"""Resolve each model's threshold before inference, and never on the audited labels."""

from dataclasses import replace
from typing import cast

from bagshift.analyses.estimator import Estimator
from bagshift.config.audit import AuditSettings
from bagshift.core.errors import InputError
from bagshift.core.parameters import Parameter
from bagshift.inference.folds import Fold
from bagshift.inference.predictions import REFERENCE, Predictions
from bagshift.inference.runner import run_inference
from bagshift.parallel import Compute
from bagshift.selection import presets
from bagshift.tasks.decision_rule import DecisionRule, Threshold


def resolve_thresholds(fold: Fold, settings: AuditSettings, compute: Compute) -> Fold:
    """Return `fold` with its positive class, and with each model's threshold or None.

    Raises:
        InputError: if only some models have a threshold, if an ensemble needs one and has none,
            or if the task does not accept `settings.threshold` or `settings.positive`.
    """
    if fold.thresholds or not fold.models:
        return fold
    first_rule = DecisionRule.from_metadata(fold.models[0].card, fold.task, None, settings.positive)
    task = fold.task
    if task.has_positive_class:
        task = replace(task, positive=first_rule.task.positive)
    fold = replace(fold, task=task)
    positive = task.classes[task.positive] if task.has_positive_class else None
    if isinstance(settings.threshold, str):
        thresholds = _tune_thresholds(fold, settings.threshold, settings, compute)
    else:
        thresholds = [
            DecisionRule.from_metadata(model.card, task, settings.threshold, positive).threshold
            for model in fold.models
        ]
    if len({threshold is None for threshold in thresholds}) > 1:
        raise InputError(
            f"Only some of the models have a threshold. Give one, with {Parameter('threshold')}."
        )
    if thresholds[0] is None and not task.has_default_threshold:
        if any(model.needs_threshold for model in fold.models):
            raise InputError(
                "The ensemble's members decide at different thresholds, none of which was tuned "
                f"for their mean. Give {Parameter('threshold')}."
            )
    elif thresholds[0] is None and settings.scan:
        # A scan decides slide by slide, so it needs the cohort's median before inference.
        [model_records] = _predict_whole_slides(fold, settings, compute).models.values()
        thresholds = [cast(Threshold, record.threshold) for record in model_records]
    return replace(fold, thresholds=thresholds)


def _tune_thresholds(
    fold: Fold, criterion: str, settings: AuditSettings, compute: Compute
) -> list[Threshold]:
    """Tune each model's threshold on `fold.validation`."""
    if fold.validation is None or not len(fold.task.read_targets(fold.validation.table)):
        raise InputError(
            f"{criterion!r} is chosen on labelled validation slides, for an audit of the test "
            "slides. Give a split that has both val and test. In Python, load the cohort without "
            "choosing a split, or give `validation=`.",
            parameter="threshold",
        )
    predictions = _predict_whole_slides(replace(fold, cohort=fold.validation), settings, compute)
    estimator = Estimator.from_predictions(predictions, AuditSettings(level=settings.level))
    units = estimator.build_units(estimator.all_slides)
    outputs_by_model = estimator.get_scores(predictions, REFERENCE, units).outputs[:, 0]
    return [
        fold.task.tune_threshold(criterion, outputs, units.targets) for outputs in outputs_by_model
    ]


def _predict_whole_slides(fold: Fold, settings: AuditSettings, compute: Compute) -> Predictions:
    reference_settings = AuditSettings(cap=settings.cap, allow_seen=settings.allow_seen)
    return run_inference(
        [fold], [presets.REFERENCE], reference_settings, compute, title="Thresholds"
    )
