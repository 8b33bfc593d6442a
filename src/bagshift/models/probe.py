"""A slide encoder and an estimator fitted to its embeddings, as one model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import joblib
import numpy as np
import torch
from torch import Tensor

from bagshift.core.errors import InputError
from bagshift.models.adapter.wrapper import wrap_model
from bagshift.models.base import MILModel
from bagshift.models.derived import MIN_LOG_PROBABILITY, DerivedModel
from bagshift.selection.views import Views


def probe(encoder: Callable[..., Any], estimator: Any) -> MILModel:
    """Combine a slide encoder, such as TITAN, PRISM or CHIEF, and a probe into one model.

    Args:
        encoder: a module or function from a bag's features to one embedding. It is called like any
            model, so it may take a batch, coordinates, the patch size or TRIDENT's dictionary.
        estimator: a fitted scikit-learn classifier, regressor or pipeline. A classifier names the
            classes. One without `predict_proba` gives its `decision_function` as the logits.

    Raises:
        InputError: if `estimator` is not fitted, or is a multi-label classifier.
    """
    return Probe(wrap_model(encoder).for_task("embedding"), estimator)


class Probe(DerivedModel):
    """The outputs are log probabilities (V, classes), or a regressor's values (V, targets)."""

    def __init__(self, encoder: MILModel, estimator: Any) -> None:
        from sklearn.utils.validation import check_is_fitted

        name = type(estimator).__name__
        try:
            check_is_fitted(estimator)
        except (TypeError, ValueError) as error:
            raise InputError(f"A probe needs a fitted scikit-learn estimator. {error}") from error
        labels = getattr(estimator, "classes_", None)
        methods = ("predict",) if labels is None else ("predict_proba", "decision_function")
        method = next((method for method in methods if hasattr(estimator, method)), None)
        if method is None or isinstance(labels, list):
            raise InputError(f"A probe needs a classifier of one label or a regressor, not {name}.")
        output_count = len(labels) if labels is not None and method == "predict_proba" else None
        super().__init__([encoder], output_count, estimator=joblib.hash(estimator))
        self.estimator, self.method = estimator, method
        final_step = estimator.steps[-1][1] if hasattr(estimator, "steps") else estimator
        task = "survival" if type(final_step).__module__.startswith("sksurv.") else "regression"
        self.card = replace(
            encoder.card,
            name=f"{name} on {encoder.card.name}",
            classes=None if labels is None else _get_class_names(labels),
            task=task if labels is None else None,
            embeds=False,
        )

    def pool(self, state: Any, views: Views) -> Tensor:
        embeddings = self.members[0].pool(state[0], views).detach().cpu().numpy()
        expected_dim = getattr(self.estimator, "n_features_in_", embeddings.shape[1])
        if expected_dim != embeddings.shape[1]:
            raise InputError(
                f"{self.card.name}: the estimator was fitted to {expected_dim} features, but the "
                f"encoder gives {embeddings.shape[1]}. Fit it to this encoder's embeddings."
            )
        predictions = getattr(self.estimator, self.method)(self._add_feature_names(embeddings))
        outputs = torch.from_numpy(np.array(predictions, np.float64)).reshape(len(views), -1)
        return (
            outputs.log().clamp(min=MIN_LOG_PROBABILITY)
            if self.method == "predict_proba"
            else outputs
        )

    def for_task(self, task: str) -> MILModel:
        return self

    def _add_feature_names(self, embeddings: np.ndarray) -> Any:
        """Return a DataFrame if the estimator was fitted to one, since it warns otherwise."""
        import pandas as pd

        names = getattr(self.estimator, "feature_names_in_", None)
        return embeddings if names is None else pd.DataFrame(embeddings, columns=names)


def _get_class_names(labels: np.ndarray) -> tuple[str, ...] | None:
    """Return the labels as text, or None if they are the class indices 0, 1, 2 and so on."""
    if labels.dtype.kind in "biuf" and np.array_equal(labels, np.arange(len(labels))):
        return None
    return tuple(
        f"{label:g}" if isinstance(label, float) else str(label) for label in labels.tolist()
    )
