"""A patch encoder: its preprocessing, its forward pass and its fingerprint."""

import math
import re
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image
from torch.nn.functional import interpolate
from torchvision.transforms.functional import center_crop

from bagshift.core.hashing import hash_json
from bagshift.slides.recipes import RECIPES, Normalization, Pooling, Precision


def resize_pixels(pixels: np.ndarray, side: int, resample: Image.Resampling) -> np.ndarray:
    """Return (height, width, 3) uint8 `pixels`, resized to (side, side, 3) with antialiasing."""
    # On channels-last uint8, torch matches Pillow to within rounding, and is five times faster.
    batch = torch.from_numpy(pixels[None]).permute(0, 3, 1, 2)
    batch = interpolate(batch, side, mode=resample.name.lower(), antialias=True)
    return batch.numpy()[0].transpose(1, 2, 0)


@dataclass(frozen=True)
class ResizeAndCrop:
    """timm's evaluation transform for a square image: resize, centre crop and normalise."""

    input_px: int
    crop_share: float
    resample: Image.Resampling
    normalization: Normalization

    @property
    def resized_px(self) -> int:
        return math.floor(self.input_px / self.crop_share)

    def prepare_image(self, pixels: np.ndarray) -> torch.Tensor:
        """Return (side, side, 3) uint8 `pixels` as an (input_px, input_px, 3) uint8 tensor."""
        image = torch.from_numpy(resize_pixels(pixels, self.resized_px, self.resample))
        if self.resized_px == self.input_px:
            return image
        return center_crop(image.permute(2, 0, 1), [self.input_px]).permute(1, 2, 0)

    def normalize_batch(self, images: torch.Tensor) -> torch.Tensor:
        """Return (B, 3, height, width) uint8 `images` as normalised float32, on their device."""
        mean, std = _upload_normalization(self.normalization, images.device)
        return images.float().div_(255).sub_(mean).div_(std)

    def list_fingerprint_parts(self) -> list[Any]:
        crop = [] if self.resized_px == self.input_px else [self.resized_px]
        return [self.input_px, self.resample.name, *self.normalization, *crop]


@dataclass(frozen=True)
class TransformersProcessor:
    """A transformers model's image processor, which resizes, crops and normalises in one call."""

    processor: Any

    @property
    def resample(self) -> Image.Resampling:
        return Image.Resampling(self.processor.resample)

    def prepare_image(self, pixels: np.ndarray) -> torch.Tensor:
        """Return uint8 `pixels` as a normalised (height, width, 3) float32 tensor."""
        inputs = self.processor(Image.fromarray(pixels), return_tensors="pt")
        return inputs["pixel_values"][0].permute(1, 2, 0)

    def normalize_batch(self, images: torch.Tensor) -> torch.Tensor:
        return images

    def list_fingerprint_parts(self) -> list[Any]:
        return [self.processor.to_json_string()]


@dataclass(frozen=True)
class PatchEncoder:
    """Maps images to one feature vector each. `encoder_loading.load_encoder` creates one."""

    name: str
    """Valid as part of a directory name."""
    model: Any
    preprocessing: ResizeAndCrop | TransformersProcessor
    pooling: Pooling
    recipe_name: str
    """A key of `RECIPES`, or "config"."""
    revision: str | None = None
    """The commit hash of a model from the hub."""

    @torch.inference_mode()
    def __call__(self, batch: torch.Tensor, precision: Precision = "float32") -> torch.Tensor:
        """Return (B, D) float32 features.

        Args:
            batch: B stacked results of `preprocessing.prepare_image`, on the model's device.
            precision: the autocast dtype.
        """
        # Permuting keeps the memory channels-last, where convolutions are fastest.
        images = self.preprocessing.normalize_batch(batch.permute(0, 3, 1, 2))
        if precision == "float32":
            return self._pool_features(images)
        with torch.autocast(batch.device.type, getattr(torch, precision)):
            return self._pool_features(images).float()

    def get_default_precision(self, device: torch.device) -> Precision:
        """Return the recipe's precision on CUDA, and float32 on other devices or without one."""
        recipe = RECIPES.get(self.recipe_name)
        return recipe.cuda_precision if recipe and device.type == "cuda" else "float32"

    def encode_probe_image(self) -> torch.Tensor:
        """Return the (D,) features of a fixed synthetic image."""
        pixels = np.array(Image.radial_gradient("L").convert("RGB"))
        batch = self.preprocessing.prepare_image(pixels)[None]
        return self(batch.to(next(self.model.parameters()).device))[0]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights, the architecture, the preprocessing and the pooling."""
        weights = xxhash.xxh3_128()
        for tensor in self.model.state_dict().values():
            weights.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy())
        # These options change the features without changing the shape of any weight.
        options = [
            (getattr(module, "num_heads", None), getattr(module, "global_pool", None))
            for module in self.model.modules()
        ]
        layers = re.sub(r" at 0x\w+", "", repr([self.model, options]))  # Addresses vary by process.
        # Stored fingerprints write the pooling with spaces, and omit "head".
        pooling = [] if self.pooling == "head" else [self.pooling.replace("_", " ")]
        preprocessing = self.preprocessing.list_fingerprint_parts()
        return hash_json([weights.hexdigest(), layers, preprocessing, *pooling])

    def _pool_features(self, images: torch.Tensor) -> torch.Tensor:
        model = self.model
        if self.pooling == "layer3":
            options = {"indices": [3], "stop_early": True, "intermediates_only": True}
            return model.forward_intermediates(images, **options)[0].mean((2, 3))
        if self.pooling == "head":
            if not hasattr(model, "forward_head"):
                return model(images)
            return model.forward_head(model.forward_features(images), pre_logits=True)
        tokens = model.forward_features(images)
        if self.pooling == "class_token":
            return tokens[:, 0]
        # The prefix is the class token and any register tokens.
        mean = tokens[:, model.num_prefix_tokens :].mean(1)
        return mean if self.pooling == "mean" else torch.cat([tokens[:, 0], mean], dim=1)


@cache
def _upload_normalization(normalization: Normalization, device: torch.device) -> torch.Tensor:
    """Cached, since a copy from pageable memory would synchronise the GPU at every batch."""
    return torch.tensor(normalization, device=device)[..., None, None]
