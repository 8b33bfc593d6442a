import logging

import pytest
from study import studies

from bagshift.report.results import AuditResult


@pytest.fixture(scope="session", autouse=True)
def _unset_tracking_uri():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        yield


@pytest.fixture(autouse=True)
def _capture_info_messages(caplog):
    caplog.set_level(logging.INFO, "bagshift")


@pytest.fixture(scope="session")
def finished(tmp_path_factory, _unset_tracking_uri):
    """The tiny study, run once without interruption. Tests read it, and change only copies."""
    directory = studies.create_tiny_study(tmp_path_factory.mktemp("finished") / "the study")
    studies.run_stages(directory)
    return directory


@pytest.fixture
def study(finished, tmp_path):
    return studies.copy_study(finished, tmp_path / "a copy")


@pytest.fixture
def no_pages(monkeypatch):
    """Skip the figures, which take longer than all the rest of a tiny study."""

    def write_without_figures(result, directory):
        result.write_tables(directory)
        (directory / "report.html").write_text("<!doctype html>")

    monkeypatch.setattr(AuditResult, "write", write_without_figures)
