import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference_implementations import plain_forward

from bagshift.core.errors import InputError
from bagshift.models import pooling
from bagshift.models.architectures.attention import AttentionState, LinearAttention
from bagshift.models.architectures.clam import CLAMState
from bagshift.models.catalogue import ARCHITECTURES, build
from bagshift.models.linear import Linear
from bagshift.selection.views import Views

FEATURE_DIM = 12
VIEW_SIZES = (200, 1, 2, 3, 17, 17, 150, 5, 16, 15)
VARIANTS = [
    *((name, {}) for name in ARCHITECTURES),
    ("clam_sb", {"gated": False}),
    ("clam_mb", {"gated": False}),
    ("dsmil", {"project_values": True}),
    ("transmil", {"nystrom": "0.0.9"}),
    ("attention", {"gated": False, "embed_layers": 3}),
    ("dsmil", {"linear_query": True, "average": True}),
    ("transmil", {"heads": 2, "layers": 3, "embed_layers": 2}),
    ("transmil", {"layers": 1}),
    ("vit", {"heads": 2, "layers": 1}),
    ("vit", {"heads": 2, "layers": 3, "mask_class_token": True}),
    ("mlp", {"layers": 1}),
]
every_architecture = pytest.mark.parametrize("name", ARCHITECTURES)


def build_small_model(name, n_outputs=3, **settings):
    torch.manual_seed(0)
    return build(name, FEATURE_DIM, n_outputs, **{"hidden": 32, "attention": 16} | settings)


def make_features(patch_count=200):
    return torch.randn(patch_count, FEATURE_DIM, generator=torch.Generator().manual_seed(1))


def draw_views(patch_count=200, sizes=VIEW_SIZES):
    rng = np.random.default_rng(2)
    return Views.from_rows(
        [np.sort(rng.choice(patch_count, size, replace=False)) for size in sizes]
    )


def compute_shared_and_reference(model, x, views):
    reference = plain_forward(model)
    return model.pool(model.encode(x), views), torch.stack([reference(x[rows]) for rows in views])


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, check_dtype=False)


def assert_same_gradients(actual, expected, parameters):
    direction = torch.randn_like(actual)
    actual_gradients, expected_gradients = (
        torch.autograd.grad(outputs, parameters, direction, materialize_grads=True)
        for outputs in (actual, expected)
    )
    torch.testing.assert_close(actual_gradients, expected_gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("n_outputs", [1, 3])
@pytest.mark.parametrize(("name", "settings"), VARIANTS)
def test_outputs_and_gradients_match_reference(name, settings, n_outputs):
    model = build_small_model(name, n_outputs, **settings)
    shared, reference = compute_shared_and_reference(model, make_features(), draw_views())
    assert_close(shared, reference)
    assert_close(model(make_features()), reference[0].detach())
    assert_same_gradients(shared, reference, list(model.parameters()))


def test_alibi_uses_distances_within_each_view():
    model, coords, views = (
        build_small_model("vit", alibi=True),
        1000 * make_features(300)[:, :2],
        draw_views(300, (300, 9, 1)),
    )
    for layer in model.layers:
        layer.slopes.data = torch.rand(8) / 1e5
    reference = [plain_forward(model)(make_features(300)[rows], coords[rows]) for rows in views]
    assert_close(
        model.pool(model.encode(make_features(300), coords), views), torch.stack(reference)
    )
    assert not model.supports_packing


@pytest.mark.slow
@pytest.mark.parametrize("nystrom", ["current", "0.0.9"])
def test_merged_padding_landmarks_match_reference(nystrom):
    model = build_small_model("transmil", attention=160, nystrom=nystrom)
    shared, reference = compute_shared_and_reference(
        model, make_features(), draw_views(sizes=(1, 70, 100, 100, 200))
    )
    assert_close(shared, reference)
    assert_same_gradients(shared, reference, list(model.parameters()))


@pytest.mark.parametrize("shape", [(5,), (32,), (1100,), (3, 50)])
def test_linear_matches_torch(shape):
    torch.manual_seed(0)
    layer, x = Linear(160, 130), torch.randn(*shape, 320)[..., ::2].requires_grad_()
    fast, reference = layer(x), F.linear(x, layer.weight, layer.bias)
    assert_close(fast, reference)
    assert_same_gradients(fast, reference, [x, *layer.parameters()])


@every_architecture
def test_outputs_are_independent_of_batching(name, monkeypatch):
    model = build_small_model(name)
    batched = model.pool(model.encode(make_features()), draw_views())
    monkeypatch.setattr(pooling, "MAX_BATCH_ELEMENTS", 1)
    assert_close(model.pool(model.encode(make_features()), draw_views()), batched)


@pytest.mark.parametrize("name", ["attention", "clam_sb", "clam_mb"])
def test_pooling_is_stable_with_extreme_attention(name):
    model = build_small_model(name).double()
    model.net.score.weight.data *= 1e5
    assert model.encode(make_features()).scores.std() > 1000
    assert_close(*compute_shared_and_reference(model, make_features().double(), draw_views()))
    assert model.float()(make_features()).isfinite().all()


def test_pooling_is_accurate_over_300_000_patches():
    rng = np.random.default_rng(0)
    scores = rng.normal(0, 0.01, 300_000).astype(np.float32)
    logits = rng.normal(10, 0.01, (300_000, 3)).astype(np.float32)
    state = AttentionState(torch.from_numpy(scores), torch.from_numpy(logits))
    actual = build_small_model("attention").pool(state, Views.from_rows([np.arange(300_000)]))[0]
    expected = np.average(logits, 0, np.exp(scores.astype(np.float64)))
    assert_close(actual, torch.from_numpy(expected))


def test_attention_supports_many_outputs():
    assert_close(
        *compute_shared_and_reference(
            build_small_model("attention", 768), make_features(2500), draw_views(2500, (2500, 1, 9))
        )
    )


@every_architecture
def test_packing_slides_preserves_losses(name):
    model, x = build_small_model(name).train(), make_features()
    slides = [np.arange(0, 120), np.arange(120, 121), np.arange(121, 130), np.arange(130, 200)]
    labels = torch.tensor([2, 0, 1, 1])
    packed, _ = model.losses(model.encode(x), Views.from_rows(slides), labels)
    separate = [
        model.losses(model.encode(x[rows]), Views.from_rows([rows - rows[0]]), label[None])[0]
        for rows, label in zip(slides, labels, strict=True)
    ]
    assert_close(packed, torch.cat(separate))


@pytest.mark.parametrize("bfloat16", [False, True])
@every_architecture
def test_training_step_is_deterministic_with_finite_gradients(name, bfloat16):
    def compute_gradients():
        model, labels = build_small_model(name, dropout=0.1), torch.arange(len(VIEW_SIZES)) % 3
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            losses, outputs = model.losses(model.encode(make_features()), draw_views(), labels)
        assert losses.dtype == outputs.dtype == torch.float32
        return torch.autograd.grad(losses.sum(), list(model.parameters()))

    for first, second in zip(compute_gradients(), compute_gradients(), strict=True):
        assert first.isfinite().all()
        assert torch.equal(first, second)


@pytest.mark.slow
@every_architecture
def test_architecture_learns_sparse_signal(name):
    model, labels = build_small_model(name, 2), torch.arange(16) % 2
    views = Views.from_rows(list(np.arange(16 * 12).reshape(16, 12)))
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(60 if name in ("dsmil", "mlp") else 30):  # They pool raw features.
        x = torch.randn(16, 12, FEATURE_DIM)
        x[labels == 1, 4:7, 0] += 6
        losses, outputs = model.losses(model.encode(x.flatten(0, 1)), views, labels)
        optimiser.zero_grad()
        losses.mean().backward()
        optimiser.step()
    assert (outputs.argmax(1) == labels).sum() >= 15


@every_architecture
def test_threads_match_serial_outputs(name):
    model = build_small_model(name).eval()

    def predict(patch_count):
        with torch.inference_mode():
            return model.pool(model.encode(make_features(patch_count)), draw_views())

    with ThreadPoolExecutor(3) as threads:
        assert_close(list(threads.map(predict, range(200, 204))), [*map(predict, range(200, 204))])


@every_architecture
def test_losses_stay_on_model_device(name):
    model = build_small_model(name).to("meta")
    labels = torch.zeros(len(VIEW_SIZES), dtype=torch.long, device="meta")
    losses, _ = model.losses(model.encode(make_features()), draw_views(), labels)
    assert losses.is_meta


@pytest.mark.parametrize("name", ["clam_sb", "clam_mb"])
def test_clam_adds_instance_loss_of_true_class(name):
    torch.manual_seed(0)
    scores = torch.randn(200, 3) if name == "clam_mb" else torch.randn(200)
    state = CLAMState(scores, torch.randn(200, 3), torch.randn(200, 3, 2))
    labels = torch.arange(len(VIEW_SIZES)) % 3
    losses, outputs = build_small_model(name).losses(state, draw_views(), labels)
    for rows, label, loss, logits in zip(draw_views(), labels, losses, outputs, strict=True):
        ranked = sorted(rows, key=lambda i: scores[i, label] if name == "clam_mb" else scores[i])
        k = min(8, len(rows) // 2)
        terms = [(i, 0) for i in ranked[:k]] + [(i, 1) for i in ranked[::-1][:k]]
        instance = sum(-state.instance_logits[i, label].softmax(0)[y].log() for i, y in terms)
        assert_close(loss, -0.7 * logits.softmax(0)[label].log() + 0.3 * instance / max(1, 2 * k))


@pytest.mark.parametrize(
    ("n_outputs", "label", "targets"), [(1, 0, [0]), (1, 1, [1]), (3, 1, [0, 1, 0])]
)
def test_dsmil_averages_bag_and_critical_instance_losses(n_outputs, label, targets):
    def cross_entropy(logits):
        pairs = zip(logits.sigmoid().tolist(), targets, strict=True)
        return np.mean([-math.log(p if y else 1 - p) for p, y in pairs])

    model, x = build_small_model("dsmil", n_outputs), make_features()
    losses, outputs = model.losses(
        model.encode(x), draw_views(), torch.full([len(VIEW_SIZES)], label)
    )
    for rows, loss, logits in zip(draw_views(), losses, outputs, strict=True):
        best = model.instance_head(x[rows]).amax(0)
        assert loss.item() == pytest.approx((cross_entropy(logits) + cross_entropy(best)) / 2, 1e-5)


@pytest.mark.parametrize(
    ("name", "odds", "expected"),
    [
        ("attention", [1, 3], [1 / 4, 3 / 4]),
        ("attention", [4], [1 / 5, 4 / 5]),
        ("dsmil", [4], [1 / 5, 4 / 5]),
        ("dsmil", [1, 3], [2 / 5, 3 / 5]),
    ],
)
def test_outputs_convert_to_probabilities(name, odds, expected):
    actual = build_small_model(name, len(odds)).probabilities(torch.tensor([odds]).log())
    assert actual.dtype == torch.float64
    assert actual[0].tolist() == pytest.approx(expected)


def test_only_single_branch_models_are_linear_attention():
    linear = {
        name for name in ARCHITECTURES if isinstance(build_small_model(name), LinearAttention)
    }
    assert linear == {"attention", "clam_sb"}


@pytest.mark.parametrize("shape", [(5, FEATURE_DIM + 1), (0, FEATURE_DIM), (1, 5, FEATURE_DIM)])
def test_features_of_wrong_shape_are_rejected(shape):
    with pytest.raises(InputError, match=f"patches of {FEATURE_DIM} features"):
        build_small_model("attention")(torch.zeros(shape))


def test_invalid_settings_are_rejected():
    with pytest.raises(InputError, match="Did you mean 'clam_sb'"):
        build("clam-sb", 4, 2)
    with pytest.raises(InputError, match="multiple of 8"):
        build_small_model("transmil", hidden=30)
    with pytest.raises(InputError, match="Nyström version"):
        build_small_model("transmil", nystrom="0.0.12")
