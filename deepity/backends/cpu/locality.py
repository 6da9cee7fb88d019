"""Which values need room for only a block of samples on each thread.

Between two sums over the batch, a thread takes one block at a time through every kernel. What is
made and finished with in such a stretch can use the same memory for each block, and so stay in
cache. The attention scores of a large batch are never all in memory.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from operator import attrgetter

from deepity.backends.cpu.target import Target
from deepity.compiler.ir.node import Argument, Carry, ConstantArray, Kind, Node, Variable
from deepity.compiler.plan.fusion import Kernel
from deepity.compiler.plan.plan import Block, Plan

MOST_BLOCK_SAMPLES, LEAST_VECTORS = 144, 32
WEIGHT_SHARE = 0.25  # of the memory that a block of samples reads, at the most
ROWS_AT_ONCE = 256  # after about this many, a product reads its weights again


def lengthen_stretches(plan: Plan) -> None:
    """Have a block of samples go on from the forward pass through a loop, and past its end."""
    _start_with_what_needs_no_samples(plan)
    for block, following in pairwise(plan.blocks):
        if block.loop:
            _postpone_sums(plan, following.kernels)
    _copy_out_vectors(plan)


def _start_with_what_needs_no_samples(plan: Plan) -> None:
    early = dict.fromkeys(plan.made_of(Variable | ConstantArray | Argument))
    for block in plan.blocks:
        block.kernels[:] = (x for x in block.kernels if x not in early)
    plan.blocks[0].kernels[:0] = early


def _postpone_sums(plan: Plan, kernels: list[Kernel]) -> None:
    runs = [list(run) for _, run in groupby(kernels, lambda kernel: kernel.type.kind)]
    if len(runs) > 1 and runs[0][0].type.kind == Kind.SHARED:
        sums, samples = runs[:2]
        if plan.used(samples).keys().isdisjoint(x for kernel in sums for x in kernel.stores):
            kernels[: len(sums) + len(samples)] = samples + sums


def _copy_out_vectors(plan: Plan) -> None:
    """A carry that is wanted later can then be local, and so out of other threads' way."""
    stretches = list(_stretches(plan))
    first, last = _spans(plan, stretches)
    numbers = {kernels[0]: number for number, kernels in enumerate(stretches)}
    number = 0
    for block, following in pairwise(plan.blocks):
        wanted = []
        for kernel in block.kernels:
            number = numbers.get(kernel, number)
            for x in kernel.stores if block.loop else ():
                is_vector = type(x) is Carry and x.type.positions == 1 and first[x] == number
                if is_vector and (last[x] > number or x not in plan.temporaries):
                    wanted.append(x)
        if wanted and not _has_meetings(block):
            following.kernels[:0] = plan.copied_out(reversed(wanted))


def _has_meetings(block: Block) -> bool:
    """Whether it is a loop in whose every step the threads must meet."""
    return bool(block.loop) and any(x.type.kind == Kind.SHARED for x in block.kernels)


def _stretches(plan: Plan) -> Iterator[list[Kernel]]:
    """Each run of kernels that work on samples, and each run of the others."""
    unbroken: list[list[Kernel]] = [[]]
    for block in plan.blocks:
        if _has_meetings(block):
            unbroken += block.kernels, []
        else:
            unbroken[-1] += block.kernels
    for kernels in unbroken:
        yield from (list(run) for _, run in groupby(kernels, attrgetter("type.kind")))


def _spans(
    plan: Plan, stretches: Iterable[list[Kernel]]
) -> tuple[dict[Node, int], dict[Node, int]]:
    """The numbers of the first and of the last stretch in which each buffer is used."""
    uses = [(x, number) for number, kernels in enumerate(stretches) for x in plan.used(kernels)]
    return dict(reversed(uses)), dict(uses)


def local_buffers(plan: Plan) -> set[Node]:
    first, last = _spans(plan, _stretches(plan))
    local = {x for x in plan.temporaries if x.type.kind == Kind.BATCH and first[x] == last[x]}
    return local - {block.running for block in plan.blocks if _has_meetings(block)}


@dataclass
class Blocking:
    """The samples in a block: for each kernel, and the most for each local buffer."""

    blocks: dict[Kernel, int] = field(default_factory=dict)
    samples: dict[Node, int] = field(default_factory=dict)


def blocking(
    plan: Plan,
    storage: dict[Node, Node],
    local: set[Node],
    banded: Container[Node],
    target: Target,
    threads: int,
    batch: int,
) -> Blocking:
    """A block has as few samples as repay reading the weights, or as many as stay in cache."""
    found = Blocking()
    for kernels in (x for x in _stretches(plan) if x[0].type.kind == Kind.BATCH):
        used = {storage[x] for x in plan.used(kernels)}
        sample_bytes = _bytes(x for x in used if x.type.kind != Kind.SHARED and x not in banded)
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
