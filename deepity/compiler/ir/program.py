"""A traced computation, and its order: straight-line stages, some of which repeat."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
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
    Record,
    Variable,
    walk,
)

_SERIAL = attrgetter("serial")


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
        needed = _needed([*results.values(), *assignments.values()], lambda loop: loop.traced)
        return cls(results, assignments, {loop: loop.traced for loop in _loops(needed)})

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
        return _needed(roots, self.bodies.__getitem__)

    @cached_property
    def arguments(self) -> dict[str, Node]:
        return {x.name: x for x in self.nodes if isinstance(x, Argument)}

    @cached_property
    def variables(self) -> dict[str, tuple[int, ...]]:
        return {x.name: x.dims for x in self.nodes if isinstance(x, Variable)}

    @cached_property
    def stages(self) -> list[Stage]:
        """What a loop does not change is hoisted: it runs in the stage before."""
        stages: list[Stage] = []
        staged: set[Node] = set()

        def straight(assignments: dict[Node, Node], also: Iterable[Node] = ()) -> Stage:
            nodes = walk([*assignments.values(), *also], lambda node: node not in staged)
            staged.update(nodes)
            return Stage(_ordered(nodes), assignments)

        for loop in _loops(self.nodes):
            body = self.bodies[loop]
            initial, each_step = (
                {to: x for to, x in values.items() if to in self.nodes}
                for values in (body.initial, body.next | body.records)
            )
            nodes = Body(next=each_step, running=body.running).nodes()
            looped = Stage(_ordered(nodes), each_step, loop, body.running)
            stages += straight(initial, (x for x in looped.inputs if not x.loop)), looped
        return [*stages, straight(self.assignments)]


def _ordered(nodes: list[Node]) -> list[Node]:
    """The operations among `nodes`, scalars first, so that none splits up the work that uses it."""
    operations = {node for node in nodes if node.args}
    scalars = sorted((node for node in nodes if node.type == SCALAR), key=_SERIAL)
    return walk(scalars + nodes, operations.__contains__)


def _loops(nodes: Iterable[Node]) -> list[Loop]:
    loops = {x.source if type(x) is Record else x.loop for x in nodes}
    return sorted(filter(None, loops), key=_SERIAL)


def _needed(roots: list[Node], body_of: Callable[[Loop], Body]) -> dict[Node, None]:
    """Everything that the roots depend on, through loops too, in the order of its making."""
    needed: set[Node] = set()
    while roots:
        node = roots.pop()
        if node in needed:
            continue
        needed.add(node)
        if node.args:
            roots += node.args
            continue
        match node:
            case Final(carry=x) | Frame(frames=x):
                roots.append(x)
            case Record(source=loop):
                roots.append(body_of(loop).records[node])
            case Carry(loop=loop):
                body = body_of(loop)
                roots += filter(None, (body.initial[node], body.next[node], body.running))
    return dict.fromkeys(sorted(needed, key=_SERIAL))
