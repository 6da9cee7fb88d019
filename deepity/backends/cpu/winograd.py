"""The kernels of a convolution by way of its `frequencies`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deepity.backends.cpu.chunks import Context, Grid, each_row
from deepity.backends.cpu.emitter import WORD, Emitter, Int, Real, Word
from deepity.backends.cpu.frequencies import Form, from_pixels, to_pixels
from deepity.backends.cpu.layout import CACHE_LINE, Buffer, View, aligned_zeros
from deepity.backends.cpu.segments import SEGMENT_BYTES, UNLIMITED, starts_of, table

GROUP = 24  # patches that are worked on together, at the most


def transform_weights(
    e: Emitter, call: Int, /, grid: Grid, weights: View, shares: Int, *, taps: int
) -> None:
    """Here a sample is a block of the result, or one of the `taps` that are read."""
    with (
        each_row(e, Context.load(e, call), grid) as (panel, block, position, row),
        e.loop(0, grid.row_bytes, e.vector_bytes) as column,
    ):
        total, first = e.vector(0), weights.at(0, panel, 0, position) + column
        for tap in range(taps):
            share = e.load_repeated(shares + block * taps * e.itemsize, tap * e.itemsize, 1)
            total = e.fma(e.load(first, tap * weights.sample), share, total)
        e.store(total, row, column)


@dataclass
class Rooms:
    """Memory for each thread to work in, which a program's convolutions share."""

    threads: int
    memory: NDArray[np.uint8] = field(default_factory=lambda: np.zeros(0, np.uint8))

    def of_size(self, size: int) -> tuple[NDArray[np.uint8], int]:
        size += -size % CACHE_LINE
        if self.threads * size > len(self.memory):
            self.memory = aligned_zeros(self.threads * size)
        return self.memory, len(self.memory) // self.threads


class Patches(NamedTuple):
    """Where an operand's patches come from, and how a group's frequencies lie in a room."""

    each: Any  # that a sample has
    phases: Any
    panels: Any
    row_bytes: Any
    sources: Any  # for each patch and phase of a sample, the offset of each pixel
    patch_bytes: Any  # in one frequency
    apart: Any  # the bytes from one frequency to the next
    zeros: Any


def patches_of(form: Form, x: Buffer, sources: NDArray[np.int64], group: int) -> Patches:
    phases = math.prod(sources.shape[2:4])
    # An odd number of cache lines keeps the patches out of each other's sets.
    size = (math.ceil(phases * x.panels * x.row_bytes / CACHE_LINE) | 1) * CACHE_LINE
    where = table(sources * x.row_bytes), size, (group + 1) * size, aligned_zeros(x.row_bytes)
    return Patches(math.prod(form.patches), phases, x.panels, x.row_bytes, *where)


def transform(
    e: Emitter,
    along: Callable[[Emitter, list[Real]], list[Real]],
    sizes: tuple[int, int],
    read: Callable[[Int, int], Real],
    destination: Callable[[int, Int], Int],
) -> None:
    """Down each of a patch's columns, and then across each row: from one side to the other."""
    before, after = sizes
    between = e.words_on_stack(before * after, e.vector_type)
    with e.loop(0, before) as across:
        for down, value in enumerate(along(e, [read(across, n) for n in range(before)])):
            e.store(value, between, (down * before + across) * e.vector_bytes)
    with e.loop(0, after) as row:
        values = [e.load(between, (row * before + n) * e.vector_bytes) for n in range(before)]
        for number, value in enumerate(along(e, values)):
            e.store(value, destination(number, row))


def transform_patches(
    e: Emitter,
    along: Callable[[Emitter, list[Real]], list[Real]],
    sizes: tuple[int, int],
    image: Callable[[Int, Int], Int],
    patches: Patches,
    panels: tuple[Word, Word],
    group: tuple[Int, Int],
    room: Int,
) -> None:
    """`image(panel, sample)` is where to read. A `group` is its first patch and their count."""
    (side, patch), (first, count) = sizes, group
    with e.loop(*panels) as panel, e.loop(0, count) as index:
        sample, number = (first + index) // patches.each, (first + index) % patches.each
        corner, own = image(panel, sample), room + index * patches.patch_bytes
        with (
            e.loop(0, patches.phases) as phase,
            e.loop(0, patches.row_bytes, e.vector_bytes) as column,
        ):
            sources = patches.sources + (number * patches.phases + phase) * side**2 * WORD
            into = own + (phase * patches.panels + panel) * patches.row_bytes + column

            def pixel(across: Int, down: int) -> Real:
                offset = e.load_word(sources, across * side + down)
                return e.load((offset >= 0).select(corner + column + offset, patches.zeros))

            transform(
                e,
                along,
                sizes,
                pixel,
                lambda across, down: into + (across * patch + down) * patches.apart,
            )


class Tiling(NamedTuple):
    height: Any  # of the output
    width: Any
    stride_down: Any  # between the pixels of one of its phases
    stride_across: Any
    tall: Any  # the patches down a sample
    inputs: Patches
    outputs_apart: Any  # the bytes from one frequency to the next
    rows: Any
    starts: Any  # of the segments, for each phase and frequency of the output
    segments: Any
    rooms: Any
    room_bytes: Any


def tiling(form: Form, x: Buffer, weights: Buffer, rooms: Rooms) -> Tiling:
    phases, frequencies, _ = form.is_needed.shape
    inputs, patches = patches_of(form, x, form.sources(), GROUP), np.arange(GROUP)
    apart = (GROUP + 1) * weights.row_bytes
    _, frequency, x_phase = np.nonzero(form.is_needed)
    blocks = np.arange(len(frequency)) * x.type.width * weights.row_bytes
    return Tiling(
        *(*form.window.output_size, *form.strides[1], form.patches[0], inputs, apart),
        table(patches * inputs.patch_bytes, patches * weights.row_bytes),
        starts_of(form.is_needed.sum(axis=-1)),
        table(frequency * inputs.apart + x_phase * x.panels * x.row_bytes, blocks, x.type.width),
        *rooms.of_size(frequencies * inputs.apart + phases * (frequencies + form.side**2) * apart),
    )


def convolve(
    e: Emitter,
    call: Int,
    /,
    grid: Grid,
    x: View,
    weights: View,
    tiling: Tiling,
    tiles: Int,
    *,
    patch: int,
    side: int,
    registers: int,
) -> None:
    """A job is one panel of a group of patches. The weights' samples are their blocks."""
    e.use_registers(registers)
    context, frequencies = Context.load(e, call), patch * patch
    each, tall, phases = tiling.inputs.each, tiling.tall, tiling.stride_down * tiling.stride_across
    patches = context.count * each
    groups = (patches + GROUP - 1) // GROUP
    size = ((patches + groups - 1) // groups + 5) // 6 * 6
    # The room holds the input's frequencies, then the output's, then a strip of the output.
    inputs = tiling.rooms + context.thread * tiling.room_bytes
    outputs = inputs + frequencies * tiling.inputs.apart
    strip = outputs + phases * frequencies * tiling.outputs_apart
    when = e.on_stack(context.when)

    def image(panel: Int, sample: Int) -> Int:
        return x.now(context.when, panel, context.first + sample)  # type: ignore[no-any-return]

    def finish(panel: Int, index: Int, count: Int, first: Int) -> None:
        """Patches that lie one below another."""
        height, width = side * tiling.stride_down, side * tiling.stride_across
        column_bytes = count * height * grid.row_bytes
        right, below = tiling.stride_across * column_bytes, tiling.stride_down * grid.row_bytes
        with e.loop(0, phases) as phase:
            own = outputs + phase * frequencies * tiling.outputs_apart + index * grid.row_bytes
            corner = strip + phase // tiling.stride_down * column_bytes
            corner += phase % tiling.stride_down * grid.row_bytes
            with e.loop(0, count) as number, e.loop(0, grid.row_bytes, e.vector_bytes) as column:
                made = own + number * grid.row_bytes + column
                into = corner + number * side * below + column
                transform(
                    e,
                    partial(to_pixels, side=side),
                    (patch, side),
                    lambda across, down: e.load(
                        made, (across * patch + down) * tiling.outputs_apart
                    ),
                    lambda across, down: into + across * right + down * below,
                )
        sample, left, top = context.first + first // each, first % each // tall, first % tall
        rows = (tiling.height - top * height).at_most(count * height)
        with e.loop(0, (tiling.width - left * width).at_most(width)) as across:
            where = panel, sample, (left * width + across) * tiling.height + top * height
            e.invoke(grid.epilogue, when, *where, rows, strip + across * column_bytes, 1, 0)

    start, stop = context.share_of(e, (patches + size - 1) // size * grid.panels)
    with e.loop(start, stop) as job, e.when(context.goes_on(e)):
        first, panel = job // grid.panels * size, job % grid.panels
        count, b = (patches - first).at_most(size), weights.at(panel=panel)
        with e.when(job.equals(start) | panel.equals(0)):
            which = tiling.inputs, (0, tiling.inputs.panels), (first, count)
            transform_patches(e, from_pixels, (patch, patch), image, *which, inputs)
        pace = (grid.row_bytes * 6 // count + 1).at_most(CACHE_LINE)
        with e.loop(0, phases * frequencies) as made:
            block, following = (e.load_word(tiling.starts, made + end) for end in (0, 1))
            listed = tiling.segments + block * SEGMENT_BYTES, following - block, UNLIMITED
            into, ahead = outputs + made * tiling.outputs_apart, b + following * weights.sample
            operands = inputs, e.itemsize, b, *listed
            e.invoke(tiles, into, 0, tiling.rows, count, *operands, ahead, 0, pace)
        done = e.variable(e.word(0))
        with e.repeat_while(lambda: done.value < count):
            stacked = (tall - (first + done.value) % tall).at_most(count - done.value)
            finish(panel, done.value, stacked, first + done.value)
            done.value += stacked
