"""Refusing what cannot fit. Linux grants such a request, and kills the process as it is used."""

from __future__ import annotations

import ctypes
import math
import sys
from functools import cache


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
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX: its size, the total memory, ...
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[1] or math.inf
    import proclimits

    budget = proclimits.get_memory_budget()
    return budget.limit if budget else proclimits.get_machine_memory_bytes() or math.inf
