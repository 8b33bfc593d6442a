"""The errors that stop a calibration, and the notes that its rule carries."""

from collections.abc import Iterator

from bagshift.analyses.class_order import find_better_class_order
from bagshift.analyses.estimator import Estimator
from bagshift.config.audit import AuditSettings
from bagshift.core.errors import InputError, format_count, format_names
from bagshift.core.parameters import Parameter
from bagshift.early_exit.conformal import count_required_answers, count_required_patients
from bagshift.early_exit.rule import AUDIT_ADVICE, Rule
from bagshift.inference.folds import Fold
from bagshift.inference.leakage import describe_training_rows
from bagshift.inference.predictions import Predictions
from bagshift.inference.validation import check_slides
from bagshift.selection import presets
from bagshift.selection.base import Selector


def check_inputs(fold: Fold, settings: AuditSettings, view: Selector | None) -> None:
    """Raise an `InputError` for what the cohort's table and headers show to be wrong."""
    cohort = fold.cohort
    if view is not None and (view.uses("mean") or any(part.reads_model for part in view.walk())):
        raise InputError(f"{view} is not one fixed view. Give one such as 'core(1.5)'.")
    check_slides([fold], [presets.REFERENCE, *filter(None, [view])], settings)
    if (training_rows := describe_training_rows(cohort)) and not settings.allow_seen:
        raise InputError(
            f"{training_rows} A model is more confident on those than on new ones, so the rule "
            f"would stop too soon. Give {Parameter('split', 'val')}, with "
            f"{Parameter('split_column')} if there are several, or "
            f"{Parameter('allow_seen', True)} if this model did not train on them."
        )
    cohort.require_patients("A rule's risk is calibrated by patient")


def check_predictions(predictions: Predictions, estimator: Estimator) -> None:
    """Raise an `InputError` for copies of training slides, or for classes in the wrong order."""
    metadata = predictions.slide_metadata
    copies = metadata["slide_id"][metadata["copy_of_split"] == "train"]
    if len(copies) and not estimator.settings.allow_seen:
        raise InputError(
            f"The features of {format_names(copies, 3)} equal those of slides that the table "
            "marks for training, so the rule would stop too soon. Leave the copies out, or give "
            f"{Parameter('allow_seen', True)} if this model did not train on them."
        )
    if order := find_better_class_order(predictions, estimator, estimator.all_slides):
        raise InputError(
            "the outputs fit the labels clearly better with the classes in the order "
            f"{format_names(order, 20)}, so the rule would misname its decisions. Give the classes "
            "in the order of the model's outputs.",
            parameter="classes",
        )


def describe_shortfalls(rule: Rule) -> Iterator[str]:
    """Yield a warning for each way in which the patients are too few for the risk."""
    required, risk = count_required_patients(rule.risk), f"{100 * rule.risk:g}%"
    outcome = "get no answer" if rule.view else "are read in full"
    for name, patient_count in zip(rule.decisions, rule.patients, strict=True):
        if patient_count < required:
            yield (
                f"Too few patients: the model decided {name!r} for {patient_count}, and a risk of "
                f"{risk} needs {required}. That decision is never ruled out, so slides of every "
                f"other decision {outcome}. Add "
                f"{format_count(required - patient_count, 'such patient')}, or raise "
                f"{Parameter('risk')}."
            )
    if rule.among_answers is not None and not rule.among_answers.answered:
        yield (
            'This rule always says "too little tissue". No limits kept the bound on the error '
            f"among the answers from {rule.view} within {risk}, which takes answers for at least "
            f"{count_required_answers(rule.risk)} patients even if none is wrong. Use a larger "
            f"view or more patients, or raise {Parameter('risk')}."
        )


def describe_assumptions(
    rule: Rule, fold: Fold, predictions: Predictions, settings: AuditSettings
) -> Iterator[str]:
    """Yield each condition of the bound that calibration could not verify."""
    [[record]], splits = predictions.models.values(), predictions.slide_metadata["split"]
    if splits.isin(["train", "val"]).any() or record.leaked_feature_count or record.leaked_id_count:
        yield (
            "Some calibration slides may have shaped the model, as validation slides choose a "
            f"checkpoint. {AUDIT_ADVICE}"
        )
    elif not (record.has_complete_provenance or (splits == "test").all()):
        yield "The model does not record its training slides. These are assumed to be held out."
    is_tuned_here = isinstance(settings.threshold, str) and fold.validation is fold.cohort
    if is_tuned_here or (fold.task.has_default_threshold and fold.thresholds[0] is None):
        yield (
            f"The threshold, {rule.task_settings['threshold']!r}, came from the calibration slides "
            f"themselves, so the bound is approximate. A number in {Parameter('threshold')} makes "
            "it exact."
        )
    if rule.priority is not None:
        yield "The priority is assumed not to have been fitted on the calibration patients."
    elif rule.order == "shuffled" and rule.view is None:
        yield "Some slides have no coordinates, so patches are read at random, which saves less."
