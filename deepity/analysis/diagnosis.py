"""A look at each layer of a PCN as it settles on one batch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepity.analysis.summary import table
from deepity.compiler.ir.program import Program
from deepity.compiler.trace import ops
from deepity.compiler.trace.batch import batch_mean, per_sample, spread
from deepity.rules.pc.direct_feedback import activity
from deepity.rules.pc.learning import training_update
from deepity.rules.pc.model import PCModel, Query
from deepity.rules.terms import TermKey, edges_of

Arrays = Mapping[str, NDArray[Any]]

STILL = 1e-6  # a unit whose activity varies by less than this over the batch is dead
COLUMNS = {  # the heading and the format of each field of a report
    "energy": ".3g",
    "gradient": ".3g",
    "dead units": ".0%",
    "unsettled": ".3g",
    "degrees to backprop": ".1f",
    "moved": ".2g",
}


@dataclass(frozen=True)
class LayerReport:
    """One prediction and its weights. A figure that does not apply is NaN."""

    energy: float  # the mean over the batch, once settled
    gradient: float  # the norm of its weights' gradient
    dead: float  # the share of its node's units, or channels, whose activity never varies
    unsettled: float  # the norm of the gradient left on its node, as a mean over the batch
    angle: float  # degrees between its weights' gradient and backpropagation's
    moved: float  # how far its node's state is from where it started, as a share of its size


@dataclass(frozen=True, repr=False)
class Diagnosis(Mapping[TermKey, LayerReport]):
    """A report for each prediction, keyed as `Settled.errors` is. It prints as a table."""

    layers: dict[TermKey, LayerReport]

    def __getitem__(self, key: TermKey) -> LayerReport:
        return self.layers[key]

    def __iter__(self) -> Iterator[TermKey]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __repr__(self) -> str:
        rows = [["layer", *COLUMNS]]
        for key, report in self.items():
            figures = zip(COLUMNS.values(), astuple(report), strict=True)
            name = key if isinstance(key, str) else ": ".join(key)
            rows.append([name, *("-" if math.isnan(x) else format(x, form) for form, x in figures)])
        return table(rows, str.rjust)


def measurements(model: PCModel, query: Query) -> Program:
    """The program whose results `diagnosis` takes."""
    update = training_update(model.settling, query)
    if update.ended is None:
        raise ValueError(f"diagnose needs a rule that settles, and {model.rule!r} does not.")
    settling, results = update.ended.settling, {}
    for index, term in enumerate(settling.energy.terms[: len(model.terms)]):
        results[f"energy/{index}"] = batch_mean(settling.energy.total(settling.states, [term]))
    for name, pull in settling.pulls.items():
        state, start = settling.states[name], update.ended.start[name]
        change, size = (batch_mean(per_sample(abs(x))) for x in (state - start, state))
        results[f"moved/{name}"] = ops.where(change, change / size, 0)
        # In units of each sample's sum, since the square of a deep layer's would underflow.
        unit = ops.maximum(per_sample(abs(pull)), 1e-36)
        length = unit * ops.sqrt(per_sample(ops.square(pull / spread(unit, pull))))
        results[f"pull/{name}"] = batch_mean(length)
        results[f"activity/{name}"] = activity(model.wiring, name, settling.states[name], True)
    return update.reported(results)


def diagnosis(model: PCModel, results: Arrays, gradients: Arrays, control: Arrays) -> Diagnosis:
    """`control` holds backpropagation's gradients."""
    wiring, layers = model.wiring, {}
    for index, term in enumerate(model.terms):
        keys = [k for e in edges_of(wiring, term.node, term.error) for k in wiring.keys_of(e)]
        ours, theirs = (_joined(each, keys) for each in (gradients, control))
        dead = math.nan
        if (active := results.get(f"activity/{term.node}")) is not None and len(active) > 1:
            dead = _dead_share(active, wiring.nodes[term.node].shape)
        layers[term.key] = LayerReport(
            float(results[f"energy/{index}"]),
            float(np.linalg.norm(ours)) if keys else math.nan,
            dead,
            float(results.get(f"pull/{term.node}", math.nan)),
            _degrees(ours, theirs),
            float(results.get(f"moved/{term.node}", math.nan)),
        )
    return Diagnosis(layers)


def _joined(arrays: Mapping[str, NDArray[Any]], keys: list[str]) -> NDArray[np.float64]:
    return np.concatenate([np.zeros(0), *(arrays[key].ravel() for key in keys)])


def _dead_share(active: NDArray[Any], shape: tuple[int, ...]) -> float:
    ranges = np.ptp(active, axis=0).reshape(shape[0], -1).max(axis=1)
    return float(np.mean(ranges < STILL))


def _degrees(a: NDArray[np.float64], b: NDArray[np.float64]) -> float:
    norms = np.linalg.norm(a) * np.linalg.norm(b)
    return math.degrees(math.acos(np.clip(a @ b / norms, -1, 1))) if norms else math.nan
