"""Variables in panel layout."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from deepity.backends.base import Backend, Runner, Workspace
from deepity.backends.cpu import frequencies, integers, locality, matrix_unit, pieces
from deepity.backends.cpu.layout import Arena, Buffer, Plain
from deepity.backends.cpu.runner import Counter, CPURunner
from deepity.backends.cpu.target import Target
from deepity.backends.cpu.threads import MAX_THREADS, default_threads
from deepity.compiler.ir.node import Kind, Node
from deepity.compiler.ir.program import Program
from deepity.compiler.pipeline import planned
from deepity.compiler.trace.tensor import Shape, matrix_type


@dataclass(frozen=True)
class CPUBackend(Backend):
    """Generated kernels. Results do not depend on the number of threads.

    By default there is one thread for each core that the process may use, capped by
    OMP_NUM_THREADS.
    """

    threads: int | None = None
    target: Target | None = None

    def __post_init__(self) -> None:
        if self.threads is not None and not 1 <= self.threads <= MAX_THREADS:
            raise ValueError(f"threads must be from 1 to {MAX_THREADS}, not {self.threads}.")

    def workspace(self, dtype: str) -> Workspace:
        return CPUWorkspace(dtype, self.target or Target.host(), self.threads or default_threads())


class CPUWorkspace(Workspace):
    runs_composites = takes_float64 = True

    def __init__(self, dtype: str, target: Target, threads: int) -> None:
        super().__init__(dtype)
        self.target = target
        self.threads = threads
        self.has_matrix_unit = dtype != "float64" and matrix_unit.is_usable(target)
        can_round = self.has_matrix_unit or integers.has_integer_products(target)
        self.low_precision = dtype == "mixed" and can_round
        self.variables: dict[str, Buffer] = {}
        self.writes, self._arena = Counter(), Arena(target, self.dtype)

    def may_round(self, product: Node) -> bool:
        if self.has_matrix_unit:
            return pieces.suits(product, is_rounded=True)
        return integers.repays_packing(product) and not frequencies.suits(product)

    def create(self, name: str, shape: Shape) -> None:
        self.variables[name] = self._arena.buffer(self._arena.form(matrix_type(Kind.SHARED, shape)))

    def store(self, name: str, matrix: NDArray[Any]) -> None:
        if name not in self.variables:
            self.create(name, matrix.shape[::-1])
        self.writes.count += 1
        Plain(self.variables[name]).write(matrix)

    def fetch(self, name: str) -> NDArray[Any]:
        return Plain(self.variables[name]).read()

    def runner(self, program: Program) -> Runner:
        program = pieces.with_pieces(program) if self.has_matrix_unit else program
        plan = planned(frequencies.with_winograd(integers.with_integer_products(program)))
        locality.lengthen_stretches(plan)
        return CPURunner(self, plan)
