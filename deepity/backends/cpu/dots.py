"""Products with a matrix's transpose, taken as dot products with its own rows.

A few samples do not repay a second copy of the weights, if it crowds the cache or serves only once.
And a result of one or three columns, such as an image's gradient, would leave most lanes idle.
"""

from __future__ import annotations

import math

from deepity.backends.cpu.chunks import Context, Grid, each_chunk
from deepity.backends.cpu.emitter import Emitter, Int, Real
from deepity.backends.cpu.layout import View
from deepity.backends.cpu.pieces import split_weights
from deepity.backends.cpu.products import each_part
from deepity.backends.cpu.segments import ROW_BYTES, SEGMENT_BYTES, Parts
from deepity.backends.cpu.target import MAX_TILE_ROWS
from deepity.backends.cpu.tiles import neighbours_added
from deepity.compiler.ir.node import Node
from deepity.compiler.plan.fusion import Kernel
from deepity.compiler.plan.plan import Plan
from deepity.compiler.trace.structured import product, transpose

MOST_SAMPLES = 8
SUMS, MOST_AT_ONCE = 9, 4  # that fit in registers, and the rows of weights among them
LEAST_WEIGHTS = 2**18  # with fewer, both copies stay in the second-level cache
LEAST_LENGTH = 64  # of a dot product, which must repay adding up its lanes


def avoidable_transposes(plan: Plan, lanes: int, has_few_samples: bool) -> frozenset[Node]:
    """Those that their products are quicker without."""

    def is_narrow(x: Node) -> bool:
        has_terms = x.args[0].type.width >= lanes and x.type.positions >= LEAST_LENGTH
        return has_terms and x.type.width < min(lanes / 2, MOST_AT_ONCE)

    def is_dear(x: Node, products: list[Node], is_outdated: bool) -> bool:
        serves_once = (x.loop or is_outdated) and all(y.loop is x.loop for y in products)
        is_dense = all(y.window.slid == (1, 1) for y in products)
        return is_dense and bool(serves_once or math.prod(x.type[1:]) >= LEAST_WEIGHTS)

    makers = {
        x: kernel
        for kernel in plan.kernels
        if (x := kernel.anchor) and x.op is transpose and kernel.is_bare
        if is_narrow(x) or (has_few_samples and x.args[0].type.width >= LEAST_LENGTH)
    }
    readers, outdated = _readers(plan, makers) if makers else ({}, set())
    return frozenset(x for x in readers if is_narrow(x) or is_dear(x, readers[x], x in outdated))


def _readers(plan: Plan, makers: dict[Node, Kernel]) -> tuple[dict[Node, list[Node]], set[Node]]:
    """The products that read each transpose, if nothing else does and the original would serve
    them all. And the transposes whose originals the program goes on to change."""
    readers: dict[Node, list[Node]] = {}
    made_from: dict[Node, list[Node]] = {}
    outdated: set[Node] = set()
    for kernel in plan.kernels:
        anchor = kernel.anchor
        # Few samples, and narrow results, need no split weights either.
        for index, x in enumerate(() if kernel.op is split_weights else kernel.reads):
            if x not in readers:
                continue
            is_current = x not in outdated and kernel.first_step >= makers[x].first_step
            is_weights = anchor and anchor.op is product and index == 1 and anchor.taps == x.taps
            if anchor and is_weights and is_current:
                readers[x].append(anchor)
            else:
                del readers[x]
        outdated.update(x for buffer in kernel.stores for x in made_from.get(buffer, ()))
        if anchor in makers:
            readers[anchor] = []
            made_from.setdefault(plan.home(anchor.args[0]), []).append(anchor)
    return readers, outdated


def dots(
    e: Emitter,
    call: Int,
    /,
    grid: Grid,
    x: View,
    weights: View,
    parts: Parts,
    width: Int,
    *,
    at_once: int,
) -> None:
    """A few rows at a time meet `at_once` rows of the weights."""
    context, lane = Context.load(e, call), e.vector(range(e.lanes))
    columns, height = grid.row_bytes // e.itemsize, min(MAX_TILE_ROWS, SUMS // at_once)
    with (
        each_chunk(e, context, grid) as chunk,
        each_part(e, chunk, parts) as (segments, count, rows, row_count),
        e.loop(0, (width - chunk.panel * columns).at_most(columns), at_once) as column,
        e.loop(0, row_count, height) as top,
    ):
        listed = [rows + (top + row).at_most(row_count - 1) * ROW_BYTES for row in range(height)]
        corner = x.now(context.when, sample=chunk.sample)
        a = [corner + e.load_word(row) for row in listed]
        b = weights.at(position=chunk.panel * columns + column)
        sums = [[e.variable(e.vector(0)) for _ in range(at_once)] for _ in listed]
        with e.loop(segments, segments + count * SEGMENT_BYTES, SEGMENT_BYTES) as segment:
            a_start, b_start, length = (e.load_word(segment, field) for field in range(3))
            with e.loop(0, length, e.lanes) as k:
                present, along = lane < e.splat(length - k), k * e.itemsize
                own = [
                    present.select(e.load(b + b_start + along, index * weights.position), 0)
                    for index in range(at_once)
                ]
                for row, totals in zip(a, sums, strict=True):
                    value = present.select(e.load(row, a_start + along), 0)
                    for total, weight in zip(totals, own, strict=True):
                        total.value = e.fma(value, weight, total.value)
        folded = _folded(e, [total.value for totals in sums for total in totals])
        for number, row in enumerate(listed):
            vector, first = divmod(number * at_once, e.lanes)
            finished = e.shuffle(folded[vector], folded[vector + 1], range(first, first + at_once))
            e.store_unaligned(finished, chunk.tile, e.load_word(row, 1) + column * e.itemsize)


def _folded(e: Emitter, sums: list[Real]) -> list[Real]:
    """Each one's lanes added up, side by side in these vectors. A spare one follows."""
    sums = sums + [e.vector(0)] * (-len(sums) % e.lanes)
    for _ in range(e.lanes.bit_length() - 1):
        sums = [neighbours_added(e, *two) for two in zip(sums[::2], sums[1::2], strict=True)]
    return [*sums, sums[-1]]
