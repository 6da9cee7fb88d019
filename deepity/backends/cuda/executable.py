"""A plan with its buffers allocated and its kernels compiled, for calls up to a certain size."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from deepity.backends.base import Array
from deepity.backends.cuda.layout import (
    LANES,
    MOST_PACKS,
    bundled_reads,
    listed_reads,
    padded,
    pitch,
    stored,
    table_of,
)
from deepity.backends.cuda.routines import Library, Tiles
from deepity.backends.cuda.schedule import Grouped, Job, Persistent, Scheduler
from deepity.backends.cuda.source import launch_source, routine_source
from deepity.backends.sizes import Sizes
from deepity.compiler.ir.node import ConstantArray, Kind, Node, Type, Variable
from deepity.compiler.ir.tables import Table, Window
from deepity.compiler.plan.lifetimes import Order, shared_storage
from deepity.compiler.plan.plan import Block, Plan
from deepity.compiler.trace.structured import outer
from deepity.interrupts import HeldInterrupt

if TYPE_CHECKING:
    from deepity.backends.cuda.device import Device

STEPS_BETWEEN_LOOKS = 16  # at whether any sample is still running
STEPS_PER_LAUNCH = 2048  # of a persistent loop, since Ctrl-C cannot stop a launch
MEMORY_ADVICE = 'Use a smaller batch or network, free some of its memory, or use device="cpu".'
_LAUNCH = struct.Struct("2Q6I")  # as in launches.cuh
_PER_SAMPLE = Type(Kind.BATCH, 1, 1)


class Operand(NamedTuple):
    """One of cuBLAS's matrices, stored by rows."""

    address: int
    pitch: int
    transposed: bool = False


class Gemm(NamedTuple):
    """A product for cuBLAS: (rows x depth) by (depth x columns)."""

    x: Operand
    y: Operand
    result: Operand
    rows: int
    columns: int
    depth: int
    dtype: np.dtype[Any]
    low_precision: bool


class _Product(NamedTuple):
    """Work for cuBLAS, ahead of the launch that holds its epilogue."""

    job: Job
    result: int


@dataclass
class _Launch:
    form: Grouped | Persistent
    source: str
    table: int
    entries: int
    shared_bytes: int
    products: list[_Product]


class Executable:
    def __init__(
        self,
        device: Device,
        plan: Plan,
        variables: Mapping[str, Array],
        dtype: np.dtype[Any],
        mixed: bool,
        capacity: Sizes,
    ) -> None:
        self.device, self.plan, self.dtype, self.capacity = device, plan, dtype, capacity
        self._kept: list[Array] = []
        self._tables: dict[tuple[Table | Window, bool, int], int] = {}
        scheduled = Scheduler(plan, capacity, dtype.itemsize, mixed, device.limits).launches()
        # Memory is shared only between launches, so that sharing holds no kernel back.
        order = [[[job.kernel for job in form.jobs] for form in forms] for forms in scheduled]
        self.buffers = self._allocated(variables, order)
        self._blocks = [
            (block, [self._bound(form) for form in forms])
            for block, forms in zip(plan.blocks, scheduled, strict=True)
        ]
        self._functions = device.compile(
            {launch.source for _, launches in self._blocks for launch in launches}
        )
        looped = [(block, x) for block, x in self._blocks if block.loop and not _is_persistent(x)]
        self.launches_per_step = sum(len(launches) for _, launches in looped)
        self.waits_for_the_host = any(self._running(block) is not None for block, _ in looped)

    def address(self, buffer: Node) -> int:
        return self.device.address(self.buffers[buffer])

    def run(self, sizes: Sizes) -> None:
        """Queue every launch. Only the last block changes variables."""
        *earlier, (last, launches) = self._blocks
        for block, its_launches in earlier:
            self._run_block(block, its_launches, sizes)
        with HeldInterrupt():
            self._run_block(last, launches, sizes)

    def _run_block(self, block: Block, launches: list[_Launch], sizes: Sizes) -> None:
        is_persistent, running = _is_persistent(launches), self._running(block)
        stride = STEPS_PER_LAUNCH if is_persistent else 1
        for done in range(0, sizes.steps if block.loop else 1, stride):
            if done and (is_persistent or done % STEPS_BETWEEN_LOOKS == 0):
                if running is not None and not self.device.download(running)[: sizes.batch].any():
                    break
                if is_persistent:
                    self.device.wait()
            for launch in launches:
                self._launch(launch, block, sizes, done)

    def _running(self, block: Block) -> Array | None:
        flags = block.running
        return self.buffers[flags] if flags and flags.type == _PER_SAMPLE else None

    def _launch(self, launch: _Launch, block: Block, sizes: Sizes, done: int) -> None:
        reverse = block.loop is not None and block.loop.reverse
        blocks, repeats, running = launch.entries, 1, 0
        if isinstance(launch.form, Persistent):
            blocks = sizes.samples(launch.form.jobs[0].kernel.type)
            if launch.form.repeats:
                repeats, flags = min(sizes.steps - done, STEPS_PER_LAUNCH), self._running(block)
                running = 0 if flags is None else self.device.address(flags)
        kernels = (job.kernel for job in launch.form.jobs)
        if repeats == 1 and not any(kernel.is_due(done, sizes.steps) for kernel in kernels):
            return
        for product in launch.products:
            if product.job.kernel.is_due(done, sizes.steps):
                self._multiply(product, sizes, sizes.steps - 1 - done if reverse else done)
        settings = _LAUNCH.pack(
            launch.table, running, launch.entries, *sizes, repeats, done, reverse
        )
        kernel = self._functions[launch.source]
        self.device.launch(kernel, blocks, launch.shared_bytes, settings, launch.form.starts_early)

    def _multiply(self, product: _Product, sizes: Sizes, step: int) -> None:
        anchor = product.job.kernel.anchor
        assert anchor
        x, y = (self._operand(arg, sizes, step) for arg in anchor.args)
        rows, depth = stored(sizes, anchor.args[0].type)[0], anchor.args[0].type.width
        if anchor.op is outer:
            x, rows, depth = x._replace(transposed=True), depth, rows
        result = Operand(product.result, pitch(anchor.type.width))
        low_precision = product.job.routine.problem.low_precision
        self.device.multiply(
            Gemm(x, y, result, rows, anchor.type.width, depth, self.dtype, low_precision)
        )

    def _operand(self, value: Node, sizes: Sizes, step: int) -> Operand:
        buffer, (rows, columns) = self.plan.home(value), stored(sizes, value.type)
        skipped = step * rows * columns if buffer.type.kind > value.type.kind else 0
        return Operand(self.address(buffer) + skipped * self.dtype.itemsize, columns)

    def _allocated(self, variables: Mapping[str, Array], order: Order) -> dict[Node, Array]:
        storage = shared_storage(self.plan, order)
        buffers: dict[Node, Array] = {
            x: variables[x.name] for x in storage if isinstance(x, Variable)
        }
        shapes = {x: stored(self.capacity, x.type) for x in storage.values() if x not in buffers}
        needed = sum(map(math.prod, shapes.values())) * self.dtype.itemsize
        if needed > (free := self.device.free_memory()):
            raise MemoryError(
                f"This call needs {needed / 1e9:.3g} GB, but the GPU has {free / 1e9:.3g} GB free. "
                + MEMORY_ADVICE
            )
        largest = max(
            (math.prod(stored(self.capacity, x.type)) for x in self.plan.buffers), default=0
        )
        if largest > MOST_PACKS * LANES:
            raise MemoryError(
                f"An array on the GPU may have {MOST_PACKS * LANES:,} elements, but this call "
                f"needs one of {largest:,}. Use a smaller batch or layer, or fewer steps."
            )
        for node, shape in shapes.items():
            buffers[node] = self.device.zeros(shape, self.dtype)
            if isinstance(node, ConstantArray):
                self.device.write(buffers[node], padded(node.data.array, self.dtype))
        return {node: buffers[owner] for node, owner in storage.items()}

    def _bound(self, form: Grouped | Persistent) -> _Launch:
        """Write a launch's table: see launches.cuh."""
        texts = [routine_source(job, self.plan) for job in form.jobs]
        routines = sorted(set(texts))
        is_grouped = isinstance(form, Grouped)
        cycles = [job.routine.block_cycles() if is_grouped else np.zeros(1) for job in form.jobs]
        count = sum(map(len, cycles))
        entries = []
        words: list[int] = []
        products: list[_Product] = []
        for job, text, blocks in zip(form.jobs, texts, map(len, cycles), strict=True):
            entries.append(np.arange(blocks) << 32 | count + len(words))
            words += [routines.index(text), job.kernel.spare_steps << 32 | job.kernel.first_step]
            words += self._anchor_words(job, blocks, products)
            words += [self.address(self.plan.home(x)) for x in job.kernel.operands]
            words += map(self.address, job.kernel.stores)
        # The slowest blocks start first, so that the processors finish together.
        ordered = np.concatenate(entries)[np.argsort(-np.concatenate(cycles), kind="stable")]
        return _Launch(
            form,
            launch_source(type(form).__name__.lower(), routines, self.dtype),
            self._keep(self.device.upload(np.concatenate([ordered, words]))),
            count,
            max(job.routine.shared_bytes for job in form.jobs),
            products,
        )

    def _anchor_words(self, job: Job, blocks: int, products: list[_Product]) -> list[int]:
        """A job's splits, x, y, table, partials and arrivals."""
        anchor, routine, zeros = job.kernel.anchor, job.routine, self.device.zeros
        splits, x, y, reads, partials, arrivals = 1, 0, 0, 0, 0, 0
        if anchor and isinstance(routine, Library):
            x = y = self._keep(zeros(stored(self.capacity, anchor.type), self.dtype))
            products.append(_Product(job, x))
        elif anchor:
            x, y = (self.address(self.plan.home(anchor.args[index])) for index in (0, -1))
        if anchor and (table := table_of(anchor)):
            bundle = routine.bundle if isinstance(routine, Tiles) else 0
            if (key := (table, routine.compact, bundle)) not in self._tables:
                listed = bundled_reads(anchor.window, bundle) if bundle else listed_reads(*key[:2])
                self._tables[key] = self._keep(self.device.upload(listed))
            reads = self._tables[key]
        if isinstance(routine, Tiles) and (splits := routine.splits) > 1:
            partials = self._keep(zeros((blocks, routine.height * routine.width), self.dtype))
            arrivals = self._keep(zeros((blocks // splits,), np.dtype(np.uint32)))
        return [splits, x, y, reads, partials, arrivals]

    def _keep(self, array: Array) -> int:
        """Tables and graphs hold addresses, which keep nothing alive."""
        self._kept.append(array)
        return self.device.address(array)


def _is_persistent(launches: list[_Launch]) -> bool:
    """Whether a loop is a single launch."""
    return any(isinstance(x.form, Persistent) and x.form.repeats for x in launches)
