"""One step of an optimiser, on a program's variables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from deepity.compiler.trace import ops
from deepity.compiler.trace.batch import variable
from deepity.compiler.trace.tensor import Tensor, Tensors
from deepity.optimizers.methods import Adam, AdamW, Optimizer

REGIME = "optimizer/regime"  # the variable exists once Adam's moments are kept in units
LARGEST_MEAN = 1e15  # in units, so that a scale that collapses cannot make a moment infinite


class Scales(NamedTuple):
    """How large each weight's gradient is, as a share of the output's; 1 if it is not listed.

    Adam takes each gradient in units of its scale, so `eps` and float32's range are relative to
    it. Its moments are converted as the scale changes, which leaves it Adam. But where `regime`
    changes too, as a settling rate does, they are taken to have changed as the gradient has.
    """

    sizes: Mapping[str, Tensor]
    regime: Tensor | None = None


def optimizer_step(
    optimizer: Optimizer,
    current: Mapping[str, Tensor],
    gradients: Mapping[str, Tensor],
    rates: Mapping[str, Tensor],
    decay: Mapping[str, float],
    scope: str = "optimizer",
    scales: Scales | None = None,
) -> Tensors:
    """The new value of every variable that one step changes, by name.

    `current` holds any that this program has already changed. The optimiser's own are named
    "scope/slot/key" and "scope/counter/key".
    """

    def value(name: str, dims: tuple[int, ...] = ()) -> Tensor:
        return current[name] if name in current else variable(name, dims)

    changed: Tensors = {}
    scales = scales if type(optimizer) in (Adam, AdamW) else None
    if scales:
        changed[REGIME] = value(REGIME) if scales.regime is None else scales.regime
    for key, gradient in gradients.items():
        own = optimizer.advance({x: value(f"{scope}/{x}/{key}") for x in optimizer.counters})
        state = {slot: value(f"{scope}/{slot}/{key}", gradient.dims) for slot in optimizer.slots}
        decaying: Tensor | float = decay.get(key, 0.0)
        if scales:
            stored = value(f"{scope}/scale/{key}")
            before = ops.where(stored, stored, 1)
            size = scales.sizes.get(key, 1.0)
            unit = ops.where(ops.isfinite(ops.divide(1, size)), size, before)
            if decaying and type(optimizer) is Adam:  # it adds the decay to the gradient
                unit = ops.maximum(unit, decaying)
                decaying = decaying / unit
            is_same = (stored == 0) | (changed[REGIME] == value(REGIME))
            state = _converted(state, ops.where(is_same, before / unit, 1))
            gradient = ops.clip(gradient * (1 / unit), -LARGEST_MEAN, LARGEST_MEAN)
            own = own | {"scale": unit}
        weight = value(key, gradient.dims)
        changed[key], slots = optimizer.update(weight, gradient, state | own, rates[key], decaying)  # type: ignore[arg-type]
        changed |= {f"{scope}/{name}/{key}": x for name, x in (own | slots).items()}
    return changed


def _converted(moments: Tensors, factor: Tensor) -> Tensors:
    return {
        "mean": ops.clip(moments["mean"] * factor, -LARGEST_MEAN, LARGEST_MEAN),
        "square": ops.minimum(moments["square"] * factor * factor, LARGEST_MEAN**2),
    }
