"""The registry of architectures, by name."""

from functools import partial
from typing import Any

from bagshift.core.errors import InputError, suggest_name
from bagshift.models.architectures.attention import AttentionMIL
from bagshift.models.architectures.clam import CLAMMB, CLAMSB
from bagshift.models.architectures.dsmil import DSMIL
from bagshift.models.architectures.mlp import MeanMLP
from bagshift.models.architectures.transmil import TransMIL
from bagshift.models.architectures.vit import ViT
from bagshift.models.base import MILModel

ARCHITECTURES: dict[str, partial[Any]] = {
    "attention": partial(AttentionMIL),
    "clam_sb": partial(CLAMSB),
    "clam_mb": partial(CLAMMB),
    "dsmil": partial(DSMIL),
    "transmil": partial(TransMIL, ppeg=True),
    "transmil_no_ppeg": partial(TransMIL, ppeg=False),
    "vit": partial(ViT),
    "mlp": partial(MeanMLP),
}


def build(architecture: str, n_features: int, n_outputs: int, **settings: Any) -> MILModel:
    """Return a newly initialised model. Raise `InputError` for an unknown `architecture`.

    Every architecture takes the `settings` `hidden`, `attention` and `dropout`.
    """
    if architecture not in ARCHITECTURES:
        raise InputError(
            f"Unknown architecture {architecture!r}. {suggest_name(architecture, ARCHITECTURES)}"
        )
    return ARCHITECTURES[architecture](n_features, n_outputs, **settings)


def get_architecture_name(model: MILModel) -> str | None:
    """Return the key of `model` in `ARCHITECTURES`, or None if it has none."""
    for name, entry in ARCHITECTURES.items():
        if type(model) is entry.func and entry.keywords.items() <= model.settings.items():
            return name
    return None
