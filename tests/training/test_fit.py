import weakref
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import bagshift
from bagshift.config.training import Configuration, Objective, TrainingConfig
from bagshift.data.store import open_store, write_store
from bagshift.models.catalogue import ARCHITECTURES, build
from bagshift.models.checkpoint import hash_weights
from bagshift.simulation.cohorts import simulate
from bagshift.simulation.config import Simulation
from bagshift.tasks.resolution import infer_cohort_task
from bagshift.training import batches
from bagshift.training.fit import fit
from bagshift.training.module import MILLightningModule
from bagshift.training.optimizer import FusedAdamW
from bagshift.training.run import Run, TrainValidationData
from bagshift.training.sweep import Sweep, find_best_index, open_storage
from bagshift.training.validation import compute_epoch_scores
from tests.reference_implementations import plain_forward


def simulate_cohort(directory, **changes):
    simulate(directory, Simulation(kind="graded", slides=200, features=16, **changes))
    return bagshift.load_cohort(directory / "features", directory / "labels.csv", ordinal=True)


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    directory = tmp_path_factory.mktemp("graded")
    write_store(directory / "store", simulate_cohort(directory))
    return open_store(directory / "store")


def make_run(cohort, architecture="attention", objective="reference", seed=0, cap=96, **config):
    subsets = cohort.subset(cohort.ids[:110]), cohort.subset(cohort.ids[110:130])
    config = {
        "epochs": 10,
        "batch_size": 8,
        "learning_rate": 0.01,
        "hidden": 16,
        "attention": 8,
    } | config
    configuration = Configuration(architecture, Objective.parse(objective), 1.0)
    data = TrainValidationData(infer_cohort_task(cohort), *subsets, cap)
    return Run(data, configuration, seed, TrainingConfig(**config), ("budget(16)", "window(16)"))


def audit_test_slides(model, cohort, *selectors, **settings):
    test = cohort.subset(cohort.ids[130:])
    return bagshift.audit(model, test, selectors, allow_seen=True, **settings)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.slow
def test_each_architecture_learns_the_simulated_grades(cohort, architecture):
    model = fit(make_run(cohort, architecture, epochs=25, learning_rate=0.005, hidden=32))
    # Chance level is 0, with an SD of about 0.12 on these slides.
    assert audit_test_slides(model, cohort, cap=96, bootstrap=0).metrics["mean"][0] > 0.45


@pytest.mark.slow
def test_window_effect_vanishes_with_shuffled_coordinates(cohort, tmp_path):
    model, shuffled = (
        fit(make_run(cohort, cap=None)),
        simulate_cohort(tmp_path, shuffle_coords=True),
    )
    assert np.array_equal(cohort["sim_0150"].features, shuffled["sim_0150"].features)
    spatial_effect, null_effect = (
        audit_test_slides(model, variant, "window(64)", draws=20, bootstrap=300)
        .contrasts.query("baseline == 'budget(64)' and metric == 'qwk'")
        .iloc[0]
        for variant in (cohort, shuffled)
    )
    assert spatial_effect.high < -0.02
    assert null_effect.low < 0 < null_effect.high
    assert abs(null_effect.estimate) < 0.02


@pytest.mark.slow
def test_weights_are_reproducible_with_or_without_streaming(cohort, monkeypatch):
    run = make_run(cohort, "clam_sb", "matched+teacher", epochs=2, dropout=0.25)
    first_hash = hash_weights(fit(run))
    assert hash_weights(fit(replace(run, seed=1))) != first_hash
    monkeypatch.setattr(batches, "MAX_PRELOAD_BYTES", 0)
    torch.set_num_threads(2)
    assert hash_weights(fit(run)) == first_hash


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_weights_do_not_depend_on_the_chunk_size(cohort, precision, monkeypatch):
    run, weight_hashes = (
        make_run(cohort, objective="matched+teacher", epochs=2, precision=precision),
        set(),
    )
    for chunk_size in (1, 5, 32):
        monkeypatch.setattr(batches, "MAX_CHUNK_STEPS", chunk_size)
        weight_hashes.add(hash_weights(fit(run)))
    assert len(weight_hashes) == 1


@pytest.mark.slow
def test_epoch_equals_a_reference_loop_with_one_forward_per_view(cohort):
    run = make_run(cohort, objective="matched", epochs=1, batch_size=1, learning_rate=1e-3)
    torch.manual_seed(run.seed)
    model = build("attention", 16, 6, hidden=16, attention=8)
    forward, module = plain_forward(model), MILLightningModule(model, run)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=run.config.weight_decay)
    for batch in chain.from_iterable(module.loader):
        label = torch.tensor(int(run.data.train.table["label"][batch.slide_indices[0]]))
        reference_loss, *policy_losses = (
            cross_entropy(forward(batch.features[v]), label) for v in batch.views
        )
        optimiser.zero_grad()
        ((reference_loss + sum(policy_losses) / len(policy_losses)) / 2).backward()
        optimiser.step()
    features = torch.from_numpy(cohort[cohort.ids[-1]].features)
    torch.testing.assert_close(fit(run)(features), forward(features), rtol=0, atol=1e-4)


def test_optimizer_equals_torch_although_a_parameter_has_no_gradient_at_times():
    expected, actual = ([torch.nn.Parameter(torch.ones(size)) for size in (3, 5)] for _ in range(2))
    reference = torch.optim.AdamW(expected, 0.1, weight_decay=0.2, fused=True)
    optimiser = FusedAdamW(actual, 0.1, 0.2)
    for used_count in (1, 1, 2, 2, 1, 2):
        for parameters in (expected, actual):
            sum(parameter.cumsum(0).sin().sum() for parameter in parameters[:used_count]).backward()
        reference.step()
        reference.zero_grad()
        optimiser.apply_gradients()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_best_validation_epoch_is_kept(cohort):
    run = make_run(cohort, learning_rate=0.3, epochs=6)
    model = fit(run)
    curve = [epoch["val_qwk"] for epoch in model.card.training["history"]]
    assert max(curve) > curve[-1]
    assert compute_epoch_scores(model, run, "cpu")["qwk"] == max(curve)


def test_finished_run_is_freed_immediately(cohort, monkeypatch):
    modules, compute_loss = weakref.WeakSet(), MILLightningModule.compute_loss
    monkeypatch.setattr(
        MILLightningModule,
        "compute_loss",
        lambda module, batch: modules.add(module) or compute_loss(module, batch),
    )
    assert fit(make_run(cohort, epochs=1)).card.training["history"]
    assert not modules


def test_metadata_records_the_device(cohort):
    assert fit(make_run(cohort, epochs=1), "cpu").card.training["device"] == "cpu"


@pytest.mark.slow
def test_bfloat16_trains_float32_weights(cohort):
    model = fit(make_run(cohort, objective="matched", precision="bfloat16"))
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert audit_test_slides(model, cohort, bootstrap=0).metrics["mean"][0] > 0.6


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["reference", "matched+teacher"])
def test_interrupted_run_resumes_to_identical_weights(cohort, objective, tmp_path, monkeypatch):
    def fail_at_step_30(module, batch):
        epochs.append(module.current_epoch)
        if len(epochs) == 30:
            raise MemoryError
        return compute_loss(module, batch)

    run, epochs, compute_loss = (
        make_run(cohort, "clam_sb", objective, epochs=4, dropout=0.25),
        [],
        MILLightningModule.compute_loss,
    )
    uninterrupted = fit(run)
    monkeypatch.setattr(MILLightningModule, "compute_loss", fail_at_step_30)
    with pytest.raises(MemoryError):
        fit(run, resume_path=tmp_path / "run.ckpt")
    # The second iteration resumes a run that has finished its last epoch.
    for _ in range(2):
        resumed = fit(run, resume_path=tmp_path / "run.ckpt")
        assert (hash_weights(resumed), resumed.card) == (
            hash_weights(uninterrupted),
            uninterrupted.card,
        )
    assert epochs[30:] == [2] * 13 + [3] * 13


def test_ties_go_to_the_first_score():
    assert find_best_index([0.1, 0.3, 0.1 + 0.2]) == 1


def test_failed_trial_is_retried_and_the_grid_can_grow(tmp_path):
    storage = open_storage(tmp_path / "optuna.db")
    point = {"hidden": 8, "class_weights": True, "dropout": 0.0}
    sweep = Sweep(storage, "s", {name: [value] for name, value in point.items()})
    with pytest.raises(ZeroDivisionError):
        sweep.run(point, lambda: {"score": 1 / 0})
    assert sweep.outcomes(point) == []
    sweep.run(point, lambda: {"score": 0.5})
    extended_sweep = Sweep(
        storage, "s", {"hidden": [8, 64], "class_weights": [False], "dropout": [0.0, 0.1]}
    )
    extended_sweep.run(
        new_point := {"hidden": 64, "class_weights": False, "dropout": 0.1}, lambda: {"score": 1}
    )
    assert (extended_sweep.outcomes(point), extended_sweep.study.best_params) == (
        [{"score": 0.5}],
        new_point,
    )
    storage.engine.dispose()
