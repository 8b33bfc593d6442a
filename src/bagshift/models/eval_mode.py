"""Temporary eval mode for the user's modules."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain

import torch
from torch import nn


@contextmanager
def use_eval_mode(*modules: nn.Module) -> Iterator[None]:
    """Put `modules` in eval mode for the block, and then restore every layer's state."""
    with ExitStack() as stack:
        for module in modules:
            if any(layer.training for layer in module.modules()):
                _enter_eval_mode(module, stack)
        yield


def overrides_train(module: nn.Module) -> bool:
    """Whether changing the mode runs custom code, as in LoRA layers, which merge weights."""
    return any(
        getattr(getattr(layer, name), "__func__", None) is not getattr(nn.Module, name)
        for layer in module.modules()
        for name in ("train", "eval")
    )


def _enter_eval_mode(module: nn.Module, stack: ExitStack) -> None:
    modes = {layer: layer.training for layer in module.modules()}
    for layer, mode in modes.items():
        stack.callback(setattr, layer, "training", mode)
    if not overrides_train(module):
        module.eval()
        return
    attributes = {layer: dict(vars(layer)) for layer in modes}
    tensors = list(chain(module.parameters(), module.buffers()))
    saved_values = [tensor.detach().clone() for tensor in tensors]
    for tensor in tensors:
        stack.callback(setattr, tensor, "requires_grad", tensor.requires_grad)
    with torch.inference_mode(False), torch.no_grad():
        module.eval()
    # Callbacks run in reverse order: `train` first, and then what it does not undo exactly.
    for tensor, saved_value in zip(tensors, saved_values, strict=True):
        if not torch.equal(tensor, saved_value):
            stack.callback(lambda target, value: target.data.copy_(value), tensor, saved_value)
    for layer, saved in attributes.items():
        changed = {name: saved[name] for name in saved if vars(layer).get(name) is not saved[name]}
        stack.callback(vars(layer).update, changed)
    stack.callback(_restore_modes, modes)


def _restore_modes(modes: dict[nn.Module, bool]) -> None:
    """Call `train` on each layer whose mode differs from `modes`, parents first."""
    with torch.inference_mode(False), torch.no_grad():
        for layer, mode in modes.items():
            if layer.training != mode:
                layer.train(mode)
