"""A transformer over the patches, as STAMP trains (El Nahhas et al., 2025)."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bagshift.core.errors import InputError
from bagshift.models.architectures.nystrom import check_head_count, split_heads
from bagshift.models.base import MILModel, get_non_default_settings
from bagshift.models.linear import BLOCK_ROWS, Linear
from bagshift.models.pooling import ViewBatch, map_views, promote_to_float32
from bagshift.selection.views import Views


@dataclass(frozen=True)
class ViTState:
    x: Tensor
    """(N, hidden): the embedded patches."""
    qkv: Tensor
    """(N, 3 × hidden): the first layer's projections of them."""
    coords: Tensor | None
    """(N, 2) in micrometres, for ALiBi."""


class TransformerLayer(nn.Module):
    """x += attention(norm(x)), then x += feed_forward(x). `ViT` describes the arguments."""

    def __init__(
        self,
        dim: int,
        feed_forward_dim: int,
        heads: int,
        dropout: float,
        alibi: bool,
        mask_class_token: bool,
    ) -> None:
        super().__init__()
        self.heads, self.mask_class_token = heads, mask_class_token
        self.norm = nn.LayerNorm(dim)
        self.qkv = Linear(dim, 3 * dim)
        self.out = Linear(dim, dim)
        self.slopes = nn.Parameter(torch.zeros(heads)) if alibi else None
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(dim),
            Linear(dim, feed_forward_dim),
            nn.GELU(),
            nn.Dropout(dropout),
            Linear(feed_forward_dim, dim),
            nn.Dropout(dropout),
        )

    def project(self, x: Tensor) -> Tensor:
        return promote_to_float32(self.qkv(self.norm(x)))

    def forward(self, x: Tensor, qkv: Tensor, coords: Tensor | None) -> Tensor:
        """Return the outputs of the leading tokens x (B, m, dim), given `qkv` of all n tokens."""
        q, k, v = (split_heads(projection, self.heads) for projection in qkv.chunk(3, -1))
        attended = self._attend(q[:, :, : x.shape[1]], k, v).transpose(1, 2).flatten(2)
        if self.slopes is not None and coords is not None:
            values = (v * self.slopes[:, None, None]).transpose(1, 2).flatten(2)
            start = int(self.mask_class_token)
            coords, values = coords[:, start:], values[:, start:]
            # In blocks, since the distance matrix of a large bag does not fit in memory.
            blocks = coords[:, : x.shape[1] - start].split(BLOCK_ROWS // 4, 1)
            bias = torch.cat([_compute_distances(block, coords) @ values for block in blocks], 1)
            attended = attended - F.pad(bias, (0, 0, start, 0))
        x = x + self.out(attended)
        return x + self.feed_forward(x)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Return P V, (B, heads, m, dim / heads). Token 0 is the class token."""
        if not self.mask_class_token or q.shape[2] == 1:
            return F.scaled_dot_product_attention(q, k, v)
        class_row = F.scaled_dot_product_attention(q[:, :, :1], k, v)
        if self.slopes is None:  # The mask applies before the softmax.
            k, v = k[:, :, 1:], v[:, :, 1:]
        else:  # The mask applies after it, so the class token stays in the denominator.
            v = F.pad(v[:, :, 1:], (0, 0, 1, 0))
        return torch.cat([class_row, F.scaled_dot_product_attention(q[:, :, 1:], k, v)], 2)


class ViT(MILModel[ViTState]):
    """Layers of full self-attention, read out at a class token.

        tokens = [class, GELU(W x)],   logits = head(norm(layers(tokens)[0]))

    A head gives P V, with P = softmax(Q Kᵀ / √d). With ALiBi it gives (P − slope × D) V, where D
    holds the distances between tokens in micrometres, and the class token lies at (0, 0).

    Args:
        n_features: D, the dimension of the features (N, D).
        n_outputs: C, the number of outputs (V, C).
        hidden: the dimension of a token.
        attention: the dimension inside each layer's feed-forward network.
        dropout: the fraction of the tokens and of that network's outputs dropped in training.
        heads: the number of attention heads.
        layers: the number of layers.
        alibi: whether attention falls with distance. Only an imported model has this.
        mask_class_token: whether patches do not attend to the class token, which also gets no
            ALiBi bias, as in STAMP 2.0 and 2.1.
    """

    has_cheap_pooling = False
    supports_packing = True
    coords_unit = "um"

    def __init__(
        self,
        n_features: int,
        n_outputs: int,
        hidden: int = 512,
        attention: int = 512,
        dropout: float = 0.0,
        heads: int = 8,
        layers: int = 2,
        alibi: bool = False,
        mask_class_token: bool = False,
    ) -> None:
        check_head_count(hidden, heads)
        super().__init__(
            n_features,
            n_outputs,
            hidden=hidden,
            attention=attention,
            dropout=dropout,
            heads=heads,
            layers=layers,
            alibi=alibi,
        )
        self.settings |= get_non_default_settings(ViT, mask_class_token=mask_class_token)
        self.needs_coords, self.supports_packing = alibi, not alibi
        self.embed = nn.Sequential(Linear(n_features, hidden), nn.GELU(), nn.Dropout(dropout))
        self.class_token = nn.Parameter(torch.randn(hidden))
        self.layers: Any = nn.ModuleList(
            TransformerLayer(hidden, attention, heads, dropout, alibi, mask_class_token)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(hidden)
        self.head = Linear(hidden, n_outputs)

    def encode(self, features: Tensor, coords: Tensor | None = None) -> ViTState:
        x, qkv = self.per_patch(self._encode, features)
        if not self.needs_coords:
            return ViTState(x, qkv, None)
        if coords is None:
            raise InputError("A ViT with ALiBi takes the patches' coordinates, in micrometres.")
        return ViTState(x, qkv, torch.as_tensor(coords).to(x))

    def _encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = promote_to_float32(self.embed(x))
        return x, self.layers[0].project(x)

    def pool(self, state: ViTState, views: Views) -> Tensor:
        token_qkv = self.layers[0].project(self.class_token)

        def pool_batch(batch: ViewBatch) -> Tensor:
            def prepend_token(class_row: Tensor, per_patch: Tensor) -> Tensor:
                return torch.cat(
                    [class_row.expand(len(batch.rows), 1, -1), batch.gather(per_patch)], 1
                )

            x, qkv = prepend_token(self.class_token, state.x), prepend_token(token_qkv, state.qkv)
            coords = None if state.coords is None else prepend_token(x.new_zeros(2), state.coords)
            for layer, next_layer in pairwise(self.layers):
                x = layer(x, qkv, coords)
                qkv = next_layer.project(x)
            token = self.layers[-1](x[:, :1], qkv, coords)[:, 0]
            return promote_to_float32(self.head(self.norm(token)))

        return map_views(
            pool_batch, views, state.x.device, elements_per_row=state.qkv.shape[1], padded=False
        )


def _compute_distances(a: Tensor, b: Tensor) -> Tensor:
    """Return (B, m, n). `cdist` expands the square, and loses precision far from the origin."""
    return torch.hypot(a[:, :, None, 0] - b[:, None, :, 0], a[:, :, None, 1] - b[:, None, :, 1])
