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
    # In words, the only values that it can score, if there is a limit: see `misfit`.
    scores = ""

    @abstractmethod
    def __call__(self, state: Tensor, drive: Tensor) -> Tensor:
        """The energy of each element. A sample's energy is their sum."""

    def prediction(self, drive: Tensor) -> Tensor:
        """The state that the drive expects. The error is the state less this."""
        return drive

    def misfit(self, state: Tensor) -> Tensor:
        """1 where a given value is not one that it `scores`, and 0 elsewhere."""
        return ops.zeros_like(state)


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
    """-z log softmax(mu), along `axis` of the batch.

    By default that is the one that the last weights produce: a convolution's channels, or the last.
    """

    axis: int | None = None
    settles = False
    is_least_at_prediction = True
    scores = (
        "class indices, or probabilities that sum to 1. For several labels at once, or none, use "
        "energy='bernoulli'; to leave a sample out, use sample_weight"
    )

    def __post_init__(self) -> None:
        if self.axis is not None and (type(self.axis) is not int or self.axis == 0):
            raise ValueError(
                f"axis must be a whole number other than 0, the batch's, not {self.axis!r}."
            )

    def __call__(self, state: Tensor, drive: Tensor) -> Tensor:
        return -state * ops.log_softmax(drive, self.axis or 1)

    def prediction(self, drive: Tensor) -> Tensor:
        return ops.softmax(drive, self.axis or 1)

    def misfit(self, state: Tensor) -> Tensor:
        # There is room for probabilities that were rounded to two digits, or to bfloat16.
        return (state < 0) | (abs(ops.sum(state, self.axis or 1, keepdims=True) - 1) > 0.025)


@dataclass(frozen=True)
class Bernoulli(Energy):
    """-z log sigmoid(mu) - (1 - z) log sigmoid(-mu), for values from 0 to 1."""

    settles = False
    is_least_at_prediction = True
    scores = "values from 0 to 1. Map two labels to 0 and 1, and scale pixels"

    def __call__(self, state: Tensor, drive: Tensor) -> Tensor:
        return ops.softplus(drive) - state * drive

    def prediction(self, drive: Tensor) -> Tensor:
        return ops.sigmoid(drive)

    def misfit(self, state: Tensor) -> Tensor:
        return abs(state - 0.5) > 0.5 + 1e-6  # resizing an image can overshoot by a rounding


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
