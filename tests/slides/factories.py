"""Synthetic slides, a tiny encoder, and a reference implementation of encoding."""

import h5py
import numpy as np
import pydicom
import tifffile
import timm
import torch
from PIL import Image
from pydicom.uid import ExplicitVRLittleEndian, VLWholeSlideMicroscopyImageStorage, generate_uid
from timm.models._hub import save_for_hf
from torchvision import transforms

from bagshift.slides.encoder_loading import load_encoder
from bagshift.slides.reader import SlideReader
from bagshift.slides.settings import ExtractSettings

MEAN, STD, INPUT_PX = (0.6, 0.4, 0.5), (0.2, 0.3, 0.1), 64
TISSUE_BOX = (256, 256, 768, 768)
TISSUE_COORDS = [[256, 256], [512, 256], [256, 512], [512, 512]]


def render_texture(width, height, seed=0):
    """Return a smooth random pink image."""
    blotches = np.random.default_rng(seed).integers((150, 40, 110), (250, 100, 200), (12, 12, 3))
    return Image.fromarray(blotches.astype(np.uint8)).resize((width, height))


def render_slide(*boxes, size=(1280, 1024), seed=0):
    """Return an image of glass, with tissue in each (left, top, right, bottom) box."""
    image = Image.new("RGB", size, (244, 243, 245))
    for box in boxes:
        image.paste(render_texture(box[2] - box[0], box[3] - box[1], seed), box)
    return image


def write_slide(path, image, mpp=0.5, levels=(1,), mpp_y=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    resolution = {}
    if mpp:
        per_centimetre = (1e4 / mpp, 1e4 / (mpp_y or mpp))
        resolution = {"resolution": per_centimetre, "resolutionunit": "centimeter"}
    with tifffile.TiffWriter(path) as file:
        for downsample in levels:
            file.write(
                np.asarray(image.reduce(downsample)),
                subfiletype=int(downsample > 1),
                **{"tile": (160, 160), "photometric": "rgb"} | resolution | options,
            )
    return path


def save_encoder(directory, seed=0):
    torch.manual_seed(seed)
    preprocessing = {"mean": MEAN, "std": STD, "input_size": (3, INPUT_PX, INPUT_PX)}
    preprocessing |= {"interpolation": "bilinear", "crop_pct": 1.0}
    model = timm.create_model(
        "test_resnet", pretrained_cfg_overlay=preprocessing, zero_init_last=False
    )
    save_for_hf(model, directory, safe_serialization=True)
    return directory


def load_test_encoder(location, **settings):
    return load_encoder(ExtractSettings(encoder=str(location), **settings))


def encode_images(encoder, images):
    return encoder(
        torch.stack([encoder.preprocessing.prepare_image(np.array(image)) for image in images])
    ).numpy()


def compute_reference_features(encoder, images):
    model = timm.create_model(f"local-dir:{encoder}", pretrained=True, num_classes=0).eval()
    prepare = transforms.Compose(
        [
            transforms.Resize(INPUT_PX, transforms.InterpolationMode.BILINEAR),
            transforms.ToTensor(),
            transforms.Normalize(MEAN, STD),
        ]
    )
    with torch.no_grad():
        return np.concatenate([model(prepare(image)[None]).numpy() for image in images])


def assert_same_features(actual, expected, tolerance=1e-3):
    """Assert a relative error below `tolerance`, and that rows differ by much more than that."""
    assert actual.shape == expected.shape
    scale = np.linalg.norm(expected, axis=1)
    assert (np.linalg.norm(actual - expected, axis=1) / scale).max() < tolerance
    if len(expected) > 1:
        assert (np.linalg.norm(np.diff(expected, axis=0), axis=1) / scale[1:]).min() > 3 * tolerance


def read_dataset(result, name, key="features"):
    with h5py.File(result.features / f"{name}.h5") as file:
        return file[key][()]


def update_settings(settings, **values):
    return type(settings)(**settings.model_dump() | values)


def write_dicom(path, sop_class_uid=VLWholeSlideMicroscopyImageStorage, image=None):
    """Write a DICOM instance. With `image`, it is one level of a slide, in 256-pixel frames."""
    dataset = pydicom.Dataset()
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dataset.SOPClassUID = sop_class_uid
    dataset.SOPInstanceUID, dataset.SeriesInstanceUID = generate_uid(), generate_uid()
    if image is not None:
        frames = np.asarray(image).reshape(image.height // 256, 256, -1, 256, 3).swapaxes(1, 2)
        dataset.update(
            {
                "ImageType": ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
                "DimensionOrganizationType": "TILED_FULL",
                "TotalPixelMatrixColumns": image.width,
                "TotalPixelMatrixRows": image.height,
                "NumberOfFrames": frames.shape[0] * frames.shape[1],
                "Rows": 256,
                "Columns": 256,
                "SamplesPerPixel": 3,
                "PhotometricInterpretation": "RGB",
                "PlanarConfiguration": 0,
                "PixelRepresentation": 0,
                "BitsAllocated": 8,
                "BitsStored": 8,
                "HighBit": 7,
                "PixelData": frames.tobytes(),
            }
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)


def record_patch_reads(monkeypatch):
    """Return a list that receives the (x, y) of each patch that any slide reads."""
    recorded_coords, read_patches = [], SlideReader.read_patches

    def read_and_record(reader, coords, spec):
        recorded_coords.extend(map(tuple, coords))
        return read_patches(reader, coords, spec)

    monkeypatch.setattr(SlideReader, "read_patches", read_and_record)
    return recorded_coords
