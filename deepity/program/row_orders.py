"""Keep a weight's rows in the order in which its products read them.

A dense layer on a flattened image reorders its weights instead of the image. With them stored in
that order, and their optimiser's slots too, nothing is reordered at all.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache

from deepity.program.node import Kind, Node, walk
from deepity.program.primitives import ELEMENTWISE, pool, rebuild
from deepity.program.program import Program
from deepity.program.tables import Table
from deepity.program.tensor import Shape

# For every variable of a shape, which of its rows lies in each place.
RowOrders = Mapping[Shape, Table]


def wanted_orders(values: Iterable[Node]) -> RowOrders:
    """The orders into which variables are put, on the way to these values."""
    return {
        x.attr[1]: node.attr
        for node in filter(_reorders, walk(values))
        for x in walk(node.args, lambda x: x.op == "variable" or x.op in ELEMENTWISE)
        if x.op == "variable" and x.type == node.type
    }


def reordered(program: Program, orders: RowOrders) -> Program:
    """The same program, for variables that are stored in these orders."""
    if not orders:
        return program
    stored = {x: orders.get(x.attr[1]) for x in program.nodes if x.op == "variable"}
    undoing = cache(lambda order: order.inverse(order.outputs))

    @cache
    def in_order(x: Node, order: Table) -> Node:
        if x.type.positions == 1:
            return x
        if _reorders(x) and x.attr == undoing(order):
            return x.args[0]
        if x.op in ELEMENTWISE and not x.loop:
            return rebuild(x, tuple([in_order(arg, order) for arg in x.args]))
        return pool("sum", x, order)

    def value(node: Node, args: tuple[Node, ...]) -> Node:
        if order := stored.get(node):
            return pool("sum", node, undoing(order))
        return in_order(args[0], node.attr) if _reorders(node) else rebuild(node, args)

    def update(variable: Node, x: Node) -> Node:
        return in_order(x, order) if (order := stored[variable]) else x

    return program.rewritten(value, update)


def _reorders(node: Node) -> bool:
    is_shared_pool = node.op == "sum_pool" and node.type.kind == Kind.SHARED
    return is_shared_pool and node.type == node.args[0].type and node.attr.permutes(node.type[1])
