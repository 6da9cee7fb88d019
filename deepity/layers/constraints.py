"""What keeps weights, or states, within a set: applied after each of their steps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from deepity.compiler.trace import ops
from deepity.compiler.trace.tensor import Tensor
from deepity.errors import one_of, real_number


@dataclass(frozen=True)
class Sign:
    """Dale's law: each input's weights keep its sign, 1 or -1. Those of sign 0 are free."""

    signs: Any

    def __post_init__(self) -> None:
        signs = np.asarray(self.signs)
        if signs.ndim != 1 or not np.isin(signs, (-1, 0, 1)).all():
            raise ValueError("Sign takes 1, -1 or 0 for each of a layer's inputs.")
        object.__setattr__(self, "signs", tuple(map(int, signs)))

    def __call__(self, weight: Tensor) -> Tensor:
        return ops.where(weight * np.array(self.signs) < 0, 0, weight)


@dataclass(frozen=True)
class L1:
    """A proximal step for the energy `weight` |z|, which leaves exact zeros."""

    weight: float

    def __post_init__(self) -> None:
        real_number("L1's weight", self.weight)

    def __call__(self, state: Tensor, rate: Tensor | float) -> Tensor:
        return state - ops.clip(state, -self.weight * rate, self.weight * rate)


def _unit_columns(weight: Tensor) -> Tensor:
    return weight / ops.sqrt(ops.maximum(ops.sum(weight * weight, 0, keepdims=True), 1e-30))


def _nonnegative(state: Tensor, rate: Tensor | float) -> Tensor:
    return ops.maximum(state, 0)


def as_constraint(given: Any) -> Callable[[Tensor], Tensor]:
    named = {"unit_columns": _unit_columns}
    return given if callable(given) else named[one_of("constraint", given, named)]


def as_prox(given: Any) -> Callable[[Tensor, Tensor | float], Tensor]:
    named = {"nonnegative": _nonnegative}
    return given if callable(given) else named[one_of("prox", given, named)]
