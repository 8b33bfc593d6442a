"""Point estimates and confidence intervals of metrics and of their paired differences."""

from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import scipy
from threadpoolctl import ThreadpoolController

from bagshift.parallel import count_cores
from bagshift.stats.bootstrap import Bootstrap
from bagshift.stats.metrics import Metric
from bagshift.stats.sample import Floats, Sample, Scores, Targets, TaskProtocol

CI_QUANTILES = (0.025, 0.975)
MAX_UNDEFINED_FRACTION = 0.1
"""The largest fraction of NaN replicates that an interval may ignore."""
FLOAT_TOLERANCE = 1e-12
NO_INTERVAL = (np.nan, np.nan)
MAX_CHUNK_VALUES = 1 << 22


@dataclass(frozen=True, eq=False)
class Estimate:
    """One quantity for each model seed. Draws are averaged within a seed, and add no sample size.

    Attributes:
        values: (M, D) the value for each seed and draw.
        replicates: (M, R) each seed's mean over draws, on each resample.
    """

    values: Floats
    replicates: Floats

    def __sub__(self, other: Estimate) -> Estimate:
        """Return the paired difference. Both operands must have the same seeds and resamples."""
        differences = self.values - other.values, self.replicates - other.replicates
        # Summation order changes the last bits, which must not count as a signed difference.
        return Estimate(*(np.where(np.abs(d) < FLOAT_TOLERANCE, 0.0, d) for d in differences))

    def select_seed(self, index: int) -> Estimate:
        """Return the estimate of seed `index` alone."""
        if self.seed_count == 1:
            return self
        return Estimate(self.values[[index]], self.replicates[[index]])

    def average_seeds(self) -> Estimate:
        """Return the mean over seeds as one model, to pair with a different number of seeds."""
        return Estimate(
            self.values.mean(axis=0, keepdims=True), self.replicates.mean(axis=0, keepdims=True)
        )

    @property
    def seed_count(self) -> int:
        return len(self.values)

    @cached_property
    def per_model(self) -> Floats:
        """(M,) each seed's mean over draws."""
        return self.values.mean(axis=1)

    @cached_property
    def mean(self) -> float:
        return float(self.per_model.mean())

    @property
    def sd(self) -> float:
        """The sample SD over seeds. NaN for one seed."""
        return float(self.per_model.std(ddof=1)) if self.seed_count > 1 else np.nan

    @property
    def draw_sd(self) -> float:
        """The sample SD over draws, averaged over seeds. NaN for one draw."""
        return float(self.values.std(axis=1, ddof=1).mean()) if self.values.shape[1] > 1 else np.nan

    @property
    def agreeing_seed_count(self) -> int:
        """The number of seeds that have the sign of the mean."""
        return int((self.per_model * self.mean > 0).sum())

    @cached_property
    def interval(self) -> tuple[float, float]:
        """The 95% percentile interval over resampled patients, conditional on the models."""
        means = self.replicates.mean(axis=0)
        defined = means[~np.isnan(means)]
        if len(defined) == 0 or len(defined) < (1 - MAX_UNDEFINED_FRACTION) * len(means):
            return NO_INTERVAL
        low, high = np.quantile(defined, CI_QUANTILES)
        return float(low), float(high)

    @property
    def seed_interval(self) -> tuple[float, float]:
        """The 95% t-interval over seeds, conditional on the patients."""
        if (count := self.seed_count) < 2:
            return NO_INTERVAL
        half_width = float(
            scipy.special.stdtrit(count - 1, CI_QUANTILES[1]) * self.sd / np.sqrt(count)
        )
        return self.mean - half_width, self.mean + half_width


def estimate_metrics[Arm: Hashable](
    task: TaskProtocol,
    labels: Targets,
    arms: Mapping[Arm, Scores],
    metrics: Sequence[Metric],
    bootstrap: Bootstrap,
) -> dict[tuple[Arm, str], Estimate]:
    """Estimate each metric of each arm, on the same resamples.

    Args:
        task: The task that `labels` belong to.
        labels: The targets of the S slides.
        arms: The scores to evaluate, under any keys.
        metrics: The metrics to compute for every arm.
        bootstrap: The resamples.

    Returns:
        The estimates, keyed by (arm, metric name).
    """
    keys = [(arm, metric.name) for arm in arms for metric in metrics]
    requests = [(metric, scores) for scores in arms.values() for metric in metrics]

    def evaluate_block(block: range) -> list[Floats]:
        return evaluate_metrics(requests, Sample(task, labels, bootstrap.draw_weights(block)))

    observed = Sample(task, labels, bootstrap.base_weights)
    point_values = [metric(observed, scores)[..., 0] for metric, scores in requests]
    with (
        _get_blas_controller().limit(limits=1),
        ThreadPoolExecutor(count_cores() if bootstrap.blocks else 1) as executor,
    ):
        blocks = list(executor.map(evaluate_block, bootstrap.blocks))
    return {
        key: Estimate(values, np.hstack([values[:, :0], *(block[index] for block in blocks)]))
        for index, (key, values) in enumerate(zip(keys, point_values, strict=True))
    }


@cache
def _get_blas_controller() -> ThreadpoolController:
    """Blocks of resamples already use every core, so BLAS threads would only oversubscribe."""
    return ThreadpoolController().select(user_api="blas")


def evaluate_metrics(requests: Sequence[tuple[Metric, Scores]], sample: Sample) -> list[Floats]:
    """Return each request's (M, R) mean over draws. Weightings are chunked to bound memory."""
    view_count = max((scores.outputs[:, :, 0, 0].size for _, scores in requests), default=1)
    chunk_count = -(-view_count * sample.weights.shape[1] // MAX_CHUNK_VALUES)
    chunks = [
        replace(sample, weights=weights)
        for weights in np.array_split(sample.weights, chunk_count, axis=1)
    ]
    return [
        np.hstack([metric(chunk, scores).mean(axis=1) for chunk in chunks])
        for metric, scores in requests
    ]
