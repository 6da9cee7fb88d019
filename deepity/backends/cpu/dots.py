"""Products with a matrix's transpose, taken as dot products with its own rows.

For a few samples and large weights, a second copy of the weights only crowds the cache.
"""

from __future__ import annotations

import math

from deepity.backends.cpu.chunks import Context, Grid, each_chunk
from deepity.backends.cpu.emitter import Emitter, Int
from deepity.backends.cpu.layout import View
from deepity.backends.cpu.products import each_part
from deepity.backends.cpu.segments import ROW_BYTES, SEGMENT_BYTES, Parts
from deepity.backends.cpu.tiles import neighbours_added
from deepity.compiler.ir.node import Node, Variable
from deepity.compiler.plan.plan import Plan
from deepity.compiler.trace.structured import product, transpose

MOST_SAMPLES = 8
LEAST_WEIGHTS = 2**18  # with fewer, both copies stay in the second-level cache
LEAST_LENGTH = 64  # of a dot product, which must repay adding up its lanes


def avoidable_transposes(plan: Plan) -> frozenset[Node]:
    """Those of large variables that only dense products read, and before the variable changes."""
    sources: dict[Node, Node] = {}
    written: set[Node] = set()
    for kernel in plan.kernels:
        window = kernel.anchor.window if kernel.anchor and kernel.op is product else None
        taps = window.taps if window and window.slid == (1, 1) else None
        for index, x in enumerate(kernel.reads):
            if x in sources and (index != 1 or x.taps != taps or sources[x] in written):
                del sources[x]
        written.update(kernel.stores)
        if kernel.anchor and kernel.op is transpose and kernel.is_bare:
            (source,) = kernel.inputs
            is_large = math.prod(source.type[1:]) >= LEAST_WEIGHTS
            if isinstance(source, Variable) and is_large and source.type.width >= LEAST_LENGTH:
                sources[kernel.anchor] = source
    return frozenset(sources)


def dots(e: Emitter, call: Int, /, grid: Grid, x: View, weights: View, parts: Parts) -> None:
    """Two samples at a time meet half a vector's worth of the weights' rows."""
    context, half, lane = Context.load(e, call), e.lanes // 2, e.vector(range(e.lanes))
    columns = grid.row_bytes // e.itemsize
    with (
        each_chunk(e, context, grid) as chunk,
        each_part(e, chunk, parts) as (segments, count, rows, row_count),
        e.loop(0, columns, half) as column,
        e.loop(0, row_count, 2) as top,
    ):
        pair = [rows + row * ROW_BYTES for row in (top, (top + 1).at_most(row_count - 1))]
        a = [x.now(context.when, sample=chunk.sample) + e.load_word(row) for row in pair]
        b = weights.at(position=chunk.panel * columns + column)
        sums = [[e.variable(e.vector(0)) for _ in range(half)] for _ in pair]
        with e.loop(segments, segments + count * SEGMENT_BYTES, SEGMENT_BYTES) as segment:
            a_start, b_start, length = (e.load_word(segment, field) for field in range(3))
            with e.loop(0, length, e.lanes) as k:
                present, along = lane < e.splat(length - k), k * e.itemsize
                inputs = [present.select(e.load(row + a_start + along), 0) for row in a]
                for index in range(half):
                    weight = e.load(b + b_start + along, index * weights.position)
                    for totals, value in zip(sums, inputs, strict=True):
                        total = totals[index]
                        total.value = e.fma(value, present.select(weight, 0), total.value)
        folded = [total.value for totals in sums for total in totals]
        while len(folded) > 1:
            twos = zip(folded[::2], folded[1::2], strict=True)
            folded = [neighbours_added(e, *two) for two in twos]
        for row, first in zip(pair, (0, half), strict=True):
            finished = e.shuffle(folded[0], folded[0], range(first, first + half))
            e.store(finished, chunk.tile, e.load_word(row, 1) + column * e.itemsize)
