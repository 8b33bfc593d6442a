"""Validated access to the tensors in another tool's checkpoint."""

import re
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bagshift.core.errors import InputError

type Weights = dict[str, Tensor]


class SourceCheckpoint:
    """Returns a checkpoint's tensors, and records the requested names and shapes in `expected`.

    A missing or misshapen tensor is returned as zeros, so that all errors are reported together.
    """

    def __init__(self, weights: Weights, hyperparameters: dict[str, Any], path: Path) -> None:
        self.weights = weights
        self.hyperparameters = hyperparameters
        self.path = path
        self.expected: dict[str, tuple[int, ...]] = {}

    @property
    def is_from_stamp(self) -> bool:
        return not self.hyperparameters.keys().isdisjoint(("stamp_version", "train_patients"))

    def has_key(self, pattern: str) -> bool:
        return any(re.match(pattern, name) for name in self.weights)

    def find_prefix(self, *prefixes: str) -> str:
        """Return the first of `prefixes` that the checkpoint uses, or else the last."""
        return next(
            (prefix for prefix in prefixes if self.has_key(re.escape(f"{prefix}."))), prefixes[-1]
        )

    def list_layers(self, template: str, step: int = 1) -> list[str]:
        """Return `template` formatted with 0, `step`, 2 × `step`... while the layer exists."""
        names = (template.format(step * index) for index in count(1))
        return [
            template.format(0),
            *takewhile(lambda name: self.has_key(re.escape(f"{name}.")), names),
        ]

    def ignore(self, pattern: str) -> None:
        """Accept the keys that match `pattern`, which only training uses."""
        self.expected |= {
            name: tuple(tensor.shape)
            for name, tensor in self.weights.items()
            if re.match(pattern, name)
        }

    def get_linear_shape(self, layer: str) -> tuple[int, int]:
        """Return a linear layer's (out_features, in_features)."""
        weight = self.weights.get(f"{layer}.weight")
        if weight is None or weight.ndim != 2 or not weight.numel():
            raise InputError(
                f"{self.path} lacks the matrix '{layer}.weight'. Use a complete checkpoint, or "
                "load a modified architecture as module:factory."
            )
        return weight.shape[0], weight.shape[1]

    def read_tensor(self, name: str, *shape: int) -> Tensor:
        self.expected[name] = shape
        tensor = self.weights.get(name)
        return tensor if tensor is not None and tensor.shape == shape else torch.zeros(shape)

    def read_layer(self, target_name: str, source_names: str | list[str], *shape: int) -> Weights:
        """Return a weight and bias under `target_name`. Several layers are concatenated."""
        names = [source_names] if isinstance(source_names, str) else source_names
        return {
            f"{target_name}.weight": torch.cat(
                [self.read_tensor(f"{name}.weight", *shape) for name in names]
            ),
            f"{target_name}.bias": torch.cat(
                [self.read_tensor(f"{name}.bias", shape[0]) for name in names]
            ),
        }

    def read_embedding(self, target_name: str, layers: list[str]) -> Weights:
        """Return `layers` as `embed` and `deeper.N`, with the prefix `target_name`."""
        dim, n_features = self.get_linear_shape(layers[0])
        weights = self.read_layer(f"{target_name}embed", layers[0], dim, n_features)
        for index, layer in enumerate(layers[1:]):
            weights |= self.read_layer(f"{target_name}deeper.{index}", layer, dim, dim)
        return weights
