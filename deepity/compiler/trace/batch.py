"""What a program takes in, and the operations across its batch. Rules use these; layers may not."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from functools import reduce

import numpy as np

from deepity.compiler.ir.node import Argument, Kind, Variable, intern
from deepity.compiler.trace import algebra, ops, structured
from deepity.compiler.trace.tensor import EXACT_COUNT, Operand, Shape, Tensor, Tensors, matrix_type

HASH_RANGE = EXACT_COUNT


def variable(name: str, dims: Shape = ()) -> Tensor:
    """A value that lasts between calls, such as a weight. It is zero until first written."""
    return Tensor(intern(Variable, matrix_type(Kind.SHARED, dims), name, dims), dims)


def changed_if(allowed: Tensor | float, changed: Mapping[str, Tensor]) -> Tensors:
    """These new values of variables; or if `allowed` is 0, those that they have."""
    return {name: ops.where(allowed, x, variable(name, x.dims)) for name, x in changed.items()}


def argument(name: str, dims: Shape = (), kind: Kind = Kind.SHARED) -> Tensor:
    """A value given with each call. Samples arrive flattened; a shared value, as its matrix."""
    if kind == Kind.SHARED or (kind == Kind.BATCH and is_stored_flat(dims)):
        return Tensor(intern(Argument, matrix_type(kind, dims), name), dims)
    flat = (math.prod(dims),)
    given = Tensor(intern(Argument, matrix_type(kind, flat), name), flat)
    return given if kind == Kind.FRAMES else given.reshape(None, *dims)


def is_stored_flat(dims: Shape) -> bool:
    """Whether a sample's matrix has its elements in NumPy's order."""
    return len(dims) in (1, 2)


def samples(name: str, dims: Shape) -> Tensor:
    return argument(name, dims, Kind.BATCH)


def zero_samples(dims: Shape) -> Tensor:
    return Tensor(algebra.zeros(matrix_type(Kind.BATCH, dims)), dims)


def per_sample(x: Tensor) -> Tensor:
    """The sum of each sample's elements."""
    if x.batched and x.stored.type.positions == 1:
        return Tensor(structured.sum_columns(x.stored), ())
    return ops.sum(x, tuple(range(1, x.ndim)))


def sum_of_all(parts: Iterable[Tensor]) -> Tensor:
    """The sum of each sample's elements in all of these. Like arrays are first added together,
    which takes no kernel of its own, as a reduction does."""
    alike: dict[Hashable, Tensor] = {}
    for x in parts:
        layout = x.dims, x.order
        alike[layout] = alike[layout] + x if layout in alike else x
    return total(map(per_sample, alike.values()))


def total(parts: Iterable[Tensor]) -> Tensor:
    """The sum of some numbers for each sample."""
    return reduce(Tensor.__add__, parts, zero_samples(()))


def spread[N: Tensor | float](numbers: N, like: Tensor) -> N:
    """One number for each sample, shaped to broadcast against `like`. One for all stays so."""
    if isinstance(numbers, Tensor) and numbers.batched:
        return Tensor(numbers.node, (1,) * len(like.dims))  # type: ignore[return-value]
    return numbers


def batch_sum(x: Tensor) -> Tensor:
    each = algebra.broadcast(x.stored, x.stored.type._replace(kind=max(x.kind, Kind.BATCH)))
    return Tensor(structured.sum_batch(each), x.dims, x.order)


def per_batch(total: Tensor) -> Tensor:
    """A sum over the batch, as a mean."""
    return total * (1 / argument("batch"))


def batch_mean(x: Tensor) -> Tensor:
    return per_batch(batch_sum(x))


def are_finite(given: Iterable[Tensor]) -> Tensor:
    """1 if these samples or frames hold no NaN and no infinity, which a tanh could hide."""
    given = list(map(_as_given, given))
    held = total(per_sample(x) for x in given if x.node.type.kind != Kind.FRAMES)
    fed = (ops.sum(batch_sum(x)) for x in given if x.node.type.kind == Kind.FRAMES)
    return ops.isfinite(sum(fed, batch_sum(held)))


def _as_given(x: Tensor) -> Tensor:
    """An image argument's flat form, which is the quicker to read."""
    is_image = x.node.op is structured.take and isinstance(x.node.args[0], Argument)
    return Tensor(x.node.args[0]) if is_image else x


def normal(dims: Shape, keys: Tensor, draw: Tensor | float, stream: int) -> Tensor:
    """Standard normal noise that is a function of its arguments, so the same on every device.

    `keys` holds two whole numbers below HASH_RANGE for each sample. `draw` (a loop's step, say)
    and `stream` tell apart the draws made from one pair of keys.
    """
    first, second, elements = _hashed(dims, keys, draw, stream)
    radius = (ops.hash(first, second, elements) + 1) / HASH_RANGE
    angle = ops.hash(second, first + 1, elements) * (2 * math.pi / HASH_RANGE)
    return ops.sqrt(-2 * ops.log(radius)) * ops.cos(angle)


def uniform(dims: Shape, keys: Tensor, draw: Tensor | float, stream: int) -> Tensor:
    """As `normal`, from 0 to below 1."""
    return ops.hash(*_hashed(dims, keys, draw, stream)) / HASH_RANGE


def _hashed(dims: Shape, keys: Tensor, draw: Tensor | float, stream: int) -> list[Operand]:
    """Two words for each sample, and one for each element."""
    halves = (ops.hash(keys[:, half], draw, stream) for half in (0, 1))
    words = (Tensor(x.node, (1,) * len(dims)) for x in halves)
    return [*words, np.arange(math.prod(dims)).reshape(dims)]
