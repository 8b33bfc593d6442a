"""Gates, plans, comparisons and advice share one set of criteria. All data is simulated."""

import json
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import recall_score
from sksurv.metrics import concordance_index_censored

import bagshift
from bagshift import Bag, Cohort
from bagshift.models.adapter.wrapper import wrap_model
from bagshift.results.verdict import Verdict

RELEASED = Path(__file__).parents[1] / "released"
SELECTOR = "budget(2)"
RNG = np.random.default_rng(0)
RISKS = RNG.uniform(-1, 1, 240)
SURVIVAL = {"times": np.exp(RNG.normal(-2 * RISKS, 0.5)), "events": RNG.random(240) < 0.7}
LABELS = (RISKS > 0) * 1
NOISE = RNG.normal(size=240)


def make_cohort(reference, restricted, labels=None, prefix="s", **options):
    """Return bags for which `predict_value` gives these values, whole and under `SELECTOR`."""
    bags = [
        Bag(f"{prefix}{index:03}", np.tile([*values, index], (4, 1)).astype(np.float32))
        for index, values in enumerate(zip(reference, restricted, strict=True))
    ]
    return Cohort.of(bags, labels, [bag.id for bag in bags], **options)


def predict_value(features):
    return features[0, int(len(features) < 4)]


def predict_logits(features):
    return torch.stack([features[0, 0] * 0, predict_value(features)])


predict_logits.returns_probabilities = False


def run_audit(model, cohort, max_drop=None, **settings):
    settings = {"draws": 1, "bootstrap": 100, "held_out": True, "workers": 1} | settings
    max_drop = {SELECTOR: 0.1} if max_drop is None else max_drop
    return bagshift.audit(model, cohort, [SELECTOR], max_drop=max_drop, **settings)


def get_verdict(result):
    [record] = result.summary["gates"]
    return Verdict.model_validate(record)


def get_headline(result, label="What to do"):
    return next(line.text for line in result.summarize().headlines if line.label == label)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "metric"),
    [({"labels": RISKS, "task": "regression"}, "sensitivity"), (SURVIVAL, "high_risk_flip_rate")],
    ids=["regression", "survival"],
)
def test_gate_with_threshold_fails_when_rare_high_decisions_are_lost(options, metric):
    cohort = make_cohort(RISKS, RISKS.clip(max=0.92), **options)
    verdict = get_verdict(run_audit(predict_value, cohort, threshold=0.93))
    assert (verdict.verdict, verdict.metric, abs(verdict.estimate)) == ("failed", metric, 1)
    assert verdict.deciding_test.patients == (RISKS >= 0.93).sum() < 0.1 * len(RISKS)
    assert get_verdict(run_audit(predict_value, cohort)).passed
    harmless = make_cohort(RISKS, RISKS, **options)
    assert get_verdict(run_audit(predict_value, harmless, threshold=0.0)).passed


def test_decision_metrics_of_values_equal_scikit_learn():
    reference, restricted = RISKS + 0.2 * NOISE, RISKS - 0.3 * NOISE
    for options, truth, names in (
        ({"labels": RISKS, "task": "regression"}, RISKS, ["sensitivity", "specificity"]),
        (SURVIVAL, reference, ["high_risk_flip_rate", "low_risk_flip_rate"]),
    ):
        cohort = make_cohort(reference, restricted, **options)
        table = run_audit(predict_value, cohort, {}, threshold=0.3).metrics
        actual = table.set_index(["selector", "metric"])["mean"][SELECTOR][names].to_numpy()
        recalls = recall_score(truth >= 0.3, restricted >= 0.3, average=None)[::-1]
        assert actual == pytest.approx(recalls if truth is RISKS else 1 - recalls)


def test_stored_threshold_is_a_criterion_even_if_it_equals_the_median():
    risks = np.round(RISKS * 4) / 4
    cohort = make_cohort(risks, risks - 0.5, **SURVIVAL)
    model = wrap_model(predict_value)
    model.card = replace(model.card, task="survival", threshold=float(np.median(risks)))
    verdict = get_verdict(run_audit(model, cohort))
    assert (verdict.verdict, verdict.metric) == ("failed", "high_risk_flip_rate")


@pytest.mark.slow
@pytest.mark.parametrize(("threshold", "expected"), [(None, "passed"), (0.5, "failed")])
def test_format_2_audit_distinguishes_a_stored_threshold(tmp_path, threshold, expected):
    model = wrap_model(predict_value)
    model.card = replace(model.card, task="survival", threshold=threshold)
    run_audit(model, make_cohort(RISKS, RISKS - 0.5, **SURVIVAL)).write_tables(tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    del summary["models"][0]["has_stored_threshold"]
    summary["format_version"], summary["pass"]["kept"] = 2, summary.pop("kept_tables")
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    assert get_verdict(bagshift.analyse(tmp_path)).verdict == expected


@pytest.mark.slow
def test_default_risk_threshold_is_no_criterion_even_after_saving(tmp_path):
    result = run_audit(predict_value, make_cohort(RISKS, RISKS - 0.5, **SURVIVAL))
    result.write_tables(tmp_path)
    assert get_verdict(bagshift.analyse(tmp_path)).passed
    assert get_verdict(bagshift.analyse(tmp_path, threshold=0.0)).verdict == "failed"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("offset", "metric"),
    [
        (-9, ""),
        (-9, ":sensitivity"),
        (9, ":sensitivity"),
        (-9, ":flip_rate"),
        (-9, ":balanced_accuracy"),
        (-0.93, ":sensitivity"),
    ],
)
def test_gate_does_not_pass_without_reference_skill_in_its_metric(offset, metric):
    cohort = make_cohort(RISKS + offset, RISKS + offset, LABELS)
    verdict = get_verdict(run_audit(predict_logits, cohort, {SELECTOR + metric: 0.15}))
    assert (verdict.verdict, "chance" in verdict.reason) == ("inconclusive", True)
    skilful = make_cohort(RISKS, RISKS, LABELS)
    assert get_verdict(run_audit(predict_logits, skilful, {SELECTOR + metric: 0.15})).passed


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["", ":ccc", ":mae", ":absolute_shift"])
def test_gate_does_not_pass_outputs_on_another_scale_than_labels(metric):
    fractions = (RISKS + 1) / 2
    cohort = make_cohort(fractions, fractions[::-1], 100 * fractions, task="regression")
    assert not get_verdict(run_audit(predict_value, cohort, {SELECTOR + metric: 0.9})).passed


def test_gate_fails_lost_correlation_that_a_low_ccc_hides():
    cohort = make_cohort(RISKS + 2, RISKS + 2 + 0.6 * NOISE, RISKS, task="regression")
    verdict = get_verdict(run_audit(predict_value, cohort))
    assert (verdict.verdict, verdict.metric) == ("failed", "pearson")


def test_pooled_c_index_counts_only_pairs_within_a_fold():
    restricted, indices = RISKS + NOISE, np.split(np.arange(240), [60, 140])
    folds = [
        make_cohort(
            RISKS[rows] + 5 * fold,
            restricted[rows] + 5 * fold,
            prefix=f"fold{fold}_",
            **{name: values[rows] for name, values in SURVIVAL.items()},
        )
        for fold, rows in enumerate(indices)
    ]
    result = run_audit([lambda features: predict_value(features) for _ in folds], folds)
    expected = {}
    for selector, risks in (("reference", RISKS), (SELECTOR, restricted)):
        concordant, discordant = sum(
            np.array(concordance_index_censored(*(values[rows] for values in arrays))[1:3])
            for arrays in [(SURVIVAL["events"], SURVIVAL["times"], risks)]
            for rows in indices
        )
        expected[selector] = concordant / (concordant + discordant)
    actual = result.metrics.query("metric == 'c_index'").set_index("selector")["mean"]
    assert actual.to_dict() == pytest.approx(expected, abs=1e-3)
    verdict = get_verdict(result)
    assert verdict.verdict == "failed"
    assert verdict.estimate == pytest.approx(actual[SELECTOR] - actual["reference"])


def test_inconclusive_gate_names_its_worst_metric_with_its_patients():
    labels = (RISKS > 0.85) * 1
    cohort = make_cohort(RISKS - 0.85, np.where(RISKS > 0.99, -1e-4, RISKS - 0.85), labels)
    result = run_audit(predict_logits, cohort, {SELECTOR: 0.15})
    verdict = get_verdict(result)
    assert (verdict.verdict, verdict.metric) == ("inconclusive", "sensitivity")
    assert verdict.patients_needed == max(test.patients_needed or 0 for test in verdict.metrics)
    counts = f"{labels.sum()} of the 240 patients"
    assert counts in verdict.reason
    assert counts in get_headline(result, "Verdict")


@pytest.mark.slow
def test_answer_and_advice_notice_lost_sensitivity_behind_a_constant_auroc():
    cohort = make_cohort(RISKS - 0.93, RISKS - 1, (RISKS > 0.93) * 1)
    result = run_audit(predict_logits, cohort, {})
    assert get_headline(result, "Answer").startswith("Yes.")
    assert "but sensitivity falls 100 pp" in get_headline(result, "Answer")
    assert get_headline(result).startswith("Do not rely on")
    gated = run_audit(predict_logits, cohort, {f"{SELECTOR}:auroc": 0.5})
    assert "That holds only for AUROC" in get_headline(gated)


def compare_models(first_logits, second_logits, labels=LABELS):
    audits = (
        run_audit(predict_logits, make_cohort(logits, logits, labels), {})
        for logits in (first_logits, second_logits)
    )
    return bagshift.compare(*audits, names=("old", "new"))


@pytest.mark.slow
@pytest.mark.parametrize("noise_sd", [0, 0.3], ids=["equal_auroc", "higher_auroc"])
def test_comparison_prefers_no_model_that_lost_sensitivity(noise_sd):
    first, second = RISKS + noise_sd * NOISE + 0.2, RISKS - 0.5
    result = compare_models(first, second)
    loss = recall_score(LABELS, first > 0) - recall_score(LABELS, second > 0)
    advice = get_headline(result)
    assert advice.startswith("Neither is better throughout. Choose by which errors cost more.")
    assert f"old is better in sensitivity by {100 * loss:.0f} pp" in advice
    assert "but old is better in sensitivity" in get_headline(result, "Answer")


@pytest.mark.slow
def test_comparison_prefers_a_model_that_is_better_only_in_its_decisions():
    assert get_headline(compare_models(RISKS - 0.3, RISKS)).startswith("Prefer new.")
    assert get_headline(compare_models(RISKS - 9, RISKS)).startswith("Prefer new.")
    few = compare_models(-RISKS[:8], RISKS[:8], LABELS[:8])
    assert get_headline(few) == "Compare them on more than 8 patients before you choose."


def test_gate_record_of_release_0_1_validates():
    [record] = json.loads((RELEASED / "v0_1_0/audit/summary.json").read_text())["gates"]
    [verdict] = bagshift.load_result(RELEASED / "v0_1_0/audit").metadata.gates
    assert record.items() <= verdict.model_dump().items()
    assert (verdict.bound, verdict.deciding_test.metric) == (record["low"], "auroc")


def test_gate_plan_and_comparison_of_release_0_2_open(tmp_path):
    with tarfile.open(RELEASED / "v0_2_0/files.tar.xz") as archive:
        archive.extractall(tmp_path)
    [record] = json.loads((tmp_path / "files/audit/summary.json").read_text())["gates"]
    without_counts = {"metrics": {"__all__": {"patients"}}}
    assert Verdict.model_validate(record).model_dump(exclude=without_counts) == record

    stored = bagshift.load_result(tmp_path / "files/plan")
    for result in (stored, bagshift.analyse(stored)):
        assert result.tables["plan"]["selector"].equals(stored.tables["plan"]["selector"])
        assert get_headline(result).startswith("Keep all patches for now.")
        [section] = (section for section in result.sections() if section.name == "plan")
        metrics = [row["Metric"] for row in section.blocks[1].rows if row["Family"] == "window"]
        assert metrics == ["AUROC (%)", "Sensitivity (%)"]
    comparison = bagshift.load_result(tmp_path / "files/comparison")
    assert "left out sensitivity and specificity" in get_headline(comparison)
    assert comparison.sections()[0].blocks
