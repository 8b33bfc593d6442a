"""Whether a model has skill to lose. A chance-level model would pass any non-inferiority test."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from bagshift.analyses.class_order import find_better_class_order
from bagshift.analyses.estimator import Estimator
from bagshift.core.errors import format_names
from bagshift.core.parameters import Parameter
from bagshift.inference.predictions import REFERENCE, Predictions
from bagshift.results.verdict import MetricVerdict
from bagshift.stats.estimates import FLOAT_TOLERANCE
from bagshift.stats.metrics import METRICS, Metric
from bagshift.stats.sample import Floats, Mask, Sample, Scores
from bagshift.tasks.base import Task

MIN_RETAINED_SKILL = 0.1
"""If the tolerance exceeds the reference skill, a pass needs this much skill under the selector."""
MIN_PRIMARY_SKILL = 0.05
"""The reference skill that a pass needs in a primary metric which is not itself tested."""


def check_reference_skill(
    model: Predictions,
    estimator: Estimator,
    tests: list[MetricVerdict],
    tolerance: float,
    mask: Mask,
) -> tuple[list[str], list[str]]:
    """Check that the model has skill to lose on the reference view.

    Returns:
        The reasons that prevent any verdict, and the reasons that only prevent a pass.
    """
    primary, tested = estimator.primary, {test.metric: test for test in tests}
    metrics = {primary.name: primary} | {name: METRICS[name] for name in tested}
    skill_metrics = list(_make_skill_metrics(metrics.values(), estimator, mask))
    skills = estimator.estimate({REFERENCE: (model, REFERENCE)}, skill_metrics, mask)

    validity_reasons, skill_reasons = list[str](), list[str]()
    if estimator.labelled and (
        missing := estimator.task.find_missing_classes(estimator.targets[mask])
    ):
        validity_reasons.append(f"no patient has the class {format_names(missing)}")
    if order := find_better_class_order(model, estimator, mask):
        validity_reasons.append(
            f"the classes fit significantly better in the order {format_names(order, 20)}, so "
            f"check {Parameter('classes')}"
        )
        return validity_reasons, skill_reasons
    for (_, name), skill in skills.items():
        metric, test = metrics[name], tested.get(name)
        reasons = validity_reasons if metric is primary else skill_reasons
        if metric is not primary and test is not None and math.isnan(test.estimate):
            continue  # The test is inconclusive, and says why.
        if np.isnan(skill.mean + skill.interval[0]):
            reasons.append(f"{metric.title} or its interval is undefined")
        elif skill.interval[0] <= FLOAT_TOLERANCE:
            subject = (
                f"the reference view's decisions, on which {metric.title} depends, are"
                if _is_decision_rate(metric, estimator.task)
                else f"the reference {metric.title} is"
            )
            reasons.append(f"{subject} not significantly above chance")
        elif metric is primary or metric.needs_labels:
            margin, loss = (
                (tolerance, metric.to_loss(test.estimate)) if test else (MIN_PRIMARY_SKILL, 0.0)
            )
            if skill.mean <= margin and skill.mean - max(loss, 0) <= MIN_RETAINED_SKILL:
                skill_reasons.append(
                    f"the reference {metric.title} is only {skill.mean:.2g} better than chance, so "
                    "a chance-level model could pass"
                )
    return validity_reasons, skill_reasons


def _is_decision_rate(metric: Metric, task: Task) -> bool:
    """Return whether a constant one of two decisions would score perfectly on `metric`."""
    return len(task.decisions) == 2 and metric.name in ("flip_rate", *task.decision_criteria)


def _make_skill_metrics(
    metrics: Iterable[Metric], estimator: Estimator, mask: Mask
) -> Iterator[Metric]:
    """Yield, under each metric's name, its margin over a model that ignores the slide.

    A label-free metric, such as `absolute_shift`, has no skill of its own and is skipped.
    """
    task = estimator.task

    def make_skill_metric(metric: Metric) -> Metric:
        def subtract_chance(sample: Sample, scores: Scores) -> Floats:
            return metric(sample, scores) - estimator.compute_chance_level(mask)

        def subtract_constant_model(sample: Sample, scores: Scores) -> Floats:
            outputs = np.zeros_like(scores.outputs) + task.make_constant_outputs(sample.labels)
            # The correlation of a constant is undefined, and its chance level is 0.
            baseline = np.nan_to_num(metric(sample, replace(scores, outputs=outputs)))
            return metric.to_loss(baseline - metric(sample, scores))

        if _is_decision_rate(metric, task):
            return replace(metric, formula=task.compute_decision_skill)
        has_chance_level = metric is estimator.primary and metric.better != "lower"
        return replace(
            metric, formula=subtract_chance if has_chance_level else subtract_constant_model
        )

    for metric in metrics:
        # `skill_loss` is itself undefined without reference skill.
        has_skill = metric.needs_labels and metric.name != "skill_loss"
        if has_skill or metric is estimator.primary or _is_decision_rate(metric, task):
            yield make_skill_metric(metric)
