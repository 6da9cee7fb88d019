"""Energies: the cost of a state, given its drive."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from deepity.compiler.trace import ops
from deepity.compiler.trace.tensor import Tensor
from deepity.errors import one_of, real_number


class Energy(ABC):
    """Subclass this for a node's own energy. Its gradients are derived."""

    # False where a free state is its prediction, and adds no energy.
    settles = True
    # True lets `predict` trust the forward pass, where nothing else disturbs it.
    is_least_at_prediction = False

    @abstractmethod
    def __call__(self, state: Tensor, drive: Tensor) -> Tensor:
        """The energy of each element. A sample's energy is their sum."""

    def prediction(self, drive: Tensor) -> Tensor:
        """The state that the drive expects. The error is the state less this."""
        return drive


@dataclass(frozen=True)
class Gaussian(Energy):
    """Squared error: (z - mu)^2 / (2 variance)."""

    variance: float = 1.0
    is_least_at_prediction = True

    def __post_init__(self) -> None:
        real_number("variance", self.variance, least=1e-12)

    def __call__(self, state: Tensor, drive: Tensor) -> Tensor:
        return 0.5 / self.variance * ops.square(state - drive)


@dataclass(frozen=True)
class Sparse(Energy):
    """strength |z - mu|, with its corner rounded over `width` so that states can come to rest."""

    strength: float = 0.1
    width: float = 0.05
    is_least_at_prediction = True

    def __post_init__(self) -> None:
        real_number("strength", self.strength)
        real_number("width", self.width, least=1e-12)

    def __call__(self, state: Tensor, drive: Tensor) -> Tensor:
        square = ops.square(state - drive)
        # sqrt(square + width^2) - width, in a form that loses no digits near zero.
        return self.strength * square / (ops.sqrt(square + self.width**2) + self.width)


@dataclass(frozen=True)
class CrossEntropy(Energy):
    """-z log softmax(mu), over the first axis of each sample."""

    settles = False
    is_least_at_prediction = True

    def __call__(self, state: Tensor, drive: Tensor) -> Tensor:
        return -state * ops.log_softmax(drive, axis=1)

    def prediction(self, drive: Tensor) -> Tensor:
        return ops.softmax(drive, axis=1)


@dataclass(frozen=True)
class Bernoulli(Energy):
    """-z log sigmoid(mu) - (1 - z) log sigmoid(-mu), for values from 0 to 1."""

    settles = False
    is_least_at_prediction = True

    def __call__(self, state: Tensor, drive: Tensor) -> Tensor:
        return ops.softplus(drive) - state * drive

    def prediction(self, drive: Tensor) -> Tensor:
        return ops.sigmoid(drive)


@dataclass(frozen=True)
class _Formula(Energy):
    f: Callable[[Tensor, Tensor], Tensor]

    def __call__(self, state: Tensor, drive: Tensor) -> Tensor:
        return self.f(state, drive)


_NAMED: dict[str, type[Energy]] = {
    "gaussian": Gaussian,
    "sparse": Sparse,
    "cross_entropy": CrossEntropy,
    "bernoulli": Bernoulli,
}


def as_energy(energy: Any) -> Energy:
    """An energy from its object, its name, or a function f(state, drive). None is Gaussian."""
    if energy is None:
        return Gaussian()
    if isinstance(energy, Energy):
        return energy
    if isinstance(energy, type):
        raise TypeError(f"{energy.__name__} is a class. Write {energy.__name__}() for an energy.")
    if callable(energy):
        return _Formula(energy)
    return _NAMED[one_of("energy", str(energy).lower().replace("-", "_"), _NAMED)]()
