"""Memory for a plan's samples: which buffers share it, and how much of each is held at a time."""

from __future__ import annotations

from typing import NamedTuple

from deepity.backends.cpu import bands, locality
from deepity.backends.cpu.layout import SPARE_ROWS, Arena, Band, Buffers, Form, unpadded
from deepity.backends.sizes import Sizes
from deepity.compiler.ir.node import Node
from deepity.compiler.plan.lifetimes import shared_storage
from deepity.compiler.plan.plan import Plan
from deepity.memory import require_memory

BAND_GAP = 256  # rows, since a core fetches ahead of its own and would take a neighbour's


class Placement(NamedTuple):
    buffers: Buffers
    blocking: locality.Blocking
    band_pitch: int


def place(
    plan: Plan,
    runs: bands.Runs,
    shared: Buffers,
    arena: Arena,
    capacity: Sizes,
    threads: int,
    splits_samples: bool,
) -> Placement:
    """`shared` has the buffers that do not depend on the batch."""
    narrow, banded = unpadded(plan, arena.lanes), bands.banded_buffers(plan, runs)
    local = locality.local_buffers(plan) - banded.keys() if splits_samples else set()
    order = [list(bands.together(block.kernels, runs)) for block in plan.blocks]
    storage = shared_storage(plan, order, lambda x: (x in narrow, x in local, banded.get(x)))
    blocking = locality.blocking(
        plan, storage, local, banded, arena.target, threads, capacity.batch
    )
    needed = (arena.form(x.type).panels * (rows + SPARE_ROWS) for x, rows in banded.items())
    pitch = BAND_GAP + max(needed, default=0)

    def form(x: Node) -> Form:
        if x in banded:
            return arena.form(x.type, threads=threads, band=Band(banded[x], pitch))
        sizes = Sizes(blocking.samples[x], 1) if x in local else capacity
        return arena.form(x.type, sizes, x not in narrow, threads * (x in local))

    forms = {x: form(x) for x, owner in storage.items() if x is owner and x not in shared}
    recording = f", recorded over {capacity.steps:,} steps," if capacity.steps > 1 else ""
    require_memory(
        f"A batch of {capacity.batch:,} rows{recording}",
        sum(x.allocated for x in forms.values()),
        "Ask for fewer at a time.",
    )
    owned = {**shared, **{x: arena.buffer(form) for x, form in forms.items()}}
    return Placement(
        owned | {x: owned[y] for x, y in storage.items() if x is not y}, blocking, pitch
    )
