"""The dense layer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepity.compiler.trace.tensor import Shape, Tensor
from deepity.errors import whole_number
from deepity.layers.base import Layer, Parameter
from deepity.layers.constraints import Sign, as_constraint


@dataclass(frozen=True, eq=False)
class Linear(Layer):
    """y = x W^T + b, with W of shape (out_n, in_n) as in PyTorch.

    `mask`, of W's shape, is 1 or True where a connection exists. The others have no effect.
    `constraint` acts on W after each update: "unit_columns", `Sign(signs)`, or a function.
    """

    in_n: int
    out_n: int
    bias: bool = True
    mask: Any = None
    constraint: Any = None

    feature_axis = -1

    def __post_init__(self) -> None:
        whole_number("Linear's in_n", self.in_n)
        whole_number("Linear's out_n", self.out_n)
        if self.mask is not None:
            object.__setattr__(self, "mask", _checked_mask(self.mask, (self.out_n, self.in_n)))
        if self.constraint is not None:
            as_constraint(self.constraint)
        if isinstance(self.constraint, Sign) and len(self.constraint.signs) != self.in_n:
            raise ValueError(f"Sign needs one sign for each of the {self.in_n} inputs.")

    @property
    def input_shape(self) -> Shape:
        return (self.in_n,)

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        if shape[-1:] != (self.in_n,):
            repair = "Put Flatten() before it" if len(shape) > 1 else f"Make its in_n {shape[0]}"
            raise ValueError(f"It takes {self.in_n} features, but gets shape {shape}. {repair}.")
        weight = Parameter.weight((self.out_n, self.in_n), self.in_n, self.out_n)
        if self.mask is not None:
            dense = weight.init
            weight = replace(
                weight, init=lambda rng, shape: dense(rng, shape) * self.mask, mask=self.mask
            )
        if self.constraint is not None:
            weight = replace(weight, constraint=as_constraint(self.constraint))
        bias = {"bias": Parameter.bias((self.out_n,), self.in_n)} if self.bias else {}
        return {"weight": weight, **bias}

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | float = 0.0) -> Tensor:
        return x @ (weight if self.mask is None else weight * self.mask).T + bias

    def _identity(self) -> tuple[Any, ...]:
        mask = None if self.mask is None else self.mask.tobytes()
        return self.in_n, self.out_n, self.bias, mask, self.constraint

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        bias = "" if self.bias else ", bias=False"
        mask = "" if self.mask is None else f", mask=<{self.mask.sum()} of {self.mask.size}>"
        constraint = "" if self.constraint is None else f", constraint={self.constraint!r:.40}"
        return f"{type(self).__name__}({self.in_n}, {self.out_n}{bias}{mask}{constraint})"


def _checked_mask(values: Any, shape: Shape) -> NDArray[np.bool_]:
    given = np.asarray(values)
    if given.shape != shape:
        raise ValueError(f"Linear's mask must be (out_n, in_n) = {shape}, not {given.shape}.")
    if not np.isin(given, (0, 1)).all():
        raise ValueError("Linear's mask may hold only 0 and 1, or False and True.")
    mask = given.astype(bool)
    mask.flags.writeable = False
    return mask
