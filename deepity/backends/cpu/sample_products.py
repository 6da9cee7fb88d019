"""Products of two of a sample's own matrices, head by head."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from deepity.backends.cpu.chunks import Context, Grid, each_chunk
from deepity.backends.cpu.emitter import Emitter, Int
from deepity.backends.cpu.layout import Buffer, View
from deepity.backends.cpu.segments import ROW_BYTES, UNLIMITED, table


class Left(NamedTuple):
    """How the left matrix is read."""

    head: Any  # the bytes to its next head, and to its next term
    term: Any
    rows: Any  # of one head
    row_count: Any
    segments: Any
    segment_count: Any


def left_operand(a: Buffer, b: Buffer, heads: int, transposed: bool) -> Left:
    view, itemsize, terms = a.view(), a.itemsize, b.type.positions // heads
    head = a.type.positions // heads * view.position
    rows = np.arange(a.type.width if transposed else a.type.positions // heads)
    if transposed:
        term, offsets = view.position, a.column_offsets(rows)
        segments = table(0, 0, terms)
    else:
        term, offsets, first = itemsize, rows * view.position, np.arange(0, terms, a.columns)
        lengths = np.minimum(a.columns, terms - first)
        segments = table(a.column_offsets(first), first * b.row_bytes, lengths)
    listed = table(offsets, rows * b.row_bytes)
    return Left(head, term, listed, len(rows), segments, 1 if transposed else a.panels)


def sample_product(
    e: Emitter, call: Int, /, grid: Grid, a: View, b: View, left: Left, terms: Int, tiles: Int
) -> None:
    context, each = Context.load(e, call), left.row_count
    with each_chunk(e, context, grid) as chunk, e.loop(0, chunk.samples) as index:
        sample, end = chunk.sample + index, chunk.position + chunk.positions
        with e.loop(chunk.position // each, (end - 1) // each + 1) as head:
            top = head * each
            first, stop = (chunk.position - top).at_least(0), (end - top).at_most(each)
            result = chunk.tile + (index * chunk.positions + top - chunk.position) * grid.row_bytes
            rows = left.rows + first * ROW_BYTES, stop - first
            corner = a.now(context.when, sample=sample) + head * left.head
            right = b.now(context.when, chunk.panel, sample, head * terms)
            listed = left.segments, left.segment_count, UNLIMITED
            e.invoke(tiles, result, 0, *rows, corner, left.term, right, *listed, right, 0, 0)
