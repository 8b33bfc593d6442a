"""A monitored stopping rule as an MLflow run, which each check brings up to date."""

from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from bagshift.core.hashing import hash_json
from bagshift.core.output_directory import OutputDirectory
from bagshift.early_exit.answers import MonitoredRule
from bagshift.early_exit.monitoring import EXCEEDED
from bagshift.tracking.audits import REPORT_FILE
from bagshift.tracking.file_viewer import embed_files
from bagshift.tracking.runs import Experiment, log_batch, open_artifacts
from bagshift.tracking.store import connect

EXPERIMENT_NAME = "bagshift monitoring"
LOGGED_COLUMNS = ("rate", "low", "high", "patients")


def publish_monitoring(
    rules: Sequence[MonitoredRule], rates: pd.DataFrame, save_files: Callable[[Path], None]
) -> list[str]:
    """Add the current `rates` to each rule's run, and return the runs' ids.

    A metric's step is the number of verified patients, so repeated checks trace it over time.

    Args:
        rules: the monitored rules.
        rates: `MonitorResult.rates`.
        save_files: writes the page and the tables to a directory.
    """
    run_ids = []
    with connect() as client, TemporaryDirectory() as temporary:
        experiment, directory = Experiment(client, EXPERIMENT_NAME), Path(temporary)
        save_files(directory)
        names = OutputDirectory(directory, "monitoring").list_files()
        files = {name: directory / name for name in names}
        page = files[REPORT_FILE]
        others = {name: path for name, path in files.items() if path != page}
        page.write_text(embed_files(page.read_text("utf-8"), others), "utf-8")
        for rule in rules:
            rows = rates[rates["rule"] == rule.id]
            run = experiment.get_or_create_run(
                hash_json(["monitoring", rule.id]),
                f"monitor: {rule.model}, rule {rule.id}",
                {"kind": "monitoring"},
                lambda run_id, rule=rule: log_batch(client, run_id, rule.model_dump(), {}),  # type: ignore[misc]
            )
            has_alarm = bool((rows["status"] == EXCEEDED).any())
            # MLflow's names drop symbols, so only the index separates "< 5" from "≥ 5".
            labels = {name: f"{index}_{name}" for index, name in enumerate(rule.decisions)}
            metrics = {"alarm": float(has_alarm)} | {
                "/".join([name, row["column"], row["value"], labels[row["decision"]]]): row[name]
                for row in rows.to_dict("records")
                for name in LOGGED_COLUMNS
            }
            step = int(rows["patients"][rows["column"] == ""].sum())
            log_batch(client, run.info.run_id, {}, {step: metrics}, {"alarm": str(has_alarm)})
            # A file may change and keep its size, so each is replaced.
            repository = open_artifacts(client, run.info.artifact_uri)
            for name, path in files.items():
                repository.log_artifact(str(path), name.rpartition("/")[0] or None)
            run_ids.append(run.info.run_id)
    return run_ids
