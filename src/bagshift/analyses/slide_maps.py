"""Compact raster maps of each slide's tissue, attention, lesions and selected patches."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image

from bagshift.analyses.base import Analysis, Tables
from bagshift.core.errors import InputError
from bagshift.data.bag import Bag
from bagshift.data.tissue_grid import Coords, Indices, TissueGrid
from bagshift.inference.encoded_slide import EncodedSlide
from bagshift.inference.predictions import Predictions
from bagshift.selection.composed import Mean

ATTENTION_QUANTILES = np.array([0.5, 0.7, 0.8, 0.9, 0.95, 0.99])
"""Attention is quantised to levels 1 to 7 within each slide. Level 0 means no attention score."""
THUMBNAIL_PIXELS = 320


class SlideMaps(Analysis):
    """Stores the deployed model's maps, which the report's slide explorer renders."""

    def on_slide(self, slide: EncodedSlide) -> dict[str, Any] | None:
        if slide.bag.coords is None:
            return None
        stored, scores = slide.sampler.stored, slide.attention(slide.deployed)
        footprints = {
            str(selector): stored[slide.draw_first_view(selector, slide.deployed)]
            for selector in slide.selectors
            if not isinstance(selector, Mean)
        }
        tumour = np.flatnonzero(slide.lesions.overlap) if slide.lesions else None
        return build_slide_map(
            slide.bag, footprints, None if scores is None else (stored, scores), tumour
        )

    def keep(self, slide_results: list[dict[str, Any] | None], predictions: Predictions) -> Tables:
        if not (rows := list(filter(None, slide_results))):
            return {}
        return {"slide_maps": pd.DataFrame(rows).drop_duplicates("slide_id", ignore_index=True)}


def build_slide_map(
    bag: Bag,
    footprints: Mapping[str, Indices],
    attention: tuple[Indices, NDArray[Any]] | None = None,
    tumour: Indices | None = None,
) -> dict[str, Any]:
    """Return one row of the `slide_maps` table. Patches are identified by their stored rows.

    Args:
        bag: The slide, or a patient's slides.
        footprints: The rows that each selector drew.
        attention: Row indices, and the model's attention score for each.
        tumour: The rows that intersect annotated tumour.
    """
    slides = [_get_map_geometry(slide) for slide in bag.slides]
    grid, cell_indices = TissueGrid.from_patches(slides)
    row = {"slide_id": bag.id, **grid.to_row()}
    row["thumbnail"] = _crop_thumbnail(bag, grid) if len(slides) == 1 else b""
    row["lesions"] = (
        grid.pack_layer(cell_indices[tumour]) if tumour is not None and len(tumour) else b""
    )
    row["attention"] = b""
    if attention is not None:
        rows, scores = attention
        levels = np.zeros(grid.size, np.uint8)
        edges = np.sort(scores)[(ATTENTION_QUANTILES * (len(scores) - 1)).astype(np.int64)]
        ranks = 1 + edges.searchsorted(scores)
        np.maximum.at(levels, cell_indices[rows], ranks.astype(np.uint8))
        row["attention"] = levels.tobytes()
    return row | {name: grid.pack_layer(cell_indices[rows]) for name, rows in footprints.items()}


def _get_map_geometry(bag: Bag) -> tuple[Coords, float]:
    """Return the corners and the stride, in level-0 pixels if known, as in `blind_spots`."""
    assert bag.coords is not None
    try:
        corners, side = bag.pixel_geometry()
    except InputError:
        return bag.coords, bag.step or 1.0
    return corners, side * (bag.step or 1.0) / (bag.footprint or 1.0)


def _crop_thumbnail(bag: Bag, grid: TissueGrid) -> bytes:
    """Return the region of `bag.thumbnail` that `grid` covers as a JPEG, or b"" without one."""
    if not (bag.thumbnail and bag.extent and bag.unit == "px"):
        return b""
    image = Image.open(bag.thumbnail).convert("RGB")
    [(_, x, y, step, _)], cells = grid.frames, np.array(grid.tissue.shape[::-1])
    scale = np.divide(image.size, bag.extent)
    start, span = np.array([x, y]) * scale, cells * step * grid.patches_per_cell * scale
    width, height = np.ceil(span * min(1, THUMBNAIL_PIXELS / span.max())).astype(int)
    box = (*start.tolist(), *(start + span).tolist())
    image = image.transform(
        (width * 2, height * 2), Image.Transform.EXTENT, box, fillcolor="white"
    ).reduce(2)
    image.save(buffer := io.BytesIO(), "JPEG", quality=60)
    return buffer.getvalue()
