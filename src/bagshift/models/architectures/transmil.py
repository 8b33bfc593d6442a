"""TransMIL (Shao et al., 2021)."""

import math
from dataclasses import dataclass
from functools import partial
from typing import get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bagshift.core.errors import InputError, format_names
from bagshift.models.architectures.nystrom import NystromLayer, Version, check_head_count
from bagshift.models.base import MILModel, get_non_default_settings
from bagshift.models.linear import Linear
from bagshift.models.pooling import ViewBatch, map_views, promote_to_float32, take_rows
from bagshift.selection.views import Views

PPEG_KERNEL_SIZES = (7, 5, 3)


@dataclass(frozen=True)
class TransMILState:
    """The embedded patches and the first layer's projections of them, each (N, hidden)."""

    x: Tensor
    q: Tensor
    k: Tensor
    v: Tensor


class PPEG(nn.Module):
    """x + conv₇(x) + conv₅(x) + conv₃(x), depthwise, with the tokens laid out as a square."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            nn.Conv2d(dim, dim, size, padding=size // 2, groups=dim) for size in PPEG_KERNEL_SIZES
        )

    def forward(self, x: Tensor) -> Tensor:
        """(B, 1 + side², width). The class token, which comes first, passes unchanged."""
        dim, side = x.shape[2], math.isqrt(x.shape[1] - 1)
        radius = max(PPEG_KERNEL_SIZES) // 2
        # The sum is linear, so it is one convolution with the sum of the kernels.
        kernel, bias = F.pad(x.new_ones(dim, 1, 1, 1), (radius,) * 4), x.new_zeros(dim)
        for size, conv in zip(PPEG_KERNEL_SIZES, self.convs, strict=True):
            kernel = kernel + F.pad(conv.get_parameter("weight"), (radius - size // 2,) * 4)
            bias = bias + conv.get_parameter("bias")
        image = x[:, 1:].unflatten(1, (side, side)).permute(0, 3, 1, 2)
        convolved = F.conv2d(image, kernel, bias, padding=radius, groups=dim)
        return torch.cat([x[:, :1], convolved.flatten(2).mT], 1)


class TransMIL(MILModel[TransMILState]):
    """Nyström layers with PPEG after the first, read out at a class token.

        tokens = [class, ReLU(W x), the leading tokens repeated up to a square count]
        logits = head(norm(layer₂(PPEG(layer₁(tokens)))[0]))

    The result depends on the order of the rows.

    Args:
        n_features: D, the dimension of the features (N, D).
        n_outputs: C, the number of outputs (V, C).
        hidden: the dimension of a token.
        attention: the number of landmarks.
        dropout: the fraction of each layer's update that is dropped in training.
        ppeg: whether it has the positional convolutions.
        nystrom: the version of nystrom-attention to agree with, "current" or "0.0.9".
        heads: the number of attention heads.
        layers: the number of Nyström layers.
        embed_layers: the number of linear and ReLU layers that compute a token.
    """

    has_cheap_pooling = False
    supports_packing = True

    def __init__(
        self,
        n_features: int,
        n_outputs: int,
        hidden: int = 512,
        attention: int = 256,
        dropout: float = 0.0,
        ppeg: bool = True,
        nystrom: Version = "current",
        heads: int = 8,
        layers: int = 2,
        embed_layers: int = 1,
    ) -> None:
        check_head_count(hidden, heads)
        if nystrom not in get_args(Version):
            raise InputError(
                f"Unknown Nyström version {nystrom!r}. Choose from "
                f"{format_names(get_args(Version))}."
            )
        super().__init__(
            n_features,
            n_outputs,
            hidden=hidden,
            attention=attention,
            dropout=dropout,
            ppeg=ppeg,
            nystrom=nystrom,
        )
        self.settings |= get_non_default_settings(
            TransMIL, heads=heads, layers=layers, embed_layers=embed_layers
        )
        layer = partial(NystromLayer, hidden, heads, attention, dropout, nystrom)
        self.embed = Linear(n_features, hidden)
        self.deeper = nn.ModuleList(Linear(hidden, hidden) for _ in range(embed_layers - 1))
        self.class_token = nn.Parameter(torch.randn(hidden))
        self.layer1 = layer()
        self.position = PPEG(hidden) if ppeg else nn.Identity()
        for number in range(2, layers + 1):
            self.add_module(f"layer{number}", layer())
        self.norm = nn.LayerNorm(hidden)
        self.head = Linear(hidden, n_outputs)

    def encode(self, features: Tensor, coords: Tensor | None = None) -> TransMILState:
        return TransMILState(*self.per_patch(self._encode, features))

    def _encode(self, x: Tensor) -> tuple[Tensor, ...]:
        for layer in (self.embed, *self.deeper):
            x = promote_to_float32(layer(x, "relu"))
        return x, *self.layer1.project(x)

    def pool(self, state: TransMILState, views: Views) -> Tensor:
        class_state = TransMILState(
            self.class_token, *map(promote_to_float32, self.layer1.project(self.class_token))
        )

        _, *later_layers = (layer for layer in self.children() if isinstance(layer, NystromLayer))

        def pool_batch(batch: ViewBatch) -> Tensor:
            view_count, length = batch.rows.shape
            side = math.isqrt(length - 1) + 1
            rows = torch.cat([batch.rows, batch.rows[:, : side * side - length]], 1)

            def prepend_token(token: Tensor, per_patch: Tensor) -> Tensor:
                return torch.cat([token.expand(view_count, 1, -1), take_rows(per_patch, rows)], 1)

            x = self.layer1.update(
                prepend_token(class_state.q, state.q),
                prepend_token(class_state.k, state.k),
                prepend_token(class_state.v, state.v),
            ) + prepend_token(class_state.x, state.x)
            x = self.position(x)
            for layer in later_layers[:-1]:
                x = x + layer.update(*layer.project(x))
            x = later_layers[-1].compute_first_token(x) if later_layers else x[:, 0]
            return promote_to_float32(self.head(self.norm(x)))

        elements_per_row = self.layer1.heads * self.layer1.landmarks
        return map_views(
            pool_batch, views, state.x.device, elements_per_row=elements_per_row, padded=False
        )
