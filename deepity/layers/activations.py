"""Layers without parameters that act on each element, and `Function` for any other."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass

from deepity.compiler.trace import ops
from deepity.compiler.trace.tensor import Tensor
from deepity.errors import one_of, real_number
from deepity.layers.base import Layer


@dataclass(frozen=True)
class Function(Layer):
    """Any parameter-free `f(x)` written with `deepity.ops` or operators."""

    f: Callable[[Tensor], Tensor]

    def forward(self, x: Tensor) -> Tensor:
        return self.f(x)

    def __repr__(self) -> str:
        return f"Function({getattr(self.f, '__name__', self.f)})"


@dataclass(frozen=True)
class Gain(Layer):
    """x times a fixed number."""

    factor: float

    def __post_init__(self) -> None:
        real_number("Gain's factor", self.factor, least=-sys.float_info.max)

    def forward(self, x: Tensor) -> Tensor:
        return self.factor * x


@dataclass(frozen=True)
class Sigmoid(Layer):
    """1 / (1 + exp(-x))."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.sigmoid(x)


@dataclass(frozen=True)
class TanH(Layer):
    """tanh(x)."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.tanh(x)


@dataclass(frozen=True)
class ReLU(Layer):
    """max(x, 0)."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.larger(x, 0)


@dataclass(frozen=True)
class LeakyReLU(Layer):
    """x where it is positive, and `slope` x elsewhere."""

    slope: float = 0.01

    def forward(self, x: Tensor) -> Tensor:
        return ops.where(x > 0, x, self.slope * x)


@dataclass(frozen=True)
class HardTanH(Layer):
    """x, clipped to [-1, 1]."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.clip(x, -1, 1)


@dataclass(frozen=True)
class GeLU(Layer):
    """x Phi(x), where Phi is the normal distribution function, or its "tanh" approximation."""

    approximate: str = "none"

    def __post_init__(self) -> None:
        one_of("approximation", self.approximate, ("none", "tanh"))

    def forward(self, x: Tensor) -> Tensor:
        if self.approximate == "tanh":
            return 0.5 * x * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        return 0.5 * x * (1 + ops.erf(x * math.sqrt(0.5)))

    def __repr__(self) -> str:
        return "GeLU()" if self.approximate == "none" else "GeLU(approximate='tanh')"


@dataclass(frozen=True)
class SiLU(Layer):
    """x sigmoid(x)."""

    def forward(self, x: Tensor) -> Tensor:
        return x * ops.sigmoid(x)


@dataclass(frozen=True)
class Softplus(Layer):
    """log(1 + exp(x))."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.softplus(x)


@dataclass(frozen=True)
class Softmax(Layer):
    """exp(x), scaled to sum to 1 along `axis`. Axis 0 is the batch, so channels are axis 1."""

    axis: int = -1

    def forward(self, x: Tensor) -> Tensor:
        return ops.softmax(x, self.axis)
