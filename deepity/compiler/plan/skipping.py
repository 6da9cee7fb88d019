"""The steps at the start of a loop, and at its end, in which a kernel need not run."""

from __future__ import annotations

from itertools import pairwise

from deepity.compiler.ir.node import Carry, Kind, Node
from deepity.compiler.plan.plan import Block, Plan, copying
from deepity.compiler.plan.wavefront import NEVER, Wavefront, find_wavefront
from deepity.compiler.trace.algebra import constant, is_zero


def skip_early_work(plan: Plan) -> None:
    """Start each kernel at the first step that needs anything new from it."""
    zero_frames: dict[Node, tuple[int, int]] = {}
    for before, block in pairwise(plan.blocks):
        if block.loop is None:
            continue
        body = plan.program.bodies[block.loop]
        wavefront = find_wavefront(body)
        for record, x in body.records.items():
            steps = wavefront.zero_until(x)
            zero_frames[record] = (0, steps) if block.loop.reverse else (steps, 0)
        wanted_from: dict[Node, int] = {block.running: 0} if block.running else {}
        cleared = []
        for kernel in reversed(block.kernels):
            starts = []
            for buffer in kernel.stores:
                if isinstance(buffer, Carry):
                    starts.append(wavefront.still_until.get(buffer, 0))
                elif buffer.type.kind == Kind.FRAMES:
                    starts.append(0)
                else:
                    starts.append(max(wanted_from.get(buffer, NEVER), wavefront.zero_until(buffer)))
            kernel.first_step = min(starts)
            for buffer in kernel.stores:
                is_read_sooner = wanted_from.get(buffer, NEVER) < kernel.first_step
                if is_read_sooner and not isinstance(buffer, Carry):
                    cleared.append(buffer)
            for buffer in plan.homes(kernel.reads):
                wanted_from[buffer] = min(wanted_from.get(buffer, NEVER), kernel.first_step)
        before.kernels.extend(copying(constant(0), cleared))
        _rest_products(plan, before, block, wavefront)
    for kernel in plan.kernels if zero_frames else ():
        if kernel.op and kernel.op.sums_over_batch:
            ends = [zero_frames.get(kernel.inputs[i], (0, 0)) for i in kernel.op.linear_in]
            kernel.zero_frames = max(first for first, _ in ends), max(last for _, last in ends)


def _rest_products(plan: Plan, before: Block, block: Block, wavefront: Wavefront) -> None:
    """An error reaches a layer a step before the layer's input moves. Its product is then known."""
    makers = {x.anchor: x for x in before.kernels if x.anchor and plan.home(x.anchor) is x.anchor}
    for kernel in block.kernels:
        if (x := kernel.anchor) and len(x.op.base.linear_in) > 1 and x.type.kind == Kind.BATCH:
            rest, live = wavefront.at_rest[x], wavefront.live.get(x, NEVER)
            if live > kernel.first_step and (is_zero(rest) or rest in makers):
                kernel.anchor_step = live
                if rest in makers:
                    kernel.at_rest = makers[rest].stores[rest] = rest


def skip_late_work(plan: Plan) -> None:
    """Count the steps that each kernel's results take to reach anything that is kept."""
    kept = set(plan.results.values())
    for block in reversed(plan.blocks):
        kernels = block.kernels
        if block.loop and not block.running:
            writers = {buffer: index for index, x in enumerate(kernels) for buffer in x.stores}
            needed = [i for x, i in writers.items() if x in kept or x.type.kind == Kind.FRAMES]
            spare: dict[int, int] = {}
            for steps in range(len(kernels)):
                a_step_earlier: list[int] = []
                while needed:
                    if (index := needed.pop()) not in spare:
                        spare[index] = kernels[index].spare_steps = steps
                        for buffer in writers.keys() & plan.homes(kernels[index].reads):
                            writer = writers[buffer]
                            (needed if writer < index else a_step_earlier).append(writer)
                needed = a_step_earlier
        kept.update(plan.homes([x for kernel in kernels for x in kernel.reads]))
