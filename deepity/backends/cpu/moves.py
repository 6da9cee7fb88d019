"""Kernels that rearrange elements."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepity.backends.cpu.chunks import Context, Grid, each_chunk, each_row
from deepity.backends.cpu.emitter import WORD, Emitter, Int, Real, Word
from deepity.backends.cpu.layout import Buffer, View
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


def _store_transposed(
    e: Emitter, block: list[Real], grid: Grid, tile: Int, row: Int, column: Int
) -> None:
    # Interleaving the two halves, once for each bit of the lane number, transposes.
    half = e.lanes // 2
    for _ in range(half.bit_length()):
        pairs = zip(block[:half], block[half:], strict=True)
        block = [vector for a, b in pairs for vector in e.interleaved(a, b)]
    destination = tile + row * grid.row_bytes + column * e.itemsize
    for lane, vector in enumerate(block):
        e.store(vector, destination, lane * grid.row_bytes)


def recall(e: Emitter, call: Int, /, grid: Grid, known: View) -> None:
    """An anchor's value where that is `known`, or where there is no such buffer, is zero."""
    context = Context.load(e, call)
    with each_chunk(e, context, grid) as chunk:
        source = known.now(context.when, chunk.panel, chunk.sample, chunk.position)
        with e.loop(0, chunk.samples * chunk.positions * grid.row_bytes, e.vector_bytes) as offset:
            e.store(e.vector(0), chunk.tile, offset)
            with e.when(known.address.differs(0)):
                e.store(e.load(source, offset), chunk.tile, offset)


def take_offsets(table: Table, x: Buffer) -> NDArray[Any]:
    """The table, in bytes from the start of a sample: for each read, those of every element."""
    position, column = np.divmod(table.array.T, x.type.width)
    offsets = position * x.view().position + x.column_offsets(column)
    return np.where(table.array.T == ABSENT, ABSENT, offsets).astype(np.int64, "C")


def take(
    e: Emitter, call: Int, /, grid: Grid, x: View, width: Int, offsets: Int, reads: Int
) -> None:
    context, columns, zero = Context.load(e, call), grid.row_bytes // e.itemsize, e.on_stack([0])
    with each_row(e, context, grid) as (panel, sample, position, row):
        source, left = x.now(context.when, sample=sample), panel * columns
        count = columns.at_most(width - left)

        def read(number: Word, column: Int) -> Real:
            listed = offsets + ((number * grid.positions + position) * width + left) * WORD
            offset = e.load_word(listed, column)
            return e.load_scalar((offset >= 0).select(source + offset, zero))

        whole = count & -TAKEN_AT_ONCE
        for start, stop, step in ((0, whole, TAKEN_AT_ONCE), (whole, count, 1)):
            with e.loop(start, stop, step) as first:
                for column in (first + n for n in range(step)):
                    e.store(read(0, column), row, column * e.itemsize)
        with e.loop(1, reads) as number, e.loop(0, count) as column:
            at = row + column * e.itemsize
            e.store(read(number, column) + e.load_scalar(at), at)


def upright_vectors(offsets: NDArray[Any], x: Buffer, result: Buffer) -> NDArray[Any] | None:
    """If a take stands whole vectors on end, as a transpose does, the offset of each."""
    (_, positions, width), lanes = result.type, x.lanes
    if len(offsets) > 1 or positions % lanes or x.columns % lanes or result.columns % lanes:
        return None
    blocks, steps = offsets.reshape(-1, lanes, width), np.arange(lanes)[:, None] * x.array.itemsize
    if (blocks % (lanes * x.array.itemsize) != steps).any() or np.ptp(blocks - steps, axis=1).any():
        return None
    return np.pad(blocks[:, 0], [(0, 0), (0, result.panels * result.columns - width)])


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


def take_rows(e: Emitter, call: Int, /, grid: Grid, x: View, table: Int, *, vectors: int) -> None:
    """A pool that reads one position for each, as a slice or a concatenation does."""
    context = Context.load(e, call)
    with each_row(e, context, grid) as (panel, sample, position, row):
        source = e.load_word(table, position)
        values = x.now(context.when, panel, sample, source.at_least(0))
        for column in range(0, vectors * e.vector_bytes, e.vector_bytes):
            e.store((source >= 0).select(e.load(values, column), 0), row, column)
