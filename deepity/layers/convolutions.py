"""Convolutions. Their input channels follow from the layer before."""

from __future__ import annotations

from dataclasses import dataclass, replace

from deepity.compiler.trace.images import (
    Sizes,
    channels_of,
    conv2d,
    conv_transpose2d,
    pair,
    per_group,
)
from deepity.compiler.trace.tensor import Shape, Tensor
from deepity.errors import one_of, whole_number
from deepity.layers.base import Layer, Parameter


@dataclass(frozen=True)
class _Convolution(Layer):
    out_channels: int
    kernel_h: int
    kernel_w: int
    stride_h: int = 1
    stride_w: int = 1
    pad_h: int = 0
    pad_w: int = 0
    bias: bool = True

    feature_axis = 1

    def __post_init__(self) -> None:
        for name in ("out_channels", "kernel_h", "kernel_w", "stride_h", "stride_w"):
            whole_number(f"{type(self).__name__}'s {name}", getattr(self, name))
        for name in ("pad_h", "pad_w"):
            whole_number(f"{type(self).__name__}'s {name}", getattr(self, name), least=0)
        one_of("value for bias", self.bias, (True, False))

    def _parameters(self, channels: Shape, fan_in: int, fan_out: int) -> dict[str, Parameter]:
        weight = Parameter.weight((*channels, self.kernel_h, self.kernel_w), fan_in, fan_out)
        bias = {"bias": Parameter.bias((self.out_channels,), fan_in)} if self.bias else {}
        return {"weight": weight, **bias}


@dataclass(frozen=True)
class Convolution(_Convolution):
    """PyTorch's Conv2d: the weight is (out_channels, in_channels / groups, kernel_h, kernel_w).

    A side of n pixels becomes (n + 2 pad - dilation (kernel - 1) - 1) // stride + 1. With as many
    `groups` as input channels it is depthwise.
    """

    dilation: Sizes = 1
    groups: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        pair("Convolution's dilation", self.dilation)
        per_group(self.out_channels, self.groups)

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        inputs, outputs = (
            per_group(n, self.groups) for n in (channels_of(shape), self.out_channels)
        )
        taps = self.kernel_h * self.kernel_w
        return self._parameters((self.out_channels, inputs), inputs * taps, outputs * taps)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        stride, padding = (self.stride_h, self.stride_w), (self.pad_h, self.pad_w)
        return biased(conv2d(x, weight, stride, padding, self.dilation, self.groups), bias)


@dataclass(frozen=True)
class Convolution1D(Layer):
    """PyTorch's Conv1d, on samples of (channels, length). It is `Convolution` along one axis."""

    out_channels: int
    kernel: int
    stride: int = 1
    pad: int = 0
    bias: bool = True
    dilation: int = 1
    groups: int = 1

    feature_axis = 1

    def __post_init__(self) -> None:
        for name in ("out_channels", "kernel", "stride", "pad", "dilation"):
            whole_number(f"Convolution1D's {name}", getattr(self, name), least=int(name != "pad"))
        _ = self._on_a_column  # which checks the rest

    @property
    def _on_a_column(self) -> Convolution:
        sizes = self.kernel, 1, self.stride, 1, self.pad, 0
        return Convolution(self.out_channels, *sizes, self.bias, self.dilation, self.groups)

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        if len(shape) != 2:
            raise ValueError(
                f"It takes samples of shape (channels, length), but gets shape {shape}. "
                "Give such an input_shape, or put Reshape(channels, length) before it."
            )
        found = self._on_a_column.parameters((*shape, 1))
        return found | {"weight": replace(found["weight"], shape=found["weight"].shape[:-1])}

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._on_a_column.forward(x[..., None], weight[..., None], bias)[..., 0]


@dataclass(frozen=True)
class ConvolutionTranspose(_Convolution):
    """PyTorch's ConvTranspose2d: the weight is (in_channels, out_channels, kernel_h, kernel_w).

    A side of n pixels becomes (n - 1) stride + kernel - 2 pad + output_padding.
    """

    output_padding: Sizes = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        pair("ConvolutionTranspose's output_padding", self.output_padding, least=0)

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        channels, taps = channels_of(shape), self.kernel_h * self.kernel_w
        # The stride spreads the taps out, so an output pixel meets only some of them.
        fan_in = max(1, channels * taps // (self.stride_h * self.stride_w))
        return self._parameters((channels, self.out_channels), fan_in, self.out_channels * taps)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        stride, padding = (self.stride_h, self.stride_w), (self.pad_h, self.pad_w)
        return biased(conv_transpose2d(x, weight, stride, padding, self.output_padding), bias)


def biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.reshape(-1, 1, 1)
