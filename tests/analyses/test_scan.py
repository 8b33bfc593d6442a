import factories
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference_implementations import plain_forward
from sklearn.metrics import roc_auc_score

import bagshift


def find_windows_by_brute_force(bag, size):
    squared_distances = ((bag.coords[:, None] - bag.coords) ** 2).sum(axis=2)
    return np.sort(np.argsort(squared_distances, axis=1, kind="stable")[:, :size], axis=1)


def scan_by_brute_force(model, bag, size):
    forward = plain_forward(model)
    return np.array(
        [
            factories.predict_probabilities(forward, bag, rows)
            for rows in find_windows_by_brute_force(bag, size)
        ]
    )


@pytest.mark.slow
@given(
    st.integers(0, 999),
    st.integers(1, 150),
    st.integers(1, 40),
    st.sampled_from([2, 4]),
    st.sampled_from([0.001, 1, 50, 2000]),
)
def test_a_scan_equals_brute_force(seed, patches, size, classes, sharpness):
    model, bag = (
        factories.make_model("attention", classes, seed, sharpness),
        factories.make_grid_bag("a", patches, seed),
    )
    scan, expected = bagshift.scan(model, bag, size, label=1), scan_by_brute_force(model, bag, size)
    assert scan.exact
    assert scan.probabilities == pytest.approx(expected, abs=1e-5 * max(1, sharpness / 100))
    margins = expected[:, 1] - np.delete(expected, 1, axis=1).max(axis=1)
    assert margins[scan.worst_anchor] == pytest.approx(margins.min(), abs=1e-3)
    assert (
        scan.worst_rows.tolist()
        == find_windows_by_brute_force(bag, size)[scan.worst_anchor].tolist()
    )
    reference = factories.predict_probabilities(plain_forward(model), bag, slice(None))
    assert scan.flip_probability == np.mean(expected.argmax(1) != reference.argmax())


@pytest.mark.parametrize("model", [factories.make_model("transmil"), factories.make_detector()])
def test_expensive_models_scan_a_sample_of_anchors(model):
    bag = factories.make_grid_bag()
    scan = bagshift.scan(model, bag, 8, anchors=5)
    windows = find_windows_by_brute_force(bag, 8)[scan.anchors]
    assert (scan.exact, len(scan.anchors)) == (False, 5)
    expected = [factories.predict_probabilities(model, bag, rows) for rows in windows]
    assert scan.probabilities == pytest.approx(np.array(expected), abs=1e-5)


@pytest.mark.slow
def test_the_cohort_is_scored_under_each_slides_worst_and_best_window():
    model, cohort = factories.make_model(), factories.make_cohort(14)
    tables = bagshift.audit(model, cohort, [], bootstrap=0, scan={"size": 30}).tables
    labels = np.arange(14) % 2
    risks = [scan_by_brute_force(model, bag, 30)[:, 1] for bag in cohort]
    actual = tables["scan_metrics"].query("metric == 'auroc'").set_index("selector")["mean"]
    for name, reductions in {"worst": (np.max, np.min), "best": (np.min, np.max)}.items():
        scores = [reductions[label](risk) for label, risk in zip(labels, risks, strict=True)]
        assert actual[f"{name} window(30)"] == pytest.approx(roc_auc_score(labels, scores))

    certificates = [
        bagshift.certify(model, bag, 30, label) for bag, label in zip(cohort, labels, strict=True)
    ]
    assert tables["scan"].min_margin.tolist() == pytest.approx(
        [certificate.min_margin for certificate in certificates]
    )
    for deletion_count, accuracy in tables["certified"][["patches_lost", "accuracy"]].to_numpy():
        is_certified = [
            certificate.predicted == certificate.target
            and (certificate.deletions_to_flip or 1e9) > deletion_count
            for certificate in certificates
        ]
        assert accuracy == pytest.approx(np.mean(is_certified))


def test_other_models_get_no_certificate():
    result = bagshift.audit(
        factories.make_model("dsmil"), factories.make_cohort(2), [], scan={"size": 8}
    )
    assert "certified" not in result.tables
    assert "min_margin" not in result.tables["scan"]
    assert any("certificate" in note.lower() for note in result.summary["notes"])


def test_scan_preserves_training_and_gradient_modes():
    model = factories.make_model("clam_sb").train()
    first, second = (
        bagshift.scan(model, factories.make_grid_bag(), 8).probabilities for _ in range(2)
    )
    assert model.training
    assert torch.is_grad_enabled()
    assert np.array_equal(first, second)
