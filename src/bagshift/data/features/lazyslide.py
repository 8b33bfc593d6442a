"""Reader for LazySlide stores, which are one Zarr directory per slide."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

from bagshift.core.errors import InputError, format_names
from bagshift.data.features.attributes import build_extraction
from bagshift.data.features.coordinates import find_tile_rows
from bagshift.data.features.header import LazyFeatures


def open_lazyslide(path: Path) -> LazyFeatures:
    """Open the store's only feature table, with the coordinates of that table's tiling."""
    import pyarrow.parquet
    import shapely
    import zarr

    root: Any = zarr.open_group(path, mode="r", use_consolidated=False)
    tile_specs = root.attrs.get("tile_spec", {})
    table_name, tiling = _select_table(root, tile_specs, path)
    tile_spec, slide = tile_specs[tiling], root.attrs.get("slide_properties", {})
    features = root[f"tables/{table_name}/X"]
    shapes = pyarrow.parquet.read_table(path / "shapes" / tiling / "shapes.parquet")
    tile_ids = root[f"tables/{table_name}/obs/tile_id"][:]
    rows = find_tile_rows(tile_ids, shapes["tile_id"].to_numpy(), path)
    encoder = table_name.removesuffix(f"_{tiling}") if table_name.endswith(f"_{tiling}") else None
    fields = {
        "coords": shapely.bounds(shapely.from_wkb(shapes["geometry"].to_numpy()))[rows, :2],
        "step": math.floor(tile_spec["stride_width"] * tile_spec["base_downsample"]),
        "footprint": math.floor(tile_spec["width"] * tile_spec["base_downsample"]),
        "mpp": slide.get("mpp"),
        "extent": slide["shape"][::-1] if "shape" in slide else None,
        "bounds_origin": (slide.get("bounds") or (0, 0))[:2],  # x, y, width, height
        "extraction": build_extraction(encoder, tile_spec["width"], tile_spec.get("mpp")),
    }

    def read_features() -> Any:
        # Zarr reads a missing chunk as zeros.
        if features.nchunks_initialized < features.nchunks:
            raise OSError(f"part of {table_name} was never written")
        return features[:]

    return LazyFeatures("LazySlide", features.shape, read_features, fields)


def _select_table(root: Any, tilings: Collection[str], path: Path) -> tuple[str, str]:
    """Return the name of the feature table and that of its tiling.

    The attribute `region` names the tiling. The default name `<encoder>_<tiling>` is ambiguous:
    `uni_large_tiles` also ends in `_tiles`.
    """
    pairs = []
    for name in sorted(table.name for table in path.glob("tables/[!.]*/")):
        region = root[f"tables/{name}"].attrs.get("region")
        regions = [region] if isinstance(region, str) else region
        pairs += [
            (name, tiling)
            for tiling in tilings
            if (tiling in regions if regions else name.endswith(f"_{tiling}"))
        ]
    pairs = [(name, tiling) for name, tiling in pairs if name.endswith(f"_{tiling}")] or pairs
    if len(pairs) != 1:
        raise InputError(
            f"{path} must contain one table of tile features, and has "
            f"{format_names(name for name, _ in pairs) or 'none'}. Write a store with the "
            "features of one encoder on one tiling."
        )
    return pairs[0]
