"""Matrix products: dense layers, convolutions and their gradients."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from deepity.backends.cpu.chunks import SCRATCH_BYTES, Chunk, Context, Frames, Grid, each_chunk
from deepity.backends.cpu.emitter import Emitter, Int, Word
from deepity.backends.cpu.layout import CACHE_LINE, View
from deepity.backends.cpu.reductions import in_passes, sample_blocks
from deepity.backends.cpu.segments import (
    OUTER_DEPTH,
    PART_BYTES,
    SEGMENT_BYTES,
    UNLIMITED,
    Parts,
    Runs,
)


@contextmanager
def each_part(e: Emitter, chunk: Chunk, parts: Parts) -> Iterator[tuple[Int, Int, Int, Int]]:
    """The address and the count of its segments, and of its rows."""
    with e.loop(*(e.load_word(parts.starts, chunk.number + end) for end in (0, 1))) as index:
        segments, count, rows, each = (
            e.load_word(parts.parts + index * PART_BYTES, field) for field in range(4)
        )
        yield segments, count, rows, each * chunk.samples


def product(
    e: Emitter,
    call: Int,
    /,
    grid: Grid,
    x: View,
    weights: View,
    parts: Parts,
    depth: Int,
    depth_bytes: Int,
    tile_rows: Int,
    tiles: Int,
) -> None:
    """`depth` segments are summed in each pass, so that their weights stay in cache."""
    context = Context.load(e, call)
    with (
        each_chunk(e, context, grid) as chunk,
        each_part(e, chunk, parts) as (segments, count, *rows),
    ):
        a, b = x.now(context.when, sample=chunk.sample), weights.at(panel=chunk.panel)
        # The next pass's weights arrive evenly over this one's tiles.
        pace = (grid.row_bytes * tile_rows // rows[1] + 1).at_most(CACHE_LINE)
        # A position with no segments still takes one pass, which writes its zeros.
        with e.loop(0, count.at_least(1), depth) as first:
            listed = segments + first * SEGMENT_BYTES, (count - first).at_most(depth)
            ahead = b + e.load_word(listed[0], 1) + depth_bytes, 0, pace
            e.invoke(tiles, chunk.tile, first, *rows, a, e.itemsize, b, *listed, UNLIMITED, *ahead)


class Pass(NamedTuple):
    tile: Int
    held: Int  # how many passes the tile already holds
    frame: Int
    sample: Int
    segments: Int
    count: Int  # type: ignore[assignment]
    longest: Int
    x_ahead: Int  # the bytes from this sample to where the next pass starts
    y_ahead: Int


@contextmanager
def each_pass(
    e: Emitter,
    context: Context,
    grid: Grid,
    chunk: Chunk,
    x: View,
    y: View,
    runs: Runs,
    frames: Frames,
    panels: Word = 1,
    room: int = SCRATCH_BYTES // 2,
) -> Iterator[Pass]:
    """All that a chunk's taps sum, a cache's worth at a time. They take turns, since they read
    much the same pixels. The chunk may be the first of a group of `panels`, in this much `room`."""
    is_within, tap_bytes = runs.length > 0, grid.chunk_positions * grid.row_bytes
    depth = (OUTER_DEPTH // is_within.select(runs.length, context.count)).at_least(1)
    size = (panels * chunk.samples - 1) * tap_bytes + chunk.positions * grid.row_bytes
    together = is_within.select(e.word(1), OUTER_DEPTH)
    span, (_, last_frame) = depth.at_most(runs.frames), frames.range(context)
    with (
        in_passes(e, context, chunk.tile, size, room) as one_pass,
        sample_blocks(e, context, frames, together, span) as (frame, sample, last),
        e.loop(0, runs.most, depth) as done,
        one_pass() as held,
        e.loop(0, chunk.samples) as tap,
    ):
        start, stop = (e.load_word(runs.starts, chunk.sample + tap + end) for end in (0, 1))
        first = (start + done).at_most(stop)
        count = (stop - first).at_most(depth) * (last_frame - frame).at_most(span)
        listed = runs.segments + first * SEGMENT_BYTES, count
        has_more = first + depth < stop
        following = runs.segments + has_more.select(first + depth, start) * SEGMENT_BYTES
        ahead = (
            e.load_word(following, field)
            + has_more.select(e.word(0), is_within.select(view.sample, span * view.frame))
            for field, view in enumerate((x, y))
        )
        longest = is_within.select(runs.length, last - sample)
        yield Pass(chunk.tile + tap * tap_bytes, held, frame, sample, *listed, longest, *ahead)


def outer(
    e: Emitter,
    call: Int,
    /,
    grid: Grid,
    x: View,
    y: View,
    panels: Int,
    runs: Runs,
    rows: Int,
    frames: Frames,
    tiles: Int,
) -> None:
    """A chunk's rows are the columns of a few `panels` of `x`; its samples are taps."""
    context = Context.load(e, call)
    with (
        each_chunk(e, context, grid) as chunk,
        each_pass(e, context, grid, chunk, x, y, runs, frames) as one,
    ):
        a = x.at(one.frame, chunk.number * panels, one.sample)
        b = y.at(one.frame, chunk.panel, one.sample)
        # Images, and a loop's records, outgrow the cache, so the next pass is fetched meanwhile.
        ahead = a + one.x_ahead, b + one.y_ahead, CACHE_LINE // 2
        operands = a, runs.x_step, b, one.segments, one.count, one.longest
        e.invoke(tiles, one.tile, one.held, rows, chunk.positions, *operands, *ahead)
