import numpy as np
import pytest

from bagshift import Bag, InputError
from bagshift.data.feature_spec import FeatureSpec

TRIDENT = {"encoder": "uni_v1", "patch_px": 256, "target_mpp": 0.5}
OURS = TRIDENT | {"encoder": "hf-hub:MahmoodLab/uni", "recipe": "a", "mask_method": "otsu"}


def make_spec(**fields):
    return FeatureSpec.from_bag(Bag("a", np.ones((1, 4)), [[0, 0]], **fields))


def is_accepted(check):
    try:
        check()
    except InputError:
        return False
    return True


@pytest.mark.parametrize(
    ("first", "second", "accepted_by"),
    [
        ({}, {"extraction": TRIDENT}, "cohort model rule"),
        ({"extraction": TRIDENT}, {"extraction": TRIDENT | {"encoder": "phikon"}}, ""),
        ({"extraction": TRIDENT}, {"extraction": TRIDENT | {"target_mpp": 1}}, ""),
        ({"extraction": TRIDENT}, {"extraction": OURS}, "model"),
        (
            {"extraction": OURS},
            {"extraction": OURS | {"precision": "float16"}},
            "cohort model rule",
        ),
        (
            {"extraction": OURS},
            {"extraction": OURS | {"recipe": "b", "mask_method": "new"}},
            "model",
        ),
        ({"extraction": OURS}, {"extraction": OURS | {"recipe": "b", "pooling": "mean"}}, ""),
        # Slides scanned at 20× and at 40×.
        (
            {"extraction": TRIDENT, "footprint": 256},
            {"extraction": TRIDENT, "footprint": 512},
            "cohort model rule",
        ),
        ({"footprint": 256, "mpp": 0.5}, {"footprint": 512, "mpp": 0.2325}, "cohort model rule"),
        ({"footprint": 256}, {"footprint": 512}, "cohort model"),
        ({"footprint": 256, "mpp": 0.5}, {"footprint": 224, "mpp": 0.5}, "cohort model"),
        ({"footprint": 256, "mpp": 0.5}, {"footprint": 512, "mpp": 0.5}, ""),
        ({"step": 256, "mpp": 0.5}, {"step": 128, "mpp": 0.5}, "model"),
    ],
)
def test_recorded_differences(first, second, accepted_by):
    expected, actual = make_spec(**first), make_spec(**second)
    outcomes = {
        "cohort": is_accepted(lambda: FeatureSpec.merge([("a", expected), ("b", actual)])),
        "model": is_accepted(lambda: actual.check_model("b", expected, "the model")),
        "rule": not actual.describe_rule_difference(expected),
    }
    assert [name for name, accepted in outcomes.items() if accepted] == accepted_by.split()


def test_rule_accepts_each_patch_size_of_its_calibration():
    merged = FeatureSpec.merge((str(size), make_spec(footprint=size)) for size in (256, 512))
    differences = [
        make_spec(footprint=size).describe_rule_difference(merged) for size in (256, 512, 1024)
    ]
    assert differences == ["", "", "a patch size of 1024 px, not 512"]
