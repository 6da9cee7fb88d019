"""Dropout."""

from __future__ import annotations

from dataclasses import dataclass

from deepity.compiler.trace import context
from deepity.compiler.trace.tensor import Tensor
from deepity.errors import real_number
from deepity.layers.base import Layer


@dataclass(frozen=True)
class Dropout(Layer):
    """In training, each element is zero with probability `p`, and else is divided by 1 - p."""

    p: float = 0.5

    def __post_init__(self) -> None:
        real_number("Dropout's p", self.p, below=1)

    def forward(self, x: Tensor) -> Tensor:
        if not self.p or not context.is_training():
            return x
        return x * ((context.uniform(x.shape) >= self.p) / (1 - self.p))
