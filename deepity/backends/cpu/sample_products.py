"""Products of two of a sample's own matrices, head by head."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deepity.backends.cpu.chunks import Context, Grid, each_chunk
from deepity.backends.cpu.emitter import Emitter, Int
from deepity.backends.cpu.layout import Buffer, View
from deepity.backends.cpu.products import UNLIMITED

BLOCK_ROWS = 24  # a multiple of most tiles' heights


class Left(NamedTuple):
    """How the left matrix is read: the bytes to its next head, block, row and term."""

    head: Any
    block: Any
    row: Any
    term: Any
    block_rows: Any
    segments: Any
    segment_count: Any


def left_operand(a: Buffer, b: Buffer, heads: int, transposed: bool) -> Left:
    """A block of a transposed matrix's rows is a panel of it as it is stored."""
    view, itemsize, terms = a.view(), a.array.itemsize, b.type.positions // heads
    head = a.type.positions // heads * view.position
    if transposed:
        whole: NDArray[Any] = np.array([0, 0, terms], np.int64)
        return Left(head, view.panel, itemsize, view.position, a.columns, whole, 1)
    panels = np.arange(a.panels, dtype=np.int64)
    first = panels * a.columns
    lengths = np.minimum(a.columns, terms - first)
    segments = np.stack([panels * view.panel, first * b.view().position, lengths], axis=1)
    block = BLOCK_ROWS * view.position
    return Left(head, block, view.position, itemsize, BLOCK_ROWS, segments, a.panels)


def sample_product(
    e: Emitter,
    call: Int,
    /,
    grid: Grid,
    a: View,
    b: View,
    left: Left,
    rows: Int,
    terms: Int,
    tiles: Int,
) -> None:
    """A tile spans positions, so a chunk is a block of one head's `rows`, for several samples.

    It is made in the scratch, and finished a position at a time.
    """
    context = Context.load(e, call)
    blocks = (rows + left.block_rows - 1) // left.block_rows
    by_block = grid._replace(positions=grid.positions // rows * blocks, epilogue=e.word(0))
    with each_chunk(e, context, by_block) as chunk:
        head, block = chunk.position // blocks, chunk.position % blocks
        top = block * left.block_rows
        height = (rows - top).at_most(left.block_rows)
        with e.loop(0, chunk.rows) as index:
            sample, result = chunk.row + index, context.scratch + index * grid.row_bytes
            corner = a.at(context.step, row=sample) + head * left.head + block * left.block
            right = b.at(context.step, chunk.panel, head * terms, sample)
            listed = left.segments, left.segment_count, UNLIMITED
            e.invoke(
                tiles, result, 0, height, corner, left.row, left.term, right, *listed, right, 0, 0
            )
        with e.loop(0, height) as row:
            made = context.scratch + row * grid.chunk_rows * grid.row_bytes
            place = chunk.panel, head * rows + top + row, chunk.row
            e.invoke(grid.epilogue, context.step, *place, chunk.rows, made)
