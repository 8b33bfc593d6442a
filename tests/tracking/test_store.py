"""The local store, tracking and registry servers, and the UI command."""

import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path
from socket import create_server

import factories
import psutil
import pytest
from study import studies
from tracking.helpers import (
    CHECKPOINT,
    find_free_port,
    get_audited_version,
    register_model,
    run_audit_command,
    run_usage_example,
    send_request,
    start_mlflow_server,
    start_server,
)
from typer.testing import CliRunner

import bagshift
from bagshift.cli.app import app
from bagshift.models.checkpoint import hash_weights
from bagshift.tracking import store
from bagshift.tracking.live import LiveRun
from bagshift.tracking.runs import KEY_TAG, PARENT_TAG, Experiment, sanitize_name


@pytest.mark.parametrize(
    "uri", ["https://me:p%40ss@host", "https://me:p@ss@host", "postgresql://me:p@ss@host/db"]
)
def test_every_encoding_of_a_password_is_redacted(monkeypatch, uri):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert "ss" not in store.redact_secrets(f"Cannot reach {uri}/api as me with p@ss or p%40ss.")


def test_metric_names_keep_selectors_distinct():
    assert sanitize_name("qwk/union(window(128), 5)") == "qwk/union_window_128_5"
    assert sanitize_name("qwk/keep(0.5)") == "qwk/keep_0.5"


def test_abandoned_run_is_discarded_but_a_users_run_is_kept(directory):
    with store.connect() as client:
        experiment_id = Experiment(client, "e").id
        client.create_run(experiment_id, tags={KEY_TAG: "abandoned"})
        user_run_id = client.create_run(experiment_id).info.run_id
        Experiment(client, "e")
    assert studies.summarize_mlflow(directory)[0] == {user_run_id: "RUNNING"}


def test_worker_of_nonzero_rank_logs_its_epochs(monkeypatch):
    from lightning.pytorch.utilities import rank_zero_only

    monkeypatch.setattr(rank_zero_only, "rank", 1)  # Lightning reads it from SLURM_PROCID.
    with store.connect() as client:
        experiment = Experiment(client, "e")
        tags = {KEY_TAG: "key", PARENT_TAG: ""}
        with LiveRun(client.tracking_uri, experiment.id, "run", tags, {}).open_logger() as logger:
            logger.log_metrics({"train_loss": 0.5}, 1)
        [run] = experiment.find_runs(KEY_TAG, "key")
    assert (run.info.status, run.data.metrics) == ("FINISHED", {"train_loss": 0.5})


def test_damaged_database_is_an_input_error(directory):
    (directory / "mlruns/mlflow.db").write_text("not a database, though longer than its header" * 9)
    with pytest.raises(bagshift.InputError, match="rebuilds it"):
        run_audit_command("--mlflow")


@pytest.mark.slow
def test_loading_reads_or_waits_while_another_process_writes(directory, monkeypatch):
    register_model(model := factories.make_model(), directory / "out")
    with closing(sqlite3.connect("mlruns/mlflow.db", check_same_thread=False)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        assert hash_weights(bagshift.load_model("models:/m@audited")) == hash_weights(model)
        writer.rollback()

        writer.execute("BEGIN EXCLUSIVE")
        with monkeypatch.context() as patch:
            patch.setattr(store, "BUSY_TIMEOUT_SECONDS", 0)
            with pytest.raises(bagshift.InputError, match="Try again later"):
                bagshift.load_model("models:/m@audited")
        threading.Timer(0.5, writer.rollback).start()
        assert hash_weights(bagshift.load_model("models:/m@audited")) == hash_weights(model)


@pytest.mark.slow
def test_model_loads_from_a_read_only_store_that_has_moved(directory, tmp_path):
    register_model(model := factories.make_model(), directory / "out")
    directory = directory.rename(tmp_path / "moved")
    script = """
import os, bagshift, bagshift.models.checkpoint as checkpoint
assert not os.access("mlruns/mlflow.db", os.W_OK)
print(checkpoint.hash_weights(bagshift.load_model("models:/m@audited")))
"""
    # Root ignores file modes, unless the process gives up that capability.
    prefix = ["setpriv", "--bounding-set", "-dac_override"] if os.geteuid() == 0 else []
    subprocess.run(["chmod", "-R", "a-w", directory], check=True)
    try:
        command = [*prefix, sys.executable, "-c", script]
        output = subprocess.check_output(command, cwd=directory, text=True)
    finally:
        subprocess.run(["chmod", "-R", "u+w", directory], check=True)
    assert output.strip() == hash_weights(model)


@pytest.mark.slow
def test_separate_database_holds_the_versions(directory, monkeypatch):
    registry = studies.copy_study(directory / "mlruns", directory / "registry/mlruns")
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", f"sqlite:///{registry}/mlflow.db")
    run_audit_command("--register", "clam")
    assert (
        studies.summarize_mlflow(directory)[1],
        studies.summarize_mlflow(registry.parent)[1],
    ) == (0, 1)
    monkeypatch.chdir(directory / "features")
    assert bagshift.load_model("models:/clam@audited").n_features == factories.FEATURE_DIM


@pytest.mark.slow
def test_tracking_and_registry_servers_work_together_and_fail_separately(
    directory, empty_store, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    expected_hash = hash_weights(bagshift.load_model(CHECKPOINT))
    with start_mlflow_server(tmp_path / "registry", empty_store) as registry_url:
        with start_mlflow_server(tmp_path / "tracking", empty_store) as tracking_url:
            monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_url)
            for _ in range(2):
                assert "Version 1 of shared" in run_audit_command("--register", "shared")
            assert hash_weights(bagshift.load_model("models:/shared@audited")) == expected_hash

            monkeypatch.setenv("MLFLOW_REGISTRY_URI", f"http://127.0.0.1:{find_free_port()}")
            with pytest.raises(bagshift.InputError, match="MLFLOW_REGISTRY_URI"):
                run_audit_command("--register", "clam")
            assert len(list(tmp_path.glob("tracking/mlartifacts/**/summary.json"))) == 2

            monkeypatch.setenv("MLFLOW_REGISTRY_URI", registry_url)
            for _ in range(2):
                assert "Version 1 of clam" in run_audit_command("--register", "clam")
            assert len(list(tmp_path.glob("tracking/mlartifacts/**/summary.json"))) == 2
            version = get_audited_version("clam")
            assert f"({tracking_url}/#/experiments/" in version.description

        # The tracking server is down, and the registry alone serves the model.
        assert hash_weights(bagshift.load_model("models:/clam@audited")) == expected_hash
        assert len(run_usage_example(version.description, tmp_path / "elsewhere").split()) == 2
        assert studies.summarize_mlflow(directory) == ({}, 0)

        monkeypatch.delenv("MLFLOW_TRACKING_URI")
        assert "Version 1 of local" in run_audit_command("--register", "local")
        assert hash_weights(bagshift.load_model("models:/local@audited")) == expected_hash


def test_ui_rejects_a_busy_or_invalid_port():
    with create_server(("127.0.0.1", 0)) as server:
        arguments = ["ui", "--port", str(server.getsockname()[1])]
        with pytest.raises(bagshift.InputError, match="Cannot serve on port"):
            CliRunner().invoke(app, arguments, catch_exceptions=False)
    result = CliRunner().invoke(app, ["ui", "--port", "99999"], catch_exceptions=False)
    assert result.exit_code == 2
    assert "65535" in result.output


@pytest.mark.slow
def test_ui_serves_the_local_store_on_loopback_and_stops_every_process(directory):
    run_audit_command("--mlflow")
    [run_id] = studies.summarize_mlflow(directory)[0]
    with start_server(directory, "bagshift", "ui", stdout=subprocess.PIPE) as (url, process):
        assert process.stdout.readline().startswith(f"bagshift audits: {url}/#/experiments/1/runs")
        _, summary = send_request(f"{url}/get-artifact?path=summary.json&run_uuid={run_id}")
        children = psutil.Process(process.pid).children(recursive=True)
        connections = [connection for child in children for connection in child.net_connections()]
        process.terminate()
        studies.wait_until(lambda: all(map(studies.has_ended, children)))
    assert summary == Path("out/summary.json").read_bytes()
    assert {c.laddr.ip for c in connections if c.status == "LISTEN"} == {"127.0.0.1"}


@pytest.mark.slow
def test_telemetry_is_off_even_if_mlflow_was_imported_first(directory):
    # A minimal environment, since MLflow also disables telemetry when it detects a test. Its client
    # sends nothing until it has an event, and the script creates none.
    script = (
        "from mlflow.telemetry import get_telemetry_client as get_client\n"
        "before = get_client()\n"
        "import bagshift.tracking\n"
        "print(before is not None, get_client() is not None)"
    )
    environment = {"HOME": str(directory), "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    output = studies.run_program(directory, sys.executable, "-c", script, env=environment)
    assert output.endswith("True False\n")
