import json
import math

import h5py
import numpy as np
import pandas as pd
import pytest
from factories import make_grid_bag
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats

from bagshift import Bag, InputError, selector
from bagshift.selection.geometry import find_nearest_rows, iter_windows
from bagshift.selection.presets import add_reference_and_controls, list_contrast_pairs
from bagshift.selection.rng import find_smallest_columns
from bagshift.selection.sampler import Sampler

EXPRESSIONS = [
    "reference",
    "keep(0.75)",
    "budget(9)",
    "window(9)",
    "stripe(9)",
    "even(9)",
    "components(2)",
    "matched(components(1))",
    "union(window(9), 3)",
    "matched(union(stripe(4), 2))",
    "union(union(window(3), 2), 2)",
]
bags = st.builds(make_grid_bag, patches=st.integers(1, 90), seed=st.integers(0, 999))


def find_expected_window(bag, anchor, size):
    squares = ((bag.coords - bag.coords[anchor]) ** 2).sum(axis=1)
    return sorted(sorted(range(len(bag)), key=lambda row: (squares[row], row))[:size])


@given(bags, st.sampled_from(EXPRESSIONS), st.none() | st.integers(1, 50))
def test_view_is_a_sorted_nonempty_subset_of_the_reference_bag(bag, expression, cap):
    rows = selector(expression)(bag, 3, cap=cap)
    reference = selector("reference")(bag, cap=cap, seed=7)
    assert len(reference) == min(len(bag), cap or len(bag))
    assert rows.tolist() == sorted(set(rows) & set(reference))
    assert len(rows) > 0


def test_draws_are_pinned():
    """Published results depend on these draws, so they must never change."""
    bag = Bag("slide_1", np.zeros((100, 1)), np.indices((10, 10)).reshape(2, -1).T * 256)
    actual = {
        expression: selector(expression)(bag, draw=1).tolist()
        for expression in (
            "budget(4)",
            "keep(0.03)",
            "window(4)",
            "stripe(4)",
            "union(window(2), 2)",
        )
    }
    actual["cap"] = selector("reference")(bag, cap=4).tolist()
    assert actual == {
        "budget(4)": [33, 59, 64, 72],
        "keep(0.03)": [33, 47, 93],
        "window(4)": [69, 78, 79, 89],
        "stripe(4)": [10, 11, 12, 13],
        "union(window(2), 2)": [11, 21, 28, 38],
        "cap": [14, 40, 42, 83],
    }


@pytest.mark.parametrize("expression", EXPRESSIONS[1:5])
def test_draw_depends_only_on_its_key(expression):
    bag, parsed = make_grid_bag(), selector(expression)
    sampler = Sampler(bag)
    sampler.views(selector("keep(0.5)"), ["0", "1"])
    batched_views = sampler.views(parsed, ["5", "2", "0"])
    assert batched_views[1].tolist() == parsed(bag, 2).tolist()
    assert parsed(Bag("a", bag.features * 2, bag.coords), 2).tolist() == parsed(bag, 2).tolist()
    for other_rows in (
        parsed(bag, 3),
        parsed(bag, 2, seed=1),
        parsed(Bag("b", bag.features, bag.coords), 2),
    ):
        assert other_rows.tolist() != parsed(bag, 2).tolist()


@pytest.mark.parametrize(
    ("fraction", "n", "expected_count"), [(0.75, 10, 8), (0.07, 100, 7), (0.01, 3, 1)]
)
def test_keep_rounds_up_exactly(fraction, n, expected_count):
    assert len(selector(f"keep({fraction})")(make_grid_bag(patches=n))) == expected_count


def test_every_subset_is_equally_likely():
    views = Sampler(make_grid_bag(patches=7)).views(
        selector("budget(3)"), list(map(str, range(7000)))
    )
    counts = pd.Series(map(tuple, views)).value_counts()
    assert len(counts) == math.comb(7, 3)
    assert stats.chisquare(counts).pvalue > 0.01


@given(st.lists(st.lists(st.integers(0, 3), min_size=8, max_size=8), min_size=1), st.integers(1, 8))
def test_smallest_columns_equal_a_stable_sort(rows, size):
    expected = np.sort(np.argsort(rows, axis=1, kind="stable")[:, :size], axis=1)
    assert find_smallest_columns(np.array(rows), size).tolist() == expected.tolist()


@given(bags, st.integers(1, 30), st.integers(0, 9))
def test_window_is_the_nearest_patches_to_an_anchor(bag, size, draw):
    windows = [find_expected_window(bag, anchor, size) for anchor in range(len(bag))]
    assert selector(f"window({size})")(bag, draw).tolist() in windows
    assert find_nearest_rows(bag.coords, bag.coords, min(size, len(bag))).tolist() == windows


@pytest.mark.parametrize("scale", [1, 0.4998, 1e4])
def test_tiled_search_equals_exhaustive_search(scale):
    coords = make_grid_bag(patches=900, side=60).coords * scale
    actual = np.full((900, 37), -1)
    for anchors, windows in iter_windows(coords, 37):
        actual[anchors] = windows
    assert np.array_equal(actual, find_nearest_rows(coords, coords, 37))


@given(bags, st.integers(1, 30))
def test_stripe_is_the_nearest_patches_to_a_line(bag, size):
    def find_expected_stripe(anchor, axis):
        offset = np.abs(bag.coords - bag.coords[anchor])
        order = sorted(range(len(bag)), key=lambda r: (offset[r, 1 - axis], offset[r, axis], r))
        return sorted(order[:size])

    stripes = [find_expected_stripe(anchor, axis) for anchor in range(len(bag)) for axis in (0, 1)]
    assert selector(f"stripe({size})")(bag).tolist() in stripes


@given(st.integers(0, 999), st.integers(1, 4), st.none() | st.integers(2, 30))
def test_components_are_labelled_before_the_cap(seed, count, cap):
    bag = make_grid_bag(patches=50, seed=seed, side=14)
    cells = tuple((bag.coords // 256).astype(int).T)
    image = np.zeros((14, 14))
    image[cells] = 1
    labels = ndimage.label(image, np.ones((3, 3)))[0][cells]
    reference = selector("reference")(bag, cap=cap)
    order = sorted(
        set(labels[reference]), key=lambda c: (-(labels == c).sum(), np.argmax(labels == c))
    )
    expected = [row for row in reference if labels[row] in order[:count]]
    assert selector(f"components({count})")(bag, cap=cap).tolist() == expected


def test_components_of_real_clam_slides(public_data):
    for row in pd.read_csv(public_data / "clam_coords/expected.csv").itertuples():
        with h5py.File(public_data / f"clam_coords/{row.slide_id}.h5") as file:
            bag = Bag(row.slide_id, np.zeros((row.patches, 1)), file["coords"][()])
        assert bag.step == row.step
        assert Sampler(bag).components.max() + 1 == row.components
        assert len(selector("components(1)")(bag)) == row.largest


def test_union_and_mean_share_nested_repeats():
    sampler, draws = Sampler(make_grid_bag(patches=900)), ["0", "1"]
    five_views, other_draw = selector("mean(budget(9), 5)").draw_view_groups(sampler, draws)
    twenty_views, _ = selector("mean(budget(9), 20)").draw_view_groups(sampler, draws)
    assert five_views[0].tolist() == selector("budget(9)")(sampler.bag).tolist()
    assert np.array_equal(five_views, twenty_views[:5])
    assert len(set(map(tuple, [*twenty_views, *other_draw]))) == 25
    union = selector("union(budget(9), 5)")(sampler.bag)
    assert union.tolist() == sorted(set(np.concatenate(five_views)))
    assert len(selector("matched(union(budget(9), 5))")(sampler.bag)) == len(union)


def test_evidence_requires_positive_and_negative_images():
    bag = make_grid_bag(patches=5, evidence=[1, 0, -1, 1, 0])
    for kind, rows in {"positive": {0, 3}, "negative": {1, 4}, "random": {0, 1, 3, 4}}.items():
        assert {selector(f"evidence({kind})")(bag, draw).item() for draw in range(40)} == rows
    with pytest.raises(InputError, match="does not apply"):
        selector("evidence(positive)")(make_grid_bag(patches=2, evidence=[1, -1]))


def test_function_selects_within_the_reference_bag():
    def brightest(bag):
        return np.argsort(-bag.features[:, 0])[:5]

    bag = make_grid_bag()
    reference = selector("reference")(bag, cap=20)
    expected = reference[np.argsort(-bag.features[reference, 0])[:5]]
    assert selector(brightest)(bag, cap=20).tolist() == sorted(expected)
    assert list(map(str, add_reference_and_controls([brightest]))) == [
        "reference",
        "custom(brightest)",
        "matched(custom(brightest))",
    ]
    random = selector(lambda bag, rng: rng.random(len(bag)) < 0.5)
    assert random(bag, 1).tolist() == random(bag, 1).tolist() != random(bag, 2).tolist()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda bag: [], "no rows"),
        (lambda bag: [1, 1], "twice"),
        (lambda bag: [-1], "outside"),
        (lambda bag: bag.features, "not row indices"),
        (lambda bag: np.random.default_rng().permutation(len(bag))[:30], "two different views"),
        (lambda bag, k: [0], "must take"),
        (lambda bag: bag.nothing, "AttributeError"),
    ],
)
def test_invalid_function_is_refused(function, message):
    with pytest.raises(InputError, match=message):
        selector(function)(make_grid_bag())


def test_regions_keeps_patches_whose_centres_are_inside(tmp_path):
    bag, ring = make_grid_bag(), [[0, 0], [900, 0], [900, 1100], [0, 1100], [0, 0]]
    shape = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}}
    (tmp_path / "a.geojson").write_text(json.dumps(shape))
    inside = np.flatnonzero((bag.coords + 128 <= [900, 1100]).all(axis=1))
    assert selector(f"regions({tmp_path})")(bag).tolist() == inside.tolist()
    with pytest.raises(InputError, match="no regions for slide 'b'"):
        selector(f"regions({tmp_path})")(make_grid_bag("b"))


@pytest.mark.parametrize("expression", [*EXPRESSIONS, "mean(window(128), 5)", "evidence(positive)"])
def test_str_returns_the_canonical_expression(expression):
    assert str(selector(expression.replace(", ", ",").replace("(", " ( "))) == expression


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("windw(128)", "Did you mean 'window'"),
        ("window", r"form window\(size\)"),
        ("window(0)", "size should be greater than 0"),
        ("window(1.5)", "integer"),
        ("keep(75)", "less than or equal to 1"),
        ("keep(nan)", "fraction"),
        ("window(128", "Cannot read"),
        ("union(mean(window(9), 2), 2)", "outermost"),
        ("evidence(yes)", "positive"),
        ("core(0)", "millimetres"),
        ("union(union(union(window(2), 1000), 1000), 1000)", "limit is 10,000"),
        pytest.param("union(" * 400 + "window(2)" + ", 1)" * 400, "10 deep", id="400 unions"),
    ],
)
def test_invalid_expression_is_reported(expression, message):
    with pytest.raises(InputError, match=message):
        selector(expression)


def test_spatial_selectors_need_coordinates():
    with pytest.raises(InputError, match="no coordinates"):
        selector("window(999)")(Bag("a", np.ones((3, 2))))


def test_contrasts_pair_each_selector_with_its_control():
    pairs = list_contrast_pairs(
        add_reference_and_controls(["window(9)", "union(window(9), 2)", "mean(window(9), 2)"])
    )
    assert {
        (str(tested), str(baseline)) for tested, baseline in pairs if str(baseline) != "reference"
    } == {
        ("window(9)", "budget(9)"),
        ("union(window(9), 2)", "matched(union(window(9), 2))"),
        ("union(window(9), 2)", "mean(window(9), 2)"),
        ("mean(window(9), 2)", "mean(budget(9), 2)"),
    }
