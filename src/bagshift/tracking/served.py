"""The code of a registered model, which MLflow stores and runs in place of a pickle.

A stored copy runs against the installed package if `bagshift` was imported first. So every name
that this file uses is part of the stored format.
"""

from contextlib import nullcontext
from threading import Lock
from typing import Any

import numpy as np
import torch
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel

from bagshift import Bag, InputError
from bagshift.models.checkpoint import read_model
from bagshift.selection.sampler import Sampler
from bagshift.selection.views import Views
from bagshift.tasks.decision_rule import DecisionRule


class ServedModel(PythonModel):
    """Predicts one bag as an audit predicts its reference view."""

    def load_context(self, context: Any) -> None:
        config = context.model_config
        self.rule = DecisionRule.from_dict(config["task"], config["task_settings"])
        # MLflow runs this stored file, so whoever loads it already trusts the version's code.
        model = read_model(context.artifacts["weights"], trust_code=True)
        self.model = model if self.rule.task.classes else model.for_task(self.rule.kind)
        self.lock = nullcontext() if model.thread_safe else Lock()

    # MLflow warns about any wider annotation of `model_input`.
    def predict(self, context: Any, model_input: np.ndarray, params: Any = None) -> Any:
        """Return the bag's (K,) float64 class probabilities, value, risk or embedding.

        Args:
            context: MLflow's context.
            model_input: (N, D) float32 features. A model that takes coordinates needs a dictionary
                of `features` and of (N, 2) float64 `coords`, in the model's unit.
            params: with `decision`, return a dictionary of `scores`, `decision` and `name`. With
                `slide_id`, read the same `cap` patches as an audit of that slide.

        Raises:
            MlflowException: for invalid input, which a scoring server answers with status 400.
        """
        inputs = model_input if isinstance(model_input, dict) else {"features": model_input}
        inputs = {name: np.array(inputs[name]) for name in ("features", "coords") if name in inputs}
        try:
            slide_id = params["slide_id"] or "request"
            unit = self.model.coords_unit or "um"
            bag = Bag(slide_id, inputs.get("features"), inputs.get("coords"), unit=unit)
            if params["cap"] < 0:
                raise InputError(f"cap must be 0, for no cap, or positive, not {params['cap']}.")
            rows = Sampler(bag, cap=params["cap"]).stored if params["slide_id"] else None
            with self.lock, torch.inference_mode():
                state = self.model.encode_bag(bag, rows)
                whole_view = Views.from_rows([np.arange(len(bag if rows is None else rows))])
                raw_outputs = self.model.pool(state, whole_view)
            [outputs] = self.rule.validate_outputs(self.model, raw_outputs, bag.id)
        except InputError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from error
        prediction = self.rule.predict(outputs)
        scores = prediction.scores.astype(np.float64)
        if params["decision"]:
            return {"scores": scores, "decision": prediction.decision, "name": prediction.name}
        return scores


set_model(ServedModel())
