import pytest
from huggingface_hub import snapshot_download
from slides.factories import TISSUE_BOX, render_slide, save_encoder, write_slide

from bagshift.slides.settings import ExtractSettings


@pytest.fixture(scope="session")
def encoder_directory(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoders") / "tiny")


@pytest.fixture(scope="session")
def download_hub_model():
    """Return a function that downloads a model and returns its `encoder` value."""

    def download_model(name):
        snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
        return f"hf-hub:{name}"

    return download_model


@pytest.fixture
def settings(encoder_directory):
    return ExtractSettings(encoder=str(encoder_directory))


@pytest.fixture
def slide_directory(tmp_path):
    """Two slides, each with four patches of tissue."""
    for seed, name in enumerate("ab"):
        write_slide(tmp_path / "slides" / f"{name}.tiff", render_slide(TISSUE_BOX, seed=seed))
    return tmp_path / "slides"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"
