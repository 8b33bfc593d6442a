"""Find what to extract: slides at any depth, or ordinary images in one directory per case."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import tifffile
from openslide import OpenSlide
from pydicom.filereader import read_file_meta_info
from pydicom.uid import VLWholeSlideMicroscopyImageStorage

from bagshift.core.errors import InputError, format_names, raise_problems
from bagshift.core.hashing import hash_file, hash_json
from bagshift.core.parameters import Parameter
from bagshift.data.features.coordinates import find_coordinates
from bagshift.slides.output import is_output_path
from bagshift.slides.resolution import read_mpp_table
from bagshift.slides.settings import MAX_MPP, ExtractSettings

TIFF_SUFFIXES = {".tif", ".tiff"}
IMAGE_SUFFIXES = TIFF_SUFFIXES | {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".webp"}
SLIDE_SUFFIXES = TIFF_SUFFIXES | {
    *(".avs", ".bif", ".czi", ".dcm", ".mrxs", ".ndpi", ".qptiff", ".scn", ".svs", ".svslide"),
    *(".vms", ".vmu"),
    # OpenSlide cannot read these. They are listed so that they fail by name, and are not ignored.
    *(".isyntax", ".kfb", ".vsi"),
}
MAX_CAMERA_PIXEL_COUNT = 25_000_000
"""A larger TIFF is a slide, since microscope cameras have at most about 21 megapixels."""


@dataclass(frozen=True)
class BagSource:
    """A slide or a case, which becomes one bag."""

    id: str
    path: Path
    """A slide's file, or the directory of a DICOM slide or of a case."""
    files: tuple[Path, ...]
    """Every file that holds its pixels."""
    is_case: bool = False
    mpp: float | None = None
    """Its resolution in the setting `mpp_table`, if that lists it."""
    coords_path: Path | None = None
    """Its file under the setting `coords`, if there is one."""

    @property
    def input_files(self) -> tuple[Path, ...]:
        """Every file that its bag depends on."""
        return (*self.files, self.coords_path) if self.coords_path else self.files

    def hash_contents(self) -> str:
        """Return a hash of `input_files`. A file can change and keep its size and timestamp."""
        try:
            return hash_json([[path.name, hash_file(path)] for path in self.input_files])
        except OSError as error:
            raise InputError(
                f"Cannot read {error.filename or self.path}: {error.strerror}."
            ) from error


def find_sources(root: Path, settings: ExtractSettings) -> tuple[list[BagSource], list[Path]]:
    """Return the sources under `root`, sorted by id, and the files that belong to none of them.

    Raises:
        InputError: if there are none, slides and cases are mixed, or two sources share an id.
    """
    if not root.exists():
        raise InputError(f"{root} does not exist. Give a directory of slides, or of cases.")
    entries = _list_entries(root) if root.is_dir() else [root]
    directories = {entry: list(_iterate_files(entry)) for entry in entries if entry.is_dir()}
    top_level_files = [entry for entry in entries if entry not in directories]

    slides = _group_slides(top_level_files)
    for files in directories.values():
        if any(_is_slide_file(path, settings) for path in files):
            slides += _group_slides(files)
    slide_files = {path for slide in slides for path in slide.files}
    cases = [
        BagSource(directory.name, directory, tuple(filter(_is_image_file, files)), is_case=True)
        for directory, files in directories.items()
        if slide_files.isdisjoint(files)
    ]
    case_ids = [case.id for case in cases if case.files]
    if slides and case_ids:
        raise InputError(
            f"{root} holds both slides ({format_names(slide.path.name for slide in slides)}) and "
            f"directories of ordinary images ({format_names(case_ids)}). Their feature dimensions "
            "differ, so extract them separately. If no TIFF is a slide, set tiff_as_images=true."
        )
    if not slides and not case_ids:
        raise InputError(
            f"{root} holds no slides ({' '.join(sorted(SLIDE_SUFFIXES))}) and no directories of "
            "images. Ordinary images go in one directory per case; give their parent directory."
        )
    sources = sorted(slides or cases, key=lambda source: source.id)
    _check_unique_ids(sources)
    used_files = {path for source in sources for path in source.files}
    all_files = [*top_level_files, *(path for files in directories.values() for path in files)]
    return _attach_inputs(sources, settings), [path for path in all_files if path not in used_files]


def _attach_inputs(sources: list[BagSource], settings: ExtractSettings) -> list[BagSource]:
    """Return `sources` with their entries of `mpp_table` and `coords`."""
    if sources[0].is_case:
        for name in ("mpp", "mpp_table", "coords"):
            if getattr(settings, name) is not None:
                raise InputError(
                    f"applies to slides, but {sources[0].path.parent} holds ordinary images.", name
                )
    if settings.mpp_table is not None:
        resolutions = read_mpp_table(settings.mpp_table, [source.id for source in sources])
        sources = [replace(source, mpp=resolutions.get(source.id)) for source in sources]
    if (directory := settings.coords) is not None:
        # Other tools name a.ome.tiff "a.ome".
        sources = [
            replace(
                source,
                coords_path=find_coordinates(directory.absolute(), source.id)
                or find_coordinates(directory.absolute(), source.path.stem),
            )
            for source in sources
        ]
        if not any(source.coords_path for source in sources):
            raise InputError(
                f"{directory} has no coordinate file for any slide, such as {sources[0].id}.h5 or "
                f"{sources[0].id}_patches.h5. Give {Parameter('coords')} the directory `patches`."
            )
    return sources


def _group_slides(files: list[Path]) -> list[BagSource]:
    slides = []
    dicom_files: dict[Path, list[Path]] = defaultdict(list)
    for path in files:
        if _get_suffix(path) == ".dcm":
            if not _is_other_dicom_object(path):
                dicom_files[path.parent].append(path)
        elif _get_suffix(path) in SLIDE_SUFFIXES:
            slide_id = re.sub(r"(?i)(?<=.)\.ome$", "", path.stem)
            slides.append(BagSource(slide_id, path, (path, *_find_companion_files(path))))
    return slides + [
        BagSource(directory.name, directory, tuple(paths))
        for directory, paths in dicom_files.items()
    ]


def _find_companion_files(slide: Path) -> list[Path]:
    """Return the pixel files of a MIRAX or Hamamatsu index file."""
    if _get_suffix(slide) == ".mrxs" and slide.with_suffix("").is_dir():
        return list(_iterate_files(slide.with_suffix("")))
    if _get_suffix(slide) in {".vms", ".vmu"} and os.access(slide, os.R_OK):
        lines = slide.read_text(encoding="utf-8", errors="replace").splitlines()
        names = {line.partition("=")[2].strip() for line in lines}
        return [
            path for path in _list_entries(slide.parent) if path.name in names and path.is_file()
        ]
    return []


def _is_other_dicom_object(path: Path) -> bool:
    """Return whether `path` is valid DICOM but no slide image, such as an annotation or a report.

    A damaged file may be a level of the slide, so it stays, and makes that slide fail.
    """
    with suppress(Exception):  # pydicom's errors for damaged files share no base class.
        sop_class = read_file_meta_info(path).get("MediaStorageSOPClassUID")
        return bool(sop_class) and sop_class != VLWholeSlideMicroscopyImageStorage
    return False


def _is_slide_file(path: Path, settings: ExtractSettings) -> bool:
    """Return whether `path` is a slide. A TIFF may also be an ordinary image of a case."""
    if _get_suffix(path) not in TIFF_SUFFIXES:
        return _get_suffix(path) in SLIDE_SUFFIXES
    if settings.tiff_as_images:
        return False
    if settings.mpp or settings.mpp_table or settings.coords or OpenSlide.detect_format(path):
        return True
    # For a damaged file, tifffile raises errors of many types. Reading it reports the damage.
    with suppress(Exception), tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        has_unit = page.resolutionunit != tifffile.RESUNIT.NONE
        is_calibrated = has_unit and page.get_resolution("MICROMETER")[0] >= 1 / MAX_MPP
        is_large = page.imagewidth * page.imagelength > MAX_CAMERA_PIXEL_COUNT
        return tiff.is_ome or tiff.is_svs or is_calibrated or is_large
    return False


def _is_image_file(path: Path) -> bool:
    return _get_suffix(path) in IMAGE_SUFFIXES


def _check_unique_ids(sources: list[BagSource]) -> None:
    paths_by_id = defaultdict(list)
    for source in sources:
        # Names that differ only in case are one file on macOS and Windows.
        paths_by_id[source.id.casefold()].append(source.path)
    raise_problems(
        [
            f"{format_names(paths)} would share the id {slide_id!r}. Rename or remove all but one."
            for slide_id, paths in paths_by_id.items()
            if len(paths) > 1
        ]
    )


def _iterate_files(directory: Path) -> Iterator[Path]:
    for entry in _list_entries(directory):
        yield from _iterate_files(entry) if entry.is_dir() else [entry]


def _list_entries(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory`, without hidden files or BagShift's output."""
    try:
        entries = sorted(directory.iterdir())
    except OSError as error:
        raise InputError(f"Cannot list {directory}: {error.strerror}.") from error
    return [
        entry
        for entry in entries
        if not entry.name.startswith((".", "__MACOSX")) and not is_output_path(entry)
    ]


def _get_suffix(path: Path) -> str:
    return path.suffix.lower()
