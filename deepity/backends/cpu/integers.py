"""Low-precision products in 16-bit integers, of which x86 multiplies two pairs in a lane at once.

Each operand is scaled so that what one sum reads of it has a length of at most 32,767, and then no
sum can overflow. Packed two to a word, both are float32 matrices of half the length to a product's
loops.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from deepity.backends.cpu.chunks import Context, Grid, each_chunk
from deepity.backends.cpu.emitter import I32, Emitter, Int, Real
from deepity.backends.cpu.layout import WIDEST_PANEL, Buffer, View
from deepity.backends.cpu.target import Target
from deepity.compiler.ir.node import Node
from deepity.compiler.ir.program import Program
from deepity.compiler.ir.tables import Blocks, Table
from deepity.compiler.passes.low_precision import LEAST_WIDTH
from deepity.compiler.passes.rewriting import with_replaced
from deepity.compiler.trace import structured as st
from deepity.compiler.trace.structured import Structured
from deepity.compiler.trace.tensor import Tensor

LONGEST = 32_000  # this leaves room for rounding a million terms
LEAST_WORK = 80  # multiplications for each number that has to be measured and packed
ROW_COST = 128  # in such numbers, for a row however short
TINY = 1e-33  # a length that is as good as zero, and still safe to divide by

# The Euclidean length of each row.
lengths = Structured("lengths", result_type=lambda _, x: x._replace(width=1))
# Each row times its factor, rounded, with neighbours sharing a word.
packed = Structured(
    "packed", result_type=lambda _, x, __: x._replace(width=math.ceil(x.width / 2)), linear_in=(0,)
)
integer_product = replace(st.product, name="integer_product", variant_of=st.product)


def has_integer_products(target: Target) -> bool:
    return target.has("avx512bw" if target.vector_bytes == 64 else "avx2")


def is_product(anchor: Node | None) -> bool:
    return anchor is not None and anchor.op is integer_product


def repays_packing(product: Node) -> bool:
    (_, rows, width), terms = product.args[0].type, len(product.window.links.taps)
    is_wide = min(width, product.type.width) >= LEAST_WIDTH
    return is_wide and terms * width * product.type.width >= LEAST_WORK * rows * (width + ROW_COST)


def with_integer_products(program: Program) -> Program:
    return with_replaced(program, lambda node: node.op is st.low_precision_product, _in_integers)


def _in_integers(node: Node, x: Node, weights: Node) -> Node:
    taps, outputs = node.taps, node.type.width
    length = lengths(x)
    if taps > 1:  # a sum reads several rows, which must then have one scale
        every_row = Table(np.arange(x.type.positions)[None])
        length = (math.sqrt(taps) * Tensor(st.max_pool(length, by=every_row))).node
    unit = Tensor(length) * (1 / LONGEST) + TINY / LONGEST
    own = Tensor(lengths(st.transpose(weights, by=Blocks()))) * (1 / LONGEST) + TINY / LONGEST
    for_each_tap = st.sum_pool((1 / own).node, by=Table(np.tile(np.arange(outputs), taps)[:, None]))
    columns = packed(st.transpose(weights, by=Blocks(taps)), for_each_tap)
    sums = integer_product(
        packed(x, (1 / unit).node), st.transpose(columns, by=Blocks(taps)), by=node.attr
    )
    if taps == 1:
        unit = Tensor(st.elements(unit.node, node.window.table.array))
    return (Tensor(sums) * Tensor(st.transpose(own.node, by=Blocks())) * unit).node


def vector_offsets(x: Buffer) -> NDArray[Any]:
    """Where each vector of a row lies. Any that a packed row has beyond those repeat the first."""
    columns = np.arange(0, x.type.width + 2 * WIDEST_PANEL, x.lanes)
    return np.where(columns < x.type.width, x.column_offsets(columns), 0).astype(np.int64)


def pack(
    e: Emitter, call: Int, /, grid: Grid, x: View, factors: View, width: Int, offsets: Int
) -> None:
    context, vectors = Context.load(e, call), grid.row_bytes // e.vector_bytes
    words, halves = ir.VectorType(I32, e.lanes), ir.VectorType(ir.IntType(16), 2 * e.lanes)
    rounder = 1.5 * 2**23  # adding this leaves a whole number in the lowest bits
    with each_chunk(e, context, grid) as chunk, e.loop(0, vectors) as index:
        pair = [2 * (chunk.panel * vectors + index) + n for n in (0, 1)]
        present = [e.vector(range(e.lanes)) < e.splat(width - n * e.lanes) for n in pair]
        corner, factor = (
            v.now(context.when, 0, chunk.sample, chunk.position) for v in (x, factors)
        )
        sources = [corner + e.load_word(offsets, n) for n in pair]
        with e.loop(0, chunk.positions) as position, e.loop(0, chunk.samples) as sample:
            scale = e.load_repeated(
                factor, sample * factors.sample + position * factors.position, 1
            )
            along = sample * x.sample + position * x.position
            low, high = (
                e.fma(lanes.select(e.load(source, along), 0), scale, rounder)
                for lanes, source in zip(present, sources, strict=True)
            )
            both = e.shuffle(low, high, range(2 * e.lanes))
            wide = e.builder.bitcast(both.ir, ir.VectorType(I32, 2 * e.lanes))
            pairs = e.builder.bitcast(e.builder.trunc(wide, halves), words)
            row = chunk.tile + (sample * chunk.positions + position) * grid.row_bytes
            e.store(e.from_bits(Int(e.builder, pairs)), row, index * e.vector_bytes)


def dot_pairs(e: Emitter, a: Real, b: Real, total: Real) -> Real:
    """`total`, plus the products of the pairs in `a` and `b`. All three hold integers' bits."""
    words, is_wide = ir.VectorType(I32, e.lanes), e.vector_bytes == 64
    if e.target.has("avx512vnni" if is_wide else "avxvnni"):
        name = f"x86.avx512.vpdpwssd.{8 * e.vector_bytes}"
        sums = e.intrinsic(name, words, *(e.bits(x).ir for x in (total, a, b)))
        return e.from_bits(Int(e.builder, sums))
    name = "x86.avx512.pmaddw.d.512" if is_wide else "x86.avx2.pmadd.wd"
    halves = (e.builder.bitcast(x.ir, ir.VectorType(ir.IntType(16), 2 * e.lanes)) for x in (a, b))
    return e.from_bits(e.bits(total) + Int(e.builder, e.intrinsic(name, words, *halves)))
