"""Let buffers that are never needed at the same time use the same memory."""

from __future__ import annotations

from bisect import bisect_left, insort_left
from collections.abc import Callable, Hashable, Sequence

from deepity.compiler.ir.node import Kind, Node
from deepity.compiler.plan.fusion import Kernel
from deepity.compiler.plan.plan import Plan

# For each block, its kernels in the groups that a back end runs at one time.
Order = Sequence[Sequence[Sequence[Kernel]]]


def mark_temporaries(plan: Plan) -> None:
    ends = {*plan.program.arguments.values(), *plan.results.values()}
    plan.temporaries = {
        x for k in plan.kernels if k.type.kind != Kind.SHARED for x in k.stores
    } - ends


def shared_storage(
    plan: Plan, order: Order, form: Callable[[Node], Hashable] = lambda _: None
) -> dict[Node, Node]:
    """For each buffer, the one whose memory it uses: itself, or an earlier temporary.

    Only buffers of one type and one `form` share, so a sample's memory stays that sample's.
    """
    births, deaths = _lifetimes(plan, order)
    storage = {node: node for node in plan.buffers}
    owners: dict[Hashable, list[Node]] = {}  # in the order in which they are vacated
    occupied_until: dict[Node, int] = {}
    for node, birth in births.items():
        slots = owners.setdefault((node.type, form(node)), [])
        # The one vacated last is the likeliest to be in cache.
        if vacant := bisect_left(slots, birth, key=occupied_until.__getitem__):
            storage[node] = slots.pop(vacant - 1)
        occupied_until[storage[node]] = deaths[node]
        insort_left(slots, storage[node], key=occupied_until.__getitem__)
    return storage


def _lifetimes(plan: Plan, order: Order) -> tuple[dict[Node, int], dict[Node, int]]:
    """The numbers of the first group that writes each temporary, and of the last that needs it."""
    births: dict[Node, int] = {}
    deaths: dict[Node, int] = {}
    start = 0
    for block, groups in zip(plan.blocks, order, strict=True):
        stop = start + len(groups)
        for number, kernel in ((n, x) for n, group in enumerate(groups, start) for x in group):
            for node in (*kernel.stores, *plan.homes(kernel.reads)):
                if node in plan.temporaries:
                    # Frames are written a step at a time, so are in use all through their loop.
                    is_framed = node.type.kind == Kind.FRAMES
                    if node in kernel.stores:
                        births.setdefault(node, start if is_framed else number)
                    outlasts_a_step = block.loop and (is_framed or births.get(node, -1) < start)
                    deaths[node] = stop - 1 if outlasts_a_step else number
        if block.running:
            deaths[block.running] = stop - 1
        start = stop
    return dict(sorted(births.items(), key=lambda item: item[1])), deaths
