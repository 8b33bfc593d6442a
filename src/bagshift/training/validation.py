"""Validation scores, which alone select the epoch, the hyperparameters and the seed."""

from collections.abc import Sequence

import numpy as np

from bagshift.analyses.estimator import Estimator
from bagshift.config.audit import AuditSettings
from bagshift.core.errors import InputError
from bagshift.inference.runner import run_inference
from bagshift.models.adapter.trainable import TrainableModule
from bagshift.models.base import MILModel
from bagshift.parallel import Compute
from bagshift.selection.parser import SelectorSpec
from bagshift.selection.presets import add_reference_and_controls
from bagshift.stats.sample import Floats
from bagshift.training.run import Run, TrainValidationData

POLICY_MEAN = "policy_mean"
EPOCH_DRAW_COUNT = 4
"""The views of each validation slide under each policy, which are the same in every epoch."""


def compute_validation_scores(
    models: Sequence[MILModel],
    data: TrainValidationData,
    policies: Sequence[SelectorSpec],
    draws: int,
    compute: Compute,
) -> dict[tuple[str, str], Floats]:
    """Return one score per model, by (policy, metric), for the primary metric and any log loss."""
    settings = AuditSettings(draws=draws, bootstrap=0, cap=data.cap, allow_seen=True)
    selectors = add_reference_and_controls(policies, controls=False)
    predictions = run_inference(
        [data.make_validation_fold(models)], selectors, settings, compute, title=""
    )
    estimator = Estimator.from_predictions(predictions, settings)
    primary = estimator.primary
    metrics = [
        metric for metric in estimator.metrics if metric is primary or metric.name == "log_loss"
    ]
    arms = {name: (predictions, name) for name in predictions.outputs}
    estimates = estimator.estimate(arms, metrics, estimator.all_slides)
    if np.isnan(estimates["reference", primary.name].mean):
        raise InputError(
            f"{primary.title} is undefined on the validation slides, as {primary.undefined}. "
            "Give more validation slides: in a study, raise split.validation."
        )
    return {key: estimate.per_model for key, estimate in estimates.items()}


def compute_epoch_scores(model: MILModel, run: Run, device: str) -> dict[str, float]:
    """Return the scores of the model in training on the reference view, by metric.

    A model that is fine-tuned already scores well on that view, which would thus favour its first
    epoch. So it also has `POLICY_MEAN`: the primary metric's mean over the views that it trains on.
    """
    model = model.to_callable() if isinstance(model, TrainableModule) else model
    policies = run.training_selectors if run.is_fine_tuning else []
    all_scores = compute_validation_scores(
        [model], run.data, policies, EPOCH_DRAW_COUNT, Compute(device=device)
    )
    scores = {
        metric: float(value)
        for (view, metric), [value] in all_scores.items()
        if view == "reference"
    }
    if policies:
        primary = [v for (_, metric), [v] in all_scores.items() if metric == run.data.task.primary]
        scores[POLICY_MEAN] = float(np.nanmean(primary))
    return scores
