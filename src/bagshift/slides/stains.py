"""Classify a thumbnail's pixels as glass, tissue or artefact, by optical density against the glass.

Every threshold is absolute, so no pixel's class depends on how much ink or stain is elsewhere.
Optical densities (OD) are base-10. A pixel's *chroma* is the range of its three ODs, its *purity*
is chroma over the largest OD, and its *hue* is the angle of the absorbed colour: 0° absorbs red
(cyan), 120° absorbs green (magenta), and 240° absorbs blue (yellow).
"""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import uniform_filter
from skimage.measure import label, regionprops
from skimage.morphology import remove_small_objects

from bagshift.slides.morphology import (
    LINE_DIRECTIONS,
    Mask,
    close_mask,
    dilate_mask,
    find_bridged_pixels,
    open_mask,
)

type Pixels = NDArray[np.uint8]
"""(height, width, 3) RGB."""

WHITE = np.full(3, 255.0, np.float32)
BAND_ROW_COUNT = 64
"""Rows that are classified at once, so that the float32 temporaries stay in the CPU's cache."""

GLASS_BLOCK_PX = 8
GLASS_MAX_RANGE = 12
"""The largest range of 8-bit values, per channel, within a block of glass."""
GLASS_MIN_VALUE = 170
GLASS_MAX_CHROMA = 0.06
NEUTRAL_MAX_CHROMA = 0.012
STAIN_TINTED_GLASS_MIN_VALUE = 225
"""Glass with a pink or blue tint must be this bright in every channel, unlike pale tissue."""
UNSCANNED_MIN_VALUE = 253
BLACK_MAX_VALUE = 30

STAIN_HUES = 30, 175
"""From haematoxylin, through purple, to eosin."""
RED_INK_HUES = 155, 200
YELLOW_HUES = 190, 280
GREEN_INK_HUES = 280, 15
BLUE_INK_HUES = 15, 60

TEXTURE_WINDOW_PX = 7
TEXTURE_CLIP = 0.02
"""Limits the contribution of one pixel, so that an edge or a dust speck is not texture."""
MIN_TISSUE_TEXTURE = 0.009
MIN_FAINT_TISSUE_TEXTURE = 0.002
MAX_GLASS_TEXTURE = 0.0006

FAINT_TISSUE_REACH_UM = 400
INK_FRINGE_UM = 200
MAX_GAP_UM = 2000
"""Opaque ink counts as tissue if tissue lies within this distance on both sides."""
MIN_ANCHOR_AREA_UM2 = 20_000
MIN_LINE_LENGTH_UM = 4000
MAX_LINE_WIDTH_UM = 200


class PixelClass(IntEnum):
    """What a pixel can be, from its colour alone."""

    GLASS = 0
    FAINT_STAIN = 1
    """Tissue where it is near stronger stain, or has slight texture, as fat does."""
    HAZE = 2
    """Grey or pale yellow: a shadow or mounting medium, unless it has the texture of tissue."""
    STAIN = 3
    PALE_RED = 4
    """Ink near `RED_INK`, and otherwise stain: dilute red ink has the colour of eosin."""
    RED_INK = 5
    """Ink, unless it has the texture of tissue, as blood does."""
    OTHER_INK = 6
    """Blue, green or black ink, unless it has the texture of tissue, as trichrome stains do."""


def segment_tissue(pixels: Pixels, mpp: float, min_chroma: float) -> Mask:
    """Return the (height, width) tissue mask of a thumbnail, before morphological smoothing.

    Args:
        pixels: the thumbnail.
        mpp: its resolution, in micrometres per pixel.
        min_chroma: the chroma above which a pixel is stained.
    """
    glass_rgb = estimate_glass_colour(pixels)
    bands = (pixels[top : top + BAND_ROW_COUNT] for top in range(0, len(pixels), BAND_ROW_COUNT))
    classes = np.concatenate([_classify_colours(band, glass_rgb, min_chroma) for band in bands])
    texture = _measure_texture(pixels)
    # In near-black pixels, colour and texture are noise.
    red, green, blue = np.moveaxis(pixels, 2, 0)
    is_black = open_mask(np.maximum(np.maximum(red, green), blue) <= BLACK_MAX_VALUE, 1)
    classes[is_black], texture[is_black] = PixelClass.OTHER_INK, 0
    # Against tinted glass, an unscanned area's constant grey would have the hue of a stain.
    is_neutral = (red == green) & (green == blue)
    classes[is_neutral & (classes < PixelClass.RED_INK) & (texture < MAX_GLASS_TEXTURE)] = 0
    is_textured = open_mask(texture > MIN_TISSUE_TEXTURE, TEXTURE_WINDOW_PX // 2 + 1)

    is_near_red_ink = dilate_mask(open_mask(classes == PixelClass.RED_INK, 1), INK_FRINGE_UM / mpp)
    ink = open_mask(classes >= PixelClass.RED_INK, 1)
    ink |= (classes >= PixelClass.PALE_RED) & is_near_red_ink
    ink &= ~is_textured
    tissue = (classes >= PixelClass.STAIN) & ~ink
    tissue |= (classes >= PixelClass.HAZE) & is_textured
    is_faint = classes == PixelClass.FAINT_STAIN
    if (faint_areas := open_mask(is_faint, 1)).any():
        tissue |= faint_areas & dilate_mask(open_mask(tissue, 1), FAINT_TISSUE_REACH_UM / mpp)
    tissue |= is_faint & (texture > MIN_FAINT_TISSUE_TEXTURE)
    tissue &= ~_find_straight_lines(tissue, mpp)
    return _add_tissue_under_ink(tissue, ink, mpp) if ink.any() else tissue


def estimate_glass_colour(pixels: Pixels) -> NDArray[np.float32]:
    """Return the RGB colour of the glass, or white if the thumbnail shows no plausible glass.

    Glass is bright, uniform and at most slightly tinted. Scanners fill unscanned areas with a
    constant colour, so pure white is ignored, and blocks next to the specimen are preferred.
    """
    block_px = min(GLASS_BLOCK_PX, *pixels.shape[:2])
    height, width = (side - side % block_px for side in pixels.shape[:2])
    offsets = range(0, block_px, 2)
    samples = np.stack(
        [pixels[top:height:block_px, left:width:block_px] for top in offsets for left in offsets]
    )
    colours = samples.mean(axis=0, dtype=np.float32)
    is_uniform = np.ptp(samples, axis=0).max(axis=2) <= GLASS_MAX_RANGE
    darkest_channel = colours.min(axis=2)
    chroma, _, hue = _measure_colours(_compute_optical_density(colours, WHITE))

    is_background = is_uniform & (darkest_channel >= GLASS_MIN_VALUE) & (chroma <= GLASS_MAX_CHROMA)
    is_stain_tinted = (chroma > NEUTRAL_MAX_CHROMA) & _is_within(hue, STAIN_HUES)
    is_background &= ~is_stain_tinted | (darkest_channel >= STAIN_TINTED_GLASS_MIN_VALUE)
    is_scanned_glass = is_background & (darkest_channel < UNSCANNED_MIN_VALUE)
    is_near_specimen = dilate_mask(~is_background, 3)
    min_block_count = 0.1 * is_scanned_glass.sum()
    for candidates in (is_scanned_glass & ~is_stain_tinted, is_scanned_glass):
        if candidates.sum() > min_block_count:
            nearby = candidates & is_near_specimen
            return np.median(colours[nearby if nearby.any() else candidates], axis=0)
    return WHITE


def find_foreground(pixels: Pixels, min_density: float = 0.04) -> Mask:
    """Return the pixels whose OD exceeds `min_density` in any channel: tissue and artefacts."""
    densities = _compute_optical_density(pixels, estimate_glass_colour(pixels))
    return densities.max(axis=0) > min_density


def _classify_colours(pixels: Pixels, glass_rgb: NDArray[np.float32], min_chroma: float) -> Pixels:
    """Return the (height, width) `PixelClass` values. Later rules override earlier ones."""
    densities = _compute_optical_density(pixels, glass_rgb)
    chroma, purity, hue = _measure_colours(densities)
    max_density = densities.max(axis=0)
    has_stain_hue, is_coloured = _is_within(hue, STAIN_HUES), chroma > min_chroma
    is_red = _is_within(hue, RED_INK_HUES) & (purity > 0.8)
    is_blue = _is_within(hue, BLUE_INK_HUES) & (purity > 0.65)
    is_green = _is_within(hue, GREEN_INK_HUES)
    is_grey = (purity < 0.15) | ((purity < 0.33) & ~has_stain_hue)
    rules = {
        PixelClass.FAINT_STAIN: has_stain_hue & (chroma > 0.4 * min_chroma) & (purity > 0.45),
        PixelClass.STAIN: is_coloured,
        PixelClass.PALE_RED: is_coloured & is_red,
        PixelClass.HAZE: (is_grey & (max_density > 0.1))
        | (is_coloured & ~has_stain_hue & (chroma < 0.06)),
        PixelClass.RED_INK: is_red & ((chroma > 0.35) | ((chroma > 0.24) & (purity > 0.88))),
        PixelClass.OTHER_INK: (is_blue & (chroma > 0.2))
        | (is_green & (chroma > 0.06) & ~is_grey)
        | (is_grey & (max_density > 0.6)),
    }
    classes = np.zeros(chroma.shape, np.uint8)
    for pixel_class, matches in rules.items():
        np.copyto(classes, pixel_class.value, where=matches)
    # Against tinted glass, a white unscanned area has chroma but absorbs nothing.
    return classes * (max_density > 0.4 * min_chroma)


def _compute_optical_density(
    pixels: NDArray[np.uint8 | np.float32], glass_rgb: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Return the (3, height, width) ODs. The offset of 1 keeps black finite."""
    channels = np.moveaxis(pixels, 2, 0).astype(np.float32, order="C")
    return np.log10(glass_rgb + 1)[:, None, None] - np.log10(channels + 1)


def _measure_colours(densities: NDArray[np.float32]) -> tuple[NDArray[np.float32], ...]:
    """Return the chroma, the purity and the hue in degrees, from 0 to 360."""
    red, green, blue = densities
    max_density = densities.max(axis=0)
    chroma = max_density - densities.min(axis=0)
    hue = 180 - np.degrees(np.arctan2(3**0.5 * (green - blue), green + blue - 2 * red))
    return chroma, chroma / np.maximum(max_density, 1e-3), hue


def _is_within(hue: NDArray[np.float32], hue_range: tuple[int, int]) -> Mask:
    """Return whether `hue` is in `hue_range`, which may wrap around 360°."""
    start, end = hue_range
    return (hue >= start) & (hue < end) if start < end else (hue >= start) | (hue < end)


def _measure_texture(pixels: Pixels) -> NDArray[np.float32]:
    """Return the local mean of the OD's smallest absolute second difference over four directions.

    Tissue varies in every direction, while strokes and edges are constant along one. Translucent
    ink adds a constant OD, so it leaves the texture of the tissue beneath it unchanged.
    """
    padded = np.pad(pixels, ((1, 1), (1, 1), (0, 0)), "edge")
    curvature = np.full(pixels.shape[:2], TEXTURE_CLIP, np.float32)
    for top in range(0, len(pixels), BAND_ROW_COUNT):
        red, green, blue = np.moveaxis(padded[top : top + BAND_ROW_COUNT + 2], 2, 0)
        # The offset of 30 keeps quantisation noise in near-black ink from counting as texture.
        density = np.log10(red.astype(np.float32) + green + blue + 30)
        windows = np.lib.stride_tricks.sliding_window_view(density, (3, 3))
        band, twice_centre = curvature[top : top + BAND_ROW_COUNT], 2 * windows[..., 1, 1]
        for row, column in LINE_DIRECTIONS:
            neighbours = windows[..., 1 + row, 1 + column] + windows[..., 1 - row, 1 - column]
            np.minimum(band, np.abs(neighbours - twice_centre), out=band)
    return uniform_filter(curvature, TEXTURE_WINDOW_PX, output=curvature)


def _find_straight_lines(mask: Mask, mpp: float) -> Mask:
    """Return the components that are too long, thin and straight to be tissue: coverslip edges."""
    lines = np.zeros_like(mask)
    for region in regionprops(label(remove_small_objects(mask, max_size=200, connectivity=2))):
        height, width = region.image.shape
        is_thin = region.area < np.hypot(height, width) * MAX_LINE_WIDTH_UM / mpp
        is_long = max(height, width) * mpp > MIN_LINE_LENGTH_UM
        if is_long and is_thin and region.axis_minor_length * mpp < MAX_LINE_WIDTH_UM:
            lines[region.slice] |= region.image
    return lines


def _add_tissue_under_ink(tissue: Mask, ink: Mask, mpp: float) -> Mask:
    """Return `tissue` with the pixels of `ink` that have tissue on both sides."""
    # The blurred edges of a stroke can have a stain's colour, and must not enclose the stroke.
    inked = dilate_mask(ink, 2)
    anchors = open_mask(close_mask(tissue, 1), 3)
    anchors = remove_small_objects(anchors, max_size=int(MIN_ANCHOR_AREA_UM2 / mpp**2))
    tissue = tissue & (~inked | dilate_mask(anchors, 2))
    return tissue | find_bridged_pixels((inked | tissue) & ~anchors, anchors, MAX_GAP_UM / mpp)
