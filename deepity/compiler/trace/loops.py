"""Tracing a loop."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace

from deepity.compiler.ir.node import (
    Carry,
    Final,
    Frame,
    Kind,
    Loop,
    Node,
    Record,
    Step,
    Type,
    intern,
)
from deepity.compiler.trace.algebra import broadcast
from deepity.compiler.trace.tensor import Tensor, matrix_type


class Scan(Loop):
    """Open one, `carry` the values that change, compute their next values, and `close` it.

    Whatever does not depend on a carried value, a frame or the step runs once, before the loop.
    """

    def __init__(self, reverse: bool = False, keeps_changes: bool = False) -> None:
        super().__init__(reverse, keeps_changes)
        self._carried: dict[Hashable, Tensor] = {}
        self._recorded: dict[Node, Node] = {}

    @property
    def step(self) -> Tensor:
        """The step's number, from 0, for each sample."""
        return Tensor(intern(Step, Type(Kind.BATCH, 1, 1), self), ())

    def carry[K: Hashable](self, initial: Mapping[K, Tensor]) -> dict[K, Tensor]:
        """Values that pass from step to step, as they are at the start of one."""
        carried = {key: Tensor(Carry(x.node.type, self), x.dims) for key, x in initial.items()}
        self.traced.initial.update((carried[key].node, x.node) for key, x in initial.items())
        self._carried.update(carried.items())
        return carried

    def frame(self, frames: Tensor) -> Tensor:
        """This step's frame of a sequence, or of another loop's record."""
        type = frames.node.type._replace(kind=Kind.BATCH)
        return Tensor(intern(Frame, type, self, frames.node), frames.dims)

    def record(self, x: Tensor) -> Tensor:
        """`x` at every step, as frames for a later loop, a sum over the batch, or a result."""
        if isinstance(x.node, Frame):
            return Tensor(x.node.frames, x.dims)
        value = broadcast(x.node_as(Kind.BATCH), matrix_type(Kind.BATCH, x.dims))
        frames = self._recorded.setdefault(
            value, Record(value.type._replace(kind=Kind.FRAMES), self)
        )
        self.traced.records[frames] = value
        return Tensor(frames, x.dims)

    def close[K: Hashable](
        self, next: Mapping[K, Tensor], running: Tensor | None = None
    ) -> dict[K, Tensor]:
        """Give every carried value its next one, and get them as they are after the last step.

        `running` is 0 for a sample that no further step will change. A back end may then stop
        early, unless the loop records.
        """
        for key, x in self._carried.items():
            value = next[key].node_as(x.kind)  # type: ignore[index]
            self.traced.next[x.node] = broadcast(value, x.node.type)
        if running is not None and not self.traced.records:
            self.traced = replace(self.traced, running=running.node)
        carries = {key: self._carried[key] for key in next}
        return {key: Tensor(final(x.node), x.dims) for key, x in carries.items()}


def final(carry: Node) -> Node:
    return intern(Final, carry.type, carry)
