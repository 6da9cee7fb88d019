"""Layers that normalise."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from deepity.compiler.trace import context, ops
from deepity.compiler.trace.batch import argument
from deepity.compiler.trace.tensor import Shape, Tensor, Tensors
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
        group_of = np.arange(x.dims[0]) // (x.dims[0] // self.groups)

        def group_mean(values: Tensor) -> Tensor:
            groups = ops.mean(_channel_means(values).reshape(None, self.groups, -1), -1)
            return groups[:, group_of]

        centred = x - _by_channel(group_mean(x), x)
        scale = weight / ops.sqrt(group_mean(centred**2) + self.eps)
        return centred * _by_channel(scale, x) + _by_channel(bias, x)


@dataclass(frozen=True)
class BatchNorm(Layer):
    """As `LayerNorm`, for each channel of (channels, ...), over the batch and the other axes.

    That is in training, where running averages move `momentum` of the way to the batch's mean and
    unbiased variance. Every other call uses those averages.
    """

    eps: float = 1e-5
    momentum: float = 0.1

    def __post_init__(self) -> None:
        real_number("BatchNorm's eps", self.eps)
        if real_number("BatchNorm's momentum", self.momentum) > 1:
            raise ValueError(f"BatchNorm's momentum must be at most 1, not {self.momentum}.")

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        buffers = {
            "running_mean": Parameter.constant(shape[:1], 0.0),
            "running_var": Parameter.constant(shape[:1], 1.0),
            "num_batches_tracked": Parameter.constant((), 0.0),
        }
        return _gain_and_bias(shape[0]) | {
            k: replace(x, is_buffer=True) for k, x in buffers.items()
        }

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor, **buffers: Tensor) -> Tensor:
        mean, variance = buffers["running_mean"], buffers["running_var"]
        if context.is_training():
            mean = context.batch_mean(_channel_means(x))
            variance = context.batch_mean(_channel_means((x - _by_channel(mean, x)) ** 2))
            self._track(mean, variance, math.prod(x.dims[1:]), buffers)
        scale = weight / ops.sqrt(variance + self.eps)
        return (x - _by_channel(mean, x)) * _by_channel(scale, x) + _by_channel(bias, x)

    def _track(self, mean: Tensor, variance: Tensor, each: int, buffers: Tensors) -> None:
        share = self.momentum
        context.update(buffers["running_mean"], lambda old: old + share * (mean - old))
        context.update(buffers["running_var"], _RunningVariance(variance, each, share))
        context.update(buffers["num_batches_tracked"], lambda old: old + 1)


@dataclass(frozen=True)
class _RunningVariance:
    variance: Tensor
    each: int  # how many of a channel's values one sample has
    share: float

    def __call__(self, old: Tensor) -> Tensor:
        count = argument("batch") * self.each
        return old + self.share * (self.variance * (count / (count - 1)) - old)


def needs_two_samples(training: context.Context) -> bool:
    """Whether, in this pass, one sample would leave a `BatchNorm` one value for each channel."""
    return any(
        isinstance(x, _RunningVariance) and x.each == 1 for _, x in training.updates.values()
    )


def _channel_means(x: Tensor) -> Tensor:
    return ops.mean(x, tuple(range(2, x.ndim)))


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    """A value for each channel, shaped to broadcast against `like`."""
    return values[(..., *[None] * (len(like.dims) - 1))]


def _unit_rms(x: Tensor, eps: float) -> Tensor:
    return x * (1 / ops.sqrt(ops.mean(x**2, -1, keepdims=True) + eps))


def _gain_and_bias(count: int) -> dict[str, Parameter]:
    return {"weight": Parameter.constant((count,), 1.0), "bias": Parameter.constant((count,), 0.0)}
