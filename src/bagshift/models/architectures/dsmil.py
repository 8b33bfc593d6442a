"""Dual-stream MIL (Li, Li and Eliceiri, 2021)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bagshift.models.base import MILModel, get_non_default_settings
from bagshift.models.linear import Linear
from bagshift.models.pooling import ViewBatch, average_sigmoid_logits, map_views, take_rows
from bagshift.selection.views import Views

GATHER_COST = 8
"""Copying a patch's query costs about as much as this many dot products with it."""


@dataclass(frozen=True)
class DSMILState:
    instance_logits: Tensor
    """(N, C)"""
    queries: Tensor
    """(N, attention)"""
    contributions: Tensor
    """(N, C, C): what a patch adds to each output (last) through each class's attention."""


class DSMIL(MILModel[DSMILState]):
    """Each class attends to the patches similar to its critical (highest-scoring) patch m(c).

        q = tanh(W₂ ReLU(W₁ x)),   v = x, or ReLU(V x) with `project_values`
        logits = bias + Σ_c H_c Σ_i softmax(q · q_m(c) / √attention)_i v_i

    The outputs are sigmoid logits. The loss is the mean of the binary cross-entropies of the bag
    and of the critical patches.

    Args:
        n_features: D, the dimension of the features (N, D).
        n_outputs: C, the number of outputs (V, C).
        hidden: the dimension of q's first layer.
        attention: the dimension of q.
        dropout: the fraction of the values' inputs that is dropped in training.
        project_values: whether v has a linear layer.
        linear_query: q = W x instead, so `hidden` is unused.
        average: an output's sigmoid is the mean of the bag's and of the critical patch's.
    """

    supports_packing = True

    def __init__(
        self,
        n_features: int,
        n_outputs: int,
        hidden: int = 128,
        attention: int = 128,
        dropout: float = 0.0,
        project_values: bool = False,
        linear_query: bool = False,
        average: bool = False,
    ) -> None:
        super().__init__(
            n_features,
            n_outputs,
            hidden=hidden,
            attention=attention,
            dropout=dropout,
            project_values=project_values,
        )
        self.settings |= get_non_default_settings(DSMIL, linear_query=linear_query, average=average)
        self.average = average
        self.instance_head = Linear(n_features, n_outputs)
        self.query_in = Linear(n_features, attention if linear_query else hidden)
        self.query_out = None if linear_query else Linear(hidden, attention)
        self.value = nn.Sequential(nn.Dropout(dropout))
        if project_values:
            self.value.extend([Linear(n_features, n_features), nn.ReLU()])
        self.head = Linear(n_features, n_outputs * n_outputs, bias=False)
        self.bias = nn.Parameter(torch.zeros(n_outputs))

    def encode(self, features: Tensor, coords: Tensor | None = None) -> DSMILState:
        return DSMILState(*self.per_patch(self._encode, features))

    def _encode(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.query_out is None:
            queries = self.query_in(x)
        else:
            queries = self.query_out(self.query_in(x, "relu"), "tanh")
        values, class_count = self.value(x), len(self.bias)
        if values is x:
            # Both heads are bound by memory bandwidth, so they share one read of x.
            head_outputs = F.linear(x, torch.cat([self.instance_head.weight, self.head.weight]))
            instance, contributions = (
                head_outputs[:, :class_count] + self.instance_head.bias,
                head_outputs[:, class_count:],
            )
        else:
            instance, contributions = self.instance_head(x), self.head(values)
        return instance, queries, contributions.unflatten(1, (class_count, -1))

    def pool(self, state: DSMILState, views: Views) -> Tensor:
        return self._combine_streams(self._compute_streams(state, views))

    def attention(self, state: DSMILState) -> Tensor:
        """Return each patch's similarity to the whole bag's critical patch."""
        critical_query = state.queries[state.instance_logits.amax(1).argmax()]
        return state.queries @ critical_query / len(critical_query) ** 0.5

    def logits(self, outputs: Tensor) -> Tensor:
        """For several outputs, return log sigmoids, which a softmax normalises to sum to 1."""
        if outputs.shape[-1] == 1:
            return super().logits(outputs)
        return F.logsigmoid(outputs.double())

    def losses(self, state: DSMILState, views: Views, labels: Tensor) -> tuple[Tensor, Tensor]:
        streams = self._compute_streams(state, views)
        n_outputs = streams.shape[-1]
        targets = F.one_hot(labels, max(2, n_outputs))[:, None, -n_outputs:].to(streams)
        losses = F.binary_cross_entropy_with_logits(
            streams, targets.expand_as(streams), reduction="none"
        )
        return losses.mean((1, 2)), self._combine_streams(streams)

    def _combine_streams(self, streams: Tensor) -> Tensor:
        return average_sigmoid_logits(streams, 1) if self.average else streams[:, 0]

    def _compute_streams(self, state: DSMILState, views: Views) -> Tensor:
        """Return (V, 2, C): the bag's logits, then those of the critical patches."""

        def pool_batch(batch: ViewBatch) -> Tensor:
            max_logits, critical_positions = batch.gather(state.instance_logits).max(1)
            scores = _compute_similarities(
                state.queries, batch.rows.gather(1, critical_positions), batch
            )
            contributions = batch.gather(state.contributions).permute(2, 0, 3, 1)
            by_class = batch.attend(scores.transpose(0, 1)[:, :, None], contributions)
            return torch.stack([by_class.sum(0) + self.bias, max_logits], 1)

        elements_per_row = state.contributions[0].numel()
        if len(state.queries) > GATHER_COST * views.sizes.min(initial=len(state.queries)):
            elements_per_row += state.queries.shape[1] // GATHER_COST
        return map_views(pool_batch, views, state.queries.device, elements_per_row=elements_per_row)


def _compute_similarities(queries: Tensor, critical: Tensor, batch: ViewBatch) -> Tensor:
    """q_i · q_m(c) / √attention, as (B, C, L), from the critical patches' rows (B, C)."""
    critical_queries = take_rows(queries, critical) / queries.shape[1] ** 0.5
    if len(queries) > GATHER_COST * batch.rows.shape[1]:
        return critical_queries @ batch.gather(queries).mT
    # These views cover much of the bag, so it is cheaper to score all of it and then pick.
    return (critical_queries @ queries.T).gather(
        2, batch.rows[:, None].expand(-1, critical.shape[1], -1)
    )
