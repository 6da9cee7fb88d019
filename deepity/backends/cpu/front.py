"""Follow a wavefront as far as it has really come, which may be far less than one hop a step.

An error that is too small to change a state's last digit goes no further. So the front waits
at a level, the carries that one step of `Wavefront` disturbs, until one of their bits changes.
Skipping what lies beyond it changes no result.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from deepity.backends.cpu.chunks import Context
from deepity.backends.cpu.emitter import WORD, Emitter, Int
from deepity.backends.cpu.jit import Closure, Linker
from deepity.backends.cpu.layout import Buffer, aligned_zeros
from deepity.compiler.ir.node import Kind
from deepity.compiler.plan.wavefront import NEVER

FIRST_WATCHED = 3  # a front seldom stops sooner, so shallow networks pay nothing
_ENTRY_WORDS = 4  # a carry's address, its bytes in a row, and its strips' number and stride


def front_of(linker: Linker, still_until: Mapping[Buffer, int]) -> Closure | None:
    """What moves the front after each step, if there is anything to watch."""
    watched = {x: level for x, level in still_until.items() if FIRST_WATCHED <= level < NEVER}
    if not watched or any(x.type.kind != Kind.BATCH for x in watched):
        return None
    ordered = sorted(watched, key=watched.__getitem__)
    levels = [watched[x] for x in ordered]
    table = np.array([(x.address, *x.strips) for x in ordered], np.int64)
    starts = np.searchsorted(levels, np.arange(levels[-1] + 2)).astype(np.int64)
    sample_bytes = int(np.bincount(levels, table[:, 1] * table[:, 2]).max())
    seen = aligned_zeros(ordered[0].array.shape[-2] * sample_bytes, np.dtype(np.uint8))
    return linker.closure(advance, table, starts, len(starts) - 1, seen, sample_bytes)


def advance(
    e: Emitter,
    call: Int,
    front: Int,
    /,
    table: Int,
    starts: Int,
    levels: Int,
    seen: Int,
    sample_bytes: Int,
) -> None:
    """Add one to the word at `front`, unless that level's carries are as they were last `seen`."""
    context = Context.load(e, call)

    def look_at(level: Int) -> Int:
        """Remember these samples' carries, and tell whether they are known not to have changed."""
        start, stop = (e.load_word(starts, (level + end).at_most(levels)) for end in (0, 1))
        copy = e.variable(seen + context.first * sample_bytes)
        changes = e.variable(e.bits(e.vector(0)))
        with e.loop(start, stop) as index:
            entry = table + index * _ENTRY_WORDS * WORD
            address, row_bytes, strips, stride = (
                e.load_word(entry, word) for word in range(_ENTRY_WORDS)
            )
            with e.loop(0, strips) as strip:
                rows = address + strip * stride + context.first * row_bytes
                with e.loop(0, context.count * row_bytes, e.vector_bytes) as offset:
                    now = e.load(rows, offset)
                    changes.value |= e.bits(now) ^ e.bits(e.load(copy.value))
                    e.store(now, copy.value)
                    copy.value += e.vector_bytes
        return (start < stop) & e.lanes_set(changes.value.differs(0)).equals(0)

    level = e.load_word(front)
    with e.when(look_at(level).equals(0)):
        e.store(level + 1, front)
        look_at(level + 1)
