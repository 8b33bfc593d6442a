import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bagshift.core.errors import InputError
from bagshift.data.bag import HASH_BLOCK_SIZE, Bag

VALUES = np.arange(12.0).reshape(4, 3)
SQUARE = np.array([[0, 0], [256, 0], [0, 256], [256, 256]])


@pytest.mark.parametrize(
    "features",
    [
        VALUES.tolist(),
        VALUES.astype(np.float16),
        VALUES.astype(">f4"),
        np.asfortranarray(VALUES, dtype=np.float32),
        np.frombuffer(VALUES.astype(np.float32).tobytes(), np.float32).reshape(4, 3),
        torch.tensor(VALUES, dtype=torch.bfloat16),
        torch.tensor(VALUES, requires_grad=True),
    ],
)
def test_any_array_gives_the_same_bag(features):
    bag = Bag("a", features, SQUARE.astype(np.int32))
    assert bag.features.dtype == np.float32
    assert bag.features.flags.c_contiguous
    assert bag.features.flags.writeable
    np.testing.assert_array_equal(bag.features, VALUES)
    assert bag.fingerprint == Bag("b", VALUES, SQUARE).fingerprint


def test_fingerprint_depends_on_values_shape_and_coordinates():
    bags = [
        Bag("a", VALUES),
        Bag("a", VALUES + 1e-3),
        Bag("a", VALUES.reshape(3, 4)),
        Bag("a", VALUES, SQUARE),
        Bag("a", VALUES, SQUARE + 1),
    ]
    assert len({bag.fingerprint for bag in bags}) == len(bags)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e300])
def test_non_finite_value_in_the_last_block_is_rejected(value):
    features = np.zeros((HASH_BLOCK_SIZE + 1, 1))
    features[-1] = value
    with pytest.raises(InputError, match=f"'a'.*NaN or infinite.*row {HASH_BLOCK_SIZE}"):
        Bag("a", features)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": np.zeros((0, 3))}, "empty"),
        ({"features": np.zeros(3)}, "not a bag"),
        ({"features": [["x"]]}, "real numbers"),
        ({"coords": SQUARE[:3]}, "4 feature rows"),
        ({"coords": SQUARE * np.nan}, "coordinates hold NaN"),
        ({"step": 0}, "above zero"),
        ({"unit": "mm"}, "unknown unit"),
        ({"names": ["x"]}, "1 names"),
        ({"evidence": [0, 1, 2, 0]}, "evidence"),
    ],
)
def test_invalid_arguments_raise_input_error(arguments, message):
    with pytest.raises(InputError, match=message):
        Bag("a", **{"features": VALUES} | arguments)


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), min_size=1, max_size=30))
def test_inferred_step_is_the_median_distance_to_a_neighbour(points):
    positions = set(points)
    distances = sorted(
        min(max(abs(x - u), abs(y - v)) for u, v in positions - {(x, y)})
        for x, y in positions
        if len(positions) > 1
    )
    bag = Bag("a", np.zeros((len(points), 1)), points)
    assert bag.step == (distances[(len(distances) - 1) // 2] if distances else None)
    assert bag.step_inferred == bag.footprint_assumed == bool(distances)


def test_steps_of_real_clam_files(public_data):
    directory = public_data / "clam_coords"
    for row in pd.read_csv(directory / "expected.csv").itertuples():
        with h5py.File(directory / f"{row.slide_id}.h5") as file:
            assert Bag("a", np.zeros((row.patches, 1)), file["coords"][()]).step == row.step


def test_pixel_geometry_needs_a_scale_for_micrometres():
    with pytest.raises(InputError, match="Give mpp="):
        Bag("a", VALUES, SQUARE, unit="um").pixel_geometry()
    coords, footprint = Bag("a", VALUES, SQUARE, unit="um", mpp=0.25).pixel_geometry()
    np.testing.assert_array_equal(coords, SQUARE * 4)
    assert footprint == 1024


@pytest.mark.parametrize("origin", [5, "ab", (1, 2, 3), (np.nan, 0), [[1, 2], [3, 4]], None])
def test_a_malformed_origin_is_refused(origin):
    with pytest.raises(InputError, match="bounds_origin must be two numbers"):
        Bag("a", VALUES, SQUARE, bounds_origin=origin)


def test_joined_slides_keep_their_own_coordinates_and_scale():
    a = Bag("a", VALUES, SQUARE, mpp=0.5)
    b = Bag("b", -VALUES[:3], SQUARE[:3] * 2, unit="um")
    c = Bag("c", VALUES[:2], [[0, 0], [224, 448]], step=224, resampled=True)
    bag = Bag.joined("p", [Bag.joined("q", [a, b]), c])
    assert (a.parts, a.part_ids) == (None, ("a",))
    assert (bag.part_ids, bag.parts.tolist()) == (("a", "b", "c"), [0] * 4 + [1] * 3 + [2] * 2)
    assert [slide.fingerprint for slide in bag.slides] == [slide.fingerprint for slide in (a, b, c)]
    np.testing.assert_array_equal(bag.slides[1].features, b.features)
    np.testing.assert_array_equal(bag.coords, np.vstack([a.coords, b.coords, c.coords]))
    np.testing.assert_allclose(bag.micrometres(), [*a.coords / 2, *b.coords, [0, 0], [256, 512]])
    subset = bag.take(np.array([1, 8]))
    assert (subset.part_ids, subset.coords.tolist()) == (("a", "c"), bag.coords[[1, 8]].tolist())
    with pytest.raises(InputError, match="one feature dimension"):
        Bag.joined("p", [a, Bag("d", np.ones((2, 9)))])


GRID = np.indices((60, 60)).reshape(2, -1).T * 256


@pytest.mark.parametrize("fraction", [1, 0.5, 0.2, 0.1, 0.07, 0.05, 0.02, 0.005])
def test_sampled_patches_give_the_true_step_or_a_warning(fraction):
    for seed in range(10):
        coords = GRID[np.random.default_rng(seed).random(len(GRID)) < fraction]
        bag = Bag("a", np.ones((len(coords), 1)), coords)
        assert (bag.step_doubt is None) == (bag.step == 256)
        for geometry in ({"step": 256}, {"footprint": 256}):
            assert Bag("a", bag.features, coords, **geometry).pixel_geometry()[1] == 256
            assert Bag("a", bag.features, coords, **geometry).step == 256


@pytest.mark.parametrize(
    ("coords", "message"),
    [(GRID[::7], "sparse sample.*Give step="), ([*GRID, *GRID[:400] + 128], "overlap.*footprint=")],
)
def test_patch_size_is_required_when_it_cannot_be_inferred(coords, message):
    with pytest.raises(InputError, match=message):
        Bag("a", np.ones((len(coords), 1)), coords).pixel_geometry()
