"""A grid search whose trials Optuna stores, so that it can resume and the grid can grow."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import optuna
import psutil
from filelock import FileLock
from optuna.trial import TrialState
from sqlalchemy.exc import SQLAlchemyError

from bagshift.core.atomic_io import write_atomically
from bagshift.core.errors import InputError

TIE_DIGITS = 12
"""Scores that agree to this many decimal places tie. Further digits are rounding error."""

LOG_SCALE_PARAMETERS = ("alpha", "learning_rate", "temperature")

type Outcome = dict[str, Any]
"""A trial's JSON result. Optuna maximises its `score`, and stores it all as a user attribute."""


class Sweep:
    """One Optuna study over a grid.

    Optuna's GridSampler neither retries an interrupted point nor accepts new ones, so the caller
    requests each point explicitly.
    """

    def __init__(
        self, storage: optuna.storages.RDBStorage, name: str, grid: Mapping[str, Sequence[Any]]
    ) -> None:
        self.grid = grid
        self.study = optuna.create_study(
            storage=storage, study_name=name, direction="maximize", load_if_exists=True
        )
        for trial in self.study.get_trials(states=[TrialState.RUNNING]):
            if not psutil.pid_exists(trial.user_attrs.get("process", -1)):
                self.study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)

    def outcomes(self, point: Mapping[str, Any]) -> list[Outcome]:
        """Return the outcomes of the complete trials at `point`."""
        trials = self.study.get_trials(states=[TrialState.COMPLETE])
        return [trial.user_attrs["outcome"] for trial in trials if trial.params == point]

    def run(self, point: Mapping[str, Any], evaluate: Callable[[], Outcome]) -> Outcome:
        """Call `evaluate` as a trial at `point`, and return its outcome."""

        def run_trial(trial: optuna.Trial) -> float:
            trial.set_user_attr("process", os.getpid())
            for name, values in self.grid.items():
                _suggest_parameter(trial, name, values)
            outcome.update(evaluate())
            trial.set_user_attr("outcome", outcome)
            return float(outcome["score"])

        outcome: Outcome = {}
        with warnings.catch_warnings(
            action="ignore", category=optuna.exceptions.ExperimentalWarning
        ):
            base_sampler = optuna.samplers.RandomSampler()
            self.study.sampler = optuna.samplers.PartialFixedSampler(dict(point), base_sampler)
        self.study.optimize(run_trial, n_trials=1)
        return outcome


def open_storage(database: Path) -> optuna.storages.RDBStorage:
    """Open Optuna's SQLite database, creating it atomically if it does not exist."""

    def connect(file: Path) -> optuna.storages.RDBStorage:
        # A relative path, since a ? or % in a parent directory would be parsed as URL syntax.
        return optuna.storages.RDBStorage(f"sqlite:///{os.path.relpath(file)}")

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    database.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(database.with_name(f".{database.name}.lock")):
            if not database.exists():
                with write_atomically(database) as temporary_path:
                    connect(temporary_path).engine.dispose()
        return connect(database)
    except SQLAlchemyError as error:
        raise InputError(
            f"Cannot use {database}: {getattr(error, 'orig', error)}. If the disk is not full, "
            "delete it, and `dvc repro` rebuilds it without training."
        ) from error


def find_best_index(scores: Sequence[float]) -> int:
    """Return the index of the highest score. Ties go to the first."""
    rounded = [round(score, TIE_DIGITS) for score in scores]
    return rounded.index(max(rounded))


def _suggest_parameter(trial: optuna.Trial, name: str, values: Sequence[Any]) -> None:
    """Declare a parameter. Numbers are ranges, since Optuna cannot extend a list of choices."""
    if isinstance(values[0], bool):
        trial.suggest_categorical(name, [False, True])
    elif isinstance(values[0], int):
        trial.suggest_int(name, min(values), max(values))
    else:
        trial.suggest_float(name, min(values), max(values), log=name in LOG_SCALE_PARAMETERS)
