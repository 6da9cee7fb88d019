"""The sizes of a call, and buffers that grow to suit them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from deepity.compiler.ir.node import Kind, Type, collector_paused
from deepity.compiler.plan.plan import Plan

MOST_STEPS = 2**31 - 1


class Sizes(NamedTuple):
    batch: int
    steps: int

    def leading(self, type: Type) -> tuple[int, ...]:
        return (self.steps, self.batch)[2 - type.kind :]

    def samples(self, type: Type) -> int:
        return math.prod(self.leading(type))

    def plain(self, type: Type) -> tuple[int, ...]:
        """The shape of an argument or a result."""
        if type.kind == Kind.SHARED:
            return type.positions, type.width
        return *self.leading(type), type.positions * type.width


class Calls[B, C](dict[tuple[int, int], C]):
    """What a runner has prepared for each (batch, steps), for the `most` recent of them.

    `allocate` makes the buffers for calls up to some sizes, and `prepare` one call on them.
    Neither may refer to the runner, which would then keep its memory until a collection.
    """

    def __init__(
        self,
        plan: Plan,
        allocate: Callable[[Sizes], B],
        prepare: Callable[[B, Sizes], C],
        most: int,
    ) -> None:
        self.allocate, self.prepare, self.most = allocate, prepare, most
        self.has_frames = any(node.type.kind == Kind.FRAMES for node in plan.program.nodes)
        self.capacity = Sizes(0, 1)
        self.buffers: B | None = None

    @collector_paused()
    def __missing__(self, key: tuple[int, int]) -> C:
        sizes, held = Sizes(*key), self.capacity
        if sizes.batch < 1 or not 0 <= sizes.steps <= MOST_STEPS:
            raise ValueError(f"A program cannot run {sizes.steps} steps on {sizes.batch} rows.")
        needed = Sizes(sizes.batch, max(1, sizes.steps * self.has_frames))
        wanted = Sizes(*map(max, needed, held))
        if self.buffers is None or wanted != held:
            # A long sequence after a wide batch must not need room for one that is both.
            if math.prod(wanted) > 2 * max(math.prod(needed), math.prod(held)):
                wanted = needed
            self.clear()  # the old buffers make room for the new
            self.buffers, self.capacity = None, Sizes(0, 1)
            self.buffers, self.capacity = self.allocate(wanted), wanted
        if len(self) == self.most:
            del self[next(iter(self))]
        call = self[key] = self.prepare(self.buffers, sizes)
        return call
