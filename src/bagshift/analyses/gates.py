"""Release gates: a `Verdict` for each `max_drop` entry and each deployed model."""

from typing import Any

from bagshift.analyses.base import Analysis
from bagshift.analyses.criteria import Criteria, check_testable, split_deployed_models
from bagshift.analyses.estimator import Estimator
from bagshift.config.audit import Gate
from bagshift.core.errors import InputError, format_count, suggest_name
from bagshift.inference.predictions import Predictions
from bagshift.results.verdict import Verdict
from bagshift.stats.bound import APPROXIMATE_REPLICATES, LossBound
from bagshift.stats.sample import Mask, Scores


class Gates(Analysis):
    def check(self, estimator: Estimator) -> None:
        for gate in estimator.settings.gates:
            check_testable(estimator, "A gate")
            if gate.metric:
                Criteria.from_metric_name(gate.metric, estimator)

    def summary(self, predictions: Predictions, estimator: Estimator) -> dict[str, Any]:
        """Test each checkpoint or, over folds, each seed's pooled predictions; never a mean."""
        records = []
        for group, parts in _group_folds(predictions).items():
            mask = predictions.slide_metadata["part"].isin(parts).to_numpy()
            is_pooled = len(parts) > 1
            for model in split_deployed_models(predictions):
                subject = {
                    "part": group if is_pooled else parts[0],
                    "model": model.model_names[0] if is_pooled else model.models[parts[0]][0].name,
                    "pooled": is_pooled,
                }
                for gate in estimator.settings.gates:
                    verdict = evaluate_gate(model, estimator, gate, mask)
                    records.append(verdict.model_copy(update=subject).model_dump())
        return {"gates": records}


def evaluate_gate(model: Predictions, estimator: Estimator, gate: Gate, mask: Mask) -> Verdict:
    """Return one model's verdict on the slides in `mask`.

    Raises:
        InputError: if `model` has no prediction under the gate's selector for those slides.
    """
    if gate.selector not in model.outputs:
        raise InputError(
            f"A gate needs predictions under {gate.selector}, and this audit has none. "
            + suggest_name(gate.selector, model.outputs)
        )
    mask = mask & model.get_applicable_mask(gate.selector)
    if not mask.any():
        raise InputError(f"{gate.selector} applies to none of the slides that its gate tests.")
    criteria = (
        Criteria.from_metric_name(gate.metric, estimator)
        if gate.metric
        else Criteria.from_predictions(model, estimator.settings)
    )
    return criteria.evaluate(model, estimator, gate.selector, gate.tolerance, mask)


def find_underpowered_gates(estimator: Estimator) -> list[str]:
    """Return a warning for each gate that even an ideal model would not pass on these patients."""
    units, warnings = estimator.build_units(estimator.all_slides), []
    patient_count = estimator.count_patients(estimator.all_slides)
    for gate in estimator.settings.gates:
        criteria = (
            Criteria.from_metric_name(gate.metric, estimator)
            if gate.metric
            else Criteria.from_task(estimator.task, estimator.labelled)
        )
        outputs = estimator.task.make_ideal_outputs(units.targets, len(units.starts))
        # Ideal risks are not on the model's scale, so they are split at their own median.
        task = estimator.task.with_threshold(estimator.task.compute_default_threshold(outputs))
        scores = Scores(task, outputs[None, None])
        bounds = (
            LossBound.from_scores(metric, units.targets, scores, units.bootstrap)
            for metric in criteria.metrics
        )
        sample_sizes = [
            bound.estimate_sample_size(gate.tolerance)
            for bound in bounds
            if bound.compute_bound(1, APPROXIMATE_REPLICATES) > gate.tolerance
        ]
        if sample_sizes:
            warning = (
                f"With {format_count(patient_count, 'patient')}, the gate on {gate.selector} is "
                "underpowered: the cohort is too small to pass even with zero loss."
            )
            if all(sample_sizes):
                warning += f" It needs about {max(filter(None, sample_sizes)):,} patients or more."
            warnings.append(warning)
    return warnings


def _group_folds(predictions: Predictions) -> dict[str, list[str]]:
    """Return the names of the folds that are pooled in each group, such as a hospital."""
    groups: dict[str, list[str]] = {}
    for part, [model, *_] in predictions.models.items():
        groups.setdefault(model.group, []).append(part)
    return groups
