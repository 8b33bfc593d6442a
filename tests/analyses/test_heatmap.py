import json

import numpy as np
import pandas as pd
import pytest
import torch
from factories import FEATURE_DIM, make_cohort, make_detector, make_grid_bag, make_model
from matplotlib.figure import Figure
from scipy.special import logit
from torch import nn

import bagshift
from bagshift import Bag, InputError

BAG = make_grid_bag(patches=50, bounds_origin=(100, 200))
FEATURES = torch.from_numpy(BAG.features)


class Attention(nn.Module):
    """Attention with a linear head. `pack` builds the return value."""

    def __init__(self, pack=lambda logits, **_: logits, heads=1, mixes=False, head=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.score = nn.Linear(FEATURE_DIM, 12), nn.Linear(12, heads)
        self.head = head or nn.Linear(12, 3)
        self.pack, self.mixes = pack, mixes

    def compute_scores(self, features):
        hidden = self.embed(features + features.roll(1, 0) if self.mixes else features)
        return hidden, 3 * self.score(hidden.tanh())

    def forward(self, features):
        hidden, scores = self.compute_scores(features)
        weights = scores.softmax(0)
        logits = self.head(weights.mean(1) @ hidden)
        return self.pack(logits, scores=scores, weights=weights, instances=self.head(hidden))

    @torch.no_grad()
    def get_expected_attention(self):
        return self.compute_scores(FEATURES)[1].softmax(0).mean(1).numpy()


@pytest.mark.parametrize("architecture", ["attention", "clam_sb", "clam_mb"])
@torch.no_grad()
def test_contributions_are_the_terms_of_the_margin(architecture):
    model = make_model(architecture, classes=3)
    result = bagshift.heatmap(model, BAG)
    hidden, scores = model.net(FEATURES)
    terms = scores.softmax(0) * model.head(hidden)
    first, second = model(FEATURES).argsort(descending=True)[:2]
    assert (result.decision, result.runner_up) == (str(int(first)), str(int(second)))
    expected = terms[:, first] - terms[:, second]
    np.testing.assert_allclose(result.table["contribution"], expected, atol=1e-6)
    assert result.margin == pytest.approx(float(expected.sum()), abs=1e-5)
    branch = first if architecture == "clam_mb" else 0
    np.testing.assert_allclose(result.table["attention"], scores.softmax(0)[:, branch], atol=1e-6)


@torch.no_grad()
def test_label_and_threshold_set_the_sign_and_the_zero():
    model = make_model()
    result = bagshift.heatmap(model, BAG, label="no", classes=["no", "yes"], threshold=0.2)
    expected = logit(0.2) - logit(float(model(FEATURES).softmax(0)[1]))
    assert (result.decision, result.runner_up) == ("no", "yes")
    assert result.table["contribution"].sum() == pytest.approx(expected, abs=1e-4)
    with pytest.raises(InputError, match="Did you mean 'yes'"):
        bagshift.heatmap(model, BAG, label="yess", classes=["no", "yes"])


@torch.no_grad()
def test_regression_contributions_sum_to_the_value():
    model = make_model(classes=1)
    result = bagshift.heatmap(model, BAG, task="regression")
    assert result.decision is None
    assert result.table["contribution"].sum() == pytest.approx(float(model(FEATURES)), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize(
    ("pack", "mixes"),
    [
        (lambda logits, **_: logits, False),
        (lambda logits, weights, **_: {"logits": logits, "attention": weights.T[None]}, True),
        (lambda logits, scores, **_: {"logits": logits, "A_raw": scores}, True),
        (lambda logits, weights, instances, **_: (instances, logits, weights), True),
        (lambda logits, scores, instances, **_: (instances, logits, scores.T), True),
    ],
    ids=["not returned", "named weights", "named scores", "unnamed weights", "unnamed scores"],
)
def test_user_module_attention_reaches_heatmap_and_explorer(pack, mixes, heads):
    module = Attention(pack, heads, mixes)
    table = bagshift.heatmap(module, BAG).table
    np.testing.assert_allclose(table["attention"], module.get_expected_attention(), atol=1e-6)
    assert ("contribution" in table) == (not mixes and heads == 1)
    maps = [
        bagshift.audit(model, bagshift.Cohort.of([BAG]), ["budget(8)"], bootstrap=0).tables[
            "slide_maps"
        ]
        for model in (module, Attention(heads=heads, mixes=True))
    ]
    assert not maps[0].equals(maps[1])


@torch.no_grad()
def test_user_module_contributions_need_a_linear_head():
    module = Attention()
    result = bagshift.heatmap(module, BAG, label=0)
    logits = module.head(module.embed(FEATURES)).numpy()
    expected = module.get_expected_attention() * (logits[:, 0] - logits[:, int(result.runner_up)])
    np.testing.assert_allclose(result.table["contribution"], expected, atol=1e-6)
    nonlinear = Attention(head=nn.Sequential(nn.GELU(), nn.Linear(12, 3)))
    assert "contribution" not in bagshift.heatmap(nonlinear, BAG).table


def test_mean_pooling_has_contributions_without_attention():
    table = bagshift.heatmap(make_detector(), BAG, label=1).table
    assert "attention" not in table
    assert table["model"][0] != bagshift.heatmap(make_detector(), BAG, label=0).table["model"][0]
    expected = 2 * (BAG.features[:, 1] - BAG.features[:, 0]) / len(BAG)
    np.testing.assert_allclose(table["contribution"], expected, atol=1e-6)


def test_instance_logits_are_not_taken_for_attention():
    module = Attention(lambda logits, instances, **_: (instances, logits), mixes=True)
    with pytest.raises(InputError, match="no per-patch attention"):
        bagshift.heatmap(module, BAG)


def test_saved_files_describe_each_slide_of_a_patient(tmp_path):
    other = make_grid_bag("=b/1", patches=30, seed=1)
    result = bagshift.heatmap(make_model(), Bag.joined("patient", [BAG, other]))
    index = json.loads((result.save(tmp_path) / "heatmaps.json").read_text())["slides"]
    assert [entry["slide_id"] for entry in index] == ["a", "=b/1"]
    tables = [pd.read_csv(tmp_path / f"{entry['file_stem']}.csv") for entry in index]
    assert tables[1]["slide_id"][0] == "'=b/1"
    assert pd.concat(tables)["attention"].sum() == pytest.approx(1)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    tile = json.loads((tmp_path / "a.geojson").read_text())["features"][7]
    [ring] = tile["geometry"]["coordinates"]
    assert ring[0] == ring[-1] == (BAG.coords[7] - (100, 200)).tolist()
    assert np.subtract(ring[2], ring[0]).tolist() == [256, 256]
    assert tile["properties"]["objectType"] == "tile"
    actual = tile["properties"]["measurements"]["Contribution"]
    assert actual == pytest.approx(tables[0]["contribution"][7])


def test_bag_without_coordinates_saves_its_table_alone(tmp_path, caplog):
    bagshift.heatmap(make_model(), Bag("a", BAG.features)).save(tmp_path)
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["a.csv", "heatmaps.json"]
    assert "has no coordinates" in caplog.text


def test_plot_draws_in_given_axes():
    axes = Figure().subplots()
    result = bagshift.heatmap(make_model(), make_cohort(slides=1)["s000"])
    assert result.plot("contribution", ax=axes) is axes.figure
    assert len(axes.images) == 1
    with pytest.raises(InputError, match="Did you mean 'attention'"):
        result.plot("atention")
