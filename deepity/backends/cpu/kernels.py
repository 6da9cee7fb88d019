"""Bind each kernel of a plan to its routine and its buffers."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from deepity.backends.cpu import (
    control,
    depthwise,
    dots,
    elementwise,
    frequencies,
    integers,
    lookups,
    matrix_unit,
    moves,
    pieces,
    products,
    reductions,
    sample_products,
    segments,
    split_products,
    winograd,
    winograd_gradients,
)
from deepity.backends.cpu.bands import Runs
from deepity.backends.cpu.chunks import MAX_CHUNK_ROWS, SCRATCH_BYTES, Frames, Grid
from deepity.backends.cpu.jit import Closure, Linker, Record
from deepity.backends.cpu.layout import NOWHERE, Buffer, Buffers
from deepity.backends.cpu.target import MAX_TILE_ROWS
from deepity.backends.cpu.tiles import few_rows, tiles
from deepity.compiler.ir.node import Kind, Node, Op
from deepity.compiler.ir.tables import Window
from deepity.compiler.plan.fusion import Kernel
from deepity.compiler.plan.plan import Plan
from deepity.compiler.trace import structured as st

CHUNK_ROWS, OUTER_ROWS = 128, 96
WEIGHTS_IN_CACHE = 2 / 3  # the share of the nearest cache that one pass of a product reads
JOINED_TERMS = 32
LEAST_TILES = 4  # that a product's weights serve, each time that they are fetched
_REDUCTIONS: dict[Op, str] = {
    **{st.sum_columns: "sum", st.max_columns: "max", integers.lengths: "length"},
    **{st.sum_pool: "sum", st.max_pool: "max", st.argmax_pool: "argmax", st.unpool: "unpool"},
}


class KernelBinder:
    """The `avoided` copies of weights are never made: their products read the original.
    The anchors `in_pieces` go to the matrix unit.
    `few_samples` is the size of the batch, or 0 if that is large enough for ordinary tiles."""

    def __init__(
        self,
        linker: Linker,
        plan: Plan,
        buffers: Buffers,
        avoided: frozenset[Node],
        in_pieces: frozenset[Node],
        threads: int,
        runs: Runs,
        few_samples: int,
    ) -> None:
        self.linker = linker
        self.plan, self.runs = plan, runs
        self.buffers, self.threads = buffers, threads
        self.avoided, self.in_pieces, self.few_samples = avoided, in_pieces, few_samples
        # Layers of one shape share their tables.
        self._parts, self._runs_of = cache(segments.parts_of), cache(segments.runs_of)
        self._tap_sets = cache(lambda window: len(np.unique(window.tap_sets)))
        self._rooms = winograd.Rooms(threads)

    def buffer(self, value: Node) -> Buffer:
        return self.buffers[self.plan.home(self.original(value))]

    def original(self, value: Node) -> Node:
        return value.args[0] if value in self.avoided else value

    def command(self, kernel: Kernel) -> Closure:
        closure, command = self.linker.closure, self._command(kernel)
        if not kernel.anchor_step:
            return command
        known = self.buffer(kernel.at_rest).view() if kernel.at_rest else NOWHERE
        resting = closure(moves.recall, self._grid(kernel), known)
        return closure(control.switch, kernel.anchor_step, resting, command)

    def _command(self, kernel: Kernel) -> Closure:
        closure, anchor = self.linker.closure, kernel.anchor
        if anchor is None:
            return closure(elementwise.only_epilogue, self._grid(kernel))
        x, y = self.buffer(kernel.inputs[0]), self.buffer(kernel.inputs[:2][-1])
        views = x.view(), y.view()
        frames = Frames(int(kernel.inputs[0].type.kind == Kind.FRAMES), *kernel.zero_frames)
        how, registers = _REDUCTIONS.get(anchor.op.base), self._registers(kernel)
        fields: tuple[object, ...]
        match kernel.op:
            case st.product if frequencies.is_used(anchor, self.avoided):
                return self._winograd(kernel, anchor.window, x, self.buffer(kernel.inputs[2]))
            case st.product if anchor in self.in_pieces:
                return self._split_product(kernel, anchor, x, self.buffer(kernel.inputs[2]))
            case pieces.split_weights:
                height = x.type.positions // anchor.taps
                grid = self._grid(kernel, anchor.taps * pieces.steps_in(height))
                return closure(
                    pieces.split, grid, x.view(height), height, count=pieces.COUNTS[anchor.op]
                )
            case st.product:
                return self._product(kernel, anchor.window, x, y)
            case frequencies.transformed_weights:
                return self._transformed(kernel, anchor.window, x, is_gradient=False)
            case frequencies.transformed_outer:
                return self._correlated(kernel, anchor.window, x, y, frames)
            case st.outer if frequencies.is_used(anchor, self.avoided):
                x = self.buffer(kernel.inputs[2])
                return self._transformed(kernel, anchor.window, x, is_gradient=True)
            case st.outer:
                return self._outer(kernel, anchor, x, y, frames)
            case st.sample_product | st.sample_outer:
                left = sample_products.left_operand(x, y, anchor.taps, kernel.op is st.sample_outer)
                grid = self._grid(kernel, chunk=self._tiled_chunk(kernel, self._heights(kernel)[0]))
                terms, tiles = y.type.positions // anchor.taps, self._tiles(kernel, y.row_bytes)
                return closure(sample_products.sample_product, grid, *views, left, terms, tiles)
            case st.depthwise:
                fields = self._grid(kernel), *views, anchor.window.table.array.astype(np.int64)
                return closure(depthwise.depthwise, *fields, anchor.taps, registers=registers)
            case st.depthwise_outer:
                grid, runs = self._grid(kernel, anchor.taps), self._runs(anchor.window, x, y)
                return closure(depthwise.depthwise_outer, grid, *views, runs, frames)
            case st.gather:
                return closure(lookups.gather, self._grid(kernel), *views, y.type.positions)
            case st.scatter_add:
                grid = self._grid(kernel)
                return closure(lookups.scatter_add, grid, *views, x.type.positions, frames)
            case st.transpose:
                grid = self._grid(kernel, anchor.taps, (1, x.columns))
                return closure(moves.transpose, grid, x.view(kernel.type.width))
            case st.take:
                grid, result = self._grid(kernel), self._result(kernel)
                return moves.take_command(self.linker, grid, anchor.table, x, result)
            case integers.packed:
                fields = self._grid(kernel), *views, x.type.width, integers.vector_offsets(x)
                return closure(integers.pack, *fields)
            case st.sum_batch:
                return closure(
                    reductions.sum_batch, self._grid(kernel), x.view(), frames, vectors=x.vectors
                )
            case st.sum_columns | st.max_columns | integers.lengths:
                fields = self._grid(kernel), x.view(), x.type.width, x.columns
                return closure(reductions.reduce_columns, *fields, how=how)
        table = anchor.table.array.astype(np.int64)
        if kernel.op is st.sum_pool and anchor.taps == 1:
            return closure(moves.take_rows, self._grid(kernel), x.view(), table, vectors=x.vectors)
        fields = self._grid(kernel), *views, table, table.shape[1]
        return closure(reductions.pool, *fields, how=how, registers=registers)

    def _product(self, kernel: Kernel, window: Window, x: Buffer, y: Buffer) -> Closure:
        closure, tile_rows = self.linker.closure, self._heights(kernel)[0]
        is_avoided = kernel.inputs[1] in self.avoided
        if is_avoided:
            strides = kernel.type.width * y.view().position, y.view().panel
        else:
            strides = x.type.width * y.row_bytes, x.columns * y.row_bytes
        # An input image has no padding, so a pixel's few channels run on into the next's.
        joined = max(1, JOINED_TERMS // x.columns) if x.columns < x.lanes else 1
        strips = segments.strips_of(x, x.columns)
        grid, parts = self._in_parts(kernel, window, tile_rows, strips, strides, joined)
        if is_avoided:
            fields = grid, x.view(), y.view(), parts, kernel.type.width
            return closure(
                dots.dots, *fields, at_once=min(kernel.type.width, dots.MOST_AT_ONCE, x.lanes)
            )
        segment_bytes = min(x.columns, x.type.width) * min(joined, window.kernel[0]) * y.row_bytes
        depth = max(1, int(WEIGHTS_IN_CACHE * self.linker.jit.target.first_cache) // segment_bytes)
        passes = depth, depth * segment_bytes, tile_rows, self._tiles(kernel, y.row_bytes)
        return closure(products.product, grid, x.view(), y.view(), parts, *passes)

    def _split_product(self, kernel: Kernel, anchor: Node, x: Buffer, y: Buffer) -> Closure:
        strips = segments.strips_of(x, pieces.SIDE, multiple=2)
        strip_bytes = pieces.COUNTS[anchor.op] * pieces.SIDE * y.row_bytes // 2
        strides = len(strips) * strip_bytes, strip_bytes
        grid, parts = self._in_parts(kernel, anchor.window, matrix_unit.BLOCK, strips, strides)
        fields = grid, x.view(), y.view(), parts, *self._matrix_unit(anchor, grid)
        return self.linker.closure(split_products.product, *fields, pieces=pieces.COUNTS[anchor.op])

    def _outer(self, kernel: Kernel, anchor: Node, x: Buffer, y: Buffer, frames: Frames) -> Closure:
        is_split = anchor in self.in_pieces
        taps, panels = self._outer_chunk(anchor.taps, x, y, is_split)
        grid = self._grid(kernel, anchor.taps, (taps, panels * x.columns), in_scratch=is_split)
        runs, columns = self._runs(anchor.window, x, y), np.arange(grid.chunk_positions)
        rows = segments.table(x.column_offsets(columns), columns * y.row_bytes)
        fields = grid, x.view(), y.view(), panels, runs, rows, frames
        if not is_split:
            return self.linker.closure(products.outer, *fields, self._tiles(kernel, runs.y_step))
        unit = split_products.right_steps(y.row_bytes), *self._matrix_unit(anchor, grid)
        return self.linker.closure(split_products.outer, *fields, *unit)

    def _matrix_unit(self, anchor: Node, grid: Grid) -> tuple[split_products.Room, Closure]:
        sizes = {"row_bytes": grid.row_bytes, "pieces": pieces.COUNTS[anchor.op]}
        multiply = self.linker.closure(matrix_unit.multiply, **sizes)
        return split_products.room_for(grid, self._rooms), multiply

    def _in_parts(
        self,
        kernel: Kernel,
        window: Window,
        tile_rows: int,
        strips: segments.Strips,
        strides: tuple[int, int],
        joined: int = 1,
    ) -> tuple[Grid, segments.Parts]:
        # Where few positions have the same taps, a tile's rows must come from many samples.
        samples = (
            LEAST_TILES * min(MAX_TILE_ROWS, tile_rows) * self._tap_sets(window) // window.outputs
        )
        # Neighbours have different taps under a transposed stride.
        rows = MAX_CHUNK_ROWS * (math.prod(window.stride) if window.transposed else 1)
        grid = self._grid(kernel, chunk=self._tiled_chunk(kernel, tile_rows, samples, rows))
        chunk = grid.chunk_samples, grid.chunk_positions
        sample_bytes = chunk[1] * grid.row_bytes if grid.epilogue else grid.result.sample
        x = self.buffer(kernel.inputs[0]).view()._replace(address=0)
        result = sample_bytes, grid.row_bytes
        return grid, self._parts(window, x, strips, strides, chunk, result, joined)

    def _winograd(self, kernel: Kernel, window: Window, x: Buffer, weights: Buffer) -> Closure:
        form = frequencies.form_of(window)
        return self.linker.closure(
            winograd.convolve,
            self._grid(kernel, in_scratch=True),
            x.view(),
            weights.view(x.type.width),
            winograd.tiling(form, x, weights, self._rooms),
            self._tiles(kernel, weights.row_bytes),
            **self._patch_sizes(form, x, weights),
        )

    def _correlated(
        self, kernel: Kernel, window: Window, x: Buffer, g: Buffer, frames: Frames
    ) -> Closure:
        form = frequencies.form_of(window)
        summing = winograd_gradients.summing(form, x, g, self._rooms)
        return self.linker.closure(
            winograd_gradients.correlate,
            *(self._result(kernel).view(x.type.width), x.view(), g.view(), summing, frames),
            self._tiles(kernel, summing.errors.patch_bytes),
            **self._patch_sizes(form, x, g),
        )

    def _patch_sizes(self, form: frequencies.Form, *buffers: Buffer) -> dict[str, int]:
        registers = min(self.linker.jit.target.registers_at_once(x.vectors) for x in buffers)
        return {"patch": form.patch, "side": form.side, "registers": registers}

    def _transformed(self, kernel: Kernel, window: Window, x: Buffer, is_gradient: bool) -> Closure:
        """Weights into frequencies, or their gradient out of them."""
        form = frequencies.form_of(window)
        shares = form.shares[form.is_needed]
        shares = np.array(shares.T if is_gradient else shares, x.form.dtype, order="C")
        grid = self._grid(kernel, len(shares))
        fields = grid, x.view(grid.positions), shares
        return self.linker.closure(winograd.transform_weights, *fields, taps=shares.shape[1])

    def _outer_chunk(self, taps: int, x: Buffer, y: Buffer, is_split: bool) -> tuple[int, int]:
        """Its taps and its panels of `x`: as many as have room, and leave every thread chunks."""
        if is_split:
            return 1, min(x.panels, MAX_CHUNK_ROWS // x.columns)
        room = SCRATCH_BYTES // 2 // (x.columns * y.row_bytes)
        fair = taps * x.panels * y.panels // (2 * self.threads)
        if taps > 1 or y.vectors == 1:
            return math.ceil(taps / math.ceil(taps / max(1, min(room, fair)))), 1
        return 1, max(1, min(room, fair, x.panels, OUTER_ROWS // x.columns))

    def _runs(self, window: Window, x: Buffer, y: Buffer) -> segments.Runs:
        return self._runs_of(window, *(each.view()._replace(address=0) for each in (x, y)))

    def _result(self, kernel: Kernel) -> Buffer:
        return self.buffers[next(iter(kernel.stores))]

    def _tiles(self, kernel: Kernel, b_step: int) -> Closure:
        x, vectors = kernel.reads[0], self._result(kernel).vectors
        is_dense = kernel.op is st.product and kernel.type.positions == 1
        are_few = 0 < self.few_samples <= self.linker.jit.target.tile_rows(vectors)
        if are_few and is_dense and not _is_integer(kernel):
            return self.linker.closure(few_rows, vectors=vectors, height=self.few_samples)
        return self.linker.closure(
            tiles,
            b_step,
            vectors=vectors,
            heights=self._heights(kernel),
            terms=self._terms(kernel),
            row_sums=self._row_sums(kernel),
            packed=_is_integer(kernel),
            fetch_both=kernel.op is st.outer and x.type[:2] != (Kind.BATCH, 1),
        )

    def _heights(self, kernel: Kernel) -> tuple[int, ...]:
        """Most products share a routine that suits any number of rows. A narrow gradient gets
        just the tiles that it needs: short ones wait on latency, so two take twice as long."""
        x, vectors = self.buffer(kernel.reads[0]), self._result(kernel).vectors
        tallest = self.linker.jit.target.tile_rows(self._row_sums(kernel))
        if kernel.type.kind == Kind.BATCH or (vectors > 1 and x.type.width >= tallest):
            return tallest, *(height for height in (5, 4, 2) if height < tallest)
        chunks = min(x.columns, x.type.width), x.type.width % x.columns
        needed = {min(chunks[0], tallest), *(rows % tallest for rows in chunks)}
        return tuple(sorted(needed - {0}, reverse=True))

    def _terms(self, kernel: Kernel) -> int:
        """Where loading two neighbouring terms at once pays."""
        op = kernel.anchor and kernel.anchor.op
        if op is st.sample_product:
            return 2 if self._fills_half(kernel) else 1
        return 2 if op is st.product and self._result(kernel).vectors == 1 else 1

    def _row_sums(self, kernel: Kernel) -> int:
        return 1 if self._fills_half(kernel) else self._result(kernel).vectors * self._terms(kernel)

    def _fills_half(self, kernel: Kernel) -> bool:
        return 2 * kernel.type.width <= self._result(kernel).lanes

    def _registers(self, kernel: Kernel) -> int:
        return self.linker.jit.target.registers_at_once(self._result(kernel).vectors)

    def _tiled_chunk(
        self, kernel: Kernel, tile_rows: int, least_samples: int = 1, rows: int = MAX_CHUNK_ROWS
    ) -> tuple[int, int]:
        """The samples and the positions of a chunk of about these `rows`, in whole tiles."""
        room, positions = SCRATCH_BYTES // self._result(kernel).row_bytes, kernel.type.positions
        samples = max(1, least_samples, min(rows, room) // positions)
        if samples >= tile_rows:
            samples -= samples % tile_rows
        most = min(room, rows * (1 + (samples > 1))) // samples
        if most < positions:
            most = most // tile_rows * tile_rows or most
        return samples, min(most, positions)

    def _grid(
        self,
        kernel: Kernel,
        blocks: int = 1,
        chunk: tuple[int, int] | None = None,
        in_scratch: bool = False,
    ) -> Grid:
        """A shared result's rows are cut into `blocks`. A `chunk` is its samples and positions."""
        result, positions = self._result(kernel), kernel.type.positions // blocks
        blocks *= kernel.type.kind == Kind.SHARED
        if run := self.runs.get(kernel):
            chunk = 1, run.rows
        elif chunk is None:
            chunk = 1 if blocks else max(1, CHUNK_ROWS // positions), min(positions, CHUNK_ROWS)
        block_rows = positions if blocks else 0
        # A transpose writes whole blocks of rows, which must not run past the last.
        overruns = kernel.op is st.transpose and positions % result.lanes
        is_scattered = blocks and chunk[0] > 1  # its blocks' rows lie apart in the result
        is_finished = not (kernel.nodes or overruns or is_scattered or _is_integer(kernel))
        is_finished &= len(kernel.stores) == 1 and not in_scratch
        chunks = 1 if run else math.ceil(positions / chunk[1])
        return Grid(
            *(result.panels, blocks, positions, *chunk, chunks, result.row_bytes),
            epilogue=0 if is_finished else self._epilogue(kernel, block_rows),
            is_one_run=int(chunk[1] == positions and elementwise.is_one_run(kernel)),
            result=result.view(block_rows),
        )

    def _epilogue(self, kernel: Kernel, block_rows: int) -> Closure:
        reads, writes = kernel.owned
        names = *self.plan.homes(kernel.operands), *reads, *kernel.stores, *writes
        return self.linker.closure(
            elementwise.epilogue,
            self._result(kernel).row_bytes,
            Record([self.buffers[x].view(block_rows) for x in names]),
            self.linker.closure(elementwise.find_addresses),
            formula=elementwise.expanded(elementwise.formula_of(kernel), kernel.type),
            registers=self._registers(kernel),
            is_hot=bool(kernel.anchor and (kernel.anchor.loop or kernel.op is st.outer)),
        )


def _is_integer(kernel: Kernel) -> bool:
    return kernel.anchor is not None and kernel.anchor.op is integers.integer_product
