"""Even orders, cores, other tools' tissue, and selectors on a patient's joined slides."""

import h5py
import numpy as np
import pytest
from factories import make_grid_bag
from hypothesis import given
from hypothesis import strategies as st

from bagshift import Bag, InputError, selector
from bagshift.selection.geometry import _compute_hilbert_indices, iter_even_orders
from bagshift.selection.sampler import Sampler
from bagshift.selection.spatial import make_even_order_key

SQUARE = np.indices((16, 16)).reshape(2, -1).T * 256.0


def compute_even_order(coords, row_count, key):
    return next(iter_even_orders(coords, row_count, [key]))


def test_hilbert_curve_moves_between_adjacent_cells():
    path = SQUARE[np.argsort(_compute_hilbert_indices(SQUARE))]
    assert (np.abs(np.diff(path, axis=0)).sum(axis=1) == 256).all()


@given(st.integers(0, 2**64 - 1), st.sampled_from([2, 4, 8]))
def test_prefix_of_even_order_has_one_patch_per_block(key, blocks_per_side):
    prefix = compute_even_order(SQUARE, 256, key)[: blocks_per_side**2]
    assert len(np.unique(SQUARE[prefix] // (4096 / blocks_per_side), axis=0)) == blocks_per_side**2


@pytest.mark.parametrize("n", [1, 2, 13, 37])
def test_each_patch_is_equally_likely_at_each_position(n):
    orders = np.array(
        [compute_even_order(make_grid_bag(patches=n).coords, n, key) for key in range(n)]
    )
    assert (np.arange(n) == np.sort(orders, axis=0).T).all()
    assert (np.sort(orders, axis=1) == np.arange(n)).all()


@pytest.mark.parametrize("has_coords", [True, False])
def test_even_views_are_prefixes_of_one_order(has_coords):
    bag = make_grid_bag() if has_coords else Bag("a", make_grid_bag().features)
    order = compute_even_order(bag.coords, 60, make_even_order_key(7, "a", 2))
    for size in (1, 16, 23, 99):
        assert selector(f"even({size})")(bag, 2, seed=7).tolist() == sorted(order[:size])


def test_even_order_is_pinned():
    """Saved stopping rules depend on this order."""
    order = compute_even_order(SQUARE[:100], 100, make_even_order_key(0, "a", 0))
    assert order[:6].tolist() == [48, 26, 53, 95, 67, 47]


def test_core_is_a_disc_in_millimetres():
    bag = make_grid_bag(patches=300, mpp=0.5)
    distances = np.linalg.norm(bag.coords[:, None] - bag.coords, axis=2) * 0.5 / 1000
    discs = [np.flatnonzero(row <= 0.75).tolist() for row in distances]
    in_micrometres = Bag("a", bag.features, bag.coords / 2, unit="um")
    core = selector("core(1.5)")
    for draw in range(5):
        assert core(bag, draw).tolist() == core(in_micrometres, draw).tolist()
        assert core(bag, draw).tolist() in discs
        assert len(core.control(bag, draw)) == len(core(bag, draw))
    with pytest.raises(InputError, match="Give mpp="):
        core(make_grid_bag())


@pytest.mark.parametrize(("side", "shift"), [(256, 0), (128, 0), (512, 0), (300, 41)])
def test_covered_keeps_patches_whose_centre_is_in_a_covering_patch(tmp_path, side, shift):
    bag = make_grid_bag(patches=200)
    covering_coords = make_grid_bag(patches=70, seed=1).coords / 256 * side + shift
    (tmp_path / "patches").mkdir()
    with h5py.File(tmp_path / "patches/a_patches.h5", "w") as file:
        file["coords"] = covering_coords
    offsets = bag.coords[:, None] + 128 - covering_coords
    expected = np.flatnonzero(((offsets >= 0) & (offsets < side)).all(axis=2).any(axis=1))
    covered = selector(f"covered({tmp_path})")
    assert covered(bag).tolist() == expected.tolist()
    assert covered.control.files() == [tmp_path]
    with pytest.raises(InputError, match="no coordinates for slide 'b'"):
        covered.control.check("b")


def test_filtered_subset_covers_exactly_itself(tmp_path):
    bag = Bag("a", np.ones((256, 1)), SQUARE)
    np.save(tmp_path / "a.npy", SQUARE[[3, 90, 201]])
    assert selector(f"covered({tmp_path})")(bag).tolist() == [3, 90, 201]
    np.save(tmp_path / "a.npy", SQUARE[[3, 90, 201]] + 5)
    with pytest.raises(InputError, match="how large"):
        selector(f"covered({tmp_path})")(bag)


def test_components_of_a_sparse_sample_require_the_step():
    sample = make_grid_bag(patches=40, side=60)
    with pytest.raises(InputError, match="Give step="):
        selector("components(1)")(Bag("a", sample.features, sample.coords))


def make_patient_bag(sizes):
    slides = [make_grid_bag(f"s{i}", size, seed=i, mpp=1) for i, size in enumerate(sizes)]
    return Bag.joined("p", slides)


patient_bags = st.lists(st.integers(1, 80), min_size=1, max_size=4).map(make_patient_bag)


@given(
    patient_bags,
    st.sampled_from(["window(9)", "stripe(9)", "core(1)", "components(1)", "slides(1)"]),
    st.none() | st.integers(1, 50),
    st.integers(0, 9),
)
def test_view_of_a_patient_bag_stays_on_one_slide(bag, expression, cap, draw):
    rows = selector(expression)(bag, draw, cap=cap)
    assert len(set(bag.parts[rows])) == 1


@given(patient_bags)
def test_windows_of_a_patient_bag_equal_those_of_its_slides(bag):
    expected, start = [], 0
    for slide in bag.slides:
        expected += [list(start + rows) for rows in Sampler(slide).windows(range(len(slide)), 9)]
        start += len(slide)
    sampler = Sampler(bag)
    assert list(map(list, sampler.windows(sampler.whole[::-1], 9))) == expected[::-1]
    actual = {
        anchor: list(rows)
        for batch in sampler.iter_windows(9)
        for anchor, rows in zip(*batch, strict=True)
    }
    assert actual == dict(enumerate(expected))


def test_slides_keeps_whole_slides_and_even_allocates_by_size():
    bag, single_slide = make_patient_bag([10, 30, 40]), selector("slides(1)")
    assert {len(single_slide(bag, draw)) for draw in range(30)} == {10, 30, 40}
    assert all(
        len(single_slide.control(bag, draw)) == len(single_slide(bag, draw)) for draw in range(5)
    )
    assert np.bincount(bag.parts[selector("even(8)")(bag)]).tolist() == [1, 3, 4]
    with pytest.raises(InputError, match="patient"):
        single_slide(make_grid_bag())
