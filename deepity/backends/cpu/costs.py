"""Rough counts of cycles, to decide what is worth a second thread."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from deepity.backends.cpu.frequencies import transformed_outer
from deepity.backends.cpu.layout import Buffer
from deepity.compiler.ir.node import Kind
from deepity.compiler.plan.fusion import Kernel
from deepity.compiler.trace import structured as st


class Cost(NamedTuple):
    """Estimated cycles: in all, for each sample, and for each sample at each step."""

    fixed: Any = 0
    per_sample: Any = 0
    per_sample_step: Any = 0

    def cycles(self, samples: Any, steps: Any) -> Any:
        return self.fixed + samples * (self.per_sample + steps * self.per_sample_step)


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


def cost_of(kernel: Kernel, result: Buffer) -> Cost:
    vectors = kernel.type.positions * result.panels * result.vectors
    own = vectors * (1 + sum(x.op.cost for x in kernel.nodes))
    anchor = kernel.anchor
    if anchor is None:
        return Cost(per_sample=own) if kernel.type.kind else Cost(fixed=own)
    x = kernel.inputs[0].type
    if kernel.op is st.product:
        work = vectors * anchor.taps * x.width
        # Fetching the weights once takes about as long as six rows of arithmetic.
        return Cost(fixed=3 * work // kernel.type.positions, per_sample=own + work // 2)
    if kernel.op in (st.outer, st.depthwise_outer):
        work = vectors * kernel.inputs[1].type.positions // 2
    elif kernel.op is transformed_outer:
        work = vectors * kernel.inputs[1].type.positions // 16
    elif kernel.op in (st.sample_product, st.sample_outer):
        work = vectors * kernel.inputs[1].type.positions // anchor.taps // 2
    elif kernel.op is st.depthwise:
        work = vectors * anchor.taps
    else:
        work = 2 * max(vectors, x.positions * math.ceil(x.width / result.columns) * result.vectors)
    if x.kind == Kind.SHARED:
        return Cost(fixed=own + work)
    if kernel.type.kind == Kind.BATCH:
        return Cost(per_sample=own + work)
    return Cost(own, per_sample_step=work) if x.kind == Kind.FRAMES else Cost(own, work)
