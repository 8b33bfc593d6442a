"""The architecture, preprocessing, pooling and precision of each known patch encoder.

An encoder's published config can omit these or state them wrongly. The values follow the loaders
of TRIDENT, slide2vec and CLAM.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

type Normalization = tuple[tuple[float, ...], tuple[float, ...]]
"""The RGB mean and standard deviation, on a scale of 0 to 1."""
type Pooling = Literal["head", "class_token", "class_token_and_mean", "mean", "layer3"]
type Precision = Literal["float32", "float16", "bfloat16"]

IMAGENET: Normalization = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OPTIMUS: Normalization = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
CONFIG_RECIPE = "config"
"""The `encoder_recipe` that follows the encoder's published config, whatever its name."""


@dataclass(frozen=True)
class EncoderRecipe:
    """How an encoder's authors build it, preprocess its input and pool its output."""

    architecture: str | None
    """timm's name for it, or None for a transformers model."""
    interpolation: Literal["bilinear", "bicubic"]
    pooling: Pooling = "class_token"
    normalization: Normalization = IMAGENET
    cuda_precision: Precision = "float16"
    input_px: int = 224
    crop_share: float = 1.0
    """The fraction of a patch's side that the centre crop keeps."""
    swiglu: bool = False
    """Whether its blocks use timm's `SwiGLUPacked` with `SiLU`, which a config cannot express."""
    extra_arguments: Mapping[str, Any] = field(default_factory=dict)
    """Constructor arguments that the published config lacks."""
    config_arguments: Mapping[str, Any] = field(default_factory=dict)
    """Constructor arguments in the published config, for a directory that holds only weights."""


_UNI = {"img_size": 224, "init_values": 1e-5, "num_classes": 0, "dynamic_img_size": True}
_UNI2 = _UNI | {"patch_size": 14, "depth": 24, "num_heads": 24, "embed_dim": 1536, "reg_tokens": 8}
_UNI2 |= {"mlp_ratio": 2.66667 * 2, "no_embed_class": True}
_VIRCHOW = {"mlp_ratio": 5.3375, "init_values": 1e-5, "global_pool": ""}
_OPTIMUS = EncoderRecipe(
    "vit_giant_patch14_reg4_dinov2",
    "bilinear",
    normalization=OPTIMUS,
    extra_arguments={"img_size": 224},
)

RECIPES = {
    "uni": EncoderRecipe("vit_large_patch16_224", "bilinear", "head", extra_arguments=_UNI),
    "uni2-h": EncoderRecipe(
        "vit_giant_patch14_224",
        "bilinear",
        "head",
        swiglu=True,
        cuda_precision="bfloat16",
        extra_arguments=_UNI2,
    ),
    "virchow": EncoderRecipe(
        "vit_huge_patch14_224",
        "bicubic",
        "class_token_and_mean",
        swiglu=True,
        config_arguments=_VIRCHOW,
    ),
    "virchow2": EncoderRecipe(
        "vit_huge_patch14_224",
        "bicubic",
        "class_token_and_mean",
        swiglu=True,
        config_arguments=_VIRCHOW | {"reg_tokens": 4},
    ),
    "h-optimus-0": _OPTIMUS,
    "h-optimus-1": _OPTIMUS,
    "h0-mini": EncoderRecipe(
        "vit_base_patch14_reg4_dinov2",
        "bicubic",
        normalization=OPTIMUS,
        swiglu=True,
        config_arguments={"img_size": 224, "mlp_ratio": 5.33334},
    ),
    "prov-gigapath": EncoderRecipe(
        "vit_giant_patch14_dinov2",
        "bicubic",
        crop_share=224 / 256,
        config_arguments={"img_size": 224, "patch_size": 16, "mlp_ratio": 5.33334},
    ),
    "phikon": EncoderRecipe(None, "bilinear", cuda_precision="float32"),
    "phikon-v2": EncoderRecipe(None, "bilinear", cuda_precision="float32"),
    "clam": EncoderRecipe(
        "resnet50",
        "bilinear",
        "layer3",
        cuda_precision="float32",
        config_arguments={"num_classes": 1000},
    ),
}
RECIPE_ALIASES = {
    "gigapath": "prov-gigapath",
    "resnet50_trunc": "clam",
    "uni_v1": "uni",
    "uni_v2": "uni2-h",
}
"""Other tools' names for them."""


def find_recipe_by_name(name: str) -> str | None:
    """Return the key of `RECIPES` that `name` matches, ignoring case and punctuation."""

    def normalize_name(text: str) -> str:
        return re.sub(r"[\W_]", "", text).lower()

    keys = {key: key for key in RECIPES} | RECIPE_ALIASES
    return {normalize_name(alias): key for alias, key in keys.items()}.get(normalize_name(name))


def find_cropping_recipe(config: Mapping[str, Any]) -> str | None:
    """Return the key of a recipe that has this timm `config`'s architecture and a centre crop."""
    patch_size = config.get("model_args", {}).get("patch_size")
    for key, recipe in RECIPES.items():
        if (
            recipe.crop_share < 1
            and config.get("architecture") == recipe.architecture
            and patch_size == recipe.config_arguments.get("patch_size")
        ):
            return key
    return None
