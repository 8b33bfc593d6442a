"""`OutputDirectory`, which decides what a command may replace, and replaces it atomically."""

import logging
import shutil
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from itertools import count
from os.path import lexists
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from filelock import FileLock, Timeout

from bagshift.core.atomic_io import (
    LOCK_FILE,
    PARTIAL_SUFFIX,
    check_format_version,
    read_json,
    remove_partial_files,
    write_json,
)
from bagshift.core.errors import InputError, format_names
from bagshift.core.hashing import hash_file

logger = logging.getLogger("bagshift")

type OutputKind = Literal[
    "audit",
    "comparison",
    "rule",
    "predictions",
    "monitoring",
    "store",
    "features",
    "simulation",
    "study",
    "model",
    "heatmaps",
]

KIND_DESCRIPTIONS: dict[str | None, str] = {
    "audit": "an audit",
    "comparison": "a comparison",
    "rule": "a stopping rule",
    "predictions": "predictions",
    "monitoring": "a monitor's rates",
    "store": "a feature store",
    "features": "extracted features",
    "simulation": "a simulated cohort",
    "study": "a study's files",
    "model": "a trained model",
    "heatmaps": "heatmaps",
}
MANIFEST_FILE = ".bagshift-files.json"
MANIFEST_FORMAT = 2
COMMITTED_DIRECTORY = ".bagshift-next"
"""Holds a complete set of new files until they have all replaced the previous set."""
STORE_FILES = ("store.json", "slides.parquet")
"""These identify a feature store, which is too large to hash and so has no manifest."""


@dataclass(frozen=True)
class Manifest:
    """What BagShift wrote to a directory.

    Attributes:
        kind: the kind of result, or None if the directory holds none.
        files: the digest of each file, by relative POSIX path. None if it was not recorded.
    """

    kind: OutputKind | None = None
    files: Mapping[str, str | None] = field(default_factory=dict)

    def write(self, directory: Path) -> None:
        write_json(directory / MANIFEST_FILE, {"format": MANIFEST_FORMAT, **asdict(self)})


class OutputDirectory:
    """A directory that holds one result, which only a result of the same kind may replace.

    A manifest lists the result's files. No other file is ever deleted: one that a new file would
    overwrite is refused, and a listed file that was edited is moved to a `kept-N` subdirectory.

    Args:
        path: the directory, which need not exist.
        kind: the kind of result to write.
    """

    def __init__(self, path: str | Path, kind: OutputKind) -> None:
        self.path = Path(path)
        self.kind = kind

    def check_writable(self, file_names: Iterable[str] = ()) -> None:
        """Raise `InputError` unless this result, with files `file_names`, may be written."""
        for path in (self.path, *self.path.parents):
            if path.is_file():
                raise InputError(f"{path} is a file, not a directory. Choose another path.")
        manifest = _read_manifest(recover_directory(self.path))
        existing = KIND_DESCRIPTIONS.get(manifest.kind, f"a result of kind {manifest.kind!r}")
        if manifest.kind not in (None, self.kind):
            raise InputError(
                f"{self.path} already holds {existing}, and cannot also hold "
                f"{KIND_DESCRIPTIONS[self.kind]}. Choose another directory."
            )
        self._check_conflicts(file_names, manifest.files)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Create the directory and exclude other writers within the block. The lock is reentrant.

        Raises:
            InputError: if it holds another result, or another thread or process has the lock.
        """
        self.check_writable()
        with _lock_directory(self.path):
            # Extraction adds files one at a time and never stages, so its kind is recorded here.
            if self.kind == "features" and not (self.path / MANIFEST_FILE).exists():
                Manifest(self.kind).write(self.path)
            yield

    @contextmanager
    def stage(self, last: str = "") -> Iterator[Path]:
        """Yield an empty staging directory, whose files replace the result if the block succeeds.

        One rename commits the new files, and `recover_directory` can finish the replacement from
        any later point.

        Args:
            last: the file that is removed first and moved in last, so that its presence implies
                a complete result.

        Raises:
            InputError: as `lock` and `check_writable` do. The directory is then unchanged.
        """
        with self.lock(), TemporaryDirectory(PARTIAL_SUFFIX, ".", self.path) as temporary:
            staging = Path(temporary)
            yield staging
            names = [
                path.relative_to(staging).as_posix()
                for path in staging.rglob("*")
                if path.is_file() and path.name not in (MANIFEST_FILE, LOCK_FILE)
            ]
            names.sort(key=lambda name: (name == last, name))
            self.check_writable(names)
            digests = {name: hash_file(staging / name) for name in names}
            Manifest(self.kind, digests).write(staging)
            staging.replace(self.path / COMMITTED_DIRECTORY)
            _apply_commit(self.path)

    def list_files(self) -> list[str]:
        """Return the relative POSIX paths of the files that `stage` last committed."""
        return list(_read_manifest(recover_directory(self.path)).files)

    def _check_conflicts(self, file_names: Iterable[str], listed_files: Container[str]) -> None:
        conflicts = set()
        for name in file_names:
            for parent in _list_parents(name):
                path = self.path / parent
                if (path / MANIFEST_FILE).exists():
                    raise InputError(
                        f"{path} holds another result, and {name!r} would be written into it. "
                        "Choose another directory."
                    )
                if path.is_symlink() or path.is_file():
                    conflicts.add(str(parent))
            if name not in listed_files and lexists(self.path / name):
                conflicts.add(name)
        if conflicts:
            raise InputError(
                f"{self.path} already holds {format_names(sorted(conflicts))}, which BagShift did "
                "not write. Choose another directory."
            )


def recover_directory(directory: Path) -> Path:
    """Finish an interrupted replacement, and return `directory`. Call this before reading it."""
    if (directory / COMMITTED_DIRECTORY).exists():
        with _lock_directory(directory):
            _apply_commit(directory)
    return directory


def is_store(directory: Path) -> bool:
    """Return whether `directory` holds a complete feature store."""
    return all((directory / name).is_file() for name in STORE_FILES)


def _infer_kind(directory: Path, files: Collection[str]) -> OutputKind | None:
    """Return the kind of a manifest of 0.1.0 or 0.2.0, which lists only its `files`."""
    if "answers.csv" in files:
        return "predictions"
    if "summary.json" in files:
        return "comparison" if _has_json_key(directory / "summary.json", "compared") else "audit"
    if "labels.csv" in files:
        return "simulation"
    if "rule.json" in files:
        return "rule"
    return "study" if files else None


def _has_json_key(path: Path, key: str) -> bool:
    try:
        return key in read_json(path)
    except OSError, ValueError, TypeError:
        return False


def _read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST_FILE
    if not path.exists():
        if is_store(directory):
            return Manifest("store")
        is_rule = _has_json_key(directory / "rule.json", "bagshift")  # 0.2.0 wrote it no manifest.
        return Manifest("rule", {"rule.json": None}) if is_rule else Manifest()
    try:
        content = read_json(path)
        if isinstance(content, list):  # Format 1 has names and no digests.
            content = {"format": 1, "files": dict.fromkeys(content)}
        check_format_version(content["format"], MANIFEST_FORMAT, path)
        files = dict(content["files"])
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}). Choose another directory.") from error
    return Manifest(content.get("kind") or _infer_kind(directory, files), files)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory`, and clean up after any writer that was killed."""
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory.resolve() / LOCK_FILE, is_singleton=True)
    try:
        acquired_lock = lock.acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another BagShift command is writing to {directory}. Wait for it, or choose another "
            "directory."
        ) from None
    with acquired_lock:
        if lock.lock_counter == 1:
            remove_partial_files(directory)
            _apply_commit(directory)
        yield


def _apply_commit(directory: Path) -> None:
    """Replace the listed files of `directory` with the committed ones. Each step is idempotent."""
    committed = directory / COMMITTED_DIRECTORY
    if (committed / MANIFEST_FILE).exists():
        old_files, new_files = _read_manifest(directory).files, _read_manifest(committed).files
        pending = [name for name in new_files if (committed / name).exists()]
        obsolete = [
            name for name in old_files if name not in new_files and _is_owned(directory, name)
        ]
        _remove_files(
            directory,
            {
                name: {old_files.get(name), new_files.get(name)}
                for name in [*reversed(pending), *obsolete]
            },
        )
        for name in [*pending, MANIFEST_FILE]:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (committed / name).replace(directory / name)
    if committed.exists():
        shutil.rmtree(committed)


def _remove_files(directory: Path, expected_digests: Mapping[str, Collection[str | None]]) -> None:
    """Delete each file that has one of its expected digests, and move the others to `kept-N`."""
    backup = next(path for number in count(1) if not lexists(path := directory / f"kept-{number}"))
    moved_names = []
    for name, digests in expected_digests.items():
        path = directory / name
        if path.is_file() and hash_file(path) in digests:
            path.unlink()
        elif lexists(path):
            (backup / name).parent.mkdir(parents=True, exist_ok=True)
            path.replace(backup / name)
            moved_names.append(name)
    parents = {parent for name in expected_digests for parent in _list_parents(name)}
    for parent in sorted(parents, reverse=True):
        with suppress(OSError):  # It is not empty.
            (directory / parent).rmdir()
    if moved_names:
        logger.warning(
            "Kept in %s, as they may hold your edits: %s.", backup, format_names(moved_names)
        )


def _is_owned(directory: Path, name: str) -> bool:
    """Return whether the listed file `name` is inside `directory`, and in no nested result.

    The file itself may be a symbolic link into DVC's cache.
    """
    path = directory / name
    return (
        path.name != ".."
        and path.parent.resolve().is_relative_to(directory.resolve())
        and not any((directory / parent / MANIFEST_FILE).exists() for parent in _list_parents(name))
    )


def _list_parents(name: str) -> tuple[Path, ...]:
    """Return the directories in the relative path `name`: `a/b` and `a` for `a/b/c`."""
    return tuple(Path(name).parents[:-1])
