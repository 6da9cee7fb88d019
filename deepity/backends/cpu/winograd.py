"""3x3 convolutions with a quarter of the multiplications: F(4x4, 3x3) of Lavin and Gray (2016).

Each 6x6 patch of the input, and each kernel, is turned into 36 frequencies. Each frequency is then
a dense product, and the 36 results give a 4x4 patch of the output.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deepity.backends.cpu.chunks import Context, Grid, each_row
from deepity.backends.cpu.emitter import WORD, Emitter, Int, Real
from deepity.backends.cpu.layout import CACHE_LINE, Buffer, View, aligned_zeros
from deepity.backends.cpu.segments import UNLIMITED, table
from deepity.compiler.ir.node import Node, Type
from deepity.compiler.ir.program import Program
from deepity.compiler.ir.tables import ABSENT, Window
from deepity.compiler.passes.rewriting import with_replaced
from deepity.compiler.plan.plan import Plan
from deepity.compiler.trace.structured import Structured, product

SIDE, PATCH, TAPS, FREQUENCIES = 4, 6, 9, 36
# The points are 0, infinity and these with either sign. They round far less than 1 and 2 do.
NEAR, FAR = 0.625, 1.5
LEAST_CHANNELS = 16
LEAST_SAVING = 1.5  # in multiplications, once patches that overhang the image are counted
LEAST_PATCHES = 12  # in a batch, to repay reading weights four times the size
GROUP_BYTES = 2**18  # of the frequencies that a thread holds, if it still holds enough patches
GROUP_PATCHES = 24, 48  # at the least, and at the most

transformed_weights = Structured(
    "transformed_weights",
    result_type=lambda _, x: Type(x.kind, x.positions // TAPS * FREQUENCIES, x.width),
)
# It takes the weights in both forms, since which is the quicker depends on the batch.
_product = replace(
    product,
    name="winograd_product",
    result_type=lambda window, x, weights, _: product.result_type(window, x, weights),
    linear_in=(0,),
    variant_of=product,
)


def suits(node: Node) -> bool:
    if node.op is not product or node.args[1].loop:
        return False
    window = node.window
    return (
        (window.kernel, window.stride, window.dilation) == ((3, 3), (1, 1), (1, 1))
        and min(node.args[0].type.width, node.type.width) >= LEAST_CHANNELS
        and len(window.links.taps) >= LEAST_SAVING * FREQUENCIES * _patches(window)
    )


def with_winograd(program: Program) -> Program:
    return with_replaced(
        program, suits, lambda node, x, w: _product(x, w, transformed_weights(w), by=node.attr)
    )


def unrepaid(plan: Plan, batch: int) -> frozenset[Node]:
    """The transformed weights that a batch of this size is better without."""
    products = (x.anchor for x in plan.kernels if x.anchor and x.anchor.op is _product)
    return frozenset(x.args[2] for x in products if batch * _patches(x.window) < LEAST_PATCHES)


def is_used(anchor: Node, avoided: Container[Node]) -> bool:
    return anchor.op is _product and anchor.args[2] not in avoided


def _output_size(window: Window) -> tuple[int, int]:
    return window.size if window.transposed else window.slid


def _patches(window: Window) -> int:
    return math.prod(math.ceil(side / SIDE) for side in _output_size(window))


# The three transforms, each along one axis


def _input_frequencies(e: Emitter, d: Sequence[Real]) -> list[Real]:
    def end(first: Real, middle: Real, last: Real) -> Real:
        return e.fma(first, (NEAR * FAR) ** 2, e.fma(middle, -(NEAR**2 + FAR**2), last))

    pairs = []
    for point, other in ((NEAR, FAR), (FAR, NEAR)):
        even, odd = e.fma(d[2], -(other**2), d[4]), e.fma(d[1], -(other**2), d[3])
        pairs += [e.fma(odd, point, even), e.fma(odd, -point, even)]
    return [end(*d[0::2]), *pairs, end(*d[1::2])]


def _outputs(e: Emitter, m: Sequence[Real]) -> list[Real]:
    even, odd = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    return [
        m[0] + even[0] + even[1],
        e.fma(odd[0], NEAR, odd[1] * FAR),
        e.fma(even[0], NEAR**2, even[1] * FAR**2),
        e.fma(odd[0], NEAR**3, e.fma(odd[1], FAR**3, m[5])),
    ]


def shares(weights: Buffer) -> NDArray[Any]:
    """Each tap's part in each frequency."""
    points = np.array([0, NEAR, -NEAR, FAR, -FAR])
    gaps = (points[:, None] - points + np.eye(len(points))).prod(axis=1)
    along = np.vstack([np.vander(points, 3, increasing=True) / gaps[:, None], [0, 0, 1]])
    return np.kron(along, along).astype(weights.array.dtype)


def transform_weights(e: Emitter, call: Int, /, grid: Grid, weights: View, shares: Int) -> None:
    """Here a sample is a frequency of the result, or a tap of the weights."""
    with (
        each_row(e, Context.load(e, call), grid) as (panel, frequency, position, row),
        e.loop(0, grid.row_bytes, e.vector_bytes) as column,
    ):
        total, first = e.vector(0), weights.at(0, panel, 0, position) + column
        for tap in range(TAPS):
            share = e.load_repeated(shares + frequency * TAPS * e.itemsize, tap * e.itemsize, 1)
            total = e.fma(e.load(first, tap * weights.sample), share, total)
        e.store(total, row, column)


# The convolution


@dataclass
class Rooms:
    """Memory for each thread to work in, which a program's convolutions share."""

    threads: int
    memory: NDArray[np.uint8] = field(default_factory=lambda: np.zeros(0, np.uint8))

    def of_size(self, size: int) -> tuple[NDArray[np.uint8], int]:
        if self.threads * size > len(self.memory):
            self.memory = aligned_zeros(self.threads * size, np.dtype(np.uint8))
        return self.memory, len(self.memory) // self.threads


class Tiling(NamedTuple):
    height: Any  # of the output
    width: Any
    flipped: Any  # 1 for a transposed window, whose patches are read and written backwards
    sources: Any  # for each patch of a sample, the offset of each pixel
    group: Any  # the most patches that are worked on together
    x_panels: Any
    x_row_bytes: Any
    patch_bytes: Any  # of one frequency of the input
    rows: Any
    segment: Any
    zeros: Any
    rooms: Any
    room_bytes: Any


def tiling(window: Window, x: Buffer, weights: Buffer, rooms: Rooms) -> Tiling:
    size, given = _output_size(window), window.slid if window.transposed else window.size
    before = [2 - pad if window.transposed else pad for pad in window.padding]
    down, across = (
        np.arange(0, size[axis], SIDE)[:, None] + np.arange(PATCH) - before[axis] for axis in (0, 1)
    )
    down, across = down[None, :, None, :], across[:, None, :, None]
    inside = (down >= 0) & (down < given[0]) & (across >= 0) & (across < given[1])
    sources = np.where(inside, (across * given[0] + down) * x.row_bytes, ABSENT)
    if window.transposed:
        sources = sources[..., ::-1, ::-1]
    # An odd number of cache lines keeps the patches out of each other's sets.
    patch_bytes = (math.ceil(x.panels * x.row_bytes / CACHE_LINE) | 1) * CACHE_LINE
    least, most = GROUP_PATCHES
    group = most if FREQUENCIES * most * patch_bytes <= GROUP_BYTES else least
    patches = np.arange(group)
    room = (group + 1) * (FREQUENCIES * patch_bytes + (FREQUENCIES + SIDE**2) * weights.row_bytes)
    return Tiling(
        *(*size, int(window.transposed), table(sources), group),
        *(x.panels, x.row_bytes, patch_bytes),
        table(patches * patch_bytes, patches * weights.row_bytes),
        table(0, 0, x.type.width),
        aligned_zeros(x.lanes, x.array.dtype),
        *rooms.of_size(-(-room // CACHE_LINE) * CACHE_LINE),
    )


def convolve(
    e: Emitter, call: Int, /, grid: Grid, x: View, weights: View, tiling: Tiling, tiles: Int
) -> None:
    """A job is one panel of a group of patches. The weights' samples are their frequencies."""
    context = Context.load(e, call)
    tall = (tiling.height + SIDE - 1) // SIDE
    each = tall * ((tiling.width + SIDE - 1) // SIDE)
    patches = context.count * each
    groups = (patches + tiling.group - 1) // tiling.group
    size = ((patches + groups - 1) // groups + 5) // 6 * 6
    # The room holds the input's frequencies, then the output's, then a strip of the output.
    inputs_apart, outputs_apart = ((size + 1) * n for n in (tiling.patch_bytes, grid.row_bytes))
    inputs = tiling.rooms + context.thread * tiling.room_bytes
    outputs = inputs + FREQUENCIES * inputs_apart
    strip = outputs + FREQUENCIES * outputs_apart
    between, when = e.words_on_stack(FREQUENCIES, e.vector_type), e.on_stack(context.when)

    def transform(
        along: Callable[[Emitter, Sequence[Real]], list[Real]],
        count: int,
        read: Callable[[Int, int], Real],
        destination: Callable[[int, Int], Int],
    ) -> None:
        """Down each of a patch's columns, and then across each of its rows."""
        with e.loop(0, PATCH) as across:
            for down, value in enumerate(along(e, [read(across, n) for n in range(PATCH)])):
                e.store(value, between, (down * PATCH + across) * e.vector_bytes)
        with e.loop(0, count) as row:
            values = [e.load(between, (row * PATCH + n) * e.vector_bytes) for n in range(PATCH)]
            for number, value in enumerate(along(e, values)):
                e.store(value, destination(number, row))

    def transform_inputs(first: Int, count: Int) -> None:
        with e.loop(0, tiling.x_panels) as panel, e.loop(0, count) as index:
            sample, patch = context.first + (first + index) // each, (first + index) % each
            sources = tiling.sources + patch * FREQUENCIES * WORD
            with e.loop(0, tiling.x_row_bytes, e.vector_bytes) as column:
                image = x.now(context.when, panel, sample) + column
                into = inputs + index * tiling.patch_bytes + panel * tiling.x_row_bytes + column

                def pixel(across: Int, down: int) -> Real:
                    offset = e.load_word(sources, across * PATCH + down)
                    return e.load((offset >= 0).select(image + offset, tiling.zeros))

                transform(
                    _input_frequencies,
                    PATCH,
                    pixel,
                    lambda across, down: into + (across * PATCH + down) * inputs_apart,
                )

    def finish(panel: Int, index: Int, count: Int, patch: Int) -> None:
        """Patches that lie one below another."""
        column_bytes = count * SIDE * grid.row_bytes
        is_flipped = tiling.flipped > 0
        corner = is_flipped.select((SIDE - 1) * (column_bytes + grid.row_bytes), 0)
        right, below = (is_flipped.select(0 - n, n) for n in (column_bytes, grid.row_bytes))
        with e.loop(0, count) as number, e.loop(0, grid.row_bytes, e.vector_bytes) as column:
            made = outputs + (index + number) * grid.row_bytes + column
            into = strip + number * SIDE * grid.row_bytes + corner + column
            transform(
                _outputs,
                SIDE,
                lambda across, down: e.load(made, (across * PATCH + down) * outputs_apart),
                lambda across, down: into + across * right + down * below,
            )
        sample, left, top = context.first + patch // each, patch % each // tall, patch % tall
        rows = (tiling.height - top * SIDE).at_most(count * SIDE)
        with e.loop(0, (tiling.width - left * SIDE).at_most(SIDE)) as across:
            where = panel, sample, (left * SIDE + across) * tiling.height + top * SIDE
            e.invoke(grid.epilogue, when, *where, rows, strip + across * column_bytes)

    start, stop = context.share_of((patches + size - 1) // size * grid.panels)
    with e.loop(start, stop) as job, e.when(context.goes_on(e)):
        first, panel = job // grid.panels * size, job % grid.panels
        count = (patches - first).at_most(size)
        with e.when(job.equals(start) | panel.equals(0)):
            transform_inputs(first, count)
        pace = (grid.row_bytes * 6 // count + 1).at_most(CACHE_LINE)
        with e.loop(0, FREQUENCIES) as frequency:
            a, b = inputs + frequency * inputs_apart, weights.at(0, panel, frequency)
            operands = a, e.itemsize, b, tiling.segment, 1, UNLIMITED
            into = outputs + frequency * outputs_apart
            e.invoke(tiles, into, 0, tiling.rows, count, *operands, b + weights.sample, 0, pace)
        done = e.variable(e.word(0))
        with e.repeat_while(lambda: done.value < count):
            patch = first + done.value
            stacked = (tall - patch % tall).at_most(count - done.value)
            finish(panel, done.value, stacked, patch)
            done.value += stacked
