"""Functions on traced images, (batch, channels, height, width). They are named as in PyTorch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from deepity.compiler.ir.tables import Blocks, Table, Window
from deepity.compiler.trace import structured
from deepity.compiler.trace.axes import storage_order
from deepity.compiler.trace.tensor import Operand, Shape, Tensor, as_tensor
from deepity.errors import whole_number

__all__ = ["avg_pool2d", "conv2d", "conv_transpose2d", "max_pool2d"]

Sizes = int | Sequence[int]  # one for both axes, or (height, width)


def conv2d(
    x: Tensor,
    weight: Operand,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`weight` is (out_channels, in_channels / groups, height, width)."""
    kernels = _kernels(x, weight, in_axis=1, groups=groups)
    window = _window(x.dims[1:], kernels.dims[2:], stride, padding, dilation)
    (outputs, inputs), op = kernels.dims[:2], structured.product
    if groups > 1:
        group_of = np.arange(outputs) // per_group(outputs, groups)
        if inputs == 1:
            x, op = x[:, group_of], structured.depthwise
        else:  # the groups are blocks on the diagonal of a whole kernel
            group, within = np.divmod(np.arange(x.dims[0]), inputs)
            kernels = kernels[:, within] * (group_of[:, None] == group)[..., None, None]
    return Tensor(op(x.node, kernels.node, by=window), (outputs, *window.slid))


def conv_transpose2d(
    x: Tensor, weight: Operand, stride: Sizes = 1, padding: Sizes = 0, output_padding: Sizes = 0
) -> Tensor:
    """The adjoint of `conv2d`. `weight` is (in_channels, out_channels, height, width).

    A strided convolution maps several sizes to one, and `output_padding` picks among them.
    """
    kernels = _kernels(x, weight, in_axis=0)
    stride, padding = pair("stride", stride), pair("padding", padding, least=0)
    extra = pair("output_padding", output_padding, least=0)
    if extra[0] >= stride[0] or extra[1] >= stride[1]:
        raise ValueError(f"output_padding {extra} must be less than the stride {stride}.")
    size = tuple(
        (x.dims[1 + i] - 1) * stride[i] + kernels.dims[2 + i] - 2 * padding[i] + extra[i]
        for i in (0, 1)
    )
    if min(size) < 1:
        raise ValueError(f"Padding {padding} crops the whole output away. Use less.")
    window = _window(size, kernels.dims[2:], stride, padding)
    transposed = structured.transpose(kernels.node, by=Blocks(window.taps))
    y = structured.product(x.node, transposed, by=window.reverse)
    return Tensor(y, (kernels.dims[1], *size))


def max_pool2d(x: Tensor, size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> Tensor:
    """The largest value in each window. The stride defaults to `size`; padding never wins."""
    return _pooled(structured.max_pool, x, size, stride, padding)


def avg_pool2d(x: Tensor, size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> Tensor:
    """The mean of each window. The stride defaults to `size`; padding counts as zeros."""
    height, width = pair("size", size)
    return _pooled(structured.sum_pool, x, size, stride, padding) * (1 / (height * width))


def pixels_at(x: Tensor, rows: NDArray[np.int64], columns: NDArray[np.int64]) -> Tensor:
    """The image that is made of these rows and columns."""
    Window((len(rows), len(columns))).require_room(1)
    sources = columns[:, None] * x.dims[1] + rows
    pooled = structured.sum_pool(x.node, by=Table(sources.reshape(-1, 1)))
    return Tensor(pooled, (x.dims[0], len(rows), len(columns)))


def pair(what: str, sizes: Sizes, least: int = 1) -> tuple[int, int]:
    both = sizes if isinstance(sizes, tuple | list) else (sizes, sizes)
    if len(both) != 2:
        raise ValueError(f"{what} must be one number or (height, width), not {sizes!r}.")
    return whole_number(what, both[0], least), whole_number(what, both[1], least)


def channels_of(dims: Shape) -> int:
    if len(dims) != 3:
        raise ValueError(
            f"It takes images of shape (channels, height, width), but gets shape {dims}. "
            "Give such an input_shape, or put Reshape(channels, height, width) before it."
        )
    return dims[0]


def per_group(channels: int, groups: int) -> int:
    if channels % whole_number("groups", groups):
        raise ValueError(f"The {groups} groups must divide the {channels} channels.")
    return channels // groups


def _kernels(x: Tensor, weight: Operand, in_axis: int, groups: int = 1) -> Tensor:
    kernels, channels = as_tensor(weight), per_group(channels_of(x.dims), groups)
    if not x.batched or kernels.batched or kernels.ndim != 4 or kernels.dims[in_axis] != channels:
        order = f"out_channels, {channels}" if in_axis else f"{channels}, out_channels"
        raise ValueError(
            f"Cannot convolve shape {x.shape} with {kernels.shape}: it takes a batch of images, "
            f"and weights of shape ({order}, height, width)."
        )
    return kernels


def _window(
    size: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = 1
) -> Window:
    window = Window(
        pair("The image's size", size),
        pair("size", kernel),
        pair("stride", stride),
        pair("padding", padding, least=0),
        pair("dilation", dilation),
    )
    if min(window.slid) < 1:
        raise ValueError(
            f"A window of {window.span} does not fit in an image of {window.size} with padding "
            f"{window.padding}. Use a smaller window, more padding or a larger input."
        )
    window.require_room(window.outputs)
    return window


def _pooled(
    op: structured.Structured, x: Tensor, size: Sizes, stride: Sizes | None, padding: Sizes
) -> Tensor:
    channels = channels_of(x.dims)
    window = _window(x.dims[1:], size, size if stride is None else stride, padding)
    if any(2 * pad > side for pad, side in zip(window.padding, window.kernel, strict=True)):
        raise ValueError(f"Padding {window.padding} must be at most half of {window.kernel}.")
    # Listed row by row, so that a tie goes to the pixel that PyTorch picks.
    table = Table(window.pixels.array[:, storage_order(window.kernel, (1, 0)).ravel()])
    return Tensor(op(x.node, by=table), (channels, *window.slid))
