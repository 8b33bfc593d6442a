import json
from dataclasses import replace

import factories
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr

import bagshift
from bagshift import Bag, Cohort, selector


@pytest.fixture(scope="module")
def cohort_and_result(tmp_path_factory):
    """A cohort and its audit. Each positive but the last has its two leftmost columns annotated."""
    directory = tmp_path_factory.mktemp("outlines")
    cohort = factories.make_cohort(16, stage=["None", "Micro", "None", "Macro"] * 4)
    ring = [[0, 0], [512, 0], [512, 9999], [0, 9999], [0, 0]]
    polygon = {"type": "Polygon", "coordinates": [ring]}
    annotation = {
        "type": "Feature",
        "geometry": polygon,
        "properties": {"classification": {"name": "Tumor"}},
    }
    for slide_id in cohort.ids[1:-1:2]:
        (directory / f"{slide_id}.geojson").write_text(json.dumps([annotation]))
    cohort = replace(cohort, annotations=directory)
    settings = {"draws": 4, "bootstrap": 0, "stage": "stage", "scan": {"size": 8}, "cap": 50}
    return cohort, bagshift.audit(factories.make_model(), cohort, ["window(8)"], **settings)


@pytest.mark.slow
def test_retention_matches_a_direct_count(cohort_and_result):
    cohort, result = cohort_and_result
    probabilities = result.predictions.set_index(["slide_id", "selector", "draw"]).prob_1
    rows = []
    for slide_id, stage in cohort.table[["slide_id", "stage"]][1:-1:2].to_numpy():
        bag = cohort[slide_id]
        tumour = bag.coords[:, 0] < 512
        tumour_count = tumour[selector("reference")(bag, cap=50)].sum()
        for draw in range(4):
            fraction = tumour[selector("window(8)")(bag, draw, cap=50)].sum() / tumour_count
            shift = (
                probabilities[slide_id, "window(8)", draw] - probabilities[slide_id, "reference", 0]
            )
            rows.append((stage, fraction, shift))
    views = pd.DataFrame(rows, columns=["stage", "fraction", "shift"])
    actual = result.tables["retention"].query("selector == 'window(8)'").set_index("stage")
    assert actual.retention["Micro"] == (views.fraction[views.stage == "Micro"] > 0).mean()
    assert actual.spearman["all"] == pytest.approx(
        spearmanr(views.fraction, views["shift"]).statistic
    )


def test_unannotated_positive_is_excluded_only_from_retention(cohort_and_result):
    _, result = cohort_and_result
    assert result.tables["retention"].slides[0] == 7
    assert result.metrics.slides[0] == 16
    assert any("without an annotation: 1 ('s015')" in note for note in result.summary["notes"])


def test_the_scan_gives_exact_retention(cohort_and_result):
    cohort, result = cohort_and_result
    coords = cohort["s001"].coords[selector("reference")(cohort["s001"], cap=50)]
    windows = np.argsort(((coords[:, None] - coords) ** 2).sum(2), kind="stable")[:, :8]
    assert result.tables["scan"].retention[1] == (coords[windows, 0] < 512).any(axis=1).mean()


def test_examples_follow_their_rules(cohort_and_result):
    _, result = cohort_and_result
    first_draw = result.predictions.query("draw == 0").pivot(
        index="slide_id", columns="selector", values="prob_1"
    )
    gap = (first_draw["budget(8)"] - first_draw["window(8)"])[1::4]
    examples = result.tables["examples"].set_index("role").slide_id
    assert examples["lesion"] == gap.sort_values().index[1]
    positives = first_draw[1::2]
    unchanged = positives[(positives["window(8)"] > 0.5) == (positives["reference"] > 0.5)]
    assert examples["boundary"] == (unchanged["window(8)"] - unchanged["reference"]).abs().idxmin()


@pytest.mark.slow
def test_retention_of_real_camelyon16_lesions(public_data):
    directory = public_data / "camelyon16_lesions"
    expected = pd.read_csv(directory / "expected.csv").set_index("slide_id").sort_index()
    bags = []
    for slide_id, patches in expected.patches.items():
        with h5py.File(directory / f"coords/{slide_id}.h5") as file:
            bags.append(
                Bag(slide_id, np.ones((patches, factories.FEATURE_DIM)), file["coords"][()])
            )
    cohort = Cohort.of(bags, [1] * len(bags))
    table = cohort.table.assign(stage=expected.stage.tolist())
    cohort = replace(cohort, table=table, annotations=directory / "annotations")
    settings = {"draws": 100, "bootstrap": 0, "stage": "stage", "scan": {"size": 128}}
    tables = bagshift.audit(factories.make_model(), cohort, ["window(128)"], **settings).tables
    assert tables["scan"].retention.tolist() == pytest.approx(
        expected.p_window_128.tolist(), abs=1e-3
    )
    sampled = tables["retention"].set_index(["selector", "stage"]).retention
    for stage, rows in expected.groupby("stage"):
        assert sampled["budget(128)", stage] == pytest.approx(rows.p_budget_128.mean(), abs=0.02)
        assert sampled["window(128)", stage] == pytest.approx(rows.p_window_128.mean(), abs=0.02)
