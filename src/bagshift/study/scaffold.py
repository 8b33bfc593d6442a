"""`bagshift init`: create a study directory, in which `dvc repro` runs."""

import copy
import hashlib
import json
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import Any

from bagshift.core.atomic_io import write_text
from bagshift.core.errors import InputError, format_count
from bagshift.core.hashing import hash_json
from bagshift.core.parameters import Parameter
from bagshift.selection.parser import selector
from bagshift.study import layout
from bagshift.study.params import Params, Values
from bagshift.study.presets import DEFAULT_PRESET, TEMPLATE, load_preset, merge_values
from bagshift.study.yaml_files import format_yaml

TEMPLATE_FILES = (
    *("dvc.yaml", ".dvc/config", ".dvc/.gitignore"),
    *(".dvcignore", ".gitignore", ".gitattributes"),
)
SIMULATION_FILE = Path("data/simulation.yaml")
DATA_README = "Inputs may be kept here. git ignores them, and DVC notices when they change.\n"
GIT_SETTINGS = (
    "user.name=bagshift init",
    "user.email=init@bagshift.invalid",
    "commit.gpgsign=false",
)


def create_study(
    directory: Path,
    preset_name: str | None,
    full: bool,
    budget: int | None,
    data: Values,
    overrides: Values | None = None,
    model: Values | None = None,
) -> list[str]:
    """Write a new study, and return notes for the user.

    Args:
        directory: a new or empty directory.
        preset_name: by default none or, for a simulated cohort, "panda".
        full: add the preset's other objectives.
        budget: replaces the preset's budget and window size.
        data: the user's keys of the `data` section. If it is empty, the cohort is simulated.
        overrides: values of params.yaml that replace the preset's, by section.
        model: the user's architecture, checkpoint or factory as `model`, with the keywords of
            `load_model`.

    Raises:
        InputError: if an argument or the cohort is invalid. Nothing is written then.
    """
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"{directory} already exists. Give a new or empty directory.")
    if data and not {"features", "labels"} <= set(data):
        raise InputError(
            f"For your own data, give both {Parameter('features')} and {Parameter('labels')}."
        )
    preset = DEFAULT_PRESET if data and preset_name is None else load_preset(preset_name or "panda")
    values = merge_values(preset.params, {} if data else preset.simulated)
    values = copy.deepcopy(merge_values(values, preset.full if full else {}))
    if budget:
        values = _replace_budget(values, budget)
    values = merge_values(values, overrides or {})
    initial_model = None
    if model:
        from bagshift.study.init_defaults import adopt_model

        values, initial_model = adopt_model(values, model)
    if data:
        from bagshift.study.init_defaults import adapt_to_cohort

        values, notes = adapt_to_cohort(values, data, preset, initial_model)
        notes += [hint for key, hint in preset.hints.items() if not values["data"].get(key)]
        data_file = "README.md", DATA_README
    else:
        values["prepare"] = {"simulation": str(SIMULATION_FILE)}
        notes = [f"The cohort is simulated, from {SIMULATION_FILE}."]
        data_file = SIMULATION_FILE.name, format_yaml(preset.cohort.model_dump())
    params = Params.parse(values | {"name": make_study_name(directory)})

    for name in TEMPLATE_FILES:
        write_text(directory / name, (TEMPLATE / name).read_text(encoding="utf-8"))
    write_params(directory, params)
    _create_data_directory(directory, *data_file)
    return [*notes, *_describe_study(params), *_initialize_git(directory)]


def make_study_name(directory: Path) -> str:
    """Return a valid MLflow name for `directory`, with a hash if characters were dropped."""
    raw_name = directory.resolve().name
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", raw_name).strip("_.-")[:80]
    if name == raw_name.replace(" ", "-"):
        return name
    return f"{name or 'study'}-{hash_json(raw_name)[:6]}"


def write_params(directory: Path, params: Params) -> None:
    """Write params.yaml with the template's comments. Optional sections omit their defaults."""
    values = params.model_dump(mode="json")
    non_defaults = params.model_dump(mode="json", exclude_defaults=True)
    for section, key in (("prepare", "extract"), ("data", "external")):
        if values[section][key]:
            values[section][key] = non_defaults[section][key]
    template = (TEMPLATE / layout.PARAMS).read_text(encoding="utf-8")
    write_text(directory / layout.PARAMS, format_yaml(values, template))


def _create_data_directory(directory: Path, file_name: str, text: str) -> None:
    """Write data/ with one file, and data.dvc as DVC would, so that the first run keeps it."""

    def compute_md5(content: str) -> str:
        return hashlib.md5(content.encode(), usedforsecurity=False).hexdigest()

    digest = compute_md5(json.dumps([{"md5": compute_md5(text), "relpath": file_name}]))
    write_text(directory / "data" / file_name, text)
    write_text(
        directory / "data.dvc",
        "outs:\n- path: data\n  hash: md5\n  cache: false\n"
        f"  md5: {digest}.dir\n  size: {len(text.encode())}\n  nfiles: 1\n",
    )


def _describe_study(params: Params) -> list[str]:
    train, cap = params.train, params.views.cap
    units = " and ".join(filter(None, ["fold" if params.split.folds else "", params.split.per]))
    workload = (
        f"It trains {len(train.configurations) * len(train.seeds)} runs"
        f"{units and f' for each {units}'}: {', '.join(train.objectives)}; "
        f"{format_count(len(train.seeds), 'seed')}; a budget of {params.views.budget}. "
        f"See {layout.PARAMS}."
    )
    patch_limit = f"at most {cap}" if cap else "all"
    if train.init_checkpoint:
        workload += f" Each fine-tunes {train.init_checkpoint.name}, which is also the baseline."
    return [
        f"In MLflow, the study and its model are called {params.name}.",
        f"A reference bag holds {patch_limit} of a slide's patches (views.cap).",
        workload,
    ]


def _replace_budget(values: Values, budget: int) -> Values:
    """Return `values` with `budget` in place of the preset's, also within selectors."""
    preset_budget = values["views"].get("budget")

    def resize_selector(expression: str) -> str:
        parsed: Any = selector(expression)
        if preset_budget and getattr(parsed, "size", None) == preset_budget:
            return str(replace(parsed, size=budget))
        return expression

    def resize_value(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: resize_value(name, child) for name, child in value.items()}
        if key in ("policies", "selectors"):
            return list(map(resize_selector, value))
        return budget if key in ("budget", "size", "window") else value

    return merge_values(resize_value("", values), {"views": {"budget": budget}})


def _initialize_git(directory: Path) -> list[str]:
    """Make the first commit, which `dvc exp run` needs. If git fails, set DVC's `no_scm`."""
    git = ["git", *(argument for setting in GIT_SETTINGS for argument in ("-c", setting))]
    try:
        for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Start a study"]):
            subprocess.run([*git, *command], cwd=directory, check=True, capture_output=True)
    except OSError, subprocess.CalledProcessError:
        shutil.rmtree(directory / ".git", ignore_errors=True)
        config = directory / ".dvc/config"
        write_text(config, config.read_text().replace("[core]\n", "[core]\n    no_scm = true\n"))
        return ["git is missing or failed, so `dvc repro` works here but `dvc exp` does not."]
    return []
