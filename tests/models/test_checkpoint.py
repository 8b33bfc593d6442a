import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from bagshift.core.errors import InputError
from bagshift.data.feature_spec import FeatureSpec
from bagshift.data.provenance import Provenance
from bagshift.models.adapter.wrapper import wrap_model
from bagshift.models.architectures.attention import AttentionState, LinearAttention
from bagshift.models.base import ModelMetadata
from bagshift.models.catalogue import ARCHITECTURES, build
from bagshift.models.checkpoint import hash_weights, read_safetensors, save_model
from bagshift.models.loading import load_model

CARD = ModelMetadata(
    "mine",
    ("b", "a"),
    True,
    Provenance(frozenset("qwertyuiop")),
    FeatureSpec(feature_dim=6, lengths={"stride_px": (256,)}),
    {"alpha": 0.5, "cap": None},
)


def make_model(name="attention", **settings):
    torch.manual_seed(0)
    return build(name, 6, 2, hidden=16, attention=8, **settings)


@pytest.fixture
def checkpoint_path(tmp_path):
    save_model(make_model(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_model_round_trips_to_identical_bytes(name, tmp_path):
    model, features = make_model(name, dropout=0.5), torch.randn(9, 6)
    model.card = CARD
    save_model(model, tmp_path / "first")
    loaded = load_model(tmp_path / "first")
    save_model(loaded, tmp_path / "second")
    assert loaded.card == CARD
    assert torch.equal(loaded(features), model.eval()(features))
    assert hash_weights(loaded) == hash_weights(model)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


def test_a_new_architecture_needs_only_its_class_and_a_catalogue_line(tmp_path, monkeypatch):
    class MeanPool(LinearAttention):
        def __init__(self, n_features, n_outputs, **settings):
            super().__init__(n_features, n_outputs, **settings)
            self.head = nn.Linear(n_features, n_outputs)

        def encode(self, features, coords=None):
            return AttentionState(torch.zeros(len(features)), self.head(features))

    monkeypatch.setitem(ARCHITECTURES, "mean", partial(MeanPool))
    model, features = make_model("mean"), torch.randn(9, 6)
    save_model(model, tmp_path / "mean")
    torch.testing.assert_close(
        load_model(tmp_path / "mean")(features), model.head(features.mean(0))
    )


def test_loading_defaults_the_name_and_preserves_rng_state(checkpoint_path):
    before = torch.get_rng_state()
    assert load_model(checkpoint_path).card.name == "model"
    assert torch.equal(torch.get_rng_state(), before)


def test_hash_depends_only_on_what_changes_outputs():
    renamed, perturbed = make_model("transmil", dropout=0.3), make_model("transmil")
    renamed.card = CARD
    perturbed.head.bias.data[0] += 1e-6
    assert hash_weights(renamed) == hash_weights(make_model("transmil"))
    models = [
        renamed,
        perturbed,
        make_model("transmil", nystrom="0.0.9"),
        make_model("transmil_no_ppeg"),
    ]
    assert len(set(map(hash_weights, models))) == len(models)


def test_decision_rule_is_saved_and_hashed(tmp_path):
    rules = [
        {},
        {"threshold": 0.3},
        {"threshold": 0.3, "positive": "b"},
        {"output_thresholds": (0.3, 0.4)},
        {"task": "regression"},
        {"task": "regression", "target_scale": (40.0, 9.0)},
    ]
    model, hashes = make_model(), set()
    for rule in rules:
        model.card = replace(CARD, **rule)
        save_model(model, tmp_path / "model")
        assert load_model(tmp_path / "model").card == model.card
        hashes.add(hash_weights(model))
    assert len(hashes) == len(rules)
    assert model.values(torch.tensor([[0.0], [2.0]])).tolist() == [[40], [58]]


def test_wrapped_model_is_hashed_by_its_state_and_a_function_cannot_be_saved(tmp_path):
    module = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).bfloat16()
    before = hash_weights(wrap_model(module))
    module[1].running_mean += 1
    assert hash_weights(wrap_model(module)) not in (before, None)
    assert hash_weights(wrap_model(lambda features: features.mean(0))) is None
    with pytest.raises(InputError, match="cannot be saved"):
        save_model(wrap_model(lambda features: module(features)), tmp_path / "model")


def test_a_truncated_file_is_refused(checkpoint_path):
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-5])
    with pytest.raises(InputError, match=r"model\.safetensors.*truncated"):
        load_model(checkpoint_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 99}, "Upgrade BagShift"),
        ({"n_outputs": 3}, "shapes that do not fit"),
        ({"settings": {"depth": 2}}, "damaged header"),
    ],
)
def test_inconsistent_header_is_rejected(checkpoint_path, change, message):
    weights, metadata = read_safetensors(checkpoint_path)
    header = json.dumps(json.loads(metadata["bagshift"]) | change)
    save_file(weights, checkpoint_path.with_name("changed"), {"bagshift": header})
    with pytest.raises(InputError, match=message):
        load_model(checkpoint_path.with_name("changed"))
