"""An upper confidence bound on a selector's loss that is valid in small cohorts.

An ordinary bootstrap gives zero probability to a failure that no audited patient has. This is a
Bayesian bootstrap whose prior is a few pseudo-observations: patients who are predicted correctly
on the reference view, and with the worst error under the selector. Weights are Dirichlet, with
parameter 1 for each observed patient, and the bound is the 97.5th percentile of the loss.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from bagshift.stats.bootstrap import WEIGHTS_PER_BLOCK, Bootstrap
from bagshift.stats.estimates import CI_QUANTILES, FLOAT_TOLERANCE, evaluate_metrics
from bagshift.stats.metrics import Metric
from bagshift.stats.sample import Floats, Ints, Sample, Scores, Targets

REPLICATES = 4000
APPROXIMATE_REPLICATES = 500
MIN_PRIOR_WEIGHT = 0.75
"""The total weight of the pseudo-observations, in units of the one that adds the most loss.

With 0.5, a loss that is confined to one class passes in up to 8% of cohorts.
"""
MAX_COHORT_SCALE = 128


@dataclass(frozen=True, eq=False)
class LossBound:
    """One model's loss in one metric. The last rows of each array are the pseudo-observations."""

    metric: Metric
    labels: Targets
    scores: Scores
    patient_indices: Ints
    slide_weights: Floats
    pseudo_weights: Floats
    seed: int

    @classmethod
    def from_scores(
        cls, metric: Metric, labels: Targets, scores: Scores, bootstrap: Bootstrap
    ) -> Self:
        """Append the task's pseudo-observations to one model's `scores` under a selector."""
        pseudo = scores.task.make_pseudo_observations(labels, scores.reference.outputs[0, 0])
        slide_count, pseudo_count = len(bootstrap.patients), len(pseudo.weights)
        # Pseudo-observations take the fold and the threshold of a slide of the largest fold, where
        # a within-fold metric gives them the most weight.
        folds = scores.fold_indices
        template = 0 if folds is None else np.argmax(folds == np.bincount(folds).argmax())
        source_rows = np.r_[np.arange(slide_count), np.full(pseudo_count, template)]
        task = scores.task.select_slides(source_rows)
        folds = None if folds is None else folds[source_rows]

        def append_outputs(observed: Floats, extra: Floats) -> Floats:
            repeated = np.broadcast_to(extra, (*observed.shape[:2], *extra.shape))
            return np.concatenate([observed, repeated], axis=2)

        reference_outputs = append_outputs(scores.reference.outputs, pseudo.reference_outputs)
        reference = Scores(task, reference_outputs, fold_indices=folds)
        patient_count, weights = len(bootstrap.strata), bootstrap.base_weights[:, 0]
        return cls(
            metric,
            np.concatenate([labels, pseudo.targets]),
            Scores(task, append_outputs(scores.outputs, pseudo.selector_outputs), reference, folds),
            np.concatenate([bootstrap.patients, patient_count + np.arange(pseudo_count)]),
            # A pseudo-observation weighs as much as the mean patient's slides.
            np.concatenate([weights, np.full(pseudo_count, weights.sum() / patient_count)]),
            pseudo.weights,
            bootstrap.seed,
        )

    def compute_bound(self, cohort_scale: float = 1, replicates: int = REPLICATES) -> float:
        """Return the upper bound on the loss, for `cohort_scale` times the observed patients."""
        rng = np.random.default_rng(self.seed)
        alphas = np.r_[np.full(self._patient_count, cohort_scale), self._prior_weights][:, None]
        block_count = -(-replicates * len(self.patient_indices) // WEIGHTS_PER_BLOCK)
        shape = len(alphas), -(-replicates // block_count)
        losses = [
            self._compute_losses(rng.standard_gamma(alphas, shape)) for _ in range(block_count)
        ]
        return float(np.quantile(np.hstack(losses), CI_QUANTILES[1]))

    def estimate_sample_size(self, tolerance: float) -> int | None:
        """Return about how many such patients would bring the bound within `tolerance`.

        Returns:
            A count rounded up to two digits, or None if `MAX_COHORT_SCALE` would not suffice.
        """

        def is_sufficient(cohort_scale: float) -> bool:
            bound = self.compute_bound(cohort_scale, APPROXIMATE_REPLICATES)
            return bound <= tolerance + FLOAT_TOLERANCE

        if not is_sufficient(MAX_COHORT_SCALE):
            return None
        low, high = 1.0, float(MAX_COHORT_SCALE)
        while high > 1.08 * low:
            middle = np.sqrt(low * high)
            low, high = (low, middle) if is_sufficient(middle) else (middle, high)
        sample_size = np.ceil(high * self._patient_count)
        step = 10 ** max(0, int(np.log10(sample_size)) - 1)
        return int(np.ceil(sample_size / step) * step)

    @property
    def _patient_count(self) -> int:
        return int(self.patient_indices[-1]) + 1 - len(self.pseudo_weights)

    @cached_property
    def _prior_weights(self) -> Floats:
        """`pseudo_weights`, with the most harmful one raised to reach `MIN_PRIOR_WEIGHT`."""
        count = len(self.pseudo_weights)
        # Column i includes only pseudo-observation i, and the last column includes none.
        indicators = np.vstack(
            [np.ones((self._patient_count, count + 1)), np.eye(count, count + 1)]
        )
        losses = self._compute_losses(indicators)
        added_losses = np.nan_to_num(losses[:-1] - losses[-1]).clip(min=0)
        weights = self.pseudo_weights.copy()
        if added_losses.any():
            deficit = MIN_PRIOR_WEIGHT - weights @ added_losses / added_losses.max()
            weights[added_losses.argmax()] += max(0, deficit)
        return weights

    def _compute_losses(self, patient_weights: Floats) -> Floats:
        """Return the (R,) losses under (patients, R) `patient_weights`."""
        weights = patient_weights[self.patient_indices] * self.slide_weights[:, None]
        arms = [(self.metric, self.scores.reference), (self.metric, self.scores)]
        [before], [after] = evaluate_metrics(arms, Sample(self.scores.task, self.labels, weights))
        return self.metric.to_loss(after - before)
