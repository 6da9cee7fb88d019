"""Layers that are made of layers. Each counts as one, so a PCN has one state after it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from deepity.compiler.autodiff.gradients import placeholder
from deepity.compiler.ir.node import tracing
from deepity.compiler.trace.batch import variable, zero_samples
from deepity.compiler.trace.tensor import Shape, Tensor
from deepity.layers.base import Layer, Parameter


@dataclass(frozen=True, init=False)
class Sequential(Layer):
    """Its layers in turn. Their keys start with their places, as in "0.weight"."""

    layers: tuple[Layer, ...]

    def __init__(self, *given: Any, layers: Sequence[Layer] = ()) -> None:
        if len(given) == 1 and isinstance(given[0], Iterable):
            given = tuple(given[0])
        object.__setattr__(self, "layers", tuple(map(self._checked, (*given, *layers))))

    @property
    def input_shape(self) -> Shape | None:
        return next(filter(None, (layer.input_shape for layer in self.layers)), None)

    @property
    def feature_axis(self) -> int | None:
        return next(filter(None, (layer.feature_axis for layer in reversed(self.layers))), None)

    @property
    def vocabulary(self) -> int | None:
        return self.layers[0].vocabulary if self.layers else None

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        found: dict[str, Parameter] = {}
        for place, layer in enumerate(self.layers):
            try:
                own = layer.parameters(shape)
                with tracing():
                    weights = {name: variable(name, p.shape) for name, p in own.items()}
                    shape = layer.forward(placeholder(zero_samples(shape)), **weights).dims
            except ValueError as error:
                raise ValueError(f"Its layer {place}, {layer!r}: {error}") from error
            found |= _prefixed(f"{place}.", own)
        return found

    def forward(self, x: Tensor, **parameters: Tensor) -> Tensor:
        for place, layer in enumerate(self.layers):
            x = layer.forward(x, **_under(f"{place}.", parameters))
        return x

    def _checked(self, layer: Any) -> Layer:
        if not isinstance(layer, Layer):
            raise TypeError(
                f"{type(self).__name__} takes layers, such as ReLU() or Function(f), not "
                f"{layer!r}. It has no states inside: put Splitters and Mergers between blocks."
            )
        return layer

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.layers))})"


@dataclass(frozen=True, init=False)
class Residual(Sequential):
    """x + layers(x); or skip(x) + layers(x), where the keys of `skip` start with "skip."."""

    skip: Layer | None

    def __init__(
        self, *given: Any, skip: Layer | None = None, layers: Sequence[Layer] = ()
    ) -> None:
        super().__init__(*given, layers=layers)
        object.__setattr__(self, "skip", None if skip is None else self._checked(skip))

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        skipping = self.skip.parameters(shape) if self.skip else {}
        return super().parameters(shape) | _prefixed("skip.", skipping)

    def forward(self, x: Tensor, **parameters: Tensor) -> Tensor:
        y = super().forward(x, **parameters)
        skipped = self.skip.forward(x, **_under("skip.", parameters)) if self.skip else x
        if skipped.dims != y.dims:
            raise ValueError(
                f"Its layers give shape {y.dims}, but it adds shape {skipped.dims} to that. "
                "Give it a skip= layer that makes them match."
            )
        return skipped + y

    def __repr__(self) -> str:
        plain = super().__repr__()
        return f"{plain[:-1]}, skip={self.skip!r})" if self.skip else plain


def _prefixed(prefix: str, parameters: Mapping[str, Parameter]) -> dict[str, Parameter]:
    return {prefix + name: parameter for name, parameter in parameters.items()}


def _under(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): x for key, x in weights.items() if key.startswith(prefix)}
