"""Gated attention MIL (Ilse, Tomczak and Welling, 2018)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bagshift.models.base import MILModel, get_non_default_settings
from bagshift.models.linear import Linear, linear
from bagshift.models.pooling import compute_softmax_mean
from bagshift.selection.views import Views


@dataclass(frozen=True)
class AttentionState:
    scores: Tensor
    """(N,): attention before the softmax; (N, C) where each class has its own."""
    logits: Tensor
    """(N, C): the head applied to each patch."""


class AttentionNet(nn.Module):
    """Embeds patches and scores them, from (N, D) to h (N, hidden) and s (N, branches).

        h = ReLU(W x),   s = C (tanh(A h) ⊙ σ(B h)),   or without the gate, s = C tanh(A h)

    `project` holds A above B. With several `embed_layers`, each further one is h ← ReLU(W h).
    `AttentionMIL` describes the arguments.
    """

    def __init__(
        self,
        n_features: int,
        hidden: int,
        attention: int,
        dropout: float,
        gated: bool = True,
        branches: int = 1,
        embed_layers: int = 1,
    ) -> None:
        super().__init__()
        self.gated = gated
        self.embed = Linear(n_features, hidden)
        self.deeper = nn.ModuleList(Linear(hidden, hidden) for _ in range(embed_layers - 1))
        self.project = Linear(hidden, 2 * attention if gated else attention)
        self.score = Linear(attention, branches)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        h = self.dropout(self.embed(x, "relu"))
        for layer in self.deeper:
            h = self.dropout(layer(h, "relu"))
        if not self.gated:
            return h, self.score(self.dropout(self.project(h, "tanh")))
        hidden, gate = self._compute_branches(h)
        return h, self.score(self.dropout(hidden) * self.dropout(gate))

    def _compute_branches(self, h: Tensor) -> tuple[Tensor, Tensor]:
        """Return tanh(A h) and σ(B h)."""
        if torch.is_grad_enabled():
            # One product, because two would need their weight gradients concatenated.
            hidden, gate = self.project(h).chunk(2, dim=-1)
            return hidden.tanh(), gate.sigmoid()
        weights, biases = self.project.weight.chunk(2), self.project.bias.chunk(2)
        return linear(h, weights[0], biases[0], "tanh"), linear(h, weights[1], biases[1], "sigmoid")


def pool_by_attention(state: AttentionState, views: Views) -> Tensor:
    """Σ w_i z_i / Σ w_i over each view, with w = exp(scores) and z = logits: (V, C)."""
    return compute_softmax_mean(state.scores.reshape(len(state.scores), -1), state.logits, views)


class LinearAttention[State: AttentionState](MILModel[State]):
    """A model with one attention weight per patch and a linear head.

    The head commutes with the weighted mean, so `encode` applies it, and neither w_i nor z_i
    depends on the view. Certificates require exactly this form.
    """

    def pool(self, state: State, views: Views) -> Tensor:
        return pool_by_attention(state, views)

    def attention(self, state: State) -> Tensor:
        return state.scores


class AttentionMIL(LinearAttention[AttentionState]):
    """logits = head(Σ softmax(s)_i h_i), with h and s from an `AttentionNet`.

    Args:
        n_features: D, the dimension of the features (N, D).
        n_outputs: C, the number of outputs (V, C).
        hidden: the dimension of the patch embedding h.
        attention: the dimension of the layer that scores it.
        dropout: the fraction of both that is dropped in training.
        gated: whether that layer has the sigmoid gate.
        embed_layers: the number of layers that compute h.
    """

    supports_packing = True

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
        super().__init__(n_features, n_outputs, hidden=hidden, attention=attention, dropout=dropout)
        self.settings |= get_non_default_settings(
            AttentionMIL, gated=gated, embed_layers=embed_layers
        )
        self.net = AttentionNet(n_features, hidden, attention, dropout, gated, 1, embed_layers)
        self.head = Linear(hidden, n_outputs)

    def encode(self, features: Tensor, coords: Tensor | None = None) -> AttentionState:
        return AttentionState(*self.per_patch(self._encode, features))

    def _encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        h, scores = self.net(x)
        return scores.squeeze(1), self.head(h)
