"""Reading in rounds, and the evidence that each round gives against each decision.

Scores are (..., rounds, decisions). The highest of a round is its leader.
"""

from collections.abc import Generator, Sequence
from itertools import count, takewhile

import numpy as np

from bagshift.stats.sample import Floats, Ints, Mask

FIRST_ROUND_SIZE = 8
MAX_SCORE = 1e30
"""Replaces an infinite score, which a probability of 0 or 1 gives."""


type ScoreRequests[Result] = Generator[list[Ints], Floats, Result]
"""Yields views, each an array of ascending rows, and receives their (views, decisions) scores."""


def compute_round_sizes(patch_count: int) -> Ints:
    """Return the patches read by each round: √2 times as many as before, and finally all."""
    sizes = (round(FIRST_ROUND_SIZE * 2 ** (step / 2)) for step in count())
    return np.array([*takewhile(lambda size: size < patch_count, sizes), patch_count])


def compute_margins(scores: Floats) -> Floats:
    """Return how far each decision's score lies below the leader's."""
    scores = scores.clip(-MAX_SCORE, MAX_SCORE)
    return scores.max(axis=-1, keepdims=True) - scores


def compute_evidence(scores: Floats, patch_count: int) -> Floats:
    """Return the evidence against each decision, in the first rounds on a slide.

        evidence = m n / √((1 − n / patch_count) √(m² + s²))

    Here m is the margin after n patches. s² is the per-patch variance that explains how that margin
    has moved from round to round. The first round shows no variance and the whole slide needs no
    evidence, so neither gives any.

    Noise alone would call for √n. With n, the risk is spent on close slides, which cost most to
    read, and not on the first rounds. Calibration keeps any such choice valid.
    """
    sizes = compute_round_sizes(patch_count)[: scores.shape[-2], None]
    changes = np.diff(scores.clip(-MAX_SCORE, MAX_SCORE), axis=-2)
    leaders, sums = scores[..., 1:, :].argmax(axis=-1, keepdims=True), np.empty(changes.shape)
    # One leader at a time, since all pairs of decisions would take quadratic memory.
    for leader in np.unique(leaders):
        squares = (changes[..., leader, None] - changes) ** 2 / -np.diff(1 / sizes, axis=0)
        np.copyto(sums, squares.cumsum(axis=-2), where=leaders == leader)
    variances = sums / np.arange(1, len(sizes))[:, None]
    margins, n = compute_margins(scores)[..., 1:, :], sizes[1:]
    scale = np.sqrt((1 - n / patch_count) * np.sqrt(margins**2 + variances))
    evidence = np.zeros(scores.shape)
    np.divide(margins * n, scale, out=evidence[..., 1:, :], where=scale > 0)
    return evidence


def is_decided(evidence: Floats, leaders: Ints, limits: Floats) -> Mask:
    """Return, for each round, whether every decision but the leader has been ruled out."""
    ruled_out = np.logical_or.accumulate(evidence > limits, axis=-2)
    return np.asarray((ruled_out | (np.arange(len(limits)) == leaders[..., None])).all(axis=-1))


def find_stopping_rounds(evidence: Floats, leaders: Ints, limits: Floats) -> Ints:
    """Return the round in which reading stops, given the evidence and leader of every round."""
    decided = is_decided(evidence, leaders, limits)
    decided[..., -1] = True
    return decided.argmax(axis=-1)


def read_until_decided(orders: Sequence[Ints], limits: Floats) -> ScoreRequests[list[Ints]]:
    """Request each round's scores, and return the ascending rows that each order reads.

    Args:
        orders: each holds every row of the slide once.
        limits: the evidence above which each decision is ruled out.
    """
    patch_count = len(orders[0])
    sizes, read_counts = compute_round_sizes(patch_count), np.full(len(orders), patch_count)
    scores = np.zeros((len(orders), len(sizes), len(limits)))
    for index, size in enumerate(sizes[:-1] if np.isinf(limits).sum() < 2 else ()):
        if not len(active := np.flatnonzero(read_counts == patch_count)):
            break
        scores[active, index] = yield [np.sort(orders[draw][:size]) for draw in active.tolist()]
        history = scores[active, : index + 1]
        decided = is_decided(
            compute_evidence(history, patch_count), history.argmax(axis=-1), limits
        )
        read_counts[active[decided[:, -1]]] = size
    return [np.sort(order[:size]) for order, size in zip(orders, read_counts, strict=True)]
