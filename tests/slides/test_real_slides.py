from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import hf_hub_download
from openslide import OpenSlide
from slides.factories import assert_same_features, read_dataset, update_settings
from torchvision import transforms

from bagshift import read_bag
from bagshift.slides.extraction import extract

STEP = 263


def read_level_0(path):
    with OpenSlide(path) as slide:
        return np.asarray(slide.read_region((0, 0), 0, slide.dimensions))[..., :3]


def find_half_covered_patches(mask):
    return {
        (x, y)
        for y in range(0, mask.shape[0], STEP)
        for x in range(0, mask.shape[1], STEP)
        if mask[y : y + STEP, x : x + STEP].sum() >= STEP**2 / 2
    }


@pytest.mark.slow
def test_panda_biopsy_agrees_with_pathologists_mask(public_data, output_directory, settings):
    biopsy = public_data / "slides/panda-biopsy.tiff"
    annotated = find_half_covered_patches(
        read_level_0(public_data / "slide_masks/panda-biopsy_mask.tiff")[..., 0] > 0
    )
    red, green, _ = np.moveaxis(read_level_0(biopsy), 2, 0)
    stained = find_half_covered_patches(red.astype(np.int16) - green > 10)

    def extract_coords(**changes):
        result = extract(biopsy, output_directory, update_settings(settings, **changes))
        return set(map(tuple, read_dataset(result, "panda-biopsy", "coords").tolist()))

    # The annotation extends about 40 µm outside the tissue, so a quarter of its patches are glass.
    tight, wide = extract_coords(margin_um=0), extract_coords()
    assert len(annotated) == 101
    assert tight <= annotated
    assert len(tight & stained) / len(tight | stained) > 0.9
    assert len(wide & annotated) / len(wide | annotated) > 0.9


def test_slide_without_resolution_requires_mpp(public_data, output_directory, settings):
    slide = public_data / "slides/no-resolution.svs"
    assert "no resolution" in extract(slide, output_directory, settings).failed["no-resolution"]
    assert extract(slide, output_directory, update_settings(settings, mpp=0.25)).written == [
        "no-resolution"
    ]


@pytest.mark.slow
def test_hub_encoder_matches_reference_loop(
    public_data, download_hub_model, output_directory, settings
):
    path, name = (
        public_data / "slides/cmu-1-small-region.svs",
        download_hub_model("timm/resnet18.a1_in1k"),
    )
    result = extract(path, output_directory, update_settings(settings, encoder=name))
    coords = read_dataset(result, path.stem, "coords").tolist()

    model = timm.create_model(name, pretrained=True, num_classes=0).eval()
    prepare = transforms.Compose(
        [
            transforms.Resize(235, transforms.InterpolationMode.BICUBIC),
            transforms.CenterCrop(224),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    with OpenSlide(path) as slide, torch.no_grad():
        regions = [slide.read_region(corner, 0, (257, 257)).convert("RGB") for corner in coords]
        expected = model(torch.stack([prepare(region) for region in regions])).numpy()
    revision = Path(hf_hub_download("timm/resnet18.a1_in1k", "config.json")).parent.name
    assert read_bag(result.features / f"{path.stem}.h5").extraction["revision"] == revision
    assert result.features == output_directory / "features_resnet18.a1_in1k"
    assert_same_features(read_dataset(result, path.stem), expected, tolerance=0.005)


@pytest.mark.slow
def test_dinov2_matches_transformers_reference(
    public_data, download_hub_model, output_directory, settings
):
    from transformers import AutoImageProcessor, AutoModel

    path, name = public_data / "slides/cmu-1-small-region.svs", "facebook/dinov2-small"
    result = extract(
        path,
        output_directory,
        update_settings(settings, encoder=download_hub_model(name), min_tissue_share=1),
    )
    coords = read_dataset(result, path.stem, "coords").tolist()[:4]
    with OpenSlide(path) as slide, torch.no_grad():
        regions = [slide.read_region(corner, 0, (257, 257)).convert("RGB") for corner in coords]
        inputs = AutoImageProcessor.from_pretrained(name)(regions, return_tensors="pt")
        expected = AutoModel.from_pretrained(name)(**inputs).last_hidden_state[:, 0].numpy()
    assert_same_features(read_dataset(result, path.stem)[:4], expected, tolerance=1e-5)
