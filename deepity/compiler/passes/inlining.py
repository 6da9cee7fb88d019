"""Replace each composite by the ops that it is made of, for a back end that knows only those."""

from __future__ import annotations

from dataclasses import replace

from deepity.compiler.ir.node import Node, Op, Own, Variable, intern, walk
from deepity.compiler.ir.program import Program
from deepity.compiler.passes.rewriting import rewritten
from deepity.compiler.trace import elementwise as ew
from deepity.compiler.trace.algebra import broadcast, constant, elementwise, rebuild
from deepity.compiler.trace.composites import Composite


def inlined(program: Program) -> Program:
    if not any(isinstance(node.op, Composite) for node in program.nodes):
        return program
    passed: dict[str, Node] = {}
    updates: dict[Node, Node] = {}

    def apply(op: Op, *args: Node) -> Node:
        assert isinstance(op, ew.Elementwise)
        return args[0] if op is ew.broadcast else elementwise(op, *args)

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if not isinstance(op := node.op, Composite):
            return rebuild(node, args)

        def held(own: Own) -> Node:
            name = own.name(node)
            return passed[name] if own.dims is None else intern(Variable, own.type, name, own.dims)

        value, *written = op.values([*args, *map(held, op.reads)], constant, apply)
        for own, x in zip(op.writes, written, strict=True):
            if own.dims is None:
                passed[own.name(node)] = x
            else:
                updates[held(own)] = broadcast(x, own.type)
        return broadcast(value, node.type)

    program = program.renamed(rewritten(walk(program.roots), rule))
    return replace(program, assignments=program.assignments | updates)
