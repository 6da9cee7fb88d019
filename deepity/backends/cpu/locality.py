"""Which values need room for only a block of samples on each thread.

Between two sums over the batch, a thread takes one block at a time through every kernel. What is
made and finished with in such a stretch can use the same memory for each block, and so stay in
cache. The attention scores of a large batch are never all in memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from deepity.backends.cpu.target import Target
from deepity.compiler.ir.node import Argument, Carry, ConstantArray, Kind, Node, Variable
from deepity.compiler.plan.fusion import Kernel
from deepity.compiler.plan.plan import Plan

MOST_BLOCK_SAMPLES, LEAST_VECTORS = 144, 32
WEIGHT_SHARE = 0.25  # of the memory that a block of samples reads, at the most
ROWS_AT_ONCE = 256  # after about this many, a product reads its weights again
_GIVEN = Variable | ConstantArray | Argument


def lengthen_stretches(plan: Plan) -> None:
    """Have a block of samples go on from the forward pass through a loop, and past its end."""
    _start_with_what_needs_no_samples(plan)
    for block, following in pairwise(plan.blocks):
        if block.loop:
            _postpone_sums(plan, following.kernels)
    _copy_out_vectors(plan)


def _start_with_what_needs_no_samples(plan: Plan) -> None:
    known: set[Node] = set()
    early: dict[Kernel, None] = {}
    for block in (x for x in plan.blocks if not x.loop):
        for kernel in (x for x in block.kernels if x.type.kind == Kind.SHARED):
            if all(buffer is value for buffer, value in kernel.stores.items()) and all(
                x in known or (x.type.kind == Kind.SHARED and isinstance(x, _GIVEN))
                for x in kernel.reads
            ):
                early[kernel] = None
                known.update(kernel.stores)
        block.kernels[:] = (x for x in block.kernels if x not in early)
    plan.blocks[0].kernels[:0] = early


def _postpone_sums(plan: Plan, kernels: list[Kernel]) -> None:
    runs = [list(run) for _, run in groupby(kernels, lambda kernel: kernel.type.kind)]
    if len(runs) > 1 and runs[0][0].type.kind == Kind.SHARED:
        sums, samples = runs[:2]
        if _used(plan, samples).isdisjoint(x for kernel in sums for x in kernel.stores):
            kernels[: len(sums) + len(samples)] = samples + sums


def _copy_out_vectors(plan: Plan) -> None:
    """A carry that is wanted later can then be local, and so out of other threads' way."""
    spans = _spans(plan)
    for block, following in pairwise(plan.blocks):
        if block.loop and all(x.type.kind == Kind.BATCH for x in block.kernels):
            for kernel in block.kernels:
                for x in (x for x in kernel.stores if type(x) is Carry and x.type.positions == 1):
                    starts_here = spans[x][0] == spans[kernel][0]
                    if starts_here and (len(spans[x]) > 1 or x not in plan.temporaries):
                        following.kernels.insert(0, plan.copied_out(x))


def _stretches(plan: Plan) -> Iterator[list[Kernel]]:
    stretch: list[Kernel] = []
    for block in plan.blocks:
        meets = block.loop and any(x.type.kind == Kind.SHARED for x in block.kernels)
        for kernel in [None, *block.kernels, None] if meets else block.kernels:
            if kernel and kernel.type.kind == Kind.BATCH:
                stretch.append(kernel)
            else:
                yield from (stretch, [kernel] if kernel else [])
                stretch = []
    yield stretch


def _used(plan: Plan, kernels: list[Kernel]) -> set[Node]:
    return {plan.home(x) for kernel in kernels for x in (*kernel.reads, *kernel.stores)}


def _spans(plan: Plan) -> dict[Node | Kernel, list[int]]:
    """The numbers of the stretches in which each buffer is used, and each kernel runs."""
    spans: dict[Node | Kernel, list[int]] = {}
    for number, kernels in enumerate(_stretches(plan)):
        used: list[Node | Kernel] = [*_used(plan, kernels), *kernels]
        for x in used:
            spans.setdefault(x, []).append(number)
    return spans


def local_buffers(plan: Plan) -> set[Node]:
    spans = _spans(plan)
    local = {x for x in plan.temporaries if x.type.kind == Kind.BATCH and len(spans[x]) == 1}
    meeting = (x for x in plan.blocks if any(k.type.kind == Kind.SHARED for k in x.kernels))
    return local - {block.running for block in meeting}


@dataclass
class Blocking:
    """The samples in a block: for each kernel, and the most for each local buffer."""

    blocks: dict[Kernel, int] = field(default_factory=dict)
    samples: dict[Node, int] = field(default_factory=dict)


def blocking(
    plan: Plan,
    storage: dict[Node, Node],
    local: set[Node],
    target: Target,
    threads: int,
    batch: int,
) -> Blocking:
    """A block has as few samples as repay reading the weights, or as many as stay in cache."""
    found = Blocking()
    for kernels in (x for x in _stretches(plan) if x and x[0].type.kind == Kind.BATCH):
        used = {storage[x] for x in _used(plan, kernels)}
        sample_bytes = _bytes(x for x in used if x.type.kind != Kind.SHARED)
        fitting = max(
            math.ceil(2 * target.second_cache / sample_bytes), _repaying(kernels, sample_bytes)
        )
        has_vectors = all(kernel.type.positions == 1 for kernel in kernels)
        least = min(batch, LEAST_VECTORS * has_vectors)
        block = max(least, min(MOST_BLOCK_SAMPLES, math.ceil(batch / threads), fitting))
        found.blocks |= dict.fromkeys(kernels, block)
        for x in used & local:
            found.samples[x] = max(found.samples.get(x, 0), block)
    return found


def _repaying(kernels: list[Kernel], sample_bytes: int) -> int:
    """The fewest samples that repay reading the weights, of those that more samples would share."""
    sharers: dict[Node, int] = {}
    for kernel in kernels:
        rows = min(x.positions for x in (kernel.type, *(x.type for x in kernel.inputs[:1])))
        sharers |= {
            x: math.ceil(ROWS_AT_ONCE / rows) for x in kernel.inputs if x.type.kind == Kind.SHARED
        }
    samples, size = 0, _bytes(sharers)
    for most, weights in groupby(sorted(sharers, key=sharers.__getitem__), sharers.__getitem__):
        if (enough := math.ceil(size / (WEIGHT_SHARE * sample_bytes))) <= most:
            return max(samples, enough)
        samples, size = most, size - _bytes(weights)
    return samples


def _bytes(buffers: Iterable[Node]) -> int:
    return sum(4 * x.type.positions * x.type.width for x in buffers)
