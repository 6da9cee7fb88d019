"""Constant data that operations carry: arrays, index tables and convolution windows."""

from __future__ import annotations

import math
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deepity.memory import require_memory

ABSENT = -1
BYTES_TO_INDEX = 64  # for each entry of a table, with the copies made in building it


class Data:
    """An array that compares by content, so that equal operations merge."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = np.ascontiguousarray(array)

    @cached_property
    def _hash(self) -> int:
        return hash((self.array.shape, self.array.tobytes()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and np.array_equal(self.array, other.array)


class Links(NamedTuple):
    """Every read that is present, in order of output and then of tap."""

    outputs: NDArray[np.int64]
    taps: NDArray[np.int64]
    sources: NDArray[np.int64]

    def reversed(self) -> Links:
        order = np.lexsort((self.taps, self.sources))
        return Links(self.sources[order], self.taps[order], self.outputs[order])

    def slots(self) -> NDArray[np.int64]:
        """Each one's place among those of its output."""
        return np.arange(len(self.outputs)) - np.searchsorted(self.outputs, self.outputs)


class Table(Data):
    """For each output, the sources that it reads: (outputs, reads), padded with ABSENT."""

    @property
    def outputs(self) -> int:
        return len(self.array)

    @property
    def taps(self) -> int:
        return int(self.array.shape[1])

    @cached_property
    def links(self) -> Links:
        outputs, taps = np.nonzero(self.array != ABSENT)
        return Links(outputs, taps, self.array[outputs, taps])

    @property
    def repeats_one(self) -> bool:
        """Whether each output is a copy of the first source, as in the gradient of a sum."""
        return self.taps == 1 and not self.array.any()

    def permutes(self, sources: int) -> bool:
        """Whether each output reads one source, and each source is read once."""
        return np.array_equal(np.sort(self.array, axis=0), np.arange(sources)[:, None])

    def inverse(self, sources: int) -> Table:
        """For each source, the outputs that read it."""
        back = self.links.reversed()
        slots = back.slots()
        inverse = np.full((sources, 1 + slots.max(initial=0)), ABSENT)
        inverse[back.outputs, slots] = back.sources
        return Table(inverse)


class Elements(Table):
    """A table whose outputs are the elements of a matrix of this width, row by row."""

    def __init__(self, array: NDArray[Any], width: int) -> None:
        super().__init__(array)
        self.width = width

    __hash__ = Table.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Elements) and self.width == other.width and super().__eq__(other)


def moved_rows(sources: NDArray[np.int64]) -> Table | None:
    """The rows that a matrix of elements is made of, if each is whole or ABSENT."""
    width = sources.shape[1]
    rows = sources[:, :1] // width
    whole = np.where(rows == ABSENT, ABSENT, rows * width + np.arange(width))
    return Table(rows) if np.array_equal(sources, whole) else None


def pixel_numbers(
    down: NDArray[Any], across: NDArray[Any], size: tuple[int, int]
) -> NDArray[np.int64]:
    """Counted down the columns of an image, and ABSENT outside it."""
    height, width = size
    inside = (down >= 0) & (down < height) & (across >= 0) & (across < width)
    return np.asarray(np.where(inside, across * height + down, ABSENT))


class Blocks(NamedTuple):
    """A matrix's rows, as one block for each tap of a window, or for each head."""

    taps: int = 1


@dataclass(frozen=True)
class Window:
    """A kernel sliding over an image. Every pair is (height, width).

    A transposed window runs from the `slid` image back to the one of `size`. Pixels and taps
    are numbered down the columns, as an image's usual order lays them out.
    """

    size: tuple[int, int] = (1, 1)
    kernel: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)
    transposed: bool = False

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(astuple(self))

    @property
    def span(self) -> tuple[int, ...]:
        return tuple(gap * (n - 1) + 1 for n, gap in zip(self.kernel, self.dilation, strict=True))

    @cached_property
    def slid(self) -> tuple[int, int]:
        height, width = (
            (self.size[axis] + 2 * self.padding[axis] - self.span[axis]) // self.stride[axis] + 1
            for axis in (0, 1)
        )
        return height, width

    @cached_property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1]

    @cached_property
    def reverse(self) -> Window:
        return replace(self, transposed=not self.transposed)

    @property
    def output_size(self) -> tuple[int, int]:
        return self.size if self.transposed else self.slid

    @cached_property
    def outputs(self) -> int:
        return math.prod(self.output_size)

    @cached_property
    def links(self) -> Links:
        """Unlike `table`, these take little room however large a transposed kernel is."""
        return self.pixels.links.reversed() if self.transposed else self.pixels.links

    @property
    def tap_sets(self) -> NDArray[np.int64]:
        """A number for each output's set of taps, which its first and last fix; -1 for none."""
        outputs, taps, _ = self.links
        counts = np.bincount(outputs, minlength=self.outputs)
        ends, padded = counts.cumsum(), np.append(taps, 0)
        numbers = padded[ends - counts] * self.taps + padded[ends - 1]
        return np.asarray(np.where(counts, numbers, -1))

    @cached_property
    def table(self) -> Table:
        """The input pixel under each tap of each output pixel: (outputs, taps)."""
        self.require_room(self.outputs)
        table = np.full((self.outputs, self.taps), ABSENT)
        table[self.links.outputs, self.links.taps] = self.links.sources
        return Table(table)

    @cached_property
    def pixels(self) -> Table:
        """The pixel under each tap, at each place that the kernel slides to."""
        down, across = (
            np.arange(self.slid[axis])[:, None] * self.stride[axis]
            + np.arange(self.kernel[axis]) * self.dilation[axis]
            - self.padding[axis]
            for axis in (0, 1)
        )
        pixels = pixel_numbers(down[None, :, None, :], across[:, None, :, None], self.size)
        return Table(pixels.reshape(-1, self.taps))

    def require_room(self, rows: int) -> None:
        """For a table of this many rows."""
        entries = max(rows * self.taps, math.prod(self.size))
        repair = "Use a smaller image, kernel, stride or padding."
        require_memory("A window of this size", BYTES_TO_INDEX * entries, repair)


DENSE = Window()
