"""What changes a model's fingerprint, and what does not."""

import copy
import json
import linecache
import runpy
import subprocess
import sys
import threading
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pytest
import torch
from torch import nn

from bagshift import Ensemble, one_output, probe
from bagshift.models.adapter.wrapper import wrap_model
from bagshift.models.catalogue import ARCHITECTURES, build
from bagshift.models.fingerprint import ModelFingerprint
from bagshift.models.fingerprinting import compute_fingerprint

FEATURE_DIM = 4
# No probe bag has 1,000 patches, so none of these edits changes the probe outputs.
SOURCE = '''
import torch
from torch import nn

MAX_PATCHES = 1000

def truncate(features, limit=2000):
    return features[:MAX_PATCHES][:limit]

class Network(nn.Module):
    returns_probabilities = False
    stride_above = 5000

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 2, bias=False)
        nn.init.constant_(self.head.weight, 0.5)
        self.names = {"tumor", "normal", "stroma"}
        self.select = lambda rows: rows[:3000]

    @property
    def limit(self):
        return 4000

    @torch.no_grad()
    def forward(self, features):
        """Average the patches."""
        if len(features) > self.stride_above:
            features = features[::2]
        return torch.tanh(self.head(self.select(truncate(features))[: self.limit].mean(0)))
'''


def fingerprint(model):
    return compute_fingerprint(wrap_model(model), FEATURE_DIM)


def assert_same(first, second):
    assert first.describe_difference(second) == ""
    assert first.cache_key == second.cache_key is not None


def assert_different(first, second, message=""):
    assert message in first.describe_difference(second) != ""
    assert len({first.cache_key, second.cache_key, None}) == 3


def load_network(path, source=SOURCE):
    path.write_text(source)
    return runpy.run_path(str(path))["Network"]()


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.max_patches, self.config = 1000, SimpleNamespace(offsets=[0, 0])
        self.register_buffer("limit", torch.tensor(2000), persistent=False)
        self.plain_limit, self.device = torch.tensor(3000), "cpu"

    def forward(self, features):
        self.plain_limit = self.plain_limit.to(features.device)
        return features[: min(self.max_patches, self.limit, self.plain_limit)].mean(0)


class Classifier(nn.Module):
    returns_probabilities = False

    def __init__(self):
        super().__init__()
        self.pooling, self.head, self.clip = Pooling(), nn.Linear(4, 2), nn.Hardtanh(-1e3, 1e3)
        nn.init.eye_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, features):
        return self.clip(self.head(self.pooling(features)))


class RecordingClassifier(Classifier):
    def __init__(self):
        super().__init__()
        self.call_count, self.largest_size, self.attention, self.lock = 0, 0, None, threading.Lock()
        self.history, self.size_counts, self.ramps, self.totals = [], Counter(), {}, {"calls": 0}
        self.register_buffer("step", torch.tensor(0))

    def forward(self, features):
        size = len(features)
        self.call_count += 1
        self.largest_size = max(self.largest_size, size)
        self.step.add_(1)
        self.history.append(size)
        self.size_counts[size] += 1
        self.totals["calls"] += 1
        if size not in self.ramps:
            self.ramps[size] = torch.arange(size)
        if size > 700:
            self.last_large_bag = features
        self.attention = features[self.ramps[size], 0].softmax(0)
        return super().forward(self.attention[:, None] * features)


MUTATIONS = {
    "attribute": lambda model: setattr(model.pooling, "max_patches", 1001),
    "nested attribute": lambda model: model.pooling.config.offsets.append(1),
    "non-persistent buffer": lambda model: model.pooling.limit.add_(1),
    "plain tensor": lambda model: model.pooling.plain_limit.add_(1),
    "library attribute": lambda model: setattr(model.clip, "max_val", 2e3),
    "layer type": lambda model: setattr(model, "clip", nn.Identity()),
    "weights": lambda model: model.head.bias.data.add_(1e-6),
    "hook": lambda model: model.head.register_forward_hook(lambda *arguments: None),
}
WRAPPERS = {
    "module": lambda model: model,
    "method": lambda model: model.forward,
    "closure": lambda model: lambda features: model(features),
    "ensemble": lambda model: Ensemble([Classifier(), model]),
    "one output": lambda model: one_output(Ensemble([model, Classifier()]), 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_detects_every_mutation(wrap):
    expected = fingerprint(wrap(Classifier()))
    assert_same(expected, fingerprint(wrap(Classifier().eval())))
    for mutate in MUTATIONS.values():
        mutate(model := Classifier())
        assert_different(expected, fingerprint(wrap(model)))


def test_difference_names_the_attribute():
    MUTATIONS["attribute"](model := Classifier())
    assert_different(fingerprint(Classifier()), fingerprint(model), "Pooling.max_patches")


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_ignores_state_that_calls_write(wrap):
    model = RecordingClassifier()
    expected = fingerprint(wrap(model))
    model(torch.ones(777, FEATURE_DIM))
    model.pooling.device = "cuda:1"
    assert_same(expected, fingerprint(wrap(model)))
    assert model.training
    model.pooling.max_patches = 1001
    assert_different(expected, fingerprint(wrap(model)))


def test_detects_changed_inputs_of_a_function():
    def truncate(features, limit=1000):
        return 9 * features[:limit, :2].mean(0)

    def make_closure(limit):
        return lambda features: truncate(features, limit)

    def make_with_attribute(limit):
        def classify(features):
            return truncate(features, classify.limit)

        classify.limit = limit
        return classify

    class Truncator:
        __slots__ = ("limit",)

        def __init__(self, limit):
            self.limit = limit

        def classify(self, features):
            return truncate(features, self.limit)

    for make in (
        make_closure,
        make_with_attribute,
        lambda limit: lambda features, limit=limit: truncate(features, limit),
        lambda limit: partial(truncate, limit=limit),
        lambda limit: Truncator(limit).classify,
        lambda limit: make_closure(np.array(limit)),
    ):
        assert_same(fingerprint(make(1000)), fingerprint(make(1000)))
        assert_different(fingerprint(make(1000)), fingerprint(make(1001)))


@pytest.mark.parametrize("old", ["1000", "2000", "3000", "4000", "5000", "::2"])
def test_detects_edited_source(tmp_path, old):
    edited = load_network(tmp_path / "edited.py", SOURCE.replace(old, f"{old}1"))
    assert_different(fingerprint(load_network(tmp_path / "original.py")), fingerprint(edited))


def test_detects_edits_in_an_imported_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "pooling_config.py").write_text("LIMIT = 1000\nUNUSED = 1")

    def classify(features):
        import pooling_config

        return 9 * features[: pooling_config.LIMIT, :2].mean(0)

    expected, config = fingerprint(classify), sys.modules["pooling_config"]
    config.UNUSED = 2
    assert_same(expected, fingerprint(classify))
    config.LIMIT = 1001
    assert_different(expected, fingerprint(classify), "LIMIT")
    del sys.modules["pooling_config"]


def test_ignores_comments_docstrings_layout_and_path(tmp_path):
    source = "# A comment.\n\n" + SOURCE.replace("Average", "Pool").replace("[::2]", "[\n::2\n]")
    expected = fingerprint(load_network(tmp_path / "original.py"))
    actual = fingerprint(load_network(tmp_path / "moved.py", source))
    assert_same(expected, actual)
    assert expected.code.source == actual.code.source is not None


@pytest.mark.parametrize("has_source", [True, False])
def test_notebook_cells_match_a_file(tmp_path, monkeypatch, has_source):
    namespace = {"__name__": "__main__"}
    for index, cell in enumerate(SOURCE.split("\n\n", 3)):
        name = f"<cell {index} {has_source}>"
        if has_source:
            monkeypatch.setitem(linecache.cache, name, (0, None, cell.splitlines(True), name))
        exec(compile(cell, name, "exec"), namespace)
    actual = fingerprint(namespace["Network"]())
    assert_same(fingerprint(load_network(tmp_path / "network.py")), actual)
    assert (actual.code.source is not None) == has_source


def test_hashes_the_imported_code_if_the_file_was_edited_since(tmp_path):
    imported = load_network(tmp_path / "network.py")
    edited = load_network(tmp_path / "network.py", SOURCE.replace("::2", "::3"))
    assert_different(fingerprint(imported), fingerprint(edited), "source code")


def test_pickled_copy_matches(tmp_path):
    model = wrap_model(load_network(tmp_path / "network.py"))
    assert_same(fingerprint(model), fingerprint(cloudpickle.loads(cloudpickle.dumps(model))))


@pytest.mark.slow
def test_fresh_process_matches(tmp_path):
    expected = fingerprint(load_network(tmp_path / "network.py"))
    script = (
        "from network import Network\n"
        "from bagshift.models.adapter.wrapper import wrap_model\n"
        "from bagshift.models.fingerprinting import compute_fingerprint\n"
        "print(compute_fingerprint(wrap_model(Network()), 4).model_dump_json())"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    assert ModelFingerprint.model_validate_json(output) == expected


def test_class_is_importable_without_torch():
    script = "import sys, bagshift.models.fingerprint; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_new_python_or_library_release_keeps_a_rule_valid(tmp_path):
    stored = fingerprint(load_network(tmp_path / "network.py")).model_dump()
    stored["code"] |= {"python": "3.99", "bytecode": "other"}
    stored = ModelFingerprint.parse(stored)
    model = load_network(tmp_path / "same.py")
    model.head.added_by_a_torch_release = True
    assert stored.describe_difference(fingerprint(model)) == ""
    edited = load_network(tmp_path / "edited.py", SOURCE.replace("::2", "::3"))
    assert stored.describe_difference(fingerprint(edited)) == "other source code"


def test_version_1_fingerprint_compares_only_its_fields():
    fields = fingerprint(Classifier()).model_dump(include={"name", "weights", "probe"})
    stored, model = ModelFingerprint.parse(fields), Classifier()
    assert stored.is_identifiable
    assert stored.cache_key is None
    model.pooling.max_patches = 1001
    assert stored.describe_difference(fingerprint(model)) == ""
    model.pooling.max_patches = 5
    assert "other outputs" in stored.describe_difference(fingerprint(model))


def test_no_cache_key_for_inputs_that_cannot_be_inspected(tmp_path):
    (path := tmp_path / "limit.txt").write_text("1000")
    handle = memoryview(bytes([200]))
    for classify in (
        lambda features: 9 * features[: int(path.read_text()), :2].mean(0),
        lambda features: 9 * features[: handle[0], :2].mean(0),
    ):
        actual = fingerprint(classify)
        assert actual.is_identifiable
        assert actual.cache_key is None
    assert not fingerprint(lambda features: features[handle[0] * 99]).is_identifiable


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_built_in_model_is_not_probed(architecture):
    model = build(architecture, FEATURE_DIM, 2, hidden=16)
    expected, evaluated = fingerprint(model), copy.deepcopy(model).eval()
    evaluated(torch.ones(9, FEATURE_DIM))
    assert expected.probe == ()
    assert_same(expected, fingerprint(evaluated))
    assert_different(expected, fingerprint(build(architecture, FEATURE_DIM, 2, hidden=16)))


@pytest.mark.slow
def test_covers_a_probe_estimator():
    from sklearn.ensemble import RandomForestClassifier

    def fit_probe(seed):
        embeddings = np.random.default_rng(0).normal(size=(20, FEATURE_DIM))
        forest = RandomForestClassifier(3, random_state=seed).fit(embeddings, np.arange(20) % 2)
        return probe(lambda features: features.mean(0), forest)

    assert_same(fingerprint(fit_probe(0)), fingerprint(fit_probe(0)))
    assert_different(fingerprint(fit_probe(0)), fingerprint(fit_probe(1)))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_stored_fingerprints_stay_valid(architecture):
    """A failure means that this release would reject the rules that users have stored."""
    stored = json.loads(Path(__file__).with_name("stored_fingerprints.json").read_text())
    actual = fingerprint(build_constant_ensemble(architecture))
    assert ModelFingerprint.parse(stored[architecture]).describe_difference(actual) == ""


def build_constant_ensemble(architecture):
    model = build(architecture, FEATURE_DIM, 2, hidden=8, attention=4)
    for parameter in model.parameters():
        nn.init.constant_(parameter, 0.25)
    return Ensemble([model, lambda features: 9 * features[:, :2].mean(0)])
