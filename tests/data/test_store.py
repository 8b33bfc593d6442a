import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from bagshift.core.errors import InputError
from bagshift.core.output_directory import OutputDirectory
from bagshift.data.bag import Bag
from bagshift.data.cohort import Cohort
from bagshift.data.features.files import read_bag
from bagshift.data.loading import load_cohort
from bagshift.data.store import open_store, write_bag, write_store
from bagshift.parallel import Compute

COORDS = [[0, 0], [0, 256]]
KILL_DURING_SWAP_SCRIPT = """
import os, pathlib, signal, sys
from bagshift.data.store import open_store, write_store
rename = pathlib.Path.rename
pathlib.Path.rename = lambda a, b: (rename(a, b), os.kill(os.getpid(), signal.SIGKILL))
write_store(sys.argv[1], open_store(sys.argv[1]).subset(["a"]))
"""


def read_files(directory):
    return {
        path.relative_to(directory): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }


@pytest.fixture
def cohort(write_h5, write_table, tmp_path):
    for value, slide in enumerate("abc", start=1):
        write_h5(f"in/features/{slide}.h5", features=np.full((2, 3), value), coords=COORDS)
    (tmp_path / "in/thumbnails").mkdir()
    (tmp_path / "in/thumbnails/a.jpg").write_bytes(b"thumbnail")
    table = write_table("slide_id,grade,split\na,x,train\nb,y,test\nc,x,test\n")
    return load_cohort(tmp_path / "in", table, classes=["y", "x"], ordinal=True)


@pytest.fixture
def store(cohort, tmp_path):
    write_store(tmp_path / "out/store", cohort)
    return tmp_path / "out/store"


def test_write_bag_keeps_everything_except_evidence(tmp_path):
    fields = {"step": 128, "footprint": 256, "unit": "um", "mpp": 0.5, "names": ("é.jpg", "b")}
    fields |= {"simulated": True, "extent": (900, 700), "resampled": True}
    bag = Bag("a", np.eye(2), COORDS, evidence=[1, 0], **fields)
    write_bag(tmp_path / "a.h5", bag)
    reopened = read_bag(tmp_path / "a.h5")
    assert {name: getattr(reopened, name) for name in fields} == fields
    assert (reopened.fingerprint, reopened.evidence) == (bag.fingerprint, None)


def test_inferred_step_is_not_written_as_stored(tmp_path):
    bag = Bag("a", np.eye(2), COORDS)
    assert bag.step == 256
    write_bag(tmp_path / "a.h5", bag)
    assert read_bag(tmp_path / "a.h5").step_inferred


def test_store_is_relocatable(store, cohort, tmp_path):
    moved = open_store(store.rename(tmp_path / "moved"))
    assert moved.table[cohort.table.columns].equals(cohort.table)
    assert moved.table["fingerprint"].tolist() == [bag.fingerprint for bag in cohort]
    assert (moved.classes, moved.ordinal, moved.notes) == (("y", "x"), True, cohort.notes)
    assert moved.column("grade").tolist() == ["x", "y", "x"]
    assert moved["a"].thumbnail == tmp_path / "moved/thumbnails/a.jpg"
    assert not any(
        str(tmp_path).encode() in data for data in read_files(tmp_path / "moved").values()
    )


def test_load_cohort_accepts_a_store(store):
    test = load_cohort(store, split="test")
    assert (test.classes, test.table["label"].tolist()) == (("y", "x"), ["y", "x"])
    assert test["c"].features[0, 0] == 3


@pytest.mark.slow
def test_serial_and_parallel_stores_have_the_same_bytes(store, cohort, tmp_path):
    write_store(tmp_path / "again", cohort, Compute(workers=2))
    assert read_files(tmp_path / "again") == read_files(store)


def test_slides_removed_from_the_cohort_are_deleted(store, cohort):
    write_store(store, cohort.subset(["b"]))
    assert {path.name for path in read_files(store.parent)} == {
        "b.h5",
        "slides.parquet",
        "store.json",
    }


def test_invalid_slides_are_all_reported_and_the_previous_store_stays(store, cohort, write_h5):
    before = read_files(store.parent)
    write_h5("in/features/a.h5", features=np.full((2, 3), np.nan))
    write_h5("in/features/c.h5", features=np.ones((2, 4)))
    with pytest.raises(InputError, match=r"(?s)a\.h5.*NaN.*dimension is 4 in 'c'"):
        write_store(store, cohort)
    assert read_files(store.parent) == before


def test_full_disk_leaves_the_previous_store(store, cohort, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    before = read_files(store.parent)
    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        write_store(store, cohort)
    assert read_files(store.parent) == before


def test_interrupted_swap_is_undone_even_by_a_failing_rerun(store):
    before = read_files(store.parent)
    killed = subprocess.run([sys.executable, "-c", KILL_DURING_SWAP_SCRIPT, store], check=False)
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(InputError, match="not a complete store"):
        open_store(store)
    with pytest.raises(InputError, match="file's name"):
        write_store(store, Cohort.of([Bag("x/y", [[1]])]))
    assert read_files(store.parent) == before


def test_second_writer_is_refused(store, cohort):
    with (
        OutputDirectory(store.with_name(".store.building"), "store").lock(),
        ThreadPoolExecutor() as pool,
    ):
        error = pool.submit(write_store, store, cohort).exception()
    assert "Another BagShift command" in str(error)


def test_user_directory_is_never_replaced(cohort, tmp_path):
    with pytest.raises(InputError, match="not a store"):
        write_store(tmp_path / "in", cohort)


def test_rebuild_keeps_user_files_and_nested_results(store, cohort):
    (store / "notes.txt").write_text("user")
    (store / "thumbnails/legend.txt").write_text("user")
    with OutputDirectory(store / "audit", "audit").stage() as staging:
        (staging / "summary.json").write_text("{}")
    write_store(store, cohort.subset(["b"]))
    assert open_store(store).ids == ["b"]
    assert [path.name for path in (store / "thumbnails").iterdir()] == ["legend.txt"]
    assert (store / "notes.txt").read_text() == "user"
    assert (store / "audit/summary.json").read_text() == "{}"


def test_store_does_not_replace_an_audit(cohort, tmp_path):
    with OutputDirectory(tmp_path / "audit", "audit").stage() as staging:
        (staging / "summary.json").write_text("{}")
    with pytest.raises(InputError, match="already holds an audit"):
        write_store(tmp_path / "audit", cohort)


def test_modified_feature_file_is_detected_on_read(store):
    shutil.copyfile(store / "features/b.h5", store / "features/a.h5")
    opened = open_store(store)
    with pytest.raises(InputError, match="has changed"):
        opened["a"]


def test_store_keeps_patient_and_survival_metadata(cohort, tmp_path, write_table):
    table = write_table("slide_id,pid,t,c,f0,f1\na,p,1.5,0,train,test\nb,,2,1,test,test\n")
    survival = load_cohort(tmp_path / "in", table, time_column="t", censored_column="c")
    write_store(tmp_path / "store", survival)
    for reopened in (
        open_store(tmp_path / "store"),
        load_cohort(tmp_path / "store", task="survival"),
    ):
        assert reopened.table[survival.table.columns].equals(survival.table)
        assert (reopened.patients_known, reopened.subset("a").patients_known) == (False, True)
        assert (reopened.task_name, reopened.split_columns) == ("survival", ("f0",))


@pytest.mark.parametrize(("patients", "known"), [("", "FFF"), ("p,,c", "TFF"), ("a,b,c", "TTT")])
def test_format_1_upgrade_infers_which_patients_are_known(cohort, tmp_path, patients, known):
    table = cohort.table[["slide_id", "label"]]
    table = table.assign(patient=patients.split(",")) if patients else table
    write_store(tmp_path / "store", load_cohort(tmp_path / "in", table))
    path = tmp_path / "store/store.json"
    settings = json.loads(path.read_text())
    fields = {key: settings[key] for key in ("classes", "ordinal", "notes", "origins")}
    path.write_text(json.dumps(fields | {"format": 1}))
    upgraded = open_store(tmp_path / "store")
    assert [upgraded.subset(slide).patients_known for slide in "abc"] == [
        flag == "T" for flag in known
    ]


def test_format_1_upgrade_reads_patients_from_barcodes(tmp_path):
    cohort = Cohort.of([Bag(f"TCGA-A1-0001-01Z-00-DX{k}", np.eye(2)) for k in (1, 2)])
    write_store(
        tmp_path / "store", replace(cohort, table=cohort.table.assign(patient_id=cohort.ids))
    )
    settings = {"format": 1, "classes": None, "ordinal": False, "notes": [], "origins": {}}
    (tmp_path / "store/store.json").write_text(json.dumps(settings))
    upgraded = open_store(tmp_path / "store")
    assert (set(upgraded.table["patient_id"]), upgraded.patients_known) == ({"TCGA-A1-0001"}, True)


def test_rebuilt_store_links_unchanged_files(store, cohort, tmp_path, write_h5):
    before = {slide: (store / f"features/{slide}.h5").stat().st_ino for slide in "abc"}
    (tmp_path / "in/features/a.h5").write_bytes(b"must not be read")
    write_h5("in/features/c.h5", features=np.full((5, 3), 9))
    write_store(store, cohort, earlier=store, unchanged=["a"])
    is_linked = [(store / f"features/{s}.h5").stat().st_ino == inode for s, inode in before.items()]
    assert is_linked == [True, True, False]
    reopened = open_store(store)
    assert reopened.table["n_patches"].tolist() == [len(bag) for bag in reopened] == [2, 2, 5]
    assert reopened["a"].thumbnail.read_bytes() == b"thumbnail"
