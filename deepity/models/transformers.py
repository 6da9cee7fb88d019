"""Transformers, as lists of layers with a state after every attention and every MLP."""

from __future__ import annotations

from deepity.errors import whole_number
from deepity.graphs.splitters import Item, Splitter
from deepity.layers import (
    Attention,
    Embedding,
    GeLU,
    LayerNorm,
    Linear,
    Patches,
    PositionEmbedding,
    Residual,
    TokenMean,
)


def transformer(
    vocabulary: int = 256, width: int = 64, heads: int = 4, blocks: int = 2, rotary: bool = False
) -> list[Item]:
    """A causal language model with norms before its blocks, as in GPT-2.

    Give the network `input_shape=tokens`. At each token it scores every possible next one.
    """
    positions = [] if rotary else [PositionEmbedding()]
    body = _blocks(blocks, width, heads, causal=True, rotary=rotary)
    return [Embedding(vocabulary, width), *positions, *body, LayerNorm(), Linear(width, vocabulary)]


def vit(
    classes: int = 10, patch: int = 4, width: int = 64, heads: int = 4, blocks: int = 2
) -> list[Item]:
    """A vision transformer (Dosovitskiy et al., arXiv:2010.11929) that reads out its tokens' mean.

    Give the network `input_shape=(channels, height, width)`.
    """
    tokens = Patches(width, patch), PositionEmbedding()
    return [
        *tokens,
        *_blocks(blocks, width, heads),
        LayerNorm(),
        TokenMean(),
        Linear(width, classes),
    ]


def _blocks(count: int, width: int, heads: int, **attention: bool) -> list[Item]:
    layers: list[Item] = []
    for number in range(1, whole_number("blocks", count) + 1):
        layers += [
            Residual(LayerNorm(), Attention(heads, **attention)),
            Splitter(f"attention{number}"),
            Residual(LayerNorm(), Linear(width, 4 * width), GeLU(), Linear(4 * width, width)),
            Splitter(f"mlp{number}"),
        ]
    return layers
