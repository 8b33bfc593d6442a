"""The stage `select`: choose the swept settings, alpha and the seed, on validation slides only."""

from contextlib import closing
from typing import Any

from bagshift.config.study import TrainSection
from bagshift.config.training import Configuration
from bagshift.core.atomic_io import write_json
from bagshift.study import layout
from bagshift.study.params import Params
from bagshift.study.trials import TrialRunner, plan_trials
from bagshift.study.workspace import Workspace
from bagshift.training.sweep import Outcome, find_best_index


def run(params: Params) -> None:
    workspace = Workspace(params)
    outcomes: dict[str, dict[Configuration, Outcome]] = {part: {} for part in workspace.parts}
    with closing(TrialRunner(workspace)) as runner:
        for trial in plan_trials(workspace):
            outcomes[trial.part][trial.configuration] = runner.run_trial(trial)
    # One fold's validation set is another's test set, so each part is selected separately.
    selection = {part: _select_run(params.train, outcomes[part]) for part in outcomes}
    write_json(layout.SELECTION, selection)


def _select_run(train: TrainSection, outcomes: dict[Configuration, Outcome]) -> dict[str, Any]:
    """Return a part's entry of selection.json. Ties go to the smaller value and the first seed."""

    def find_best(points: list[Configuration]) -> Configuration:
        return points[find_best_index([outcomes[point]["score"] for point in points])]

    best_points = {
        arm: find_best([point for point in outcomes if point.without_settings == arm])
        for arm in train.configurations
    }
    selected = find_best([best_points[arm] for arm in train.selection_candidates])
    seed_index = find_best_index(outcomes[selected]["scores"]["policy mean"])
    return {
        "configuration": str(selected.without_settings),
        "alpha": selected.alpha,
        "settings": dict(selected.settings),
        "seed": train.seeds[seed_index],
        "checkpoint": outcomes[selected]["checkpoints"][seed_index],
        "tuned": {str(arm): str(point) for arm, point in best_points.items()},
        "trials": list(outcomes.values()),
        "sweep": [
            {"configuration": str(arm), "alpha": arm.alpha, "seed": seed}
            | {"selector": policy, "value": value}
            for policy in outcomes[selected]["scores"]
            for arm in train.selection_candidates
            for seed, value in zip(
                train.seeds, outcomes[best_points[arm]]["scores"][policy], strict=True
            )
        ],
    }
