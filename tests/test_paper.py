"""The comparison with the paper's CAMELYON16 figures, against closed forms."""

import pandas as pd
import pytest
from scipy.stats import hypergeom

from benchmarks import paper

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def figures(public_data):
    result = paper.audit_ideal_detector(public_data / "camelyon16_tiles", draw_count=20)
    return {label: value for label, value, _ in paper.compare_with_paper(result)}


@pytest.mark.parametrize("stage", ["macro", "micro"])
def test_budget_retention_is_hypergeometric(figures, public_data, stage):
    slides = pd.read_csv(public_data / "camelyon16_tiles/labels.csv").query("stage == @stage")
    expected = 100 * hypergeom.sf(0, slides.tile_count, slides.tumor_tile_count, 128).mean()
    actual = figures[f"Retention of {stage}metastases, budget(128)"]
    assert actual == pytest.approx(expected, abs=4)  # About two standard errors, for 540 views.


def test_ideal_auroc_changes_by_half_the_change_in_retention(figures):
    slide_counts = {"macro": 21, "micro": 27}
    window, budget = (
        sum(
            count * figures[f"Retention of {stage}metastases, {selector}"]
            for stage, count in slide_counts.items()
        )
        / sum(slide_counts.values())
        for selector in ("window(128)", "budget(128)")
    )
    actual = figures["Ideal detector's auroc, window(128) − budget(128)"]
    assert actual == pytest.approx((window - budget) / 2)
