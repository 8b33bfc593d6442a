"""A bag's coordinates and patch size, in the unit that a model trained on."""

import numpy as np
from numpy.typing import NDArray

from bagshift.core.errors import InputError
from bagshift.core.parameters import Parameter
from bagshift.data.bag import Bag


def get_coordinates(bag: Bag, unit: str | None, model_name: str) -> NDArray[np.float64]:
    """Return (N, 2) corners in micrometres ("um"), level-0 pixels ("px"), or as stored (None)."""
    if bag.coords is None:
        raise InputError(
            f"{model_name} takes coordinates, but slide {bag.id!r} has none. Use feature files "
            "that hold them, such as CLAM's h5_files."
        )
    if unit == "px":
        return np.concatenate([_get_pixel_coordinates(slide) for slide in bag.slides])
    return bag.micrometres() if unit == "um" else bag.coords


def get_patch_size(bag: Bag, in_pixels: bool, model_name: str) -> float:
    """Return the side length of a patch, in level-0 pixels or as stored."""
    sizes = {slide.pixel_geometry()[1] if in_pixels else slide.footprint for slide in bag.slides}
    if len(sizes) > 1 or (size := sizes.pop()) is None:
        raise InputError(
            f"{model_name} takes the patch size, and {bag.id!r} does not have one known size. Give "
            f"{Parameter('footprint')}."
        )
    return size


def _get_pixel_coordinates(slide: Bag) -> NDArray[np.float64]:
    # `pixel_geometry` needs a footprint, which cannot be inferred for a slide of one patch.
    is_stored_in_pixels = slide.unit == "px" and not slide.resampled and slide.coords is not None
    return np.asarray(slide.coords) if is_stored_in_pixels else slide.pixel_geometry()[0]
