"""The energy's sharpest curvature. Settling is stable at rates below 2 divided by it."""

from __future__ import annotations

import numpy as np

from deepity.compiler.autodiff.gradients import gradient
from deepity.compiler.trace import ops
from deepity.compiler.trace.batch import (
    argument,
    batch_sum,
    spread,
    sum_of_all,
    zero_samples,
)
from deepity.compiler.trace.loops import Scan
from deepity.compiler.trace.tensor import Tensor, Tensors
from deepity.rules.pc.energy import NetworkEnergy

# The probe's length: short beside an activation's bend, and long beside the states' rounding.
PROBE_LENGTH, PROBE_SHARE = 1e-2, 1e-5
TINY = 1e-20


def curvature(energy: NetworkEnergy, states: Tensors, located: bool) -> Tensors:
    """Power iteration on every sample, for the call's `steps`.

    Gives "curvature", which leans towards the batch's largest. If `located`, it also gives each
    settling node's "share/<node>" of that direction. Both come from sums over the batch, so
    processes that share a batch agree on them.
    """
    position = energy.position(states)
    names = [name for name in energy.free if name not in energy.followers]
    rng = np.random.default_rng(0)
    guess = {x: zero_samples(states[x].dims) + rng.normal(size=states[x].dims) for x in names}
    length = PROBE_LENGTH + PROBE_SHARE * _norm({name: states[name] for name in names})

    loop = Scan()
    direction = loop.carry(_unheld(energy, guess))
    scale = length / (_norm(direction) + TINY)
    probed = position | {x: position[x] + spread(scale, v) * v for x, v in direction.items()}
    bend = _bend(energy, position, probed, names)
    bent = {x: energy.mobility(x) * v * spread(1 / length, v) for x, v in bend.items()}
    sharpest = loop.close(_unheld(energy, bent))

    each = _norm(sharpest)
    # In units of the rate, so that the power stays within range.
    leaning = (each * argument("inference_rate")) ** 4 + TINY
    shares = {
        f"share/{name}": batch_sum(leaning * (_norm({name: v}) / (each + TINY)))
        for name, v in sharpest.items()
        if located
    }
    return {"curvature": batch_sum(leaning * each) / batch_sum(leaning), **shares}


def _bend(energy: NetworkEnergy, position: Tensors, probed: Tensors, names: list[str]) -> Tensors:
    """The change in the gradient, carried back along the slopes at `position` (Gauss-Newton).

    A plain difference of gradients would mistake each ReLU's corner for a sharp curve.
    """

    def compared(position: Tensors) -> list[tuple[Tensor, Tensor]]:
        scoring, states = energy.at(position)
        return [scoring.compared(term, states) for term in energy.terms]

    changes = [
        after - before
        for term, here, there in zip(
            energy.terms, compared(position), compared(probed), strict=True
        )
        for before, after in zip(
            energy.slopes(term, *here), energy.slopes(term, *there), strict=True
        )
    ]

    def work(unknowns: Tensors) -> list[Tensor]:
        values = (x for pair in compared(position | unknowns) for x in pair)
        return [change * x for change, x in zip(changes, values, strict=True)]

    return gradient(work, {name: position[name] for name in names}, energy.feedback)


def _unheld(energy: NetworkEnergy, direction: Tensors) -> Tensors:
    return {name: energy.holding(name, ops.zeros_like(v), v) for name, v in direction.items()}


def _norm(parts: Tensors) -> Tensor:
    return ops.sqrt(sum_of_all(map(ops.square, parts.values())))
