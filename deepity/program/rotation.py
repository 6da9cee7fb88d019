"""Carry a value into the next step when this step can produce it more cheaply.

A state's activation is best computed as the state is written, and a chain sweep has already
computed the predictions that the next sweep starts from.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from deepity.program.node import Node, users_of, walk
from deepity.program.primitives import ELEMENTWISE, TRANSCENDENTAL, rebuild, substitute

if TYPE_CHECKING:
    from deepity.program.loops import Loop


def rotate(loop: Loop) -> dict[Node, Node]:
    """Gives each new carry, by the expression that it stands for."""
    body = loop.body()
    users = users_of(body)
    ahead, pointwise = _one_step_ahead(loop, body)
    # A function of one state is worth carrying only if it must be in memory anyway.
    worthwhile = dict.fromkeys(
        node
        for node in ahead
        if node.args
        and (node not in pointwise or any(x.op not in ELEMENTWISE for x in users.get(node, ())))
    )
    moved = dict.fromkeys(walk(worthwhile, lambda node: node in ahead and bool(node.args)))
    rotated = [
        node
        for node in moved
        if (node in worthwhile or node.op in TRANSCENDENTAL)
        and not all(user in moved for user in users.get(node, ()))
    ]
    if not rotated:
        return {}
    at_start = substitute(rotated, loop.initial)
    carries = {node: loop.new_carry(at_start[node]) for node in rotated}
    loop.next.update((carry, ahead[node]) for node, carry in carries.items())
    loop.replace(carries)
    return carries


def _one_step_ahead(loop: Loop, body: list[Node]) -> tuple[dict[Node, Node], set[Node]]:
    """Next step's value, for each node where the body has it already or it is a pointwise
    function of one state; and which nodes are of the second sort."""
    present = set(body)
    ahead = {node: loop.next[node] for node in body if node.op == "carry"}
    follows = {carry: carry for carry in ahead}
    for node in body:
        changing = [arg for arg in node.args if arg.loop is loop]
        if not changing or not all(arg in ahead for arg in changing):
            continue
        state = follows.get(changing[0])
        pointwise = (
            state is not None
            and node.op in ELEMENTWISE
            and node.type == state.type
            and all(follows.get(arg) is state for arg in changing)
        )
        later = rebuild(node, tuple([ahead.get(arg, arg) for arg in node.args]))
        if pointwise or later in present:
            ahead[node] = later
        if state is not None and pointwise:
            follows[node] = state
    return ahead, set(follows)
