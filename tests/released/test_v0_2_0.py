"""What users stored with release 0.2.0 opens whole, and gives the same decisions."""

import json
import tarfile
from pathlib import Path

import pandas as pd
import pytest
import torch

import bagshift
from bagshift.models.checkpoint import save_model

ARCHIVE = Path(__file__).parent / "v0_2_0/files.tar.xz"


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Unpack the files, change into their directory, and return the recorded values."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path / "files")
    monkeypatch.syspath_prepend(tmp_path / "files")
    return json.loads(Path("expected.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["audit", "plan", "comparison"])
def test_result_opens_with_every_table_and_survives_saving(expected, name):
    result = bagshift.load_result(name)
    for table_name, recorded in expected["tables"][name].items():
        table = result.tables[table_name][recorded["columns"]]
        assert len(table) == recorded["rows"], table_name
        sums = table[list(recorded["sums"])].sum().astype(float).to_dict()
        assert sums == pytest.approx(recorded["sums"], rel=1e-6), table_name
    assert "slides" in repr(result)
    Path("copy").mkdir()
    result.write_tables(Path("copy"))
    assert bagshift.load_result("copy").summary == result.summary


@pytest.mark.slow
@pytest.mark.parametrize("name", ["audit", "plan"])
def test_audit_is_analysed_to_the_same_contrasts(expected, name):
    stored = bagshift.load_result(name).contrasts
    repeated = bagshift.analyse(name).contrasts.merge(stored.iloc[:, :3])
    pd.testing.assert_frame_equal(repeated[stored.columns], stored, atol=1e-6)


def test_store_and_checkpoint_give_the_same_logits_and_provenance(expected):
    cohort, model = bagshift.load_cohort("store"), bagshift.load_model("checkpoint.safetensors")
    assert {bag.id: bag.fingerprint for bag in cohort} == expected["fingerprints"]
    for slide_id, logits in expected["logits"].items():
        with torch.no_grad():
            actual = model(torch.from_numpy(cohort[slide_id].features))
        assert actual.tolist() == pytest.approx(logits, abs=1e-5)
    provenance = model.card.provenance
    assert sorted(provenance.hashes) == expected["card"]["trained_on"]
    assert provenance.is_complete
    assert provenance.match_ids("training", "patient_id", ["patient s00", "patient s63"]) == [
        "patient s00"
    ]
    save_model(model, "upgraded.safetensors")
    assert bagshift.load_model("upgraded.safetensors").card == model.card
    assert min(provenance.hashes).encode() not in Path("upgraded.safetensors").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "source"),
    [("rule", "checkpoint.safetensors"), ("module_rule", "user_models.py:MeanClassifier")],
)
def test_rule_gives_the_same_answers_in_its_predict_directory(expected, name, source):
    model, cohort = bagshift.load_model(source), bagshift.load_cohort("store", split="test")
    with pytest.raises(bagshift.InputError, match="23 other slides"):
        bagshift.predict_all(model, cohort.subset(cohort.ids[:1]), f"{name}_answers", name)
    table = bagshift.predict_all(model, cohort, f"{name}_answers", name)
    assert table[list(expected["decisions"][name])].to_dict("list") == expected["decisions"][name]


@pytest.mark.slow
def test_rule_still_knows_its_calibration_slides(expected):
    model, cohort = bagshift.load_model("checkpoint.safetensors"), bagshift.load_cohort("store")
    result = bagshift.audit(model, cohort, "adaptive(rule)", draws=1, bootstrap=0)
    assert result.tables["stopping_rules"]["calibration_slides"].tolist() == [24]
