"""The processes that train one network together: this one alone, or all of an MPI job's."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from deepity.backends.base import Runner, Workspace
from deepity.compiler.ir.program import Program

T = TypeVar("T")

# How Hydra and Slurm, and Open MPI, tell a process the size of its job.
SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")


class Share(NamedTuple):
    """One rank's part of a batch of `whole` samples: `size` of them, from `first` on."""

    first: int
    size: int
    whole: int

    @property
    def samples(self) -> slice:
        """With no samples of its own, a rank runs on the batch's first and discards the result."""
        return slice(self.first, self.first + self.size) if self.size else slice(1)


class Ranks:
    """A process on its own. See `MPIRanks` for several."""

    rank, size = 0, 1

    def share_of(self, whole: int) -> Share:
        each, left = divmod(whole, self.size)
        return Share(self.rank * each + min(self.rank, left), each + (self.rank < left), whole)

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        return [value]

    def from_first(self, make: Callable[[], T]) -> T:
        """What `make` gives on the first rank, which alone calls it."""
        return make()

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        yield

    def runner(self, workspace: Workspace, program: Program) -> Runner:
        """Prepare a program. With several ranks it takes a `Share` as the argument "share"."""
        return workspace.compile(program)


ALONE = Ranks()


class TrainingStep(NamedTuple):
    """What `fit` lays down for one training step."""

    learning_rate: float
    ranks: Ranks
    share: Share


def launched_ranks() -> Ranks:
    """All of the job's ranks if an MPI launcher started this process, and otherwise `ALONE`."""
    sizes = [os.environ[name] for name in SIZE_VARIABLES if name in os.environ]
    if sizes[:1] == ["1"] or not (sizes or "PMIX_RANK" in os.environ):
        return ALONE
    from deepity.runtime.mpi import world

    return world()


def mpi_rank() -> int:
    """This process's number under `mpiexec`, from 0; or 0 for a process on its own."""
    return launched_ranks().rank
