"""Ragged views as a few dense batches, and the attention-weighted mean over them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from bagshift.core.errors import InputError
from bagshift.selection.views import Views

MAX_BATCH_ELEMENTS = 1 << 20
"""The most elements that a batch of several views gathers. It bounds the working memory."""

MAX_PADDING_ELEMENTS = 1 << 16
"""Padding by this many elements costs about as much as starting another batch."""

MAX_COLUMNWISE_DIM = 8
"""Rows of up to this many elements are gathered and summed twice as fast column by column."""

MAX_MASK_ELEMENTS = 1 << 16
"""Up to this size, a training step is quickest if each view is a mask over the whole bag."""

MAX_UNSHIFTED_SCORE = 50
"""Up to this magnitude, a score's exponential neither overflows nor underflows in float32."""

CHUNK_ROWS = 32
"""Rows that are summed sequentially in float32. More would accumulate rounding error."""


@dataclass(frozen=True)
class ViewBatch:
    """B views of up to L rows. A shorter view is padded by repeating its last row."""

    view_indices: Tensor
    """(B,): the index of each view."""
    rows: Tensor
    """(B, L)"""
    padding: Tensor
    """(B, L): true at the padded positions."""

    def gather(self, per_patch: Tensor) -> Tensor:
        """Return the views' rows (B, L, ...) of `per_patch` (N, ...)."""
        if (
            per_patch.ndim != 2
            or per_patch.shape[1] > MAX_COLUMNWISE_DIM
            or per_patch.requires_grad
        ):
            return take_rows(per_patch, self.rows)
        rows = self.rows.reshape(1, -1).expand(per_patch.shape[1], -1)
        return per_patch.T.gather(1, rows).T.unflatten(0, self.rows.shape)

    def attend(self, scores: Tensor, values: Tensor) -> Tensor:
        """Σ softmax(scores) × values over each view, from two (..., B, K, L) to (..., B, K).

        They broadcast. Each view is shifted by its own top score: one shift for the whole bag
        would underflow in the views that lack its top patch.
        """
        scores = promote_to_float32(scores).masked_fill(self.padding[:, None], -torch.inf)
        weights = (scores - scores.detach().amax(-1, keepdim=True)).exp()
        # Unlike a matrix product, `sum` adds pairwise, and so stays accurate on the largest bags.
        return (weights * values).sum(-1) / weights.sum(-1)


def take_rows(per_patch: Tensor, rows: Tensor) -> Tensor:
    """Return `per_patch[rows]`, faster than indexing and with a deterministic gradient."""
    return per_patch.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def promote_to_float32(x: Tensor) -> Tensor:
    """Convert to at least float32, since autocast's half precision is too low for long sums."""
    return x if x.dtype == torch.float64 else x.float()


def average_sigmoid_logits(logits: Tensor, dim: int) -> Tensor:
    """Return the logit of the mean sigmoid along `dim`. It is finite for any finite `logits`."""
    return F.logsigmoid(logits).logsumexp(dim) - F.logsigmoid(-logits).logsumexp(dim)


def compute_softmax_mean(scores: Tensor, values: Tensor, views: Views) -> Tensor:
    """Σ softmax(scores) × values over each view, from (N, 1 or K) and (N, K) to (V, K).

    It uses the fastest of three algorithms, which agree to float32's rounding error.
    """
    scores, values = promote_to_float32(scores), promote_to_float32(values)
    if values.requires_grad and len(views) * values.numel() <= MAX_MASK_ELEMENTS:
        mask = np.full((len(views), 1, len(values)), -np.inf, np.float32)
        mask[np.arange(len(views)).repeat(_get_view_sizes(views)), 0, views.rows] = 0
        weights = (scores.T + torch.as_tensor(mask, device=scores.device)).softmax(-1)
        # Softmax's own total loses small terms beside large ones, where `sum` adds pairwise.
        return (weights * values.T).sum(-1) / weights.sum(-1)

    # With few columns, the chunk sums take about as much memory as the views' row indices.
    if values.shape[1] < CHUNK_ROWS and scores.detach().abs().max() <= MAX_UNSHIFTED_SCORE:
        # No view needs its maximum subtracted, so each patch's terms are computed once.
        weights = scores.exp()
        sums = _sum_views(torch.cat([weights * values, weights], dim=1), views)
        return (sums[:, : values.shape[1]] / sums[:, values.shape[1] :]).to(values.dtype)

    def pool_batch(batch: ViewBatch) -> Tensor:
        return batch.attend(batch.gather(scores).mT, batch.gather(values).mT)

    return map_views(pool_batch, views, scores.device, elements_per_row=values.shape[1])


def _sum_views(per_patch: Tensor, views: Views) -> Tensor:
    """Sum (N, K) over each view to float64 (V, K), without gathering the rows."""
    chunk_counts = -(-_get_view_sizes(views) // CHUNK_ROWS)
    view_indices = np.repeat(np.arange(len(views)), chunk_counts)
    starts = views.offsets[view_indices] + CHUNK_ROWS * (
        np.arange(len(view_indices)) - (chunk_counts.cumsum() - chunk_counts)[view_indices]
    )
    rows, offsets, lengths = (
        torch.as_tensor(array, device=per_patch.device)
        for array in (views.rows, starts, chunk_counts)
    )
    chunk_sums = F.embedding_bag(rows, per_patch, offsets, mode="sum")
    return torch.segment_reduce(chunk_sums.double(), "sum", lengths=lengths, unsafe=True)


def map_views(
    function: Callable[[ViewBatch], Tensor],
    views: Views,
    device: torch.device,
    *,
    elements_per_row: int,
    padded: bool = True,
) -> Tensor:
    """Apply a function from a batch to (B, ...), and return (V, ...) in the order of `views`.

    `elements_per_row` is the working memory of `function` for each row. Without `padded`, only
    views of equal length share a batch.
    """
    sizes = _get_view_sizes(views)
    order = np.argsort(-sizes, kind="stable")
    results = []
    for view_indices in _group_views(
        order, sizes, elements_per_row, MAX_PADDING_ELEMENTS if padded else 0
    ):
        positions = np.arange(sizes[view_indices[0]])
        last_positions = sizes[view_indices, None] - 1
        rows = views.rows[views.offsets[view_indices, None] + np.minimum(positions, last_positions)]
        tensors = (
            torch.as_tensor(array, device=device)
            for array in (view_indices, rows, positions > last_positions)
        )
        results.append(function(ViewBatch(*tensors)))
    return take_rows(torch.cat(results), torch.as_tensor(np.argsort(order), device=device))


def _get_view_sizes(views: Views) -> NDArray[np.int64]:
    sizes = views.sizes
    if not len(sizes) or sizes.min() < 1:
        raise InputError("Pooling needs at least one view, and at least one patch in each view.")
    return sizes


def _group_views(
    order: NDArray[np.int64], sizes: NDArray[np.int64], elements_per_row: int, max_padding: int
) -> Iterator[NDArray[np.int64]]:
    """Split views, longest first, into batches within the size and padding limits."""
    while len(order):
        longest = sizes[order[0]]
        candidates = order[: max(1, MAX_BATCH_ELEMENTS // (longest * elements_per_row))]
        padding = np.cumsum(longest - sizes[candidates]) * elements_per_row
        view_count = np.count_nonzero(padding <= max_padding)
        yield order[:view_count]
        order = order[view_count:]
