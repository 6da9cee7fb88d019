"""Bringing a call's samples into their buffers, and its results out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepity.backends.cpu.chunks import Context
from deepity.backends.cpu.emitter import Emitter, Int
from deepity.backends.cpu.jit import Closure, Linker
from deepity.backends.cpu.layout import Buffer, Plain, View

# NumPy's C interface puts the address of an array's data straight after its object header. Asking
# for it from Python takes longer than a small copy.
_DATA_FIELD = object.__basicsize__


class Transfer:
    """A plain array is copied by the threads themselves, each block while it is in their cache."""

    def __init__(self, buffer: Buffer, is_outward: bool = False) -> None:
        self.buffer, self.is_outward = buffer, is_outward
        self._array = np.zeros(1, np.int64)  # where it is, or 0 if NumPy has done the copying

    def writer(self, plain: Plain) -> Callable[[NDArray[Any]], None]:
        """Its caller keeps the array alive until the program has run."""
        cell, shape, dtype = self._array.data, plain.shape, plain.dtype

        def write(x: NDArray[Any]) -> None:
            if (
                type(x) is np.ndarray
                and x.shape == shape
                and x.dtype == dtype
                and x.flags.c_contiguous
            ):
                cell[0] = id(x)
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
        sizes = *buffer.type[1:], buffer.row_bytes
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
    row_bytes: Int,
    *,
    is_outward: bool,
) -> None:
    context, array, size = Context.load(e, call), e.load_word(cell), width * e.itemsize
    start, stop = (
        context.first + context.count * (context.part + end) // context.parts for end in (0, 1)
    )
    with e.when(array.differs(0)), e.loop(start * positions, stop * positions) as row:
        plain = e.load_word(array + _DATA_FIELD) + row * size
        panel = e.variable(rows.address + row * row_bytes)
        with e.loop(0, size, row_bytes) as first:
            theirs, length = plain + first, (size - first).at_most(row_bytes)
            whole = length & -e.vector_bytes
            to, source = (theirs, panel.value) if is_outward else (panel.value, theirs)
            with e.loop(0, whole, e.vector_bytes) as offset:
                e.store_unaligned(e.load_unaligned(source, offset), to, offset)
            with e.loop(whole, length, e.itemsize) as offset:
                e.store_unaligned(e.load_unaligned(source, offset, e.scalar_type), to, offset)
            panel.value += rows.panel
