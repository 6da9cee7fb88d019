"""Convolutions in which each channel has a kernel of its own, and their weights' gradients."""

from __future__ import annotations

from deepity.backends.cpu.chunks import Context, Frames, Grid, each_chunk, each_row
from deepity.backends.cpu.emitter import Emitter, Int
from deepity.backends.cpu.layout import View
from deepity.backends.cpu.products import each_pass
from deepity.backends.cpu.segments import SEGMENT_BYTES, Runs


def depthwise(
    e: Emitter,
    call: Int,
    /,
    grid: Grid,
    x: View,
    weights: View,
    table: Int,
    taps: Int,
    *,
    registers: int,
) -> None:
    e.use_registers(registers)
    context = Context.load(e, call)
    with (
        each_row(e, context, grid) as (panel, sample, position, row),
        e.loop(0, grid.row_bytes, e.vector_bytes) as column,
    ):
        total, image = e.variable(e.vector(0)), x.now(context.when, panel, sample) + column
        with e.loop(0, taps) as tap:
            source = e.load_word(table, position * taps + tap)
            with e.when(source >= 0):
                weight = e.load(weights.at(0, panel, 0, tap), column)
                total.value = e.fma(e.load(image, source * x.position), weight, total.value)
        e.store(total.value, row, column)


def depthwise_outer(
    e: Emitter, call: Int, /, grid: Grid, x: View, y: View, runs: Runs, frames: Frames
) -> None:
    """A chunk is one row, and its sample is the tap."""
    context = Context.load(e, call)
    with (
        each_chunk(e, context, grid) as chunk,
        each_pass(e, context, grid, chunk, x, y, runs, frames) as one,
        e.loop(0, grid.row_bytes, e.vector_bytes) as column,
    ):
        total = e.variable((one.held > 0).select(e.load(one.tile, column), 0))
        a, b = (view.at(one.frame, chunk.panel, one.sample) + column for view in (x, y))
        with e.loop(one.segments, one.segments + one.count * SEGMENT_BYTES, SEGMENT_BYTES) as at:
            a_start, b_start, length = (e.load_word(at, field) for field in range(3))
            with e.loop(0, length.at_most(one.longest)) as k:
                terms = e.load(a + a_start, k * runs.x_step), e.load(b + b_start, k * runs.y_step)
                total.value = e.fma(*terms, total.value)
        e.store(total.value, one.tile, column)
