"""Replace each composite by the ops that it is made of, for a back end that knows only those."""

from __future__ import annotations

from deepity.compiler.ir.node import Node, Op, walk
from deepity.compiler.ir.program import Program
from deepity.compiler.passes.rewriting import rewritten
from deepity.compiler.trace import elementwise as ew
from deepity.compiler.trace.algebra import broadcast, constant, elementwise, rebuild
from deepity.compiler.trace.composites import Composite, Part


def inlined(program: Program) -> Program:
    if not any(node.op.is_composite for node in program.nodes):
        return program
    values: dict[Node, list[Node]] = {}

    def apply(op: Op, *args: Node) -> Node:
        assert isinstance(op, ew.Elementwise)
        return args[0] if op is ew.broadcast else elementwise(op, *args)

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if isinstance(node.op, Composite):
            values[node] = node.op.values(args, constant, apply)
            return node
        if isinstance(node.op, Part):
            return broadcast(values[args[0]][node.op.index], node.type)
        return rebuild(node, args)

    return program.renamed(rewritten(walk(program.roots), rule))
