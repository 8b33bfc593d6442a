"""Each patch's attention, and its exact contribution to a slide's decision where one exists.

Attention pooling with a linear head gives the margin Σ wᵢ mᵢ, where wᵢ is a patch's attention
weight and mᵢ is the margin of that patch alone. The terms wᵢ mᵢ are the contributions. They are
reported only if they sum to the whole slide's margin, so the model's code need not be known.
"""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import scipy

from bagshift.core.errors import InputError
from bagshift.inference.encoded_slide import EncodedSlide
from bagshift.models.architectures.attention import AttentionState
from bagshift.selection.views import Rows, Views
from bagshift.stats.sample import Floats

SUM_TOLERANCE = 1e-4
"""The allowed error of the contributions' sum, relative to the sum of their magnitudes."""
TRIAL_PATCH_COUNT = 8
"""A model that needs a forward pass per patch is first tested for linearity on this many."""


@dataclass(frozen=True, eq=False)
class Attribution:
    """One model's prediction for one bag of N patches, by patch.

    Attributes:
        decision: the name of the decision that is explained. None for a task without decisions.
        runner_up: the name of the best other decision, or None.
        margin: the score of `decision` minus that of `runner_up`, or else the predicted value.
        scores: (N,) attention before the softmax. None if the model has no attention.
        patch_margins: (N,) `margin` for each patch alone. None if `contributions` is.
        contributions: (N,) terms that sum to `margin`. None if the model is not of that form.
    """

    decision: str | None
    runner_up: str | None
    margin: float
    scores: Floats | None
    patch_margins: Floats | None
    contributions: Floats | None


def attribute_slide(slide: EncodedSlide, label: int | None) -> Attribution:
    """Explain the first model's prediction, or its margin for the decision with index `label`.

    Raises:
        InputError: if the model has neither attention nor contributions.
    """
    model, task, rows = slide.fold.models[0], slide.fold.get_decision_task(0), slide.sampler.whole
    whole_outputs = slide.predict_views(0, Views.from_rows([rows]))
    scores, columns = slide.attention(0), [0]
    name = runner_up = None
    if task.decisions:
        ranking = np.argsort(-task.compute_decision_scores(whole_outputs)[0], kind="stable")
        decision = ranking[0] if label is None else label
        columns = [decision, ranking[ranking != decision][0]]
        name, runner_up = (task.decisions[column] for column in columns)
    signs = np.array([1.0, -1.0])[: len(columns)]
    weight_scores = np.zeros((len(rows), 1)) if scores is None else scores[:, None]
    if isinstance(state := slide.states[0], AttentionState) and state.scores.ndim == 2:
        weight_scores = state.scores.double().cpu().numpy()[:, columns]  # A branch per class.

    def select_columns(outputs: Floats) -> Floats:
        return (task.compute_decision_scores(outputs) if task.decisions else outputs)[:, columns]

    def decompose_view(view: Rows, outputs: Floats) -> tuple[Floats, Floats] | None:
        """Return the patch margins and contributions, if they sum to the margin of `outputs`."""
        patch_scores = select_columns(slide.predict_views(0, Views(view, np.arange(len(view) + 1))))
        if not np.isfinite(patch_scores).all():
            return None
        terms = scipy.special.softmax(weight_scores[view], axis=0) * patch_scores * signs
        error = abs(terms.sum() - select_columns(outputs)[0] @ signs)
        is_exact = error <= SUM_TOLERANCE * np.abs(terms).sum()
        return (patch_scores @ signs, terms.sum(1)) if is_exact else None

    decomposition = None
    trial_rows = np.unique(np.linspace(0, len(rows) - 1, TRIAL_PATCH_COUNT).astype(np.int64))
    with suppress(InputError):  # A model may refuse a bag of one patch.
        if task.is_scannable and (
            model.has_cheap_pooling
            or decompose_view(trial_rows, slide.predict_views(0, Views.from_rows([trial_rows])))
        ):
            decomposition = decompose_view(rows, whole_outputs)
    if scores is None and decomposition is None:
        raise InputError(
            f"{model.card.name} has no per-patch attention, and its output is not a sum over "
            "patches. If a module computes attention, return it under the key 'attention'. "
            "A scan maps the predictions of any model by region."
        )
    margin = float(select_columns(whole_outputs)[0] @ signs) if task.is_scannable else np.nan
    patch_margins, contributions = decomposition or (None, None)
    return Attribution(name, runner_up, margin, scores, patch_margins, contributions)
