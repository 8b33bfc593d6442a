"""Hashes of scalars, arrays and tensors that do not depend on the device or the process."""

import re
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

DEVICE_NAME = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")


def hash_value(value: Any) -> str:
    """Hash a scalar, array, tensor, or a tuple of them. All devices have the same hash."""
    if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and not value.is_meta:
        tensor = value.detach().cpu()
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        data = tensor.resolve_conj().contiguous().view(-1).view(torch.uint8).numpy()
        value = str(value.dtype), tuple(value.shape), xxhash.xxh3_128_hexdigest(data.data)
    elif isinstance(value, np.ndarray) and value.dtype.names:  # Padding bytes are arbitrary.
        value = tuple(value[name] for name in value.dtype.names)
    elif isinstance(value, np.ndarray):
        value = value.dtype.str, value.shape, xxhash.xxh3_128_hexdigest(value.tobytes())
    elif isinstance(value, torch.device | str) and DEVICE_NAME.fullmatch(str(value)):
        value = "device"
    elif isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, tuple):
        value = list(map(hash_value, value))
    return xxhash.xxh3_128_hexdigest(repr(value).encode())
