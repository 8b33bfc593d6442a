"""The sections of values, survival, embeddings and folds."""

from dataclasses import replace

import factories
import numpy as np
import pandas as pd
import pytest
from report.factories import (
    FAST_SETTINGS,
    get_headlines,
    make_mislabelled_audit,
    render_result,
)

import bagshift
from bagshift import Cohort
from bagshift.migrations import rebuild_slide_maps
from bagshift.report.audit_index import IndexedAudit
from bagshift.report.maps import WindowLegend

SCAN_SETTINGS = FAST_SETTINGS | {"scan": {"size": 8, "anchors": 10}}


def predict_mean_feature(features):
    return features[:, 1].mean().reshape(1)


def make_bags(slides=12):
    return [factories.make_focal_bag(f"s{index:02d}", index % 2, index) for index in range(slides)]


@pytest.mark.slow
def test_a_value_is_reported_in_its_own_units():
    cohort = Cohort.of(
        make_bags(), [0.8 * (index % 2) + index / 100 for index in range(12)], task="regression"
    )
    result = bagshift.audit(predict_mean_feature, cohort, ["window(8)"], **SCAN_SETTINGS)
    figures, page = render_result(result)
    views = result.predictions.query("selector == 'window(8)'")
    reference = (
        result.predictions.query("selector == 'reference'").groupby("slide_id").value.first()
    )
    shifts = (views.value - views.slide_id.map(reference)).abs()
    texts = get_headlines(result)
    assert (
        f"percentile of the absolute shift is {shifts.quantile(0.95):.3g}." in texts["Most serious"]
    )
    assert "CCC falls" in texts["Answer"]
    assert "the prediction runs over a range of" in texts["Every window"]
    assert sorted(figures["values"].axes[0].lines[0].get_ydata()) == sorted(views.value)
    assert "Keeps the decision" not in page

    anchors = result.tables["blind_spots"].query("slide_id == 's01'").dropna(subset="margin")
    nearest, *_, furthest = WindowLegend.from_audit(IndexedAudit(result)).categorize(anchors)
    assert nearest[anchors.margin.argmax()]
    assert furthest[anchors.margin.argmin()]

    unlabelled = bagshift.audit(
        predict_mean_feature,
        Cohort.of(make_bags()),
        ["window(8)"],
        task="regression",
        **FAST_SETTINGS,
    )
    assert f"moves by {shifts.mean():.3g} on average" in get_headlines(unlabelled)["Answer"]


@pytest.mark.slow
def test_survival_shows_each_risk_groups_share_alive():
    times = [(3 if index % 2 else 20) + index for index in range(12)]
    cohort = Cohort.of(make_bags(), task="survival", times=times, events=[1] * 12)
    result = bagshift.audit(predict_mean_feature, cohort, ["window(8)"], **SCAN_SETTINGS)
    figures, page = render_result(result)
    assert "At time 17, survival is 100% at low risk and 0% at high risk on the reference" in page
    assert "the flip rate is" in get_headlines(result)["Answer"]
    assert (
        "otherwise predicted “high risk” are predicted “low risk”"
        in get_headlines(result)["Most serious"]
    )
    assert {"survival", "values"} <= set(figures)


@pytest.mark.slow
def test_embedding_distance_is_reported():
    result = bagshift.audit(
        lambda x: x.mean(0),
        Cohort.of(make_bags()),
        ["window(8)"],
        task="embedding",
        **FAST_SETTINGS,
    )
    _, page = render_result(result)
    distance = result.metrics.set_index(["selector", "metric"])["mean"]["window(8)"].iloc[0]
    assert f"moves by a cosine distance of {distance:.3g}" in page


@pytest.mark.slow
def test_folds_plot_shows_each_fold_and_the_pooled_change():
    cohort = factories.make_cohort(24)
    folds = [cohort.subset(cohort.ids[:16]), cohort.subset(cohort.ids[8:])]
    models = [factories.make_model(seed=seed) for seed in (0, 1)]
    result = bagshift.audit(models, folds, ["window(8)"], **SCAN_SETTINGS)
    figures, page = render_result(result)
    condition = "selector == 'window(8)' and baseline == 'reference' and metric == 'auroc'"
    expected = [
        *result.tables["fold_contrasts"].query(condition).estimate,
        *result.contrasts.query(condition).estimate,
    ]
    points = [line.get_xdata()[0] for line in figures["folds"].axes[0].lines[2:7:2]]
    assert points == pytest.approx(np.multiply(expected, 100))
    assert "pooled over 2 folds" in page
    slides = result.sections()[0].blocks[0].frame
    assert sorted(slides["Slide"]) == cohort.ids
    assert slides["Prediction"].notna().all()


def test_slide_table_uses_the_threshold():
    result = bagshift.audit(
        factories.make_detector(), factories.make_cohort(8), [], threshold=0.99, **FAST_SETTINGS
    )
    assert set(result.sections()[0].blocks[0].frame["Prediction"]) == {"0"}
    assert result.summarize().subject.endswith("Its threshold is 0.99.")


@pytest.mark.slow
def test_an_audit_without_slide_maps_draws_what_it_has():
    result = make_mislabelled_audit()
    rebuilt = pd.DataFrame(rebuild_slide_maps(result.tables))
    old = replace(result, tables=result.tables | {"slide_maps": rebuilt})
    maps = [entry.sections()[0].blocks[0].data()["maps"] for entry in (old, result)]
    assert all("worst" in entry["layers"] for entry in maps[0])
    assert [entry["width"] for entry in maps[0]] == [entry["width"] for entry in maps[1]]
