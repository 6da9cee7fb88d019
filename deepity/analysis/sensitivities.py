"""How a network's units depend on its input."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from deepity.backends.base import Array
from deepity.errors import refuse
from deepity.graphs.lesions import site_meant, units_meant
from deepity.graphs.wiring import Wiring
from deepity.rules.energies import CrossEntropy
from deepity.rules.experiments import CHOSEN_UNITS, Score
from deepity.rules.model import Model
from deepity.rules.recurrent import programs
from deepity.runtime.conditions import CallReader
from deepity.runtime.inputs import Data
from deepity.runtime.interventions import attach
from deepity.runtime.samples import real_array


def input_gradients(
    calls: CallReader, data: Data, of: Any, units: Any, steps: int | None
) -> dict[str, Array]:
    """For each input, flat samples or frames."""
    model, unroller = calls.model, calls.unroller
    name, f = read_score(model, data, of, units)
    batch = data.take()
    steps = (unroller.enough_steps if name in model.wiring.outputs else unroller.steps)(
        model, batch, steps
    )
    recipe = programs.input_gradients, tuple(batch), name, f
    results = unroller.query(model, recipe, batch, steps, data.labels)
    gradients = {x: results[f"gradient/{x}"] for x in model.wiring.inputs}
    for node, frames in gradients.items():
        if f"opening/{node}" in results:  # the forward start read the first frame too
            frames[0] += results[f"opening/{node}"]
    return gradients


def read_score(model: Model[Any], data: Data, of: Any, units: Any) -> tuple[str, Score]:
    """A node or an edge, and the function of it, if any. The chosen units join the data."""
    refuse(
        [port.what for port, _, _ in data.arrays if port.tokens],
        "holds tokens, which have no gradient. Feed their embeddings to the rest of the network.",
    )
    wiring = data.wiring
    is_pair = isinstance(of, tuple) and len(of) == 2 and callable(of[1])
    name, f = of if is_pair else (None, of) if callable(of) else (of, None)
    if name is None and len(wiring.outputs) != 1:
        raise ValueError(
            f"of= must name a node or an edge, since the outputs are {wiring.outputs}."
        )
    name = site_meant(wiring, wiring.outputs[0] if name is None else name)
    categorical = (term.node for term in model.terms if isinstance(term.energy, CrossEntropy))
    if units is None and f is None and name in categorical:
        raise ValueError(
            f"The probabilities of {name!r} always sum to 1, which has no gradient. Choose some "
            "with units=."
        )
    if units is not None:
        attach(data, CHOSEN_UNITS, "units", _chosen(name, wiring, units, data.count))
    return name, f


def _chosen(name: str, wiring: Wiring, units: Any, count: int) -> Array:
    shape = wiring.shapes[name]
    if tuple(getattr(units, "shape", ())) == (count, *shape):
        return real_array("units", units).reshape(count, -1)
    return np.isin(np.arange(math.prod(shape)), units_meant(name, shape, units))[None]
