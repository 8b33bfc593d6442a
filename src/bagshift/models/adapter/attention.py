"""Finds per-patch attention in the return value of a user's model."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bagshift.models.adapter.op_rules import SOFTMAX_OPS
from bagshift.models.adapter.output_parsing import KeyPath, get_tensor, iterate_tensors
from bagshift.selection.views import Rows

ATTENTION_KEY = re.compile(r"(.*_)?(att|attn|attentions?)(_.*)?|a(_raw)?", re.IGNORECASE)
MAX_HEADS = 64


@dataclass(frozen=True)
class AttentionOutput:
    """Where a model returns its attention.

    Attributes:
        path: the tensor's path in the return value.
        axis: its patch axis. The other axes hold heads.
        is_normalized: whether it holds weights that sum to 1, instead of scores before a softmax.
    """

    path: KeyPath
    axis: int
    is_normalized: bool

    def extract_scores(self, result: Any, patch_count: int) -> Tensor | None:
        """Return the scores (N,) in `result`, or None if this call did not return them."""
        tensor = get_tensor(result, self.path)
        if tensor is None or tensor.shape[self.axis : self.axis + 1] != (patch_count,):
            return None
        tensor = tensor.double()
        if self.is_normalized:
            tensor = tensor.clamp(min=torch.finfo(tensor.dtype).tiny).log()
        return merge_heads(tensor, self.axis)


def merge_heads(scores: Tensor, axis: int) -> Tensor | None:
    """Return (N,) scores whose softmax is the heads' mean weight. None for too many heads."""
    by_head = scores.movedim(axis, 0).reshape(scores.shape[axis], -1)
    head_count = by_head.shape[1]
    if head_count == 1:
        return by_head[:, 0]
    if head_count > MAX_HEADS:
        return None
    return by_head.log_softmax(0).logsumexp(1) - math.log(head_count)


def find_attention_output(call: Callable[[Rows], Any], rows: Rows) -> AttentionOutput | None:
    """Return where `call(rows)` returns attention, or None if it does not.

    A tensor with one patch axis is attention if it sums to 1 over that axis, if it was passed to
    a softmax, or if its key says so. Any other may hold instance logits or features.
    """
    with _SoftmaxRecorder() as recorder:
        tensors = dict(iterate_tensors(call(rows)))
    shorter_tensors = dict(iterate_tensors(call(rows[1:])))
    candidates = []
    for path, tensor in tensors.items():
        shorter = shorter_tensors.get(path)
        if shorter is None or shorter.ndim != tensor.ndim or not tensor.is_floating_point():
            continue
        axes = [axis for axis, size in enumerate(tensor.shape) if size != shorter.shape[axis]]
        if [tensor.shape[axis] for axis in axes] != [len(rows)]:
            continue
        [axis] = axes
        is_normalized = bool((tensor >= 0).all() and (tensor.sum(axis) - 1).abs().max() < 0.01)
        is_named = any(isinstance(key, str) and ATTENTION_KEY.fullmatch(key) for key in path)
        if tensor.numel() <= MAX_HEADS * len(rows) and (
            is_named or is_normalized or recorder.has_normalized(tensor, len(rows))
        ):
            candidates.append((is_named, AttentionOutput(path, axis, is_normalized)))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


class _SoftmaxRecorder(TorchFunctionMode):
    """Records the input of every softmax, with the length of its normalised axis."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[tuple[Tensor, int]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in SOFTMAX_OPS and args and (dim := kwargs.get("dim", args[-1])) is not None:
            self.inputs.append((args[0], args[0].shape[dim] if isinstance(dim, int) else 0))
        return func(*args, **kwargs)

    def has_normalized(self, tensor: Tensor, length: int) -> bool:
        """Whether the values of `tensor`, in any layout, entered a softmax of this `length`."""
        values = tensor.flatten().sort().values
        return any(
            softmax_length == length and torch.equal(scores.flatten().sort().values, values)
            for scores, softmax_length in self.inputs
            if (scores.dtype, scores.device) == (values.dtype, values.device)
        )
