"""One timestep of a feedback network, and the state before the first."""

from __future__ import annotations

import math
from functools import reduce
from typing import TYPE_CHECKING

from deepity.compiler.trace import ops
from deepity.compiler.trace.batch import (
    HASH_RANGE,
    argument,
    normal,
    per_sample,
    samples,
    total,
    zero_samples,
)
from deepity.compiler.trace.context import Context
from deepity.compiler.trace.tensor import Tensor, Tensors
from deepity.graphs.graph import Edge
from deepity.graphs.signals import Signals
from deepity.rules.arguments import SAMPLE_WEIGHT, TRAINING, Arguments, frames_key
from deepity.rules.delays import Slot, aged
from deepity.rules.experiments import Changes
from deepity.rules.recurrent.checks import has_link
from deepity.rules.targets import misfits

if TYPE_CHECKING:
    from deepity.rules.recurrent.model import FeedbackModel

Slots = dict[Slot, Tensor]


def starting_slots(model: FeedbackModel, arguments: Arguments) -> Slots:
    """Those that the call gives; or else the forward pass's, or the declared ones."""
    wiring, weights, slots = model.wiring, model.wiring.weights(), {}
    starts = {
        name: zero_samples(wiring.shapes[name]) + weights.get(f"{name}.initial", 0)
        for name in (*wiring.states, *wiring.memories)
    }
    if model.options.init == "forward":
        starts = _forward_pass(model, arguments, starts)
    for slot in model.slots:
        x = starts[slot.node]
        x = samples(slot.argument, x.dims) if slot.argument in arguments else x
        slots[slot] = x if slot.age else _pushed(arguments, slot.node, x)
    return slots


class Step:
    """From the `stored` slots to the `following` ones."""

    def __init__(self, model: FeedbackModel, arguments: Arguments, stored: Slots) -> None:
        self.model, self.wiring = model, model.wiring
        self.arguments, self.stored, self.weights = arguments, stored, model.wiring.weights()
        self.changes = Changes(arguments.given, arguments.loop)
        self.timestep = arguments.loop.step + argument("start")
        self.context = Context(TRAINING in arguments, self.timestep)
        self.signals = Signals(
            self.wiring, self._read, self.weights, self._before, self.changes, self.context
        )
        self.states: Tensors = {}
        for number, name in enumerate((*self.wiring.inputs, *model.schedule.order)):
            value = self._input(number, name) if name in self.wiring.inputs else self._moved(name)
            value = _pushed(arguments, name, self._with_noise(number, name, value))
            self.states[name] = self.signals.finished(name, value)
        self.following = {slot: self.value(slot.node) for slot in stored} | aged(stored)

    def value(self, name: str) -> Tensor:
        """Of a state, a cell's memory, a junction or an edge."""
        return self.states[name] if name in self.states else self.signals.value(name)

    def loss(self) -> Tensor:
        """Each output with a target is scored from the loop's step "first/<node>" on, times
        "scale/<node>"; and each prior at every step, times "prior_scale"."""
        scored = [name for name in self.wiring.outputs if f"clamp/{name}" in self.arguments]
        penalties = [self._penalty(name) for name in self.model.priors]
        return self.arguments.factor(SAMPLE_WEIGHT) * total([*map(self._error, scored), *penalties])

    def _penalty(self, name: str) -> Tensor:
        state = self.states[name]
        energy = self.model.priors[name].energy(state, ops.zeros_like(state))
        return argument("prior_scale") * per_sample(energy)

    def _error(self, name: str) -> Tensor:
        arguments, node = self.arguments, self.wiring.nodes[name]
        terms = self.model.predictions[name]
        target, masked = arguments.samples(f"clamp/{name}", node.shape), f"mask/{name}"
        mask = arguments.samples(masked, node.shape) if masked in arguments else 1.0
        is_altered = (
            node.is_smoothed or node.noise_std or name in {*self.changes.by_site, *self.wiring.kept}
        )
        if is_altered and any(has_link(term.energy) for term in terms):
            raise ValueError(
                f"The loss scores {name!r} before its softmax or sigmoid, and would miss an "
                "intervention or a lesion on it. Put that on the edge that drives it."
            )
        scored = (
            self.states[name] if is_altered else self.signals.drive(name, x.error) for x in terms
        )
        energy = total(
            term.weight * per_sample(mask * term.energy(target, x))
            for term, x in zip(terms, scored, strict=True)
        )
        is_scored = arguments.loop.step >= argument(f"first/{name}")
        energy = energy + ops.where(is_scored * misfits(terms, target, mask), math.nan, 0)
        return is_scored * argument(f"scale/{name}") * arguments.factor(f"used/{name}") * energy

    def _input(self, number: int, name: str) -> Tensor:
        x = self.arguments.samples(f"clamp/{name}", self.wiring.shapes[name])
        for output in self.wiring.outputs:
            if (key := f"loop/{number}/{output}") in self.arguments:
                is_closed = self.arguments.factor(key, len(x.dims))
                x = ops.where(is_closed, self._before(output).reshape(None, *x.dims), x)
        return x

    def _moved(self, name: str) -> Tensor:
        node, before = self.wiring.nodes[name], self._before(name)
        goal = _prediction(self.model, self.signals, name, before)
        if not node.is_smoothed:
            return goal
        is_learned = isinstance(node.tau, str)
        rate = ops.sigmoid(self.weights[f"{name}.rate_logit"]) if is_learned else 1 / node.tau
        return before + (goal - before) * rate

    def _with_noise(self, stream: int, name: str, x: Tensor) -> Tensor:
        std = self.wiring.nodes[name].noise_std
        if not std or "keys" not in self.arguments:
            return x
        return x + std * normal(x.dims, samples("keys", (2,)), self.timestep, stream)

    def _before(self, name: str) -> Tensor:
        return self.stored[Slot(name)]

    def _read(self, edge: Edge) -> Tensor:
        lag = self.model.lag(edge)
        return self.stored[Slot(edge.source, lag - 1)] if lag else self.states[edge.source]


def _prediction(model: FeedbackModel, signals: Signals, name: str, before: Tensor) -> Tensor:
    """A node's prediction; with several, their weighted mean; with none, what it had."""
    terms = model.predictions[name]
    weight = sum(term.weight for term in terms)
    parts = [
        (term.weight / weight if weight else 1 / len(terms))
        * term.energy.prediction(signals.drive(name, term.error))
        for term in terms
    ]
    return reduce(Tensor.__add__, parts or [before])


def _forward_pass(model: FeedbackModel, arguments: Arguments, declared: Tensors) -> Tensors:
    """Each state at its drive from the first input, with feedback edges reading the `declared`."""
    wiring = model.wiring
    states: Tensors = {}
    signals = Signals(
        wiring,
        lambda edge: (declared if edge.feedback else states)[edge.source],
        wiring.weights(),
        declared.__getitem__,
        context=Context(TRAINING in arguments, timestep=HASH_RANGE - 1),
    )
    for name in wiring.inputs:
        role = "opening" if frames_key(f"clamp/{name}") in arguments.given else "clamp"
        states[name] = samples(f"{role}/{name}", wiring.shapes[name])
    for name in model.schedule.order:
        states[name] = signals.intact(name, _prediction(model, signals, name, declared[name]))
    return states | {name: signals.value(name) for name in wiring.memories}


def _pushed(arguments: Arguments, name: str, x: Tensor) -> Tensor:
    return x + samples(f"push/{name}", x.dims) if f"push/{name}" in arguments else x
