"""One step of an optimiser, on a program's variables."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from deepity.compiler.trace import ops
from deepity.compiler.trace.batch import variable
from deepity.compiler.trace.composites import InPlace
from deepity.compiler.trace.tensor import Shape, Tensor, Tensors, as_tensor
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
    current: Mapping[str, Tensor] | None,
    gradients: Mapping[str, Tensor],
    rates: Mapping[str, Tensor],
    decay: Mapping[str, float],
    scope: str = "optimizer",
    scales: Scales | None = None,
    allowed: Tensor | float = 1.0,
) -> Tensors:
    """The new value of every variable that one step changes, by name, unless `allowed` is 0.

    `current` holds any that this program has already changed. The optimiser's own are named
    "scope/slot/key" and "scope/counter/key". If `current` is None, this is the program's only step,
    and it may change those in place and leave them out.
    """

    def value(name: str, dims: tuple[int, ...] = ()) -> Tensor:
        return current[name] if current and name in current else variable(name, dims)

    changed: Tensors = {}
    counters, is_same_regime = optimizer.counters, None
    if scales and _has_units(optimizer):
        regime = value(REGIME) if scales.regime is None else scales.regime
        changed[REGIME] = ops.where(allowed, regime, value(REGIME))
        counters, is_same_regime = (*counters, "scale"), regime == value(REGIME)
    in_place = InPlace(partial(_step, optimizer), scope)
    for key, gradient in gradients.items():
        shapes = dict.fromkeys(counters, ()) | dict.fromkeys(optimizer.slots, gradient.dims)
        size = scales.sizes.get(key, 1.0) if scales else 1.0
        own = value(key, gradient.dims), gradient, rates[key], decay.get(key, 0.0), size
        args = allowed, is_same_regime, *own
        if current is None and (moved := in_place(key, shapes, *args)) is not None:
            changed[key] = moved
            continue
        state = {x: value(f"{scope}/{x}/{key}", dims) for x, dims in shapes.items()}
        for name, x in _step(optimizer, *args, **state).items():
            changed[key if name is None else f"{scope}/{name}/{key}"] = x
    return changed


def without_units(optimizer: Optimizer, shapes: Mapping[str, Shape]) -> Tensors:
    """The variables of these weights' optimiser, converted for steps that are given no scales."""
    changed: Tensors = {}
    for key, dims in shapes.items() if _has_units(optimizer) else ():
        names = {x: f"optimizer/{x}/{key}" for x in ("scale", *optimizer.slots)}
        scale = variable(names["scale"])
        moments = {x: variable(names[x], dims) for x in optimizer.slots}
        converted = _converted(moments, ops.where(scale, scale, 1)) | {"scale": as_tensor(1)}
        changed |= {names[x]: value for x, value in converted.items()}
    return changed


def _has_units(optimizer: Optimizer) -> bool:
    return type(optimizer) in (Adam, AdamW)


def _step(
    optimizer: Optimizer,
    allowed: Tensor | float,
    is_same_regime: Tensor | None,
    weight: Tensor,
    gradient: Tensor,
    rate: Tensor,
    decay: Any,
    size: Tensor | float,
    /,
    **old: Tensor,
) -> dict[str | None, Tensor]:
    """One weight's new slots and counters, and under None its new value. There is a regime if the
    moments are kept in units."""
    own = optimizer.advance({x: old[x] for x in optimizer.counters})
    state = {slot: old[slot] for slot in optimizer.slots}
    if is_same_regime is not None:
        before = ops.where(old["scale"], old["scale"], 1)
        unit = ops.where(ops.isfinite(ops.divide(1, size)), size, before)
        if decay and type(optimizer) is Adam:  # it adds the decay to the gradient
            unit = ops.maximum(unit, decay)
            decay = decay / unit
        is_same = (old["scale"] == 0) | is_same_regime
        state = _converted(state, ops.where(is_same, before / unit, 1))
        gradient = ops.clip(gradient * (1 / unit), -LARGEST_MEAN, LARGEST_MEAN)
        own = own | {"scale": unit}
    moved, slots = optimizer.update(weight, gradient, state | own, rate, decay)
    return {
        None: ops.where(allowed, moved, weight),
        **{name: ops.where(allowed, x, old.get(name, x)) for name, x in (own | slots).items()},
    }


def _converted(moments: Tensors, factor: Tensor) -> Tensors:
    return {
        "mean": ops.clip(moments["mean"] * factor, -LARGEST_MEAN, LARGEST_MEAN),
        "square": ops.minimum(moments["square"] * factor * factor, LARGEST_MEAN**2),
    }
