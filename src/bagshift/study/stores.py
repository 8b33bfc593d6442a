"""A study's feature stores, which may hold terabytes, and so are hard-linked and never copied.

DVC deletes a stage's outputs before it runs, and with `persist` it copies every file instead. So
each store has a backup of hard links outside DVC's outputs, which `ingest` starts from.
"""

import os
import shutil
from collections import defaultdict
from collections.abc import Mapping
from itertools import chain
from pathlib import Path

from bagshift.config.study import CohortSource
from bagshift.core.atomic_io import PARTIAL_SUFFIX, remove_partial_files, write_json
from bagshift.core.hashing import hash_json
from bagshift.core.output_directory import is_store
from bagshift.core.progress import track_progress
from bagshift.data.cohort import Cohort
from bagshift.data.feature_spec import FeatureSpec
from bagshift.data.features.files import BagFile
from bagshift.data.store import write_store
from bagshift.study import inputs, layout
from bagshift.study.params import Params
from bagshift.tracking.store import find_study_root

BACKUP = layout.LOCAL / "held"
STORED_FILES = layout.LOCAL / "stored.json"
"""For each hash of a slide's source files, the signature of the stored file made from them."""
SPEC_CACHE = layout.LOCAL / "feature_specs.json"
"""The `FeatureSpec` of each stored file, by a hash of its slide id and its signature."""


def back_up_stores() -> None:
    for directory in (layout.STORE, layout.EXTERNAL):
        if directory.exists():  # Otherwise the backup may be the only copy.
            link_tree(directory, BACKUP / directory.name)


def restore_stores() -> None:
    """Restore the stores that DVC has just deleted, so that a failed `ingest` keeps them."""
    for directory in (layout.STORE, layout.EXTERNAL):
        if not directory.exists():
            link_tree(BACKUP / directory.name, directory)


def write_stores(params: Params, cohorts: Mapping[str | None, Cohort]) -> None:
    """Write a store for each cohort. Only slides whose source files have changed are read."""
    previous_signatures, signatures = inputs.read_local_state(STORED_FILES), dict[str, list[int]]()
    for name, cohort in cohorts.items():
        directory = layout.get_store_directory(name)
        hashes = _hash_source_files(params.cohort_sources[name], cohort)
        backup = BACKUP / directory.relative_to(layout.WORK)
        previous_store = next(filter(is_store, (backup, find_study_root() / backup)), directory)
        write_store(
            directory,
            cohort,
            params.inference_compute,
            earlier=previous_store if is_store(previous_store) else None,
            unchanged=[
                slide_id
                for slide_id, key in hashes.items()
                if previous_signatures.get(key) == _get_signature(previous_store, slide_id)
            ],
        )
        signatures |= {key: _get_signature(directory, slide_id) for slide_id, key in hashes.items()}
    write_json(STORED_FILES, signatures)
    # DVC warns of an empty output, and most studies have no external cohort.
    write_json(layout.EXTERNAL / ".cohorts.json", list(params.data.external))
    for directory in layout.EXTERNAL.iterdir():
        if directory.is_dir() and directory.name not in cohorts:
            shutil.rmtree(directory)
    back_up_stores()


def read_feature_specs(
    cohorts: Mapping[str | None, Cohort],
) -> dict[str | None, dict[str, FeatureSpec]]:
    """Return each stored slide's spec, by cohort and id. Only new or changed files are read."""
    previous_cache, cache = inputs.read_local_state(SPEC_CACHE), {}
    specs: dict[str | None, dict[str, FeatureSpec]] = {name: {} for name in cohorts}
    for name, cohort in cohorts.items():
        for slide_id in track_progress(cohort.ids, "Checking features", len(cohort)):
            key = hash_json([slide_id, _get_signature(layout.get_store_directory(name), slide_id)])
            cache[key] = (
                previous_cache.get(key) or FeatureSpec.from_bag(cohort[slide_id]).model_dump()
            )
            specs[name][slide_id] = FeatureSpec.parse(cache[key])
    write_json(SPEC_CACHE, cache)
    return specs


def link_tree(source: Path, target: Path) -> None:
    """Replace `target` with hard links to the files of `source`. If linking fails, delete it."""
    if _list_inodes(source) == _list_inodes(target):
        return
    remove_partial_files(target.parent)
    staging = target.with_name(f".{target.name}{PARTIAL_SUFFIX}")
    shutil.rmtree(target, ignore_errors=True)
    try:
        shutil.copytree(source, staging, copy_function=os.link)
    except OSError:
        shutil.rmtree(staging, ignore_errors=True)
    else:
        staging.rename(target)


def _list_inodes(directory: Path) -> dict[Path, int]:
    files = filter(Path.is_file, directory.rglob("*"))
    return {file.relative_to(directory): file.stat().st_ino for file in files}


def _get_signature(store: Path, slide_id: str) -> list[int]:
    """Return the inode, size and mtime of a slide's stored file, or [] if there is none."""
    if not (path := store / "features" / f"{slide_id}.h5").exists():
        return []
    stat = path.stat()
    return [stat.st_ino, stat.st_size, stat.st_mtime_ns]


def _hash_source_files(source: CohortSource, cohort: Cohort) -> dict[str, str]:
    """Return, for each slide, a hash of the files and settings that its stored bag depends on."""
    paths = {key: bag.path for key, bag in cohort.sources.items() if isinstance(bag, BagFile)}
    stems, sidecars, shared_files = {path.stem for path in paths.values()}, defaultdict(list), []
    # A bag's coordinates, settings or thumbnail may be in sibling directories.
    for parent in {path.parent.parent for path in paths.values()}:
        for file in [*parent.glob("patches/*"), *parent.glob("thumbnails/*")]:
            sidecars[file.stem.removesuffix("_patches")].append(file)
    for file in inputs.walk_files(source.features):
        if (stem := file.stem.removesuffix("_patches")) in stems:
            sidecars[stem].append(file)
        elif file.suffix == ".json":
            shared_files.append(file)
    dependencies = {
        slide_id: [*inputs.walk_files(path), *sorted(sidecars[path.stem]), *shared_files]
        for slide_id, path in paths.items()
    }
    digests = inputs.hash_files(filter(Path.is_file, chain.from_iterable(dependencies.values())))
    settings = [source.step, source.footprint, source.mpp, inputs.VERSIONS["store"]]
    return {
        slide_id: hash_json([slide_id, settings, list(map(digests.get, files))])
        for slide_id, files in dependencies.items()
    }
