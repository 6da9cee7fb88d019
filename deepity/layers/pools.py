"""Layers that pool over neighbours: in space, or across channels."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from deepity.compiler.trace import ops
from deepity.compiler.trace.images import (
    Sizes,
    avg_pool2d,
    channels_of,
    conv2d,
    max_pool2d,
    pair,
    pixels_at,
)
from deepity.compiler.trace.tensor import Tensor
from deepity.errors import one_of, real_number, whole_number
from deepity.layers.base import Layer
from deepity.memory import require_memory


@dataclass(frozen=True)
class _Pool(Layer):
    size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0

    def __post_init__(self) -> None:
        name = type(self).__name__
        pair(f"{name}'s size", self.size)
        pair(f"{name}'s padding", self.padding, least=0)
        if self.stride is not None:
            pair(f"{name}'s stride", self.stride)


@dataclass(frozen=True)
class MaxPool(_Pool):
    """The largest value in each window. Sizes are one number or (height, width).

    The stride defaults to `size`. Pixels that do not fill a last window are dropped.
    """

    def forward(self, x: Tensor) -> Tensor:
        return max_pool2d(x, self.size, self.stride, self.padding)


@dataclass(frozen=True)
class AvgPool(_Pool):
    """The mean of each window, with the arguments of `MaxPool`. Padding counts as zeros."""

    def forward(self, x: Tensor) -> Tensor:
        return avg_pool2d(x, self.size, self.stride, self.padding)


@dataclass(frozen=True)
class GlobalMaxPool(Layer):
    """The largest value in each channel: (channels, height, width) becomes (channels,)."""

    def forward(self, x: Tensor) -> Tensor:
        return max_pool2d(x, x.dims[1:]).reshape(None, -1)


@dataclass(frozen=True)
class GlobalAvgPool(Layer):
    """The mean of each channel: (channels, height, width) becomes (channels,)."""

    def forward(self, x: Tensor) -> Tensor:
        channels_of(x.dims)
        return ops.mean(x, (2, 3))


@dataclass(frozen=True)
class Upsample(Layer):
    """Each side of an image, `scale` times as long: "nearest" repeats pixels, and "bilinear"
    interpolates between their centres, as PyTorch does with align_corners=False."""

    scale: Sizes
    mode: str = "nearest"

    def __post_init__(self) -> None:
        pair("Upsample's scale", self.scale)
        one_of("mode", self.mode, ("nearest", "bilinear"))

    def forward(self, x: Tensor) -> Tensor:
        channels_of(x.dims)
        sides = list(zip(x.dims[1:], pair("scale", self.scale), strict=True))
        if self.mode == "nearest":
            return pixels_at(x, *(np.arange(side * scale) // scale for side, scale in sides))
        for axis, (side, scale) in enumerate(sides):
            centres = np.clip((np.arange(side * scale) + 0.5) / scale - 0.5, 0, side - 1)
            lines = [np.arange(n) for n in x.dims[1:]]
            lines[axis] = np.floor(centres).astype(int)
            before = pixels_at(x, *lines)
            lines[axis] = np.ceil(centres).astype(int)
            share = np.expand_dims(centres % 1, 1 - axis)
            x = before * (1 - share) + pixels_at(x, *lines) * share
        return x


@dataclass(frozen=True)
class LocalResponseNorm(Layer):
    """x / (k + alpha m)^beta, where m is the mean of x^2 over the `size` nearest channels."""

    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0

    def __post_init__(self) -> None:
        whole_number("LocalResponseNorm's size", self.size)
        real_number("LocalResponseNorm's alpha", self.alpha)
        real_number("LocalResponseNorm's beta", self.beta)
        if real_number("LocalResponseNorm's k", self.k) == 0:
            raise ValueError("LocalResponseNorm's k must be above 0, or a blank pixel gives 0 / 0.")

    def forward(self, x: Tensor) -> Tensor:
        count = channels_of(x.dims)
        require_memory(f"LocalResponseNorm over {count:,} channels", 32 * count**2, "Use fewer.")
        channels = np.arange(count)
        offsets = channels - channels[:, None] + self.size // 2
        near = (offsets >= 0) & (offsets < self.size)
        total = conv2d(ops.square(x), near[..., None, None])
        return x * (self.k + self.alpha / self.size * total) ** -self.beta
