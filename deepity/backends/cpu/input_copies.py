"""Bringing a call's samples into their buffers."""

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


class InputCopy:
    """A plain array is copied by the threads themselves, each block just before its use."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self._source = np.zeros(1, np.int64)

    def writer(self, plain: Plain) -> Callable[[NDArray[Any]], None]:
        """Its caller keeps the array alive until the program has run."""
        cell, shape, dtype = self._source.data, plain.shape, plain.dtype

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

    def command(self, linker: Linker) -> Closure:
        buffer = self.buffer
        sizes = *buffer.type[1:], buffer.row_bytes
        return linker.closure(copy_samples, self._source, buffer.view(), *sizes)


def copy_samples(
    e: Emitter, call: Int, /, cell: Int, rows: View, positions: Int, width: Int, row_bytes: Int
) -> None:
    context, array, size = Context.load(e, call), e.load_word(cell), width * e.itemsize
    start, stop = (
        context.first + context.count * (context.part + end) // context.parts for end in (0, 1)
    )
    with e.when(array.differs(0)), e.loop(start * positions, stop * positions) as row:
        source = e.load_word(array + _DATA_FIELD) + row * size
        panel = e.variable(rows.address + row * row_bytes)
        with e.loop(0, size, row_bytes) as first:
            theirs, length = source + first, (size - first).at_most(row_bytes)
            whole = length & -e.vector_bytes
            with e.loop(0, whole, e.vector_bytes) as offset:
                e.store(e.load_unaligned(theirs, offset), panel.value, offset)
            with e.loop(whole, length, e.itemsize) as offset:
                e.store(e.load_unaligned(theirs, offset, e.scalar_type), panel.value, offset)
            panel.value += rows.panel
