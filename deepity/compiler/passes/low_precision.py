"""Mixed precision: mark the products of a loop that may round their operands.

An error is a small difference of large numbers, which rounding those numbers would swamp. So
only the change since the loop began goes through a rounded product, and the rest is computed
once, exactly.
"""

from __future__ import annotations

from collections.abc import Callable

from deepity.compiler.ir.node import Body, Node
from deepity.compiler.ir.program import Program
from deepity.compiler.passes.rewriting import rewritten
from deepity.compiler.trace.algebra import elementwise, rebuild, substitute
from deepity.compiler.trace.elementwise import add, subtract
from deepity.compiler.trace.structured import low_precision_product, product

# Below either of these, converting costs more than it saves.
LEAST_WIDTH, LEAST_WEIGHTS = 32, 2048


def is_wide(node: Node) -> bool:
    x, weights = (arg.type for arg in node.args)
    has_wide_sides = min(x.width, weights.width) >= LEAST_WIDTH
    return has_wide_sides and weights.positions * weights.width >= LEAST_WEIGHTS


def lower_precision(program: Program, repays: Callable[[Node], bool]) -> Program:
    for loop, body in program.bodies.items():
        # Rounding would keep a loop from meeting a tolerance, and spoil a recorded forward pass.
        if not body.running and (loop.reverse or not body.records):
            program = program.with_body(loop, _lowered(body, repays))
    return program


def _lowered(body: Body, repays: Callable[[Node], bool]) -> Body:
    nodes = body.nodes()
    at_rest = substitute(nodes, body.initial)

    def lowered(node: Node, args: tuple[Node, ...]) -> Node:
        is_by_weights = node.op is product and not args[1].loop
        if is_by_weights and not at_rest[node.args[0]].loop and repays(node):
            change = elementwise(subtract, args[0], at_rest[node.args[0]])
            rounded = low_precision_product(change, args[1], by=node.attr)
            return elementwise(add, at_rest[node], rounded)
        return rebuild(node, args)

    return body.renamed(rewritten(nodes, lowered))
