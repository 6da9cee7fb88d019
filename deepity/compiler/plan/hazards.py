"""Which work may run side by side."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable
from itertools import repeat

Accesses = tuple[Collection[Hashable], Collection[Hashable]]  # what is read, and what is written


def levels[T](work: Iterable[T], accesses: Callable[[T], Accesses]) -> list[list[T]]:
    """Each piece goes in the first level after all that it must follow: whatever wrote the memory
    that it reads, and whatever used the memory that it writes."""
    found: dict[int, list[T]] = {}
    written: dict[Hashable, int] = {}
    used: dict[Hashable, int] = {}
    for piece in work:
        reads, writes = accesses(piece)
        follows = *map(written.get, reads, repeat(-1)), *map(used.get, writes, repeat(-1))
        level = max(follows, default=-1) + 1
        found.setdefault(level, []).append(piece)
        for x in writes:
            written[x] = used[x] = level
        for x in reads:
            if used.get(x, -1) < level:
                used[x] = level
    return list(found.values())
