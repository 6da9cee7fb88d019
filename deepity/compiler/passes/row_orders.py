"""Keep a weight's rows in the order in which its products read them.

A dense layer on a flattened image reorders its weights instead of the image. With them stored in
that order, and their optimiser's slots too, nothing is reordered at all.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import cast

from deepity.compiler.ir.node import Kind, Node, Variable, walk
from deepity.compiler.ir.program import Program
from deepity.compiler.ir.tables import Table
from deepity.compiler.passes.rewriting import rewritten, substituted, with_replaced
from deepity.compiler.trace.algebra import rebuild
from deepity.compiler.trace.structured import sum_pool
from deepity.compiler.trace.tensor import Shape

# For every variable of a shape, which of its rows lies in each place.
RowOrders = Mapping[Shape, Table]


def wanted_orders(values: Iterable[Node]) -> RowOrders:
    """The orders into which variables are put, on the way to these values."""
    return {
        x.dims: node.table
        for node in filter(_reorders, walk(values))
        for x in walk(node.args, lambda x: isinstance(x, Variable) or x.op.is_elementwise)
        if isinstance(x, Variable) and x.type == node.type
    }


def stored_in_order(program: Program, orders: RowOrders) -> Program:
    """The same program, for variables that are stored in these orders."""
    if not orders:
        return program
    undoing = {dims: order.inverse(order.outputs) for dims, order in orders.items()}
    stored = [x for x in program.nodes if isinstance(x, Variable) and x.dims in orders]
    program = substituted(program, {x: sum_pool(x, by=undoing[x.dims]) for x in stored})

    def order_of(node: Node) -> Shape | None:
        return next((x.dims for x in node.op.writes if x.dims in orders), None)

    def in_place(node: Node, *args: Node) -> Node:
        """An op's own variables are in that order already."""
        dims = cast(Shape, order_of(node))
        moved = (sum_pool(x, by=orders[dims]) if x.type.positions > 1 else x for x in args)
        return sum_pool(rebuild(node, tuple(moved)), by=undoing[dims])

    program = with_replaced(program, lambda node: order_of(node) is not None, in_place)
    updates = program.assignments
    ordered = {x: sum_pool(updates[x], by=orders[x.dims]) for x in stored if x in updates}
    return replace(program, assignments=updates | ordered)


def cancel_reorders(program: Program) -> Program:
    """Move each reordering up through elementwise ops, to meet the one that undoes it."""
    if not any(map(_reorders, program.nodes)):
        return program
    undoing = cache(lambda order: order.inverse(order.outputs))

    @cache
    def in_order(x: Node, order: Table) -> Node:
        if x.type.positions == 1:
            return x
        if _reorders(x) and x.attr == undoing(order):
            return x.args[0]
        if x.op.is_elementwise and not (x.loop or x.op.writes):
            return rebuild(x, tuple([in_order(arg, order) for arg in x.args]))
        return sum_pool(x, by=order)

    def moved(node: Node, args: tuple[Node, ...]) -> Node:
        return in_order(args[0], node.table) if _reorders(node) else rebuild(node, args)

    return program.renamed(rewritten(walk(program.roots), moved))


def _reorders(node: Node) -> bool:
    is_shared_pool = node.op is sum_pool and node.type.kind == Kind.SHARED
    return is_shared_pool and node.type == node.args[0].type and node.table.permutes(node.type[1])
