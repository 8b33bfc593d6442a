"""TransMIL, from its official repository (szc19990412/TransMIL), MIL-Lab and STAMP."""

from bagshift.core.errors import InputError
from bagshift.core.parameters import Parameter
from bagshift.models.architectures.nystrom import RESIDUAL_KERNEL_SIZE
from bagshift.models.architectures.transmil import PPEG_KERNEL_SIZES
from bagshift.models.base import MILModel
from bagshift.models.checkpoint import build_empty_model
from bagshift.models.importers.source import SourceCheckpoint, Weights

OFFICIAL_DIM, OFFICIAL_HEADS = 512, 8


def convert(source: SourceCheckpoint, nystrom: str | None) -> tuple[MILModel, Weights]:
    """Convert the official TransMIL, or STAMP's, which has dim / 2 landmarks at any dimension."""
    dim = source.get_linear_shape("_fc1.0")[0]
    if source.is_from_stamp:
        nystrom = nystrom or "current"
    elif dim != OFFICIAL_DIM:
        raise InputError(
            f"{source.path} is a TransMIL of dimension {dim}, not {OFFICIAL_DIM}, and weights do "
            "not record its heads and landmarks. Load it with its own code, as module:factory."
        )
    if nystrom is None:
        raise InputError(
            f"{source.path} is a TransMIL checkpoint. Its outputs depend on the version of "
            "nystrom-attention that it was trained with, which it does not record. Give "
            f"{Parameter('nystrom')} '0.0.9' (as the official repository pins) or 'current' (any "
            "later one)."
        )
    blocks = ["layer1", "layer2"]
    return _convert_layers(source, ["_fc1.0"], blocks, "attn", "_fc2", OFFICIAL_HEADS, nystrom)


def convert_mil_lab(source: SourceCheckpoint, nystrom: str) -> tuple[MILModel, Weights]:
    layers, blocks = source.list_layers("patch_embed.{}", step=3), source.list_layers("blocks.{}")
    heads = len(source.weights.get("blocks.0.attention.res_conv.weight", [0]))
    return _convert_layers(source, layers, blocks, "attention", "classifier", heads, nystrom)


def _convert_layers(
    source: SourceCheckpoint,
    layers: list[str],
    blocks: list[str],
    attention: str,
    head: str,
    heads: int,
    nystrom: str,
) -> tuple[MILModel, Weights]:
    """Convert a TransMIL, given the source keys of its embedding, blocks, attention and head."""
    (dim, n_features), class_count = (
        source.get_linear_shape(layers[0]),
        source.get_linear_shape(head)[0],
    )
    weights = (
        source.read_embedding("", layers)
        | source.read_layer("norm", "norm", dim)
        | source.read_layer("head", head, class_count, dim)
        | {"class_token": source.read_tensor("cls_token", 1, 1, dim).flatten()}
    )
    for index, (conv, size) in enumerate(
        zip(("proj", "proj1", "proj2"), PPEG_KERNEL_SIZES, strict=True)
    ):
        weights |= source.read_layer(
            f"position.convs.{index}", f"pos_layer.{conv}", dim, 1, size, size
        )
    for number, block in enumerate(blocks, 1):
        layer, source_name = f"layer{number}", f"{block}.{attention}"
        weights |= source.read_layer(f"{layer}.norm", f"{block}.norm", dim)
        weights |= source.read_layer(f"{layer}.out", f"{source_name}.to_out.0", dim, dim)
        qkv = source.read_tensor(f"{source_name}.to_qkv.weight", 3 * dim, dim)
        for part, weight in zip(("query", "key", "value"), qkv.chunk(3), strict=True):
            weights[f"{layer}.{part}.weight"] = weight
        taps = source.read_tensor(
            f"{source_name}.res_conv.weight", heads, 1, RESIDUAL_KERNEL_SIZE, 1
        )
        weights[f"{layer}.taps"] = taps.flatten(1)
    sizes = {"hidden": dim, "attention": dim // 2, "heads": heads}
    depths = {"layers": len(blocks), "embed_layers": len(layers)}
    return build_empty_model(
        "transmil", n_features, class_count, **sizes, **depths, nystrom=nystrom
    ), weights
