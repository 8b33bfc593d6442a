"""The snippets of each released manual run unchanged."""

from pathlib import Path

import pytest
from manual_runner import run_snippets

import bagshift


@pytest.mark.slow
@pytest.mark.parametrize("release", ["v0_1_0", "v0_2_0"])
def test_released_manual_runs_unchanged(tmp_path, release):
    text = (Path(__file__).parent / release / "snippets.txt").read_text(encoding="utf-8")
    run_snippets(text, tmp_path, is_quick=True)
    assert "brier" in set(bagshift.load_result(tmp_path / "extended").metrics["metric"])
