import numpy as np
import pandas as pd
import pytest

from bagshift.core.errors import InputError
from bagshift.data.bag import Bag
from bagshift.data.cohort import Cohort
from bagshift.data.loading import load_cohort


@pytest.fixture
def load_columns(empty_files):
    def load_with_ids(columns, **options):
        table = pd.DataFrame(columns)
        ids = [f"s{row:02}" for row in table.index]
        return load_cohort(empty_files(*ids), table.assign(slide_id=ids, patient=ids), **options)

    return load_with_ids


def test_missing_labels_are_dropped_and_counted(load_columns):
    missing_values = ["", "'--", "[Not Available]", "NA", "not_reported", "#N/A", "Unknown"]
    cohort = load_columns({"label": ["x", "None", *missing_values]})
    assert cohort.label_values() == ["None", "x"]
    assert cohort.notes[0].startswith("Left out 7 slides without a label")
    assert len(load_columns({"label": ["x", *missing_values]}, classes=["x", "unknown"])) == 2
    with pytest.raises(InputError, match="only 7 slides without a label"):
        load_columns({"label": missing_values})


def test_unknown_labels_require_skip_other_classes(load_columns):
    table = {"label": ["a, b", "c", "cc"], "predicted": ["a, b", "c", "c"]}
    with pytest.raises(InputError, match=r"label 'cc'.*skip_other_classes"):
        load_columns(table, classes='"a, b", c')
    cohort = load_columns(table, classes='"a, b", c', skip_other_classes=True)
    assert cohort.table["label"].tolist() == ["a, b", "c"]


def test_classes_select_label_column(load_columns):
    table = {"grade": [0, 1, 2], "code": ["LUAD", "LUSC", ""], "sex": list("mfm")}
    assert load_columns(table, classes="LUAD,LUSC").origins["label"] == "code"
    with pytest.raises(InputError, match="'code', 'second'"):
        load_columns(table | {"second": ["LUSC", "LUAD", ""]}, classes="LUAD,LUSC")


@pytest.mark.parametrize(
    "values", [[0.5, -1.25, 3], ["0,5", "−1,25", "3"], ["5e-1", "-1.25", "+3"]]
)
def test_regression_labels_are_parsed_as_floats(load_columns, values):
    labels = load_columns({"score": [*values, "NA"]}, task="regression").table["label"]
    assert (labels.tolist(), labels.dtype) == ([0.5, -1.25, 3], np.float64)


@pytest.mark.parametrize(
    "values", [["1,234.5", "2,000"], ["1.234,5", "2.000"], ["1\xa0234,5", "2000"]]
)
def test_unambiguous_thousands_separators_are_parsed(load_columns, values):
    assert load_columns({"label": values}, task="regression").table["label"].tolist() == [
        1234.5,
        2000,
    ]


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([0.5, 1.5], {}, "task='regression'"),
        (list(range(0, 90, 3)), {}, "task='regression'"),
        (["1,234", "7"], {"task": "regression"}, "decimals or thousands"),
        (["1,5", "2.5"], {"task": "regression"}, "'1,5' where a number is needed"),
        (["<5", "inf"], {"task": "regression"}, "(?s)'<5'.*'inf'"),
        ([1, 2], {"task": "regresion"}, "Did you mean 'regression'"),
        ([1, 2], {"task": "regression", "classes": "1,2"}, "no classes"),
        ([1, 2], {"task": "survival", "time_column": "label"}, "either event_column"),
    ],
)
def test_ambiguous_or_invalid_targets_are_rejected(load_columns, values, options, message):
    with pytest.raises(InputError, match=message):
        load_columns({"label": values}, **options)


@pytest.mark.parametrize(
    ("keyword", "name", "values"),
    [
        ("event_column", "os_event", [1.0, 0.0]),
        ("event_column", "OS_STATUS", ["1:DECEASED", "0:LIVING"]),
        ("event_column", "DSS_STATUS", ["1:DEAD WITH TUMOR", "0:ALIVE OR DEAD TUMOR FREE"]),
        ("event_column", "PFS_STATUS", ["1:PROGRESSION", "0:CENSORED"]),
        ("event_column", "vital_status", ["Dead", "alive"]),
        ("event_column", "uncensored", ["yes", "No"]),
        ("censored_column", "censorship_dss", [0, 1]),
        ("censored_column", "c", [False, True]),
        ("censored_column", "c", ["event", "censored"]),
    ],
)
def test_survival_flags_follow_event_or_censored_parameter(load_columns, keyword, name, values):
    columns = {"months": [3.5, 0, None], name: [*values, values[0]]}
    table = load_columns(columns, task="survival", time_column="months", **{keyword: name}).table
    assert "label" not in table
    assert table["survival_time"].tolist() == [3.5, 0]
    assert (table["survival_event"].tolist(), table["survival_event"].dtype) == (
        [True, False],
        bool,
    )


@pytest.mark.parametrize(
    ("keyword", "name", "values", "message"),
    [
        ("event_column", "censorship", [0, 1], "name says the opposite"),
        ("event_column", "isAlive", [0, 1], "name says the opposite"),
        ("censored_column", "os_event", [0, 1], "name says the opposite"),
        ("censored_column", "c", ["1:DECEASED", "0:LIVING"], "holds '1:DECEASED'"),
        ("censored_column", "c", ["dead", "alive"], "holds 'dead'"),
        ("event_column", "e", ["0:DECEASED", "1:LIVING"], "holds '0:DECEASED'"),
        ("event_column", "e", [1, 2], "'2' in 'e' says neither"),
    ],
)
def test_contradictory_survival_flags_are_rejected(load_columns, keyword, name, values, message):
    with pytest.raises(InputError, match=message):
        load_columns(
            {"t": [1, 2], name: values}, task="survival", time_column="t", **{keyword: name}
        )


def test_negative_survival_time_is_rejected_or_skipped(load_columns):
    options = {"task": "survival", "time_column": "t", "event_column": "e"}
    with pytest.raises(InputError, match="'s00' is negative"):
        load_columns({"t": [-1, 2], "e": 1}, **options)
    assert load_columns({"t": [-1, 2], "e": 1}, skip_missing=True, **options).ids == ["s01"]


def test_in_memory_cohort_parses_targets():
    bags = [Bag(name, np.ones((1, 2))) for name in "ba"]
    survival = Cohort.of(bags, task="survival", times=np.array([1.5, 2]), events=[True, False])
    assert survival.table.iloc[0].tolist() == ["a", "a", 2.0, False]
    values = Cohort.of(bags, {"a": 1 / 3, "b": 2}, task="regression").table["label"]
    assert values.tolist() == [1 / 3, 2]
    assert Cohort.of(bags, task="embedding").task_name == "embedding"
    assert Cohort.of(bags, [0, 2], task="ordinal").ordinal


@pytest.mark.parametrize(
    ("column", "options"),
    [
        ("histology", {"classes": "ductal,lobular"}),
        ("er_status", {"classes": "negative,positive"}),
        ("cancer_percent", {"task": "regression", "label_column": "cancer_percent"}),
        ("os_months", {"task": "survival", "time_column": "os_months", "event_column": "os_event"}),
    ],
)
def test_public_clinical_table_with_missing_values(public_data, column, options):
    directory = public_data / "tcga_brca_maps"
    expected = pd.read_csv(directory / "labels.csv").dropna(subset=column).sort_values("slide_id")
    cohort = load_cohort(directory / "features", directory / "labels.csv", **options)
    assert cohort.column(column).tolist() == expected[column].tolist()
    assert cohort.patients_known
