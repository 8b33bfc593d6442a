import json
import shutil
import socket

import huggingface_hub.constants
import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from slides.factories import load_test_encoder, update_settings

from bagshift import read_bag
from bagshift.core.errors import InputError
from bagshift.slides.encoder_loading import resolve_encoder_location
from bagshift.slides.extraction import extract


@pytest.fixture
def encoder_copy(encoder_directory, tmp_path):
    return shutil.copytree(encoder_directory, tmp_path / "copy")


def edit_weights(slide_directory, edit):
    weights = load_file(slide_directory / "model.safetensors")
    edit(weights)
    save_file(weights, slide_directory / "edited")
    (slide_directory / "edited").replace(slide_directory / "model.safetensors")


def edit_config(slide_directory, edit):
    config = json.loads((slide_directory / "config.json").read_text())
    edit(config)
    (slide_directory / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("arguments", [{}, {"num_classes": 0}])
def test_missing_weight_is_rejected(encoder_copy, arguments):
    edit_weights(encoder_copy, lambda weights: weights.pop("layer1.0.conv1.weight"))
    edit_config(encoder_copy, lambda config: config.update(model_args=arguments))
    with pytest.raises(InputError, match=r"layer1\.0\.conv1\.weight|num_classes"):
        load_test_encoder(encoder_copy)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_incomplete_encoder_directory_is_rejected(encoder_copy, name):
    (encoder_copy / name).unlink()
    with pytest.raises(InputError, match="Cannot use the encoder"):
        load_test_encoder(encoder_copy)


def test_non_finite_features_are_not_written(
    encoder_copy, slide_directory, output_directory, settings
):
    edit_weights(encoder_copy, lambda weights: weights["bn1.bias"].fill_(torch.nan))
    result = extract(
        slide_directory, output_directory, update_settings(settings, encoder=str(encoder_copy))
    )
    assert "NaN" in result.failed["a"]
    assert list(result.features.iterdir()) == []


@pytest.mark.parametrize("change", [{"mean": [0.5] * 3}, {"crop_pct": 0.9}])
def test_fingerprint_depends_on_preprocessing_but_not_location(
    encoder_copy, encoder_directory, change
):
    original = load_test_encoder(encoder_directory).fingerprint
    assert load_test_encoder(encoder_copy).fingerprint == original
    edit_config(encoder_copy, lambda config: config["pretrained_cfg"].update(change))
    assert load_test_encoder(encoder_copy).fingerprint != original


@pytest.mark.parametrize("name", ["resnet18", "timm/resnet18.a1_in1k"])
def test_hub_name_requires_prefix(name):
    with pytest.raises(InputError, match="hf-hub:"):
        resolve_encoder_location(name)


def test_local_encoder_opens_no_connection(
    slide_directory, output_directory, settings, monkeypatch
):
    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments, **_: attempts.append(arguments))
    monkeypatch.setattr(socket.socket, "connect", lambda *arguments: attempts.append(arguments))
    assert (extract(slide_directory, output_directory, settings).written, attempts) == (
        ["a", "b"],
        [],
    )


def test_hub_request_has_recipe_arguments_and_no_telemetry(monkeypatch):
    def raise_gated_error(name, **arguments):
        telemetry = not huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY
        raise OSError(f"{name} {arguments['reg_tokens']} telemetry={telemetry}")

    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "0")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr(timm, "create_model", raise_gated_error)
    with pytest.raises(InputError, match=r"UNI2-h@main 8 telemetry=False.*gated"):
        load_test_encoder("hf-hub:MahmoodLab/UNI2-h@main")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_precision_is_applied_and_recorded_without_changing_recipe(
    slide_directory, tmp_path, settings, precision
):
    expected, actual = (
        read_bag(
            extract(slide_directory, tmp_path / name, settings, precision=name).features / "a.h5"
        )
        for name in ("float32", precision)
    )
    error = np.linalg.norm(actual.features - expected.features) / np.linalg.norm(expected.features)
    assert 1e-5 < error < 0.03
    assert actual.extraction == expected.extraction | {"precision": precision}
    assert extract(slide_directory, tmp_path / precision, settings).skipped == ["a", "b"]


def test_float16_overflow_error_names_precision(encoder_copy, slide_directory, output_directory):
    edit_weights(encoder_copy, lambda weights: weights["bn1.weight"].mul_(1e7))
    result = extract(slide_directory, output_directory, encoder=encoder_copy, precision="float16")
    assert "precision=float16" in result.failed["a"]
    assert extract(slide_directory, output_directory, encoder=encoder_copy).written == ["a", "b"]


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((), {}, "Give encoder"),
        (("hf-hub:a/b",), {}, "must be an ExtractSettings"),
        ((), {"encoder": ".", "patch_pix": 1}, "Did you mean 'patch_px'"),
        ((), {"encoder": ".", "device": ["cpu:0", "cpu:1"], "scheduler": "x"}, "several devices"),
    ],
)
def test_invalid_extract_arguments_are_rejected(tmp_path, arguments, keywords, message):
    with pytest.raises(InputError, match=message):
        extract(tmp_path, tmp_path / "bags", *arguments, **keywords)
