"""The paper's CAMELYON16 figures beside ours, on real tissue grids with oracle features.

It reads `camelyon16_tiles` in BAGSHIFT_TEST_DATA, which docs/validation.md describes. A tile's two
features are its non-tumour and tumour fractions, from the pathologists' annotations. The model is a
simulated ideal detector, so its sensitivity is the lesion retention of a selector.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import torch

import bagshift

DRAW_COUNT = 100
DETECTOR_LOGIT = 10.0
BUDGET, WINDOW = "budget(128)", "window(128)"
LARGEST_COMPONENT, COMPONENT_CONTROL = "components(1)", "matched(components(1))"
MEAN, UNION, UNION_CONTROL = (
    f"mean({WINDOW}, 5)",
    f"union({WINDOW}, 5)",
    f"matched(union({WINDOW}, 5))",
)

# The paper's figures, in percent or percentage points.
PAPER_RETENTION = {
    ("macro", BUDGET): 100.0,
    ("macro", WINDOW): 42.9,
    ("micro", BUDGET): 52.6,
    ("micro", WINDOW): 10.0,
    ("micro", LARGEST_COMPONENT): 74.1,
    ("micro", COMPONENT_CONTROL): 99.6,
    ("micro", "components(5)"): 100.0,
}
PAPER_MEDIAN_COVERAGE = {LARGEST_COMPONENT: 44.9, "components(2)": 79.8}
PAPER_CONTRASTS = {
    ("auroc", WINDOW, BUDGET): -19.72,
    ("auroc", LARGEST_COMPONENT, COMPONENT_CONTROL): -5.62,
    ("auroc", UNION, UNION_CONTROL): -8.51,
    ("auroc", UNION, MEAN): 1.43,
    ("balanced_accuracy", UNION, MEAN): 18.78,
}


def detect_tumour(features: torch.Tensor) -> torch.Tensor:
    """Return the logits (normal, tumour), which are positive if any tile overlaps tumour."""
    return torch.tensor([0.0, DETECTOR_LOGIT if features[:, 1].any() else -DETECTOR_LOGIT])


def audit_ideal_detector(directory: Path, draw_count: int = DRAW_COUNT) -> bagshift.AuditResult:
    cohort = bagshift.load_cohort(
        directory / "features",
        directory / "labels.csv",
        classes=["normal", "tumor"],
        patient_column="slide_id",
        split="test",
    )
    selectors = [
        *(selector for _, selector in PAPER_RETENTION),
        *PAPER_MEDIAN_COVERAGE,
        *(selector for _, *pair in PAPER_CONTRASTS for selector in pair),
    ]
    return bagshift.audit(
        detect_tumour,
        cohort,
        selectors,
        controls=False,
        draws=draw_count,
        bootstrap=0,
        stage="stage",
    )


def compare_with_paper(result: bagshift.AuditResult) -> Iterator[tuple[str, float, float]]:
    """Yield each figure's label, our value and the paper's, in percent or percentage points."""
    tables = result.tables
    by_stage = tables["stage_metrics"].set_index(["metric", "value", "selector"])["mean"]
    for (stage, selector), paper_value in PAPER_RETENTION.items():
        value = by_stage["sensitivity", stage, selector]
        yield f"Retention of {stage}metastases, {selector}", 100 * value, paper_value
    coverage = tables["selectors"].set_index("selector")["median_coverage"]
    for selector, paper_value in PAPER_MEDIAN_COVERAGE.items():
        yield f"Median fraction of patches, {selector}", 100 * coverage[selector], paper_value
    contrasts = tables["contrasts"].set_index(["metric", "selector", "baseline"])["estimate"]
    for (metric, selector, baseline), paper_value in PAPER_CONTRASTS.items():
        label = f"Ideal detector's {metric}, {selector} − {baseline}"
        yield label, 100 * contrasts[metric, selector, baseline], paper_value


def run() -> Iterator[tuple[str, str]]:
    if not (data_directory := os.environ.get("BAGSHIFT_TEST_DATA")):
        yield "paper", "not run, since BAGSHIFT_TEST_DATA is not set"
        return
    result = audit_ideal_detector(Path(data_directory, "camelyon16_tiles"))
    yield "CAMELYON16 test slides, oracle features, simulated detector", "  ours  paper"
    for label, value, paper_value in compare_with_paper(result):
        yield label, f"{value:6.1f} {paper_value:6.1f}"
