"""Binary morphology by shifted slices, for masks of up to 4096 × 4096 pixels.

The results equal scikit-image's with a `disk` footprint. Its filters visit each element of the
footprint at each pixel, which takes seconds at this size.
"""

import math

import numpy as np
from numpy.typing import NDArray

type Mask = NDArray[np.bool_]

LINE_DIRECTIONS = (0, 1), (1, 0), (1, 1), (1, -1)
"""(row, column) steps along the horizontal, the vertical and both diagonals."""


def dilate_mask(mask: Mask, radius_px: float) -> Mask:
    """Return the dilation of `mask` by a disk. `radius_px` is rounded."""
    if not mask.any():
        return mask.copy()
    radius = round(radius_px)
    # Eight pixels are processed in each byte, whose highest bit is the leftmost.
    widened, half_width = np.packbits(mask, axis=1), 0
    dilated = np.zeros_like(widened)
    for row_offset in range(radius, -1, -1):
        while half_width < math.isqrt(radius**2 - row_offset**2):
            narrower, widened = widened, widened | (widened >> 1) | (widened << 1)
            widened[:, 1:] |= narrower[:, :-1] << 7
            widened[:, :-1] |= narrower[:, 1:] >> 7
            half_width += 1
        row_count = max(0, len(mask) - row_offset)
        dilated[:row_count] |= widened[row_offset:]
        dilated[row_offset:] |= widened[:row_count]
    return np.unpackbits(dilated, axis=1, count=mask.shape[1]).view(bool)


def close_mask(mask: Mask, radius_px: float) -> Mask:
    """Return the closing of `mask` by a disk, which bridges gaps."""
    return ~dilate_mask(~dilate_mask(mask, radius_px), radius_px)


def open_mask(mask: Mask, radius_px: float) -> Mask:
    """Return the opening of `mask` by a disk, which removes specks and threads."""
    return ~close_mask(~mask, radius_px)


def find_bridged_pixels(candidates: Mask, anchors: Mask, max_distance_px: float) -> Mask:
    """Return the `candidates` on a straight run of candidates that ends on `anchors` at both ends.

    Each end must be within `max_distance_px` steps, rounded up to a power of two.
    """

    def propagate_anchors(row_step: int, column_step: int) -> Mask:
        reached, runs, length = anchors.copy(), candidates.copy(), 1
        while length < max_distance_px and runs.any():
            offset = length * row_step, length * column_step
            reached |= runs & _shift_mask(reached, *offset)
            runs &= _shift_mask(runs, *offset)
            length *= 2
        return reached

    bridged = np.zeros_like(candidates)
    for rows, columns in LINE_DIRECTIONS:
        bridged |= propagate_anchors(rows, columns) & propagate_anchors(-rows, -columns)
    return bridged & candidates


def _shift_mask(mask: Mask, row_offset: int, column_offset: int) -> Mask:
    """Return `mask` translated by the offsets, and padded with False."""

    def slice_overlap(sign: int) -> tuple[slice, ...]:
        offsets = sign * row_offset, sign * column_offset
        return tuple(slice(offset, None) if offset >= 0 else slice(offset) for offset in offsets)

    shifted = np.zeros_like(mask)
    shifted[slice_overlap(1)] = mask[slice_overlap(-1)]
    return shifted
