"""The weights and hyperparameters in a checkpoint from `torch.save`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from bagshift.core.errors import InputError
from bagshift.data.restricted_unpickler import Placeholder, load_restricted, restore_numpy
from bagshift.models.importers.source import Weights

WEIGHT_KEYS = ("state_dict", "model_state_dict", "model")
"""The keys under which a training checkpoint stores the weights."""


def read_torch_file(path: Path) -> tuple[Weights, dict[str, Any]]:
    """Return the named tensors in the file, and Lightning's hyperparameters if it has any."""
    try:
        content = load_restricted(path)
        stored = content.get("hyper_parameters") if isinstance(content, Mapping) else None
        raw_values = dict(stored) if isinstance(stored, Mapping) else {}
        hyperparameters = {name: _to_builtin(value) for name, value in raw_values.items()}
    except Exception as error:  # A damaged file fails in many different ways.
        raise InputError(
            f"{path} is truncated, or is not a checkpoint that can be read without running code. "
            "Copy it again, or save the weights alone: torch.save(model.state_dict(), path)."
        ) from error
    if isinstance(content, Mapping):
        candidates = (content[key] for key in WEIGHT_KEYS if isinstance(content.get(key), Mapping))
        content = next(candidates, content)
    is_state_dict = isinstance(content, Mapping) and all(
        isinstance(name, str) and isinstance(value, Tensor) for name, value in dict(content).items()
    )
    if not is_state_dict or (isinstance(content, Placeholder) and not content):
        cause = " but pickled Python objects" if isinstance(content, Placeholder) else ""
        raise InputError(
            f"{path} does not hold a model's named weights{cause}. Save them with "
            "torch.save(model.state_dict(), path)."
        )
    return dict(content), hyperparameters


def _to_builtin(value: Any) -> Any:
    """Return `value` with NumPy arrays and scalars converted to Python's types."""
    value = restore_numpy(value)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return (
        [_to_builtin(element) for element in value]
        if isinstance(value, list | tuple | set)
        else value
    )
