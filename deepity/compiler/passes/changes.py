"""Carry each value's change since its loop began, so that small differences keep their digits.

In a deep network, an error `z - mu` is far smaller than the last digit of `z`. Both begin equal,
so it is also the change in `z` less the change in `mu`, and every op can give its change to
relative precision from its arguments' changes. Only what such a difference needs is rewritten.
"""

from __future__ import annotations

from functools import partial, reduce
from typing import cast

from deepity.compiler.ir.node import Body, Carry, Kind, Loop, Node, walk
from deepity.compiler.ir.program import Program
from deepity.compiler.trace import elementwise as ew
from deepity.compiler.trace.algebra import (
    broadcast,
    constant,
    elementwise,
    is_zero,
    rebuild,
    substitute,
    zeros,
)
from deepity.compiler.trace.elementwise import Moved
from deepity.compiler.trace.loops import final
from deepity.compiler.trace.tensor import shapeless

_SUMS = (ew.add, ew.subtract)


def keep_changes(program: Program) -> Program:
    for loop in program.bodies:
        if loop.keeps_changes:
            program = _Changes(program, loop).program
    return program


class _Changes:
    """For each node: what it `was` at the start, what it is `now`, and what it has changed `by`."""

    def __init__(self, program: Program, loop: Loop) -> None:
        body = self.body = program.bodies[loop]
        # Each carry, its final value, and the sums that lead to its next one have the same origin.
        self.carry_of = {x: carry for carry in body.next for x in (carry, final(carry))}
        for carry, value in body.next.items():
            if not is_zero(body.initial[carry]):
                self.carry_of |= dict.fromkeys(_increments(value, carry), carry)
        nodes = walk(program.roots)
        batched = [x for x in nodes if x.type.kind == Kind.BATCH]
        self.was = substitute(batched, {x: body.initial[c] for x, c in self.carry_of.items()})
        self.cancelling = {x for x in batched if x.op in _SUMS and self._cancels(x)}
        self.wanted = self._wanted()
        self.now: dict[Node, Node] = {}
        self.by: dict[Node, Node] = {}

        changes = {x: Carry(x.type, loop) for x in body.next if x in self.wanted}
        for carry, change in changes.items():
            self._set(carry, change)
            self._set(final(carry), final(change))
        for node in nodes:
            if node.args and (node in self.wanted or any(arg in self.now for arg in node.args)):
                self._rewrite(node)
        program = program.renamed(self.now)
        rest = program.bodies[loop]
        initial = {c: x for c, x in rest.initial.items() if c not in changes}
        following = {c: x for c, x in rest.next.items() if c not in changes}
        for carry, change in changes.items():
            initial[change] = zeros(carry.type)
            following[change] = self._offset(body.next[carry], carry)
        self.program = program.with_body(loop, Body(initial, following, rest.records, rest.running))

    def _moves(self, node: Node) -> bool:
        return self.was.get(node, node) is not node

    def _cancels(self, node: Node) -> bool:
        """Whether two large values begin by cancelling: everywhere, or outside a mask."""
        was = self.was[node]
        if was is node or any(is_zero(self.was.get(arg, arg)) for arg in node.args):
            return False
        if was.op is ew.subtract and was.args[0].op is ew.where:
            return was.args[1] in was.args[0].args[1:]
        return is_zero(was)

    def _wanted(self) -> set[Node]:
        """The nodes whose changes must be derived. What began at zero is its own change."""
        wanted = set(self.cancelling)
        waiting = [arg for node in self.cancelling for arg in node.args]
        while waiting:
            node = waiting.pop()
            if node in wanted or not self._moves(node) or is_zero(self.was[node]):
                continue
            wanted.add(node)
            if carry := self.carry_of.get(node):
                sources = (carry, self.body.next[carry], *node.args)
                waiting += (x for x in sources if self.was.get(x) is self.body.initial[carry])
            elif node.op.change or node.op.linear_in:
                waiting += node.args[node.op is ew.where :]
        return wanted

    def _rewrite(self, node: Node) -> None:
        now = self.now[node] = rebuild(node, tuple(map(self.now.get, node.args, node.args)))
        if node not in self.wanted:
            return
        if isinstance(node.op, ew.Elementwise) and node.op.resumed:
            x = Moved(*map(shapeless, self._moved(node.args[0])))
            now = self.now[node] = node.op.resumed(shapeless(self.was[node]), x).stored
        if carry := self.carry_of.get(node):
            first, *others = (self._moved(arg).now for arg in node.args)
            if node.op is ew.where:
                offsets = first, *(self._offset(x, carry) for x in node.args[1:])
            else:
                offsets = self._offset(node.args[0], carry), *others
            self._set(node, rebuild(node, offsets))
        elif node in self.cancelling or (node.op.linear_in and not node.op.is_elementwise):
            self._set(node, self._change(node, now))  # an addition costs less than another product
        else:
            self.by[node] = broadcast(self._change(node, now), node.type)

    def _set(self, node: Node, by: Node) -> None:
        self.by[node] = broadcast(by, node.type)
        self.now[node] = elementwise(ew.add, self.was[node], self.by[node])

    def _moved(self, node: Node) -> Moved:
        was, now = self.was.get(node, node), self.now.get(node, node)
        by = self.by.get(node) or (
            constant(0) if now is was else elementwise(ew.subtract, now, was)
        )
        return Moved(now, was, by)

    def _offset(self, node: Node, carry: Node) -> Node:
        """A value less this carry's first."""
        moved, initial = self._moved(node), self.body.initial[carry]
        offset = moved.by if moved.was is initial else elementwise(ew.subtract, moved.now, initial)
        return broadcast(offset, carry.type)

    def _change(self, node: Node, now: Node) -> Node:
        op, args = node.op, [self._moved(arg) for arg in node.args]
        if op in _SUMS:  # as their own `change` says, without building a result's plain one
            return rebuild(node, tuple([x.by for x in args]))
        moving = [index for index, arg in enumerate(node.args) if self._moves(arg)]
        if set(moving) <= set(op.linear_in):
            # As for a product: a b - a0 b0 = (a - a0) b + a0 (b - b0).
            was, by, later = ([getattr(x, each) for x in args] for each in ("was", "by", "now"))
            terms = [rebuild(node, (*was[:i], by[i], *later[i + 1 :])) for i in moving]
            return reduce(partial(elementwise, ew.add), terms) if terms else zeros(node.type)
        result = Moved(now, self.was[node], elementwise(ew.subtract, now, self.was[node]))
        if op.change and op.is_elementwise:
            change = op.change(*(Moved(*map(shapeless, x)) for x in (result, *args))).stored
        else:
            change = op.change(node, result, *args) if op.change else result.by
        return cast(Node, change)


def _increments(node: Node, carry: Node) -> list[Node]:
    """The nodes by which a value is reached from the carry, if that is by adding and choosing."""
    sources = node.args[1:] if node.op is ew.where else node.args[: node.op in _SUMS]
    found = [x for source in sources for x in _increments(source, carry)]
    return [*found, node] if found or node is carry else []
