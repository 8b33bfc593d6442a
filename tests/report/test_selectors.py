"""Stored selector expressions are described without the user's code or files."""

import pytest

from bagshift.report.selectors import describe_selector, find_curves, is_spatial, parse_stored

EXTERNAL = ["custom(absent:pick)", "regions(no/such, directory)", "users_class(3)"]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("keep(0.25)", "a random 25% of the patches"),
        ("core(0.6)", "one 0.6 mm core"),
        ("slides(1)", "one of a patient's slides"),
        ("union(window(8), 1)", "one 8-patch window"),
        ("mean(window(8), 3)", "the mean prediction of 3 windows of 8 patches"),
        ("union(budget(8), 3)", "union(budget(8), 3)"),
        ("matched(adaptive(no/rule))", "as many random patches as the stopping rule"),
        *((expression, expression) for expression in EXTERNAL),
    ],
)
def test_description(expression, expected):
    assert describe_selector(expression, "patches") == expected
    assert str(parse_stored(expression)) == expression


@pytest.mark.parametrize("inner", EXTERNAL)
def test_curves_over_external_selectors(inner):
    curve = {count: f"union({inner}, {count})" for count in (1, 2, 4)}
    assert find_curves([*reversed(curve.values()), "union(window(8), 2)"]) == [curve]


def test_nested_selectors_are_spatial():
    assert is_spatial("union(window(8), 2)")
    assert not is_spatial("union(custom(absent:pick), 2)")
