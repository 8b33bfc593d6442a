"""10,000 replicates of one paired contrast on 2,100 slides, against a scikit-learn loop."""

from collections.abc import Iterator

import numpy as np
from sklearn.metrics import cohen_kappa_score, roc_auc_score
from sksurv.metrics import concordance_index_censored

from bagshift.stats.bootstrap import Bootstrap
from bagshift.stats.estimates import estimate_metrics
from bagshift.stats.metrics import METRICS
from bagshift.stats.sample import Scores
from bagshift.tasks.classification import make_classification_task
from bagshift.tasks.survival import Survival
from benchmarks.common import format_speedup, measure_time

SLIDE_COUNT, REPLICATES, LOOP_REPLICATES = 2100, 10_000, 200
ORACLES = {
    "qwk": (6, lambda y, p: cohen_kappa_score(y, p.argmax(1), weights="quadratic")),
    "auroc": (2, lambda y, p: roc_auc_score(y, p[:, 1])),
}


def benchmark_contrast(name: str, draws: int) -> str:
    classes, oracle = ORACLES[name]
    rng = np.random.default_rng(0)
    labels = rng.integers(classes, size=SLIDE_COUNT)
    arms = [rng.dirichlet(np.ones(classes), (1, count, SLIDE_COUNT)) for count in (1, draws)]

    def compute_change(rows: np.ndarray) -> float:
        before, after = ([oracle(labels[rows], p[rows]) for p in arm[0]] for arm in arms)
        return float(np.mean(after) - before[0])

    def run_bootstrap() -> float:
        task = make_classification_task(tuple("abcdef"[:classes]), classes > 2)
        scores = {index: Scores(task, np.log(arm)) for index, arm in enumerate(arms)}
        bootstrap = Bootstrap(np.arange(SLIDE_COUNT), labels, REPLICATES)
        levels = estimate_metrics(task, labels, scores, [METRICS[name]], bootstrap)
        return (levels[1, name] - levels[0, name]).mean

    loop_seconds = measure_time(
        lambda: [
            compute_change(rng.integers(SLIDE_COUNT, size=SLIDE_COUNT))
            for _ in range(LOOP_REPLICATES)
        ]
    )[0]
    seconds, point_estimate = measure_time(run_bootstrap, rounds=3)
    np.testing.assert_allclose(point_estimate, compute_change(np.arange(SLIDE_COUNT)), atol=1e-12)
    return format_speedup(loop_seconds * REPLICATES / LOOP_REPLICATES, seconds)


def benchmark_c_index(
    patient_count: int = 1000, replicates: int = 2000, loop_replicates: int = 20
) -> str:
    rng, task = np.random.default_rng(0), Survival()
    risks, events = rng.normal(size=patient_count), rng.random(patient_count) < 0.6
    times = np.ceil(rng.exponential(500 * np.exp(-risks)))

    def compute_oracle(rows: np.ndarray) -> float:
        return concordance_index_censored(events[rows], times[rows], risks[rows])[0]

    def run_bootstrap() -> float:
        bootstrap = Bootstrap(np.arange(patient_count), np.zeros(patient_count, int), replicates)
        scores = {0: Scores(task, risks.reshape(1, 1, -1, 1))}
        levels = estimate_metrics(
            task, np.c_[times, events], scores, [METRICS["c_index"]], bootstrap
        )
        return levels[0, "c_index"].mean

    loop_seconds = measure_time(
        lambda: [
            compute_oracle(rng.integers(patient_count, size=patient_count))
            for _ in range(loop_replicates)
        ]
    )[0]
    seconds, point_estimate = measure_time(run_bootstrap, rounds=3)
    np.testing.assert_allclose(point_estimate, compute_oracle(np.arange(patient_count)), atol=1e-12)
    return format_speedup(loop_seconds * replicates / loop_replicates, seconds)


def run() -> Iterator[tuple[str, str]]:
    for name in ORACLES:
        for draws in (1, 10):
            yield (
                f"{REPLICATES:,} replicates, {name}, {draws} draws",
                benchmark_contrast(name, draws),
            )
    yield "2,000 replicates, c_index, 1,000 patients", benchmark_c_index()
