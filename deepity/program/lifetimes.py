"""Let buffers that are never needed at the same time use the same memory."""

from __future__ import annotations

from collections.abc import Iterable

from deepity.program.node import Kind, Node, Type
from deepity.program.plan import Plan


def shared_storage(plan: Plan, apart: Iterable[Node] = ()) -> dict[Node, Node]:
    """For each batched buffer, the one whose memory it uses: itself, or an earlier one.

    Only buffers of one type share, so a sample's memory stays that sample's. Those that
    are `apart` never do.
    """
    births, deaths = _lifetimes(plan)
    ends = {*plan.program.arguments.values(), *plan.results.values(), *apart}
    storage = {node: node for node in plan.buffers if node.type.kind != Kind.SHARED}
    occupied_until: dict[Type, dict[Node, int]] = {}
    for node, birth in births.items():
        if node in storage and node not in ends:
            slots = occupied_until.setdefault(node.type, {})
            vacant = [owner for owner, until in slots.items() if until < birth]
            # The one vacated last is the likeliest to be in cache.
            storage[node] = max(vacant, key=slots.__getitem__, default=node)
            slots[storage[node]] = deaths[node]
    return storage


def _lifetimes(plan: Plan) -> tuple[dict[Node, int], dict[Node, int]]:
    """The numbers of the first kernel that writes each buffer, and of the last that needs it."""
    births: dict[Node, int] = {}
    deaths: dict[Node, int] = {}
    start = 0
    for block in plan.blocks:
        stop = start + len(block.kernels)
        for number, kernel in enumerate(block.kernels, start):
            for node in kernel.stores:
                # Frames are written a step at a time, so they are in use all through their loop.
                births.setdefault(node, start if node.type.kind == Kind.FRAMES else number)
            for node in (*kernel.stores, *map(plan.home, kernel.reads)):
                outlasts_a_step = births.get(node, -1) < start or node.type.kind == Kind.FRAMES
                deaths[node] = stop - 1 if block.loop and outlasts_a_step else number
        if block.running:
            deaths[block.running] = stop - 1
        start = stop
    return dict(sorted(births.items(), key=lambda item: item[1])), deaths
