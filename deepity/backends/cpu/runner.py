"""A plan bound to its buffers, and run in one native call."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from deepity.backends.cpu import bands, dots, frequencies, pieces
from deepity.backends.cpu.chunks import SCRATCH_BYTES, Context
from deepity.backends.cpu.costs import Cost, cost_of, total
from deepity.backends.cpu.jit import Closure, Jit, Linker, jit_for, linking
from deepity.backends.cpu.kernels import KernelBinder
from deepity.backends.cpu.layout import Arena, Buffer, Buffers, Plain, aligned_zeros
from deepity.backends.cpu.phases import Arranger, least_split_samples, splits_samples
from deepity.backends.cpu.placement import place
from deepity.backends.cpu.threads import PART_CYCLES, POOL, SHORT_CYCLES, Trials
from deepity.backends.cpu.tiles import FEW_ROWS
from deepity.backends.cpu.transfers import Transfer
from deepity.backends.sizes import Calls, Sizes
from deepity.compiler.ir.node import SCALAR, ConstantArray, Kind, Node, Variable
from deepity.compiler.plan.plan import Plan
from deepity.interrupts import interruptibly

if TYPE_CHECKING:
    from deepity.backends.cpu.workspace import CPUWorkspace

MOST_SIZES = 8  # of call, kept ready for one program
LONG_CYCLES = 10**9  # as estimated, from which a call is run so that Ctrl-C can stop it
KERNEL_CYCLES = 100  # to start one, however small

_Entry = ctypes.CFUNCTYPE(None)  # with types for its arguments, each call would convert them


class _Context(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in Context._fields)


_NEVER_SET = ctypes.c_int64()


class _Call(NamedTuple):
    """What calls of one size have in common."""

    context: _Context
    command: int  # its address
    run: Callable[[], None]
    writers: Sequence[tuple[str, Callable[[Any], None]]]
    makers: Sequence[tuple[str, Callable[[], Any]]]  # of the results that the run itself fills
    readers: Sequence[tuple[str, Callable[[], Any]]]
    executable: _Executable


@dataclass
class Counter:
    """How often a workspace's variables have been changed."""

    count: int = 0


class CPURunner:
    """Kernels see only buffers allocated here: arguments are checked and copied in, results out."""

    def __init__(self, workspace: CPUWorkspace, plan: Plan) -> None:
        self.threads, self.writes = workspace.threads, workspace.writes
        self.jit = jit_for(workspace.target, workspace.dtype.itemsize)
        arena = Arena(workspace.target, workspace.dtype)
        shared: dict[Node | str, Buffer] = {
            name: arena.buffer(arena.form(x.type)) if x.dims is None else workspace.variables[name]
            for name, x in plan.program.owned.items()
        }
        for node in plan.buffers:
            if isinstance(node, Variable):
                shared[node] = workspace.variables[node.name]
            elif node.type.kind == Kind.SHARED:
                shared[node] = arena.buffer(arena.form(node.type))
            if isinstance(node, ConstantArray):
                Plain(shared[node]).write(node.data.array)
        self.numbers_in, self.numbers_out = (
            [(name, shared[x].array.reshape(-1).data) for name, x in ends if x.type == SCALAR]
            for ends in (plan.program.arguments.items(), plan.results.items())
        )
        allocate = partial(
            _Executable,
            plan,
            bands.fuse_rows(plan, workspace.target),
            shared,
            self.jit,
            self.threads,
        )
        self.calls = Calls(plan, allocate, _Executable.call, MOST_SIZES)
        self.updates = any(isinstance(x, Variable) for x in plan.program.assignments)

    def __call__(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        call = self.calls[arguments["batch"], arguments["steps"]]
        context, command, run, writers, makers, readers, executable = call
        for name, cell in self.numbers_in:
            cell[0] = arguments[name]
        for name, write in writers:
            write(arguments[name])
        results = {}
        for name, make in makers:
            results[name] = make()

        if POOL.size < self.threads:
            POOL.hire(self.jit, self.threads)
        preparing = self.writes.count, command
        context.mailboxes = POOL.mailboxes
        context.backwards ^= 1
        context.weights_changed = executable.prepared != preparing
        executable.prepared = None  # an interrupted call may leave them half made
        self.writes.count += self.updates
        run()
        executable.prepared = preparing

        for name, cell in self.numbers_out:
            results[name] = cell[0]
        for name, read in readers:
            results[name] = read()
        return results


class _Executable:
    """A plan with its buffers allocated, for calls up to a certain size."""

    def __init__(
        self,
        plan: Plan,
        runs: bands.Runs,
        shared: Buffers,
        jit: Jit,
        threads: int,
        capacity: Sizes,
    ) -> None:
        self.plan, self.runs, self.jit, self.threads = plan, runs, jit, threads
        self.least_split_samples = least_split_samples(plan, shared, jit.target, threads)
        is_split = splits_samples(capacity.batch, self.least_split_samples, threads)
        arena = Arena(jit.target, np.dtype(f"f{jit.itemsize}"))
        self.placement = place(plan, runs, shared, arena, capacity, threads, is_split)
        self.buffers, self.scratch = self.placement.buffers, aligned_zeros(SCRATCH_BYTES)
        self.inward, self.outward = (
            {name: Transfer(self.buffers[x], way) for name, x in ends if x.type.kind == Kind.BATCH}
            for ends, way in ((plan.program.arguments.items(), False), (plan.results.items(), True))
        )
        self.avoidable = cache(partial(dots.avoidable_transposes, plan, arena.lanes))
        self.commands: dict[Hashable, tuple[list[Closure], Linker]] = {}
        self.prepared: object = None  # for which weights, and by what, transposes were last made

    def call(self, sizes: Sizes) -> _Call:
        def arrays(nodes: Mapping[str, Node]) -> list[tuple[str, Plain]]:
            buffers = {name: self.buffers[x] for name, x in nodes.items() if x.type != SCALAR}
            return [(name, Plain(x, sizes)) for name, x in buffers.items()]

        writers = [
            (name, self.inward[name].writer(x) if name in self.inward else x.write)
            for name, x in arrays(self.plan.program.arguments)
        ]
        results, outward = arrays(self.plan.results), self.outward
        makers = [(name, outward[name].destination(x)) for name, x in results if name in outward]
        readers = [(name, x.read) for name, x in results if name not in outward]
        context = _Context(count=sizes.batch, steps=sizes.steps, parts=1, threads=self.threads)
        context.scratch, context.stop = self.scratch.ctypes.data, ctypes.addressof(_NEVER_SET)
        is_long = (cycles := self._cycles(sizes)) >= LONG_CYCLES
        commands = self._commands(sizes.batch, is_long)
        run = partial(_run_long, context, *commands) if is_long else _bound(commands[0], context)
        if cycles < 2 * PART_CYCLES:  # none of it would be handed over
            context.threads = 1
        if context.threads > 1 and cycles < SHORT_CYCLES and not is_long:
            run = Trials(run, context)
        return _Call(context, commands[0].address, run, writers, makers, readers, self)

    def _cycles(self, sizes: Sizes) -> int:
        once, each_step = (x.cycles(*sizes) for x in self._costs)
        return int(once + sizes.steps * each_step)

    @cached_property
    def _costs(self) -> list[Cost]:
        """Of the kernels outside loops, and of one step of those inside."""
        costs: list[list[Cost]] = [[], []]
        for block in self.plan.blocks:
            each = (cost_of(x, self.buffers[next(iter(x.stores))]) for x in block.kernels)
            costs[block.loop is not None] += Cost(KERNEL_CYCLES * len(block.kernels)), *each
        return list(map(total, costs))

    def _commands(self, batch: int, is_long: bool) -> list[Closure]:
        split_samples = splits_samples(batch, self.least_split_samples, self.threads)
        split_samples |= batch > min(self.placement.blocking.samples.values(), default=batch)
        in_pieces, avoided = pieces.chosen(self.plan, batch)
        avoided |= frequencies.unrepaid(self.plan, batch)
        avoided |= self.avoidable(batch <= dots.MOST_SAMPLES)
        few = batch * (batch <= FEW_ROWS)
        if (key := (split_samples, avoided, in_pieces, few, is_long)) not in self.commands:
            transfers = *self.inward.values(), *self.outward.values()
            with linking(self.jit) as linker:
                binder = KernelBinder(
                    linker,
                    self.plan,
                    self.buffers,
                    avoided,
                    in_pieces,
                    self.threads,
                    self.runs,
                    few,
                )
                arranger = Arranger(binder, split_samples, self.threads > 1, self.placement)
                commands = arranger.program(transfers, cut=is_long)
            self.commands[key] = commands, linker
        return self.commands[key][0]


def _bound(command: Closure, context: _Context) -> Callable[[], None]:
    return partial(
        _Entry(command.function), ctypes.c_void_p.from_param(command.address), ctypes.byref(context)
    )


def _run_long(context: _Context, work: Closure, update: Closure) -> None:
    """`work` changes no variable, so an interrupt may abandon it. `update` is then never begun."""
    own, stop = _Context.from_buffer_copy(context), ctypes.c_int64()

    def run() -> None:
        own.stop = ctypes.addressof(stop)
        _bound(work, own)()

    interruptibly(run, stop=lambda: setattr(stop, "value", 1))
    _bound(update, context)()
