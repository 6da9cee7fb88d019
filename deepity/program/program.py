"""A traced computation as a list of straight-line stages, some of which repeat."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass

from deepity.program import primitives
from deepity.program.loops import Loop
from deepity.program.node import SCALAR, Kind, Node, walk
from deepity.program.tensor import Shape, Tensor
from deepity.program.wavefront import Wavefront, find_wavefront


@dataclass(frozen=True)
class Stage:
    """Compute `nodes` in order, then make every assignment (destination: value) at once."""

    nodes: list[Node]
    assignments: dict[Node, Node]
    loop: Loop | None = None
    wavefront: Wavefront | None = None


class Program:
    """What is needed to compute `results` and to give variables their `updates`.

    Build it inside the trace. A batched result is flattened; a shared one is its matrix.
    """

    def __init__(
        self, results: Mapping[str, Tensor], updates: Iterable[tuple[Tensor, Tensor]] = ()
    ) -> None:
        self.result_dims = {name: x.dims for name, x in results.items()}
        self.results: dict[str, Node] = {}
        last: dict[Node, Node] = {}
        for name, x in results.items():
            if x.node.type.kind == Kind.FRAMES:
                self.results[name] = x.node
            else:
                value = (x.reshape(None, -1) if x.batched else x).node
                self.results[name] = Node("result", value.type)
                last[self.results[name]] = value
        for variable, x in updates:
            last[variable.node] = primitives.broadcast(x.node, variable.node.type)
        self._arrange(last)

    def rewritten(
        self,
        value: Callable[[Node, tuple[Node, ...]], Node],
        update: Callable[[Node, Node], Node],
    ) -> Program:
        """Replace each node by `value(node, its new arguments)`, and pass each variable's new
        value through `update`. This program is spent, since the two share their loops."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            new[node] = value(node, tuple([new[arg] for arg in node.args]))
        for loop in (stage.loop for stage in self.stages if stage.loop):
            loop.rename(new)
        program = copy(self)
        last = self.stages[-1].assignments.items()
        program._arrange(
            {to: update(to, new[x]) if to.op == "variable" else new[x] for to, x in last}
        )
        return program

    def _arrange(self, last: dict[Node, Node]) -> None:
        needed = _needed([*self.results.values(), *last, *last.values()])
        self.nodes = list(needed)
        self.arguments: dict[str, Node] = {n.attr: n for n in needed if n.op == "argument"}
        self.variables: dict[str, Shape] = dict(n.attr for n in needed if n.op == "variable")
        self.stages: list[Stage] = []
        self._staged: set[Node] = set()
        for loop in dict.fromkeys(node.loop for node in needed if node.loop):
            self._add_loop(loop, needed)
        self._add_stage(last, [])

    def _add_loop(self, loop: Loop, needed: Mapping[Node, None]) -> None:
        each_step = {to: x for to, x in (loop.next | loop.records).items() if to in needed}
        roots = [*each_step.values(), *([loop.running] if loop.running else [])]
        body = walk(roots, lambda node: node.loop is loop)
        invariants = [x for x in roots + [a for node in body for a in node.args] if not x.loop]
        self._add_stage({to: x for to, x in loop.initial.items() if to in needed}, invariants)
        self.stages.append(Stage(_ordered(body), each_step, loop, find_wavefront(loop)))

    def _add_stage(self, assignments: dict[Node, Node], also: list[Node]) -> None:
        nodes = walk([*assignments.values(), *also], lambda node: node not in self._staged)
        self._staged.update(nodes)
        self.stages.append(Stage(_ordered(nodes), assignments))


def _ordered(nodes: list[Node]) -> list[Node]:
    """The operations among `nodes`, scalars first, so that none splits up the work that uses it."""
    operations = {node for node in nodes if node.args}
    scalars = sorted((node for node in nodes if node.type == SCALAR), key=lambda n: n.serial)
    return walk(scalars + nodes, operations.__contains__)


def _needed(roots: list[Node]) -> dict[Node, None]:
    """Everything that the roots depend on, through loops too, in the order of its tracing."""
    needed: set[Node] = set()
    while roots:
        node = roots.pop()
        if node in needed:
            continue
        needed.add(node)
        roots += node.args
        if node.op == "final":
            roots.append(node.attr)
        elif node.op == "frame":
            roots.append(node.attr[1])
        elif node.op == "record":
            loop = node.attr[0]
            roots += [loop.records[node], loop.step.node]
        elif node.op == "carry" and node.loop:
            roots += [node.loop.initial[node], node.loop.next[node]]
        if node.loop and node.loop.running:
            roots.append(node.loop.running)
    return dict.fromkeys(sorted(needed, key=lambda node: node.serial))
