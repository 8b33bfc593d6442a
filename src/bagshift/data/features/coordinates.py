"""Sidecar files, in which tools store coordinates and settings separately from the features."""

import json
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagshift.core.errors import InputError
from bagshift.data.features import hdf5
from bagshift.data.features.attributes import build_extraction
from bagshift.data.features.header import (
    BagFields,
    LazyFeatures,
    load_arrays,
    translate_read_errors,
)
from bagshift.data.stride_inference import infer_step
from bagshift.data.values import check_coords_shape, parse_coords

# File name templates, which take the slide id.
CLAM_PATCHES = "{}.h5"
TRIDENT_PATCHES = "{}_patches.h5"
SLIDE2VEC_TILES = "{}.coordinates.npz"
SLIDEFLOW_INDEX = ("{}.index.npz", "{}.index.npy")
NUMPY_COORDS = ("{}_coords.npy", "{}.coords.npy")


def find_coordinates(directory: Path, slide_id: str) -> Path | None:
    """Return the slide's coordinate file in `directory`, or in its `patches` or `tiles`."""
    templates = (TRIDENT_PATCHES, CLAM_PATCHES, SLIDE2VEC_TILES, *SLIDEFLOW_INDEX, *NUMPY_COORDS)
    directories = [directory, directory / "patches", directory / "tiles"]
    return find_slide_file(directories, (*templates, "{}.npy"), slide_id)


def read_coordinates(path: Path, footprint: float | None = None) -> BagFields:
    """Return `coords`, as top-left corners, and any geometry that the file records.

    `footprint` converts slideflow's patch centres to corners. It defaults to the inferred step.
    """
    with translate_read_errors(path):
        if path.suffix == ".h5":
            return hdf5.read_coordinates(path)
        if path.name.endswith(SLIDE2VEC_TILES.format("")):
            return _read_slide2vec_tiles(path, None)
        coords = parse_coords(load_arrays(path, "arr_0")[0], path)
        if path.stem.endswith(".index"):
            coords -= (footprint or infer_step(coords) or 0) / 2
        return {"coords": coords}


def read_sidecars(
    path: Path, features: LazyFeatures, footprint: float | None
) -> tuple[str, BagFields]:
    """Return the format name and the sidecar fields of a feature file without coordinates."""
    slide_id, row_count = path.stem, features.shape[0]
    if sidecar := find_slide_file([path.parent], SLIDEFLOW_INDEX, slide_id):
        format_name, fields = "slideflow", _read_slideflow_index(sidecar, footprint)
    elif sidecar := find_slide_file(_find_slide2vec_directories(path), [SLIDE2VEC_TILES], slide_id):
        format_name, fields = "slide2vec", _read_slide2vec_tiles(sidecar, features.tile_index)
        metadata = _read_json(path.with_suffix(".meta.json"))
        keys = ("encoder_name", "requested_tile_size_px", "requested_spacing_um")
        fields["extraction"] = build_extraction(*map(metadata.get, keys))
    elif sidecar := find_slide_file(find_siblings(path, "patches"), [TRIDENT_PATCHES], slide_id):
        _, prefix, encoder = path.absolute().parent.name.partition("features_")
        with translate_read_errors(sidecar):
            fields = hdf5.read_coordinates(sidecar, encoder if prefix else None)
        format_name = "TRIDENT"
    elif sidecar := find_slide_file([path.parent], NUMPY_COORDS, slide_id):
        format_name, fields = features.format_name, read_coordinates(sidecar)
    else:
        return features.format_name, {}
    check_coords_shape(fields["coords"].shape, row_count, sidecar)
    return format_name, fields


def read_patching_fields(path: Path, coords: NDArray[Any]) -> BagFields:
    """Return the geometry and tiling in CLAM's or TRIDENT's `patches`, if that has `coords`."""
    templates = (CLAM_PATCHES, TRIDENT_PATCHES)
    sidecar = find_slide_file(find_siblings(path, "patches"), templates, path.stem)
    if sidecar is None:
        return {}
    fields = read_coordinates(sidecar)
    all_coords = fields.pop("coords")
    if np.array_equal(coords, all_coords):
        return fields
    if not np.isin(coords @ [1, 1j], all_coords @ [1, 1j]).all():
        return {}
    return {"step": infer_step(all_coords)} | fields


def _read_slideflow_index(path: Path, footprint: float | None) -> BagFields:
    config = _read_json(path.with_name("bags_config.json"))
    tile_px, tile_um = config.get("tile_px"), config.get("tile_um")
    # `tile_um` can also be a magnification, such as "20x".
    mpp = tile_um / tile_px if tile_px and isinstance(tile_um, int | float) else None
    extraction = build_extraction((config.get("extractor") or {}).get("class"), tile_px, mpp)
    return read_coordinates(path, footprint) | {"extraction": extraction}


def _find_slide2vec_directories(path: Path) -> list[Path]:
    """slide2vec pairs `tile_embeddings/<annotation>/` with `tiles/<annotation>/`, and no other."""
    directory = path.absolute().parent
    for ancestor in (directory, *directory.parents):
        if ancestor.name == "tile_embeddings":
            return [ancestor.with_name("tiles") / directory.relative_to(ancestor)]
    sibling, parent_sibling = _build_sibling_paths(directory, "tiles")
    annotation_directory = parent_sibling / directory.name
    return [sibling, annotation_directory if annotation_directory.is_dir() else parent_sibling]


def _read_slide2vec_tiles(path: Path, tile_index: Any) -> BagFields:
    with translate_read_errors(path):
        coords = parse_coords(np.column_stack(load_arrays(path, "x", "y")), path)
        if tile_index is not None:
            # Every tiling counts from 0, so only equal row counts confirm the pairing.
            check_coords_shape(coords.shape, len(tile_index), path)
            coords = coords[find_tile_rows(tile_index, load_arrays(path, "tile_index")[0], path)]
    metadata = _read_json(path.with_suffix(".meta.json"))
    tiling, slide = metadata.get("tiling", {}), metadata.get("slide", {})
    return {
        "coords": coords,
        "step": tiling.get("step_px_lv0"),
        "footprint": tiling.get("tile_size_lv0"),
        "mpp": slide.get("base_spacing_um"),
        "extent": slide.get("dimensions"),
    }


def find_tile_rows(tile_ids: Any, stored_ids: Any, path: Path) -> list[int]:
    """Return the index of each of `tile_ids` in `stored_ids`, the tile ids of the file `path`."""
    rows = {tile_id: row for row, tile_id in enumerate(stored_ids.tolist())}
    if len(rows) < len(stored_ids) or not rows.keys() >= set(tile_ids.tolist()):
        raise InputError(f"{path}: the tile ids do not match the features. Extract them again.")
    return [rows[tile_id] for tile_id in tile_ids.tolist()]


def find_siblings(path: Path, name: str) -> list[Path]:
    """Return the directories called `name` beside the parent and the grandparent of `path`."""
    return list(filter(Path.is_dir, _build_sibling_paths(path.absolute().parent, name)))


@lru_cache
def _build_sibling_paths(directory: Path, name: str) -> tuple[Path, Path]:
    """Cached, because constructing paths takes longer than reading a small bag."""
    return directory.parent / name, directory.parent.parent / name


def find_slide_file(
    directories: Iterable[Path], templates: Iterable[str], slide_id: str
) -> Path | None:
    """Return the first existing file in `directories` that one of `templates` names."""
    paths = (
        directory / template.format(slide_id) for directory in directories for template in templates
    )
    return next(filter(Path.is_file, paths), None)


def _read_json(path: Path) -> dict[str, Any]:
    with translate_read_errors(path):
        return json.loads(path.read_bytes()) if path.is_file() else {}
