"""Bind each kernel of a plan to its routine and its buffers."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from deepity.backends.cpu import (
    bfloat16,
    depthwise,
    dots,
    elementwise,
    lookups,
    moves,
    products,
    reductions,
    sample_products,
)
from deepity.backends.cpu.chunks import MAX_CHUNK_ROWS, SCRATCH_BYTES, Grid
from deepity.backends.cpu.jit import Closure, Linker
from deepity.backends.cpu.layout import Buffer
from deepity.backends.cpu.threads import Cost
from deepity.backends.cpu.tiles import tiles
from deepity.compiler.ir.node import Kind, Node, Op
from deepity.compiler.plan.fusion import Kernel
from deepity.compiler.plan.plan import Plan
from deepity.compiler.trace import structured as st
from deepity.compiler.trace.elementwise import Elementwise

WEIGHT_BLOCK_BYTES = 32 * 1024  # of a product's weights, summed in one pass
_REDUCTIONS: dict[Op, str] = {
    **{st.sum_columns: "sum", st.max_columns: "max"},
    **{st.sum_pool: "sum", st.max_pool: "max", st.argmax_pool: "argmax", st.unpool: "unpool"},
}


class KernelBinder:
    """The `avoided` transposes are never made: their products read the original."""

    def __init__(
        self, linker: Linker, plan: Plan, buffers: Mapping[Node, Buffer], avoided: frozenset[Node]
    ) -> None:
        self.linker = linker
        self.plan = plan
        self.buffers = buffers
        self.avoided = avoided

    def buffer(self, value: Node) -> Buffer:
        return self.buffers[value.args[0] if value in self.avoided else self.plan.home(value)]

    def command(self, kernel: Kernel) -> Closure:
        closure, anchor = self.linker.closure, kernel.anchor
        if anchor is None:
            grid = self._grid(kernel, positions=1)
            return closure(elementwise.only_epilogue, grid)
        x, y = self.buffer(kernel.inputs[0]), self.buffer(kernel.inputs[-1])
        framed = int(kernel.inputs[0].type.kind == Kind.FRAMES)
        how = _REDUCTIONS.get(anchor.op.base)
        match kernel.op:
            case st.product if kernel.inputs[1] in self.avoided:
                strides = kernel.type.width * y.view().position, y.view().panel
                segments = products.product_segments(x, anchor.window, *strides)
                return closure(dots.dots, self._grid(kernel), x.view(), y.view(), segments)
            case st.product:
                row_bytes = y.array.strides[-2]
                strides = x.type.width * row_bytes, x.columns * row_bytes
                segments = products.product_segments(x, anchor.window, *strides)
                segment_bytes = min(x.columns, x.type.width) * row_bytes
                depth = max(1, WEIGHT_BLOCK_BYTES // segment_bytes)
                tile_rows = self._heights(kernel)[0]
                grid = self._grid(kernel, chunk_rows=MAX_CHUNK_ROWS // tile_rows * tile_rows)
                return closure(
                    products.product,
                    grid,
                    x.view(),
                    y.view(),
                    segments,
                    depth,
                    depth * segment_bytes,
                    tile_rows,
                    self._tiles(kernel),
                )
            case st.outer:
                grid = self._grid(kernel, anchor.taps, x.columns)
                segments = products.outer_segments(x, y, anchor.window)
                return closure(
                    products.outer, grid, x.view(), y.view(), segments, framed, self._tiles(kernel)
                )
            case st.sample_product | st.sample_outer:
                return self._sample_product(kernel, x, y, anchor.taps)
            case st.depthwise:
                grid, table = self._grid(kernel), anchor.window.table.array.astype(np.int64)
                return closure(depthwise.depthwise, grid, x.view(), y.view(), table, anchor.taps)
            case st.depthwise_outer:
                grid, segments = self._grid(kernel), products.outer_segments(x, y, anchor.window)
                return closure(
                    depthwise.depthwise_outer, grid, x.view(), y.view(), segments, framed
                )
            case st.gather:
                grid = self._grid(kernel)
                return closure(lookups.gather, grid, x.view(), y.view(), y.type.positions)
            case st.scatter_add:
                grid = self._grid(kernel, positions=1)
                return closure(
                    lookups.scatter_add, grid, x.view(), y.view(), x.type.positions, framed
                )
            case st.transpose:
                grid = self._grid(kernel, anchor.taps, x.columns)
                return closure(moves.transpose, grid, x.view(kernel.type.width))
            case st.take:
                offsets, width = moves.take_offsets(anchor.table, x), kernel.type.width
                grid = self._grid(kernel)
                return closure(moves.take, grid, x.view(), width, offsets, offsets.shape[1])
            case bfloat16.PACK:
                sources = bfloat16.pack_sources(anchor, x, self._result(kernel))
                return closure(bfloat16.pack, self._grid(kernel), x.view(), *sources)
            case st.sum_batch:
                return closure(reductions.sum_batch, self._grid(kernel), x.view(), framed)
            case st.sum_columns | st.max_columns:
                grid = self._grid(kernel)
                return closure(
                    reductions.reduce_columns, grid, x.view(), x.type.width, x.columns, how=how
                )
        table = anchor.table.array.astype(np.int64)
        return closure(
            reductions.pool, self._grid(kernel), x.view(), y.view(), table, table.shape[1], how=how
        )

    def cost(self, kernel: Kernel) -> Cost:
        """A rough count of cycles, to decide what is worth a second thread."""
        result = self._result(kernel)
        vectors = kernel.type.positions * result.panels * result.vectors
        own = vectors * (1 + sum(x.op.cost for x in kernel.nodes if isinstance(x.op, Elementwise)))
        anchor = kernel.anchor
        if anchor is None:
            return Cost(per_sample=own) if kernel.type.kind else Cost(fixed=own)
        x = kernel.inputs[0].type
        if kernel.op is st.product:
            work = vectors * anchor.taps * x.width
            # Fetching the weights once takes about as long as six rows of arithmetic.
            return Cost(fixed=3 * work, per_sample=own + work // 2)
        if kernel.op in (st.outer, st.depthwise_outer):
            work = vectors * kernel.inputs[1].type.positions // 2
        elif kernel.op in (st.sample_product, st.sample_outer):
            work = vectors * kernel.inputs[1].type.positions // anchor.taps // 2
        elif kernel.op is st.depthwise:
            work = vectors * anchor.taps
        else:
            work = 2 * max(
                vectors, x.positions * math.ceil(x.width / result.columns) * result.vectors
            )
        if x.kind == Kind.SHARED:
            return Cost(fixed=own + work)
        if kernel.type.kind == Kind.BATCH:
            return Cost(per_sample=own + work)
        return Cost(own, per_sample_step=work) if x.kind == Kind.FRAMES else Cost(own, work)

    def _sample_product(self, kernel: Kernel, a: Buffer, b: Buffer, heads: int) -> Closure:
        left = sample_products.left_operand(a, b, heads, kernel.op is st.sample_outer)
        row_bytes = self._result(kernel).array.strides[-2]
        samples = SCRATCH_BYTES // (left.block_rows * row_bytes)
        grid = self._grid(kernel, chunk_rows=samples)
        return self.linker.closure(
            sample_products.sample_product,
            grid._replace(epilogue=grid.epilogue or self._epilogue(kernel, 0)),
            a.view(),
            b.view(),
            left,
            kernel.type.positions // heads,
            b.type.positions // heads,
            self._tiles(kernel, samples * row_bytes, b.array.strides[2]),
        )

    def _result(self, kernel: Kernel) -> Buffer:
        return self.buffers[next(iter(kernel.stores))]

    def _tiles(self, kernel: Kernel, *strides: int) -> Closure:
        x = kernel.reads[0]
        return self.linker.closure(
            tiles,
            *strides,
            vectors=self._result(kernel).vectors,
            heights=self._heights(kernel),
            terms=self._terms(kernel),
            packed=bool(kernel.packed),
            fetch_both=x.type.kind == Kind.FRAMES,
        )

    def _heights(self, kernel: Kernel) -> tuple[int, ...]:
        """Most products share a routine that suits any number of rows. A narrow gradient gets
        just the tiles that it needs: short ones wait on latency, so two take twice as long."""
        x, vectors = self.buffer(kernel.reads[0]), self._result(kernel).vectors
        tallest = self.linker.jit.target.tile_rows(vectors * self._terms(kernel))
        if kernel.type.kind == Kind.BATCH or (vectors > 1 and x.type.width >= tallest):
            return tallest, *(height for height in (4, 2, 1) if height < tallest)
        chunks = min(x.columns, x.type.width), x.type.width % x.columns
        needed = {min(chunks[0], tallest), *(rows % tallest for rows in chunks)}
        return tuple(sorted(needed - {0}, reverse=True))

    def _terms(self, kernel: Kernel) -> int:
        """Only in a product with weights does loading two neighbouring terms at once pay."""
        is_narrow = self._result(kernel).vectors == 1
        return 2 if is_narrow and kernel.op is st.product else 1

    def _grid(self, kernel: Kernel, positions: int | None = None, chunk_rows: int = 64) -> Grid:
        """A shared result's rows are cut into `positions` groups; by default, one for each row."""
        result = self._result(kernel)
        if kernel.type.kind == Kind.BATCH or positions is None:
            positions = kernel.type.positions
        is_shared = kernel.type.kind == Kind.SHARED
        rows, row_bytes = is_shared * kernel.type.positions // positions, result.array.strides[-2]
        shape = result.panels, positions, int(is_shared), rows, chunk_rows, row_bytes
        grid = Grid(*shape, epilogue=0, result=result.view(rows))
        # A transpose writes whole blocks of rows, which must not run past the last.
        overruns = kernel.op is st.transpose and rows % result.lanes
        if not (kernel.nodes or overruns) and len(kernel.stores) == 1:
            return grid
        return grid._replace(epilogue=self._epilogue(kernel, rows))

    def _epilogue(self, kernel: Kernel, rows: int) -> Closure:
        return self.linker.closure(
            elementwise.epilogue,
            self._result(kernel).array.strides[-2],
            tuple(self.buffer(x).view(rows) for x in kernel.operands),
            tuple(self.buffers[buffer].view(rows) for buffer in kernel.stores),
            formula=elementwise.formula_of(kernel),
        )
