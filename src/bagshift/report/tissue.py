"""Images of single slides, for the figures of several sections."""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from PIL import Image

from bagshift.report.audit_index import IndexedAudit, filter_rows, to_rows
from bagshift.report.formatting import Row
from bagshift.report.plots import LIGHT_GREY, PURPLE, add_panels, format_label, get_colour
from bagshift.report.selectors import REFERENCE

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

type Layer = tuple[np.ndarray, str, bool]
"""A mask of patches, their colour, and whether to draw dots instead of squares."""

MAX_PIXELS = 600
PIXELS_PER_PATCH = 4
PALE_REFERENCE = "#a9b0b8"


def draw_patches(
    axes: Axes, patches: pd.DataFrame, side: float, layers: Sequence[Layer], opacity: float = 1
) -> None:
    """Draw patches as one raster image, whose size is independent of their number."""
    from matplotlib.colors import to_rgba

    corners = patches[["x", "y"]].to_numpy(float)
    origin = corners.min(axis=0)
    pixel_size = max(side / PIXELS_PER_PATCH, np.ptp(corners, axis=0).max() / MAX_PIXELS)
    span = max(1, int(np.ceil(side / pixel_size - 1e-9)))
    x, y = np.rint((corners - origin) / pixel_size).astype(int).T
    # Transparent white: interpolating viewers would show transparent black as a dark fringe.
    image = np.full((y.max() + span, x.max() + span, 4), (255, 255, 255, 0), np.uint8)
    for mask, colour, is_dot in layers:
        inset = int(is_dot and span > 2)
        row_offsets, column_offsets = np.mgrid[inset : span - inset, inset : span - inset].reshape(
            2, -1, 1
        )
        rgba = to_rgba(colour, 1 if is_dot else opacity)
        image[y[mask] + row_offsets, x[mask] + column_offsets] = np.multiply(rgba, 255).round()
    (left, top), (height, width) = origin, np.multiply(image.shape[:2], pixel_size)
    axes.imshow(image, extent=(left, left + width, top + height, top), interpolation="none")
    axes.set_axis_off()
    axes.set_anchor("N")


def get_example_patches(audit: IndexedAudit, example: Row) -> pd.DataFrame:
    return filter_rows(audit.tables["patches"], slide_id=example["slide_id"])


def find_footprint_slide(audit: IndexedAudit) -> Row | None:
    rows = (
        to_rows(filter_rows(audit.tables["examples"], role="footprint"))
        if "patches" in audit.tables
        else []
    )
    return rows[0] if rows else None


def draw_view(
    axes: Axes,
    audit: IndexedAudit,
    example: Row,
    selector: str,
    pixels: int,
    tumour: bool = False,
) -> int:
    """Draw the selector's draw 0, and return its patch count.

    The background is the slide's thumbnail, at most `pixels` across, if it has one and `pixels` is
    not 0.
    """
    patches = get_example_patches(audit, example)
    thumbnail = audit.result.thumbnails.get(example["slide_id"]) if pixels else None
    selected = patches[selector].to_numpy(bool)
    layers: list[Layer] = [(~selected, LIGHT_GREY, False), (selected, get_colour(selector), False)]
    if thumbnail:
        _draw_thumbnail(axes, thumbnail, example, patches, pixels)
        layers = [] if selector == REFERENCE else layers[1:]
    elif tumour and selector == REFERENCE:
        layers[1] = (selected, PALE_REFERENCE, False)
    if tumour:
        annotated = patches["tumour"].to_numpy(bool)
        layers += [(annotated & selected, "black", False), (annotated & ~selected, PURPLE, False)]
    draw_patches(axes, patches, example["side"], layers, opacity=0.6 if thumbnail else 1)
    return int(selected.sum())


def _draw_thumbnail(
    axes: Axes, jpeg: bytes, example: Row, patches: pd.DataFrame, pixels: int
) -> None:
    """Draw the thumbnail cropped, downscaled and quantized, as each panel embeds a copy."""
    image = Image.open(io.BytesIO(jpeg)).convert("RGB")
    scale = np.divide([example["width"], example["height"]], image.size)
    corners = patches[["x", "y"]].to_numpy(float)
    start = np.floor(corners.min(axis=0) / scale).clip(0, np.subtract(image.size, 1))
    end = np.ceil((corners.max(axis=0) + example["side"]) / scale).clip(start + 1, image.size)
    image = image.crop((start[0], start[1], end[0], end[1]))
    image.thumbnail((pixels, pixels))
    (left, top), (right, bottom) = start * scale, end * scale
    image = image.quantize(64).convert("RGB")
    axes.imshow(image, extent=(left, right, bottom, top), interpolation="none")


def compute_aspect_ratio(patches: pd.DataFrame, side: float) -> float:
    """Return the tissue's height over its width, clipped to what a panel can show."""
    width, height = np.ptp(patches[["x", "y"]].to_numpy(float), axis=0) + side
    return float(np.clip(height / width, 0.3, 3))


def layout_footprints(audit: IndexedAudit, example: Row, count: int) -> tuple[int, float]:
    """Return the column count and the height in inches of a grid of `count` panels."""
    aspect_ratio = compute_aspect_ratio(get_example_patches(audit, example), example["side"])
    row_count = -(-count // (6 if aspect_ratio > 0.9 else 4))
    columns = -(-count // row_count)
    return columns, row_count * (
        0.45 + min(6.4 / columns * aspect_ratio, 2.4 if row_count == 1 else 1.2)
    )


def draw_footprints(
    figure: Figure,
    audit: IndexedAudit,
    example: Row,
    selectors: Sequence[str],
    columns: int,
    pixels: int,
) -> None:
    width = 110 // min(columns, len(selectors))
    for axes, selector in zip(add_panels(figure, len(selectors), columns), selectors, strict=True):
        patch_count = draw_view(axes, audit, example, selector, pixels)
        axes.set_title(f"{format_label(selector, width, 2)}\n{patch_count:,} patches", size=7.5)
