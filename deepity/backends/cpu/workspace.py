"""Variables in panel layout, and programs bound to them."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepity.backends.base import Backend, Runner, Workspace
from deepity.backends.cpu.bfloat16 import pack_coarse_operands
from deepity.backends.cpu.chunks import SCRATCH_BYTES, Context
from deepity.backends.cpu.intake import Intake
from deepity.backends.cpu.jit import Closure, Linker, jit_for
from deepity.backends.cpu.kernels import KernelBinder
from deepity.backends.cpu.layout import Buffer, aligned_zeros, storage_shape
from deepity.backends.cpu.phases import Arranger
from deepity.backends.cpu.target import Target
from deepity.backends.cpu.threads import MAX_THREADS, POOL, default_threads
from deepity.memory import require_memory
from deepity.program.lifetimes import shared_storage
from deepity.program.node import SCALAR, Kind, Node, Type
from deepity.program.plan import Plan
from deepity.program.program import Program

ROWS_PER_THREAD = 4  # with fewer, threads share each product's weights instead of the batch

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


class _Context(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in Context._fields)


@dataclass
class _Counter:
    """How often a workspace's variables have been changed."""

    count: int = 0


@dataclass(frozen=True)
class CPUBackend(Backend):
    """Generated kernels. Results do not depend on the number of threads.

    By default there is one thread for each core that the process may use, capped by
    OMP_NUM_THREADS.
    """

    threads: int | None = None
    target: Target | None = None

    def __post_init__(self) -> None:
        if self.threads is not None and not 1 <= self.threads <= MAX_THREADS:
            raise ValueError(f"threads must be from 1 to {MAX_THREADS}, not {self.threads}.")

    def workspace(self, dtype: str) -> Workspace:
        return CPUWorkspace(dtype, self.target or Target.host(), self.threads or default_threads())


class CPUWorkspace(Workspace):
    def __init__(self, dtype: str, target: Target, threads: int) -> None:
        super().__init__(dtype)
        self.target = target
        self.threads = threads
        self.coarse_products = dtype == "mixed" and target.bfloat16 is not None
        self.variables: dict[str, Buffer] = {}
        self.writes = _Counter()

    def store(self, name: str, matrix: NDArray[Any]) -> None:
        if name not in self.variables:
            self.variables[name] = Buffer(Type(Kind.SHARED, *matrix.shape), self.target, self.dtype)
        self.writes.count += 1
        self.variables[name].write(matrix)

    def fetch(self, name: str) -> NDArray[Any]:
        return self.variables[name].read()

    def runner(self, program: Program) -> Runner:
        plan = Plan(program)
        pack_coarse_operands(plan)
        return _Runner(self, plan)


class _Runner:
    """Kernels see only buffers allocated here: arguments are checked and copied in, results out."""

    def __init__(self, workspace: CPUWorkspace, plan: Plan) -> None:
        self.plan = plan
        self.dtype, self.target, self.threads = workspace.dtype, workspace.target, workspace.threads
        self.jit = jit_for(self.target, self.dtype.itemsize)
        self.scratch = aligned_zeros(SCRATCH_BYTES, np.dtype(np.uint8))
        self.context = _Context(parts=1, scratch=self.scratch.ctypes.data)
        self.context_address = ctypes.addressof(self.context)
        self.storage = shared_storage(plan)
        self.has_frames = any(node.type.kind == Kind.FRAMES for node in self.storage)
        self.buffers: dict[Node, Buffer] = {}
        for node in plan.buffers:
            if node.op == "variable":
                self.buffers[node] = workspace.variables[node.attr[0]]
            elif node.type.kind == Kind.SHARED:
                self.buffers[node] = Buffer(node.type, self.target, self.dtype)
            if node.op == "array":
                self.buffers[node].write(node.attr.array)
        self.most_rows = self.most_steps = 0
        self.writes, self.prepared_at = workspace.writes, -1
        self.updates = any(x.op == "variable" for x in plan.program.stages[-1].assignments)

    def __call__(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        batch, steps = arguments["batch"], arguments["steps"]
        if batch < 1 or steps < 0:
            raise ValueError(f"A program cannot run {steps} steps on {batch} rows.")
        if batch > self.most_rows or (self.has_frames and steps > self.most_steps):
            self._allocate(max(batch, self.most_rows), max(steps, self.most_steps, 1))
        for name, cell in self.scalar_arguments:
            cell[0] = arguments[name]
        for name, buffer in self.array_arguments:
            buffer.write(arguments[name], batch, steps)

        split_rows = batch >= ROWS_PER_THREAD * self.threads or self.threads == 1
        entry, program = self.entries.get(split_rows) or self._arrange(split_rows)
        context, lock = self.context, POOL.in_use
        context.count, context.steps, context.threads = batch, steps, 1
        context.backwards ^= 1
        context.weights_changed = self.prepared_at != self.writes.count
        prepared_at = self.writes.count
        self.writes.count += self.updates
        if self.threads > 1 and lock.acquire(blocking=False):
            try:
                if POOL.size < self.threads:
                    POOL.hire(self.jit, self.threads)
                context.mailboxes, context.threads = POOL.mailboxes, self.threads
                entry(program.address, self.context_address)
            finally:
                lock.release()
        else:
            entry(program.address, self.context_address)

        self.prepared_at = prepared_at

        results = {name: cell[0] for name, cell in self.scalar_results}
        for name, buffer in self.array_results:
            results[name] = buffer.read(batch, steps)
        return results

    def _allocate(self, rows: int, steps: int) -> None:
        batched = set(self.storage.values())
        size = sum(
            math.prod(storage_shape(node.type, self.target, self.dtype, rows, steps))
            for node in batched
        )
        recording = f", recorded over {steps:,} steps," if self.has_frames else ""
        what = f"A batch of {rows:,} rows{recording}"
        require_memory(what, size * self.dtype.itemsize, "Ask for fewer at a time.")
        self.most_rows = self.most_steps = 0  # so that a failure below is not mistaken for room
        self.entries: dict[bool, tuple[Any, Closure]] = {}
        for node in batched:
            self.buffers[node] = Buffer(node.type, self.target, self.dtype, rows, steps)
        self.buffers |= {node: self.buffers[owner] for node, owner in self.storage.items()}
        self.scalar_arguments, arrays = self._ports(self.plan.program.arguments)
        self.intakes = {name: Intake(x) for name, x in arrays if x.type.kind == Kind.ROWS}
        self.array_arguments = [(name, self.intakes.get(name, x)) for name, x in arrays]
        self.scalar_results, self.array_results = self._ports(self.plan.program.results)
        self.most_rows, self.most_steps = rows, steps

    def _ports(
        self, nodes: Mapping[str, Node]
    ) -> tuple[list[tuple[str, Any]], list[tuple[str, Buffer]]]:
        buffers = [(name, self.buffers[node]) for name, node in nodes.items()]
        scalars = [(name, x.array.reshape(-1).data) for name, x in buffers if x.type == SCALAR]
        return scalars, [(name, x) for name, x in buffers if x.type != SCALAR]

    def _arrange(self, split_rows: bool) -> tuple[Any, Closure]:
        linker = Linker(self.jit)
        binder = KernelBinder(linker, self.plan, self.buffers)
        program = Arranger(binder, split_rows, self.threads > 1).program(self.intakes.values())
        linker.link()
        self.entries[split_rows] = _Entry(program.function), program
        return self.entries[split_rows]
