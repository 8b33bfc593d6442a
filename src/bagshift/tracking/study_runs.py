"""A study's history in MLflow: one study run for each set of parameters and inputs.

The UI may show no more of a run than its name and status, so those hold the verdict, the choice,
and whether a later run has replaced it. A run's results are never overwritten.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

from mlflow.entities import Run

from bagshift.tracking.runs import (
    DESCRIPTION_TAG,
    KEY_TAG,
    NAME_TAG,
    PROCESS_TAG,
    Experiment,
    format_process,
    log_batch,
)

LABEL_TAG = "mlflow.bagshift.label"
"""The start of a study run's name: its number, or its DVC experiment's name."""
RESULTS_TAG = "mlflow.bagshift.results"
"""The fingerprint of a study run's main audit. A run without it has not finished."""
CURRENT_RUN_TAG = "mlflow.bagshift.current_run"
"""A tag of the experiment: the id of the study run that describes the study's directory."""
UNAPPLIED_TAG = "unapplied_experiment"
COMMIT_TAG, DIRTY_TAG = "mlflow.source.git.commit", "mlflow.source.git.dirty"
SUPERSEDED = " · superseded by "
BANNER_PATTERN = re.compile(r"\A\*\*Superseded by .*\n*")


def open_study_run(
    experiment: Experiment,
    key: str,
    params: Mapping[str, Any],
    tags: Mapping[str, str],
    results_fingerprint: str | None = None,
) -> Run:
    """Return the study run for `key`, which becomes the current one unless it is unapplied.

    Args:
        experiment: the study's experiment.
        key: a hash of the study's parameters and inputs.
        params: the parameters of a new run.
        tags: the tags of a new run.
        results_fingerprint: that of the main audit, once it is known. A run with other results,
            as after retraining on another device, is left as it is.
    """
    client = experiment.client
    runs = [
        run
        for run in experiment.find_runs(KEY_TAG, key)
        if results_fingerprint is None
        or run.data.tags.get(RESULTS_TAG) in (None, results_fingerprint)
    ]
    # The stages of one `dvc repro` are separate processes of one group.
    process = {PROCESS_TAG: format_process(os.getpgrp())}
    if not runs:
        label = tags.get("dvc_experiment") or _get_next_label(experiment)
        new_tags = {**tags, **process, "kind": "study", KEY_TAG: key, LABEL_TAG: label}
        runs = [client.create_run(experiment.id, None, new_tags, f"{label} running")]
    run = runs[0]
    if RESULTS_TAG not in run.data.tags:
        log_batch(client, run.info.run_id, {} if run.data.params else params, {}, process)
        client.update_run(run.info.run_id, "RUNNING")
    if run.data.tags.get(DIRTY_TAG) == "true" and tags.get(DIRTY_TAG) == "false":
        # The changes that it ran with have since been committed.
        experiment.update_run(run, {name: tags[name] for name in (COMMIT_TAG, DIRTY_TAG)})
    if UNAPPLIED_TAG not in tags and get_current_run_id(experiment) != run.info.run_id:
        client.set_experiment_tag(experiment.id, CURRENT_RUN_TAG, run.info.run_id)
    update_run_names(experiment)
    return client.get_run(run.info.run_id)


def finish_study_run(
    experiment: Experiment,
    run: Run,
    title: str,
    gates_passed: bool,
    results_fingerprint: str,
    tags: Mapping[str, str],
    metrics: Mapping[str, float],
) -> None:
    """Record the results of `run`. Like `dvc repro`, it fails if a gate did not pass."""
    name = f"{run.data.tags[LABEL_TAG]} {title}"
    if run.info.status != (status := "FINISHED" if gates_passed else "FAILED"):
        experiment.client.set_terminated(run.info.run_id, status)
    experiment.update_run(run, {**tags, NAME_TAG: name, RESULTS_TAG: results_fingerprint}, metrics)
    update_run_names(experiment)


def stop_study_run(experiment: Experiment, run: Run, status: str) -> None:
    """Give `run` the MLflow `status` of a failed or interrupted stage, unless it has results."""
    if RESULTS_TAG not in run.data.tags:
        experiment.client.set_terminated(run.info.run_id, status)
        update_run_names(experiment)


def get_current_run_id(experiment: Experiment) -> str | None:
    return experiment.client.get_experiment(experiment.id).tags.get(CURRENT_RUN_TAG)


def update_run_names(experiment: Experiment) -> None:
    """Name each unfinished study run by its status, and point earlier runs to the current one."""
    runs, current_id = experiment.find_runs("kind", "study"), get_current_run_id(experiment)
    current = next((run for run in runs if run.info.run_id == current_id), None)
    for run in runs:
        name = run.info.run_name.partition(SUPERSEDED)[0]
        description = BANNER_PATTERN.sub("", run.data.tags.get(DESCRIPTION_TAG, ""))
        if state := _get_unfinished_state(run):
            name = f"{run.data.tags[LABEL_TAG]} {state}"
        if current is not None and run is not current and UNAPPLIED_TAG not in run.data.tags:
            state = _get_unfinished_state(current)
            successor = current.data.tags[LABEL_TAG] + (f" ({state})" if state else "")
            name += SUPERSEDED + successor
            link = experiment.get_link(current.info.run_id)
            description = f"**Superseded by [{successor}]({link}).**\n\n{description}"
        experiment.update_run(run, {NAME_TAG: name, DESCRIPTION_TAG: description})


def _get_unfinished_state(run: Run) -> str | None:
    """Return "running" or "stopped", or None for a finished run or one from before 0.3.0."""
    if RESULTS_TAG in run.data.tags or LABEL_TAG not in run.data.tags:
        return None
    return "running" if run.info.status == "RUNNING" else "stopped"


def _get_next_label(experiment: Experiment) -> str:
    labels = (run.data.tags.get(LABEL_TAG, "#1") for run in experiment.find_runs("kind", "study"))
    numbers = [int(label[1:]) for label in labels if re.fullmatch(r"#\d+", label)]
    return f"#{max(numbers, default=0) + 1}"
