"""The fraction of each patch that overlaps an annotated lesion."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from bagshift.core.errors import InputError, format_names
from bagshift.core.parameters import Parameter
from bagshift.data.annotations import EXCLUSION_GROUPS, Annotations, read_annotations
from bagshift.data.bag import Bag

DEFAULT_GROUP_ROLES = {
    **dict.fromkeys(("_0", "_1", "tumor", "tumour"), "tumour"),
    **dict.fromkeys(EXCLUSION_GROUPS, "exclusion"),
}
MIN_OVERLAP = 1e-12
"""A smaller fraction is floating-point error, from a polygon that follows the patch's edge."""


@dataclass(frozen=True, eq=False)
class LesionOverlap:
    overlap: NDArray[np.float64]
    """The (N,) fractions of the patches' footprints that are tumour."""
    repaired: int
    """The number of self-intersecting polygons."""
    skipped: int
    """The number of points, lines and polygons without area."""


def lesion_overlap(
    bag: Bag,
    path: str | Path,
    *,
    tumour: Iterable[str] = (),
    exclusion: Iterable[str] = (),
    ignore: Iterable[str] = (),
) -> NDArray[np.float64]:
    """Return the fraction of each patch inside the tumour polygons and outside the exclusions.

    The groups `_0`, `_1` and `Tumor` are tumour, and `_2` and `Exclusion` are exclusions.
    Any other must be named in `tumour`, `exclusion` or `ignore`.

    Args:
        bag: one slide, with coordinates.
        path: the slide's annotation file, in GeoJSON or XML.
        tumour: additional tumour groups.
        exclusion: additional groups to subtract from the tumour.
        ignore: groups to disregard.

    Returns:
        An (N,) float64 array with values from 0 to 1, in the order of the bag's rows.

    Raises:
        InputError: if the file is invalid, a group has no role, or the tumour touches no patch.
    """
    return measure_lesions(bag, path, tumour=tumour, exclusion=exclusion, ignore=ignore).overlap


def measure_lesions(bag: Bag, path: str | Path, **groups_by_role: Iterable[str]) -> LesionOverlap:
    """Return `lesion_overlap`, with the numbers of repaired and skipped polygons."""
    corners, footprint = bag.pixel_geometry()
    annotations = read_annotations(path, bag.bounds_origin)
    polygons_by_role = _group_polygons_by_role(annotations, path, groups_by_role)
    tumour_region = shapely.disjoint_subset_union_all(polygons_by_role["tumour"])
    excluded_region = shapely.disjoint_subset_union_all(polygons_by_role["exclusion"])
    overlap = _compute_overlap(
        shapely.difference(tumour_region, excluded_region), corners, footprint
    )
    if (
        polygons_by_role["tumour"]
        and not overlap.any()
        and not _compute_overlap(tumour_region, corners, footprint).any()
    ):
        tissue_bounds = (*corners.min(axis=0), *corners.max(axis=0) + footprint)
        raise InputError(
            f"{path}: the tumour annotations ({_format_bounds(tumour_region.bounds)}) touch no "
            f"patch of slide {bag.id!r} ({_format_bounds(tissue_bounds)}). Check that they belong "
            f"to this slide, and that both are in level-0 pixels (see {Parameter('mpp')} and "
            f"{Parameter('footprint')})."
        )
    return LesionOverlap(overlap, annotations.repaired_count, annotations.skipped_count)


def _group_polygons_by_role(
    annotations: Annotations, path: str | Path, groups_by_role: Mapping[str, Iterable[str]]
) -> dict[str, list[shapely.Geometry]]:
    custom_roles: dict[str, str] = {}
    for role, names in groups_by_role.items():
        for name in [names] if isinstance(names, str) else names:
            if (other_role := custom_roles.setdefault(name.strip().casefold(), role)) != role:
                raise InputError(
                    f"{name!r} is in both {Parameter(f'groups.{other_role}')} and "
                    f"{Parameter(f'groups.{role}')}."
                )
    roles = DEFAULT_GROUP_ROLES | custom_roles
    if unknown_groups := sorted(
        {group for group in annotations.groups if group.casefold() not in roles}
    ):
        raise InputError(
            f"{path} has annotations in groups of unknown meaning: "
            f"{format_names(unknown_groups, 20)}. Name each with {Parameter('groups.tumour')}, "
            f"{Parameter('groups.exclusion')} or "
            f"{Parameter('groups.ignore')}."
        )
    polygons_by_role: dict[str, list[shapely.Geometry]] = defaultdict(list)
    for group, polygon in zip(annotations.groups, annotations.polygons, strict=True):
        polygons_by_role[roles[group.casefold()]].append(polygon)
    return polygons_by_role


def _compute_overlap(
    region: shapely.Geometry, corners: NDArray[np.float64], footprint: float
) -> NDArray[np.float64]:
    """Return each patch's fraction inside `region`, clipping only the patches on its boundary."""
    patches = shapely.box(*corners.T, *(corners + footprint).T)
    parts = shapely.get_parts(region)
    shapely.prepare(parts)
    part_indices, rows = shapely.STRtree(patches).query(parts, predicate="intersects")
    is_clipped = ~shapely.covers(parts[part_indices], patches[rows])
    fractions = np.ones(len(rows))
    clipped = shapely.intersection(parts[part_indices[is_clipped]], patches[rows[is_clipped]])
    fractions[is_clipped] = shapely.area(clipped) / footprint**2
    fractions[fractions < MIN_OVERLAP] = 0
    return np.minimum(np.bincount(rows, fractions, minlength=len(corners)), 1.0)


def _format_bounds(bounds: Iterable[float]) -> str:
    left, top, right, bottom = bounds
    return f"x {left:,.0f} to {right:,.0f}, y {top:,.0f} to {bottom:,.0f}"
