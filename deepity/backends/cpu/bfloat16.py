"""Low-precision products in bfloat16, for processors that multiply two pairs in one instruction.

Both operands are packed along the summed axis, two numbers to a word. They are then float32
matrices of half the length to the product's loops. Of each 32 numbers, the first 16 take the
words' low halves.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from deepity.backends.cpu.chunks import Context, Grid, each_chunk
from deepity.backends.cpu.emitter import Emitter, Int, Real
from deepity.backends.cpu.layout import Buffer, View
from deepity.compiler.ir.node import Kind, Node, Op, Type
from deepity.compiler.ir.tables import Blocks
from deepity.compiler.plan.fusion import Kernel
from deepity.compiler.plan.plan import Plan
from deepity.compiler.trace.structured import low_precision_product

GROUP = 16  # words
_HIGH_HALF, _ROUNDING = -(1 << 16), 1 << 15


def _packed_type(blocks: Blocks | None, x: Type) -> Type:
    """Weights, in their blocks, are packed down their rows; samples, along them."""
    if blocks is None:
        return x._replace(width=_words(x.width))
    return x._replace(positions=blocks.taps * _words(x.positions // blocks.taps))


def _words(numbers: int) -> int:
    return GROUP * math.ceil(numbers / (2 * GROUP))


PACK = Op("pack", result_type=_packed_type)


def pack_operands(plan: Plan) -> None:
    """Pack each low-precision product's input at each step, and its weights beforehand."""
    for before, block in pairwise(plan.blocks):
        kernels = []
        for kernel in block.kernels:
            if kernel.anchor and kernel.anchor.op is low_precision_product:
                x = Node(PACK, kernel.inputs[:1])
                weights = Node(PACK, kernel.inputs[1:], Blocks(kernel.anchor.taps))
                kernels.append(replace(kernel, type=x.type, anchor=x, nodes=[], stores={x: x}))
                before.kernels.append(Kernel(weights.type, weights, stores={weights: weights}))
                kernel.packed = x, weights
                plan.temporaries.add(x)
            kernels.append(kernel)
        block.kernels[:] = kernels


def pack_sources(node: Node, x: Buffer, packed: Buffer) -> tuple[NDArray[Any], NDArray[Any]]:
    """For each position, and for each vector of a row: where each half's numbers are, in bytes,
    and how many of its lanes hold any. A half takes the sum of the offsets and the lesser count."""
    lanes, view = x.lanes, x.view()
    halves = np.arange(2)

    def paired(words: NDArray[Any]) -> NDArray[Any]:
        lows = words // GROUP * 2 * GROUP + words % GROUP
        return np.stack([lows, lows + GROUP], -1)

    columns = np.arange(0, packed.panels * packed.columns, lanes)
    if node.type.kind == Kind.SHARED:
        length = x.type.positions // node.taps
        tap, word = np.divmod(np.arange(node.type.positions), node.type.positions // node.taps)
        rows, present = tap[:, None] * length + paired(word), paired(word) < length
        columns = columns[:, None] + 0 * halves
    else:
        rows = np.arange(node.type.positions)[:, None] + 0 * halves
        present, columns = rows >= 0, paired(columns)
    offsets = columns // x.columns * view.panel + columns % x.columns * x.array.itemsize
    by_position = rows * view.position * present, lanes * present
    by_vector = offsets * (columns < x.type.width), x.type.width - columns
    return np.stack(by_position, -1).astype(np.int64), np.stack(by_vector, -1).astype(np.int64)


def pack(e: Emitter, call: Int, /, grid: Grid, x: View, by_position: Int, by_vector: Int) -> None:
    context = Context.load(e, call)
    vectors = grid.row_bytes // e.vector_bytes
    with each_chunk(e, context, grid) as chunk, e.loop(0, vectors) as vector:
        sources = []
        for half in (0, 2):
            first = (
                (by_position, 4 * chunk.position),
                (by_vector, 4 * (chunk.panel * vectors + vector)),
            )
            offsets, counts = (
                [e.load_word(t, i + half + field) for t, i in first] for field in (0, 1)
            )
            present = e.vector(range(e.lanes)) < e.splat(counts[0].at_most(counts[1]))
            sources.append((x.at(context.step, row=chunk.row) + offsets[0] + offsets[1], present))
        with e.loop(0, chunk.rows) as row:
            low, high = (
                e.bits(present.select(e.load(address, row * x.row), 0)) + _ROUNDING
                for address, present in sources
            )
            destination = row * grid.row_bytes + vector * e.vector_bytes
            e.store((low >> 16) | (high & _HIGH_HALF), chunk.tile, destination)


def dot_pairs(e: Emitter, a: Real, b: Real, total: Real) -> Real:
    """`total`, plus the products of the pairs packed in `a` and `b`."""
    if e.target.bfloat16 == "emulated":
        highs = [e.from_bits(e.bits(x) & _HIGH_HALF) for x in (a, b)]
        lows = [e.from_bits(e.bits(x) << 16) for x in (a, b)]
        return e.fma(lows[0], lows[1], e.fma(highs[0], highs[1], total))
    pairs = (e.builder.bitcast(x.ir, ir.VectorType(_Bfloat(), 2 * e.lanes)) for x in (a, b))
    return Real(
        e.builder, e.intrinsic("x86.avx512bf16.dpbf16ps.512", e.vector_type, total.ir, *pairs)
    )


class _Bfloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bfloat)

    def __hash__(self) -> int:
        return hash(_Bfloat)
