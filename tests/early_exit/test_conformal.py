import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bagshift.early_exit.conformal import (
    compute_error_bound,
    compute_limits,
    compute_view_limits,
    count_required_answers,
    count_required_patients,
)
from bagshift.early_exit.coroutines import run_requests
from bagshift.early_exit.sequential_test import (
    compute_evidence,
    compute_round_sizes,
    find_stopping_rounds,
    read_until_decided,
)


@given(st.integers(0, 999), st.integers(1, 400), st.integers(2, 5))
def test_evidence_is_the_documented_formula(seed, total, decisions):
    sizes = compute_round_sizes(total)
    scores = np.random.default_rng(seed).normal(size=(len(sizes), decisions))
    expected = np.zeros_like(scores)
    for index in range(1, len(sizes) - 1):
        for other in set(range(decisions)) - {leader := scores[index].argmax()}:
            gaps, n = scores[: index + 1, leader] - scores[: index + 1, other], sizes[index]
            spread = np.mean(np.diff(gaps) ** 2 / (1 / sizes[:index] - 1 / sizes[1 : index + 1]))
            size = math.sqrt(gaps[-1] ** 2 + spread)
            expected[index, other] = gaps[-1] * n / math.sqrt((1 - n / total) * size)
    assert compute_evidence(scores, total) == pytest.approx(expected)


def test_evidence_memory_is_linear_in_the_class_count():
    scores = np.random.default_rng(0).normal(size=(2, len(compute_round_sizes(200)), 1000))
    tracemalloc.start()
    compute_evidence(scores, 200)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 20 * scores.nbytes


def test_saved_rules_depend_on_these_rounds():
    assert compute_round_sizes(100).tolist() == [8, 11, 16, 23, 32, 45, 64, 91, 100]
    assert compute_round_sizes(8).tolist() == [8]


def test_certain_scores_give_finite_evidence():
    scores = np.array([[0, -np.inf, 1], [np.inf, -np.inf, 0], [0, -np.inf, 0], [0, 0, 0]])
    assert np.isfinite(compute_evidence(scores, 23)).all()


@given(st.integers(0, 999), st.sampled_from([0.05, 0.1, 0.3]))
def test_a_limit_is_the_lowest_that_keeps_the_patients_risk(seed, risk):
    rng = np.random.default_rng(seed)
    max_evidence, decisions = rng.integers(9, size=(50, 3, 2)) * 1.0, rng.integers(2, size=50)
    patients = rng.integers(30, size=50)
    for decision, actual in enumerate(compute_limits(max_evidence, decisions, patients, risk)):
        by_patient = [
            max_evidence[(decisions == decision) & (patients == patient), :, decision]
            for patient in {*patients[decisions == decision]}
        ]
        safe = [
            limit
            for limit in range(9)
            if (sum((values > limit).mean() for values in by_patient) + 1) / (len(by_patient) + 1)
            <= risk + 1e-12
        ]
        assert actual == pytest.approx(min(safe, default=np.inf), rel=2e-4)


@given(st.integers(0, 999))
def test_reading_round_by_round_stops_where_the_replay_does(seed):
    rng = np.random.default_rng(seed)
    values, limits = rng.normal(rng.normal(size=3), 3, (300, 3)), rng.uniform(0, 60, 3)
    orders, sizes = [rng.permutation(300) for _ in range(4)], compute_round_sizes(300)
    scores = np.array([[values[order[:size]].mean(0) for size in sizes] for order in orders])
    read = run_requests(
        read_until_decided(orders, limits), lambda views: [values[v].mean(0) for v in views]
    )
    rounds = find_stopping_rounds(compute_evidence(scores, 300), scores.argmax(-1), limits)
    assert [*map(len, read)] == sizes[rounds].tolist()


def test_the_promise_holds_for_a_rare_decision_and_patients_with_many_slides():
    """One patient in five has ten easy slides, which must not drown the others."""
    rng, sizes, risk, rates = np.random.default_rng(0), compute_round_sizes(256), 0.1, []
    counts = np.tile([10, 1, 1, 1, 1], 30)
    patients, easy = np.repeat(np.arange(len(counts)), counts), np.repeat(counts > 1, counts)
    steps = np.diff(sizes, prepend=0)
    for _ in range(150):
        signs = np.where(rng.random(len(counts)) < 0.25, 1, -1)[patients]
        means = signs * np.where(easy, 3, rng.uniform(0, 0.5, len(patients)))
        sums = rng.normal(means[:, None] * steps, np.sqrt(steps)).cumsum(axis=1)
        scores = np.stack([0 * sums, sums / sizes], axis=-1)[:, None]
        evidence, leaders, is_calibration = (
            compute_evidence(scores, 256),
            scores.argmax(-1),
            patients < 100,
        )
        decisions = leaders[:, 0, -1]
        limits = compute_limits(
            evidence[is_calibration].max(axis=2),
            decisions[is_calibration],
            patients[is_calibration],
            risk,
        )
        answers = leaders[
            np.arange(len(decisions)), 0, find_stopping_rounds(evidence, leaders, limits)[:, 0]
        ]
        groups = [~is_calibration & (decisions == decision) for decision in (0, 1)]
        weights = 1 / counts[patients]
        rates.append([np.average((answers != decisions)[g], weights=weights[g]) for g in groups])
    assert (np.mean(rates, axis=0) < risk + 0.01).all()
    assert (np.mean(rates, axis=0) > risk / 2).all()


@pytest.mark.parametrize(("risk", "needed"), [(0.02, 49), (0.05, 19), (0.03, 33), (0.1, 9)])
def test_patients_needed(risk, needed):
    assert count_required_patients(risk) == needed
    for count in (needed - 1, needed):
        arguments = np.ones((count, 2, 1)), np.zeros(count, int), np.arange(count)
        assert np.isfinite(compute_limits(*arguments, risk)).all() == (count == needed)


def test_the_bound_on_errors_among_answers_covers_the_true_rate():
    rng = np.random.default_rng(0)
    answers = rng.random((300, 150)) < 0.5
    errors = answers & (rng.random(answers.shape) < 0.05)
    bounds = [
        compute_error_bound(1.0 * e, 1.0 * a, 0.05) for e, a in zip(errors, answers, strict=True)
    ]
    assert np.mean(np.array(bounds) < 0.05) <= 0.05
    needed = count_required_answers(0.02)
    few, enough = (
        compute_error_bound(np.zeros(n), np.ones(n), 0.025) for n in (needed - 1, needed)
    )
    assert enough <= 0.02 < few


@pytest.mark.parametrize(("noise", "answers"), [(0.2, True), (0.7, True), (6, False)])
def test_a_fixed_view_keeps_the_error_among_its_answers_within_the_risk(noise, answers):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=800)
    observed = rng.normal(truth[:, None], noise, (800, 10))
    scores, decisions = np.stack([0 * observed, observed], axis=-1), (truth > 0) * 1
    limits, actual = compute_view_limits(scores[:400], decisions[:400], np.arange(400), 0.1)
    is_answered = (observed[400:] > limits[0]) | (-observed[400:] > limits[1])
    assert is_answered.any() == answers == bool(actual.answered)
    if answers:
        assert ((observed[400:] > 0) != decisions[400:, None])[is_answered].mean() <= 0.1
        assert actual.error < actual.bound <= 0.1
