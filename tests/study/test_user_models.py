"""Studies that train a user's module, or fine-tune a checkpoint."""

import sys
from contextlib import chdir
from dataclasses import replace

import factories
import pytest
import torch
from lab_module import write_lab_files
from study import studies
from typer.testing import CliRunner

import bagshift
from bagshift.cli.app import app
from bagshift.data.provenance import Provenance
from bagshift.models.checkpoint import hash_weights, save_model
from bagshift.study import inputs, layout
from bagshift.study.params import Params

MODULE = {"architecture": "lab_mil.py:LabMIL", "model_args": {"in_dim": 8}}
GATE = {"max_drop": {"budget(8)": 0.99}}


@pytest.fixture(autouse=True)
def _restore_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def create_study(directory, train, **changes):
    studies.create_tiny_study(directory, train=studies.ONE_RUN | train, **changes)
    return write_lab_files(directory)


def save_checkpoint(path, **card_fields):
    model = factories.make_model()
    model.card = replace(model.card, **card_fields)
    save_model(model, path)


@pytest.mark.slow
def test_fine_tuned_module_is_compared_with_its_original_exported_and_registered(tmp_path):
    train = MODULE | {"init_checkpoint": "lab.pt", "objectives": ["reference", "matched"]}
    module = create_study(tmp_path, train | {"seeds": [1, 2]}, evaluate=GATE)
    studies.run_stages(tmp_path)

    cohort = bagshift.load_cohort(tmp_path / "data/features", tmp_path / "data/labels.csv")
    keywords = {"selectors": ["window(8)"], "draws": 2, "bootstrap": 0}
    expected = bagshift.audit(module, cohort, **keywords).metrics
    expected = expected.query("metric == 'auroc' and selector == 'window(8)'")["mean"].item()
    result = bagshift.load_result(tmp_path / "results/audit")
    query = "metric == 'auroc' and selector == 'window(8)'"
    levels = result.tables["configurations"].query(query).set_index("configuration")["mean"]
    original = bagshift.load_result(tmp_path / "results/objectives/original")
    assert levels["original"] == original.metrics.query(query)["mean"].item() == expected
    gains = result.tables["comparisons"].query(f"{query} and baseline == 'original'")
    gains = gains.query("quantity == 'level'").set_index("configuration")["estimate"]
    assert gains.to_dict() == pytest.approx((levels.drop("original") - expected).to_dict())
    page = (tmp_path / layout.REPORT).read_text("utf-8")
    assert "fine-tuning the original checkpoint as matched" in page
    assert "Against fine-tuning on reference views only" in page

    module.load_state_dict(torch.load(tmp_path / "results/model/state_dict.pt"))
    with chdir(tmp_path):
        registered = bagshift.load_model("models:/tiny@approved", trust_code=True)
    torch.testing.assert_close(registered.state_dict(), module.state_dict(), rtol=0, atol=0)
    assert not registered.card.provenance.is_complete


@pytest.mark.slow
def test_editing_a_module_retrains_only_its_runs(tmp_path, caplog):
    probes = {"probes": ["lab_mil.py:LabMIL"], "probe_objectives": ["matched"], "seeds": [1, 2]}
    create_study(tmp_path, probes | {"model_args": {"lab_mil.py:LabMIL": {"in_dim": 8}}})
    studies.run_stages(tmp_path, "evaluate")
    before = studies.read_checkpoints(tmp_path)
    assert len(set(before.values())) == 4
    layers = tmp_path / "lab_layers.py"
    layers.write_text(layers.read_text().replace("torch.tanh", "torch.relu"))
    caplog.clear()
    studies.run_stages(tmp_path, "train", first="train")
    assert "Training 2 runs; 2 already trained" in caplog.text
    after = studies.read_checkpoints(tmp_path)
    assert {key[1] for key in before if before[key] != after[key]} == {
        "lab_mil.py:LabMIL matched α=0.5"
    }

    for path in tmp_path.glob("lab_*.py"):  # As in a clone that lacks them.
        path.unlink()
    studies.run_stages(tmp_path, "select", first="train")
    model = bagshift.load_model(tmp_path / "results/model")
    assert model.card.provenance.is_complete
    assert studies.read_checkpoints(tmp_path) == after


@pytest.mark.slow
def test_drawn_split_approves_no_checkpoint_whose_patients_are_unknown(tmp_path):
    create_study(tmp_path, {"init_checkpoint": "start.safetensors"}, evaluate=GATE)
    save_checkpoint(tmp_path / "start.safetensors")
    studies.edit_params(tmp_path, split={"given": False, "test": 0.5})
    studies.run_stages(tmp_path, "evaluate")
    [gate] = bagshift.load_result(tmp_path / layout.EVALUATION / "audit").metadata.gates
    assert (gate.verdict, "evaluate.held_out" in gate.reason) == ("inconclusive", True)
    studies.edit_params(tmp_path, evaluate={"held_out": True})
    studies.run_stages(tmp_path, "evaluate", first="evaluate")
    assert bagshift.load_result(tmp_path / layout.EVALUATION / "audit").gates_passed


@pytest.mark.parametrize(
    ("card_fields", "changes", "message"),
    [
        ({"provenance": Provenance.from_ids("training", "slide_id", ["s40"])}, {}, "test set"),
        ({"classes": ("1", "0")}, {}, "in that order"),
        ({"task": "regression"}, {}, "is for regression"),
        ({}, {"evaluate": {"adaptive": {"risk": 0.3}}}, "may have been trained on them"),
    ],
)
@pytest.mark.slow
def test_unsuitable_checkpoint_is_refused_before_training(tmp_path, card_fields, changes, message):
    create_study(tmp_path, {"init_checkpoint": "start.safetensors"}, **changes)
    save_checkpoint(tmp_path / "start.safetensors", **card_fields)
    with pytest.raises(bagshift.InputError, match=message):
        studies.run_stages(tmp_path, "train")
    assert not list((tmp_path / layout.PROGRESS).glob("*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"architecture": "lab_mil.py:LabMIL"}, r"train\.model_args.*in_dim"),
        ({"architecture": "lab_mil.py:load"}, r"source code alone.*train\.init_checkpoint"),
        ({"architecture": "seeded.py:make"}, "same weights under every seed"),
        ({"architecture": "absent.py:Net"}, "does not exist"),
        (MODULE | {"model_args": {"in_dim": 5}, "init_checkpoint": "lab.pt"}, "does not fit"),
    ],
)
def test_unusable_module_is_refused_by_the_first_stage(tmp_path, train, message):
    create_study(tmp_path, train)
    (tmp_path / "seeded.py").write_text(
        "import torch, lab_mil\ndef make():\n    torch.manual_seed(1)\n    return lab_mil.LabMIL(8)"
    )
    with pytest.raises(bagshift.InputError, match=message):
        studies.run_stages(tmp_path, "check")


@pytest.mark.slow
def test_init_takes_a_model_and_never_guesses_its_class_order(tmp_path, monkeypatch):
    def run_init(name, *options):
        arguments = ["init", name, "--features", "data/features", "--labels", "data/labels.csv"]
        CliRunner().invoke(app, [*arguments, *options], catch_exceptions=False)
        return Params.read(tmp_path / name / layout.PARAMS)

    monkeypatch.chdir(tmp_path)
    studies.write_cohort(tmp_path / "data")
    with studies.edit_labels(tmp_path) as table:
        table["label"] = table["label"].map({"0": "low", "1": "high"})
    expected = write_lab_files(tmp_path).state_dict()
    options = [
        "--model",
        "lab_mil.py:LabMIL",
        "--model-args",
        '{"in_dim": 8}',
        "--weights",
        "lab.pt",
    ]
    with pytest.raises(bagshift.InputError, match="order of the model's outputs"):
        run_init("unordered", *options)
    keywords = run_init("module", *options, "--classes", "low,high").train.user_models["fine-tuned"]
    save_checkpoint(tmp_path / "start.safetensors", classes=("low", "high"))
    params = run_init("checkpoint", "--model", "start.safetensors")
    assert params.data.classes == ("low", "high")
    monkeypatch.chdir(tmp_path / "module")
    torch.testing.assert_close(bagshift.load_model(**keywords).state_dict(), expected)
    actual_hash = hash_weights(bagshift.load_model(params.train.init_checkpoint))
    assert actual_hash == hash_weights(factories.make_model())


@pytest.mark.slow
def test_new_commit_of_a_hub_encoder_changes_the_inputs(tmp_path, monkeypatch):
    def describe_preparation(commit):
        def download(repository, file_name, revision):
            if commit is None:
                raise OSError("offline")
            return f"{repository}/snapshots/{commit}/{file_name}"

        monkeypatch.setattr(hub, "hf_hub_download", download)
        studies.run_stages(tmp_path, "check")
        with chdir(tmp_path):
            return inputs.read_inputs()["preparation"]

    hub = pytest.importorskip("huggingface_hub")
    prepare = {"slides": "data", "extract": {"encoder": "hf-hub:lab/encoder"}}
    studies.create_tiny_study(tmp_path, prepare=prepare, data={"features": str(layout.EXTRACTED)})
    first, second, offline = map(describe_preparation, ("a", "b", None))
    assert first != second == offline
