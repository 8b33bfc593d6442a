"""Which work a change repeats, and which files training may read."""

import os
import shutil
import sys

import factories
import h5py
import numpy as np
import optuna
import pandas as pd
import pytest
from study import studies
from study.studies import ONE_RUN, edit_params, read_checkpoints, read_files, run_stages

import bagshift
from bagshift import InputError
from bagshift.config.study import DataSection
from bagshift.core.atomic_io import read_json, write_text
from bagshift.data.features.files import BagFile
from bagshift.data.store import write_bag
from bagshift.data.tables.column_aliases import RESERVED_COLUMNS
from bagshift.study import inputs, layout
from bagshift.study.params import Params
from bagshift.study.presets import TEMPLATE
from bagshift.study.stage_runner import STAGES
from bagshift.study.yaml_files import read_yaml


@pytest.mark.parametrize(
    ("changes", "new_run_count"),
    [
        ({"evaluate": {"draws": 3}, "select": {"draws": 3}}, 0),
        ({"train": {"teacher": {"decay": 0.5}}}, 0),
        ({"train": {"seeds": [1, 2, 3]}}, 2),
        ({"train": {"alphas": [0.5, 2], "sweep": {"hidden": [4, 8]}}}, 4),
        ({"train": {"alphas": [0.5, 1, 2]}}, 2),
    ],
)
@pytest.mark.slow
def test_only_new_runs_are_trained(study, caplog, changes, new_run_count):
    before = read_checkpoints(study)
    edit_params(study, **changes)
    run_stages(study, "train", first="train")
    assert f"Training {new_run_count} runs; 4 already" in caplog.text
    assert set(before.values()) <= set(read_checkpoints(study).values())


@pytest.mark.slow
def test_only_columns_in_use_are_kept_and_another_needs_no_ingest_or_training(study, caplog):
    def list_extra_columns():
        files = [*(study / layout.STORE).glob("*.parquet"), *(study / layout.COLUMNS).glob("[!.]*")]
        return {column for file in files for column in pd.read_parquet(file)} - set(
            RESERVED_COLUMNS
        )

    assert list_extra_columns() == set()
    run_stages(study, "check")
    cohorts = read_json(study / layout.INPUTS)["cohorts"]
    edit_params(study, evaluate={"by": ["Site"]})
    run_stages(study, "train", first="split")
    assert list_extra_columns() == {"site"}
    assert "Training 0 runs" in caplog.text
    assert read_json(study / layout.INPUTS)["cohorts"] == cohorts


@pytest.mark.slow
def test_a_new_grid_step_retrains_the_runs_whose_views_depend_on_it(study, caplog):
    edit_params(study, train=ONE_RUN | {"policies": ["components(1)"]})
    run_stages(study, "train", first="train")
    before = read_checkpoints(study)
    edit_params(study, data={"step": 512})
    run_stages(study, "train")
    assert read_checkpoints(study) != before


@pytest.mark.slow
def test_an_edit_to_what_a_packaged_selector_imports_redoes_only_what_uses_it(study):
    """In a process for each stage, since Python imports a package only once."""
    expression = "custom(sel.mine:pick)"
    train = ONE_RUN | {
        "policies": [expression],
        "objectives": ["reference", "matched"],
        "epochs": 1,
    }
    edit_params(study, train=train, evaluate={"selectors": [expression]})
    write_text(study / "sel/__init__.py", "")
    write_text(study / "sel/mine.py", "import rows\n\ndef pick(bag):\n    return rows.ROWS\n")
    script = (
        "import logging; logging.basicConfig(level=logging.INFO)\n"
        "from bagshift.study.stage_runner import run_stage\n"
        "run_stage('check'); run_stage('train')"
    )
    snapshots = []
    for rows in ("[0]", "[1, 2]"):
        write_text(study / "rows.py", f"ROWS = {rows}\n")
        output = studies.run_program(study, sys.executable, "-c", script)
        snapshots.append((read_checkpoints(study), read_json(study / layout.INPUTS)["audit"]))
    assert "Training 1 run; 1 already" in output
    assert snapshots[0][0] != snapshots[1][0]
    assert snapshots[0][1] != snapshots[1][1]


@pytest.mark.slow
def test_another_torch_or_version_of_the_weights_retrains(study, monkeypatch, caplog):
    edit_params(study, train=ONE_RUN)
    monkeypatch.setitem(inputs.VERSIONS, "weights", 0)
    run_stages(study, "train", first="train")
    monkeypatch.setattr(inputs, "version", lambda name: "0.1")
    run_stages(study, "train", first="train")
    assert caplog.text.count("Training 1 run; 0 already") == 2


@pytest.mark.slow
def test_a_second_ingest_reads_and_writes_only_the_slides_that_changed(study, monkeypatch):
    def list_inodes():
        return {file.stem: file.stat().st_ino for file in (study / layout.STORE).rglob("*.h5")}

    run_stages(study, "ingest")
    before, read_paths, original_read = list_inodes(), [], BagFile.read
    monkeypatch.setattr(
        BagFile, "read", lambda file: read_paths.append(file.path) or original_read(file)
    )
    write_bag(study / "data/features/s07.h5", factories.make_grid_bag("s07"))
    with studies.edit_labels(study) as table:
        table.loc[3, "label"] = "0"
    run_stages(study, "ingest")
    assert [path.stem for path in read_paths if path.parents[1].name == "data"] == ["s07"]
    assert [name for name, inode in list_inodes().items() if inode != before[name]] == ["s07"]


@pytest.mark.parametrize(
    "change",
    [
        {"by": ["site"], "bootstrap": 50, "level": "patient", "max_drop": {"window(8)": 0.9}},
        {"mean_prediction": True, "strata": ["site"]},
    ],
)
@pytest.mark.slow
def test_a_new_analysis_encodes_nothing_and_equals_a_fresh_one(study, change, monkeypatch):
    edit_params(
        study, evaluate={"plan": {"tolerance": 0.9, "sizes": [8], "repeats": [2], "window": 4}}
    )
    run_stages(study, "evaluate", first="evaluate")
    edit_params(study, evaluate=change)
    run_stages(study, "split", first="split")
    fresh = studies.copy_study(study, study.with_name("fresh"))
    shutil.rmtree(fresh / layout.PREDICTIONS)
    run_stages(fresh, "evaluate", first="evaluate")
    monkeypatch.setattr(BagFile, "read", lambda file: pytest.fail(f"{file.path} was read"))
    run_stages(study, "evaluate", first="evaluate")
    assert read_files(study / layout.EVALUATION) == read_files(fresh / layout.EVALUATION)


@pytest.mark.slow
def test_each_objective_is_tuned_on_the_same_grid_and_the_trials_are_kept(study):
    def load_sweeps():
        storage = optuna.storages.RDBStorage(f"sqlite:///{study / layout.OPTUNA}")
        names = optuna.get_all_study_names(storage)
        sweeps = [optuna.load_study(study_name=name, storage=storage).trials for name in names]
        storage.engine.dispose()
        return [sweep for sweep in sweeps if "learning_rate" in sweep[0].params]

    train = ONE_RUN | {"objectives": ["reference", "matched"]}
    for rates in ([1e-6], [1e-6, 0.03]):
        edit_params(study, train=train | {"sweep": {"learning_rate": rates}})
        run_stages(study, "select", first="train")
    run_stages(study, "evaluate", first="train")
    choice, sweeps = read_json(study / layout.SELECTION)[""], load_sweeps()
    assert [[trial.params["learning_rate"] for trial in sweep] for sweep in sweeps] == [
        [1e-6, 0.03]
    ] * 2
    best = [max(sweep, key=lambda trial: trial.value).params["learning_rate"] for sweep in sweeps]
    assert [float(name.rpartition("=")[2]) for name in choice["tuned"].values()] == best
    tables = bagshift.load_result(study / layout.EVALUATION / layout.AUDIT).tables
    assert tables["configurations"]["configuration"].nunique() == 2
    assert len(tables["trials"]) == 4

    (study / layout.OPTUNA).unlink()
    assert studies.run_program(study, "bagshift", "stage", "select") == ""
    assert read_json(study / layout.SELECTION)[""] == choice


@pytest.mark.slow
def test_scrambled_test_slides_change_neither_the_weights_nor_the_choice(finished, tmp_path):
    directory = studies.create_tiny_study(tmp_path / "scrambled")
    with studies.edit_labels(directory) as table:
        test = table["split"] == "test"
        table.loc[test, "label"] = np.random.default_rng(0).choice(["0", "1"], test.sum())
    for seed, name in enumerate(table["slide_id"][test]):
        write_bag(directory / f"data/features/{name}.h5", factories.make_grid_bag(name, seed=seed))
    run_stages(directory, "evaluate")
    assert read_checkpoints(directory) == read_checkpoints(finished)
    assert read_json(directory / layout.SELECTION) == read_json(finished / layout.SELECTION)
    assert read_json(directory / layout.METRICS) != read_json(finished / layout.METRICS)


@pytest.mark.slow
def test_training_and_selection_need_no_file_that_is_for_testing(finished, tmp_path):
    external_source = {"features": "data/other/features", "labels": "data/other/labels.csv"}
    data = {
        "external": {"other": external_source},
        "annotations": "data/lesions",
        "evidence": "data/e.csv",
    }
    directory = studies.create_tiny_study(tmp_path / "blind", data=data, train=ONE_RUN)
    studies.write_cohort(directory / "data/other", "x", ["test"] * 4)
    (directory / "data/lesions").mkdir()
    (directory / "data/e.csv").touch()
    run_stages(directory, "split")
    split = pd.read_csv(directory / layout.SPLIT)
    for name in split["slide_id"][split["role"] == "test"]:
        (directory / layout.STORE / f"features/{name}.h5").unlink()
    for name in ("data", layout.EXTERNAL):
        shutil.rmtree(directory / name)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        for stage in ("train", "select"):
            studies.run_stage(stage)
    assert read_checkpoints(directory).items() <= read_checkpoints(finished).items()


@pytest.mark.parametrize("is_linked", [False, True])
def test_in_place_edit_of_a_file_is_detected(study, tmp_path, is_linked, monkeypatch):
    monkeypatch.setattr(inputs, "TIMESTAMP_RESOLUTION_NS", 0)
    if is_linked:
        shutil.move(study / "data/features", tmp_path / "elsewhere")
        (study / "data/features").mkdir()
        (study / "data/features/h5_files").symlink_to(tmp_path / "elsewhere")
    run_stages(study, "check")
    before = read_json(study / layout.INPUTS)
    path = (tmp_path / "elsewhere" if is_linked else study / "data/features") / "s00.h5"
    original_stat = path.stat()
    with h5py.File(path, "r+") as file:
        file["features"][0, 0] += 1
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert path.stat().st_size == original_stat.st_size
    run_stages(study, "check")
    after = read_json(study / layout.INPUTS)
    assert [name for name in before if before[name] != after[name]] == ["cohorts", "files"]


@pytest.mark.slow
@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-2] + b"\1" + b[-1:]])
def test_a_damaged_checkpoint_is_never_used_and_is_trained_again(study, finished, caplog, damage):
    first, second, *_ = (study / layout.CHECKPOINTS).glob("*.safetensors")
    first.write_bytes(damage(first.read_bytes()))
    with pytest.raises(InputError, match="missing or damaged"):
        run_stages(study, "select", first="select")
    second.write_bytes(damage(second.read_bytes()))
    run_stages(study, "train", first="train")
    assert "Training 2 runs" in caplog.text
    assert read_checkpoints(study) == read_checkpoints(finished)


@pytest.mark.slow
@pytest.mark.parametrize("is_truncated", [False, True])
def test_a_damaged_store_file_stops_the_evaluation(study, finished, is_truncated):
    edit_params(study, evaluate={"draws": 3})
    path = study / layout.STORE / "features/s63.h5"
    if is_truncated:
        path.write_bytes(path.read_bytes()[:500])
    else:
        with h5py.File(path, "r+") as file:
            file["features"][0, 0] += 1
    with pytest.raises(InputError, match=r"s63\.h5"):
        run_stages(study, "evaluate", first="evaluate")
    assert read_files(study / layout.EVALUATION) == read_files(finished / layout.EVALUATION)


def test_parameters_edited_during_a_stage_fail_it(study, monkeypatch):
    monkeypatch.setattr(
        "bagshift.study.stages.select.run", lambda _: edit_params(study, select={"draws": 5})
    )
    with pytest.raises(InputError, match="has changed since"):
        run_stages(study, "select", first="select")


def test_dvc_lists_the_stages_and_watches_every_parameter(finished):
    stages = read_yaml(TEMPLATE / "dvc.yaml")["stages"]
    assert tuple(stages) == STAGES
    watched = [name for stage in stages.values() for name in stage.get("params", ())]
    watched_sections = {name for name in watched if isinstance(name, str)}
    assert set(Params.model_fields) - watched_sections == {"compute", "prepare", "data"}
    watched_inputs = {
        key for entry in watched if isinstance(entry, dict) for key in entry["work/inputs.json"]
    }
    recorded = read_json(finished / layout.INPUTS)
    assert set(recorded) - watched_inputs == {"files"}
    assert {*recorded["cohorts"], *recorded["test_labels"]["test"]} > set(DataSection.model_fields)


@pytest.mark.slow
def test_stages_without_models_do_not_import_torch(study):
    script = (
        "import sys\n"
        "from bagshift.study.stage_runner import run_stage\n"
        "for stage in ('check', 'prepare', 'annotate'): run_stage(stage)\n"
        "print('torch' in sys.modules)"
    )
    assert studies.run_program(study, sys.executable, "-c", script).endswith("False\n")
