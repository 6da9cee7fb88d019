"""The steps at the start of a loop, and at its end, in which a kernel need not run."""

from __future__ import annotations

from itertools import pairwise

from deepity.compiler.ir.node import SCALAR, Carry, Constant, Kind, Node
from deepity.compiler.plan.plan import Plan, copying
from deepity.compiler.plan.wavefront import NEVER, find_wavefront


def skip_early_work(plan: Plan) -> None:
    """Start each kernel at the first step that needs anything new from it."""
    for before, block in pairwise(plan.blocks):
        if block.loop is None:
            continue
        wavefront = find_wavefront(plan.program.bodies[block.loop])
        wanted_from: dict[Node, int] = {block.running: 0} if block.running else {}
        for kernel in reversed(block.kernels):
            starts = []
            for buffer in kernel.stores:
                if isinstance(buffer, Carry):
                    starts.append(wavefront.still_until.get(buffer, 0))
                elif buffer.type.kind == Kind.FRAMES:
                    starts.append(0)
                else:
                    zero_until = wavefront.zero_until.get(buffer, 0)
                    starts.append(max(wanted_from.get(buffer, NEVER), zero_until))
            kernel.first_step = min(starts)
            for buffer in kernel.stores:
                is_read_sooner = wanted_from.get(buffer, NEVER) < kernel.first_step
                if is_read_sooner and not isinstance(buffer, Carry):
                    before.kernels.append(copying(Constant(SCALAR, 0.0), buffer))
            for buffer in map(plan.home, kernel.reads):
                wanted_from[buffer] = min(wanted_from.get(buffer, NEVER), kernel.first_step)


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
                        for buffer in writers.keys() & map(plan.home, kernels[index].reads):
                            writer = writers[buffer]
                            (needed if writer < index else a_step_earlier).append(writer)
                needed = a_step_earlier
        kept.update(plan.home(x) for kernel in kernels for x in kernel.reads)
