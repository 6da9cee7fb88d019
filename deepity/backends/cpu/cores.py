"""How many threads this process can keep busy."""

from __future__ import annotations

import math
import os
import re
import sys
from functools import cache

# How Hydra, Open MPI and Slurm count the ranks on a machine. Slurm lists every machine: "4(x2),3".
LOCAL_SIZE_VARIABLES = (
    "MPI_LOCALNRANKS",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
)


def usable_cores() -> int:
    """The cores in its affinity and its quota. Ranks share them, unless OMP_NUM_THREADS is set."""
    own = _affinity(0)
    share = len(own)
    if ranks := next(filter(None, map(_count_in, LOCAL_SIZE_VARIABLES)), 0):
        # A rank may be bound to cores of its own, but its launcher has all of the job's.
        share = max(1, min(len(own | _affinity(os.getppid())), _quota()) // ranks)
    return min(len(own), _quota(), _count_in("OMP_NUM_THREADS") or share)


def _affinity(process: int) -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return set(os.sched_getaffinity(process))
    return set(range(os.cpu_count() or 1))


@cache
def _quota() -> int:
    """The cores' worth of time that a container or a cluster's job allows."""
    if sys.platform == "win32":
        return sys.maxsize
    import proclimits

    return math.ceil(proclimits.get_cpu_limit() or sys.maxsize)


def _count_in(variable: str) -> int:
    first = re.match(r"\s*([0-9]+)", os.environ.get(variable, ""))
    return int(first[1]) if first else 0
