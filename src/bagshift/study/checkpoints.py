"""A study's checkpoints, named `KEY-DIGEST.safetensors`.

KEY hashes every input of the training run, so an existing checkpoint is never stale. DIGEST hashes
the file, so a corrupt one is never used.
"""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bagshift.core.atomic_io import PARTIAL_SUFFIX, read_json, write_atomically, write_json
from bagshift.core.errors import InputError, format_names
from bagshift.core.hashing import hash_file
from bagshift.models.base import MILModel
from bagshift.models.checkpoint import read_header, read_model, save_model
from bagshift.study import layout
from bagshift.tracking.store import find_study_root
from bagshift.training.run import Run

SUFFIX = ".safetensors"


def save_checkpoint(model: MILModel, study_directory: Path, key: str) -> None:
    """Write `model` and its provenance sidecar, as the result of the run `key`."""
    path = study_directory / layout.CHECKPOINTS / f".{key}-{os.urandom(4).hex()}{PARTIAL_SUFFIX}"
    save_model(model, path)
    path.replace(path.with_name(f"{key}-{hash_file(path)}{SUFFIX}"))


def parse_key(file_name: str) -> str:
    return file_name.partition("-")[0]


def find_checkpoint(key: str) -> str | None:
    """Return the file name of the run's checkpoint, or None. Corrupt files are deleted."""
    for path in sorted(layout.CHECKPOINTS.glob(f"{key}-*{SUFFIX}")):
        if _is_intact(path):
            return path.name
        _delete_corrupt_file(path)
    return None


def require_checkpoint(key: str) -> str:
    """Return the file name of the run's checkpoint, or raise an `InputError`."""
    if file_name := find_checkpoint(key):
        return file_name
    raise InputError(
        f"A checkpoint in {layout.CHECKPOINTS.absolute()} is missing or damaged. Run `dvc repro` "
        "to train it again. Any workers must see that directory at the same path."
    )


def restore_checkpoint(key: str, run: Run) -> bool:
    """Make the run's checkpoint loadable without training, and return whether that succeeded.

    A missing or modified provenance sidecar is recomputed from the slides of `run`.
    """
    if (file_name := find_checkpoint(key) or _copy_from_study_root(key)) is None:
        return False
    path = layout.CHECKPOINTS / file_name
    if read_header(path)[1].provenance.missing_files:
        run.provenance.write_sidecar(layout.CHECKPOINTS)
        if read_header(path)[1].provenance.missing_files:
            path.unlink()
            return False
    return True


def load_checkpoint(file_name: str) -> MILModel:
    """Return the model, or raise an `InputError` if its file or its sidecar is not intact."""
    path = layout.CHECKPOINTS / file_name
    if not _is_intact(path):
        _delete_corrupt_file(path)
        raise InputError(f"{path} is missing or damaged. Run `dvc repro` to train it again.")
    model = read_model(path, trust_code=True)  # Its code is the one that params.yaml names.
    if missing_files := model.card.provenance.missing_files:
        raise InputError(
            f"The provenance file {format_names(missing_files)} in {layout.CHECKPOINTS} is missing "
            "or modified, so leakage cannot be checked. Run `dvc repro` to restore it."
        )
    return model


@contextmanager
def track_training(study_directory: Path, key: str) -> Iterator[Path]:
    """Yield the path of the run's resume state, and record its start and end times."""
    times_path = study_directory / layout.PROGRESS / f"{key}.json"
    resume_path = times_path.with_suffix(".ckpt")
    is_resumed = resume_path.exists() and times_path.exists()
    start_ms = read_json(times_path)[0] if is_resumed else time.time_ns() // 10**6
    write_json(times_path, [start_ms, None])
    yield resume_path
    write_json(times_path, [start_ms, time.time_ns() // 10**6])
    resume_path.unlink(missing_ok=True)


def read_training_times(key: str) -> list[int | None]:
    """Return the run's start and end in Unix milliseconds, or Nones if it was trained elsewhere."""
    times_path = layout.PROGRESS / f"{key}.json"
    return read_json(times_path) if times_path.exists() else [None, None]


def _copy_from_study_root(key: str) -> str | None:
    """Copy the run's checkpoint into a `dvc exp run --temp` workspace, and return its name."""
    paths = (find_study_root() / layout.CHECKPOINTS).glob(f"{key}-*{SUFFIX}")
    for path in filter(_is_intact, paths):
        with write_atomically(layout.CHECKPOINTS / path.name) as temporary_path:
            shutil.copyfile(path, temporary_path)
        read_header(path)[1].provenance.write_sidecar(layout.CHECKPOINTS)
    return find_checkpoint(key)


def _is_intact(path: Path) -> bool:
    return path.is_file() and path.stem.endswith(hash_file(path))


def _delete_corrupt_file(path: Path) -> None:
    """DVC's cache may share the inode, and verifies an entry only if it is writable and newer."""
    if path.exists():
        path.chmod(0o644)
        path.touch()
        path.unlink()
