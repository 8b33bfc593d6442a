"""`bagshift.train` and `bagshift train`: new models, checkpoints and users' modules."""

import copy
import sys
from dataclasses import replace

import factories
import numpy as np
import pytest
import torch
from lab_module import write_lab_files
from study import studies
from torch import nn
from torch.nn.functional import cross_entropy
from typer.testing import CliRunner

import bagshift
from bagshift.cli.app import app
from bagshift.models.checkpoint import hash_weights
from bagshift.models.exporting import export_state_dict
from bagshift.training.module import MILLightningModule
from bagshift.training.objectives import compute_cox_loss

COHORT = factories.make_cohort(48)
TRAIN, VALIDATION, TEST = (COHORT.subset(COHORT.ids[a:b]) for a, b in ((0, 24), (24, 36), (36, 48)))
QUICK = {"selectors": ["window(8)"], "epochs": 2, "learning_rate": 0.01, "device": "cpu"}


@pytest.fixture(autouse=True)
def module(tmp_path, monkeypatch):
    """The lab's module, whose files are in the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return write_lab_files(tmp_path)


def train(model, cohort=TRAIN, **keywords):
    return bagshift.train(model, cohort, **{"validation": VALIDATION} | QUICK | keywords)


def predict_logits(model):
    return model(torch.from_numpy(TEST[TEST.ids[0]].features)).detach()


def make_outcome_cohorts(task):
    bags, values = list(COHORT), 100 + 50 * COHORT.labels.astype(int).to_numpy() + np.arange(48)
    targets = {"labels": values} if task == "regression" else {"times": values, "events": [1] * 48}
    cohort = bagshift.Cohort.of(bags, patients=COHORT.ids, task=task, **targets)
    return cohort.subset(TRAIN.ids), cohort.subset(VALIDATION.ids)


def test_fine_tuning_changes_neither_its_argument_nor_the_random_state(module):
    weights, rng_state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    tuned = train(module)
    torch.testing.assert_close(module.state_dict(), weights, rtol=0, atol=0)
    assert module.training
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert type(tuned.function) is type(module)
    assert not torch.equal(tuned.state_dict()["head.weight"], weights["head.weight"])


def test_step_of_a_module_equals_a_plain_loop(tmp_path):
    module, bag = write_lab_files(tmp_path, p=0.0), TRAIN[TRAIN.ids[1]]
    keywords = {"selectors": lambda bag: np.arange(8), "alpha": 3, "epochs": 1, "weight_decay": 0}
    tuned = train(module, TRAIN.subset([bag.id]), **keywords)
    optimiser, features = torch.optim.Adam(module.parameters(), 0.01), torch.tensor(bag.features)
    whole, view = (
        cross_entropy(module(rows[None])["logits"], torch.tensor([1]))
        for rows in (features, features[:8])
    )
    ((whole + 3 * view) / 4).backward()
    optimiser.step()
    torch.testing.assert_close(tuned(features), module(features[None])["logits"][0].detach())


def test_fine_tuned_model_keeps_the_patients_of_its_starting_weights(module):
    first = train("attention", TRAIN.subset(TRAIN.ids[:12]), hidden=8, attention=4)
    second = train(first, TRAIN.subset(TRAIN.ids[12:]))
    assert second.card.provenance.is_complete
    assert second.card.provenance.match_ids("training", "slide_id", COHORT.ids) == TRAIN.ids
    assert first.card.provenance.match_ids("training", "slide_id", COHORT.ids) == TRAIN.ids[:12]

    with pytest.raises(bagshift.InputError, match="patients of the validation slides"):
        train(first, VALIDATION, validation=TRAIN)

    tuned = train(module)
    with pytest.raises(bagshift.InputError, match="was trained on 24 of these slides"):
        bagshift.audit(tuned, TRAIN, [])
    [gate] = bagshift.audit(tuned, TEST, [], max_drop={"keep(0.9)": 0.99}).metadata.gates
    assert "not known to be held out" in gate.reason


def test_only_the_rows_marked_train_are_trained_on():
    cohort = factories.make_cohort(48, split=["train"] * 24 + ["val"] * 12 + ["test"] * 12)
    provenance = train("mlp", cohort, validation=None, hidden=4).card.provenance
    assert provenance.match_ids("training", "slide_id", cohort.ids) == TRAIN.ids
    assert provenance.match_ids("validation", "slide_id", cohort.ids) == VALIDATION.ids


@pytest.mark.slow
@pytest.mark.parametrize(
    "objective", ["reference", "deletion", "matched+teacher", "worst+cvar", "matched-window"]
)
def test_module_learns_under_each_objective(module, objective):
    selectors = ["budget(16)", "window(16)"]
    tuned = train(module, objective=objective, selectors=selectors, batch_size=8, epochs=12, cap=50)
    assert bagshift.audit(tuned, TEST, [], bootstrap=0).metrics["mean"][0] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(("task", "output_count"), [("survival", 1), ("survival", 4)])
def test_module_learns_survival_from_a_risk_or_from_hazards(tmp_path, task, output_count):
    cohort, validation = make_outcome_cohorts(task)
    module = write_lab_files(tmp_path, n_classes=output_count)
    tuned = train(module, cohort, validation=validation, batch_size=8, epochs=12)
    assert bagshift.audit(tuned, validation, [], bootstrap=0).metrics["mean"][0] > 0.65


def test_fine_tuned_regression_keeps_the_unit_of_its_outputs(tmp_path):
    cohort, validation = make_outcome_cohorts("regression")
    keywords = {"cohort": cohort, "validation": validation, "epochs": 1}
    new = train("attention", hidden=8, attention=4, **keywords)
    assert new.card.target_scale[0] == pytest.approx(cohort.labels.mean())
    keywords["cohort"] = cohort.subset(cohort.ids[:5])
    assert train(new, **keywords).card.target_scale == new.card.target_scale
    assert train(write_lab_files(tmp_path, n_classes=1), **keywords).card.target_scale == (0, 1)


def test_module_is_trained_for_retrieval(tmp_path):
    np.savez("reports.npz", **{bag.id: bag.features.mean(0)[:3] for bag in COHORT})
    module = write_lab_files(tmp_path, n_classes=3)
    tuned = train(module, report_embeddings="reports.npz", batch_size=8, epochs=4)
    losses = [epoch["train_loss"] for epoch in tuned.card.training["history"]]
    assert tuned.card.embeds
    assert losses[-1] < losses[0]


def test_cox_loss_equals_its_definition():
    risks, targets = torch.randn(2, 4), torch.tensor([[3, 1], [1, 1], [3, 0], [2, 0]]).double()
    expected = torch.zeros(2, 4)
    expected[:, 0] = risks[:, [0, 2]].exp().sum(1).log() - risks[:, 0]
    expected[:, 1] = risks.exp().sum(1).log() - risks[:, 1]
    torch.testing.assert_close(compute_cox_loss(risks, targets), expected)


@pytest.mark.slow
def test_interrupted_call_resumes_to_the_same_weights(module, tmp_path, monkeypatch):
    def fail_in_third_epoch(lightning_module, batch):
        epochs.append(lightning_module.current_epoch)
        if len(epochs) == 60:
            raise MemoryError
        return compute_loss(lightning_module, batch)

    expected, epochs, compute_loss = train(module, epochs=3), [], MILLightningModule.compute_loss
    monkeypatch.setattr(MILLightningModule, "compute_loss", fail_in_third_epoch)
    with pytest.raises(MemoryError):
        train(module, epochs=3, out="tuned")
    resumed = train(module, epochs=3, out="tuned")
    assert (hash_weights(resumed), resumed.card) == (hash_weights(expected), expected.card)
    assert epochs[60:] == [2] * 24
    assert not list(tmp_path.glob("tuned/.resume*"))


def test_saved_module_loads_into_its_factory_with_its_card(module):
    tuned = train(module, out="tuned")
    with pytest.raises(bagshift.InputError, match="this file as weights="):
        bagshift.load_model("tuned", trust_code=True)
    loaded = bagshift.load_model("lab_mil.py:LabMIL", model_args={"in_dim": 8}, weights="tuned")
    assert loaded.card.provenance == tuned.card.provenance
    assert torch.equal(predict_logits(loaded), predict_logits(tuned))
    module.load_state_dict(torch.load("tuned/state_dict.pt"))
    assert hash_weights(bagshift.load_model("lab_mil.py:load", weights="tuned")) == hash_weights(
        tuned
    )


def test_checkpoint_runs_its_own_copy_of_the_code_and_only_if_trusted(tmp_path):
    tuned = train(
        bagshift.load_model("lab_mil.py:LabMIL", model_args={"in_dim": 8}, weights="lab.pt"),
        out="tuned",
    )
    layers = tmp_path / "lab_layers.py"
    # The size changes, since Python would reuse the bytecode of an equal size and second.
    layers.write_text(layers.read_text().replace("torch.tanh", "torch.sigmoid"))
    del sys.modules["lab_layers"]
    edited = bagshift.load_model("lab_mil.py:load", weights="tuned")
    assert not torch.equal(predict_logits(edited), predict_logits(tuned))
    with pytest.raises(bagshift.InputError, match="trust_code=True"):
        bagshift.load_model("tuned")
    stored = bagshift.load_model("tuned", trust_code=True)
    assert torch.equal(predict_logits(stored), predict_logits(tuned))


@pytest.mark.parametrize("prefix", ["", "module."])
@pytest.mark.parametrize(("gated", "branch_count"), [(True, 1), (False, 1), (True, 12)])
def test_clam_checkpoint_is_exported_with_its_own_keys(prefix, gated, branch_count):
    layers = (
        ("attention_a.0", "attention_b.0", "attention_c") if gated else ("module.0", "module.3")
    )
    shapes = {"attention_net.0": (6, 8), f"attention_net.3.{layers[-1]}": (branch_count, 4)}
    shapes |= {f"attention_net.3.{layer}": (4, 6) for layer in layers[:-1]}
    shapes |= {f"instance_classifiers.{index}": (2, 6) for index in range(max(2, branch_count))}
    heads = {f"classifiers.{index}": (1, 6) for index in range(branch_count)}
    shapes |= heads if branch_count > 1 else {"classifiers": (2, 6)}
    expected = {f"{prefix}instance_loss_fn.labels": torch.arange(2)}
    for name, shape in shapes.items():
        expected[f"{prefix}{name}.weight"] = torch.randn(shape)
        expected[f"{prefix}{name}.bias"] = torch.randn(shape[0])
    torch.save(expected, "clam.pt")
    model = bagshift.load_model("clam.pt")
    torch.testing.assert_close(export_state_dict(model), expected, rtol=0, atol=0)
    if branch_count == 1:
        tuned = train(model, epochs=1, out="tuned")
        assert torch.load("tuned/state_dict.pt").keys() == expected.keys()
        assert hash_weights(bagshift.load_model("tuned/state_dict.pt")) == hash_weights(tuned)


@pytest.mark.parametrize(
    ("model", "keywords", "message"),
    [
        (factories.make_detector(), {}, "is a function"),
        ("lab.pt", {}, "load_model first"),
        ("atention", {}, "Did you mean 'attention'"),
        ("attention", {"validation": None}, "needs validation slides"),
        ("attention", {"validation": COHORT}, "among both"),
        ("attention", {"cohort": bagshift.Cohort.of(TRAIN, TRAIN.labels.tolist())}, "are unknown"),
        ("attention", {"objective": "worst"}, "at least 8"),
        ("attention", {"selectors": []}, "at least one selector"),
        ("attention", {"epochs": 0}, "epochs: 0 is invalid"),
        (
            "attention",
            {"cohort": replace(TRAIN, table=TRAIN.table.drop(columns="label"))},
            "labels",
        ),
        (factories.make_model(), {"hidden": 8}, "hidden: does not apply"),
        (nn.Sequential(nn.Linear(5, 2)), {}, "None of its layers takes 8"),
    ],
)
def test_invalid_input_is_refused_before_training(model, keywords, message, monkeypatch):
    monkeypatch.delattr(MILLightningModule, "compute_loss")
    with pytest.raises(bagshift.InputError, match=message):
        train(model, **keywords)


@pytest.mark.slow
def test_command_equals_the_call(tmp_path):
    studies.write_cohort(tmp_path)
    arguments = ["train", "--features", "features", "--labels", "labels.csv", "--epochs", "1"]
    arguments += ["--model", "lab_mil.py:LabMIL", "--model-args", '{"in_dim": 8}']
    arguments += ["--weights", "lab.pt", "--select", "window(8)", "--out", "tuned"]
    arguments += ["--objective", "matched+teacher", "--teacher-weight", "2"]
    output = CliRunner().invoke(app, arguments, catch_exceptions=False).output
    assert "Epoch 1 of 1: train_loss" in output
    assert "--model lab_mil.py:LabMIL --weights tuned" in output
    expected = bagshift.train(
        bagshift.load_model("lab_mil.py:load"),
        bagshift.load_cohort("features", "labels.csv"),
        selectors="window(8)",
        epochs=1,
        objective="matched+teacher",
        teacher={"weight": 2},
    )
    assert hash_weights(bagshift.load_model("tuned", trust_code=True)) == hash_weights(expected)
