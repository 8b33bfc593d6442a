"""A pyfunc model made of code and safetensors, which loads where BagShift is not installed."""

import importlib.metadata
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mlflow.models import Model, ModelSignature
from mlflow.types import ParamSchema, ParamSpec, Schema, TensorSpec

from bagshift.core.errors import InputError
from bagshift.data.bag import Bag
from bagshift.models.base import MILModel
from bagshift.models.checkpoint import CHECKPOINT_FILE, save_model
from bagshift.selection.views import Views
from bagshift.tasks.decision_rule import DecisionRule

SERVING_FORMAT = 2
"""Increment it when served.py returns something else for a model that is already registered."""
SOURCE_DIRECTORY = "source"
"""A copy of the code in the checkpoint of a user's module, to read before trusting it."""
SERVED_CODE = Path(__file__).with_name("served.py")
METADATA_FIELDS = ("classes", "task", "threshold", "positive", "output_thresholds")
REQUIREMENTS = (
    *("chardet", "filelock", "h5py", "lazy-loader", "numpy", "pandas", "pydantic"),
    *("python-calamine", "safetensors", "scipy", "torch", "xxhash"),
)
"""The distributions that served.py imports, directly or not. MLflow adds itself."""
TEST_SCRIPT = """
import sys, mlflow.pyfunc, numpy as np
inputs = dict(np.load("inputs.npz"))
model = mlflow.pyfunc.load_model(sys.argv[1])
np.save("outputs.npy", model.predict(inputs if "coords" in inputs else inputs["features"]))
"""
TEST_PATCH_COUNT = 256


def package_model(model: MILModel, rule: DecisionRule, directory: Path) -> Path:
    """Write a pyfunc model under the empty `directory`, test it, and return its path.

    Raises:
        InputError: if the packaged model does not predict what `model` and `rule` do.
    """
    checkpoint_directory, model_directory = directory / "checkpoint", directory / "model"
    save_model(model, checkpoint_directory / CHECKPOINT_FILE)
    if (source := model.card.source) is not None:
        source.write(checkpoint_directory / SOURCE_DIRECTORY)
    artifacts = {
        "weights" if path.name == CHECKPOINT_FILE else path.name: str(path)
        for path in checkpoint_directory.iterdir()
    }
    with warnings.catch_warnings():
        # MLflow warns about its own type hints, and asks for an example: a patient's features.
        warnings.filterwarnings("ignore", "(?s).*(type hint|input example)")
        import mlflow.pyfunc

        mlflow.pyfunc.save_model(
            str(model_directory),
            python_model=str(SERVED_CODE),
            artifacts=artifacts,
            code_paths=[str(SERVED_CODE.parents[1])],
            model_config={"task": rule.kind, "task_settings": rule.to_dict()},
            signature=_make_signature(model),
            metadata={name: getattr(model.card, name) for name in METADATA_FIELDS},
            pip_requirements=_list_requirements(model),
        )
        _remove_local_paths(model_directory / "MLmodel")
        _check_prediction(model_directory, model, rule)
    return model_directory


def was_served_correctly(model: MILModel, rule: DecisionRule) -> bool:
    """Return whether the served.py of releases 0.1.0 and 0.2.0 returns the audited scores."""
    if rule.kind == "survival":
        return model.n_outputs == 1 and not model.needs_coords
    return rule.kind in ("binary", "multiclass", "ordinal", "regression") and not model.needs_coords


def get_feature_dim(model: MILModel) -> int:
    """Return D, which the card of a user's module records."""
    spec = model.card.feature_spec
    return model.n_features or (spec.feature_dim if spec else 0)


def _list_requirements(model: MILModel) -> list[str]:
    """Pin what served.py imports, and the distributions that a user's module imports."""
    names = set(REQUIREMENTS)
    if (source := model.card.source) is not None:
        distributions = importlib.metadata.packages_distributions()
        imports = source.list_imports() - {"bagshift"}
        names |= {name for module in imports for name in distributions.get(module, ())}
    return [f"{name}=={importlib.metadata.version(name).split('+')[0]}" for name in sorted(names)]


def _make_signature(model: MILModel) -> ModelSignature:
    inputs = [TensorSpec(np.dtype("float32"), (-1, get_feature_dim(model)))]
    if model.needs_coords:
        inputs = [
            TensorSpec(np.dtype("float32"), (-1, get_feature_dim(model)), "features"),
            TensorSpec(np.dtype("float64"), (-1, 2), "coords"),
        ]
    params = [
        ParamSpec("decision", "boolean", False),
        ParamSpec("slide_id", "string", ""),
        ParamSpec("cap", "long", model.card.training.get("cap") or 0),
    ]
    outputs = [TensorSpec(np.dtype("float64"), (-1,))]
    return ModelSignature(Schema(inputs), Schema(outputs), ParamSchema(params))


def _remove_local_paths(path: Path) -> None:
    """Remove the source path that MLflow records for each file, and does not need to load it."""
    description = Model.load(str(path))
    flavor = description.flavors["python_function"]
    flavor["model_code_path"] = SERVED_CODE.name
    for artifact in flavor["artifacts"].values():
        artifact["uri"] = Path(artifact["uri"]).name
    description.save(str(path))


def _check_prediction(model_directory: Path, model: MILModel, rule: DecisionRule) -> None:
    """Load the packaged model, and compare it with `model` on a random bag."""
    rng, model = np.random.default_rng(0), model.to_device(torch.device("cpu"))
    model = model if rule.task.classes else model.for_task(rule.kind)
    features = rng.random((TEST_PATCH_COUNT, get_feature_dim(model)), np.float32)
    coords = 256.0 * np.stack(np.divmod(np.arange(TEST_PATCH_COUNT), 16), axis=1)
    bag = Bag("request", features, coords, unit=model.coords_unit or "um")
    inputs = {"features": features} | ({"coords": coords} if model.needs_coords else {})
    predict = _predict_in_process if model.card.source is None else _predict_in_subprocess
    try:
        with torch.inference_mode():
            raw_outputs = model.pool(model.encode_bag(bag), Views.from_rows([np.arange(len(bag))]))
        expected = rule.predict(rule.validate_outputs(model, raw_outputs, "test")[0]).scores
        np.testing.assert_allclose(predict(model_directory, inputs), expected, rtol=1e-4, atol=1e-6)
    except Exception as error:
        raise InputError(
            f"{model.card.name or 'The model'} was not registered, because its MLflow model fails "
            f"on a test bag: {error}"
        ) from error
    shutil.rmtree(model_directory / "__pycache__", ignore_errors=True)


def _predict_in_process(model_directory: Path, inputs: dict[str, Any]) -> Any:
    import mlflow.pyfunc

    original_path = sys.path  # MLflow prepends the model's code to it.
    try:
        model = mlflow.pyfunc.load_model(str(model_directory))
        return model.predict(inputs if "coords" in inputs else inputs["features"])
    finally:
        sys.path = original_path


def _predict_in_subprocess(model_directory: Path, inputs: dict[str, Any]) -> Any:
    """Use a new process in another directory, where code that was not stored cannot be found."""
    directory = model_directory.parent
    np.savez(directory / "inputs.npz", **inputs)
    command = [sys.executable, "-B", "-c", TEST_SCRIPT, str(model_directory)]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    if process.returncode:
        raise RuntimeError(process.stderr.strip().rpartition("\n")[2])
    return np.load(directory / "outputs.npy")
