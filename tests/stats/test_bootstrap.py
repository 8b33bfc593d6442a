import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from bagshift.stats.bootstrap import Bootstrap
from bagshift.stats.estimates import Estimate, estimate_metrics
from bagshift.stats.metrics import METRICS
from bagshift.stats.sample import Scores
from bagshift.tasks.classification import make_classification_task
from benchmarks import gates
from benchmarks.coverage import Population, measure_miss_rates


def draw_all_weights(bootstrap):
    return np.hstack([bootstrap.draw_weights(block) for block in bootstrap.blocks])


def test_patients_are_resampled_whole_and_strata_keep_their_size():
    patients, strata = np.repeat(np.arange(20), 2), np.repeat([0, 1], [8, 12])
    weights = draw_all_weights(Bootstrap(patients, strata, 500))
    assert np.array_equal(weights[::2], weights[1::2])
    assert np.allclose(weights[:16].sum(axis=0), 16)
    assert np.allclose(weights[16:].sum(axis=0), 24)


def test_the_variance_of_a_mean_is_unbiased_in_a_small_stratum():
    values = np.array([1.0, 4, 2, 8, 5])
    means = values @ draw_all_weights(Bootstrap(np.arange(5), np.zeros(5, int), 40_000)) / 5
    assert means.var() == pytest.approx(values.var(ddof=1) / 5, rel=0.03)


@pytest.mark.parametrize(
    ("sizes", "merged"),
    [([5, 5], [5, 5]), ([2, 2, 3, 9], [7, 9]), ([9, 6, 1], [9, 7]), ([1, 2], [3])],
)
def test_small_strata_join_a_neighbour(sizes, merged):
    strata = np.repeat(np.arange(len(sizes)), sizes)
    assert list(map(len, Bootstrap(np.arange(len(strata)), strata, 1).merged_strata)) == merged


@pytest.mark.slow
def test_an_interval_equals_a_loop_over_the_same_resamples():
    rng, labels = np.random.default_rng(1), np.arange(30) % 2
    risk = 1 / (1 + np.exp(-labels - rng.standard_normal((2, 2, 2, 30))))
    task, logits = make_classification_task(("a", "b")), np.log(np.stack([1 - risk, risk], axis=-1))
    arms = {arm: Scores(task, logits[arm]) for arm in (0, 1)}
    bootstrap = Bootstrap(np.arange(30), labels, 25)
    levels = estimate_metrics(task, labels, arms, [METRICS["auroc"]], bootstrap)

    def compute_mean_auroc(arm, weights):
        return np.mean(
            [roc_auc_score(labels, r, sample_weight=weights) for r in risk[arm].reshape(4, -1)]
        )

    differences = [
        compute_mean_auroc(1, weights) - compute_mean_auroc(0, weights)
        for weights in draw_all_weights(bootstrap).T
    ]
    change = levels[1, "auroc"] - levels[0, "auroc"]
    assert change.mean == pytest.approx(compute_mean_auroc(1, None) - compute_mean_auroc(0, None))
    assert change.interval == pytest.approx(np.percentile(differences, [2.5, 97.5]))


def test_seeds_are_the_replicates_and_draws_are_not():
    values = np.array([[1.0, 3], [4, 4], [-2, 0]])
    estimate = Estimate(values, np.empty((3, 0)))
    assert estimate.sd == pytest.approx(np.std([2, 4, -1], ddof=1))
    assert estimate.agreeing_seed_count == 2
    assert estimate.seed_interval == pytest.approx(
        stats.ttest_1samp([2, 4, -1], 0).confidence_interval()
    )
    assert np.isnan(estimate.interval).all()


def test_an_interval_is_withheld_when_many_resamples_are_undefined():
    replicates = np.linspace(0, 1, 100)[None]
    replicates[0, :30] = np.nan
    assert np.isnan(Estimate(np.ones((1, 1)), replicates).interval).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ordinal", "binary"])
def test_intervals_cover_the_truth(kind):
    assert (
        0.02
        < measure_miss_rates(
            Population.from_kind(kind), patient_count=50, cohort_count=400, replicates=400
        ).sum()
        < 0.09
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["auroc", "sensitivity"])
def test_a_rare_total_failure_at_the_tolerance_seldom_passes(name):
    tolerance = gates.compute_true_loss(name, "rare")
    assert gates.measure_pass_rate(name, "rare", 40, tolerance, cohort_count=60) <= 0.05
    assert gates.measure_pass_rate(name, "harmless", 300, 0.1, cohort_count=10) >= 0.8
