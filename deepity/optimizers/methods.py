"""Optimisers, with the same arithmetic as PyTorch's."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from deepity.compiler.trace import ops
from deepity.compiler.trace.tensor import Tensor, Tensors
from deepity.errors import one_of, real_number


class Optimizer(ABC):
    """Subclass this for a new update. All of its state starts at zero.

    `slots` names the arrays kept for each parameter, and `counters` the numbers.
    """

    slots: ClassVar[tuple[str, ...]] = ()
    counters: ClassVar[tuple[str, ...]] = ()

    def advance(self, counters: Tensors) -> Tensors:
        """The counters for the step about to be taken."""
        return counters

    @abstractmethod
    def update(
        self, weight: Tensor, gradient: Tensor, state: Tensors, rate: Tensor, decay: float
    ) -> tuple[Tensor, Tensors]:
        """The new weight and its new slots. `state` holds its slots and its counters."""


@dataclass(frozen=True)
class SGD(Optimizer):
    """Gradient descent. With `momentum` m it follows v = m v + g."""

    momentum: float = 0.0
    slots = ("velocity",)

    def __post_init__(self) -> None:
        real_number("momentum", self.momentum, below=1)

    def update(
        self, weight: Tensor, gradient: Tensor, state: Tensors, rate: Tensor, decay: float
    ) -> tuple[Tensor, Tensors]:
        velocity = self.momentum * state["velocity"] + (gradient + decay * weight)
        return weight - rate * velocity, {"velocity": velocity} if self.momentum else {}


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015). Weight decay is added to the gradient."""

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    slots = ("mean", "square")
    counters = ("mean_correction", "square_correction")

    def __post_init__(self) -> None:
        real_number("beta1", self.beta1, below=1)
        real_number("beta2", self.beta2, below=1)
        real_number("eps", self.eps, least=1e-30)

    def advance(self, counters: Tensors) -> Tensors:
        # 1 - beta^t by recurrence, which unlike the power loses no digits while t is small.
        return {
            "mean_correction": _average(counters["mean_correction"], 1.0, self.beta1),
            "square_correction": _average(counters["square_correction"], 1.0, self.beta2),
        }

    def update(
        self, weight: Tensor, gradient: Tensor, state: Tensors, rate: Tensor, decay: float
    ) -> tuple[Tensor, Tensors]:
        gradient = gradient + decay * weight
        mean = _average(state["mean"], gradient, self.beta1)
        square = _average(state["square"], gradient * gradient, self.beta2)
        # The corrections go on the scalars, where they cost nothing.
        root = ops.sqrt(state["square_correction"])
        step = rate * root / state["mean_correction"] * mean / (ops.sqrt(square) + self.eps * root)
        return weight - step, {"mean": mean, "square": square}


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with weight decay applied to the weights directly (Loshchilov and Hutter, 2019)."""

    def update(
        self, weight: Tensor, gradient: Tensor, state: Tensors, rate: Tensor, decay: float
    ) -> tuple[Tensor, Tensors]:
        return super().update(weight * (1 - rate * decay), gradient, state, rate, 0.0)


_NAMED: dict[str, type[Optimizer]] = {"SGD": SGD, "ADAM": Adam, "ADAMW": AdamW}


def as_optimizer(optimizer: str | Optimizer) -> Optimizer:
    if isinstance(optimizer, Optimizer):
        return optimizer
    return _NAMED[one_of("optimizer", str(optimizer).upper(), _NAMED)]()


def _average(old: Tensor, new: Tensor | float, keep: float) -> Tensor:
    return keep * old + (1 - keep) * new
