"""Float32 products on a matrix unit that multiplies only bfloat16.

A number is exactly the sum of three bfloat16 pieces, each 8 bits below the last. Of the nine
products of two numbers' pieces, three are no larger than float32's rounding, and are left out. The
unit sums the other six in float32, in half the time that vectors take for one.
Mixed precision takes one piece of each number, or in a deep network two.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from deepity.backends.cpu import frequencies
from deepity.backends.cpu.chunks import Context, Grid, each_chunk
from deepity.backends.cpu.emitter import Emitter, Int, Real, Word
from deepity.backends.cpu.layout import View
from deepity.compiler.ir.node import Kind, Node, Op, Type
from deepity.compiler.ir.program import Program
from deepity.compiler.ir.tables import Blocks
from deepity.compiler.passes.rewriting import with_replaced
from deepity.compiler.plan.plan import Plan
from deepity.compiler.trace import structured as st

PIECES = 3
SIDE = 16  # of one of the unit's registers, in words that each hold two pieces
TERMS = 2 * SIDE  # that a step along a sum takes
# Terms and columns. Narrower products gain little, and lose where another thread shares the core.
LEAST_WIDTH, LEAST_ROUNDED_WIDTH = 192, 64
# That repay splitting the weights and reading them, by the number of pieces.
LEAST_ROWS = {1: 16, 2: 48, PIECES: 128}
# Each product of single pieces adds about 0.15% to a gradient's error, in quadrature.
MOST_SINGLE = 24


def steps_in(terms: int) -> int:
    return math.ceil(terms / TERMS)


def _split_type(count: int, blocks: Blocks, weights: Type) -> Type:
    steps = blocks.taps * steps_in(weights.positions // blocks.taps)
    return weights._replace(positions=steps * count * SIDE)


# For each step along each block of rows, a register's worth of rows for each piece.
split_weights = st.Structured("split_weights")
_weights = {
    count: replace(
        split_weights,
        name=f"weights_in_{count}",
        result_type=partial(_split_type, count),
        variant_of=split_weights,
    )
    for count in LEAST_ROWS
}
_products = {count: frequencies.with_choice(st.product, f"in_{count}") for count in LEAST_ROWS}
_outer = replace(st.outer, name="split_outer", variant_of=st.outer)
COUNTS: dict[Op, int] = {ops[count]: count for ops in (_weights, _products) for count in ops}
COUNTS[_outer] = PIECES


def suits(node: Node, is_rounded: bool) -> bool:
    if node.op not in (st.product, st.low_precision_product, st.outer):
        return False
    least, width = LEAST_ROUNDED_WIDTH if is_rounded else LEAST_WIDTH, node.args[0].type.width
    if node.op is st.outer:
        return node.taps == 1 and min(width, node.type.width) >= least
    terms = width * len(node.window.links.taps) / node.type.positions
    is_by_weights = node.type.kind == Kind.BATCH and not node.args[1].loop
    return is_by_weights and width >= TERMS and min(terms, node.type.width) >= least


def with_pieces(program: Program) -> Program:
    rounded = sum(x.op is st.low_precision_product for x in program.nodes)

    def replacement(node: Node, x: Node, y: Node) -> Node:
        if node.op is st.outer:
            return _outer(x, y, by=node.attr)
        count = PIECES if node.op is st.product else 1 if rounded <= MOST_SINGLE else 2
        return _products[count](x, y, _weights[count](y, by=Blocks(node.taps)), by=node.attr)

    def is_chosen(node: Node) -> bool:
        # Winograd's method is about as quick as three pieces, and under a stride of 1 quicker.
        return suits(node, node.op is st.low_precision_product) and not frequencies.suits(node)

    return with_replaced(program, is_chosen, replacement)


def chosen(plan: Plan, batch: int) -> tuple[frozenset[Node], frozenset[Node]]:
    """The anchors that a batch of this size takes in pieces, and the split weights that it is
    better without."""
    anchors = [
        x for k in plan.kernels if (x := k.anchor) and x.op in COUNTS and k.op is not split_weights
    ]
    found = frozenset(
        x for x in anchors if batch * len(x.window.links.taps) >= LEAST_ROWS[COUNTS[x.op]] * x.taps
    )
    made, used = ({w for x in each for w in x.args[2:]} for each in (anchors, found))
    return found, frozenset(made - used)


def in_pieces(
    e: Emitter, first: Real, second: Real, *, count: int, rounds: bool = False
) -> list[Real]:
    """For each piece, words that have the `first` numbers' and then the `second`'s.

    One operand `rounds` its pieces, or what is left out would always have the product's sign.
    """
    words = []
    for piece in range(1, count + 1):
        half = 2**15 * (
            (rounds or count < PIECES) and piece < PIECES
        )  # the third is exact, and keeps any NaN
        tops = [(e.bits(x) + half) & -(2**16) for x in (first, second)]
        words.append(e.from_bits(tops[0] >> 16 | tops[1]))
        first, second = first - e.from_bits(tops[0]), second - e.from_bits(tops[1])
    return words


def split_step(
    e: Emitter, read: Callable[[Int, Int], Real], into: Int, row_bytes: Word, count: int = PIECES
) -> None:
    """One step of a right operand's panel, whose vectors are `read(term, column)`."""
    with e.loop(0, SIDE) as row, e.loop(0, row_bytes, e.vector_bytes) as column:
        pair = read(row, column), read(row + SIDE, column)
        for piece, words in enumerate(in_pieces(e, *pair, count=count, rounds=True)):
            e.store(words, into, (piece * SIDE + row) * row_bytes + column)


def split(e: Emitter, call: Int, /, grid: Grid, weights: View, height: Int, *, count: int) -> None:
    """The weights' samples are their blocks, of this `height`. A chunk is one step along one."""
    steps = (height + TERMS - 1) // TERMS
    with each_chunk(e, Context.load(e, call), grid) as chunk:
        top = chunk.sample % steps * TERMS
        corner = weights.at(0, chunk.panel, chunk.sample // steps, top)

        def read(term: Int, column: Int) -> Real:
            return (top + term < height).select(e.load(corner, term * grid.row_bytes + column), 0)

        split_step(e, read, chunk.tile, grid.row_bytes, count)
