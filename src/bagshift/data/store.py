"""The feature store: a cohort converted, validated and fingerprinted once, for fast reads."""

import filecmp
import io
import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import h5py
import pandas as pd

from bagshift.core.atomic_io import (
    LOCK_FILE,
    check_format_version,
    read_json,
    write_atomically,
    write_json,
)
from bagshift.core.errors import InputError, raise_problems
from bagshift.core.output_directory import STORE_FILES, OutputDirectory, is_store
from bagshift.core.progress import track_progress
from bagshift.data.bag import Bag
from bagshift.data.cohort import Cohort, read_source
from bagshift.data.features.files import BagFile
from bagshift.data.features.hdf5 import BAG_FORMAT, FORMAT_KEY
from bagshift.data.features.header import find_feature_dim_conflicts
from bagshift.migrations import upgrade_store_1
from bagshift.parallel import Compute

STORE_FORMAT = 2
SETTINGS_FILE, TABLE_FILE = STORE_FILES
SPLITS_FILE = "splits.parquet"
SLIDE_FILE_SUFFIXES = {"features": ".h5", "thumbnails": ".jpg"}
"""The subdirectories that hold one file per slide."""
SERIAL_COMPUTE = Compute()


class BagSummary(NamedTuple):
    """The columns that the store adds to the cohort's table."""

    fingerprint: str
    n_patches: int
    n_features: int


SUMMARY_COLUMNS = list(BagSummary._fields)


def write_bag(path: str | Path, bag: Bag) -> None:
    """Write `bag` as HDF5, deterministically. Evidence is omitted, so training cannot read it."""
    # libhdf5 may fail to close a file on a full disk, so it writes to memory.
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file.attrs[FORMAT_KEY] = BAG_FORMAT
        file.attrs["simulated"] = bag.simulated
        if bag.extraction is not None:
            file.attrs["bagshift_extraction"] = json.dumps(bag.extraction, sort_keys=True)
        file.create_dataset("features", data=bag.features, track_times=False)
        if bag.names is not None:
            file.create_dataset(
                "names", data=bag.names, dtype=h5py.string_dtype(), track_times=False
            )
        if bag.coords is not None:
            width, height = bag.extent or (None, None)
            geometry = {
                "step": bag.stored_step,
                "footprint": bag.stored_footprint,
                "unit": bag.unit,
                "resampled": bag.resampled or None,
                "mpp": bag.mpp,
                "level0_width": width,
                "level0_height": height,
                "bounds_origin": bag.bounds_origin if any(bag.bounds_origin) else None,
            }
            coords = file.create_dataset("coords", data=bag.coords, track_times=False)
            coords.attrs.update(
                {key: value for key, value in geometry.items() if value is not None}
            )
    with write_atomically(Path(path)) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def write_store(
    directory: str | Path,
    cohort: Cohort,
    compute: Compute = SERIAL_COMPUTE,
    *,
    earlier: Path | None = None,
    unchanged: Collection[str] = (),
) -> None:
    """Write a store of `cohort`. A store at `directory` is replaced only if that succeeds.

    A store is too large to hash for a manifest, so it is built in a sibling directory, and the two
    are swapped. Files and results that the user put inside the replaced store are kept.

    Args:
        directory: the store's path.
        cohort: the slides. Patient bags are stored per slide, and joined by `open_store`.
        compute: where the bags are converted.
        earlier: a previous store, possibly `directory`. Equal bags are hard-linked to its files.
        unchanged: ids of slides that are known to equal those in `earlier`, and are not read.

    Raises:
        InputError: if `directory` is neither empty nor a store, or a bag is invalid.
    """
    directory = Path(directory).resolve()
    OutputDirectory(directory, "store").check_writable()
    if not is_store(directory) and any(path.name != LOCK_FILE for path in directory.glob("*")):
        raise InputError(f"{directory} is not a store, and is not empty. Use an empty directory.")
    workspace = directory.with_name(f".{directory.name}.building")
    staging, backup = workspace / "new", workspace / "old"
    with OutputDirectory(workspace, "store").lock():
        try:
            _finish_swap(directory, backup)
            if staging.exists():
                shutil.rmtree(staging)
            _build_store(staging, cohort, compute, earlier and earlier.absolute(), unchanged)
            if directory.exists():
                directory.rename(backup)
            staging.rename(directory)
        finally:
            _finish_swap(directory, backup)
            shutil.rmtree(workspace, ignore_errors=True)


def open_store(directory: str | Path) -> Cohort:
    """Return the stored cohort, whose bags are read lazily.

    Raises:
        InputError: if the store is incomplete, damaged or from a later release.
    """
    directory = Path(directory).absolute()
    if not is_store(directory):
        raise InputError(f"{directory} is not a complete store. Build it again.")
    try:
        settings = read_json(directory / SETTINGS_FILE)
        check_format_version(settings["format"], STORE_FORMAT, directory)
        table = pd.read_parquet(directory / TABLE_FILE)
        if settings["format"] == 1:
            table, settings = upgrade_store_1(table, settings)
        elif settings["other_splits"]:
            settings["other_splits"] = pd.read_parquet(directory / SPLITS_FILE)
        else:
            settings["other_splits"] = pd.DataFrame()
    except InputError:
        raise
    except (OSError, KeyError, ValueError) as error:
        raise InputError(f"The store {directory} is damaged ({error}). Build it again.") from error
    features = directory / "features"
    fingerprints = zip(table["slide_id"].tolist(), table["fingerprint"].tolist(), strict=True)
    cohort = Cohort(
        table,
        {
            slide_id: BagFile(features / f"{slide_id}.h5", fingerprint=fingerprint)
            for slide_id, fingerprint in fingerprints
        },
        classes=tuple(settings["classes"]) if settings["classes"] else None,
        ordinal=settings["ordinal"],
        notes=tuple(settings["notes"]),
        origins=settings["origins"],
        task_name=settings["task"],
        unknown_patients=frozenset(settings["unknown_patients"]),
        patient_candidates=tuple(settings["patient_candidates"]),
        other_splits=settings["other_splits"],
    )
    return cohort.by_patient() if settings["bag"] == "patient" else cohort


def _finish_swap(directory: Path, backup: Path) -> None:
    """Dispose of `backup`, the replaced store: restore it if the new one never arrived."""
    if not backup.exists():
        return
    if is_store(directory):
        for path in list(_find_foreign_paths(backup)):
            target = directory / path.relative_to(backup)
            target.parent.mkdir(exist_ok=True)
            path.rename(target)
        shutil.rmtree(backup)
    else:
        if directory.exists():
            shutil.rmtree(directory)
        backup.rename(directory)


def _find_foreign_paths(store: Path) -> Iterator[Path]:
    """Yield the files and directories in `store` that `write_store` does not write."""
    for path in store.iterdir():
        if suffix := SLIDE_FILE_SUFFIXES.get(path.name):
            children = [] if path.is_symlink() else path.iterdir()
            yield from (child for child in children if child.suffix != suffix)
        elif path.name not in (*STORE_FILES, SPLITS_FILE, LOCK_FILE):
            yield path


def _build_store(
    directory: Path,
    cohort: Cohort,
    compute: Compute,
    previous_store: Path | None,
    unchanged_ids: Collection[str],
) -> None:
    bag_level, cohort = cohort.bag, cohort.by_slide()
    summaries = {}
    if previous_store and (reusable_ids := set(unchanged_ids).intersection(cohort.ids)):
        summaries = _reuse_bags(previous_store, reusable_ids, directory)
    pending_ids = [slide_id for slide_id in cohort.ids if slide_id not in summaries]
    jobs = [(cohort.slide_source(slide_id), directory, previous_store) for slide_id in pending_ids]
    results = track_progress(compute.map(_convert_bag, jobs), "Storing bags", len(jobs))
    problems = []
    for slide_id, result in zip(pending_ids, results, strict=True):
        if isinstance(result, str):
            problems.append(result)
        else:
            summaries[slide_id] = result
    feature_dims = {slide_id: summary.n_features for slide_id, summary in summaries.items()}
    raise_problems(problems + find_feature_dim_conflicts(feature_dims))
    table = cohort.table.drop(columns=SUMMARY_COLUMNS, errors="ignore").join(
        pd.DataFrame([summaries[slide_id] for slide_id in cohort.ids], columns=SUMMARY_COLUMNS)
    )
    directory.mkdir(exist_ok=True)
    table.to_parquet(directory / TABLE_FILE, index=False)
    split_columns = [column for column in cohort.other_splits if column in table]
    if split_columns:
        splits = cohort.other_splits[split_columns].reindex(cohort.ids, fill_value=0)
        splits.to_parquet(directory / SPLITS_FILE)
    settings = {
        "format": STORE_FORMAT,
        "classes": cohort.classes,
        "ordinal": cohort.ordinal,
        "notes": cohort.notes,
        "origins": dict(cohort.origins),
        "task": cohort.task_name,
        "bag": bag_level,
        "unknown_patients": sorted(cohort.unknown_patients.intersection(cohort.ids)),
        "patient_candidates": cohort.patient_candidates,
        "other_splits": split_columns,
    }
    write_json(directory / SETTINGS_FILE, settings)


def _get_slide_paths(slide_id: str) -> list[Path]:
    """Return the relative paths of a slide's features and of its thumbnail."""
    return [Path(name, slide_id + suffix) for name, suffix in SLIDE_FILE_SUFFIXES.items()]


def _reuse_bags(
    previous_store: Path, slide_ids: set[str], directory: Path
) -> dict[str, BagSummary]:
    """Link those of `slide_ids` that `previous_store` has, and return their summaries."""
    if not is_store(previous_store):
        return {}
    summaries = {}
    table = open_store(previous_store).by_slide().table
    for slide_id, *values in table[["slide_id", *SUMMARY_COLUMNS]].itertuples(index=False):
        features_path, thumbnail_path = _get_slide_paths(slide_id)
        if slide_id in slide_ids and (previous_store / features_path).is_file():
            summaries[slide_id] = BagSummary(*values)
            _link_or_copy(previous_store / features_path, directory / features_path)
            if (previous_store / thumbnail_path).is_file():
                _link_or_copy(previous_store / thumbnail_path, directory / thumbnail_path)
    return summaries


def _link_or_copy(source: Path, target: Path) -> None:
    with write_atomically(target) as temporary_path:
        try:
            os.link(source, temporary_path)
        except OSError:  # The file system has no hard links.
            shutil.copyfile(source, temporary_path)


def _convert_bag(job: tuple[BagFile | Bag, Path, Path | None]) -> BagSummary | str:
    """Store one bag and return its summary, or return an error message."""
    source, directory, previous_store = job
    try:
        bag = read_source(source)
    except InputError as error:
        return str(error)
    if not bag.id or bag.id.startswith(".") or Path(bag.id).name != bag.id:
        return f"The slide id {bag.id!r} cannot be a file's name. Rename the slide."
    features_path, thumbnail_path = _get_slide_paths(bag.id)
    write_bag(target := directory / features_path, bag)
    with suppress(FileNotFoundError):
        if previous_store and filecmp.cmp(previous_store / features_path, target, shallow=False):
            _link_or_copy(previous_store / features_path, target)
    if bag.thumbnail is not None:
        with write_atomically(directory / thumbnail_path) as temporary_path:
            shutil.copyfile(bag.thumbnail, temporary_path)
    return BagSummary(bag.fingerprint, len(bag), bag.features.shape[1])
