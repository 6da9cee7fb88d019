"""Carry a value into the next step when this step can produce it more cheaply.

A state's activation is best computed as the state is written, and a chain sweep has already
computed the predictions that the next sweep starts from.
"""

from __future__ import annotations

from deepity.compiler.ir.node import Body, Carry, Loop, Node, users_of, walk
from deepity.compiler.ir.program import Program
from deepity.compiler.passes.rewriting import substituted
from deepity.compiler.trace.algebra import rebuild, substitute
from deepity.compiler.trace.elementwise import TRANSCENDENTAL
from deepity.compiler.trace.loops import final


def rotate(program: Program) -> Program:
    for loop in program.bodies:
        body = program.bodies[loop]
        ahead = _worth_carrying(loop, body)
        if not ahead:
            continue
        carries: dict[Node, Node] = {node: Carry(node.type, loop) for node in ahead}
        at_start = substitute(ahead, body.initial)
        at_end = substitute(ahead, {carry: final(carry) for carry in body.next})
        initial = body.initial | {carry: at_start[node] for node, carry in carries.items()}
        following = body.next | {carry: ahead[node] for node, carry in carries.items()}
        program = program.with_body(loop, Body(initial, following, body.records, body.running))
        # What the last step has computed for the next is not computed again after the loop.
        finals = {at_end[node]: final(carry) for node, carry in carries.items()}
        program = substituted(program, carries | finals)
    return program


def _worth_carrying(loop: Loop, traced: Body) -> dict[Node, Node]:
    """Each such value, with what it is at the next step."""
    body = traced.nodes()
    users = users_of(body)
    ahead, pointwise = _one_step_ahead(loop, traced, body)
    # A function of one state is worth carrying only if it must be in memory anyway.
    worthwhile = dict.fromkeys(
        node
        for node in ahead
        if node.args
        and (node not in pointwise or any(not x.op.is_elementwise for x in users.get(node, ())))
    )
    moved = dict.fromkeys(walk(worthwhile, lambda node: node in ahead and bool(node.args)))
    carried: dict[Node, Node] = {}
    costly: set[Node] = set()  # what would take a transcendental function to compute again
    for node in moved:
        if node.op.cost == TRANSCENDENTAL or not costly.isdisjoint(node.args):
            costly.add(node)
        is_read = not all(user in moved for user in users.get(node, ()))
        if is_read and (node in worthwhile or node in costly):
            carried[node] = ahead[node]
            costly.discard(node)
    return carried


def _one_step_ahead(
    loop: Loop, traced: Body, body: list[Node]
) -> tuple[dict[Node, Node], set[Node]]:
    """Next step's value, for each node where the body has it already or it is a pointwise
    function of one state; and which nodes are of the second sort."""
    present = set(body)
    ahead = {node: traced.next[node] for node in body if node in traced.next}
    follows = {carry: carry for carry in ahead}
    for node in body:
        changing = [arg for arg in node.args if arg.loop is loop]
        if not changing or not all(arg in ahead for arg in changing):
            continue
        state = follows.get(changing[0])
        pointwise = (
            state is not None
            and node.op.is_elementwise
            and node.type == state.type
            and all(follows.get(arg) is state for arg in changing)
        )
        later = rebuild(node, tuple([ahead.get(arg, arg) for arg in node.args]))
        if pointwise or later in present:
            ahead[node] = later
        if state is not None and pointwise:
            follows[node] = state
    return ahead, set(follows)
