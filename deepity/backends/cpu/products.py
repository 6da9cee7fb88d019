"""Matrix products: dense layers, convolutions and their gradients.

Each is a sum over segments: runs of the summed axis that lie evenly spaced in both operands.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deepity.backends.cpu.chunks import Context, Grid, each_chunk
from deepity.backends.cpu.emitter import Emitter, Int
from deepity.backends.cpu.layout import CACHE_LINE, Buffer, View
from deepity.backends.cpu.reductions import in_passes, sample_blocks
from deepity.backends.cpu.tiles import SEGMENT_BYTES
from deepity.compiler.ir.tables import Window

UNLIMITED = 2**40
OUTER_DEPTH = 128  # samples summed in one pass, so that their rows stay in the nearest cache


class Segments(NamedTuple):
    """A position of the result sums `table[starts[position]:starts[position + 1]]`."""

    starts: Any
    table: Any


def product_segments(x: Buffer, window: Window, tap_bytes: int, panel_bytes: int) -> Segments:
    """For each output position, one segment for each tap and panel of its input.

    The weights for the next tap, and for the next panel, lie these many bytes further on.
    """
    positions, taps, sources = window.links
    panels, view = np.arange(x.panels), x.view()
    return _segments(
        np.bincount(positions, minlength=window.outputs) * x.panels,
        sources[:, None] * view.position + panels * view.panel,
        taps[:, None] * tap_bytes + panels * panel_bytes,
        np.minimum(x.columns, x.type.width - panels * x.columns),
    )


def outer_segments(x: Buffer, y: Buffer, window: Window) -> Segments:
    """For each tap, one segment of samples for each pair of positions that it joins."""
    positions, taps, sources = window.links
    order = np.argsort(taps, kind="stable")
    return _segments(
        np.bincount(taps, minlength=window.taps),
        sources[order] * x.view().position,
        positions[order] * y.view().position,
        np.array(UNLIMITED),
    )


def _segments(counts: NDArray[Any], *columns: NDArray[Any]) -> Segments:
    starts = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=starts[1:])
    # A spare segment at the end is there to be read by a last position that has none.
    table = np.zeros((starts[-1] + 1, 3), np.int64)
    listed = table[:-1].reshape(*columns[0].shape, 3)
    for index, column in enumerate(columns):
        listed[..., index] = column
    return Segments(starts, table)


def product(
    e: Emitter,
    call: Int,
    /,
    grid: Grid,
    x: View,
    weights: View,
    segments: Segments,
    depth: Int,
    depth_bytes: Int,
    tile_rows: Int,
    tiles: Int,
) -> None:
    """`depth` segments are summed in each pass, so that their weights stay in cache."""
    context = Context.load(e, call)
    with each_chunk(e, context, grid) as chunk:
        start, stop = (e.load_word(segments.starts, chunk.position + end) for end in (0, 1))
        a = x.at(context.step, row=chunk.row), x.row, e.itemsize
        # The next pass's weights arrive evenly over this one's tiles.
        pace = (grid.row_bytes * tile_rows // chunk.rows + 1).at_most(CACHE_LINE)
        # A position with no segments still takes one pass, which writes its zeros.
        with e.loop(start, stop.at_least(start + 1), depth) as first:
            listed = segments.table + first * SEGMENT_BYTES, (stop - first).at_most(depth)
            b = weights.at(panel=chunk.panel)
            ahead = b + e.load_word(listed[0], 1) + depth_bytes, 0, pace
            e.invoke(
                tiles, chunk.tile, first - start, chunk.rows, *a, b, *listed, UNLIMITED, *ahead
            )


def outer(
    e: Emitter,
    call: Int,
    /,
    grid: Grid,
    x: View,
    y: View,
    segments: Segments,
    framed: Int,
    tiles: Int,
) -> None:
    """A chunk's rows are the columns of one panel of `x`; its position is the tap."""
    context = Context.load(e, call)
    depth = (OUTER_DEPTH // context.count).at_least(1)
    with each_chunk(e, context, grid) as chunk:
        start, stop = (e.load_word(segments.starts, chunk.position + end) for end in (0, 1))
        with (
            in_passes(e, context, chunk.tile, chunk.rows * grid.row_bytes) as one_pass,
            sample_blocks(e, context, framed, OUTER_DEPTH) as (frame, sample, last),
            e.loop(start, stop, depth) as first,
            one_pass() as held,
        ):
            a = x.at(frame, chunk.number, row=sample), e.itemsize, x.row
            b = y.at(frame, chunk.panel, row=sample)
            listed = segments.table + first * SEGMENT_BYTES, (stop - first).at_most(depth)
            # A loop's records outgrow the cache, so the next frames are fetched meanwhile.
            ahead = a[0] + x.frame, b + y.frame, framed * (CACHE_LINE // 2)
            e.invoke(tiles, chunk.tile, held, chunk.rows, *a, b, *listed, last - sample, *ahead)
