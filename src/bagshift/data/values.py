"""Validation and conversion of lengths, arrays and coordinates.

Invalid values raise an `InputError` whose message starts with `description` or `source`.
"""

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagshift.core.errors import InputError


def parse_positive_number(value: Any, description: str) -> float | None:
    """Return `value` as a positive, finite float, or None if it is None."""
    if value is None:
        return None
    try:
        number = float(value)
    except TypeError, ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise InputError(f"{description} must be a number above zero, not {value}.")
    return number


def parse_pixel_pair(value: Any, description: str) -> tuple[int, int]:
    """Return `value` as an integer (x, y) pair."""
    try:
        x, y = np.asarray(value, dtype=np.float64).tolist()
        return int(x), int(y)
    except TypeError, ValueError, OverflowError:
        raise InputError(f"{description} must be two numbers, x and y, not {value!r}.") from None


def to_numeric_array(values: Any, dtype: type, description: str) -> NDArray[Any]:
    """Convert an array, a tensor or nested lists to a writable C-contiguous array of `dtype`."""
    if hasattr(values, "detach"):
        tensor = values.detach().cpu()
        # NumPy has no bfloat16.
        is_half_precision = tensor.is_floating_point() and tensor.element_size() < 4
        values = (tensor.float() if is_half_precision else tensor).numpy()
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"{description} have rows of different lengths.") from error
    if array.dtype.kind not in "fiub":
        raise InputError(f"{description} must be real numbers, not {array.dtype}.")
    if array.dtype == np.float16 and (torch := sys.modules.get("torch")):
        # Torch converts float16 several times faster, but is too slow to import only for that.
        array = torch.from_numpy(np.require(array, requirements=["C", "W"])).float().numpy()
    # A value too large for float32 becomes infinite, which the caller reports.
    with np.errstate(over="ignore"):
        return np.require(array, dtype, ["C", "W", "A"])


def parse_coords(values: Any, source: object, row_count: int | None = None) -> NDArray[np.float64]:
    """Return finite float64 coordinates of shape (N, 2). N must equal `row_count`, if given."""
    coords = to_numeric_array(values, np.float64, f"{source}: coordinates")
    check_coords_shape(coords.shape, len(coords) if row_count is None else row_count, source)
    if not np.isfinite(coords).all():
        raise InputError(f"{source}: coordinates hold NaN or infinite values. Extract it again.")
    return coords


def check_coords_shape(shape: tuple[int, ...], row_count: int, source: object) -> None:
    if shape != (row_count, 2):
        raise InputError(
            f"{source}: {row_count} feature rows need coordinates of shape ({row_count}, 2), "
            f"not {shape}. Extract it again."
        )
