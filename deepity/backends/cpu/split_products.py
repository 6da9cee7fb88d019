"""Products and weights' gradients on the matrix unit, which split their left operands as they go.

Splitting takes a third as long as a panel's products, so it serves a group of panels.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from deepity.backends.cpu.chunks import Context, Frames, Grid, each_group
from deepity.backends.cpu.emitter import WORD, Emitter, Int, Real
from deepity.backends.cpu.layout import View
from deepity.backends.cpu.matrix_unit import (
    BLOCK,
    LINE_BYTES,
    PIECE_BYTES,
    STEP_BYTES,
    Strip,
    in_use,
)
from deepity.backends.cpu.moves import transposed
from deepity.backends.cpu.pieces import PIECES, SIDE, TERMS, in_pieces, split_step
from deepity.backends.cpu.products import Pass, each_part, each_pass
from deepity.backends.cpu.segments import OUTER_DEPTH, ROW_BYTES, SEGMENT_BYTES, Parts, Runs, table
from deepity.backends.cpu.winograd import Rooms

PASS_STEPS = 16  # of a product, whose pieces stay in the second-level cache
GROUP_BYTES = 5 * 2**16  # of sums
_OUTER_STEPS = OUTER_DEPTH // TERMS
# A gradient's right operand is split two vectors at a time, and its steps lie in order.
PAIR_BYTES = 2 * LINE_BYTES
IN_ORDER = table(0, np.arange(2 * _OUTER_STEPS) * STEP_BYTES // 2, 0)


class Room(NamedTuple):
    """A thread's has a group's sums, as much again to set them aside, and then the pieces."""

    memory: Any
    each: Any

    def entered(self, context: Context) -> tuple[Context, Int]:
        own = self.memory + context.thread * self.each
        return context._replace(scratch=own), own + 2 * GROUP_BYTES


def room_for(grid: Grid, rooms: Rooms) -> Room:
    blocks = math.ceil(grid.chunk_samples * grid.chunk_positions / BLOCK)
    return Room(*rooms.of_size(2 * GROUP_BYTES + blocks * PASS_STEPS * STEP_BYTES))


@contextmanager
def _each_pair(
    e: Emitter, grid: Grid, width: Int, first: Int, panels: Int
) -> Iterator[list[tuple[Int, Int]]]:
    """A group's vectors two by two, each as its panel in the group and its place in that. An odd
    one goes twice."""
    each = grid.row_bytes // LINE_BYTES
    count = (panels * each).at_most((width + SIDE - 1) // SIDE - first * each)
    with e.loop(0, count, 2) as vector:
        yield [(x // each, x % each) for x in (vector, (vector + 1).at_most(count - 1))]


def _store_pieces(e: Emitter, pieces: Sequence[Real], step: Int, row: Int, steps: Int) -> None:
    line = step + row // BLOCK * steps * STEP_BYTES + row % BLOCK * LINE_BYTES
    for number, words in enumerate(pieces):
        e.store(words, line, number * PIECE_BYTES)


def product(
    e: Emitter,
    call: Int,
    /,
    grid: Grid,
    x: View,
    weights: View,
    parts: Parts,
    width: Int,
    room: Room,
    multiply: Int,
    *,
    pieces: int,
) -> None:
    """Each segment is a vector of `x`, and two make a step."""
    context, a = room.entered(Context.load(e, call))
    with (
        in_use(e),
        each_group(e, context, grid, GROUP_BYTES) as (chunk, panels, apart),
        each_part(e, chunk, parts) as (segments, count, rows, row_count),
        e.loop(0, count.at_least(1), 2 * PASS_STEPS) as first,
    ):
        listed, steps = segments + first * SEGMENT_BYTES, ((count - first) >> 1).at_most(PASS_STEPS)
        corner = x.now(context.when, sample=chunk.sample)
        with e.loop(0, steps) as step:
            two = [listed + (2 * step + n) * SEGMENT_BYTES for n in (0, 1)]
            sources = [corner + e.load_word(segment) for segment in two]
            present = [e.truths((e.word(1) << e.load_word(segment, 2)) - 1) for segment in two]
            into = a + step * STEP_BYTES
            with e.loop(0, row_count) as row:
                offset = e.load_word(rows + row * ROW_BYTES)
                halves = (present[n].select(e.load(sources[n], offset), 0) for n in (0, 1))
                _store_pieces(e, in_pieces(e, *halves, count=pieces), into, row, steps)
        starts = [e.load_word(listed + n * SEGMENT_BYTES, 1) for n in (0, 2 * steps)]
        restart = weights.at(panel=chunk.panel) + starts[1]

        def strip(panel: Int, vector: Int) -> Strip:
            b, column = weights.at(panel=chunk.panel + panel), vector * LINE_BYTES
            following = (panel + 1 < panels).select(b + weights.panel + starts[0], restart)
            share = following + steps * pieces * SIDE * column
            return Strip(chunk.tile + panel * apart + column, b + column, share)

        with _each_pair(e, grid, width, chunk.panel, panels) as pair:
            strips = e.on_stack([*strip(*pair[0]), *strip(*pair[1])])
            e.invoke(multiply, strips, first, rows, row_count, a, listed, steps)


def outer(
    e: Emitter,
    call: Int,
    /,
    grid: Grid,
    x: View,
    y: View,
    x_panels: Int,
    runs: Runs,
    rows: Int,
    frames: Frames,
    listed: Int,
    width: Int,
    room: Room,
    multiply: Int,
) -> None:
    """As `products.outer`, for one tap. The pieces of `y` follow those of `x`, as `listed`."""
    context, a = room.entered(Context.load(e, call))
    b = a + (grid.chunk_positions + BLOCK - 1) // BLOCK * _OUTER_STEPS * STEP_BYTES
    with (
        in_use(e),
        each_group(e, context, grid, GROUP_BYTES) as (chunk, panels, apart),
        each_pass(e, context, grid, chunk, x, y, runs, frames, panels, GROUP_BYTES) as one,
    ):
        left = x.at(one.frame, chunk.number * x_panels, one.sample)
        right = y.at(one.frame, chunk.panel, one.sample)
        steps, term = _terms(e, one, runs)
        with e.loop(0, steps) as step, e.loop(0, chunk.positions, SIDE) as top:
            column = left + e.load_word(rows + top * ROW_BYTES)
            lines = e.words_on_stack(TERMS, e.vector_type)
            with e.loop(0, TERMS, SIDE) as half:
                block = [term(0, column, step * TERMS + half + n) for n in range(SIDE)]
                for n, line in enumerate(transposed(e, block)):
                    e.store(line, lines, (half + n) * LINE_BYTES)
            with e.loop(0, SIDE) as row:
                halves = [e.load(lines, (row + n) * LINE_BYTES) for n in (0, SIDE)]
                _store_pieces(
                    e, in_pieces(e, *halves, count=PIECES), a + step * STEP_BYTES, top + row, steps
                )
        with _each_pair(e, grid, width, chunk.panel, panels) as pair:
            sources = [right + panel * y.panel + vector * LINE_BYTES for panel, vector in pair]
            with e.loop(0, steps) as step:

                def read(k: Int, column: Int) -> Real:
                    return term(1, (column > 0).select(*sources[::-1]), step * TERMS + k)

                split_step(e, read, b + step * STEP_BYTES, PAIR_BYTES)
            strips = [
                Strip(
                    one.tile + panel * apart + vector * LINE_BYTES,
                    b + n * LINE_BYTES,
                    right + (panel + 1) * y.panel + steps * TERMS * vector * LINE_BYTES,
                )
                for n, (panel, vector) in enumerate(pair)
            ]
            two = e.on_stack([*strips[0], *strips[1]])
            e.invoke(multiply, two, one.held, rows, chunk.positions, a, listed, steps)


def _terms(e: Emitter, one: Pass, runs: Runs) -> tuple[Int, Callable[[int, Int, Int], Real]]:
    """A pass's steps, and what reads an operand's numbered term. Those past the last are zero."""
    offsets, count = e.words_on_stack(2 * OUTER_DEPTH), e.variable(e.word(0))
    with (
        e.loop(one.segments, one.segments + one.count * SEGMENT_BYTES, SEGMENT_BYTES) as segment,
        e.loop(0, e.load_word(segment, 2).at_most(one.longest)) as k,
    ):
        for operand, stride in enumerate((runs.x_step, runs.y_step)):
            offset = e.load_word(segment, operand) + k * stride
            e.store(offset, offsets, (2 * count.value + operand) * WORD)
        count.value += 1
    total = count.value

    def term(operand: int, corner: Int, number: Int) -> Real:
        offset = e.load_word(offsets, 2 * number.at_most(total - 1) + operand)
        return (number < total).select(e.load(corner, offset), 0)

    return (total + TERMS - 1) // TERMS, term
