"""Parsing a bag's geometry and extraction record from the attributes that tools store."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagshift.data.features.header import BagFields
from bagshift.data.stride_inference import infer_step
from bagshift.data.values import parse_pixel_pair, parse_positive_number

GEOMETRY_KEYS = {
    *("mpp", "level0_width", "level0_height", "bounds_origin"),
    *("patch_size", "patch_level", "downsample"),
    *("patch_size_level0", "overlap", "level0_magnification", "target_magnification"),
}
MPP_AT_1X = 10.0


def parse_geometry(attributes: Mapping[str, Any], coords: NDArray[Any], path: Path) -> BagFields:
    """Return the slide's and the patches' recorded geometry, with lengths in level-0 pixels."""
    return parse_slide_geometry(attributes, path) | _parse_patch_geometry(attributes, coords, path)


def parse_slide_geometry(attributes: Mapping[str, Any], path: Path) -> BagFields:
    """Return those of `mpp`, `extent` and `bounds_origin` that are recorded."""
    fields: BagFields = {}
    if "mpp" in attributes:
        fields["mpp"] = parse_positive_number(attributes["mpp"], f"{path}: mpp")
    if "level0_width" in attributes and "level0_height" in attributes:
        size = attributes["level0_width"], attributes["level0_height"]
        fields["extent"] = parse_pixel_pair(size, f"{path}: level0_width and level0_height")
    if "bounds_origin" in attributes:
        origin = attributes["bounds_origin"]
        fields["bounds_origin"] = parse_pixel_pair(origin, f"{path}: bounds_origin")
    return fields


def _parse_patch_geometry(
    attributes: Mapping[str, Any], coords: NDArray[Any], path: Path
) -> BagFields:
    """Return those of `step` and `footprint` that the attributes determine.

    CLAM's `patch_size` is at its `patch_level`, and TRIDENT's at its `target_magnification`.
    """
    keys = ("patch_size_level0", "patch_size", "level0_magnification", "target_magnification")
    footprint, patch_size, level0_magnification, target_magnification = (
        parse_positive_number(attributes.get(key), f"{path}: {key}") for key in keys
    )
    overlap = attributes.get("overlap")
    if footprint and overlap is None:
        return {"step": min(footprint, infer_step(coords) or footprint), "footprint": footprint}
    if footprint and not overlap:
        return {"step": footprint, "footprint": footprint}
    if patch_size is None:
        return {"footprint": footprint} if footprint else {}
    if level0_magnification and target_magnification:
        scale = level0_magnification / target_magnification
    elif footprint:
        scale = footprint / patch_size
    elif "downsample" in attributes:
        downsample = np.ravel(attributes["downsample"])[0]
        scale = parse_positive_number(downsample, f"{path}: downsample") or 1
        return {"footprint": round(patch_size * scale)}
    elif "patch_level" in attributes:
        return {"footprint": patch_size} if float(attributes["patch_level"]) == 0 else {}
    else:
        # At an unknown level, `patch_size` is only a lower bound on the footprint.
        return {"footprint": patch_size} if patch_size >= (infer_step(coords) or 0) else {}
    side = round(patch_size * scale)
    return {"step": side - round((overlap or 0) * scale), "footprint": footprint or side}


def build_extraction(
    encoder: Any, patch_px: Any = None, target_mpp: Any = None, overlap: Any = None
) -> dict[str, Any] | None:
    """Return `Bag.extraction`, which has the same keys for every tool, or None if it is empty.

    Its values must not depend on the slide, because stopping rules store and compare them.
    """
    record = {
        "encoder": encoder and str(encoder),
        "patch_px": patch_px and int(patch_px),
        "target_mpp": target_mpp and round(float(target_mpp), 4),
        "overlap": overlap,
    }
    return {key: value for key, value in record.items() if value} or None


def parse_extraction(encoder: Any, attributes: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return `Bag.extraction` from TRIDENT-style attributes.

    Without a magnification, `patch_size` is omitted: CLAM's differs between 20× and 40× scans.
    """
    if not (magnification := attributes.get("target_magnification")):
        return build_extraction(encoder)
    patch_px, overlap = attributes.get("patch_size"), attributes.get("overlap")
    return build_extraction(encoder, patch_px, MPP_AT_1X / float(magnification), overlap)


def unwrap_scalar(value: Any) -> Any:
    """Convert a one-element array or tensor to a Python scalar, and bytes to a string."""
    if hasattr(value, "item") and math.prod(value.shape) == 1:
        value = value.item()
    return value.decode(errors="replace") if isinstance(value, bytes) else value
