"""Commands and loopback servers that the MLflow tests share."""

import json
import socket
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager

import factories
from study import studies
from typer.testing import CliRunner

import bagshift
from bagshift.cli.app import app
from bagshift.tracking.audits import publish_audit
from bagshift.tracking.store import connect

CHECKPOINT = "s_0_checkpoint.pt"


def run_audit_command(*options, model=CHECKPOINT):
    """Run `bagshift audit` on the working directory's cohort, and return its output."""
    arguments = ["audit", "--model", model, "--features", "features", "--labels", "labels.csv"]
    arguments += ["--out", "out", "--select", "window(8)", "--draws", "2", "--bootstrap", "100"]
    return CliRunner().invoke(app, [*arguments, *options], catch_exceptions=False).output


def register_model(model, directory, cohort=None, **keywords):
    """Audit `model` on whole bags and register it as "m". Return the audit and the messages."""
    cohort = factories.make_cohort(4) if cohort is None else cohort
    result = bagshift.audit(model, cohort, [], bootstrap=0, **keywords)
    result.save(directory)
    return result, publish_audit(result, directory, [model], "m")


def get_aliases(name="m"):
    with connect() as client:
        aliases = client.get_registered_model(name).aliases
    return {alias: int(version) for alias, version in aliases.items()}


def get_audited_version(name="m"):
    with connect() as client:
        return client.get_model_version_by_alias(name, "audited")


def run_usage_example(description, directory):
    """Run a version description's Python code in the new `directory`, and return its output."""
    directory.mkdir()
    code = description.split("```python")[1].split("```")[0]
    environment = studies.make_environment(
        MLFLOW_DISABLE_TELEMETRY="true", PYTHONDONTWRITEBYTECODE="1"
    )
    environment = {name: value for name, value in environment.items() if not name.endswith("_URI")}
    return studies.run_program(directory, sys.executable, "-c", code, env=environment).splitlines()[
        -1
    ]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def send_request(url, payload=None):
    """Return the status and the body of a GET, or of a JSON POST. The status is None if refused."""
    data = None if payload is None else json.dumps(payload).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read()
    except OSError:
        return None, b""


@contextmanager
def start_server(directory, *command, **options):
    """Run a server command on a free loopback port, and yield its URL and process once healthy."""
    url = f"http://127.0.0.1:{(port := find_free_port())}"
    options.setdefault(
        "env",
        studies.make_environment(
            MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", MLFLOW_DISABLE_TELEMETRY="true"
        ),
    )
    with studies.start_program(directory, *command, "--port", port, **options) as process:
        studies.wait_until(lambda: send_request(f"{url}/health")[0] == 200, process)
        yield url, process


@contextmanager
def start_mlflow_server(directory, empty_store):
    """Yield the URL of an MLflow server whose store, in `directory`, starts empty."""
    options = ["--host", "127.0.0.1", "--workers", 1, "--backend-store-uri", "sqlite:///mlflow.db"]
    studies.copy_study(empty_store / "mlruns", directory)
    with start_server(directory, "mlflow", "server", *options) as (url, _):
        yield url
