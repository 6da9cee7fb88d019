"""Bringing a call's samples into their buffers, and its results out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from deepity.backends.cpu.chunks import Context
from deepity.backends.cpu.emitter import DOUBLE, Emitter, Int
from deepity.backends.cpu.jit import Closure, Linker
from deepity.backends.cpu.layout import Buffer, Plain, View

# NumPy's C interface puts the address of an array's data straight after its object header. Asking
# for it from Python takes longer than a small copy.
_DATA_FIELD = object.__basicsize__


class Transfer:
    """A plain array is copied by the threads themselves, each block while it is in their cache."""

    def __init__(self, buffer: Buffer, is_outward: bool = False) -> None:
        self.buffer, self.is_outward = buffer, is_outward
        # Where it is, or 0 if NumPy has done the copying; and the size of its numbers.
        self._array = np.array([0, buffer.itemsize], np.int64)

    def writer(self, plain: Plain) -> Callable[[NDArray[Any]], None]:
        """Its caller keeps the array alive until the program has run."""
        cell, shape, dtypes = self._array.data, plain.shape, (plain.dtype, np.dtype(np.float64))

        def write(x: NDArray[Any]) -> None:
            if (
                type(x) is np.ndarray
                and x.shape == shape
                and x.dtype in dtypes
                and x.flags.c_contiguous
            ):
                cell[0], cell[1] = id(x), x.itemsize
            else:
                cell[0] = 0
                plain.write(x)

        return write

    def destination(self, plain: Plain) -> Callable[[], NDArray[Any]]:
        """Gives the array that the next run fills, which its caller keeps alive until then."""
        cell = self._array.data

        def allocate() -> NDArray[Any]:
            values = plain.empty()
            cell[0] = id(values)
            return values

        return allocate

    def command(self, linker: Linker) -> Closure:
        buffer = self.buffer
        sizes = *buffer.type[1:], buffer.columns
        return linker.closure(
            copy_samples, self._array, buffer.view(), *sizes, is_outward=self.is_outward
        )


def copy_samples(
    e: Emitter,
    call: Int,
    /,
    cell: Int,
    rows: View,
    positions: Int,
    width: Int,
    columns: Int,
    *,
    is_outward: bool,
) -> None:
    context, array, itemsize = Context.load(e, call), e.load_word(cell), e.load_word(cell, 1)
    start, stop = (
        context.first + context.count * (context.part + end) // context.parts for end in (0, 1)
    )

    def copy(ours: Int, theirs: Int, count: int, size: int) -> None:
        """So many numbers, of this size in the plain array."""
        type = ir.VectorType(DOUBLE if size == 8 else e.scalar_type, count)
        to, source = (theirs, ours) if is_outward else (ours, theirs)
        values = e.load_unaligned(source, 0, type)
        e.store_unaligned(
            values if size == e.itemsize else e.converted(values, e.scalar_type), to, 0
        )

    for size in {e.itemsize} if is_outward else {e.itemsize, 8}:
        with (
            e.when(array.differs(0) & itemsize.equals(size)),
            e.loop(start * positions, stop * positions) as row,
        ):
            plain = e.load_word(array + _DATA_FIELD) + row * width * size
            panel = e.variable(rows.address + row * columns * e.itemsize)
            with e.loop(0, width, columns) as first:
                theirs, length = plain + first * size, (width - first).at_most(columns)
                whole = length & -e.lanes
                for span in ((0, whole, e.lanes), (whole, length, 1)):
                    with e.loop(*span) as at:
                        copy(panel.value + at * e.itemsize, theirs + at * size, span[2], size)
                panel.value += rows.panel
