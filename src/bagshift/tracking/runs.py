"""An MLflow experiment whose runs are logged once, however often they are published."""

import math
import os
import re
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from bagshift.tracking import store

KEY_TAG = "bagshift.key"
"""A hash of all that determines a run, by which it is found again."""
PARENT_TAG = "mlflow.parentRunId"
NAME_TAG = "mlflow.runName"
DESCRIPTION_TAG = "mlflow.note.content"
PROCESS_TAG = "mlflow.bagshift.process"
"""The host and process id of a running run. The UI hides tags that start with `mlflow.`."""
MAX_TEXT_LENGTH = 5000
ABANDONED_RUN_TIMEOUT_SECONDS = 3600
"""On a server, a younger unfinished run may be one that another command is still logging."""


class Experiment:
    """The MLflow experiment `name`, which is created or restored if needed."""

    def __init__(self, client: MlflowClient, name: str) -> None:
        self.client = client
        self._is_local = not (store.get_tracking_uri() or store.is_server(client.tracking_uri))
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            location = store.get_artifact_root() + sanitize_name(name) if self._is_local else None
            self.id = client.create_experiment(name, location)
            # Without this tag the UI opens on its pages for language models.
            client.set_experiment_tag(self.id, "mlflow.experimentKind", "custom_model_development")
        else:
            self.id = experiment.experiment_id
            if experiment.lifecycle_stage == "deleted":
                client.restore_experiment(self.id)
            self._terminate_abandoned_runs()

    def find_runs(self, tag: str, value: str) -> list[Run]:
        """Return every run whose `tag` equals `value`, the newest first."""
        query = f"tags.`{tag}` = '{value}'"
        runs = list(page := self.client.search_runs([self.id], query))
        while page.token:
            runs += (page := self.client.search_runs([self.id], query, page_token=page.token))
        return runs

    def get_or_create_run(
        self, key: str, name: str, tags: Mapping[str, str], log_content: Callable[[str], None]
    ) -> Run:
        """Return the finished run with `key`. A new run's id is first passed to `log_content`."""
        for run in self.find_runs(KEY_TAG, key):
            if run.info.status == "FINISHED":
                return run
            self._discard_run(run.info.run_id)
        run_id = self.client.create_run(self.id, None, {**tags, KEY_TAG: key}, name).info.run_id
        try:
            log_content(run_id)
        except BaseException:
            with suppress(MlflowException):
                self._discard_run(run_id)
            raise
        self.client.set_terminated(run_id)
        return self.client.get_run(run_id)

    def update_run(
        self,
        run: Run,
        tags: Mapping[str, str],
        metrics: Mapping[str, float] | None = None,
        stale_prefix: str | None = None,
    ) -> None:
        """Write those of `tags` and `metrics` that differ from `run`'s.

        MLflow cannot delete a metric, so any other whose name starts with `stale_prefix` is set
        to NaN.
        """
        logged = run.data.metrics
        values = {
            name: math.nan for name in logged if stale_prefix and name.startswith(stale_prefix)
        }
        values |= _select_finite(metrics or {})
        points = [
            Metric(name, value, get_time_ms(), 0)
            for name, value in values.items()
            if str(logged.get(name)) != str(value)
        ]
        new_tags = [tag for tag in _make_tags(tags) if run.data.tags.get(tag.key) != tag.value]
        if points or new_tags:
            self.client.log_batch(run.info.run_id, points, tags=new_tags)

    def upload_files(self, run: Run, files: Mapping[str, Path]) -> None:
        """Upload those of `files`, by artifact path, that `run` lacks or holds at another size."""
        repository = open_artifacts(self.client, run.info.artifact_uri)
        directories = {name: name.rpartition("/")[0] for name in files}
        sizes = {
            artifact.path: artifact.file_size
            for directory in set(directories.values())
            for artifact in repository.list_artifacts(directory)
        }
        for name, path in files.items():
            if sizes.get(name) != path.stat().st_size:
                repository.log_artifact(str(path), directories[name] or None)

    def get_link(self, run_id: str = "", page: str = "") -> str:
        """Return a relative URL in MLflow's UI: of the runs, of one run, or of its `page`."""
        return format_link(self.id, run_id, page)

    def _terminate_abandoned_runs(self) -> None:
        """Mark runs of dead processes as killed, and discard runs that were only partly logged."""
        cutoff_ms = math.inf  # The local store is locked, so no other command is logging.
        if not self._is_local:
            cutoff_ms = get_time_ms() - 1000 * ABANDONED_RUN_TIMEOUT_SECONDS
        for run in self.client.search_runs([self.id], "attributes.status = 'RUNNING'"):
            if PROCESS_TAG in run.data.tags:
                host, _, pid = run.data.tags[PROCESS_TAG].rpartition(":")
                if host == socket.gethostname() and not _is_alive(int(pid)):
                    self.client.set_terminated(run.info.run_id, "KILLED")
            elif KEY_TAG in run.data.tags and run.info.start_time < cutoff_ms:
                self._discard_run(run.info.run_id)

    def _discard_run(self, run_id: str) -> None:
        self.client.set_terminated(run_id, "KILLED")
        self.client.delete_run(run_id)


def log_batch(
    client: MlflowClient,
    run_id: str,
    params: Mapping[str, Any],
    metrics_by_step: Mapping[int, Mapping[str, float]],
    tags: Mapping[str, str] | None = None,
) -> None:
    """Write parameters, metrics and tags in one request. Undefined metrics are left out."""
    points = [
        Metric(name, value, get_time_ms(), step)
        for step, metrics in metrics_by_step.items()
        for name, value in _select_finite(metrics).items()
    ]
    run_params = [Param(name, str(value)[:MAX_TEXT_LENGTH]) for name, value in params.items()]
    client.log_batch(run_id, points, run_params, _make_tags(tags or {}))


def get_logged_epochs(client: MlflowClient, run_id: str) -> set[int]:
    return {point.step for point in client.get_metric_history(run_id, "train_loss")}


def open_artifacts(client: MlflowClient, uri: str) -> ArtifactRepository:
    """Open the artifacts at `uri`. The client's methods cache a location, which may move."""
    return get_artifact_repository(uri, client.tracking_uri)


def format_link(experiment_id: str, run_id: str = "", page: str = "") -> str:
    path = "/".join(filter(None, [f"#/experiments/{experiment_id}/runs", run_id, page]))
    return f"{path}?workflowType=machine_learning"


def sanitize_name(text: str) -> str:
    """Return a name that MLflow accepts: qwk/union(window(8), 5) gives qwk/union_window_8_5."""
    parts = (re.sub(r"[^\w.-]+", "_", part).strip("_.") for part in text.split("/"))
    return "/".join(filter(None, parts))[:250]


def format_process(pid: int | None = None) -> str:
    """Return the value of `PROCESS_TAG` for `pid`, by default this process."""
    return f"{socket.gethostname()}:{pid or os.getpid()}"


def get_time_ms() -> int:
    return int(time.time() * 1000)


def _select_finite(metrics: Mapping[str, float]) -> dict[str, float]:
    return {sanitize_name(name): float(v) for name, v in metrics.items() if math.isfinite(v)}


def _make_tags(tags: Mapping[str, str]) -> list[RunTag]:
    return [RunTag(name, value[:MAX_TEXT_LENGTH]) for name, value in tags.items()]


def _is_alive(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return False
