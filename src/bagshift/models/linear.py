"""Large float32 matrix products, through the CPU's fastest library.

Torch sends these to MKL, which on AMD processors leaves AVX-512 unused, and then runs at under half
the rate of oneDNN, the other library that it ships with. The arithmetic is float32 either way.
"""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BLOCK_ROWS = 1024
"""Rows per block, so that a layer's output is still in cache when the next one reads it."""

ROW_MULTIPLE = 32
"""oneDNN compiles and keeps a kernel for each shape, so row counts are padded to this."""

MIN_ONEDNN_WEIGHTS = 128 * 128
"""Smaller layers gain less than the call costs."""

type Activation = Literal["none", "relu", "tanh", "sigmoid"]
"""oneDNN applies these while the product is still in registers."""

HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
PREFER_MKL = torch.backends.mkl.is_available() and (
    torch.backends.cpu.get_cpu_capability() == "AVX2"
    or "Intel" in str(torch.cpu.get_capabilities().get("cpu_name"))
)
"""Without AVX-512, MKL is a little faster than oneDNN. On Intel processors it does use AVX-512."""


class Linear(nn.Linear):
    def forward(self, x: Tensor, activation: Activation = "none") -> Tensor:
        return linear(x, self.weight, self.bias, activation)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation = "none"
) -> Tensor:
    """Return activation(x Wᵀ + b), from (..., in) to (..., out)."""
    if not _should_use_onednn(x, weight):
        return _apply_activation(F.linear(x, weight, bias), activation)

    def run_block(rows: Tensor) -> Tensor:
        if padding := -len(rows) % ROW_MULTIPLE:
            return run_block(F.pad(rows, (0, 0, 0, padding)))[: len(rows)]
        if torch.is_grad_enabled():
            return _apply_activation(_OneDnnLinear.apply(rows, weight, bias), activation)
        return _run_onednn_linear(rows, weight, bias, activation)

    blocks = [run_block(rows) for rows in x.flatten(0, -2).split(BLOCK_ROWS)]
    return (torch.cat(blocks) if len(blocks) > 1 else blocks[0]).unflatten(0, x.shape[:-1])


def _apply_activation(x: Tensor, activation: Activation) -> Tensor:
    if (
        activation == "tanh"
        and x.is_cpu
        and x.dtype == torch.float32
        and not torch.is_grad_enabled()
    ):
        # Equal to `torch.tanh` within 2e-7, in a third of the time.
        return x.mul_(2).sigmoid_().mul_(2).sub_(1)
    return x if activation == "none" else getattr(x, f"{activation}_")()


def multiply_batches(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` for two batches of matrices, (..., m, m) and (..., m, n)."""
    if a.shape[-1] % ROW_MULTIPLE or not _should_use_onednn(a, b):
        return a @ b
    pairs = zip(a.flatten(0, -3), b.contiguous().flatten(0, -3), strict=True)
    return torch.stack([_OneDnnLinear.apply(x, y.T, None) for x, y in pairs]).view(b.shape)


def _should_use_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        HAS_ONEDNN
        and not PREFER_MKL
        and weight.shape[-2:].numel() >= MIN_ONEDNN_WEIGHTS
        and x.shape[:-1].numel() >= ROW_MULTIPLE
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    )


def _run_onednn_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none"
) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], "")


class _OneDnnLinear(torch.autograd.Function):
    """oneDNN's inner product has no derivative, but both gradients are inner products too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _run_onednn_linear(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            _run_onednn_linear(grad, weight.T) if needs_x else None,
            _run_onednn_linear(grad.T, x.contiguous().T) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
        )
