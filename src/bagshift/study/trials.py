"""A study's trials. Each trains or reuses one run a seed, and scores them on validation slides.

Every objective has its own Optuna study, with the same grid and the same score, so a baseline is
tuned as well as the objective that it is compared with.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bagshift.config.training import FINE_TUNED, Configuration, TrainingConfig
from bagshift.core.errors import InputError
from bagshift.core.hashing import hash_json
from bagshift.selection.parser import selector
from bagshift.study import checkpoints, inputs, layout
from bagshift.study.initial_models import store_initial_model
from bagshift.study.workspace import Workspace
from bagshift.tracking.store import find_study_root
from bagshift.training.run import Run, TrainValidationData
from bagshift.training.sweep import Outcome, Sweep, open_storage
from bagshift.training.validation import compute_validation_scores

if TYPE_CHECKING:
    from bagshift.tracking.live import LiveRun

GEOMETRIC_SELECTORS = ("components", "regions", "custom", "core", "covered")
"""Those that read more of a bag than its fingerprint covers, such as the grid step."""


@dataclass(frozen=True, eq=False)
class Trial:
    """One configuration at one point of the sweep, in one part."""

    part: str
    configuration: Configuration
    runs: dict[str, Run]
    """One for each seed, by its checkpoint key: a hash of all inputs that determine its weights."""


def plan_trials(workspace: Workspace) -> list[Trial]:
    """Return every trial of the study. A change to a key's hash retrains all stored studies."""
    train, policies = workspace.params.train, workspace.params.training_policies
    versions, trials = inputs.read_inputs()["training"], []
    source_hashes, model_hashes = versions.pop("selectors"), versions.pop("models", {})
    initial_models = {
        name: checkpoints.load_checkpoint(store_initial_model(workspace.params, name))
        for name in model_hashes
    }
    is_geometric = {policy: selector(policy).uses(*GEOMETRIC_SELECTORS) for policy in policies}
    for part in workspace.parts:
        data = workspace.get_training_data(part)
        data_hash, cvar_data_hash = data.fingerprint(), data.fingerprint(train.cvar.environment)
        geometry_hash = _hash_geometry(data) if any(is_geometric.values()) else None
        for configuration in train.grid:
            slides_hash = cvar_data_hash if "cvar" in configuration.objective.terms else data_hash
            config, runs = train.get_training_config(configuration), {}
            name = configuration.architecture
            initial, is_fine_tuning = initial_models.get(name), name == FINE_TUNED
            origin = [] if initial is None else [model_hashes[name]]
            for seed in train.seeds:
                run = Run(data, configuration, seed, config, policies, initial, is_fine_tuning)
                policy_hashes = [
                    [source_hashes.get(policy), geometry_hash if is_geometric[policy] else False]
                    for policy in run.training_policies
                ]
                runs[hash_json([run.params(), slides_hash, policy_hashes, versions, *origin])] = run
            trials.append(Trial(part, configuration, runs))
    return trials


class TrialRunner:
    """Scores trials, and stores their outcomes in the study's Optuna database until `close`."""

    def __init__(self, workspace: Workspace) -> None:
        params, recorded_inputs = workspace.params, inputs.read_inputs()
        train = params.train
        self._workspace = workspace
        self._sweeps: dict[tuple[str, str], Sweep] = {}
        # Scores are comparable, and share an Optuna study, only while these are unchanged.
        self._fixed_settings = [
            train.model_dump(
                mode="json", include={"seeds", *TrainingConfig.model_fields} - {*train.sweep}
            ),
            [sorted(train.sweep), params.training_policies, params.views.restricted],
            [params.data.step, params.data.footprint, params.data.mpp],
            [params.select.draws, recorded_inputs["training"], recorded_inputs["audit"]["version"]],
        ]
        self._storage = open_storage(find_study_root() / layout.OPTUNA)

    def close(self) -> None:
        self._storage.engine.dispose()

    def run_trial(self, trial: Trial, wait_for_runs: Callable[[], None] = lambda: None) -> Outcome:
        """Return the stored outcome of `trial`, or call `wait_for_runs` and then score it."""
        configuration = trial.configuration
        point = dict(configuration.settings)
        if configuration.objective.uses_policies:
            point["alpha"] = configuration.alpha
        sweep = self._get_sweep(trial, list(point))
        file_names = list(map(checkpoints.find_checkpoint, trial.runs))

        def compute_outcome() -> Outcome:
            wait_for_runs()
            return _score_trial(self._workspace, trial)

        stored = (
            outcome for outcome in sweep.outcomes(point) if outcome["checkpoints"] == file_names
        )
        outcome = next(stored, None) or sweep.run(point, compute_outcome)
        return {"configuration": str(configuration)} | outcome

    def _get_sweep(self, trial: Trial, axis_names: list[str]) -> Sweep:
        params, part = self._workspace.params, trial.part
        arm = f"{trial.configuration.architecture} {trial.configuration.objective}"
        if (part, arm) not in self._sweeps:
            data_hash = self._workspace.get_training_data(part).fingerprint()
            suffix = hash_json([data_hash, self._fixed_settings])[:8]
            axes = params.train.axes | {"alpha": [*params.train.alphas, params.train.fixed_alpha]}
            self._sweeps[part, arm] = Sweep(
                self._storage,
                " ".join(filter(None, [params.name, part, arm, suffix])),
                {name: axes[name] for name in axis_names},
            )
        return self._sweeps[part, arm]


def train_run(device: str, study_directory: Path, job: tuple[str, Run, LiveRun | None]) -> str:
    """Train one run in a worker, resuming it if it was interrupted, and return its key."""
    from bagshift.training.fit import fit

    key, run, live_run = job
    with (
        live_run.open_logger() if live_run else nullcontext() as epoch_logger,
        checkpoints.track_training(study_directory, key) as resume_path,
    ):
        model = fit(run, device, epoch_logger, resume_path)
        checkpoints.save_checkpoint(model, study_directory, key)
    return key


def _score_trial(workspace: Workspace, trial: Trial) -> Outcome:
    """Average the primary validation metric over the reference view, the policies and the seeds."""
    params, file_names = workspace.params, list(map(checkpoints.require_checkpoint, trial.runs))
    all_scores = compute_validation_scores(
        list(map(checkpoints.load_checkpoint, file_names)),
        workspace.get_training_data(trial.part),
        params.views.restricted,
        params.select.draws,
        params.inference_compute,
    )
    scores = {
        policy: values
        for (policy, metric), values in all_scores.items()
        if metric == workspace.task.primary
    }
    scores["policy mean"] = np.mean(list(scores.values()), axis=0)
    if np.isnan(score := float(scores["policy mean"].mean())):
        raise InputError(
            f"{trial.configuration} has no validation score under some policy, so nothing can be "
            "chosen. Raise split.validation, or change views.policies."
        )
    return {
        "score": score,
        "seeds": [run.seed for run in trial.runs.values()],
        "checkpoints": file_names,
        "scores": {policy: values.tolist() for policy, values in scores.items()},
    }


def _hash_geometry(data: TrainValidationData) -> str:
    return hash_json(
        [
            [slide.step, slide.footprint, slide.unit, slide.mpp, slide.bounds_origin, slide.names]
            for bag in data.train
            for slide in bag.slides
        ]
    )
