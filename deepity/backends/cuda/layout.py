"""How values lie in GPU memory: as (frames, samples, positions, width).

Each row is padded with zeros to a whole number of packs, which threads load in one instruction.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepity.backends.sizes import Sizes
from deepity.compiler.ir.node import Node, Type
from deepity.compiler.ir.tables import ABSENT, Table, Window

LANES = 4  # in a pack
THREADS = 256  # in a block
MOST_PACKS = 2**31 - 1  # in a buffer, since kernels index with 32 bits


def stored(sizes: Sizes, type: Type) -> tuple[int, int]:
    """The shape of a buffer."""
    return sizes.samples(type) * type.positions, pitch(type.width)


def packs(width: int) -> int:
    return -(-width // LANES)


def pitch(width: int) -> int:
    return packs(width) * LANES


def padded(matrix: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    rows, width = matrix.shape
    array = np.zeros((rows, pitch(width)), dtype)
    array[:, :width] = matrix
    return array


def table_of(anchor: Node | None) -> Table | Window | None:
    """What each of an operation's outputs reads; or None, if just its own position."""
    if anchor is None or not isinstance(anchor.attr, Table | Window):
        return None
    if isinstance(anchor.attr, Table):
        return anchor.attr
    window = anchor.attr
    return None if window == Window(window.size, transposed=window.transposed) else window


@lru_cache(maxsize=64)
def listed_reads(table: Table | Window, compact: bool) -> NDArray[np.int32]:
    """For each output, its number of reads and then each (tap, source).

    If `compact`, those that are absent come last, and only as many slots are kept as are needed.
    """
    outputs, taps, sources = links = table.links
    slots = links.slots() if compact else taps
    width = 1 + slots.max(initial=0) if compact else table.taps
    listed = np.zeros((table.outputs, 1 + width, 2), np.int32)
    listed[:, 0, 0] = np.bincount(outputs, minlength=table.outputs)
    listed[:, 1:, 0], listed[:, 1:, 1] = np.arange(width), ABSENT
    listed[outputs, 1 + slots] = np.stack([taps, sources], axis=1)
    return listed


@lru_cache(maxsize=64)
def bundles(window: Window, size: int) -> NDArray[np.int64]:
    """The outputs, in rows of this size that have the same taps. ABSENT fills a row up."""
    if size == 1:
        return np.arange(window.outputs)[:, None]
    sets = window.tap_sets
    alike = (np.flatnonzero(sets == number) for number in np.unique(sets))
    filled = [np.pad(x, (0, -len(x) % size), constant_values=ABSENT) for x in alike]
    return np.concatenate(filled).reshape(-1, size)


def bundled_reads(window: Window, size: int) -> NDArray[np.int32]:
    """The compact reads in the order of the `bundles`, with each output's number by its count."""
    outputs = bundles(window, size).ravel()
    listed = listed_reads(window, True)[outputs]
    listed[outputs == ABSENT, :, 1] = ABSENT
    listed[:, 0, 1] = outputs
    return listed
