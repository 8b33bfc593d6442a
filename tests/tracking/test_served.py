"""The registered pyfunc model returns what was audited, in Python and over HTTP."""

import importlib.metadata
import json
import sys
from pathlib import Path

import factories
import numpy as np
import pytest
import torch
from packaging.requirements import Requirement
from scipy.special import expit
from study import studies
from tracking.helpers import get_audited_version, register_model, send_request, start_server

import bagshift
from bagshift.models.base import ModelMetadata
from bagshift.models.catalogue import ARCHITECTURES, build
from bagshift.tracking import packaging

TWO_CLASSES, THREE_CLASSES = ("normal", "tumor"), ("a", "b", "c")
CASES = {
    # The architecture, the number of outputs, the card, and the audit's keywords.
    "binary": ("attention", 2, {"classes": TWO_CLASSES}, {}),
    "one logit": ("attention", 1, {"classes": TWO_CLASSES, "threshold": 0.45}, {}),
    "threshold": ("attention", 2, {"classes": TWO_CLASSES}, {"threshold": 0.01}),
    "other positive": (
        "attention",
        2,
        {"classes": TWO_CLASSES},
        {"threshold": 0.01, "positive": "normal"},
    ),
    "ordinal": ("attention", 3, {"classes": THREE_CLASSES, "ordinal": True}, {}),
    "sigmoids": ("dsmil", 2, {"classes": ("a", "b"), "output_thresholds": (0.99, 0.98)}, {}),
    "regression": ("attention", 1, {"task": "regression", "target_scale": (40.0, 5.0)}, {}),
    "regression threshold": ("mlp", 1, {}, {"task": "regression", "threshold": -9}),
    "hazards": ("attention", 4, {"task": "survival"}, {"threshold": -3}),
    "risk": ("attention", 1, {"task": "survival", "threshold": 0.1}, {}),
    "alibi": ("vit", 3, {"classes": THREE_CLASSES}, {}),
    **{name: (name, 3, {"classes": THREE_CLASSES}, {}) for name in ARCHITECTURES},
}
QUICK_CASES = ("other positive", "sigmoids", "hazards", "alibi")


def make_model(architecture, output_count, card, alibi=False):
    torch.manual_seed(0)
    settings = {"alibi": True} if alibi else {}
    model = build(
        architecture, factories.FEATURE_DIM, output_count, hidden=16, attention=8, **settings
    ).eval()
    model.card = ModelMetadata(name="model", **card)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("slopes"):
                parameter.fill_(1e-4)
    return model


@pytest.fixture
def bags():
    return [factories.make_grid_bag(f"s{index}", 40, seed=index, mpp=0.5) for index in range(4)]


def load_pyfunc():
    import mlflow.pyfunc

    return mlflow.pyfunc.load_model(get_audited_version().source)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[] if case in QUICK_CASES else pytest.mark.slow) for case in CASES],
)
def test_every_task_and_architecture_is_served_as_audited(case, bags, directory):
    *model_arguments, keywords = CASES[case]
    model = make_model(*model_arguments, alibi=case == "alibi")
    result, _ = register_model(model, directory / "out", bagshift.Cohort.of(bags), **keywords)
    served, audited = load_pyfunc(), result.predictions.set_index("slide_id")
    for bag in bags:
        request = bag.features
        if case == "alibi":
            request = {"features": bag.features, "coords": bag.coords * bag.mpp}
        expected = audited.loc[bag.id]
        scores = served.predict(request)
        np.testing.assert_allclose(scores, expected[result.task.columns].astype(float), rtol=1e-5)
        response = served.predict(request, params={"decision": True})
        np.testing.assert_array_equal(response["scores"], scores)
        assert response["decision"] == expected.get("decision")
        if result.task.decisions:
            assert response["name"] == result.task.decisions[expected["decision"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "output_count", "card", "keywords", "compute_expected"),
    [
        (*CASES["hazards"], lambda logits: [-np.cumprod(1 - expit(logits)).sum()]),
        (*CASES["sigmoids"], lambda logits: [*expit(logits), np.prod(1 - expit(logits))]),
        ("attention", 5, {}, {"task": "embedding"}, lambda raw: raw / np.linalg.norm(raw)),
    ],
    ids=["hazards", "sigmoids", "embedding"],
)
def test_served_scores_follow_their_definitions(
    architecture, output_count, card, keywords, compute_expected, bags, directory
):
    model = make_model(architecture, output_count, card)
    register_model(model, directory / "out", bagshift.Cohort.of(bags), **keywords)
    with torch.no_grad():
        raw_outputs = model(torch.from_numpy(bags[0].features)).double().numpy()
    actual = load_pyfunc().predict(bags[0].features)
    np.testing.assert_allclose(actual, compute_expected(raw_outputs), rtol=1e-5)


@pytest.mark.slow
def test_slide_id_selects_the_audited_patches_of_a_capped_bag(bags, directory):
    model = make_model("attention", 2, {"classes": TWO_CLASSES, "training": {"cap": 10}})
    result, _ = register_model(model, directory / "out", bagshift.Cohort.of(bags), cap=10)
    served, bag = load_pyfunc(), bags[0]
    expected = result.predictions.set_index("slide_id").loc[bag.id, ["prob_0", "prob_1"]]
    actual = served.predict(bag.features, params={"slide_id": bag.id})
    np.testing.assert_allclose(actual, expected.astype(float), rtol=1e-5)
    uncapped = factories.predict_probabilities(model, bag, slice(None))
    np.testing.assert_allclose(served.predict(bag.features), uncapped, rtol=1e-5)


@pytest.mark.slow
def test_model_that_cannot_predict_is_not_registered(directory, monkeypatch):
    code = packaging.SERVED_CODE.read_text().replace("return scores", "return scores[::-1]")
    monkeypatch.setattr(packaging, "SERVED_CODE", directory / "package/tracking/served.py")
    packaging.SERVED_CODE.parent.mkdir(parents=True)
    packaging.SERVED_CODE.write_text(code)
    with pytest.raises(bagshift.InputError, match="was not registered"):
        register_model(factories.make_model(), directory / "out")
    assert not studies.query_mlflow(directory, "SELECT name FROM registered_models")


@pytest.mark.slow
def test_scoring_server_predicts_and_rejects_invalid_requests(bags, directory):
    model = make_model(*CASES["hazards"][:3])
    result, _ = register_model(model, directory / "out", bagshift.Cohort.of(bags), threshold=-3)
    expected, features = result.predictions.iloc[0], bags[0].features.tolist()
    environment = studies.make_environment(
        MLFLOW_TRACKING_URI="sqlite:///mlruns/mlflow.db", MLFLOW_DISABLE_TELEMETRY="true"
    )
    command = ["mlflow", "models", "serve", "-m", "models:/m@audited", "--env-manager", "local"]
    invalid_inputs = {
        "NaN": [[float("nan"), *features[0][1:]], *features],
        "null": [[None, *features[0][1:]], *features],
        "float32 overflow": [[1e39, *features[0][1:]], *features],
        "one dimension": features[0],
        "three dimensions": [features],
        "feature dimension": [row[1:] for row in features],
        "ragged rows": [features[0][1:], *features],
        "no patches": [],
        "text": [["a"] * factories.FEATURE_DIM],
    }
    with start_server(directory, *command, "--host", "127.0.0.1", env=environment) as (url, _):
        url += "/invocations"
        _, scores = send_request(url, {"inputs": features})
        _, decision = send_request(url, {"inputs": features, "params": {"decision": True}})
        statuses = {
            name: send_request(url, {"inputs": inputs})[0]
            for name, inputs in invalid_inputs.items()
        }
    risk = [pytest.approx(expected["value"])]
    assert json.loads(scores) == {"predictions": risk}
    assert json.loads(decision)["predictions"] == {
        "scores": risk,
        "decision": 1,
        "name": "high risk",
    }
    assert statuses == dict.fromkeys(invalid_inputs, 400)


def link_distributions(requirements, site_directory):
    """Link the installed files of `requirements` and their dependencies into `site_directory`."""
    pending, visited = [Requirement(line) for line in requirements], set()
    while pending:
        requirement = pending.pop()
        if (key := (requirement.name, frozenset(requirement.extras))) in visited:
            continue
        visited.add(key)
        distribution = importlib.metadata.distribution(requirement.name)
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site_directory / name).exists():
                (site_directory / name).symlink_to(distribution.locate_file(name))
        for dependency in map(Requirement, distribution.requires or []):
            marker, extras = dependency.marker, ["", *requirement.extras]
            if not marker or any(marker.evaluate({"extra": extra}) for extra in extras):
                pending.append(dependency)


@pytest.mark.slow
def test_packaged_model_needs_only_its_listed_requirements(bags, directory, tmp_path):
    model = make_model(*CASES["sigmoids"][:3])
    register_model(model, directory / "out", bagshift.Cohort.of(bags))
    model_directory = Path.from_uri(get_audited_version().source)
    (site_directory := tmp_path / "site-packages").mkdir()
    link_distributions((model_directory / "requirements.txt").read_text().split(), site_directory)
    script = f"""
import sys
sys.path.append({str(site_directory)!r})
import mlflow.pyfunc, numpy
model = mlflow.pyfunc.load_model({str(model_directory)!r})
print(model.predict(numpy.ones((5, 8), numpy.float32), params={{"decision": True}})["name"])
"""
    environment = studies.make_environment(MLFLOW_DISABLE_TELEMETRY="true")
    output = studies.run_program(
        tmp_path, sys.executable, "-I", "-S", "-c", script, env=environment
    )
    assert output.splitlines()[-1] == "none of them"
