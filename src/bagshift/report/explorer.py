"""The slide explorer's data: a slide table, and a compact map of each slide."""

import base64
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bagshift.data.tissue_grid import TissueGrid
from bagshift.report.audit_index import IndexedAudit, to_rows
from bagshift.report.formatting import Row
from bagshift.report.maps import WindowLegend, make_file_stems, rank_scanned_slides
from bagshift.report.plots import get_colour
from bagshift.report.selectors import REFERENCE

MAX_MAP_BYTES = 12_000_000
"""The page's budget, spent on maps and then on thumbnails, the most fragile slides first."""
MAX_FOOTPRINTS = 8


@dataclass(frozen=True, eq=False)
class SlideExplorer:
    """The slide table on the page, and in tables/fragile-slides.csv.

    Attributes:
        audit: The audit whose tables hold the maps.
        frame: One row per slide, the most fragile first. The first column is the slide id.
        fraction_columns: The columns that are shown as percentages.
        shift_columns: The columns that are shown in percentage points.
        filters: The columns that the table can be filtered by.
        outcomes: By slide and selector, the prediction for the draw that the map shows.
        note: An explanation of the columns.
    """

    audit: IndexedAudit
    frame: pd.DataFrame
    fraction_columns: list[str]
    shift_columns: list[str]
    filters: list[str]
    outcomes: pd.DataFrame
    note: str

    def data(self) -> dict[str, Any]:
        """Return the input of explorer.js. NaN becomes null, and infinity "never"."""
        audit, ids = self.audit, self.frame.iloc[:, 0].tolist()
        kinds = {
            name: "number" if values.dtype.kind in "if" else "text"
            for name, values in self.frame.items()
        }
        kinds |= dict.fromkeys(self.fraction_columns, "fraction") | dict.fromkeys(
            self.shift_columns, "shift"
        )
        selectors = list(self.outcomes)
        pixel_slides = (
            rank_scanned_slides(audit).query("in_pixels").index if "scan" in audit.tables else []
        )
        stems = (
            make_file_stems(audit.tables["scan"]["slide_id"].unique()) if len(pixel_slides) else {}
        )
        return {
            "columns": [
                {"name": name, "kind": kind, "filter": name in self.filters}
                for name, kind in kinds.items()
            ],
            "rows": [list(map(_to_json_value, row)) for row in self.frame.itertuples(False, None)],
            "selectors": [
                {
                    "name": selector,
                    "description": audit.describe(selector, with_size=True),
                    "colour": get_colour(selector),
                }
                for selector in selectors
            ],
            "outcomes": self.outcomes.reindex(ids).fillna("").to_numpy().tolist(),
            "windows": WindowLegend.from_audit(audit).entries,
            "geojson": [stems[slide_id] if slide_id in pixel_slides else "" for slide_id in ids],
            "maps": encode_maps(audit, ids, selectors),
        }


def list_mapped_selectors(audit: IndexedAudit) -> list[str]:
    return [REFERENCE, *audit.select_largest_changes(MAX_FOOTPRINTS)]


def _to_json_value(value: Any) -> Any:
    if not isinstance(value, float):
        return value
    return None if math.isnan(value) else "never" if math.isinf(value) else float(f"{value:.5g}")


def encode_maps(audit: IndexedAudit, ids: Sequence[str], selectors: Sequence[str]) -> list[Any]:
    """Return each slide's map: None without coordinates, False beyond `MAX_MAP_BYTES`."""
    anchors = audit.tables.get("blind_spots", pd.DataFrame({"slide_id": []}))
    anchor_rows = anchors.groupby("slide_id").indices
    anchors = anchors.select_dtypes(["number", "bool"])  # Indexing text columns is much slower.
    by_id = {
        row["slide_id"]: row for row in to_rows(audit.tables.get("slide_maps", pd.DataFrame()))
    }
    legend = WindowLegend.from_audit(audit)
    remaining_bytes, maps = MAX_MAP_BYTES, dict[str, Any]()
    for slide_id in (slide_id for slide_id in ids if slide_id in by_id):
        if remaining_bytes > 0:
            slide_anchors = anchors.iloc[anchor_rows[slide_id]] if slide_id in anchor_rows else None
            maps[slide_id] = _encode_map(by_id[slide_id], selectors, slide_anchors, legend)
            remaining_bytes -= len(maps[slide_id]["bits"]) + 200
        else:
            maps[slide_id] = False
    for slide_id, encoded in maps.items():
        if remaining_bytes > 0 and (thumbnail := by_id[slide_id].get("thumbnail")):
            encoded["thumbnail"] = base64.b64encode(thumbnail).decode()
            remaining_bytes -= len(encoded["thumbnail"])
    return [maps.get(slide_id) for slide_id in ids]


def _encode_map(
    row: Row, selectors: Sequence[str], anchors: pd.DataFrame | None, legend: WindowLegend
) -> dict[str, Any]:
    """Return the deflated bits of the grid and its layers. Selectors are named by index."""
    layers = {str(index): row.get(selector) for index, selector in enumerate(selectors)}
    layers["lesions"] = row.get("lesions")
    if row.get("attention"):
        levels = np.frombuffer(row["attention"], np.uint8)
        layers |= {f"attention{bit}": np.packbits(levels >> bit & 1).tobytes() for bit in range(3)}
    if anchors is not None:
        grid = TissueGrid.from_row(row)
        cells = grid.locate_cells(anchors[["x", "y"]].to_numpy(float), anchors["row"].to_numpy())
        masks = legend.categorize(anchors)
        layers |= {
            f"window{index}": grid.pack_layer(cells[member]) for index, member in enumerate(masks)
        }
        layers["worst"] = grid.pack_layer(cells[anchors["in_worst"].to_numpy(bool)])
    nonempty = {
        name: bits for name, bits in layers.items() if isinstance(bits, bytes) and bits.strip(b"\0")
    }
    deflated = zlib.compress(b"".join([row["tissue"], *nonempty.values()]))
    shape = {name: row[name] for name in ("width", "height", "patches_a_cell")}
    return shape | {"layers": " ".join(nonempty), "bits": base64.b64encode(deflated).decode()}
