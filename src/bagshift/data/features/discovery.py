"""Finding the feature files below a directory, and resolving a table's references to them."""

import os
import re
from collections import defaultdict
from collections.abc import Container, Iterator
from pathlib import Path

from bagshift.core.errors import InputError, format_names, raise_problems
from bagshift.core.parameters import Parameter
from bagshift.data.features.arrays import is_feature_csv
from bagshift.data.features.files import SUFFIXES
from bagshift.data.features.header import FILE_EXTENSION
from bagshift.data.limits import check_slide_count

type PathParts = tuple[str, ...]

IGNORED_DIRECTORY = re.compile(
    r"patches|tiles|coords|coordinates|slide_features_.*|slide_embeddings|lost\+found"
)
"""Directories in which tools store coordinates or slide-level embeddings."""
SIDECAR_FILE = re.compile(r".*(\.index\.np[yz]|\.coordinates\.npz|[._]coords\.npy)")
EXTRACTION_DIRECTORY = re.compile(r"features_.+|[\d.]+x_\d+px.*|.+-(?!\d{8})[0-9a-f]{8}")
"""Directories that TRIDENT and STAMP name after an encoder or a tiling."""
ID_SEPARATOR = "__"
"""Joins the directories and the stem in the id of a file whose stem is not unique."""


class FeatureFiles(dict[str, Path]):
    """The feature file of each slide id."""

    def __init__(self) -> None:
        self.duplicate_stems: dict[str, list[str]] = {}
        """The relative paths of the files that share each non-unique stem."""
        self.subdirectory_names: set[str] = set()


def find_feature_files(directory: Path, allow_duplicate_stems: bool = False) -> FeatureFiles:
    """Return the feature files below `directory`, by slide id, which is the file's stem.

    Args:
        directory: the root of a recursive search.
        allow_duplicate_stems: accept one stem in several subdirectories, with ids such as
            `site_1__slide`. Without a table to distinguish them, they may be copies of one slide.

    Raises:
        InputError: if there are no feature files, or they come from several extractions.
    """
    if not directory.is_dir():
        problem = "is a file" if directory.exists() else "does not exist"
        raise InputError(
            f"{directory} {problem}. Give {Parameter('features')} the directory of feature files."
        )
    root = directory.absolute()
    candidates = list(_walk_directory(root, (), set()))
    csv_files = [parts for parts in candidates if parts[-1].lower().endswith(".csv")]
    # If there are feature files in another format, CSV files are tables.
    candidates = sorted(set(candidates) - set(csv_files)) or [
        parts for parts in csv_files if is_feature_csv(root.joinpath(*parts))
    ]
    if not candidates:
        raise InputError(
            f"{directory} holds no feature files. These end in {format_names(SUFFIXES, 9)}. "
            "To extract them from slides, use `bagshift extract`."
        )
    check_slide_count(len(candidates), directory)
    subdirectories = sorted({parts[:-1] for parts in candidates})
    extractions = {tuple(filter(EXTRACTION_DIRECTORY.fullmatch, parts)) for parts in subdirectories}
    if len(extractions - {()}) > 1:
        raise _build_ambiguity_error(directory, subdirectories)

    paths_by_stem: dict[str, list[PathParts]] = defaultdict(list)
    for parts in candidates:
        paths_by_stem[parts[-1].rpartition(".")[0]].append(parts)
    files, problems = FeatureFiles(), []
    files.subdirectory_names = {name for parts in subdirectories for name in parts}
    for stem, paths in paths_by_stem.items():
        if len(parents := sorted({parts[:-1] for parts in paths})) > 1:
            if not allow_duplicate_stems:
                raise _build_ambiguity_error(directory, parents, f", each with a slide {stem!r}")
            files.duplicate_stems[stem] = ["/".join(parts) for parts in paths]
        for parts in paths:
            slide_id = ID_SEPARATOR.join([*parts[:-1], stem]) if len(parents) > 1 else stem
            if slide_id in files:
                problems.append(
                    f"Slide {slide_id!r} has two files in {root.joinpath(*parts[:-1])}: "
                    f"{files[slide_id].name} and {parts[-1]}. Keep one."
                )
            files[slide_id] = root.joinpath(*parts)
    raise_problems(problems)
    return files


def _walk_directory(directory: Path, prefix: PathParts, visited: set[Path]) -> Iterator[PathParts]:
    """Yield the relative path of each candidate file. Symlinked directories are visited once."""
    if (real_path := directory.resolve()) in visited:
        return
    visited.add(real_path)
    try:
        with os.scandir(directory) as listing:
            entries = {entry.name: entry.is_dir() for entry in listing if entry.name[0] != "."}
    except OSError as error:
        raise InputError(f"{directory} cannot be read: {error.strerror}.") from error
    if "h5_files" in entries:
        # CLAM writes each bag twice, and only the HDF5 copy has coordinates.
        entries.pop("pt_files", None)
    for name, is_directory in sorted(entries.items()):
        if name.lower().endswith(SUFFIXES) and is_directory == name.lower().endswith(".zarr"):
            if not SIDECAR_FILE.fullmatch(name):
                yield (*prefix, name)
        elif is_directory and not IGNORED_DIRECTORY.fullmatch(name):
            yield from _walk_directory(directory / name, (*prefix, name), visited)


def _build_ambiguity_error(
    directory: Path, subdirectories: list[PathParts], detail: str = ""
) -> InputError:
    names = format_names(("/".join(parts) or "." for parts in subdirectories), 20)
    return InputError(
        f"{directory} contains several feature directories{detail}: {names}. Give "
        f"{Parameter('features')} one of them."
    )


def resolve_slide_id(reference: str, slide_ids: Container[str]) -> str:
    """Return the slide id for `reference`, which may include directories and a file extension.

    Raises:
        InputError: if `reference` is a stem that several files share.
    """
    if reference in slide_ids:
        return reference
    files = slide_ids if isinstance(slide_ids, FeatureFiles) else FeatureFiles()
    *directories, stem = reference.replace("\\", "/").split("/")
    while stem not in slide_ids and FILE_EXTENSION.search(stem):
        stem = FILE_EXTENSION.sub("", stem)
    for start in range(len(directories)):
        if (qualified_id := ID_SEPARATOR.join([*directories[start:], stem])) in slide_ids:
            return qualified_id
    if stem in files.duplicate_stems:
        if directories or stem in slide_ids:
            return reference if directories else stem
        raise InputError(
            f"Slide {reference!r} could be any of {format_names(files.duplicate_stems[stem])}. Add "
            f"its directory in the table, or give {Parameter('features')} one of these directories."
        )
    # The same stem in another subdirectory is a different slide.
    if stem in files and directories and directories[-1] in files.subdirectory_names:
        return stem if directories[-1] in files[stem].parent.parts else reference
    return stem if stem in slide_ids or FILE_EXTENSION.search(reference) else reference
