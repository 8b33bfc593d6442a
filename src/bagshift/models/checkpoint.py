"""BagShift's checkpoints: safetensors, with one JSON header that describes the architecture.

For a user's module, the header holds its source code instead, which runs only with `trust_code`.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from bagshift.core.atomic_io import check_format_version, write_atomically
from bagshift.core.errors import InputError, format_names, raise_problems
from bagshift.core.parameters import Parameter
from bagshift.data.feature_spec import FeatureSpec
from bagshift.migrations import upgrade_checkpoint
from bagshift.models.adapter.signature import get_owner_module
from bagshift.models.adapter.wrapper import CallableModel, wrap_model
from bagshift.models.base import DECISION_FIELDS, MILModel, ModelMetadata
from bagshift.models.catalogue import build, get_architecture_name
from bagshift.models.source import ModuleSource

FORMAT_VERSION = 3
CHECKPOINT_FILE = "model.safetensors"
"""The checkpoint in a model's directory, or among the files of a registered version."""
HEADER_KEY = "bagshift"
"""The only metadata key: safetensors writes several in an order that changes between saves."""


def save_model(model: MILModel, path: str | Path) -> None:
    """Write `model` atomically, with its provenance in a sidecar file beside `path`.

    The same model always gives the same bytes.

    Raises:
        InputError: as `check_savable` does.
    """
    check_savable(model)
    path, card, architecture = Path(path), model.card, get_architecture_name(model)
    fields = vars(card) | {
        "feature_spec": card.feature_spec and card.feature_spec.model_dump(),
        "source": card.source and asdict(card.source),
    }
    # Without the unused optional fields, a checkpoint keeps the bytes that it had before them.
    omitted = ["provenance", *(name for name in ("source", "clam_keys") if not fields[name])]
    header = {
        "format": FORMAT_VERSION,
        "architecture": architecture,
        "n_features": model.n_features,
        "n_outputs": model.n_outputs,
        "settings": model.settings if architecture else {"probabilities": get_output_scale(model)},
        "card": {name: value for name, value in fields.items() if name not in omitted},
        "provenance": card.provenance.write_sidecar(path.parent),
    }
    content = save(copy_weights(model), {HEADER_KEY: json.dumps(header, sort_keys=True)})
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def check_savable(model: MILModel) -> None:
    """Raise `InputError` for a function, a derived model, or a state that is not all tensors."""
    name = model.card.name or type(model).__name__
    if get_module(model) is None or {"members", "output"} & model.settings.keys():
        raise InputError(
            f"{name} is a function or is derived from other models, so it cannot be saved without "
            "a pickle. Make it one torch module."
        )
    if keys := [key for key, value in model.state_dict().items() if not torch.is_tensor(value)]:
        raise InputError(f"{name} cannot be saved, as {format_names(keys)} is not a tensor.")


def read_model(path: str | Path, trust_code: bool = False) -> MILModel:
    """Return the model that `save_model` wrote, on the CPU and in eval mode.

    Args:
        path: the checkpoint.
        trust_code: whether to run the source code that the checkpoint of a user's module holds.

    Raises:
        InputError: if the file is missing, damaged, from a later version or not BagShift's, or if
            it needs code that is not stored or not trusted.
    """
    path = Path(path)
    header, card = read_header(path)
    if header["architecture"] is not None:
        with _convert_header_errors(path):
            shape = header["n_features"], header["n_outputs"]
            model = build_empty_model(header["architecture"], *shape, **header["settings"])
        model.card = card
        return load_weights(model, read_safetensors(path)[0], path)
    if card.source is None or not trust_code:
        advice = f"Give its factory as the model, and this file as {Parameter('weights')}."
        if card.source is not None:
            advice = (
                f"Give {Parameter('trust_code', True)} to run its stored copy of "
                f"{card.source.reference}, if you trust that code. Or g{advice[1:]}"
            )
        raise InputError(f"{path} holds the weights of a user's module. {advice}")
    with torch.random.fork_rng(devices=[]):
        model = wrap_model(card.source.build(), probabilities=header["settings"]["probabilities"])
    model.card = card
    return load_module_weights(model, read_safetensors(path)[0], path)


def read_header(path: Path) -> tuple[dict[str, Any], ModelMetadata]:
    """Return the header of a BagShift checkpoint, and its card. No stored code runs."""
    if HEADER_KEY not in (metadata := read_safetensors(path, with_tensors=False)[1]):
        raise InputError(f"{path} was not written by BagShift. Open it with load_model.")
    with _convert_header_errors(path):
        header = json.loads(metadata[HEADER_KEY])
        check_format_version(header["format"], FORMAT_VERSION, path)
        provenance = upgrade_checkpoint(header, path.parent)
        fields: dict[str, Any] = header["card"] | {"provenance": provenance}
        if fields.get("feature_spec"):
            fields["feature_spec"] = FeatureSpec.parse(fields["feature_spec"], str(path))
        if fields.get("source"):
            fields["source"] = ModuleSource(**fields["source"])
        fields |= {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
        card = ModelMetadata(**fields)
        if header["architecture"] is None:
            header["settings"] = {"probabilities": header["settings"]["probabilities"]}
    return header, replace(card, name=card.name or path.stem)


@contextmanager
def _convert_header_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (json.JSONDecodeError, AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{path} has a damaged header ({error}). Save it again.") from error


def get_module(model: MILModel) -> nn.Module | None:
    """Return the module that holds the weights of `model`, or None for a function."""
    return get_owner_module(model.function) if isinstance(model, CallableModel) else model


def get_output_scale(model: MILModel) -> bool | None:
    """Return the `probabilities` with which `wrap_model` wrapped a user's module."""
    return model.returns_probabilities if isinstance(model, CallableModel) else None


def copy_weights(model: MILModel) -> dict[str, Tensor]:
    """Return the `state_dict` on the CPU. Tied weights no longer share their memory."""
    return {
        name: tensor.to("cpu", copy=True).contiguous()
        for name, tensor in model.state_dict().items()
    }


def load_module_weights(model: MILModel, weights: Mapping[str, Tensor], path: Path) -> MILModel:
    """Load `weights` into a user's module by its own rules. Return `model` in eval mode."""
    if (module := get_module(model)) is None:
        raise InputError(f"{model.card.name} is a function, so it cannot take the weights {path}.")
    try:
        module.eval()
        module.load_state_dict(weights)
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path} does not fit {model.card.name}. {cause}") from error
    return model.eval()


def read_safetensors(
    path: Path, with_tensors: bool = True
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the metadata of a safetensors file."""
    try:
        with safe_open(path, "pt") as file:
            names = file.offset_keys() if with_tensors else []
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is missing, truncated or not a checkpoint ({error}). Copy it again."
        ) from error


def build_empty_model(
    architecture: str, n_features: int, n_outputs: int, **settings: Any
) -> MILModel:
    """Return a model with placeholder weights, without advancing torch's global RNG."""
    with torch.random.fork_rng(devices=[]):
        return build(architecture, n_features, n_outputs, **settings)


def load_weights(model: MILModel, weights: Mapping[str, Tensor], path: Path) -> MILModel:
    """Load `weights`, which were read from `path`, strictly. Return `model` in eval mode."""
    check_weights(
        weights, {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}, path
    )
    model.load_state_dict(weights)
    return model.eval()


def check_weights(
    weights: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]], path: Path
) -> None:
    """Raise `InputError` if a tensor is missing, unexpected, of the wrong shape or not finite."""
    common_names = [name for name in shapes if name in weights]
    names_by_problem = {
        "lacks {}. Use a complete checkpoint.": [name for name in shapes if name not in weights],
        "has the unexpected tensors {}. Load a modified architecture as module:factory.": [
            name for name in weights if name not in shapes
        ],
        "has shapes that do not fit its other weights in {}. Load a modified architecture as "
        "module:factory.": [name for name in common_names if weights[name].shape != shapes[name]],
        "has NaN or infinite values in {}. Use a checkpoint from before training diverged.": [
            name for name in common_names if not weights[name].isfinite().all()
        ],
    }
    raise_problems(
        [
            f"{path} {template.format(format_names(names))}"
            for template, names in names_by_problem.items()
            if names
        ]
    )


def hash_weights(model: MILModel) -> str | None:
    """Return the SHA-256 of the weights, architecture and decision rule. None without weights."""
    weights = {
        name: tensor for name, tensor in model.state_dict().items() if isinstance(tensor, Tensor)
    }
    if not weights:
        return None
    settings = {name: value for name, value in model.settings.items() if name != "dropout"}
    card = {name: getattr(model.card, name) for name in DECISION_FIELDS}
    settings |= {f"card.{name}": value for name, value in card.items() if value is not None}
    layout = {name: (str(tensor.dtype), tuple(tensor.shape)) for name, tensor in weights.items()}
    description = json.dumps([get_architecture_name(model), settings, layout], sort_keys=True)
    digest = hashlib.sha256(description.encode())
    for name in sorted(weights):
        digest.update(weights[name].cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
