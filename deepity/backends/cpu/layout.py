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
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deepity.backends.cpu.target import Target
from deepity.backends.sizes import Sizes
from deepity.compiler.ir.node import Kind, Node, Type
from deepity.compiler.plan.plan import Plan
from deepity.compiler.trace.structured import outer, product, take

CACHE_LINE, PAGE = 64, 4096
LARGE_BYTES, SLAB_BYTES = 4 * PAGE, 16 * PAGE
SPARE_ROWS = 7  # between panels that would otherwise fall in the same cache sets
WIDEST_PANEL = 80  # elements
RECYCLED_BYTES = 2**17, 2**25  # the least and the most
ONE = Sizes(1, 1)

_starts = itertools.count(0, 25 * CACHE_LINE)


class When(NamedTuple):
    step: Any
    thread: Any  # whose block of samples this is
    block: Any  # its first sample
    band: Any  # how many rows on a row lies, in a buffer that holds one band for each thread


class View(NamedTuple):
    """A buffer's address and its strides in bytes. A stride of zero repeats the values."""

    address: Any
    frame: Any
    panel: Any
    sample: Any
    position: Any
    thread: Any = 0  # unless 0, each thread has a copy that holds only the block that it is at
    band: Any = 0  # as `position`, if each has one that holds only its band of rows

    def now(self, when: When, panel: Any = 0, sample: Any = 0, position: Any = 0) -> Any:
        sample -= self.thread.differs(0).select(when.block, 0)
        return (
            self.at(when.step, panel, sample, position)
            + when.thread * self.thread
            + when.band * self.band
        )

    def at(self, frame: Any = 0, panel: Any = 0, sample: Any = 0, position: Any = 0) -> Any:
        offset = frame * self.frame + panel * self.panel + sample * self.sample
        return self.address + offset + position * self.position


class Band(NamedTuple):
    rows: int
    pitch: int  # in rows, from one thread's band to the next's


NOWHERE = View(0, 0, 0, 0, 0)


def address_of(array: NDArray[Any]) -> int:
    """As `array.ctypes.data`, but several times as quick."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array.data))


def aligned_zeros(size: int) -> NDArray[np.uint8]:
    """Large arrays start at different places in a page, so as not to compete for cache sets.

    A cache line before each may be read too, as by a vector whose first lanes are not wanted.
    """
    span = PAGE if size >= LARGE_BYTES else CACHE_LINE
    raw = np.zeros(CACHE_LINE + span + size, np.uint8)[CACHE_LINE:]
    skip = (next(_starts) - address_of(raw)) % span
    return raw[skip : skip + size]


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
class Form:
    """What buffers of one type and size have in common."""

    type: Type
    dtype: np.dtype[Any]
    lanes: int
    shape: tuple[int, int, int, int, int]
    spaced: tuple[int, int, int, int]  # frames, panels, rows and columns, as allocated
    allocated: int  # bytes
    strides: tuple[int, ...]  # as in a `View`

    @property
    def panels(self) -> int:
        return self.shape[1]


class Arena:
    """Makes buffers. Small ones are cut from slabs, which takes a fraction of the time."""

    def __init__(self, target: Target, dtype: np.dtype[Any]) -> None:
        self.target, self.dtype = target, dtype
        self.lanes = target.vector_bytes // dtype.itemsize
        self.form = cache(partial(_form, target, dtype))
        self._slab, self._free, self._end = np.zeros(0, np.uint8), 0, 0

    def buffer(self, form: Form) -> Buffer:
        size = -(-form.allocated // CACHE_LINE) * CACHE_LINE
        if size >= LARGE_BYTES:
            memory = aligned_zeros(size)
            return Buffer(form, memory, address_of(memory))
        if self._free + size > self._end:
            self._slab = aligned_zeros(SLAB_BYTES)
            self._free = address_of(self._slab)
            self._end = self._free + SLAB_BYTES
        self._free += size
        return Buffer(form, self._slab, self._free - size)


def _form(
    target: Target,
    dtype: np.dtype[Any],
    type: Type,
    sizes: Sizes = ONE,
    padded: bool = True,
    threads: int = 0,
    band: Band | None = None,
) -> Form:
    """With `threads`, each has a copy: of a block of samples, or of a `band` of one's rows."""
    lanes, is_shared = target.vector_bytes // dtype.itemsize, type.kind == Kind.SHARED
    columns = lanes * target.panel_vectors(math.ceil(type.width / lanes)) if padded else type.width
    frames, samples = (1, 1, *sizes.leading(type))[-2:]
    panels, positions = math.ceil(type.width / columns), band.rows if band else type.positions
    rows, row_bytes = samples * positions, columns * dtype.itemsize
    is_spaced = not is_shared and panels > 1 and rows * row_bytes % (PAGE // 4) == 0
    spaced = frames, panels, rows + SPARE_ROWS * is_spaced, columns
    size, panel = math.prod(spaced) * dtype.itemsize, spaced[2] * row_bytes
    # A core fetches ahead of its rows, and would take a neighbour's from under it.
    pitch = band.pitch * row_bytes if band else (size // PAGE + 2) * PAGE
    strides = (
        panels * panel * (type.kind == Kind.FRAMES),
        panel * (type.width > 1),
        positions * row_bytes * (not is_shared and not band),
        row_bytes * (positions > 1),
        *((0, row_bytes) if band else (pitch * bool(threads), 0)),
    )
    # A transpose reads whole blocks, so up to a panel's width of rows past the last.
    slack = WIDEST_PANEL * row_bytes if is_shared and positions > 1 else target.vector_bytes
    allocated = size + slack + max(0, threads - 1) * pitch
    shape = frames, panels, samples, positions, columns
    return Form(type, dtype, lanes, shape, spaced, allocated, strides)


@dataclass(eq=False, slots=True)
class Buffer:
    form: Form
    memory: NDArray[np.uint8]  # which it lies within
    address: int

    @property
    def type(self) -> Type:
        return self.form.type

    @property
    def panels(self) -> int:
        return self.form.panels

    @property
    def columns(self) -> int:
        """Of a panel."""
        return self.form.shape[-1]

    @property
    def lanes(self) -> int:
        return self.form.lanes

    @property
    def vectors(self) -> int:
        return math.ceil(self.columns / self.lanes)

    @property
    def itemsize(self) -> int:
        return self.form.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return self.columns * self.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.form.shape) * self.itemsize

    @property
    def array(self) -> NDArray[Any]:
        form, start = self.form, self.address - address_of(self.memory)
        rows: NDArray[Any] = np.ndarray(form.spaced, form.dtype, self.memory, start)
        return rows[:, :, : form.shape[2] * form.shape[3]].reshape(form.shape)

    def view(self, block_rows: int = 0) -> View:
        """In a kernel over a shared matrix, its blocks of `block_rows` rows stand for samples."""
        view = View(self.address, *self.form.strides)
        return view._replace(sample=block_rows * view.position) if block_rows else view

    def column_offsets(self, columns: NDArray[Any]) -> NDArray[Any]:
        """The bytes from the start of a row."""
        panels, places = np.divmod(columns, self.columns)
        return panels * self.view().panel + places * self.itemsize  # type: ignore[no-any-return]


# By the node that names each, or the name of what an op keeps for itself.
Buffers = Mapping[Any, Buffer]


class Plain:
    """A buffer as a plain array: a (positions, width) matrix, (batch, n) samples or
    (steps, batch, n) frames."""

    def __init__(self, buffer: Buffer, sizes: Sizes = ONE) -> None:
        kind, positions, width = buffer.type
        leading, self.shape = sizes.leading(buffer.type), sizes.plain(buffer.type)
        self.dtype = buffer.form.dtype
        frames, samples = (1, 1, *leading)[-2:]
        ours = buffer.array[:frames, :, :samples].transpose(0, 2, 3, 1, 4)
        self._matrices = frames, samples, positions, width
        full, left = divmod(width, buffer.columns)
        # Where one view has every element, NumPy needs one call.
        if buffer.panels == 1 and (positions == 1 or kind == Kind.SHARED):
            self._view: NDArray[Any] | None = ours[..., 0, :width].reshape(self.shape)
        else:
            self._view, self._full_width = None, width - left
            self._full_panels, self._last_panel = ours[..., :full, :], ours[..., -1, :left]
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
