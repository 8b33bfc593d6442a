import json
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bagshift.core.errors import InputError
from bagshift.data.annotations import find_annotation_file, find_rows_inside, read_annotations
from bagshift.data.bag import Bag
from bagshift.data.lesions import lesion_overlap, measure_lesions


def make_grid_bag(columns, rows, step, **options):
    coords = np.mgrid[:rows, :columns].reshape(2, -1).T[:, ::-1] * step
    return Bag("a", np.zeros((len(coords), 1)), coords, step=step, **options)


def make_box(x, y, width, height):
    return [[x, y], [x + width, y], [x + width, y + height], [x, y + height]]


def format_geojson(*polygons):
    return json.dumps(
        [
            {
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": rings},
                "properties": {"classification": {"name": group}},
            }
            for group, *rings in polygons
        ]
    )


def format_asap(*polygons):
    text = ""
    for group, ring in polygons:
        points = [f'<Coordinate Order="{i}" X="{x}" Y="{y}"/>' for i, (x, y) in enumerate(ring)]
        # Vertices are sorted by the Order attribute, so the file can list them in any order.
        shuffled = "".join(points[::2] + points[1::2])
        text += f'<Annotation Type="Polygon" PartOfGroup="{group}">'
        text += f"<Coordinates>{shuffled}</Coordinates></Annotation>"
    return f"<ASAP_Annotations><Annotations>{text}</Annotations></ASAP_Annotations>"


RECTANGLES = st.tuples(
    st.integers(0, 29), st.integers(0, 29), st.integers(1, 25), st.integers(1, 25)
)


@given(
    st.lists(st.tuples(st.sampled_from(["_0", "Tumor", "_2"]), RECTANGLES), min_size=1, max_size=6),
    st.sampled_from([10, 15]),
    st.sampled_from([("a.xml", format_asap), ("a.geojson", format_geojson)]),
)
def test_overlap_matches_pixel_count(annotations, footprint, file_format):
    file_name, format_annotations = file_format
    tumour, excluded = np.zeros((2, 60, 60), bool)
    for group, (x, y, width, height) in annotations:
        (excluded if group == "_2" else tumour)[y : y + height, x : x + width] = True
    bag, mask = make_grid_bag(4, 3, 10, footprint=footprint), tumour & ~excluded
    expected = [
        mask[y : y + footprint, x : x + footprint].mean() for x, y in bag.coords.astype(int)
    ]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, file_name)
        path.write_text(
            format_annotations(*((group, make_box(*rectangle)) for group, rectangle in annotations))
        )
        overlap = lesion_overlap(bag, path)
    np.testing.assert_allclose(overlap, expected, atol=1e-12)
    np.testing.assert_array_equal(overlap > 0, np.array(expected) > 0)


def test_holes_are_subtracted_and_invalid_polygons_counted(write_table):
    bow_tie = [[10, 0], [20, 10], [20, 0], [10, 10]]
    text = format_geojson(
        ("Tumor", make_box(0, 0, 10, 10), make_box(2, 2, 5, 2)),
        ("Tumor", bow_tie),
        ("Tumor", [[0, 0], [5, 5]]),
        ("Tumor", [[0, 0], [5, 5], [9, 9]]),
    )
    lesions = measure_lesions(make_grid_bag(3, 1, 10), write_table(text, "a.geojson"))
    assert lesions.overlap.tolist() == pytest.approx([0.9, 0.5, 0])
    assert (lesions.repaired, lesions.skipped) == (1, 2)


def test_unknown_groups_require_role(write_table):
    annotations = [
        ("met", make_box(0, 0, 20, 10)),
        ("fat", make_box(0, 0, 5, 10)),
        ("ink", make_box(10, 0, 20, 10)),
    ]
    path = write_table(format_asap(*annotations), "a.xml")
    with pytest.raises(InputError, match=r"'fat', 'ink', 'met'.*tumour"):
        lesion_overlap(make_grid_bag(3, 1, 10), path)
    overlap = lesion_overlap(
        make_grid_bag(3, 1, 10), path, tumour=["MET"], exclusion="fat", ignore=["ink"]
    )
    assert overlap.tolist() == [0.5, 1, 0]


def test_micrometres_are_converted_and_decimal_commas_read(write_table):
    path = write_table(format_asap(("_1", make_box(20, 0, 2.5, 20))).replace(".", ","), "a.xml")
    assert lesion_overlap(make_grid_bag(2, 1, 10, unit="um", mpp=0.5), path).tolist() == [0, 0.125]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.xml", format_asap(("Tumor", make_box(500, 500, 5, 5))), "touch no patch"),
        ("a.xml", "<Annotations><Region/></Annotations>", "ASAP_Annotations"),
        ("a.xml", format_asap(("Tumor", make_box(0, 0, 5, 5)))[:-9], "not valid ASAP"),
        ("a.geojson", format_geojson(("Tumor", make_box(0, 0, np.nan, 5))), "finite"),
        ("a.geojson", '{"positive": []}', "not valid GeoJSON"),
    ],
)
def test_invalid_annotations_are_rejected(write_table, name, text, message):
    with pytest.raises(InputError, match=message):
        lesion_overlap(make_grid_bag(3, 1, 10), write_table(text, name))


def test_region_selects_patches_by_centre(write_table, tmp_path):
    text = format_geojson(("x", make_box(0, 0, 34, 10)), ("Exclusion", make_box(10, 0, 14, 20)))
    path = write_table(text, "TCGA.1.geojson")
    assert find_annotation_file(tmp_path, "TCGA.1") == path
    assert find_annotation_file(tmp_path, "TCGA") is None
    assert find_rows_inside(make_grid_bag(4, 2, 10), path).tolist() == [0, 2]
    assert find_rows_inside(make_grid_bag(4, 2, 10), path, ignore=["exclusion"]).tolist() == [
        0,
        1,
        2,
    ]
    assert (
        find_rows_inside(make_grid_bag(4, 2, 10), write_table("[]", "none.geojson")).tolist() == []
    )


@pytest.mark.parametrize(
    ("name", "patch_count", "expected_sum"),
    [("test_016", 3051, 2600.45), ("tumor_076", 9653, 8932.13)],
)
def test_public_asap_annotations(public_data, name, patch_count, expected_sum):
    path = public_data / "annotations" / f"{name}.xml"
    overlap = lesion_overlap(make_grid_bag(300, 450, 512), path, tumour=["metastasis"])
    assert (overlap > 0).sum() == patch_count
    assert overlap.sum() == pytest.approx(expected_sum, abs=0.005)


def test_public_qupath_annotations(public_data):
    path = public_data / "annotations/qupath.geojson"
    area = 0
    for feature in json.loads(path.read_text())["features"]:
        if feature["properties"]["name"] == "UT":
            x, y = np.array(feature["geometry"]["coordinates"][0], float).T
            area += abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2
    overlap = lesion_overlap(make_grid_bag(100, 100, 512), path, tumour=["UT"], ignore=["I"])
    assert overlap.sum() * 512**2 == pytest.approx(area)


@pytest.mark.slow
def test_camelyon16_tumour_patch_counts(public_data):
    directory = public_data / "camelyon16_lesions"
    for row in pd.read_csv(directory / "expected.csv").itertuples():
        with h5py.File(directory / "coords" / f"{row.slide_id}.h5") as file:
            bag = Bag(row.slide_id, np.zeros((row.patches, 1)), file["coords"][()], step=512)
        overlap = lesion_overlap(bag, find_annotation_file(directory / "annotations", row.slide_id))
        assert (overlap > 0).sum() == row.tumor_patches


@pytest.mark.parametrize(
    "detection_fields",
    [
        {"properties": {"objectType": "cell", "classification": {"name": "Tumor"}}},
        {"properties": {"object_type": "detection", "classification": {"name": "Immune"}}},
        {"properties": {"objectType": "tile"}},
        {"id": "PathCellObject"},
    ],
)
def test_qupath_detections_are_ignored(write_table, detection_fields):
    annotations, detection = json.loads(
        format_geojson(("Tumor", make_box(0, 0, 5, 10)), ("Tumor", make_box(12, 2, 6, 6)))
    )
    path = write_table(json.dumps([annotations, detection | detection_fields]), "a.geojson")
    assert lesion_overlap(make_grid_bag(2, 1, 10), path).tolist() == [0.5, 0]
    assert find_rows_inside(make_grid_bag(2, 1, 10), path).tolist() == [0]
    with pytest.raises(InputError, match="only objects that QuPath detected"):
        read_annotations(write_table(json.dumps([detection | detection_fields]), "a.geojson"))


def format_aperio(**layers):
    text = ""
    for number, (name, regions) in enumerate(layers.items(), start=1):
        text += f'<Annotation Id="{number}" Name="{name.strip("_")}"><Attributes/><Regions>'
        for region_type, negative, ring in regions:
            points = "".join(f'<Vertex X="{x}" Y="{y}" Z="0"/>' for x, y in ring)
            text += f'<Region Type="{region_type}" NegativeROA="{negative}" Text="">'
            text += f"<Vertices>{points}</Vertices></Region>"
        text += "</Regions></Annotation>"
    return f'<Annotations MicronsPerPixel="0.25">{text}</Annotations>'


def test_imagescope_layers_holes_and_shapes(write_table):
    tumour = [
        (0, 0, make_box(0, 0, 10, 10)),
        (0, 1, make_box(1, 1, 8, 5)),
        (1, 0, make_box(2, 2, 2, 2)),
        (2, 0, [[10, 0], [20, 10]]),
        (1, 0, [[20, 0], [25, 10]]),
        (4, 0, [[30, 0], [39, 9]]),
    ]
    text = format_aperio(
        Tumor=tumour, _=[(0, 0, make_box(30, 0, 10, 10)), (0, 1, make_box(20, 0, 12, 10))]
    )
    path, bag = write_table(text, "a.xml"), make_grid_bag(4, 1, 10)
    with pytest.raises(InputError, match="'Layer 2'"):
        lesion_overlap(bag, path)
    overlap = lesion_overlap(bag, path, tumour=["Layer 2"])
    assert overlap.tolist() == pytest.approx([0.64, np.pi / 4, 0.5, 0.8], abs=1e-4)


@pytest.mark.parametrize("name", ["é.1.svs.geojson", "e\u0301.1.ome.tif.json", "é.1.NDPI.XML"])
def test_annotation_file_name_can_include_slide_extension(write_table, tmp_path, name):
    path = write_table("", name)
    assert find_annotation_file(tmp_path, "é.1") == path
    write_table("", "é.1.geojson")
    with pytest.raises(InputError, match="several annotation files"):
        find_annotation_file(tmp_path, "é.1")
