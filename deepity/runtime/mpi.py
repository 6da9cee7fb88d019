"""Data-parallel training: MPI between processes, and NCCL between their GPUs."""

from __future__ import annotations

import math
import socket
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

import numpy as np

from deepity.backends.base import Array, Runner, Workspace
from deepity.compiler.ir.program import Program
from deepity.compiler.passes.data_parallel import WHOLE_BATCH, CannotSplitError, rounds
from deepity.errors import DivergenceError
from deepity.runtime.ranks import Ranks


@cache
def world() -> MPIRanks:
    try:
        from mpi4py import MPI
        from mpi4py.util.pkl5 import Intracomm  # its messages may exceed 2 GiB
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            "An MPI launcher started this process, and training together needs mpi4py: "
            "pip install mpi4py, and mpich too if the machine has no MPI. To train apart, pass "
            "parallel=False to fit."
        ) from error
    ranks = MPIRanks(Intracomm(MPI.COMM_WORLD.Dup()))
    if ranks.size > 1:
        # A rank that died between two fits would otherwise leave the rest waiting for ever.
        sys.excepthook = lambda kind, error, trace: ranks.abort(error)
    return ranks


class MPIRanks(Ranks):
    def __init__(self, communicator: Any) -> None:
        self.communicator = communicator
        self.rank, self.size = communicator.rank, communicator.size

    def gather[T](self, value: T) -> list[T]:
        return self.communicator.allgather(value)  # type: ignore[no-any-return]

    def from_first[T](self, make: Callable[[], T]) -> T:
        return self.communicator.bcast(None if self.rank else make())  # type: ignore[no-any-return]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        try:
            yield
        except (CannotSplitError, DivergenceError):
            raise  # every rank meets these at once, so none is left waiting
        except BaseException as error:
            self.abort(error)

    def abort(self, error: BaseException) -> None:
        report = "".join(traceback.format_exception(error))
        print(f"Rank {self.rank} failed, and stops the job.\n{report}", file=sys.stderr, flush=True)
        self.communicator.Abort(1)

    def runner(self, workspace: Workspace, program: Program) -> Runner:
        try:
            *summing, last = map(workspace.compile, rounds(program))
        except CannotSplitError as error:
            raise CannotSplitError(
                f"MPI ranks cannot share this rule, since {error}, as use_ipc and "
                "rule='monte_carlo' do. Choose another, or pass parallel=False to fit."
            ) from None

        def run(arguments: Mapping[str, Any]) -> dict[str, Array]:
            share = arguments["share"]
            known = {**arguments, WHOLE_BATCH: share.whole}
            for runner in summing:
                known |= self._totals(runner(known), workspace, counts=share.size > 0)
            return last(known)

        return run

    def _totals(
        self, parts: Mapping[str, Array], workspace: Workspace, counts: bool
    ) -> dict[str, Array]:
        """Each part added over the ranks, in one message."""
        on_gpu = any(workspace.on_device(x) is not None for x in parts.values())
        arrays = [workspace.asarray(x) for x in parts.values()]
        flat = np.concatenate([(x if on_gpu else workspace.to_numpy(x)).ravel() for x in arrays])
        if not counts:
            flat[:] = 0
        self._add_on_gpus(flat) if on_gpu else self._add_on_hosts(flat)
        totals, first = {}, 0
        for name, part in zip(parts, arrays, strict=True):
            size = math.prod(part.shape)
            total = flat[first : first + size].reshape(part.shape)
            totals[name], first = total if part.shape else float(total), first + size
        return totals

    def _add_on_hosts(self, flat: Array) -> None:
        from mpi4py import MPI

        self.communicator.Allreduce(MPI.IN_PLACE, flat)

    def _add_on_gpus(self, flat: Array) -> None:
        from cupy.cuda import get_current_stream, nccl

        if not nccl.available:
            raise ImportError(
                "Training on several GPUs needs NCCL, which CuPy cannot load. On Linux, pip "
                "install nvidia-nccl-cu13, or nvidia-nccl-cu12 beside cupy-cuda12x."
            )
        real = nccl.NCCL_FLOAT64 if flat.dtype == np.float64 else nccl.NCCL_FLOAT32
        with flat.device:
            address, stream = flat.data.ptr, get_current_stream().ptr
            self._nccl.allReduce(address, address, flat.size, real, nccl.NCCL_SUM, stream)

    @cached_property
    def _nccl(self) -> Any:
        from cupy.cuda import Device, nccl

        places = self.gather((socket.gethostname(), Device().pci_bus_id))
        if len(set(places)) < self.size:
            raise CannotSplitError(
                'Each rank needs a GPU of its own: use device=f"cuda:{dp.mpi_rank() % gpus}".'
            )
        return nccl.NcclCommunicator(self.size, self.from_first(nccl.get_unique_id), self.rank)
