"""A traced computation, and its order: straight-line stages, some of which repeat."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from operator import attrgetter

from deepity.compiler.ir.node import (
    SCALAR,
    Argument,
    Body,
    Carry,
    Final,
    Frame,
    Loop,
    Node,
    Own,
    Record,
    Variable,
    walk,
)

_SERIAL, _ARGS = attrgetter("serial"), attrgetter("args")
_LINKED = {Final, Frame, Record, Carry}  # the leaves whose values come from other nodes


@dataclass(frozen=True)
class Stage:
    """Compute `nodes` in order, then make every assignment (destination: value) at once."""

    nodes: list[Node]
    assignments: dict[Node, Node]
    loop: Loop | None = None
    running: Node | None = None

    @property
    def inputs(self) -> list[Node]:
        """All that it reads or assigns, some of which it computes itself."""
        arguments = (arg for node in self.nodes for arg in node.args)
        return [*self.assignments.values(), *filter(None, [self.running]), *arguments]


@dataclass(frozen=True, eq=False)
class Program:
    """`assignments` give each `Result`, and each `Variable` that changes, its value at the end."""

    results: dict[str, Node]
    assignments: dict[Node, Node]
    bodies: dict[Loop, Body]

    @classmethod
    def traced(cls, results: dict[str, Node], assignments: dict[Node, Node]) -> Program:
        """Without the carries and records that nothing needs."""
        needed = _needed([*results.values(), *assignments.values()], lambda loop: loop.traced)
        return cls(results, assignments, {x: x.traced.only(needed) for x in _loops(needed)})

    @property
    def roots(self) -> list[Node]:
        """Every value that is assigned, in a loop or at the end."""
        looped = (x for body in self.bodies.values() for x in (*body.initial.values(), *body.roots))
        return [*looped, *self.assignments.values()]

    def renamed(self, new: Mapping[Node, Node]) -> Program:
        """The program with new versions of its `roots`."""
        assignments = {to: new.get(x, x) for to, x in self.assignments.items()}
        bodies = {loop: body.renamed(new) for loop, body in self.bodies.items()}
        return Program(self.results, assignments, bodies)

    def with_body(self, loop: Loop, body: Body) -> Program:
        return replace(self, bodies=self.bodies | {loop: body})

    @cached_property
    def nodes(self) -> dict[Node, None]:
        """All that it needs, in the order of their making. Anything else is dead code."""
        roots = [*self.results.values(), *self.assignments, *self.assignments.values()]
        return dict.fromkeys(sorted(_needed(roots, self.bodies.__getitem__), key=_SERIAL))

    @cached_property
    def arguments(self) -> dict[str, Node]:
        return {x.name: x for x in self.nodes if type(x) is Argument}

    @cached_property
    def variables(self) -> dict[str, tuple[int, ...]]:
        named = {x.name: x.dims for x in self.nodes if type(x) is Variable}
        return named | {name: x.dims for name, x in self.owned.items() if x.dims is not None}

    @cached_property
    def owned(self) -> dict[str, Own]:
        """What its ops keep for themselves."""
        keeping = (x for x in self.nodes if type(x.attr) is str)
        return {own.name(x): own for x in keeping for own in (*x.op.reads, *x.op.writes)}

    @cached_property
    def stages(self) -> list[Stage]:
        """What a loop does not change is hoisted: it runs in the stage before."""
        stages: list[Stage] = []
        unstaged = set(filter(_ARGS, self.nodes))

        def ordered(roots: Iterable[Node]) -> list[Node]:
            """Scalars first, so that none splits up the work that uses it."""
            nodes = walk(roots, unstaged.__contains__)
            if scalars := sorted((x for x in nodes if x.type == SCALAR), key=_SERIAL):
                nodes = walk(scalars + nodes, unstaged.__contains__)
            unstaged.difference_update(nodes)
            return nodes

        for loop in self.bodies:
            body = self.bodies[loop].only(self.nodes)
            if each_step := body.next | body.records:
                read = (arg for node in body.nodes() for arg in node.args)
                hoisted = [x for x in (*body.roots, *read) if not x.loop]
                nodes = ordered([*body.initial.values(), *hoisted])
                stages.append(Stage(nodes, body.initial))
                stages.append(Stage(ordered(body.roots), each_step, loop, body.running))
        return [*stages, Stage(ordered(self.assignments.values()), self.assignments)]


def _loops(nodes: Iterable[Node]) -> list[Loop]:
    loops = {x.source if type(x) is Record else x.loop for x in nodes}
    return sorted(filter(None, loops), key=_SERIAL)


def _needed(roots: list[Node], body_of: Callable[[Loop], Body]) -> set[Node]:
    """Everything that the roots depend on, through loops too."""
    needed: set[Node] = set()
    while found := set(roots) - needed:
        needed |= found
        roots = list(chain.from_iterable(map(_ARGS, found)))
        for node in (x for x in found if type(x) in _LINKED):
            match node:
                case Final(carry=x) | Frame(frames=x):
                    roots.append(x)
                case Record(source=loop):
                    roots.append(body_of(loop).records[node])
                case Carry(loop=loop):
                    body = body_of(loop)
                    roots += filter(None, (body.initial[node], body.next[node], body.running))
    return needed
