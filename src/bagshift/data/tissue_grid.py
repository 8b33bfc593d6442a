"""The raster grid that a slide's stored maps are drawn on."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

MAX_TISSUE_CELLS, MAX_GRID_SIDE = 6000, 400
"""A cell is one patch, unless the number of tissue cells or the grid's side would exceed these."""
SLIDE_GAP_CELLS = 3
"""The number of empty columns between two slides of one patient."""

type Coords = NDArray[np.float64]
type Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class TissueGrid:
    """A grid of square cells that covers a slide, or a patient's slides side by side.

    Attributes:
        frames: For each slide: its first row in the bag, the x and y of its origin, its
            stride, and its first column in the grid.
        patches_per_cell: The side of a cell, in patches.
        tissue: (rows, columns), true where a cell contains a patch. Layers have one value for
            each of these tissue cells, in row-major order.
    """

    frames: Sequence[Sequence[float]]
    patches_per_cell: int
    tissue: NDArray[np.bool_]

    @classmethod
    def from_patches(cls, slides: Sequence[tuple[Coords, float]]) -> tuple[Self, Indices]:
        """Return the finest grid within the size limits, and each patch's tissue cell index.

        Args:
            slides: Each slide's (N, 2) patch corners and its stride.
        """
        origins = [(corners[:, 0].min(), corners[:, 1].min()) for corners, _ in slides]
        offsets = [
            _to_grid_offsets(corners, *origin, step)
            for (corners, step), origin in zip(slides, origins, strict=True)
        ]
        spans = [(int(x.max()) + 1, int(y.max()) + 1) for x, y in offsets]
        width, height = sum(span_x for span_x, _ in spans), max(span_y for _, span_y in spans)
        patch_count = sum(len(corners) for corners, _ in slides)
        size = math.ceil(
            max(math.sqrt(patch_count / MAX_TISSUE_CELLS), max(width, height) / MAX_GRID_SIDE)
        )
        widths = [-(-span_x // size) + SLIDE_GAP_CELLS for span_x, _ in spans]
        tissue = np.zeros((-(-height // size), sum(widths) - SLIDE_GAP_CELLS), bool)
        frames, cells, row, column = [], [], 0, 0
        for (_, step), origin, (x, y), slide_width in zip(
            slides, origins, offsets, widths, strict=True
        ):
            frames.append((row, *origin, step, column))
            cells.append(y // size * tissue.shape[1] + x // size + column)
            row, column = row + len(x), column + slide_width
        tissue.ravel()[flat_indices := np.concatenate(cells)] = True
        return cls(frames, size, tissue), tissue.cumsum()[flat_indices] - 1

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Self:
        cells = unpack_bits(row["tissue"], row["height"] * row["width"]).reshape(row["height"], -1)
        return cls(json.loads(row["frames"]), row["patches_a_cell"], cells)

    def to_row(self) -> dict[str, Any]:
        return {
            "width": self.tissue.shape[1],
            "height": self.tissue.shape[0],
            "patches_a_cell": self.patches_per_cell,
            "frames": json.dumps(self.frames),
            "tissue": np.packbits(self.tissue).tobytes(),
        }

    @cached_property
    def size(self) -> int:
        return int(np.count_nonzero(self.tissue))

    def locate_cells(self, coords: Coords, rows: Indices) -> Indices:
        """Return the tissue cell index of each patch, given its corner and its row in the bag."""
        frames = np.array(self.frames)
        _, left, top, step, column = frames[frames[:, 0].searchsorted(rows, "right") - 1].T
        x, y = (
            offset // self.patches_per_cell for offset in _to_grid_offsets(coords, left, top, step)
        )
        return self.tissue.cumsum()[y * self.tissue.shape[1] + x + column.astype(np.int64)] - 1

    def pack_layer(self, cell_indices: Indices) -> bytes:
        """Return one packed bit per tissue cell, set at `cell_indices`."""
        cells = np.zeros(self.size, bool)
        cells[cell_indices] = True
        return np.packbits(cells).tobytes()


def _to_grid_offsets(coords: Coords, left: Any, top: Any, step: Any) -> tuple[Indices, Indices]:
    """Return each corner's x and y offset from (`left`, `top`), rounded to whole strides."""
    x, y = (coords[:, 0] - left) / step + 0.5, (coords[:, 1] - top) / step + 0.5
    return x.astype(np.int64), y.astype(np.int64)


def unpack_bits(layer: bytes, size: int) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(layer, np.uint8), count=size).astype(bool)
