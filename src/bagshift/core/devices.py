"""Selection of the torch device, and of its CPU thread count."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from bagshift.core.device_names import parse_device_name
from bagshift.core.errors import InputError, format_count
from bagshift.core.parameters import Parameter


def resolve_device(name: str = "auto", *, float32_only: bool = False) -> torch.device:
    """Return the torch device called `name`. "auto" is CUDA if available, and otherwise the CPU.

    Raises:
        InputError: if the device is unavailable, or is MPS, which has no float64, and the caller
            does not declare `float32_only`.
    """
    name = parse_device_name(name)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device_type, _, index = name.partition(":")
    if device_type == "mps" and not float32_only:
        raise InputError(
            f"{Parameter('device')} {name} lacks the float64 that this work needs. Use cpu."
        )
    if device_type != "cpu":
        backend = torch.cuda if device_type == "cuda" else torch.mps
        gpu_count = backend.device_count() if backend.is_available() else 0
        if int(index or 0) >= gpu_count:
            available = "no GPU. Use cpu"
            if gpu_count:
                last_name = f"{device_type}:{gpu_count - 1}"
                available = f"{format_count(gpu_count, 'GPU')}, and the last is {last_name}"
            raise InputError(
                f"{Parameter('device')} {name} was requested, but torch finds {available}."
            )
    if device_type == "cuda":
        # By default cuDNN runs float32 convolutions in TF32, which changes predictions.
        torch.backends.cudnn.allow_tf32 = False
    return torch.device("cpu" if device_type == "cpu" else name)


def copy_to_device(
    tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None
) -> Tensor:
    """Return `tensor.to(device, dtype)`. A copy to a GPU is pinned and asynchronous."""
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device, dtype)


@contextmanager
def limit_torch_threads(thread_count: int) -> Iterator[None]:
    """Set torch's intra-op thread count within the block."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
