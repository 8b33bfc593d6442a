import unicodedata

import numpy as np
import pandas as pd
import pytest

from bagshift.core.errors import InputError
from bagshift.data.bag import Bag
from bagshift.data.cohort import Cohort
from bagshift.data.loading import load_cohort
from bagshift.data.tables.extra_columns import read_columns

UUID = ".0A1B2C3D-0000-4000-8000-00000000000"
DX1, DX2, OTHER_SLIDE = (
    "TCGA-A1-0001-01Z-00-DX1",
    "TCGA-A1-0001-01Z-00-DX2",
    "TCGA-B2-0002-01Z-00-DX1",
)


def get_patient_ids(cohort):
    return cohort.table["patient_id"].tolist()


@pytest.mark.parametrize("name", ["bcr_patient_barcode", "PID", "Patient No.", "pt_id", "Case #"])
def test_patient_columns_are_recognised(empty_files, name):
    table = pd.DataFrame({"slide_id": list("abc"), name: list("ppq"), "label": 0})
    cohort = load_cohort(empty_files(*"abc"), table)
    assert (get_patient_ids(cohort), cohort.patients_known) == (["p", "p", "q"], True)


def test_unknown_patients_are_reported(empty_files):
    features = empty_files(*"abc")
    table = pd.DataFrame({"slide_id": list("abc"), "label": 0, "size": 1.5, "kept_by_id": "x"})
    cohort = load_cohort(features, table)
    assert (cohort.patients_known, cohort.patient_candidates) == (False, ("kept_by_id",))
    assert "'kept_by_id'" in cohort.notes[0]
    assert load_cohort(features, table, patient_column="slide_id").patients_known
    assert load_cohort(features, patient_column="slide_id").patients_known
    partial_cohort = load_cohort(features, table.assign(patient=["p", "[Not Available]", "q"]))
    assert (partial_cohort.patients_known, partial_cohort.subset("ac").patients_known) == (
        False,
        True,
    )
    bags = [Bag(name, np.ones((1, 2))) for name in "ab"]
    assert not Cohort.of(bags).patients_known
    assert Cohort.of(bags, patients="ab").patients_known


def test_patient_ids_are_parsed_from_barcodes(empty_files):
    ids = ["01BR001-0a1b2c", "C3L-01302-23", DX1 + UUID + "1", DX2]
    expected = ["01BR001", "C3L-01302", "TCGA-A1-0001", "TCGA-A1-0001"]
    features = empty_files(*ids)
    barcode_table = pd.DataFrame({"case_id": ids, "slide_id": ids, "label": 0})
    for cohort in (load_cohort(features), load_cohort(features, barcode_table)):
        assert (get_patient_ids(cohort), cohort.patients_known) == (expected, True)
    with pytest.raises(InputError, match="one patient, but its slides are assigned to 'r', 's'"):
        load_cohort(features, barcode_table.assign(case_id=list("pqrs")))


@pytest.mark.parametrize(
    "spellings",
    [
        ("007", "7"),
        ("P-007", "p7"),
        ("P 7", "P\xa07"),
        ("P7", "P7\u200b"),
        ("é", unicodedata.normalize("NFD", "é")),
    ],
)
def test_conflicting_patient_spellings_are_rejected(empty_files, spellings):
    table = pd.DataFrame({"slide_id": ["a", "b"], "patient": spellings, "label": 0})
    with pytest.raises(InputError, match="may be one person") as error:
        load_cohort(empty_files("a", "b"), table)
    assert all(repr(name) in str(error.value) for name in spellings)


def test_separator_between_digits_distinguishes_patients(empty_files):
    table = pd.DataFrame({"slide_id": ["a", "b"], "patient": ["1-23", "12-3"], "label": 0})
    assert get_patient_ids(load_cohort(empty_files("a", "b"), table)) == ["1-23", "12-3"]


def test_patient_table_matches_slides_by_barcode(empty_files, write_table):
    features = empty_files(DX1 + UUID + "1", DX2 + UUID + "2", OTHER_SLIDE + UUID + "3")
    text = (
        "case_id\tcase_submitter_id\tvital_status\ttreatment\n"
        "u1\tTCGA-A1-0001\tDead\tSurgery\nu1\tTCGA-A1-0001\tdead\tRadiation\n"
        "u2\tTCGA-B2-0002\t'--\t'--\nu2\tTCGA-B2-0002\tAlive\tSurgery\n"
        "u3\tTCGA-C3-0003\tDead\t'--\nu3\tTCGA-C3-0003\tAlive\t'--\n"
    )
    cohort = load_cohort(features, write_table(text), classes="Alive,Dead")
    assert cohort.table[["patient_id", "label", "treatment"]].to_numpy().tolist() == [
        *[["TCGA-A1-0001", "Dead", "Radiation; Surgery"]] * 2,
        ["TCGA-B2-0002", "Alive", "Surgery"],
    ]
    assert "Left out 1 patient without a slide: 'TCGA-C3-0003'." in cohort.notes
    with pytest.raises(InputError, match=r"disagree in 'vital_status' \(Alive; Dead\)"):
        load_cohort(features, write_table(text.replace("dead", "Alive")), classes="Alive,Dead")


def test_treatment_rows_merge_and_identical_rows_are_rejected(empty_files, write_table):
    text = "patient,slide,label,drug\np,a,0,x\np,a,0,y\n"
    assert load_cohort(empty_files("a"), write_table(text)).column("drug").tolist() == ["x; y"]
    with pytest.raises(InputError, match="duplicate"):
        load_cohort(empty_files("a"), write_table(text.replace("0,y", "0,x")))


def test_camelyon17_patient_column_holds_slide_ids(empty_files, write_table):
    ids = ["patient_004_node_0", "patient_004_node_1"]
    text = f"patient,stage\npatient_004.zip,pN1\n{ids[0]}.tif,negative\n{ids[1]}.tif,macro\n"
    assert get_patient_ids(load_cohort(empty_files(*ids), write_table(text))) == ["patient_004"] * 2


def test_barcode_prefix_matches_only_complete_fields(empty_files, write_table):
    normal_slide_id = "TCGA-A1-0001-11A-01-TS1"
    features = empty_files(DX1 + UUID + "1", DX1 + "0" + UUID + "2", normal_slide_id)
    assert load_cohort(features, write_table(f"slide,label\n{DX1},0\n")).ids == [DX1 + UUID + "1"]
    assert load_cohort(features, write_table("SAMPLE_ID,label\nTCGA-A1-0001-11,0\n")).ids == [
        normal_slide_id
    ]
    with pytest.raises(InputError, match="could be any of"):
        load_cohort(empty_files(DX1 + UUID + "3"), write_table(f"slide,label\n{DX1},0\n"))


def test_sample_without_slide_is_checked_for_leakage(empty_files, write_table):
    text = "sample_id,label,split\nTCGA-A1-0001-01,0,test\nTCGA-A1-0001-06,1,test\n"
    assert load_cohort(empty_files(DX1), write_table(text)).ids == [DX1]
    with pytest.raises(InputError, match=r"'TCGA-A1-0001' is in test .* and train"):
        load_cohort(empty_files(DX1), write_table(text.replace("1,test", "1,train")))


def test_slide_barcode_column_outranks_patient_column(empty_files, write_table):
    table = write_table(f"patient,scan_used,label\nTCGA-A1-0001,{DX2}.svs,0\n")
    assert load_cohort(empty_files(DX1, DX2), table).ids == [DX2]


def test_slide_ids_match_across_unicode_forms(empty_files, write_table):
    name = unicodedata.normalize("NFD", "Genève")
    assert load_cohort(empty_files(name), write_table("slide,label\nGenève.svs,0\n")).ids == [name]


def test_slide_table_with_conflicting_patient_spelling_is_rejected(empty_files, write_table):
    slides = write_table("PATIENT,FILENAME\n007,a\n8,b\n", "slides.csv")
    with pytest.raises(InputError, match=r"'7'.*may be '007'"):
        load_cohort(empty_files(*"ab"), write_table("PATIENT,y\n7,0\n8,1\n"), slide_table=slides)


def test_skip_several_labels_drops_conflicting_cases(empty_files, write_table):
    features, table = empty_files(*"ab"), write_table("case_id,label\na,x\na,X\nb,x\nb,y\n")
    assert load_cohort(features, table, skip_several_labels=True).ids == ["a"]
    with pytest.raises(InputError, match="disagree"):
        load_cohort(features, table)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("slide,Site\n2.svs,x\n1,y\n9,z\n", ["y", "x", ""]),
        ("patient,site\n02,x\n1,y\n1,y\n", ["x", "x", "y"]),
    ],
)
def test_extra_columns_join_by_slide_or_patient(write_table, text, expected):
    slides = pd.DataFrame({"slide_id": list("123"), "patient_id": list("221")}, index=[7, 5, 6])
    actual = read_columns(write_table(text), slides, ["site"])
    assert actual["site"].to_dict() == dict(zip(slides.index, expected, strict=True))
    with pytest.raises(InputError, match="none of the audited"):
        read_columns(write_table("slide,site\nq,x\n"), slides, ["site"])
