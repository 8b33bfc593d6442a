import argparse
import importlib
import os
import sys
from collections import deque
from http import HTTPStatus
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import bagshift
from bagshift.core.errors import InputError
from bagshift.data.provenance import Provenance
from bagshift.models.architectures.attention import LinearAttention
from bagshift.models.checkpoint import save_model
from bagshift.models.importers.clam import find_fold_checkpoints
from bagshift.models.importers.torch_files import read_torch_file
from bagshift.models.loading import load_model
from bagshift.selection.views import Views

FEATURES = torch.randn(20, 6, generator=torch.Generator().manual_seed(0))


def make_layers(shapes):
    torch.manual_seed(0)
    return {
        f"{name}.{part}": torch.randn(size) / shape[-1] ** 0.5
        for name, shape in shapes.items()
        for part, size in (("weight", shape), ("bias", shape[:1]))
    }


def apply_linear(weights, layer, x):
    return F.linear(x, weights[f"{layer}.weight"], weights[f"{layer}.bias"])


def make_clam(root="attention_net", k=3, gated=True, per_class=False):
    """Return a checkpoint in CLAM's layout, and its logits on FEATURES."""
    net = f"{root}.{k}"
    a, b, c = (f"{net}.{part}" for part in ("attention_a.0", "attention_b.0", "attention_c"))
    if not gated:
        a, c = f"{net}.module.0", f"{net}.module.{k}"
    heads = {f"classifiers.{i}": (1, 8) for i in range(3)} if per_class else {"classifiers": (3, 8)}
    weights = make_layers(
        {f"{root}.0": (8, 6), a: (4, 8), c: (len(heads), 4)}
        | ({b: (4, 8)} if gated else {})
        | heads
        | {f"instance_classifiers.{i}": (2, 8) for i in range(3)}
    )
    h = apply_linear(weights, f"{root}.0", FEATURES).relu()
    gate = apply_linear(weights, a, h).tanh() * (
        apply_linear(weights, b, h).sigmoid() if gated else 1
    )
    pooled = apply_linear(weights, c, gate).softmax(0).T @ h
    return weights, torch.cat(
        [apply_linear(weights, head, pooled[i]) for i, head in enumerate(heads)]
    )


def make_dsmil(classes=2, values=False, linear=False):
    """Return a checkpoint in DSMIL's layout, and its logits on FEATURES."""
    query = {"b_classifier.q.0": (128, 6), "b_classifier.q.2": (128, 128)}
    weights = make_layers(
        {"i_classifier.fc.0": (classes, 6), "b_classifier.fcc": (classes, classes, 6)}
        | ({"b_classifier.q": (128, 6)} if linear else query)
        | ({"b_classifier.v.1": (6, 6)} if values else {})
    )
    if linear:
        q = apply_linear(weights, "b_classifier.q", FEATURES)
    else:
        q = apply_linear(
            weights, "b_classifier.q.2", apply_linear(weights, "b_classifier.q.0", FEATURES).relu()
        ).tanh()
    v = apply_linear(weights, "b_classifier.v.1", FEATURES).relu() if values else FEATURES
    pooled = (
        q[apply_linear(weights, "i_classifier.fc.0", FEATURES).argmax(0)] @ q.T / 128**0.5
    ).softmax(1) @ v
    return weights, F.conv1d(
        pooled, weights["b_classifier.fcc.weight"], weights["b_classifier.fcc.bias"]
    )[:, 0]


def make_transmil(dim=512):
    shapes = {"_fc1.0": (dim, 6), "_fc2": (2, dim), "norm": (dim,)}
    for name, size in (("proj", 7), ("proj1", 5), ("proj2", 3)):
        shapes[f"pos_layer.{name}"] = (dim, 1, size, size)
    for layer in ("layer1", "layer2"):
        shapes |= {f"{layer}.norm": (dim,), f"{layer}.attn.to_out.0": (dim, dim)}
    weights = make_layers(shapes) | {"cls_token": torch.randn(1, 1, dim)}
    for layer in ("layer1", "layer2"):
        weights[f"{layer}.attn.to_qkv.weight"] = torch.randn(3 * dim, dim) / 20
        weights[f"{layer}.attn.res_conv.weight"] = torch.randn(8, 1, 33, 1)
    return {"state_dict": {f"model.{name}": value for name, value in weights.items()}, "epoch": 3}


def remove_keys(weights, prefix):
    return {name: value for name, value in weights.items() if not name.startswith(prefix)}


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        torch.save(content, tmp_path / "source.pt")
        return load_model(tmp_path / "source.pt", **options)

    return load


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        make_clam(),
        make_clam(k=2, root="attention_net.module"),
        make_clam(gated=False),
        make_clam(gated=False, k=2),
        make_clam(per_class=True),
        make_clam(per_class=True, gated=False),
        make_dsmil(1),
        make_dsmil(2, linear=True),
        make_dsmil(3, values=True),
    ],
)
def test_imported_checkpoint_matches_reference(weights, expected, load, tmp_path):
    model = load(weights)
    assert (model.card.name, model.card.classes, model.training) == ("source", None, False)
    save_model(model, tmp_path / "converted")
    save_file(weights, tmp_path / "source.safetensors")
    for variant in (
        model,
        load_model(tmp_path / "converted"),
        load_model(tmp_path / "source.safetensors"),
        load({f"module.{name}": value for name, value in weights.items()}),
        load(
            remove_keys(weights, "instance_classifiers")
            if "classifiers.bias" in weights
            else weights
        ),
    ):
        torch.testing.assert_close(variant(FEATURES), expected)


def test_nystrom_version_is_required_and_saved(load, tmp_path):
    with pytest.raises(InputError, match="version of nystrom-attention"):
        load(make_transmil())
    old, current = (load(make_transmil(), nystrom=version) for version in ("0.0.9", "current"))
    save_model(old, tmp_path / "converted")
    with torch.no_grad():
        assert not torch.allclose(old(FEATURES), current(FEATURES))
        assert torch.equal(load_model(tmp_path / "converted")(FEATURES), old(FEATURES))


def test_transmil_of_other_size_or_without_ppeg_is_rejected(load):
    with pytest.raises(InputError, match="heads and landmarks"):
        load(make_transmil(dim=64), nystrom="current")
    with pytest.raises(InputError, match=r"lacks 'pos_layer\.proj\.weight'"):
        load(remove_keys(make_transmil()["state_dict"], "model.pos_layer"), nystrom="current")


@pytest.mark.parametrize(
    "weights", [make_clam()[0], make_clam(per_class=True)[0], make_dsmil(values=True)[0]]
)
def test_any_missing_key_is_rejected(weights, load):
    for name in weights:
        with pytest.raises(InputError, match=r"source\.pt lacks"):
            load(remove_keys(weights, name))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (make_clam()[0] | {"temperature": torch.ones(1)}, "unexpected tensors 'temperature'"),
        (make_clam()[0] | make_clam(k=2)[0], r"unexpected tensors 'attention_net\.3"),
        (make_clam()[0] | {"classifiers.bias": torch.zeros(2)}, r"shapes.*'classifiers\.bias'"),
        (
            make_clam()[0] | {"classifiers.bias": torch.full([3], torch.nan)},
            r"NaN.*'classifiers\.bias'",
        ),
        (make_dsmil(values=True, linear=True)[0], "older DSMIL"),
        (make_layers({"encoder": (2, 2)}), r"keys are 'encoder\.weight'.*module:factory"),
        ({}, "keys are none"),
        (FEATURES, "does not hold a model's named weights"),
        (torch.nn.Linear(2, 2), "pickled Python objects"),
    ],
)
def test_invalid_checkpoint_is_rejected_with_cause(content, message, load):
    with pytest.raises(InputError, match=message):
        load(content)


class PickledCall:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("protocol", [2, 4])
def test_loading_runs_no_code_and_imports_no_module(protocol, tmp_path, monkeypatch):
    marker = tmp_path / "ran"
    (tmp_path / "user_package.py").write_text("class Settings(dict): pass")
    monkeypatch.syspath_prepend(tmp_path)
    objects = {
        "a function": PickledCall(os.mkdir, str(marker)),
        "a builtin": PickledCall(exec, f"import os; os.makedirs({str(marker)!r}, exist_ok=True)"),
        "a method": PickledCall(Path.touch, marker),
        "a class": importlib.import_module("user_package").Settings(rate=0.1),
        "others": [argparse.Namespace(a={1}), deque([1]), {HTTPStatus.OK: np.arange(3)}],
    }
    weights, expected = make_clam()
    content = {"state_dict": weights, "hyper_parameters": objects, "callbacks": objects}
    torch.save(content, tmp_path / "new.ckpt", pickle_protocol=protocol)
    torch.save(content, tmp_path / "old.ckpt", _use_new_zipfile_serialization=False)
    del sys.modules["user_package"]

    for name in ("new.ckpt", "old.ckpt"):
        torch.testing.assert_close(load_model(tmp_path / name)(FEATURES), expected)
    assert not marker.exists()
    assert "user_package" not in sys.modules
    torch.load(tmp_path / "new.ckpt", weights_only=False)["hyper_parameters"].clear()
    assert marker.exists(), "An ordinary reader would have run it."


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("archive", [True, False])
def test_tensors_match_torch_load(dtype, archive, tmp_path):
    base = torch.randn(5, 7).to(dtype)
    tensors = {"a": base.T, "b": base[2:, ::2], "c": torch.nn.Parameter(base), "d": base[0, 0]}
    tensors |= {"empty": base.new_empty(0, 3), "whole": torch.arange(4), "flag": base > 0}
    content = {"epoch": 1, "model_state_dict": tensors}
    torch.save(content, tmp_path / "file", _use_new_zipfile_serialization=archive)
    torch.testing.assert_close(read_torch_file(tmp_path / "file")[0], tensors, rtol=0, atol=0)


def test_truncated_or_whole_model_legacy_file_is_rejected(tmp_path):
    module, path = torch.nn.Linear(3, 2), tmp_path / "file"
    torch.save(module, path, _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match="pickled Python objects"):
        read_torch_file(path)
    torch.save(module.state_dict(), path, _use_new_zipfile_serialization=False)
    content = path.read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match="truncated"):
            read_torch_file(path)


def make_stamp_mlp(outputs=1, **hyperparameters):
    weights = make_layers({"model.mlp.0": (4, 6), "model.mlp.3": (outputs, 4)})
    patients = {"train_patients": [np.str_("p1")], "valid_patients": np.array(["p2"], object)}
    return {"state_dict": weights, "hyper_parameters": patients | hyperparameters}


def test_stamp_metadata_has_task_classes_and_patients(load):
    card = load(make_stamp_mlp(2, task="classification", categories=np.array(["MSS", "MSIH"]))).card
    assert (card.task, card.classes, card.threshold) == (None, ("MSS", "MSIH"), None)
    expected = Provenance.from_ids("training", "patient_id", ["p1"])
    expected |= Provenance.from_ids("validation", "patient_id", ["p2"])
    assert card.provenance == expected.with_complete_marker()
    assert not load(
        make_stamp_mlp(task="regression", valid_patients=None)
    ).card.provenance.is_complete
    for median in (0.25, np.float32(0.25), torch.tensor(0.25)):
        card = load(make_stamp_mlp(task="survival", categories=[], train_pred_median=median)).card
        assert (card.task, card.classes, card.threshold) == ("survival", None, 0.25)
    with pytest.raises(InputError, match="a category for each"):
        load(make_stamp_mlp(2, categories=["only"]))
    with pytest.raises(InputError, match="patient-level features"):
        load(make_stamp_mlp(task="regression", supported_features="patient"))


def test_dsmil_thresholds_are_output_probabilities(load, tmp_path):
    weights, logits = make_dsmil(2)
    best = apply_linear(weights, "i_classifier.fc.0", FEATURES).amax(0)
    (tmp_path / "source.json").write_text("[0.4, 0.8]")
    assert load(weights).card.output_thresholds == (0.4, 0.8)
    averaged = load(weights, average=True)
    assert averaged.card.output_thresholds == (0.2, 0.4)
    torch.testing.assert_close(
        averaged(FEATURES).sigmoid(), (logits.sigmoid() + best.sigmoid()) / 2
    )

    (tmp_path / "source.json").write_text("[1.5]")
    assert load(make_dsmil(1)[0], average=True).card.threshold == 0.75
    with pytest.raises(InputError, match="trained with averaging"):
        load(make_dsmil(1)[0])
    with pytest.raises(InputError, match="each of 2 outputs"):
        load(weights)
    with pytest.raises(InputError, match="that DSMIL wrote"):
        load(make_clam()[0], average=True)


def test_clam_provenance_comes_from_split_file(tmp_path):
    for fold in (0, 1):
        torch.save(make_clam()[0], tmp_path / f"s_{fold}_checkpoint.pt")
    (tmp_path / "splits_1.csv").write_text(",train,val,test\n0,a,c,d\n1,b.svs,,\n")
    assert not load_model(tmp_path / "s_0_checkpoint.pt").card.provenance.hashes
    model = load_model(tmp_path / "s_1_checkpoint.pt")
    trained = Provenance.from_ids("training", "slide_id", ["a", "b", "b.svs"])
    assert model.card.provenance == trained | Provenance.from_ids("validation", "slide_id", ["c"])
    with pytest.raises(InputError, match="trained on 1 of these slides"):
        bagshift.audit(model, bagshift.Cohort.of([bagshift.Bag("b", FEATURES)]), ["budget(4)"])


def test_clam_directory_pairs_checkpoints_with_splits(tmp_path):
    assert find_fold_checkpoints(tmp_path) == find_fold_checkpoints(tmp_path / "absent") == []
    folds = [(tmp_path / f"s_{k}_checkpoint.pt", tmp_path / f"splits_{k}.csv") for k in (2, 10)]
    for path in (*folds[0], *folds[1], tmp_path / "splits_2_bool.csv"):
        path.touch()
    assert find_fold_checkpoints(tmp_path) == folds
    folds[1][1].unlink()
    with pytest.raises(InputError, match=r"lacks 'splits_10\.csv'"):
        find_fold_checkpoints(tmp_path)


@pytest.mark.parametrize("byte_count", [0, 3, 100, -30])
def test_truncated_checkpoint_is_rejected(byte_count, tmp_path):
    path = tmp_path / "cut.pt"
    torch.save(make_clam()[0], path)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(InputError, match=r"cut\.pt is (truncated|damaged)"):
        load_model(path)


def read_features(path):
    with h5py.File(path) as file:
        return torch.from_numpy(file["features"][:]).float()


@pytest.mark.slow
@torch.inference_mode()
def test_peer_checkpoints_match_recorded_logits(public_data):
    directory = public_data / "peer_checkpoints"
    table = pd.read_csv(directory / "expected_logits.csv")
    assert table["checkpoint"].nunique() == 8
    for name, rows in table.groupby("checkpoint"):
        if name.startswith("transmil"):
            version = "0.0.9" if name.endswith("009") else "current"
            model = load_model(directory / "transmil.ckpt", nystrom=version)
        else:
            model = load_model(directory / f"{name}.pt")
        for slide, slide_rows in rows.groupby("slide_id"):
            x = read_features(directory / "features" / f"{slide}.h5")
            expected = slide_rows.pivot(index="view", columns="output", values="logit")
            expected = expected.loc[["all", "even_rows"]]
            views = Views.from_rows([np.arange(len(x)), np.arange(0, len(x), 2)])
            for actual in (model.pool(model.encode(x), views), [model(x), model(x[::2])]):
                np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4, err_msg=name)


@torch.inference_mode()
def test_published_clam_checkpoint_matches_recorded_probability(public_data):
    model = load_model(public_data / "clam_cptac" / "s_0_checkpoint.pt")
    outputs = model(read_features(public_data / "clam_cptac" / "features" / "C3L-03262-22.h5"))
    assert model.probabilities(outputs[None])[0, 0].item() == pytest.approx(0.9961867, abs=1e-6)


@pytest.mark.slow
@torch.inference_mode()
def test_mil_lab_stamp_and_lightning_match_recorded_outputs(public_data, tmp_path):
    directory = public_data / "current_checkpoints"
    bags = {
        bag.id: bag
        for name in "12"
        for bag in bagshift.load_cohort(directory / f"features_stamp{name}")
    }
    table = pd.read_csv(directory / "expected.csv")
    assert len(table) == 120
    for name, rows in table.groupby("checkpoint"):
        file, _, version = name.partition("@nystrom_")
        options = {"nystrom": version or "0.0.9"} if "official" in name else {}
        model = load_model(directory / file, **options)
        save_model(model, tmp_path / "converted")
        reloaded = load_model(tmp_path / "converted")
        assert (reloaded.card, model.card.name) == (model.card, file.removesuffix(".ckpt"))
        assert isinstance(model, LinearAttention) == ("abmil" in name or "clam" in name)
        for slide, slide_rows in rows.groupby("bag"):
            expected = (
                slide_rows.set_index("rows").loc[["all", "even"]].filter(like="out_").dropna(axis=1)
            )
            all_rows = np.arange(len(bags[slide]))
            actual = reloaded.pool(
                reloaded.encode_bag(bags[slide]), Views.from_rows([all_rows, all_rows[::2]])
            )
            np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4, err_msg=name)
