import h5py
import numpy as np
import pytest
import tifffile
from PIL import Image
from slides.factories import assert_same_features, compute_reference_features, render_texture
from torchvision.transforms.functional import center_crop

from bagshift.core.errors import InputError
from bagshift.data.features.files import read_bag
from bagshift.slides.extraction import extract
from bagshift.slides.images import crop_centre_views, read_image


def save_image_file(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def test_row_concatenates_three_centre_views(tmp_path, output_directory, settings):
    images = {"1.png": (896, 600), "2.tif": (601, 896), "é.PNG": (300, 224)}
    wide = [(448, 300), (300, 448), (448, 335)]
    views = []
    for seed, (name, size) in enumerate(images.items()):
        image = render_texture(*size, seed)
        save_image_file(image, tmp_path / "cases/007" / name)
        resized = image.resize(wide[seed], Image.Resampling.BILINEAR)
        views += [center_crop(image, 224), center_crop(resized, 224), center_crop(image, 112)]

    bag = read_bag(extract(tmp_path / "cases", output_directory, settings).features / "007.h5")

    assert (list(bag.names), bag.coords) == (list(images), None)
    assert_same_features(
        bag.features, compute_reference_features(settings.encoder, views).reshape(3, -1)
    )


def test_small_image_is_padded_with_white(settings):
    native, _, _ = crop_centre_views(
        Image.new("RGB", (100, 24)), settings, Image.Resampling.BICUBIC
    )
    expected = np.full((224, 224, 3), 255)
    expected[100:124, 62:162] = 0
    assert np.array_equal(native, expected)


@pytest.mark.parametrize(
    ("name", "mode", "colour", "options", "expected"),
    [
        ("grey.png", "L", 90, {}, (90, 90, 90)),
        ("deep.png", "I;16", 90 * 257, {}, (90, 90, 90)),
        ("deep.tif", "I;16B", 90 * 257, {}, (90, 90, 90)),
        ("print.jpg", "CMYK", (0, 255, 255, 0), {}, (255, 0, 0)),
        ("clear.png", "RGBA", (200, 0, 0, 0), {}, (255, 255, 255)),
        ("half.png", "LA", (0, 128), {}, (127, 127, 127)),
        ("keyed.png", "P", (200, 0, 0), {"transparency": 0}, (255, 255, 255)),
    ],
)
def test_image_modes_convert_to_rgb(tmp_path, name, mode, colour, options, expected):
    path = save_image_file(Image.new(mode, (8, 8), colour), tmp_path / name, **options)
    assert read_image(path).getpixel((4, 4)) == expected


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_exif_orientation_is_applied(tmp_path, suffix):
    upright, exif = render_texture(60, 40), Image.Exif()
    exif[0x0112] = 6
    path = save_image_file(
        upright.transpose(Image.Transpose.ROTATE_90), tmp_path / f"a.{suffix}", exif=exif
    )
    assert np.array_equal(read_image(path), upright)


def test_float_and_multi_frame_images_are_rejected(tmp_path):
    with pytest.raises(InputError, match="no fixed range"):
        read_image(save_image_file(Image.new("F", (8, 8), 0.5), tmp_path / "float.tif"))
    frames = {"save_all": True, "append_images": [render_texture(8, 8, 1)]}
    with pytest.raises(InputError, match="several frames"):
        read_image(save_image_file(render_texture(8, 8), tmp_path / "stack.tif", **frames))


def test_unscaled_12_bit_images_are_rejected(tmp_path):
    for name in ("grey.png", "grey.tif"):
        save_image_file(Image.new("I;16", (8, 8), 4095), tmp_path / name)
    tifffile.imwrite(tmp_path / "colour.tif", np.full((8, 8, 3), 4095, np.uint16))
    for name in ("grey.png", "grey.tif", "colour.tif"):
        with pytest.raises(InputError, match="12 of its 16 bits"):
            read_image(tmp_path / name)
    dark = save_image_file(Image.new("RGB", (8, 8), (9, 9, 9)), tmp_path / "dark.tif")
    assert read_image(dark).getpixel((0, 0)) == (9, 9, 9)


def test_one_invalid_image_fails_its_case(tmp_path, output_directory, settings):
    cases = tmp_path / "cases"
    for name in ("good/1.jpg", "corrupt/1.jpg", "corrupt/2.jpg", "hospital/case/1.jpg"):
        save_image_file(render_texture(300, 300), cases / name)
    (cases / "empty").mkdir()
    extract(cases, output_directory, settings)
    (cases / "corrupt/2.jpg").write_bytes((cases / "corrupt/2.jpg").read_bytes()[:2000])

    result = extract(cases, output_directory, settings)

    assert [file.name for file in result.features.iterdir()] == ["good.h5"]
    assert result.skipped == ["good"]
    assert "2.jpg" in result.failed["corrupt"]
    assert "subdirectories" in result.failed["hospital"]
    assert "no images" in result.failed["empty"]


def test_renaming_an_image_reencodes_its_case(tmp_path, output_directory, settings):
    image = save_image_file(render_texture(300, 300), tmp_path / "cases/a/1.png")
    extract(tmp_path / "cases", output_directory, settings)
    image.rename(image.with_name("2.png"))
    with h5py.File(
        extract(tmp_path / "cases", output_directory, settings).features / "a.h5"
    ) as file:
        assert file["names"].asstr()[()].tolist() == ["2.png"]
