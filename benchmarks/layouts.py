"""CPU time and memory for each feature and annotation reader, at 1× and 10× a typical size."""

import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import shapely
import torch
import zarr

from bagshift import Bag, read_bag
from bagshift.data.annotations import read_annotations
from bagshift.selection.geometry import iter_even_orders

TYPICAL_PATCH_COUNT, FEATURE_DIM = 5000, 1024


def write_layout(layout: str, directory: Path, patch_count: int) -> Path:
    features = np.random.default_rng(0).standard_normal(
        (patch_count, FEATURE_DIM), dtype=np.float32
    )
    coords = np.column_stack(np.divmod(np.arange(patch_count), 100)) * 256
    for name in ("features", "patches", "tiles"):
        (directory / name).mkdir(parents=True)
    path = directory / "features" / f"a.{layout.rpartition('.')[2]}"
    match layout:
        case "CLAM .h5":
            with h5py.File(path, "w") as file:
                file.create_dataset("features", data=features, chunks=(32, FEATURE_DIM))
                file["coords"] = coords
        case "NumPy .npy":
            np.save(path, features)
        case "dictionary .pt":
            torch.save(
                {"features": torch.from_numpy(features), "coords": torch.tensor(coords)}, path
            )
        case "slideflow .pt":
            torch.save(torch.from_numpy(features), path)
            np.save(path.with_name("a.index.npy"), coords)
        case "TRIDENT .pt":
            torch.save(features, path)
            with h5py.File(directory / "patches/a_patches.h5", "w") as file:
                file["coords"] = coords
        case "slide2vec .npz":
            np.savez_compressed(path, features=features)
            np.savez(directory / "tiles/a.coordinates.npz", x=coords[:, 0], y=coords[:, 1])
        case "LazySlide .zarr":
            tile_spec = {"width": 256, "stride_width": 256, "base_downsample": 1}
            root = zarr.create_group(path, attributes={"tile_spec": {"tiles": tile_spec}})
            root.create_array("tables/uni_tiles/X", data=features)
            root.create_array("tables/uni_tiles/obs/tile_id", data=np.arange(patch_count))
            boxes = shapely.to_wkb(shapely.box(*coords.T, *coords.T + 256))
            (path / "shapes/tiles").mkdir(parents=True)
            shapes = pd.DataFrame({"tile_id": np.arange(patch_count), "geometry": boxes})
            shapes.to_parquet(path / "shapes/tiles/shapes.parquet")
        case "DSMIL .csv":
            rows = "".join(
                ",".join(f"{value:.4f}" for value in row) + "\n" for row in features[:100]
            )
            path.write_text(
                ",".join(map(str, range(FEATURE_DIM))) + "\n" + rows * (patch_count // 100)
            )
        case "Aperio .xml":
            ring = shapely.get_coordinates(shapely.Point(0, 0).buffer(900, quad_segs=125))
            points = "".join(f'<Vertex X="{x:.1f}" Y="{y:.1f}" Z="0"/>' for x, y in ring)
            regions = f"<Region><Vertices>{points}</Vertices></Region>" * (patch_count // 250)
            layer = f"<Annotation><Regions>{regions}</Regions></Annotation>"
            path.write_text(f"<Annotations>{layer}</Annotations>")
    return path


def read_memory_mb(name: str) -> float:
    """Return the field `name` of /proc/self/status, in MB."""
    return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) / 1000


def measure_reading(path: Path, warmup_path: Path) -> tuple[float, float]:
    """Return the CPU seconds and the peak memory increase in MB, excluding imports."""
    read_file: Callable[[Path], Bag | object] = (
        read_annotations if path.suffix == ".xml" else read_bag
    )
    read_file(warmup_path)
    before, start = read_memory_mb("VmRSS"), time.process_time()
    read_file(path)
    return time.process_time() - start, read_memory_mb("VmHWM") - before


def run() -> Iterator[tuple[str, str]]:
    layouts = [
        *("CLAM .h5", "NumPy .npy", "dictionary .pt", "slideflow .pt", "TRIDENT .pt"),
        *("slide2vec .npz", "LazySlide .zarr", "DSMIL .csv", "Aperio .xml"),
    ]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    for layout in layouts:
        with tempfile.TemporaryDirectory() as directory:
            warmup_path, *paths = (
                write_layout(layout, Path(directory, str(count)), count)
                for count in (500, TYPICAL_PATCH_COUNT, 10 * TYPICAL_PATCH_COUNT)
            )
            with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
                measurements = [
                    pool.submit(measure_reading, path, warmup_path).result() for path in paths
                ]
        yield (
            f"{layout}: typical size; ten times",
            "; ".join(
                f"{seconds:.2f} s, {megabytes:,.0f} MB" for seconds, megabytes in measurements
            ),
        )
    coords = np.random.default_rng(0).random((10 * TYPICAL_PATCH_COUNT, 2))
    start = time.process_time()
    next(iter_even_orders(coords, len(coords), [0]))
    yield "The even order of 50,000 patches", f"{(time.process_time() - start) * 1e3:.0f} ms"
