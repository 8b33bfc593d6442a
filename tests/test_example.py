"""The tutorial's script, on a synthetic map and on the public ones."""

import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import bagshift
from examples import tcga_brca_bags

SLIDE = "TCGA-AA-0001-01Z-00-DX1"


def run_script(monkeypatch, maps, output_directory):
    monkeypatch.setattr(sys, "argv", ["tcga_brca_bags.py", str(maps), str(output_directory)])
    tcga_brca_bags.main()


def load_output_cohort(directory):
    return bagshift.load_cohort(
        directory / "features",
        directory / "labels.csv",
        label_column="cancer_group",
        classes="low,high",
    )


@pytest.fixture
def maps(tmp_path):
    pixels = np.zeros((9, 13, 3), np.uint8)
    pixels[:4, :4] = 0, 255, 255  # All cancer.
    pixels[4:6, 8:12] = 255, 255, 255  # Half tissue, with cancer and lymphocytes.
    pixels[4:5, :4] = 0, 255, 255  # Too little tissue.
    pixels[:, 12] = 0, 255, 255  # Past the last whole patch.
    (directory := tmp_path / "maps").mkdir()
    Image.fromarray(pixels).save(directory / f"{SLIDE}.png")
    Image.new("RGB", (8, 8)).save(directory / "TCGA-AA-0002-01Z-00-DX1.png")
    (directory / "TCGA-AA-0003-01Z-00-DX1.png").write_bytes(b"truncated")
    return directory


def test_map_becomes_a_bag_and_unusable_maps_are_reported(maps, tmp_path, monkeypatch, capsys):
    run_script(monkeypatch, maps, tmp_path / "out")
    [bag] = cohort = load_output_cohort(tmp_path / "out")
    assert bag.features.tolist() == [[1, 0, 0, 0], [0.5, 1, 0.5, 0.5]]
    assert bag.micrometres().tolist() == [[0, 0], [400, 200]]
    assert bag.step == 400
    row = cohort.table.iloc[0]
    assert (row.patient_id, row.label, row.til_group) == ("TCGA-AA-0001", "high", "high")
    assert float(row.cancer_percent) == 75
    stdout = capsys.readouterr().out
    assert "0002-01Z-00-DX1.png, which shows no tissue" in stdout
    assert "0003-01Z-00-DX1.png, which cannot be read" in stdout


@pytest.mark.parametrize(("source", "cause"), [("maps", "already exists"), (".", "holds no")])
def test_invalid_directory_is_refused(maps, tmp_path, monkeypatch, capsys, source, cause):
    with pytest.raises(SystemExit):
        run_script(monkeypatch, tmp_path / source, tmp_path)
    assert cause in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [maps]


def test_split_is_by_patient_and_half_of_them_train():
    slides = [f"TCGA-AA-{patient:04}-01Z-00-DX{n}" for patient in range(2000) for n in (1, 2)]
    table = pd.DataFrame(map(tcga_brca_bags.assign_split, slides))
    assert table.groupby("patient_id").split.nunique().tolist() == [1] * 2000
    fractions = table.split.value_counts(normalize=True).to_dict()
    assert fractions == pytest.approx({"train": 0.5, "val": 0.25, "test": 0.25}, abs=0.03)


def test_public_maps_give_the_recorded_bags_and_labels(public_data, tmp_path, monkeypatch):
    source = public_data / "tcga_brca_maps"
    run_script(monkeypatch, source / "pictures", tmp_path / "out")
    actual = pd.read_csv(tmp_path / "out/labels.csv", index_col="slide_id")
    recorded = pd.read_csv(source / "labels.csv", index_col="slide_id").loc[actual.index]
    columns = ["patient_id", "cancer_percent", "til_group"]
    assert len(actual) == 6
    pd.testing.assert_frame_equal(actual[columns], recorded[columns])
    for bag in load_output_cohort(tmp_path / "out"):
        expected = bagshift.read_bag(source / f"features/{bag.id}.h5")
        np.testing.assert_array_equal(bag.features, expected.features)
        np.testing.assert_array_equal(bag.coords, expected.coords)
