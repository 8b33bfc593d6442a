"""A Leica slide whose scanned region starts inside level 0. QuPath counts from that region."""

import json

import numpy as np
import pytest
import shapely
import tifffile
from slides.factories import TISSUE_BOX, render_slide, save_encoder

import bagshift
from bagshift.data.annotations import find_rows_inside
from bagshift.data.store import write_bag
from bagshift.slides.extraction import extract
from bagshift.slides.settings import ExtractSettings

LEFT, TOP, WIDTH, HEIGHT, NANOMETRES = 256, 512, 1280, 1024, 500
DESCRIPTION = f"""<?xml version="1.0"?>
<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
<collection sizeX="{2048 * NANOMETRES}" sizeY="{2048 * NANOMETRES}"><image>
<device model="Leica SCN400" version="1"/>
<pixels><dimension sizeX="{WIDTH}" sizeY="{HEIGHT}" r="0" ifd="0"/></pixels>
<view sizeX="{WIDTH * NANOMETRES}" sizeY="{HEIGHT * NANOMETRES}"
      offsetX="{LEFT * NANOMETRES}" offsetY="{TOP * NANOMETRES}"/>
<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>
<illuminationSettings><illuminationSource>brightfield</illuminationSource>
</illuminationSettings></scanSettings>
</image></collection></scn>"""


@pytest.fixture(scope="module")
def bag(tmp_path_factory):
    """Extracted, and then stored as a study would."""
    directory = tmp_path_factory.mktemp("leica")
    pixels, tags = (
        np.asarray(render_slide(TISSUE_BOX)),
        {"description": DESCRIPTION, "metadata": None},
    )
    tifffile.imwrite(directory / "a.scn", pixels, bigtiff=True, tile=(256, 256), **tags)
    settings = ExtractSettings(encoder=str(save_encoder(directory / "encoder")), mpp=0.5)
    features = extract(directory / "a.scn", directory / "out", settings).features
    write_bag(directory / "a.h5", bagshift.read_bag(features / "a.h5"))
    return bagshift.read_bag(directory / "a.h5")


def test_qupath_annotation_is_offset_by_bounds_origin(bag, tmp_path):
    annotation = json.loads(shapely.to_geojson(shapely.box(256, 256, 512, 512)))
    path = tmp_path / "a.geojson"
    tumour = {"type": "Feature", "geometry": annotation, "properties": {"classification": "Tumor"}}
    path.write_text(json.dumps(tumour))
    expected = (bag.coords == (LEFT + 256, TOP + 256)).all(axis=1)
    assert expected.sum() == 1
    assert bagshift.lesion_overlap(bag, path).tolist() == expected.tolist()
    assert find_rows_inside(bag, path).tolist() == np.flatnonzero(expected).tolist()


def test_scan_geojson_is_relative_to_bounds_origin(bag, tmp_path):
    bagshift.scan(lambda x: 50 * x[:, :2].mean(0) - 9, bag, size=4).save_geojson(tmp_path / "a")
    assert shapely.from_geojson((tmp_path / "a").read_text()).bounds == TISSUE_BOX
