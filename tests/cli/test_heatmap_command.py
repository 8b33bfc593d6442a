import h5py
import pandas as pd
import pytest
from factories import make_cohort, make_model

import bagshift
from bagshift.models.checkpoint import save_model


def test_command_writes_the_chosen_slides_as_python_does(run_command, tmp_path):
    cohort, model = make_cohort(slides=3), make_model()
    (tmp_path / "features").mkdir()
    for bag in cohort:
        with h5py.File(tmp_path / f"features/{bag.id}.h5", "w") as file:
            file["features"], file["coords"] = bag.features, bag.coords
    save_model(model, tmp_path / "model.safetensors")
    status, output = run_command(
        *("heatmap", "--model", tmp_path / "model.safetensors", "--out", tmp_path / "out"),
        *("--features", tmp_path / "features", "--slide", "s001"),
        *("--classes", "low,high", "--explain", "high"),
    )
    assert (status, output) == (0, f"Heatmaps of 1 slide: {tmp_path / 'out'}\n")
    names = sorted(path.name for path in (tmp_path / "out").glob("s*"))
    assert names == ["s001.csv", "s001.geojson", "s001.png"]
    expected = bagshift.heatmap(model, cohort["s001"], label=1).table["contribution"]
    assert list(pd.read_csv(tmp_path / "out/s001.csv")["contribution"]) == pytest.approx(expected)
