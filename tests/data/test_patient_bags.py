import numpy as np
import pandas as pd
import pytest

from bagshift.core.errors import InputError
from bagshift.data.header_scan import scan_headers
from bagshift.data.loading import load_cohort
from bagshift.data.store import open_store, write_store

TABLE = pd.DataFrame(
    {
        "slide_id": list("abc"),
        "patient": list("qpq"),
        "label": [1.5, 2.5, 1.5],
        "stain": list("xxy"),
        "use": ["train", "test", "spare"],
    }
)


@pytest.fixture
def load_regression_cohort(write_h5):
    for size, slide_id in enumerate("abc", start=1):
        directory = write_h5(f"features/{slide_id}.h5", features=np.full((size, 2), size)).parent
    return lambda table=TABLE, **options: load_cohort(
        directory, table, task="regression", **options
    )


def test_patient_bag_concatenates_slides(load_regression_cohort, write_table):
    cohort = load_regression_cohort(
        bag="patient", evidence=write_table("slide_id,row,evidence\nc,1,1\na,0,0\n")
    )
    assert cohort.table[["slide_id", "label", "stain"]].to_numpy().tolist() == [
        ["p", 2.5, "x"],
        ["q", 1.5, "x; y"],
    ]
    assert cohort.split_marks().tolist() == ["test", "train"]
    assert scan_headers(cohort)["n_patches"].tolist() == [2, 4]
    subset = cohort.subset(["q"])
    assert subset.members("q") == subset.by_slide().ids == ["a", "c"]
    assert subset["q"].features[:, 0].tolist() == [1, 3, 3, 3]
    assert subset["q"].evidence.tolist() == [0, -1, 1, -1]


def test_patient_bags_require_patient_ids_and_consistent_labels(load_regression_cohort):
    with pytest.raises(InputError, match=r"'q' differ in 'label' \(1.5; 3.0\)"):
        load_regression_cohort(TABLE.assign(label=[1.5, 2, 3]), bag="patient")
    with pytest.raises(InputError, match=r"form one bag, and the patients of .* are unknown"):
        load_regression_cohort(TABLE.drop(columns="patient"), bag="patient")


def test_patient_bags_round_trip_through_store(load_regression_cohort, tmp_path):
    write_store(tmp_path / "slides", load_regression_cohort())
    write_store(tmp_path / "patients", load_regression_cohort(bag="patient"))
    patient_cohort = open_store(tmp_path / "slides").by_patient()
    assert patient_cohort.table["n_patches"].tolist() == [2, 4]
    assert patient_cohort.table["fingerprint"][0] == patient_cohort["p"].fingerprint
    for reloaded in (open_store(tmp_path / "patients"), load_cohort(tmp_path / "patients")):
        assert reloaded.table.equals(patient_cohort.table)
        assert (reloaded.task_name, reloaded.split_marks().tolist()) == (
            "regression",
            ["test", "train"],
        )
        assert reloaded["q"].part_ids == ("a", "c")
