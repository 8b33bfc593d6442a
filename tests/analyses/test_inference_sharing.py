"""Inference reads each slide once, and encodes it once per model, for any set of analyses."""

from collections import Counter
from dataclasses import dataclass

import factories
import numpy as np
import pytest

import bagshift
from bagshift import Cohort
from bagshift.analyses.base import Analysis
from bagshift.models.architectures.attention import AttentionMIL
from bagshift.selection.base import Selector


@pytest.mark.parametrize(("patches", "encodings"), [(30, 1), (1200, 6)])
def test_slides_are_read_once_and_small_slides_are_batched(patches, encodings, monkeypatch):
    cohort, read_counts, row_counts = factories.make_cohort(6, patches=patches), Counter(), []
    read, encode = Cohort.__getitem__, AttentionMIL.encode
    monkeypatch.setattr(
        Cohort,
        "__getitem__",
        lambda self, slide_id: read_counts.update([slide_id]) or read(self, slide_id),
    )
    monkeypatch.setattr(
        AttentionMIL,
        "encode",
        lambda model, features, *_: row_counts.append(len(features)) or encode(model, features),
    )
    models = [factories.make_model(seed=0), factories.make_model(seed=1)]
    settings = {"cap": 20, "cap_check": True, "scan": {"size": 8}, "bootstrap": 0}
    result = bagshift.audit(models, cohort, ["window(8)"], **settings)
    assert "examples" in result.tables
    assert read_counts == dict.fromkeys(cohort.ids, 1)
    assert (len(row_counts), sum(row_counts)) == (
        2 * encodings,
        2 * cohort.table["n_patches"].sum(),
    )


@dataclass(frozen=True)
class BestPatch(Selector):
    name, reads_model = "best", True

    def draw(self, sampler, draws):
        scores = sampler.compute_decision_scores(list(sampler.whole[:, None]))
        return [np.array([(scores[:, 1] - scores[:, 0]).argmax()])] * len(draws)


def test_views_may_differ_between_models():
    models, cohort = (
        [factories.make_model(seed=0), factories.make_model(seed=1)],
        factories.make_cohort(3, patches=12),
    )
    table = bagshift.audit(models, cohort, [BestPatch()], draws=1, bootstrap=0).predictions
    expected = [
        max(factories.predict_probabilities(model, bag, [row])[1] for row in range(len(bag)))
        for model in models
        for bag in cohort
    ]
    assert table.query("selector == 'best'").prob_1.tolist() == pytest.approx(expected, abs=1e-6)


def test_per_slide_results_of_a_custom_analysis_are_saved(tmp_path):
    class Sizes(Analysis):
        name = "sizes"

        def on_slide(self, slide):
            return {"patches": len(slide.bag)}

        def tables(self, predictions, estimator):
            return {"largest": predictions.kept["sizes"].nlargest(1, "patches")}

    bagshift.audit(
        factories.make_model(), factories.make_cohort(4), [], analyses=[Sizes()]
    ).write_tables(tmp_path)
    reanalysed = bagshift.analyse(tmp_path, analyses=[Sizes()])
    assert reanalysed.tables["largest"].to_numpy().tolist() == [["s003", 63]]
