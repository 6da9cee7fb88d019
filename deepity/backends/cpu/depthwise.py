"""Convolutions in which each channel has a kernel of its own, and their weights' gradients."""

from __future__ import annotations

from deepity.backends.cpu.chunks import Context, Grid, clear, each_chunk
from deepity.backends.cpu.emitter import Emitter, Int
from deepity.backends.cpu.layout import View
from deepity.backends.cpu.products import Segments
from deepity.backends.cpu.reductions import in_passes, sample_blocks
from deepity.backends.cpu.tiles import SEGMENT_BYTES


def depthwise(
    e: Emitter, call: Int, /, grid: Grid, x: View, weights: View, table: Int, taps: Int
) -> None:
    context = Context.load(e, call)
    with each_chunk(e, context, grid) as chunk:
        size = chunk.rows * grid.row_bytes
        clear(e, chunk.tile, size)
        with e.loop(0, taps) as tap:
            source = e.load_word(table, chunk.position * taps + tap)
            values = x.at(context.step, chunk.panel, source, chunk.row)
            with e.when(source >= 0), e.loop(0, grid.row_bytes, e.vector_bytes) as column:
                weight = e.load(weights.at(0, chunk.panel, tap), column)
                with e.loop(column, size, grid.row_bytes) as offset:
                    total = e.fma(e.load(values, offset), weight, e.load(chunk.tile, offset))
                    e.store(total, chunk.tile, offset)


def depthwise_outer(
    e: Emitter, call: Int, /, grid: Grid, x: View, y: View, segments: Segments, framed: Int
) -> None:
    """A chunk is one row, and its position is the tap."""
    context = Context.load(e, call)
    with (
        each_chunk(e, context, grid) as chunk,
        in_passes(e, context, chunk.tile, grid.row_bytes) as one_pass,
        sample_blocks(e, context, framed) as (frame, first, stop),
        e.loop(*(e.load_word(segments.starts, chunk.position + end) for end in (0, 1))) as index,
        one_pass() as held,
        e.loop(0, grid.row_bytes, e.vector_bytes) as column,
    ):
        offsets = [e.load_word(segments.table + index * SEGMENT_BYTES, field) for field in (0, 1)]
        total = e.variable((held > 0).select(e.load(chunk.tile, column), 0))
        with e.loop(first, stop) as sample:
            a, b = (
                e.load(view.at(frame, chunk.panel, row=sample) + offset, column)
                for view, offset in zip((x, y), offsets, strict=True)
            )
            total.value = e.fma(a, b, total.value)
        e.store(total.value, chunk.tile, column)
