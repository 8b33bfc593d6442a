"""The tissue mask of a thumbnail, and the patches of a grid that it covers."""

import numpy as np
from skimage.filters import threshold_otsu
from skimage.morphology import remove_small_holes, remove_small_objects

from bagshift.slides.morphology import Mask, close_mask, dilate_mask, open_mask
from bagshift.slides.settings import ExtractSettings
from bagshift.slides.stains import Pixels, segment_tissue

COVERAGE_TOLERANCE = 1e-5
"""Float32 sums must not lose a patch that is exactly at the threshold."""


def compute_tissue_mask(pixels: Pixels, mpp: float, settings: ExtractSettings) -> Mask:
    """Return the (height, width) mask of a thumbnail at `mpp` micrometres per pixel."""
    margin_px = settings.margin_um / mpp
    if settings.mask_method == "otsu":
        mask = _threshold_saturation(pixels, settings)
    else:
        mask = segment_tissue(pixels, mpp, settings.min_chroma)
        margin_px -= 1  # Its low threshold already includes the edge pixels that are mostly glass.
    mask = open_mask(close_mask(mask, settings.closing_um / mpp), settings.opening_um / mpp)
    mask = remove_small_holes(mask, max_size=int(settings.max_hole_um2 / mpp**2))
    mask = remove_small_objects(
        mask, max_size=int(settings.max_debris_um2 / mpp**2), connectivity=2
    )
    return dilate_mask(mask, margin_px) if margin_px >= 0 else ~dilate_mask(~mask, -margin_px)


def find_tissue_patches(
    mask: Mask, slide_size: tuple[int, int], step: int, min_fraction: float
) -> np.ndarray:
    """Return the (N, 2) level-0 top-left (x, y) of the grid's tissue patches, in row-major order.

    Args:
        mask: spans the whole slide.
        slide_size: the (width, height) of level 0.
        step: the patch side and the stride, in level-0 pixels.
        min_fraction: the least fraction of a patch that must be tissue.
    """
    row_weights = _compute_overlaps(slide_size[1], mask.shape[0], step)
    column_weights = _compute_overlaps(slide_size[0], mask.shape[1], step)
    fractions = row_weights @ mask.astype(np.float32) @ column_weights.T
    rows, columns = np.nonzero(fractions >= min_fraction - COVERAGE_TOLERANCE)
    return np.column_stack([columns, rows]).astype(np.int64) * step


def _threshold_saturation(pixels: Pixels, settings: ExtractSettings) -> Mask:
    """Return the pixels above Otsu's threshold of saturation, which is the paper's method."""
    red, green, blue = np.moveaxis(pixels, 2, 0)
    value = np.maximum(np.maximum(red, green), blue)
    spread = value - np.minimum(np.minimum(red, green), blue)
    saturation = (spread.astype(np.uint16) * 255 // np.maximum(value, 1)).astype(np.uint8)
    # Near black, noise has high saturation, which would shift the threshold.
    saturation[spread <= settings.grey_spread * 255] = 0
    limits = settings.saturation_floor * 255, settings.saturation_ceiling * 255
    return saturation > np.clip(float(threshold_otsu(saturation)), *limits)


def _compute_overlaps(slide_length: int, mask_length: int, step: int) -> np.ndarray:
    """Return, along one axis, the fraction of each whole patch that lies in each mask pixel."""
    starts = np.arange(slide_length // step)[:, None] * step
    edges = np.linspace(0, slide_length, mask_length + 1)
    return (np.diff(np.clip(edges, starts, starts + step)) / step).astype(np.float32)
