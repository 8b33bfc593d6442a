"""A Lightning logger for MLflow, which never blocks training on a slow or failing server."""

import logging
import queue
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lightning.pytorch.loggers import Logger
from mlflow import MlflowClient

from bagshift.tracking.runs import log_batch

FLUSH_TIMEOUT_SECONDS = 10
"""How long a finished run waits for its last epochs to be written."""
WRITE_INTERVAL_SECONDS = 3
"""Epochs that end within this interval are written in one request."""

logger = logging.getLogger("bagshift")


class EpochLogger(Logger):
    """Writes each epoch's metrics from a background thread, and retries with the next epoch.

    Lightning's `MLFlowLogger` writes only on rank zero, which it reads from SLURM_PROCID or RANK.
    Here each worker trains a run of its own, whatever its rank.

    Args:
        client: the client to write with.
        run_name: names the run in warnings.
        run_id: the open MLflow run.
        logged_epochs: the epochs that an interrupted attempt has already written.
    """

    def __init__(
        self, client: MlflowClient, run_name: str, run_id: str, logged_epochs: set[int]
    ) -> None:
        super().__init__()
        self._client, self._run_name, self._run_id = client, run_name, run_id
        self._logged_epochs = logged_epochs
        self._queue: queue.SimpleQueue[tuple[int, dict[str, float]]] = queue.SimpleQueue()
        self._is_closed, self._status = threading.Event(), ""
        self._writer = threading.Thread(target=self._write_epochs, daemon=True)
        self._writer.start()

    @property
    def name(self) -> str:
        return self._run_name

    @property
    def version(self) -> str:
        return self._run_id

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Do nothing: `LiveRun` logs the parameters when it opens the run."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if step not in self._logged_epochs:
            self._queue.put((step or 0, dict(metrics)))

    def close(self, status: str) -> None:
        """Flush the queued epochs, and terminate the run with MLflow's `status`."""
        self._status = status
        self._is_closed.set()
        self._writer.join(FLUSH_TIMEOUT_SECONDS)

    def _write_epochs(self) -> None:
        pending: dict[int, dict[str, float]] = {}
        has_failed = is_closed = False
        while not is_closed:
            is_closed = self._is_closed.wait(WRITE_INTERVAL_SECONDS)
            if self._queue.empty():
                continue
            while not self._queue.empty():
                epoch, metrics = self._queue.get()
                pending.setdefault(epoch, {}).update(metrics)
            try:
                log_batch(self._client, self._run_id, {}, pending)
                pending.clear()
            except Exception as error:
                if not has_failed:
                    warn_of_failure(self._run_name, error)
                has_failed = True
        with suppress(Exception):
            self._client.set_terminated(self._run_id, self._status)


def warn_of_failure(run_name: str, error: Exception) -> None:
    cause = type(error).__name__  # The error's message may quote a password.
    logger.warning("MLflow failed with %s, so %s will be logged later.", cause, run_name)
