"""MLflow's UI on loopback, and links that open it on a study's results."""

import json
import os
import socket
import sys
from collections.abc import Sequence
from typing import NoReturn
from urllib.parse import quote

from bagshift.core.errors import InputError
from bagshift.tracking import store
from bagshift.tracking.runs import Experiment, format_link, sanitize_name
from bagshift.tracking.study_runs import CURRENT_RUN_TAG, update_run_names

HOST = "127.0.0.1"
SERVER_ENVIRONMENT = {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
}


def prepare_ui(port: int) -> tuple[str, dict[str, str]]:
    """Check that the local store can be served on `port`, and mark its abandoned runs.

    Returns:
        The store's URI, and by experiment the URL of its current study run, or else of its runs.

    Raises:
        InputError: if a tracking server is set, if `port` is in use, or if there is no store.
    """
    if store.get_tracking_uri():
        raise InputError("MLFLOW_TRACKING_URI is set, so the runs are there. Open it, or unset it.")
    _check_port(port)
    with store.connect_for_reading() as client:
        experiments = client.search_experiments(filter_string="name != 'Default'")
    if store.is_writable(store.get_database_path()):
        with store.connect() as client:
            for experiment in experiments:
                update_run_names(Experiment(client, experiment.name))
    return client.tracking_uri, {
        experiment.name: f"http://{HOST}:{port}/"
        + format_link(experiment.experiment_id, experiment.tags.get(CURRENT_RUN_TAG, ""))
        for experiment in experiments
    }


def exec_ui(tracking_uri: str, port: int) -> NoReturn:
    """Replace this process with MLflow's UI, so that stopping the command stops the server."""
    command = [sys.executable, "-m", "mlflow", "ui", "--backend-store-uri", tracking_uri]
    command += ["--host", HOST, "--port", str(port), "--workers", "1"]
    command += ["--no-serve-artifacts", "--default-artifact-root", store.get_artifact_root()]
    command += ["--uvicorn-opts", "--log-level warning"]
    os.execve(sys.executable, command, os.environ | SERVER_ENVIRONMENT)


def get_filter_link(experiment: Experiment, query: str) -> str:
    """Return a link to the table of the runs that match `query`."""
    return f"{experiment.get_link()}&searchFilter={quote(query)}"


def save_table_view(experiment: Experiment, name: str, query: str, metrics: Sequence[str]) -> str:
    """Save a table of the runs that match `query`, sorted by `metrics[0]`, and return its link."""
    columns = [f"metrics.`{sanitize_name(metric)}`" for metric in metrics]
    view = {
        "selectedColumns": columns,
        "orderByKey": columns[0],  # A sorted table does not nest its rows.
        "orderByAsc": False,
        "searchFilter": query,
    }
    tag = f"mlflow.sharedViewState.{name}"
    experiment.client.set_experiment_tag(experiment.id, tag, json.dumps(view))
    return f"{experiment.get_link()}&viewStateShareKey={name}"


def _check_port(port: int) -> None:
    """Refuse a port that is in use, since the printed link would lead to another server."""
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise InputError(
            f"Cannot serve on port {port}: {os.strerror(error.errno or 0)}. Give another --port."
        ) from error
