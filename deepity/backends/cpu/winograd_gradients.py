"""The gradient of a convolution's weights, by way of its `frequencies`."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from deepity.backends.cpu.chunks import Context, Frames, clear
from deepity.backends.cpu.emitter import Emitter, Int
from deepity.backends.cpu.frequencies import Form, from_errors, from_pixels
from deepity.backends.cpu.layout import Buffer, View
from deepity.backends.cpu.segments import ROW_BYTES, SEGMENT_BYTES, UNLIMITED, table
from deepity.backends.cpu.winograd import Patches, Rooms, patches_of, transform_patches

GROUP = 48  # patches that are summed together


class Summing(NamedTuple):
    inputs: Patches
    errors: Patches
    width: Any  # of the input
    rows: Any  # for each of its columns
    blocks: Any  # of the result, each of which sums one of the segments
    segments: Any
    rooms: Any
    room_bytes: Any


def summing(form: Form, x: Buffer, g: Buffer, rooms: Rooms) -> Summing:
    inputs = patches_of(form, x, form.sources(), GROUP)
    errors = patches_of(form, g, form.targets(), GROUP)
    (_, frequency, phase), columns = np.nonzero(form.is_needed), np.arange(x.type.width)
    starts = frequency * inputs.apart + phase * x.panels * x.row_bytes, frequency * errors.apart
    return Summing(
        *(inputs, errors, x.type.width, table(columns * x.itemsize, columns * g.row_bytes)),
        *(len(frequency), table(*starts, UNLIMITED)),
        *rooms.of_size(form.patch**2 * (inputs.apart + errors.apart)),
    )


def correlate(
    e: Emitter,
    call: Int,
    /,
    result: View,
    x: View,
    g: View,
    summing: Summing,
    frames: Frames,
    tiles: Int,
    *,
    patch: int,
    side: int,
    registers: int,
) -> None:
    """The result's samples are its blocks."""
    context, inputs, errors = Context.load(e, call), summing.inputs, summing.errors
    x_panels, g_panels = _own_panels(context, inputs.panels, errors.panels)
    top, bottom = ((n * inputs.row_bytes // e.itemsize).at_most(summing.width) for n in x_panels)
    x_room = summing.rooms + context.thread * summing.room_bytes
    g_room, patches = x_room + patch**2 * inputs.apart, context.count * inputs.each
    with e.loop(*g_panels) as panel, e.loop(0, summing.blocks) as block:
        clear(e, result.at(0, panel, block, top), (bottom - top) * errors.row_bytes)
    e.use_registers(registers)
    with (
        e.loop(*frames.range(context)) as frame,
        e.loop(0, patches, GROUP) as first,
        e.when(context.goes_on(e) & (top < bottom)),
    ):
        group = first, (patches - first).at_most(GROUP)
        transform_patches(
            e, from_pixels, (patch, patch), partial(x.at, frame), inputs, x_panels, group, x_room
        )
        transform_patches(
            e,
            partial(from_errors, patch=patch),
            (side, patch),
            partial(g.at, frame),
            errors,
            g_panels,
            group,
            g_room,
        )
        with e.loop(0, summing.blocks) as block, e.loop(*g_panels) as panel:
            into, b = result.at(0, panel, block), g_room + panel * errors.row_bytes
            rows = summing.rows + top * ROW_BYTES, bottom - top
            listed = summing.segments + block * SEGMENT_BYTES, 1, group[1]
            e.invoke(tiles, into, 1, *rows, x_room, inputs.patch_bytes, b, *listed, b, 0, 0)


def _own_panels(context: Context, x: Int, g: Int) -> tuple[tuple[Int, Int], tuple[Int, Int]]:
    """This part's, of so many. It transforms all that it reads, so the wider side is cut first."""
    cuts = context.parts.at_most(x.at_least(g))
    others = context.parts // cuts
    ranges = []
    for count, is_wider in ((x, x > g), (g, x <= g)):
        pieces = is_wider.select(cuts, others)
        piece = is_wider.select(context.part % cuts, context.part // cuts)
        ranges.append(tuple((count * (piece + end) // pieces).at_most(count) for end in (0, 1)))
    return ranges[0], ranges[1]
