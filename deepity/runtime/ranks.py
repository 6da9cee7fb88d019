"""The processes that train one network together: this one alone, or all of an MPI job's."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from deepity.backends.base import Runner, Workspace
from deepity.compiler.ir.program import Program

# How Hydra and Slurm's PMI, and Open MPI, tell a process the size of its job.
SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
# PMIx does not, but Slurm then does. On their own, these do not mean that MPI can start.
SLURM_SIZE_VARIABLES = ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")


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

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value."""
        return [value]

    def from_first[T](self, make: Callable[[], T]) -> T:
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
    """All of the job's ranks if an MPI launcher started several, and otherwise `ALONE`."""
    launched = _launched_size()
    if launched == 1:
        return ALONE
    from deepity.runtime.mpi import world

    ranks = world()
    if launched not in (None, ranks.size):
        raise RuntimeError(
            f"The launcher started {launched} processes, but MPI has joined {ranks.size}: mpi4py "
            "has loaded another MPI than the launcher's. Use the mpiexec that came with that one, "
            "or uninstall it (pip uninstall mpich) to use the cluster's. To train apart, pass "
            "parallel=False to fit."
        )
    return ranks


def _launched_size() -> int | None:
    """How many processes the launcher says that it started, or None if only MPI can tell."""

    def stated(names: tuple[str, ...]) -> list[int]:
        return [int(x) for name in names if (x := os.environ.get(name, "")).isdecimal()]

    if sizes := stated(SIZE_VARIABLES):
        return max(sizes)  # one launcher may run within another's single task
    if "PMIX_RANK" not in os.environ:
        return 1
    may_have_others = "PMIX_NAMESPACE" in os.environ or os.environ["PMIX_RANK"] != "0"
    return next(iter(stated(SLURM_SIZE_VARIABLES)), None if may_have_others else 1)


def mpi_rank() -> int:
    """This process's number under `mpiexec`, from 0; or 0 for a process on its own."""
    return launched_ranks().rank
