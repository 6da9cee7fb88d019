"""One step of an optimiser, on a program's variables."""

from __future__ import annotations

from collections.abc import Mapping

from deepity.compiler.trace.batch import variable
from deepity.compiler.trace.tensor import Tensor, Tensors
from deepity.optimizers.methods import Optimizer


def optimizer_step(
    optimizer: Optimizer,
    current: Mapping[str, Tensor],
    gradients: Mapping[str, Tensor],
    rate: Tensor,
    decay: Mapping[str, float],
    scope: str = "optimizer",
) -> Tensors:
    """The new value of every variable that one step changes, by name.

    `current` holds any that this program has already changed. The optimiser's own are named
    "scope/slot/key" and "scope/counter".
    """

    def value(name: str, dims: tuple[int, ...] = ()) -> Tensor:
        return current[name] if name in current else variable(name, dims)

    counters = optimizer.advance({name: value(f"{scope}/{name}") for name in optimizer.counters})
    changed = {f"{scope}/{name}": x for name, x in counters.items()}
    for key, gradient in gradients.items():
        state = {slot: value(f"{scope}/{slot}/{key}", gradient.dims) for slot in optimizer.slots}
        weight = value(key, gradient.dims)
        changed[key], slots = optimizer.update(
            weight, gradient, state | counters, rate, decay.get(key, 0.0)
        )
        changed |= {f"{scope}/{slot}/{key}": x for slot, x in slots.items()}
    return changed
