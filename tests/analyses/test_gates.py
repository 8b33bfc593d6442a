"""A gate passes only on positive evidence."""

from dataclasses import replace

import factories
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import bagshift
from bagshift import Bag, Cohort, InputError
from bagshift.data.provenance import Provenance
from bagshift.models.adapter.wrapper import wrap_model

COHORT = factories.make_cohort(120, patches=24, split="test")
SELECTOR = "budget(18)"


def with_columns(cohort, **columns):
    return replace(cohort, table=cohort.table.assign(**columns))


def run_gate(cohort=COHORT, model=None, key=SELECTOR, tolerance=0.25, bootstrap=100, **settings):
    model = factories.make_detector() if model is None else model
    result = bagshift.audit(
        model, cohort, [], draws=2, bootstrap=bootstrap, max_drop={key: tolerance}, **settings
    )
    [record] = result.summary["gates"]
    assert result.gates_passed == record["passed"] == (record["verdict"] == "passed")
    return record


def make_model_with_provenance(training=(), validation=()):
    model = wrap_model(factories.make_detector())
    record = Provenance.from_training(COHORT.subset(training), COHORT.subset(validation))
    model.card = replace(model.card, provenance=record, training={"seed": 0})
    return model


def test_gate_passes_on_each_of_its_metrics():
    record = run_gate()
    assert (record["verdict"], record["reason"]) == ("passed", "")
    assert [test["metric"] for test in record["metrics"]] == ["auroc", "sensitivity", "specificity"]


def test_verdict_depends_on_bound_and_estimate():
    key = "window(4):auroc"
    loose = run_gate(key=key, tolerance=0.9)
    loss, bound = -loose["estimate"], -loose["bound"]
    assert 0 < loss < bound
    assert run_gate(key=key, tolerance=bound)["verdict"] == "passed"
    assert run_gate(key=key, tolerance=loss - 0.001)["verdict"] == "failed"
    between = run_gate(key=key, tolerance=(loss + bound) / 2)
    assert between["verdict"] == "inconclusive"
    # Halving the distance to the estimate takes about four times the patients.
    assert 300 < between["patients_needed"] < 700
    assert f"about {between['patients_needed']} patients" in between["reason"]


def predict_perfectly(features):
    return torch.stack([features[0, 0] * 0, features[0, 0] * 9])


def make_separable_cohort(patients):
    labels = np.arange(patients) % 2
    bags = [factories.make_grid_bag(f"s{i:03}", 6, i) for i in range(patients)]
    for bag, label in zip(bags, labels, strict=True):
        bag.features[:, 0] = 2 * label - 1
    return Cohort.of(bags, labels, [bag.id for bag in bags])


@pytest.mark.parametrize("positives", [10, 40])
def test_without_any_failure_the_bound_is_the_beta_quantile(positives):
    record = run_gate(
        make_separable_cohort(2 * positives),
        predict_perfectly,
        "budget(2):sensitivity",
        held_out=True,
    )
    assert -record["bound"] == pytest.approx(stats.beta.ppf(0.975, 0.75, positives), rel=0.1)
    # So a failure of that size is absent from under 5% of such cohorts.
    assert (1 + record["bound"]) ** positives < 0.05


@pytest.mark.slow
def test_a_cohort_too_small_to_pass_is_warned_of_before_inference(caplog):
    def record_warning(features):
        warned.append("too small to pass" in caplog.text)
        return predict_perfectly(features)

    warned = []
    record = run_gate(make_separable_cohort(20), record_warning, "budget(2)", 0.05, held_out=True)
    assert (record["verdict"], warned[-1]) == ("inconclusive", True)
    caplog.clear()
    assert run_gate(make_separable_cohort(20), predict_perfectly, "budget(2)", 0.5, held_out=True)[
        "passed"
    ]
    assert not caplog.text


def test_lost_sensitivity_fails_despite_a_constant_auroc():
    def predict_lower_on_views(features):
        return factories.make_detector()(features) - torch.tensor([0, 1.7 * (len(features) < 20)])

    assert run_gate(model=predict_lower_on_views, key=f"{SELECTOR}:auroc")["passed"]
    record = run_gate(model=predict_lower_on_views)
    assert (record["verdict"], record["metric"]) == ("failed", "sensitivity")


def test_lower_is_better_metric_is_tested_on_its_increase():
    record = run_gate(key="window(4):flip_rate", tolerance=0.05)
    assert (record["verdict"], record["estimate"] > 0.05) == ("failed", True)
    assert run_gate(key="window(4):flip_rate", tolerance=record["bound"])["passed"]


SHUFFLED_LABELS = np.random.default_rng(0).permutation(COHORT.table["label"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"key": "window(999)"}, "restricted only 0%"),
        ({"bootstrap": 99}, "100 bootstrap"),
        ({"cohort": with_columns(COHORT, label="0")}, "no patient has the class '1'"),
        ({"model": factories.make_detector(classes=3)}, "no patient has the class '2'"),
        ({"cohort": with_columns(COHORT, label=["1", "0"] * 60)}, "in the order '1', '0'"),
        ({"cohort": with_columns(COHORT, label=SHUFFLED_LABELS)}, "not significantly above chance"),
        ({"cohort": with_columns(COHORT, split=["val"] * 2 + ["test"] * 118)}, "marks 2 of"),
        (
            {"cohort": with_columns(COHORT, split="train").select_split("train"), "held_out": True},
            "marks 120 of",
        ),
        ({"cohort": with_columns(COHORT, split="train"), "allow_seen": True}, "held_out=True"),
        ({"cohort": factories.make_cohort(120, patches=24)}, "held_out=True"),
        ({"cohort": Cohort.of(COHORT, COHORT.table["label"].tolist())}, "patient_column="),
    ],
)
def test_missing_evidence_is_inconclusive_and_named(changes, reason):
    record = run_gate(**changes, tolerance=0.99)
    assert record["verdict"] == "inconclusive"
    assert reason in record["reason"]


def test_training_rows_are_excluded_or_rejected():
    record = run_gate(with_columns(COHORT, split=["train", "val"] + ["test"] * 118))
    assert (record["verdict"], record["patients"]) == ("passed", 118)
    with pytest.raises(InputError, match="marks 120 slides as training slides"):
        run_gate(with_columns(COHORT, split="train"), held_out=True)


def test_the_user_or_the_checkpoint_can_declare_slides_held_out():
    unsplit = replace(COHORT, table=COHORT.table.drop(columns="split"))
    assert run_gate(unsplit, held_out=True)["passed"]
    assert run_gate(
        unsplit.subset(unsplit.ids[4:]),
        make_model_with_provenance(unsplit.ids[:2], unsplit.ids[2:4]),
    )["passed"]


def test_a_record_of_exact_features_alone_does_not_declare_slides_held_out():
    model = make_model_with_provenance()
    model.card = replace(
        model.card, provenance=Provenance.from_content_hashes("validation", ["0" * 32])
    )
    assert "held_out=True" in run_gate(factories.make_cohort(120, patches=24), model)["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("precision", [torch.float32, torch.float16, torch.bfloat16])
def test_validation_slides_are_known_when_renamed_rounded_and_reordered(precision):
    bags = [
        Bag(f"x{bag.id}", torch.from_numpy(bag.features).to(precision).flip(0)) for bag in COHORT
    ]
    cohort = Cohort.of(bags, COHORT.table["label"].tolist(), [bag.id for bag in bags])
    record = run_gate(
        cohort, make_model_with_provenance([], COHORT.ids[:3]), held_out=True, allow_seen=True
    )
    assert record["reason"].startswith("the checkpoint's provenance lists 3 of the slides")
    with pytest.raises(InputError, match="under another name"):
        run_gate(cohort, make_model_with_provenance(COHORT.ids[:1]))


def test_swapping_two_of_three_classes_is_named_and_passes_no_gate():
    cohort = factories.make_cohort(90, classes=3, patches=24, split="test")
    names = cohort.table["label"].map({"0": "a", "1": "b", "2": "c"})
    swapped = replace(with_columns(cohort, label=names), classes=("a", "c", "b"))
    assert (
        "in the order 'a', 'b', 'c'"
        in run_gate(swapped, factories.make_detector(3), tolerance=0.9)["reason"]
    )
    notes = bagshift.audit(factories.make_detector(3), swapped, [], bootstrap=0).summary["notes"]
    assert "in the order 'a', 'b', 'c'" in notes[0]
    assert run_gate(
        replace(swapped, classes=tuple("abc")), factories.make_detector(3), tolerance=0.9
    )["passed"]


def test_copies_count_as_one_slide_of_one_patient():
    originals, labels = list(COHORT)[:10], COHORT.table["label"].tolist()[:10]
    copies = [
        Bag(f"c{k}{bag.id}", bag.features.astype("f2")[::-1])
        for k in range(12)
        for bag in originals
    ]
    duplicated = Cohort.of(copies, labels * 12, [bag.id for bag in copies])
    record = run_gate(duplicated, held_out=True)
    assert (record["patients"], record["verdict"]) == (10, "inconclusive")

    imbalanced = Cohort.of([*originals, *copies[::10]], labels + labels[:1] * 12)
    metrics = [
        bagshift.audit(factories.make_detector(noise=9), cohort, [], bootstrap=0).metrics.set_index(
            "metric"
        )
        for cohort in (imbalanced, Cohort.of(originals, labels))
    ]
    pd.testing.assert_series_equal(metrics[0]["mean"], metrics[1]["mean"], atol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, -1])
def test_a_gate_given_twice_keeps_the_stricter_tolerance(step):
    def select_first(bag):
        return np.arange(4)

    for expressions in (
        ["union(window(2),2)", "union(window(2), 2)"],
        [select_first, "custom(select_first)"],
    ):
        gates = dict(zip(expressions[::step], [0.01, 0.9], strict=True))
        result = bagshift.audit(
            factories.make_detector(), COHORT, [select_first], draws=1, bootstrap=1, max_drop=gates
        )
        assert [record["tolerance"] for record in result.summary["gates"]] == [0.01]


@pytest.mark.slow
def test_each_checkpoint_is_tested_separately():
    models = [factories.make_detector(), factories.make_detector(noise=5)]
    result = bagshift.audit(models, COHORT, [], draws=2, bootstrap=100, max_drop={SELECTOR: 0.25})
    assert [record["bound"] for record in result.summary["gates"]] == [
        run_gate(model=model)["bound"] for model in models
    ]
