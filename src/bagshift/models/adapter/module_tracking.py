"""Finds the torch modules that a user's function runs, and controls their mode and device."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from threading import get_ident
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from bagshift.models.eval_mode import use_eval_mode
from bagshift.models.introspection.code_analysis import may_write_raw_memory
from bagshift.models.introspection.object_graph import ObjectGraph

type Placement = tuple[torch.device, torch.dtype]

MAX_TRACKED_MODULES = 64
"""Bounds the list for a function that creates a module in every call."""


@dataclass(frozen=True)
class ReferencedModules:
    """The modules that a function references through attributes, closures and globals."""

    roots: list[nn.Module]
    """Those that are not submodules of another."""
    may_write_untracked: bool
    """Whether a call may modify a parameter without incrementing its version counter."""

    @classmethod
    def from_function(cls, function: object) -> Self:
        graph = ObjectGraph(function)
        children = {id(child) for module in graph.modules for child in module.children()}
        roots = [module for module in graph.modules if id(module) not in children]
        code_objects = {*graph.code.values(), *graph.library_code}
        return cls(
            roots, any(map(may_write_raw_memory, code_objects)) or _has_parameter_alias(graph)
        )


def _has_parameter_alias(graph: ObjectGraph) -> bool:
    """Whether a tensor or array that is not a parameter points into a parameter's memory."""
    addresses, ranges = [], []
    for value in graph.values.values():
        if isinstance(value, np.ndarray):
            addresses.append(value.ctypes.data)
        elif type(value) is Tensor and value.layout == torch.strided:
            addresses.append(value.data_ptr())
        elif type(value) is nn.Parameter and value.layout == torch.strided:
            ranges.append(range(value.data_ptr(), value.data_ptr() + value.nbytes))
    return any(address in memory_range for address in addresses for memory_range in ranges)


@contextmanager
def track_called_modules(modules: list[nn.Module], device: torch.device | None) -> Iterator[None]:
    """Put every module that this thread calls in the block in eval mode, until the block ends.

    A called module that is not part of one in `modules` is appended to it, and moved to `device`
    if that is given.
    """
    tracked_layers = {layer for module in modules for layer in module.modules()}
    thread_id = get_ident()
    with ExitStack() as stack:

        def track_module(module: nn.Module, _: object) -> None:
            if get_ident() != thread_id:
                return
            if module not in tracked_layers and len(modules) < MAX_TRACKED_MODULES:
                tracked_layers.update(module.modules())
                modules.append(module if device is None else move_module(module, device))
            if module.training:
                stack.enter_context(use_eval_mode(module))

        stack.enter_context(register_module_forward_pre_hook(track_module))
        yield


def get_placement(modules: list[nn.Module]) -> Placement | None:
    """Return the device and dtype of the first floating-point tensor in `modules`, if any."""
    tensors = chain.from_iterable(
        chain(module.parameters(), module.buffers()) for module in modules
    )
    return next(
        ((tensor.device, tensor.dtype) for tensor in tensors if tensor.is_floating_point()), None
    )


def move_module(module: nn.Module, device: torch.device) -> nn.Module:
    """Move `module` outside inference mode, so that its parameters stay trainable."""
    with torch.inference_mode(False):
        return module.to(device)
