"""Layers that normalise each sample by its own statistics."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from deepity.compiler.trace import ops
from deepity.compiler.trace.tensor import Shape, Tensor
from deepity.errors import real_number, whole_number
from deepity.layers.base import Layer, Parameter


@dataclass(frozen=True)
class LayerNorm(Layer):
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last axis."""

    eps: float = 1e-5

    def __post_init__(self) -> None:
        real_number("LayerNorm's eps", self.eps)

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        return _gain_and_bias(shape[-1])

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return _unit_rms(x - ops.mean(x, -1, keepdims=True), self.eps) * weight + bias


@dataclass(frozen=True)
class RMSNorm(Layer):
    """x / sqrt(mean(x^2) + eps) * weight, over the last axis. `eps` is PyTorch's for float32."""

    eps: float = 2**-23

    def __post_init__(self) -> None:
        real_number("RMSNorm's eps", self.eps)

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        return {"weight": Parameter.constant(shape[-1:], 1.0)}

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return _unit_rms(x, self.eps) * weight


@dataclass(frozen=True)
class GroupNorm(Layer):
    """As `LayerNorm`, over each of `groups` runs of channels and all their pixels.

    Samples are (channels, ...), and each channel has a weight and a bias.
    """

    groups: int
    eps: float = 1e-5

    def __post_init__(self) -> None:
        whole_number("GroupNorm's groups", self.groups)
        real_number("GroupNorm's eps", self.eps)

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        if shape[0] % self.groups:
            raise ValueError(f"Its groups must divide the {shape[0]} channels of shape {shape}.")
        return _gain_and_bias(shape[0])

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        by_channel = (-1, *(1,) * (len(x.dims) - 1))
        group_of = np.arange(x.dims[0]) // (x.dims[0] // self.groups)

        def group_mean(values: Tensor) -> Tensor:
            channels = ops.mean(values, tuple(range(2, x.ndim)))
            groups = ops.mean(channels.reshape(None, self.groups, -1), -1)
            return groups[:, group_of.reshape(by_channel)]

        centred = x - group_mean(x)
        scale = weight.reshape(by_channel) / ops.sqrt(group_mean(centred**2) + self.eps)
        return centred * scale + bias.reshape(by_channel)


def _unit_rms(x: Tensor, eps: float) -> Tensor:
    return x * (1 / ops.sqrt(ops.mean(x**2, -1, keepdims=True) + eps))


def _gain_and_bias(count: int) -> dict[str, Parameter]:
    return {"weight": Parameter.constant((count,), 1.0), "bias": Parameter.constant((count,), 0.0)}
