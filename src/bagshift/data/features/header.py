"""Types and checks that all feature file readers share."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bagshift.core.errors import InputError, format_names
from bagshift.core.parameters import Parameter
from bagshift.data.limits import check_bag_shape

type BagFields = dict[str, Any]
"""Keyword arguments for `Bag`."""

FILE_EXTENSION = re.compile(
    r"\.(svs|(ome\.)?tiff?|ndpi|mrxs|scn|vms|vmu|bif|czi|vsi|svslide|isyntax|qptiff|dcm"
    r"|png|jpe?g|h5|hdf5|pt|np[yz]|csv|zarr)$",
    re.IGNORECASE,
)
"""The extension of a slide or a feature file, which is not part of the slide id."""


class EmptyBagError(InputError):
    """A feature file has no patches, as tools write for a slide without tissue."""


@dataclass(frozen=True)
class Header:
    """The format and shape of a bag, known without reading its features."""

    format_name: str
    n_patches: int
    n_features: int
    has_coords: bool
    layouts: Mapping[Any, Any] = field(default_factory=dict, compare=False, repr=False)
    """The parsed HDF5 layouts, for `hdf5.cache_layouts` in the parent process."""


@dataclass(frozen=True)
class LazyFeatures:
    """A feature matrix whose shape is known, and which `read` loads."""

    format_name: str
    shape: tuple[int, ...]
    read: Callable[[], Any]
    fields: BagFields = field(default_factory=dict)
    """The coordinates, geometry and extraction record that the file stores."""
    tile_index: Any = None
    """Each row's tile id in a separate coordinate file, if the file stores it."""


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert a library's exception, of any type, to an `InputError` that names `path`."""
    try:
        yield
    except InputError, ImportError, MemoryError:
        raise
    except Exception as error:
        cause = str(error).partition(". ")[0]
        raise InputError(
            f"{path} is truncated, damaged or in another format ({cause}). Copy or extract it "
            "again."
        ) from error


def load_arrays(path: Path, *keys: str) -> list[Any]:
    """Return the arrays `keys` of an .npz file, or the only array of an .npy file."""
    if path.suffix == ".npy":
        return [np.load(path)]
    with path.open("rb") as file, np.load(file) as arrays:
        return [arrays[key] for key in keys]


def squeeze_batch_axis(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return (N, D) for the shape (1, N, D), and any other shape unchanged."""
    return tuple(shape[1:] if len(shape) == 3 and shape[0] == 1 else shape)


def parse_bag_shape(stored_shape: tuple[int, ...], path: Path) -> tuple[int, int]:
    """Return the patch count and feature dimension, or raise `InputError` if either is invalid."""
    shape = squeeze_batch_axis(stored_shape)
    if 0 in shape:
        raise EmptyBagError(
            f"{path}: the bag is empty (shape {shape}). Extract it again, or skip such slides "
            f"with {Parameter('skip_missing', True)}."
        )
    check_bag_shape(shape, path)
    return shape[0], shape[1]


def find_feature_dim_conflicts(feature_dims: Mapping[str, int]) -> list[str]:
    """Given each slide's feature dimension, return a message for all but the most common one."""
    slides_by_dim: dict[int, list[str]] = {}
    for slide_id, feature_dim in feature_dims.items():
        slides_by_dim.setdefault(feature_dim, []).append(slide_id)
    dims = sorted(slides_by_dim, key=lambda dim: -len(slides_by_dim[dim]))
    return [
        f"The feature dimension is {dim} in {format_names(slides_by_dim[dim])}, but {dims[0]} in "
        f"{format_names(slides_by_dim[dims[0]], 1)}. Extract every slide with the same encoder."
        for dim in dims[1:]
    ]
