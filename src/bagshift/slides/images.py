"""Read ordinary images as 8-bit RGB, and crop the paper's three centre views."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, TiffImageFile

from bagshift.core.errors import InputError
from bagshift.slides.settings import ExtractSettings

VIEW_COUNT = 3
MAX_SCALED_12_BIT_VALUE = 16
"""4,095, after scaling 16 bits to 8."""


def composite_on_white(image: Image.Image) -> Image.Image:
    """Return `image` as RGB, with transparent pixels white. Dropping alpha leaves them black."""
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        if image.getchannel("A").getextrema() != (255, 255):
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert("RGB")


def read_image(path: Path) -> Image.Image:
    """Return the image at `path` as 8-bit RGB, with its EXIF orientation applied.

    Raises:
        InputError: if it is damaged, has several frames, or has an ambiguous value range.
    """
    try:
        with Image.open(path) as file:
            # A camera's MPO is a JPEG whose further frames are previews or depth maps.
            if getattr(file, "n_frames", 1) > 1 and file.format != "MPO":
                raise ValueError("it has several frames; save each as its own file")
            is_16_bit = _has_16_bits(file)
            image = ImageOps.exif_transpose(file)
        if image.mode in ("I", "F"):
            raise ValueError("its pixels have no fixed range; save it with 8 or 16 unsigned bits")
        if image.mode.startswith("I;16"):
            # Pillow's own conversion clips at 255, which would turn nearly everything white.
            image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
        if is_16_bit and np.asarray(image.convert("RGB")).max() <= MAX_SCALED_12_BIT_VALUE:
            raise ValueError(
                "it uses at most 12 of its 16 bits, so it would be encoded nearly black; scale it "
                "to the full range, or save it with 8 bits"
            )
        return composite_on_white(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot use the image {path}: {error}.") from error


def _has_16_bits(file: ImageFile.ImageFile) -> bool:
    """Return whether samples have 16 bits. Pillow reports 16-bit colour as mode RGB."""
    if isinstance(file, TiffImageFile):
        return bool(np.max(file.tag_v2.get(BITSPERSAMPLE, 1)) > 8)
    return file.format == "PNG" and any(";16" in str(tile[3]) for tile in file.tile)


def crop_centre_views(
    image: Image.Image, settings: ExtractSettings, resample: Image.Resampling
) -> list[Image.Image]:
    """Return a native crop, a crop after resizing to `wide_view_px`, and a smaller native crop."""
    scale = settings.wide_view_px / max(image.size)
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    return [
        _crop_centre(image, settings.view_px),
        _crop_centre(image.resize(size, resample), settings.view_px),
        _crop_centre(image, settings.close_view_px),
    ]


def _crop_centre(image: Image.Image, side: int) -> Image.Image:
    """Return the central square of `side` pixels, padded with white if `image` is smaller."""
    square = Image.new("RGB", (side, side), "white")
    square.paste(image, (round((side - image.width) / 2), round((side - image.height) / 2)))
    return square
