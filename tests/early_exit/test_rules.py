import json
from dataclasses import replace

import factories
import numpy as np
import pandas as pd
import pytest
import torch
from early_exit import borderline
from typer.testing import CliRunner

import bagshift
from bagshift import Bag, Cohort, InputError
from bagshift.cli.app import app
from bagshift.data.provenance import Provenance
from bagshift.data.store import write_bag
from bagshift.models.adapter.wrapper import wrap_model
from bagshift.models.fingerprinting import compute_fingerprint
from bagshift.tasks.regression import Regression

RISK = borderline.RISK


def copy_bag(bag, features=None, coords=True, **keywords):
    features = bag.features if features is None else features
    return Bag(bag.id, features, bag.coords if coords else None, **keywords)


def predict_value(features):
    return 100 * features[:, 0].mean(0, keepdim=True)


CASES = {
    "classes": (lambda: borderline.make_model(classes=3), {}),
    "ensemble": (
        lambda: [borderline.make_model(), borderline.make_model(seed=1)],
        {"ensemble": True},
    ),
    "function": (borderline.make_mean_classifier, {"threshold": 0.8, "positive": "0"}),
    "one output": (
        lambda: borderline.make_mean_classifier(3),
        {"output": 1, "task": "classification"},
    ),
    "cut-off": (lambda: predict_value, {"task": "regression", "threshold": 20}),
    "survival": (lambda: predict_value, {"task": "survival"}),
    "cap": (borderline.make_model, {"cap": 100}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_an_answer_follows_from_the_read_patches_and_is_the_audits(case, tmp_path):
    build, keywords = CASES[case]
    model, new = build(), borderline.make_cohort(4, start=100)
    cohort = borderline.make_cohort(24, classes=3 if case == "classes" else 2)
    rule = bagshift.calibrate(model, cohort, 0.3, draws=3, **keywords)
    assert bagshift.load_rule(rule.save(tmp_path)) == rule
    keywords = keywords | {"threshold": rule.task_settings.get("threshold")}
    name = f"adaptive({tmp_path})"
    audit = bagshift.audit(model, new, name, draws=2, seed=3, bootstrap=0, **keywords).predictions
    audited = audit.query("selector == @name and draw == 1").set_index("slide_id")
    for bag in new:
        answer = bagshift.predict(model, bag, rule=tmp_path, draw=1, seed=3)
        assert [answer.decision, len(answer.rows)] == [
            *audited.loc[bag.id, ["decision", "n_patches"]]
        ]
        features = np.full_like(bag.features, -50)
        features[answer.rows] = bag.features[answer.rows]
        repeated = bagshift.predict(model, copy_bag(bag, features), rule=rule, draw=1, seed=3)
        assert (repeated.decision, repeated.rows.tolist()) == (
            answer.decision,
            answer.rows.tolist(),
        )
    assert audited["n_patches"].min() < 50


def test_the_rows_are_those_of_even_and_the_decision_is_a_plain_call_on_them(model, rule):
    for bag in borderline.make_cohort(8, start=100):
        answer = bagshift.predict(model, bag, rule, draw=2)
        assert (
            answer.rows.tolist() == bagshift.selector(f"even({len(answer.rows)})")(bag, 2).tolist()
        )
        assert answer.decision == factories.predict_probabilities(model, bag, answer.rows).argmax()
        assert bool(answer.scores) == (len(answer.rows) == len(bag))


def test_without_a_rule_everything_is_read(model):
    answer = bagshift.predict(model, bag := borderline.make_bag(1))
    assert len(answer.rows) == len(bag)
    assert [*answer.scores.values()] == pytest.approx(
        factories.predict_probabilities(model, bag, answer.rows)
    )
    number = bagshift.predict(predict_value, bag, task="regression")
    assert number.decision is None
    assert number.scores["value"] == pytest.approx(100 * bag.features[:, 0].mean(), rel=1e-4)


def test_too_few_patients_are_counted_and_nothing_is_ruled_out(model, cohort, caplog):
    """Six slides each, and a renamed copy of a slide joins two patients."""
    bags = [*cohort, Bag("copy", cohort["s0000"].features, cohort["s0000"].coords)]
    patients = [*(f"p{index // 6}" for index in range(60)), "another"]
    rule = bagshift.calibrate(model, Cohort.of(bags, patients=patients), 0.02, draws=1)
    assert max(rule.patients) == 10
    assert "needs 49" in str(rule)
    assert "needs 49" in caplog.text
    assert len(bagshift.predict(model, bag := borderline.make_bag(100), rule).rows) == len(bag)


def test_unknown_patients_are_asked_for(model, cohort):
    unnamed = Cohort.of(list(cohort)[:12])
    with pytest.raises(InputError, match="patient_column='slide_id' if each slide"):
        bagshift.calibrate(model, unnamed, RISK)
    with pytest.raises(InputError, match=r"patient_column=.*'donor'"):
        bagshift.calibrate(model, replace(unnamed, patient_candidates=("donor",)), RISK)


def test_labels_of_unknown_order_are_not_needed_unless_a_threshold_speaks_of_one(model, cohort):
    named = borderline.to_cohort(list(cohort)[:12], ["LUAD", "LSCC"] * 6)
    assert bagshift.calibrate(model, named, RISK, draws=1).decisions == ("0", "1")
    with pytest.raises(InputError, match="classes="):
        bagshift.calibrate(model, named, RISK, threshold=0.3)


def test_training_slides_are_refused(cohort):
    model, subset = borderline.make_model(), cohort.subset(cohort.ids[:4])
    marked = replace(subset, table=subset.table.assign(split=["train", "val", "val", "test"]))
    with pytest.raises(InputError, match="marks 1 slide as training"):
        bagshift.calibrate(model, marked, RISK)
    model.card = replace(
        model.card,
        provenance=Provenance.from_training(subset, borderline.make_cohort(1, start=900)),
    )
    renamed = borderline.to_cohort([Bag("other", subset["s0001"].features, subset["s0001"].coords)])
    for slides in (subset, renamed):
        with pytest.raises(InputError, match="was trained on"):
            bagshift.calibrate(model, slides, RISK)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"risk": 2}, "2% is 0.02"),
        ({"risk": 0}, "above 0"),
        ({"risk": float("nan")}, "above 0"),
        ({"select": "mean(window(8), 2)"}, "not one fixed view"),
        ({"model": [predict_value, predict_value]}, "ensemble=True"),
        ({"model": predict_value, "task": "regression"}, "threshold="),
    ],
)
def test_a_request_without_a_rule_is_refused(model, cohort, keywords, message):
    with pytest.raises(InputError, match=message):
        bagshift.calibrate(**{"model": model, "cohort": cohort, "risk": RISK} | keywords)


def test_a_mismatch_is_refused(model, rule):
    bag = borderline.make_bag(100)
    for message, keywords in {
        "other weights": {"model": borderline.make_model(seed=1)},
        "another threshold": {"threshold": 0.3},
        "calibrated for the task": {"task": "survival"},
        "9 features": {"bag": copy_bag(bag, np.ones((len(bag), 9)))},
        "no coordinates": {"bag": copy_bag(bag, coords=False)},
        "one bag for each slide": {"bag": Bag.joined("p", [bag, borderline.make_bag(101)])},
        "fixed view": {"selected": True},
    }.items():
        with pytest.raises(InputError, match=message):
            bagshift.predict(**{"model": model, "bag": bag, "rule": rule} | keywords)
    assert bagshift.predict(model, bag, rule, threshold=0.5).decision is not None


def test_a_function_is_known_by_its_outputs_and_so_is_a_wrapper_of_known_weights(cohort):
    layer, subset = torch.nn.Linear(factories.FEATURE_DIM, 2), cohort.subset(cohort.ids[:4])

    class Scaled(torch.nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.layer, self.factor = layer, factor

        def forward(self, features):
            return self.factor * self.layer(features).mean(0)

    for build, other in (
        (lambda x: borderline.make_mean_classifier(shift=x - 9), 9.1),
        (Scaled, 18),
    ):
        rule = bagshift.calibrate(build(9), subset, RISK, draws=1)
        assert bagshift.predict(build(9), subset["s0000"], rule).decision is not None
        with pytest.raises(InputError, match="other outputs"):
            bagshift.predict(build(other), subset["s0000"], rule)


def test_a_rule_is_tied_to_the_recorded_encoder_and_tiling(model, cohort):
    record, bags = {"encoder": "uni_v1", "patch_px": 256}, list(cohort)[:4]
    recorded = [copy_bag(bag, extraction=record) for bag in bags]
    rule = bagshift.calibrate(model, borderline.to_cohort(recorded), RISK)
    assert bagshift.predict(model, recorded[0], rule).decision is not None
    other = copy_bag(bags[0], extraction=record | {"patch_px": 512})
    with pytest.raises(InputError, match="patch_px=512, not 256"):
        bagshift.predict(model, other, rule)
    with pytest.raises(InputError, match="another encoder or tiling"):
        bagshift.calibrate(model, borderline.to_cohort([other, *recorded[1:]]), RISK)


def test_a_rule_without_coordinates_shuffles_also_where_there_are_some(model, cohort):
    rule = bagshift.calibrate(
        model, borderline.to_cohort(copy_bag(b, coords=False) for b in cohort), RISK
    )
    bag = borderline.make_bag(100)
    first, second = (
        bagshift.predict(model, b, rule).rows for b in (bag, copy_bag(bag, coords=False))
    )
    assert first.tolist() == second.tolist()


def test_the_file_is_versioned_and_replaces_only_a_rule(rule, tmp_path):
    path = rule.save(tmp_path) / "rule.json"
    content = json.loads(path.read_text())
    for message, text in {
        "Upgrade": json.dumps(content | {"format": 99}),
        "damaged": json.dumps(content | {"limits": [1]}),
        "Cannot read": path.read_text()[:50],
        "not a stopping rule": "{}",
    }.items():
        path.write_text(text)
        with pytest.raises(InputError, match=message):
            bagshift.load_rule(tmp_path)
    with pytest.raises(InputError, match="not a stopping rule"):
        rule.save(tmp_path)
    assert path.read_text() == "{}"


@pytest.fixture(scope="module")
def core_rule():
    return bagshift.calibrate(
        borderline.make_mean_classifier(),
        borderline.make_cohort(150),
        0.1,
        select="core(0.6)",
        draws=4,
    )


@pytest.mark.slow
def test_a_core_is_answered_or_is_too_little_tissue(core_rule):
    model, answers = borderline.make_mean_classifier(), []
    for bag in borderline.make_cohort(30, start=200):
        answers.append(answer := bagshift.predict(model, bag, core_rule))
        assert answer.rows.tolist() == bagshift.selector("core(0.6)")(bag).tolist()
        view_answer = bagshift.predict(model, bag.take(answer.rows), core_rule)
        assert (view_answer.decision, len(view_answer.rows)) == (answer.decision, len(answer.rows))
    assert {answer.name for answer in answers} == {"0", "1", "too little tissue"}
    assert all(
        (answer.decision is None) == (answer.name == "too little tissue") for answer in answers
    )
    assert "of those answers differed" in str(core_rule)
    single_patch = Bag("speck", 50 * np.eye(1, factories.FEATURE_DIM), [[0, 0]], mpp=0.5)
    assert bagshift.predict(model, single_patch, core_rule).decision is None


def test_a_view_of_your_own_function_is_given_to_predict_ready_made(cohort):
    model, bag = borderline.make_mean_classifier(), borderline.make_bag(101)
    rule = bagshift.calibrate(model, cohort, 0.2, select=lambda bag: np.arange(100), draws=1)
    with pytest.raises(InputError, match="selected=True"):
        bagshift.predict(model, bag, rule)
    answer = bagshift.predict(model, bag.take(np.arange(100)), rule, selected=True)
    assert answer.decision == bag.features[:100, :2].mean(0).argmax()


def test_a_rule_that_can_never_answer_says_so(model, cohort):
    rule = bagshift.calibrate(model, cohort, 0.05, select="window(2)")
    assert 'always says "too little tissue"' in str(rule)
    assert bagshift.predict(model, borderline.make_bag(100), rule).decision is None


@pytest.mark.slow
def test_the_audit_counts_by_patient_what_predict_answers(model, rule, tmp_path):
    bags = [borderline.make_bag(number) for number in range(100, 124)]
    slides = Cohort.of(bags, [0, 1] * 12, [f"p{min(index, 15)}" for index in range(24)])
    slides = replace(slides, table=slides.table.assign(size=["micro", "macro", "macro"] * 8))
    name = f"adaptive({rule.save(tmp_path / 'rule')})"
    result = bagshift.audit(model, slides, name, draws=3, bootstrap=50, stage="size", by="size")
    rows = pd.DataFrame(
        {"slide_id": bag.id, "whole": str(whole), "read": len(answer.rows), "all": len(bag)}
        | {"differs": answer.decision != whole}
        for bag in bags
        for whole in [bagshift.predict(model, bag).decision]
        for answer in (bagshift.predict(model, bag, rule, draw=draw) for draw in range(3))
    ).merge(slides.table)
    [saving] = result.tables["stopping"].itertuples()
    assert saving.low < saving.saving == pytest.approx(rows["all"].sum() / rows["read"].sum())
    assert rows["differs"].any()
    for row in result.tables["stopping_disagreement"].itertuples():
        group = rows[(rows["whole"] == row.decision) & rows["size"].str.startswith(row.stage)]
        assert row.rate == pytest.approx(group.groupby("patient_id")["differs"].mean().mean())
        assert row.low <= row.rate < row.high
    by_stage = result.tables["stopping_disagreement"].query("stage != ''")
    breakdown = result.tables["stopping_breakdown"].rename(columns={"value": "stage"})
    columns = ["stage", "decision", "patients", "rate", "low", "high"]
    assert breakdown[columns].to_numpy().tolist() == by_stage[columns].to_numpy().tolist()
    [point] = result.tables["stopping_curve"].query("risk == @RISK").itertuples()
    worst = result.tables["stopping_disagreement"].query("stage == ''")["rate"].max()
    assert (point.saving, point.highest_rate) == pytest.approx((saving.saving, worst))
    sizes = result.predictions.groupby("selector")["n_patches"].sum()
    assert sizes[name] == sizes[f"matched({name})"]

    result.save(tmp_path / "audit")
    page = (tmp_path / "audit/report.html").read_text(encoding="utf-8")
    assert "Saving against risk" in page
    assert "The disagreement rate in each group" in page
    assert "AUROC (%) †" in page
    (tmp_path / "rule/rule.json").unlink()
    repeated = bagshift.analyse(tmp_path / "audit")
    pd.testing.assert_frame_equal(repeated.tables["stopping"], result.tables["stopping"])
    with pytest.raises(InputError, match="own threshold"):
        bagshift.analyse(tmp_path / "audit", threshold=0.3)


def test_the_audit_of_a_fixed_view_reports_the_error_among_answers(core_rule, tmp_path):
    model, slides = borderline.make_mean_classifier(), borderline.make_cohort(12, start=145)
    name = f"adaptive({core_rule.save(tmp_path)})"
    result = bagshift.audit(model, slides, name, draws=2, bootstrap=0)
    pairs = [
        (bagshift.predict(model, bag, core_rule, draw=draw).decision, whole)
        for bag in slides
        for whole in [bagshift.predict(model, bag).decision]
        for draw in range(2)
    ]
    wrong = [decision != whole for decision, whole in pairs if decision is not None]
    rates = result.tables["stopping_disagreement"].set_index("measure")["rate"]
    assert rates["answered"] == pytest.approx(len(wrong) / len(pairs))
    assert rates["differs among answers"] == pytest.approx(np.mean(wrong))
    assert "calibrated on 5 slides of this audit" in " ".join(result.summary["notes"])
    assert "of its answers differed" in " ".join(repr(result).split())


def test_an_audit_refuses_a_rule_for_something_else(model, rule, tmp_path):
    name, slides = f"adaptive({rule.save(tmp_path)})", borderline.make_cohort(2, start=100)
    for message, keywords in {
        "other weights": {"model": [model, borderline.make_model(seed=1)]},
        "another threshold": {"threshold": 0.3},
        "another cap": {"cap": 50},
        "Cannot read a stopping rule": {"selectors": "adaptive(nowhere)"},
    }.items():
        with pytest.raises(InputError, match=message):
            bagshift.audit(**{"model": model, "cohort": slides, "selectors": name} | keywords)
    with pytest.raises(InputError, match="only an audit"):
        bagshift.selector(name)(borderline.make_bag(0))


def test_no_gate_passes_on_a_rules_calibration_patients(model, cohort, tmp_path):
    labels, patients = (
        [index % 2 for index in range(len(cohort))],
        [f"p{slide_id}" for slide_id in cohort.ids],
    )
    bagshift.calibrate(model, Cohort.of(cohort, patients=patients), risk=RISK).save(tmp_path)
    others = Cohort.of([copy_bag(bag, bag.features + 0.01) for bag in cohort], labels, patients)
    gates = {f"adaptive({tmp_path})": 0.9}
    result = bagshift.audit(
        model, others, [], draws=1, bootstrap=100, max_drop=gates, held_out=True
    )
    assert (
        "calibrated on 60 of the slides, or their patients" in result.summary["gates"][0]["reason"]
    )


def test_functions_that_small_probes_cannot_tell_apart():
    def classify_top_patches(features, sign=1):
        return sign * torch.stack([torch.tensor(0.0), 9 * features[:, 0].topk(50).values.mean()])

    def classify_some_sizes(features):
        return classify_top_patches(features) if 50 <= len(features) != 600 else None

    identity = compute_fingerprint(wrap_model(classify_top_patches), factories.FEATURE_DIM)
    assert identity != compute_fingerprint(
        wrap_model(lambda x: classify_top_patches(x, -1)), factories.FEATURE_DIM
    ).model_copy(update={"name": identity.name})
    assert not compute_fingerprint(wrap_model(classify_some_sizes), factories.FEATURE_DIM).probe[-1]


def test_a_rule_is_refused_for_another_meaning_of_the_same_outputs(cohort):
    def predict_probability(features):
        return (5 * features[:, 0].mean()).sigmoid()

    rule = bagshift.calibrate(
        wrap_model(predict_probability, probabilities=True), cohort, risk=RISK
    )
    with pytest.raises(InputError, match="other outputs"):
        bagshift.predict(
            wrap_model(predict_probability, probabilities=False), cohort[cohort.ids[0]], rule=rule
        )
    with pytest.raises(InputError, match="calibrated for the task binary"):
        rule.check_task(Regression(threshold=0.5))


@pytest.mark.parametrize(
    ("patch_count", "scale", "reason"),
    [
        (400, 1, "patch count 400"),
        (70, 1, "patch count 70"),
        (150, 5, "feature scale"),
        (150, 0.2, "feature scale"),
    ],
)
def test_bag_far_outside_calibration_range_is_read_in_full(
    model, rule, tmp_path, patch_count, scale, reason
):
    bag = borderline.make_bag(110, patch_count=patch_count)
    bag = copy_bag(bag, scale * (bag.features + np.eye(factories.FEATURE_DIM)[0]))
    unchecked = bagshift.predict(model, bag, rule.model_copy(update={"input_range": None}))
    answer = bagshift.predict(model, bag, rule)
    assert len(unchecked.rows) < len(bag) == len(answer.rows)
    assert answer.out_of_range.startswith(reason)
    assert answer.decision == factories.predict_probabilities(model, bag, slice(None)).argmax()
    name = f"adaptive({rule.save(tmp_path)})"
    tables = bagshift.audit(model, Cohort.of([bag]), name, draws=2, bootstrap=0).tables
    assert tables["stopping"]["saving"].tolist() == [1]
    assert set(tables["stopping_curve"]["saving"]) == {1}


def test_fixed_view_abstains_outside_calibration_range(core_rule):
    model, bag = borderline.make_mean_classifier(), borderline.make_bag(200)
    answer = bagshift.predict(model, copy_bag(bag, 9 * bag.features + 9, mpp=0.5), core_rule)
    assert (answer.decision, answer.name) == (None, "unlike the calibration slides")


@pytest.mark.slow
@pytest.mark.parametrize("expression", ["adaptive({})", "union(adaptive({}), 2)"])
def test_gate_on_rule_needs_new_slides_and_the_provenance_file(model, rule, tmp_path, expression):
    gates = {expression.format(rule.save(tmp_path)): 0.9}

    def get_gate_reason(start):
        cohort = borderline.to_cohort(borderline.make_cohort(60, start), [0, 1] * 30)
        result = bagshift.audit(
            model, cohort, [], draws=1, bootstrap=100, max_drop=gates, held_out=True
        )
        return result.metadata.gates[0].reason

    assert get_gate_reason(100) == ""
    assert "calibrated on 10 of the slides" in get_gate_reason(50)
    [sidecar] = tmp_path.glob("*.provenance.json")
    assert not any(
        entry in (tmp_path / "rule.json").read_text() for entry in rule.provenance.hashes
    )
    sidecar.unlink()
    assert sidecar.name in get_gate_reason(100)
    assert bagshift.predict(model, borderline.make_bag(100), tmp_path).decision is not None


def test_rule_replaces_only_a_rule_of_the_same_model(model, cohort, rule, tmp_path):
    rule.save(tmp_path)
    with pytest.raises(InputError, match="rule of another model"):
        bagshift.calibrate(borderline.make_model(seed=1), cohort, RISK, draws=1).save(tmp_path)
    assert bagshift.load_rule(tmp_path) == rule
    bagshift.calibrate(model, cohort, 0.3, draws=1).save(tmp_path)
    assert bagshift.load_rule(tmp_path).risk == 0.3


def test_audit_and_calibration_use_the_checkpoints_cap(cohort):
    model = borderline.make_model()
    model.card = replace(model.card, training={"cap": 100})
    assert bagshift.calibrate(model, cohort, RISK, draws=1).cap == 100
    for cap, expected in ((None, 100), (120, 120)):
        result = bagshift.audit(model, cohort, [], bootstrap=0, cap=cap)
        assert set(result.tables["slides"]["n_reference"]) == {expected}


def test_audit_takes_its_class_names_from_the_rule(model, cohort, tmp_path):
    bagshift.calibrate(model, replace(cohort, classes=("LUAD", "LSCC")), RISK, draws=1).save(
        tmp_path
    )
    slides = borderline.to_cohort(borderline.make_cohort(6, start=100), ["LUAD", "LSCC"] * 3)
    actual, expected = (
        bagshift.audit(model, audited, f"adaptive({tmp_path})", draws=1, bootstrap=0)
        for audited in (slides, replace(slides, classes=("LUAD", "LSCC")))
    )
    assert actual.tables["stopping_disagreement"]["decision"].tolist() == ["LUAD", "LSCC"]
    pd.testing.assert_frame_equal(actual.metrics, expected.metrics)


@pytest.mark.slow
def test_registered_rule_is_loaded_by_its_models_uri(model, rule, tmp_path, monkeypatch):
    pytest.importorskip("mlflow")
    from bagshift.tracking.audits import publish_audit

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    slides = borderline.make_cohort(3, start=100)
    result = bagshift.audit(model, slides, f"adaptive({rule.save('rule')})", draws=1, bootstrap=0)
    result.save("audit")
    publish_audit(result, tmp_path / "audit", [model], "m")
    for bag in slides:
        write_bag(tmp_path / f"f/{bag.id}.h5", bag)
    line = "predict --model models:/m@audited --rule models:/m@audited --features f --out answers"
    assert CliRunner().invoke(app, line.split(), catch_exceptions=False).exit_code == 0
    assert bagshift.load_rule("models:/m@audited").limits == rule.limits
    assert pd.read_csv("answers/answers.csv")["patches_read"].tolist() == [
        len(bagshift.predict(model, bag, rule).rows) for bag in slides
    ]
