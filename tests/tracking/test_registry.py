"""Logging and registering an audit of a checkpoint: versions, aliases and stored files."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import factories
import pytest
from study import studies
from tracking.helpers import (
    CHECKPOINT,
    get_aliases,
    get_audited_version,
    register_model,
    run_audit_command,
    run_usage_example,
)

import bagshift
from bagshift.core.errors import GateError
from bagshift.data.provenance import Provenance
from bagshift.models.base import ModelMetadata
from bagshift.tracking.audits import publish_audit
from bagshift.tracking.registration import SERVING_TAG
from bagshift.tracking.registry import download_rule
from bagshift.tracking.store import connect


def read_window_predictions():
    predictions = bagshift.load_result("out").predictions
    return predictions.query("selector == 'window(8)'")["prob_1"].tolist()


@pytest.fixture
def publish_verdicts(directory):
    """A function that registers a model with gates of these verdicts, and returns the aliases."""
    result = bagshift.audit(factories.make_model(), factories.make_cohort(4), [], bootstrap=0)
    result.save("out")

    def publish(model, *verdicts, simulated=False):
        gate = {"selector": "window(8)", "metric": "auroc", "tolerance": 0.1}
        gate |= {"estimate": 0, "low": 0, "high": 0, "bound": 0, "metrics": []}
        gates = [gate | {"verdict": verdict} for verdict in verdicts]
        metadata = result.metadata.with_entries(gates=gates, simulated=simulated)
        publish_audit(replace(result, metadata=metadata), Path("out"), [model], "m")
        return get_aliases()

    return publish


@pytest.mark.slow
def test_same_audit_is_logged_once(directory):
    run_audit_command("--mlflow")
    run_audit_command("--mlflow")
    runs, version_count = studies.summarize_mlflow(directory)
    assert (len(runs), version_count) == (1, 0)
    run_audit_command("--mlflow", "--seed", "1")
    assert len(studies.summarize_mlflow(directory)[0]) == 2


@pytest.mark.slow
def test_foreign_checkpoint_is_registered_once_and_audits_the_same_from_the_registry():
    with pytest.raises(GateError):
        run_audit_command("--register", "clam", "--max-drop", "window(999)=0.5")
    with pytest.raises(bagshift.InputError, match="approved"):
        bagshift.load_model("models:/clam@approved")
    expected = read_window_predictions()
    options = ["--register", "clam", "--max-drop", "window(8)=0.99"]
    output = run_audit_command(*options, model="models:/clam@audited")
    assert "Version 1 of clam is @audited and @approved" in output
    assert read_window_predictions() == expected


@pytest.mark.slow
def test_same_weights_with_other_class_names_are_another_version():
    run_audit_command("--register", "clam", "--classes", "0,1")
    run_audit_command("--register", "clam", "--classes", "1,0")
    assert bagshift.load_model("models:/clam/1").card.classes == ("0", "1")
    assert bagshift.load_model("models:/clam@audited").card.classes == ("1", "0")


@pytest.mark.slow
def test_registered_model_records_the_slides_that_chose_its_threshold(directory):
    studies.write_cohort(directory, roles=["val"] * 8 + ["test"] * 24)
    run_audit_command("--register", "clam", "--threshold", "youden")
    provenance = bagshift.load_model("models:/clam@audited").card.provenance
    assert provenance.match_ids("validation", "slide_id", ["s07", "s08"]) == ["s07"]


@pytest.mark.slow
def test_failed_gate_revokes_approval_of_that_version_alone(publish_verdicts):
    first, second = factories.make_model(), factories.make_model(seed=1)
    assert publish_verdicts(first, "inconclusive") == {"audited": 1}
    assert publish_verdicts(first, "passed") == {"audited": 1, "approved": 1}
    assert publish_verdicts(second, "failed") == {"audited": 2, "approved": 1}
    assert publish_verdicts(first, "inconclusive") == {"audited": 1, "approved": 1}
    assert get_audited_version().tags["gates"] == "inconclusive"
    assert publish_verdicts(first) == {"audited": 1, "approved": 1}
    assert publish_verdicts(first, "passed", "failed") == {"audited": 1}
    assert publish_verdicts(first, "inconclusive") == {"audited": 1}


@pytest.mark.slow
def test_simulated_audit_never_displaces_one_on_real_data(publish_verdicts):
    first, second = factories.make_model(), factories.make_model(seed=1)
    assert publish_verdicts(second, "passed", simulated=True) == {"audited": 1, "approved": 1}
    assert publish_verdicts(first, "passed") == {"audited": 2, "approved": 2}
    for model in (first, second):
        assert publish_verdicts(model, "passed", simulated=True) == {"audited": 2, "approved": 2}
    assert first.card.classes is None
    with connect() as client:
        client.set_registered_model_alias("m", "approved", "1")
    assert publish_verdicts(second, "inconclusive") == {"audited": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("output_count", "task", "expected_version"),
    [(4, "survival", 2), (1, "survival", 1), (2, None, 1)],
)
def test_version_from_0_2_0_is_replaced_only_if_it_served_wrongly(
    output_count, task, expected_version, directory
):
    model = factories.make_model(classes=output_count)
    model.card = ModelMetadata(task=task)
    cohort = bagshift.Cohort.of([factories.make_grid_bag(name) for name in "ab"])
    register_model(model, directory / "out", cohort)
    rule_directory = Path.from_uri(get_audited_version().source) / "rule"
    rule_directory.mkdir()
    (rule_directory / "rule.json").write_text("{}")
    with connect() as client:
        client.delete_model_version_tag("m", "1", SERVING_TAG)  # As 0.2.0 registered it.
        client.set_registered_model_alias("m", "approved", "1")
    for _ in range(2):
        register_model(model, directory / "out", cohort)
        assert get_aliases() == {"audited": expected_version, "approved": expected_version}
    assert studies.summarize_mlflow(directory)[1] == expected_version
    assert (Path.from_uri(get_audited_version().source) / "rule/rule.json").exists()


def register_with_rule(model, risk, max_drop, **keywords):
    """Calibrate `model`, and register its audit with that rule. Return the rule and messages."""
    cohort = factories.make_cohort(64)
    calibration, test = cohort.subset(cohort.ids[:24]), cohort.subset(cohort.ids[24:])
    rule = bagshift.calibrate(model, calibration, risk=risk, draws=2, **keywords)
    rule.save("rule")
    keywords |= {"draws": 2, "bootstrap": 100, "held_out": True, "max_drop": max_drop}
    result = bagshift.audit(model, test, ["adaptive(rule)"], **keywords)
    result.save("out")
    return rule, " ".join(publish_audit(result, Path("out"), [model], "m"))


@pytest.mark.slow
def test_each_stopping_rule_is_a_version_that_only_its_own_gate_approves(tmp_path):
    model = bagshift.load_model(CHECKPOINT)
    first_rule, messages = register_with_rule(model, 0.3, {"window(8)": 0.99})
    assert "set a gate on adaptive(rule)" in messages
    assert get_aliases() == {"audited": 1}
    register_with_rule(model, 0.3, {"adaptive(rule)": 0.99})
    assert get_aliases() == {"audited": 1, "approved": 1}
    second_rule, _ = register_with_rule(model, 0.2, {})
    assert get_aliases() == {"audited": 2, "approved": 1}
    for alias, expected in (("approved", first_rule), ("audited", second_rule)):
        assert bagshift.load_rule(download_rule(f"models:/m@{alias}", tmp_path / alias)) == expected

    _, messages = register_with_rule(model, 0.2, {"window(1)": 0.001})
    assert "Version 1 has the same weights, so it is no longer @approved" in messages
    assert get_aliases() == {"audited": 2}


@pytest.mark.slow
def test_approval_neither_loses_a_gated_rule_nor_gains_an_ungated_one(tmp_path):
    model = bagshift.load_model(CHECKPOINT)
    register_with_rule(model, 0.3, {"adaptive(rule)": 0.99})
    gate = {"max_drop": {"window(8)": 0.99}, "held_out": True, "draws": 2, "bootstrap": 100}
    result = bagshift.audit(model, factories.make_cohort(40), [], **gate)
    result.save("plain")
    publish_audit(result, Path("plain"), [model], "m")
    assert get_aliases() == {"audited": 2, "approved": 1}
    with connect() as client:  # As 0.2.0 stored a rule.
        client.delete_model_version_tag("m", "1", "rule_hash")
    with pytest.raises(bagshift.InputError, match="does not cover the stopping rule"):
        download_rule("models:/m@approved", tmp_path / "approved")
    assert download_rule("models:/m/1", tmp_path / "numbered").is_dir()


@pytest.mark.slow
def test_registered_rule_accepts_the_registered_model_with_its_threshold(tmp_path):
    model, bag = bagshift.load_model(CHECKPOINT), factories.make_focal_bag("new", 1, 99)
    rule, _ = register_with_rule(model, 0.3, {}, threshold=0.4)
    stored_rule = bagshift.load_rule(download_rule("models:/m@audited", tmp_path / "first"))
    actual = bagshift.predict(bagshift.load_model("models:/m@audited"), bag, rule=stored_rule)
    assert str(actual) == str(bagshift.predict(model, bag, rule=rule))

    path = Path.from_uri(get_audited_version().source) / "rule/rule.json"
    path.write_text(path.read_text().replace('"risk": 0.3', '"risk": 0.01'))
    with pytest.raises(bagshift.InputError, match="not the one that was audited"):
        download_rule("models:/m@audited", tmp_path / "second")


@pytest.mark.slow
def test_version_without_a_rule_has_none_to_download(directory):
    register_model(factories.make_model(), directory / "out")
    with pytest.raises(bagshift.InputError, match="version 1, which has no stopping rule"):
        download_rule("models:/m@audited", directory / "downloaded")


@pytest.mark.slow
def test_registry_keeps_the_provenance_sidecar(directory):
    model, cohort = factories.make_model(), factories.make_cohort(12)
    train, validation, test = (cohort.subset(cohort.ids[at : at + 4]) for at in (0, 4, 8))
    model.card = replace(model.card, provenance=Provenance.from_training(train, validation))
    register_model(model, directory / "out", test)
    assert bagshift.load_model("models:/m@audited").card.provenance == model.card.provenance


@pytest.mark.slow
def test_stored_model_holds_no_pickle_path_or_secret(directory, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not-for-" + "the-registry")
    original_path = list(sys.path)
    run_audit_command("--register", "clam")
    assert sys.path == original_path
    files = studies.read_files(next(directory.glob("mlruns/artifacts/**/models/*")))
    assert not [name for name in files if name.endswith((".pkl", ".pt", ".pth", ".pyc"))]
    paths = str(Path(bagshift.__file__).parent), str(directory), "uri: /"
    for text in (os.environ["OPENAI_API_KEY"], "OPENAI_API_KEY", *paths):
        assert not [name for name, content in files.items() if text.encode() in content]


@pytest.mark.slow
def test_usage_example_predicts_from_any_directory_after_a_move(directory, tmp_path, monkeypatch):
    run_audit_command("--register", "clam")
    monkeypatch.chdir(directory.rename(tmp_path / "moved"))
    output = run_usage_example(get_audited_version("clam").description, tmp_path / "elsewhere")
    assert sum(map(float, output.strip("[]").split())) == pytest.approx(1, abs=1e-6)
    assert not list((tmp_path / "elsewhere").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--register", "a b"], "letters, digits"),
        (["--register", "a", "--model", CHECKPOINT], "takes one .*model"),
        (["--model", "models:/nobody@audited"], "nobody"),
        (["--model", "models:/nobody"], "Spell"),
    ],
)
def test_invalid_option_is_rejected_before_the_audit(options, message):
    with pytest.raises(bagshift.InputError, match=message):
        run_audit_command(*options)
    assert not Path("out/summary.json").exists()
