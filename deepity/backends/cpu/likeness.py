"""Bind one of each set of like kernels. The others get copies of its closure, with their own
buffers' addresses."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from copy import copy
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from deepity.backends.cpu.elementwise import formula_of
from deepity.backends.cpu.jit import stand_in
from deepity.backends.cpu.kernels import KernelBinder
from deepity.backends.cpu.layout import Buffer
from deepity.backends.cpu.threads import Cost
from deepity.compiler.plan.fusion import Kernel

_TYPE, _FORM, _ADDRESS = map(attrgetter, ("type", "form", "address"))


class Bound(NamedTuple):
    command: int  # its address
    cost: Cost
    reads: list[Buffer]
    writes: list[Buffer]


def bind(binder: KernelBinder, kernels: Iterable[Kernel]) -> dict[Kernel, Bound]:
    alike: dict[Hashable, dict[Kernel, list[Buffer]]] = {}
    for kernel in kernels:
        reads, writes = _buffer_names(binder, kernel)
        names = reads + writes
        buffers = list(map(binder.buffers.__getitem__, names))
        places = tuple(map(names.index, names)), tuple(map(_FORM, buffers))
        alike.setdefault((places, _work(binder, kernel)), {})[kernel] = buffers
    bound, imagined = {}, copy(binder)
    for group in alike.values():
        example = next(iter(group))
        reads, writes = _buffer_names(binder, example)
        named = enumerate(reads + writes)
        imagined.buffers = {x: replace(binder.buffers[x], address=stand_in(n)) for n, x in named}
        addresses = [list(map(_ADDRESS, buffers)) for buffers in group.values()]
        commands = binder.linker.copies(imagined.command(example), addresses)
        cost, read = binder.cost(example), len(reads)
        for (kernel, buffers), command in zip(group.items(), commands, strict=True):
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
    return epilogue, anchor.op, anchor.attr, anchor.loop, inputs, known
