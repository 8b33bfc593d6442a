import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from bagshift import Bag, Ensemble, InputError
from bagshift.models.adapter.op_rules import count_multiplications
from bagshift.models.adapter.trainable import copy_for_training
from bagshift.models.architectures.attention import AttentionMIL
from bagshift.selection.views import Views

RNG = np.random.default_rng(0)
BAGS = [
    Bag(f"slide_{size}", RNG.normal(size=(size, 8)), RNG.permutation(2 * size).reshape(size, 2))
    for size in (40, 25)
]
FEATURES = torch.from_numpy(np.concatenate([bag.features for bag in BAGS]))
COORDS = torch.from_numpy(np.concatenate([bag.coords for bag in BAGS])).float()
VIEWS = [np.arange(40), np.arange(40, 65), np.arange(3, 30, 2), np.arange(50, 58), np.array([7])]


class Attention(nn.Module):
    def __init__(self, dropout=0.0, transform=lambda module, hidden: hidden):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(dropout))
        self.score, self.head, self.transform = nn.Linear(32, 1), nn.Linear(32, 2), transform
        self.norm = nn.BatchNorm1d(32)

    def forward(self, features):
        hidden = self.transform(self, self.embed(features))
        return self.head(self.score(hidden).softmax(0).T @ hidden)


class Positional(Attention):
    def forward(self, features, coords):
        return super().forward(features + coords[:, :1].sin())


class AuxiliaryLoss(Attention):
    def forward(self, features):
        logits = super().forward(features)
        return {"logits": logits, "loss": logits.sum()} if self.training else logits


def pool_minibatch(model, views=VIEWS):
    return model.pool(model.encode_bags(BAGS, FEATURES), Views.from_rows(views))


def assert_gradients_equal_plain_calls(module, way):
    model = copy_for_training(module).train()
    pool_minibatch(model).square().sum().backward()
    inputs = [FEATURES, COORDS] if model.needs_coords else [FEATURES]
    for rows in VIEWS:
        result = module(*(tensor[rows] for tensor in inputs))
        (result["logits"] if isinstance(result, dict) else result).square().sum().backward()
    for actual, expected in zip(model.module.parameters(), module.parameters(), strict=True):
        assert actual is not expected
        torch.testing.assert_close(actual.grad, expected.grad)
    assert model.execution()["way"] == way


@pytest.mark.parametrize("architecture", [Attention, Positional, AuxiliaryLoss])
def test_gradients_equal_plain_calls(architecture):
    assert_gradients_equal_plain_calls(architecture(), "shared")


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_gradient_that_sharing_would_lose_disables_sharing():
    def run_checkpointed(module, hidden):
        return checkpoint(torch.tanh, hidden, use_reentrant=True) if module.training else hidden

    assert_gradients_equal_plain_calls(Attention(transform=run_checkpointed), "plain")


def test_per_patch_layers_run_once_per_step():
    model = copy_for_training(Attention(dropout=0.5)).train()
    pool_minibatch(model)
    assert model.execution()["way"] == "shared"
    [inputs] = state = model.encode_bag(BAGS[0])
    model.pool(state, Views.from_rows([VIEWS[0], VIEWS[2]]))
    [invoker] = model._invokers.values()
    assert invoker.get_activation_cache(inputs).product_hit_count == 2
    plain_cost = count_multiplications(lambda: model.module(FEATURES))
    assert count_multiplications(lambda: pool_minibatch(model)) < plain_cost


def test_dropout_masks_are_shared_by_views_and_differ_by_use_and_step():
    def subtract_dropouts(module, hidden):
        return nn.functional.dropout(hidden) - nn.functional.dropout(hidden)

    model = copy_for_training(Attention(transform=subtract_dropouts)).train()
    first, repeated = pool_minibatch(model, [VIEWS[0], VIEWS[0]])
    torch.testing.assert_close(first, repeated)
    assert not torch.allclose(first, model.module.head.bias)
    assert not torch.allclose(first, pool_minibatch(model, [VIEWS[0], VIEWS[0]])[0])


def test_verification_leaves_buffers_and_random_state_unchanged():
    module = Attention(dropout=0.5, transform=lambda module, hidden: module.norm(hidden))
    unverified, verified = (copy_for_training(module).train() for _ in range(2))
    pool_minibatch(verified, VIEWS[:-1])
    verified.load_state_dict(unverified.state_dict())
    outputs = []
    for model in (unverified, verified):
        torch.manual_seed(1)
        outputs.append(pool_minibatch(model, VIEWS[:-1]))
        outputs[-1].sum().backward()
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(unverified.state_dict(), verified.state_dict())
    assert unverified.module.norm.num_batches_tracked == 4


@pytest.mark.parametrize(
    "activation", [lambda logits: logits.softmax(-1), lambda logits: logits[:, :1].sigmoid()]
)
def test_probabilities_become_logits(activation):
    module = Attention()
    module.register_forward_hook(lambda _, __, logits: activation(logits))
    module.returns_probabilities = True
    model = copy_for_training(module)
    actual = model.probabilities(pool_minibatch(model))[2, -1].float()
    torch.testing.assert_close(actual, module(FEATURES[VIEWS[2]])[0, -1])


def test_deep_copy_and_inference_wrapper_follow_their_own_weights():
    model = copy_for_training(Attention().forward).train()
    before = pool_minibatch(model)
    teacher = copy.deepcopy(model).requires_grad_(False).eval()
    model.module.head.bias.data += 1
    torch.testing.assert_close(pool_minibatch(teacher), before)
    torch.testing.assert_close(model.to_callable()(FEATURES[:40]), before[0] + 1)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda features: features.mean(0), "is a function"),
        (Attention().requires_grad_(False), "no parameter"),
        (Ensemble([AttentionMIL(8, 2), AttentionMIL(8, 2)]), "derived"),
    ],
)
def test_untrainable_models_are_refused(model, message):
    with pytest.raises(InputError, match=message):
        copy_for_training(model)
