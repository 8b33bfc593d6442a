"""Readers for the polygon annotations of ASAP, Aperio ImageScope and QuPath, in level-0 pixels."""

import json
import time
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import shapely
from numpy.typing import NDArray

from bagshift.core.errors import InputError, format_names
from bagshift.data.bag import Bag
from bagshift.data.features.header import FILE_EXTENSION

ANNOTATION_SUFFIXES = (".xml", ".geojson", ".json")
ASAP_AREA_TYPES = ("polygon", "spline", "rectangle")
UNCLASSIFIED_GROUP = "None"
"""The group of an annotation without one, as ASAP names it."""

EXCLUSION_GROUPS = ("_2", "exclusion", "exclude", "excluded")
QUPATH_IGNORED = "ignore*"
QUPATH_DETECTIONS = {
    *("cell", "detection", "tile"),
    *("pathcellobject", "pathdetectionobject", "pathtileobject"),
}
"""The current and legacy type names of the objects that QuPath computes."""
APERIO_RECTANGLE, APERIO_ELLIPSE = "1", "2"
ELLIPSE_VERTICES = 360
PARSE_ERRORS = (SyntaxError, ValueError, LookupError, TypeError, AttributeError, RecursionError)
MIN_CACHE_AGE_SECONDS = 3
"""Timestamps are coarse, so the listing of a more recently modified directory is not cached."""


class _Shape(NamedTuple):
    group: str
    rings: list[Any]
    """The exterior ring, followed by any holes. Empty for points and lines."""
    negative_regions: tuple[shapely.Geometry, ...] = ()
    is_detection: bool = False


@dataclass(frozen=True)
class Annotations:
    polygons: tuple[shapely.Geometry, ...]
    """Valid polygons with non-zero area."""
    groups: tuple[str, ...]
    repaired_count: int
    """The number of self-intersecting polygons."""
    skipped_count: int
    """The number of points, lines and polygons without area."""


def find_annotation_file(directory: str | Path, slide_id: str) -> Path | None:
    """Return the slide's file in `directory`, such as `<id>.xml` or `<id>.svs.geojson`, if any."""
    directory = Path(directory)
    if not directory.is_dir():
        return None
    mtime = directory.stat().st_mtime
    list_files = (
        _list_annotation_files
        if time.time() - mtime > MIN_CACHE_AGE_SECONDS
        else _list_annotation_files.__wrapped__
    )
    matches = list_files(directory.absolute(), mtime).get(_to_slide_key(slide_id), [])
    if len(matches) > 1:
        raise InputError(
            f"Slide {slide_id!r} has several annotation files in {directory}: "
            f"{format_names(matches)}. Keep one."
        )
    return directory / matches[0] if matches else None


def describe_missing_annotations(directory: Path, slide_id: str) -> str:
    """Return the error for a `directory` that annotates no slide, such as `slide_id`."""
    return (
        f"No file in {directory} is named after one of these slides, such as {slide_id}.xml or "
        f"{slide_id}.geojson."
    )


@lru_cache(maxsize=4)
def _list_annotation_files(directory: Path, mtime: float) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for path in sorted(directory.iterdir()):
        if path.suffix.lower() in ANNOTATION_SUFFIXES:
            names.setdefault(_to_slide_key(path.stem), []).append(path.name)
    return names


def _to_slide_key(name: str) -> str:
    return unicodedata.normalize("NFC", FILE_EXTENSION.sub("", name))


def read_annotations(path: str | Path, bounds_origin: tuple[int, int] = (0, 0)) -> Annotations:
    """Read the polygons in an XML or GeoJSON file.

    GeoJSON is shifted by `bounds_origin`, because QuPath's origin is that of the scanned region.

    Raises:
        InputError: if the file is missing or malformed, or contains only QuPath detections.
    """
    path = Path(path)
    if path.suffix.lower() not in ANNOTATION_SUFFIXES:
        raise InputError(
            f"{path} is not an annotation file. These end in {format_names(ANNOTATION_SUFFIXES)}."
        )
    if not path.is_file():
        raise InputError(f"There is no annotation file at {path}.")
    is_xml = path.suffix.lower() == ".xml"
    polygons, groups, repaired_count, skipped_count, detection_count = [], [], 0, 0, 0
    try:
        for shape in _parse_xml(path) if is_xml else _parse_geojson(json.loads(path.read_bytes())):
            if shape.is_detection:
                detection_count += 1
                continue
            polygon, was_valid = _build_polygon(shape.rings, (0, 0) if is_xml else bounds_origin)
            # A polygon entirely inside a negative region is an island, and is kept.
            holes = [hole for hole in shape.negative_regions if not hole.contains_properly(polygon)]
            polygon = polygon.difference(shapely.union_all(holes)) if holes else polygon
            if polygon.area > 0:
                polygons.append(polygon)
                groups.append(shape.group.strip() or UNCLASSIFIED_GROUP)
                repaired_count += not was_valid
            else:
                skipped_count += 1
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except PARSE_ERRORS as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        type_name = "ASAP or Aperio XML" if is_xml else "GeoJSON"
        raise InputError(f"{path} is not valid {type_name} ({cause}). Export it again.") from error
    if detection_count and not polygons:
        raise InputError(
            f"{path} holds only objects that QuPath detected, such as cells or tiles, which are "
            "not annotations. Export the annotations, or remove the file if there are none."
        )
    return Annotations(tuple(polygons), tuple(groups), repaired_count, skipped_count)


def find_rows_inside(
    bag: Bag, path: str | Path, exclusion: Iterable[str] = (), ignore: Iterable[str] = ()
) -> NDArray[np.int64]:
    """Return the rows whose patch centre is in or on a polygon, and in no exclusion polygon.

    `exclusion` names additional exclusion groups, and `ignore` the groups to disregard.
    """
    corners, footprint = bag.pixel_geometry()
    tree = shapely.STRtree(shapely.points(corners + footprint / 2))
    annotations = read_annotations(path, bag.bounds_origin)
    groups = np.array([group.casefold() for group in annotations.groups], dtype=str)

    def match_groups(names: Iterable[str]) -> NDArray[np.bool_]:
        return np.isin(groups, [name.strip().casefold() for name in names])

    is_used = ~match_groups(ignore)
    is_excluded = match_groups([*EXCLUSION_GROUPS, QUPATH_IGNORED, *exclusion])
    polygons = np.array(annotations.polygons, dtype=object)
    included_rows = tree.query(polygons[is_used & ~is_excluded], predicate="intersects")[1]
    excluded_rows = tree.query(polygons[is_used & is_excluded], predicate="intersects")[1]
    return np.setdiff1d(included_rows, excluded_rows).astype(np.int64)


def _build_polygon(rings: list[Any], origin: tuple[int, int]) -> tuple[shapely.Geometry, bool]:
    """Return a valid geometry for `rings`, shifted by `origin`, and whether it needed no repair."""
    arrays = [np.array(ring, dtype=np.float64) for ring in rings]
    if not all(np.isfinite(ring).all() for ring in arrays):
        raise ValueError("a vertex is not a finite number")
    if not arrays or len(arrays[0]) < 3:
        return shapely.Polygon(), False
    shell, *holes = (ring[:, :2] + origin for ring in arrays if len(ring) >= 3)
    polygon = shapely.Polygon(shell, holes)
    if polygon.is_valid:
        return polygon, len(holes) == len(arrays) - 1
    # The "structure" method keeps the area inside a self-overlapping loop; even-odd would not.
    return shapely.make_valid(polygon, method="structure", keep_collapsed=False), False


def _parse_xml(path: Path) -> Iterator[_Shape]:
    root = ElementTree.parse(path).getroot()
    tag = root.tag.rpartition("}")[2]
    if tag == "ASAP_Annotations":
        return _parse_asap(root)
    if tag == "Annotations" and all(element.find("{*}Regions") is not None for element in root):
        return _parse_aperio(root)
    raise ValueError(f"<{tag}> is neither <ASAP_Annotations> nor <Annotations> with <Regions>")


def _parse_ring(points: Iterable[ElementTree.Element]) -> list[list[float]]:
    # Numbers follow the exporting computer's locale, so the decimal mark may be a comma.
    return [[float(point.attrib[axis].replace(",", ".")) for axis in "XY"] for point in points]


def _parse_asap(root: ElementTree.Element) -> Iterator[_Shape]:
    for annotation in root.iterfind(".//{*}Annotation"):
        points = sorted(
            annotation.iterfind(".//{*}Coordinate"), key=lambda point: int(point.get("Order", 0))
        )
        is_area = annotation.get("Type", "polygon").strip().casefold() in ASAP_AREA_TYPES
        yield _Shape(annotation.get("PartOfGroup", ""), [_parse_ring(points)] if is_area else [])


def _parse_aperio(root: ElementTree.Element) -> Iterator[_Shape]:
    """Yield the regions of each layer. A negative region applies only to its own layer."""
    for layer_number, layer in enumerate(root, start=1):
        regions = layer.findall("{*}Regions/{*}Region")
        positive_regions = [region for region in regions if region.get("NegativeROA") != "1"]
        negative_rings = [
            _parse_aperio_rings(region) for region in regions if region.get("NegativeROA") == "1"
        ]
        if not positive_regions:
            yield from (_Shape("Exclusion", rings) for rings in negative_rings)
        holes = tuple(_build_polygon(rings, (0, 0))[0] for rings in negative_rings)
        for region in positive_regions:
            attributes = region.iterfind("{*}Attributes/{*}Attribute")
            values = (attribute.get("Value") for attribute in attributes)
            names = (layer.get("Name"), region.get("Text"), *values)
            default = f"Layer {layer.get('Id', layer_number)}"
            group = next((name for name in names if name and name.strip()), default)
            yield _Shape(group, _parse_aperio_rings(region), holes)


def _parse_aperio_rings(region: ElementTree.Element) -> list[Any]:
    ring = _parse_ring(region.iterfind("{*}Vertices/{*}Vertex"))
    type_name = region.get("Type")
    if type_name == APERIO_ELLIPSE and len(ring) in (2, 4):
        # The vertices are corners of its bounding box.
        low, high = np.min(ring, axis=0), np.max(ring, axis=0)
        angles = np.linspace(0, 2 * np.pi, ELLIPSE_VERTICES, endpoint=False)
        return [(low + high + (high - low) * np.c_[np.cos(angles), np.sin(angles)]) / 2]
    if type_name == APERIO_RECTANGLE and len(ring) == 2:
        (left, top), (right, bottom) = ring
        return [[(left, top), (right, top), (right, bottom), (left, bottom)]]
    # Arrows, rulers and counters have fewer than three vertices, and so have no area.
    return [ring]


def _parse_geojson(node: Any, group: str = "") -> Iterator[_Shape]:
    if isinstance(node, list):
        for child in node:
            yield from _parse_geojson(child, group)
        return
    match node and node["type"]:
        case "FeatureCollection":
            yield from _parse_geojson(node["features"], group)
        case "Feature" if _is_detection(node):
            yield _Shape(group, [], is_detection=True)
        case "Feature":
            yield from _parse_geojson(
                node["geometry"], _get_class_name(node.get("properties") or {})
            )
        case "GeometryCollection":
            yield from _parse_geojson(node["geometries"], group)
        case "Polygon":
            yield _Shape(group, node["coordinates"])
        case "MultiPolygon":
            yield from (_Shape(group, rings) for rings in node["coordinates"])
        case "Point" | "MultiPoint" | "LineString" | "MultiLineString" | None:
            yield _Shape(group, [])
        case other:
            raise ValueError(f"{other!r} is not a GeoJSON type")


def _is_detection(feature: dict[str, Any]) -> bool:
    properties = feature.get("properties") or {}
    type_name = properties.get("objectType") or properties.get("object_type") or feature.get("id")
    return str(type_name).casefold() in QUPATH_DETECTIONS or "nucleusGeometry" in feature


def _get_class_name(properties: dict[str, Any]) -> str:
    """Return the object's class, or its name if it is unclassified."""
    classification = properties.get("classification") or {}
    if isinstance(classification, str):
        return classification
    # QuPath lists the parts of a derived class, and displays them joined by colons.
    name = classification.get("name") or ": ".join(classification.get("names", ()))
    return str(name or properties.get("name") or "")
