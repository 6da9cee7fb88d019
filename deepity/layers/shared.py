"""Weights that several layers share."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from deepity.compiler.trace import ops
from deepity.compiler.trace.tensor import Shape, Tensor
from deepity.errors import one_of
from deepity.layers.base import Layer, Parameter


@dataclass(frozen=True)
class SharedParameter(Parameter):
    """It has this `key` wherever in a network it is used. A `state_dict` has it under its
    `aliases` too."""

    key: str = ""
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True)
class Shared(Layer):
    """`layer`, with the weights of every other `Shared` of this name, keyed "<name>.weight".

    With `transpose`, the layer's weight is the shared one with its first two axes swapped, and
    its bias, which fits the other side, is "<name>.T.bias". This ties an autoencoder:

    >>> from deepity import Linear
    >>> layers = Shared("w", Linear(8, 2)), Shared("w", Linear(2, 8), transpose=True)
    """

    name: str
    layer: Layer
    transpose: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name or not isinstance(self.layer, Layer):
            raise TypeError('Shared takes a name and a layer, as in Shared("w", Linear(4, 4)).')
        one_of("value for transpose", self.transpose, (True, False))

    @property
    def input_shape(self) -> Shape | None:
        return self.layer.input_shape

    @property
    def feature_axis(self) -> int | None:
        return self.layer.feature_axis

    @property
    def vocabulary(self) -> int | None:
        return self.layer.vocabulary

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        own = self.layer.parameters(shape)
        if not any(len(p.shape) > 1 or not self.transpose for p in own.values()):
            raise ValueError(f"It has no weights to {'transpose' if self.transpose else 'share'}.")
        return {name: self._shared(name, p) for name, p in own.items()}

    def forward(self, x: Tensor, **parameters: Any) -> Tensor:
        if self.transpose:
            parameters = {name: _swapped(w) for name, w in parameters.items()}
        return self.layer.forward(x, **parameters)

    def _shared(self, name: str, own: Parameter) -> Parameter:
        if self.transpose and len(own.shape) < 2:
            name = f"T.{name}"
        elif self.transpose:
            init, (rows, columns, *rest) = own.init, own.shape
            own = replace(
                own,
                mask=None if own.mask is None else own.mask.swapaxes(0, 1),
                shape=(columns, rows, *rest),
                init=lambda rng, _: np.swapaxes(init(rng, (rows, columns, *rest)), 0, 1),
            )
        return SharedParameter(**{"key": f"{self.name}.{name}", **vars(own)})

    def __repr__(self) -> str:
        return f"Shared({self.name!r}, {self.layer!r}{', transpose=True' * self.transpose})"


def _swapped(weight: Tensor) -> Tensor:
    if weight.ndim < 3:
        return weight.T if weight.ndim == 2 else weight
    return ops.permute_dims(weight, (1, 0, *range(2, weight.ndim)))
