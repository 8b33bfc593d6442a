"""Loads a model from a checkpoint, its directory, or `module:factory`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from bagshift.core.errors import InputError, format_names
from bagshift.core.import_utils import IMPORT_PATH
from bagshift.core.parameters import Parameter
from bagshift.models import checkpoint
from bagshift.models.adapter.wrapper import wrap_model
from bagshift.models.base import MILModel
from bagshift.models.catalogue import get_architecture_name
from bagshift.models.importers import import_weights, iter_without_prefixes
from bagshift.models.importers.source import Weights
from bagshift.models.importers.torch_files import read_torch_file
from bagshift.models.source import ModuleSource, call_factory

CHECKPOINT_FILE_NAMES = (checkpoint.CHECKPOINT_FILE, "pytorch_model.bin", "model.ckpt")
"""The checkpoint's name in a model directory of BagShift, MIL-Lab or STAMP."""


def load_model(
    source: str | Path,
    *,
    weights: str | Path | None = None,
    model_args: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    nystrom: str | None = None,
    probabilities: bool | None = None,
    average: bool | None = None,
) -> MILModel:
    """Return a model in eval mode. `bagshift.load_model` describes the arguments.

    Raises:
        InputError: if `source` is missing, damaged or of an unknown architecture.
    """
    if is_factory(source):
        model = _load_factory(str(source), weights, model_args or {}, probabilities)
        return apply_options(model, source, nystrom=nystrom, average=average)
    if not Path(source).expanduser().exists():
        raise InputError(f"{source} is not a file. Give a checkpoint's path, or module:factory.")
    if (path := _find_checkpoint(source)).suffix == ".py":
        raise InputError(f"Name the function in {path} that makes the model: {path}:factory.")
    if (content := _read_foreign_file(path)) is None:
        model = checkpoint.read_model(path, trust_code)
    else:
        model = import_weights(*content, path, nystrom, average)
    return apply_options(model, source, weights, model_args, nystrom, probabilities, average)


def is_factory(source: str | Path) -> bool:
    """Return whether `source` is `module:factory`, and not the path of a checkpoint."""
    return bool(IMPORT_PATH.fullmatch(str(source))) and not Path(source).expanduser().exists()


def apply_options(
    model: MILModel,
    source: str | Path,
    weights: str | Path | None = None,
    model_args: Mapping[str, Any] | None = None,
    nystrom: str | None = None,
    probabilities: bool | None = None,
    average: bool | None = None,
) -> MILModel:
    """Return the `model` of `source` with `probabilities`, and refuse options that it ignored."""
    if weights is not None or model_args:
        raise InputError(
            f"is for a model that is given as module:factory, and {source} is a checkpoint.",
            parameter="model_args" if weights is None else "weights",
        )
    if average is not None and average != model.settings.get("average", False):
        raise InputError(
            f"{Parameter('average', average)} is for checkpoints that DSMIL wrote, and {source} is "
            "not one."
        )
    if nystrom not in (None, model.settings.get("nystrom")):
        raise InputError(
            f"{Parameter('nystrom', nystrom)} is for a TransMIL that another tool wrote, and "
            f"{source} is not one."
        )
    return wrap_model(model, probabilities=probabilities)


def _load_factory(
    reference: str,
    weights: str | Path | None,
    arguments: Mapping[str, Any],
    probabilities: bool | None,
) -> MILModel:
    created = call_factory(reference, arguments)
    model = wrap_model(created, probabilities=probabilities).eval()
    if not (isinstance(created, MILModel) and created.card.name):
        model.card = replace(model.card, name=reference)
    if weights is not None:
        model = _load_weights(model, _find_checkpoint(weights), probabilities)
    if get_architecture_name(model) is None:
        model.card = replace(model.card, source=ModuleSource.from_reference(reference, arguments))
    return model


def _load_weights(model: MILModel, path: Path, probabilities: bool | None) -> MILModel:
    """Load a `state_dict` into a factory's model. A BagShift checkpoint supplies its card too."""
    if (content := _read_foreign_file(path)) is not None:
        keys = model.state_dict().keys()
        variants = (
            weights for weights in iter_without_prefixes(content[0]) if weights.keys() == keys
        )
        return checkpoint.load_module_weights(model, next(variants, content[0]), path)
    header, card = checkpoint.read_header(path)
    model = checkpoint.load_module_weights(model, checkpoint.read_safetensors(path)[0], path)
    model.card = card
    if probabilities is None:
        return wrap_model(model, probabilities=header["settings"].get("probabilities"))
    return model


def _find_checkpoint(source: str | Path) -> Path:
    """Return the file `source`, or the checkpoint in that directory."""
    if not (path := Path(source).expanduser()).is_dir():
        return path
    for name in CHECKPOINT_FILE_NAMES:
        if (path / name).is_file():
            return path / name
    raise InputError(
        f"{path} is not a file, nor a directory with any of "
        f"{format_names(CHECKPOINT_FILE_NAMES)}. Give one checkpoint's path, or module:factory."
    )


def _read_foreign_file(path: Path) -> tuple[Weights, dict[str, Any]] | None:
    """Return the weights and any hyperparameters in a file, or None if BagShift wrote it."""
    try:
        with path.open("rb") as file:
            # A safetensors file opens with its header's length, in 8 bytes, and then that JSON.
            is_safetensors = file.read(9)[8:] == b"{"
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    if not is_safetensors:
        return read_torch_file(path)
    if checkpoint.HEADER_KEY in checkpoint.read_safetensors(path, with_tensors=False)[1]:
        return None
    return checkpoint.read_safetensors(path)[0], {}
