"""The first step at which each value of a loop can differ from the one that it starts with.

After a forward pass every hidden error is exactly zero, and stays so until the output's error
has travelled to it. Until then there is nothing to compute.
"""

from __future__ import annotations

from dataclasses import dataclass

from deepity.compiler.ir.node import Body, Frame, Node, Step, users_of
from deepity.compiler.trace.algebra import is_zero, substitute
from deepity.compiler.trace.elementwise import where

NEVER = 2**62


@dataclass(frozen=True)
class Wavefront:
    at_rest: dict[Node, Node]  # what each value starts as
    live: dict[Node, int]  # the first step at which it can be anything else, if there is one
    still_until: dict[Node, int]  # carries that no step before this one changes

    def zero_until(self, x: Node) -> int:
        return self.live.get(x, NEVER) if is_zero(self.at_rest.get(x, x)) else 0


def find_wavefront(loop: Body) -> Wavefront:
    body = loop.nodes()
    at_rest = substitute(body, loop.initial)
    zero = {node for node in body if is_zero(at_rest[node])}
    users = users_of(body)
    resting: dict[Node, list[Node]] = {}
    disturbed = []
    for carry, value in loop.next.items():
        if at_rest.get(value, value) is loop.initial[carry]:
            resting.setdefault(value, []).append(carry)
        else:
            disturbed.append(carry)

    live: dict[Node, int] = {}

    def held_at_zero(node: Node) -> bool:
        if node.op is where:
            return all(is_zero(x) or (x in zero and x not in live) for x in node.args[1:])
        factors = (node.args[index] for index in node.op.linear_in)
        return any(x in zero and x not in live for x in factors)

    step = 0
    waking: list[Node] = [node for node in body if isinstance(node, Step | Frame)]
    while waking or disturbed:
        while waking:
            node = waking.pop()
            if node not in live and not held_at_zero(node):
                live[node] = step
                waking += users.get(node, ())
                disturbed += resting.get(node, ())
        step, waking, disturbed = step + 1, disturbed, []
    return Wavefront(
        at_rest,
        live,
        still_until={
            carry: live.get(value, NEVER) for value, carries in resting.items() for carry in carries
        },
    )
