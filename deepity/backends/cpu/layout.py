"""How values lie in memory: as (frames, panels, positions, samples, the panel's columns).

A panel is a strip of columns as wide as a tile of accumulators. Weights are therefore always
packed for products, and a convolution is a sum of dense products over neighbouring positions.
Columns past the width hold rubbish, which no kernel lets into a result.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deepity.backends.cpu.target import Target
from deepity.backends.sizes import Sizes
from deepity.compiler.ir.node import Kind, Node, Type
from deepity.compiler.plan.plan import Plan
from deepity.compiler.trace.structured import outer, product, take

CACHE_LINE = 64
WIDEST_PANEL = 80  # elements
ONE = Sizes(1, 1)


class View(NamedTuple):
    """A buffer's address and its strides in bytes. A stride of zero repeats the values."""

    address: Any
    frame: Any
    panel: Any
    position: Any
    row: Any

    def at(self, frame: Any = 0, panel: Any = 0, position: Any = 0, row: Any = 0) -> Any:
        offset = frame * self.frame + panel * self.panel + position * self.position
        return self.address + offset + row * self.row


def aligned_zeros(count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    raw = np.zeros(count + CACHE_LINE // dtype.itemsize, dtype)
    skip = -raw.ctypes.data % CACHE_LINE // dtype.itemsize
    return raw[skip : skip + count]


def storage_shape(
    type: Type, target: Target, dtype: np.dtype[Any], sizes: Sizes, padded: bool = True
) -> tuple[int, int, int, int, int]:
    lanes = target.vector_bytes // dtype.itemsize
    columns = lanes * target.panel_vectors(math.ceil(type.width / lanes)) if padded else type.width
    frames = sizes.steps if type.kind == Kind.FRAMES else 1
    # An odd number of samples keeps neighbouring positions out of the same cache sets.
    samples = 1 if type.kind == Kind.SHARED else sizes.batch | (type.positions > 1)
    return frames, math.ceil(type.width / columns), type.positions, samples, columns


def unpadded(plan: Plan, lanes: int) -> set[Node]:
    """Narrow values that no kernel loads or stores as vectors, such as an input image.

    Padding its one or three channels would multiply the memory that a convolution reads.
    """
    chosen = {
        kernel.anchor
        for kernel in plan.kernels
        if kernel.anchor and kernel.op is take and kernel.type.kind == Kind.BATCH
        if kernel.is_bare and kernel.type.width < lanes
    }
    for kernel in plan.kernels:
        by_number = kernel.op in (product, outer, take)
        chosen.difference_update(kernel.reads[by_number:])
        chosen.difference_update(x for x in kernel.stores if x is not kernel.anchor)
    return chosen


class Buffer:
    def __init__(
        self,
        type: Type,
        target: Target,
        dtype: np.dtype[Any],
        sizes: Sizes = ONE,
        padded: bool = True,
    ) -> None:
        self.type = type
        self.lanes = lanes = target.vector_bytes // dtype.itemsize
        shape = storage_shape(type, target, dtype, sizes, padded)
        _, self.panels, _, _, self.columns = shape
        self.vectors = math.ceil(self.columns / lanes)
        # A transpose reads whole blocks, so up to a panel's width of rows past the last.
        slack = (
            WIDEST_PANEL * self.columns
            if type.kind == Kind.SHARED and type.positions > 1
            else lanes
        )
        size = math.prod(shape)
        self.array = aligned_zeros(size + slack, dtype)[:size].reshape(shape)
        self.address: int = self.array.ctypes.data

    def view(self, rows_per_position: int | None = None) -> View:
        """Strides for a kernel over the batch; or, for a kernel over a shared matrix, strides
        that treat each group of `rows_per_position` rows as one position."""
        frame, panel, position, row, _ = self.array.strides
        kind, positions, width = self.type
        frame *= kind == Kind.FRAMES
        panel *= width > 1
        position *= positions > 1
        if kind == Kind.SHARED:
            row = position if rows_per_position else 0
            position *= rows_per_position or 1
        return View(self.address, frame, panel, position, row)


class Plain:
    """A buffer as a plain array: a (positions, width) matrix, (batch, n) samples or
    (steps, batch, n) frames."""

    def __init__(self, buffer: Buffer, sizes: Sizes = ONE) -> None:
        kind, positions, width = buffer.type
        leading, self.shape = sizes.leading(buffer.type), sizes.plain(buffer.type)
        self.dtype = buffer.array.dtype
        frames, samples = (1, 1, *leading)[-2:]
        ours = buffer.array[:frames, :, :, :samples].transpose(0, 3, 2, 1, 4)
        self._matrices = frames, samples, positions, width
        full, left = divmod(width, buffer.columns)
        self._full_panels, self._last_panel = ours[..., :full, :], ours[..., -1, :left]
        self._full_width = width - left
        # Where one view has every element, NumPy needs one call.
        is_one_piece = buffer.panels == 1 and (positions == 1 or kind == Kind.SHARED)
        self._view = ours[..., 0, :width].reshape(self.shape) if is_one_piece else None

    def write(self, values: NDArray[Any]) -> None:
        if values.shape != self.shape:
            raise ValueError(f"Expected an array of shape {self.shape}, not {values.shape}.")
        if self._view is None:
            self._full_panels[...], self._last_panel[...] = self._parts(values)
        else:
            self._view[...] = values

    def read(self) -> NDArray[Any]:
        if self._view is not None:
            return self._view.copy()
        values = np.empty(self.shape, self.dtype)
        full, last = self._parts(values)
        full[...], last[...] = self._full_panels, self._last_panel
        return values

    def _parts(self, values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        matrices, width = values.reshape(self._matrices), self._full_width
        return matrices[..., :width].reshape(self._full_panels.shape), matrices[..., width:]
