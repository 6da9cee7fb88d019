"""A bias on its own."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from deepity.compiler.trace.tensor import Shape, Tensor
from deepity.layers.base import Layer, Parameter


@dataclass(frozen=True)
class Bias(Layer):
    """Adds a learned number, which starts at 0, to each place on a sample's first axis."""

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        return {"bias": Parameter(shape[:1], lambda rng, shape: np.zeros(shape), False)}

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        return x + bias.reshape(-1, *[1] * (len(x.dims) - 1))
