"""Analysing and comparing saved audits, without the model or the features."""

from dataclasses import replace

import factories
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import average_precision_score

import bagshift
from bagshift import Cohort, InputError
from bagshift.data.store import write_bag

SITES = list("xxyy") * 10
COHORT = factories.make_cohort(40, per_patient=2, patches=24, split="test", site=SITES)
SELECTORS = ["window(6)", "mean(budget(4), 2)"]


def run_audit(model, cohort=COHORT, **settings):
    return bagshift.audit(model, cohort, SELECTORS, **{"draws": 3, "bootstrap": 100} | settings)


def assert_results_equal(actual, expected):
    assert set(actual.tables) == set(expected.tables)
    for name, table in expected.tables.items():
        pd.testing.assert_frame_equal(actual.tables[name], table, check_exact=True, obj=name)
    assert actual.summary == expected.summary


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"by": "site", "strata": ["site"], "bootstrap": 50},
        {"level": "patient", "mean_prediction": True},
        {"max_drop": {"window( 6 )": 0.5, "mean(budget(4),2):log_loss": 2}},
    ],
)
def test_reanalysis_equals_a_fresh_audit(changes, tmp_path):
    models, first = (
        [factories.make_model(seed=0), factories.make_model(seed=1)],
        {"scan": {"size": 6}, "cap": 26},
    )
    saved = run_audit(models, **first, cap_check=True)
    saved.write_tables(tmp_path)
    labels = pd.DataFrame({"slide_id": COHORT.ids, "site": SITES})[::-1]
    fresh = run_audit(models, **first, cap_check=True, **changes)
    for source in (saved, tmp_path):
        assert_results_equal(bagshift.analyse(source, labels, **changes), fresh)


def test_optional_metrics_are_computed_only_on_request():
    default = run_audit(factories.make_detector(noise=5))
    names = ["auprc", "f1", "accuracy", "brier", "ece"]
    assert not set(names) & set(default.metrics["metric"])
    result = bagshift.analyse(default, metrics=names)
    assert_results_equal(result, run_audit(factories.make_detector(noise=5), metrics=names))
    levels = result.metrics.query("selector == 'reference'").set_index("metric")
    views = result.predictions.query("selector == 'reference'")
    assert levels["mean"]["auprc"] == pytest.approx(
        average_precision_score(views.label, views.prob_1)
    )
    assert (levels["low"][names] < levels["high"][names]).all()
    gated = bagshift.analyse(default, max_drop={"window(6):f1": 0.5})
    assert [gate.metric for gate in gated.metadata.gates] == ["f1"]


def test_unavailable_metric_is_refused_before_inference_or_noted():
    with pytest.raises(InputError, match=r"metrics: the task binary has no metric 'aupr'.*'auprc'"):
        run_audit(factories.make_detector(), metrics="aupr")
    unlabelled = run_audit(factories.make_detector(), Cohort.of(list(COHORT)), metrics="f1")
    assert "Not computed without labels: 'f1'." in unlabelled.metadata.notes


def test_reanalysis_with_another_threshold_needs_no_model():
    assert_results_equal(
        bagshift.analyse(run_audit(factories.make_model()), threshold=0.3),
        run_audit(factories.make_model(), threshold=0.3),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"by": "site"}, "did not keep the column 'site'.*labels="),
        ({"max_drop": {"window(7)": 0.1}}, "Did you mean 'window\\(6\\)'"),
        ({"threshold": 0.3}, "Audit again"),
    ],
)
def test_reanalysis_rejects_what_was_not_saved(changes, message):
    with pytest.raises(InputError, match=message):
        bagshift.analyse(run_audit(factories.make_model(), scan={"size": 6}), **changes)


@pytest.mark.slow
def test_a_comparison_is_the_paired_difference_of_the_two_audits(tmp_path):
    first, second = (
        run_audit(factories.make_detector(noise=20)),
        run_audit(factories.make_detector()),
    )
    compared = bagshift.compare(first, second, names=("noisy", "clean"))
    rows = compared.comparisons.query("metric == 'auroc'").set_index(["selector", "quantity"])
    levels = [
        result.metrics.query("metric == 'auroc'").set_index("selector")["mean"]
        for result in (first, second)
    ]
    gaps = levels[1] - levels[0]
    assert rows.estimate["window(6)", "level"] == pytest.approx(gaps["window(6)"])
    assert rows.estimate["window(6)", "change"] == pytest.approx(
        gaps["window(6)"] - gaps["reference"]
    )
    assert rows.claim["reference", "level"]
    compared.save(tmp_path)
    pd.testing.assert_frame_equal(bagshift.load_result(tmp_path).comparisons, compared.comparisons)
    self_comparison = bagshift.compare(first, first).comparisons
    assert not self_comparison[["estimate", "low", "high", "claim"]].to_numpy().any()


@pytest.mark.slow
def test_significant_difference_must_also_hold_across_seeds():
    noises = {"base": (0, 0, 0), "steady": (20, 21, 22), "erratic": (0, 0, 90)}
    audits = {
        name: run_audit([factories.make_detector(noise=noise) for noise in values])
        for name, values in noises.items()
    }
    reference_auroc = "selector == 'reference' and metric == 'auroc'"
    for name, claimed in (("steady", True), ("erratic", False)):
        tables = bagshift.compare(audits["base"], audits[name], names=("base", name)).tables
        row = tables["comparisons"].query(reference_auroc).iloc[0]
        assert (row.high < 0, row.claim) == (True, claimed)
    seeds = (
        tables["configuration_seeds"]
        .query(reference_auroc)
        .groupby("configuration")
        .value.apply(np.array)
    )
    expected = stats.ttest_rel(seeds["erratic"], seeds["base"]).confidence_interval()
    assert [row.seed_low, row.seed_high] == pytest.approx(expected)
    assert set(
        bagshift.compare(run_audit(factories.make_detector()), audits["steady"]).comparisons.seeds
    ) == {1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"cohort": COHORT.subset(COHORT.ids[1:])}, "only one of them has 's000'"),
        ({"cohort": replace(COHORT, table=COHORT.table.assign(label="0"))}, "their labels"),
        ({"cohort": Cohort.of(COHORT, COHORT.table["label"].tolist())}, "their patients"),
        ({"seed": 1}, "seed="),
    ],
)
def test_unpaired_audits_are_rejected(other, message):
    with pytest.raises(InputError, match=message):
        bagshift.compare(
            run_audit(factories.make_detector()), run_audit(factories.make_detector(), **other)
        )


def test_reanalysis_table_replaces_a_saved_column():
    corrected = pd.DataFrame({"slide_id": COHORT.ids, "site": list("pq") * 20})
    reanalysed = bagshift.analyse(
        run_audit(factories.make_model(), by="site"), corrected, by="site"
    )
    assert reanalysed.tables["slides"]["site"].tolist() == corrected["site"].tolist()
    with pytest.raises(InputError, match=r"absent\.csv"):
        bagshift.analyse(reanalysed, "absent.csv")


CLASSES, TIMES = ["low", "high"] * 20, np.arange(40) + 1.5
FLAGS, OUTCOMES = np.arange(40) // 2 % 2, np.array(["alive", "dead"])
SURVIVAL = {"time_column": "t", "event_column": "x"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "first", "same", "other"),
    [
        ({"classes": "low,high"}, CLASSES, ["LOW", ""] * 20, ["high", *CLASSES[1:]]),
        ({"classes": "low,high"}, CLASSES, CLASSES, CLASSES[::-1]),
        ({"task": "regression"}, TIMES, [f"{index + 1},50" for index in range(40)], TIMES + 0.01),
        ({"time_column": "x", "event_column": "died"}, TIMES, TIMES, TIMES * 30),
        (SURVIVAL, FLAGS, OUTCOMES[FLAGS], OUTCOMES[1 - FLAGS]),
        ({"time_column": "t", "censored_column": "x"}, FLAGS, FLAGS, [1, *FLAGS[1:]]),
    ],
)
def test_reanalysis_rejects_changed_labels(tmp_path, options, first, same, other):
    for bag in COHORT:
        write_bag(tmp_path / "features" / f"{bag.id}.h5", bag)
    table = pd.DataFrame({"slide_id": COHORT.ids, "t": TIMES, "died": FLAGS, "site": SITES})
    options = options if "time_column" in options else options | {"label_column": "x"}
    cohort = bagshift.load_cohort(tmp_path / "features", table.assign(x=first), **options)
    model = factories.make_model(classes=2 if "classes" in options else 1)
    (saved := tmp_path / "audit").mkdir()
    run_audit(model, cohort).write_tables(saved)
    for consistent_table in (table, table.assign(x=first), table.assign(x=same)):
        assert "site" in bagshift.analyse(saved, consistent_table, by="site").tables["slides"]
    with pytest.raises(InputError, match=r"'x' in labels.* not those that the audit saved"):
        bagshift.analyse(saved, table.assign(x=other), by="site")
