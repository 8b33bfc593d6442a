"""Converts other tools' checkpoints to BagShift's architectures.

Each converter returns an uninitialised model and its `state_dict`.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from bagshift.core.errors import InputError, format_names
from bagshift.models.base import MILModel
from bagshift.models.checkpoint import check_weights, load_weights
from bagshift.models.importers import clam, dsmil, stamp, transmil
from bagshift.models.importers.source import SourceCheckpoint, Weights

KEY_PREFIXES = ("model.", "module.", "_orig_mod.", stamp.LEGACY_VIT_PREFIX)
"""Added to every key by Lightning, MIL-Lab, DataParallel, torch.compile and STAMP."""


def iter_without_prefixes(weights: Weights) -> Iterator[Weights]:
    """Yield `weights`, and then what remains as each of the `KEY_PREFIXES` is removed."""
    yield weights
    while weights and any(
        all(name.startswith(prefix) for name in weights) for prefix in KEY_PREFIXES
    ):
        weights = {name.partition(".")[2]: value for name, value in weights.items()}
        yield weights


def import_weights(
    weights: Weights,
    hyperparameters: dict[str, Any],
    path: Path,
    nystrom: str | None = None,
    average: bool | None = None,
) -> MILModel:
    """Return the model for `weights`. Raise `InputError` for a missing or unexpected key."""
    original_keys = tuple(weights)
    has_legacy_keys = any(stamp.LEGACY_VIT_PREFIX in name for name in weights)
    *_, weights = iter_without_prefixes(weights)
    source = SourceCheckpoint(weights, hyperparameters, path)
    if source.has_key(r"attention_net\."):
        model, converted = clam.convert(source)
        model.card = replace(model.card, clam_keys=original_keys)
    elif source.has_key(r"global_attn\."):
        model, converted = clam.convert_mil_lab(source)
    elif source.has_key(r"[ib]_classifier\."):
        model, converted = dsmil.convert(source, average)
    elif source.has_key(r"_fc1\.|layer1\.attn\.to_qkv\."):
        model, converted = transmil.convert(source, nystrom)
    elif source.has_key(r"blocks\.0\.attention\.res_conv\."):
        model, converted = transmil.convert_mil_lab(source, nystrom or "current")
    elif source.has_key(r"project_features\."):
        model, converted = stamp.convert_vit(source, has_legacy_keys)
    elif source.has_key(r"(mlp|fc)\.") and source.is_from_stamp:
        model, converted = stamp.convert_mlp(source)
    else:
        raise InputError(
            f"{path} is not a checkpoint of BagShift, CLAM, DSMIL, TransMIL, MIL-Lab or STAMP: its "
            f"keys are {format_names(weights) or 'none'}. Load any other model as module:factory."
        )
    check_weights(weights, source.expected, path)
    if source.is_from_stamp:
        model.card = stamp.read_metadata(source, model.n_outputs)
    # MIL-Lab and STAMP use one file name for every model, so the directory identifies it.
    has_generic_name = path.stem in ("model", "pytorch_model")
    model.card = replace(
        model.card, name=path.absolute().parent.name if has_generic_name else path.stem
    )
    return load_weights(model, converted, path)
