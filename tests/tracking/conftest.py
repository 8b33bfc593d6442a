import sys

import factories
import pytest
import torch
from study import studies
from tracking.helpers import CHECKPOINT

from bagshift.report.results import AuditResult
from bagshift.tracking.store import connect

MLFLOW_VARIABLES = ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI")


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """A cohort, a CLAM checkpoint and an empty store, whose tables take seconds to create."""
    directory = tmp_path_factory.mktemp("tracking")
    studies.write_cohort(directory, roles=["test"] * 32)
    torch.save(make_clam_weights(), directory / CHECKPOINT)
    with pytest.MonkeyPatch.context() as patch:
        for name in MLFLOW_VARIABLES:
            patch.delenv(name, raising=False)
        patch.chdir(directory)
        with connect():
            return directory


@pytest.fixture(autouse=True)
def directory(empty_store, tmp_path, monkeypatch):
    """The working directory: a copy of `empty_store`. Audits write no report page."""
    for name in MLFLOW_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(sys, "path", list(sys.path))  # Loading a pyfunc model prepends its code.
    monkeypatch.setattr(AuditResult, "write", AuditResult.write_tables)
    monkeypatch.chdir(studies.copy_study(empty_store, tmp_path / "project"))
    return tmp_path / "project"


def make_clam_weights():
    """Return a CLAM-SB state dict with CLAM's names, which detects the focal signal."""
    shapes = {
        "attention_net.0": (16, factories.FEATURE_DIM),
        "attention_net.3.attention_a.0": (8, 16),
        "attention_net.3.attention_b.0": (8, 16),
        "attention_net.3.attention_c": (1, 8),
        "classifiers": (2, 16),
        "instance_classifiers.0": (2, 16),
        "instance_classifiers.1": (2, 16),
    }
    torch.manual_seed(0)
    weights = {f"{name}.weight": torch.randn(shape) / 3 for name, shape in shapes.items()}
    weights["attention_net.0.weight"][:2] = torch.eye(2, factories.FEATURE_DIM)
    weights["classifiers.weight"] = torch.eye(2, 16)
    return weights | {f"{name}.bias": torch.zeros(shape[0]) for name, shape in shapes.items()}
