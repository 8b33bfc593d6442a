import pickle
import sys

import cloudpickle
import pytest
import torch

from bagshift.core.errors import InputError
from bagshift.models.catalogue import build
from bagshift.models.loading import load_model

SOURCE = """
import torch

class MeanPool(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = torch.nn.Parameter(torch.randn(2))

    def forward(self, features):
        return features.mean(0) + self.offset

def make():
    return MeanPool()

def softmax():
    return lambda features: features.mean(0).softmax(0)

def predict(features):
    return features.mean(0)

def return_nothing():
    MeanPool()

def raise_error():
    raise FileNotFoundError("weights.pt")
"""
FEATURES = torch.tensor([[1.0, 2.0], [3.0, 6.0]])


@pytest.fixture(autouse=True)
def create_project(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    for name in ("my_models.py", "code/nested.py"):
        (tmp_path / name).write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("spec", ["my_models:make", "my_models:MeanPool", "code/nested.py:make"])
def test_factory_model_unpickles_without_its_source(spec, tmp_path):
    model = load_model(spec)
    assert (model.card.name, model.training) == (spec, False)
    torch.testing.assert_close(model(FEATURES), FEATURES.mean(0) + model.function.offset)
    pickled = cloudpickle.dumps(model)
    for file in tmp_path.rglob("*.py"):
        file.unlink()
    assert torch.equal(pickle.loads(pickled)(FEATURES), model(FEATURES))


def test_factory_loads_from_package(tmp_path):
    (tmp_path / "code").rename(tmp_path / "my_package")
    model = load_model("my_package.nested:softmax", probabilities=True)
    torch.testing.assert_close(
        model.probabilities(model(FEATURES)).float(), FEATURES.mean(0).softmax(0)
    )


def test_built_in_model_is_picklable():
    model = build("transmil", 2, 2, hidden=8, attention=4)
    assert torch.equal(pickle.loads(cloudpickle.dumps(model))(FEATURES), model(FEATURES))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing.pt", r"missing\.pt is not a file"),
        ("code", "code is not a file"),
        ("my_models.py", r"my_models\.py:factory"),
        ("no_such_module:make", "No module named 'no_such_module'"),
        ("missing.py:make", r"No such file.*missing\.py"),
        ("my_models:maker", "no attribute 'maker'"),
        ("my_models:predict", "missing a required argument"),
        ("my_models:return_nothing", "Return the model"),
        ("my_models:raise_error", r"FileNotFoundError: weights\.pt"),
    ],
)
def test_invalid_source_is_rejected_with_cause(source, message):
    with pytest.raises(InputError, match=message):
        load_model(source)


def test_annotations_may_use_type_checking_imports(tmp_path):
    source = SOURCE.replace("features):", "features: Tensor) -> Tensor:")
    (tmp_path / "typed.py").write_text(source.replace("def make():", "def make() -> Module:"))
    torch.manual_seed(0)
    model = load_model(f"{tmp_path}/typed.py:make")
    torch.manual_seed(0)
    torch.testing.assert_close(model(FEATURES), FEATURES.mean(0) + torch.randn(2))
