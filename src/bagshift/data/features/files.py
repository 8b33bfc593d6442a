"""Reading a bag from a feature file in any supported format."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from bagshift.core.errors import InputError, format_names
from bagshift.core.parameters import Parameter
from bagshift.data.bag import Bag
from bagshift.data.features import arrays, coordinates, hdf5, lazyslide
from bagshift.data.features.header import (
    BagFields,
    EmptyBagError,
    Header,
    LazyFeatures,
    parse_bag_shape,
    translate_read_errors,
)
from bagshift.data.values import check_coords_shape, parse_positive_number

HDF5_SUFFIXES = (".h5", ".hdf5")
OPENERS: dict[str, Callable[[Path], LazyFeatures]] = {
    ".pt": arrays.open_torch,
    ".npy": arrays.open_npy,
    ".npz": arrays.open_npz,
    ".csv": arrays.open_dsmil,
    ".zarr": lazyslide.open_lazyslide,
}
SUFFIXES = (*HDF5_SUFFIXES, *OPENERS)


def read_bag(
    path: str | Path,
    *,
    step: float | None = None,
    footprint: float | None = None,
    mpp: float | None = None,
) -> Bag:
    """Read the bag in a feature file. `step`, `footprint` and `mpp` override the stored values.

    Args:
        path: a file in any format that `load_cohort` reads.
        step: the distance between neighbouring patches, in the unit of the coordinates.
        footprint: the side length of a patch, in the same unit.
        mpp: micrometres per level-0 pixel.

    Returns:
        A bag with (N, D) features, whose id is the file name without its extension.

    Raises:
        InputError: if the file is missing, corrupt, empty or above a size limit.
    """
    return BagFile(Path(path), step, footprint, mpp).read()


def read_header(path: Path) -> Header:
    """Return the bag's format and validated shape, without reading its features."""
    _check_feature_file(path)
    with translate_read_errors(path):
        if path.suffix.lower() in HDF5_SUFFIXES:
            return hdf5.read_header(path)
        features = _open_features(path, None)
        patch_count, feature_dim = features.shape
        return Header(features.format_name, patch_count, feature_dim, "coords" in features.fields)


def is_empty(path: Path) -> bool:
    """Return whether `path` is a valid feature file with no patches."""
    try:
        read_header(path)
    except InputError as error:
        return isinstance(error, EmptyBagError)
    return False


def parse_geometry_options(
    step: float | None, footprint: float | None, mpp: float | None
) -> BagFields:
    """Return the arguments that are not None, or raise `InputError` if one is not positive."""
    return {
        name: parse_positive_number(value, str(Parameter(name)))
        for name, value in {"step": step, "footprint": footprint, "mpp": mpp}.items()
        if value is not None
    }


@dataclass(frozen=True, slots=True)
class BagFile:
    """A reference to a bag on disk, with `read_bag`'s overrides. It is cheap to pickle."""

    path: Path
    step: float | None = None
    footprint: float | None = None
    mpp: float | None = None
    fingerprint: str | None = None
    """The expected content hash, if results are already keyed by it."""
    id: str | None = None
    """The bag's id, if it differs from the file name."""

    def read(self) -> Bag:
        path = self.path
        fields = _read_fields(path, parse_geometry_options(self.step, self.footprint, self.mpp))
        is_stored = fields.pop("is_stored", False)
        thumbnail_directories = coordinates.find_siblings(path, "thumbnails")
        thumbnail = coordinates.find_slide_file(thumbnail_directories, ["{}.jpg"], path.stem)
        try:
            bag = Bag(self.id or path.stem, thumbnail=thumbnail, **fields)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        if not (is_stored or bag.features[-1].any() or bag.features[len(bag) // 2 :].any()):
            raise InputError(
                f"{path}: the last half or more of its {len(bag):,} rows is zeros, so they were "
                "never written, or are padding. Extract it again, or save it without them."
            )
        if self.fingerprint not in (None, bag.fingerprint):
            raise InputError(
                f"{path} has changed since its store was written. Build the store again."
            )
        return bag


def _read_fields(path: Path, overrides: BagFields) -> BagFields:
    """Merge `overrides`, the file's fields and its sidecars', in decreasing priority."""
    _check_feature_file(path)
    with translate_read_errors(path):
        if path.suffix.lower() in HDF5_SUFFIXES:
            fields = hdf5.read_fields(path)
        else:
            features = _open_features(path, overrides.get("footprint", overrides.get("step")))
            fields = {"features": features.read().reshape(features.shape), **features.fields}
        fields |= overrides
        if fields.get("coords") is None or {"footprint", "is_stored", "unit"} & fields.keys():
            return fields
        patching = coordinates.read_patching_fields(path, fields["coords"])
        extraction = (patching.get("extraction") or {}) | (fields.get("extraction") or {})
        return patching | fields | {"extraction": extraction}


def _open_features(path: Path, footprint: float | None) -> LazyFeatures:
    """Open a non-HDF5 file, validate its shape, and add the coordinates from its sidecar."""
    features = OPENERS[path.suffix.lower()](path)
    features = replace(features, shape=parse_bag_shape(features.shape, path))
    if "coords" in features.fields:
        check_coords_shape(features.fields["coords"].shape, features.shape[0], path)
        return features
    format_name, fields = coordinates.read_sidecars(path, features, footprint)
    return replace(features, format_name=format_name, fields=features.fields | fields)


def _check_feature_file(path: Path) -> None:
    if not (path.is_dir() if path.suffix.lower() == ".zarr" else path.is_file()):
        raise InputError(f"There is no feature file at {path}.")
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path} is not a feature file. These end in {format_names(SUFFIXES, 9)}.")
