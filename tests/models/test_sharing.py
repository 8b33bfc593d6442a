import gc
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bagshift.core.errors import InputError
from bagshift.models.adapter import activation_cache
from bagshift.models.adapter.activation_cache import ActivationCache
from bagshift.models.adapter.module_tracking import ReferencedModules
from bagshift.models.adapter.op_rules import count_multiplications
from bagshift.models.adapter.shared_tensor import SharedTensor, create_view_inputs
from bagshift.models.adapter.wrapper import wrap_model
from bagshift.models.base import SharingFailed
from bagshift.selection.views import Views

FEATURE_DIM, PATCH_COUNT, SEEDS = 8, 24, range(25)
FEATURES = torch.randn(PATCH_COUNT, FEATURE_DIM, generator=torch.Generator().manual_seed(0))
# Some sizes equal the width or another dimension, so that length does not identify an axis.
VIEW_SIZES = (PATCH_COUNT, 8, 8, 4, 2, 13, 8, 4, 16)
VIEWS = [
    np.sort(np.random.default_rng(i).permutation(PATCH_COUNT)[:n]) for i, n in enumerate(VIEW_SIZES)
]


def write_through_a_slice(module, a, b):
    a[..., :3].mul_(2)
    return a


def write_after_a_copy(module, a, b):
    copied, aliased = a.mT.contiguous(), a.mT
    a[..., 0, :] = 1
    return (copied * aliased).mT


def write_through_numpy(module, a, b):
    a.numpy()[..., -1, :] *= 2
    return a


def write_under_a_live_view(module, a, b):
    left, right = a.chunk(2, -1)
    a += 1
    return torch.cat([right, left], dim=-1)


def replace_a_weight(module, a, b):
    module.scratch.bias.data = b.flatten(0, -2).mean(0)
    return module.scratch(a)


def split_heads(a):
    return a.reshape(*a.shape[:-1], 2, 4)


PER_PATCH_OPS = [
    lambda module, a, b: module.linear(a),
    lambda module, a, b: a @ module.linear.weight.T,
    lambda module, a, b: (module.linear.weight @ a.mT).mT,
    lambda module, a, b: module.norm(a),
    lambda module, a, b: module.batch_norm(a.flatten(0, -2)).view(a.shape),
    lambda module, a, b: module.pointwise(a.transpose(-1, -2)).transpose(-1, -2),
    lambda module, a, b: F.gelu(a) * b.sigmoid() - 0.5,
    lambda module, a, b: 1 - a / (2 + b.abs()),
    lambda module, a, b: F.dropout(a, 0.5, training=False).float().contiguous(),
    lambda module, a, b: F.normalize(a, dim=-1) + b.softmax(-1),
    lambda module, a, b: a - b.mean(-1, keepdim=True) + a.std(dim=-1).unsqueeze(-1),
    lambda module, a, b: torch.cat([a[..., 4:], b.split(4, -1)[0]], -1),
    lambda module, a, b: split_heads(a).transpose(-2, -3).softmax(-1).transpose(-2, -3).flatten(-2),
    lambda module, a, b: (split_heads(a).sum(-1)[..., None] * split_heads(b)).flatten(-2),
    lambda module, a, b: a * (b @ module.linear.bias)[..., None].tanh(),
    lambda module, a, b: a.squeeze().unsqueeze(0).view_as(a),
]
IN_PLACE_OPS = [
    lambda module, a, b: F.relu(a, inplace=True),
    lambda module, a, b: nn.LeakyReLU(inplace=True)(a),
    lambda module, a, b: a.add_(b.tanh()),
    lambda module, a, b: a.__imul__(0.5),
    lambda module, a, b: a.detach().clamp_(max=0.3),
    lambda module, a, b: a.float().tanh_(),
    lambda module, a, b: F.dropout(a, training=False).neg_(),
    lambda module, a, b: a.data.sub_(0.2),
    lambda module, a, b: a.masked_fill_(b > 0.5, 0.1),
    lambda module, a, b: torch.tanh(b + 1, out=a),
    write_through_a_slice,
    write_after_a_copy,
    write_through_numpy,
    write_under_a_live_view,
]
MIXING_OPS = [
    lambda module, a, b: a - b.mean(-2, keepdim=True),
    lambda module, a, b: a * a.shape[-2] ** -0.5,
    lambda module, a, b: a + module.positions[: a.shape[-2]],
    lambda module, a, b: a.softmax(-2) + F.normalize(b, dim=-2),
    lambda module, a, b: F.layer_norm(a, a.shape[-2:]),
    lambda module, a, b: F.layer_norm(a.mT, a.shape[-2:-1], eps=0.1).mT,
    lambda module, a, b: F.instance_norm(a.reshape(1, -1, FEATURE_DIM).mT, eps=0.1).mT.reshape(
        a.shape
    ),
    lambda module, a, b: F.batch_norm(a.flatten(0, -2), None, None, training=True, eps=0.1).view(
        a.shape
    ),
    lambda module, a, b: module.convolution(a.mT).mT,
    lambda module, a, b: a.flip(-2) + b.cumsum(-2) / 8,
    lambda module, a, b: torch.cat([a[..., 1:, :], b[..., :1, :]], -2),
    lambda module, a, b: torch.cat([a, b], -2)[..., ::2, :],
    lambda module, a, b: a.mT.reshape(a.shape),
    lambda module, a, b: (a @ b.mT).softmax(-1) @ a,
    lambda module, a, b: b + a[..., :8, :].mean(-2, keepdim=True) + a.split(8, -2)[-1].sum() / 50,
    lambda module, a, b: a + b.mT.tanh() if a.shape[-2] == FEATURE_DIM else a,
    lambda module, a, b: module.linear(a.mT) if a.shape[-2] == FEATURE_DIM else module.linear(a),
    lambda module, a, b: a * b.sum(-1).mean() / 8,
    replace_a_weight,
]
POOLING_OPS = [
    lambda weights, h: (weights * h).sum(-2),
    lambda weights, h: weights.mT @ h,
    lambda weights, h: torch.matmul(h.mT, weights),
    lambda weights, h: weights.flatten() @ h,
    lambda weights, h: h.mT @ weights.flatten(),
    lambda weights, h: h.mT @ torch.cat([weights, weights**2], -1)[None],
    lambda weights, h: torch.cat([weights, weights**2], -1).mT @ h,
    lambda weights, h: h.amax(-2),
]


class RandomModule(nn.Module):
    """Random steps, each on two earlier results. All are pooled, to expose wrong writes."""

    def __init__(self, seed, steps):
        super().__init__()
        torch.manual_seed(seed)
        rng = random.Random(seed)
        self.linear, self.score = nn.Linear(FEATURE_DIM, FEATURE_DIM), nn.Linear(FEATURE_DIM, 1)
        self.norm, self.batch_norm = nn.LayerNorm(FEATURE_DIM, eps=0.1), nn.BatchNorm1d(FEATURE_DIM)
        self.batch_norm.running_mean += torch.randn(FEATURE_DIM)
        self.scratch = nn.Linear(FEATURE_DIM, FEATURE_DIM)
        self.pointwise = nn.Conv1d(FEATURE_DIM, FEATURE_DIM, 1)
        self.convolution = nn.Conv1d(FEATURE_DIM, FEATURE_DIM, 3, padding=1)
        self.positions = nn.Parameter(torch.randn(PATCH_COUNT, FEATURE_DIM))
        self.steps = [(rng.choice(steps), rng.randrange(i), rng.randrange(i)) for i in range(1, 8)]
        self.pools, self.batched = rng.choices(POOLING_OPS, k=8), rng.random() < 0.5

    def forward(self, x):
        results = [x[None] if self.batched else x]
        for step, a, b in self.steps:
            results.append(step(self, results[a], results[b]))
        pairs = zip(self.pools, results, strict=True)
        pooled = [pool(self.score(h).softmax(-2), h) for pool, h in pairs]
        shapes = torch.tensor([size for tensor in pooled for size in tensor.shape])
        return torch.cat([shapes, *(tensor.flatten() for tensor in pooled)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "steps",
    [
        PER_PATCH_OPS,
        PER_PATCH_OPS + IN_PLACE_OPS,
        PER_PATCH_OPS + MIXING_OPS,
        PER_PATCH_OPS + IN_PLACE_OPS + MIXING_OPS,
    ],
    ids=["per patch", "in place", "mixing", "all"],
)
@torch.inference_mode(False)
@torch.no_grad()
def test_random_modules_match_plain_calls_without_verification(steps):
    compared_count = 0
    for seed in SEEDS:
        module, features = RandomModule(seed, steps).eval(), FEATURES.clone()
        try:
            expected = [module(FEATURES[rows]) for rows in VIEWS]
        except (
            RuntimeError
        ):  # Torch rejects some programs, such as a write that overlaps its input.
            continue
        cache, compared_count = ActivationCache([features]), compared_count + 1
        for index in np.random.default_rng(seed).permutation(len(VIEWS)):
            actual = module(*create_view_inputs(cache, VIEWS[index]))
            torch.testing.assert_close(actual, expected[index], atol=1e-4, rtol=1e-4, msg=str(seed))
        assert torch.equal(features, FEATURES)
    assert compared_count > 0.8 * len(SEEDS)


def first_use_without_gradients(module, a, b):
    with torch.no_grad():
        scale = a.cumsum(-2).abs().max() + module.linear(b).mean()
    return a / (1 + scale.abs()) + module.linear(b)


GRADIENT_OPS = [
    first_use_without_gradients,
    lambda module, a, b: a.detach() * b,
    lambda module, a, b: a * (module.linear.bias * 0).exp() + a * (module.scratch.bias * 0).exp(),
    lambda module, a, b: F.linear(a, module.linear.weight.detach()) + a @ module.linear.weight.T,
    lambda module, a, b: F.relu(module.linear(a), inplace=True),
    lambda module, a, b: module.linear(a).add_(b.tanh()),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "steps",
    [PER_PATCH_OPS + GRADIENT_OPS[-2:], PER_PATCH_OPS[:4] + GRADIENT_OPS + MIXING_OPS[:4]],
    ids=["per patch", "gradient control"],
)
def test_random_modules_match_plain_gradients_without_verification(steps):
    def compute_gradients(module, outputs):
        loss = torch.stack(outputs).sin().sum()
        return torch.autograd.grad(loss, list(module.parameters()), materialize_grads=True)

    for seed in SEEDS:
        module = RandomModule(seed, steps).eval()
        expected = compute_gradients(module, [module(FEATURES[rows]) for rows in VIEWS])
        cache = ActivationCache([FEATURES], is_differentiable=True)
        outputs = [module(*create_view_inputs(cache, rows)) for rows in VIEWS]
        torch.testing.assert_close(
            compute_gradients(module, outputs), expected, atol=1e-3, rtol=1e-3, msg=str(seed)
        )


@pytest.mark.parametrize("step", PER_PATCH_OPS[:-1] + IN_PLACE_OPS[:4])
@torch.no_grad()
def test_per_patch_operations_stay_shared(step):
    module = RandomModule(0, PER_PATCH_OPS).eval()
    [x] = create_view_inputs(ActivationCache([FEATURES]), VIEWS[5])
    actual = step(module, x.tanh(), x)
    assert isinstance(actual, SharedTensor)
    assert actual.lazy_rows.materialized is None


class GatedAttention(nn.Module):
    def __init__(self, preprocess=lambda x: x):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(FEATURE_DIM, 32), nn.ReLU(inplace=True), nn.Dropout())
        self.gates, self.score, self.head = nn.Linear(32, 16), nn.Linear(8, 1), nn.Linear(32, 2)
        self.preprocess = preprocess

    def forward(self, x):
        h = self.embed(self.preprocess(x))
        a, b = self.gates(h).chunk(2, dim=1)
        return self.head(self.score(a.tanh() * b.sigmoid()).softmax(0).T @ h)[0]


def wrap_and_verify(module):
    """Return the wrapped model and its state, after comparing every view with a plain call."""
    model = wrap_model(module, probabilities=False)
    with torch.inference_mode():
        state = model.encode(FEATURES)
        actual = model.pool(state, Views.from_rows(VIEWS))
        torch.testing.assert_close(
            actual, torch.stack([module.eval()(FEATURES[rows]) for rows in VIEWS])
        )
    return model, state


def test_attention_model_is_shared_and_has_cheap_views():
    model, state = wrap_and_verify(GatedAttention(torch.as_tensor))
    assert model.execution()["way"] == "shared"
    assert model.has_cheap_views(state)
    model.confirm_sharing()
    a, b = model.function.gates(model.function.embed(FEATURES)).chunk(2, dim=1)
    scores = model.function.score(a.tanh() * b.sigmoid())
    torch.testing.assert_close(model.attention(state), scores[:, 0])
    full_bag_cost = count_multiplications(lambda: model.function(FEATURES))
    assert count_multiplications(lambda: model.pool(state, Views.from_rows(VIEWS))) < full_bag_cost


def test_model_that_mixes_patches_first_uses_plain_calls():
    model, state = wrap_and_verify(GatedAttention(lambda x: x - x.mean(0)))
    assert model.execution()["way"] == "plain"
    assert not model.has_cheap_views(state)
    model.confirm_sharing()


@pytest.mark.parametrize(
    ("preprocess", "reason"),
    [
        (lambda x: x if type(x) is torch.Tensor else x + 1, "different outputs"),
        (lambda x: {torch.Tensor: x}[type(x)], "KeyError"),
        (lambda x: torch.as_tensor(x, dtype=torch.float64).float(), "cannot take"),
    ],
)
def test_sharing_failure_falls_back_to_plain_calls(preprocess, reason):
    model, _ = wrap_and_verify(GatedAttention(preprocess))
    with pytest.raises(SharingFailed, match=reason) as failure:
        model.confirm_sharing()
    plain_model = model.without_sharing(str(pickle.loads(pickle.dumps(failure.value))))
    plain_model.pool(plain_model.encode(FEATURES), Views.from_rows(VIEWS))
    plain_model.confirm_sharing()
    assert (
        plain_model.execution() == model.execution() == {"way": "plain", "why": str(failure.value)}
    )


def test_verification_repeats_on_later_slides():
    module = GatedAttention()
    model, _ = wrap_and_verify(module)
    module.preprocess = lambda x: x if type(x) is torch.Tensor else x + 1
    for _ in range(8):
        model.pool(model.encode(FEATURES), Views.from_rows(VIEWS))
    with pytest.raises(SharingFailed):
        model.confirm_sharing()


def test_retained_shared_tensor_behaves_as_ordinary_tensor():
    module, retained = GatedAttention(), []
    module.score.register_forward_hook(lambda _, __, scores: retained.append(scores))
    wrap_and_verify(module)
    shared = next(tensor for tensor in retained if isinstance(tensor, SharedTensor))
    torch.testing.assert_close(pickle.loads(pickle.dumps(shared)), retained[-len(VIEWS)])


def test_non_deterministic_model_is_rejected():
    with pytest.raises(InputError, match="non-deterministic"):
        wrap_and_verify(GatedAttention(lambda x: x[torch.randperm(len(x))[:5]]))


@torch.no_grad()
def test_cache_is_bounded_and_freed_with_slide(monkeypatch):
    monkeypatch.setattr(activation_cache, "MIN_CAPACITY_BYTES", 0)

    def run_deep_model(x):
        for step in range(20):
            x = (x + step / len(x)).tanh()
        return x.sum(0)

    cache = ActivationCache([FEATURES])
    for rows in VIEWS:
        torch.testing.assert_close(
            run_deep_model(*create_view_inputs(cache, rows)), run_deep_model(FEATURES[rows])
        )
    references = [weakref.ref(entry.value) for entry, _ in cache.entries.values()]
    assert (
        sum(reference().nbytes for reference in references)
        == activation_cache.CAPACITY_PER_FEATURE_BYTE * FEATURES.nbytes
    )
    gc.disable()
    try:
        del cache
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


def test_reading_through_data_does_not_enable_parameter_hashing():
    module = GatedAttention(lambda x: x if module.head.bias.data.sum() else -x)
    assert not ReferencedModules.from_function(module).may_write_untracked


class OutlierGated(nn.Module):
    """Writes `shift` in each call, in a way that does not increment its version counter."""

    def __init__(self, write):
        super().__init__()
        self.embed, self.shift = nn.Linear(FEATURE_DIM, 2), nn.Parameter(torch.zeros(2))
        self.write = write(self.shift)

    def forward(self, features):
        self.write(float(features[:, 0].max() > 8))
        return (self.embed(features) - self.shift).mean(0)


@pytest.mark.parametrize(
    "write",
    [
        lambda shift: lambda value: shift.data.fill_(value),
        lambda shift: lambda value: shift.detach().numpy().fill(value),
        lambda shift: shift.data.fill_,
        lambda shift: shift.detach().numpy().fill,
    ],
    ids=["data", "numpy", "stored data", "stored numpy"],
)
@torch.no_grad()
def test_sharing_detects_untracked_parameter_writes(write):
    module, features = OutlierGated(write), FEATURES.clone()
    model, _ = wrap_and_verify(module)  # The next call of `pool` is not verified.
    features[VIEWS[1][0], 0] = 9
    actual = model.pool(model.encode(features), Views.from_rows(VIEWS))
    torch.testing.assert_close(actual, torch.stack([module(features[rows]) for rows in VIEWS]))
    assert model.execution()["way"] == "shared"
