"""The pass rate of a gate's bound, on simulated patients whose true loss is known.

A harmful selector is tested at a tolerance equal to its true loss, so every pass is a false one.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from bagshift.stats.bootstrap import Bootstrap
from bagshift.stats.bound import LossBound
from bagshift.stats.metrics import METRICS, Metric
from bagshift.stats.sample import Sample, Scores
from bagshift.tasks.base import NO_TARGETS, Task
from bagshift.tasks.classification import make_classification_task
from bagshift.tasks.embeddings import Retrieval
from bagshift.tasks.regression import Regression
from bagshift.tasks.survival import Survival

Generator = np.random.Generator
Patients = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Targets, true latent scores, and the latent scores after a total failure (NaN if immune)."""

COHORT_COUNT, COHORT_SIZES = 400, (30, 75, 150, 300)
FOLD_OFFSET = 3.0


@dataclass(frozen=True)
class Population:
    """The model observes a latent score with noise. A selector adds noise, or fails totally.

    Attributes:
        task: The task.
        sample_patients: Draws a given number of patients.
        to_outputs: Maps latent scores to the task's outputs.
        noise_sd: The noise on the reference view.
        failure_rate: The rate of total failure under a `rare` harm, among patients who can fail.
        diffuse_sd: The added noise under a `diffuse` harm.
        fold_count: The number of folds, whose outputs are `FOLD_OFFSET` apart.
    """

    task: Task
    sample_patients: Callable[[Generator, int], Patients]
    to_outputs: Callable[[np.ndarray], np.ndarray]
    noise_sd: float
    failure_rate: float
    diffuse_sd: float
    fold_count: int = 1

    def sample_scores(self, rng: Generator, size: int, harm: str) -> tuple[np.ndarray, Scores]:
        targets, latent, failed = self.sample_patients(rng, size)
        reference = latent + rng.normal(0, self.noise_sd, size)
        added_sd = {"rare": 0, "diffuse": self.diffuse_sd, "harmless": self.noise_sd / 5}[harm]
        view = reference + rng.normal(0, added_sd, size)
        if harm == "rare":
            fails = (rng.random(size) < self.failure_rate) & np.isfinite(failed)
            view = np.where(fails, failed, view)
        folds = np.arange(size) % self.fold_count
        before, after = (
            self.to_outputs(scores + FOLD_OFFSET * folds)[None, None]
            for scores in (reference, view)
        )
        return targets, Scores(self.task, after, Scores(self.task, before, None, folds), folds)


def sample_classes(
    class_count: int, failing_class: int, prevalence: float | None, rng: Generator, size: int
) -> Patients:
    """Only `failing_class` can fail, and is then predicted as the opposite extreme."""
    if prevalence is None:
        labels = rng.integers(class_count, size=size)
    else:
        labels = (rng.random(size) < prevalence) * 1
    labels[:class_count] = np.arange(class_count)
    opposite = -9 if failing_class else class_count + 9
    return labels, labels * 1.0, np.where(labels == failing_class, opposite, np.nan)


def sample_uniform_values(rng: Generator, size: int) -> Patients:
    values = rng.uniform(-2, 2, size)
    return values, values, np.where(values > 1, -2, np.nan)


def sample_gaussian_values(rng: Generator, size: int) -> Patients:
    values = rng.normal(0, 1.15, size)
    return values, values, np.where(values > 1.9, -3, np.nan)


def sample_survival(rng: Generator, size: int) -> Patients:
    risks = rng.normal(0, 1.5, size)
    event_times, censoring_times = rng.exponential(np.exp(-risks)), rng.exponential(2, size)
    times = np.minimum(event_times, censoring_times)
    targets = np.column_stack([times, event_times <= censoring_times])
    return targets, risks, np.where(event_times < np.minimum(censoring_times, 0.25), -9, np.nan)


def sample_retrieval(rng: Generator, size: int) -> Patients:
    return NO_TARGETS, np.ones(size), np.full(size, -9.0)


def to_logits(class_count: int, latent: np.ndarray) -> np.ndarray:
    return -((latent[:, None] - np.arange(class_count)) ** 2)


def to_values(latent: np.ndarray) -> np.ndarray:
    return latent[:, None]


def to_retrieval_outputs(latent: np.ndarray) -> np.ndarray:
    return np.column_stack([latent > 0.5, latent])


def make_classes(
    class_count: int, failing_class: int, noise_sd: float, failure_rate: float, diffuse_sd: float
) -> Population:
    """Two classes have a prevalence of 40%, and more than three are ordinal."""
    task = make_classification_task(tuple(map(str, range(class_count))), class_count > 3)
    prevalence = 0.4 if class_count == 2 else None
    sample = partial(sample_classes, class_count, failing_class, prevalence)
    return Population(
        task, sample, partial(to_logits, class_count), noise_sd, failure_rate, diffuse_sd
    )


UNIFORM = Population(Regression(), sample_uniform_values, to_values, 0.4, 0.1, 0.6)
SURVIVAL = Population(Survival(), sample_survival, to_values, 0.7, 0.2, 2.0)
POPULATIONS = {
    "auroc": make_classes(2, 1, 0.3, 0.1, 0.5),
    "sensitivity": make_classes(2, 1, 0.3, 0.1, 0.4),
    "specificity": make_classes(2, 0, 0.3, 0.1, 0.4),
    "balanced_accuracy": make_classes(3, 2, 0.3, 0.3, 0.3),
    "qwk": make_classes(6, 5, 0.5, 0.15, 0.9),
    "ccc": UNIFORM,
    "ccc, bell-shaped": Population(Regression(), sample_gaussian_values, to_values, 0.4, 0.2, 0.6),
    "pearson": UNIFORM,
    "sensitivity, of a value": replace(UNIFORM, task=Regression(0.4), failure_rate=0.15),
    "c_index": SURVIVAL,
    "c_index, five folds": replace(SURVIVAL, fold_count=5),
    "high_risk_flip_rate": replace(SURVIVAL, task=Survival(0.0), diffuse_sd=0.55),
    "recall_at_1": Population(Retrieval(), sample_retrieval, to_retrieval_outputs, 0.3, 0.1, 0.4),
}


def get_metric(name: str) -> Metric:
    return METRICS[name.partition(",")[0]]


@cache
def compute_true_loss(name: str, harm: str) -> float:
    population, metric, size = POPULATIONS[name], get_metric(name), 200_000
    targets, scores = population.sample_scores(np.random.default_rng(0), size, harm)
    sample = Sample(population.task, targets, np.ones((size, 1)))
    return metric.to_loss(metric(sample, scores) - metric(sample, scores.reference)).item()


def measure_pass_rate(
    name: str, harm: str, size: int, tolerance: float, cohort_count: int = COHORT_COUNT
) -> float:
    rng, pass_count = np.random.default_rng(size), 0
    for seed in range(cohort_count):
        targets, scores = POPULATIONS[name].sample_scores(rng, size, harm)
        bootstrap = Bootstrap(np.arange(size), np.zeros(size, int), 0, seed)
        bound = LossBound.from_scores(get_metric(name), targets, scores, bootstrap)
        pass_count += bound.compute_bound() <= tolerance
    return pass_count / cohort_count


def run() -> Iterator[tuple[str, str]]:
    sizes = ", ".join(map(str, COHORT_SIZES))
    for name in POPULATIONS:
        for harm in ("rare", "diffuse", "harmless"):
            loss = compute_true_loss(name, harm)
            tolerance = 0.1 if harm == "harmless" else loss
            rates = (measure_pass_rate(name, harm, size, tolerance) for size in COHORT_SIZES)
            yield (
                f"Passes, {name}, {harm} loss of {loss:.3f}, {sizes} simulated patients",
                ", ".join(f"{rate:.1%}" for rate in rates),
            )
