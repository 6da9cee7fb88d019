"""How values lie in memory: as (frames, panels, samples, positions, the panel's columns).

A panel is a strip of columns as wide as a tile of accumulators. Weights are therefore always
packed for products. A row is one position of one sample, and a sample's rows lie together.
Columns past the width hold rubbish, which no kernel lets into a result.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import weakref
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deepity.backends.cpu.target import Target
from deepity.backends.sizes import Sizes
from deepity.compiler.ir.node import Kind, Node, Type
from deepity.compiler.plan.plan import Plan
from deepity.compiler.trace.structured import outer, product, take

CACHE_LINE, PAGE = 64, 4096
SPARE_ROWS = 7  # between panels that would otherwise fall in the same cache sets
WIDEST_PANEL = 80  # elements
RECYCLED_BYTES = 2**17, 2**25  # the least and the most
ONE = Sizes(1, 1)

_starts = itertools.count(0, 25 * CACHE_LINE)


class When(NamedTuple):
    step: Any
    thread: Any  # whose block of samples this is
    block: Any  # its first sample


class View(NamedTuple):
    """A buffer's address and its strides in bytes. A stride of zero repeats the values."""

    address: Any
    frame: Any
    panel: Any
    sample: Any
    position: Any
    thread: Any = 0  # unless 0, each thread has a copy that holds only the block that it is at

    def now(self, when: When, panel: Any = 0, sample: Any = 0, position: Any = 0) -> Any:
        sample -= self.thread.differs(0).select(when.block, 0)
        return self.at(when.step, panel, sample, position) + when.thread * self.thread

    def at(self, frame: Any = 0, panel: Any = 0, sample: Any = 0, position: Any = 0) -> Any:
        offset = frame * self.frame + panel * self.panel + sample * self.sample
        return self.address + offset + position * self.position


NOWHERE = View(0, 0, 0, 0, 0)


def address_of(array: NDArray[Any]) -> int:
    """As `array.ctypes.data`, but several times as quick."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array.data))


def aligned_zeros(count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Large arrays start at different places in a page, so as not to compete for cache sets.

    A cache line before each may be read too, as by a vector whose first lanes are not wanted.
    """
    span = PAGE if count * dtype.itemsize >= 4 * PAGE else CACHE_LINE
    raw = np.zeros(count + (CACHE_LINE + span) // dtype.itemsize, dtype)[
        CACHE_LINE // dtype.itemsize :
    ]
    skip = (next(_starts) - address_of(raw)) % span // dtype.itemsize
    return raw[skip : skip + count]


@lru_cache(256)
def storage_shape(
    type: Type, target: Target, dtype: np.dtype[Any], sizes: Sizes, padded: bool = True
) -> tuple[int, int, int, int, int]:
    lanes = target.vector_bytes // dtype.itemsize
    columns = lanes * target.panel_vectors(math.ceil(type.width / lanes)) if padded else type.width
    frames = sizes.steps if type.kind == Kind.FRAMES else 1
    samples = 1 if type.kind == Kind.SHARED else sizes.batch
    return frames, math.ceil(type.width / columns), samples, type.positions, columns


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


@dataclass(frozen=True, eq=False)
class _Form:
    """What buffers of one type and size have in common."""

    shape: tuple[int, int, int, int, int]
    spaced: tuple[int, int, int, int]  # frames, panels, rows and columns, as allocated
    elements: int
    strides: tuple[int, ...]  # as in a `View`


@lru_cache(256)
def _form(
    type: Type, target: Target, dtype: np.dtype[Any], sizes: Sizes, padded: bool, threads: int
) -> _Form:
    shape = storage_shape(type, target, dtype, sizes, padded)
    frames, panels, samples, positions, columns = shape
    is_shared, rows = type.kind == Kind.SHARED, samples * positions
    row_bytes = columns * dtype.itemsize
    is_spaced = not is_shared and panels > 1 and rows * row_bytes % (PAGE // 4) == 0
    spaced = frames, panels, rows + SPARE_ROWS * is_spaced, columns
    # A transpose reads whole blocks, so up to a panel's width of rows past the last.
    lanes = target.vector_bytes // dtype.itemsize
    slack = WIDEST_PANEL * columns if is_shared and positions > 1 else lanes
    size, panel = math.prod(spaced), spaced[2] * row_bytes
    # A core fetches ahead of its rows, and would take a neighbour's from under it.
    pitch = (size * dtype.itemsize // PAGE + 2) * PAGE
    strides = (
        panels * panel * (type.kind == Kind.FRAMES),
        panel * (type.width > 1),
        positions * row_bytes * (not is_shared),
        row_bytes * (positions > 1),
        pitch * bool(threads),
    )
    others = max(0, threads - 1) * pitch // dtype.itemsize
    return _Form(shape, spaced, size + slack + others, strides)


class Buffer:
    """With `threads`, it is local: each has a copy."""

    def __init__(
        self,
        type: Type,
        target: Target,
        dtype: np.dtype[Any],
        sizes: Sizes = ONE,
        padded: bool = True,
        threads: int = 0,
    ) -> None:
        self.type, self.form = type, _form(type, target, dtype, sizes, padded, threads)
        _, self.panels, _, _, self.columns = self.form.shape
        self.lanes = target.vector_bytes // dtype.itemsize
        self.vectors = math.ceil(self.columns / self.lanes)
        self.row_bytes = self.columns * dtype.itemsize
        self._memory = aligned_zeros(self.form.elements, dtype)
        self.address = address_of(self._memory)

    @property
    def nbytes(self) -> int:
        return math.prod(self.form.shape) * self._memory.itemsize

    @cached_property
    def array(self) -> NDArray[Any]:
        shape, spaced = self.form.shape, self.form.spaced
        rows = self._memory[: math.prod(spaced)].reshape(spaced)
        return rows[:, :, : shape[2] * shape[3]].reshape(shape)

    def view(self, block_rows: int = 0) -> View:
        """In a kernel over a shared matrix, its blocks of `block_rows` rows stand for samples."""
        view = View(self.address, *self.form.strides)
        return view._replace(sample=block_rows * view.position) if block_rows else view

    def column_offsets(self, columns: NDArray[Any]) -> NDArray[Any]:
        """The bytes from the start of a row."""
        panels, places = np.divmod(columns, self.columns)
        return panels * self.view().panel + places * self.array.itemsize  # type: ignore[no-any-return]

    def moved(self, address: int) -> Buffer:
        """The same, but its views have another address."""
        other = copy(self)
        other.address = address
        return other


class Plain:
    """A buffer as a plain array: a (positions, width) matrix, (batch, n) samples or
    (steps, batch, n) frames."""

    def __init__(self, buffer: Buffer, sizes: Sizes = ONE) -> None:
        kind, positions, width = buffer.type
        leading, self.shape = sizes.leading(buffer.type), sizes.plain(buffer.type)
        self.dtype = buffer.array.dtype
        frames, samples = (1, 1, *leading)[-2:]
        ours = buffer.array[:frames, :, :samples].transpose(0, 2, 3, 1, 4)
        self._matrices = frames, samples, positions, width
        full, left = divmod(width, buffer.columns)
        self._full_panels, self._last_panel = ours[..., :full, :], ours[..., -1, :left]
        self._full_width = width - left
        # Where one view has every element, NumPy needs one call.
        is_one_piece = buffer.panels == 1 and (positions == 1 or kind == Kind.SHARED)
        self._view = ours[..., 0, :width].reshape(self.shape) if is_one_piece else None
        self._bytes = math.prod(self.shape) * self.dtype.itemsize
        self._lent: Callable[[], object] = object

    def empty(self) -> NDArray[Any]:
        """A new array. A large one takes the memory of the last if nothing refers to that any
        more, since getting fresh pages from the system can take longer than the call."""
        if not RECYCLED_BYTES[0] <= self._bytes <= RECYCLED_BYTES[1]:
            return np.empty(self.shape, self.dtype)
        if self._lent() is not None:
            self._memory = np.empty(self._bytes, np.uint8).data
        values = np.frombuffer(self._memory, self.dtype)  # every view of it will keep it alive
        self._lent = weakref.ref(values)
        return values.reshape(self.shape)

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
        values = self.empty()
        full, last = self._parts(values)
        full[...], last[...] = self._full_panels, self._last_panel
        return values

    def _parts(self, values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        matrices, width = values.reshape(self._matrices), self._full_width
        return matrices[..., :width].reshape(self._full_panels.shape), matrices[..., width:]
