"""Bootstrap p-values against a paired t-test, and Holm's adjustment against its definition."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ttest_1samp

from bagshift.stats.bootstrap import Bootstrap
from bagshift.stats.estimates import Estimate
from bagshift.stats.hypothesis_tests import adjust_holm, compute_p_value
from benchmarks.coverage import measure_false_rejections


def estimate_mean(differences, replicates=20_000):
    count = len(differences)
    bootstrap = Bootstrap(np.arange(count), np.zeros(count, int), replicates)
    means = [differences @ bootstrap.draw_weights(block) / count for block in bootstrap.blocks]
    return Estimate(np.array([[differences.mean()]]), np.hstack([[], *means])[None])


@pytest.mark.parametrize("shift", [0.1, -0.6, 0.9])
def test_p_value_of_a_mean_is_that_of_the_paired_t_test(shift):
    differences = np.random.default_rng(0).normal(shift, 1, 40)
    actual = compute_p_value(estimate_mean(differences), 40)
    assert np.log(actual) == pytest.approx(np.log(ttest_1samp(differences, 0).pvalue), rel=0.03)


def test_degenerate_differences():
    assert compute_p_value(estimate_mean(np.zeros(5), 100), 5) == 1
    assert compute_p_value(estimate_mean(np.ones(5), 100), 5) == 2 / 2**5  # As in a sign test.
    assert np.isnan(compute_p_value(estimate_mean(np.ones(5), 0), 5))


@given(st.lists(st.floats(0, 1), min_size=1, max_size=12), st.sampled_from([0.05, 0.3]))
def test_adjusted_p_values_reject_what_the_step_down_procedure_rejects(p_values, alpha):
    expected = []
    for rank, p_value in enumerate(sorted(p_values)):
        if p_value * (len(p_values) - rank) > alpha:
            break
        expected.append(p_value)
    *adjusted, undefined = adjust_holm([*p_values, np.nan])
    assert sorted(np.compress(np.array(adjusted) <= alpha, p_values)) == expected
    assert np.isnan(undefined)


@pytest.mark.slow
def test_adjustment_controls_false_rejections_under_the_null():
    rates = measure_false_rejections(60, model_count=3, cohort_count=300, metric_names=["auroc"])
    assert rates["auroc"] <= 0.05 < rates["auroc unadjusted"]
