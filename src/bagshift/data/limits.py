"""Size limits on input. Each check raises an `InputError` whose message starts with `source`."""

from bagshift.core.errors import InputError

MAX_PATCHES = 2_000_000
MAX_FEATURE_DIM = 65_536
MAX_VALUES = 2**32
"""Patch count times feature dimension: 16 GiB of float32 for one bag."""
MAX_SLIDES = 1_000_000
MAX_CLASSES = 1_000
MAX_TABLE_BYTES = 2**29
MAX_TABLE_ROWS = 5_000_000
MAX_TABLE_CELLS = 50_000_000


def check_bag_shape(shape: tuple[int, ...], source: object) -> None:
    """Reject a feature matrix that is empty, is not two-dimensional, or exceeds a limit."""
    if 0 in shape:
        raise InputError(
            f"{source}: the bag is empty (shape {shape}). Extract it again, or omit the slide."
        )
    if len(shape) != 2:
        raise InputError(
            f"{source}: features have shape {shape}, not (patches, features). "
            "Use patch features; one vector for a whole slide is not a bag."
        )
    patch_count, feature_dim = shape
    for count, limit, unit in (
        (patch_count, MAX_PATCHES, "patches"),
        (feature_dim, MAX_FEATURE_DIM, "features per patch"),
        (patch_count * feature_dim, MAX_VALUES, "values"),
    ):
        if count > limit:
            raise InputError(
                f"{source}: the bag has {count:,} {unit}, and the limit is {limit:,}. "
                "Check that rows are patches, or extract fewer."
            )


def check_slide_count(slide_count: int, source: object) -> None:
    if slide_count > MAX_SLIDES:
        raise InputError(
            f"{source} has {slide_count:,} slides, and the limit is {MAX_SLIDES:,}. "
            "Split the cohort."
        )


def check_table_size(
    source: object, *, byte_count: int = 0, row_count: int = 0, cell_count: int = 0
) -> None:
    for count, limit, unit in (
        (byte_count, MAX_TABLE_BYTES, "bytes when decompressed"),
        (row_count, MAX_TABLE_ROWS, "rows"),
        (cell_count, MAX_TABLE_CELLS, "cells"),
    ):
        if count > limit:
            raise InputError(
                f"{source} exceeds the limit of {limit:,} {unit}. "
                "Save only the rows and columns that are needed."
            )
