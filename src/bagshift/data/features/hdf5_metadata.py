"""The members and attributes of an HDF5 file, read through h5py's low-level interface.

Creating h5py's File, Dataset and attribute objects takes several times as long as reading a small
bag.
"""

import os
from collections.abc import Container, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from bagshift.data.features.attributes import unwrap_scalar
from bagshift.data.features.hdf5_chunks import StoredArray, find_header_addresses

NUMERIC_TYPES = {
    h5py.h5t.INTEGER: (np.int64, h5py.h5t.NATIVE_INT64),
    h5py.h5t.FLOAT: (np.float64, h5py.h5t.NATIVE_DOUBLE),
}


class FileMetadata(NamedTuple):
    members: list[str]
    root_attributes: dict[str, Any]
    datasets: dict[str, StoredArray]
    dataset_attributes: dict[str, dict[str, Any]]


def read_metadata(path: Path, attribute_names: Mapping[str, Container[str]]) -> FileMetadata:
    """Describe the datasets that are keys of `attribute_names`, with those attributes."""
    with closing(h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY)) as file:
        addresses = find_header_addresses(file)
        metadata = FileMetadata(list(addresses), _read_attributes(file), {}, {})
        for name in filter(attribute_names.__contains__, metadata.members):
            # A KeyError means that the member is not a dataset.
            with suppress(KeyError), closing(h5py.h5d.open(file, name.encode())) as dataset:
                metadata.datasets[name] = StoredArray.from_dataset(name, dataset, addresses[name])
                metadata.dataset_attributes[name] = _read_attributes(dataset, attribute_names[name])
        return metadata


def _read_attributes(owner: Any, names: Container[str] | None = None) -> dict[str, Any]:
    raw_names: list[bytes] = []
    h5py.h5a.iterate(owner, raw_names.append)
    pairs = ((raw_name.decode(errors="replace"), raw_name) for raw_name in raw_names)
    return {
        name: _read_attribute(owner, raw_name)
        for name, raw_name in pairs
        if names is None or name in names
    }


def _read_attribute(owner: Any, name: bytes) -> Any:
    attribute = h5py.h5a.open(owner, name)
    type_class = attribute.get_type().get_class()
    if type_class not in NUMERIC_TYPES or attribute.shape != ():
        return unwrap_scalar(h5py.HLObject(owner).attrs[name])
    dtype, native_type = NUMERIC_TYPES[type_class]
    scalar: np.ndarray = np.empty((), dtype)
    attribute.read(scalar, native_type)
    return scalar.item()
