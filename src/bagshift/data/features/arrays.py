"""Readers for PyTorch, NumPy and DSMIL CSV files, which hold a matrix or a dictionary of arrays."""

import pickle
import re
import zipfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bagshift.core.errors import InputError, format_names
from bagshift.core.parameters import Parameter
from bagshift.data.features.attributes import (
    GEOMETRY_KEYS,
    parse_extraction,
    parse_geometry,
    unwrap_scalar,
)
from bagshift.data.features.header import (
    BagFields,
    LazyFeatures,
    load_arrays,
    squeeze_batch_axis,
    translate_read_errors,
)
from bagshift.data.values import to_numeric_array

FEATURE_KEYS = ("features", "feats", "embeddings", "feature", "embedding", "arr_0")
COORDS_KEYS = ("coords", "coordinates")
SAFE_DTYPE_CODES = "?bBhHiIlLqQefdSU"
"""NumPy's codes for numbers and strings. Object arrays are excluded, as they contain pickles."""


def open_torch(path: Path) -> LazyFeatures:
    import torch

    def copy_tensor(value: Any) -> Any:
        """Copy a memory-mapped tensor, because its file can change or be deleted."""
        if not isinstance(value, torch.Tensor):
            return value
        return value.detach().clone(memory_format=torch.contiguous_format)

    content = _load_torch_zip(path) if zipfile.is_zipfile(path) else _load_torch_legacy(path)
    entries = content if isinstance(content, dict) else {"features": content}
    features = entries[_find_features_key(entries, path)]
    if not isinstance(features, torch.Tensor | np.ndarray) or getattr(features, "is_sparse", False):
        raise InputError(
            f"{path} holds a {type(features).__name__}, not one dense tensor of patch features. "
            "Save the features as one tensor."
        )
    fields = _parse_entries(entries, lambda key: copy_tensor(entries[key]), path)
    return LazyFeatures("PyTorch tensors", features.shape, lambda: copy_tensor(features), fields)


def open_npy(path: Path) -> LazyFeatures:
    return LazyFeatures("NumPy array", np.load(path, mmap_mode="r").shape, lambda: np.load(path))


def open_npz(path: Path) -> LazyFeatures:
    def load_array(key: str) -> Any:
        return load_arrays(path, key)[0]

    with zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
        features_key = _find_features_key(keys, path)
        with archive.open(f"{features_key}.npy") as file:
            if np.lib.format.read_magic(file) == (1, 0):
                shape, *_ = np.lib.format.read_array_header_1_0(file)
            else:
                shape, *_ = np.lib.format.read_array_header_2_0(file)
    tile_index = load_array("tile_index") if "tile_index" in keys else None
    fields = _parse_entries(keys, load_array, path)
    return LazyFeatures("NumPy arrays", shape, lambda: load_array(features_key), fields, tile_index)


def is_feature_csv(path: Path) -> bool:
    """Return whether a CSV file's header is numeric, as DSMIL's is. A table's contains words."""
    with translate_read_errors(path), path.open("rb") as file:
        return re.search(rb"[A-Za-z]{2}", file.readline(200)) is None


def open_dsmil(path: Path) -> LazyFeatures:
    def iterate_lines() -> Iterator[str]:
        with path.open(encoding="utf-8-sig") as file:
            yield from filter(str.strip, file)

    def read_features() -> Any:
        lines = iterate_lines()
        return np.loadtxt(lines, np.float32, delimiter=",", quotechar='"', skiprows=1, ndmin=2)

    lines = iterate_lines()
    header = [name.strip().strip('"') for name in next(lines, "").split(",")]
    row_count = sum(1 for _ in lines)
    if header != list(map(str, range(len(header)))):
        raise InputError(f"{path} is not a feature file. DSMIL's header is 0,1,2 and so on.")
    return LazyFeatures("DSMIL", (row_count, len(header)), read_features)


def _load_torch_zip(path: Path) -> Any:
    """Load only tensors and plain arrays. Tensors are memory-mapped, so shapes need no read."""
    import torch

    constructors = {
        "_reconstruct": np.empty(0).__reduce__()[0],
        "scalar": np.int8().__reduce__()[0],
    }
    allowed: list[Any] = [
        np.ndarray,
        np.dtype,
        *(type(np.dtype(code)) for code in SAFE_DTYPE_CODES),
    ]
    for name, function in constructors.items():
        allowed += [(function, f"numpy.{core}.multiarray.{name}") for core in ("core", "_core")]
    # Not the context manager: the allowlist is global, and files are read in several threads.
    torch.serialization.add_safe_globals(allowed)
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise _build_pickle_error(path) from error


def _load_torch_legacy(path: Path) -> Any:
    """Load the format of torch 1.5 and earlier, which `weights_only=True` rejects."""
    from bagshift.data.restricted_unpickler import Placeholder, load_restricted, restore_numpy

    def restore_value(value: Any) -> Any:
        value = restore_numpy(value)
        if isinstance(value, Placeholder) or getattr(value, "dtype", None) == np.dtype(object):
            raise _build_pickle_error(path)
        return value

    content = restore_value(load_restricted(path))
    if isinstance(content, dict):
        return {key: restore_value(value) for key, value in content.items()}
    return content


def _build_pickle_error(path: Path) -> InputError:
    return InputError(
        f"{path} is damaged, or contains pickled objects, which are never loaded. "
        "Save the features as one tensor."
    )


def _find_features_key(keys: Collection[str], path: Path) -> str:
    for key in FEATURE_KEYS:
        if key in keys:
            return key
    raise InputError(
        f"{path} has no key 'features'; it contains {format_names(keys) or 'nothing'}. If it is a "
        f"model, give {Parameter('features')} a directory that contains only feature files."
    )


def _parse_entries(keys: Collection[str], get_value: Callable[[str], Any], path: Path) -> BagFields:
    """Return the coordinates, geometry and extraction record among a dictionary's entries."""
    attributes = {
        key: unwrap_scalar(get_value(key)) for key in {*GEOMETRY_KEYS, "encoder"}.intersection(keys)
    }
    encoder = attributes.get("encoder")
    extraction = parse_extraction(encoder if isinstance(encoder, str) else None, attributes)
    coords = next((get_value(key) for key in COORDS_KEYS if key in keys), None)
    if coords is None and "x" in keys and "y" in keys:
        coords = np.column_stack([get_value("x"), get_value("y")])
    if coords is None:
        return {"extraction": extraction}
    coords = to_numeric_array(coords, np.float64, f"{path}: coordinates")
    coords = coords.reshape(squeeze_batch_axis(coords.shape))
    return {"coords": coords, "extraction": extraction, **parse_geometry(attributes, coords, path)}
