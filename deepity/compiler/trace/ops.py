"""Functions on traced arrays. Users reach them as `deepity.ops`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from deepity.compiler.ir.tables import ABSENT, Table
from deepity.compiler.trace import algebra, elementwise, images, structured
from deepity.compiler.trace.elementwise import *  # noqa: F403
from deepity.compiler.trace.elementwise import exp, larger, log, maximum, smaller, stop_gradient
from deepity.compiler.trace.images import *  # noqa: F403
from deepity.compiler.trace.structured import Structured
from deepity.compiler.trace.tensor import Operand, Tensor, as_tensor, mixing_samples

Axes = int | tuple[int, ...] | None


def sign(x: Tensor) -> Tensor:
    return (x > 0) - (x < 0)


def clip(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    floored = x if min is None else larger(x, min)
    return floored if max is None else smaller(floored, max)


def custom_gradient(value: Tensor, like: Tensor) -> Tensor:
    """`value`, with the gradient that `like` would have in its place."""
    if value.shape != like.shape:
        raise ValueError(f"custom_gradient needs equal shapes, not {value.shape} and {like.shape}.")
    return elementwise.surrogate(1, value, like)


def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x)), without overflow."""
    shift = stop_gradient(maximum(x, 0))
    return shift + log(exp(x - shift) + exp(-shift))


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    powers = exp(_peak_at_zero(x, axis))
    return powers / sum(powers, axis, keepdims=True)


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    shifted = _peak_at_zero(x, axis)
    return shifted - log(sum(exp(shifted), axis, keepdims=True))


def sum(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduced(structured.sum_pool, structured.sum_columns, x, axis, keepdims)


def max(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Elements that tie share the gradient equally."""
    x = as_tensor(x)
    axes = _sample_axes(x, axis)
    if (
        axes
        and x.order[-1] in axes
        and 1 < x.dims[x.order[-1]] < math.prod(x.dims[a] for a in axes)
    ):
        # Two reductions in turn would share it unequally, so these axes are first made one.
        kept = [n for a, n in enumerate(x.dims) if a not in axes]
        x_by_one = x.rearranged(lambda y: np.moveaxis(y, axes, range(len(axes))).reshape(-1, *kept))
        dims = tuple(1 if a in axes else n for a, n in enumerate(x.dims)) if keepdims else kept
        return max(x_by_one, int(x.batched)).rearranged(lambda y: y.reshape(dims))
    return _reduced(structured.max_positions, structured.max_columns, x, axis, keepdims)


def min(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return -max(-x, axis, keepdims)


def mean(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return sum(x, axis, keepdims) / math.prod(x.dims[a] for a in _sample_axes(x, axis))


def matmul(x: Tensor, weights: Operand) -> Tensor:
    return x @ weights


def reshape(x: Tensor, shape: Sequence[Any]) -> Tensor:
    return x.reshape(shape)


def permute_dims(x: Tensor, axes: Sequence[int]) -> Tensor:
    if x.batched and axes[0] % x.ndim != 0:
        mixing_samples("Moving the first axis")
    order = _sample_axes(x, tuple(axes[x.batched :]))
    if len(order) != len(x.dims):
        raise ValueError(f"The axes {tuple(axes)} must list every axis of shape {x.shape}.")
    return x.permuted(order)


def concat(parts: Sequence[Tensor], axis: int = 1) -> Tensor:
    (along,) = _sample_axes(parts[0], axis)
    if len({x.dims[:along] + x.dims[along + 1 :] for x in parts}) > 1:
        shapes = " and ".join(str(x.shape) for x in parts)
        raise ValueError(f"Shapes {shapes} cannot be joined along axis {axis}.")
    ends = np.cumsum([x.dims[along] for x in parts])
    placed = []
    for x, end in zip(parts, ends, strict=True):
        margins = [(0, 0)] * len(x.dims)
        margins[along] = (end - x.dims[along], ends[-1] - end)
        placed.append(x.rearranged(partial(np.pad, pad_width=margins, constant_values=ABSENT)))
    return reduce(Tensor.__add__, placed)


def zeros_like(x: Tensor) -> Tensor:
    return Tensor(algebra.zeros(x.stored.type), x.dims, x.order)


def _peak_at_zero(x: Tensor, axis: int) -> Tensor:
    return x - stop_gradient(max(x, axis, keepdims=True))


def _sample_axes(x: Tensor, axis: Axes) -> tuple[int, ...]:
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if x.batched and 0 in axes:
        mixing_samples("Working along every axis" if axis is None else f"Working along axis {axis}")
    return tuple(a - x.batched for a in axes)


def _reduced(
    over_positions: Structured,
    over_columns: Structured,
    operand: Operand,
    axis: Axes,
    keepdims: bool,
) -> Tensor:
    x = as_tensor(operand)
    axes = _sample_axes(x, axis)
    node, across = x.stored, x.order[:-1]
    if pooled := [across.index(a) for a in sorted(axes) if a in across and x.dims[a] > 1]:
        positions = np.arange(node.type.positions).reshape([x.dims[a] for a in across])
        windows = np.moveaxis(positions, pooled, range(-len(pooled), 0))
        reads = math.prod(windows.shape[-len(pooled) :])
        node = over_positions(node, by=Table(windows.reshape(-1, reads)))
    if axes and x.order[-1] in axes:
        node = over_columns(node)
    kept = Tensor(node, tuple(1 if a in axes else n for a, n in enumerate(x.dims)), x.order)
    return kept if keepdims else kept.rearranged(lambda y: y.squeeze(axes))


_ELEMENTWISE = (x for x in vars(elementwise).values() if isinstance(x, elementwise.Elementwise))
_FUNCTIONS: tuple[Callable[..., Tensor], ...] = (
    *(op for op in _ELEMENTWISE if op.is_public),
    *(custom_gradient, sign, clip, softplus, zeros_like, sum, mean, max, min, softmax, log_softmax),
    *(reshape, permute_dims, concat, matmul),
    *(getattr(images, name) for name in images.__all__),
)
PUBLIC = {function.__name__: function for function in _FUNCTIONS}
