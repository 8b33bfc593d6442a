import importlib
import pickle
import sys

import cloudpickle
import numpy as np
import pytest
import torch
from factories import make_grid_bag

from bagshift import InputError, selector
from bagshift.selection.composed import Union
from bagshift.selection.presets import add_reference_and_controls, deduplicate_selectors
from bagshift.selection.sampler import Sampler


def make_row_picker(number):
    def pick(bag):
        return [number]

    return pick


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "picks").mkdir()
    (tmp_path / "picks/mine.py").write_text(
        "from pick_sizes import K\ndef first(bag):\n    return list(range(K))\n"
    )
    (tmp_path / "pick_sizes.py").write_text("K = 3\n")
    (tmp_path / "unrelated.py").touch()
    yield tmp_path
    for name in ("picks", "picks.mine", "pick_sizes"):
        sys.modules.pop(name, None)


def test_functions_with_the_same_name_are_distinguished():
    unions = [Union(selector(make_row_picker(number)), 2) for number in (1, 2)]
    sampler = Sampler(make_grid_bag())
    assert [sampler.views(union, ["0"])[0].tolist() for union in unions] == [[1], [2]]
    with pytest.raises(InputError, match=r"both called custom\(pick\)"):
        add_reference_and_controls([unions[0], make_row_picker(2)])


def test_every_reference_to_a_function_gives_one_selector(package):
    first = importlib.import_module("picks.mine").first
    specs = [
        "custom(first)",
        first,
        first,
        "custom(picks.mine:first)",
        "custom(picks/mine.py:first)",
    ]
    assert {str(result) for result in deduplicate_selectors(specs)} == {"custom(first)"}
    assert len(add_reference_and_controls(specs)) == 3
    [union, _] = deduplicate_selectors(["union(custom(first), 2)", first])
    assert union(make_grid_bag()).tolist() == [0, 1, 2]
    with pytest.raises(InputError, match="names no function"):
        selector("matched(custom(first))").check("a")


@pytest.mark.parametrize("module", ["picks.mine", "picks/mine.py"])
def test_files_lists_the_source_dependencies(package, module):
    files = selector(f"union(custom({module}:first), 2)").files()
    assert set(files) == {package / "picks/mine.py", package / "pick_sizes.py"}


def test_selector_is_equal_after_pickling():
    original = selector(make_row_picker(4))
    copy = pickle.loads(cloudpickle.dumps(original))
    assert {original: "value"}[copy] == "value"
    assert copy(make_grid_bag()).tolist() == [4]


def test_function_may_compute_gradients_in_inference_mode():
    def select_salient(bag):
        features = torch.from_numpy(bag.features).requires_grad_()
        (features**2).sum().backward()
        return features.grad[:, 0].topk(5).indices

    bag = make_grid_bag()
    with torch.inference_mode():
        assert selector(select_salient)(bag).tolist() == sorted(np.argsort(-bag.features[:, 0])[:5])


def test_closures_with_different_values_are_different_selectors(monkeypatch):
    selectors = []
    for number in (1, 2):
        monkeypatch.setitem(globals(), "pick", make_row_picker(number))
        selectors.append(selector(globals()["pick"]))
    assert len(set(selectors)) == 2


def test_annotations_may_name_type_checking_imports():
    def select_third_row(bag: Bag) -> Rows:  # noqa: F821
        return [2]

    [rows] = Sampler(make_grid_bag()).views(selector(select_third_row), ["0"])
    assert rows.tolist() == [2]
