"""Images for checking tissue masks by eye: contours, and the contact sheet of a run."""

import heapq
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from matplotlib import get_data_path
from PIL import Image, ImageDraw, ImageFont

from bagshift.slides.morphology import Mask, dilate_mask
from bagshift.slides.stains import find_foreground

OUTLINE_RGB, PATCH_RGB = (0, 200, 0), (20, 20, 20)
PREVIEW_PX = 320
CAPTION_PX, PADDING_PX = 36, 8
SHEET_COLUMN_COUNT = 6
MAX_SHEET_SLIDE_COUNT = 240
MARGIN_TOLERANCE_PX = 3
"""Preview pixels beside the foreground where the mask is not scored, since it adds a margin."""


def draw_contours(thumbnail: Image.Image, mask: Mask, boxes: np.ndarray) -> Image.Image:
    """Return `thumbnail` with the outline of `mask`, and (N, 4) patch `boxes` in its pixels."""
    image = thumbnail.copy()
    draw = ImageDraw.Draw(image)
    for box in boxes.tolist():
        draw.rectangle(box, outline=PATCH_RGB)
    image.paste(OUTLINE_RGB, mask=Image.fromarray(dilate_mask(mask, 1) & dilate_mask(~mask, 1)))
    return image


def render_preview(thumbnail: Image.Image, mask: Mask, patch_count: int) -> Image.Image:
    """Return a slide's cell of the contact sheet, with its scores in the JPEG comment.

    The *disagreement* is the Jaccard distance between `mask` and all that is darker than glass.
    It is high where much was excluded, whether ink or tissue, and where glass was kept.
    """
    scale = PREVIEW_PX / max(thumbnail.size)
    width, height = (max(1, round(side * scale)) for side in thumbnail.size)
    image = thumbnail.resize((width, height), Image.Resampling.BOX)
    mask = np.asarray(Image.fromarray(mask).resize(image.size))
    foreground = find_foreground(np.asarray(image))
    tolerance = MARGIN_TOLERANCE_PX * max(1, 2 * scale)
    mismatches = (foreground & ~mask) | (mask & ~dilate_mask(foreground, tolerance))
    disagreement = float(mismatches.sum() / (foreground | mask).sum()) if patch_count else 1.0
    preview = draw_contours(image, mask, np.empty((0, 4)))
    preview.info = {"comment": json.dumps([round(disagreement, 4), patch_count]).encode()}
    return preview


def render_contact_sheet(preview_paths: Mapping[str, Path]) -> Image.Image | None:
    """Return the previews by descending disagreement, or None if there are none.

    Args:
        preview_paths: each slide's saved result of `render_preview`, by id. It need not exist.
    """
    scores = {}
    for slide_id, path in preview_paths.items():
        with suppress(OSError, KeyError), Image.open(path) as preview:
            scores[slide_id] = json.loads(preview.info["comment"])
    slide_ids = heapq.nlargest(MAX_SHEET_SLIDE_COUNT, scores, key=lambda name: scores[name][0])
    if not slide_ids:
        return None
    column_count = min(len(slide_ids), SHEET_COLUMN_COUNT)
    row_count = -(-len(slide_ids) // column_count)
    cell_size = PREVIEW_PX + PADDING_PX, PREVIEW_PX + CAPTION_PX + PADDING_PX
    sheet = Image.new("RGB", (column_count * cell_size[0], row_count * cell_size[1]), "dimgray")
    # Pillow's default font has only Latin letters.
    font = ImageFont.truetype(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 13)
    for index, slide_id in enumerate(slide_ids):
        disagreement, patch_count = scores[slide_id]
        cell = Image.new("RGB", (PREVIEW_PX, PREVIEW_PX + CAPTION_PX), "dimgray")
        caption = f"{slide_id}\n{patch_count:,} patches, {disagreement:.0%} disagreement"
        ImageDraw.Draw(cell).text((0, 0), caption, "white", font)
        with Image.open(preview_paths[slide_id]) as preview:
            cell.paste(preview, ((PREVIEW_PX - preview.width) // 2, CAPTION_PX))
        row, column = divmod(index, column_count)
        sheet.paste(
            cell, (column * cell_size[0] + PADDING_PX // 2, row * cell_size[1] + PADDING_PX)
        )
    return sheet
