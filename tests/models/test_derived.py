import copy
import pickle
from dataclasses import replace

import cloudpickle
import numpy as np
import pytest
import torch
from reference_implementations import plain_forward
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from bagshift.core.errors import InputError
from bagshift.data.bag import Bag
from bagshift.data.provenance import Provenance
from bagshift.models.adapter.wrapper import wrap_model
from bagshift.models.architectures.attention import LinearAttention
from bagshift.models.catalogue import build
from bagshift.models.checkpoint import hash_weights
from bagshift.models.derived import Ensemble, one_output
from bagshift.models.probe import probe
from bagshift.selection.views import Views

FEATURES = torch.randn(30, 6, generator=torch.Generator().manual_seed(0))
VIEWS = Views.from_rows([np.arange(30), np.arange(5, 12), np.array([3])])


def build_small_model(name="attention", outputs=3, seed=0, **card):
    torch.manual_seed(seed)
    model = build(name, 6, outputs, hidden=8, attention=4).eval()
    model.card = replace(model.card, name=name, **card)
    return model


@torch.no_grad()
def pool_views(model):
    return model.pool(model.encode_bag(Bag("slide", FEATURES)), VIEWS)


@torch.no_grad()
def compute_reference(model):
    return torch.stack([plain_forward(model)(FEATURES[rows]) for rows in VIEWS]).double()


def test_ensemble_averages_probabilities_in_first_class_order():
    first = build_small_model(
        classes=("a", "b", "c"), provenance=Provenance(frozenset("x")), threshold=0.2
    )
    second = build_small_model(
        "transmil", classes=("c", "a", "b"), provenance=Provenance(frozenset("y"))
    )
    ensemble = Ensemble([first, second])
    expected = (
        compute_reference(first).softmax(1) + compute_reference(second).softmax(1)[:, [1, 2, 0]]
    ) / 2
    for model in (
        ensemble,
        pickle.loads(cloudpickle.dumps(ensemble)),
        ensemble.to_device(torch.device("cpu")),
    ):
        torch.testing.assert_close(
            model.probabilities(pool_views(model)), expected, atol=1e-6, rtol=0
        )
    assert (ensemble.card.classes, ensemble.card.provenance.hashes) == (("a", "b", "c"), {"x", "y"})
    assert (ensemble.card.threshold, ensemble.needs_threshold) == (None, True)
    assert not Ensemble([first, first]).needs_threshold
    assert not Ensemble([second, second]).needs_threshold
    assert (ensemble.supports_packing, ensemble.has_cheap_pooling) == (True, False)


def test_ensemble_provenance_is_complete_only_if_all_members_are():
    complete_model = build_small_model(provenance=Provenance(frozenset("x")).with_complete_marker())
    assert (
        Ensemble([complete_model, complete_model]).card.provenance == complete_model.card.provenance
    )
    assert Ensemble([complete_model, build_small_model()]).card.provenance.hashes == {"x"}


@pytest.mark.parametrize("thresholds", [(0.1, 0.2, 0.3), (0.5, 0.6, 0.7), None])
def test_ensemble_averages_sigmoids_independently(thresholds):
    first = build_small_model("dsmil", output_thresholds=(0.1, 0.2, 0.3))
    second = build_small_model("dsmil", seed=1, output_thresholds=thresholds)
    ensemble = Ensemble([first, second])
    expected = (compute_reference(first).sigmoid() + compute_reference(second).sigmoid()) / 2
    torch.testing.assert_close(pool_views(ensemble).sigmoid(), expected, atol=1e-6, rtol=0)
    assert ensemble.needs_threshold == (thresholds != (0.1, 0.2, 0.3))
    with pytest.raises(InputError, match="cannot be averaged"):
        Ensemble([first, build_small_model()])


def test_hazard_probabilities_are_rejected():
    def hazards(x):
        return x.mean(0).sigmoid()

    for declared, message in ((True, "hazards' logits"), (None, "from a sigmoid")):
        with pytest.raises(InputError, match=message):
            pool_views(wrap_model(hazards, probabilities=declared).for_task("survival"))
    risk = wrap_model(lambda x: hazards(x)[0]).for_task("survival")
    torch.testing.assert_close(risk.risks(pool_views(risk))[0], hazards(FEATURES)[:1].double())


def test_ensemble_accepts_functions_and_single_logits():
    def predict_certain(x):
        return torch.tensor([0.0, 1.0])

    predict_certain.returns_probabilities = True
    single_output = build_small_model(outputs=1)
    ensemble = Ensemble([single_output, predict_certain])
    actual = ensemble.probabilities(pool_views(ensemble))[:, 1]
    torch.testing.assert_close(
        actual, (compute_reference(single_output)[:, 0].sigmoid() + 1) / 2, atol=1e-6, rtol=0
    )
    assert pool_views(Ensemble([predict_certain])).isfinite().all()
    assert hash_weights(ensemble) is None


def test_ensemble_averages_unscaled_values_and_risks():
    scaled, raw = (
        build_small_model(outputs=1, task="regression", target_scale=(40, 9)),
        build_small_model(outputs=1, seed=1),
    )
    ensemble = Ensemble([scaled, raw], task="regression")
    expected = (40 + 9 * compute_reference(scaled) + compute_reference(raw)) / 2
    torch.testing.assert_close(ensemble.values(pool_views(ensemble)), expected, atol=1e-5, rtol=0)

    hazards = [build_small_model(outputs=4, seed=seed) for seed in (0, 1)]
    risks = [
        -np.cumprod(1 - compute_reference(member).sigmoid().numpy(), 1).sum(1) for member in hazards
    ]
    actual = pool_views(Ensemble(hazards).for_task("survival"))
    np.testing.assert_allclose(actual[:, 0], np.mean(risks, 0), atol=1e-6)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([build_small_model(), build_small_model(outputs=2)], "number of classes"),
        ([build_small_model(), lambda x: x.mean(0)], "number of classes"),
        (
            [build_small_model(classes=tuple("abc")), build_small_model(classes=tuple("abd"))],
            "their classes",
        ),
        ([build_small_model(classes=tuple("abc")), build_small_model()], "no names"),
        ([build_small_model(task="survival"), build_small_model(task="regression")], "one task"),
        ([], "one or more"),
    ],
)
def test_ensemble_rejects_incompatible_members(members, message):
    with pytest.raises(InputError, match=message):
        pool_views(Ensemble(members))


@pytest.mark.parametrize("name", ["attention", "clam_mb", "dsmil"])
def test_one_output_is_binary_with_its_threshold(name):
    base_model = build_small_model(name, output_thresholds=(0.1, 0.2, 0.3))
    selected = one_output(base_model, 2)
    actual = copy.deepcopy(selected).probabilities(pool_views(selected))[:, 1]
    torch.testing.assert_close(
        actual, compute_reference(base_model)[:, 2].sigmoid(), atol=1e-6, rtol=0
    )
    assert (selected.card.threshold, selected.card.output_thresholds, selected.n_outputs) == (
        0.3,
        None,
        1,
    )
    assert isinstance(selected, LinearAttention) == (name == "attention")
    if name == "attention":
        torch.testing.assert_close(
            selected.encode(FEATURES).logits, base_model.encode(FEATURES).logits[:, 2:]
        )
    with pytest.raises(InputError, match="3 outputs, counted from 0"):
        one_output(base_model, 3)


def test_one_output_accepts_sigmoids_and_rejects_softmax():
    def predict_labels(x):
        return x.mean(0).sigmoid()

    predict_labels.returns_probabilities = True
    selected = one_output(predict_labels, 4)
    expected = [FEATURES[rows, 4].mean().sigmoid() for rows in VIEWS]
    np.testing.assert_allclose(
        selected.probabilities(pool_views(selected))[:, 1], expected, atol=1e-6
    )
    with pytest.raises(InputError, match="compete in a softmax"):
        one_output(build_small_model(classes=tuple("abc")), 0)


class SlideEncoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Linear(6, 5)

    def forward(self, batch, device="cuda"):
        tokens = self.embed(batch["features"].to(device)).tanh()
        return {"image_embedding": tokens.mean(1), "first": tokens[:, 0]}


def fit_estimator(estimator, targets):
    embeddings = np.random.default_rng(0).normal(size=(60, 5))
    return estimator.fit(embeddings, np.resize(targets, 60))


@torch.no_grad()
def test_probe_matches_estimator_on_each_view():
    encoder = SlideEncoder()
    views = [
        encoder({"features": FEATURES[None, rows]}, "cpu")["image_embedding"] for rows in VIEWS
    ]
    embeddings = torch.cat(views).numpy()

    classifier = fit_estimator(
        make_pipeline(StandardScaler(), LogisticRegression()), ["c", "a", "b"]
    )
    model = probe(encoder, classifier)
    expected = classifier.predict_proba(embeddings)
    np.testing.assert_allclose(model.probabilities(pool_views(model)), expected, atol=1e-6)
    assert (model.card.classes, model.execution()["way"]) == (("a", "b", "c"), "shared")

    margin = fit_estimator(LinearSVC(), [0, 1])
    model = probe(encoder, margin)
    np.testing.assert_allclose(
        pool_views(model)[:, 0], margin.decision_function(embeddings), atol=1e-6
    )
    assert model.card.classes is None

    regressor = fit_estimator(Ridge(), [3.0, 50.0, 7.0])
    model = probe(encoder, regressor)
    np.testing.assert_allclose(pool_views(model)[:, 0], regressor.predict(embeddings), atol=1e-5)
    assert model.card.task == "regression"


def test_probe_rejects_unfitted_or_mismatched_estimator():
    with pytest.raises(InputError, match="needs a fitted"):
        probe(SlideEncoder(), Ridge())
    with pytest.raises(InputError, match="fitted to 5 features, but the encoder gives 6"):
        pool_views(probe(lambda x: x.mean(0), fit_estimator(Ridge(), [0.0, 1.0])))


def test_weights_hash_distinguishes_derived_models():
    a, b, encoder = build_small_model(), build_small_model(seed=1), SlideEncoder()
    probes = [probe(encoder, fit_estimator(Ridge(alpha), [0.0, 1.0])) for alpha in (1, 2)]
    ensembles = [Ensemble([a, b]), Ensemble([a, a]), Ensemble([a, b], task="survival")]
    models = [a, one_output(a, 0), one_output(a, 1), *ensembles, *probes]
    assert len(set(map(hash_weights, models)) - {None}) == len(models)
    assert hash_weights(Ensemble([a, b])) == hash_weights(
        Ensemble([build_small_model(), build_small_model(seed=1)])
    )
