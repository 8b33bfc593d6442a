"""Study directories that releases 0.1.0 and 0.2.0 wrote, with their dvc.yaml and MLflow store."""

import json
import sys
import tarfile
from contextlib import chdir
from pathlib import Path

import factories
import numpy as np
import pandas as pd
import pytest
from study import studies

import bagshift
from bagshift.core.atomic_io import read_json
from bagshift.study import layout

ARCHIVES = {
    "0.1.0": Path(__file__).with_name("released") / "study.tar.xz",
    "0.2.0": Path(__file__).parents[1] / "released/v0_2_0/study.tar.xz",
}
AUDIT = layout.EVALUATION / layout.AUDIT
PREDICT_SCRIPT = """
import bagshift.models.checkpoint, mlflow
mlflow.set_tracking_uri("sqlite:///mlruns/mlflow.db")
features = bagshift.read_bag("data/features/s63.h5").features
print(mlflow.pyfunc.load_model("models:/tiny/1").predict(features).tolist())
"""


def extract_study(release, directory):
    with tarfile.open(ARCHIVES[release]) as archive:
        archive.extractall(directory, filter="data")
    return directory / "study"


@pytest.mark.slow
@pytest.mark.parametrize("release", ARCHIVES)
def test_registered_model_loads_and_predicts_what_was_audited(release, tmp_path):
    directory = extract_study(release, tmp_path)
    predictions = pd.read_parquet(directory / AUDIT / "predictions.parquet")
    row = predictions.query("slide_id == 's63' and selector == 'reference'")
    with chdir(directory):
        model = bagshift.load_model("models:/tiny/1")
        bag = bagshift.read_bag("data/features/s63.h5")
    environment = studies.make_environment(MLFLOW_DISABLE_TELEMETRY="true")
    output = studies.run_program(directory, sys.executable, "-c", PREDICT_SCRIPT, env=environment)
    actual = [
        factories.predict_probabilities(model, bag, slice(None)),
        json.loads(output.splitlines()[-1]),
    ]
    np.testing.assert_allclose(actual, [np.ravel(row[["prob_0", "prob_1"]])] * 2, atol=1e-5)


@pytest.mark.parametrize("release", [pytest.param("0.1.0", marks=pytest.mark.slow), "0.2.0"])
def test_repro_gives_the_same_results_and_keeps_the_mlflow_store(release, tmp_path):
    def read_registry():
        return [
            studies.query_mlflow(directory, f"SELECT {columns} FROM {table} ORDER BY 1")
            for columns, table in [
                ("version, run_id", "model_versions"),
                ("alias, version", "registered_model_aliases"),
            ]
        ]

    directory = extract_study(release, tmp_path)
    if release == "0.2.0":
        # With a stopping rule it would set aside calibration patients, and so train again.
        studies.edit_params(directory, evaluate={"adaptive": None})
    expected = pd.read_csv(directory / AUDIT / "contrasts.csv")
    (runs, _), registry = studies.summarize_mlflow(directory), read_registry()
    assert "is @audited" in studies.run_program(directory, "dvc", "repro")
    # If this fails, training has changed: raise the version of the weights in study/inputs.py.
    actual = pd.read_csv(directory / AUDIT / "contrasts.csv").merge(expected.iloc[:, :3])
    pd.testing.assert_frame_equal(actual[expected.columns], expected, atol=1e-4)
    assert read_json(directory / layout.METRICS)["alpha"] == 0.5
    assert runs.items() <= studies.summarize_mlflow(directory)[0].items()
    if release == "0.2.0":
        assert read_registry() == registry
