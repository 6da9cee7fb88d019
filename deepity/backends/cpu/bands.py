"""Fuse kernels that work row by row, as those of attention, a softmax and a norm do.

A thread takes a band of one sample's rows through all of them before it starts on the next. What
only they use needs room for just that band, so attention's scores never leave the cache.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby

from deepity.backends.cpu.target import Target
from deepity.compiler.ir.node import Kind, Node
from deepity.compiler.plan.fusion import Kernel
from deepity.compiler.plan.plan import Plan
from deepity.compiler.trace.structured import max_columns, sample_product, sum_columns

ROW_STEP, MOST_ROWS = 24, 144  # whole tiles, whether those are 4, 6 or 8 tall
CACHE_SHARE = 0.5  # of the second level, that a band fills


@dataclass(frozen=True, eq=False)
class Run:
    """Kernels that go so many rows at a time."""

    kernels: list[Kernel]
    rows: int


Runs = Mapping[Kernel, Run]  # for each kernel that is in one


def fuse_rows(plan: Plan, target: Target) -> Runs:
    """The plan is reordered, to bring each run's kernels together."""
    runs: dict[Kernel, Run] = {}
    for block in plan.blocks:
        if any(kernel.anchor and _goes_by_rows(kernel) for kernel in block.kernels):
            groups = _grouped(plan, block.kernels)
            block.kernels[:] = (kernel for group in groups for kernel in group)
            for group in (x for x in groups if len(x) > 1):
                if (rows := _band_rows(plan, group, target)) < group[0].type.positions:
                    runs |= dict.fromkeys(group, Run(group, rows))
    return runs


def together(kernels: list[Kernel], runs: Runs) -> Iterator[list[Kernel]]:
    """Each run's kernels, and each other kernel alone."""
    return (list(group) for _, group in groupby(kernels, lambda x: runs.get(x, x)))


def banded_buffers(plan: Plan, runs: Runs) -> dict[Node, int]:
    """Those that one run makes and finishes with, and the rows that each must hold."""
    if not runs:
        return {}
    users = Counter(x for group in together(plan.kernels, runs) for x in plan.used(group))
    return {
        x: run.rows
        for kernel, run in runs.items()
        for x in kernel.values
        if users[x] == 1 and x in plan.temporaries
    }


def _band_rows(plan: Plan, kernels: list[Kernel], target: Target) -> int:
    """Of even bands that fit in the cache; or all of a sample's, if that does."""
    positions = kernels[0].type.positions
    row_bytes = 4 * sum(x.type.width for x in plan.used(kernels) if x.type.kind != Kind.SHARED)
    fitting = CACHE_SHARE * target.second_cache / row_bytes
    bands = math.ceil(positions / min(MOST_ROWS, fitting)) if fitting < positions else 1
    return ROW_STEP * math.ceil(positions / bands / ROW_STEP)


def _grouped(plan: Plan, kernels: list[Kernel]) -> list[list[Kernel]]:
    """From the last back, each kernel joins the first group that must follow it, if it can."""
    groups: list[list[Kernel]] = []
    used: dict[Node, int] = {}  # by the first group to use each buffer, counted from the end
    written: dict[Node, int] = {}
    for kernel in reversed(kernels):
        reads = list(plan.homes(kernel.reads))
        following = *(used.get(x, -1) for x in kernel.stores), *(written.get(x, -1) for x in reads)
        number = max(following, default=-1)
        if number < 0 or not _may_fuse(plan, [kernel, *groups[number]]):
            number = len(groups)
            groups.append([])
        groups[number].insert(0, kernel)
        written |= dict.fromkeys(kernel.stores, number)
        used |= {x: max(number, used.get(x, 0)) for x in (*reads, *kernel.stores)}
    return groups[::-1]


def _may_fuse(plan: Plan, kernels: list[Kernel]) -> bool:
    if not all(_goes_by_rows(x) and x.type.positions == kernels[0].type.positions for x in kernels):
        return False
    read_whole = {x for kernel in kernels for x in plan.homes(kernel.inputs[1:])}
    return read_whole.isdisjoint(x for kernel in kernels for x in kernel.stores)


def _goes_by_rows(kernel: Kernel) -> bool:
    """Whether a row of its result needs only that row of all but a product's right side."""
    has_rows = kernel.type.kind == Kind.BATCH and kernel.type.positions > ROW_STEP
    return has_rows and kernel.op in (None, sum_columns, max_columns, sample_product)
