"""`Criteria`: which metrics must hold under a selector, and the test of whether they do.

Gates, plans, comparisons and the report's advice all take their metrics from here.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np

from bagshift.analyses.estimator import Estimator
from bagshift.analyses.leakage import find_leakage_risks
from bagshift.analyses.reference_skill import check_reference_skill
from bagshift.config.audit import AuditSettings
from bagshift.core.errors import InputError, format_count, suggest_name
from bagshift.core.parameters import Parameter
from bagshift.inference.predictions import REFERENCE, Predictions
from bagshift.results.audit_tables import AuditTables
from bagshift.results.verdict import STATUSES, UNDERPOWERED, MetricVerdict, Status, Verdict
from bagshift.stats.bound import LossBound
from bagshift.stats.estimates import FLOAT_TOLERANCE
from bagshift.stats.metrics import METRICS, Metric
from bagshift.stats.sample import Mask
from bagshift.tasks.base import Task

MIN_REPLICATES = 100
MIN_RESTRICTED_FRACTION = 0.1
MIN_UNANIMOUS_PATIENTS = 30
"""From this many patients, an interval of zero width is a unanimous change and is significant."""


@dataclass(frozen=True)
class Criteria:
    """The metrics whose loss must stay within a tolerance.

    Attributes:
        names: The metrics' names. Unless one metric was requested, the primary one is first.
    """

    names: tuple[str, ...]

    @classmethod
    def from_task(cls, task: Task, labelled: bool, include_decisions: bool = True) -> Self:
        """Return `task`'s score criteria and, if it makes two decisions, its decision criteria."""
        primary, *others = (metric.name for metric in task.list_metrics(labelled))
        if primary != task.primary:
            return cls((primary,))
        candidates = task.score_criteria + (task.decision_criteria if include_decisions else ())
        return cls((primary, *(name for name in candidates if name in others)))

    @classmethod
    def from_predictions(cls, predictions: Predictions, settings: AuditSettings) -> Self:
        """Return the criteria of audited models.

        A default threshold, such as the cohort's median risk, is not deployed, so the decisions
        that it makes are not criteria.
        """
        task, records = predictions.decision_task, chain(*predictions.models.values())
        is_deployed = (
            not task.has_default_threshold
            or settings.threshold is not None
            or any(record.has_stored_threshold for record in records)
        )
        return cls.from_task(task, len(predictions.targets) > 0, is_deployed)

    @classmethod
    def from_result(cls, result: AuditTables) -> Self:
        """Return the criteria of a stored audit or comparison."""
        if result.metadata.criteria is not None:
            return cls(tuple(result.metadata.criteria))
        task = result.task  # Releases before 0.3 stored no criteria.
        return cls.from_task(task, result.metadata.labelled, not task.has_default_threshold)

    @classmethod
    def from_metric_name(cls, name: str, estimator: Estimator) -> Self:
        """Return the one metric that a gate names.

        Raises:
            InputError: if the task has no such metric with a direction of improvement.
        """
        testable = [metric.name for metric in estimator.metrics if metric.better]
        if name not in testable:
            raise InputError(
                f"{Parameter('max_drop')}: {name!r} is not a metric that a gate can test here. "
                f"{suggest_name(name, testable)}"
            )
        return cls((name,))

    @property
    def metrics(self) -> list[Metric]:
        return [METRICS[name] for name in self.names]

    def evaluate(
        self, model: Predictions, estimator: Estimator, selector: str, tolerance: float, mask: Mask
    ) -> Verdict:
        """Return the verdict on `selector`. It passes only on positive evidence.

        Args:
            model: One model's predictions, which may span folds.
            estimator: The estimator of the same slides.
            selector: A selector that `model` has predictions under.
            tolerance: The largest acceptable loss in each metric.
            mask: (S,) the slides to test on, all of which `selector` applies to.
        """
        tests = self.test_losses(model, estimator, selector, tolerance, mask)
        worst = find_worst_test(tests)
        restricted = float(model.get_restricted_mask(selector)[mask].mean())
        validity_reasons, skill_reasons = check_reference_skill(
            model, estimator, tests, tolerance, mask
        )
        reasons = [*find_leakage_risks(model, estimator, mask, selector), *validity_reasons]
        if estimator.settings.bootstrap < MIN_REPLICATES:
            reasons.append(f"a verdict needs {MIN_REPLICATES} bootstrap replicates")
        if restricted < MIN_RESTRICTED_FRACTION:
            reasons.append(f"the selector restricted only {restricted:.0%} of slides")
        if worst.verdict != "failed" and not validity_reasons:
            reasons += skill_reasons[:1]

        status, patient_count = worst.verdict, estimator.count_patients(mask)
        if reasons:
            status = "inconclusive"
            tests = [test.model_copy(update={"verdict": status}) for test in tests]
        elif status == "inconclusive":
            reasons.append(_explain_inconclusive(worst, patient_count))
        else:  # Report the first criterion with this status, which is the primary one if it can be.
            worst = next(test for test in tests if test.verdict == status)
        record = dict(worst) | {
            "selector": selector,
            "tolerance": tolerance,
            "verdict": status,
            "patients": patient_count,
            "restricted": restricted,
            "reason": "; ".join(reasons),
            "metrics": tests,
        }
        return Verdict.model_validate(record)

    def test_losses(
        self,
        model: Predictions,
        estimator: Estimator,
        selector: str,
        tolerance: float,
        mask: Mask,
        estimate_sample_size: bool = True,
    ) -> list[MetricVerdict]:
        """Return each metric's non-inferiority test, without `evaluate`'s checks of validity."""
        units = estimator.build_units(mask)
        reference = estimator.get_scores(model, REFERENCE, units)
        scores = estimator.get_scores(model, selector, units, reference)
        changes = estimator.paired(model, selector, self.metrics, mask)
        tests = []
        for metric, (_, change) in zip(self.metrics, changes, strict=True):
            loss_bound = LossBound.from_scores(metric, units.targets, scores, units.bootstrap)
            loss = metric.to_loss(change.mean)
            max_loss = max(loss_bound.compute_bound(), loss) if np.isfinite(loss) else np.nan
            status: Status = "inconclusive"
            sample_size = None
            if max_loss <= tolerance + FLOAT_TOLERANCE:
                status = "passed"
            elif loss > tolerance + FLOAT_TOLERANCE:
                status = "failed"
            elif estimate_sample_size and np.isfinite(max_loss):
                sample_size = loss_bound.estimate_sample_size(tolerance)
            patients = units.bootstrap.patients
            if metric.denominator is not None:
                patients = patients[metric.denominator(scores, units.targets).ravel()]
            tests.append(
                MetricVerdict(
                    metric=metric.name,
                    estimate=change.mean,
                    low=change.interval[0],
                    high=change.interval[1],
                    bound=metric.to_loss(max_loss),
                    within=status == "passed",
                    verdict=status,
                    patients_needed=sample_size,
                    patients=len(np.unique(patients)),
                )
            )
        return tests


def find_worst_test(tests: Iterable[MetricVerdict]) -> MetricVerdict:
    """Return the most severe test: by status, then by the patients it needs, then by its bound."""
    return max(
        tests,
        key=lambda test: (
            -STATUSES.index(test.verdict),
            test.patients_needed or math.inf,
            test.max_loss,
        ),
    )


def check_testable(estimator: Estimator, subject: str) -> None:
    """Raise `InputError` if no criteria can be tested. `subject`, such as "A gate", starts it."""
    if not estimator.settings.bootstrap or (estimator.task.needs_labels and not estimator.labelled):
        raise InputError(
            f"{subject} tests a confidence interval, so it needs labels and a bootstrap."
        )
    estimator.task.make_ideal_outputs(estimator.targets, len(estimator.slides))


def split_deployed_models(predictions: Predictions) -> list[Predictions]:
    """Return the candidate's predictions or, without a candidate, each model's separately."""
    deployed = predictions.select_deployed()
    return [deployed.select_models([index]) for index in range(len(deployed.model_names))]


def _explain_inconclusive(test: MetricVerdict, patient_count: int) -> str:
    metric = METRICS[test.metric]
    if math.isnan(test.bound):
        return f"{metric.title} is undefined, as {metric.undefined}"
    counted = format_count(patient_count, "patient")
    if test.patients != patient_count:
        counted = f"{test.patients:,} of the {counted}"
    remedy = "no feasible cohort would be large enough"
    if test.patients_needed:
        remedy = f"about {test.patients_needed:,} patients in all are needed"
    return (
        f"{UNDERPOWERED} to rule out a larger loss in {metric.title}, which is measured on "
        f"{counted}; {remedy}"
    )
