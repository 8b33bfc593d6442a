import numpy as np
import pandas as pd
import pytest

from bagshift import Cohort, InputError
from bagshift.config.study import SplitSection
from bagshift.study.splitting import split_cohort


def make_table(slides=300, patients=None, **columns):
    rng = np.random.default_rng(0)
    patient = np.arange(slides) if patients is None else rng.integers(patients, size=slides)
    rows = {
        "slide_id": [f"s{index:03d}" for index in range(slides)],
        "patient_id": [f"p{index:03d}" for index in patient],
        "label": np.where(patient % 5 == 0, "rare", "common"),
        "site": np.where(patient % 3 == 0, "north", "south"),
    }
    return pd.DataFrame(rows | columns)


def split_table(rows, duplicate_keys=(), **settings):
    result = split_cohort(Cohort(rows, {}), SplitSection(**settings), duplicate_keys)
    return result.merge(rows, on="slide_id")


def test_a_patient_stays_in_one_set():
    result = split_table(make_table(patients=90))
    assert len(result) == 300
    assert set(result["role"]) == {"train", "val", "test"}
    assert (result.groupby("patient_id")["role"].nunique() == 1).all()


def test_every_stratum_contributes_its_fraction():
    result = split_table(make_table(), stratify=["site"])
    counts = pd.crosstab([result["site"], result["label"]], result["role"])
    assert (abs(counts["test"] - 0.2 * counts.sum(axis=1)) <= 1).all()
    assert (abs(counts["val"] - 0.2 * (counts["val"] + counts["train"])) <= 1).all()


def test_the_seed_decides_the_split_and_the_order_of_rows_does_not():
    rows = make_table()

    def get_roles(rows, **settings):
        return split_table(rows, **settings).set_index("slide_id")["role"].to_dict()

    assert (
        get_roles(rows) == get_roles(rows[::-1].reset_index(drop=True)) != get_roles(rows, seed=1)
    )


@pytest.mark.parametrize(("settings", "max_moved_count"), [({}, 3), ({"folds": 5}, 10)])
def test_one_more_patient_moves_few_others(settings, max_moved_count):
    def get_test_parts(rows):
        return split_table(rows, **settings).query("role == 'test'").set_index("slide_id")["part"]

    rows = make_table(505)
    before = get_test_parts(rows[:500])
    for new_index in range(500, 505):
        after = get_test_parts(rows.loc[[*range(500), new_index]].reset_index(drop=True))
        assert (after.reindex(before.index) != before).sum() <= max_moved_count


def test_a_given_test_set_is_kept_and_only_validation_is_drawn():
    result = split_table(make_table(399, split=["train"] * 270 + ["test"] * 129))
    assert result["role"].value_counts().to_dict() == {"train": 216, "test": 129, "val": 54}
    assert ((result["role"] == "test") == (result["split"] == "test")).all()


def test_the_fold_that_validates_is_the_next_to_be_tested():
    result = split_table(make_table(patients=120), folds=5)
    members = result.groupby(["part", "role"])["slide_id"].agg(set)
    for fold in range(1, 6):
        assert members[f"fold {fold}", "val"] == members[f"fold {fold % 5 + 1}", "test"]
    assert sorted(result["slide_id"][result["role"] == "test"]) == sorted(make_table()["slide_id"])
    assert (result.groupby(["part", "patient_id"])["role"].nunique() == 1).all()


def test_each_group_is_split_by_itself():
    result = split_table(make_table(), per="site")
    assert (result["part"] == result["site"]).all()
    assert (result.groupby("part")["role"].nunique() == 3).all()


def test_slides_stay_together_through_a_chain_of_features_and_reports():
    rows, index = make_table(), pd.Series(np.arange(300))
    # In each run of three, the first two share features and the last two share a report.
    features, reports = index - (index % 3 == 1), index - (index % 3 == 2)
    result = split_table(rows, [features, reports]).sort_values("slide_id", ignore_index=True)
    assert (result.groupby(index // 3)["role"].nunique() == 1).all()


def test_calibration_patients_come_only_from_the_training_set():
    rows = make_table(patients=90)
    without, result = (
        split_cohort(Cohort(rows, {}), SplitSection(), [], calibrates)
        for calibrates in (False, True)
    )
    assert result["role"].replace("calibration", "train").equals(without["role"])
    roles = result.merge(rows).groupby("patient_id")["role"]
    assert (roles.nunique() == 1).all()
    counts = roles.first().value_counts()
    assert abs(counts["calibration"] - 0.25 * (counts["calibration"] + counts["train"])) <= 1


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (make_table(2), {}, "2 patients leave no"),
        (make_table(10, split=["train", "test"] * 5), {"folds": 3}, "Set split.given to false"),
    ],
)
def test_an_impossible_split_is_refused(rows, settings, message):
    with pytest.raises(InputError, match=message):
        split_table(rows, **settings)
