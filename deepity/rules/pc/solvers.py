"""Solvers: how far a state moves, given the pull on it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from deepity.compiler.trace import ops
from deepity.compiler.trace.tensor import Tensor, Tensors
from deepity.errors import one_of, real_number


@dataclass(frozen=True)
class Move:
    """What a solver knows as it moves one node."""

    node: str
    state: Tensor
    rate: Tensor
    step: Tensor  # from 0, shaped to broadcast against the state
    memory: Tensors  # the node's slots. What is written here lasts to the next step
    depth: int  # the number of states that settle


class Solver(ABC):
    """Subclass this for a new way to move the states, in training and in every query.

    >>> class SignSolver(Solver):
    ...     rate, descends = 0.01, False
    ...     def displacement(self, move, pull):
    ...         return move.rate * ops.sign(pull)
    """

    slots: ClassVar[tuple[str, ...]] = ()  # arrays for each node, zero at the start of a call
    descends: ClassVar[bool] = True  # False if the energy may rise although it is stable
    stability: ClassVar[float] = 2.0  # it is stable while rate x curvature is below this
    rate: ClassVar[float | None] = None  # a default, where the curvature has no bearing on it

    @abstractmethod
    def displacement(self, move: Move, pull: Tensor) -> Tensor:
        """What to add to the state. `pull` is minus the energy's gradient in it."""

    def lookahead(self, move: Move) -> Tensor | float:
        """How far from the state the pulls are to be taken."""
        return 0.0


@dataclass(frozen=True)
class GradientSolver(Solver):
    """z += rate d."""

    def displacement(self, move: Move, pull: Tensor) -> Tensor:
        return move.rate * pull


@dataclass(frozen=True)
class MomentumSolver(Solver):
    """v = beta v + (1 - beta) rate d, and z += v: what `use_momentum` picks."""

    beta: float = 0.9
    slots = ("velocity",)

    def __post_init__(self) -> None:
        real_number("beta", self.beta, below=1)

    def displacement(self, move: Move, pull: Tensor) -> Tensor:
        velocity = self.beta * move.memory["velocity"] + (1 - self.beta) * (move.rate * pull)
        move.memory["velocity"] = velocity
        return velocity


@dataclass(frozen=True)
class NesterovSolver(Solver):
    """u = z + m (z - z_previous), and z = u + rate d(u).

    By default m suits the condition number of a chain of this many states.
    """

    momentum: float | None = None
    slots = ("velocity",)
    descends, stability = False, 4 / 3

    def __post_init__(self) -> None:
        if self.momentum is not None:
            real_number("momentum", self.momentum, below=1)

    def lookahead(self, move: Move) -> Tensor:
        root = math.cos(math.pi / (2 * move.depth + 1)) / math.sin(math.pi / (4 * move.depth + 2))
        momentum = (root - 1) / (root + 1) if self.momentum is None else self.momentum
        return momentum * move.memory["velocity"]

    def displacement(self, move: Move, pull: Tensor) -> Tensor:
        move.memory["velocity"] = self.lookahead(move) + move.rate * pull
        return move.memory["velocity"]


@dataclass(frozen=True)
class AdamSolver(Solver):
    """PyTorch's Adam, on the states. The rate is the length of a step, and by default 0.01."""

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    slots = ("mean", "square")
    descends, rate = False, 0.01

    def __post_init__(self) -> None:
        real_number("beta1", self.beta1, least=1e-12, below=1)
        real_number("beta2", self.beta2, least=1e-12, below=1)
        real_number("eps", self.eps, least=1e-30)

    def displacement(self, move: Move, pull: Tensor) -> Tensor:
        memory, count = move.memory, move.step + 1
        memory["mean"] = self.beta1 * memory["mean"] + (1 - self.beta1) * pull
        memory["square"] = self.beta2 * memory["square"] + (1 - self.beta2) * pull * pull
        size = ops.sqrt(memory["square"] * (1 / (1 - self.beta2**count))) + self.eps
        return move.rate / (1 - self.beta1**count) * memory["mean"] / size


_NAMED: dict[str, type[Solver]] = {
    "gradient": GradientSolver,
    "nesterov": NesterovSolver,
    "adam": AdamSolver,
}


def as_solver(solver: str | Solver) -> Solver:
    return solver if isinstance(solver, Solver) else _NAMED[one_of("solver", solver, _NAMED)]()
