"""CUDA against the CPU. These tests are skipped without a GPU."""

import factories
import numpy as np
import pandas as pd
import pytest
import torch
from slides.factories import TISSUE_BOX, read_dataset, render_slide, save_encoder, write_slide

import bagshift
from bagshift.config.training import Configuration, Objective, TrainingConfig
from bagshift.models.catalogue import ARCHITECTURES
from bagshift.models.checkpoint import hash_weights
from bagshift.slides.extraction import extract
from bagshift.tasks.resolution import infer_cohort_task
from bagshift.training.fit import fit
from bagshift.training.run import Run, TrainValidationData

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = "cpu", "cuda"


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_audit_predictions_match_cpu(architecture):
    model, cohort = factories.make_model(architecture), factories.make_cohort(slides=6)
    settings = {"draws": 2, "bootstrap": 0, "scan": {"size": 8, "anchors": 8}}
    cpu_result, gpu_result = (
        bagshift.audit(model, cohort, ["window(8)"], device=device, **settings)
        for device in DEVICES
    )
    pd.testing.assert_frame_equal(gpu_result.predictions, cpu_result.predictions, rtol=0, atol=1e-5)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_training_matches_cpu_and_is_deterministic(architecture):
    cohort = factories.make_cohort()
    data = TrainValidationData(
        infer_cohort_task(cohort), cohort.subset(cohort.ids[:16]), cohort.subset(cohort.ids[16:])
    )
    configuration = Configuration(architecture, Objective("matched"), 1.0)
    run = Run(
        data,
        configuration,
        0,
        TrainingConfig(epochs=1, hidden=16, attention=8, dropout=0),
        ("window(8)",),
    )
    cpu_result, gpu_result, repeated_result = (
        fit(run, device) for device in (*DEVICES, DEVICES[1])
    )
    bag = cohort[cohort.ids[0]]
    actual, expected = (
        factories.predict_probabilities(model, bag, np.arange(len(bag)))
        for model in (gpu_result, cpu_result)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-2)
    assert hash_weights(repeated_result) == hash_weights(gpu_result)


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 1e-4), ("float16", 5e-3), ("bfloat16", 3e-2)]
)
def test_extracted_features_match_cpu(tmp_path, precision, tolerance):
    for seed in range(6):
        write_slide(tmp_path / f"slides/{seed}.tiff", render_slide(TISSUE_BOX, seed=seed))
    options = {"encoder": save_encoder(tmp_path / "encoder"), "patch_px": 64, "batch_size": 5}
    expected = extract(tmp_path / "slides", tmp_path / "cpu", device="cpu", **options)
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    actual = extract(
        tmp_path / "slides", tmp_path / "cuda", device=gpus, precision=precision, **options
    )
    assert actual.written == list("012345")
    for slide_id in actual.written:
        reference = read_dataset(expected, slide_id)
        errors = np.linalg.norm(read_dataset(actual, slide_id) - reference, axis=1)
        assert (errors / np.linalg.norm(reference, axis=1)).max() < tolerance


class CustomModule(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.score = torch.nn.Linear(factories.FEATURE_DIM, 16), torch.nn.Linear(16, 1)
        self.head = torch.nn.Linear(16, 2)

    def forward(self, features):
        hidden = self.embed(features).relu()
        return self.head(self.score(hidden).softmax(0).T @ hidden)


@pytest.mark.parametrize(
    ("module_device", "device"), [("cpu", "cuda"), ("cuda", "auto"), ("cuda", "cpu")]
)
def test_custom_module_is_audited_from_any_device(module_device, device):
    module, cohort = CustomModule(), factories.make_cohort(slides=4, patches=300)
    settings = {"draws": 2, "bootstrap": 0, "scan": {"size": 8}}
    cpu_result = bagshift.audit(module, cohort, ["window(8)"], device="cpu", **settings)
    gpu_result = bagshift.audit(
        module.to(module_device), cohort, ["window(8)"], device=device, **settings
    )
    pd.testing.assert_frame_equal(gpu_result.predictions, cpu_result.predictions, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("task", "outputs"), [("regression", 1), ("survival", 4)])
def test_regression_and_survival_ensembles_match_cpu(task, outputs):
    bags, values = list(factories.make_cohort()), np.arange(24) % 7 + 1.0
    targets = {"times": values, "events": values < 6} if task == "survival" else {"labels": values}
    cohort = bagshift.Cohort.of(bags, task=task, **targets)
    cohort.table[["n_patches", "n_features"]] = [(len(bag), factories.FEATURE_DIM) for bag in bags]
    data = TrainValidationData(
        infer_cohort_task(cohort), cohort.subset(cohort.ids[:16]), cohort.subset(cohort.ids[16:])
    )
    configuration = Configuration("attention", Objective("matched"), 1.0)
    run = Run(
        data,
        configuration,
        0,
        TrainingConfig(epochs=1, hidden=16, attention=8, dropout=0),
        ("window(8)",),
    )
    models = [fit(run, device) for device in DEVICES]
    assert [model.n_outputs for model in models] == [outputs] * 2
    cpu_result, gpu_result = (
        bagshift.audit(members, data.validation, [], ensemble=True, device=device).predictions.value
        for members, device in zip((models[:1], models), DEVICES, strict=True)
    )
    np.testing.assert_allclose(gpu_result, cpu_result, atol=1e-2)


def test_certificate_and_early_exit_match_cpu():
    cohort = factories.make_cohort(slides=60)
    bag, model = cohort[cohort.ids[0]], factories.make_model()
    rules = [bagshift.calibrate(model, cohort, 0.2, device=device) for device in DEVICES]
    expected = bagshift.predict(model, bag, rule=rules[0]), bagshift.certify(model, bag, 8)
    model.cuda()
    assert bagshift.predict(model, bag, rule=rules[1]).rows.tolist() == expected[0].rows.tolist()
    actual = bagshift.certify(model, bag, 8).min_margin
    assert actual == pytest.approx(expected[1].min_margin, abs=1e-5)
