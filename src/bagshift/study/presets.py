"""Preset parameters: the paper's five studies, and one each for regression and survival."""

from pathlib import Path
from typing import Any

from pydantic import Field

from bagshift.core.errors import InputError, suggest_name
from bagshift.core.settings import Settings
from bagshift.simulation.config import Simulation
from bagshift.study.yaml_files import read_yaml

PACKAGED_TEMPLATE = Path(__file__).with_name("template")
TEMPLATE = PACKAGED_TEMPLATE if PACKAGED_TEMPLATE.is_dir() else Path(__file__).parents[3]
"""The repository's own dvc.yaml, params.yaml and pipelines/, which a wheel carries a copy of."""


class ChallengeTable(Settings):
    """The signature of a challenge's published table, in which each slide counts as a patient."""

    columns: tuple[str, ...]
    id_pattern: str
    """A regular expression that every slide id matches."""


class Preset(Settings):
    params: dict[str, Any]
    """The paper's settings, for real data."""
    full: dict[str, Any]
    """What `--full` adds."""
    simulated: dict[str, Any]
    """What changes for a quick run on the simulated cohort."""
    cohort: Simulation
    hints: dict[str, str] = Field(default_factory=dict)
    """The note that `init` prints if the user omits this key of `data`."""
    challenge_table: ChallengeTable | None = None
    adapts_to_cohort: bool = False
    """Whether `init` chooses the budget and the model's size from the user's cohort."""


DEFAULT_PRESET = Preset(
    params={"data": {}, "views": {}, "train": {"seeds": [3407, 2027, 17]}, "evaluate": {}},
    full={"train": {"objectives": ["reference", "deletion", "matched", "worst"], "batch_size": 8}},
    simulated={},
    cohort=Simulation(kind="graded"),
    adapts_to_cohort=True,
)
"""For the user's own data, where no preset is named."""


def load_preset(name: str) -> Preset:
    files = {file.parent.name: file for file in sorted(TEMPLATE.glob("pipelines/*/preset.yaml"))}
    if name not in files:
        raise InputError(f"Unknown preset {name!r}. {suggest_name(name, files)}")
    return Preset.parse(read_yaml(files[name]), str(files[name]))


def merge_values(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return `base` updated recursively with `changes`."""
    result = dict(base)
    for key, value in changes.items():
        is_section = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merge_values(base[key], value) if is_section else value
    return result
