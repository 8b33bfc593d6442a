"""An image of which patches of a slide were read."""

import numpy as np
from PIL import Image, ImageDraw

from bagshift.data.bag import Bag
from bagshift.selection.views import Rows

MAX_IMAGE_PX, MIN_MARKER_PX, MAX_PATCH_PX = 1024, 5, 16
TISSUE_RGB, READ_RGB = (214, 217, 221), (0, 114, 178)


def draw_reading_map(
    bag: Bag, rows: Rows, thumbnail: Image.Image | None = None
) -> Image.Image | None:
    """Draw `rows` in blue, on the slide's thumbnail or else on its patches in grey.

    A patient's slides lie side by side. Return None for a bag without coordinates.
    """
    if bag.coords is None:
        return None
    if thumbnail is not None and bag.extent is not None:
        corners, patch_size = bag.coords, bag.footprint or 0.0
        image = thumbnail.convert("RGB")
        image.thumbnail((MAX_IMAGE_PX, MAX_IMAGE_PX), Image.Resampling.BOX)
        scale = image.width / bag.extent[0]
    else:
        corners, patch_size = _compute_grid_corners(bag), 1.0
        grid_size = corners.max(axis=0) + 2
        scale = min(MAX_PATCH_PX, MAX_IMAGE_PX / grid_size.max())
        image = Image.new("RGB", np.ceil(grid_size * scale).astype(int).tolist(), "white")
        canvas = ImageDraw.Draw(image)
        for box in (np.hstack([corners, corners + patch_size]) * scale).tolist():
            canvas.rectangle(box, fill=TISSUE_RGB)
    # A few small patches must still be visible, and many must not hide the tissue.
    canvas, is_sparse = ImageDraw.Draw(image, "RGBA"), 20 * len(rows) <= len(bag)
    centres = (corners[rows] + patch_size / 2) * scale
    radius = max(patch_size * scale, MIN_MARKER_PX * is_sparse) / 2
    for box in np.hstack([centres - radius, centres + radius]).tolist():
        canvas.rectangle(box, fill=(*READ_RGB, 255 if is_sparse else 110))
    return image


def _compute_grid_corners(bag: Bag) -> np.ndarray:
    """Return each patch's corner in units of the stride, with a margin of one."""
    corners, left = [], 1.0
    for slide in bag.slides:
        assert slide.coords is not None
        cells = (slide.coords - slide.coords.min(axis=0)) / (slide.step or 1)
        corners.append(cells + np.array([left, 1]))
        left += cells[:, 0].max() + 4
    return np.concatenate(corners)
