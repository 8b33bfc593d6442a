"""Each recipe on a small model with random weights, against its authors' reference code."""

import json
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from slides.factories import (
    assert_same_features,
    encode_images,
    load_test_encoder,
    read_dataset,
    update_settings,
)
from timm.data import create_transform, resolve_model_data_config
from timm.layers import SwiGLUPacked
from torchvision import transforms

from bagshift.core.errors import InputError
from bagshift.slides.extraction import extract
from bagshift.slides.recipes import RECIPES

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
SWIGLU = {"mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU}
MINIATURE_ARGUMENTS = {
    "embed_dim": 24,
    "depth": 1,
    "num_heads": 2,
    "img_size": 224,
    "init_values": 1.0,
}
VIRCHOW = {"mlp_ratio": 5.3375, "global_pool": ""}
GIGAPATH = "vit_giant_patch14_dinov2", {"patch_size": 16, "mlp_ratio": 5.33334}
TINY_VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
IMAGES = [
    Image.fromarray(np.random.default_rng(seed).integers(40, 215, (40, 40, 3), "u1")).resize(
        (263, 263), Image.Resampling.NEAREST
    )
    for seed in range(2)
]


def save_miniature_encoder(directory, architecture, arguments, **extra_arguments):
    """Save a model whose config has wrong preprocessing, so that only a recipe can correct it."""
    torch.manual_seed(0)
    wrong_config = {
        "mean": (0.1,) * 3,
        "crop_pct": 0.7,
        "input_size": (3, 224, 224),
        "num_classes": 0,
    }
    arguments = MINIATURE_ARGUMENTS | arguments
    model = timm.create_model(
        architecture, pretrained_cfg_overlay=wrong_config, **arguments, **extra_arguments
    )
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    directory.mkdir(parents=True)
    save_file(model.state_dict(), directory / "model.safetensors")
    config = {"architecture": architecture, "pretrained_cfg": wrong_config, "model_args": arguments}
    (directory / "config.json").write_text(json.dumps(config))
    return model.eval().requires_grad_(False)


def preprocess_reference(interpolation, normalization=IMAGENET, resize=224):
    steps = [
        transforms.Resize(resize, transforms.InterpolationMode(interpolation)),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
        transforms.Normalize(*normalization),
    ]
    return torch.stack([transforms.Compose(steps)(image) for image in IMAGES])


def assert_encoder_output(encoder, expected):
    assert_same_features(encode_images(encoder, IMAGES), expected.detach().numpy(), tolerance=1e-3)


@pytest.mark.parametrize(("name", "registers"), [("Virchow", 0), ("Virchow2", 4)])
def test_virchow_concatenates_class_token_and_patch_mean(tmp_path, name, registers):
    arguments = VIRCHOW | {"reg_tokens": registers}
    model = save_miniature_encoder(tmp_path / name, "vit_huge_patch14_224", arguments, **SWIGLU)
    tokens = model(preprocess_reference("bicubic"))
    expected = torch.cat([tokens[:, 0], tokens[:, 1 + registers :].mean(1)], dim=1)
    assert_encoder_output(load_test_encoder(tmp_path / name), expected)


@pytest.mark.parametrize(
    ("name", "size", "extra_arguments", "interpolation"),
    [
        ("H-optimus-0", "giant", {}, "bilinear"),
        ("hoptimus1", "giant", {}, "bilinear"),
        ("H0-mini", "base", SWIGLU, "bicubic"),
    ],
)
def test_optimus_recipes_use_optimus_normalization(
    tmp_path, name, size, extra_arguments, interpolation
):
    architecture = f"vit_{size}_patch14_reg4_dinov2"
    model = save_miniature_encoder(
        tmp_path / name, architecture, {"global_pool": ""}, **extra_arguments
    )
    assert_encoder_output(
        load_test_encoder(tmp_path / name),
        model(preprocess_reference(interpolation, OPTIMUS))[:, 0],
    )


@pytest.mark.parametrize(
    "name", ["prov-gigapath", "GigaPath", "models--prov-gigapath--prov-gigapath/snapshots/0a1b"]
)
def test_gigapath_crops_centre_of_256_pixels(tmp_path, name):
    model = save_miniature_encoder(tmp_path / name, *GIGAPATH)
    assert_encoder_output(
        load_test_encoder(tmp_path / name), model(preprocess_reference("bicubic", resize=256))
    )


def test_renamed_gigapath_requires_explicit_recipe(tmp_path):
    model = save_miniature_encoder(tmp_path / "tiles", *GIGAPATH)
    with pytest.raises(InputError, match="Set encoder_recipe to prov-gigapath"):
        load_test_encoder(tmp_path / "tiles")
    expected = model(preprocess_reference("bicubic", resize=256))
    assert_encoder_output(
        load_test_encoder(tmp_path / "tiles", encoder_recipe="gigapath"), expected
    )


@pytest.mark.parametrize("crop", [0.7, 0.95, 1.0, 1.15])
def test_unknown_timm_encoder_follows_its_config(tmp_path, crop):
    model = save_miniature_encoder(tmp_path / "other", "vit_tiny_patch16_224", {})
    config = json.loads((tmp_path / "other/config.json").read_text())
    config["pretrained_cfg"]["crop_pct"] = crop
    (tmp_path / "other/config.json").write_text(json.dumps(config))
    saved_model = timm.create_model(f"local-dir:{tmp_path / 'other'}")
    prepare = create_transform(**resolve_model_data_config(saved_model))
    assert_encoder_output(
        load_test_encoder(tmp_path / "other"), model(torch.stack(list(map(prepare, IMAGES))))
    )


@pytest.mark.slow
def test_clam_recipe_pools_third_resnet_stage(tmp_path):
    import torchvision

    torch.manual_seed(0)
    model = torchvision.models.resnet50().eval().requires_grad_(False)
    (tmp_path / "resnet50").mkdir()
    torch.save(model.state_dict(), tmp_path / "resnet50/resnet50-0676ba61.pth")
    stages = torch.nn.Sequential(*list(model.children())[:7])
    encoder = load_test_encoder(tmp_path / "resnet50", encoder_recipe="clam")
    assert encoder.name == "resnet50_clam"
    assert_encoder_output(encoder, stages(preprocess_reference("bilinear")).mean((2, 3)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "feature_dim", "million_parameters"),
    [
        ("uni", 1024, 303),
        ("uni2-h", 1536, 681),
        ("virchow", 1280, 631),
        ("virchow2", 1280, 631),
        ("h-optimus-0", 1536, 1135),
        ("h0-mini", 768, 86),
        ("prov-gigapath", 1536, 1135),
    ],
)
def test_recipe_builds_published_parameter_count(name, feature_dim, million_parameters):
    recipe = RECIPES[name]
    arguments = {
        **recipe.extra_arguments,
        **recipe.config_arguments,
        **(SWIGLU if recipe.swiglu else {}),
    }
    with torch.device("meta"):
        model = timm.create_model(recipe.architecture, **arguments | {"num_classes": 0})
    assert (model.num_features, model.patch_embed.img_size) == (feature_dim, (224, 224))
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e6) == million_parameters


def test_uni_directory_needs_only_weights(tmp_path, monkeypatch):
    small_arguments = dict(
        RECIPES["uni2-h"].extra_arguments, depth=1, embed_dim=48, init_values=1.0
    )
    monkeypatch.setitem(
        RECIPES, "uni2-h", replace(RECIPES["uni2-h"], extra_arguments=small_arguments)
    )
    torch.manual_seed(0)
    model = timm.create_model("vit_giant_patch14_224", **small_arguments, **SWIGLU).eval()
    (tmp_path / "UNI2-h").mkdir()
    torch.save(model.state_dict(), tmp_path / "UNI2-h/pytorch_model.bin")
    assert_encoder_output(
        load_test_encoder(tmp_path / "UNI2-h"), model(preprocess_reference("bilinear"))
    )


def save_transformer(directory, kind, config, **arguments):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **config, initializer_range=0.1)
    model = transformers.AutoModel.from_config(config, **arguments).eval()
    model.save_pretrained(directory)
    sizes = {"size": {"shortest_edge": 251}, "crop_size": {"height": 224, "width": 224}}
    transformers.BitImageProcessor(**sizes).save_pretrained(directory)
    return model, transformers.AutoImageProcessor.from_pretrained(directory)


@pytest.mark.parametrize(
    ("name", "kind", "arguments"),
    [("phikon", "vit", {"add_pooling_layer": False}), ("phikon-v2", "dinov2", {})],
)
def test_phikon_returns_class_token(tmp_path, name, kind, arguments):
    model, _ = save_transformer(tmp_path / name, kind, TINY_VIT, **arguments)
    assert_encoder_output(
        load_test_encoder(tmp_path / name),
        model(preprocess_reference("bilinear")).last_hidden_state[:, 0],
    )


@pytest.mark.parametrize(
    ("kind", "config", "pool"),
    [
        ("vit", TINY_VIT, lambda model, x: model(x).last_hidden_state[:, 0]),
        (
            "resnet",
            {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]},
            lambda model, x: model(x).last_hidden_state.mean((2, 3)),
        ),
        (
            "clip",
            {"vision_config": TINY_VIT, "text_config": TINY_VIT, "projection_dim": 8},
            lambda model, x: model.visual_projection(model.vision_model(x).pooler_output),
        ),
    ],
)
def test_unknown_transformers_model_uses_its_processor(tmp_path, kind, config, pool):
    model, processor = save_transformer(tmp_path / "other", kind, config)
    expected = pool(model, processor(IMAGES, return_tensors="pt")["pixel_values"])
    actual = encode_images(load_test_encoder(tmp_path / "other"), IMAGES)
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-5)


def test_stochastic_or_incomplete_transformers_model_is_rejected(tmp_path):
    save_transformer(tmp_path / "masked", "vit_mae", TINY_VIT)
    with pytest.raises(InputError, match="draws random numbers"):
        load_test_encoder(tmp_path / "masked")
    save_transformer(tmp_path / "vit", "vit", TINY_VIT)
    weights = load_file(tmp_path / "vit/model.safetensors")
    del weights["embeddings.cls_token"]
    save_file(weights, tmp_path / "vit/model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"lack 'embeddings\.cls_token'"):
        load_test_encoder(tmp_path / "vit")


def test_text_model_is_rejected(tmp_path):
    save_transformer(tmp_path / "text", "bert", TINY_VIT)
    with pytest.raises(InputError, match="takes no images"):
        load_test_encoder(tmp_path / "text")


def test_features_directory_never_mixes_recipes(
    tmp_path, slide_directory, output_directory, settings
):
    save_miniature_encoder(tmp_path / "prov-gigapath", *GIGAPATH)
    settings = update_settings(settings, encoder=str(tmp_path / "prov-gigapath"))
    before = read_dataset(
        extract(
            slide_directory, output_directory, update_settings(settings, encoder_recipe="config")
        ),
        "a",
    )
    with pytest.raises(InputError, match=r"encoder_recipe=config.*'b\.h5'"):
        extract(slide_directory / "a.tiff", output_directory, settings)
    result = extract(slide_directory, output_directory, settings)
    assert result.written == ["a", "b"]
    assert not np.allclose(read_dataset(result, "a"), before, atol=1e-3)


@pytest.mark.parametrize("pooling", ["class_token", "mean", "class_token_and_mean"])
@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_pooling_setting_overrides_recipe(tmp_path, library, pooling):
    if library == "timm":
        directory, arguments = tmp_path / "Virchow2", VIRCHOW | {"reg_tokens": 4}
        model = save_miniature_encoder(directory, "vit_huge_patch14_224", arguments, **SWIGLU)
        tokens = model(preprocess_reference("bicubic"))
    else:
        directory = tmp_path / "phikon-v2"
        model, _ = save_transformer(directory, "dinov2_with_registers", TINY_VIT)
        tokens = model(preprocess_reference("bilinear")).last_hidden_state
    expected = {"class_token": tokens[:, 0], "mean": tokens[:, 5:].mean(1)}
    expected["class_token_and_mean"] = torch.cat(list(expected.values()), dim=1)
    encoder = load_test_encoder(directory, pooling=pooling)
    np.testing.assert_allclose(
        encode_images(encoder, IMAGES), expected[pooling].detach(), atol=0.01
    )
    default = load_test_encoder(directory)
    assert (encoder.fingerprint == default.fingerprint) == (pooling == default.pooling)


def test_token_pooling_is_rejected_for_convolutional_encoder(encoder_directory):
    with pytest.raises(InputError, match="needs a vision transformer"):
        load_test_encoder(encoder_directory, pooling="class_token")


@pytest.mark.parametrize(
    ("recipe_name", "expected"),
    [
        *(
            (name, "float16")
            for name in ("uni", "virchow2", "h-optimus-1", "h0-mini", "prov-gigapath")
        ),
        ("uni2-h", "bfloat16"),
        *((name, "float32") for name in ("phikon", "phikon-v2", "clam", "config")),
    ],
)
def test_default_precision_follows_recipe_only_on_cuda(encoder_directory, recipe_name, expected):
    encoder = replace(load_test_encoder(encoder_directory), recipe_name=recipe_name)
    actual = [encoder.get_default_precision(torch.device(name)) for name in ("cuda", "cpu")]
    assert actual == [expected, "float32"]
