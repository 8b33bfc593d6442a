"""The dependencies that DVC cannot track: the user's files at any path, and library versions.

`work/inputs.json` identifies the files by content, so dvc.lock is the same on every machine. Each
stage of dvc.yaml lists the entries that it depends on. Its keys are part of the stored format.
"""

import logging
import os
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from bagshift.config.study import EVALUATION_ONLY_FIELDS
from bagshift.config.training import FINE_TUNED
from bagshift.core.atomic_io import read_json, write_json
from bagshift.core.errors import raise_problems
from bagshift.core.hashing import hash_file, hash_json
from bagshift.core.import_utils import find_source_dependencies
from bagshift.core.progress import track_progress
from bagshift.models.source import find_module_file
from bagshift.selection.parser import selector
from bagshift.slides.settings import find_encoder_directory
from bagshift.study import layout
from bagshift.study.params import Params
from bagshift.tracking.store import find_study_root

logger = logging.getLogger("bagshift")

VERSIONS = {"features": 1, "store": 1, "split": 1, "weights": 1, "predictions": 2}
"""Increment one when the same inputs come to give another result. Studies then repeat that step."""

DIGEST_CACHE = layout.LOCAL / "digests.json"
RECORDED_PATHS = layout.LOCAL / "paths.json"
COHORT_FILE_KEYS = ("features", "labels", "slide_table", "splits")
SPLIT_CHECKED_KEYS = ("level", "scan", "max_drop", "threshold", "positive", "allow_seen")
"""The keys of `evaluate` that `split` validates against the cohorts, before training."""
FACTORY_PREFIX = "the module of "
TIMESTAMP_RESOLUTION_NS = 2 * 10**9
"""A file that changed more recently could change again and keep its timestamps."""


def describe_inputs(params: Params) -> dict[str, Any]:
    """Return the content of inputs.json. A file that is not on this machine keeps its entry."""
    files = _fingerprint_user_files(params)

    def replace_paths(value: Any, name: str) -> Any:
        if isinstance(value, dict):
            return {key: replace_paths(child, f"{name}.{key}") for key, child in value.items()}
        return files[name]["content"] if name in files else value

    def hash_selector_files(expressions: Iterable[str]) -> dict[str, str]:
        return {
            expression: hash_json(entries)
            for expression in expressions
            if (entries := [files[name] for name in files if name.startswith(f"{expression}: ")])
        }

    def hash_user_model(architecture: str, keywords: dict[str, Any]) -> str:
        source, options = str(keywords["source"]), dict(keywords, source=None, weights=None)
        content = [options, VERSIONS["weights"]]
        if _get_factory_key(source) in files:
            content += [source.rpartition(":")[2], files[_get_factory_key(source)]["content"]]
        if architecture == FINE_TUNED:
            content.append(files["train.init_checkpoint"]["content"])
        return hash_json(content)

    values = params.model_dump(mode="json")
    data, revisions = replace_paths(values["data"], "data"), _find_hub_revisions(params)
    models = {name: hash_user_model(name, kw) for name, kw in params.train.user_models.items()}
    test_labels = {
        name: {key: source.pop(key) for key in EVALUATION_ONLY_FIELDS}
        for name, source in ({"test": data} | data["external"]).items()
    }
    features = [source.features for source in params.cohort_sources.values()]
    return {
        "preparation": {
            **replace_paths(values["prepare"], "prepare"),
            "read_from": [str(path) for path in features if path.is_relative_to(layout.PREPARED)],
            "skip_missing": params.data.skip_missing,
            "version": VERSIONS["features"],
            **revisions["preparation"],
        },
        "cohorts": data | {"version": VERSIONS["store"]} | revisions["cohorts"],
        "splitting": {
            "version": VERSIONS["split"],
            **({"adaptive": values["evaluate"]["adaptive"]} if params.calibrates else {}),
            "columns": [f"{key}: {column}" for key, column in params.list_columns()],
            "checked": hash_json(
                [params.audited, params.training_policies]
                + [values["evaluate"][key] for key in SPLIT_CHECKED_KEYS]
            ),
        },
        "test_labels": test_labels,
        "training": {
            "selectors": hash_selector_files([*params.training_policies, *params.views.restricted]),
            "version": VERSIONS["weights"],
            "torch": version("torch").partition("+")[0],
            **({"models": models} if models else {}),
        },
        "audit": {
            "selectors": hash_selector_files(params.audited),
            "version": VERSIONS["predictions"],
            "bagshift": version("bagshift"),
        },
        "files": files,
    }


def read_inputs() -> dict[str, Any]:
    """Return what the `check` stage last wrote."""
    return dict(read_json(layout.INPUTS))


def find_missing_files(params: Params, *key_suffixes: str) -> list[str]:
    """Return a problem for each absent file whose parameter ends in one of `key_suffixes`."""
    return [
        f"This change needs {name}, and {path} does not exist. Copy it to this machine or, if "
        "nothing was meant to change, run `dvc pull`."
        for name, path in _list_user_paths(params).items()
        if name.endswith(key_suffixes) and not path.exists()
    ]


def hash_files(paths: Iterable[Path]) -> dict[Path, str]:
    """Return each file's digest, from a cache unless its size, mtime or ctime has changed.

    The ctime is compared because, unlike the mtime, no tool can reset it.
    """
    cache, start_ns = read_local_state(DIGEST_CACHE), time.time_ns()
    stats = {path: path.stat() for path in paths}
    signatures = {path: [s.st_size, s.st_mtime_ns, s.st_ctime_ns] for path, s in stats.items()}
    entries = {path: cache.get(str(path.absolute()), [None]) for path in stats}
    digests = {path: entry[0] for path, entry in entries.items() if entry[1:] == signatures[path]}
    if uncached := [path for path in stats if path not in digests]:
        with ThreadPoolExecutor(4) as pool:
            results = track_progress(pool.map(hash_file, uncached), "Fingerprinting", len(uncached))
            digests |= dict(zip(uncached, results, strict=True))
        for path in uncached:
            if stats[path].st_ctime_ns < start_ns - TIMESTAMP_RESOLUTION_NS:
                cache[str(path.absolute())] = [digests[path], *signatures[path]]
        write_json(DIGEST_CACHE, cache)
    return digests


def read_local_state(path: Path) -> dict[str, Any]:
    """Return a JSON file's content, or {}. A `dvc exp` workspace inherits the study root's file."""
    return next(
        (read_json(file) for file in (path, find_study_root() / path) if file.is_file()), {}
    )


def walk_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory` in sorted order, following links and skipping dotfiles."""
    visited = set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        if (real_path := os.path.realpath(parent)) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(
            name for name in subdirectories if name[0] != "." and name != "__pycache__"
        )
        paths = (Path(parent, name) for name in sorted(names) if name[0] != ".")
        yield from filter(Path.is_file, paths)


def _list_user_paths(params: Params) -> dict[str, Path]:
    """Return the files and directories that a study reads and does not create, by parameter."""
    prepare = params.prepare
    paths = {"prepare.simulation": prepare.simulation, "prepare.slides": prepare.slides}
    if prepare.extract:
        paths |= _locate_encoder("prepare.extract.encoder", prepare.extract.encoder)
        paths["prepare.extract.mpp_table"] = prepare.extract.mpp_table
        paths["prepare.extract.coords"] = prepare.extract.coords
    paths["data.splits"] = params.data.splits
    paths["train.init_checkpoint"] = params.train.init_checkpoint
    for factory in params.train.factories:
        module_file = find_module_file(factory)
        paths[_get_factory_key(factory)] = module_file or Path(factory.rpartition(":")[0])
    for name, source in params.cohort_sources.items():
        section = "data" if name is None else f"data.external.{name}"
        for key in ("features", "labels", "slide_table", *EVALUATION_ONLY_FIELDS):
            paths[f"{section}.{key}"] = getattr(source, key)
    if reports := params.data.reports:
        paths["data.reports.texts"] = reports.texts
        paths["data.reports.embeddings"] = reports.embeddings
        paths |= _locate_encoder("data.reports.encoder", reports.encoder)
    for expression in [*params.training_policies, *params.audited]:
        files = [path for node in selector(expression).walk() for path in node.files()]
        for number, path in enumerate(dict.fromkeys(files), 1):
            paths[f"{expression}: file {number}"] = path
    return {
        key: path
        for key, path in paths.items()
        if path and not path.is_relative_to(layout.PREPARED)
    }


def _get_factory_key(reference: str) -> str:
    return f"{FACTORY_PREFIX}{Path(reference).name}"


def _list_member_files(key: str, path: Path) -> list[Path]:
    """Return the files whose content the parameter `key` stands for."""
    if not path.is_file():
        return list(walk_files(path))
    if key.startswith(FACTORY_PREFIX):
        return find_source_dependencies(path)
    if key == "train.init_checkpoint":  # DSMIL's thresholds and CLAM's splits are read with it.
        companions = [path.with_suffix(".json"), *sorted(path.parent.glob("splits_*.csv"))]
        return [path, *filter(Path.is_file, companions)]
    return [path]


def _find_hub_revisions(params: Params) -> dict[str, dict[str, str]]:
    """Return the commit of each encoder on the hub, by the entry of inputs.json that it affects.

    The recorded commit stays if the hub cannot be reached, or if there is nothing here to encode.
    """
    prepare, reports, encoders = params.prepare, params.data.reports, {}
    if prepare.slides and prepare.extract and prepare.extract.encoder.startswith("hf-hub:"):
        encoders["preparation"] = prepare.extract.encoder.removeprefix("hf-hub:"), prepare.slides
    if reports and reports.texts and reports.encoder and not reports.embeddings:
        encoders["cohorts"] = reports.encoder, reports.texts
    previous = read_local_state(layout.INPUTS)
    revisions: dict[str, dict[str, str]] = {"preparation": {}, "cohorts": {}}
    for entry, (encoder, input_path) in encoders.items():
        key, (name, _, revision) = f"revision of {encoder}", encoder.partition("@")
        commit = previous.get(entry, {}).get(key)
        if input_path.exists() and not find_encoder_directory(encoder):
            os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
            with suppress(ImportError, OSError, ValueError):  # Loading it reports the cause.
                from huggingface_hub import hf_hub_download

                path = hf_hub_download(name, "config.json", revision=revision or None)
                commit = Path(path).parent.name
        revisions[entry] = {key: commit} if commit else {}
    return revisions


def _locate_encoder(key: str, encoder: str | None) -> dict[str, Path | None]:
    """Map `key` to a local encoder's directory, even in a clone that lacks the recorded one."""
    directory = find_encoder_directory(encoder)
    previous_entry = read_local_state(layout.INPUTS).get("files", {}).get(key, {})
    if encoder and previous_entry.get("name") == Path(encoder).name and ":" not in encoder[2:]:
        directory = directory or Path(encoder)
    return {key: directory}


def _fingerprint_user_files(params: Params) -> dict[str, dict[str, str]]:
    """Return the name and the content hash of each user file or directory, by parameter."""
    paths, recorded_paths = _list_user_paths(params), read_local_state(RECORDED_PATHS)
    previous_entries = read_local_state(layout.INPUTS).get("files", {})
    portable_paths = {key: _make_portable(path) for key, path in paths.items()}
    missing_keys = [key for key, path in paths.items() if not path.exists()]
    # A clone may lack the paths that were recorded. Any other missing path is an error.
    raise_problems(
        [
            f"{layout.PARAMS}: {key} is {paths[key]}, which does not exist. Correct it or, in a "
            "clone of a study that has run, do `dvc pull` first."
            for key in missing_keys
            if previous_entries.get(key, {}).get("name") != paths[key].name
            or recorded_paths.get(key, portable_paths[key]) != portable_paths[key]
        ]
    )
    if missing_keys:
        logger.info("Not on this machine, so taken to be unchanged: %s.", ", ".join(missing_keys))
    files = {
        key: _list_member_files(key, path) for key, path in paths.items() if key not in missing_keys
    }
    digests = hash_files(file for members in files.values() for file in members)
    write_json(RECORDED_PATHS, recorded_paths | {key: portable_paths[key] for key in files})

    def make_entry(key: str) -> dict[str, str]:
        content = {
            file.relative_to(paths[key], walk_up=True).as_posix(): digests[file]
            for file in files[key]
        }
        return {"name": paths[key].name, "content": hash_json(content)}

    return {key: make_entry(key) if key in files else previous_entries[key] for key in paths}


def _make_portable(path: Path) -> str:
    """Return `path` relative to the study if it is inside it, so that moving the study keeps it."""
    for directory in (Path.cwd(), find_study_root()):
        if path.is_relative_to(directory):
            return str(path.relative_to(directory))
    return str(path)
