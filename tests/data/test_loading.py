import numpy as np
import pandas as pd
import pytest

from bagshift.core.errors import InputError
from bagshift.data.loading import load_cohort
from bagshift.data.tables.files import open_table

SPLIT_TABLE = "slide_id,patient_id,label,split\na,p,0,Training\nb,q,1,validation\nc,r,1,TEST\n"


def test_common_column_names_are_recognised_and_normalised(empty_files, write_table):
    table = write_table(
        "Site,Case ID,Slide ID,LABEL,Set\n"
        "x,p1,scans/TCGA-A1.01.svs,1.0,Valid\n"
        "y,,007,0,test\n"
        "z,p3,7.h5,1e+00,\n"
    )
    cohort = load_cohort(empty_files("007", "7", "TCGA-A1.01", "spare"), table)
    assert list(cohort.table.to_dict("list").items()) == [
        ("slide_id", ["007", "7", "TCGA-A1.01"]),
        ("patient_id", ["007", "p3", "p1"]),
        ("label", ["0", "1", "1"]),
        ("split", ["test", "", "val"]),
        ("Site", ["y", "z", "x"]),
    ]
    assert cohort.column("case id").tolist() == ["007", "p3", "p1"]
    for fragment in (
        "1 slide with no patient",
        "No split is given for 1",
        "1 feature file without",
    ):
        assert any(fragment in note for note in cohort.notes)
    with pytest.raises(InputError, match="Did you mean 'Site'"):
        cohort.column("Sit")


@pytest.mark.parametrize("text", ["0,label\nsets/x/a.csv,1\n", ",label\na,1\n"])
def test_id_column_is_inferred_from_file_names(empty_files, write_table, text):
    assert load_cohort(empty_files("a"), write_table(text)).ids == ["a"]


def test_dataframe_with_numeric_ids_in_its_index(empty_files):
    frame = pd.DataFrame({"slide_id": [12.0, 3.0], "label": [1, 0]}).set_index("slide_id")
    cohort = load_cohort(empty_files("12", "3"), frame)
    assert (cohort.ids, cohort.table["label"].tolist()) == (["12", "3"], ["1", "0"])


def test_columns_with_reserved_names_are_renamed(empty_files, write_table):
    table = write_table("slide_id,Label,grade,n_patches\na,x,1,5\n")
    row = load_cohort(empty_files("a"), table, label_column="GRADE").table.iloc[0]
    assert (row["label"], row["Label_in_table"], row["n_patches_in_table"]) == ("1", "x", "5")


def test_labels_are_case_insensitive(empty_files, write_table):
    table = write_table("slide_id,label\na,luad\nb,LUAD\nc,LUAD\nd,None\n")
    assert load_cohort(empty_files(*"abcd"), table).label_values() == ["LUAD", "None"]


def test_every_problem_is_reported_at_once(empty_files, write_table):
    table = write_table(
        "slide_id,patient_id,label,split\n"
        "a,p,x,train\na.svs,p,x,test\nb,q,NA,train\nc,q,z,test\n7,r,y,test\nd,R,y,later\n"
    )
    with pytest.raises(InputError) as error:
        load_cohort(empty_files("a", "b", "c", "d", "007"), table, classes=["x", "y"])
    for fragment in (
        "6 problems",
        "'a' is a duplicate, on lines 2, 3, and in the splits",
        "label 'z'",
        "patient 'q' is in train",
        "Did you mean '007'",
        "'later' is not a split",
        "'r', 'R' may be one person",
    ):
        assert fragment in str(error.value)


def test_selected_split_needs_only_its_files(empty_files, write_table):
    assert load_cohort(empty_files("b"), write_table(SPLIT_TABLE), split="Valid").ids == ["b"]


def test_leakage_outside_the_selected_split_is_detected(empty_files, write_table):
    with pytest.raises(InputError, match="patient 'p'"):
        load_cohort(empty_files("c"), write_table(SPLIT_TABLE.replace("q", "p")), split="test")


def test_missing_files_are_skipped_only_on_request(empty_files, write_table):
    features, table = empty_files("a", "b"), write_table(SPLIT_TABLE)
    with pytest.raises(InputError, match=r"'c' has no file.*skip_missing"):
        load_cohort(features, table)
    cohort = load_cohort(features, table, skip_missing=True)
    assert cohort.ids == ["a", "b"]
    assert cohort.notes == ("Skipped 1 slide without a feature file: 'c'.",)
    with pytest.raises(InputError, match="no file"):
        load_cohort(features, table, skip_missing=True, split="test")


def test_skip_missing_also_skips_empty_bags(write_h5):
    write_h5("features/a.h5", features=np.ones((2, 4)))
    directory = write_h5("features/b.h5", features=np.ones((0, 4))).parent
    cohort = load_cohort(directory, skip_missing=True)
    assert cohort.ids == ["a"]
    assert "Skipped 1 slide with an empty bag: 'b'." in cohort.notes


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("slide_id,x,y\na,0,1\n", {}, "'x', 'y'.*label_column"),
        ("slide,file,label\na,a.svs,1\n", {}, "'slide', 'file'.*id_column"),
        ("slide_id,grade\na,1\n", {"label_column": "grad"}, "Did you mean 'grade'"),
        ("slide_id,y,f0,f1\na,1,train,test\n", {"split": "test"}, "Candidates: 'f0', 'f1'"),
        ("slide_id,label,split\na,1,train\n", {"split": "test"}, "no slide in 'test'"),
        ("slide_id,label\na,1\n", {"annotations": "nowhere"}, "annotations="),
        ("slide_id,label\na,1\n", {"step": -1}, "step="),
    ],
)
def test_ambiguous_or_invalid_options_raise_input_error(
    empty_files, write_table, text, options, message
):
    with pytest.raises(InputError, match=message):
        load_cohort(empty_files("a"), write_table(text), **options)


def test_cohorts_without_labels(empty_files, write_table):
    features = empty_files("b", "a")
    assert load_cohort(features).table.to_dict("list") == {
        "slide_id": ["a", "b"],
        "patient_id": ["a", "b"],
    }
    table = write_table("case_id,hospital\na,x\n")
    columns = load_cohort(features, table, labelled=False).table.columns
    assert list(columns) == ["slide_id", "patient_id", "hospital"]


def test_stamp_tables_are_joined_by_patient(empty_files, write_table):
    patients = write_table("PATIENT,isMSI\np,yes\nq,no\nr,no\n")
    slides = write_table("PATIENT,FILENAME\nq,c.h5\np,a.h5\np,b.h5\ns,d.h5\n", "slides.csv")
    features = empty_files(*"abcd")
    cohort = load_cohort(features, patients, slide_table=slides)
    assert "Left out 1 patient without a slide: 'r'." in cohort.notes
    assert cohort.table.to_numpy().tolist() == [
        ["a", "p", "yes"],
        ["b", "p", "yes"],
        ["c", "q", "no"],
    ]


@pytest.mark.parametrize(
    "text",
    [
        ",train,val,test\n0,10,12.0,13.0\n1,11,,\n",
        (
            ",train,val,test\n10,True,False,False\n11,TRUE,FALSE,FALSE\n12,0,1,0\n13,False,False,True\n"
        ),
        "part,slide_id,role\n,10,train\n,11,train\n,12,val\n,13,test\n",
        "Split;Slide\nTesting;13.svs\ntrain;10\ntrain;11\nvalidation;12\n",
    ],
)
def test_split_files(empty_files, write_table, text):
    cohort = load_cohort(empty_files(10, 11, 12, 13), splits=write_table(text))
    assert cohort.table["split"].tolist() == ["train", "train", "val", "test"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (",train,val,test\n0,a,b,a\n", "'a' is in both train and test"),
        (",train,val,test\n0,a,b,c\n", "lacks: 'c'"),
        (",train,val,test\ntumour,12,3,4\n", "counts the slides"),
        ("part,slide_id,role\nfold 1,a,test\nfold 2,a,val\n", "'a' is in both test and val"),
        ("slide_id,fold_0,fold_1\na,test,train\nb,train,test\n", "not a split file"),
        ("slide_id,split\na,0\nb,1\n", "not '0', '1'"),
    ],
)
def test_invalid_split_files_are_rejected(empty_files, write_table, text, message):
    with pytest.raises(InputError, match=message):
        load_cohort(empty_files("a", "b"), splits=write_table(text))


@pytest.mark.parametrize(
    ("name", "options", "slides", "patients"),
    [
        ("panda_train.csv", {}, 10_616, 10_616),
        ("cptac_nsclc.csv", {"label_column": "OncoTreeCode"}, 1_091, 422),
        ("pathobench/k=all.tsv", {"split_column": "fold_0"}, 245, 103),
    ],
)
def test_public_label_tables(public_data, empty_files, name, options, slides, patients):
    path = public_data / "tables" / name
    table = pd.read_csv(path, sep="\t" if name.endswith("tsv") else ",")
    ids = table["image_id" if "image_id" in table else "slide_id"]
    cohort = load_cohort(empty_files(*ids), path, **options)
    assert (len(cohort), cohort.table["patient_id"].nunique()) == (slides, patients)
    assert cohort.origins["label"] in ("isup_grade", "OncoTreeCode", "BAP1_mutation")


def test_public_camelyon_tables(public_data, empty_files):
    tables = public_data / "tables"
    features = empty_files(*open_table(tables / "clam_dataset.csv").cells["slide_id"])
    reference = load_cohort(features, tables / "camelyon16_reference.csv")
    stages = reference.column("stage").value_counts().to_dict()
    assert stages == {"None": 80, "Macro": 22, "Micro": 27}
    for name in ("clam_splits_0.csv", "clam_splits_0_bool.csv"):
        cohort = load_cohort(features, tables / "clam_dataset.csv", splits=tables / name)
        counts = cohort.table["split"].value_counts().to_dict()
        assert counts == {"train": 216, "val": 54, "test": 129}
    for name, message in (
        ("clam_splits_0.csv", "splits="),
        ("clam_splits_0_descriptor.csv", "counts the slides"),
        ("pathobench/config.yaml", "not a table"),
    ):
        with pytest.raises(InputError, match=message):
            load_cohort(features, tables / name)
