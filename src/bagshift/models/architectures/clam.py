"""CLAM, with one attention branch or one per class (Lu et al., 2021)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from bagshift.models.architectures.attention import (
    AttentionNet,
    AttentionState,
    LinearAttention,
    pool_by_attention,
)
from bagshift.models.base import MILModel, get_non_default_settings
from bagshift.models.linear import Linear
from bagshift.models.pooling import ViewBatch, map_views, take_rows
from bagshift.selection.views import Views

BAG_LOSS_WEIGHT = 0.7
INSTANCE_SAMPLE_COUNT = 8


@dataclass(frozen=True)
class CLAMState(AttentionState):
    instance_logits: Tensor
    """(N, classes, 2): each class's binary classifier, applied to each patch."""


class CLAM(MILModel[CLAMState]):
    """Attention MIL whose loss is 0.7 × the bag's + 0.3 × an instance loss.

    The instance loss is the cross-entropy of the true class's patch classifier, which should label
    the view's k most attended patches 1 and its k least attended 0. With k = min(8, ⌊L / 2⌋) for
    L patches, the two never overlap, and a view of one patch has no instance loss.

    It takes the arguments of `AttentionMIL`, and maps features (N, D) to logits (V, C).
    """

    branch_per_class: ClassVar[bool]

    def __init__(
        self,
        n_features: int,
        n_outputs: int,
        hidden: int = 512,
        attention: int = 256,
        dropout: float = 0.0,
        gated: bool = True,
        embed_layers: int = 1,
    ) -> None:
        super().__init__(
            n_features, n_outputs, hidden=hidden, attention=attention, dropout=dropout, gated=gated
        )
        self.settings |= get_non_default_settings(CLAM, embed_layers=embed_layers)
        branches = n_outputs if self.branch_per_class else 1
        self.net = AttentionNet(
            n_features, hidden, attention, dropout, gated, branches, embed_layers
        )
        self.head = Linear(hidden, n_outputs)
        self.instance_head = Linear(hidden, 2 * max(2, n_outputs))

    def encode(self, features: Tensor, coords: Tensor | None = None) -> CLAMState:
        return CLAMState(*self.per_patch(self._encode, features))

    def _encode(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        h, scores = self.net(x)
        return scores.squeeze(1), self.head(h), self.instance_head(h).unflatten(1, (-1, 2))

    def losses(self, state: CLAMState, views: Views, labels: Tensor) -> tuple[Tensor, Tensor]:
        bag_loss, outputs = super().losses(state, views, labels)
        instance_loss = map_views(
            lambda batch: _compute_instance_loss(state, batch, labels[batch.view_indices]),
            views,
            outputs.device,
            elements_per_row=outputs.shape[1],
        )
        return BAG_LOSS_WEIGHT * bag_loss + (1 - BAG_LOSS_WEIGHT) * instance_loss, outputs


class CLAMSB(CLAM, LinearAttention[CLAMState]):
    """logits = head(Σ softmax(s)_i h_i)"""

    branch_per_class = False
    supports_packing = True


class CLAMMB(CLAM):
    """logits[c] = head_c(Σ softmax(s[:, c])_i h_i)"""

    branch_per_class = True
    supports_packing = True

    def pool(self, state: CLAMState, views: Views) -> Tensor:
        return pool_by_attention(state, views)

    def attention(self, state: CLAMState) -> Tensor:
        """Return the scores of the branch of the whole bag's predicted class."""
        scores = state.scores.reshape(len(state.scores), -1)
        return scores[:, (scores.softmax(0) * state.logits).sum(0).argmax()]


def _compute_instance_loss(state: CLAMState, batch: ViewBatch, labels: Tensor) -> Tensor:
    """Return each view's instance loss (B,), for its class index in `labels`."""
    scores = state.scores.detach()
    scores = scores[batch.rows] if scores.ndim == 1 else scores[batch.rows, labels[:, None]]
    sample_count = min(INSTANCE_SAMPLE_COUNT, scores.shape[1])
    lowest = scores.masked_fill(batch.padding, torch.inf).topk(sample_count, largest=False).indices
    highest = scores.masked_fill(batch.padding, -torch.inf).topk(sample_count).indices
    rows = batch.rows.gather(1, torch.cat([lowest, highest], 1))
    class_count = state.instance_logits.shape[1]
    logits = take_rows(state.instance_logits.flatten(0, 1), rows * class_count + labels[:, None])
    low, high = F.log_softmax(logits, -1).chunk(2, 1)

    k = ((~batch.padding).sum(1) // 2).clamp(max=INSTANCE_SAMPLE_COUNT)
    is_sampled = torch.arange(sample_count, device=k.device) < k[:, None]
    return -((low[..., 0] + high[..., 1]) * is_sampled).sum(1) / (2 * k).clamp(min=1)
