"""The ways to compute a kernel, and a rough model of the cycles that each takes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from deepity.backends.cuda.layout import (
    LANES,
    THREADS,
    bundles,
    listed_reads,
    packs,
    pitch,
    table_of,
)
from deepity.backends.sizes import Sizes
from deepity.compiler.ir.node import Node, Op, Type
from deepity.compiler.trace import structured as st

BY_HEAD = (st.sample_product, st.sample_outer)
PRODUCTS = (st.product, st.outer, *BY_HEAD)
ALONG_ROWS = (st.sum_columns, st.max_columns)
SLICES = (1, 2, 4, 8, 16, 32, 64, 128)
LEAST_ALONG = 4  # slices of a long row
TILE_SHAPES = ((32, 32), (64, 32), (64, 64), (128, 32), (128, 64))
SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
LIBRARY_WORK = 2**29  # multiplications in a product, from which cuBLAS is the faster
LIBRARY_ROWS = 512  # below this, tiles win for a weight's gradient by overlapping its update

# Cycles, as measured on an H100.
L1_LATENCY, L2_LATENCY, SPLIT_LATENCY = 150, 400, 2000
# For one processor in one cycle.
CACHED_BYTES, TILE_BYTES, EXACT_PRODUCTS, LOW_PRECISION_PRODUCTS = 48, 32, 80, 256


class Limits(NamedTuple):
    """What a GPU has."""

    processors: int
    shared_bytes: int  # for one block
    tensor_cores: bool


@dataclass(frozen=True)
class Problem:
    """A kernel's sizes. `low_precision` allows a product the tensor cores."""

    type: Type
    anchor: Node | None
    sizes: Sizes
    itemsize: int
    low_precision: bool

    @property
    def op(self) -> Op | None:
        return self.anchor.op.base if self.anchor else None

    @property
    def samples(self) -> int:
        return self.sizes.samples(self.type)

    @cached_property
    def reads(self) -> NDArray[np.int32]:
        """How many sources each output has."""
        table = table_of(self.anchor)
        if table is None:
            return np.ones(self.type.positions, np.int32)
        return listed_reads(table, True)[:, 0, 0]

    @cached_property
    def terms(self) -> int:
        """The most that go into a pack of the result."""
        if self.anchor is None:
            return 1
        x, y = self.anchor.args[0].type, self.anchor.args[-1].type
        match self.op:
            case st.outer | st.depthwise_outer | st.scatter_add:
                return self.sizes.samples(y) * y.positions
            case st.sample_outer:
                return y.positions // self.anchor.taps
            case st.sum_batch:
                return self.sizes.samples(x)
            case st.product | st.sample_product | st.sum_columns | st.max_columns:
                return int(self.reads.max()) * packs(x.width)
        return int(self.reads.max())

    @property
    def outputs(self) -> int:
        return self.samples * self.type.positions * packs(self.type.width)

    @property
    def multiplications(self) -> int:
        each = LANES if self.op is st.product else self.op is st.outer
        return self.outputs * LANES * self.terms * each

    @cached_property
    def traffic(self) -> int:
        """The bytes that a fold loads. For products it is in proportion to the arithmetic."""
        takes_packs = self.op in (st.product, st.sample_product)
        loads = LANES + 1 if takes_packs else 1.25 if self.op in PRODUCTS else 1
        return int(self.outputs * self.terms * loads * LANES * self.itemsize)


@dataclass(frozen=True)
class Fold:
    """`slices` threads share the terms of each pack of the result."""

    problem: Problem
    slices: int = 1

    @property
    def compact(self) -> bool:
        """Whether its table leaves out the reads that are absent."""
        return self.problem.op not in (st.outer, st.depthwise_outer)

    @property
    def strip(self) -> int:
        return 8 if self.problem.op is st.transpose else 1

    @property
    def is_along_rows(self) -> bool:
        return self.problem.op in ALONG_ROWS

    @property
    def shared_bytes(self) -> int:
        held = 3 if self.problem.op is st.argmax_pool else 1
        return THREADS * held * LANES * self.problem.itemsize if self.slices > 1 else 0

    def blocks(self, samples: int) -> int:
        _, positions, width = self.problem.type
        outputs = samples * math.ceil(positions / self.strip) * self.strip * packs(width)
        return math.ceil(outputs * self.slices / THREADS)

    def block_cycles(self) -> NDArray[np.float64]:
        return np.full(self.blocks(self.problem.samples), self._latency(L2_LATENCY), np.float64)

    def cycles(self, processors: float) -> float:
        blocks = self.blocks(self.problem.samples)
        waiting = math.ceil(blocks / (2 * processors)) * self._latency(L2_LATENCY)
        return waiting + self.problem.traffic / CACHED_BYTES / min(processors, blocks)

    def persistent_cycles(self, processors: float, latency: int) -> float:
        """With a block for each sample."""
        samples = self.problem.samples
        waiting = math.ceil(samples / (2 * processors)) * self._latency(latency) * self.blocks(1)
        return waiting + self.problem.traffic / CACHED_BYTES / min(processors, samples)

    def _latency(self, of_a_load: int) -> float:
        merging = 60 * (self.slices > 1) + 80 * (self.slices > 16) + 8 * min(self.slices - 1, 16)
        return (
            2 * of_a_load
            + 100
            + merging
            + math.ceil(self.problem.terms / self.slices / 4) * of_a_load
        )


@dataclass(frozen=True)
class Tiles:
    """A product through shared memory, with `splits` blocks sharing the depth of each tile."""

    problem: Problem
    height: int
    width: int
    stages: int  # of operands, in shared memory or on their way
    splits: int = 1
    bundle: int = 0  # unless 0, the positions in a tile, which have the same taps

    @property
    def compact(self) -> bool:
        return self.bundle > 0

    @property
    def depth(self) -> int:
        """Of one stage."""
        return 64 if self.height * self.width <= 64 * 32 else 32

    @property
    def shared_bytes(self) -> int:
        left = max(self.height * (self.depth + LANES), self.depth * (self.height + 2 * LANES))
        stage = left + self.depth * (self.width + 2 * LANES)
        sums = THREADS * 32 // self.width * (self.width + LANES)
        return max(self.stages * stage, sums) * self.problem.itemsize

    @property
    def settings(self) -> tuple[int, ...]:
        """Of its operands: see operands.cuh."""
        if self.problem.op is st.product:
            return self.bundle, len(self._extent[1])
        return (self._span,) if self.problem.op in BY_HEAD else ()

    @property
    def _span(self) -> int:
        """The rows that a head takes up."""
        assert self.problem.anchor
        rows = self.problem.type.positions // self.problem.anchor.taps
        return math.ceil(rows / self.height) * self.height

    @cached_property
    def _extent(self) -> tuple[int, NDArray[np.int32]]:
        """How many tiles a group has, and each group's depth."""
        problem = self.problem
        assert problem.anchor
        taps, inputs = problem.anchor.taps, pitch(problem.anchor.args[0].type.width)
        if problem.op is st.outer:
            rows, depths = taps * inputs, np.array([problem.terms], np.int32)
        elif problem.op in BY_HEAD:
            depth = inputs if problem.op is st.sample_product else problem.terms
            rows, depths = problem.samples * taps * self._span, np.array([depth], np.int32)
        elif self.bundle:
            examples = bundles(problem.anchor.window, self.bundle)[:, 0]
            rows, depths = problem.samples * self.bundle, problem.reads[examples] * inputs
        else:
            rows, depths = (
                problem.samples * problem.type.positions,
                np.array([taps * inputs], np.int32),
            )
        return math.ceil(rows / self.height) * math.ceil(problem.type.width / self.width), depths

    def block_cycles(self) -> NDArray[np.float64]:
        each, depths = self._extent
        return np.tile(self._cycles_to(depths), each).repeat(self.splits)

    def cycles(self, processors: float) -> float:
        each, depths = self._extent
        rounds = math.ceil(each * len(depths) * self.splits / processors)
        partials = self.splits * self.height * self.width * self.problem.itemsize
        merging = SPLIT_LATENCY + partials / TILE_BYTES if self.splits > 1 else 0
        return float(rounds * self._cycles_to(depths).mean() + 3 * L2_LATENCY + merging)

    def _cycles_to(self, depths: NDArray[np.int32]) -> NDArray[np.float64]:
        itemsize = self.problem.itemsize
        rate = (
            LOW_PRECISION_PRODUCTS if self.problem.low_precision else EXACT_PRODUCTS * 4 / itemsize
        )
        loading = (self.height + self.width) * itemsize / TILE_BYTES
        faster, slower = sorted((self.height * self.width / rate, loading))
        stages: NDArray[np.float64] = np.ceil(depths / (self.depth * self.splits))
        ends = 2 * L2_LATENCY + (SPLIT_LATENCY if self.splits > 1 else 0)
        return stages * self.depth * (slower + faster / 3 + 4) + ends


@dataclass(frozen=True)
class Library(Fold):
    """cuBLAS computes the product, and a fold its epilogue."""

    def cycles(self, processors: float) -> float:
        return self.problem.multiplications / EXACT_PRODUCTS / processors


Routine = Fold | Tiles


def folds(problem: Problem) -> list[Fold]:
    # Threads that each read a long row of their own would wait on many cache lines for each load.
    least = LEAST_ALONG if problem.op in ALONG_ROWS and problem.terms >= LEAST_ALONG**2 else 1
    return [Fold(problem, x) for x in SLICES if least <= x <= max(1, problem.terms)]


def tilings(problem: Problem, limits: Limits) -> Iterator[Tiles]:
    if problem.op not in PRODUCTS:
        return
    sparse = problem.op is st.product and table_of(problem.anchor) is not None
    # Room for two blocks on a processor is worth more than a fourth stage.
    room = {4: limits.shared_bytes // 2, 3: limits.shared_bytes, 2: limits.shared_bytes}
    for height, width in TILE_SHAPES:
        staged = (Tiles(problem, height, width, stages) for stages in room)
        if tiles := next((x for x in staged if x.shared_bytes <= room[x.stages]), None):
            filling = height // math.gcd(height, problem.samples)
            for bundle, splits in product(sorted({0, 1, filling}) if sparse else [0], SPLITS):
                yield replace(tiles, splits=splits, bundle=bundle)


def fastest(problem: Problem, limits: Limits, share: float) -> Routine:
    """The best routine for a kernel that has this share of the GPU."""
    large = problem.multiplications >= LIBRARY_WORK and table_of(problem.anchor) is None
    if large and (problem.op is st.product or problem.terms >= LIBRARY_ROWS):
        return Library(problem)
    routines: list[Routine] = [*folds(problem), *tilings(problem, limits)]
    return min(routines, key=lambda routine: routine.cycles(limits.processors * share))
