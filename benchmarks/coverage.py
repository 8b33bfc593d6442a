"""The coverage of a paired change's 95% interval, and the type I error of `compare`, simulated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bagshift.stats.bootstrap import Bootstrap
from bagshift.stats.estimates import Estimate, estimate_metrics
from bagshift.stats.hypothesis_tests import (
    SIGNIFICANCE_LEVEL,
    adjust_holm,
    compute_p_value,
    count_effective_patients,
)
from bagshift.stats.metrics import METRICS
from bagshift.stats.sample import Scores
from bagshift.tasks.base import Task
from bagshift.tasks.classification import make_classification_task

MODEL_COUNT, DRAW_COUNT = 3, 10
NULL_METRICS = ("auroc", "balanced_accuracy", "sensitivity", "specificity")
SELECTOR_NOISE_SDS = (0, 0.3, 0.6, 1, 2)


@dataclass(frozen=True)
class Population:
    """Patients with one to three slides, which share a label and a miss probability."""

    task: Task
    is_stratified: bool

    @classmethod
    def from_kind(cls, kind: str) -> Population:
        task = (
            make_classification_task(tuple("012345"), True)
            if kind == "ordinal"
            else make_classification_task(("0", "1"))
        )
        return cls(task, kind != "ordinal")

    @cached_property
    def true_change(self) -> float:
        return self.simulate_change(
            np.random.default_rng(0), patient_count=60_000, replicates=0
        ).mean

    def simulate_change(
        self, rng: np.random.Generator, patient_count: int, replicates: int
    ) -> Estimate:
        """Return the primary metric's change under the selector, on one new cohort."""
        grade_count = len(self.task.classes)
        patient_labels = rng.integers(grade_count, size=patient_count)
        patient_indices = np.repeat(
            np.arange(patient_count), rng.choice([1, 2, 3], patient_count, p=[0.6, 0.3, 0.1])
        )
        labels, shape = (
            patient_labels[patient_indices],
            (MODEL_COUNT, DRAW_COUNT, len(patient_indices)),
        )
        error = rng.normal(0, 0.35, patient_count)[patient_indices] + rng.normal(
            0, 0.3, len(patient_indices)
        )
        reference = labels + error + rng.normal(0, 0.15, (MODEL_COUNT, 1, len(patient_indices)))
        is_missed = rng.random(shape[1:]) < rng.beta(1, 3, patient_count)[patient_indices]
        restricted = (
            reference - is_missed * labels * rng.random(shape[1:]) + rng.normal(0, 0.2, shape)
        )

        def to_scores(grade: np.ndarray) -> Scores:
            return Scores(self.task, -((grade[..., None] - np.arange(grade_count)) ** 2))

        arms = {"reference": to_scores(reference), "window": to_scores(restricted)}
        primary = self.task.list_metrics(labelled=True)[0]
        bootstrap = Bootstrap(
            patient_indices,
            patient_labels * self.is_stratified,
            replicates,
            seed=int(rng.integers(2**31)),
        )
        levels = estimate_metrics(self.task, labels, arms, [primary], bootstrap)
        return levels["window", primary.name] - levels["reference", primary.name]


def measure_miss_rates(
    population: Population, patient_count: int, cohort_count: int, replicates: int
) -> np.ndarray:
    """Return the fractions of intervals that lie entirely above, and below, the true change."""
    rng = np.random.default_rng(patient_count)
    low, high = np.transpose(
        [
            population.simulate_change(rng, patient_count, replicates).interval
            for _ in range(cohort_count)
        ]
    )
    # An interval that is undefined counts as a miss.
    return np.mean([~(low <= population.true_change), high < population.true_change], axis=1)


def simulate_null_p_values(
    rng: np.random.Generator, patient_count: int, model_count: int, metric_names: Sequence[str]
) -> np.ndarray:
    """Return the (metrics, differences) p-values of equally good models against the first.

    The models share each patient's difficulty and each view's noise, and add their own.
    """
    task, labels = make_classification_task(("0", "1")), np.arange(patient_count) % 5 // 3
    shared = 2.0 * labels - 1 + rng.normal(0, 0.7, patient_count)
    references = shared + rng.normal(0, 0.5, (model_count, 1, 1, patient_count))
    arms = {}
    for noise_sd in SELECTOR_NOISE_SDS:
        shape = 1, 3 if noise_sd else 1, patient_count
        noise = noise_sd * (rng.normal(size=shape) + rng.normal(0, 0.5, (model_count, *shape)))
        for model, logits in enumerate(references + noise):
            arms[model, noise_sd] = Scores(task, np.stack([0 * logits, 2 * logits], axis=-1))
    bootstrap = Bootstrap(np.arange(patient_count), labels, 500, seed=int(rng.integers(2**31)))
    metrics = [METRICS[name] for name in metric_names]
    levels = estimate_metrics(task, labels, arms, metrics, bootstrap)
    counts = {
        m.name: count_effective_patients(m, arms[0, 0], labels, bootstrap.patients) for m in metrics
    }
    return np.array(
        [
            [
                compute_p_value(levels[arm, name] - levels[(0, arm[1]), name], counts[name])
                for arm in arms
                if arm[0]
            ]
            for name in metric_names
        ]
    )


def measure_false_rejections(
    patient_count: int,
    model_count: int,
    cohort_count: int,
    metric_names: Sequence[str] = NULL_METRICS,
) -> dict[str, float]:
    """Return the fraction of null comparisons with any rejection: by metric, and in two totals."""
    rng = np.random.default_rng(patient_count)
    minima = []
    for _ in range(cohort_count):
        p_values = simulate_null_p_values(rng, patient_count, model_count, metric_names)
        families = [*map(adjust_holm, p_values), adjust_holm(p_values.ravel()), p_values[0]]
        minima.append(list(map(np.nanmin, families)))
    names = [*metric_names, "all metrics as one family", f"{metric_names[0]} unadjusted"]
    return dict(zip(names, (np.array(minima) <= SIGNIFICANCE_LEVEL).mean(axis=0), strict=True))


def run() -> list[tuple[str, str]]:
    grades = Population.from_kind("ordinal")
    populations = {
        "AUROC": Population.from_kind("binary"),
        "QWK": grades,
        "QWK with strata by grade": replace(grades, is_stratified=True),
    }
    rows = []
    for name, population in populations.items():
        for patient_count in (21, 50, 300):
            above, below = measure_miss_rates(
                population, patient_count, cohort_count=2000, replicates=1000
            )
            figure = f"{1 - above - below:.1%}; lower bound too high in {above:.1%}"
            rows.append((f"Coverage, {name}, {patient_count} simulated patients", figure))
    for patient_count in (30, 100):
        rates = measure_false_rejections(patient_count, model_count=3, cohort_count=1000)
        figure = ", ".join(f"{name} {rate:.1%}" for name, rate in rates.items())
        rows.append((f"False rejections, 3 models, {patient_count} simulated patients", figure))
    return rows
