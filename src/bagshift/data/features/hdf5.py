"""Reader for HDF5 feature files: CLAM, TRIDENT, the UNI2-h release, STAMP and BagShift's store."""

import json
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from bagshift.core.atomic_io import check_format_version
from bagshift.core.errors import InputError, format_names
from bagshift.data.bag import STAMP_1_STEP
from bagshift.data.features.attributes import (
    GEOMETRY_KEYS,
    build_extraction,
    parse_extraction,
    parse_geometry,
    parse_slide_geometry,
)
from bagshift.data.features.hdf5_metadata import FileMetadata, read_metadata
from bagshift.data.features.header import BagFields, Header, parse_bag_shape, squeeze_batch_axis
from bagshift.data.values import check_coords_shape, parse_coords

BAG_FORMAT = 1
FORMAT_KEY = "bagshift_format"
EXTRACTION_FORMAT = 1
EXTRACTION_KEY = "bagshift_extraction_format"
STORE_GEOMETRY_KEYS = ("step", "footprint", "unit", "resampled")
UNIT_ALIASES = {"um": "um", "µm": "um", "μm": "um", "px": "px", "pixel": "px", "pixels": "px"}
COORDS_ATTRIBUTES = {"coords": {*GEOMETRY_KEYS, *STORE_GEOMETRY_KEYS}}
DATASET_ATTRIBUTES = {
    "features": {"encoder"},
    "feats": {"encoder"},
    "augmented": set(),
    **COORDS_ATTRIBUTES,
}
"""The datasets to read, and the attributes to read from each."""
MAX_CACHED_LAYOUTS = 50_000
MIN_CACHE_AGE_SECONDS = 3
"""Some file systems have two-second timestamps, so a change to a newer file can go undetected."""

type CacheKey = tuple[object, ...]
"""A file's path, inode, size and timestamps."""
_layout_cache: dict[CacheKey, _Layout] = {}


def read_header(path: Path) -> Header:
    layout = _get_layout(path)
    return replace(layout.header, layouts={layout.cache_key: layout} if layout.cache_key else {})


def read_fields(path: Path) -> BagFields:
    """Return the arguments for `Bag`, and `is_stored` if the file belongs to a BagShift store."""
    with path.open("rb") as raw_file:
        layout = _get_layout(path)
        metadata = layout.metadata
        fields = {
            "features": layout.select_patch_rows(layout.features.read(raw_file)),
            "simulated": bool(metadata.root_attributes.get("simulated", False)),
            "extraction": layout.parse_extraction_record(),
        }
        if layout.coords is not None:
            coords = layout.select_patch_rows(layout.coords.read(raw_file))
            fields |= _parse_coords_fields(coords, metadata, path)
    if "names" in metadata.members:
        with h5py.File(path, "r") as file:
            if h5py.check_string_dtype(file["names"].dtype):
                fields["names"] = file["names"].asstr("utf-8")[()].tolist()
    return fields | ({"is_stored": True} if FORMAT_KEY in metadata.root_attributes else {})


def read_coordinates(path: Path, encoder: str | None = None) -> BagFields:
    """Return the coordinates, geometry and extraction record of a file with a `coords` dataset."""
    metadata = read_metadata(path, COORDS_ATTRIBUTES)
    if (dataset := metadata.datasets.get("coords")) is None:
        members = format_names(metadata.members) or "nothing"
        raise InputError(f"{path} has no 'coords' dataset; it contains {members}.")
    coords = np.empty((0, 2))
    if 0 not in (shape := squeeze_batch_axis(dataset.shape)):
        with path.open("rb") as raw_file:
            coords = dataset.read(raw_file).reshape(shape)
    extraction = parse_extraction(encoder, _get_geometry_attributes(metadata))
    return _parse_coords_fields(coords, metadata, path) | {"extraction": extraction}


def cache_layouts(layouts: Mapping[CacheKey, _Layout]) -> None:
    """Keep `layouts` for later reads. Parsing one takes longer than reading a small bag."""
    if len(_layout_cache) >= MAX_CACHED_LAYOUTS:
        _layout_cache.clear()
    _layout_cache.update(layouts)


def _get_layout(path: Path) -> _Layout:
    status = path.stat()
    if time.time() - max(status.st_mtime, status.st_ctime) < MIN_CACHE_AGE_SECONDS:
        return _Layout(path)
    key = str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    if (layout := _layout_cache.get(key)) is None:
        cache_layouts({key: (layout := _Layout(path, key))})
    return layout


class _Layout:
    """The datasets of one file, validated from their shapes and attributes."""

    def __init__(self, path: Path, cache_key: CacheKey = ()) -> None:
        self.cache_key = cache_key
        self.metadata = read_metadata(path, DATASET_ATTRIBUTES)
        members, root, datasets, _ = self.metadata
        for key, version in ((FORMAT_KEY, BAG_FORMAT), (EXTRACTION_KEY, EXTRACTION_FORMAT)):
            check_format_version(root.get(key, version), version, path)
        self.features_key = "features" if "features" in members else "feats"
        if self.features_key not in datasets:
            raise InputError(
                f"{path} has no 'features' or 'feats' dataset; it contains "
                f"{format_names(members) or 'nothing'}. Use the output of feature extraction, not "
                "that of patching."
            )
        if root.get("feat_type", "tile") != "tile":
            raise InputError(f"{path} contains a slide-level embedding. Use patch features.")
        self.features, self.coords = datasets[self.features_key], datasets.get("coords")
        row_count, feature_dim = parse_bag_shape(self.features.shape, path)
        patch_count = row_count
        self.original_mask: NDArray[np.bool_] | None = None
        if "augmented" in members:
            with path.open("rb") as raw_file:
                self.original_mask = ~datasets["augmented"].read(raw_file).astype(bool)
            if self.original_mask.shape != (row_count,):
                raise InputError(
                    f"{path}: 'augmented' does not match the {row_count} feature rows."
                )
            patch_count, _ = parse_bag_shape((int(self.original_mask.sum()), feature_dim), path)
        if self.coords is None and "coords" in members:
            raise InputError(
                f"{path}: 'coords' is a group, or a link whose target is missing. Extract it again."
            )
        if self.coords is not None and squeeze_batch_axis(self.coords.shape) != (row_count, 2):
            check_coords_shape(squeeze_batch_axis(self.coords.shape), patch_count, path)
        self.attributes = _get_geometry_attributes(self.metadata)
        parse_slide_geometry(self.attributes, path)  # Raises for malformed attributes.
        self.header = Header(self._detect_format(), patch_count, feature_dim, "coords" in datasets)

    def _detect_format(self) -> str:
        if FORMAT_KEY in self.metadata.root_attributes:
            return "BagShift HDF5"
        if self.features_key == "feats":
            return "STAMP 2" if "unit" in self.metadata.root_attributes else "STAMP 1"
        if "patch_size_level0" in self.attributes:
            return "TRIDENT-style HDF5"
        return "UNI2-h release" if len(self.features.shape) == 3 else "CLAM-style HDF5"

    def select_patch_rows(self, array: NDArray[Any]) -> NDArray[Any]:
        """Return `array` without a batch axis, and without STAMP 1's augmented rows."""
        array = array.reshape(squeeze_batch_axis(array.shape))
        if self.original_mask is not None and len(array) == len(self.original_mask):
            return array[self.original_mask]
        return array

    def parse_extraction_record(self) -> dict[str, Any] | None:
        """Return `Bag.extraction`, from BagShift's, STAMP's or TRIDENT's attributes."""
        root = self.metadata.root_attributes
        if FORMAT_KEY in root:
            return json.loads(root.get("bagshift_extraction", "null"))
        if recipe_hash := root.get("bagshift_recipe"):
            record = json.loads(root.get("settings", "{}"))
            record |= {"encoder": root.get("encoder"), "recipe": recipe_hash}
            return {key: value for key, value in record.items() if value is not None}
        encoder = self.metadata.dataset_attributes[self.features_key].get("encoder")
        encoder = encoder or root.get("extractor") or root.get("encoder")
        if tile_px := root.get("tile_size_px"):
            tile_um = root.get("tile_size_um")
            return build_extraction(encoder, tile_px, tile_um and tile_um / tile_px)
        return parse_extraction(encoder, root | self.attributes)


def _get_geometry_attributes(metadata: FileMetadata) -> dict[str, Any]:
    """Return the attributes of `coords`, with the file's as defaults, except for `mpp`."""
    if "coords" not in metadata.datasets:
        return {}
    root = metadata.root_attributes
    defaults = {key: root[key] for key in GEOMETRY_KEYS.intersection(root) if key != "mpp"}
    return defaults | metadata.dataset_attributes["coords"]


def _parse_coords_fields(values: Any, metadata: FileMetadata, path: Path) -> BagFields:
    """Return the coordinates in `values`, with the unit and geometry of the file's format."""
    root, attributes = metadata.root_attributes, _get_geometry_attributes(metadata)
    coords = parse_coords(values, path)
    fields = {"coords": coords, **parse_slide_geometry(attributes, path)}
    if FORMAT_KEY in root:
        return fields | {key: attributes[key] for key in STORE_GEOMETRY_KEYS if key in attributes}
    unit = UNIT_ALIASES.get(root.get("unit", "px"), root.get("unit"))
    if unit != "px":
        tile_size = root.get("tile_size_um", root.get("tile_size"))
        return fields | {"unit": unit, "step": tile_size, "footprint": tile_size}
    members = metadata.members
    is_stamp_1 = "feats" in members and "features" not in members and "unit" not in root
    if is_stamp_1 and not (coords % STAMP_1_STEP).any():
        return fields | {"step": STAMP_1_STEP, "footprint": STAMP_1_STEP, "resampled": True}
    is_resampled = "augmented" in members and "unit" not in root
    return fields | parse_geometry(attributes, coords, path) | {"resampled": is_resampled}
