"""Exact worst cases for attention pooling with a linear head.

Such a model gives a view S the logits Σ w_i z_i / Σ w_i over i in S, with w = exp(score), and
neither w_i nor z_i depends on S. So its margin over a rival class is the weighted mean of the patch
margins g_i = z_i[class] − z_i[rival], which can be minimised without enumerating the views.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import ArrayLike

from bagshift.core.errors import InputError
from bagshift.inference.encoded_slide import EncodedSlide
from bagshift.models.architectures.attention import LinearAttention
from bagshift.models.base import MILModel, to_class_logits
from bagshift.selection.views import Rows
from bagshift.stats.sample import Floats
from bagshift.tasks.base import Task

BISECTION_STEPS = 52
"""Each step gains one bit, and this is the width of a float64 mantissa."""


@dataclass(frozen=True, eq=False)
class Certificate:
    """The exact worst case of one slide's prediction, over every subset of its patches.

    A regression or survival model without a threshold makes no decision. Its `target` and
    `predicted` are -1, its `min_margin` is NaN, and `worst_rows` attains `min_value`.
    """

    target: int
    """The index of the class whose margin is certified: the label if given, else `predicted`."""
    predicted: int
    """The index of the class predicted for the full bag. A tie goes to the lower index."""
    min_margin: float
    """The minimum of (target's logit − largest other logit) over all views of the given size."""
    worst_rows: Rows
    """(size,) the ascending row indices of a view that attains `min_margin`."""
    deletions_to_flip: int | None
    """The fewest patches whose deletion changes `predicted`. None if no deletion changes it."""
    deleted_rows: Rows
    """(deletions_to_flip,) the row indices of those patches. Empty if there are none."""
    min_value: float | None = None
    """The minimum output over all views of the given size. None for several outputs."""
    max_value: float | None = None
    """The maximum output over all views of the given size. None for several outputs."""


NO_DECISION = Certificate(-1, -1, np.nan, np.arange(0), None, np.arange(0))
"""The decision fields of a model that makes no decision."""


def can_certify(model: MILModel, task: Task) -> bool:
    return isinstance(model, LinearAttention) and task.is_certifiable(model)


def certify_slide(
    slide: EncodedSlide, model_index: int, size: int, target: int | None
) -> Certificate:
    """Return one model's certificate for views of `size` patches of the reference bag.

    `target` is an index into the task's decisions, or None for the predicted one.
    """
    task = slide.fold.get_decision_task(model_index)
    state, rows = slide.states[model_index], slide.state_rows
    scores = state.scores.cpu().numpy()[rows].astype(np.float64)
    outputs = slide.convert_outputs(model_index, state.logits.cpu()[rows])
    certificate = NO_DECISION
    if task.decisions:
        # Classes outside this model's class group have a score of -inf, and are not rivals.
        decision_scores = task.compute_decision_scores(outputs)
        classes = np.flatnonzero(np.isfinite(decision_scores[0]))
        target_index = None if target is None else classes.tolist().index(target)
        certificate = certify_state(scores, decision_scores[:, classes], size, target_index)
        certificate = replace(
            certificate,
            target=int(classes[certificate.target]),
            predicted=int(classes[certificate.predicted]),
        )
    if outputs.shape[1] > 1:
        return certificate
    (min_value, min_rows), (negated_max, _) = (
        _find_min_view(scores, sign * outputs[:, 0], min(size, len(rows))) for sign in (1, -1)
    )
    worst_rows = certificate.worst_rows if task.decisions else np.sort(min_rows)
    return replace(certificate, min_value=min_value, max_value=-negated_max, worst_rows=worst_rows)


def certify_state(
    scores: ArrayLike, logits: ArrayLike, size: int, target: int | None = None
) -> Certificate:
    """Return the worst view of `size` patches, and the fewest deletions that change the decision.

    Args:
        scores: (N,) attention scores before the softmax.
        logits: (N, outputs) the head's logits for each patch.
        size: The number of patches in a view. A smaller bag has one view: itself.
        target: The index of the class to certify. By default, the predicted class.

    Raises:
        InputError: if a shape is wrong, a value is not finite, or an integer is out of range.
    """
    attention = np.asarray(scores, np.float64)
    class_logits = to_class_logits(torch.from_numpy(np.array(logits, np.float64))).numpy()
    _check_arguments(attention, class_logits, size, target)
    predicted = _predict_class(attention, class_logits)
    target = predicted if target is None else int(target)

    min_margin, worst_rows = np.inf, np.arange(0)
    deletions = []
    for rival in range(class_logits.shape[1]):
        if rival != target:
            margins = class_logits[:, target] - class_logits[:, rival]
            view = _find_min_view_below(attention, margins, min(size, len(margins)), min_margin)
            min_margin, worst_rows = view or (min_margin, worst_rows)
        if rival != predicted:
            margins = class_logits[:, predicted] - class_logits[:, rival]
            deletions.append(_find_min_deletion(attention, margins, rival < predicted))
    deleted = min((rows for rows in deletions if rows is not None), key=len, default=None)
    return Certificate(
        target=target,
        predicted=predicted,
        min_margin=min_margin,
        worst_rows=np.sort(worst_rows),
        deletions_to_flip=None if deleted is None else len(deleted),
        deleted_rows=np.arange(0) if deleted is None else np.sort(deleted),
    )


def _check_arguments(scores: Floats, logits: Floats, size: int, target: int | None) -> None:
    if scores.ndim != 1 or logits.ndim != 2 or not 0 < len(scores) == len(logits):
        raise InputError(
            f"Give scores (N,) and logits (N, outputs), not {scores.shape} and {logits.shape}."
        )
    if not (np.isfinite(scores).all() and np.isfinite(logits).all()):
        raise InputError("Some scores or logits are NaN or infinite. Check the features.")
    if not isinstance(size, int | np.integer) or size < 1:
        raise InputError(f"must be an integer of at least 1, not {size!r}.", parameter="size")
    if target is not None and target not in range(logits.shape[1]):
        raise InputError(
            f"must be a class index from 0 to {logits.shape[1] - 1}, not {target!r}.",
            parameter="label",
        )


def _predict_class(scores: Floats, logits: Floats) -> int:
    """Return the argmax by the sums of `_find_min_deletion`, so that the two agree at a tie."""
    best = 0
    for rival in range(1, logits.shape[1]):
        rows = _find_min_deletion(scores, logits[:, best] - logits[:, rival], rival_wins_ties=False)
        if rows is not None and not len(rows):
            best = rival
    return best


def _find_min_view_below(
    scores: Floats, margins: Floats, size: int, upper_bound: float
) -> tuple[float, Rows] | None:
    """Return the minimum margin over views of `size` patches, and a view that attains it.

    Return None if it exceeds `upper_bound`. Some view has a margin of at most λ exactly when the
    `size` smallest w (g − λ) sum to at most zero, so this bisects on λ. Dinkelbach's iteration
    would stall where one weight dominates.
    """
    low, high = margins.min(), min(margins.max(), upper_bound)
    best_rows = _find_view_below(scores, margins, size, high)
    if best_rows is None:
        return None
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        rows = _find_view_below(scores, margins, size, middle)
        if rows is None:
            low = middle
        else:
            high, best_rows = middle, rows
    return _compute_weighted_mean(scores[best_rows], margins[best_rows]), best_rows


def _find_min_view(scores: Floats, values: Floats, size: int) -> tuple[float, Rows]:
    view = _find_min_view_below(scores, values, size, np.inf)
    assert view is not None
    return view


def _find_view_below(scores: Floats, margins: Floats, size: int, bound: float) -> Rows | None:
    """Return a view of `size` patches whose margin is at most `bound`, if there is one."""
    excess = margins - bound
    log_magnitudes = _compute_log_magnitudes(scores, excess)
    is_negative = excess < 0
    if np.count_nonzero(is_negative) >= size:
        sort_keys = np.where(is_negative, -log_magnitudes, np.inf)
    else:
        sort_keys = np.where(is_negative, -np.inf, log_magnitudes)
    rows = np.argpartition(sort_keys, size - 1)[:size]
    return rows if _compute_weighted_mean(scores[rows], excess[rows]) <= 0 else None


def _find_min_deletion(scores: Floats, margins: Floats, rival_wins_ties: bool) -> Rows | None:
    """Return the fewest rows whose deletion makes the rival win: those with the largest w g."""
    log_magnitudes = _compute_log_magnitudes(scores, margins)
    positive_rows, negative_rows = np.flatnonzero(margins > 0), np.flatnonzero(margins < 0)
    if not len(negative_rows):
        # The rival can at most tie, on the patches with g = 0, if there are any.
        return positive_rows if rival_wins_ties and len(positive_rows) < len(margins) else None
    positive_rows = positive_rows[np.argsort(log_magnitudes[positive_rows], kind="stable")]
    # Relative to the largest negative term, a term that underflows is negligible and a term that
    # overflows must be deleted. Unlike sums in log space, these sums preserve exact ties.
    shift = scores[negative_rows[log_magnitudes[negative_rows].argmax()]]
    with np.errstate(over="ignore", under="ignore"):
        negative_sum = -(np.exp(scores[negative_rows] - shift) * margins[negative_rows]).sum()
        positive_sums = np.cumsum(np.exp(scores[positive_rows] - shift) * margins[positive_rows])
    retained = np.searchsorted(positive_sums, negative_sum, "right" if rival_wins_ties else "left")
    return positive_rows[retained:]


def _compute_log_magnitudes(scores: Floats, margins: Floats) -> Floats:
    """Return log |w g|, which can rank patches whose weights would overflow a float64."""
    with np.errstate(divide="ignore"):
        return scores + np.log(np.abs(margins))


def _compute_weighted_mean(scores: Floats, values: Floats) -> float:
    weights = np.exp(scores - scores.max())
    return float((weights * values).sum() / weights.sum())
