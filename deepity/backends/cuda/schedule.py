"""Arrange a plan's kernels into as few launches as pays.

A grouped launch has kernels that need nothing from each other, side by side. In a persistent one,
each block takes a sample through a run of kernels, or through a whole loop.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from deepity.backends.cuda.routines import (
    L1_LATENCY,
    L2_LATENCY,
    Fold,
    Limits,
    Problem,
    Routine,
    Tiles,
    fastest,
    folds,
)
from deepity.backends.sizes import Sizes
from deepity.compiler.ir.node import SCALAR, Kind, Node
from deepity.compiler.plan.fusion import Kernel
from deepity.compiler.plan.hazards import levels
from deepity.compiler.plan.plan import Block, Plan
from deepity.compiler.plan.wavefront import NEVER
from deepity.compiler.trace.structured import low_precision_product, outer

LAUNCH_CYCLES = 1800
L1_BYTES = 128 * 1024


class Job(NamedTuple):
    kernel: Kernel
    routine: Routine


@dataclass(frozen=True)
class Grouped:
    jobs: list[Job]
    starts_early: bool  # it may be set up on the GPU while the launch before it still runs


@dataclass(frozen=True)
class Persistent:
    jobs: list[Job]
    repeats: bool = False  # it is the whole of a loop
    starts_early = False


class Scheduler:
    """Equal operations get one routine throughout, since a routine fixes the order of their sums.
    A prediction that is made again from the same states then leaves an error of exactly zero."""

    def __init__(
        self, plan: Plan, sizes: Sizes, itemsize: int, mixed: bool, limits: Limits
    ) -> None:
        self.plan = plan
        self.limits = limits
        self.problems: dict[Kernel, Problem] = {}
        self.routines: dict[Problem, Routine] = {}
        alike: dict[Hashable, Problem] = {}
        for kernel in plan.kernels:
            anchor = kernel.anchor
            key = kernel.type, anchor and (anchor.op, anchor.attr, *(x.type for x in anchor.args))
            problem = Problem(kernel.type, anchor, sizes, itemsize, mixed and _may_round(anchor))
            self.problems[kernel] = alike.setdefault(key, problem)

    def launches(self) -> list[list[Grouped | Persistent]]:
        """For each block of the plan. Loops take most of the time, so they choose first."""
        blocks = self.plan.blocks
        order = sorted(range(len(blocks)), key=lambda index: blocks[index].loop is None)
        arranged = {index: list(self._block(blocks[index])) for index in order}
        return [arranged[index] for index in range(len(blocks))]

    def _block(self, block: Block) -> Iterator[Grouped | Persistent]:
        live = [kernel for kernel in block.kernels if kernel.stores and kernel.first_step < NEVER]
        waiting: list[Kernel] = []
        for unit, group in groupby(live, _unit_of):
            run = list(group)
            repeats = block.loop is not None and len(run) == len(live)
            if unit and (jobs := self._persistent(run, repeats)):
                yield from self._grouped_launches(waiting)
                yield Persistent(jobs, repeats)
                waiting = []
            else:
                waiting += run
        yield from self._grouped_launches(waiting)

    def _persistent(self, kernels: list[Kernel], repeats: bool) -> list[Job] | None:
        """The kernels' jobs, if one persistent launch would be quicker than grouped ones."""
        processors, jobs = self.limits.processors, []
        problems = [self.problems[kernel] for kernel in kernels]
        cached = repeats and sum(x.traffic / x.samples for x in problems) <= L1_BYTES
        latency = L1_LATENCY if cached else L2_LATENCY
        cycles = 0.0 if repeats else LAUNCH_CYCLES
        for kernel, problem in zip(kernels, problems, strict=True):
            routine = self.routines.get(problem) or min(
                folds(problem), key=lambda fold: fold.persistent_cycles(processors, latency)
            )
            if type(routine) is not Fold:
                return None
            jobs.append(Job(kernel, routine))
            cycles += routine.persistent_cycles(processors, latency)
        for level in self._levels(kernels):
            cycles -= LAUNCH_CYCLES + max(
                self._routine(kernel, share).cycles(processors * share)
                for kernel, share in self._shares(level).items()
            )
        if cycles >= 0:
            return None
        self.routines |= {routine.problem: routine for _, routine in jobs}
        return jobs

    def _grouped_launches(self, kernels: list[Kernel]) -> Iterator[Grouped]:
        for level in self._levels(kernels):
            jobs = []
            for kernel, share in self._shares(level).items():
                routine = self.routines[self.problems[kernel]] = self._routine(kernel, share)
                jobs.append(Job(kernel, routine))
            yield from map(self._grouped, self._launchable(jobs))

    def _launchable(self, jobs: list[Job]) -> list[list[Job]]:
        """Folds join tiles only if all can start at once. Otherwise they queue for the few places
        that tiles leave, and the tiles are spread unevenly."""
        tiled = [job for job in jobs if isinstance(job.routine, Tiles)]
        if len(tiled) in (0, len(jobs)) or _blocks(jobs) <= 2 * self.limits.processors:
            return [jobs]
        return [tiled, [job for job in jobs if isinstance(job.routine, Fold)]]

    def _grouped(self, jobs: list[Job]) -> Grouped:
        # Blocks that start early go wherever there is room, two long ones to a processor.
        brief = all(isinstance(job.routine, Fold) for job in jobs)
        return Grouped(jobs, starts_early=brief or _blocks(jobs) <= self.limits.processors)

    def _routine(self, kernel: Kernel, share: float) -> Routine:
        problem = self.problems[kernel]
        return self.routines.get(problem) or fastest(problem, self.limits, share)

    def _shares(self, level: list[Kernel]) -> dict[Kernel, float]:
        """How much of the GPU each kernel can count on, largest kernels first."""
        work = {kernel: self.problems[kernel].traffic for kernel in level}
        return {
            kernel: work[kernel] / sum(min(other, work[kernel]) for other in work.values())
            for kernel in sorted(level, key=work.__getitem__, reverse=True)
        }

    def _levels(self, kernels: list[Kernel]) -> list[list[Kernel]]:
        return levels(kernels, lambda x: ([*map(self.plan.home, x.reads)], x.stores))


def _blocks(jobs: list[Job]) -> int:
    return sum(len(job.routine.block_cycles()) for job in jobs)


def _unit_of(kernel: Kernel) -> str | None:
    """What one block could take through this kernel."""
    if kernel.type.kind == Kind.BATCH:
        return "a sample"
    return "a number" if kernel.type == SCALAR else None


def _may_round(anchor: Node | None) -> bool:
    """No difference is ever taken of a weight's gradient, so it too can bear the rounding."""
    return anchor is not None and anchor.op in (outer, low_precision_product)
