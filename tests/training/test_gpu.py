"""Training on CUDA. This module imports neither DVC nor MLflow."""

import factories
import pytest
import torch
from lab_module import write_lab_files

import bagshift
from bagshift.models.checkpoint import hash_weights
from bagshift.selection.presets import REFERENCE
from bagshift.training import batches
from bagshift.training.module import MILLightningModule

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")

COHORT = factories.make_cohort(48)
TRAIN, VALIDATION = COHORT.subset(COHORT.ids[:32]), COHORT.subset(COHORT.ids[32:])


@pytest.fixture(params=["attention", "module"])
def model(request, tmp_path):
    return write_lab_files(tmp_path, p=0.0) if request.param == "module" else factories.make_model()


def train(model, device, **keywords):
    keywords |= {"selectors": ["window(8)"], "epochs": 3, "batch_size": 4, "cap": 50}
    return bagshift.train(model, TRAIN, validation=VALIDATION, device=device, **keywords)


@pytest.mark.parametrize(("free_fraction", "read_count"), [(0.0, 32), (1.0, 64)])
def test_minibatches_equal_those_of_the_cpu(free_fraction, read_count, monkeypatch):
    def make_loader():
        selectors = [REFERENCE, bagshift.selector("window(8)")]
        return batches.MinibatchLoader(TRAIN, selectors, 4, 0, 50, with_bags=True)

    def list_batches(loader):
        return [batch for loader.epoch in (0, 1) for chunk in loader for batch in chunk]

    monkeypatch.setattr(batches, "MIN_FREE_DEVICE_FRACTION", free_fraction)
    monkeypatch.setattr(batches, "MAX_CHUNK_STEPS", 1)
    expected_batches, loader, read_ids = list_batches(make_loader()), make_loader(), []
    read_bag, loader.device = bagshift.Cohort.__getitem__, torch.device("cuda", 0)
    monkeypatch.setattr(
        bagshift.Cohort,
        "__getitem__",
        lambda cohort, key: read_ids.append(key) or read_bag(cohort, key),
    )
    for actual, expected in zip(list_batches(loader), expected_batches, strict=True):
        assert actual.features.is_cuda
        assert torch.equal(actual.features.cpu(), expected.features)
        assert actual.views.rows.tolist() == expected.views.rows.tolist()
        assert actual.bags[0].coords.tolist() == expected.bags[0].coords.tolist()
    assert len(read_ids) == read_count


def test_training_agrees_with_the_cpu(model):
    actual, expected = (
        train(model, device, objective="matched+teacher") for device in ("cuda", "cpu")
    )
    assert actual.card.training["device"] == "cuda"
    assert all(weight.is_cpu for weight in actual.state_dict().values())
    assert not torch.are_deterministic_algorithms_enabled()
    for actual_epoch, expected_epoch in zip(
        actual.card.training["history"], expected.card.training["history"], strict=True
    ):
        assert actual_epoch["train_loss"] == pytest.approx(expected_epoch["train_loss"], rel=1e-3)


def test_interrupted_run_resumes_to_the_same_weights(model, tmp_path, monkeypatch):
    def fail_in_last_epoch(module, batch):
        if module.current_epoch == 2:
            raise MemoryError
        return compute_loss(module, batch)

    expected, compute_loss = train(model, "cuda"), MILLightningModule.compute_loss
    with monkeypatch.context() as patch:
        patch.setattr(MILLightningModule, "compute_loss", fail_in_last_epoch)
        with pytest.raises(MemoryError):
            train(model, "cuda", out=tmp_path / "tuned")
    assert hash_weights(train(model, "cuda", out=tmp_path / "tuned")) == hash_weights(expected)
