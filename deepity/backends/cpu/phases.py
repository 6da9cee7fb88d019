"""Arrange a plan's kernels into phases: stretches that threads get through without meeting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import groupby

from deepity.backends.cpu import control, pieces
from deepity.backends.cpu.bands import Run
from deepity.backends.cpu.control import Gate
from deepity.backends.cpu.costs import Cost, total
from deepity.backends.cpu.jit import Closure, Record
from deepity.backends.cpu.kernels import KernelBinder
from deepity.backends.cpu.layout import NOWHERE, Band, Buffer, Buffers
from deepity.backends.cpu.likeness import Bound, bind
from deepity.backends.cpu.locality import MOST_BLOCK_SAMPLES
from deepity.backends.cpu.placement import Placement
from deepity.backends.cpu.target import Target
from deepity.backends.cpu.threads import LOCKS, enter, fork
from deepity.backends.cpu.transfers import Transfer
from deepity.compiler.ir.node import ConstantArray, Kind, Variable
from deepity.compiler.plan.fusion import Kernel
from deepity.compiler.plan.hazards import depth_first, levels
from deepity.compiler.plan.plan import Block, Plan
from deepity.compiler.trace.structured import product

# A thread that takes its own samples reads all the weights. These many repay that, for weights
# that stay in its cache and for those that do not.
SAMPLES_FOR_CACHED, SAMPLES_FOR_STREAMED = 4, 16
LOOP_CACHES = 4
LEAST_BUSY = 0.8  # the share of the threads' time that uneven parts may leave in use


class Split(Enum):
    SAMPLES = auto()  # each thread takes some of the samples, and needs nothing from the others
    CHUNKS = auto()  # each thread takes some of the result
    WITHIN = auto()  # a loop whose threads meet during each step; it hands out its own phases


@dataclass(slots=True)
class _Work:
    """Commands that can share a phase."""

    commands: list[tuple[Closure | int, Gate]]
    split: Split
    cost: Cost
    reads: Sequence[Buffer] = ()
    writes: Sequence[Buffer] = ()
    block: int = MOST_BLOCK_SAMPLES

    @property
    def gate(self) -> Gate:
        """Open whenever any command's is."""
        return Gate(*map(min, zip(*(gate for _, gate in self.commands), strict=True)))

    @staticmethod
    def phase(work: list[_Work]) -> _Work:
        commands = [command for x in work for command in x.commands]
        cost = total([x.cost for x in work])
        return _Work(commands, work[0].split, cost, block=min([x.block for x in work]))


class Arranger:
    """With `split_samples`, each thread takes its own samples through whole loops. Without it,
    threads share each kernel's columns, which suits a few samples and large weights."""

    def __init__(
        self, binder: KernelBinder, split_samples: bool, threaded: bool, placement: Placement
    ) -> None:
        self.binder, self.placement = binder, placement
        self.closure = binder.linker.closure
        self.batch_split = Split.SAMPLES if split_samples else Split.CHUNKS
        self.threaded = threaded

    def program(self, transfers: Sequence[Transfer], cut: bool) -> list[Closure]:
        """One command; or with `cut` two, of which the first changes no variable."""
        work: list[_Work] = []
        plan, avoided = self.binder.plan, self.binder.avoided
        # What these make stays good for as long as the variables do not change.
        prepared = set(plan.made_of(Variable | ConstantArray))
        bound = bind(self.binder, (x for x in plan.kernels if x.anchor not in avoided))
        for block in plan.blocks:
            kernels: list[_Work] = []
            for run, members in groupby(block.kernels, self.binder.runs.get):
                each = [self._kernel(x, bound[x], x in prepared) for x in members if x in bound]
                kernels += [self._in_bands(run, each)] if run else each
            work += kernels if block.loop is None else [self._loop(block, kernels)]
        work = self._with_transfers(work, transfers)
        parts = [work]
        if cut:
            named = self.binder.buffers.items()
            lasting = plan.program.variables
            variables = {x for name, x in named if isinstance(name, Variable) or name in lasting}
            update = next((i for i, x in enumerate(work) if variables & {*x.writes}), len(work))
            parts = [work[:update], work[update:]]
        return [self.closure(enter, self._in_phases(part)) for part in parts]

    def _with_transfers(self, work: list[_Work], transfers: Sequence[Transfer]) -> list[_Work]:
        """An argument comes just before its first use, and a result goes just after its last."""
        ends = {transfer.buffer for transfer in transfers}
        uses = [
            (x, at) for at, w in enumerate(work) for x in ends.intersection((*w.reads, *w.writes))
        ]
        first, last = dict(reversed(uses)), {x: at + 1 for x, at in uses}
        before: dict[int, list[_Work]] = {}
        for transfer in transfers:
            command, buffer = transfer.command(self.binder.linker), transfer.buffer
            cost = Cost(per_sample=buffer.type.positions * buffer.type.width // 2)
            used = ([buffer], []) if transfer.is_outward else ([], [buffer])
            place = (last if transfer.is_outward else first).get(buffer, 0)
            before.setdefault(place, []).append(
                _Work([(command, Gate())], self.batch_split, cost, *used)
            )
        for place in sorted(before, reverse=True):
            work[place:place] = before[place]
        return work

    def _kernel(self, kernel: Kernel, bound: Bound, is_prepared: bool) -> _Work:
        gate = Gate(kernel.first_step, kernel.spare_steps, int(is_prepared))
        return _Work(
            [(bound.command, gate)],
            self.batch_split if kernel.type.kind == Kind.BATCH else Split.CHUNKS,
            bound.cost,
            bound.reads,
            bound.writes,
            self.placement.blocking.blocks.get(kernel, MOST_BLOCK_SAMPLES),
        )

    def _in_bands(self, run: Run, work: list[_Work]) -> _Work:
        whole, band = _Work.phase(work), Band(run.rows, self.placement.band_pitch)
        fields = self._sequence(whole.commands), run.kernels[0].type.positions, band
        whole.commands = [(self.closure(control.row_bands, *fields), whole.gate)]
        whole.reads = [buffer for x in work for buffer in x.reads]
        whole.writes = [buffer for x in work for buffer in x.writes]
        return whole

    def _loop(self, block: Block, body: list[_Work]) -> _Work:
        assert block.loop
        reads = [buffer for work in body for buffer in work.reads]
        if all(work.split is Split.SAMPLES for work in body):
            order = depth_first((work.reads, work.writes) for work in body)
            step = self._sequence([command for at in order for command in body[at].commands])
            split, cost = (
                Split.SAMPLES,
                Cost(per_sample_step=sum(work.cost.per_sample for work in body)),
            )
        else:
            step, split, cost = self._in_phases(body), Split.WITHIN, Cost()
        running = self.binder.buffer(block.running).view() if block.running else NOWHERE
        loop = self.closure(control.repeat, step, int(block.loop.reverse), running)
        return _Work(
            [(loop, Gate())],
            split,
            cost,
            reads,
            [buffer for work in body for buffer in work.writes],
            block=body[0].block if body else MOST_BLOCK_SAMPLES,
        )

    def _in_phases(self, work: list[_Work]) -> Closure:
        phases: list[_Work] = []
        for split, run in groupby(work, lambda x: x.split):
            if split is Split.WITHIN:
                phases += run
            elif split is Split.SAMPLES:
                phases.append(_Work.phase(list(run)))
            else:
                side_by_side = levels(run, lambda x: (x.reads, x.writes))
                phases += map(_Work.phase, side_by_side)
        return self._sequence([(self._dispatched(phase), phase.gate) for phase in phases])

    def _sequence(
        self, commands: Sequence[tuple[Closure | int, Gate]], independent: bool = False
    ) -> Closure:
        return self.closure(control.sequence, Record(commands), len(commands), independent)

    def _dispatched(self, work: _Work) -> Closure:
        command = self._sequence(work.commands, independent=work.split is Split.CHUNKS)
        if work.split is Split.SAMPLES:
            command = self.closure(control.sample_blocks, command, work.block)
        if not self.threaded or work.split is Split.WITHIN:
            return command
        return self.closure(fork, command, work.cost, LOCKS)


def splits_samples(batch: int, least: int, threads: int) -> bool:
    """A few samples must also go evenly enough."""
    return batch >= least and batch >= LEAST_BUSY * threads * math.ceil(batch / threads)


def least_split_samples(plan: Plan, buffers: Buffers, target: Target, threads: int) -> int:
    """The batch from which threads divide the samples, and not each product's columns."""
    divisible: set[Buffer] = set()
    whole: set[Buffer] = set()
    rows: dict[Buffer, int] = {}  # that each weight serves, in one sample
    for kernel in plan.kernels:
        if kernel.anchor and kernel.op is product:
            weights = buffers[plan.home(kernel.inputs[1])]
            rows[weights] = math.prod(kernel.anchor.window.slid)
            has_enough = weights.panels * kernel.type.positions >= threads
            (divisible if has_enough else whole).add(weights)
    spared, left = (sum(x.nbytes for x in each) for each in (divisible, whole))
    served = sum(x.nbytes * count for x, count in rows.items())
    # Threads that share a loop's products meet at every step, which is worth some streaming.
    room = target.second_cache * (LOOP_CACHES if any(x.loop for x in plan.blocks) else 1)
    each = SAMPLES_FOR_STREAMED if spared > max(room, left) else SAMPLES_FOR_CACHED
    share = (spared + left) / max(1, served)
    least = math.ceil(each * share) * threads
    if split := sum(buffers[x].nbytes for x in plan.buffers if x.op.base is pieces.split_weights):
        # The matrix unit needs twice the rows, in a batch that is large enough to use it.
        each = 2 * (SAMPLES_FOR_STREAMED if split > target.second_cache else SAMPLES_FOR_CACHED)
        if each * threads > pieces.LEAST_ROWS[pieces.PIECES]:
            least = max(least, math.ceil(each * share) * threads)
    return least if threads > 1 else 0
