"""Loops on copies of their buffers, in which each thread's samples have pages to themselves.

A core fetches ahead of the rows that it works on. Where each thread has only a few, it takes the
next thread's from under it at every step, which can cost more than the second core gains.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from deepity.backends.cpu.chunks import Context
from deepity.backends.cpu.emitter import WORD, Emitter, Int
from deepity.backends.cpu.jit import Closure, Linker, Record
from deepity.backends.cpu.layout import Buffer
from deepity.backends.cpu.target import Target
from deepity.backends.sizes import Sizes
from deepity.compiler.ir.node import Carry, Kind, Node
from deepity.compiler.plan.plan import Block, Plan

GAP = 64  # samples between one thread's and the next one's
LEAST_STEPS = 6  # that repay the copying
MOST_SAMPLES = 128  # for each thread, beyond which few of its rows are near another's


@dataclass
class Spacing:
    plan: Plan
    buffers: Mapping[Node, Buffer]
    target: Target
    threads: int
    capacity: int
    copies: dict[Buffer, Buffer] = field(default_factory=dict)

    def repays(self, sizes: Sizes) -> bool:
        is_small = sizes.batch <= MOST_SAMPLES * self.threads
        return self.threads > 1 and is_small and sizes.steps >= LEAST_STEPS

    def suits(self, block: Block) -> bool:
        """Whether it is a loop over vectors, in which samples never meet and none is recorded."""
        types = {x.type[:2] for x in self._samples(block)} | {x.type[:2] for x in block.kernels}
        return block.loop is not None and types == {(Kind.BATCH, 1)}

    def buffers_for(self, block: Block) -> dict[Node, Buffer]:
        samples = min(self.capacity, MOST_SAMPLES * self.threads) + GAP * self.threads
        spaced = {x: self.buffers[x] for x in self._samples(block)}
        for x in set(spaced.values()).difference(self.copies):
            self.copies[x] = Buffer(x.type, self.target, x.array.dtype, Sizes(samples, 1))
        return {**self.buffers, **{node: self.copies[x] for node, x in spaced.items()}}

    def around(self, block: Block, loop: Closure, linker: Linker) -> Closure:
        own = {x for kernel in block.kernels for x in kernel.stores}
        others = (x for each in self.plan.blocks if each is not block for x in each.kernels)
        own.difference_update(*(kernel.stores for kernel in others))
        given = [x for x in self._samples(block) if x not in own]
        carried = [x for kernel in block.kernels for x in kernel.stores if isinstance(x, Carry)]
        return linker.closure(spaced, loop, self._moves(given), self._moves(carried))

    def _samples(self, block: Block) -> list[Node]:
        used = (self.plan.home(x) for each in block.kernels for x in (*each.reads, *each.stores))
        return [x for x in dict.fromkeys(used) if x.type.kind != Kind.SHARED]

    def _moves(self, nodes: Iterable[Node]) -> tuple[Record, int]:
        """For each panel: its address, that of its copy, and the bytes in a row."""
        moves = [
            (*(each.view().at(panel=panel) for each in (x, self.copies[x])), x.row_bytes)
            for x in map(self.buffers.__getitem__, nodes)
            for panel in range(x.panels)
        ]
        return Record(moves), len(moves)


def spaced(
    e: Emitter, call: Int, /, loop: Int, given: tuple[Int, Int], carried: tuple[Int, Int]
) -> None:
    context = Context.load(e, call)
    firsts = context.first, context.first + context.thread * GAP

    def copy(moves: Int, count: Int, source: int) -> None:
        with e.loop(moves, moves + count * 3 * WORD, 3 * WORD) as move:
            row_bytes = e.load_word(move, 2)
            ends = [e.load_word(move, end) + firsts[end] * row_bytes for end in (0, 1)]
            with e.loop(0, context.count * row_bytes, e.vector_bytes) as offset:
                e.store(e.load(ends[source], offset), ends[1 - source], offset)

    copy(*given, source=0)
    e.invoke(loop, e.on_stack(context._replace(first=firsts[1])))
    copy(*carried, source=1)
