"""Tracing a loop. Its length is the call's `steps`; loops follow each other and never nest."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TypeVar

from deepity.program import primitives
from deepity.program.coarsening import coarsen
from deepity.program.node import Kind, Node, Type, coarse_products, equate, intern, walk
from deepity.program.rotation import rotate
from deepity.program.tensor import Tensor

K = TypeVar("K", bound=Hashable)


class Loop:
    """Open one, `carry` the values that change, compute their next values, and `close` it.

    Whatever does not depend on a carried value, a frame or the step runs once, before the loop.
    With `reverse` the steps count down.
    """

    def __init__(self, reverse: bool = False) -> None:
        self.reverse = reverse
        self.initial: dict[Node, Node] = {}
        self.next: dict[Node, Node] = {}
        self.records: dict[Node, Node] = {}
        self.running: Node | None = None
        self._carried: dict[Hashable, Tensor] = {}

    @property
    def step(self) -> Tensor:
        """The step's number, from 0, for each sample."""
        return Tensor(intern("step", Type(Kind.ROWS, 1, 1), attr=self, loop=self), ())

    def carry(self, initial: Mapping[K, Tensor]) -> dict[K, Tensor]:
        """Values that pass from step to step, as they are at the start of one."""
        carried = {key: Tensor(self.new_carry(x.node), x.dims) for key, x in initial.items()}
        self._carried.update(carried.items())
        return carried

    def new_carry(self, initial: Node) -> Node:
        carry = Node("carry", initial.type, loop=self)
        self.initial[carry] = initial
        return carry

    def frame(self, frames: Tensor) -> Tensor:
        """This step's frame of a sequence, or of another loop's record."""
        type = frames.node.type._replace(kind=Kind.ROWS)
        return Tensor(intern("frame", type, attr=(self, frames.node), loop=self), frames.dims)

    def record(self, x: Tensor) -> Tensor:
        """`x` at every step, as frames for a later loop, a sum over rows, or a result."""
        if x.node.op == "frame":
            return Tensor(x.node.attr[1], x.dims)
        value = primitives.broadcast(x.node, x.node.type._replace(kind=Kind.ROWS))
        frames = intern("record", value.type._replace(kind=Kind.FRAMES), attr=(self, value))
        self.records.setdefault(frames, value)
        return Tensor(frames, x.dims)

    def close(self, next: Mapping[K, Tensor], running: Tensor | None = None) -> dict[K, Tensor]:
        """Give every carried value its next one, and get them as they are after the last step.

        `running` is 0 for a sample that no further step will change. A back end may then stop
        early, unless the loop records.
        """
        for key, carried in self._carried.items():
            self.next[carried.node] = primitives.broadcast(next[key].node, carried.node.type)  # type: ignore[index]
        if running is not None and not self.records:
            self.running = running.node
        if coarse_products.get():
            coarsen(self)
        finals = self._finals(rotate(self))
        carries = {key: self._carried[key] for key in next}
        return {key: Tensor(finals[x.node], x.dims) for key, x in carries.items()}

    def _finals(self, rotated: Mapping[Node, Node]) -> dict[Node, Node]:
        """Each carry after the last step. What that step hands on is not computed again."""
        finals = {carry: Node("final", carry.type, attr=carry) for carry in self.next}
        for node in walk(rotated, lambda node: node.loop is self and node not in finals):
            finals[node] = primitives.rebuild(node, tuple([finals.get(x, x) for x in node.args]))
            if node in rotated:
                equate(finals[node], finals[rotated[node]])
                finals[node] = finals[rotated[node]]
        return finals

    def body(self) -> list[Node]:
        """Everything that changes from step to step, arguments first."""
        running = [self.running] if self.running else []
        roots = [*self.next.values(), *self.records.values(), *running]
        return walk(roots, lambda node: node.loop is self)

    def replace(self, replacements: Mapping[Node, Node]) -> None:
        self.rename(primitives.substitute(self.body(), replacements))

    def rename(self, new: Mapping[Node, Node]) -> None:
        """Point at these nodes' new versions, which have been built already."""
        self.initial = {carry: new.get(x, x) for carry, x in self.initial.items()}
        self.next = {carry: new.get(x, x) for carry, x in self.next.items()}
        self.records = {frames: new.get(x, x) for frames, x in self.records.items()}
        self.running = self.running and new.get(self.running, self.running)
