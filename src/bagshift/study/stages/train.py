"""The stage `train`: run every trial, and train each run that has no checkpoint yet."""

import logging
from contextlib import closing
from functools import partial
from pathlib import Path

from bagshift.config.training import FINE_TUNED, ORIGINAL
from bagshift.core.atomic_io import remove_partial_files, write_json
from bagshift.core.devices import resolve_device
from bagshift.core.errors import format_count
from bagshift.core.output_directory import OutputDirectory
from bagshift.core.progress import track_progress
from bagshift.study import layout
from bagshift.study.checkpoints import load_checkpoint, restore_checkpoint
from bagshift.study.initial_models import check_fine_tuning, store_initial_model
from bagshift.study.mlflow_sync import MlflowSync
from bagshift.study.params import Params
from bagshift.study.trials import Trial, TrialRunner, plan_trials, train_run
from bagshift.study.workspace import Workspace
from bagshift.training.initialization import check_initial_model

logger = logging.getLogger("bagshift")


def run(params: Params) -> None:
    workspace = Workspace(params)
    mlflow_sync = MlflowSync(workspace)
    is_local = params.compute.scheduler is None
    on_gpu = is_local and resolve_device(params.compute.device).type == "cuda"
    compute = params.get_training_compute(on_gpu)
    file_names: dict[str, dict[str, list[str]]] = {part: {} for part in workspace.parts}
    with (
        OutputDirectory(layout.CHECKPOINTS, "study").lock(),
        mlflow_sync.track_stage(),
        closing(TrialRunner(workspace)) as runner,
    ):
        remove_partial_files(layout.PROGRESS)
        trials = plan_trials(workspace)
        if params.train.init_checkpoint:
            original_file = store_initial_model(params, FINE_TUNED)
            check_fine_tuning(workspace, load_checkpoint(original_file))
            file_names = {part: {ORIGINAL: [original_file]} for part in file_names}
        trials_by_key = {key: trial for trial in trials for key in trial.runs}
        pending = {
            key: trial
            for key, trial in trials_by_key.items()
            if not restore_checkpoint(key, trial.runs[key])
        }
        for key, trial in pending.items():
            check_initial_model(trial.runs[key])
            # These read every slide, so they are cached here and sent to the workers.
            _ = trial.runs[key].data.provenance, trial.runs[key].data.feature_spec
        logger.info(
            "Training %s; %d already trained.",
            format_count(len(pending), "run"),
            len(trials_by_key) - len(pending),
        )
        live_runs = mlflow_sync.try_sync(partial(mlflow_sync.create_live_runs, pending)) or {}
        jobs = [(key, trial.runs[key], live_runs.get(key)) for key, trial in pending.items()]
        # All runs are submitted at once, so that no worker waits for a trial to be scored.
        results = compute.map(
            partial(train_run, compute.device, Path.cwd()), jobs, use_fork_server=not on_gpu
        )
        finished_keys = track_progress(results, "Training", len(jobs))

        def wait_for_runs(trial: Trial) -> None:
            while pending.keys() & trial.runs.keys():
                del pending[next(finished_keys)]

        with closing(results):  # type: ignore[type-var]
            for trial in trials:
                outcome = runner.run_trial(trial, partial(wait_for_runs, trial))
                # A stored outcome may match checkpoints that a worker has only just rewritten.
                wait_for_runs(trial)
                name = ", ".join(filter(None, [trial.part, outcome["configuration"]]))
                logger.info(
                    "%s: validation %s %.3f", name, workspace.task.primary, outcome["score"]
                )
                file_names[trial.part][outcome["configuration"]] = outcome["checkpoints"]
                mlflow_sync.try_sync(partial(mlflow_sync.log_trial, trial.part, outcome))
    write_json(layout.RUNS, file_names)
