"""STAMP (KatherLab/STAMP): its ViT, MLP and linear model, and their training metadata."""

import re
from itertools import pairwise

import torch

from bagshift.core.errors import InputError
from bagshift.data.provenance import Provenance, Role
from bagshift.models.base import MILModel, ModelMetadata
from bagshift.models.checkpoint import build_empty_model
from bagshift.models.importers.source import SourceCheckpoint, Weights

TASKS = {"classification": None, "regression": "regression", "survival": "survival"}
LEGACY_VIT_PREFIX = "vision_transformer."
"""The prefix of the ViT's keys before STAMP 2.4."""
UNMASKED_SINCE = (2, 2)
"""Earlier versions predict with an attention mask, which changes the outputs."""
TILE_MLP_SINCE = (2, 4)
"""In earlier versions, the MLP takes one feature vector per patient."""
PATIENT_KEYS: dict[Role, str] = {"training": "train_patients", "validation": "valid_patients"}


def convert_vit(source: SourceCheckpoint, has_legacy_keys: bool) -> tuple[MILModel, Weights]:
    """Convert the ViT. `has_legacy_keys` is whether its keys had `LEGACY_VIT_PREFIX`."""
    version = _read_version(source)
    if version is None and has_legacy_keys:
        raise InputError(
            f"{source.path} is a ViT from STAMP before 2.4 without a readable `stamp_version`, "
            "which determines its attention mask. Use the .ckpt file as STAMP saved it."
        )
    dim, n_features = source.get_linear_shape("project_features.0")
    output_count, layers = (
        source.get_linear_shape("mlp_head.0")[0],
        source.list_layers("transformer.layers.{}"),
    )
    feed_forward_dim = source.get_linear_shape(f"{layers[0]}.1.1")[0]
    alibi = source.has_key(r".*\.mhsa\.query_encoders\.")
    heads = source.hyperparameters.get("n_heads")
    if alibi:
        heads = len(source.list_layers(f"{layers[0]}.0.mhsa.query_encoders.{{}}"))
    if not isinstance(heads, int) or heads < 1:
        raise InputError(
            f"{source.path} is STAMP's ViT without its hyperparameters, and weights do not record "
            "the number of heads. Use the .ckpt file as STAMP saved it."
        )
    weights = (
        source.read_layer("embed.0", "project_features.0", dim, n_features)
        | source.read_layer("norm", "transformer.norm", dim)
        | source.read_layer("head", "mlp_head.0", output_count, dim)
        | {"class_token": source.read_tensor("class_token", dim)}
    )
    for index, source_name in enumerate(layers):
        layer, mhsa = f"layers.{index}", f"{source_name}.0.mhsa"
        weights |= source.read_layer(f"{layer}.norm", f"{source_name}.0.norm", dim)
        for part, shape in (
            (0, (dim,)),
            (1, (feed_forward_dim, dim)),
            (4, (dim, feed_forward_dim)),
        ):
            weights |= source.read_layer(
                f"{layer}.feed_forward.{part}", f"{source_name}.1.{part}", *shape
            )
        weights |= source.read_layer(
            f"{layer}.out", f"{mhsa}.{'fc' if alibi else 'out_proj'}", dim, dim
        )
        if alibi:
            weights |= _convert_alibi(source, layer, mhsa, dim, heads)
        else:
            weights[f"{layer}.qkv.weight"] = source.read_tensor(
                f"{mhsa}.in_proj_weight", 3 * dim, dim
            )
            weights[f"{layer}.qkv.bias"] = source.read_tensor(f"{mhsa}.in_proj_bias", 3 * dim)
    variant = {"alibi": alibi, "mask_class_token": version is not None and version < UNMASKED_SINCE}
    sizes = {"hidden": dim, "attention": feed_forward_dim, "heads": heads, "layers": len(layers)}
    return build_empty_model("vit", n_features, output_count, **sizes, **variant), weights


def _convert_alibi(
    source: SourceCheckpoint, layer: str, mhsa: str, dim: int, heads: int
) -> Weights:
    """Concatenate the per-head layers, and divide each slope by its mean training distance."""
    source.ignore(r".*\.scale_distance\.items_so_far$")
    projections = [
        f"{mhsa}.{p}_encoders.{j}" for p in ("query", "key", "value") for j in range(heads)
    ]
    scales, means = (
        torch.cat(
            [source.read_tensor(f"{mhsa}.attentions.{j}.{name}", 1) for j in range(heads)]
        ).float()
        for name in ("bias_scale", "scale_distance.running_mean")
    )
    qkv = source.read_layer(f"{layer}.qkv", projections, dim // heads, dim)
    return qkv | {f"{layer}.slopes": scales / means}


def convert_mlp(source: SourceCheckpoint) -> tuple[MILModel, Weights]:
    """Convert the MLP, or the linear model as an MLP of one layer."""
    layers = ["fc"] if source.has_key(r"fc\.") else source.list_layers("mlp.{}", step=3)
    (hidden, n_features), output_count = (
        source.get_linear_shape(layers[0]),
        source.get_linear_shape(layers[-1])[0],
    )
    shapes = pairwise([n_features, *[hidden] * (len(layers) - 1), output_count])
    weights: Weights = {}
    for index, (layer, (in_features, out_features)) in enumerate(zip(layers, shapes, strict=True)):
        weights |= source.read_layer(f"layers.{index}", layer, out_features, in_features)
    return build_empty_model(
        "mlp", n_features, output_count, hidden=hidden, layers=len(layers)
    ), weights


def read_metadata(source: SourceCheckpoint, output_count: int | None) -> ModelMetadata:
    """Return the task, classes, threshold and patients that the checkpoint records."""
    hyperparameters, path = source.hyperparameters, source.path
    version = _read_version(source)
    is_patient_mlp = source.has_key(r"mlp\.") and version is not None and version < TILE_MLP_SINCE
    level = hyperparameters.get("supported_features", "patient" if is_patient_mlp else "tile")
    if level != "tile":
        raise InputError(
            f"{path} takes {level}-level features, so it has no patches to select from. Audit the "
            "slide encoder and this head together, as module:factory."
        )
    task = hyperparameters.get("task", "classification")
    if task not in TASKS:
        raise InputError(f"{path} is for the task {task!r}. Load it as module:factory.")
    classes = _to_names(hyperparameters.get("categories")) if task == "classification" else None
    if task == "classification" and len(classes or ()) != output_count:
        raise InputError(
            f"{path} does not name a category for each of its {output_count} outputs. Use the "
            ".ckpt file as STAMP saved it."
        )
    patients = {role: _to_names(hyperparameters.get(key)) for role, key in PATIENT_KEYS.items()}
    provenance = Provenance.union(
        Provenance.from_ids(role, "patient_id", ids) for role, ids in patients.items()
    )
    median = hyperparameters.get("train_pred_median") if task == "survival" else None
    return ModelMetadata(
        classes=classes,
        task=TASKS[task],
        threshold=float(median) if isinstance(median, int | float | torch.Tensor) else None,
        provenance=provenance.with_complete_marker() if all(patients.values()) else provenance,
    )


def _read_version(source: SourceCheckpoint) -> tuple[int, int] | None:
    """Return STAMP's (major, minor) version, from text or a pickled `packaging.version.Version`."""
    version = source.hyperparameters.get("stamp_version")
    match getattr(version, "state", version):
        case str(text) if numbers := re.match(r"(\d+)\.(\d+)", text):
            return int(numbers[1]), int(numbers[2])
        # The pickled state depends on the release of packaging. `_key` omits trailing zeros.
        case (
            (int(), [*release], *_)
            | {"_key": (_, [*release], *_)}
            | (None, {"_release": [*release]})
        ):
            major, minor, *_ = *release, 0, 0
            return major, minor
    return None


def _to_names(values: object) -> tuple[str, ...]:
    sequence = values if isinstance(values, list | tuple | set) else ()
    return tuple(str(value) for value in sequence if isinstance(value, str | int | float))
