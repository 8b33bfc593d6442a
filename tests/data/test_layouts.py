"""Non-HDF5 feature formats and sidecar files, from synthetic and public fixtures."""

import json
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import shapely
import torch
import zarr

from bagshift.core.errors import InputError
from bagshift.data.features.discovery import find_feature_files
from bagshift.data.features.files import is_empty, read_bag, read_header

FEATURES = np.random.default_rng(0).integers(1, 99, (12, 5)).astype(np.float32) / 8
COORDS = np.indices((3, 4)).reshape(2, -1).T * 300
TILE_ORDER = np.random.default_rng(1).permutation(12)


def write_npy(directory):
    np.save(directory / "a.npy", FEATURES.astype(np.float16)[None])
    np.save(directory / "a_coords.npy", COORDS)


def write_npz(directory):
    np.savez_compressed(directory / "a.npz", feats=FEATURES, x=COORDS[:, 0], y=COORDS[:, 1])


def write_torch_dictionary(directory):
    content = {"features": torch.tensor(FEATURES), "coords": COORDS, "name": "a"}
    torch.save(content | {"patch_size": np.int64(300), "patch_level": 0}, directory / "a.pt")


def write_trident(directory):
    (directory / "patches").mkdir()
    (directory / "features_uni").mkdir()
    torch.save(FEATURES, directory / "features_uni/a.pt")
    with h5py.File(directory / "patches/a_patches.h5", "w") as file:
        file["coords"] = COORDS


def write_slideflow(directory):
    torch.save(torch.tensor(FEATURES), directory / "a.pt")
    np.save(directory / "a.index.npy", COORDS + 150)


def write_slide2vec(directory):
    (directory / "tiles").mkdir()
    (directory / "tile_embeddings").mkdir()
    np.savez(directory / "tile_embeddings/a.npz", features=FEATURES, tile_index=np.arange(12))
    x, y = COORDS[TILE_ORDER].T
    np.savez(directory / "tiles/a.coordinates.npz", x=x, y=y, tile_index=TILE_ORDER)
    tiling = {"step_px_lv0": 300, "tile_size_lv0": 300}
    (directory / "tiles/a.coordinates.meta.json").write_text(json.dumps({"tiling": tiling}))


def write_lazyslide(directory):
    tile_spec = {"width": 150, "stride_width": 150, "base_downsample": 2.001}
    root = zarr.create_group(directory / "a.zarr", attributes={"tile_spec": {"tiles": tile_spec}})
    root.create_array("tables/uni_tiles/X", data=FEATURES, chunks=(4, 5))
    root.create_array("tables/uni_tiles/obs/tile_id", data=np.arange(12))
    boxes = shapely.to_wkb(shapely.box(*COORDS[TILE_ORDER].T, *COORDS[TILE_ORDER].T + 300))
    (shapes := directory / "a.zarr/shapes/tiles").mkdir(parents=True)
    pd.DataFrame({"tile_id": TILE_ORDER, "geometry": boxes}).to_parquet(shapes / "shapes.parquet")


def write_dsmil(directory):
    (directory / "tumor").mkdir()
    pd.DataFrame(FEATURES).to_csv(directory / "tumor/a.csv", index=False)
    (directory / "tumor.csv").write_text("0,label\ntumor/a.csv,1\n")


LAYOUT_WRITERS = [
    write_npy,
    write_npz,
    write_torch_dictionary,
    write_trident,
    write_slideflow,
    write_slide2vec,
    write_lazyslide,
    write_dsmil,
]


@pytest.mark.parametrize("write_layout", LAYOUT_WRITERS)
def test_all_layouts_yield_same_bag(tmp_path, write_layout):
    write_layout(tmp_path)
    [(slide_id, path)] = find_feature_files(tmp_path).items()
    bag, header = read_bag(path), read_header(path)
    assert slide_id == bag.id == "a"
    np.testing.assert_array_equal(bag.features, FEATURES)
    assert (header.n_patches, header.n_features, header.has_coords) == (
        12,
        5,
        write_layout is not write_dsmil,
    )
    if write_layout is not write_dsmil:
        np.testing.assert_array_equal(bag.coords, COORDS)
        assert bag.step == bag.footprint == 300


@pytest.mark.parametrize("write_layout", LAYOUT_WRITERS)
def test_truncated_file_is_reported_or_unused(tmp_path, write_layout):
    write_layout(tmp_path)
    [path] = find_feature_files(tmp_path).values()
    expected, errors = read_bag(path), []
    for file in filter(lambda candidate: candidate.is_file(), sorted(tmp_path.rglob("*"))):
        content = file.read_bytes()
        file.write_bytes(content[: len(content) // 3])
        try:
            assert read_bag(path).fingerprint == expected.fingerprint
        except InputError as error:
            errors.append(str(error))
        file.write_bytes(content)
    assert errors
    assert all(str(tmp_path) in message for message in errors)


def test_lazyslide_rejects_missing_chunk_and_two_encoders(tmp_path):
    write_lazyslide(tmp_path)
    tables = tmp_path / "a.zarr/tables"
    (tables / "uni_tiles/X/c/0/0").unlink()
    with pytest.raises(InputError, match="never written"):
        read_bag(tmp_path / "a.zarr")
    shutil.copytree(tables / "uni_tiles", tables / "conch_tiles")
    with pytest.raises(InputError, match="'conch_tiles', 'uni_tiles'"):
        read_bag(tmp_path / "a.zarr")


@pytest.mark.parametrize("embeddings_name", ["tile_embeddings", "renamed"])
def test_slide2vec_annotation_uses_its_coordinates(tmp_path, embeddings_name):
    offsets = {"": 0, "tumor": 50_000, "stroma": 90_000}
    for annotation, offset in offsets.items():
        embeddings, tiles = (tmp_path / name / annotation for name in (embeddings_name, "tiles"))
        embeddings.mkdir()
        tiles.mkdir()
        torch.save(torch.tensor(FEATURES), embeddings / "a.pt")
        x, y = COORDS.T + offset
        np.savez(tiles / "a.coordinates.npz", x=x, y=y)
    for annotation, offset in offsets.items():
        bag = read_bag(tmp_path / embeddings_name / annotation / "a.pt")
        np.testing.assert_array_equal(bag.coords, COORDS + offset)


def test_slide2vec_never_uses_another_tiling(tmp_path):
    write_slide2vec(tmp_path)
    (tmp_path / "tile_embeddings/tumor").mkdir()
    shutil.copy(tmp_path / "tile_embeddings/a.npz", tmp_path / "tile_embeddings/tumor")
    assert read_bag(tmp_path / "tile_embeddings/tumor/a.npz").coords is None
    np.savez(tmp_path / "tile_embeddings/a.npz", features=FEATURES[:4], tile_index=np.arange(4))
    with pytest.raises(InputError, match=r"a\.coordinates\.npz: 4 feature rows"):
        read_bag(tmp_path / "tile_embeddings/a.npz")


@pytest.mark.parametrize(
    ("table", "region", "encoder"),
    [
        ("uni_large_tiles", "large_tiles", "uni"),
        ("uni_large_tiles", ["large_tiles"], "uni"),
        ("uni_large_tiles", "tiles", "uni_large"),
        ("custom", "large_tiles", None),
    ],
)
def test_lazyslide_table_uses_its_region_and_bounds(tmp_path, table, region, encoder):
    sides = {"large_tiles": 600, "tiles": 300}
    tile_specs = {
        tiling: {"width": side, "stride_width": side, "base_downsample": 1}
        for tiling, side in sides.items()
    }
    attributes = {"tile_spec": tile_specs, "slide_properties": {"bounds": [70, 90, 5000, 4000]}}
    root = zarr.create_group(tmp_path / "a.zarr", attributes=attributes)
    group = root.create_group(f"tables/{table}", attributes={"region": region})
    group.create_array("X", data=FEATURES)
    group.create_array("obs/tile_id", data=np.arange(12))
    for tiling, side in sides.items():
        corners = (COORDS // 300 * side).T
        boxes = shapely.to_wkb(shapely.box(*corners, *corners + side))
        (shapes := tmp_path / "a.zarr/shapes" / tiling).mkdir(parents=True)
        pd.DataFrame({"tile_id": range(12), "geometry": boxes}).to_parquet(
            shapes / "shapes.parquet"
        )
    bag, side = read_bag(tmp_path / "a.zarr"), 300 if region == "tiles" else 600
    np.testing.assert_array_equal(bag.coords, COORDS // 300 * side)
    assert (bag.step, bag.bounds_origin, bag.extraction.get("encoder")) == (side, (70, 90), encoder)


def test_lazyslide_store_with_two_tilings(public_data, tmp_path):
    shutil.unpack_archive(public_data / "lazyslide_two_tilings.zip", tmp_path)
    bag = read_bag(tmp_path / "two_tilings.zarr")
    assert (len(bag), bag.step, bag.extraction["encoder"]) == (16, 1024, "uni")
    assert np.diff(np.unique(bag.coords[:, 0])).min() == 1024


def test_extraction_record_is_independent_of_its_location(write_h5, tmp_path):
    tiling = {"patch_size": 256, "target_magnification": 20, "level0_magnification": 20}
    arrays, encoder = {"features": FEATURES, "coords": COORDS}, {"encoder": "uni"}
    write_h5("run/patches/a_patches.h5", coords=COORDS, on_coords=tiling)
    np.savez(tmp_path / "a.npz", **arrays, **tiling, **encoder)
    torch.save({"features": FEATURES} | tiling | encoder, tmp_path / "a.pt")
    paths = [
        write_h5("run/features/a.h5", **arrays, root=encoder),
        write_h5("b.h5", feats=FEATURES, coords=COORDS, root=encoder, on_coords=tiling),
        write_h5("c.h5", features=FEATURES, root=encoder | tiling),
        write_h5(
            "d.h5", **arrays, root={"extractor": "uni", "tile_size_px": 256, "tile_size_um": 128}
        ),
        tmp_path / "a.npz",
        tmp_path / "a.pt",
    ]
    for path in paths:
        assert read_bag(path).extraction == {"encoder": "uni", "patch_px": 256, "target_mpp": 0.5}


class FileCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return type(self.path).touch, (self.path,)


@pytest.mark.parametrize("suffix", ["pt", "npy", "npz"])
def test_object_arrays_are_not_unpickled(tmp_path, suffix):
    objects = np.full((2, 2), FileCreatingPickle(tmp_path / "ran"))
    torch.save(objects, tmp_path / "a.pt")
    np.save(tmp_path / "a.npy", objects)
    np.savez(tmp_path / "a.npz", features=objects)
    with pytest.raises(InputError, match=rf"a\.{suffix}"):
        read_bag(tmp_path / f"a.{suffix}")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (torch.nn.Linear(2, 2).state_dict(), "'weight', 'bias'.*model"),
        ({"features": FEATURES, "coords": COORDS[:5]}, "12 feature rows"),
        ([FEATURES], "holds a list"),
        (torch.ones(2, 2, dtype=torch.complex64), "real numbers"),
    ],
)
def test_non_feature_torch_content_is_rejected(tmp_path, content, message):
    torch.save(content, tmp_path / "a.pt")
    with pytest.raises(InputError, match=message):
        read_bag(tmp_path / "a.pt")


def test_public_layout_fixtures_match_expected_values(public_data, tmp_path):
    layouts = public_data / "feature_layouts"
    shutil.unpack_archive(layouts / "lazyslide/stores.zip", tmp_path)
    records = {}
    for writer, slides in pd.read_csv(layouts / "expected.csv").groupby("writer"):
        files = find_feature_files(tmp_path if writer == "lazyslide" else layouts / writer)
        assert sorted(files) == slides["slide_id"].tolist()
        for row in slides.itertuples():
            assert is_empty(files[row.slide_id]) == (row.n_patches == 0)
            if row.n_patches == 0:
                continue
            bag = read_bag(files[row.slide_id], mpp=0.5)
            assert bag.features.shape == (row.n_patches, row.n_features)
            assert bag.features.sum() == row.feature_sum
            assert records.setdefault(writer, bag.extraction) == bag.extraction
            if writer != "dsmil":
                assert bag.pixel_geometry()[0][0].tolist() == [row.first_x, row.first_y]
                assert bag.step * (2 if bag.unit == "um" else 1) == row.step
    assert records["trident_pt"] == records["trident_empty"]
    assert records["trident_pt"] == {"encoder": "uni_v1", "patch_px": 256, "target_mpp": 0.5}
    assert records["stamp_nested"] == {"encoder": "uni", "patch_px": 224, "target_mpp": 1.1429}
    assert [writer for writer, record in records.items() if record is None] == ["dsmil"]


def test_public_stamp_1_files(public_data):
    bags = list(map(read_bag, find_feature_files(public_data / "stamp1_real").values()))
    assert [(*bag.features.shape, bag.step) for bag in bags] == [(2131, 768, 224), (1896, 768, 224)]
    np.testing.assert_allclose(bags[0].micrometres(), bags[0].coords // 224 * 256)
    assert "ctranspath" in bags[0].extraction["encoder"]
