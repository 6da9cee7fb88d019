"""Refusing what cannot fit. Linux grants such a request, and kills the process as it is used."""

from __future__ import annotations

import math
from functools import cache

import proclimits


def require_memory(what: str, size: int, repair: str) -> None:
    """`size` is in bytes."""
    if size > (limit := memory_limit()):
        raise MemoryError(
            f"{what} needs {size / 2**30:,.1f} GiB of memory, but this process can have "
            f"{limit / 2**30:,.1f} GiB. {repair}"
        )


@cache
def memory_limit() -> float:
    """The machine's memory in bytes, or that of its container or cluster job if that is less."""
    budget = proclimits.get_memory_budget()
    return budget.limit if budget else proclimits.get_machine_memory_bytes() or math.inf
