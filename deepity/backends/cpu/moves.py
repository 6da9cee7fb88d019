"""Kernels that rearrange elements."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepity.backends.cpu.chunks import Context, Grid, each_chunk, each_row
from deepity.backends.cpu.emitter import WORD, Emitter, Int
from deepity.backends.cpu.layout import Buffer, View
from deepity.compiler.ir.tables import ABSENT, Table


def transpose(e: Emitter, call: Int, /, grid: Grid, x: View) -> None:
    """A chunk's rows are the columns of one panel of `x`; its sample is the tap."""
    context = Context.load(e, call)
    half = e.lanes // 2
    columns = grid.row_bytes // e.itemsize
    with each_chunk(e, context, grid) as chunk:
        corner = x.at(0, chunk.number, chunk.sample, chunk.panel * columns)
        with e.loop(0, columns, e.lanes) as column, e.loop(0, chunk.positions, e.lanes) as row:
            source = corner + column * x.position + row * e.itemsize
            block = [e.load(source, lane * x.position) for lane in range(e.lanes)]
            # Interleaving the two halves, once for each bit of the lane number, transposes.
            for _ in range(half.bit_length()):
                pairs = zip(block[:half], block[half:], strict=True)
                block = [vector for a, b in pairs for vector in e.interleaved(a, b)]
            destination = chunk.tile + row * grid.row_bytes + column * e.itemsize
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
    """The table, in bytes from the start of a sample."""
    position, column = np.divmod(table.array, x.type.width)
    panel, column = np.divmod(column, x.columns)
    view = x.view()
    offsets = panel * view.panel + position * view.position + column * x.array.itemsize
    return np.where(table.array == ABSENT, ABSENT, offsets).astype(np.int64)


def take(
    e: Emitter, call: Int, /, grid: Grid, x: View, width: Int, offsets: Int, reads: Int
) -> None:
    context = Context.load(e, call)
    columns = grid.row_bytes // e.itemsize
    with each_row(e, context, grid) as (panel, sample, position, row), e.loop(0, reads) as read:
        source, left = x.now(context.when, sample=sample), panel * columns
        first = offsets + ((position * width + left) * reads + read) * WORD
        with e.loop(0, columns.at_most(width - left)) as column:
            offset, destination = e.load_word(first, column * reads), column * e.itemsize
            term = e.variable((offset >= 0).select(e.load_scalar(source, offset.at_least(0)), 0))
            with e.when(read > 0):
                term.value += e.load_scalar(row, destination)
            e.store(term.value, row, destination)
