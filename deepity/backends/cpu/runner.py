"""A plan bound to its buffers, and run in one native call."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from deepity.backends.cpu import dots
from deepity.backends.cpu.chunks import SCRATCH_BYTES, Context
from deepity.backends.cpu.intake import Intake
from deepity.backends.cpu.jit import Closure, Linker, jit_for
from deepity.backends.cpu.kernels import KernelBinder
from deepity.backends.cpu.layout import Buffer, Plain, aligned_zeros, storage_shape, unpadded
from deepity.backends.cpu.phases import Arranger, least_split_rows
from deepity.backends.cpu.threads import POOL
from deepity.memory import require_memory
from deepity.program.lifetimes import shared_storage
from deepity.program.node import SCALAR, Kind, Node
from deepity.program.plan import Plan

if TYPE_CHECKING:
    from deepity.backends.cpu.workspace import CPUWorkspace

MOST_SIZES = 8  # of call, kept ready for one program

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


class _Context(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in Context._fields)


class _Call(NamedTuple):
    """What calls of one size have in common."""

    context: _Context
    program: Closure
    run: Callable[[], None]
    writers: Sequence[tuple[str, Callable[[Any], None]]]
    readers: Sequence[tuple[str, Callable[[], Any]]]


@dataclass
class Counter:
    """How often a workspace's variables have been changed."""

    count: int = 0


class CPURunner:
    """Kernels see only buffers allocated here: arguments are checked and copied in, results out."""

    def __init__(self, workspace: CPUWorkspace, plan: Plan) -> None:
        self.plan = plan
        self.dtype, self.target, self.threads = workspace.dtype, workspace.target, workspace.threads
        self.jit = jit_for(self.target, self.dtype.itemsize)
        self.scratch = aligned_zeros(SCRATCH_BYTES, np.dtype(np.uint8))
        self.unpadded = unpadded(plan, self.target.vector_bytes // self.dtype.itemsize)
        self.avoidable = dots.avoidable_transposes(plan)
        self.storage = shared_storage(plan, apart=self.unpadded)
        self.has_frames = any(node.type.kind == Kind.FRAMES for node in self.storage)
        self.buffers: dict[Node, Buffer] = {}
        for node in plan.buffers:
            if node.op == "variable":
                self.buffers[node] = workspace.variables[node.attr[0]]
            elif node.type.kind == Kind.SHARED:
                self.buffers[node] = Buffer(node.type, self.target, self.dtype)
            if node.op == "array":
                Plain(self.buffers[node]).write(node.attr.array)
        self.numbers_in = self._numbers(plan.program.arguments)
        self.numbers_out = self._numbers(plan.results)
        self.most_rows = self.most_steps = 0
        self.calls: dict[tuple[int, int], _Call] = {}
        self.writes = workspace.writes
        self.prepared: object = None  # for which weights, and by what, transposes were last made
        self.updates = any(x.op == "variable" for x in plan.program.stages[-1].assignments)

    def __call__(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        sizes = arguments["batch"], arguments["steps"]
        context, program, run, writers, readers = self.calls.get(sizes) or self._call_for(*sizes)
        for name, cell in self.numbers_in:
            cell[0] = arguments[name]
        for name, write in writers:
            write(arguments[name])

        lock, preparing = POOL.in_use, (self.writes.count, program)
        context.backwards ^= 1
        context.weights_changed = self.prepared != preparing
        self.writes.count += self.updates
        if self.threads > 1 and lock.acquire(blocking=False):
            try:
                if POOL.size < self.threads:
                    POOL.hire(self.jit, self.threads)
                context.mailboxes, context.threads = POOL.mailboxes, self.threads
                run()
            finally:
                lock.release()
        else:
            context.threads = 1
            run()
        self.prepared = preparing

        results = {}
        for name, cell in self.numbers_out:
            results[name] = cell[0]
        for name, read in readers:
            results[name] = read()
        return results

    def _numbers(self, nodes: Mapping[str, Node]) -> list[tuple[str, Any]]:
        scalars = {name: self.buffers[x] for name, x in nodes.items() if x.type == SCALAR}
        return [(name, x.array.reshape(-1).data) for name, x in scalars.items()]

    def _call_for(self, batch: int, steps: int) -> _Call:
        if batch < 1 or steps < 0:
            raise ValueError(f"A program cannot run {steps} steps on {batch} rows.")
        if batch > self.most_rows or (self.has_frames and steps > self.most_steps):
            self._allocate(max(batch, self.most_rows), max(steps, self.most_steps, 1))
        if len(self.calls) == MOST_SIZES:
            del self.calls[next(iter(self.calls))]

        def arrays(nodes: Mapping[str, Node]) -> list[tuple[str, Plain]]:
            buffers = {name: self.buffers[x] for name, x in nodes.items() if x.type != SCALAR}
            return [(name, Plain(x, batch, steps)) for name, x in buffers.items()]

        writers = [
            (name, partial(self.intakes[name].write, x) if name in self.intakes else x.write)
            for name, x in arrays(self.plan.program.arguments)
        ]
        readers = [(name, x.read) for name, x in arrays(self.plan.results)]
        program = self._arranged(batch)
        context = _Context(count=batch, steps=steps, parts=1, scratch=self.scratch.ctypes.data)
        run = partial(_Entry(program.function), program.address, ctypes.addressof(context))
        call = self.calls[batch, steps] = _Call(context, program, run, writers, readers)
        return call

    def _allocate(self, rows: int, steps: int) -> None:
        batched = {
            node: (node.type, self.target, self.dtype, rows, steps, node not in self.unpadded)
            for node in self.storage.values()
        }
        size = sum(math.prod(storage_shape(*form)) for form in batched.values())
        recording = f", recorded over {steps:,} steps," if self.has_frames else ""
        what = f"A batch of {rows:,} rows{recording}"
        require_memory(what, size * self.dtype.itemsize, "Ask for fewer at a time.")
        self.most_rows = self.most_steps = 0  # so that a failure below is not mistaken for room
        self.calls, self.prepared = {}, None
        self.arrangements: dict[Hashable, Closure] = {}
        self.buffers |= {node: Buffer(*form) for node, form in batched.items()}
        self.buffers |= {node: self.buffers[owner] for node, owner in self.storage.items()}
        self.intakes = {
            name: Intake(self.buffers[node])
            for name, node in self.plan.program.arguments.items()
            if node.type.kind == Kind.ROWS
        }
        self.least_split_rows = least_split_rows(self.plan, self.buffers, self.threads)
        self.most_rows, self.most_steps = rows, steps

    def _arranged(self, batch: int) -> Closure:
        split_rows = batch >= self.least_split_rows
        avoided = self.avoidable if batch <= dots.MOST_ROWS else frozenset()
        if (split_rows, avoided) not in self.arrangements:
            linker = Linker(self.jit)
            binder = KernelBinder(linker, self.plan, self.buffers, avoided)
            program = Arranger(binder, split_rows, self.threads > 1).program(self.intakes.values())
            linker.link()
            self.arrangements[split_rows, avoided] = program
        return self.arrangements[split_rows, avoided]
