import numpy as np
import pytest
from pydicom.uid import MicroscopyBulkSimpleAnnotationsStorage
from slides.factories import (
    TISSUE_BOX,
    TISSUE_COORDS,
    read_dataset,
    render_slide,
    write_dicom,
    write_slide,
)

from bagshift.core.errors import InputError
from bagshift.slides.extraction import extract
from bagshift.slides.settings import ExtractSettings
from bagshift.slides.sources import find_sources

SETTINGS = ExtractSettings(encoder="unused")


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    return root


def test_slides_are_found_at_any_depth_with_all_their_files(tmp_path):
    expected = {
        "a": ["a.SVS"],
        "b.1": ["download/b.1.svs"],
        "dicom": ["dicom/0.dcm", "dicom/1.dcm"],
        "h": ["h.vms", "h(0,0).jpg"],
        "m": ["m.mrxs", "m/Data0000.dat", "m/Slidedat.ini"],
    }
    create_files(tmp_path, *(name for names in expected.values() for name in names))
    create_files(tmp_path, "._a.svs", "a.jpg", "download/logs/b.txt")
    (tmp_path / "h.vms").write_text("[Virtual Microscope Specimen]\nImageFile=h(0,0).jpg\n")

    sources, ignored = find_sources(tmp_path, SETTINGS)

    assert {s.id: [str(f.relative_to(tmp_path)) for f in s.files] for s in sources} == expected
    assert [file.name for file in ignored] == ["a.jpg", "b.txt"]


def test_content_hash_covers_companion_files(tmp_path):
    (slide,), _ = find_sources(create_files(tmp_path, "m.mrxs", "m/Data0000.dat"), SETTINGS)
    before = slide.hash_contents()
    (tmp_path / "m/Data0000.dat").write_text("rescanned")
    assert slide.hash_contents() != before


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.svs", "a.ndpi"], "share the id 'a'"),
        (["x/a.svs", "y/A.svs"], "share the id 'a'"),
        (["a.svs", "case/1.png"], "both slides"),
        (["1.png", "2.png"], "one directory per case"),
        ([], "does not exist"),
    ],
)
def test_invalid_source_directories_are_rejected(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        find_sources(create_files(tmp_path / "source", *names), SETTINGS)


@pytest.mark.parametrize("inside", [".", "bags"])
def test_output_inside_source_directory_is_ignored(slide_directory, settings, inside):
    extract(slide_directory, slide_directory / inside, settings)
    result = extract(slide_directory, slide_directory / inside, settings)
    assert (result.skipped, result.failed, result.ignored) == (["a", "b"], {}, [])


def test_dicom_annotation_beside_slide_is_ignored(tmp_path, output_directory, settings):
    write_dicom(tmp_path / "slides/a/1.dcm", MicroscopyBulkSimpleAnnotationsStorage)
    write_dicom(tmp_path / "slides/a/2.dcm", image=render_slide(TISSUE_BOX))
    result = extract(tmp_path / "slides", output_directory, settings, mpp=0.5)
    assert read_dataset(result, "a", "coords").tolist() == TISSUE_COORDS
    assert result.ignored == [tmp_path / "slides/a/1.dcm"]


def test_damaged_dicom_instance_fails_its_slide(tmp_path, output_directory, settings):
    write_dicom(tmp_path / "slides/a/1.dcm", image=render_slide(TISSUE_BOX))
    (tmp_path / "slides/a/2.dcm").write_bytes(b"truncated")
    assert list(extract(tmp_path / "slides", output_directory, settings, mpp=0.5).failed) == ["a"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tag_mpp", "size", "overrides"),
    [
        ("a.tif", 0.5, 300, {}),
        ("a.tif", None, 300, {"mpp": 0.5}),
        ("a.ome.tif", None, 300, {}),
        ("a.tif", None, 5100, {}),
    ],
)
def test_striped_slide_is_rejected_and_not_merged_into_case(
    tmp_path, output_directory, settings, name, tag_mpp, size, overrides
):
    write_slide(
        tmp_path / "slides/site" / name, render_slide(size=(size, size)), tag_mpp, tile=None
    )
    result = extract(tmp_path / "slides", output_directory, settings, **overrides)
    assert (result.written, list(result.failed)) == ([], ["a"])
    assert "striped" in result.failed["a"]


def test_calibrated_camera_images_form_case_on_request(tmp_path, output_directory, settings):
    for name in ("1.tif", "2.tif"):
        write_slide(tmp_path / "cases/a" / name, render_slide(TISSUE_BOX), tile=None)
    result = extract(tmp_path / "cases", output_directory, settings, tiff_as_images=True)
    assert np.char.decode(read_dataset(result, "a", "names").astype(bytes)).tolist() == [
        "1.tif",
        "2.tif",
    ]
    with pytest.raises(InputError, match="applies to slides"):
        extract(tmp_path / "cases", output_directory, settings, tiff_as_images=True, mpp=0.5)


def test_ome_suffix_is_not_part_of_id_and_legacy_bag_is_renamed(
    tmp_path, output_directory, settings
):
    slide = write_slide(tmp_path / "a.ome.tiff", render_slide(TISSUE_BOX))
    features = extract(slide, output_directory, settings).features
    (features / "a.h5").rename(features / "a.ome.h5")
    assert extract(slide, output_directory, settings).skipped == ["a"]
    assert [path.name for path in features.iterdir()] == ["a.h5"]
