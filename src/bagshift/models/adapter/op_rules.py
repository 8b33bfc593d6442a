"""Which torch operations treat each patch independently, and where they put the patch axis.

Axes are negative, counted from the end. A false positive would give wrong outputs, so each rule
returns None unless it is certain.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

OP_NAMES = {
    "metadata": "shape ndim dtype device layout requires_grad is_cuda is_cpu is_sparse is_nested "
    "size dim ndimension numel __len__ is_floating_point is_complex new_zeros new_ones new_full",
    "elementwise": "relu relu6 leaky_relu elu selu celu gelu silu mish tanh sigmoid logsigmoid "
    "softplus softsign hardtanh hardswish hardsigmoid abs neg exp log log1p sqrt rsqrt square sin "
    "cos erf reciprocal clamp clip clamp_min clamp_max nan_to_num clone add sub mul div pow "
    "true_divide maximum minimum __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ "
    "__rtruediv__ __pow__ __neg__ __iadd__ __isub__ __imul__ __itruediv__",
    "conversion": "to float double half bfloat16 cpu cuda contiguous type_as",
    "dropout": "dropout alpha_dropout dropout1d dropout2d",
    "linear": "linear",
    "matmul": "matmul mm bmm __matmul__",
    "convolution": "conv1d",
    "layer_norm": "layer_norm rms_norm",
    "batch_norm": "batch_norm",
    "along_dim": "softmax log_softmax glu normalize",
    "reduction": "sum mean amax amin logsumexp",
    "keyword_reduction": "var std norm",
    "concatenation": "cat concat concatenate",
    "reshape": "view reshape flatten unflatten squeeze unsqueeze",
    "slice": "__getitem__ transpose permute movedim t T mT chunk split unbind narrow detach",
    "read_only": "max min argmax argmin sort argsort topk gather index_select masked_fill isnan "
    "isfinite zeros_like ones_like stack cdist __eq__ __gt__ __lt__ __ge__ __le__",
}
"""By category. `read_only` operations are not cached, but their operands stay shareable."""

SOFTMAX_OPS = (F.softmax, torch.softmax, Tensor.softmax)

type OperandInspector = Callable[[Tensor], tuple[torch.Size, int | None]]
"""Returns a tensor's shape, and its patch axis if it has one."""


@dataclass(frozen=True)
class OpRule:
    category: str
    is_in_place: bool = False
    """Whether the operation modifies its first operand."""

    @cached_property
    def is_product(self) -> bool:
        return self.category in ("linear", "matmul", "convolution")

    @cached_property
    def may_alias(self) -> bool:
        """Whether the result may share memory with the operand."""
        return self.category in ("conversion", "dropout", "reshape", "slice")


def _build_op_rules() -> dict[Any, OpRule]:
    rules = {}
    for category, text in OP_NAMES.items():
        names = text.split()
        in_place_names = [f"{name}_" for name in names] if category == "elementwise" else []
        for name in names + in_place_names:
            is_in_place = name in in_place_names or name.startswith("__i")
            for namespace in (torch, Tensor, F):
                if (member := getattr(namespace, name, None)) is not None:
                    function = member if callable(member) else getattr(member, "__get__", None)
                    rules[function] = OpRule(category, is_in_place)
    return rules


OP_RULES = _build_op_rules()


def infer_patch_axis(
    rule: OpRule, args: Any, kwargs: dict[str, Any], inspect_operand: OperandInspector
) -> int | None:
    """Return the result's patch axis, or None if the operation may mix patches."""
    positional = [*args[0], *args[1:]] if rule.category == "concatenation" else args
    operands = [
        inspect_operand(argument)
        for argument in (*positional, *kwargs.values())
        if isinstance(argument, Tensor)
    ]
    axes = {axis for _, axis in operands if axis is not None}
    if len(axes) != 1:
        return None
    [axis], (shape, first_axis), other_operands = axes, operands[0], operands[1:]
    constant_shapes = [size for size, patch_axis in operands if patch_axis is None]
    if rule.category == "elementwise":
        broadcasts = all(len(size) < -axis or size[axis] == 1 for size in constant_shapes)
        return axis if broadcasts else None
    if rule.category == "concatenation":
        dim = kwargs.get("dim", kwargs.get("axis", args[1] if len(args) > 1 else 0))
        return axis if not constant_shapes and (dim - axis) % len(shape) else None
    if rule.category == "matmul" and first_axis is None:
        return axis if axis == -1 and len(shape) == 2 <= len(other_operands[0][0]) else None
    if first_axis is None or len(constant_shapes) != len(other_operands):
        return None
    if not isinstance(args[0], Tensor):
        return None
    match rule.category:
        case "conversion" | "dropout":
            return axis
        case "linear":
            return axis if axis != -1 and len(inspect_operand(args[1])[0]) == 2 else None
        case "matmul" if axis != -1 and len(constant_shapes[0]) <= 2:
            return axis + 2 - len(constant_shapes[0])
        case "convolution":
            has_unit_stride = not kwargs and args[3:5] in ((), ((1,), (0,)))
            return axis if axis == -1 and constant_shapes[0][-1] == 1 and has_unit_stride else None
        case "layer_norm":
            return axis if axis < -len(args[1]) else None
        case "batch_norm":
            uses_running_statistics = kwargs.get("training") is False and args[1] is not None
            return axis if uses_running_statistics and axis % len(shape) != 1 else None
        case "along_dim" | "reduction":
            keeps_dims = rule.category == "along_dim"
            return _infer_axis_after_reduction(axis, len(shape), keeps_dims, args[1:], kwargs)
        case "keyword_reduction" if len(args) == 1:
            return _infer_axis_after_reduction(axis, len(shape), False, (), kwargs)
    return None


def _infer_axis_after_reduction(
    axis: int, ndim: int, keeps_dims: bool, args: Any, kwargs: dict[str, Any]
) -> int | None:
    """Return the patch axis after an operation along `dim`, or None if `dim` includes it."""
    arguments = dict(zip(("dim", "keepdim"), args, strict=False)) | kwargs
    dim = arguments.get("dim")
    dims = [index % ndim - ndim for index in ([dim] if isinstance(dim, int) else dim or ())]
    if not dims or axis in dims:
        return None
    if keeps_dims or arguments.get("keepdim") or arguments.get("keepdims"):
        return axis
    return axis + sum(index > axis for index in dims)


def count_multiplications(function: Callable[[], object]) -> int:
    """Estimate the multiplications in the matrix products that `function` computes uncached."""
    with _MultiplicationCounter() as counter:
        function()
    return counter.total


class _MultiplicationCounter(TorchFunctionMode):
    PRODUCT_OPS = re.compile(r".*(linear|mm|matmul|conv|einsum|attention|transformer|lstm|gru).*")
    total = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        output = result[0] if isinstance(result, tuple) and result else result
        if type(output) is Tensor and self.PRODUCT_OPS.fullmatch(getattr(func, "__name__", "")):
            operand = next((argument for argument in args if isinstance(argument, Tensor)), output)
            self.total += output.numel() * operand.shape[-1:].numel()
        return result
