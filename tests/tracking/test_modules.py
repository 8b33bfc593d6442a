"""A user's module in the registry, as safetensors and source code."""

import json
import sys
from pathlib import Path

import factories
import numpy as np
import pytest
import torch
from lab_module import write_lab_files
from study import studies
from tracking.helpers import CHECKPOINT, get_audited_version, run_audit_command

import bagshift

OPTIONS = ("--model-args", '{"in_dim": 8}', "--weights", "lab.pt", "--register", "m")
SCRIPT = """
import bagshift, torch
model = bagshift.load_model("models:/m@audited", trust_code=True)
print(model(torch.eye(8)).tolist())
"""


@pytest.mark.slow
def test_registered_module_loads_elsewhere_and_only_if_trusted(directory, tmp_path):
    expected = write_lab_files(directory).eval()(torch.eye(8)[None])["logits"][0].tolist()
    run_audit_command(*OPTIONS, model="lab_mil.py:LabMIL")
    version_directory = Path.from_uri(get_audited_version().source)
    names = studies.read_files(version_directory).keys()
    assert {"artifacts/source/lab_mil.py", "artifacts/source/lab_layers.py"} <= names
    assert not [name for name in names if name.endswith((".pkl", ".pt", ".pth", ".pyc"))]
    for path in directory.glob("lab[_.]*"):
        path.unlink()

    with pytest.raises(bagshift.InputError, match="trust_code=True"):
        bagshift.load_model("models:/m@audited")
    (tmp_path / "elsewhere").mkdir()
    environment = studies.make_environment(
        MLFLOW_TRACKING_URI=f"sqlite:///{directory}/mlruns/mlflow.db"
    )
    output = studies.run_program(
        tmp_path / "elsewhere", sys.executable, "-c", SCRIPT, env=environment
    )
    np.testing.assert_allclose(json.loads(output.splitlines()[-1]), expected, rtol=1e-6)
    output = run_audit_command("--trust-code", "--register", "m", model="models:/m@audited")
    assert "Version 1 of m" in output

    with (version_directory / "artifacts/source/lab_layers.py").open("a") as file:
        file.write("# edited")
    with pytest.raises(bagshift.InputError, match="not the code that was audited"):
        bagshift.load_model("models:/m@audited", trust_code=True)


def test_factory_that_reads_a_file_is_refused_before_the_audit(directory):
    write_lab_files(directory)
    with pytest.raises(bagshift.InputError, match=r"from its source code alone.*lab\.pt"):
        run_audit_command("--register", "m", model="lab_mil.py:load")
    assert not Path("out/summary.json").exists()


@pytest.mark.slow
def test_module_that_needs_code_that_was_not_stored_is_never_registered(directory):
    write_lab_files(directory)
    path = directory / "lab_mil.py"
    dynamic_import = 'GatedAttention = __import__("lab_layers").GatedAttention'
    path.write_text(
        path.read_text().replace("from lab_layers import GatedAttention", dynamic_import)
    )
    with pytest.raises(bagshift.InputError, match=r"was not registered.*lab_layers"):
        run_audit_command(*OPTIONS, model="lab_mil.py:LabMIL")
    assert studies.summarize_mlflow(directory)[1] == 0


@pytest.mark.slow
@pytest.mark.parametrize("keywords", [{"nystrom": "current"}, {"average": True}, {"weights": "a"}])
def test_option_that_a_registered_model_would_ignore_is_refused(keywords):
    run_audit_command("--register", "m", model=CHECKPOINT)
    with pytest.raises(bagshift.InputError, match=next(iter(keywords))):
        bagshift.load_model("models:/m@audited", **keywords)


def test_training_logs_its_parameters_and_curves(directory):
    cohort = factories.make_cohort(16, split=["train", "train", "val", "val"] * 4)
    model = bagshift.train(write_lab_files(directory), cohort, epochs=2, alpha=2, mlflow=True)
    query = "SELECT value FROM metrics WHERE key = 'train_loss' ORDER BY step"
    expected = [epoch["train_loss"] for epoch in model.card.training["history"]]
    assert [value for (value,) in studies.query_mlflow(directory, query)] == pytest.approx(expected)
    assert ("alpha", "2.0") in studies.query_mlflow(directory, "SELECT key, value FROM params")
    assert list(studies.summarize_mlflow(directory)[0].values()) == ["FINISHED"]
