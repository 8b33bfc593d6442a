"""Nyström attention (Xiong et al., 2021), as TransMIL uses it.

With landmarks q̃ and k̃, the means of consecutive segments of the queries and keys,

    out = softmax(q k̃ᵀ) · softmax(q̃ k̃ᵀ)⁺ · softmax(q̃ kᵀ) v + conv(v)

The sequence is padded on the left with zeros, unmasked, to a multiple of the landmarks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bagshift.core.errors import InputError
from bagshift.models.linear import ROW_MULTIPLE, Linear, multiply_batches
from bagshift.models.pooling import promote_to_float32

Version = Literal["current", "0.0.9"]
"""nystrom-attention 0.0.9 keeps the first n rows after padding. Later versions keep the last n."""

INVERSE_STEPS = 6
RESIDUAL_KERNEL_SIZE = 33


@dataclass(frozen=True)
class PaddedLayout:
    """The position of the tokens in the padded sequence."""

    token_count: int
    landmarks: int
    version: Version

    @property
    def padding(self) -> int:
        return -self.token_count % self.landmarks

    @property
    def segment_length(self) -> int:
        return (self.token_count + self.padding) // self.landmarks

    @property
    def first_row(self) -> int:
        """The padded row whose output goes to the first token."""
        return 0 if self.version == "0.0.9" else self.padding

    @property
    def merged_count(self) -> int:
        """The number of all-zero landmarks in the padding that one landmark represents.

        Inversion is cubic in the remaining landmarks, so merging speeds up short sequences.
        """
        return max(0, self.padding // self.segment_length - 1) // ROW_MULTIPLE * ROW_MULTIPLE

    def pad(self, x: Tensor) -> Tensor:
        return F.pad(x, (0, 0, self.padding, 0))

    def compute_landmarks(self, padded: Tensor) -> Tensor:
        """Return the m distinct landmarks, (B, m, width)."""
        return padded.unflatten(1, (self.landmarks, -1))[:, self.merged_count :].mean(2)

    def compute_log_counts(self, reference: Tensor) -> Tensor:
        """Return (1, m) offsets for the scores, which weight each landmark by its count."""
        counts = promote_to_float32(reference.new_ones(1, self.landmarks - self.merged_count))
        counts[0, 0] += self.merged_count
        return counts.log()


class NystromLayer(nn.Module):
    """x + attention(norm(x)), for batches of equally long sequences, (B, n, dim).

    `TransMIL` describes the arguments.
    """

    def __init__(
        self, dim: int, heads: int, landmarks: int, dropout: float, version: Version
    ) -> None:
        super().__init__()
        self.heads = heads
        self.landmarks = landmarks
        self.version = version
        self.scale = (dim // heads) ** -0.5
        self.norm = nn.LayerNorm(dim)
        self.query = Linear(dim, dim, bias=False)
        self.key = Linear(dim, dim, bias=False)
        self.value = Linear(dim, dim, bias=False)
        self.out = Linear(dim, dim)
        self.taps = nn.Parameter(
            torch.empty(heads, RESIDUAL_KERNEL_SIZE).uniform_(
                -(RESIDUAL_KERNEL_SIZE**-0.5), RESIDUAL_KERNEL_SIZE**-0.5
            )
        )
        self.dropout = nn.Dropout(dropout)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return q, k and v, which depend on one token each."""
        x = self.norm(x)
        return self.query(x), self.key(x), self.value(x)

    def update(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Return the residual update (B, n, dim), from the results of `project`."""
        layout = PaddedLayout(q.shape[1], self.landmarks, self.version)
        q, k, v = layout.pad(q), layout.pad(k), layout.pad(v)
        output_rows = slice(layout.first_row, layout.first_row + layout.token_count)
        residual, log_counts = self._convolve(v)[:, output_rows], layout.compute_log_counts(k)
        q_landmarks, k_landmarks, q, k, v = (
            split_heads(x, self.heads)
            for x in (*map(layout.compute_landmarks, (q, k)), q[:, output_rows], k, v)
        )
        summary = F.scaled_dot_product_attention(q_landmarks, k, v)
        with _disable_autocast(q):
            a = self._compute_weights(q_landmarks, k_landmarks, log_counts)
            z = _start_inverse(a, log_counts)
            summary = z @ _apply_inverse_steps(multiply_batches(a, z), promote_to_float32(summary))
        out = F.scaled_dot_product_attention(q, k_landmarks, summary, log_counts)
        return self.dropout(self.out(out.transpose(1, 2).flatten(2) + residual))

    def compute_first_token(self, x: Tensor) -> Tensor:
        """Return the layer's output (B, dim) for token 0.

        With one query, the product is cheapest from the left: it gives each head one weight per
        token, and only the weighted sum of the tokens is then projected to a value.
        """
        layout = PaddedLayout(x.shape[1], self.landmarks, self.version)
        normed, row = layout.pad(self.norm(x)), layout.first_row
        k, log_counts = self.key(normed), layout.compute_log_counts(x)
        q, q_landmarks = map(self.query, (normed[:, row, None], layout.compute_landmarks(normed)))
        q, q_landmarks, k, k_landmarks = (
            split_heads(y, self.heads) for y in (q, q_landmarks, k, layout.compute_landmarks(k))
        )
        with _disable_autocast(x):
            a = self._compute_weights(q_landmarks, k_landmarks, log_counts)
            z = _start_inverse(a, log_counts)
            weights = self._compute_weights(q, k_landmarks, log_counts) @ z
            weights = _apply_inverse_steps(multiply_batches(z.mT, a.mT), weights.mT).mT
            # One head at a time, since its (landmarks, n) matrix then stays in the CPU's cache.
            heads = zip(weights.unbind(1), q_landmarks.unbind(1), k.unbind(1), strict=True)
            weights = torch.cat([w @ self._compute_weights(*pair) for w, *pair in heads], 1)
            sums = weights @ promote_to_float32(normed)
        out = torch.einsum("bhd,hed->bhe", sums, self.value.weight.unflatten(0, (self.heads, -1)))
        start, stop = max(0, row - RESIDUAL_KERNEL_SIZE // 2), row + RESIDUAL_KERNEL_SIZE // 2 + 1
        residual = self._convolve(self.value(normed[:, start:stop]))[:, row - start]
        return x[:, 0] + self.dropout(self.out(out.flatten(1) + residual))

    def _compute_weights(self, q: Tensor, k: Tensor, log_counts: Tensor | None = None) -> Tensor:
        """Return softmax(q kᵀ / √d + `log_counts`), in at least float32."""
        scores = promote_to_float32(q) * self.scale @ promote_to_float32(k).mT
        return (scores if log_counts is None else scores + log_counts).softmax(-1)

    def _convolve(self, v: Tensor) -> Tensor:
        """Convolve `v` (B, n, dim) along the sequence per head, in channels-last layout."""
        dim = v.shape[-1]
        kernel = (
            self.taps[:, None]
            .expand(-1, dim // self.heads, -1)
            .reshape(dim, 1, RESIDUAL_KERNEL_SIZE, 1)
        )
        image = v[:, :, None].permute(0, 3, 1, 2)
        return F.conv2d(image, kernel, padding=(RESIDUAL_KERNEL_SIZE // 2, 0), groups=dim)[
            ..., 0
        ].mT


def _disable_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False)


def _start_inverse(a: Tensor, log_counts: Tensor) -> Tensor:
    """Return Aᵀ over A's largest column sum, taken per bag across heads."""
    # The transpose of the full matrix, as it acts on the merged landmarks.
    z = a.mT * (log_counts - log_counts.T).exp()
    return z / z.sum(-1, keepdim=True).amax((1, 2), keepdim=True)


def _apply_inverse_steps(p: Tensor, y: Tensor) -> Tensor:
    """Return G y, where Z G is the pseudo-inverse of A after six steps of Z ← Z f(A Z).

    f(P) = (13 − 15 P + 7 P² − P³) / 4, and Z comes from `_start_inverse`.
    Every A Z is a polynomial in the first, `p`, so they commute, and Z is never needed:
    x = [P | y] steps to f(P) x in two products instead of four.

    Args:
        p: (B, heads, m, m).
        y: (B, heads, m, columns).
    """
    m, is_vector = p.shape[-1], y.shape[-1] == 1
    x = torch.cat([p, y], -1)
    for _ in range(INVERSE_STEPS - 1 - is_vector):
        px = multiply_batches(x[..., :m], x)
        x = _apply_inverse_step(x, px, partial(multiply_batches, px[..., :m]))
    p, y = x[..., :m], x[..., m:]

    def apply_step(multiply: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return _apply_inverse_step(x, multiply(x), lambda x: multiply(multiply(x)))

    y = apply_step(p.matmul, y)
    # For a vector, twelve products with P cost less than forming the last matrix, P f(P).
    return apply_step(lambda x: p @ apply_step(p.matmul, x), y) if is_vector else y


def _apply_inverse_step(
    x: Tensor, px: Tensor, multiply_by_square: Callable[[Tensor], Tensor]
) -> Tensor:
    """f(P) x = (13 x − 15 P x + P² (7 x − P x)) / 4, in few passes over memory."""
    result = multiply_by_square(px.add(x, alpha=-7)).mul_(-1 / 4)
    return result.add_(x, alpha=13 / 4).add_(px, alpha=-15 / 4)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """Reshape (B, n, dim) to (B, heads, n, dim / heads)."""
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def check_head_count(dim: int, heads: int) -> None:
    if dim % heads:
        raise InputError(f"`hidden` must be a multiple of {heads}, the number of heads, not {dim}.")
