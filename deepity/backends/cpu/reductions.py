"""Kernels that reduce: along the columns, over the batch, or over pooling windows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from deepity.backends.cpu.chunks import (
    SCRATCH_BYTES,
    Context,
    Frames,
    Grid,
    clear,
    each_chunk,
    each_row,
)
from deepity.backends.cpu.emitter import DOUBLE, Emitter, Int, Real, Word
from deepity.backends.cpu.layout import View
from deepity.backends.cpu.vector_math import larger

SUM_BLOCK = 64  # samples, or positions
MOST_PASSES = 16
ROWS_AT_ONCE = 4
_IDENTITY = {"sum": 0.0, "length": 0.0, "unpool": 0.0, "max": -math.inf, "argmax": -math.inf}


def _combined(how: str, a: Real, b: Real) -> Real:
    return a + b if _IDENTITY[how] == 0 else larger(a, b)


def reduce_columns(
    e: Emitter, call: Int, /, grid: Grid, x: View, width: Int, columns: Int, *, how: str
) -> None:
    """Several rows go at once, since each is one long chain. Any past the end repeat the last."""
    context = Context.load(e, call)

    def term(values: Real) -> Real:
        if how != "length":
            return values
        wide = e.converted(values, DOUBLE)  # where a deep error's squares do not underflow
        return wide * wide

    last = (width - 1) & -e.lanes  # the first column of the last vector, which may have rubbish
    last_offset = last // columns * x.panel + last % columns * e.itemsize
    present = e.vector(range(e.lanes)) < e.splat(width - last)
    with each_chunk(e, context, grid) as chunk:
        corner = x.now(context.when, 0, chunk.sample, chunk.position)
        count = chunk.samples * chunk.positions
        with e.loop(0, count, ROWS_AT_ONCE) as top:
            rows = [(top + row).at_most(count - 1) for row in range(ROWS_AT_ONCE)]
            sources = [corner + row * columns * e.itemsize for row in rows]
            ends = (present.select(e.load(at, last_offset), _IDENTITY[how]) for at in sources)
            totals, panel = [e.variable(term(end)) for end in ends], e.variable(e.word(0))
            with e.loop(0, last, columns) as start:
                with e.loop(0, (last - start).at_most(columns), e.lanes) as column:
                    for total, source in zip(totals, sources, strict=True):
                        values = e.load(source, panel.value + column * e.itemsize)
                        total.value = _combined(how, total.value, term(values))
                panel.value += x.panel
            for total, row in zip(totals, rows, strict=True):
                folded = e.folded(total.value, partial(_combined, how))
                if how == "length":
                    folded = e.converted(e.math("sqrt", folded), e.scalar_type)
                e.store(folded, chunk.tile, row * e.vector_bytes)


@contextmanager
def sample_blocks(
    e: Emitter, context: Context, frames: Frames, size: Word = SUM_BLOCK, span: Word = 1
) -> Iterator[tuple[Int, Int, Int]]:
    """All that a sum over the batch covers, in blocks: a frame, a first sample and a stop.
    A block may `span` several frames."""
    with e.loop(*frames.range(context), span) as frame, e.loop(0, context.count, size) as first:
        yield frame, first, (first + size).at_most(context.count)


def sum_batch(
    e: Emitter, call: Int, /, grid: Grid, x: View, frames: Frames, *, vectors: int
) -> None:
    """What rounding loses in adding one block of samples goes into the next: Kahan's sum."""
    e.use_registers(vectors)  # a whole row, so that memory is read once and in order
    context = Context.load(e, call)
    with each_row(e, context, grid) as (panel, _, position, row):
        total, lost = e.variable(e.vector(0)), e.variable(e.vector(0))
        with sample_blocks(e, context, frames) as (frame, first, stop):
            block, before = e.variable(lost.value), total.value
            with e.loop(first, stop) as sample:
                block.value += e.load(x.at(frame, panel, sample, position))
            total.value = before + block.value
            rounding = block.value - (total.value - before)
            lost.value = (rounding * 0).equals(0).select(rounding, 0)  # nothing, once infinite
        e.store(total.value, row)


@contextmanager
def in_passes(
    e: Emitter, context: Context, tile: Int, size: Int, room: int = SCRATCH_BYTES // 2
) -> Iterator[Callable[[], AbstractContextManager[Int]]]:
    """A long sum into a tile, which is set aside every few passes so that rounding stays small.

    Each pass is told how many the tile already holds. The tile must fit in the `room`,
    and the scratch must have twice that.
    """
    aside = context.scratch + room
    held, has_aside = e.variable(e.word(0)), e.variable(e.word(0))

    def add_up(into: Int) -> None:
        with e.loop(0, size, e.vector_bytes) as offset:
            earlier = (has_aside.value > 0).select(e.load(aside, offset), 0)
            e.store(earlier + e.load(tile, offset), into, offset)

    @contextmanager
    def one_pass() -> Iterator[Int]:
        with e.when(held.value.equals(MOST_PASSES)):
            add_up(aside)
            held.value, has_aside.value = e.word(0), e.word(1)
        yield held.value
        held.value += 1

    yield one_pass
    with e.when(held.value.equals(0)):
        clear(e, tile, size)
    with e.when(has_aside.value > 0):
        add_up(tile)


def pool(
    e: Emitter,
    call: Int,
    /,
    grid: Grid,
    x: View,
    winners: View,
    table: Int,
    reads: Int,
    *,
    how: str,
    registers: int,
) -> None:
    """`how` is "sum", "max", "argmax", or "unpool", which alone reads `winners`."""
    e.use_registers(registers)
    context = Context.load(e, call)
    with (
        each_row(e, context, grid) as (panel, sample, position, row),
        e.loop(0, grid.row_bytes, e.vector_bytes) as column,
    ):
        first = position * reads
        total = e.variable(e.vector(_IDENTITY[how]))
        winner = e.variable(e.splat(e.load_word(table, first)))
        values, winning = (view.now(context.when, panel, sample) + column for view in (x, winners))
        # A sum goes a block at a time, so that rounding stays small over a large image.
        with e.loop(first, first + reads, SUM_BLOCK) as start:
            block = e.variable(e.vector(0)) if how == "sum" else total
            with e.loop(start, (start + SUM_BLOCK).at_most(first + reads)) as entry:
                source = e.load_word(table, entry)
                with e.when(source >= 0):
                    value = e.load(values, source * x.position)
                    if how == "unpool":
                        has_won = e.load(winning, source * x.position).equals(e.splat(position))
                        value = has_won.select(value, 0)
                    if how == "argmax":
                        winner.value = (value > block.value).select(e.splat(source), winner.value)
                    block.value = _combined(how, block.value, value)
            if block is not total:
                total.value += block.value
        e.store((winner if how == "argmax" else total).value, row, column)
