"""`bagshift stage`: run one stage, under a lock and with the parameters that DVC records for it."""

import os
import re
from importlib import import_module
from pathlib import Path
from typing import Any

from bagshift.core.atomic_io import write_text
from bagshift.core.errors import InputError, suggest_name
from bagshift.core.hashing import hash_json
from bagshift.core.output_directory import OutputDirectory
from bagshift.core.parameters import use_parameter_format
from bagshift.parallel import exit_with_process, start_fork_server
from bagshift.study import layout
from bagshift.study.params import Params, format_as_key
from bagshift.study.yaml_files import read_yaml
from bagshift.tracking.store import find_study_root

STAGES = (
    *("check", "prepare", "ingest", "split", "annotate"),
    *("train", "select", "evaluate", "report", "register"),
)
PARAMS_HASH_FILE = layout.LOCAL / "checked parameters"
PATH_PARAMETERS = (
    *("simulation", "slides", "encoder", "features", "labels", "slide_table", "splits"),
    *("annotations", "evidence", "texts", "embeddings", "init_checkpoint"),
)


@use_parameter_format(format_as_key)
def run_stage(name: str) -> None:
    """Run the stage `name` of the study in the working directory.

    Raises:
        InputError: for invalid input, or if params.yaml has changed since `check` read it.
        GateError: from `register`, if a gate did not pass.
    """
    if name not in STAGES:
        raise InputError(f"There is no stage {name!r}. {suggest_name(name, STAGES)}")
    try:
        params = _read_params()
        with OutputDirectory(layout.WORK, "study").lock():
            if name == "check" or not PARAMS_HASH_FILE.exists():
                write_text(PARAMS_HASH_FILE, _hash_params(params))
            _check_params_unchanged(params)
            if name == "train" and _may_fork_workers(params):
                # This precedes the stage's imports, so that they and the server's overlap.
                start_fork_server("bagshift.study.worker_imports")
            import_module(f"bagshift.study.stages.{name}").run(params)
            # DVC reads params.yaml after a stage, and would record an edit with the old results.
            _check_params_unchanged(_read_params())
    except InputError as error:
        if error.parameter is None:
            raise
        # Render the parameter here: the caller would render it as a command-line option.
        raise InputError(str(error)) from error


def exit_with_dvc() -> None:
    """Exit when DVC does. An orphaned stage would write during the next `dvc repro`."""
    if "DVC_STAGE" not in os.environ:
        return
    import psutil

    parent = psutil.Process().parent()
    # Some shells fork the command instead of replacing themselves with it.
    if parent and parent.cmdline()[-1].startswith("bagshift stage"):
        parent = parent.parent()
    if parent:
        exit_with_process(parent.pid)


def _may_fork_workers(params: Params) -> bool:
    """Return whether training may use local CPU workers. Resolving "auto" would import torch."""
    compute = params.get_training_compute(on_gpu=False)
    return compute.scheduler is None and compute.workers > 1 and compute.device in ("auto", "cpu")


def _read_params() -> Params:
    """Read params.yaml. In a `dvc exp` workspace, untracked paths resolve to the study root."""
    values, root = read_yaml(layout.PARAMS), find_study_root()
    if root != Path.cwd():
        for section in {"prepare", "data"} & values.keys():
            values[section] = _resolve_paths(values[section])
        if isinstance(train := values.get("train"), dict) and train.get("init_checkpoint"):
            train["init_checkpoint"] = _resolve_paths(train["init_checkpoint"], "init_checkpoint")
        # A selector's expression seeds its draws and must not change, so its directory is linked.
        for path in map(Path, re.findall(r"(?:regions|covered)\( *(.+?) *\)", str(values))):
            if _resolves_to_root(path) and ".." not in path.parts:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.symlink_to(root / path)
    return Params.parse(values, str(layout.PARAMS))


def _resolve_paths(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _resolve_paths(child, name) for name, child in value.items()}
    is_path = isinstance(value, str) and key in PATH_PARAMETERS
    return str(find_study_root() / value) if is_path and _resolves_to_root(Path(value)) else value


def _resolves_to_root(path: Path) -> bool:
    """Return whether `path` must be read from the study root, not from this workspace."""
    return (
        not (path.is_absolute() or path.is_relative_to(layout.WORK))
        and (find_study_root() / path).exists()
        and (".." in path.parts or not path.exists())
    )


def _hash_params(params: Params) -> str:
    return hash_json(params.model_dump(mode="json", exclude={"compute"}))


def _check_params_unchanged(params: Params) -> None:
    if PARAMS_HASH_FILE.read_text() != _hash_params(params):
        raise InputError(
            f"{layout.PARAMS} has changed since the `check` stage read it. Run `dvc repro` again; "
            "finished training runs are kept."
        )
