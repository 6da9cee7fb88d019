"""Winograd's convolutions, as in Lavin and Gray (2016).

A patch of the input, and each kernel, is turned into frequencies. Each frequency is then a dense
product, and the results give a 4x4 patch of the output, or for a wide kernel a smaller one.
Under a stride, each phase of the larger image (its even rows and odd columns, say) has patches of
its own and meets only some of the taps. For a 3x3 kernel, a patch takes 36 products in place of
144, or with a stride of 2 it takes 81.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from deepity.backends.cpu.emitter import Emitter, Real
from deepity.compiler.ir.node import Node, Op, Type
from deepity.compiler.ir.program import Program
from deepity.compiler.ir.tables import Window, pixel_numbers
from deepity.compiler.passes.rewriting import with_replaced
from deepity.compiler.plan.plan import Plan
from deepity.compiler.trace.structured import Structured, outer, product

WIDEST_PATCH, WIDEST_SIDE = 6, 4  # in the input, and in the output
# The points are infinity, these with either sign, and for the widest patch 0. They round far less
# than 1 and 2 do.
NEAR, FAR = 0.625, 1.5
LEAST_CHANNELS, LEAST_SAVING = 16, 0.1
LEAST_SHARED = 32  # channels on one side, for threads to divide a weight's gradient
# In multiplications: to transform one number; and for each extra weight that a batch must read, or
# whose gradient it must sum.
TRANSFORM_COST, WEIGHT_COST, GRADIENT_COST = 10, 32, 96


@dataclass(frozen=True)
class Form:
    """How a window's taps and pixels fall into phases and patches."""

    window: Window

    @property
    def strides(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The phases down and across: in the input, and in the output."""
        stride = self.window.stride
        return ((1, 1), stride) if self.window.transposed else (stride, (1, 1))

    @property
    def patches(self) -> tuple[int, ...]:
        """Down and across. One covers every phase."""
        sides = zip(self.window.output_size, self.strides[1], strict=True)
        return tuple(math.ceil(size / (self.side * stride)) for size, stride in sides)

    @cached_property
    def reach(self) -> int:
        """The kernel's side, in one phase."""
        return 1 + max(1, *(int(np.ptp(self._taps(axis)[1])) for axis in (0, 1)))

    @property
    def side(self) -> int:
        """Of a patch, in one phase of the output."""
        return min(WIDEST_SIDE, WIDEST_PATCH + 1 - self.reach)

    @property
    def patch(self) -> int:
        """Its side in one phase of the input."""
        return self.side + self.reach - 1

    @cached_property
    def shares(self) -> NDArray[np.float64]:
        """Each tap's part in each (phase of the output, frequency, phase of the input)."""
        points = np.array([0, NEAR, -NEAR, FAR, -FAR][WIDEST_PATCH - self.patch :])
        gaps = (points[:, None] - points + np.eye(len(points))).prod(axis=1)
        powers = np.vander(points, self.reach, increasing=True) / gaps[:, None]
        by_offset, along = np.vstack([powers, np.eye(self.reach)[-1]]), []
        for axis in (0, 1):
            (phases, offsets), count = self._taps(axis), self.window.stride[axis]
            each = by_offset[:, offsets - offsets.min()] * (
                phases == np.arange(count)[:, None, None]
            )
            along.append(each[:, :, None] if self.window.transposed else each.swapaxes(0, 1)[None])
        return np.kron(along[1], along[0])

    @cached_property
    def is_needed(self) -> NDArray[np.bool_]:
        """Which of the `shares` are not all zero. Only those have weights, in this order."""
        return self.shares.any(axis=-1)

    def sources(self) -> NDArray[np.int64]:
        """The input's pixel at each patch, phase and place. Each is counted down the columns."""
        window, along = self.window, []
        for axis, stride in enumerate(self.strides[0]):
            patches, phases, places = np.ogrid[: self.patches[axis], :stride, : self.patch]
            first = self._taps(axis)[1].min() if window.transposed else -window.padding[axis]
            along.append(first + (patches * self.side + places) * stride + phases)
        down, across = along[0][None, :, None, :, None, :], along[1][:, None, :, None, :, None]
        return pixel_numbers(down, across, window.reverse.output_size)

    def targets(self) -> NDArray[np.int64]:
        """Likewise the output's, which must have one phase."""
        down, across = (np.arange(n * self.side).reshape(n, 1, -1) for n in self.patches)
        places = down[None, :, None, :, None, :], across[:, None, :, None, :, None]
        return pixel_numbers(*places, self.window.output_size)

    def saving(self, inputs: int, outputs: int) -> float:
        """For one sample, in products of one pixel with one tap."""
        made, frequencies, read = self.is_needed.shape
        transforms = TRANSFORM_COST * frequencies * (read / outputs + made / inputs)
        each: float = int(self.is_needed.sum()) + transforms
        return len(self.window.links.taps) - math.prod(self.patches) * each

    def _taps(self, axis: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The phase that each meets, and how far along the smaller image it reads."""
        window, taps = self.window, np.arange(self.window.kernel[axis])
        offsets, phases = np.divmod(
            taps - window.padding[axis] * window.transposed, window.stride[axis]
        )
        return phases, -offsets if window.transposed else offsets


form_of = lru_cache(Form)


def _in_frequencies(window: Window, weights: Type) -> Type:
    blocks = int(form_of(window).is_needed.sum())
    return weights._replace(positions=weights.positions // window.taps * blocks)


def with_choice(op: Structured, way: str) -> Structured:
    """It takes a third argument, for another way to its result, if the batch repays making that."""
    return replace(
        op,
        name=f"{way}_{op.name}",
        result_type=lambda window, x, y, _: op.result_type(window, x, y),
        linear_in=(0,),
        variant_of=op,
    )


transformed_weights = Structured("transformed_weights", result_type=_in_frequencies)
transformed_outer = Structured(
    "transformed_outer",
    result_type=lambda window, x, g: _in_frequencies(window, outer.result_type(window, x, g)),
    linear_in=(0, 1),
    sums_over_batch=True,
)
_product, _outer = with_choice(product, "winograd"), with_choice(outer, "winograd")


def suits(node: Node) -> bool:
    if node.op not in (product, outer) or node.window.taps == 1:
        return False
    window, widths = node.window, (node.args[0].type.width, node.type.width)
    if node.op is product and node.args[1].loop:
        return False
    if node.op is outer and (window.transposed or max(widths) < LEAST_SHARED):
        return False
    return (
        window.dilation == (1, 1)
        and max(window.stride) <= 2
        and min(widths) >= LEAST_CHANNELS
        and form_of(window).side > 1
        and _saving(node) > LEAST_SAVING * len(window.links.taps)
    )


def with_winograd(program: Program) -> Program:
    def replacement(node: Node, x: Node, y: Node) -> Node:
        if node.op is outer:
            return _outer(x, y, transformed_outer(x, y, by=node.attr), by=node.attr)
        return _product(x, y, transformed_weights(y, by=node.attr), by=node.attr)

    return with_replaced(program, suits, replacement)


def unrepaid(plan: Plan, batch: int) -> frozenset[Node]:
    """The values in frequencies that a batch of this size is better without."""
    costs: dict[Op, int] = {_product: WEIGHT_COST, _outer: GRADIENT_COST}
    return frozenset(
        x.args[2]
        for x in (kernel.anchor for kernel in plan.kernels)
        if x and x.op in costs
        if batch * _saving(x) < costs[x.op] * (form_of(x.window).is_needed.sum() - x.taps)
    )


def is_used(anchor: Node, avoided: Container[Node]) -> bool:
    return anchor.op in (_product, _outer) and anchor.args[2] not in avoided


def _saving(node: Node) -> float:
    return form_of(node.window).saving(node.args[0].type.width, node.type.width)


# The transforms of a patch, along one axis


def from_pixels(e: Emitter, d: Sequence[Real]) -> list[Real]:
    def end(first: Real, middle: Real, last: Real) -> Real:
        return e.fma(first, (NEAR * FAR) ** 2, e.fma(middle, -(NEAR**2 + FAR**2), last))

    found = [end(*d[0::2])] if len(d) == WIDEST_PATCH else []
    for point, other in ((NEAR, FAR), (FAR, NEAR)):
        even, odd = e.fma(d[-4], -(other**2), d[-2]), e.fma(d[-5], -(other**2), d[-3])
        found += [e.fma(odd, point, even), e.fma(odd, -point, even)]
    return [*found, end(*d[-5::2])]


def to_pixels(e: Emitter, m: Sequence[Real], side: int) -> list[Real]:
    even, odd = (m[-5] + m[-4], m[-3] + m[-2]), (m[-5] - m[-4], m[-3] - m[-2])
    found = [sum(m[:-5], even[0]) + even[1]]
    for power in range(1, side):
        near, far = odd if power % 2 else even
        rest = e.fma(far, FAR**power, m[-1]) if power == side - 1 else far * FAR**power
        found.append(e.fma(near, NEAR**power, rest))
    return found


def from_errors(e: Emitter, g: Sequence[Real], patch: int) -> list[Real]:
    """The transpose of `to_pixels`."""
    found = list(g[: patch == WIDEST_PATCH])
    for point in (NEAR, FAR):
        even, odd = (e.fma(g[n + 2], point**2, g[n]) if n + 2 < len(g) else g[n] for n in (0, 1))
        found += [e.fma(odd, point, even), e.fma(odd, -point, even)]
    return [*found, g[-1]]
