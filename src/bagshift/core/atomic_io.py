"""Atomic writes of single files, and reads of versioned JSON."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bagshift.core.errors import InputError

PARTIAL_SUFFIX = ".bagshift-partial"
LOCK_FILE = ".bagshift.lock"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files and directories that a killed process left in `directory`."""
    for path in directory.glob(f".*{PARTIAL_SUFFIX}*"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically, as UTF-8 with LF line endings."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: Path, content: Any) -> None:
    """Write `content` atomically as JSON. NaN and infinity raise `ValueError`."""
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def check_format_version(version: object, latest_version: int, source: object) -> None:
    """Raise `InputError` if `source` has a format `version` above `latest_version`, or none."""
    if not isinstance(version, int) or version > latest_version:
        raise InputError(
            f"{source} has format version {version}, and this release reads up to "
            f"{latest_version}. Upgrade BagShift."
        )
