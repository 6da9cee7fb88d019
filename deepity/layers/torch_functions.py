"""PyTorch's functions, under their own names and signatures, on traced arrays."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from deepity.compiler.ir.tables import ABSENT
from deepity.compiler.trace import ops
from deepity.compiler.trace.batch import zero_samples
from deepity.compiler.trace.context import Context
from deepity.compiler.trace.images import pair
from deepity.compiler.trace.tensor import Operand, Tensor, as_tensor, mixing_samples
from deepity.errors import refuse
from deepity.layers.activations import GeLU, LeakyReLU, ReLU, SiLU
from deepity.layers.convolutions import biased
from deepity.layers.dropout import Dropout
from deepity.layers.norms import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from deepity.layers.pools import LocalResponseNorm, Upsample
from deepity.layers.tokens import Attention, attended

FEATURE_AXES = {"linear": -1, "embedding": -1, "self_attention": -1}
FEATURE_AXES |= {"conv1d": 1, "conv2d": 1, "conv_transpose2d": 1}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{x: ops.PUBLIC[x] for x in "abs square sqrt exp log sin cos tanh sigmoid erf sign".split()},  # noqa: SIM905
    **{x: ops.PUBLIC[x] for x in ("maximum", "minimum", "where", "zeros_like")},
    **{x: getattr(operator, x) for x in ("mul", "neg", "pow", "getitem", "matmul", "gt", "lt")},
    **{x: getattr(operator, x) for x in ("ge", "le", "eq", "ne")},
    "bmm": operator.matmul,
    "detach": ops.stop_gradient,
    "T": lambda x: x.T,
    "t": lambda x: x.T,
    "mT": lambda x: x.mT,
    "reshape": lambda x, shape: x.reshape(shape),
    "add": lambda a, other, alpha=1: a + alpha * other,
    "sub": lambda a, other, alpha=1: a - alpha * other,
    "rsub": lambda a, other: other - a,
    "div": lambda a, other: a / other,
    "rdiv": lambda a, other: other / a,
    "rpow": lambda a, other: other**a,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    "clamp": ops.clip,
    "clip": ops.clip,
    "masked_fill": lambda x, mask, value: ops.where(mask, value, x),
    "sum": lambda x, dim=None, keepdim=False: ops.sum(x, dim, keepdim),
    "mean": lambda x, dim=None, keepdim=False: ops.mean(x, dim, keepdim),
    "amax": lambda x, dim=None, keepdim=False: ops.max(x, dim, keepdim),
    "amin": lambda x, dim=None, keepdim=False: ops.min(x, dim, keepdim),
    "softmax": lambda x, dim: ops.softmax(x, dim),
    "log_softmax": lambda x, dim: ops.log_softmax(x, dim),
    "relu": ReLU().forward,
    "silu": SiLU().forward,
    "gelu": lambda x, approximate="none": GeLU(approximate).forward(x),
    "leaky_relu": lambda x, negative_slope=0.01: LeakyReLU(negative_slope).forward(x),
    "hardtanh": lambda x, min_val=-1, max_val=1: ops.clip(x, min_val, max_val),
    "relu6": lambda x: ops.clip(x, 0, 6),
    "hardsigmoid": lambda x: ops.clip(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * FUNCTIONS["hardsigmoid"](x),
    "mish": lambda x: x * ops.tanh(ops.softplus(x)),
    "elu": lambda x, alpha=1.0: ops.where(x > 0, x, alpha * (ops.exp(ops.smaller(0, x)) - 1)),
    "softplus": lambda x, beta=1, threshold=20: ops.where(
        x * beta > threshold, x, ops.softplus(x * beta) / beta
    ),
    "linear": lambda x, weight, bias=0.0: x @ weight.T + bias,
    "dropout": lambda x, p=0.5, training=True: Dropout(p).forward(x) if training else x,
    "local_response_norm": lambda x, *args, **more: LocalResponseNorm(*args, **more).forward(x),
}


def _known[F: Callable[..., Tensor]](function: F) -> F:
    FUNCTIONS[function.__name__] = function
    return function


def _lacking(**chosen: Any) -> None:
    refuse([f"{name}=" for name, x in chosen.items() if x], "has a value that Deepity lacks.")


# Shapes


@_known
def permute(x: Tensor, *order: Any, dims: Sequence[int] = ()) -> Tensor:
    return ops.permute_dims(x, dims or np.ravel(order).tolist())


@_known
def transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    order = list(range(x.ndim))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return ops.permute_dims(x, order)


@_known
def expand(x: Tensor, shape: Sequence[Any]) -> Tensor:
    return x + (zero_samples(tuple(shape[1:])) if shape[0] is None else np.zeros(shape))


@_known
def cat(tensors: Sequence[Operand], dim: int = 0) -> Tensor:
    return ops.concat([as_tensor(x) for x in tensors], dim)


@_known
def pad(x: Tensor, pad: Sequence[int], mode: str = "constant", value: float = 0.0) -> Tensor:
    margins = np.reshape(pad, (-1, 2))[::-1].tolist()
    if len(margins) > len(x.dims):
        mixing_samples("Padding the first axis")
    margins = [[0, 0]] * (len(x.dims) - len(margins)) + margins
    if mode != "constant":
        numpy_mode: Any = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
        return x.rearranged(lambda y: np.pad(y, margins, numpy_mode))
    border = np.pad(np.zeros(x.dims), margins, constant_values=value) if value else 0.0
    return x.rearranged(lambda y: np.pad(y, margins, constant_values=ABSENT)) + border


# Images


@_known
def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    if isinstance(padding, str):
        spans = (padding == "same") * (np.array(weight.shape[2:]) - 1) * dilation
        x, padding = pad(x, (0, spans[1] % 2, 0, spans[0] % 2)), (spans // 2).tolist()
    return biased(ops.conv2d(x, weight, stride, padding, dilation, groups), bias)


@_known
def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    stride, dilation = ((*np.ravel(n).tolist(), 1) for n in (stride, dilation))
    padding = padding if isinstance(padding, str) else (*np.ravel(padding).tolist(), 0)
    return conv2d(x[..., None], weight[..., None], bias, stride, padding, dilation, groups)[..., 0]


@_known
def conv_transpose2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    _lacking(groups=groups != 1, dilation=np.max(dilation) > 1)
    return biased(ops.conv_transpose2d(x, weight, stride, padding, output_padding), bias)


@_known
def max_pool2d(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    _lacking(dilation=np.max(dilation) > 1, ceil_mode=ceil_mode, return_indices=return_indices)
    return ops.max_pool2d(x, kernel_size, stride or None, padding)


@_known
def avg_pool2d(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    _lacking(ceil_mode=ceil_mode, divisor_override=divisor_override)
    window = kernel_size, stride or None, padding
    inside = 1 if count_include_pad else ops.avg_pool2d(zero_samples((1, *x.dims[1:])) + 1, *window)
    return ops.avg_pool2d(x, *window) / inside


@_known
def adaptive_avg_pool2d(x: Tensor, output_size: Any) -> Tensor:
    window, left = np.divmod(x.dims[1:], pair("output_size", output_size))
    _lacking(output_size=left.any())
    return ops.avg_pool2d(x, window.tolist())


@_known
def interpolate(
    x: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool = False,
    recompute_scale_factor: bool = False,
    antialias: bool = False,
) -> Tensor:
    scale = np.broadcast_to(scale_factor or np.divide(size, x.dims[1:]), 2)
    _lacking(align_corners=align_corners, **{"size" if size else "scale_factor": any(scale % 1)})
    return Upsample(scale.astype(int).tolist(), mode).forward(x)


# Norms


@_known
def batch_norm(
    x: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    **count: Tensor,
) -> Tensor:
    if running_mean is None or running_var is None or (training and not count):
        raise ValueError("It needs the running statistics of a BatchNorm module.")
    buffers = {"running_mean": running_mean, "running_var": running_var, **count}
    affine, layer = _affine(x, weight, bias), BatchNorm(eps, momentum)
    if training:
        return layer.forward(x, *affine, **buffers)
    with Context(is_training=False).at(""):
        return layer.forward(x, *affine, **buffers)


@_known
def group_norm(
    x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    return GroupNorm(groups, eps).forward(x, *_affine(x, weight, bias))


@_known
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Operand = 1.0, bias: Operand = 0.0, eps: float = 1e-5
) -> Tensor:
    return _over_last(LayerNorm(eps).forward, x, shape, as_tensor(1), as_tensor(0)) * weight + bias


@_known
def rms_norm(
    x: Tensor, shape: Sequence[int], weight: Operand = 1.0, eps: float = RMSNorm.eps
) -> Tensor:
    return _over_last(RMSNorm(eps).forward, x, shape, as_tensor(1)) * weight


@_known
def var(
    x: Tensor, dim: Any, unbiased: bool = True, keepdim: bool = False, correction: int = 1
) -> Tensor:
    count = math.prod(x.shape[axis] or 1 for axis in np.ravel(dim))
    squares = ops.sum((x - ops.mean(x, dim, keepdims=True)) ** 2, dim, keepdim)
    return squares / (count - unbiased * correction)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    ones = as_tensor(np.ones(x.dims[0]))
    return ones if weight is None else weight, 0 * ones if bias is None else bias


def _over_last(norm: Callable[..., Tensor], x: Tensor, shape: Sequence[int], *args: Any) -> Tensor:
    return norm(x.reshape(*x.shape[: -len(shape)], math.prod(shape)), *args).reshape(x.shape)


# Tokens


@_known
def embedding(
    tokens: Any, weight: Tensor, padding_idx: int | None = None, **options: Any
) -> Tensor:
    _lacking(max_norm=options.get("max_norm"), scale_grad_by_freq=options.get("scale_grad_by_freq"))
    if padding_idx is not None:
        is_padding = np.arange(weight.dims[0])[:, None] == padding_idx % weight.dims[0]
        weight = ops.where(is_padding, ops.stop_gradient(weight), weight)
    return weight[tokens]


@_known
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    _lacking(attn_mask=isinstance(attn_mask, Tensor))
    query = query * (query.dims[-1] ** -0.5 if scale is None else scale)
    return attended(query, key, value, is_causal, dropout_p, attn_mask)


@_known
def self_attention(
    x: Tensor, heads: int, causal: bool, dropout: float, **weights: Tensor
) -> Tensor:
    """nn.MultiheadAttention, whole."""
    layer = Attention(heads, causal, dropout=dropout)
    absent = {key: as_tensor(np.zeros(p.shape)) for key, p in layer.parameters(x.dims).items()}
    return layer.forward(x, **absent | weights)
