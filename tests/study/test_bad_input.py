"""Invalid input is reported before training, and leaves the earlier outputs intact."""

import shutil

import h5py
import numpy as np
import pytest
from study import studies
from study.studies import edit_params, read_files, run_stages

from bagshift import InputError
from bagshift.core.atomic_io import read_json
from bagshift.core.output_directory import OutputDirectory
from bagshift.study import layout

EXTERNAL_SOURCE = {"features": "data/other/features", "labels": "data/other/labels.csv"}
UNION = "union(window(8), 2)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": {"epoch": 3}}, "unknown parameter 'train.epoch'. Did you mean 'epochs'"),
        ({"train": {"probes": ["dsmill"]}}, "Did you mean 'dsmil'"),
        ({"train": {"sweep": {"learnig_rate": [1]}}}, "Did you mean 'learning_rate'"),
        ({"train": {"sweep": {"alpha": [1]}}}, "train.alphas"),
        ({"train": {"sweep": {"hidden": [8, 0]}}}, "hidden is 0"),
        ({"train": {"objectives": ["worst"], "sweep": {"batch_size": [2, 8]}}}, "at least 8"),
        ({"train": {"objectives": ["matchd"]}}, "Did you mean 'matched'"),
        ({"train": {"objectives": ["worst"], "batch_size": 2}}, "at least 8"),
        ({"train": {"objectives": ["matched-keep"]}}, "hold out some"),
        (
            {"train": {"objectives": ["matched-window"], "policies": ["window(8)", UNION]}},
            "but not all",
        ),
        ({"evaluate": {"selectors": ["windw(8)"]}}, "window"),
        ({"evaluate": {"selectors": ["evidence(positive)"]}}, "need data.evidence"),
        ({"evaluate": {"selectors": ["regions(rois)"]}}, "rois, which does not exist"),
        ({"evaluate": {"max_drop": {"window(8)": 5}}}, "not a fraction"),
        ({"evaluate": {"in_full": ["worst"]}}, "worst is not trained"),
        ({"evaluate": {"cap_check": True}}, "needs views.cap"),
        ({"views": {"cap": 8, "policies": None}}, "must be below views.cap"),
        ({"data": {"labels": "label.csv"}}, "data.labels is label.csv, which does not exist"),
        ({"data": {"annotations": "lesions"}}, "data.annotations is lesions"),
        ({"data": {"external": {"b": EXTERNAL_SOURCE}}}, "data.external.b.features"),
        ({"data": {"external": {"test": EXTERNAL_SOURCE}}}, "study's own test set"),
        ({"data": {"features": "work/prepared/simulated/features"}}, "need prepare.simulation"),
        ({"prepare": {"slides": "data", "extract": {"encoder": "e"}}}, "Set data.features"),
    ],
)
def test_check_rejects_an_invalid_parameter(study, changes, message):
    edit_params(study, **changes)
    with pytest.raises(InputError, match=message):
        run_stages(study, "check")


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"evaluate": {"by": ["sight"]}},
        {"evaluate": {"stage": "sight"}},
        {"train": {"cvar": {"environment": "sight"}}},
    ],
)
def test_a_mistyped_column_is_found_without_ingesting_again(study, changes):
    before = read_json(study / layout.INPUTS)
    edit_params(study, **changes)
    with pytest.raises(InputError, match=r"no column 'sight'\. Did you mean 'site'"):
        run_stages(study, "split", first="split")
    after = read_json(study / layout.INPUTS)
    assert [name for name in before if before[name] != after[name]] == ["splitting"]


def delete_feature_file(directory):
    (directory / "data/features/s05.h5").unlink()


def insert_nan(directory):
    with h5py.File(directory / "data/features/s05.h5", "r+") as file:
        file["features"][3, 1] = np.nan


def duplicate_slide_id(directory):
    with studies.edit_labels(directory) as table:
        table.loc[6, "slide_id"] = "s05"


def put_patient_in_two_splits(directory):
    with studies.edit_labels(directory) as table:
        table.loc[63, "patient_id"] = "patient s05"


def give_patient_two_labels(directory):
    edit_params(directory, evaluate={"level": "patient"})
    with studies.edit_labels(directory) as table:
        table.loc[6, "patient_id"] = "patient s05"


def put_training_patient_in_external_cohort(directory):
    edit_params(directory, data={"external": {"other": EXTERNAL_SOURCE}})
    studies.write_cohort(directory / "data/other", "x", ["test"] * 6)
    labels = directory / EXTERNAL_SOURCE["labels"]
    labels.write_text(labels.read_text().replace("patient x05", "patient s05"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "corrupt",
    [
        delete_feature_file,
        insert_nan,
        duplicate_slide_id,
        put_patient_in_two_splits,
        give_patient_two_labels,
        put_training_patient_in_external_cohort,
    ],
)
def test_invalid_data_is_named_and_leaves_the_store_intact(study, finished, corrupt):
    corrupt(study)
    with pytest.raises(InputError, match="s05"):
        run_stages(study, "ingest")
    assert read_files(study / layout.STORE) == read_files(finished / layout.STORE)


def test_a_renamed_copy_of_a_training_slide_cannot_be_tested_on(study):
    features = study / "data/features"
    (features / "s63.h5").write_bytes((features / "s05.h5").read_bytes())
    with pytest.raises(InputError, match="'s05', 's63'"):
        run_stages(study, "split")


@pytest.mark.slow
@pytest.mark.parametrize(("original", "allow_seen"), [("s05", True), ("s30", False), ("s63", True)])
def test_an_external_cohort_cannot_hold_a_renamed_copy(study, original, allow_seen):
    edit_params(
        study, data={"external": {"other": EXTERNAL_SOURCE}}, evaluate={"allow_seen": allow_seen}
    )
    studies.write_cohort(study / "data/other", "x", ["test"] * 2)
    shutil.copy(study / f"data/features/{original}.h5", study / "data/other/features/x01.h5")
    with pytest.raises(InputError, match="features of 'x01' are in the main cohort"):
        run_stages(study, "split")


@pytest.mark.slow
def test_no_split_is_drawn_until_the_patients_are_known(study):
    with studies.edit_labels(study) as table:
        table["who"] = table.pop("patient_id")
    run_stages(study, "split")
    edit_params(study, split={"given": False})
    with pytest.raises(InputError, match=r"data\.patient_column.*'who'"):
        run_stages(study, "split", first="split")
    for column in ("who", "slide_id"):
        edit_params(study, data={"patient_column": column})
        run_stages(study, "split")


def test_a_databricks_registry_is_refused_before_any_work(study, monkeypatch):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", "databricks-uc")
    with pytest.raises(InputError, match=r"Databricks.*not supported"):
        run_stages(study, "check")


@pytest.mark.slow
def test_a_second_stage_is_refused_while_one_runs(study):
    with OutputDirectory(study / layout.WORK, "study").lock():
        output = studies.run_program(study, "bagshift", "stage", "check", status=2)
    assert output.startswith("Error: Another BagShift command is writing to work")
