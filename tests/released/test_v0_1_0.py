"""What users stored with release 0.1.0 opens whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import bagshift
from bagshift.data.store import open_store
from bagshift.models.checkpoint import read_model
from bagshift.slides.extraction import extract
from bagshift.slides.settings import ExtractSettings
from bagshift.slides.tiled import Extractor

FIXTURE_DIRECTORY = Path(__file__).parent / "v0_1_0"
RECORDED = json.loads((FIXTURE_DIRECTORY / "recorded.json").read_text())


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "v0_1_0")


def assert_matches_record(bag, recorded):
    assert list(bag.features.shape) == recorded["shape"]
    assert np.abs(bag.features).sum(dtype=float) == pytest.approx(recorded["features"], rel=1e-9)
    assert bag.coords.sum(axis=0).tolist() == recorded["coords"]
    for name in ("step", "mpp", "fingerprint"):
        assert getattr(bag, name) == recorded[name]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


def rerun_extraction(directory, encoder, **overrides):
    location = str(directory / "encoders" / encoder)
    settings = ExtractSettings(encoder=location, target_mpp=4, patch_px=32, **overrides)
    return extract(directory / "slides", directory / "extracted", settings)


def test_audit_opens_with_every_table(directory):
    result = bagshift.load_result(directory / "audit")
    for name, recorded in RECORDED["audit"].items():
        table = result.tables[name][recorded["columns"]]
        assert len(table) == recorded["rows"], name
        sums = table[list(recorded["sums"])].sum().astype(float).to_dict()
        assert sums == pytest.approx(recorded["sums"], rel=1e-6), name
    [gate] = result.summary["gates"]
    assert (gate["selector"], result.gates_passed) == ("window(8)", False)


def test_store_opens_with_its_bags_and_columns(directory):
    cohort = open_store(directory / "store")
    assert list(cohort.ids) == list(RECORDED["store"])
    for name, recorded in RECORDED["store"].items():
        assert_matches_record(cohort[name], recorded)
    assert cohort.table["patient_id"].tolist() == [f"p{i // 2}" for i in range(12)]
    assert cohort.table["label"].tolist() == list("001100110011")
    assert cohort.table["site"].tolist() == list("AAAAAABBBBBB")


@pytest.mark.parametrize("read", [bagshift.load_model, read_model])
def test_checkpoint_gives_the_same_logits_and_knows_its_training_slides(directory, read):
    model, cohort = read(directory / "checkpoint.safetensors"), open_store(directory / "store")
    for name, logits in RECORDED["logits"].items():
        with torch.no_grad():
            actual = model(torch.from_numpy(cohort[name].features))
        assert actual.tolist() == pytest.approx(logits, abs=1e-5)
    assert list(model.card.classes) == RECORDED["card"]["classes"]
    assert sorted(model.card.provenance.hashes) == RECORDED["card"]["trained_on"]


@pytest.mark.parametrize("encoder", RECORDED["extracted"])
def test_extracted_features_open(directory, encoder):
    cohort = bagshift.load_cohort(directory / f"extracted/features_{encoder}")
    for name, recorded in RECORDED["extracted"][encoder].items():
        assert_matches_record(cohort[name], recorded)
        assert cohort[name].thumbnail.name == f"{name}.jpg"


def test_extraction_resumes_and_keeps_existing_files(directory):
    before = read_files(directory / "extracted")
    shutil.copyfile(directory / "slides/a.tiff", directory / "slides/c.tiff")
    result = rerun_extraction(directory, "whole")
    assert (result.skipped, result.written) == (["a", "b"], ["c"])
    assert before.items() <= read_files(directory / "extracted").items()
    old, new = (bagshift.read_bag(result.features / f"{name}.h5") for name in "ac")
    np.testing.assert_array_equal(new.coords, old.coords)
    np.testing.assert_allclose(new.features, old.features, atol=1e-5)


def test_bags_made_without_an_encoders_crop_are_archived_and_can_be_resumed(directory, caplog):
    before = read_files(directory / "extracted/features_cropping")
    result = rerun_extraction(directory, "cropping")
    assert result.written == ["a", "b"]
    assert "(crop_share=1.0)" in caplog.text
    assert sorted(read_files(result.earlier[0]).values()) == sorted(before.values())
    assert rerun_extraction(directory, "cropping", crop_share=1).skipped == ["a", "b"]
    assert read_files(result.features) == before


@pytest.mark.parametrize("encoder", RECORDED["extracted"])
def test_extracted_bags_record_makes_the_same_features_from_its_slide(directory, encoder):
    bag = bagshift.read_bag(directory / f"extracted/features_{encoder}/a.h5")
    settings = ExtractSettings.from_record(bag.extraction, str(directory / "encoders" / encoder))
    with Extractor.load(settings).open(directory / "slides/a.tiff") as slide:
        repeated = slide.bag()
    assert repeated.extraction == bag.extraction
    np.testing.assert_allclose(repeated.features, bag.features, atol=1e-5)


@pytest.mark.slow
def test_saving_over_an_audit_loses_no_edit(directory):
    result = bagshift.load_result(directory / "audit")
    with (directory / "audit/slides.csv").open("a") as file:
        file.write("my note")
    result.save(directory / "audit")
    assert (directory / "audit/kept-1/slides.csv").read_text().endswith("my note")
    pd.testing.assert_frame_equal(bagshift.load_result(directory / "audit").metrics, result.metrics)
    assert "window(8)" in (directory / "audit/report.html").read_text(encoding="utf-8")
