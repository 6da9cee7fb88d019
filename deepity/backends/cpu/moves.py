"""Kernels that rearrange elements."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepity.backends.cpu.chunks import Context, Grid, each_chunk
from deepity.backends.cpu.emitter import Emitter, Int
from deepity.backends.cpu.layout import Buffer, View
from deepity.compiler.ir.tables import ABSENT, Table


def transpose(e: Emitter, call: Int, /, grid: Grid, x: View) -> None:
    """A chunk's rows are the columns of one panel of `x`; its position is the tap."""
    context = Context.load(e, call)
    half = e.lanes // 2
    columns = grid.row_bytes // e.itemsize
    with each_chunk(e, context, grid) as chunk:
        corner = x.at(0, chunk.number, chunk.position, chunk.panel * columns)
        with e.loop(0, columns, e.lanes) as column, e.loop(0, chunk.rows, e.lanes) as row:
            source = corner + column * x.row + row * e.itemsize
            block = [e.load(source, lane * x.row) for lane in range(e.lanes)]
            # Interleaving the two halves, once for each bit of the lane number, transposes.
            for _ in range(half.bit_length()):
                pairs = zip(block[:half], block[half:], strict=True)
                block = [vector for a, b in pairs for vector in e.interleaved(a, b)]
            destination = chunk.tile + row * grid.row_bytes + column * e.itemsize
            for lane, vector in enumerate(block):
                e.store(vector, destination, lane * grid.row_bytes)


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
    with each_chunk(e, context, grid) as chunk:
        size, left = chunk.rows * grid.row_bytes, chunk.panel * columns
        samples = x.at(context.step, row=chunk.row)
        with e.loop(0, columns.at_most(width - left)) as column, e.loop(0, reads) as read:
            offset = e.load_word(offsets, (chunk.position * width + left + column) * reads + read)
            destination = chunk.tile + column * e.itemsize
            source = e.variable(samples + offset.at_least(0))
            with e.when((offset >= 0) | read.equals(0)), e.loop(0, size, grid.row_bytes) as row:
                so_far = (read > 0).select(e.load_scalar(destination, row), 0)
                term = (offset >= 0).select(e.load_scalar(source.value), 0)
                e.store(so_far + term, destination, row)
                source.value += x.row
