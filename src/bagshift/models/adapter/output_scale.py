"""Checks whether a user's model returns logits or probabilities."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from bagshift.core.errors import InputError
from bagshift.core.parameters import Parameter

FEATURE_PERTURBATIONS = ((2, 1), (-2, -1), (30, 0), (-30, 0), (0, 1000), (0, -1000))
"""(scale, shift) pairs that move logits outside [0, 1]."""
SUM_TOLERANCE = 0.01
"""Allows for a softmax in half precision."""


def check_probabilities(outputs: Tensor, model_name: str, task: str | None) -> None:
    """Raise `InputError` unless (V, C) `outputs` are usable as the declared probabilities."""
    if task == "survival":
        raise InputError(
            f"{model_name} is declared to return several probabilities, which could be hazards or "
            "a survival curve. Return the hazards' logits, or one risk."
        )
    if not _are_in_unit_interval(outputs) or (outputs.shape[1] > 1 and not _sum_to_one(outputs)):
        raise InputError(
            f"{model_name} is declared to return probabilities, but its outputs are not between "
            "0 and 1 with a sum of 1. If they are logits, remove the declaration. If they are "
            f"independent probabilities of several labels, choose one with {Parameter('output')}."
        )


def check_logits(
    outputs: Tensor, model_name: str, call_perturbed: Callable[[float, float], Tensor]
) -> None:
    """Raise `InputError` if undeclared (V, C) `outputs` appear to be probabilities.

    Logits can lie in [0, 1] by chance, so `call_perturbed(scale, shift)` supplies the outputs (C,)
    for rescaled features.
    """
    if _is_probability_output(outputs, call_perturbed):
        raise InputError(
            f"{model_name} returns values that stay between 0 and 1, as from a sigmoid or a "
            "softmax, and a second softmax would distort them. Declare their scale with "
            f"{Parameter('probabilities', True)} or {Parameter('probabilities', False)}, "
            "or set the model's attribute `returns_probabilities` to True or False."
        )


def are_distributions(outputs: Tensor) -> bool:
    """Whether each row has several values in [0, 1] that sum to 1."""
    return _are_in_unit_interval(outputs) and _sum_to_one(outputs)


def _is_probability_output(
    outputs: Tensor, call_perturbed: Callable[[float, float], Tensor]
) -> bool:
    if not _are_in_unit_interval(outputs):
        return False
    if _sum_to_one(outputs) and not torch.allclose(outputs, outputs[:1], rtol=0, atol=0.01):
        return True
    for scale, shift in FEATURE_PERTURBATIONS:
        with suppress(InputError):  # A model may reject such features.
            outputs = torch.cat([outputs, call_perturbed(scale, shift)[None]])
        if not _are_in_unit_interval(outputs):
            return False
    every_output_varies = bool((outputs != outputs[0]).any(0).all())
    return _sum_to_one(outputs) or every_output_varies


def _are_in_unit_interval(outputs: Tensor) -> bool:
    return bool(((outputs >= 0) & (outputs <= 1)).all())


def _sum_to_one(outputs: Tensor) -> bool:
    error = (outputs.double().sum(-1) - 1).abs().max()
    return outputs.shape[-1] > 1 and bool(error <= SUM_TOLERANCE)
