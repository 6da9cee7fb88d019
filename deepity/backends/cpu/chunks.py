"""The loop that every kernel shares: make a chunk of the result, then finish it while it is hot."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from deepity.backends.cpu.emitter import I64, WORD, Emitter, Int
from deepity.backends.cpu.layout import View

MAX_CHUNK_ROWS = 160
SCRATCH_BYTES = MAX_CHUNK_ROWS * 5 * 64


def load_shared(e: Emitter, address: Int, offset: int = 0) -> Int:
    """A word that another thread may change."""
    pointer = e.pointer(address, offset)
    return Int(e.builder, e.builder.load_atomic(pointer, "acquire", WORD, typ=I64))


class Context(NamedTuple):
    """What a command is asked to do: which step, which samples, and which part of the work."""

    step: Any
    steps_done: Any  # differs from `step` in a loop that counts down
    first: Any
    count: Any
    part: Any
    parts: Any
    scratch: Any  # this thread's room for a chunk
    steps: Any
    mailboxes: Any
    threads: Any
    # Every other call takes the weights in reverse, so that it starts on those still in cache.
    backwards: Any
    weights_changed: Any  # since this program's last call
    stop: Any  # the address of a word that is set to abandon the call

    @classmethod
    def load(cls, e: Emitter, address: Int) -> Context:
        return cls._make(e.load_word(address, index) for index in range(len(cls._fields)))

    def goes_on(self, e: Emitter) -> Int:
        return load_shared(e, self.stop).equals(0)

    def frames(self, framed: Int) -> tuple[Int, Int]:
        """The range that a sum over the batch covers: every frame, or just the current one."""
        every = framed > 0
        return every.select(self.step * 0, self.step), every.select(self.steps, self.step + 1)


class Grid(NamedTuple):
    """A kernel's result, cut into chunks."""

    panels: Any
    positions: Any
    is_shared: Any  # 1 for a shared matrix; otherwise the rows are the context's samples
    rows: Any  # of a shared matrix, at each position
    chunk_rows: Any
    row_bytes: Any
    epilogue: Any  # or 0, where the chunks need no finishing and are made in place
    result: View


class Chunk(NamedTuple):
    panel: Int
    position: Int
    number: Int
    row: Int
    rows: Int
    tile: Int  # where to make it


@contextmanager
def each_chunk(e: Emitter, context: Context, grid: Grid) -> Iterator[Chunk]:
    """This part's chunks. The body fills each one's tile, and the epilogue follows it."""
    shared = grid.is_shared > 0
    first, rows = shared.select(e.word(0), context.first), shared.select(grid.rows, context.count)
    chunks = (rows + grid.chunk_rows - 1) // grid.chunk_rows
    total = grid.panels * grid.positions * chunks
    # Rounding up gives a lone chunk to the caller's thread, which is the first to be ready.
    start, stop = (
        (total * (context.part + end) + context.parts - 1) // context.parts for end in (0, 1)
    )
    with e.loop(start, stop) as turn, e.when(context.goes_on(e)):
        job = (shared & (context.backwards > 0)).select(start + stop - 1 - turn, turn)
        place, number = job // chunks, job % chunks
        done = number * grid.chunk_rows
        panel, position = place // grid.positions, place % grid.positions
        row, size = first + done, (rows - done).at_most(grid.chunk_rows)
        unfinished = grid.epilogue.differs(0)
        tile = unfinished.select(
            context.scratch, grid.result.at(context.step, panel, position, row)
        )
        yield Chunk(panel, position, number, row, size, tile)
        with e.when(unfinished):
            e.invoke(grid.epilogue, context.step, panel, position, row, size, tile)


def clear(e: Emitter, address: Int, size: Int) -> None:
    with e.loop(0, size, e.vector_bytes) as offset:
        e.store(e.vector(0), address, offset)
