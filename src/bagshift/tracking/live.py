"""A training run that MLflow shows while it trains, and that continues if MLflow fails."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from mlflow import MlflowClient

from bagshift.tracking.runs import (
    KEY_TAG,
    PARENT_TAG,
    PROCESS_TAG,
    Experiment,
    format_process,
    get_logged_epochs,
    log_batch,
)
from bagshift.tracking.store import connect

if TYPE_CHECKING:
    from bagshift.tracking.epoch_logger import EpochLogger


@dataclass(frozen=True, repr=False)
class LiveRun:
    """What a worker needs to log one run. The worker opens the run, so its duration is exact."""

    tracking_uri: str
    experiment_id: str
    name: str
    tags: Mapping[str, str]
    params: Mapping[str, Any]

    @classmethod
    def from_training(cls, name: str, key: str, params: Mapping[str, Any]) -> Self:
        """Return a run outside a study. It continues an interrupted run with the same `key`."""
        with connect() as client:
            experiment, tags = Experiment(client, "bagshift training"), {"kind": "training"}
            return cls(client.tracking_uri, experiment.id, name, tags | {KEY_TAG: key}, params)

    @contextmanager
    def open_logger(self) -> Iterator[EpochLogger | None]:
        """Yield a Lightning logger, or None if MLflow fails. The run ends with the block."""
        # Lightning takes seconds to import, and only workers need it.
        from bagshift.tracking.epoch_logger import EpochLogger, warn_of_failure

        try:
            client = MlflowClient(self.tracking_uri, self.tracking_uri)
            epoch_logger = EpochLogger(client, self.name, *self._open_run(client))
        except Exception as error:
            warn_of_failure(self.name, error)
            yield None
            return
        status = "KILLED"
        try:
            yield epoch_logger
            status = "FINISHED"
        except Exception:
            status = "FAILED"
            raise
        finally:
            epoch_logger.close(status)

    def _open_run(self, client: MlflowClient) -> tuple[str, set[int]]:
        """Return the id and the logged epochs of an interrupted attempt, or of a new run."""
        tags = {**self.tags, PROCESS_TAG: format_process()}
        conditions = [
            f"tags.`{name}` = '{tags[name]}'" for name in (KEY_TAG, PARENT_TAG) if name in tags
        ]
        conditions.append("attributes.status != 'FINISHED'")
        if interrupted_runs := client.search_runs([self.experiment_id], " and ".join(conditions)):
            run_id = interrupted_runs[0].info.run_id
            client.update_run(run_id, "RUNNING")
            log_batch(client, run_id, self.params, {}, tags)
            return run_id, get_logged_epochs(client, run_id)
        run_id = client.create_run(self.experiment_id, None, tags, self.name).info.run_id
        log_batch(client, run_id, self.params, {})
        return run_id, set()
