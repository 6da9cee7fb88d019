"""Layers for sequences, whose samples are (tokens, features)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from deepity.compiler.trace import ops
from deepity.compiler.trace.elementwise import HIDDEN
from deepity.compiler.trace.images import conv2d, conv_transpose2d
from deepity.compiler.trace.tensor import Shape, Tensor
from deepity.errors import one_of, real_number, whole_number
from deepity.layers.base import Layer, Parameter
from deepity.layers.convolutions import Convolution
from deepity.layers.dropout import Dropout

ROTARY_BASE = 10_000
LEAST_QUERIES, MOST_QUERY_BLOCKS = 64, 4


@dataclass(frozen=True)
class Embedding(Layer):
    """Each token, a whole number below `count`, as that row of a (count, width) weight."""

    count: int
    width: int

    feature_axis = -1

    def __post_init__(self) -> None:
        whole_number("Embedding's count", self.count)
        whole_number("Embedding's width", self.width)

    @property
    def input_shape(self) -> Shape:
        raise ValueError(f"{self!r} does not fix the number of tokens: give input_shape=.")

    @property
    def vocabulary(self) -> int:
        return self.count

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        return {"weight": _standard_normal((self.count, self.width))}

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return weight[x]


@dataclass(frozen=True)
class PositionEmbedding(Layer):
    """Adds a learned vector for each position: a weight of shape (tokens, features).

    A call that brings fewer tokens uses its first rows.
    """

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        return {"weight": _standard_normal(_sequence(shape))}

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        tokens = x.dims[0]
        return x + (weight if tokens == weight.dims[0] else weight[:tokens])


@dataclass(frozen=True)
class Attention(Layer):
    """Self-attention, softmax(q k^T / sqrt(d)) v for each head, with nn.MultiheadAttention's keys.

    If `causal`, a token attends only to itself and those before it. If `rotary`, features i and
    i + d / 2 of each head's q and k turn by position / 10000^(2 i / d) (arXiv:2104.09864).
    `dropout` acts on the weights of the attention.
    """

    heads: int
    causal: bool = False
    rotary: bool = False
    dropout: float = 0.0

    feature_axis = -1

    def __post_init__(self) -> None:
        whole_number("Attention's heads", self.heads)
        real_number("Attention's dropout", self.dropout, below=1)
        for name in ("causal", "rotary"):
            one_of(f"value for {name}", getattr(self, name), (True, False))

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        _, width = _sequence(shape)
        if width % (self.heads * (1 + self.rotary)):
            parts = "into parts of even size" if self.rotary else "equally"
            raise ValueError(f"Its {self.heads} heads must divide the {width} features {parts}.")
        return {
            "in_proj_weight": Parameter.weight((3 * width, width), width, 3 * width),
            "in_proj_bias": Parameter.constant((3 * width,), 0.0),
            "out_proj.weight": Parameter.weight((width, width), width, width),
            "out_proj.bias": Parameter.constant((width,), 0.0),
        }

    def forward(self, x: Tensor, **parameters: Tensor) -> Tensor:
        (tokens, width), heads = x.dims, self.heads
        # Heads are the columns of an image, so the projections split and join them at no cost.
        column = x.mT.reshape(None, width, tokens, 1)
        weights = parameters["in_proj_weight"].reshape(3, heads, 1, -1, width)
        biases = parameters["in_proj_bias"].reshape(3, heads, 1, -1)
        q, k, v = (_flipped(conv_transpose2d(column, weights[i].T)) + biases[i] for i in range(3))
        if self.rotary:
            q, k = _rotated(q), _rotated(k)
        mixed = attended(q * (1 / math.sqrt(width // heads)), k, v, self.causal, self.dropout)
        joining = parameters["out_proj.weight"].reshape(width, heads, 1, -1).permuted((0, 3, 2, 1))
        joined = conv2d(_flipped(mixed), joining).reshape(None, width, tokens)
        return joined.mT + parameters["out_proj.bias"]


@dataclass(frozen=True)
class Patches(Layer):
    """An image's squares of `size` pixels, row by row, each as a token of `width` features.

    Its weights are those of Conv2d(channels, width, size, stride=size).
    """

    width: int
    size: int

    feature_axis = -1

    def __post_init__(self) -> None:
        whole_number("Patches' width", self.width)
        whole_number("Patches' size", self.size)

    @property
    def _convolution(self) -> Convolution:
        return Convolution(self.width, self.size, self.size, self.size, self.size)

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        parameters = self._convolution.parameters(shape)
        if any(side % self.size for side in shape[1:]):
            raise ValueError(f"Its size must divide the sides of an image of {shape[1:]}.")
        return parameters

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return self._convolution.forward(x, weight, bias).reshape(None, self.width, -1).mT


@dataclass(frozen=True)
class TokenMean(Layer):
    """The mean of the tokens: (tokens, features) becomes (features,)."""

    def forward(self, x: Tensor) -> Tensor:
        _sequence(x.dims)
        return ops.mean(x, 1)


def attended(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, dropout: float, mask: Any = None
) -> Tensor:
    """softmax(q k^T) v. A `mask` is an array of the scores to keep, or of numbers to add to them.

    Causal queries go in blocks, each of which leaves out the keys that are later than all of it.
    """
    queries, keys, parts = q.dims[-2], k.dims[-2], []
    size = LEAST_QUERIES * math.ceil(queries / (MOST_QUERY_BLOCKS * LEAST_QUERIES))
    size = size if causal and mask is None else queries
    for first in range(0, queries, size):
        rows = slice(first, first + size)
        seen = slice(rows.stop if causal else keys)
        scores = q[..., rows, :] @ k[..., seen, :].mT
        if mask is not None:
            scores = ops.where(mask, scores, HIDDEN) if mask.dtype == bool else scores + mask
        if causal:
            scores = ops.causal(scores, np.arange(queries)[rows, None], np.arange(keys)[seen])
        powers = ops.exp(scores - ops.stop_gradient(ops.max(scores, -1, keepdims=True)))
        # Dividing after the product spares a pass over the scores.
        mixed = Dropout(dropout).forward(powers) @ v[..., seen, :]
        parts.append(mixed / ops.sum(powers, -1, keepdims=True))
    return ops.concat(parts, -2)


def _flipped(x: Tensor) -> Tensor:
    """An image of (features, tokens, heads) as (heads, tokens, features), or back."""
    return x.permuted((2, 1, 0))


def _rotated(x: Tensor) -> Tensor:
    _, tokens, size = x.dims
    angles = np.arange(tokens)[:, None] * np.tile(ROTARY_BASE ** -(np.arange(0, size, 2) / size), 2)
    quarter_turn = np.eye(size, k=size // 2) - np.eye(size, k=-size // 2)
    rotated: Tensor = x * np.cos(angles) + x @ quarter_turn * np.sin(angles)
    return rotated


def _sequence(shape: Shape) -> Shape:
    if len(shape) != 2:
        raise ValueError(
            f"It takes samples of shape (tokens, features), but gets shape {shape}. "
            "Give such an input_shape, or put an Embedding before it."
        )
    return shape


def _standard_normal(shape: Shape) -> Parameter:
    return Parameter(shape, lambda rng, shape: rng.standard_normal(shape))
