"""What a study logs to MLflow: its history, its registered model, and recovery from failures."""

import math
import re
import resource
import shutil
import socket
import subprocess
import sys
import traceback
from contextlib import chdir, contextmanager

import factories
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from study import studies
from study.studies import edit_params, read_files, run_stages, summarize_mlflow
from tracking.helpers import get_aliases, get_audited_version

import bagshift
from bagshift.core.atomic_io import read_json
from bagshift.core.errors import GateError
from bagshift.models.checkpoint import hash_weights, save_model
from bagshift.study import layout
from bagshift.study.evaluation import Evaluation
from bagshift.tracking.runs import DESCRIPTION_TAG, PARENT_TAG
from bagshift.tracking.store import connect
from bagshift.tracking.study_runs import COMMIT_TAG, DIRTY_TAG
from bagshift.training.module import MILLightningModule

pytestmark = pytest.mark.usefixtures("no_pages")


@contextmanager
def connect_in(directory):
    with chdir(directory), connect() as client:
        yield client


def find_runs(directory, kind):
    """Return the runs of this kind, the oldest first."""
    with connect_in(directory) as client:
        experiment_id = client.get_experiment_by_name("tiny").experiment_id
        return client.search_runs([experiment_id], f"tags.kind = '{kind}'")[::-1]


def read_aliases(directory):
    with chdir(directory):
        return get_aliases("tiny")


def read_candidate(directory):
    models = read_json(directory / "results/audit/summary.json")["models"]
    return next(model for model in models if model["candidate"])


def hash_registered_weights(directory):
    with chdir(directory):
        return hash_weights(bagshift.load_model("models:/tiny@audited"))


def commit_all(directory):
    git = ["git", "-C", directory, "-c", "user.name=t", "-c", "user.email=t@t.invalid"]
    subprocess.run([*git, "add", "."], check=True)
    subprocess.run([*git, "commit", "-qm", "Change the study"], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


def test_each_checkpoint_is_a_run_under_its_study_run(finished):
    [study_run], training_runs = find_runs(finished, "study"), find_runs(finished, "training")
    names = ("architecture", "objective", "alpha", "seed")
    assert sorted(tuple(run.data.params[name] for name in names) for run in training_runs) == [
        ("attention", "matched", alpha, seed) for alpha in ("0.5", "2.0") for seed in "12"
    ]
    scores = pd.read_csv(finished / "results/audit/configuration_seeds.csv")
    scores = scores.set_index(["configuration", "model", "selector", "metric"])["value"]
    choice = read_json(finished / layout.SELECTION)[""]
    assert choice["configuration"] in study_run.data.tags[DESCRIPTION_TAG]
    title = f"#1 no gate · α={choice['alpha']:g} matched, seed {choice['seed']}"
    assert study_run.info.run_name == title
    for training_run in training_runs:
        tags, params, info = training_run.data.tags, training_run.data.params, training_run.info
        assert tags[PARENT_TAG] == study_run.info.run_id
        assert tags["data_fingerprint"] == study_run.data.tags["data_fingerprint"]
        assert len(tags[COMMIT_TAG]) >= 40
        alpha, seed = float(params["alpha"]), f"seed {params['seed']}"
        expected = scores[f"attention matched α={alpha:g}", seed, "window(8)", "auroc"]
        mark = "★ " * (alpha == choice["alpha"])
        assert info.run_name == f"{mark}α={alpha:g} window {expected:.3f} (test), {seed}, matched"
        assert info.end_time > info.start_time
        assert training_run.data.metrics["test_auroc/window_8"] == pytest.approx(expected)
    with connect_in(finished) as client:
        curve = client.get_metric_history(training_runs[0].info.run_id, "train_loss")
    assert [point.step for point in curve] == [1, 2]


def test_evaluation_run_holds_the_report_and_the_version_links_to_it(finished):
    [audit_run], candidate = find_runs(finished, "audit"), read_candidate(finished)
    contrasts = pd.read_csv(finished / "results/audit/contrasts.csv")
    contrasts = contrasts.set_index(["selector", "baseline", "metric"]).sort_index()
    low = contrasts.loc[("window(8)", "reference", "auroc"), "low"]
    assert audit_run.data.metrics["test_auroc_change/window_8_low"] == pytest.approx(low)
    with connect_in(finished) as client:
        artifacts = client.list_artifacts(audit_run.info.run_id)
        version = client.get_model_version_by_alias("tiny", "audited")
        source_run = client.get_run(version.run_id)
    assert "report.html" in [artifact.path for artifact in artifacts]
    assert len(audit_run.data.metrics) < 30
    assert audit_run.info.run_id in version.description
    assert source_run.data.tags["weights_hash"] == version.tags["weights_hash"]
    seeds = pd.read_csv(finished / "results/audit/seeds.csv").set_index("model")
    seeds = seeds.query("selector == 'window(8)' and metric == 'auroc' and baseline == 'reference'")
    row = seeds.loc[candidate["name"]]
    assert f"{row['estimate']:+.3f} [{row['low']:+.3f}, {row['high']:+.3f}]" in version.description
    assert version.tags["weights_hash"] == candidate["weights_hash"]


def compute_aurocs(directory):
    """Return the AUROC by model and selector, as the mean over draws."""
    predictions = bagshift.load_result(directory / "results/audit").predictions
    by_draw = predictions.groupby(["model", "selector", "draw"]).apply(
        lambda rows: roc_auc_score(rows["label"], rows["prob_1"])
    )
    return by_draw.groupby(["model", "selector"]).mean()


def test_evaluation_run_distinguishes_the_candidate_from_the_mean_of_seeds(finished):
    [audit_run], aurocs = find_runs(finished, "audit"), compute_aurocs(finished)[:, "window(8)"]
    candidate_auroc, metrics = aurocs[read_candidate(finished)["name"]], audit_run.data.metrics
    assert candidate_auroc != pytest.approx(aurocs.mean())
    assert metrics["candidate_auroc/window_8"] == pytest.approx(candidate_auroc)
    assert metrics["test_auroc/window_8"] == pytest.approx(aurocs.mean())
    assert "mean of 2 seeds" in audit_run.info.run_name
    pattern = rf"candidate alone.*{candidate_auroc:.3f}.*mean of 2 models.*{aurocs.mean():.3f}"
    assert re.search(pattern, audit_run.data.tags[DESCRIPTION_TAG], re.DOTALL)


def test_candidate_is_served_as_audited(finished, monkeypatch):
    import mlflow.pyfunc

    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow prepends the model's code.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.chdir(finished)
    bag = bagshift.read_bag("data/features/s63.h5")
    audited = pd.read_parquet("results/audit/predictions.parquet")
    audited = audited.set_index(["model", "slide_id", "selector"]).filter(like="prob_").sort_index()
    expected = np.ravel(audited.loc[read_candidate(finished)["name"], "s63", "reference"])
    served = mlflow.pyfunc.load_model(get_audited_version("tiny").source).predict(bag.features)
    loaded = factories.predict_probabilities(
        bagshift.load_model("models:/tiny@audited"), bag, slice(None)
    )
    np.testing.assert_allclose([served, loaded], [expected] * 2, atol=1e-5)


@pytest.mark.slow
def test_two_commits_are_two_study_runs_that_share_training_runs(study):
    first_commit = commit_all(study)
    run_stages(study, first="register")
    [first], shared_runs = find_runs(study, "study"), find_runs(study, "training")
    assert (first.data.tags[COMMIT_TAG], first.data.tags[DIRTY_TAG]) == (first_commit, "false")

    edit_params(study, train={"alphas": [0.5, 1, 2]}, evaluate={"max_drop": {"window(8)": 0}})
    second_commit = commit_all(study)
    for _ in range(2):
        with pytest.raises(GateError):
            run_stages(study, first="train")
    earlier, second = find_runs(study, "study")
    assert (earlier.data.metrics, earlier.data.params) == (first.data.metrics, first.data.params)
    assert [
        (run.data.tags[COMMIT_TAG], run.data.params["train.alphas"], run.data.tags["gates"])
        for run in (earlier, second)
    ] == [(first_commit, "[0.5, 2.0]", "none set"), (second_commit, "[0.5, 1.0, 2.0]", "failed")]
    assert (earlier.info.status, second.info.status) == ("FINISHED", "FAILED")
    assert earlier.info.run_name == f"{first.info.run_name} · superseded by #2"
    assert second.info.run_name.startswith("#2 gate failed · α=")
    assert earlier.data.tags[DESCRIPTION_TAG].endswith(first.data.tags[DESCRIPTION_TAG])
    for training_run in shared_runs:
        assert all(
            training_run.info.run_id in r.data.tags[DESCRIPTION_TAG] for r in (first, second)
        )
    assert len(find_runs(study, "training")) == 6
    audit_names = [audit_run.info.run_name for audit_run in find_runs(study, "audit")]
    assert [name.partition(" (")[0] for name in audit_names] == ["#1 evaluation", "#2 evaluation"]

    subprocess.run(["git", "-C", study, "checkout", "-q", first_commit], check=True)
    run_stages(study, first="train")
    restored, second = find_runs(study, "study")
    assert restored.info.run_name == first.info.run_name
    assert second.info.run_name.endswith("superseded by #1")


@pytest.mark.slow
def test_earlier_study_run_says_that_a_rerun_is_running_or_has_stopped(study, monkeypatch):
    def get_states():
        return [(run.info.run_name, run.info.status) for run in find_runs(study, "study")]

    def fail(_):
        states.extend(get_states())
        raise MemoryError

    states, [(name, _)] = [], get_states()
    edit_params(study, evaluate={"bootstrap": 50})
    monkeypatch.setattr(Evaluation, "audit_selection", fail)
    with pytest.raises(MemoryError):
        run_stages(study, first="evaluate")
    assert states == [
        (f"{name} · superseded by #2 (running)", "FINISHED"),
        ("#2 running", "RUNNING"),
    ]
    assert get_states() == [
        (f"{name} · superseded by #2 (stopped)", "FINISHED"),
        ("#2 stopped", "FAILED"),
    ]


@pytest.mark.slow
def test_approved_follows_passed_inconclusive_and_failed_gates(study):
    assert read_aliases(study) == {"audited": 1}
    edit_params(study, evaluate={"max_drop": {"window(8)": 0.99}})
    run_stages(study, first="evaluate")
    assert read_aliases(study) == {"audited": 1, "approved": 1}
    [gate] = read_json(study / "results/audit/summary.json")["gates"]
    aurocs = compute_aurocs(study)[read_candidate(study)["name"]]
    assert gate["estimate"] == pytest.approx(aurocs["window(8)"] - aurocs["reference"])

    def run_with_tolerance(tolerance, **changes):
        edit_params(study, evaluate={"max_drop": {"window(8)": tolerance}}, **changes)
        with pytest.raises(GateError):
            run_stages(study, first="train")
        assert read_json(study / layout.METRICS)["gates_passed"] is False
        return find_runs(study, "study")[-1].data.tags["gates"], read_aliases(study)

    assert run_with_tolerance(0.28) == ("inconclusive", {"audited": 1, "approved": 1})
    other_seed = {"seeds": [3], "alphas": [0.5]}
    assert run_with_tolerance(0, train=other_seed)[1] == {"audited": 2, "approved": 1}
    assert run_with_tolerance(0, train=studies.TINY_PARAMS["train"]) == ("failed", {"audited": 1})


@pytest.mark.slow
def test_threshold_is_chosen_on_validation_slides_and_registered(study):
    edit_params(study, evaluate={"threshold": "sensitivity=1"})
    run_stages(study, first="evaluate")
    with chdir(study):
        model = bagshift.load_model("models:/tiny@audited")
    cohort = bagshift.load_cohort(study / "data/features", study / "data/labels.csv", split="val")
    positives = [cohort[slide_id] for slide_id in cohort.table.query("label == '1'")["slide_id"]]
    lowest = min(factories.predict_probabilities(model, bag, slice(None))[1] for bag in positives)
    assert model.card.threshold == pytest.approx(lowest, abs=1e-6)
    assert read_aliases(study) == {"audited": 2}


@pytest.mark.slow
def test_stopping_rule_is_calibrated_tested_and_registered(study):
    edit_params(study, evaluate={"adaptive": {"risk": 0.25}, "threshold": "youden"})
    run_stages(study, first="split")
    [rule_directory] = study.glob("mlruns/**/models/*/rule")
    assert read_files(rule_directory) == read_files(study / layout.RULE)
    with chdir(study):
        model = bagshift.load_model("models:/tiny@audited")
    rule = bagshift.load_rule(rule_directory)
    assert sum(rule.patients) == 6  # A quarter of the 24 training patients.
    predictions = bagshift.load_result(study / layout.RESULTS / layout.ADAPTIVE).predictions
    first_draw = predictions.query("selector == 'adaptive(results/rule)' and draw == 0")
    assert len(first_draw) == 32
    for row in first_draw[:4].itertuples():
        bag = bagshift.read_bag(study / f"data/features/{row.slide_id}.h5")
        answer = bagshift.predict(model, bag, rule=rule)
        assert (answer.decision, len(answer.rows)) == (row.decision, row.n_patches)


@pytest.mark.slow
def test_gate_that_passes_over_pooled_folds_approves_no_checkpoint(study):
    edit_params(study, split={"folds": 3, "given": False}, train=studies.ONE_RUN | {"epochs": 4})
    edit_params(study, evaluate={"max_drop": {"window(8)": 0.99}})
    run_stages(study, first="split")
    assert read_json(study / layout.METRICS)["gates_passed"]
    with chdir(study):
        assert [get_aliases(f"tiny-fold_{fold}") for fold in "123"] == [{"audited": 1}] * 3


@pytest.mark.slow
def test_gate_that_cannot_pass_is_announced_before_training(study, capsys, caplog):
    edit_params(study, evaluate={"max_drop": {"window(8)": 0.01}})
    run_stages(study, "split", first="split")
    assert "too small to pass" in capsys.readouterr().out + caplog.text


@pytest.mark.slow
def test_curves_grow_during_training_and_a_failed_run_resumes(study, monkeypatch):
    def find_new_runs():
        return [run for run in find_runs(study, "training") if run.data.params["epochs"] == "3"]

    def get_epochs(training_run):
        with connect_in(study) as client:
            points = client.get_metric_history(training_run.info.run_id, "val_auroc")
        return [point.step for point in points]

    def fail_in_third_epoch(module):
        started_epochs.append(module.current_epoch)
        if started_epochs == [0, 1, 2]:
            [live_run] = find_new_runs()
            assert live_run.info.status == "RUNNING"
            studies.wait_until(lambda: get_epochs(live_run) == [1, 2])
            raise MemoryError
        start_epoch(module)

    started_epochs, start_epoch = [], MILLightningModule.on_train_epoch_start
    monkeypatch.setattr(MILLightningModule, "on_train_epoch_start", fail_in_third_epoch)
    edit_params(study, train=studies.ONE_RUN | {"epochs": 3})
    with pytest.raises(MemoryError):
        run_stages(study, "train", first="train")
    assert [run.info.status for run in find_new_runs()] == ["FAILED"]
    run_stages(study, "train", first="train")
    [resumed] = find_new_runs()
    assert (started_epochs, resumed.info.status) == ([0, 1, 2, 2], "FINISHED")
    assert get_epochs(resumed) == [1, 2, 3]


@pytest.mark.slow
def test_unreachable_server_loses_no_run_and_shows_no_password(study, monkeypatch, capsys, caplog):
    edit_params(study, train={"seeds": [3], "alphas": [2]})
    with socket.socket() as closed_port, monkeypatch.context() as patch:
        closed_port.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed_port.getsockname()[1]}"
        patch.setenv("MLFLOW_TRACKING_URI", f"http://me:s3cr%40t@{address}")
        patch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        patch.setenv("NO_PROXY", "127.0.0.1")
        run_stages(study, "report", first="train")
        with pytest.raises(bagshift.InputError, match="MLFLOW_TRACKING_URI") as caught:
            run_stages(study, first="register")
    output = "".join([*capsys.readouterr(), caplog.text, *traceback.format_exception(caught.value)])
    assert "Going on without MLflow" in output
    assert "s3cr" not in output
    run_stages(study, first="register")
    assert read_aliases(study) == {"audited": 2}


@pytest.mark.slow
def test_evaluate_logs_and_register_only_registers(study):
    edit_params(study, evaluate={"bootstrap": 50})
    run_stages(study, "evaluate", first="evaluate")
    before = summarize_mlflow(study)
    assert len(find_runs(study, "audit")) == 2
    run_stages(study, first="report")
    assert summarize_mlflow(study) == before


@pytest.mark.slow
def test_new_evaluation_adds_no_training_run_and_leaves_no_stale_score(study):
    edit_params(
        study, train={"policies": ["budget(8)", "window(8)"]}, views={"policies": ["budget(8)"]}
    )
    run_stages(study, first="train")
    assert [len(find_runs(study, kind)) for kind in ("study", "audit", "training")] == [2, 2, 4]
    for training_run in find_runs(study, "training"):
        assert math.isnan(training_run.data.metrics["test_auroc/window_8"])
        assert 0 <= training_run.data.metrics["test_auroc/budget_8"] <= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "deleted", [pytest.param("mlruns", marks=pytest.mark.slow), "mlruns/artifacts"]
)
def test_deleted_store_is_rebuilt_from_the_files(study, finished, deleted):
    shutil.rmtree(study / deleted)
    run_stages(study, first="register")
    assert (len(summarize_mlflow(study)[0]), summarize_mlflow(study)[1]) == (
        len(summarize_mlflow(finished)[0]),
        1,
    )
    assert hash_registered_weights(study) == read_candidate(study)["weights_hash"]
    assert list(study.glob("mlruns/artifacts/**/report.html"))


@pytest.mark.slow
def test_moved_study_uses_its_own_artifacts_and_adds_nothing(study, finished):
    run_stages(study, first="register")
    moved = study.rename(study.with_name("100% moved #2"))
    assert hash_registered_weights(moved) == read_candidate(moved)["weights_hash"]
    run_stages(moved, first="register")
    assert summarize_mlflow(moved) == summarize_mlflow(finished)
    [(source,)] = studies.query_mlflow(moved, "SELECT source FROM model_versions")
    assert source.startswith(moved.as_uri())
    with pytest.raises(bagshift.InputError, match="Rename the directory"):
        hash_registered_weights(moved.rename(moved.with_name("why?")))


def test_replaced_weights_are_rejected(study):
    save_model(factories.make_model(), next(study.glob("mlruns/**/model.safetensors")))
    with pytest.raises(bagshift.InputError, match="not the ones that were audited"):
        hash_registered_weights(study)


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["ingest", "register"])
def test_full_disk_gives_one_message_and_leaves_the_outputs_intact(study, finished, stage):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    output = studies.run_program(
        study, "bagshift", "stage", stage, status=2, preexec_fn=limit_file_size
    )
    assert output.startswith("Error: ")
    assert "Traceback" not in output
    for directory in (layout.WORK, layout.RESULTS):
        assert read_files(study / directory) == read_files(finished / directory)
    assert summarize_mlflow(study) == summarize_mlflow(finished)
