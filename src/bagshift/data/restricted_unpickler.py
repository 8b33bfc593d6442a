"""Loading `torch.save` files without executing any code that they reference.

`torch.load(weights_only=True)` rejects files with unknown classes, such as Lightning checkpoints,
and files from before torch 1.6, such as CLAM's published checkpoints. Here each unknown class
becomes a `Placeholder`, and no name in the file is ever imported.
"""

import pickle
import zipfile
from collections import OrderedDict
from io import BufferedReader
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class Placeholder(dict[Any, Any]):
    """Replaces an unknown class, function or object, and only records its arguments and state."""

    arguments: tuple[Any, ...] = ()
    state: Any = None
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *_: Any, **__: Any) -> Placeholder:
        return Placeholder()

    def extend(self, _: Any) -> None:
        """Ignore the items that pickle adds to a list or a set."""

    append = add = extend


def load_restricted(path: Path) -> Any:
    """Return the object saved at `path`. A corrupt file can raise an exception of any type."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return _load_zip_format(archive)
    with path.open("rb") as file:
        return _load_legacy_format(file)


def restore_numpy(value: Any) -> Any:
    """Rebuild the NumPy array or scalar that `value` replaces. Return any other value unchanged."""
    if not isinstance(value, Placeholder) or not type(value).__module__.startswith("numpy"):
        return value
    match type(value).__name__:
        case "scalar":
            shape, is_fortran, (saved_dtype, data) = (), False, value.arguments
        case "_reconstruct":
            _, shape, saved_dtype, is_fortran, data = value.state
        case _:
            return value
    if isinstance(data, list):
        return np.fromiter(map(restore_numpy, data), object).reshape(shape)
    dtype = np.dtype(saved_dtype.state[1] + saved_dtype.arguments[0])
    if dtype.kind not in "biufSU" or not dtype.itemsize:
        return value
    return np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C").copy()[()]


def _load_zip_format(archive: zipfile.ZipFile) -> Any:
    """Load an archive with one pickle, and one member for each tensor storage."""
    [name] = [
        PurePosixPath(member_name)
        for member_name in archive.namelist()
        if member_name.endswith("/data.pkl")
    ]
    with archive.open(str(name)) as pickle_file:
        content = (unpickler := _RestrictedUnpickler(pickle_file)).load()
    for key, storage in unpickler.storages.items():
        with archive.open(f"{name.parent}/data/{key}") as member:
            _read_storage(storage, member)
    return content


def _load_legacy_format(file: BufferedReader) -> Any:
    """Load three header pickles, the content, the list of storage keys, and the storages."""
    if _RestrictedUnpickler(file).load() != torch.serialization.MAGIC_NUMBER:
        raise pickle.UnpicklingError("it was not written by torch.save")
    _version, _system_info = (_RestrictedUnpickler(file).load() for _ in range(2))
    content = (unpickler := _RestrictedUnpickler(file)).load()
    keys = _RestrictedUnpickler(file).load()
    if sorted(keys) != sorted(unpickler.storages):
        raise pickle.UnpicklingError("some tensors are missing, or of an unknown type")
    for key in keys:
        if int.from_bytes(file.read(8), "little") != len(unpickler.storages[key]):
            raise pickle.UnpicklingError("a tensor has the wrong length")
        _read_storage(unpickler.storages[key], file)
    return content


def _read_storage(storage: Tensor, file: Any) -> None:
    if file.readinto(storage.view(torch.uint8).numpy()) != storage.nbytes:
        raise pickle.UnpicklingError("it ends within a tensor")


class _RestrictedUnpickler(pickle.Unpickler):
    """Returns tensors that are views of `storages`, which the caller must then fill."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        # Each lookup returns a new function, because a pickle can set attributes on it.
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "builtins" | "__builtin__", "set":
                return set
            case "builtins" | "__builtin__", "bytes":
                return lambda: b""
            case "_codecs", "encode":
                return lambda text, _: str.encode(text, "latin1")
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda data, start, size, stride, *_: _rebuild_tensor(
                    data, start, size, stride
                )
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda data, *_: data
        return type(name, (Placeholder,), {"__module__": module})

    def persistent_load(self, persistent_id: Any) -> Any:
        if persistent_id[0] == "module":  # A pickled module's class, in the legacy format.
            return persistent_id[1]
        _, storage_type, key, _, length, *view_metadata = persistent_id
        if storage_type.__name__ not in STORAGE_DTYPES or any(view_metadata):
            return Placeholder()
        if key not in self.storages:
            self.storages[key] = torch.empty(length, dtype=STORAGE_DTYPES[storage_type.__name__])
        return self.storages[key]


def _rebuild_tensor(data: Any, start: int, size: Any, stride: Any) -> Any:
    return torch.as_strided(data, size, stride, start) if isinstance(data, Tensor) else data
