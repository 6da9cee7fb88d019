"""The traced array that layers, energies and optimisers are written with.

A tensor has the shape that its author expects. Underneath is a matrix, and the order in which
the axes lie in it, so that moving an axis costs nothing until an op needs another order.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from deepity.compiler.ir.node import ConstantArray, Kind, Node, intern
from deepity.compiler.ir.tables import Blocks, Data, Window
from deepity.compiler.trace import algebra, axes, structured
from deepity.compiler.trace import elementwise as ew
from deepity.compiler.trace.axes import Order, usual_order
from deepity.compiler.trace.axes import Shape as Shape
from deepity.compiler.trace.axes import from_matrix as from_matrix
from deepity.compiler.trace.axes import matrix_type as matrix_type
from deepity.compiler.trace.axes import to_matrix as to_matrix
from deepity.compiler.trace.elementwise import Elementwise

EXACT_COUNT = 2**24  # every whole number below this is exact in float32

type Operand = Tensor | float | NDArray[Any]
type Tensors = dict[str, Tensor]


def mixing_samples(what: str) -> NoReturn:
    raise ValueError(
        f"{what} would mix the rows of the batch. Every sample is computed on its own: "
        "leave axis 0 as it is."
    )


def _binary(op: Elementwise, swapped: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    return (lambda x, y: apply(op, y, x)) if swapped else (lambda x, y: apply(op, x, y))


class Tensor:
    """An array inside a trace. `dims` is its shape without the batch axis.

    Its matrix, `stored`, may be in any `order`. `node` is that matrix in the usual order, which
    is how values cross into loops, gradients and programs.
    """

    __slots__ = ("dims", "order", "stored")
    __array_priority__ = 1000  # NumPy then leaves `array * tensor` to the tensor

    def __init__(self, node: Node, dims: Shape | None = None, order: Order | None = None) -> None:
        self.stored = node
        # With three axes, values of every kind have the same usual order.
        self.dims = dims = (node.type.width, node.type.positions, 1) if dims is None else dims
        self.order = usual_order(node.type.kind, len(dims)) if order is None else order

    @property
    def kind(self) -> Kind:
        return self.stored.type.kind

    @property
    def usual_order(self) -> Order:
        return usual_order(self.kind, len(self.dims))

    @property
    def node(self) -> Node:
        return self.stored if len(self.dims) < 2 else self.node_as(self.stored.type.kind)

    def node_as(self, kind: Kind) -> Node:
        """Its matrix, in the usual order for values of this kind."""
        return self.stored_in(usual_order(kind, len(self.dims)))

    def stored_in(self, order: Order) -> Node:
        if order == self.order:
            return self.stored
        return axes.reordered(self.stored, self.dims, self.order, order)

    @property
    def batched(self) -> bool:
        return self.stored.type.kind != Kind.SHARED

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape, with None for the batch axis, whose length is a run-time value."""
        return (None, *self.dims) if self.batched else self.dims

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Tensor:  # noqa: N802
        if self.batched:
            mixing_samples("Transposing")
        return Tensor(self.stored, *_reversed(self.dims, self.order))

    @property
    def mT(self) -> Tensor:  # noqa: N802
        """With its last two axes swapped."""
        if len(self.dims) < 2:
            if self.batched:
                mixing_samples("Transposing")
            raise ValueError(f"Shape {self.shape} has no two axes to swap.")
        *leading, rows, columns = range(len(self.dims))
        return self.permuted((*leading, columns, rows))

    def permuted(self, moved: tuple[int, ...]) -> Tensor:
        """Each sample with its axes in this sequence."""
        return Tensor(self.stored, *_permuted(self.dims, self.order, moved))

    def rearranged(self, move: Callable[[NDArray[Any]], NDArray[Any]]) -> Tensor:
        """Move each sample's elements as `move` moves an array's. ABSENT entries give zero."""
        sources = np.asarray(move(axes.storage_order(self.dims, self.order)))
        if sources.size == 0:
            raise ValueError(f"Selecting from shape {self.shape} leaves no elements.")
        if sources.size == math.prod(self.dims) == 1 and sources.item() == 0:
            return Tensor(self.stored, sources.shape)
        node, order = axes.rearranged(self.stored, sources)
        return Tensor(node, sources.shape, order)

    def reshape(self, *shape: Any) -> Tensor:
        dims = tuple(shape[0]) if len(shape) == 1 and np.iterable(shape[0]) else shape
        if self.batched:
            keeps_batch = dims[0] == -1 and math.prod(dims[1:]) == math.prod(self.dims)
            if dims[0] is not None and not keeps_batch:
                mixing_samples(f"Reshaping {self.shape} to {dims}")
            dims = dims[1:]
        return self if dims == self.dims else self.rearranged(lambda x: x.reshape(dims))

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(index, Tensor):
            return _looked_up(self, index)
        parts = index if isinstance(index, tuple) else (index,)
        if self.batched:
            if isinstance(parts[0], slice) and parts[0] == slice(None):
                parts = parts[1:]
            elif parts[0] is not ... or sum(p is not None for p in parts[1:]) > len(self.dims):
                mixing_samples("Indexing the first axis")
            # NumPy puts the axis of index arrays that have a slice between them first.
            if len(np.empty((0, *self.dims))[index]):
                mixing_samples("Indexing with arrays on both sides of a slice")
        return self.rearranged(lambda x: x[parts])

    def __matmul__(self, other: Operand) -> Tensor:
        weights = as_tensor(other)
        if weights.batched or (self.batched and len(weights.dims) > 2):
            return _sample_product(self, weights)
        if not self.batched or len(weights.dims) != 2 or self.dims[-1:] != weights.dims[:1]:
            raise ValueError(
                f"Cannot multiply shapes {self.shape} and {weights.shape}: "
                "a product takes (batch, ..., n) and a matrix (n, m)."
            )
        matrix = weights.stored_in((0, 1))
        if len(self.dims) == 1:
            return Tensor(structured.dense(self.stored, matrix), weights.dims[1:], self.order)
        order = axes.with_width(self.order, len(self.dims) - 1)
        x = self.stored_in(order)
        y = structured.product(x, matrix, by=Window(size=(x.type.positions, 1)))
        return Tensor(y, (*self.dims[:-1], weights.dims[1]), order)

    def __rmatmul__(self, other: Operand) -> Tensor:
        return as_tensor(other) @ self

    def __pow__(self, exponent: Operand) -> Tensor:
        if isinstance(exponent, Tensor):
            return _real_power(self, exponent)
        if np.ndim(exponent):
            return _powers(self, np.asarray(exponent, np.float64))
        exponent = float(exponent)
        if exponent not in (0.5, int(exponent)):
            return _real_power(self, exponent)
        if exponent == 0.5:
            return apply(ew.sqrt, self)
        if exponent < 0:
            return 1 / self**-exponent
        if exponent < 2:
            return self if exponent else self * 0 + 1
        even = apply(ew.square, self ** (int(exponent) // 2))
        return even * self if exponent % 2 else even

    def __rpow__(self, base: Any) -> Tensor:
        if np.ndim(base):
            return _real_power(as_tensor(base), self)
        return apply(ew.exp, self * math.log(base))

    def __neg__(self) -> Tensor:
        return apply(ew.negative, self)

    def __abs__(self) -> Tensor:
        return apply(ew.abs, self)

    __add__, __radd__ = _binary(ew.add), _binary(ew.add, swapped=True)
    __sub__, __rsub__ = _binary(ew.subtract), _binary(ew.subtract, swapped=True)
    __mul__, __rmul__ = _binary(ew.multiply), _binary(ew.multiply, swapped=True)
    __truediv__, __rtruediv__ = _binary(ew.divide), _binary(ew.divide, swapped=True)
    # Comparisons give 1 or 0, so `&` and `|` are their product and their maximum.
    __gt__, __lt__ = _binary(ew.greater), _binary(ew.greater, swapped=True)
    __ge__, __le__ = _binary(ew.greater_equal), _binary(ew.greater_equal, swapped=True)
    __and__, __or__ = _binary(ew.multiply), _binary(ew.maximum)

    def __eq__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return apply(ew.equal, self, other)

    def __ne__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return 1 - apply(ew.equal, self, other)

    __hash__ = None  # type: ignore[assignment]

    def __bool__(self) -> NoReturn:
        raise TypeError("A traced array has no value to branch on: use deepity.ops.where.")

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("NumPy cannot read a traced array: use deepity.ops and operators.")

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape})"


def shapeless(node: Node) -> Tensor:
    """For elementwise code on matrices, which broadcast by their types alone."""
    return Tensor(node, (), ())


def as_tensor(x: Operand) -> Tensor:
    if isinstance(x, Tensor):
        return x
    if isinstance(x, int | float) or np.ndim(x) == 0:
        return Tensor(algebra.constant(float(x)), ())
    array = np.asarray(x, dtype=np.float64)
    type = matrix_type(Kind.SHARED, array.shape)
    return Tensor(intern(ConstantArray, type, Data(to_matrix(array))), array.shape)


def apply(op: Elementwise, *operands: Operand) -> Tensor:
    """An elementwise op, with NumPy's broadcasting."""
    nodes, leader = [], None
    for x in operands:
        if type(x) is float or type(x) is int:
            nodes.append(algebra.constant(x))
            continue
        x = x if type(x) is Tensor else as_tensor(x)
        nodes.append(x.stored)
        if x.dims or x.stored.type.kind:
            if leader is not None and (x.dims != leader.dims or x.order != leader.order):
                return _broadcast_together(op, operands)
            leader = x
    node = algebra.elementwise(op, *nodes)
    return Tensor(node, (), ()) if leader is None else Tensor(node, leader.dims, leader.order)


def _broadcast_together(op: Elementwise, operands: tuple[Operand, ...]) -> Tensor:
    tensors = list(map(as_tensor, operands))
    dims = _joint_dims(tensors)
    order = _joint_order(tensors, len(dims)) if len(dims) > 1 else (0,) * len(dims)
    node = algebra.elementwise(op, *[_conformed(x, dims, order) for x in tensors])
    return Tensor(node, dims, order)


@lru_cache(1024)
def _permuted(dims: Shape, order: Order, moved: tuple[int, ...]) -> tuple[Shape, Order]:
    return tuple(dims[axis] for axis in moved), tuple(map(moved.index, order))


@lru_cache(1024)
def _reversed(dims: Shape, order: Order) -> tuple[Shape, Order]:
    return _permuted(dims, order, tuple(range(len(dims)))[::-1])


def _sample_product(a: Tensor, b: Tensor) -> Tensor:
    """The product of each sample's matrices. Any axes before their two broadcast."""
    rank = max(len(a.dims), len(b.dims))
    if any(x.batched and len(x.dims) < max(2, rank) for x in (a, b)):
        mixing_samples(f"Multiplying shapes {a.shape} and {b.shape}")
    if min(a.ndim, b.ndim) < 2 or a.dims[-1] != b.dims[-2]:
        raise ValueError(
            f"Cannot multiply shapes {a.shape} and {b.shape}: "
            "a product takes (..., m, n) and (..., n, p)."
        )
    heads, by_rows = np.broadcast_shapes(a.dims[:-2], b.dims[:-2]), tuple(range(rank))

    def matrices(x: Tensor) -> Node:
        dims = (*heads, *x.dims[-2:])
        type = matrix_type(Kind.BATCH, dims, by_rows)
        return algebra.broadcast(_conformed(x, dims, by_rows), type)

    blocks = Blocks(math.prod(heads))
    if a.order[-1] == len(a.dims) - 2:
        y = structured.sample_outer(matrices(a.mT), matrices(b), by=blocks)
    else:
        y = structured.sample_product(matrices(a), matrices(b), by=blocks)
    return Tensor(y, (*heads, a.dims[-2], b.dims[-1]), by_rows)


def _looked_up(table: Tensor, tokens: Tensor) -> Tensor:
    if table.batched:
        mixing_samples("Indexing the first axis")
    if not tokens.batched or not table.dims or table.dims[0] > EXACT_COUNT:
        raise ValueError(
            f"Cannot index shape {table.shape} by {tokens.shape}: it takes weights of up to "
            f"{EXACT_COUNT:,} rows, and a batch of whole numbers."
        )
    count, *rest = table.dims
    rows = table.reshape(count, math.prod(rest)).stored_in((0, 1))
    found = structured.gather(tokens.reshape(None, -1, 1).node, rows)
    return Tensor(found, found.type[1:]).reshape(None, *tokens.dims, *rest)


def _real_power(x: Tensor, exponent: Tensor | float) -> Tensor:
    """exp(exponent log x), which at 0 must go round the logarithm, or its gradient is NaN."""
    if not isinstance(exponent, Tensor) and exponent < 0:
        return apply(ew.exp, exponent * apply(ew.log, x))
    is_zero, power = x == 0, as_tensor(exponent)
    elsewhere = apply(ew.exp, power * apply(ew.log, x + is_zero))
    return apply(ew.where, is_zero, (power <= 0) / (power >= 0), elsewhere)


def _powers(x: Tensor, exponents: NDArray[np.float64]) -> Tensor:
    """Whole exponents go by repeated squaring, which suits negative numbers and zero too."""
    if not np.isfinite(exponents).all():
        raise ValueError("An array of exponents must be finite.")
    is_whole = exponents % 1 == 0
    inverted, left = is_whole & (exponents < 0), np.abs(exponents) * is_whole
    result = apply(ew.where, left % 2, x, 1)
    factor = x
    while (left := left // 2).any():
        factor = apply(ew.where, left, factor, 1) ** 2
        result *= apply(ew.where, left % 2, factor, 1)
    if inverted.any():
        result = apply(ew.where, inverted, 1, result) / apply(ew.where, inverted, result, 1)
    if not is_whole.all():
        result *= _real_power(apply(ew.where, is_whole, 1, x), as_tensor(exponents))
    return result


def _joint_dims(tensors: list[Tensor]) -> Shape:
    shaped = {x.dims for x in tensors if x.dims or x.batched}
    if len(shaped) == 1:
        return shaped.pop()
    try:
        dims: Shape = _broadcast_shapes(*shaped)
    except ValueError:
        raise ValueError(f"Shapes {_shapes_of(tensors)} do not broadcast together.") from None
    ranks = {len(x.dims) for x in tensors if x.batched}
    if len(ranks) == 1 and len(dims) == min(ranks) + 1 and dims[0] == 1:
        return dims[1:]
    if ranks - {len(dims)}:
        mixing_samples(f"Broadcasting {_shapes_of(tensors)}")
    return dims


_broadcast_shapes = lru_cache(np.broadcast_shapes)


def _shapes_of(tensors: list[Tensor]) -> str:
    return " and ".join(str(x.shape) for x in tensors)


def _joint_order(tensors: list[Tensor], rank: int) -> Order:
    """That of the operand that would cost the most to move."""
    largest = max(tensors, key=lambda x: (x.batched, math.prod(x.dims), x.order == x.usual_order))
    return largest.order if len(largest.dims) == rank else usual_order(largest.kind, rank)


def _conformed(x: Tensor, dims: Shape, order: Order) -> Node:
    """`x` in a form that elementwise ops repeat over `dims`: whole or single, along each side."""
    if x.stored.type[1:] == (1, 1):
        return x.stored
    if len(x.dims) != len(dims):
        x = x.rearranged(lambda y: y.reshape(((1,) * len(dims) + y.shape)[-len(dims) :]))
    node = x.stored_in(order)
    return node if x.dims == dims else axes.repeated(node, x.dims, dims, order)
