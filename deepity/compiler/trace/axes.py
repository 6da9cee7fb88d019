"""How an array's axes lie in a matrix, and the cheapest ways to move its elements.

An order lists the axes from the slowest to the fastest. The last is the matrix's width, and the
others number its positions.
"""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepity.compiler.ir.node import Kind, Node, Type
from deepity.compiler.ir.tables import BYTES_TO_INDEX, Blocks, Table, moved_rows
from deepity.compiler.trace import structured
from deepity.memory import require_memory

type Shape = tuple[int, ...]
type Order = tuple[int, ...]


@cache
def usual_order(kind: Kind, rank: int) -> Order:
    """The width is the axis that products make: units, channels, a weight's outputs, or the
    features of a sample of (tokens, features)."""
    return (0, 1) if rank == 2 and kind != Kind.SHARED else tuple(reversed(range(rank)))


@lru_cache(1024)
def matrix_type(kind: Kind, dims: Shape, order: Order | None = None) -> Type:
    *positions, width = [dims[axis] for axis in order or usual_order(kind, len(dims))] or [1]
    return Type(kind, math.prod(positions), width)


def to_matrix(array: NDArray[Any]) -> NDArray[Any]:
    return array.T.reshape(matrix_type(Kind.SHARED, array.shape)[1:])


def from_matrix(matrix: NDArray[Any], dims: Shape) -> NDArray[Any]:
    return matrix.reshape(dims[::-1]).T


def storage_order(dims: Shape, order: Order) -> NDArray[np.int64]:
    """Where each element lies in the flattened matrix."""
    count = math.prod(dims)
    require_memory(f"An array of shape {dims}", BYTES_TO_INDEX * count, "Make it smaller.")
    return (
        np.arange(count)
        .reshape([dims[axis] for axis in order])
        .transpose(np.argsort(order).tolist())
    )


def with_width(order: Order, axis: int) -> Order:
    return (*(other for other in order if other != axis), axis)


def reordered(x: Node, dims: Shape, order: Order, wanted: Order) -> Node:
    """The same array in another order."""
    type = matrix_type(x.type.kind, dims, wanted)
    long, long_wanted = ([axis for axis in each if dims[axis] > 1] for each in (order, wanted))
    if type == x.type and long == long_wanted:
        return x
    if type.kind == Kind.SHARED and len(long) <= 2 and type[1:] == x.type[:0:-1]:
        return structured.transpose(x, by=Blocks())
    return _gathered(x, storage_order(dims, order), wanted)


def repeated(x: Node, dims: Shape, wanted: Shape, order: Order) -> Node:
    """`x`, with its positions broadcast to those of a larger shape."""
    have, want = ([shape[axis] for axis in order[:-1]] for shape in (dims, wanted))
    if have == want or x.type.positions == 1:
        return x
    sources = np.broadcast_to(np.arange(x.type.positions).reshape(have), want)
    return structured.sum_pool(x, by=Table(sources.reshape(-1, 1)))


def rearranged(x: Node, sources: NDArray[np.int64]) -> tuple[Node, Order]:
    """The array of these elements of `x`, in an order that keeps its rows whole if one does."""
    usual, width = usual_order(x.type.kind, sources.ndim), x.type.width
    as_stored = tuple(sorted(usual, key=lambda axis: -np.ptp(sources.swapaxes(axis, -1).flat[:2])))
    for axis in (axis for axis in reversed(usual) if sources.shape[axis] == width):
        for order in (with_width(usual, axis), with_width(as_stored, axis)):
            if np.array_equal(sources.transpose(order).ravel(), np.arange(math.prod(x.type[1:]))):
                return x, order
        order = with_width(usual, axis)
        if moved_rows(sources.transpose(order).reshape(-1, width)):
            return _gathered(x, sources, order), order
    return _gathered(x, sources, usual), usual


def _gathered(x: Node, sources: NDArray[np.int64], order: Order) -> Node:
    type = matrix_type(x.type.kind, sources.shape, order)
    return structured.elements(x, sources.transpose(order).reshape(type[1:]))
