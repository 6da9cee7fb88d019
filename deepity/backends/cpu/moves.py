"""Kernels that rearrange elements."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepity.backends.cpu.chunks import Context, Grid, clear, each_chunk, each_row
from deepity.backends.cpu.emitter import WORD, Emitter, Int, Real, Word
from deepity.backends.cpu.jit import Closure, Linker
from deepity.backends.cpu.layout import Buffer, View
from deepity.backends.cpu.segments import UNLIMITED, table
from deepity.compiler.ir.tables import ABSENT, Table

TAKEN_AT_ONCE = 4


def transpose(e: Emitter, call: Int, /, grid: Grid, x: View) -> None:
    """A chunk's rows are the columns of one panel of `x`; its sample is the tap."""
    context, columns = Context.load(e, call), grid.row_bytes // e.itemsize
    with each_chunk(e, context, grid) as chunk:
        corner = x.at(0, chunk.number, chunk.sample, chunk.panel * columns)
        with e.loop(0, columns, e.lanes) as column, e.loop(0, chunk.positions, e.lanes) as row:
            source = corner + column * x.position + row * e.itemsize
            block = [e.load(source, lane * x.position) for lane in range(e.lanes)]
            _store_transposed(e, block, grid, chunk.tile, row, column)


def transposed(e: Emitter, block: list[Real]) -> list[Real]:
    # Interleaving the two halves, once for each bit of the lane number, transposes.
    half = e.lanes // 2
    for _ in range(half.bit_length()):
        pairs = zip(block[:half], block[half:], strict=True)
        block = [vector for a, b in pairs for vector in e.interleaved(a, b)]
    return block


def _store_transposed(
    e: Emitter, block: list[Real], grid: Grid, tile: Int, row: Int, column: Int
) -> None:
    destination = tile + row * grid.row_bytes + column * e.itemsize
    for lane, vector in enumerate(transposed(e, block)):
        e.store(vector, destination, lane * grid.row_bytes)


def recall(e: Emitter, call: Int, /, grid: Grid, known: View) -> None:
    """An anchor's value where that is `known`, or where there is no such buffer, is zero."""
    context = Context.load(e, call)
    with each_chunk(e, context, grid) as chunk:
        source = known.now(context.when, chunk.panel, chunk.sample, chunk.position)
        size = chunk.samples * chunk.positions * grid.row_bytes
        with e.when(known.address.equals(0)):
            clear(e, chunk.tile, size)
        with e.when(known.address.differs(0)), e.loop(0, size, e.vector_bytes) as offset:
            e.store(e.load(source, offset), chunk.tile, offset)


def _take_offsets(sources: Table, x: Buffer) -> NDArray[Any]:
    """The table, in bytes from the start of a sample: for each read, those of every element."""
    position, column = np.divmod(sources.array.T, x.type.width)
    offsets = position * x.view().position + x.column_offsets(column)
    return np.asarray(np.where(sources.array.T == ABSENT, ABSENT, offsets), np.int64, "C")


def take_command(linker: Linker, grid: Grid, sources: Table, x: Buffer, result: Buffer) -> Closure:
    """Whole vectors move where the table allows it."""
    offsets = _take_offsets(sources, x)
    if len(offsets) == 1 and x.columns % x.lanes == result.columns % x.lanes == 0:
        rows = offsets.reshape(result.type[1:])
        step = x.view().position if len(rows) > 1 else x.view().sample
        moved_down = np.where(
            rows[0] == ABSENT, ABSENT, rows[0] + step * np.arange(len(rows))[:, None]
        )
        is_even = len(rows) in (1, x.type.positions) and np.array_equal(rows, moved_down)
        if is_even and (found := _runs(rows[:1], result)) is not None:
            return linker.closure(take_columns, grid, x.view(), found, step)
        for routine, listed in ((take_upright, _upright_vectors), (take_runs, _runs)):
            if (found := listed(rows, result)) is not None:
                return linker.closure(routine, grid, x.view(), found)
    return linker.closure(take, grid, x.view(), result.type.width, offsets, len(offsets))


def take(
    e: Emitter, call: Int, /, grid: Grid, x: View, width: Int, offsets: Int, reads: Int
) -> None:
    context, columns, zero = Context.load(e, call), grid.row_bytes // e.itemsize, e.on_stack([0])
    with each_chunk(e, context, grid) as chunk, e.loop(0, chunk.samples) as sample:
        source, left = x.now(context.when, sample=chunk.sample + sample), chunk.panel * columns
        rows = width.equals(columns).select(chunk.positions, 1)  # that lie end to end
        count = rows * columns.at_most(width - left)
        with e.loop(0, chunk.positions, rows) as top:
            row = chunk.tile + (sample * chunk.positions + top) * grid.row_bytes

            def read(number: Word, column: Int) -> Real:
                first = (number * grid.positions + chunk.position + top) * width + left
                offset = e.load_word(offsets + first * WORD, column)
                return e.load_scalar((offset >= 0).select(source + offset, zero))

            whole = count & -TAKEN_AT_ONCE
            for start, stop, step in ((0, whole, TAKEN_AT_ONCE), (whole, count, 1)):
                with e.loop(start, stop, step) as first:
                    for column in (first + n for n in range(step)):
                        e.store(read(0, column), row, column * e.itemsize)
            with e.loop(1, reads) as number, e.loop(0, count) as column:
                at = row + column * e.itemsize
                e.store(read(number, column) + e.load_scalar(at), at)


def _padded(offsets: NDArray[Any], result: Buffer, filler: int) -> NDArray[Any]:
    spare = result.panels * result.columns - result.type.width
    return np.pad(offsets, [(0, 0), (0, spare)], constant_values=filler)


def _runs(offsets: NDArray[Any], result: Buffer) -> NDArray[Any] | None:
    """If each vector is at most two runs of neighbours, as in a slice or a concatenation: where
    each run's vector would start, and as bits, the lanes that it fills."""
    vectors = _padded(offsets, result, ABSENT).reshape(-1, result.lanes)
    lanes = np.arange(result.lanes)
    starts, is_read = vectors - lanes * result.itemsize, vectors != ABSENT
    ends = (
        starts.min(1, where=is_read, initial=UNLIMITED),
        starts.max(1, where=is_read, initial=-UNLIMITED),
    )
    filled = [is_read & (starts == end[:, None]) for end in ends]
    if (is_read != filled[0] | filled[1]).any():
        return None
    first, last = (np.where(is_read.any(1), end, 0) for end in ends)
    return table(first, filled[0] @ 2**lanes, last, filled[1] @ 2**lanes)


def _run_reader(e: Emitter, runs: Int, number: Int) -> Callable[[Int], Real]:
    """What gives this vector of the result, from where the source starts."""
    first, first_lanes, last, last_lanes = (e.load_word(runs, 4 * number + n) for n in range(4))
    in_first, in_last = e.truths(first_lanes), e.truths(last_lanes)
    return lambda source: in_last.select(
        e.load_unaligned(source, last), in_first.select(e.load_unaligned(source, first), 0)
    )


def take_runs(e: Emitter, call: Int, /, grid: Grid, x: View, runs: Int) -> None:
    context, vectors = Context.load(e, call), grid.row_bytes // e.vector_bytes
    with each_row(e, context, grid) as (panel, sample, position, row), e.loop(0, vectors) as index:
        read = _run_reader(e, runs, (position * grid.panels + panel) * vectors + index)
        e.store(read(x.now(context.when, sample=sample)), row, index * e.vector_bytes)


def take_columns(e: Emitter, call: Int, /, grid: Grid, x: View, runs: Int, step: Int) -> None:
    """Every row has the same runs, `step` bytes on from the one before."""
    context, vectors = Context.load(e, call), grid.row_bytes // e.vector_bytes
    with each_chunk(e, context, grid) as chunk, e.loop(0, vectors) as index:
        read = _run_reader(e, runs, chunk.panel * vectors + index)
        corner = x.now(context.when, 0, chunk.sample, chunk.position)
        with e.loop(0, chunk.samples * chunk.positions) as row:
            e.store(
                read(corner + row * step), chunk.tile + index * e.vector_bytes, row * grid.row_bytes
            )


def _upright_vectors(offsets: NDArray[Any], result: Buffer) -> NDArray[Any] | None:
    """If a take stands whole vectors on end, as a transpose does, the offset of each."""
    (positions, width), lanes, itemsize = offsets.shape, result.lanes, result.itemsize
    if positions % lanes:
        return None
    blocks = offsets.reshape(-1, lanes, width)
    is_upright = (np.diff(blocks, axis=1) == itemsize).all()
    is_aligned = not (blocks[:, 0] % (lanes * itemsize)).any()
    return _padded(blocks[:, 0], result, 0) if is_upright and is_aligned else None


def take_upright(e: Emitter, call: Int, /, grid: Grid, x: View, offsets: Int) -> None:
    context, columns = Context.load(e, call), grid.row_bytes // e.itemsize
    with (
        each_chunk(e, context, grid) as chunk,
        e.loop(0, chunk.samples * chunk.positions, e.lanes) as row,
        e.loop(0, columns, e.lanes) as column,
    ):
        source = x.now(context.when, sample=chunk.sample + row // chunk.positions)
        line = (chunk.position + row % chunk.positions) // e.lanes * grid.panels + chunk.panel
        listed = offsets + (line * columns + column) * WORD
        block = [e.load(source, e.load_word(listed, lane)) for lane in range(e.lanes)]
        _store_transposed(e, block, grid, chunk.tile, row, column)


def take_rows(e: Emitter, call: Int, /, grid: Grid, x: View, sources: Int, *, vectors: int) -> None:
    """A pool that reads one position for each, as a slice or a concatenation does."""
    context = Context.load(e, call)
    with each_row(e, context, grid) as (panel, sample, position, row):
        source = e.load_word(sources, position)
        values = x.now(context.when, panel, sample, source.at_least(0))
        for column in range(0, vectors * e.vector_bytes, e.vector_bytes):
            e.store((source >= 0).select(e.load(values, column), 0), row, column)
