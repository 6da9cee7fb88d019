"""Layers that change a sample's shape. Elements keep NumPy's and PyTorch's order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from deepity.compiler.trace.tensor import Shape, Tensor
from deepity.errors import whole_number
from deepity.layers.base import Layer


@dataclass(frozen=True)
class Flatten(Layer):
    """Each sample as a vector."""

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(None, -1)


@dataclass(frozen=True, init=False)
class Reshape(Layer):
    """Each sample in this shape, which leaves out the batch axis. One size may be -1."""

    shape: Shape

    def __init__(self, *sizes: Any, shape: Sequence[int] = ()) -> None:
        if len(sizes) == 1 and isinstance(sizes[0], tuple | list):
            sizes = tuple(sizes[0])
        if bool(sizes) == bool(shape):
            raise ValueError("Reshape takes one sample's shape, as in Reshape(1, 28, 28).")
        checked = [-1 if n == -1 else whole_number("Reshape's size", n) for n in sizes or shape]
        object.__setattr__(self, "shape", tuple(checked))

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(None, *self.shape)

    def __repr__(self) -> str:
        return f"Reshape({', '.join(map(str, self.shape))})"
