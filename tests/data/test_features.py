import io
import subprocess
import sys

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bagshift.core.errors import InputError
from bagshift.data.bag import Bag
from bagshift.data.features import hdf5
from bagshift.data.features.discovery import find_feature_files, resolve_slide_id
from bagshift.data.features.files import is_empty, read_bag, read_header
from bagshift.data.features.hdf5_chunks import StoredArray, find_header_addresses
from bagshift.data.features.hdf5_metadata import read_metadata

FEATURES = np.random.default_rng(0).normal(size=(70, 8)).astype(np.float16).astype(np.float32)
GRID_INDICES = np.stack(np.divmod(np.arange(70), 10), axis=1)
COORDS = GRID_INDICES * 512


@pytest.mark.parametrize(
    "layout",
    [
        {"features": FEATURES, "coords": COORDS.astype(np.int32), "rows_per_chunk": 32},
        {"features": FEATURES, "coords": COORDS, "rows_per_chunk": 1},
        {"features": FEATURES[None], "coords": COORDS[None], "coords_patching": COORDS},
        {"feats": FEATURES.astype(np.float16), "coords": COORDS},
    ],
    ids=["clam", "trident", "uni2", "half"],
)
def test_all_hdf5_layouts_yield_same_bag(write_h5, layout):
    path = write_h5("TCGA-01.AB.h5", **layout)
    bag, header = read_bag(path), read_header(path)
    np.testing.assert_array_equal(bag.features, FEATURES)
    np.testing.assert_array_equal(bag.coords, COORDS)
    assert (bag.id, bag.step, bag.step_inferred) == ("TCGA-01.AB", 512, True)
    assert bag.fingerprint == Bag("a", FEATURES, COORDS).fingerprint
    assert (header.n_patches, header.n_features, header.has_coords) == (70, 8, True)


@pytest.mark.parametrize(("overlap", "step"), [(0, 512), (64, 384)])
def test_trident_geometry_is_read(write_h5, overlap, step):
    attributes = {"patch_size": 256, "patch_size_level0": 512, "overlap": overlap}
    attributes |= {"level0_magnification": 40, "target_magnification": 20}
    attributes |= {"mpp": 0.25, "level0_width": 9000, "level0_height": 7000}
    bag = read_bag(write_h5("a.h5", features=FEATURES, coords=COORDS * 3, on_coords=attributes))
    assert (bag.step, bag.footprint, bag.mpp, bag.extent) == (step, 512, 0.25, (9000, 7000))
    assert not bag.step_inferred
    assert not bag.footprint_assumed


@pytest.mark.parametrize("key", ["tile_size_um", "tile_size"])
def test_stamp_2_is_in_micrometres(write_h5, key):
    path = write_h5(
        "a.h5", feats=FEATURES, coords=GRID_INDICES * 255.9, root={"unit": "um", key: 256}
    )
    assert (read_bag(path).unit, read_bag(path).step) == ("um", 256)
    assert read_bag(path, mpp=0.5).pixel_geometry()[1] == 512


@pytest.mark.parametrize("copies", [1, 2])
def test_stamp_1_augmented_rows_are_dropped(write_h5, copies):
    path = write_h5(
        "a.h5",
        feats=np.vstack([FEATURES, -FEATURES]),
        coords=np.tile(GRID_INDICES * 224, (copies, 1)),
        augmented=np.repeat([False, True], 70),
    )
    bag = read_bag(path)
    np.testing.assert_array_equal(bag.features, FEATURES)
    assert (bag.step, len(bag.coords), read_header(path).n_patches) == (224, 70, 70)
    with pytest.raises(InputError, match="rescaled"):
        bag.pixel_geometry()


def test_tensor_coordinates_come_from_slideflow_index(tmp_path):
    torch.save(torch.tensor(FEATURES), tmp_path / "a.pt")
    bag = read_bag(tmp_path / "a.pt")
    np.testing.assert_array_equal(bag.features, FEATURES)
    assert (bag.coords, bag.step) == (None, None)
    np.savez(tmp_path / "a.index.npz", COORDS + 256)
    np.testing.assert_array_equal(read_bag(tmp_path / "a.pt").coords, COORDS)
    np.testing.assert_array_equal(read_bag(tmp_path / "a.pt", footprint=600).coords, COORDS - 44)


@pytest.mark.parametrize("array_type", [torch.tensor, np.array, np.asfortranarray])
def test_legacy_torch_format_is_read(tmp_path, array_type):
    for name, content in (
        ("a", array_type(FEATURES)),
        ("b", {"feats": array_type(FEATURES), "coords": COORDS}),
    ):
        torch.save(content, tmp_path / f"{name}.pt", _use_new_zipfile_serialization=False)
        bag = read_bag(tmp_path / f"{name}.pt")
        np.testing.assert_array_equal(bag.features, FEATURES)
    np.testing.assert_array_equal(bag.coords, COORDS)


@pytest.mark.parametrize("archive", [True, False])
@pytest.mark.parametrize("content", [io.StringIO(), {"feats": np.ones((2, 2), object)}])
def test_pickled_objects_are_not_loaded(tmp_path, content, archive):
    torch.save(content, tmp_path / "a.pt", _use_new_zipfile_serialization=archive)
    with pytest.raises(InputError, match="pickled"):
        read_bag(tmp_path / "a.pt")


def test_hdf5_is_read_without_torch(write_h5):
    path = write_h5("a.h5", feats=FEATURES.astype(np.float16))
    code = "from bagshift.data.features.files import read_bag; import sys; read_bag(sys.argv[1])"
    subprocess.run(
        [sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules", path], check=True
    )


@pytest.mark.slow
@given(
    batches=st.lists(st.integers(1, 150), min_size=1, max_size=5),
    chunk=st.sampled_from([1, 3, 32]),
    dtype=st.sampled_from(["<f2", "<f4", ">f4", "<i8"]),
    attributes=st.integers(0, 12),
)
def test_chunks_read_by_offset_round_trip(batches, chunk, dtype, attributes):
    expected = np.arange(sum(batches) * 3).reshape(-1, 3).astype(dtype)
    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        datasets = [
            file.create_dataset(k, (0, 3), dtype, chunks=(chunk, 3), maxshape=(None, 3))
            for k in "ab"
        ]
        # Appending to two datasets alternately interleaves their chunks, as CLAM does.
        for end, size in zip(np.cumsum(batches), batches, strict=True):
            for dataset in datasets:
                dataset.resize(end, axis=0)
                dataset[-size:] = expected[end - size : end]
                file.flush()
        datasets[0].attrs.update({f"attribute_{i}": np.arange(9) for i in range(attributes)})
    raw_file = io.BytesIO(content.getvalue())
    with h5py.File(content) as file:
        stored = StoredArray.from_dataset("a", file["a"].id, find_header_addresses(file.id)["a"])
    assert stored.find_byte_ranges(raw_file) is not None
    np.testing.assert_array_equal(stored.read(raw_file), expected)


def test_layout_is_cached_until_file_changes(write_h5, monkeypatch):
    open_calls = []
    monkeypatch.setattr(
        hdf5,
        "read_metadata",
        lambda *arguments: open_calls.append(arguments) or read_metadata(*arguments),
    )
    path = write_h5("a.h5", features=FEATURES)
    read_header(path), read_bag(path)
    assert len(open_calls) == 2, "a new file can change within the timestamp resolution"
    monkeypatch.setattr(hdf5, "MIN_CACHE_AGE_SECONDS", -1)
    read_header(path), read_bag(path), read_bag(path)
    assert len(open_calls) == 3
    write_h5("a.h5", features=FEATURES[:9] + 1)
    np.testing.assert_array_equal(read_bag(path).features, FEATURES[:9] + 1)


@pytest.mark.parametrize("value", [7, np.uint8(7), np.array(0.3, ">f4"), [2.5], True, "µm", b"um"])
def test_attributes_match_h5py(tmp_path, value):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.attrs["a"] = value
        expected = np.ravel(file.attrs["a"])[0].item()
    actual = read_metadata(tmp_path / "a.h5", {}).root_attributes["a"]
    assert (actual, type(actual)) == (expected, type(expected))


def test_empty_attributes_are_ignored(write_h5):
    path = write_h5("a.h5", features=FEATURES, root={"a": h5py.Empty("f4"), "b": np.zeros(0)})
    np.testing.assert_array_equal(read_bag(path).features, FEATURES)


@pytest.mark.parametrize("link", [h5py.SoftLink("/"), h5py.ExternalLink("gone.h5", "coords")])
def test_non_dataset_coords_are_rejected(write_h5, link):
    with h5py.File(path := write_h5("a.h5", features=FEATURES), "r+") as file:
        file["coords"] = link
    with pytest.raises(InputError, match=r"a\.h5: 'coords' is a group, or a link"):
        read_header(path)


def test_three_level_chunk_index_is_read_by_offset(write_h5):
    features = np.arange(10_000, dtype=np.float32).reshape(-1, 2)
    path = write_h5("a.h5", features=features, rows_per_chunk=1)
    with path.open("rb") as raw_file:
        assert (
            read_metadata(path, {"features": ()}).datasets["features"].find_byte_ranges(raw_file)
            is not None
        )
    np.testing.assert_array_equal(read_bag(path).features, features)


@pytest.mark.parametrize(
    ("file_options", "options"),
    [
        ({}, {"compression": "gzip"}),
        ({}, {"chunks": (4, 8), "shuffle": True}),
        ({}, {"chunks": (4, 3)}),
        ({"libver": "latest"}, {"chunks": (1, 8)}),
        ({"userblock_size": 512}, {"chunks": (1, 8)}),
    ],
)
def test_other_storage_layouts_are_read_with_h5py(tmp_path, file_options, options):
    with h5py.File(tmp_path / "a.h5", "w", **file_options) as file:
        file.create_dataset("features", data=FEATURES, **options)
    np.testing.assert_array_equal(read_bag(tmp_path / "a.h5").features, FEATURES)


@pytest.mark.parametrize("suffix", ["h5", "pt"])
@pytest.mark.parametrize("fraction", [0, 0.5, 0.99])
def test_truncated_files_are_rejected(write_h5, tmp_path, suffix, fraction):
    write_h5("a.h5", features=FEATURES, rows_per_chunk=1)
    torch.save(torch.tensor(FEATURES), tmp_path / "a.pt")
    path = tmp_path / f"a.{suffix}"
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    for read_file in (read_bag, read_header):
        with pytest.raises(InputError, match=rf"a\.{suffix} is .*damaged"):
            read_file(path)


@pytest.mark.parametrize(("chunks", "written_rows"), [((1, 8), 69), ((32, 8), 64), (None, 0)])
def test_unwritten_rows_are_rejected(tmp_path, chunks, written_rows):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("features", (70, 8), "f4", chunks=chunks)
        dataset[:written_rows] = FEATURES[:written_rows]
    with pytest.raises(InputError, match="never written"):
        read_bag(tmp_path / "a.h5")


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((0, 8), "empty"),
        ((0,), "empty"),
        ((768,), "not a bag"),
        ((10**9, 8), "limit"),
        ((2, 10**6), "limit"),
        ((10**6, 10**4), "limit"),
    ],
)
def test_invalid_shapes_are_rejected_before_reading(tmp_path, shape, message):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("features", shape, "f4")
    with pytest.raises(InputError, match=message):
        read_bag(tmp_path / "a.h5")


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"coords": COORDS}, "no 'features'"),
        ({"features": FEATURES, "coords": COORDS[:-1]}, "70 feature rows"),
        ({"features": FEATURES * np.nan}, "NaN"),
        ({"features": FEATURES, "root": {"bagshift_format": 99}}, "Upgrade"),
    ],
)
def test_error_messages_name_file(write_h5, layout, message):
    with pytest.raises(InputError, match=rf"a\.h5.*{message}"):
        read_bag(write_h5("a.h5", **layout))


def test_feature_directory_is_found_from_parent(tmp_path, empty_files):
    for subdirectory in ("clam/h5_files", "clam/pt_files", "clam/patches"):
        empty_files("a", "._a", subdirectory=subdirectory)
    assert find_feature_files(tmp_path / "clam") == {"a": tmp_path / "clam/h5_files/a.h5"}
    for subdirectory in ("features_uni", "patches", "slide_features_titan"):
        empty_files("b", subdirectory=f"trident/20x_256px/{subdirectory}")
    assert find_feature_files(tmp_path / "trident")["b"].parent.name == "features_uni"
    empty_files("b", subdirectory="trident/20x_256px/features_conch")
    with pytest.raises(InputError, match=r"features_conch.*features_uni"):
        find_feature_files(tmp_path / "trident")


def test_public_clam_file_matches_h5py(public_data):
    path = public_data / "clam_cptac/features/C3L-03262-22.h5"
    with h5py.File(path) as file:
        np.testing.assert_array_equal(read_bag(path).features, file["features"][()])
        np.testing.assert_array_equal(read_bag(path).coords, file["coords"][()])


def test_external_link_is_followed(tmp_path):
    coords = 256 * np.arange(8).reshape(4, 2)
    with h5py.File(tmp_path / "patches.h5", "w") as file:
        file["coords"] = coords
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["features"] = np.ones((4, 300), np.float32)
        file["coords"] = h5py.ExternalLink("patches.h5", "coords")
    np.testing.assert_array_equal(read_bag(tmp_path / "a.h5").coords, coords)


@pytest.mark.parametrize("suffix", ["h5", "npy"])
def test_bag_with_zero_second_half_is_rejected(write_h5, tmp_path, suffix):
    def read_file(features):
        write_h5("a.h5", features=features)
        np.save(tmp_path / "a.npy", features)
        return read_bag(tmp_path / f"a.{suffix}")

    rows = np.arange(70)[:, None]
    for mask in (rows < 36, rows > 60, rows % 3 == 1):
        np.testing.assert_array_equal(read_file(FEATURES * mask).features, FEATURES * mask)
    with pytest.raises(InputError, match="last half or more"):
        read_file(FEATURES * (rows < 35))


@pytest.mark.parametrize("fault", [None, "moved", "renamed", "unmapped"])
def test_virtual_dataset_requires_all_sources(write_h5, tmp_path, fault):
    first_source = write_h5("head.h5", **{"other" if fault == "renamed" else "rows": FEATURES[:5]})
    write_h5("rest.h5", rows=FEATURES[5:])
    layout = h5py.VirtualLayout(FEATURES.shape, "f4")
    layout[5:] = h5py.VirtualSource("rest.h5", "rows", (65, 8))
    if fault != "unmapped":
        layout[:5] = h5py.VirtualSource("head.h5", "rows", (5, 8))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("features", layout)
    if fault == "moved":
        first_source.unlink()
    if fault is None:
        np.testing.assert_array_equal(read_bag(tmp_path / "a.h5").features, FEATURES)
    else:
        with pytest.raises(InputError, match=r"its source head\.h5|never written"):
            read_bag(tmp_path / "a.h5")


@pytest.mark.parametrize(
    ("stored", "footprint"),
    [
        ({"patch_size": 1024, "patch_level": 0}, 1024),
        ({"patch_size": 256, "patch_level": 1, "downsample": [4.0002, 4.0001]}, 1024),
        ({"patch_size": 1024}, 1024),
        ({"patch_size_level0": 1024}, 1024),
        ({"patch_size": 256}, None),
        ({"patch_size": 256, "patch_level": 1}, None),
    ],
)
def test_stored_patch_size_determines_footprint(write_h5, stored, footprint):
    self_contained_path = write_h5(
        "single/a.h5", features=FEATURES, coords=COORDS, on_coords=stored
    )
    write_h5("clam/patches/a.h5", coords=COORDS, on_coords=stored)
    sidecar_path = write_h5("clam/h5_files/a.h5", features=FEATURES, coords=COORDS)
    subsample_path = write_h5("clam/sample/a.h5", features=FEATURES[::23], coords=COORDS[::23])
    for bag in map(read_bag, (self_contained_path, sidecar_path, subsample_path)):
        assert (bag.stored_footprint, bag.step) == (footprint, 512)
    shifted_path = write_h5("clam/other/a.h5", features=FEATURES, coords=COORDS + 7)
    assert read_bag(shifted_path).stored_footprint is None


def test_malformed_bounds_origin_fails_header_read(write_h5):
    path = write_h5("a.h5", features=FEATURES, coords=COORDS, on_coords={"bounds_origin": "left"})
    with pytest.raises(InputError, match=r"a\.h5: bounds_origin"):
        read_header(path)


def test_corrupt_file_is_not_empty(write_h5, empty_files):
    assert is_empty(write_h5("a.h5", features=np.zeros(0), coords=np.zeros((0, 2))))
    assert not is_empty(write_h5("b.h5", features=FEATURES))
    assert not is_empty(empty_files("c") / "c.h5")


def test_files_are_found_at_every_depth(empty_files):
    root = empty_files("a")
    empty_files("b", subdirectory="features/site_1")
    empty_files("c", subdirectory="features/site_2/w/x/y/z")
    (root / "site_1/loop").symlink_to(root)
    (root / "labels.csv").write_text("0,1\n")
    files = find_feature_files(root)
    assert list(files) == ["a", "b", "c"]
    for reference in ("b", "b.svs", "site_1/b", "D:\\feats\\site_1\\b.h5", "slides/b.ome.tiff"):
        assert resolve_slide_id(reference, files) == "b"
    assert resolve_slide_id("site_2/b.h5", files) not in files


def test_duplicate_stems_require_qualified_references(empty_files):
    root = empty_files("a", subdirectory="features/one").parent
    empty_files("a", "b", subdirectory="features/two")
    with pytest.raises(InputError, match="each with a slide 'a': 'one', 'two'"):
        find_feature_files(root)
    files = find_feature_files(root, allow_duplicate_stems=True)
    assert set(files) == {"one__a", "two__a", "b"}
    for parent in ("one", "two"):
        assert files[resolve_slide_id(f"x/{parent}/a.h5", files)] == root / parent / "a.h5"
    with pytest.raises(InputError, match="could be any of"):
        resolve_slide_id("a.svs", files)
    empty_files("a")
    files = find_feature_files(root, allow_duplicate_stems=True)
    assert files[resolve_slide_id("a.h5", files)] == root / "a.h5"
    assert resolve_slide_id("three/a.h5", files) not in files
