"""STAMP checkpoints of each version, against references that read STAMP's own keys."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from packaging.version import Version
from reference_implementations import plain_forward
from torch import nn

from bagshift.core.errors import InputError
from bagshift.models.catalogue import build
from bagshift.models.checkpoint import save_model
from bagshift.models.loading import load_model
from bagshift.selection.views import Views

DIM, HEADS = 8, 2
FEATURES = torch.randn(20, 6, generator=torch.Generator().manual_seed(0))
COORDS = 256.0 * torch.cartesian_prod(torch.arange(4), torch.arange(5)) + 1000
VIEWS = Views.from_rows([np.arange(20), np.arange(0, 20, 3), np.array([4])])


class PickledVersion:
    """Pickles with the state that another release of packaging gives a `Version`."""

    def __init__(self, state):
        self.state = state

    def __getstate__(self):
        return self.state


@pytest.fixture
def load_stamp(tmp_path):
    def load_stamp(weights, prefix="model.", **hyperparameters):
        hyperparameters |= {"categories": ["a", "b"], "train_patients": ["p"], "n_heads": HEADS}
        state_dict = {prefix + name: tensor for name, tensor in weights.items()}
        content = {"state_dict": state_dict, "hyper_parameters": hyperparameters}
        torch.save(content, tmp_path / "model.ckpt")
        save_model(load_model(tmp_path / "model.ckpt"), tmp_path / "converted.safetensors")
        return load_model(tmp_path / "converted.safetensors")

    return load_stamp


def make_weights(shapes):
    torch.manual_seed(0)
    return {
        f"{name}.{suffix}": torch.randn(size) / shape[-1] ** 0.5
        for name, shape in shapes.items()
        for suffix, size in (("weight", shape), ("bias", shape[:1]))
    }


def make_vit_weights(use_alibi):
    shapes = {"project_features.0": (DIM, 6), "transformer.norm": (DIM,), "mlp_head.0": (2, DIM)}
    tensors = {"class_token": torch.linspace(-1, 1, DIM)}
    for layer in ("transformer.layers.0", "transformer.layers.1"):
        shapes |= {f"{layer}.0.norm": (DIM,), f"{layer}.1.0": (DIM,)}
        shapes |= {f"{layer}.1.1": (5, DIM), f"{layer}.1.4": (DIM, 5)}
        mhsa = f"{layer}.0.mhsa"
        if not use_alibi:
            attention = nn.MultiheadAttention(DIM, HEADS).state_dict()
            tensors |= {f"{mhsa}.{name}": 3 * tensor for name, tensor in attention.items()}
            continue
        shapes[f"{mhsa}.fc"] = (DIM, DIM)
        for head in range(HEADS):
            for role in ("query", "key", "value"):
                shapes[f"{mhsa}.{role}_encoders.{head}"] = (DIM // HEADS, DIM)
            prefix = f"{mhsa}.attentions.{head}"
            tensors[f"{prefix}.bias_scale"] = torch.tensor([0.1 + head])
            tensors[f"{prefix}.scale_distance.running_mean"] = torch.tensor([9000.0])
            tensors[f"{prefix}.scale_distance.items_so_far"] = torch.tensor([5.0])
    return make_weights(shapes) | tensors


def run_reference_vit(weights, rows, use_alibi, use_mask):
    def apply_linear(name, x):
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def apply_norm(name, x):
        return F.layer_norm(x, (DIM,), weights[f"{name}.weight"], weights[f"{name}.bias"])

    def attend(mhsa, x):
        if not use_alibi:
            attention = nn.MultiheadAttention(DIM, HEADS)
            attention.load_state_dict(
                {key: weights[f"{mhsa}.{key}"] for key in attention.state_dict()}
            )
            return attention(x, x, x, attn_mask=mask)[0]
        outputs = []
        for head in range(HEADS):
            q, k, v = (
                apply_linear(f"{mhsa}.{role}_encoders.{head}", x)
                for role in ("query", "key", "value")
            )
            prefix = f"{mhsa}.attentions.{head}"
            slope = (
                weights[f"{prefix}.bias_scale"] / weights[f"{prefix}.scale_distance.running_mean"]
            )
            scores = (q @ k.T / q.shape[1] ** 0.5).softmax(1) - slope * distances
            outputs.append(scores.masked_fill(mask, 0) @ v)
        return apply_linear(f"{mhsa}.fc", torch.cat(outputs, 1))

    coords = F.pad(COORDS[rows], (0, 0, 1, 0))
    distances = (coords[:, None] - coords).norm(dim=2)
    mask = torch.zeros_like(distances, dtype=torch.bool)
    if use_mask:
        mask[1:, 0], distances[0], distances[:, 0] = True, 0, 0
    x = F.gelu(apply_linear("project_features.0", FEATURES[rows]))
    x = torch.cat([weights["class_token"][None], x])
    for layer in ("transformer.layers.0", "transformer.layers.1"):
        x = x + attend(f"{layer}.0.mhsa", apply_norm(f"{layer}.0.norm", x))
        hidden = F.gelu(apply_linear(f"{layer}.1.1", apply_norm(f"{layer}.1.0", x)))
        x = x + apply_linear(f"{layer}.1.4", hidden)
    return apply_linear("mlp_head.0", apply_norm("transformer.norm", x[0]))


@pytest.mark.parametrize("use_alibi", [False, True])
@pytest.mark.parametrize(
    ("version", "use_mask"),
    [
        (Version("2.0.0.dev8"), True),
        (Version("2.1.1"), True),
        (Version("2.2.0"), False),
        ("2.1.0", True),
        ("2.3.0", False),
        (PickledVersion({"_version": None, "_key": (0, (2,), None)}), True),
        (PickledVersion({"_version": None, "_key": (0, (2, 3), None)}), False),
        (PickledVersion((None, {"_epoch": 0, "_release": (2, 1, 0)})), True),
    ],
)
@torch.no_grad()
def test_legacy_vit_matches_reference(load_stamp, version, use_mask, use_alibi):
    weights = make_vit_weights(use_alibi)
    model = load_stamp(weights, "vision_transformer.", stamp_version=version)
    actual = model.pool(model.encode(FEATURES, COORDS), VIEWS)
    expected, with_other_mask = (
        torch.stack([run_reference_vit(weights, rows, use_alibi, mask) for rows in VIEWS])
        for mask in (use_mask, not use_mask)
    )
    torch.testing.assert_close(actual, expected)
    assert not torch.allclose(actual, with_other_mask, atol=1e-4)
    assert model.card.classes == ("a", "b")


def test_legacy_vit_without_version_is_rejected(load_stamp):
    with pytest.raises(InputError, match="stamp_version"):
        load_stamp(make_vit_weights(True), "vision_transformer.")


def test_legacy_mlp_is_rejected_as_patient_level(load_stamp):
    with pytest.raises(InputError, match="patient-level"):
        load_stamp(make_weights({"mlp.0": (2, 6)}), stamp_version=Version("2.3.0"))


def test_linear_model_is_fc_on_the_mean(load_stamp):
    weights = make_weights({"fc": (2, 6)})
    model = load_stamp(weights, stamp_version=Version("2.5.0"))
    means = torch.stack([FEATURES[rows].mean(0) for rows in VIEWS])
    expected = F.linear(means, weights["fc.weight"], weights["fc.bias"])
    torch.testing.assert_close(model.pool(model.encode(FEATURES), VIEWS), expected)


@pytest.mark.parametrize("dim", [16, 72])
@torch.no_grad()
def test_transmil_has_8_heads_and_half_as_many_landmarks_as_dimensions(load_stamp, dim):
    reference = build("transmil", 6, 2, hidden=dim, attention=dim // 2, heads=8)
    state, weights = reference.state_dict(), {"cls_token": reference.class_token[None, None]}
    layer_names = {"_fc1.0": "embed", "_fc2": "head", "norm": "norm"}
    for index, name in enumerate(("proj", "proj1", "proj2")):
        layer_names[f"pos_layer.{name}"] = f"position.convs.{index}"
    for layer in ("layer1", "layer2"):
        layer_names |= {f"{layer}.norm": f"{layer}.norm", f"{layer}.attn.to_out.0": f"{layer}.out"}
        projections = [state[f"{layer}.{role}.weight"] for role in ("query", "key", "value")]
        weights[f"{layer}.attn.to_qkv.weight"] = torch.cat(projections)
        weights[f"{layer}.attn.res_conv.weight"] = state[f"{layer}.taps"][:, None, :, None]
    for source, target in layer_names.items():
        weights |= {f"{source}.{key}": state[f"{target}.{key}"] for key in ("weight", "bias")}
    model = load_stamp(weights, stamp_version=Version("2.5.0"))
    expected = torch.stack([plain_forward(reference)(FEATURES[rows]) for rows in VIEWS])
    torch.testing.assert_close(model.pool(model.encode(FEATURES), VIEWS), expected)
