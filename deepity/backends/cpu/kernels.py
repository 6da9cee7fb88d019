"""Bind each kernel of a plan to its routine and its buffers."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from deepity.backends.cpu import (
    control,
    depthwise,
    elementwise,
    integers,
    lookups,
    moves,
    product_binding,
    reductions,
    segments,
    winograd,
)
from deepity.backends.cpu.bands import Runs
from deepity.backends.cpu.chunks import Frames, Grid
from deepity.backends.cpu.jit import Closure, Linker, Record
from deepity.backends.cpu.layout import NOWHERE, Buffer, Buffers
from deepity.compiler.ir.node import Kind, Node, Op
from deepity.compiler.ir.tables import Window
from deepity.compiler.plan.fusion import Kernel
from deepity.compiler.plan.plan import Plan
from deepity.compiler.trace import structured as st

CHUNK_ROWS = 128
_REDUCTIONS: dict[Op, str] = {
    **{st.sum_columns: "sum", st.max_columns: "max", integers.lengths: "length"},
    **{st.sum_pool: "sum", st.max_pool: "max", st.argmax_pool: "argmax", st.unpool: "unpool"},
}


class KernelBinder:
    """The `avoided` copies of weights are never made: their products read the original.
    The anchors `in_pieces` go to the matrix unit. `few_samples` is the size of the batch, or 0 if
    that is large enough for ordinary tiles."""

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
        self.parts, self._runs_of = cache(segments.parts_of), cache(segments.runs_of)
        self.tap_sets = cache(lambda window: len(np.unique(window.tap_sets)))
        self.rooms = winograd.Rooms(threads)

    def buffer(self, value: Node) -> Buffer:
        return self.buffers[self.plan.home(self.original(value))]

    def original(self, value: Node) -> Node:
        return value.args[0] if value in self.avoided else value

    def command(self, kernel: Kernel) -> Closure:
        closure, command = self.linker.closure, self._command(kernel)
        if not kernel.anchor_step:
            return command
        known = self.buffer(kernel.at_rest).view() if kernel.at_rest else NOWHERE
        resting = closure(moves.recall, self.grid(kernel), known)
        return closure(control.switch, kernel.anchor_step, resting, command)

    def _command(self, kernel: Kernel) -> Closure:
        closure, anchor = self.linker.closure, kernel.anchor
        if anchor is None:
            return closure(elementwise.only_epilogue, self.grid(kernel))
        x, y = self.buffer(kernel.inputs[0]), self.buffer(kernel.inputs[:2][-1])
        views = x.view(), y.view()
        frames = Frames(int(kernel.inputs[0].type.kind == Kind.FRAMES), *kernel.zero_frames)
        if kernel.op in product_binding.OPS:
            return product_binding.ProductBinder(self, kernel, anchor).command(x, y, frames)
        how, registers = _REDUCTIONS.get(anchor.op.base), self._registers(kernel)
        fields: tuple[object, ...]
        match kernel.op:
            case st.depthwise:
                fields = self.grid(kernel), *views, anchor.window.table.array.astype(np.int64)
                return closure(depthwise.depthwise, *fields, anchor.taps, registers=registers)
            case st.depthwise_outer:
                grid, runs = self.grid(kernel, anchor.taps), self.runs_of(anchor.window, x, y)
                return closure(depthwise.depthwise_outer, grid, *views, runs, frames)
            case st.gather:
                return closure(lookups.gather, self.grid(kernel), *views, y.type.positions)
            case st.scatter_add:
                grid = self.grid(kernel)
                return closure(lookups.scatter_add, grid, *views, x.type.positions, frames)
            case st.transpose:
                grid = self.grid(kernel, anchor.taps, (1, x.columns))
                return closure(moves.transpose, grid, x.view(kernel.type.width))
            case st.take:
                grid, result = self.grid(kernel), self.result(kernel)
                return moves.take_command(self.linker, grid, anchor.table, x, result)
            case integers.packed:
                fields = self.grid(kernel), *views, x.type.width, integers.vector_offsets(x)
                return closure(integers.pack, *fields)
            case st.sum_batch:
                return closure(
                    reductions.sum_batch, self.grid(kernel), x.view(), frames, vectors=x.vectors
                )
            case st.sum_columns | st.max_columns | integers.lengths:
                fields = self.grid(kernel), x.view(), x.type.width, x.columns
                return closure(reductions.reduce_columns, *fields, how=how)
        table = anchor.table.array.astype(np.int64)
        if kernel.op is st.sum_pool and anchor.taps == 1:
            return closure(moves.take_rows, self.grid(kernel), x.view(), table, vectors=x.vectors)
        fields = self.grid(kernel), *views, table, table.shape[1]
        return closure(reductions.pool, *fields, how=how, registers=registers)

    def runs_of(self, window: Window, x: Buffer, y: Buffer) -> segments.Runs:
        return self._runs_of(window, *(each.view()._replace(address=0) for each in (x, y)))

    def result(self, kernel: Kernel) -> Buffer:
        return self.buffers[next(iter(kernel.stores))]

    def _registers(self, kernel: Kernel) -> int:
        return self.linker.jit.target.registers_at_once(self.result(kernel).vectors)

    def grid(
        self,
        kernel: Kernel,
        blocks: int = 1,
        chunk: tuple[int, int] | None = None,
        in_scratch: bool = False,
    ) -> Grid:
        """A shared result's rows are cut into `blocks`. A `chunk` is its samples and positions."""
        result, positions = self.result(kernel), kernel.type.positions // blocks
        blocks *= kernel.type.kind == Kind.SHARED
        if run := self.runs.get(kernel):
            chunk = 1, run.rows
        elif chunk is None:
            chunk = 1 if blocks else max(1, CHUNK_ROWS // positions), min(positions, CHUNK_ROWS)
        block_rows = positions if blocks else 0
        # A transpose writes whole blocks of rows, which must not run past the last.
        overruns = kernel.op is st.transpose and positions % result.lanes
        is_scattered = blocks and chunk[0] > 1  # its blocks' rows lie apart in the result
        is_finished = not (
            kernel.nodes or overruns or is_scattered or integers.is_product(kernel.anchor)
        )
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
            self.result(kernel).row_bytes,
            Record([self.buffers[x].view(block_rows) for x in names]),
            self.linker.closure(elementwise.find_addresses),
            formula=elementwise.expanded(elementwise.formula_of(kernel), kernel.type),
            registers=self._registers(kernel),
            is_hot=bool(kernel.anchor and (kernel.anchor.loop or kernel.op is st.outer)),
        )
