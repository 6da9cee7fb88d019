"""Rearrange a sample's values once, where slices, transposes and joins follow one another."""

from __future__ import annotations

import numpy as np

from deepity.compiler.ir.node import Kind, Node, walk
from deepity.compiler.ir.program import Program
from deepity.compiler.ir.tables import ABSENT, Elements, Table
from deepity.compiler.passes.rewriting import rewritten
from deepity.compiler.trace import elementwise as ew
from deepity.compiler.trace.algebra import rebuild
from deepity.compiler.trace.structured import sum_pool, take

MOST_SUMS = 3  # one inside another, in a join that a move goes through


def join_moves(program: Program) -> Program:
    if not any(_can_join(x, x.args[0]) for x in filter(_moves, program.nodes)):
        return program
    return program.renamed(rewritten(walk(program.roots), _joined))


def _joined(node: Node, args: tuple[Node, ...]) -> Node:
    if not (_moves(node) and _can_join(node, x := args[0])):
        return rebuild(node, args)
    if x.op is ew.add:
        return rebuild(x, tuple(_joined(node, (part,)) for part in x.args))
    wanted, width = node.table.array, x.type.width if node.op is take else 1
    rows = x.table.array[wanted // width, 0]
    sources = np.where((wanted == ABSENT) | (rows == ABSENT), ABSENT, rows * width + wanted % width)
    if node.op is take:
        return take(x.args[0], by=Elements(sources, node.type.width))
    return sum_pool(x.args[0], by=Table(sources))


def _moves(node: Node) -> bool:
    return node.op in (sum_pool, take) and node.type.kind != Kind.SHARED and node.taps == 1


def _can_join(move: Node, x: Node) -> bool:
    """Going through a sum repeats the move for each part, so it must be as cheap as theirs."""
    is_cheap = move.op is sum_pool and move.type.positions <= x.type.positions
    return _is_moved_rows(x, MOST_SUMS * is_cheap)


def _is_moved_rows(x: Node, sums: int) -> bool:
    if x.op is ew.add and sums:
        return all(part.type == x.type and _is_moved_rows(part, sums - 1) for part in x.args)
    return x.op is sum_pool and _moves(x)
