"""The tables that turn a window into plain products.

A segment is a run of the summed axis that lies evenly spaced in both operands: its offset in each,
and its length. A listed row is its offset in the left operand, and its offset in the result.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deepity.backends.cpu.emitter import WORD
from deepity.backends.cpu.layout import Buffer, View
from deepity.compiler.ir.tables import Window

SEGMENT_BYTES, ROW_BYTES, PART_BYTES = 3 * WORD, 2 * WORD, 4 * WORD
UNLIMITED = 2**40
SEGMENTS_AHEAD = 2  # at which a tile fetches its left operand
OUTER_DEPTH = 128  # rows summed in one pass, so that they stay in the nearest cache
LEAST_RUN = 6  # of positions, below which a weight's gradient runs along the samples

type Strips = tuple[tuple[int, int], ...]  # of the left operand's columns: offsets and widths


class Parts(NamedTuple):
    """A product's positions, sorted by the taps that they have. An edge pixel lacks some.

    A chunk of a given number has the parts from `starts[number]` to the next. Each is the address
    of its segments, their count, the address of its rows, and their count for each sample.
    """

    starts: Any
    parts: Any
    segments: Any
    rows: Any


class Runs(NamedTuple):
    """For a weight's gradient: each tap sums `segments[starts[tap]:starts[tap + 1]]`."""

    starts: Any
    segments: Any
    most: Any  # that any tap has
    length: Any  # the greatest, if they run along a sample's positions; 0 if along the samples
    x_step: Any
    y_step: Any
    frames: Any = 1  # that a pass may span. If several, the one segment is listed for each.


def table(*columns: Any) -> NDArray[np.int64]:
    """These side by side, broadcast together. Spare lines are there for reads past the end."""
    shape = np.broadcast_shapes(*map(np.shape, columns))
    lines = np.zeros((np.prod(shape, dtype=int) + SEGMENTS_AHEAD, len(columns)), np.int64)
    for index, column in enumerate(columns):
        lines[:-SEGMENTS_AHEAD].reshape(*shape, -1)[..., index] = column
    return lines


def strips_of(x: Buffer, width: int, multiple: int = 1) -> Strips:
    """Strips this wide. Empty ones make their number up to a `multiple`."""
    columns = np.arange(math.ceil(x.type.width / width / multiple) * multiple) * width
    widths = np.clip(x.type.width - columns, 0, width)
    return tuple(zip(x.column_offsets(columns * (widths > 0)), widths, strict=True))


def parts_of(
    window: Window,
    x: View,
    strips: Strips,
    weights: tuple[int, int],
    chunk: tuple[int, int],
    result: tuple[int, int],
    joined: int,
) -> Parts:
    """The weights for the next tap, and for the next strip, lie `weights` bytes on. `chunk` and
    `result` are counts and bytes, each for a sample and then for a position. One segment may run
    on through `joined` neighbouring pixels."""
    outputs, taps, sources = window.links
    counts = np.bincount(outputs, minlength=window.outputs)
    corners = np.append(sources, 0)[counts.cumsum() - counts]
    # Positions with the same taps read the same pattern from their corners, so one stands for all.
    _, examples, kinds = np.unique(window.tap_sets, return_index=True, return_inverse=True)
    is_example = np.bincount(examples, minlength=window.outputs) > 0
    outputs, taps, sources = (each[is_example[outputs]] for each in window.links)
    breaks = np.diff(outputs) | np.diff(taps) - 1 | np.diff(sources) - 1
    heads, spans = _cut(breaks, len(taps), joined)
    offsets, widths = np.transpose(strips)
    segments = table(
        (sources - corners[outputs])[heads, None] * x.position + offsets,
        taps[heads, None] * weights[0] + np.arange(len(strips)) * weights[1],
        widths * spans[:, None],
    )
    lengths = np.bincount(outputs[heads], minlength=window.outputs) * len(strips)
    firsts = segments.ctypes.data + (lengths.cumsum() - lengths) * SEGMENT_BYTES

    numbers, places = np.divmod(np.arange(window.outputs), chunk[1])
    keys = numbers * len(examples) + kinds
    _, leaders, sizes = np.unique(keys, return_index=True, return_counts=True)
    samples = np.arange(chunk[0])[:, None]
    rows = table(
        samples * x.sample + corners * x.position, samples * result[0] + places * result[1]
    )
    rows = rows[np.tile(keys, chunk[0]).argsort(kind="stable")]
    tops = rows.ctypes.data + (sizes.cumsum() - sizes) * chunk[0] * ROW_BYTES
    chosen = examples[kinds[leaders]]
    parts = table(firsts[chosen], lengths[chosen], tops, sizes)
    return Parts(starts_of(np.bincount(numbers[leaders])), parts, segments, rows)


def runs_of(window: Window, x: View, y: View) -> Runs:
    """Segments go down an image's columns, or if those are short, across the samples."""
    if x.frame and len(window.links.taps) == window.taps == window.outputs == 1 and not x.position:
        frames = np.arange(OUTER_DEPTH)
        segments = table(frames * x.frame, frames * y.frame, UNLIMITED)
        return Runs(starts_of(np.ones(1)), segments, 1, 0, x.sample, y.sample, OUTER_DEPTH)
    order = np.argsort(window.links.taps, kind="stable")
    positions, taps, sources = (each[order] for each in window.links)
    steps = (1, window.stride[0]) if window.transposed else (window.stride[0], 1)
    breaks = np.diff(taps) | np.diff(sources) - steps[0] | np.diff(positions) - steps[1]
    if len(taps) > LEAST_RUN * (1 + np.count_nonzero(breaks)):
        index, lengths = _cut(breaks, len(taps), OUTER_DEPTH)
        along = int(lengths.max()), steps[0] * x.position, steps[1] * y.position
    else:
        index, lengths = np.arange(len(taps)), np.array(UNLIMITED)
        along = 0, x.sample, y.sample
    segments = table(sources[index] * x.position, positions[index] * y.position, lengths)
    counts = np.bincount(taps[index], minlength=window.taps)
    return Runs(starts_of(counts), segments, int(counts.max()), *along)


def _cut(breaks: NDArray[Any], count: int, most: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Where each run of so many things starts, and its length. One ends wherever `breaks` is not
    0 between two of them, or once it has the `most`."""
    index, starts = np.arange(count), np.ones(count, bool)
    starts[1:] = breaks
    heads = index[(index - np.maximum.accumulate(index * starts)) % most == 0]
    return heads, np.diff(heads, append=count)


def starts_of(counts: NDArray[Any]) -> NDArray[np.int64]:
    return np.append(0, counts.cumsum()).astype(np.int64)
