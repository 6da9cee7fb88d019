"""Reading a table's rows by token, and adding to them."""

from __future__ import annotations

from deepity.backends.cpu.chunks import Context, Frames, Grid, clear, each_chunk, each_row
from deepity.backends.cpu.emitter import Emitter, Int
from deepity.backends.cpu.layout import View
from deepity.backends.cpu.reductions import in_passes, sample_blocks


def gather(e: Emitter, call: Int, /, grid: Grid, tokens: View, table: View, count: Int) -> None:
    context = Context.load(e, call)
    with each_row(e, context, grid) as (panel, sample, position, row):
        token = e.index_below(count, e.load_scalar(tokens.now(context.when, 0, sample, position)))
        source = table.at(0, panel, 0, token.at_least(0))
        with e.loop(0, grid.row_bytes, e.vector_bytes) as column:
            e.store((token >= 0).select(e.load(source, column), float("nan")), row, column)


def scatter_add(
    e: Emitter, call: Int, /, grid: Grid, x: View, tokens: View, positions: Int, frames: Frames
) -> None:
    """Each chunk of the table looks through every token, so no two threads write one row."""
    context = Context.load(e, call)
    with each_chunk(e, context, grid) as chunk:
        size = chunk.positions * grid.row_bytes
        with (
            in_passes(e, context, chunk.tile, size) as one_pass,
            sample_blocks(e, context, frames) as (frame, first, stop),
            one_pass() as held,
        ):
            with e.when(held.equals(0)):
                clear(e, chunk.tile, size)
            with e.loop(first, stop) as sample, e.loop(0, positions) as position:
                token = e.load_scalar(tokens.at(frame, 0, sample, position))
                row = e.index_below(chunk.position + chunk.positions, token) - chunk.position
                source = x.at(frame, chunk.panel, sample, position)
                total = chunk.tile + row * grid.row_bytes
                with e.when(row >= 0), e.loop(0, grid.row_bytes, e.vector_bytes) as column:
                    e.store(e.load(total, column) + e.load(source, column), total, column)
