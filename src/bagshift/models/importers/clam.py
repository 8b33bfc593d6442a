"""Attention models from CLAM (mahmoodlab/CLAM) and MIL-Lab (mahmoodlab/MIL-Lab)."""

import re
from pathlib import Path
from typing import Any

import torch

from bagshift.core.errors import InputError, format_names
from bagshift.core.parameters import Parameter
from bagshift.data.features.discovery import resolve_slide_id
from bagshift.data.provenance import IdKind, Provenance
from bagshift.data.tables.splits import read_split_file
from bagshift.models.base import MILModel, ModelMetadata
from bagshift.models.checkpoint import build_empty_model
from bagshift.models.importers.source import SourceCheckpoint, Weights

FOLD_CHECKPOINT_NAME = re.compile(r"s_(\d+)_checkpoint\.pt")


def convert(source: SourceCheckpoint) -> tuple[MILModel, Weights]:
    # Multi-GPU runs add an infix, and dropout layers shift the numbers that follow them.
    root = source.find_prefix("attention_net.module", "attention_net")
    per_class = source.has_key(r"classifiers\.\d")
    heads = source.list_layers("classifiers.{}") if per_class else ["classifiers"]
    scorer = source.find_prefix(f"{root}.2", f"{root}.3")
    settings, weights = _convert_attention(source, [f"{root}.0"], scorer, heads)
    class_count, hidden = max(2, settings["n_outputs"]), settings["hidden"]
    if source.has_key(r"instance_classifiers\."):
        instances = [f"instance_classifiers.{index}" for index in range(class_count)]
        weights |= source.read_layer("instance_head", instances, 2, hidden)
    else:  # Only training uses them, and they are often removed.
        weights["instance_head.weight"] = torch.zeros(2 * class_count, hidden)
        weights["instance_head.bias"] = torch.zeros(2 * class_count)
    source.ignore(r"instance_loss_fn\.labels$")
    model = build_empty_model("clam_mb" if per_class else "clam_sb", **settings)
    model.card = ModelMetadata(provenance=_read_provenance(source.path))
    return model, weights


def _read_provenance(checkpoint: Path) -> Provenance:
    """Return the training and validation slides in the split file beside `checkpoint`, if any."""
    fold = FOLD_CHECKPOINT_NAME.fullmatch(checkpoint.name)
    if not fold or not (path := checkpoint.with_name(f"splits_{fold[1]}.csv")).is_file():
        return Provenance()
    splits = read_split_file(path)
    kind: IdKind = "patient_id" if splits.lists_patients else "slide_id"
    return Provenance.union(
        Provenance.from_ids(
            "training" if split == "train" else "validation",
            kind,
            [name, resolve_slide_id(name, ())],
        )
        for name, split in splits.entries
        if split != "test"
    )


def convert_mil_lab(source: SourceCheckpoint) -> tuple[MILModel, Weights]:
    """Convert MIL-Lab's ABMIL or CLAM, which differ only in training."""
    source.ignore(r"instance_(classifiers|loss_fn)\.")
    layers = source.list_layers("patch_embed.{}", step=3)
    settings, weights = _convert_attention(source, layers, "global_attn", ["classifier"])
    return build_empty_model("attention", **settings), weights


def _convert_attention(
    source: SourceCheckpoint, layers: list[str], net: str, heads: list[str]
) -> tuple[dict[str, Any], Weights]:
    """Return the settings and weights of an `AttentionNet` and its head, given the source keys."""
    gated = not source.has_key(re.escape(f"{net}.module."))
    if gated:
        branches, score = [f"{net}.attention_a.0", f"{net}.attention_b.0"], f"{net}.attention_c"
    else:
        branches, score = (
            [f"{net}.module.0"],
            source.find_prefix(f"{net}.module.2", f"{net}.module.3"),
        )
    hidden, n_features = source.get_linear_shape(layers[0])
    attention, outputs_per_head = (
        source.get_linear_shape(branches[0])[0],
        source.get_linear_shape(heads[0])[0],
    )
    settings = {
        "n_features": n_features,
        "n_outputs": len(heads) * outputs_per_head,
        "hidden": hidden,
        "attention": attention,
        "gated": gated,
        "embed_layers": len(layers),
    }
    return settings, (
        source.read_embedding("net.", layers)
        | source.read_layer("net.project", branches, attention, hidden)
        | source.read_layer("net.score", score, len(heads), attention)
        | source.read_layer("head", heads, outputs_per_head, hidden)
    )


def find_fold_checkpoints(directory: str | Path) -> list[tuple[Path, Path]]:
    """Return each fold's checkpoint and split file in a CLAM results directory, or []."""
    directory = Path(directory).expanduser()
    matches = (FOLD_CHECKPOINT_NAME.fullmatch(file.name) for file in directory.glob("s_*"))
    numbers = sorted((match[1] for match in matches if match), key=int)
    folds = [
        (directory / f"s_{number}_checkpoint.pt", directory / f"splits_{number}.csv")
        for number in numbers
    ]
    if missing := [split.name for _, split in folds if not split.is_file()]:
        raise InputError(
            f"{directory} lacks {format_names(missing)}, which CLAM writes beside each "
            "checkpoint to say which slides it held out. Copy them there, or pair each "
            f"{Parameter('model')} with its {Parameter('splits')}."
        )
    return folds
