"""What a layer is: a description of some weights, and the forward maths that uses them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepity.compiler.trace.tensor import Shape, Tensor
from deepity.errors import shape_of

Initializer = Callable[[np.random.Generator, Shape], NDArray[Any]]


@dataclass(frozen=True)
class Parameter:
    """An array that a layer learns, and how it starts: `init(rng, shape)`.

    Only weights decay, and only they follow `configure(dist=...)`. Where `mask` is False the
    array is zero, however it was drawn or loaded. A buffer is kept with the rest, but not learned.
    """

    shape: Shape
    init: Initializer
    is_weight: bool = True
    fan_in: int = 1
    mask: NDArray[np.bool_] | None = field(default=None, compare=False)
    is_buffer: bool = False
    constraint: Callable[[Tensor], Tensor] | None = None  # applied after each update

    def __post_init__(self) -> None:
        if not isinstance(self.shape, tuple) or self.shape:
            object.__setattr__(self, "shape", shape_of("A parameter's size", self.shape))

    def masked(self, values: NDArray[Any]) -> NDArray[Any]:
        return values if self.mask is None else np.where(self.mask, values, 0)

    @classmethod
    def constant(cls, shape: Shape, value: float) -> Parameter:
        """Starts at `value`, as a norm's gain does, and does not decay."""
        return cls(shape, lambda rng, shape: np.full(shape, value), is_weight=False)

    @classmethod
    def weight(cls, shape: Shape, fan_in: int, fan_out: int) -> Parameter:
        """Starts as N(0, 2 / (fan_in + fan_out))."""
        std = math.sqrt(2 / (fan_in + fan_out))
        return cls(shape, lambda rng, shape: rng.normal(0, std, shape), True, fan_in)

    @classmethod
    def bias(cls, shape: Shape, fan_in: int) -> Parameter:
        """Starts uniform within 1 / sqrt(fan_in)."""
        limit = 1 / math.sqrt(fan_in)
        return cls(shape, lambda rng, shape: rng.uniform(-limit, limit, shape), False, fan_in)


class Layer(ABC):
    """Subclass this for a layer with parameters. Its gradients and kernels are derived.

    >>> class Scale(Layer):
    ...     def parameters(self, shape):
    ...         return {"gain": Parameter(shape, lambda rng, shape: np.ones(shape))}
    ...     def forward(self, x, gain):
    ...         return x * gain

    A layer holds no weights itself, so one layer may serve many networks.
    """

    @property
    def input_shape(self) -> Shape | None:
        """The shape of one input sample, if the layer fixes it."""
        return None

    @property
    def feature_axis(self) -> int | None:
        """The axis of a batch along which its weights put their outputs, if they make one."""
        return None

    @property
    def vocabulary(self) -> int | None:
        """If it takes tokens, how many there are. A network then checks the ones it is given."""
        return None

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        """The arrays to learn, for input samples of this shape."""
        return {}

    @abstractmethod
    def forward(self, x: Tensor, *args: Any, **parameters: Any) -> Tensor:
        """The output for a batch `x`, given each parameter by name. Rows may not mix."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"
