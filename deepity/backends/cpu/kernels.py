"""Bind each kernel of a plan to its routine and its buffers."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from deepity.backends.cpu import bfloat16, dots, elementwise, moves, products, reductions
from deepity.backends.cpu.chunks import MAX_CHUNK_ROWS, Grid
from deepity.backends.cpu.jit import Closure, Linker
from deepity.backends.cpu.layout import Buffer
from deepity.backends.cpu.threads import Cost
from deepity.backends.cpu.tiles import tiles
from deepity.program.fusion import Kernel
from deepity.program.node import Kind, Node
from deepity.program.plan import Plan
from deepity.program.primitives import TRANSCENDENTAL

WEIGHT_BLOCK_BYTES = 32 * 1024  # of a product's weights, summed in one pass
SLOW_OPS = TRANSCENDENTAL | {"divide", "sqrt", "hash"}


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
        x, y = self.buffer(anchor.args[0]), self.buffer(anchor.args[-1])
        framed = int(anchor.args[0].type.kind == Kind.FRAMES)
        how = anchor.op.partition("_")[0]
        match anchor.op:
            case "product" if anchor.args[1] in self.avoided:
                strides = kernel.type.width * y.view().position, y.view().panel
                segments = products.product_segments(x, anchor.attr, *strides)
                return closure(dots.dots, self._grid(kernel), x.view(), y.view(), segments)
            case "product":
                row_bytes = y.array.strides[-2]
                strides = x.type.width * row_bytes, x.columns * row_bytes
                segments = products.product_segments(x, anchor.attr, *strides)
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
            case "outer":
                grid = self._grid(kernel, anchor.attr.taps, x.columns)
                segments = products.outer_segments(x, y, anchor.attr)
                return closure(
                    products.outer, grid, x.view(), y.view(), segments, framed, self._tiles(kernel)
                )
            case "transpose":
                grid = self._grid(kernel, anchor.attr, x.columns)
                return closure(moves.transpose, grid, x.view(kernel.type.width))
            case "take":
                offsets, width = moves.take_offsets(anchor.attr, x), kernel.type.width
                grid = self._grid(kernel)
                return closure(moves.take, grid, x.view(), width, offsets, offsets.shape[1])
            case "pack":
                sources = bfloat16.pack_sources(anchor, x, self._result(kernel))
                return closure(bfloat16.pack, self._grid(kernel), x.view(), *sources)
            case "sum_rows":
                return closure(reductions.sum_rows, self._grid(kernel), x.view(), framed)
            case "sum_columns" | "max_columns":
                grid = self._grid(kernel)
                return closure(
                    reductions.reduce_columns, grid, x.view(), x.type.width, x.columns, how=how
                )
        table = anchor.attr.array.astype(np.int64)
        return closure(
            reductions.pool, self._grid(kernel), x.view(), y.view(), table, table.shape[1], how=how
        )

    def cost(self, kernel: Kernel) -> Cost:
        """A rough count of cycles, to decide what is worth a second thread."""
        result = self._result(kernel)
        vectors = kernel.type.positions * result.panels * result.vectors
        own = vectors * (1 + sum(10 if node.op in SLOW_OPS else 1 for node in kernel.nodes))
        anchor = kernel.anchor
        if anchor is None:
            return Cost(per_row=own) if kernel.type.kind else Cost(fixed=own)
        x = anchor.args[0].type
        if anchor.op == "product":
            work = vectors * anchor.attr.taps * x.width
            # Fetching the weights once takes about as long as six rows of arithmetic.
            return Cost(fixed=3 * work, per_row=own + work // 2)
        if anchor.op == "outer":
            work = vectors * anchor.args[1].type.positions // 2
        else:
            work = 2 * max(
                vectors, x.positions * math.ceil(x.width / result.columns) * result.vectors
            )
        if x.kind == Kind.SHARED:
            return Cost(fixed=own + work)
        if kernel.type.kind == Kind.ROWS:
            return Cost(per_row=own + work)
        return Cost(own, per_row_step=work) if x.kind == Kind.FRAMES else Cost(own, work)

    def _result(self, kernel: Kernel) -> Buffer:
        return self.buffers[next(iter(kernel.stores))]

    def _tiles(self, kernel: Kernel) -> Closure:
        x = kernel.reads[0]
        return self.linker.closure(
            tiles,
            vectors=self._result(kernel).vectors,
            heights=self._heights(kernel),
            terms=self._terms(kernel),
            packed=x.op == "pack",
            fetch_both=x.type.kind == Kind.FRAMES,
        )

    def _heights(self, kernel: Kernel) -> tuple[int, ...]:
        """Most products share a routine that suits any number of rows. A narrow gradient gets
        just the tiles that it needs: short ones wait on latency, so two take twice as long."""
        x, vectors = self.buffer(kernel.reads[0]), self._result(kernel).vectors
        tallest = self.linker.jit.target.tile_rows(vectors * self._terms(kernel))
        if kernel.type.kind == Kind.ROWS or (vectors > 1 and x.type.width >= tallest):
            return tallest, *(height for height in (4, 2, 1) if height < tallest)
        chunks = min(x.columns, x.type.width), x.type.width % x.columns
        needed = {min(chunks[0], tallest), *(rows % tallest for rows in chunks)}
        return tuple(sorted(needed - {0}, reverse=True))

    def _terms(self, kernel: Kernel) -> int:
        """Only in a product over the batch are the terms of a sum neighbours in memory."""
        is_narrow = self._result(kernel).vectors == 1
        return 2 if is_narrow and kernel.type.kind == Kind.ROWS else 1

    def _grid(self, kernel: Kernel, positions: int | None = None, chunk_rows: int = 64) -> Grid:
        """A shared result's rows are cut into `positions` groups; by default, one for each row."""
        result = self._result(kernel)
        if kernel.type.kind == Kind.ROWS or positions is None:
            positions = kernel.type.positions
        rows = kernel.type.positions // positions if kernel.type.kind == Kind.SHARED else 0
        row_bytes = result.array.strides[-2]
        grid = Grid(result.panels, positions, rows, chunk_rows, row_bytes, 0, result.view(rows))
        # A transpose writes whole blocks of rows, which must not run past the last.
        overruns = kernel.anchor and kernel.anchor.op == "transpose" and rows % result.lanes
        if not (kernel.nodes or overruns) and len(kernel.stores) == 1:
            return grid
        epilogue = self.linker.closure(
            elementwise.epilogue,
            row_bytes,
            tuple(self.buffer(x).view(rows) for x in kernel.operands),
            tuple(self.buffers[buffer].view(rows) for buffer in kernel.stores),
            formula=elementwise.formula_of(kernel),
        )
        return grid._replace(epilogue=epilogue)
