"""Validation of the model, rule and priority that `predict` and `predict_all` are given."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bagshift.analyses.thresholds import resolve_thresholds
from bagshift.api.keywords import parse_settings
from bagshift.config.audit import AuditSettings
from bagshift.config.early_exit import PredictionSettings
from bagshift.core.errors import InputError, format_names
from bagshift.core.parameters import Parameter
from bagshift.data.bag import Bag
from bagshift.data.cohort import Cohort
from bagshift.data.feature_spec import FeatureSpec
from bagshift.early_exit.model_check import check_model
from bagshift.early_exit.predictor import SlidePredictor, check_bag
from bagshift.early_exit.priority import Priority
from bagshift.early_exit.rule import Rule
from bagshift.early_exit.sources import find_first_valid
from bagshift.inference.fold_factory import make_fold, select_outputs, wrap_models
from bagshift.inference.folds import Fold
from bagshift.models.base import MILModel
from bagshift.models.derived import Ensemble
from bagshift.parallel import Compute
from bagshift.tasks.base import Task
from bagshift.tasks.decision_rule import DecisionRule
from bagshift.tasks.resolution import CLASSIFICATION_KINDS, TASKS_WITHOUT_CLASSES

logger = logging.getLogger("bagshift")


@dataclass(frozen=True)
class PredictionRequest:
    """The arguments that `predict` and `predict_all` share."""

    model: Any
    rule: Rule | None
    priority: Priority | None
    settings: PredictionSettings
    task: str | Task | None
    output: int | None
    ensemble: bool
    threshold: float | None
    positive: str | None
    seed: int

    def __post_init__(self) -> None:
        rule, settings = self.rule, self.settings
        if settings.selected and not (rule and rule.view):
            raise InputError(
                "is for a rule that was calibrated on a fixed view.", parameter="selected"
            )
        if rule is None and (self.priority or settings.verify_fraction):
            raise InputError(
                f"needs {Parameter('rule')}. Without one, every patch is read.",
                parameter="priority" if self.priority else "verify_fraction",
            )
        if settings.selected and settings.verify_fraction:
            raise InputError(
                f"needs whole slides, and with {Parameter('selected', True)} there are none.",
                parameter="verify_fraction",
            )
        if rule is not None and self.priority is None:
            rule.check_priority(None)

    def check_priority(self, slide_ids: Sequence[str]) -> None:
        """Raise an `InputError` if the priority is not the rule's for any of the first slides."""
        if (rule := self.rule) and (priority := self.priority):
            find_first_valid(slide_ids, lambda name: rule.check_priority(priority.identify(name)))

    def make_predictor(self, example: Bag, classes: Sequence[str] | None = None) -> SlidePredictor:
        """Validate the request on `example`, a bag like those to be predicted."""
        rule = self.rule
        settings = parse_settings(
            AuditSettings, threshold=self.threshold, positive=self.positive, seed=self.seed
        )
        if isinstance(settings.threshold, str):
            raise InputError(
                "must be a number here, since new slides have no labels.", parameter="threshold"
            )
        if rule is None:
            cohort = Cohort.of([example], classes=classes)
            fold = make_single_model_fold(self.model, cohort, self.task, self.output, self.ensemble)
            fold = resolve_thresholds(fold, settings, Compute())
            if not fold.task.is_scannable:
                raise InputError(f"The task {fold.task.kind} has no answer for one slide.")
            model, decision_rule = fold.models[0], DecisionRule(fold.get_decision_task(0))
        else:
            decision_rule = self._check_decision_rule(rule, classes, settings)
            model = self._build_calibrated_model(rule)
            records_encoder = FeatureSpec.from_bag(example).records_encoder
            if warning := rule.feature_spec.describe_unverified_encoder(records_encoder):
                logger.warning("Warning: %s", warning)
        check_bag(example, model, rule)
        feature_dim = example.features.shape[1]
        return SlidePredictor(
            model, decision_rule, feature_dim, rule, self.priority, self.settings, settings.seed
        )

    def _check_decision_rule(
        self, rule: Rule, classes: Sequence[str] | None, settings: AuditSettings
    ) -> DecisionRule:
        """Return the rule's own, if all that the caller states agrees with it."""
        decision_rule = rule.decision_rule
        rule_classes = decision_rule.task.classes
        kind = self.task.kind if isinstance(self.task, Task) else self.task
        if kind not in (None, rule.task) and not (kind in CLASSIFICATION_KINDS and rule_classes):
            raise InputError(
                f"The rule was calibrated for the task {rule.task}. Leave {Parameter('task')} out."
            )
        if classes and tuple(classes) != rule_classes[: len(classes)]:
            raise InputError(
                f"The rule calls its decisions {format_names(rule.decisions, 20)}. Leave "
                f"{Parameter('classes')} out, or give it when you calibrate."
            )
        assert not isinstance(settings.threshold, str)
        rule.check_task(decision_rule.override(settings.threshold, settings.positive).task)
        return decision_rule

    def _build_calibrated_model(self, rule: Rule) -> MILModel:
        """Return the model, its one output, or the mean of several, if the rule is for it."""
        kind = rule.task if rule.task in TASKS_WITHOUT_CLASSES else None
        output = rule.output if self.output is None else self.output
        members = select_outputs(wrap_models(self.model), kind, output)
        model = members[0] if len(members) == 1 else Ensemble(members, task=kind)
        check_model(model, rule)
        return model


def make_single_model_fold(
    model: Any, cohort: Cohort, task: str | Task | None, output: int | None, ensemble: bool
) -> Fold:
    if isinstance(model, list | tuple) and len(model) > 1 and not ensemble:
        raise InputError(
            f"This takes one model. For the mean of several, give {Parameter('ensemble', True)}."
        )
    return make_fold(model, cohort, task, output, ensemble)
