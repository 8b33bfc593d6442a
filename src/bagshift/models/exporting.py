"""Writes a trained model for BagShift, and its weights for the code that it came from."""

import re
from pathlib import Path

import torch
from torch import Tensor

from bagshift.models.base import MILModel
from bagshift.models.catalogue import get_architecture_name
from bagshift.models.checkpoint import CHECKPOINT_FILE, copy_weights, save_model

STATE_DICT_FILE = "state_dict.pt"
CLAM_LAYERS = {
    r"attention_net(\.module)?\.0": "net.embed",
    r"attention_[ab]\.0|[23]\.module\.0": "net.project",
    r"attention_c|[23]\.module\.[23]": "net.score",
    r"instance_classifiers\.\d+": "instance_head",
    r"classifiers(\.\d+)?": "head",
}
"""By the end of a layer's name in CLAM, the layer of BagShift that holds its rows."""


def write_model(model: MILModel, directory: Path) -> None:
    """Write the checkpoint into a staging `directory`, with any `export_state_dict`."""
    save_model(model, directory / CHECKPOINT_FILE)
    if (state_dict := export_state_dict(model)) is not None:
        torch.save(state_dict, directory / STATE_DICT_FILE)


def export_state_dict(model: MILModel) -> dict[str, Tensor] | None:
    """Return the weights by the keys of the user's module or of CLAM. None for any other model."""
    if get_architecture_name(model) is None:
        return copy_weights(model)
    return _convert_to_clam(model) if model.card.clam_keys else None


def _convert_to_clam(model: MILModel) -> dict[str, Tensor]:
    """Split each layer that the importer concatenated into the layers that CLAM has."""
    weights, keys = copy_weights(model), model.card.clam_keys
    # The only key that is not a layer's is the instance loss's constant buffer.
    exported = {key: torch.arange(2) for key in keys}
    for pattern, layer in CLAM_LAYERS.items():
        for kind in ("weight", "bias"):
            matches = [key for key in keys if re.fullmatch(rf"(.*\.)?({pattern})\.{kind}", key)]
            matches.sort(key=lambda key: (len(key), key))  # Branch 10 follows branch 9.
            chunks = weights[f"{layer}.{kind}"].chunk(len(matches)) if matches else ()
            exported |= {key: chunk.clone() for key, chunk in zip(matches, chunks, strict=True)}
    return exported
