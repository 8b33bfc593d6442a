"""A slide's level-0 resolution in micrometres per pixel (mpp), from a table, a tag or a setting."""

import logging
import math
import re
import unicodedata
from collections.abc import Collection, Mapping
from pathlib import Path
from xml.etree import ElementTree

from bagshift.core.errors import InputError, format_names, raise_problems
from bagshift.core.parameters import Parameter
from bagshift.data.features.attributes import MPP_AT_1X
from bagshift.data.tables.column_aliases import SLIDE_ALIASES
from bagshift.data.tables.columns import find_column_by_alias
from bagshift.data.tables.files import open_table
from bagshift.data.tables.labels import is_blank
from bagshift.data.tables.matching import SlideIndex
from bagshift.slides.settings import MAX_MPP, MIN_MPP

logger = logging.getLogger("bagshift")

MIN_TRUSTED_TAG_MPP = 0.1
"""A finer tag is usually a unit error by a factor of 10."""
MAX_OBJECTIVE_RATIO = math.sqrt(2)
"""Beyond this factor, a resolution is closer to that of the next objective."""
SQUARE_PIXEL_TOLERANCE = 0.02
MICROMETRES_PER_UNIT = {"pm": 1e-6, "Å": 1e-4, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6}
MICROMETRES_PER_UNIT |= dict.fromkeys(("µm", "μm", "um"), 1.0)
MPP_COLUMNS = (("mpp",), ("mpp_x", "microns_per_pixel", "um_per_pixel", "pixel_size", "spacing"))
MPP_CELL = re.compile(r"(\+?\d*[.,]?\d+(?:e[-+]?\d+)?)\s*(?:[µμu]m(?:/px|/pixel)?|mpp)?", re.I)


def resolve_mpp(
    properties: Mapping[str, str], size: tuple[int, int], default_mpp: float | None
) -> float:
    """Return the resolution in a slide's tags, or else `default_mpp`.

    Args:
        properties: OpenSlide's metadata.
        size: the (width, height) of level 0.
        default_mpp: the setting `mpp`.

    Raises:
        InputError: if the resolution is unknown, implausible, or contradicts the objective power.
    """
    tags = [_read_ome_mpp(properties, size), _read_openslide_mpp(properties)]
    table_advice = f"List its true resolution in {Parameter('mpp_table')}"
    for mpp_x, mpp_y in tags:
        if not MIN_MPP <= mpp_x <= MAX_MPP:
            continue
        if mpp_x < MIN_TRUSTED_TAG_MPP and not math.isclose(mpp_x, MIN_TRUSTED_TAG_MPP):
            raise InputError(
                f"Its tag states {mpp_x:g} µm per pixel, and a tag below {MIN_TRUSTED_TAG_MPP:g} "
                f"is usually a unit error. {table_advice}; {Parameter('mpp')} overrides no tag."
            )
        if not math.isclose(mpp_x, mpp_y, rel_tol=SQUARE_PIXEL_TOLERANCE):
            raise InputError(
                f"Its pixels are {mpp_x:g} by {mpp_y:g} µm. Resample the slide to square pixels."
            )
        return mpp_x

    objective_power = _parse_number(properties.get("openslide.objective-power"))
    nominal_mpp = MPP_AT_1X / objective_power if objective_power > 0 else None
    objective = (
        f"Its objective power is {objective_power:g}×, or about {nominal_mpp or 0:g} µm per pixel"
    )
    if default_mpp is None:
        tag = next((mpp_x for mpp_x, _ in tags if mpp_x), None)
        stated = f"an impossible resolution ({tag:g} µm per pixel)" if tag else "no resolution"
        raise InputError(
            f"It states {stated}. Give its level-0 micrometres per pixel with {Parameter('mpp')}, "
            f"or in {Parameter('mpp_table')}." + (f" {objective}." if nominal_mpp else "")
        )
    if (
        nominal_mpp
        and max(default_mpp / nominal_mpp, nominal_mpp / default_mpp) > MAX_OBJECTIVE_RATIO
    ):
        raise InputError(
            f"{objective}, which contradicts {Parameter('mpp', default_mpp)}. {table_advice}."
        )
    return default_mpp


def read_mpp_table(path: Path, slide_ids: Collection[str]) -> dict[str, float]:
    """Return the resolution that the table at `path` lists for each of `slide_ids`.

    A slide without a row, or with an empty cell, is absent from the result.

    Raises:
        InputError: if a column is missing, or a value is invalid or contradicts another row.
    """
    table = open_table(path, [name for tier in MPP_COLUMNS for name in tier])
    id_column = find_column_by_alias(table, SLIDE_ALIASES, "slide ids")
    mpp_column = find_column_by_alias(table, MPP_COLUMNS, "resolutions")
    if id_column is None or mpp_column is None:
        raise InputError(
            f"{path} needs the columns 'slide_id' and 'mpp', and has "
            f"{format_names(table.cells.columns, 20)}."
        )
    rows = table.cells.loc[~is_blank(table.cells[mpp_column]), [id_column, mpp_column]]
    index, problems, unmatched_names = SlideIndex(set(slide_ids)), [], []
    resolutions: dict[str, float] = {}
    for line, name, text in rows.itertuples():
        match = MPP_CELL.fullmatch(unicodedata.normalize("NFKC", text))
        mpp = float(match[1].replace(",", ".")) if match else math.nan
        if not MIN_MPP <= mpp <= MAX_MPP:
            problems.append(
                f"{path}, line {line}: {mpp_column} is {text!r}. It must be micrometres per "
                f"pixel, from {MIN_MPP:g} to {MAX_MPP:g}."
            )
            continue
        if not name:
            problems.append(f"{path}, line {line}: {mpp_column} is {text}, but no slide is named.")
            continue
        if not (matches := index.find_slides(name)):
            unmatched_names.append(name)
        for slide_id in matches:
            if resolutions.setdefault(slide_id, mpp) != mpp:
                problems.append(
                    f"{path}, line {line}: slide {slide_id!r} has {mpp:g}, but an earlier row "
                    f"gives {resolutions[slide_id]:g}. Keep one."
                )
    raise_problems(problems)
    if unmatched_names and (unlisted_ids := sorted(set(slide_ids) - resolutions.keys())):
        logger.warning(
            "Warning: %s lists %s, which match no slide, and does not list %s.",
            *(path, format_names(unmatched_names), format_names(unlisted_ids)),
        )
    return resolutions


def _read_openslide_mpp(properties: Mapping[str, str]) -> tuple[float, float]:
    mpp_x = _parse_number(properties.get("openslide.mpp-x"))
    return mpp_x, _parse_number(properties.get("openslide.mpp-y")) or mpp_x


def _read_ome_mpp(properties: Mapping[str, str], size: tuple[int, int]) -> tuple[float, float]:
    """Return PhysicalSizeX and PhysicalSizeY of the OME image of `size`, or zeros."""
    try:
        root = ElementTree.fromstring(properties.get("tiff.ImageDescription", ""))
    except ElementTree.ParseError:
        return 0, 0
    for pixels in root.iterfind("{*}Image/{*}Pixels"):
        if tuple(_parse_number(pixels.get(f"Size{axis}")) for axis in "XY") == size:
            mpp_x, mpp_y = (
                _parse_number(pixels.get(f"PhysicalSize{axis}"))
                * MICROMETRES_PER_UNIT.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
                for axis in "XY"
            )
            return mpp_x, mpp_y or mpp_x
    return 0, 0


def _parse_number(text: str | None) -> float:
    """Return `text` as a number, or 0 if it is absent or malformed."""
    try:
        return float(text or 0)
    except ValueError:
        return 0
