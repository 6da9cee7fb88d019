"""Which work may run side by side."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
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


def depth_first(accesses: Iterable[Accesses]) -> Iterator[int]:
    """The numbers of these pieces of work, each as soon after the last that it must follow as
    can be. It then finds what they share in cache."""
    written: dict[Hashable, int] = {}
    users: dict[Hashable, list[int]] = {}  # since the last write, and with it
    followers: list[list[int]] = []
    waits: list[int] = []
    for piece, (reads, writes) in enumerate(accesses):
        follows = {written[x] for x in reads if x in written}
        follows.update(*(users.pop(x, ()) for x in writes))
        for earlier in follows:
            followers[earlier].append(piece)
        followers.append([])
        waits.append(len(follows))
        written |= dict.fromkeys(writes, piece)
        for x in (*reads, *writes):
            users.setdefault(x, []).append(piece)
    ready = [piece for piece in reversed(range(len(waits))) if not waits[piece]]
    while ready:
        yield (piece := ready.pop())
        for follower in reversed(followers[piece]):
            waits[follower] -= 1
            if not waits[follower]:
                ready.append(follower)
