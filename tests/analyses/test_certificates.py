from functools import partial
from itertools import combinations

import numpy as np
import pytest
import torch
from reference_implementations import plain_forward
from scipy.special import softmax

from bagshift import certify
from bagshift.analyses.certificates import certify_state
from bagshift.core.errors import InputError
from bagshift.data.bag import Bag
from bagshift.models.catalogue import build


def pool_logits(scores, logits, rows):
    """Return the class logits of the view `rows`."""
    rows = list(rows)
    weights = np.exp(scores[rows] - scores[rows].max())
    outputs = weights @ logits[rows] / weights.sum()
    return np.append(0, outputs) if len(outputs) == 1 else outputs


def compute_margin(outputs, target):
    return outputs[target] - np.delete(outputs, target).max()


def assert_equals_brute_force(certificate, predict, patch_count, size, tolerance=1e-9):
    views = {
        rows: predict(rows)
        for k in range(1, patch_count + 1)
        for rows in combinations(range(patch_count), k)
    }
    predicted = views[tuple(range(patch_count))].argmax()
    assert certificate.predicted == predicted

    k = min(size, patch_count)
    margins = {
        rows: compute_margin(outputs, certificate.target)
        for rows, outputs in views.items()
        if len(rows) == k
    }
    expected_margin = pytest.approx(min(margins.values()), abs=tolerance)
    assert certificate.min_margin == expected_margin
    assert margins[tuple(certificate.worst_rows)] == expected_margin

    flipping_views = {rows for rows, outputs in views.items() if outputs.argmax() != predicted}
    assert certificate.deletions_to_flip == min(
        (patch_count - len(rows) for rows in flipping_views), default=None
    )
    assert len(certificate.deleted_rows) == (certificate.deletions_to_flip or 0)
    assert (
        not flipping_views
        or tuple(np.delete(np.arange(patch_count), certificate.deleted_rows)) in flipping_views
    )


@pytest.mark.parametrize("n_outputs", [1, 2, 4])
@pytest.mark.parametrize("spread", [1e-3, 1, 10, 40, 300, 5000])
def test_certificates_equal_brute_force(spread, n_outputs):
    for seed in range(30):
        rng = np.random.default_rng([seed, n_outputs])
        patch_count, size = rng.integers(1, 9), rng.integers(1, 7)
        scores = spread * rng.normal(size=patch_count)
        if seed % 2:  # Well-separated clusters, with comparable weights within each.
            scores = spread * rng.integers(-1, 2, patch_count) + rng.normal(size=patch_count)
        logits = rng.normal(size=(patch_count, n_outputs)) + rng.normal(size=n_outputs)
        target = None if seed % 3 else rng.integers(max(2, n_outputs))
        certificate = certify_state(scores, logits, size, target)
        assert certificate.target == (certificate.predicted if target is None else target)
        assert_equals_brute_force(
            certificate, partial(pool_logits, scores, logits), patch_count, size
        )


@pytest.mark.parametrize("n_outputs", [1, 2, 3])
def test_exact_ties_go_to_the_lower_class(n_outputs):
    for seed in range(150):
        rng = np.random.default_rng([seed, n_outputs])
        patch_count, size = rng.integers(1, 7), rng.integers(1, 5)
        scores, logits = (
            np.full(patch_count, 3.7),
            rng.integers(-2, 4, (patch_count, n_outputs)).astype(float),
        )
        certificate = certify_state(scores, logits, size)
        assert_equals_brute_force(
            certificate, partial(pool_logits, scores, logits), patch_count, size
        )


def test_worst_view_is_found_despite_a_dominant_weight():
    certificate = certify_state([2000, 0, 0, -2000], [[1.0], [-3.0], [2.0], [5.0]], size=2)
    assert (certificate.predicted, certificate.min_margin) == (1, -3)
    assert certificate.worst_rows.tolist() == [1, 3]
    assert certificate.deleted_rows.tolist() == [0]


def test_large_bag_certificate_is_attained_and_tight():
    rng = np.random.default_rng(0)
    scores, logits = rng.normal(size=100_000), rng.normal([0.5, 0, 0], size=(100_000, 3))
    certificate = certify_state(scores, logits, 128)
    worst_logits = pool_logits(scores, logits, certificate.worst_rows)
    assert compute_margin(worst_logits, 0) == pytest.approx(certificate.min_margin)
    for rival in (1, 2):
        terms = softmax(scores) * (logits[:, 0] - logits[:, rival] - certificate.min_margin + 1e-9)
        assert np.sort(terms)[:128].sum() > 0
    retained_rows = np.delete(np.arange(100_000), certificate.deleted_rows)
    assert pool_logits(scores, logits, retained_rows).argmax() != 0
    assert pool_logits(scores, logits, [*retained_rows, certificate.deleted_rows[0]]).argmax() == 0


@pytest.mark.parametrize("name", ["attention", "clam_sb"])
def test_model_certificate_matches_its_forward_pass(name):
    torch.manual_seed(0)
    model, features = build(name, 5, 3, hidden=8, attention=4, dropout=0.5), 5 * torch.randn(7, 5)
    certificate = certify(model, Bag(id="a", features=features.numpy()), size=3, label=2)
    assert (certificate.target, model.training) == (2, True)
    forward = plain_forward(model)
    with torch.no_grad():
        assert_equals_brute_force(
            certificate, lambda rows: forward(features[list(rows)]).numpy(), 7, 3, 1e-5
        )


@pytest.mark.parametrize("name", ["clam_mb", "dsmil", "transmil", None])
def test_unsupported_architectures_are_rejected(name):
    model = build(name, 5, 2, hidden=8, attention=4) if name else lambda features: features.mean(0)
    with pytest.raises(InputError, match="one attention weight per patch"):
        certify(model, Bag(id="a", features=np.ones((4, 5))))


@pytest.mark.parametrize(
    ("scores", "size", "target", "message"),
    [
        ([0, 1], 0, None, "at least 1"),
        ([0, 1], 1, 2, "from 0 to 1"),
        ([0, 1], 1, -1, "from 0 to 1"),
        ([0, 1], 1, "LUAD", "class index"),
        ([0, np.nan], 1, None, "NaN"),
        ([0], 1, None, r"scores \(N,\)"),
    ],
)
def test_invalid_arguments_raise_input_error(scores, size, target, message):
    with pytest.raises(InputError, match=message):
        certify_state(scores, np.ones((2, 2)), size, target)
