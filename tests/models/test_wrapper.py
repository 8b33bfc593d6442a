import copy
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.special import expit
from torch import nn

from bagshift.core.errors import InputError
from bagshift.data.bag import Bag
from bagshift.models.adapter.wrapper import wrap_model
from bagshift.models.catalogue import build
from bagshift.models.derived import Ensemble
from bagshift.models.fingerprinting import compute_fingerprint
from bagshift.selection.views import Views

FEATURES = torch.randn(10, 3, generator=torch.Generator().manual_seed(0))
COORDS = torch.arange(20, dtype=torch.float64).view(10, 2)
VIEWS = Views.from_rows([np.arange(10), np.array([1, 4, 7]), np.array([2])])
MEANS = torch.stack([FEATURES[rows].mean(0) for rows in VIEWS])


def pool_views(model, x=FEATURES, views=VIEWS):
    model = wrap_model(model)
    with torch.inference_mode():
        return model.pool(model.encode(x, COORDS), views)


class MeanPool(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout, self.head = nn.Dropout(0.5), nn.Linear(3, 2)

    def forward(self, features):
        return self.head(self.dropout(features).mean(0))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x.mean(0), MEANS),
        (lambda x: x.mean(0, keepdim=True), MEANS),
        (lambda x: x.numpy().mean(0), MEANS),
        (lambda x: x[:, 0].mean(), MEANS[:, :1]),
        (lambda x: x[:, 0].mean().item(), MEANS[:, :1]),
        (lambda x: x.mul_(2).mean(0), 2 * MEANS),
        (lambda x, reused=np.zeros(3): np.mean(x.numpy(), 0, out=reused), MEANS),  # noqa: B008
        (lambda x: x.mean(1), MEANS),
        (lambda x: torch.bmm(torch.ones_like(x).mT, x)[:, :1] / x.shape[1], MEANS),
        (lambda x: (x.mean(0), x), MEANS),
        (lambda x: (x[:, 0], z := x.mean(0), z.softmax(0), z.argmax(), {}), MEANS),
        (lambda x: (x.mean(0).repeat(50), x.mean(0)), MEANS),
        (lambda x: ({"loss": x.mean(), "logits": x.mean(1)}, {"slide_feats": x.amax(1)}), MEANS),
        (lambda x: SimpleNamespace(hidden=x.amax(0), logits=x.mean(0)), MEANS),
        (lambda x, *, mask: x.mean(0), MEANS),
        (lambda batch, device: batch["features"].to(device).mean(1), MEANS),
        (lambda x, scale=3: scale * x.mean(0), 3 * MEANS),
    ],
)
def test_function_returns_one_row_per_view(function, expected):
    torch.testing.assert_close(pool_views(function), expected, check_dtype=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, coords: coords.mean(0),
        lambda x, xy: xy.mean(0),
        lambda x, xy, /: xy.mean(0),
        lambda x, mask=None, *, coords=None: coords.add_(0).mean(0),
    ],
)
def test_function_receives_view_coordinates(function):
    assert pool_views(function).tolist() == [[9, 10], [8, 9], [4, 5]]
    assert wrap_model(function).needs_coords
    with pytest.raises(InputError, match="takes coordinates"):
        wrap_model(function)(FEATURES)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x.mean(0), x.amax(0)), r"could be its logits: '\[0\]', '\[1\]'"),
        (lambda x: {"logits": x, "loss": x.mean()}, r"returned shape \(10, 3\)"),
        (lambda x: "tumour", "a str without a tensor"),
        (lambda x: x, r"(?s)shape \(10, 3\).*Wrap the model"),
        (lambda x: x[..., 0], "one per patch"),
        (lambda x: x.mean(0).argmax(), "not a predicted class"),
        (lambda x: x.mean(0) / 0, "NaN or infinite"),
        (lambda x: x.bmm(x), r"failed on features of shape \(10, 3\)"),
        (lambda x: nn.functional.dropout(x).mean(0), "non-deterministic"),
        (lambda x: x.mean(0).softmax(0), "second softmax"),
        (lambda x: x.mean(0).bfloat16().softmax(0), "second softmax"),
        (lambda x: x.mean(0).bfloat16().softmax(0).float(), "second softmax"),
        (lambda x: x.mean().sigmoid(), "from a sigmoid"),
        (lambda x: x[:, 0].sigmoid().max(), "from a sigmoid"),
        (lambda x: x.mean(0).softmax(0)[1], "from a sigmoid"),
        (lambda x: expit(x.numpy().mean()), "from a sigmoid"),
        (lambda x, mask: x.mean(0), "second argument, 'mask'"),
        (lambda x: nn.Sigmoid()(x.mean(0)), "from a sigmoid"),
        (MeanPool, "instance"),
        ("model.pt", "load_model"),
        (nn.LazyLinear(2), "without weights"),
    ],
)
def test_rejects_invalid_model_on_first_view(function, message):
    with pytest.raises(InputError, match=message):
        pool_views(function, views=Views.from_rows([np.arange(10)]))


def test_rejects_model_that_samples_only_large_bags():
    model = wrap_model(lambda x: x[torch.randperm(len(x))[:20]].mean(0))
    torch.testing.assert_close(model(FEATURES), MEANS[0])
    with pytest.raises(InputError, match="non-deterministic"):
        model(torch.randn(100, 3))


def test_rejects_random_padding_without_sharing():
    def pad_randomly(x):
        return torch.cat([x, torch.randn(max(0, 5 - len(x)), 3)]).mean(0)

    with pytest.raises(InputError, match="non-deterministic"):
        pool_views(wrap_model(pad_randomly).without_sharing("For the test."))


def test_accepts_logits_in_unit_interval():
    x = torch.tensor([[0.25, 0.75]]).expand(10, 2)
    assert pool_views(lambda x: x.mean(0), x).tolist() == [[0.25, 0.75]] * 3
    assert pool_views(lambda x: (x * x.sigmoid()).mean(), x).shape == (3, 1)
    assert pool_views(lambda x: torch.zeros(2), x).tolist() == [[0, 0]] * 3
    declared = wrap_model(lambda x: x.mean().sigmoid(), probabilities=False)
    assert pool_views(declared, x).tolist() == [[torch.tensor(0.5).sigmoid().item()]] * 3


def test_module_inside_function_runs_in_eval_mode():
    norm = nn.BatchNorm1d(3, eps=1e-12)
    torch.testing.assert_close(pool_views(lambda x: norm(x).mean(0)), MEANS)
    assert norm.training
    assert norm.running_var.tolist() == [1, 1, 1]


def test_declared_probabilities_are_validated_and_unchanged():
    def softmax(x):
        return x.mean(0).softmax(0)

    by_keyword = wrap_model(softmax, probabilities=True)
    softmax.returns_probabilities = True
    for model in (by_keyword, wrap_model(softmax)):
        torch.testing.assert_close(model.probabilities(pool_views(model)).float(), MEANS.softmax(1))
    single_output = wrap_model(lambda x: 0.25, probabilities=True)
    np.testing.assert_allclose(
        single_output.probabilities(pool_views(single_output)), [[0.75, 0.25]] * 3
    )
    for logits in (lambda x: x.mean(0), lambda x: 1.5):
        with pytest.raises(InputError, match="remove the declaration"):
            pool_views(wrap_model(logits, probabilities=True))


def test_module_mode_and_dtype_are_preserved():
    module = MeanPool().double()
    module.head.eval()
    for candidate in (module, module.forward):
        model = wrap_model(candidate).eval().to("meta", torch.float16)
        torch.testing.assert_close(pool_views(model), module.head(MEANS.double()))
        assert not model.thread_safe
    assert [layer.training for layer in module.modules()] == [True, True, False]


def test_built_in_model_is_not_wrapped():
    model = build("attention", 3, 2, hidden=4, attention=2)
    assert wrap_model(model) is model
    with pytest.raises(InputError, match="returns logits"):
        wrap_model(model, probabilities=True)


def test_torchmil_model_runs_unmodified():
    abmil = pytest.importorskip("torchmil.models").ABMIL(in_shape=(3,), gated=True)
    expected = torch.stack([abmil(FEATURES[None, rows]) for rows in VIEWS])
    torch.testing.assert_close(pool_views(abmil), expected)


def test_convention_detection_handles_single_patch_bag():
    model = wrap_model(lambda x: (2 * x).mean(1, keepdim=True))
    torch.testing.assert_close(model(FEATURES[:1]), 2 * FEATURES[0])
    torch.testing.assert_close(model(FEATURES), 2 * MEANS[0])


def test_model_requiring_label_uses_forward_features_and_head():
    class Supervised(nn.Module):
        def forward(self, h, label, loss_fn):
            raise NotImplementedError

        def forward_features(self, h):
            return h.mean(1), {}

        def forward_head(self, h):
            return 2 * h

    torch.testing.assert_close(pool_views(Supervised()), 2 * MEANS)


def test_coordinates_and_patch_size_use_declared_unit():
    bag = Bag("s", FEATURES, COORDS * 128, unit="um", mpp=0.5, step=128)

    def return_geometry(x, coords, patch_size):
        return torch.cat([coords.amax(0), torch.tensor([patch_size])])

    def call_as_titan(features, patch_coords, patch_size_lv0):
        assert (features.ndim, patch_coords.dtype) == (3, torch.int64)
        return return_geometry(features, patch_coords[0].float(), patch_size_lv0)

    def call_as_trident(batch, device="cuda"):
        return call_as_titan(
            batch["features"], batch["coords"], batch["attributes"]["patch_size_level0"]
        )

    def return_pixel_geometry(x, coords):
        return return_geometry(x, coords, 256)

    return_pixel_geometry.coords_unit = "px"
    for function, scale in (
        (return_geometry, 128),
        (return_pixel_geometry, 256),
        (call_as_titan, 256),
        (call_as_trident, 256),
    ):
        model = wrap_model(function)
        actual = model.pool(
            model.encode_bag(bag, np.array([1, 3, 5])), Views.from_rows([np.arange(2)])
        )
        assert actual.tolist() == [[6 * scale, 7 * scale, scale]]
        assert wrap_model(function).count_outputs(bag) == 3


def test_inputs_follow_module_and_only_explicit_device_moves_it():
    module = MeanPool().double()
    torch.testing.assert_close(pool_views(lambda x: module(x)), module.head(MEANS.double()))
    wrap_model(module).to_device(torch.device("meta"))
    assert module.head.weight.is_cpu
    wrap_model(module).to_device(torch.device("meta"), explicit=True)
    assert module.head.weight.is_meta


@pytest.mark.parametrize("views", [VIEWS, Views.from_rows([np.arange(3)])])
def test_error_reports_minimum_bag_size(views):
    with pytest.raises(InputError, match=r"shape \(3, 3\).*out of range.*at least 8 patches"):
        pool_views(lambda x: x.topk(8, -2).values.mean(-2), views=views)


def test_error_reports_feature_dimension_mismatch():
    with pytest.raises(InputError, match=r"(?s)cannot be multiplied.*layers takes 2 features"):
        pool_views(MeanPool(), FEATURES[:, :2])


class MergingLinear(nn.Linear):
    """Merges `update` into `weight` in eval mode, as a LoRA layer does."""

    def __init__(self):
        super().__init__(3, 2)
        self.update, self.is_merged = nn.Parameter(1e3 * torch.randn(2, 3)), False

    def train(self, mode=True):
        if self.is_merged == mode:
            self.weight.data += -self.update.data if mode else self.update.data
            self.is_merged = not mode
        self.bias.requires_grad_(False)
        return super().train(mode)

    def forward(self, features):
        weight = self.weight if self.is_merged else self.weight + self.update
        return nn.functional.linear(features.mean(0), weight, self.bias)


@pytest.mark.parametrize("is_inside_function", [False, True])
def test_module_that_overrides_train_is_restored_exactly(is_inside_function):
    module = nn.Sequential(MergingLinear(), nn.Dropout().eval())
    expected_state = copy.deepcopy(module.state_dict())
    expected = torch.stack([module(FEATURES[rows]) for rows in VIEWS])
    model = wrap_model((lambda x: module(x)) if is_inside_function else module)
    torch.testing.assert_close(pool_views(model), expected)
    fingerprint = compute_fingerprint(Ensemble([model]), 3)
    torch.testing.assert_close(module.state_dict(), expected_state, rtol=0, atol=0)
    assert [layer.training for layer in module.modules()] == [True, True, False]
    assert (module[0].is_merged, module[0].bias.requires_grad) == (False, True)
    module.eval()
    assert compute_fingerprint(Ensemble([model]), 3) == fingerprint


class ModeDependent(nn.Module):
    """`predict` calls no module, so a forward hook cannot detect it."""

    def predict(self, features):
        return features.mean(0) + 100 * self.training


GLOBAL_MODULE = ModeDependent()


def test_module_method_inside_function_runs_in_eval_mode():
    module = ModeDependent()
    pipeline = SimpleNamespace(stages={"last": [module.predict]})
    for function in (
        lambda x: module.predict(x),
        lambda x: GLOBAL_MODULE.predict(x),
        lambda x: pipeline.stages["last"][0](x),
        partial(ModeDependent.predict, module),
    ):
        model = wrap_model(function)
        torch.testing.assert_close(pool_views(model), MEANS)
        torch.testing.assert_close(pool_views(copy.deepcopy(model)), MEANS)
    assert module.training
    assert GLOBAL_MODULE.training
