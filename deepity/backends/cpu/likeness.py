"""Bind one of each set of like kernels. The others get copies of its closure, with their own
buffers' addresses."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from copy import copy
from dataclasses import replace
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from deepity.backends.cpu.costs import Cost, cost_of
from deepity.backends.cpu.elementwise import formula_of
from deepity.backends.cpu.jit import Closure, stand_in
from deepity.backends.cpu.kernels import KernelBinder
from deepity.backends.cpu.layout import Buffer
from deepity.compiler.plan.fusion import Kernel

_TYPE, _FORM, _ADDRESS = map(attrgetter, ("type", "form", "address"))


class Bound(NamedTuple):
    command: int  # its address
    cost: Cost
    reads: list[Buffer]
    writes: list[Buffer]


def bind(binder: KernelBinder, kernels: Iterable[Kernel]) -> dict[Kernel, Bound]:
    alike: dict[Hashable, tuple[Closure, dict[Kernel, list[Buffer]]]] = {}
    bound, imagined = {}, copy(binder)
    for kernel in kernels:
        reads, writes = _buffer_names(binder, kernel)
        names = reads + writes
        buffers = list(map(binder.buffers.__getitem__, names))
        places = dict(zip(names, count()))  # which shows those that are one buffer
        key = _work(binder, kernel), *map(places.get, names), *map(_FORM, buffers)
        if (group := alike.get(key)) is None:
            stand_ins = (replace(x, address=stand_in(slot)) for slot, x in enumerate(buffers))
            imagined.buffers = dict(zip(names, stand_ins, strict=True))
            group = alike[key] = imagined.command(kernel), {}
        group[1][kernel] = buffers
    for closure, members in alike.values():
        example = next(iter(members))
        read = len(_buffer_names(binder, example)[0])
        cost = cost_of(example, members[example][read])
        addresses = [list(map(_ADDRESS, buffers)) for buffers in members.values()]
        commands = binder.linker.copies(closure, addresses)
        for (kernel, buffers), command in zip(members.items(), commands, strict=True):
            bound[kernel] = Bound(command, cost, buffers[:read], buffers[read:])
    return bound


def _buffer_names(binder: KernelBinder, kernel: Kernel) -> tuple[list[Hashable], list[Hashable]]:
    """Of those that it reads, and of those that it writes."""
    reads = list(map(binder.original, kernel.reads)) if binder.avoided else kernel.reads
    own_reads, own_writes = kernel.owned
    return [*binder.plan.homes(reads), *own_reads], [*kernel.stores, *own_writes]


def _work(binder: KernelBinder, kernel: Kernel) -> Hashable:
    """All that a binder may look at, apart from the buffers."""
    run = binder.runs.get(kernel)
    anchor, epilogue = kernel.anchor, (kernel.type, run and run.rows, formula_of(kernel))
    if anchor is None:
        return epilogue
    inputs = *map(_TYPE, anchor.args), *map(binder.avoided.__contains__, anchor.args)
    known = kernel.anchor_step, kernel.at_rest is None, kernel.zero_frames
    return epilogue, anchor in binder.in_pieces, anchor.op, anchor.attr, anchor.loop, inputs, known
