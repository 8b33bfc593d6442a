"""Regression, survival and embeddings, against outside oracles and brute force."""

from itertools import combinations

import factories
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import mean_absolute_error
from sklearn.metrics.pairwise import cosine_distances
from sksurv.metrics import concordance_index_censored
from sksurv.nonparametric import kaplan_meier_estimator

import bagshift
from bagshift import Cohort, InputError
from bagshift.selection.views import Views
from bagshift.stats.metrics import METRICS
from bagshift.stats.sample import Sample, Scores
from bagshift.tasks.regression import Regression
from bagshift.tasks.survival import Survival

BAGS = [factories.make_grid_bag(f"s{i:03}", 20, i) for i in range(80)]
IDS = [bag.id for bag in BAGS]
RNG = np.random.default_rng(0)


def predict_value(features):
    return 42 + 30 * features[:, 0].mean()


VALUES = np.array([predict_value(bag.features) for bag in BAGS]) + RNG.normal(0, 2, 80)
TIMES, EVENTS = np.ceil(RNG.exponential(20 * np.exp((42 - VALUES) / 5))), RNG.random(80) < 0.7
REGRESSION_COHORT = Cohort.of(BAGS, VALUES, IDS, task="regression")
SURVIVAL_COHORT = Cohort.of(BAGS, patients=IDS, task="survival", times=TIMES, events=EVENTS)


def run_audit(model, cohort, **settings):
    result = bagshift.audit(
        model, cohort, ["budget(16)"], **{"draws": 1, "bootstrap": 0} | settings
    )
    views = dict(list(result.predictions.groupby("selector")))
    levels = result.metrics.query("selector == 'budget(16)'").set_index("metric")["mean"]
    return result, views["reference"], views["budget(16)"], levels


def compute_ccc(x, y):
    return 2 * np.cov(x, y, bias=True)[0, 1] / (x.var() + y.var() + (x.mean() - y.mean()) ** 2)


@given(st.integers(0, 9999), st.sampled_from([0, 1e6]))
def test_weights_act_as_repeats_in_regression(seed, offset):
    rng = np.random.default_rng(seed)
    labels, weights = offset + rng.normal(size=30).round(1), rng.integers(0, 4, 30)
    predicted, rows = labels + rng.normal(0.5, 1, 30).round(1), np.repeat(np.arange(30), weights)
    x, y = labels[rows], predicted[rows]
    expected = {
        "ccc": compute_ccc(x, y),
        "pearson": stats.pearsonr(x, y).statistic,
        "spearman": stats.spearmanr(x, y).statistic,
        "mae": mean_absolute_error(x, y),
        "bias": y.mean() - x.mean(),
    }
    sample = Sample(Regression(), labels, weights[:, None] * 1.0)
    scores = Scores(Regression(), predicted.reshape(1, 1, -1, 1))
    actual = {name: METRICS[name](sample, scores).item() for name in expected}
    assert actual == pytest.approx(expected, abs=1e-7)


@given(st.integers(0, 9999), st.sampled_from([12, 200, 500]), st.sampled_from([2, 15, 10**6]))
def test_the_c_index_equals_scikit_survival_with_ties_and_weights(seed, patients, distinct):
    rng = np.random.default_rng(seed)
    times, risks = rng.integers(1, distinct + 1, patients), rng.normal(size=patients).round(1)
    events, weights = rng.random(patients) < 0.6, rng.integers(0, 3, patients)
    times[:2], events[0], weights[:2] = [0, distinct], True, 1
    rows = np.repeat(np.arange(patients), weights)
    sample = Sample(Survival(), np.column_stack([times, events]) * 1.0, weights[:, None] * 1.0)
    actual = METRICS["c_index"](sample, Scores(Survival(), risks.reshape(1, 1, -1, 1)))
    assert actual.item() == pytest.approx(
        concordance_index_censored(events[rows], times[rows], risks[rows])[0]
    )


@pytest.mark.slow
def test_a_value_shifts_in_its_own_unit_and_flips_only_across_a_threshold():
    _, reference, views, levels = run_audit(predict_value, REGRESSION_COHORT)
    before, after = reference.value.to_numpy(), views.value.to_numpy()
    assert before == pytest.approx([predict_value(bag.features) for bag in BAGS], abs=1e-4)
    assert (levels.index[0], levels.ccc) == ("ccc", pytest.approx(compute_ccc(VALUES, after)))
    assert levels.absolute_shift == pytest.approx(np.abs(after - before).mean())
    assert "flip_rate" not in levels
    flips = run_audit(predict_value, REGRESSION_COHORT, threshold=42)[3].flip_rate
    assert 0 < flips == np.mean((after >= 42) != (before >= 42))


def test_risk_groups_split_at_the_reference_median_and_have_their_curves():
    result, reference, views, levels = run_audit(predict_value, SURVIVAL_COHORT)
    high = views.value.to_numpy() >= reference.value.median()
    assert levels.c_index == pytest.approx(
        concordance_index_censored(EVENTS, TIMES, views.value)[0]
    )
    assert levels.flip_rate == np.mean(high != (reference.value >= reference.value.median()))
    curve = result.tables["survival_curves"].query(
        "selector == 'budget(16)' and group == 'high risk'"
    )
    expected = {0: 1} | dict(zip(*kaplan_meier_estimator(EVENTS[high], TIMES[high]), strict=True))
    assert curve.survival.tolist() == pytest.approx([expected[time] for time in curve.time])


def test_hazard_logits_become_a_risk():
    _, reference, _, _ = run_audit(lambda x: x[:, :4].mean(0), SURVIVAL_COHORT)
    hazards = 1 / (1 + np.exp(-np.array([bag.features[:, :4].mean(0) for bag in BAGS])))
    assert reference.value.tolist() == pytest.approx(-np.cumprod(1 - hazards, 1).sum(1), abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "cohort", [REGRESSION_COHORT, SURVIVAL_COHORT], ids=["regression", "survival"]
)
def test_gates_scans_and_saved_audits_work_for_values(cohort, tmp_path):
    settings = {"bootstrap": 100, "held_out": True, "scan": {"size": 5}}
    gates = {"budget(16)": 0.6, "window(1)": 0.05}
    result, *_ = run_audit(predict_value, cohort, max_drop=gates, **settings)
    assert [record["verdict"] for record in result.summary["gates"]] == ["passed", "failed"]
    result.write_tables(tmp_path)
    reanalysed = bagshift.analyse(tmp_path)
    assert reanalysed.tables["scan_metrics"].equals(result.tables["scan_metrics"])
    assert reanalysed.summary["gates"] == result.summary["gates"]


@pytest.mark.slow
@given(st.integers(0, 99))
def test_the_range_of_a_value_is_certified_exactly(seed):
    model, bag = (
        factories.make_model(classes=1, seed=seed, sharpness=20),
        factories.make_grid_bag(patches=7, seed=seed),
    )
    with torch.no_grad():
        values = [model(bag.features[list(rows)]).item() for rows in combinations(range(7), 3)]
    certificate = bagshift.certify(model, bag, 3, task="regression")
    assert [certificate.min_value, certificate.max_value] == pytest.approx(
        [min(values), max(values)], abs=1e-4
    )
    thresholded = bagshift.certify(model, bag, 3, 1, task="regression", threshold=0.5)
    assert thresholded.min_margin == pytest.approx(min(values) - 0.5, abs=1e-4)


def test_the_survival_loss_is_the_likelihood_of_its_bins():
    task, model = Survival(edges=(1.0, 2.0, 3.0)), factories.make_model(classes=4)
    state, views = model.encode_bag(BAGS[0]), Views.from_rows([np.arange(20)] * 2)
    losses, outputs = task.compute_losses(model, state, views, torch.tensor([[2.5, 1], [1.5, 0]]))
    hazards = outputs[0].sigmoid().detach().numpy()
    expected = [
        (1 - hazards[0]) * (1 - hazards[1]) * hazards[2],
        (1 - hazards[0]) * (1 - hazards[1]),
    ]
    assert losses.tolist() == pytest.approx(-np.log(expected), abs=1e-5)


@pytest.mark.slow
def test_an_embedding_reports_its_movement_and_its_neighbours():
    levels = run_audit(lambda x: x.mean(0), Cohort.of(BAGS), task="embedding")[3]
    reference = np.array([bag.features.mean(0) for bag in BAGS])
    views = np.array([bag.features[bagshift.selector("budget(16)")(bag)].mean(0) for bag in BAGS])
    before, after = (
        cosine_distances(rows, reference) + 9 * np.eye(80) for rows in (reference, views)
    )
    assert levels.embedding_distance == pytest.approx((after.diagonal() - 9).mean(), abs=1e-5)
    assert 0 < levels.neighbour_change == np.mean(before.argmin(1) != after.argmin(1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "task"),
    [(predict_value, "regression"), (lambda x: x.mean(0).repeat(64), "embedding")],
)
def test_without_labels_an_unclear_output_is_asked_about(model, task):
    with pytest.raises(InputError, match=f"task='{task}'"):
        run_audit(model, Cohort.of(BAGS))
    assert run_audit(model, Cohort.of(BAGS), task=task)[0].summary["task"] == task


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 3])
def test_auroc_ranks_what_does_not_saturate_and_ignores_the_class_order(classes):
    cohort, model = factories.make_cohort(30, classes), factories.make_detector(classes, noise=9)
    flipped = Cohort.of(cohort, [classes - 1 - int(label) for label in cohort.table["label"]])
    plain, sharp, reversed_ = (
        run_audit(variant, slides)[3].auroc
        for variant, slides in (
            (lambda x: model(x) * 1e3, cohort),
            (lambda x: model(x) * 1e5, cohort),
            (lambda x: model(x).flip(0) * 1e5, flipped),
        )
    )
    assert plain == pytest.approx(sharp) == reversed_
    assert classes > 2 or plain == run_audit(model, cohort)[3].auroc


def test_a_flag_of_ones_and_blanks_is_asked_about(tmp_path):
    for bag in BAGS[:3]:
        np.save(tmp_path / f"{bag.id}.npy", bag.features)
    table = pd.DataFrame({"slide_id": IDS[:3], "months": [3, 9, 5], "died": [1, None, 1]})
    with pytest.raises(InputError, match="one value and blanks"):
        bagshift.load_cohort(
            tmp_path, table, task="survival", time_column="months", event_column="died"
        )
