"""The loop that every kernel shares: make a chunk of the result, then finish it while it is hot."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from deepity.backends.cpu.emitter import I64, WORD, Emitter, Int
from deepity.backends.cpu.layout import CACHE_LINE, View, When

MAX_CHUNK_ROWS = 160
FINISHED_AT_ONCE = 8192  # bytes of small chunks, side by side, that share one call of the epilogue
SCRATCH_BYTES = 2 * MAX_CHUNK_ROWS * 5 * 64  # two chunks of the widest panel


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
    thread: Any
    block_thread: Any  # as in `When`
    block: Any
    band: Any
    top: Any  # the position at which a band starts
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
        return e.load_fields(cls, address)

    @property
    def when(self) -> When:
        return When(self.step, self.block_thread, self.block, self.band)

    def goes_on(self, e: Emitter) -> Int:
        return load_shared(e, self.stop).equals(0)

    def share_of(self, e: Emitter, total: Int) -> tuple[Int, Int]:
        """This part's range. Rounding up gives a lone job to the caller, which is ready first."""
        start, stop = e.variable(e.word(0)), e.variable(total)
        with e.when(self.parts > 1):
            start.value, stop.value = (
                (total * (self.part + end) + self.parts - 1) // self.parts for end in (0, 1)
            )
        return start.value, stop.value


class Frames(NamedTuple):
    """Those that a sum over the batch covers: the current one, or all but a few at each end."""

    has_all: Any
    first: Any
    spare: Any

    def range(self, context: Context) -> tuple[Int, Int]:
        every, step = self.has_all > 0, context.step
        return every.select(self.first, step), every.select(context.steps - self.spare, step + 1)


class Grid(NamedTuple):
    """A kernel's result, cut into chunks: some positions of some samples, in one panel."""

    panels: Any
    blocks: Any  # of a shared matrix's rows, which stand for samples; 0 for the context's samples
    positions: Any
    chunk_samples: Any
    chunk_positions: Any
    chunks: Any  # across those positions
    row_bytes: Any
    epilogue: Any  # or 0, where the chunks need no finishing and are made in place
    is_one_run: Any  # 1 if the epilogue need not know where one sample ends and the next begins
    result: View


class Chunk(NamedTuple):
    panel: Int
    sample: Int
    samples: Int
    number: Int  # among a sample's chunks
    position: Int
    positions: Int
    tile: Int  # where to make it


@contextmanager
def each_chunk(e: Emitter, context: Context, grid: Grid) -> Iterator[Chunk]:
    """This part's chunks. The body fills each one's tile, and the epilogue follows it."""
    with each_group(e, context, grid) as (first, panels, apart), e.loop(0, panels) as index:
        chunk = first._replace(panel=first.panel + index, tile=first.tile + index * apart)
        # A loop's records are never in cache.
        record = grid.result.now(context.when, chunk.panel, chunk.sample, chunk.position)
        cold = (grid.result.frame > 0).select(chunk.samples * chunk.positions * grid.row_bytes, 0)
        with e.loop(0, cold, CACHE_LINE) as offset:
            e.prefetch(record, offset, to_write=True)
        yield chunk


@contextmanager
def each_group(
    e: Emitter, context: Context, grid: Grid, room: int = 0
) -> Iterator[tuple[Chunk, Int, Int]]:
    """Chunks that lie side by side: the first, their number, and the bytes between their tiles.

    Samples go through every panel while they are in cache. A shared matrix goes in memory's order,
    unless the scratch has `room` for wide groups.
    """
    shared = grid.blocks > 0
    goes_down = shared & (not room)
    first, count = (
        shared.select(e.word(0), context.first),
        shared.select(grid.blocks, context.count),
    )
    places = (_divided(e, count - 1, grid.chunk_samples)[0] + 1) * grid.chunks
    inner = goes_down.select(places, grid.panels)
    start, stop = context.share_of(e, places * grid.panels)
    when = e.on_stack(context.when)
    turn = e.variable(start)
    with e.repeat_while(lambda: (turn.value < stop) & context.goes_on(e)):
        job = (goes_down & (context.backwards > 0)).select(
            start + stop - 1 - turn.value, turn.value
        )
        slow, fast = _divided(e, job, inner)
        left, place = goes_down.select(slow, fast), goes_down.select(fast, slow)
        done, number = _divided(e, place, grid.chunks)
        done *= grid.chunk_samples
        sample, position = first + done, context.top + number * grid.chunk_positions
        samples = (count - done).at_most(grid.chunk_samples)
        positions = (grid.positions - position).at_most(grid.chunk_positions)
        size = samples * grid.chunk_positions * grid.row_bytes
        most = goes_down.select(e.word(1), (grid.panels - left).at_most(stop - turn.value))
        fitting, limit = e.variable(most), room or FINISHED_AT_ONCE
        with e.when(most * size > limit):
            fitting.value = (limit // size).at_least(1)
        panels = fitting.value
        turn.value += panels
        unfinished = grid.epilogue.differs(0)
        tile = unfinished.select(
            context.scratch, grid.result.now(context.when, left, sample, position)
        )
        apart = unfinished.select(size, grid.result.panel)
        yield Chunk(left, sample, samples, number, position, positions, tile), panels, apart
        together = (grid.is_one_run > 0).select(samples, 1)
        with e.when(unfinished), e.loop(0, samples, together) as index:
            made = context.scratch + index * grid.chunk_positions * grid.row_bytes
            where = when, left, sample + index, position
            e.invoke(grid.epilogue, *where, together * positions, made, panels, size)


def _divided(e: Emitter, a: Int, b: Int) -> tuple[Int, Int]:
    """In a small kernel most quotients are 0, and dividing would take as long as its work."""
    quotient = e.variable(e.word(0))
    with e.when(a >= b):
        quotient.value = a // b
    return quotient.value, a - quotient.value * b


@contextmanager
def each_row(e: Emitter, context: Context, grid: Grid) -> Iterator[tuple[Int, Int, Int, Int]]:
    """A panel, a sample, a position, and where to make that row."""
    with (
        each_chunk(e, context, grid) as chunk,
        e.loop(0, chunk.samples) as sample,
        e.loop(0, chunk.positions) as position,
    ):
        row = chunk.tile + (sample * chunk.positions + position) * grid.row_bytes
        yield chunk.panel, chunk.sample + sample, chunk.position + position, row


def clear(e: Emitter, address: Int, size: Int) -> None:
    with e.loop(0, size, e.vector_bytes) as offset:
        e.store(e.vector(0), address, offset)
