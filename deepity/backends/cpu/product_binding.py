"""Bind a product to the routine that suits it, with the shapes of its tiles and chunks."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from deepity.backends.cpu import (
    dots,
    frequencies,
    integers,
    matrix_unit,
    pieces,
    products,
    sample_products,
    segments,
    split_products,
    winograd,
    winograd_gradients,
)
from deepity.backends.cpu.chunks import MAX_CHUNK_ROWS, SCRATCH_BYTES, Frames, Grid
from deepity.backends.cpu.jit import Closure
from deepity.backends.cpu.layout import Buffer
from deepity.backends.cpu.target import MAX_TILE_ROWS
from deepity.backends.cpu.tiles import few_rows, tiles
from deepity.compiler.ir.node import Kind, Node
from deepity.compiler.plan.fusion import Kernel
from deepity.compiler.trace import structured as st

if TYPE_CHECKING:
    from deepity.backends.cpu.kernels import KernelBinder

OPS = {
    *(st.product, st.outer, st.sample_product, st.sample_outer),
    *(pieces.split_weights, frequencies.transformed_weights, frequencies.transformed_outer),
}
OUTER_ROWS = 96
WEIGHTS_IN_CACHE = 2 / 3  # the share of the nearest cache that one pass of a product reads
JOINED_TERMS = 32
LEAST_TILES = 4  # that a product's weights serve, each time that they are fetched


class ProductBinder:
    """For one kernel whose op is among the `OPS`."""

    def __init__(self, binder: KernelBinder, kernel: Kernel, anchor: Node) -> None:
        self.binder, self.linker, self.kernel, self.anchor = binder, binder.linker, kernel, anchor
        self.result, self.grid = binder.result(kernel), partial(binder.grid, kernel)

    def command(self, x: Buffer, y: Buffer, frames: Frames) -> Closure:
        kernel, anchor, closure = self.kernel, self.anchor, self.linker.closure
        match kernel.op:
            case st.product if frequencies.is_used(anchor, self.binder.avoided):
                return self._winograd(x, self.binder.buffer(kernel.inputs[2]))
            case st.product if anchor in self.binder.in_pieces:
                return self._split_product(x, self.binder.buffer(kernel.inputs[2]))
            case pieces.split_weights:
                height = x.type.positions // anchor.taps
                grid = self.grid(anchor.taps * pieces.steps_in(height))
                return closure(
                    pieces.split, grid, x.view(height), height, count=pieces.COUNTS[anchor.op]
                )
            case st.product:
                return self._product(x, y)
            case frequencies.transformed_weights:
                return self._transformed(x, is_gradient=False)
            case frequencies.transformed_outer:
                return self._correlated(x, y, frames)
            case st.outer if frequencies.is_used(anchor, self.binder.avoided):
                x = self.binder.buffer(kernel.inputs[2])
                return self._transformed(x, is_gradient=True)
            case st.outer:
                return self._outer(x, y, frames)
            case _:
                left = sample_products.left_operand(x, y, anchor.taps, kernel.op is st.sample_outer)
                grid = self.grid(chunk=self._tiled_chunk(self._heights()[0]))
                terms, tiles = y.type.positions // anchor.taps, self._tiles(y.row_bytes)
                fields = grid, x.view(), y.view(), left, terms, tiles
                return closure(sample_products.sample_product, *fields)

    def _product(self, x: Buffer, y: Buffer) -> Closure:
        closure, tile_rows = self.linker.closure, self._heights()[0]
        is_avoided = self.kernel.inputs[1] in self.binder.avoided
        if is_avoided:
            strides = self.kernel.type.width * y.view().position, y.view().panel
        else:
            strides = x.type.width * y.row_bytes, x.columns * y.row_bytes
        # An input image has no padding, so a pixel's few channels run on into the next's.
        joined = max(1, JOINED_TERMS // x.columns) if x.columns < x.lanes else 1
        strips = segments.strips_of(x, x.columns)
        grid, parts = self._in_parts(tile_rows, strips, strides, joined)
        if is_avoided:
            fields = grid, x.view(), y.view(), parts, self.kernel.type.width
            return closure(
                dots.dots, *fields, at_once=min(self.kernel.type.width, dots.MOST_AT_ONCE, x.lanes)
            )
        segment_bytes = (
            min(x.columns, x.type.width) * min(joined, self.anchor.window.kernel[0]) * y.row_bytes
        )
        depth = max(1, int(WEIGHTS_IN_CACHE * self.linker.jit.target.first_cache) // segment_bytes)
        passes = depth, depth * segment_bytes, tile_rows, self._tiles(y.row_bytes)
        return closure(products.product, grid, x.view(), y.view(), parts, *passes)

    def _split_product(self, x: Buffer, y: Buffer) -> Closure:
        strips, count = segments.strips_of(x, pieces.SIDE, 2), pieces.COUNTS[self.anchor.op]
        strip_bytes = count * pieces.SIDE * y.row_bytes // 2
        strides = len(strips) * strip_bytes, strip_bytes
        grid, parts = self._in_parts(matrix_unit.BLOCK, strips, strides)
        fields = grid, x.view(), y.view(), parts, *self._matrix_unit(grid, y.row_bytes)
        return self.linker.closure(split_products.product, *fields, pieces=count)

    def _outer(self, x: Buffer, y: Buffer, frames: Frames) -> Closure:
        is_split = self.anchor in self.binder.in_pieces
        taps, panels = self._outer_chunk(x, y, is_split)
        grid = self.grid(self.anchor.taps, (taps, panels * x.columns), in_scratch=is_split)
        runs = self.binder.runs_of(self.anchor.window, x, y)
        columns = np.arange(grid.chunk_positions)
        rows = segments.table(x.column_offsets(columns), columns * y.row_bytes)
        fields = grid, x.view(), y.view(), panels, runs, rows, frames
        if not is_split:
            return self.linker.closure(products.outer, *fields, self._tiles(runs.y_step))
        unit = split_products.IN_ORDER, *self._matrix_unit(grid, split_products.PAIR_BYTES)
        return self.linker.closure(split_products.outer, *fields, *unit)

    def _matrix_unit(
        self, grid: Grid, b_row_bytes: int
    ) -> tuple[int, split_products.Room, Closure]:
        sizes = {"b_row_bytes": b_row_bytes, "pieces": pieces.COUNTS[self.anchor.op]}
        multiply = self.linker.closure(matrix_unit.multiply, grid.row_bytes, **sizes)
        return self.kernel.type.width, split_products.room_for(grid, self.binder.rooms), multiply

    def _in_parts(
        self, tile_rows: int, strips: segments.Strips, strides: tuple[int, int], joined: int = 1
    ) -> tuple[Grid, segments.Parts]:
        window, least_rows = self.anchor.window, LEAST_TILES * min(MAX_TILE_ROWS, tile_rows)
        # Where few positions have the same taps, a tile's rows must come from many samples.
        samples = least_rows * self.binder.tap_sets(window) // window.outputs
        # Neighbours have different taps under a transposed stride.
        rows = MAX_CHUNK_ROWS * (math.prod(window.stride) if window.transposed else 1)
        grid = self.grid(chunk=self._tiled_chunk(tile_rows, samples, rows))
        chunk = grid.chunk_samples, grid.chunk_positions
        sample_bytes = chunk[1] * grid.row_bytes if grid.epilogue else grid.result.sample
        x = self.binder.buffer(self.kernel.inputs[0]).view()._replace(address=0)
        result = sample_bytes, grid.row_bytes
        return grid, self.binder.parts(window, x, strips, strides, chunk, result, joined)

    def _winograd(self, x: Buffer, weights: Buffer) -> Closure:
        form = frequencies.form_of(self.anchor.window)
        return self.linker.closure(
            winograd.convolve,
            self.grid(in_scratch=True),
            x.view(),
            weights.view(x.type.width),
            winograd.tiling(form, x, weights, self.binder.rooms),
            self._tiles(weights.row_bytes),
            **self._patch_sizes(form, x, weights),
        )

    def _correlated(self, x: Buffer, g: Buffer, frames: Frames) -> Closure:
        form = frequencies.form_of(self.anchor.window)
        summing = winograd_gradients.summing(form, x, g, self.binder.rooms)
        return self.linker.closure(
            winograd_gradients.correlate,
            *(self.result.view(x.type.width), x.view(), g.view(), summing, frames),
            self._tiles(summing.errors.patch_bytes),
            **self._patch_sizes(form, x, g),
        )

    def _patch_sizes(self, form: frequencies.Form, *buffers: Buffer) -> dict[str, int]:
        registers = min(self.linker.jit.target.registers_at_once(x.vectors) for x in buffers)
        return {"patch": form.patch, "side": form.side, "registers": registers}

    def _transformed(self, x: Buffer, is_gradient: bool) -> Closure:
        """Weights into frequencies, or their gradient out of them."""
        form = frequencies.form_of(self.anchor.window)
        shares = form.shares[form.is_needed]
        shares = np.array(shares.T if is_gradient else shares, x.form.dtype, order="C")
        grid = self.grid(len(shares))
        fields = grid, x.view(grid.positions), shares
        return self.linker.closure(winograd.transform_weights, *fields, taps=shares.shape[1])

    def _outer_chunk(self, x: Buffer, y: Buffer, is_split: bool) -> tuple[int, int]:
        """Its taps and its panels of `x`: as many as have room, and leave every thread chunks."""
        if is_split:
            return 1, min(x.panels, MAX_CHUNK_ROWS // x.columns)
        taps, room = self.anchor.taps, SCRATCH_BYTES // 2 // (x.columns * y.row_bytes)
        fair = taps * x.panels * y.panels // (2 * self.binder.threads)
        if taps > 1 or y.vectors == 1:
            return math.ceil(taps / math.ceil(taps / max(1, min(room, fair)))), 1
        return 1, max(1, min(room, fair, x.panels, OUTER_ROWS // x.columns))

    def _tiles(self, b_step: int) -> Closure:
        x, vectors = self.kernel.reads[0], self.result.vectors
        is_dense = self.kernel.op is st.product and self.kernel.type.positions == 1
        are_few = 0 < self.binder.few_samples <= self.linker.jit.target.tile_rows(vectors)
        if are_few and is_dense and not integers.is_product(self.anchor):
            return self.linker.closure(few_rows, vectors=vectors, height=self.binder.few_samples)
        return self.linker.closure(
            tiles,
            b_step,
            vectors=vectors,
            heights=self._heights(),
            terms=self._terms(),
            row_sums=self._row_sums(),
            packed=integers.is_product(self.anchor),
            fetch_both=self.kernel.op is st.outer and x.type[:2] != (Kind.BATCH, 1),
        )

    def _heights(self) -> tuple[int, ...]:
        """Most products share a routine that suits any number of rows. A narrow gradient gets
        just the tiles that it needs: short ones wait on latency, so two take twice as long."""
        x, vectors = self.binder.buffer(self.kernel.reads[0]), self.result.vectors
        tallest = self.linker.jit.target.tile_rows(self._row_sums())
        if self.kernel.type.kind == Kind.BATCH or (vectors > 1 and x.type.width >= tallest):
            return tallest, *(height for height in (5, 4, 2) if height < tallest)
        chunks = min(x.columns, x.type.width), x.type.width % x.columns
        needed = {min(chunks[0], tallest), *(rows % tallest for rows in chunks)}
        return tuple(sorted(needed - {0}, reverse=True))

    def _terms(self) -> int:
        """Where loading two neighbouring terms at once pays."""
        op = self.anchor.op
        if op is st.sample_product:
            return 2 if self._fills_half() else 1
        return 2 if op is st.product and self.result.vectors == 1 else 1

    def _row_sums(self) -> int:
        return 1 if self._fills_half() else self.result.vectors * self._terms()

    def _fills_half(self) -> bool:
        return 2 * self.kernel.type.width <= self.result.lanes

    def _tiled_chunk(
        self, tile_rows: int, least_samples: int = 1, rows: int = MAX_CHUNK_ROWS
    ) -> tuple[int, int]:
        """The samples and the positions of a chunk of about these `rows`, in whole tiles."""
        room, positions = SCRATCH_BYTES // self.result.row_bytes, self.kernel.type.positions
        samples = max(1, least_samples, min(rows, room) // positions)
        if samples >= tile_rows:
            samples -= samples % tile_rows
        most = min(room, rows * (1 + (samples > 1))) // samples
        if most < positions:
            most = most // tile_rows * tile_rows or most
        return samples, min(most, positions)
