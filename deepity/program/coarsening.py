"""Mixed precision: mark the products of a loop that may round their operands.

An error is a small difference of large numbers, which rounding those numbers would swamp. So
only the change since the loop began goes through a coarse product, and the rest is computed
once, exactly.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from deepity.program.node import Node
from deepity.program.primitives import elementwise, rebuild, structured, substitute

if TYPE_CHECKING:
    from deepity.program.loops import Loop

# Below either of these, converting costs more than it saves.
LEAST_COARSE_WIDTH, LEAST_COARSE_WEIGHTS = 32, 2048


def coarsen(loop: Loop) -> None:
    # Rounding would keep a loop from meeting a tolerance, and would spoil a recorded forward pass.
    if loop.running or (loop.records and not loop.reverse):
        return
    body = loop.body()
    at_rest = substitute(body, loop.initial)
    new: dict[Node, Node] = {}
    for node in body:
        args = tuple([new.get(arg, arg) for arg in node.args])
        new[node] = rebuild(node, args)
        if node.op != "product" or args[1].loop:
            continue
        is_wide = min(node.args[0].type.width, node.type.width) >= LEAST_COARSE_WIDTH
        if is_wide and args[1].type.positions * node.type.width >= LEAST_COARSE_WEIGHTS:
            resting = at_rest[node.args[0]]
            if not resting.loop:
                change = elementwise("subtract", args[0], resting)
                window = replace(node.attr, coarse=True)
                coarse = structured("product", node.type, (change, args[1]), window)
                new[node] = elementwise("add", at_rest[node], coarse)
    loop.replace(new)
