"""Kernels that reduce: along the columns, over the batch, or over pooling windows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from deepity.backends.cpu.chunks import SCRATCH_BYTES, Context, Grid, clear, each_chunk
from deepity.backends.cpu.emitter import Emitter, Int, Real
from deepity.backends.cpu.layout import View
from deepity.backends.cpu.vector_math import larger

SUM_BLOCK = 64  # samples
MOST_PASSES = 16
_IDENTITY = {"sum": 0.0, "unpool": 0.0, "max": -math.inf, "argmax": -math.inf}


def _combined(how: str, a: Real, b: Real) -> Real:
    return a + b if _IDENTITY[how] == 0 else larger(a, b)


def reduce_columns(
    e: Emitter, call: Int, /, grid: Grid, x: View, width: Int, columns: Int, *, how: str
) -> None:
    context = Context.load(e, call)
    last = (width - 1) & -e.lanes  # the first column of the last vector, which may have rubbish
    last_offset = last // columns * x.panel + last % columns * e.itemsize
    present = e.vector(range(e.lanes)) < e.splat(width - last)
    with each_chunk(e, context, grid) as chunk, e.loop(0, chunk.rows) as row:
        total = e.variable(e.vector(_IDENTITY[how]))
        panel = e.variable(x.at(context.step, 0, chunk.position, chunk.row + row))
        with e.loop(0, last, columns) as start:
            with e.loop(0, (last - start).at_most(columns), e.lanes) as column:
                values = e.load(panel.value, column * e.itemsize)
                total.value = _combined(how, total.value, values)
            panel.value += x.panel
        values = e.load(x.at(context.step, 0, chunk.position, chunk.row + row), last_offset)
        folded = _combined(how, total.value, present.select(values, _IDENTITY[how]))
        for level in range(e.lanes.bit_length() - 1):
            partners = [index ^ (1 << level) for index in range(e.lanes)]
            folded = _combined(how, folded, e.shuffle(folded, folded, partners))
        e.store(folded, chunk.tile, row * e.vector_bytes)


@contextmanager
def sample_blocks(
    e: Emitter, context: Context, framed: Int, size: int = SUM_BLOCK
) -> Iterator[tuple[Int, Int, Int]]:
    """All that a sum over the batch covers, in blocks: a frame, a first sample and a stop."""
    with e.loop(*context.frames(framed)) as frame, e.loop(0, context.count, size) as first:
        yield frame, first, (first + size).at_most(context.count)


def sum_batch(e: Emitter, call: Int, /, grid: Grid, x: View, framed: Int) -> None:
    """What rounding loses in adding one block of samples goes into the next: Kahan's sum."""
    context = Context.load(e, call)
    with each_chunk(e, context, grid) as chunk, e.loop(0, grid.row_bytes, e.vector_bytes) as column:
        total, lost = e.variable(e.vector(0)), e.variable(e.vector(0))
        with sample_blocks(e, context, framed) as (frame, first, stop):
            block, before = e.variable(lost.value), total.value
            with e.loop(first, stop) as row:
                block.value += e.load(x.at(frame, chunk.panel, chunk.position, row), column)
            total.value = before + block.value
            rounding = block.value - (total.value - before)
            lost.value = (rounding * 0).equals(0).select(rounding, 0)  # nothing, once infinite
        e.store(total.value, chunk.tile, column)


@contextmanager
def in_passes(
    e: Emitter, context: Context, tile: Int, size: Int
) -> Iterator[Callable[[], AbstractContextManager[Int]]]:
    """A long sum into a tile, which is set aside every few passes so that rounding stays small.

    Each pass is told how many the tile already holds. The tile must fit in half of the scratch.
    """
    aside = context.scratch + SCRATCH_BYTES // 2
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
) -> None:
    """`how` is "sum", "max", "argmax", or "unpool", which alone reads `winners`."""
    context = Context.load(e, call)
    with each_chunk(e, context, grid) as chunk:
        totals = context.scratch + SCRATCH_BYTES // 2 if how == "argmax" else chunk.tile
        size, first = chunk.rows * grid.row_bytes, chunk.position * reads
        with e.loop(0, size, e.vector_bytes) as offset:
            e.store(e.vector(_IDENTITY[how]), totals, offset)
            if how == "argmax":
                e.store(e.splat(e.load_word(table, first)), chunk.tile, offset)
        with e.loop(first, first + reads) as entry:
            source = e.load_word(table, entry)
            where = context.step, chunk.panel, source, chunk.row
            values, winning = x.at(*where), winners.at(*where)
            with e.when(source >= 0), e.loop(0, size, e.vector_bytes) as offset:
                value, total = e.load(values, offset), e.load(totals, offset)
                if how == "unpool":
                    value = e.load(winning, offset).equals(e.splat(chunk.position)).select(value, 0)
                if how == "argmax":
                    winner = (value > total).select(e.splat(source), e.load(chunk.tile, offset))
                    e.store(winner, chunk.tile, offset)
                e.store(_combined(how, total, value), totals, offset)
