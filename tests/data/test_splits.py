import pandas as pd
import pytest

from bagshift.core.errors import InputError
from bagshift.data.loading import load_cohort

SLIDES = pd.DataFrame({"slide_id": list("abc"), "patient_id": list("pqr"), "label": [0, 1, 0]})


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (
            {"f0": ["train", "test", "test"], "f1": ["test", "val", "test"]},
            ["train", "val", "test"],
        ),
        ({"group": ["Training set", "holdout", "holdout"]}, ["train", "", ""]),
        ({"train": [True, False, False], "test": [0, 0, 1]}, ["train", "", "test"]),
        ({"isTrain": [1, 0, 0], "is_valid": [0, 1, 0]}, ["train", "val", ""]),
        ({"split": "test", "fold_0": ["train", "test", ""]}, ["train", "test", "test"]),
        ({"qc": ["valid", "valid", "blurred"], "arm": ["test", "control", "test"]}, ["", "", ""]),
        ({"qc": "valid", "valid": True, "her2_test": [1, 0, 1]}, ["", "", ""]),
        (
            {"patient_id": list("ppq"), "use": ["train", "spare", "test"]},
            ["train", "train", "test"],
        ),
    ],
)
def test_extra_columns_imply_splits(empty_files, columns, expected):
    cohort = load_cohort(empty_files(*"abc"), SLIDES.assign(**columns))
    assert cohort.split_marks().tolist() == expected
    assert cohort.subset("b").split_marks().tolist() == expected[1:2]
    assert bool(cohort.split_columns) == bool({"train", "val"} & set(expected))


def test_explicit_split_overrides_other_columns(empty_files, write_table):
    features = empty_files(*"abc")
    table = SLIDES.assign(fold_0=["train", "test", "test"], fold_1=["test", "train", "test"])
    assert load_cohort(features, table).split_columns == ("fold_0", "fold_1")
    for options in ({"split_column": "fold_0"}, {"splits": write_table("train,test\na,b\n,c\n")}):
        cohort = load_cohort(features, table, split="test", **options)
        assert (cohort.split_marks().tolist(), cohort.split_columns) == (["test", "test"], ())


@pytest.mark.parametrize(
    "text",
    [
        ",train,val,test\n0,p,,q\n1,gone,,\n",
        "case_id,split\np,train\nq,test\n",
        ",train,val,test\np,True,False,False\nq,False,False,True\n",
    ],
)
def test_split_file_can_list_patients(empty_files, write_table, text):
    table = SLIDES.assign(patient_id=list("pqq"))
    cohort = load_cohort(empty_files(*"abc"), table, splits=write_table(text))
    assert cohort.table["split"].tolist() == ["train", "test", "test"]


def test_fold_table_provides_labels_and_splits(empty_files, write_table):
    header = ",train,train_label,val,val_label,test,test_label\n"
    features, text = empty_files(1, 2, 3, 4), header + "0,1,0,3.0,1.0,4.0,0.0\n1,2,1,,,,\n"
    table = load_cohort(features, write_table(text)).table
    assert table["label"].tolist() == ["0", "1", "1", "0"]
    assert table["split"].tolist() == ["train", "train", "val", "test"]
    with pytest.raises(InputError, match="duplicate"):
        load_cohort(features, write_table(text.replace("4.0", "2.0")))


@pytest.mark.parametrize(
    ("text", "as_labels"),
    [
        (",train,val,test\n0,a,b,c\n1,,c,b\n", False),
        (",train,val,test\na,1,0,0\nb,0,1,1\nc,0,1,1\n", False),
        ("train,train_label,val,val_label,test,test_label\na,0,b,1,b,1\n,,c,0,c,0\n", True),
    ],
)
def test_test_split_equal_to_val_counts_as_validation(empty_files, write_table, text, as_labels):
    path = write_table(text)
    tables = {"labels": path} if as_labels else {"labels": SLIDES, "splits": path}
    for split in ("val", "test"):
        cohort = load_cohort(empty_files(*"abc"), split=split, **tables)
        assert (cohort.ids, cohort.split_marks().tolist()) == (["b", "c"], ["val", "val"])
