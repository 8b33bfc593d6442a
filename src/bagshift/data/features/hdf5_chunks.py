"""Reading uncompressed HDF5 datasets by file offset, bypassing libhdf5.

TRIDENT stores one chunk per patch, and libhdf5 spends about 2 µs on each while holding the GIL.
Most chunks are adjacent, so this module parses the chunk index (a version 1 B-tree in the HDF5 file
format specification) and reads each contiguous range in one call. Any other layout, and any index
that does not cover every row, is read with h5py.
"""

import math
import struct
from dataclasses import dataclass
from functools import cache
from io import BufferedReader
from itertools import pairwise
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

LAYOUT_MESSAGE = 0x08
CONTINUATION_MESSAGE = 0x10
CHUNKED_V3 = b"\x03\x02"
CHUNK_NODE = b"TREE\x01"
MAX_HEADER_BLOCKS = 64

type ByteRange = tuple[int, int]
"""A file offset and a length in bytes."""


@dataclass(frozen=True, slots=True)
class StoredArray:
    """A dataset's shape and address, which suffice to read it after libhdf5 has closed the file."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    address: int | None = None
    """The offset of the data, or of a chunked dataset's header. None if h5py must read it."""
    chunk_rows: int | None = None

    @classmethod
    def from_dataset(
        cls, name: str, dataset: h5py.h5d.DatasetID, header_address: int | None
    ) -> StoredArray:
        """Describe `dataset`, given its entry in the result of `find_header_addresses`."""
        shape, stored_type = dataset.shape, dataset.get_type()
        dtype = stored_type.dtype
        if shape is None:  # A null dataspace.
            return cls(name, (0,), dtype)
        if (
            header_address is None
            or dtype.kind not in "fiu"
            or stored_type != _get_hdf5_type(dtype.str)
        ):
            return cls(name, shape, dtype)
        if (offset := dataset.get_offset()) is not None:
            return cls(name, shape, dtype, offset)
        properties = dataset.get_create_plist()
        if properties.get_layout() == h5py.h5d.CHUNKED and not properties.get_nfilters():
            chunk = properties.get_chunk()
            if chunk[1:] == shape[1:]:
                return cls(name, shape, dtype, header_address, chunk[0])
        return cls(name, shape, dtype)

    def read(self, file: BufferedReader) -> NDArray[Any]:
        """Return the array, given its HDF5 file opened in binary mode."""
        if (ranges := self.find_byte_ranges(file)) is None:
            with h5py.File(file.name, "r") as h5_file:
                _check_written(dataset := h5_file[self.name])
                return dataset[()]
        array = np.empty(self.shape, self.dtype)
        remaining = array.reshape(-1).view(np.uint8).data
        for offset, size in ranges:
            target, remaining = remaining[:size], remaining[size:]  # The last chunk may be partial.
            file.seek(offset)
            if file.readinto(target) != len(target):
                raise OSError(f"the file ends inside {self.name}")
        return array

    def find_byte_ranges(self, file: BufferedReader) -> list[ByteRange] | None:
        """Return the ranges that hold the array, in order, or None if h5py must read it."""
        if self.address is None:
            return None
        if self.chunk_rows is None:
            return [(self.address, math.prod(self.shape) * self.dtype.itemsize)]
        root_address = _find_index_address(file, self.address)
        index = None if root_address is None else _read_index(file, root_address, len(self.shape))
        size = self.chunk_rows * math.prod(self.shape[1:]) * self.dtype.itemsize
        first_rows = np.arange(0, self.shape[0], self.chunk_rows)
        if index is None or not np.array_equal(index["corner"][:, 0], first_rows):
            return None
        if (index["size"] != size).any():
            return None
        addresses = index["address"]
        breaks = np.flatnonzero(addresses[1:] - addresses[:-1] != size) + 1
        bounds = pairwise([0, *breaks.tolist(), len(index)])
        return [(addresses.item(start), (stop - start) * size) for start, stop in bounds]


def find_header_addresses(file: h5py.h5f.FileID) -> dict[str, int | None]:
    """Return each member's object header offset, or None for a link or an unsupported file."""
    properties, names = file.get_create_plist(), list[bytes]()
    is_supported = not properties.get_userblock() and properties.get_sizes() == (8, 8)
    file.links.iterate(names.append)
    return {
        name.decode(errors="replace"): link.u
        if is_supported and link.type == h5py.h5l.TYPE_HARD
        else None
        for name, link in zip(names, map(file.links.get_info, names), strict=True)
    }


@cache
def _get_hdf5_type(dtype: str) -> h5py.h5t.TypeID:
    return h5py.h5t.py_create(np.dtype(dtype))


def _find_index_address(file: BufferedReader, header_address: int) -> int | None:
    """Return the chunk index's root, from the layout message of a version 1 object header."""
    version, length = struct.unpack("<B7xI", _read_exactly(file, header_address, 12))
    blocks = [(header_address + 16, length)] if version == 1 else []
    for _ in range(MAX_HEADER_BLOCKS):
        if not blocks:
            break
        block, offset = _read_exactly(file, *blocks.pop()), 0
        while offset + 8 <= len(block):
            message_type, size = struct.unpack_from("<HH", block, offset)
            body = block[offset + 8 : offset + 8 + size]
            if message_type == LAYOUT_MESSAGE:
                return struct.unpack_from("<q", body, 3)[0] if body[:2] == CHUNKED_V3 else None
            if message_type == CONTINUATION_MESSAGE:
                blocks.append(struct.unpack_from("<qq", body))
            offset += 8 + size
    return None


@cache
def _get_entry_dtype(rank: int) -> np.dtype[np.void]:
    return np.dtype(
        [("size", "<u4"), ("filters", "<u4"), ("corner", "<i8", rank + 1), ("address", "<i8")]
    )


def _read_index(file: BufferedReader, root_address: int, rank: int) -> NDArray[np.void] | None:
    """Return each chunk's size, first element and address, traversing the B-tree breadth-first."""
    nodes, expected_level, entry_dtype = [root_address], None, _get_entry_dtype(rank)
    while nodes and min(nodes) >= 0:
        parts = []
        for address in nodes:
            signature, level, count = struct.unpack("<5sBH16x", _read_exactly(file, address, 24))
            if signature != CHUNK_NODE or expected_level not in (None, level):
                return None
            parts.append(file.read(count * entry_dtype.itemsize))
        entries = np.frombuffer(b"".join(parts), entry_dtype)
        if level == 0:
            return entries
        nodes, expected_level = entries["address"].tolist(), level - 1
    return None


def _read_exactly(file: BufferedReader, offset: int, size: int) -> bytes:
    file.seek(offset)
    data = file.read(size)
    if len(data) != size:
        raise OSError("the file ends inside its index")
    return data


def _check_written(dataset: h5py.Dataset) -> None:
    """Raise `OSError` if part of `dataset` was never written, which libhdf5 reads as zeros."""
    if dataset.is_virtual:
        sources = dataset.virtual_sources()
        for name, key in {(source.file_name, source.dset_name) for source in sources}:
            _check_source(dataset, name, key)
        is_complete = sum(source.vspace.get_select_npoints() for source in sources) >= dataset.size
    elif dataset.chunks is None:
        is_complete = dataset.id.get_storage_size() > 0
    else:
        chunk_counts = (
            math.ceil(length / chunk_length)
            for length, chunk_length in zip(dataset.shape, dataset.chunks, strict=True)
        )
        is_complete = dataset.id.get_num_chunks() >= math.prod(chunk_counts)
    if not is_complete:
        raise OSError(f"part of {dataset.name} was never written")


def _check_source(virtual: h5py.Dataset, name: str, key: str) -> None:
    """Raise `OSError` if a virtual dataset's source is missing, which libhdf5 reads as zeros."""
    virtual_path = Path(virtual.file.filename)
    candidates = (
        [virtual_path]
        if name == "."
        else [virtual_path.parent / name, Path(name), virtual_path.parent / Path(name).name]
    )
    source_path = next(filter(Path.is_file, candidates), None)
    if source_path is None:
        raise OSError(f"{virtual.name} is virtual, and its source {name} is missing")
    with h5py.File(source_path, "r") as file:
        if key not in file:
            raise OSError(f"{virtual.name} is virtual, and its source {name} has no {key}")
        _check_written(file[key])
