"""The ops that combine elements: products, reductions and rearrangements.

`deepity.backends.interpreter` defines what each computes. Calling one builds its node. A gradient
takes the result's gradient `g` and the node, and gives each argument's gradient, or a function
that builds it if it is wanted.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NoReturn, cast

import numpy as np
from numpy.typing import NDArray

from deepity.compiler.ir.node import (
    Argument,
    Attribute,
    ConstantArray,
    Kind,
    Node,
    Op,
    Type,
    intern,
)
from deepity.compiler.ir.tables import (
    ABSENT,
    DENSE,
    Blocks,
    Data,
    Elements,
    Table,
    Window,
    moved_rows,
)
from deepity.compiler.ir.verifier import require
from deepity.compiler.trace import elementwise as ew
from deepity.compiler.trace.algebra import broadcast, elementwise, structured
from deepity.compiler.trace.elementwise import Moved


@dataclass(frozen=True, eq=False, repr=False)
class Structured(Op):
    def __call__(self, *args: Node, by: Attribute = None) -> Node:
        return structured(self, args, by)


def _first_order_only(g: Node, node: Node) -> NoReturn:
    raise NotImplementedError(f"The op {node.op} has no gradient.")


# Products


@lru_cache(1024)
def _product_type(window: Window, x: Type, weights: Type) -> Type:
    fits = weights.kind == Kind.SHARED and weights.positions == window.taps * x.width
    require(fits, (x, weights), "cannot be multiplied")
    return Type(x.kind, window.outputs, weights.width)


def _product_gradient(g: Node, node: Node) -> tuple[Callable[[], Node], ...]:
    (x, weights), window = node.args, node.window
    return (
        lambda: product(g, transpose(weights, by=Blocks(window.taps)), by=window.reverse),
        lambda: outer(x, g, by=window),
    )


# Each output position sums, over the window's taps, its source times that tap's block of rows.
product = Structured("product", _product_gradient, _product_type, (0, 1))
# One that may round its operands to 8 bits of precision.
low_precision_product = replace(product, name="low_precision_product", variant_of=product)
# The gradient of a product in its weights, summed over samples and frames.
outer = Structured(
    "outer",
    _first_order_only,
    result_type=lambda window, x, g: Type(Kind.SHARED, window.taps * x.width, g.width),
    linear_in=(0, 1),
    sums_over_batch=True,
)
# Of each block of rows.
transpose: Structured = Structured(
    "transpose",
    lambda g, node: (transpose(g, by=node.attr),),
    lambda blocks, x: Type(Kind.SHARED, blocks.taps * x.width, x.positions // blocks.taps),
    linear_in=(0,),
    shortcut=lambda args, blocks: (
        args[0].args[0] if args[0].op is transpose and args[0].attr == blocks else None
    ),
)


def dense(x: Node, weights: Node) -> Node:
    """The product of vectors with a matrix."""
    if x.op is take and x.table.permutes(math.prod(x.args[0].type[1:])):
        # Reordering the weights once is cheaper than flattening an image at every step.
        pixels = (x.args[0].type.positions, 1)
        reordered = sum_pool(weights, by=x.table.inverse(x.type.width))
        return product(x.args[0], reordered, by=Window(size=pixels, kernel=pixels))
    return product(x, weights, by=DENSE)


def _depthwise_gradient(g: Node, node: Node) -> tuple[Node, Node]:
    (x, weights), window = node.args, node.window
    return depthwise(g, weights, by=window.reverse), depthwise_outer(x, g, by=window)


# As `product` and `outer`, but a tap has one row of weights, and each scales its own column.
depthwise = Structured(
    "depthwise", _depthwise_gradient, lambda window, x, _: _pooled(window, x), (0, 1)
)
depthwise_outer = Structured(
    "depthwise_outer",
    _first_order_only,
    result_type=lambda window, x, _: Type(Kind.SHARED, window.taps, x.width),
    linear_in=(0, 1),
    sums_over_batch=True,
)


def _heads_transposed(x: Node, heads: int) -> Node:
    sources = np.arange(math.prod(x.type[1:])).reshape(heads, -1, x.type.width).swapaxes(1, 2)
    return elements(x, sources.reshape(heads * x.type.width, -1))


def _sample_product_gradient(g: Node, node: Node) -> tuple[Node, Node]:
    (a, b), heads = node.args, node.attr
    back = sample_product(g, _heads_transposed(b, node.taps), by=heads)
    return back, sample_outer(a, g, by=heads)


def _sample_outer_gradient(g: Node, node: Node) -> tuple[Node, Node]:
    (a, b), heads = node.args, node.attr
    back = sample_product(b, _heads_transposed(g, node.taps), by=heads)
    return back, sample_product(a, g, by=heads)


# a b, and a^T b, for each head of each sample. A head is a block of rows.
sample_product = Structured(
    "sample_product", _sample_product_gradient, lambda _, a, b: a._replace(width=b.width), (0, 1)
)
sample_outer = Structured(
    "sample_outer",
    _sample_outer_gradient,
    lambda heads, a, b: b._replace(positions=heads.taps * a.width),
    linear_in=(0, 1),
)


# Reductions


def _repeated(g: Node, node: Node) -> tuple[Node]:
    return (broadcast(g, node.args[0].type),)


def _to_windows(g: Node, node: Node) -> tuple[Node]:
    return (sum_pool(g, by=node.table.inverse(node.args[0].type.positions)),)


def _to_winners(g: Node, node: Node) -> tuple[Node]:
    (x,) = node.args
    return (unpool(g, argmax_pool(x, by=node.table), by=node.table.inverse(x.type.positions)),)


def _from_winners(g: Node, node: Node) -> tuple[Node, None]:
    """Each window gets the gradient at its winner, found among all of its positions."""
    winners = node.args[1]
    positions, _, windows = node.table.links
    numbers = Data(positions[:, None].astype(np.float64))
    candidates = intern(ConstantArray, Type(Kind.SHARED, len(positions), 1), numbers)
    by_window = Table(windows[:, None])
    has_won = elementwise(ew.equal, sum_pool(winners, by=by_window), candidates)
    won = elementwise(ew.multiply, has_won, sum_pool(g, by=Table(positions[:, None])))
    return sum_pool(won, by=by_window.inverse(winners.type.positions)), None


def _shared_by_ties(summing: Structured) -> Callable[[Node, Node], tuple[Node]]:
    """The gradient of a maximum whose windows are those of `summing`, and do not overlap."""

    def gradient(g: Node, node: Node) -> tuple[Node]:
        assert summing.gradient
        ties = elementwise(ew.equal, node.args[0], *summing.gradient(node, node))
        share = elementwise(ew.divide, g, summing(ties, by=node.attr))
        return (elementwise(ew.multiply, ties, *summing.gradient(share, node)),)

    return gradient


def _peak_change(node: Node, peak: Moved, x: Moved) -> Node:
    """Measured from the old peak, whatever wins is small, and so keeps its digits."""
    was, by, old, table = x.was, x.by, peak.was, node.attr
    if isinstance(table, Table):
        if len(np.unique(table.links.sources)) < len(table.links.sources):
            # The windows overlap, so each gets its own copy of what it reads.
            was, by = (sum_pool(each, by=Table(table.links.sources[:, None])) for each in (was, by))
            places = np.full_like(table.array, ABSENT)
            places[table.links.outputs, table.links.taps] = np.arange(was.type.positions)
            table = Table(places)
        old = sum_pool(old, by=table.inverse(was.type.positions))
    gap = elementwise(ew.subtract, was, old)
    # The second is 0. It lets the compiler see that nothing changes until the argument does.
    peaks = (structured(node.op, (y,), table) for y in (elementwise(ew.add, gap, by), gap))
    return elementwise(ew.subtract, *peaks)


def _pooled(table: Table | Window, x: Type, *_: Type) -> Type:
    return x._replace(positions=table.outputs)


def _one_column(_: None, x: Type) -> Type:
    return x._replace(width=1)


def _if_one_column(args: tuple[Node, ...], _: None) -> Node | None:
    return args[0] if args[0].type.width == 1 else None


def _if_repeating(args: tuple[Node, ...], table: Table) -> Node | None:
    is_repeated = args[0].type.positions == 1 and table.repeats_one
    return broadcast(args[0], _pooled(table, args[0].type)) if is_repeated else None


sum_columns = Structured("sum_columns", _repeated, _one_column, (0,), shortcut=_if_one_column)
max_columns = Structured(
    "max_columns",
    _shared_by_ties(sum_columns),
    _one_column,
    change=_peak_change,
    shortcut=_if_one_column,
)
# Over samples, and over frames if there are any.
sum_batch = Structured(
    "sum_batch", _repeated, lambda _, x: x._replace(kind=Kind.SHARED), (0,), sums_over_batch=True
)
# Over the positions that a table lists. In a max pool, the first of the largest wins.
sum_pool = Structured("sum_pool", _to_windows, _pooled, (0,), shortcut=_if_repeating)
max_pool = Structured("max_pool", _to_winners, _pooled, change=_peak_change)
max_positions = Structured(
    "max_positions", _shared_by_ties(sum_pool), _pooled, change=_peak_change, variant_of=max_pool
)
argmax_pool = Structured("argmax_pool", None, _pooled)
# Each position sums its first argument over the listed windows of which it is the winner.
unpool = Structured("unpool", _from_winners, _pooled, (0,))


# Rearrangements


def _taken_back(g: Node, node: Node) -> tuple[Node]:
    _, positions, width = node.args[0].type
    return (take(g, by=Elements(node.table.inverse(positions * width).array, width)),)


def _composed(args: tuple[Node, ...], table: Table) -> Node | None:
    (x,) = args
    # An argument in its node's shape stays in the graph, since a gradient may be wanted in it.
    if x.op is not take or table.taps * x.table.taps > 1 or isinstance(x.args[0], Argument):
        return None
    sources = np.where(table.array == ABSENT, ABSENT, x.table.array[table.array, 0])
    return elements(x.args[0], sources.reshape(-1, cast(Elements, table).width))


# Each element of a new matrix sums the elements that a table lists.
take: Structured = Structured(
    "take",
    _taken_back,
    lambda table, x: Type(x.kind, table.outputs // table.width, table.width),
    linear_in=(0,),
    shortcut=_composed,
)


def elements(x: Node, sources: NDArray[np.int64]) -> Node:
    """The matrix of these elements of `x`. Whole rows move as a pool, many times as fast."""
    rows = moved_rows(sources) if sources.shape[1] == x.type.width else None
    if rows is None:
        return take(x, by=Elements(sources.reshape(-1, 1), sources.shape[1]))
    is_unmoved = np.array_equal(rows.array[:, 0], np.arange(x.type.positions))
    return x if is_unmoved else sum_pool(x, by=rows)


def _scattered(g: Node, node: Node) -> tuple[None, Node]:
    tokens, table = node.args
    return None, scatter_add(g, tokens, by=table.type)


# The row of a shared table that each position's token numbers, or NaN where it numbers none.
gather = Structured(
    "gather", _scattered, lambda _, tokens, table: tokens._replace(width=table.width), (1,)
)
# Each row of a table sums the positions whose token numbers it, over samples and frames.
scatter_add = Structured(
    "scatter_add", _first_order_only, lambda type, *_: type, (0,), sums_over_batch=True
)
