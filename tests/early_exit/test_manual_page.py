from pathlib import Path

import pandas as pd
import pytest
from manual_runner import run_snippets

PAGE = Path(__file__).parents[2] / "docs/reading-less.md"


@pytest.mark.slow
def test_page_runs_alone_from_calibration_to_monitoring(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    run_snippets(PAGE.read_text("utf-8"), tmp_path)
    answers = pd.read_csv(tmp_path / "answers/monday/answers.csv")
    rates = pd.read_csv(tmp_path / "monitoring/rates.csv")
    assert set(answers["answer"]) == set(rates["decision"]) == {"LUAD", "LSCC"}
    assert 0 < rates["patients"][rates["column"].isna()].sum() <= answers["full_decision"].count()
    assert set(rates["value"].dropna()) == {"A", "B"}
