"""Leakage, provenance and feature hazards, and the messages that a study gives for them."""

import copy
import re
import shutil
from contextlib import chdir

import factories
import pandas as pd
import pytest
from study import studies
from study.studies import ONE_RUN, edit_params, read_checkpoints, read_files, run_stages

import bagshift
from bagshift import Bag, InputError
from bagshift.cli.parsing import format_as_option
from bagshift.core.atomic_io import read_json
from bagshift.core.parameters import use_parameter_format
from bagshift.data.features.files import BagFile
from bagshift.data.store import write_bag
from bagshift.early_exit.rule import Rule
from bagshift.study import layout
from bagshift.study.params import Params
from bagshift.study.presets import DEFAULT_PRESET
from bagshift.study.scaffold import create_study
from bagshift.study.stages import evaluate

pytestmark = pytest.mark.usefixtures("no_pages")

EXTERNAL_SOURCE = {"features": "data/other/features", "labels": "data/other/labels.csv"}
PLAN = {"tolerance": 0.9, "sizes": [8], "repeats": [2], "window": 4}
SHORTFALL = "Too few patients calibrate the stopping rule"


@pytest.fixture(scope="module")
def adaptive_study(tmp_path_factory):
    """An evaluated study with a gate, a plan and a stopping rule. Tests change only copies."""
    settings = {"max_drop": {"window(8)": 0.9}, "plan": PLAN, "adaptive": {"risk": 0.3}}
    directory = tmp_path_factory.mktemp("adaptive") / "study"
    studies.create_tiny_study(directory, train=ONE_RUN, evaluate=settings)
    run_stages(directory, "evaluate")
    return directory


def read_roles(directory):
    return pd.read_csv(directory / layout.SPLIT).groupby("role")["slide_id"].agg(set)


def load_main_audit(directory):
    return bagshift.load_result(directory / layout.EVALUATION / layout.AUDIT)


@pytest.mark.slow
def test_rule_is_calibrated_on_slides_that_neither_trained_nor_selected_the_model(adaptive_study):
    roles = read_roles(adaptive_study)
    assert roles.map(len).to_dict() == {"train": 18, "calibration": 6, "val": 8, "test": 32}
    all_ids = sorted(set().union(*roles))
    assert len(all_ids) == 64
    checkpoint = read_json(adaptive_study / layout.SELECTION)[""]["checkpoint"]
    model = bagshift.load_model(adaptive_study / layout.CHECKPOINTS / checkpoint)
    rule = Rule.load(adaptive_study / layout.RULE)
    for provenance, use, role in [
        (model.card.provenance, "training", "train"),
        (model.card.provenance, "validation", "val"),
        (rule.provenance, "calibration", "calibration"),
    ]:
        matches = provenance.match_ids(use, "patient_id", [f"patient {name}" for name in all_ids])
        assert set(matches) == {f"patient {name}" for name in roles[role]}


@pytest.mark.slow
@pytest.mark.parametrize(("risk", "is_warned"), [(0.05, True), (0.3, False)])
def test_small_calibration_set_is_announced_before_training(tmp_path, caplog, risk, is_warned):
    directory = studies.create_tiny_study(tmp_path / "study", evaluate={"adaptive": {"risk": risk}})
    run_stages(directory, "split")
    assert (SHORTFALL in caplog.text) == is_warned


@pytest.mark.slow
def test_init_announces_a_small_calibration_set(tmp_path, monkeypatch):
    values = copy.deepcopy(DEFAULT_PRESET.params) | {"evaluate": {"adaptive": {"risk": 0.05}}}
    preset = DEFAULT_PRESET.model_copy(update={"params": values})
    monkeypatch.setattr("bagshift.study.scaffold.DEFAULT_PRESET", preset)
    studies.write_cohort(tmp_path)
    data = {"features": tmp_path / "features", "labels": tmp_path / "labels.csv"}
    notes = " ".join(create_study(tmp_path / "study", None, False, None, data))
    assert SHORTFALL in notes
    assert "18 train, 6 calibrate, 8 validate and 32 test" in notes


@pytest.mark.slow
def test_enabling_adaptive_retrains_once_and_disabling_it_restores_the_split(
    study, finished, caplog
):
    for changes, expected in [
        ({"split": {"calibration": 0.5}, "train": ONE_RUN}, "Training 0 runs"),
        ({"evaluate": {"adaptive": {"risk": 0.3}}}, "Training 1 run;"),
        ({"evaluate": {"adaptive": {"risk": 0.2}}}, "Training 0 runs"),
        ({"evaluate": {"adaptive": None}}, "Training 0 runs"),
    ]:
        caplog.clear()
        edit_params(study, **changes)
        run_stages(study, "train", first="split")
        assert expected in caplog.text
    assert (study / layout.SPLIT).read_bytes() == (finished / layout.SPLIT).read_bytes()
    assert read_checkpoints(study).items() <= read_checkpoints(finished).items()


@pytest.mark.slow
def test_new_analysis_of_an_adaptive_study_reads_no_features(adaptive_study, tmp_path, monkeypatch):
    directory = studies.copy_study(adaptive_study, tmp_path / "copy")
    edit_params(directory, evaluate={"bootstrap": 50, "max_drop": {"window(8)": 0.8}})
    run_stages(directory, "split", first="split")
    monkeypatch.setattr(BagFile, "read", lambda file: pytest.fail(f"{file.path} was read"))
    run_stages(directory, "evaluate", first="split")
    assert [gate.tolerance for gate in load_main_audit(directory).metadata.gates] == [0.8]
    assert read_files(directory / layout.RULE) == read_files(adaptive_study / layout.RULE)


@pytest.mark.slow
@pytest.mark.parametrize("is_deleted", [True, False])
def test_lost_sidecar_stops_the_evaluation_and_is_restored_without_training(
    adaptive_study, tmp_path, caplog, is_deleted
):
    directory = studies.copy_study(adaptive_study, tmp_path / "copy")
    [sidecar] = (directory / layout.CHECKPOINTS).glob("*.provenance.json")
    sidecar.unlink() if is_deleted else sidecar.write_text('{"format": 1, "hashes": []}')
    with pytest.raises(InputError, match=f"{sidecar.name}.*dvc repro"):
        run_stages(directory, "evaluate", first="evaluate")
    run_stages(directory, "train", first="train")
    assert "Training 0 runs" in caplog.text
    expected = read_files(adaptive_study / layout.CHECKPOINTS)
    assert read_files(directory / layout.CHECKPOINTS) == expected


@pytest.mark.slow
def test_dvc_repro_restores_a_lost_sidecar(tmp_path):
    directory = studies.create_tiny_study(tmp_path / "study", train=ONE_RUN)
    studies.run_program(directory, "dvc", "repro", "train")
    expected = read_files(directory / layout.CHECKPOINTS)
    [sidecar] = (directory / layout.CHECKPOINTS).glob("*.provenance.json")
    sidecar.unlink()
    assert "Training 1 run" not in studies.run_program(directory, "dvc", "repro", "train")
    assert read_files(directory / layout.CHECKPOINTS) == expected


def write_extracted_bag(path, encoder="uni", footprint=256):
    source = factories.make_grid_bag(path.stem, patches=30, seed=list(path.stem.encode()))
    extraction = {"encoder": encoder}
    bag = Bag(
        path.stem, source.features, source.coords, footprint=footprint, mpp=1, extraction=extraction
    )
    write_bag(path, bag)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "changes", "message"),
    [
        ("features/s01.h5", {"encoder": "conch"}, "'s01'.*encoder=conch"),
        ("features/s01.h5", {"footprint": 512}, "'s01'.*patch size of 512"),
        ("features/s0[45].h5", {"encoder": "conch"}, "'s04'.*encoder=conch"),
        ("other/features/*.h5", {"encoder": "conch"}, "data.external.other.*encoder=conch"),
        ("other/features/*.h5", {"footprint": 512}, "data.external.other.*patch size of 512"),
    ],
    ids=["training encoder", "training size", "test encoder", "external encoder", "external size"],
)
def test_features_of_another_kind_are_refused_before_training(tmp_path, pattern, changes, message):
    directory = studies.create_tiny_study(
        tmp_path / "study", data={"external": {"other": EXTERNAL_SOURCE}}
    )
    shutil.rmtree(directory / "data/features")
    studies.write_cohort(directory / "data", roles=["train"] * 2 + ["val"] * 2 + ["test"] * 2)
    studies.write_cohort(directory / "data/other", "x", ["test"] * 2)
    for path in list((directory / "data").rglob("*.h5")):
        write_extracted_bag(path)
    run_stages(directory, "split")
    for path in list((directory / "data").glob(pattern)):
        write_extracted_bag(path, **changes)
    with pytest.raises(InputError, match=message):
        run_stages(directory, "train")
    assert not (directory / layout.CHECKPOINTS).exists()


def assert_names_only_keys(text, directory):
    """Assert that `text` has no option or keyword, and that its dotted keys are in params.yaml."""
    assert not re.search(r"(?<!\w)--[a-z]|\b[a-z_]+=(?![\d.]*\d)", text), text
    values = Params.read(directory / layout.PARAMS).model_dump()
    for section, key in re.findall(rf"\b({'|'.join(values)})\.([a-z_]+)", text):
        assert key in values[section], text


@pytest.mark.slow
def test_gate_reason_names_a_key_of_params_yaml(study):
    with studies.edit_labels(study) as table:
        table["person"] = table.pop("patient_id")
    edit_params(study, train=ONE_RUN, evaluate={"max_drop": {"keep(1)": 0.9}})
    with use_parameter_format(format_as_option):
        run_stages(study, "evaluate")
    [gate] = load_main_audit(study).metadata.gates
    assert gate.verdict == "inconclusive"
    assert "data.patient_column" in gate.reason
    assert_names_only_keys(gate.reason, study)


@pytest.mark.slow
def test_notes_and_warnings_name_keys_of_params_yaml(adaptive_study, tmp_path, caplog):
    directory = studies.copy_study(adaptive_study, tmp_path / "copy")
    edit_params(directory, evaluate={"adaptive": {"risk": 0.05}})
    run_stages(directory, "check")
    with chdir(directory), use_parameter_format(format_as_option):
        studies.run_stage("evaluate")
    assert "raise evaluate.adaptive.risk" in caplog.text
    notes = load_main_audit(directory).metadata.notes
    assert_names_only_keys(" ".join([*caplog.messages, *notes]), directory)


@pytest.mark.slow
def test_error_with_a_parameter_names_its_key_on_the_command_line(study, monkeypatch):
    def raise_input_error(params):
        raise InputError("must be positive.", parameter="cap")

    monkeypatch.setattr(evaluate, "run", raise_input_error)
    with use_parameter_format(format_as_option):
        with pytest.raises(InputError) as caught:
            run_stages(study, "evaluate", first="evaluate")
        assert str(caught.value) == "views.cap: must be positive."
