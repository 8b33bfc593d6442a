"""Load timm and transformers encoders from the hub or a directory, checking every weight."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import timm
import torch
from PIL import Image
from timm.data import resolve_model_data_config
from timm.layers import SwiGLUPacked

from bagshift.core.atomic_io import read_json
from bagshift.core.errors import InputError, format_names, import_extra
from bagshift.core.import_utils import get_signature
from bagshift.slides.encoders import PatchEncoder, ResizeAndCrop, TransformersProcessor
from bagshift.slides.recipes import (
    CONFIG_RECIPE,
    RECIPES,
    EncoderRecipe,
    Pooling,
    find_cropping_recipe,
    find_recipe_by_name,
)
from bagshift.slides.settings import ExtractSettings, find_encoder_directory

HUB_PREFIX = "hf-hub:"
MAX_CAUSE_LENGTH = 400
UNTRAINED_POOLER_TYPES = ("vit", "deit")
"""transformers adds a dense pooling layer to these, which their training never used."""


def resolve_encoder_location(encoder: str) -> str:
    """Return a hub name unchanged, or a directory as an absolute path.

    Raises:
        InputError: for any other text, which must never be sent to a hub.
    """
    if encoder.startswith(HUB_PREFIX):
        return encoder
    if (directory := find_encoder_directory(encoder)) is None:
        raise InputError(
            f"The encoder {encoder!r} is not a directory. Give a directory that holds a model's "
            f"config.json and weights, or a hub name such as {HUB_PREFIX}timm/resnet18.a1_in1k."
        )
    # Symbolic links are kept, since their name selects the recipe and names the output.
    return os.path.abspath(directory)  # noqa: PTH100


def load_encoder(settings: ExtractSettings) -> PatchEncoder:
    """Return the encoder that `settings` names, on the CPU.

    Raises:
        InputError: if it cannot be loaded, lacks a weight, or gives no deterministic vector.
    """
    location = resolve_encoder_location(settings.encoder)
    path = Path(location.partition("@")[0] if location.startswith(HUB_PREFIX) else location)
    # The hub's cache keeps a model in models--OWNER--NAME/snapshots/REVISION.
    is_snapshot = path.parent.name == "snapshots"
    repository = path.parent.parent.name.rpartition("--")[2] if is_snapshot else path.name
    recipe_name = settings.encoder_recipe or find_recipe_by_name(repository) or CONFIG_RECIPE
    recipe = RECIPES.get(recipe_name)
    if location.startswith(HUB_PREFIX):
        _disable_hub_telemetry()
    # Weight initialisation must not advance the caller's random state.
    with _convert_load_errors(location), torch.random.fork_rng(devices=[]):
        if recipe is None:
            config = _read_config(location)
            _check_recipe_is_unambiguous(location, config, settings)
            is_timm = "architecture" in config
        else:
            is_timm = recipe.architecture is not None
        model = _load_timm_model(location, recipe) if is_timm else TransformersModel(location)
        pooling = settings.pooling or (recipe.pooling if recipe else "head")
        _check_pooling(model, pooling)
        # One set of weights serves both CLAM's truncated network and the whole one.
        is_truncated = recipe_name == "clam" and find_recipe_by_name(repository) != recipe_name
        encoder = PatchEncoder(
            name=re.sub(r"[^\w.-]", "_", path.name) + ("_clam" if is_truncated else ""),
            model=model.eval().to(memory_format=torch.channels_last),
            preprocessing=_build_preprocessing(location, model, recipe, settings),
            pooling=pooling,
            recipe_name=recipe_name,
            revision=path.name if is_snapshot else _find_hub_revision(location),
        )
        _check_forward_pass(encoder)
    return encoder


class TransformersModel(torch.nn.Module):
    """Adapts a transformers model to the part of timm's interface that `PatchEncoder` uses.

    The names of this class and of `network` are part of stored fingerprints.
    """

    def __init__(self, location: str) -> None:
        super().__init__()
        transformers = import_extra("transformers", "slides")
        name, options = _parse_location(location)
        config = transformers.AutoConfig.from_pretrained(name, **options)
        if config.model_type in UNTRAINED_POOLER_TYPES:
            options["add_pooling_layer"] = False
        self.network, loading_info = transformers.AutoModel.from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True, **options
        )
        if "pixel_values" not in get_signature(self.network.forward).parameters:
            raise ValueError("it takes no images")
        if missing_keys := loading_info["missing_keys"]:
            raise ValueError(f"its weights lack {format_names(sorted(missing_keys))}")
        # The fingerprint includes the head count, which no weight's shape reveals.
        self.num_heads = getattr(config, "num_attention_heads", None)
        embeddings = getattr(self.network, "embeddings", None)
        self.has_class_token = hasattr(embeddings, "cls_token")
        self.num_prefix_tokens = (
            self.has_class_token
            + hasattr(embeddings, "distillation_token")
            + getattr(config, "num_register_tokens", 0)
        )

    def forward_features(self, images: torch.Tensor) -> torch.Tensor:
        """Return the (B, tokens, D) output of the last layer."""
        return self.network(pixel_values=images).last_hidden_state

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Return the model's (B, D) pooled output, or else its class token."""
        output = getattr(self.network, "get_image_features", self.network)(pixel_values=images)
        if isinstance(output, torch.Tensor):
            return output
        if (pooled := output.get("pooler_output")) is not None:
            return pooled.flatten(1)
        if not self.has_class_token:
            raise ValueError("it does not pool an image to one vector")
        return output.last_hidden_state[:, 0]


def _load_timm_model(location: str, recipe: EncoderRecipe | None) -> Any:
    is_local = not location.startswith(HUB_PREFIX)
    source = f"local-dir:{location}" if is_local else location
    arguments: dict[str, Any] = dict(recipe.extra_arguments) if recipe else {}
    if recipe and recipe.swiglu:
        arguments |= {"mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU}
    if recipe and is_local and not Path(location, "config.json").exists():
        # Several authors tell users to download only the weights.
        source, arguments = str(recipe.architecture), {"num_classes": 0, **arguments}
        arguments |= recipe.config_arguments
        arguments["pretrained_cfg"] = {"file": str(_find_weights_file(Path(location)))}
    if "num_classes" in arguments:
        arguments["pretrained_cfg_overlay"] = {"num_classes": arguments["num_classes"]}

    # timm loads strictly only if the head is the stored one, so it is loaded and then bypassed.
    model = timm.create_model(source, pretrained=True, **arguments)
    if model.num_classes != model.pretrained_cfg["num_classes"]:
        raise ValueError("its config gives two values of num_classes, so the weights go unchecked")
    return model


def _find_weights_file(directory: Path) -> Path:
    for pattern in ("pytorch_model.bin", "*.safetensors", "*.pth"):
        if len(matches := list(directory.glob(pattern))) == 1:
            return matches[0]
    raise ValueError("it holds no pytorch_model.bin, nor one .safetensors or .pth file")


def _build_preprocessing(
    location: str, model: Any, recipe: EncoderRecipe | None, settings: ExtractSettings
) -> ResizeAndCrop | TransformersProcessor:
    if recipe:
        resample = Image.Resampling[recipe.interpolation.upper()]
        default = ResizeAndCrop(recipe.input_px, recipe.crop_share, resample, recipe.normalization)
    elif isinstance(model, TransformersModel):
        if settings.input_px or settings.crop_share:
            raise InputError(
                f"{location} has its own image processor, so input_px and crop_share do not "
                "apply. Leave them out, or edit a copy of its preprocessor_config.json."
            )
        from transformers import AutoImageProcessor

        name, options = _parse_location(location)
        return TransformersProcessor(AutoImageProcessor.from_pretrained(name, **options))
    else:
        config = resolve_model_data_config(model)
        is_bilinear = config["interpolation"] == "bilinear"
        resample = Image.Resampling.BILINEAR if is_bilinear else Image.Resampling.BICUBIC
        normalization = tuple(config["mean"]), tuple(config["std"])
        input_px = config["input_size"][-1]
        default = ResizeAndCrop(input_px, config["crop_pct"], resample, normalization)
    overrides = settings.model_dump(include={"input_px", "crop_share"}, exclude_none=True)
    return replace(default, **overrides)


def _read_config(location: str) -> dict[str, Any]:
    if location.startswith(HUB_PREFIX):
        name, options = _parse_location(location)
        path = huggingface_hub.hf_hub_download(name, "config.json", revision=options["revision"])
    else:
        path = str(Path(location, "config.json"))
    return dict(read_json(Path(path)))


def _find_hub_revision(location: str) -> str | None:
    """Return the commit hash that a hub name resolved to when it was loaded, from the cache."""
    if not location.startswith(HUB_PREFIX):
        return None
    name, options = _parse_location(location)
    path = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=options["revision"])
    return Path(path).parent.name if isinstance(path, str) else None


def _parse_location(location: str) -> tuple[str, dict[str, Any]]:
    """Return the name and keywords for `from_pretrained`. A repository's code is never run."""
    if not location.startswith(HUB_PREFIX):
        return location, {"local_files_only": True, "trust_remote_code": False}
    name, _, revision = location.removeprefix(HUB_PREFIX).partition("@")
    return name, {"revision": revision or None, "trust_remote_code": False}


def _check_recipe_is_unambiguous(
    location: str, config: dict[str, Any], settings: ExtractSettings
) -> None:
    if settings.encoder_recipe is None and (key := find_cropping_recipe(config)):
        raise InputError(
            f"{location} has the architecture of {key}, whose config omits its centre crop. "
            f"Set encoder_recipe to {key} if it is that encoder, or else to {CONFIG_RECIPE}."
        )


def _check_pooling(model: Any, pooling: Pooling) -> None:
    if pooling == "layer3" and not hasattr(model, "layer3"):
        raise InputError("pooling=layer3 needs a timm ResNet. Use pooling=head.")
    if pooling not in ("head", "layer3") and not getattr(model, "has_class_token", False):
        raise InputError(
            f"pooling={pooling} needs a vision transformer with a class token. Use pooling=head."
        )


def _check_forward_pass(encoder: PatchEncoder) -> None:
    rng_state = torch.get_rng_state()
    if encoder.encode_probe_image().ndim != 1:
        raise ValueError("it does not pool an image to one vector")
    if not torch.equal(rng_state, torch.get_rng_state()):
        raise ValueError("it draws random numbers, so its features would not be reproducible")


def _disable_hub_telemetry() -> None:
    """Keep the hub's clients from sending anything but download requests."""
    # Otherwise transformers asks a service on the hub to convert a model's weights to safetensors.
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "DISABLE_SAFETENSORS_CONVERSION": "1"}
    # huggingface_hub has already read the variable, on import.
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True


@contextmanager
def _convert_load_errors(location: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The hub client, timm, torch and safetensors share no base class.
        cause = " ".join(str(error).split())[:MAX_CAUSE_LENGTH].rstrip(".")
        advice = (
            "Check the name and the connection. A gated model needs access and `hf auth login`."
            if location.startswith(HUB_PREFIX) and isinstance(error, OSError)
            else "It must be a timm or transformers image model, with a config.json and the "
            "weights that match it. For a known encoder under another name, set encoder_recipe."
        )
        raise InputError(f"Cannot use the encoder {location}: {cause}. {advice}") from error
