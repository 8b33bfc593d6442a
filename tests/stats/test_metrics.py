"""Integer weights must equal repeating the slides, which is scikit-learn's input. In the oracles,
`y` is the labels, `p` the probabilities under the selector, and `r` those of the reference view.
"""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from bagshift.stats.curves import FALSE_POSITIVE_RATES, compute_reliability_curve, compute_roc_curve
from bagshift.stats.metrics import METRICS
from bagshift.stats.sample import Sample, Scores
from bagshift.tasks.classification import Multiclass, make_classification_task

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def compute_macro_auroc(y, p, _):
    if p.shape[1] == 2:
        return sk.roc_auc_score(y, p[:, 1])
    return np.mean([sk.roc_auc_score(y == c, p[:, c]) for c in np.unique(y)])


def compute_macro_auprc(y, p, _):
    classes = [1] if p.shape[1] == 2 else np.unique(y)
    return np.mean([sk.average_precision_score(y == c, p[:, c]) for c in classes])


def compute_ece(y, p, _):
    outcomes, confidences = (y, p[:, 1]) if p.shape[1] == 2 else (p.argmax(1) == y, p.max(1))
    frequencies, means = calibration_curve(outcomes, confidences, n_bins=10, pos_label=1)
    _, counts = np.unique(np.ceil(confidences * 10), return_counts=True)
    return np.average(np.abs(frequencies - means), weights=counts)


def compute_skill_loss(y, p, r):
    chance = 1 / p.shape[1]
    before, after = (
        (sk.balanced_accuracy_score(y, view.argmax(1)) - chance) / (1 - chance) for view in (r, p)
    )
    return (before - after) / before if before > 1e-9 else np.nan


def compute_expected_grades(p):
    return p @ np.arange(p.shape[1])


ORACLES = {
    "qwk": lambda y, p, r: sk.cohen_kappa_score(
        y, p.argmax(1), labels=range(p.shape[1]), weights="quadratic"
    ),
    "auroc": compute_macro_auroc,
    "auprc": compute_macro_auprc,
    "accuracy": lambda y, p, r: sk.accuracy_score(y, p.argmax(1)),
    "f1": lambda y, p, r: sk.f1_score(
        y, p.argmax(1), average="binary" if p.shape[1] == 2 else "macro"
    ),
    "brier": lambda y, p, r: sk.brier_score_loss(y, p, labels=range(p.shape[1])),
    "ece": compute_ece,
    "balanced_accuracy": lambda y, p, r: sk.balanced_accuracy_score(y, p.argmax(1)),
    "log_loss": lambda y, p, r: sk.log_loss(y, p, labels=range(p.shape[1])),
    "ranked_probability_score": lambda y, p, r: np.mean(
        [sk.brier_score_loss(y <= c, p[:, : c + 1].sum(1)) for c in range(p.shape[1] - 1)]
    ),
    "spearman": lambda y, p, r: spearmanr(y, compute_expected_grades(p)).statistic,
    "sensitivity": lambda y, p, r: sk.recall_score(y, p[:, 1] > 0.5),
    "specificity": lambda y, p, r: sk.recall_score(y, p[:, 1] > 0.5, pos_label=0),
    "positive_rate": lambda y, p, r: np.mean(p[:, 1] > 0.5),
    "true_probability": lambda y, p, r: np.mean([row[c] for row, c in zip(p, y, strict=True)]),
    "true_margin": lambda y, p, r: np.mean(
        [row[c] - np.delete(row, c).max() for row, c in zip(p, y, strict=True)]
    ),
    "skill_loss": compute_skill_loss,
    "flip_rate": lambda y, p, r: np.mean(p.argmax(1) != r.argmax(1)),
    "probability_shift": lambda y, p, r: np.mean(
        [a[b.argmax()] - b.max() for a, b in zip(p, r, strict=True)]
    ),
    "grade_shift": lambda y, p, r: np.mean(compute_expected_grades(p) - compute_expected_grades(r)),
}
TASKS = [
    make_classification_task(("a", "b")),
    make_classification_task(tuple("abc")),
    make_classification_task(tuple("01234"), ordinal=True),
]


def sample_probabilities(rng, labels, classes, draws):
    """Return multiples of 1/16, so that ties are frequent and exact."""
    frequencies = 1 + 2 * np.eye(classes)[labels]
    frequencies /= frequencies.sum(axis=1, keepdims=True)
    return (1 + rng.multinomial(16 - classes, frequencies, size=(2, draws, len(labels)))) / 16


@pytest.mark.slow
@given(st.sampled_from(TASKS), st.integers(0, 9999), st.integers(8, 40))
def test_each_metric_equals_its_oracle(task, seed, slide_count):
    rng, classes = np.random.default_rng(seed), len(task.classes)
    labels = np.r_[0, classes - 1, rng.integers(classes, size=slide_count - 2)]
    weights = rng.integers(0, 4, (slide_count, 2))
    weights[:2] += 1
    reference = Scores(task, np.log(full := sample_probabilities(rng, labels, classes, 1)))
    scores = Scores(
        task, np.log(restricted := sample_probabilities(rng, labels, classes, 3)), reference
    )
    sample = Sample(task, labels, weights.astype(float))
    rows = np.repeat(np.arange(slide_count), weights[:, 1])
    for metric in task.list_metrics(labelled=True, requested=METRICS):
        actual = metric(sample, scores)[1, -1, 1]
        if metric.name == "dispersion":
            probabilities = scores.values[1][:, rows]
            true_probabilities = probabilities[:, np.arange(len(rows)), labels[rows]]
            scaled_grades = compute_expected_grades(probabilities.reshape(-1, classes)).reshape(
                3, -1
            ) / (classes - 1)
            expected = (
                (scaled_grades if task.kind == "ordinal" else true_probabilities)
                .std(axis=0, ddof=1)
                .mean()
            )
        else:
            oracle = ORACLES[metric.name]
            expected = oracle(labels[rows], restricted[1, 2, rows], full[1, 0, rows])
        assert actual == pytest.approx(expected, abs=1e-9, nan_ok=True), metric.name


@pytest.mark.parametrize(
    "name", ["qwk", "auroc", "auprc", "balanced_accuracy", "spearman", "skill_loss"]
)
def test_one_class_is_undefined_not_zero(name):
    labels = np.ones(6, dtype=int)
    scores = Scores(TASKS[2], np.log(sample_probabilities(np.random.default_rng(0), labels, 5, 1)))
    assert np.isnan(METRICS[name](Sample(TASKS[2], labels, np.ones((6, 1))), scores)).all()


def test_metrics_and_curves_follow_the_positive_class():
    rng, task = np.random.default_rng(0), make_classification_task(("tumour", "normal"))
    labels, weights = rng.integers(2, size=60), rng.integers(1, 4, 60)
    probabilities = sample_probabilities(rng, labels, 2, 1)[:1]
    sample, scores = (
        Sample(task, labels, weights[:, None] * 1.0),
        Scores(task, np.log(probabilities)),
    )
    y, p = (np.repeat(values, weights) for values in (labels == 0, probabilities[0, 0, :, 0]))
    assert METRICS["auprc"](sample, scores).item() == pytest.approx(
        sk.average_precision_score(y, p)
    )
    assert METRICS["f1"](sample, scores).item() == pytest.approx(sk.f1_score(y, p >= 0.5))
    expected_rates = np.interp(FALSE_POSITIVE_RATES, *sk.roc_curve(y, p)[:2])
    assert compute_roc_curve(sample, scores) == pytest.approx(expected_rates)
    curve = compute_reliability_curve(sample, scores)
    expected_curve = calibration_curve(y, p, n_bins=10)
    np.testing.assert_allclose([curve["frequency"], curve["probability"]], expected_curve)


def test_area_under_the_mean_roc_curve_is_the_macro_auroc():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=90)
    sample = Sample(TASKS[1], labels, np.ones((90, 1)))
    scores = Scores(TASKS[1], np.log(sample_probabilities(rng, labels, 3, 4)))
    area = np.trapezoid(compute_roc_curve(sample, scores), FALSE_POSITIVE_RATES)
    assert area == pytest.approx(METRICS["auroc"](sample, scores).mean(), abs=0.001)


def test_classes_of_different_hospitals_do_not_compete():
    rng = np.random.default_rng(0)
    labels, values = np.repeat(np.arange(4), 10), np.full((1, 1, 40, 4), -np.inf)
    first, second = rng.dirichlet([1, 1], (2, 20))
    values[0, 0, :20, :2], values[0, 0, 20:, 2:] = np.log(first), np.log(second)
    sample = Sample(Multiclass(tuple("abcd"), tuple("xxyy")), labels, np.ones((40, 1)))
    expected = np.mean([sk.roc_auc_score(labels[:20], site[:, 1]) for site in (first, second)])
    assert METRICS["auroc"](sample, Scores(sample.task, values)).item() == pytest.approx(expected)
