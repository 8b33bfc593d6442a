"""Each fast path gives the same result as the general algorithm."""

import numpy as np
import pytest
import torch

from bagshift.data import stride_inference
from bagshift.models import linear, pooling
from bagshift.models.pooling import ViewBatch
from bagshift.selection import geometry
from bagshift.selection.views import Views


def test_lattice_stride_matches_search(monkeypatch):
    rng, slides = np.random.default_rng(0), []
    for _ in range(300):
        grid = np.argwhere(rng.random((8, 9)) < rng.uniform(0.2, 1)) * rng.choice([256, 112.3])
        grid[: rng.choice([0, 0, 1, 20])] += rng.choice([1, 128])
        slides.append(rng.permutation(np.vstack([grid, grid[:3]])))
    fast_results, lattice_steps = list(map(stride_inference.estimate_spacing, slides)), []
    original = stride_inference._find_lattice_step
    monkeypatch.setattr(
        stride_inference,
        "_find_lattice_step",
        lambda points: lattice_steps.append(original(points)),
    )
    assert fast_results == list(map(stride_inference.estimate_spacing, slides))
    assert 30 < sum(map(bool, lattice_steps)) < 270


@pytest.mark.parametrize("activation", ["none", "relu", "tanh", "sigmoid"])
@pytest.mark.parametrize("prefer_mkl", [False, True])
def test_mkl_and_onednn_match_reference(monkeypatch, activation, prefer_mkl):
    monkeypatch.setattr(linear, "PREFER_MKL", prefer_mkl)
    torch.manual_seed(0)
    layer, x = linear.Linear(128, 128), torch.randn(1030, 128)
    with torch.inference_mode():
        expected = x.double() @ layer.weight.double().T + layer.bias
        expected = expected if activation == "none" else getattr(torch, activation)(expected)
        torch.testing.assert_close(layer(x, activation), expected.float())
    x.requires_grad_()
    expected = torch.nn.functional.linear(x, layer.weight, layer.bias)
    outputs = (
        layer(x, activation),
        expected if activation == "none" else getattr(torch, activation)(expected),
    )
    actual_gradients, expected_gradients = (
        torch.autograd.grad(result.mean(), [x, *layer.parameters()]) for result in outputs
    )
    torch.testing.assert_close(actual_gradients, expected_gradients)


@pytest.mark.parametrize("shape", [(9,), (9, 1), (9, 3), (9, 20), (9, 2, 2)])
def test_gather_matches_indexing(shape):
    per_patch, rows = torch.randn(shape), torch.tensor([[0, 3, 8], [1, 2, 2]])
    assert torch.equal(
        ViewBatch(torch.arange(2), rows, rows < 0).gather(per_patch), per_patch[rows]
    )


@pytest.mark.parametrize("branches", [1, 3])
@pytest.mark.parametrize("spread", [0.1, 12, 1000])
@pytest.mark.parametrize("max_mask_elements", [0, 1 << 30])
def test_every_pooling_algorithm_matches_softmax(monkeypatch, max_mask_elements, spread, branches):
    monkeypatch.setattr(pooling, "MAX_MASK_ELEMENTS", max_mask_elements)
    rng = np.random.default_rng(0)
    views = [np.sort(rng.permutation(700)[:size]) for size in (700, 1, 31, 32, 33, 64, 1, 450)]
    scores, values = (
        torch.tensor(result, dtype=torch.float32, requires_grad=True)
        for result in (rng.normal(0, spread, (700, branches)), rng.normal(3, 1, (700, 3)))
    )
    actual = pooling.compute_softmax_mean(scores, values, Views.from_rows(views))
    expected = torch.stack(
        [(scores[rows].double().softmax(0) * values[rows]).sum(0) for rows in views]
    ).float()
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)
    actual_gradients, expected_gradients = (
        torch.autograd.grad(result.sin().sum(), [scores, values]) for result in (actual, expected)
    )
    torch.testing.assert_close(actual_gradients, expected_gradients)


@pytest.mark.parametrize("score", [-pooling.MAX_UNSHIFTED_SCORE, 0.1, pooling.MAX_UNSHIFTED_SCORE])
def test_long_sum_does_not_accumulate_error(score):
    scores, values = torch.full((200_000, 1), float(score)), torch.full((200_000, 1), 7.3)
    actual = pooling.compute_softmax_mean(scores, values, Views.from_rows([np.arange(200_000)]))
    assert actual.item() == pytest.approx(7.3, rel=1e-6)


@pytest.mark.parametrize("training", [False, True])
def test_small_weights_survive_beside_large_weights(training):
    scores, values = torch.zeros(30_000, 1), torch.full((30_000, 1), 7.0)
    values[:20] = -5
    for peak in range(4, 18):
        scores[:20] = peak
        actual = pooling.compute_softmax_mean(
            scores, values.requires_grad_(training), Views.from_rows([np.arange(30_000)])
        )
        expected = (scores.double().softmax(0) * values).sum()
        assert actual.item() == pytest.approx(expected.item(), abs=1e-5)


def test_pooled_view_is_independent_of_other_views():
    torch.manual_seed(0)
    scores, values, view = torch.randn(300, 1), torch.randn(300, 2), np.arange(5, 200, 3)
    alone = pooling.compute_softmax_mean(
        scores[view], values[view], Views.from_rows([np.arange(len(view))])
    )
    values[0] = torch.inf
    for others in (1, 500):
        actual = pooling.compute_softmax_mean(
            scores, values, Views.from_rows([np.arange(300)] * others + [view])
        )
        assert torch.equal(actual[-1:], alone)


def test_lattice_components_match_search(monkeypatch):
    rng, patients = np.random.default_rng(0), []
    for _ in range(200):
        step, slides = rng.choice([256, 112.3]), []
        for _ in range(rng.integers(1, 3)):
            grid = np.argwhere(rng.random((12, 9)) < rng.uniform(0.1, 0.6)) * step - 700
            grid[: rng.choice([0, 0, 0, 5])] += rng.choice([1, 128, 100 * step])
            slides.append((rng.permutation(np.vstack([grid, grid[:3]])), step))
        patients.append(slides)
    fast_results, lattice_results = list(map(geometry.rank_components, patients)), []
    original = geometry._label_lattice_components
    monkeypatch.setattr(
        geometry, "_label_lattice_components", lambda *a: lattice_results.append(original(*a))
    )
    for slides, ranks in zip(patients, fast_results, strict=True):
        np.testing.assert_array_equal(geometry.rank_components(slides), ranks)
    assert 50 < sum(result is not None for result in lattice_results) < len(lattice_results) - 50
