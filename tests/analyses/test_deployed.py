"""Audits with decision thresholds, cross-validation folds, ensembles and patient bags."""

from dataclasses import replace

import factories
import numpy as np
import pytest
import torch
from sklearn.metrics import recall_score, roc_auc_score, roc_curve

import bagshift
from bagshift import InputError
from bagshift.models.adapter.wrapper import wrap_model

COHORT = factories.make_cohort(60, patches=24, split=["val"] * 30 + ["test"] * 30)
MODEL = factories.make_detector(noise=6)


def run_audit(model=MODEL, cohort=COHORT, **settings):
    return bagshift.audit(model, cohort, ["window(6)"], **{"draws": 2, "bootstrap": 0} | settings)


def get_metric(result, metric, selector="reference", table="metrics", **filters):
    rows = result.tables[table].query("metric == @metric and selector == @selector")
    [mean] = rows[(rows[list(filters)] == list(filters.values())).all(axis=1)]["mean"]
    return mean


def get_reference_rows(result):
    return result.predictions.query("selector == 'reference'")


@pytest.mark.slow
@pytest.mark.parametrize("positive", [0, 1])
def test_decisions_follow_the_threshold(positive):
    result = run_audit(threshold=0.3, positive=str(positive))
    table = result.predictions.assign(is_positive=lambda t: t[f"prob_{positive}"] >= 0.3)
    assert (table.decision == positive).tolist() == table.is_positive.tolist()
    rows = table.query("selector == 'reference'").set_index("slide_id")
    assert get_metric(result, "sensitivity") == recall_score(
        rows.label == positive, rows.is_positive
    )
    views = table.query("selector == 'window(6)'")
    flips = views.is_positive.to_numpy() != rows.is_positive[views.slide_id].to_numpy()
    assert get_metric(result, "flip_rate", "window(6)") == pytest.approx(flips.mean())
    assert get_metric(result, "auroc") == get_metric(run_audit(), "auroc")


def test_probability_equal_to_the_threshold_is_positive():
    def predict_constant(features):
        return torch.tensor([0.7])

    predict_constant.returns_probabilities = True
    assert run_audit(predict_constant, threshold=0.7).predictions.decision.all()


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["youden", "sensitivity=0.9"])
def test_threshold_rule_is_fitted_on_validation_slides_only(rule):
    rows = get_reference_rows(run_audit(cohort=COHORT.subset(COHORT.ids[:30])))
    false_positive_rates, true_positive_rates, thresholds = roc_curve(
        rows.label, rows.prob_1, drop_intermediate=False
    )
    best = (
        (true_positive_rates - false_positive_rates).round(9).argmax()
        if rule == "youden"
        else (true_positive_rates >= 0.9).argmax()
    )
    result = run_audit(threshold=rule)
    assert result.task.threshold == pytest.approx(thresholds[best])
    assert set(result.predictions.slide_id) == set(COHORT.ids[30:])
    with pytest.raises(InputError, match="validation slides"):
        run_audit(cohort=COHORT.subset(COHORT.ids[30:]), threshold=rule)
    with pytest.raises(InputError, match="among both"):
        run_audit(cohort=COHORT.subset(COHORT.ids[30:]), threshold=rule, validation=COHORT)


def test_checkpoint_threshold_applies_for_either_positive_class():
    model = wrap_model(MODEL)
    model.card = replace(model.card, threshold=0.2)
    for positive in "01":
        table = run_audit(model, positive=positive).predictions
        assert table.decision.tolist() == (table.prob_1 >= 0.2).tolist()


def test_scans_and_certificates_follow_the_threshold():
    model, bag = factories.make_model(), factories.make_grid_bag(patches=9, seed=3)
    default_scan = bagshift.scan(model, bag, 3)
    threshold = float(np.quantile(default_scan.probabilities[:, 1], 0.4)) + 1e-4
    is_positive = default_scan.probabilities[:, 1] >= threshold
    scan = bagshift.scan(model, bag, 3, threshold=threshold)
    assert (
        scan.flipped.tolist() == (is_positive != (default_scan.reference[1] >= threshold)).tolist()
    )
    shift = np.log(threshold / (1 - threshold))
    margins = [
        bagshift.certify(model, bag, 3, 1, threshold=t).min_margin for t in (None, threshold)
    ]
    assert margins[1] == pytest.approx(margins[0] - shift, abs=1e-5)


def test_per_output_thresholds_add_a_no_class_decision():
    model, cohort = factories.make_model("dsmil"), factories.make_cohort(12)
    sigmoids = torch.stack([model(bag.features) for bag in cohort]).sigmoid().detach().numpy()
    thresholds = np.quantile(sigmoids, 0.6, axis=0)
    model.card = replace(model.card, output_thresholds=tuple(thresholds.tolist()))
    result = run_audit(model, cohort)
    decisions, is_positive = get_reference_rows(result).decision.to_numpy(), sigmoids >= thresholds
    assert result.task.decisions == ("0", "1", "none of them")
    assert (decisions == 2).tolist() == (~is_positive.any(axis=1)).tolist()
    assert is_positive[decisions < 2, decisions[decisions < 2]].all()
    assert len(set(decisions)) == 3


def test_one_head_of_a_multi_label_model():
    rows = get_reference_rows(run_audit(factories.make_detector(4), output=1))
    expected = [
        factories.make_detector(4)(torch.from_numpy(bag.features))[1].sigmoid().item()
        for bag in COHORT
    ]
    assert rows.prob_1.tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
def test_ensemble_averages_and_mixed_architectures_are_not_seeds():
    models = [factories.make_model(), factories.make_model("dsmil")]
    mean = np.mean([run_audit(model).predictions.prob_1 for model in models], axis=0)
    assert run_audit(models, ensemble=True).predictions.prob_1.tolist() == pytest.approx(
        mean, abs=1e-6
    )
    with pytest.raises(InputError, match="differ in architecture"):
        run_audit(models)


def make_fold(test_indices):
    split = ["test" if index in test_indices else "train" for index in range(60)]
    return replace(COHORT, table=COHORT.table.assign(split=split))


@pytest.mark.slow
@pytest.mark.parametrize("test_ranges", [(range(30), range(30, 60)), (range(40), range(20, 60))])
def test_folds_predict_only_test_slides_and_weight_patients_equally(test_ranges, tmp_path):
    models = [factories.make_detector(noise=6), factories.make_detector(noise=-6)]
    settings = {"bootstrap": 100, "max_drop": {"window(6)": 0.9}}
    result = run_audit(models, [make_fold(test_range) for test_range in test_ranges], **settings)
    fold_rows = [
        get_reference_rows(run_audit(model)).iloc[list(test_range)]
        for model, test_range in zip(models, test_ranges, strict=True)
    ]
    labels, risks = (
        np.concatenate([table[name] for table in fold_rows]) for name in ("label", "prob_1")
    )
    indices = np.concatenate(test_ranges)
    expected = roc_auc_score(labels, risks, sample_weight=1 / np.bincount(indices)[indices])
    assert get_metric(result, "auroc") == pytest.approx(expected)
    fold_auroc = get_metric(result, "auroc", table="fold_metrics", value="fold 1")
    assert fold_auroc == pytest.approx(roc_auc_score(fold_rows[1].label, fold_rows[1].prob_1))
    assert (result.summary["slides"], result.summary["patients"]) == (60, 60)
    [gate] = result.summary["gates"]
    assert (gate["pooled"], gate["patients"]) == (True, 60)
    result.write_tables(tmp_path)
    assert bagshift.analyse(tmp_path).metrics.equals(result.metrics)


def test_each_fold_uses_its_checkpoint_threshold():
    models = [wrap_model(MODEL), wrap_model(MODEL)]
    for model, threshold in zip(models, (0.1, 0.9), strict=True):
        model.card = replace(model.card, threshold=threshold)
    result = run_audit(models, [make_fold(range(30)), make_fold(range(30, 60))])
    rows = get_reference_rows(result)
    is_positive = rows.prob_1 >= np.repeat([0.1, 0.9], 30)
    assert rows.decision.tolist() == is_positive.tolist()
    assert get_metric(result, "sensitivity") == recall_score(rows.label, is_positive)


def test_a_patients_slides_are_one_bag():
    cohort = factories.make_cohort(8, per_patient=2, patches=24)
    rows = get_reference_rows(run_audit(cohort=cohort, bag="patient", scan={"size": 6}))
    joined = np.concatenate([cohort[slide_id].features for slide_id in ("s000", "s001")])
    assert rows.slide_id.tolist() == ["p000", "p001", "p002", "p003"]
    assert rows.prob_1.iloc[0] == pytest.approx(MODEL(torch.from_numpy(joined)).softmax(0)[1])


@pytest.mark.slow
def test_folds_must_agree_on_labels_and_on_the_order_of_the_classes():
    folds = [make_fold(range(start, start + 15)) for start in range(0, 60, 15)]
    other = replace(folds[1], table=folds[1].table.assign(label="0"))
    with pytest.raises(InputError, match="disagree on the label"):
        run_audit([MODEL, MODEL], [folds[0], other])
    correct_model = factories.make_detector()
    models = [
        correct_model,
        correct_model,
        correct_model,
        lambda features: correct_model(features).flip(0),
    ]
    [gate] = run_audit(models, folds, bootstrap=100, max_drop={"window(6)": 0.9}).summary["gates"]
    assert "in the order '1', '0'" in gate["reason"]


def test_no_gate_passes_on_copies_of_the_slides_that_chose_the_threshold():
    copies = [bagshift.Bag(f"copy of {bag.id}", bag.features) for bag in COHORT]
    validation = bagshift.Cohort.of(copies, COHORT.table["label"].tolist())
    settings = {"validation": validation, "bootstrap": 100, "max_drop": {"window(6)": 0.9}}
    result = run_audit(threshold="youden", **settings)
    [gate] = result.summary["gates"]
    assert gate["verdict"] == "inconclusive"
    assert gate["reason"].startswith("the features of 30 slides")
    with pytest.raises(InputError, match=r"^level: .*Audit again to change it"):
        bagshift.analyse(result, level="patient")


def test_ensemble_with_different_thresholds_requires_one():
    members = [factories.make_model(seed=seed) for seed in (0, 1)]
    for member, threshold in zip(members, (0.1, 0.11), strict=True):
        member.card = replace(member.card, threshold=threshold)
    with pytest.raises(InputError, match="Give threshold="):
        run_audit(members, ensemble=True)
    assert run_audit(members, ensemble=True, threshold=0.1).task.threshold == 0.1


def test_patient_level_threshold_requires_consistent_labels():
    patients = ["same"] * 2 + COHORT.ids[2:]
    conflicting = replace(COHORT, table=COHORT.table.assign(patient_id=patients))
    with pytest.raises(InputError, match="slides of 'same' disagree"):
        run_audit(cohort=conflicting, threshold="youden", level="patient")


def test_every_validation_slide_must_have_the_test_slides_encoder():
    def make_subset(slide_ids, encoder):
        subset = COHORT.subset(slide_ids)
        bags = [
            bagshift.Bag(
                bag.id, bag.features, bag.coords, extraction=index and {"encoder": encoder}
            )
            for index, bag in enumerate(subset)
        ]
        return bagshift.Cohort.of(bags, subset.table["label"].tolist())

    validation, test = make_subset(COHORT.ids[:30], "uni"), make_subset(COHORT.ids[30:], "phikon")
    with pytest.raises(InputError, match="another encoder"):
        run_audit(cohort=test, threshold="youden", validation=validation)


def test_subgroups_ignore_case_and_spaces_and_keep_blanks():
    sites = ["leeds", "Leeds", " Leeds", "York", "", "Leeds"] * 4
    result = run_audit(cohort=factories.make_cohort(24, site=sites), by="site")
    rows = result.tables["breakdown_metrics"].query("column == 'site'")
    assert dict(zip(rows["value"], rows["slides"], strict=True)) == {
        "(missing)": 4,
        "Leeds": 16,
        "York": 4,
    }
