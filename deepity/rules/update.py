"""What a network of either kind learns from one batch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from deepity.compiler.ir.program import Program
from deepity.compiler.trace import ops
from deepity.compiler.trace.programs import program_of
from deepity.compiler.trace.tensor import Tensor, Tensors


@dataclass(frozen=True)
class Update[T]:
    """`changed` has each variable's new value, or its old one if the batch was not `valid`."""

    gradients: Tensors
    changed: Tensors
    mean_energy: Tensor
    valid: Tensor
    ended: T  # where the states came to
    statistics: Mapping[str, Tensor] = field(default_factory=dict)  # see `Model.completed`

    def applied(self, results: Mapping[str, Tensor] = {}) -> Program:
        """The program that makes it. Its "energy" is NaN if it was refused."""
        scales = {name: x for name, x in self.statistics.items() if name.startswith("scale/")}
        return program_of({**results, **scales, **self._energy}, self.changed)

    def reported(self, results: Mapping[str, Tensor] = {}) -> Program:
        """The program that only gives its "energy", gradients and statistics."""
        gradients = {f"gradient/{key}": x for key, x in self.gradients.items()}
        gradients |= {f"statistic/{name}": x for name, x in self.statistics.items()}
        return program_of({**results, **gradients, **self._energy, "invalid": 1 - self.valid})

    @property
    def _energy(self) -> Tensors:
        return {"energy": ops.where(self.valid, self.mean_energy, math.nan)}
