"""Feedback networks, whose states are overwritten at each timestep, as the programs they run.

A call names what it gives. "clamp/x" is held for every step and "frames/x" has a value for each;
"state/0/h" is where a state starts; "push/h" is added to each value that a state takes.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from functools import cached_property, reduce
from typing import NamedTuple

from deepity.compiler.autodiff.through_time import through_time
from deepity.compiler.ir.node import Kind
from deepity.compiler.trace import ops
from deepity.compiler.trace.batch import (
    are_finite,
    argument,
    batch_mean,
    batch_sum,
    per_batch,
    per_sample,
    samples,
    total,
    zero_samples,
)
from deepity.compiler.trace.loops import Scan
from deepity.compiler.trace.tensor import Tensor, Tensors
from deepity.graphs.graph import Edge
from deepity.graphs.schedules import Influence
from deepity.graphs.signals import Signals
from deepity.graphs.wiring import Wiring
from deepity.rules.delays import Slot, aged, slots_for
from deepity.rules.energies import Energy, Gaussian
from deepity.rules.model import Model
from deepity.rules.options import Options
from deepity.rules.terms import Term, terms_of
from deepity.rules.update import Update

LONGEST_STRIDE = 8


class Stride(NamedTuple):
    """A program takes `lead` timesteps before its loop, and `length` in each step of it."""

    length: int
    lead: int


EVERY_STEP = Stride(1, 0)


def fixed_lag(wiring: Wiring, edge: Edge) -> int | None:
    """How many timesteps back an edge reads, where that does not depend on the schedule."""
    if edge.delay is not None:
        return edge.delay
    if edge.source in wiring.inputs or not wiring.nodes[edge.source].state:
        return 0
    return 1 if edge.feedback else None


def influences(wiring: Wiring) -> Iterator[Influence]:
    _check(wiring)
    for name in wiring.states:
        for error in wiring.errors_of(name):
            for edge in wiring.reads(name, error):
                yield edge.source, name, fixed_lag(wiring, edge)


def _check(wiring: Wiring) -> None:
    if not wiring.inputs or not wiring.outputs:
        raise ValueError("A feedback network needs both inputs= and outputs=.")
    for name, node in wiring.nodes.items():
        if name in wiring.inputs and name in wiring.outputs:
            raise ValueError(f"{name!r} is given as an input, so it cannot be an output too.")
        if node.prior is not None:
            raise ValueError(f"Node {name!r} has a prior, which only a PCN can use.")
    if wiring.is_new:
        _check_nothing_is_ignored(wiring)


def _check_nothing_is_ignored(wiring: Wiring) -> None:
    """Only outputs are scored, so elsewhere an energy or a weight must change the state."""
    for term in terms_of(wiring):
        name = term.node
        if name in wiring.outputs:
            continue
        is_given = name in wiring.inputs
        if term.energy != Gaussian() and (is_given or not _has_link(term.energy)):
            raise ValueError(
                f"energy= on {name!r} would do nothing, since a feedback network scores only its "
                "outputs. Drop it, or make the node an output."
            )
        if term.weight != 1 and (is_given or len(wiring.errors_of(name)) == 1):
            raise ValueError(
                f"weight= on edge {wiring.edges_into(name, term.error)[0].name!r} would do "
                f"nothing: a feedback network uses it to average separate predictions of {name!r}, "
                "or to weigh an output's loss. To scale the signal, put Function(lambda x: "
                f"{term.weight:g} * x) on the edge."
            )


def _has_link(energy: Energy) -> bool:
    """Whether its prediction is a function of the drive, such as a softmax, and not the drive."""
    return type(energy).prediction is not Energy.prediction


class FeedbackModel(Model[Options]):
    has_implicit_states = False
    overwrites_states = True
    influences = staticmethod(influences)

    @cached_property
    def terms(self) -> list[Term]:
        return terms_of(self.wiring, self.options.use_cross_entropy)

    @cached_property
    def predictions(self) -> dict[str, list[Term]]:
        """Those of each state that moves."""
        found: dict[str, list[Term]] = {name: [] for name in self.wiring.states}
        for term in self.terms:
            found[term.node].append(term)
        return found

    @cached_property
    def slots(self) -> list[Slot]:
        wiring = self.wiring
        edges = (edge for edge in wiring.edges.values() if wiring.nodes[edge.source].state)
        own = [*((x, 0) for x in wiring.inputs), *((x, 1) for x in self.schedule.order)]
        return slots_for([*own, *((edge.source, self.lag(edge)) for edge in edges)])

    @cached_property
    def memory(self) -> list[Slot]:
        """What must pass from one call to the next."""
        unread = set(self.wiring.outputs) - {edge.source for edge in self.wiring.edges.values()}
        return [slot for slot in self.slots if slot.node not in unread]

    @cached_property
    def steps_to_reach(self) -> dict[str, int]:
        return {name: self.schedule.steps_to_reach(name) for name in self.wiring.outputs}

    def steps_for_gradients(self) -> dict[str, float]:
        return self.steps_to_use

    def lag(self, edge: Edge) -> int:
        lag = fixed_lag(self.wiring, edge)
        return int(self.schedule.name == "tree") if lag is None else lag

    @cached_property
    def steps_to_use(self) -> dict[str, float]:
        """For each edge, the timesteps that an input needs to pass along it to an output."""
        used, before, after = self._paths
        return dict.fromkeys(self.wiring.edges, math.inf) | {
            e.name: 1 + before.get(e.source, 0) + self.lag(e) + after[e.target] for e in used
        }

    def stride(self, given: Collection[str], steps: int) -> Stride:
        """For a call that wants only its last outputs.

        Where all the paths from a state to the outputs differ by multiples of p timesteps, just
        one in p of its values matters: in a tree of layers that each feed back, every other one.
        With p timesteps in each step of the loop, the rest are dead code.
        """
        period = self._period
        if not 1 < period <= min(steps, LONGEST_STRIDE) or any(
            x.startswith("frames/") for x in given
        ):
            return EVERY_STEP
        return Stride(period, steps % period)

    @cached_property
    def _period(self) -> int:
        used, _, after = self._paths
        inner = (edge for edge in used if edge.source not in self.wiring.inputs)
        return math.gcd(*(self.lag(e) + after[e.target] - after[e.source] for e in inner))

    @cached_property
    def _paths(self) -> tuple[list[Edge], dict[str, int], dict[str, int]]:
        """The edges that lead to an output; and each node's least lag from the inputs, and to
        the outputs."""
        import networkx as nx

        wiring = self.wiring
        paths: nx.MultiDiGraph[str] = nx.MultiDiGraph()
        paths.add_nodes_from(wiring.nodes)
        live = [e for e in wiring.edges.values() if e.target not in wiring.inputs]
        live = [edge for edge in live if edge.name not in wiring.cut]
        paths.add_weighted_edges_from((e.source, e.target, self.lag(e)) for e in live)
        before, after = (
            {name: int(n) for name, n in nx.multi_source_dijkstra_path_length(way, ends).items()}
            for way, ends in ((paths, wiring.inputs), (paths.reverse(), wiring.outputs))
        )
        return [edge for edge in live if edge.target in after], before, after

    def run(
        self, given: Collection[str], watched: Collection[str] = (), stride: Stride = EVERY_STEP
    ) -> tuple[dict[Slot, Tensor], Tensors]:
        """Every slot after the last step, and the `watched` states after each."""
        _, step = self._traced(given, stride)
        records = {x: step.loop.record(step.states[x].reshape(None, -1)) for x in watched}
        return step.loop.close(step.following), records

    def update(
        self, given: Collection[str], stride: Stride = EVERY_STEP
    ) -> Update[dict[Slot, Tensor]]:
        """Each output is scored from the loop's step "first/<node>" on, times "scale/<node>"."""
        carried, step = self._traced(given, stride)
        loop = step.loop
        loss = total(map(step.loss, self.wiring.outputs))
        handed_on = {carried[slot].node: x.node for slot, x in step.following.items()}
        slopes = through_time(loop, handed_on, loss, step.weights)

        sums = loop.carry({"loss": zero_samples(()), "inputs": zero_samples(())})
        inputs = total(per_sample(step.states[name]) for name in self.wiring.inputs)
        added = {"loss": sums["loss"] + loss, "inputs": sums["inputs"] + inputs}
        final = loop.close({**step.following, **added})
        gradients = {key: per_batch(x) for key, x in slopes.items()}
        mean = batch_mean(final["loss"])
        # Squares, since optimisers keep them: an overflow there would never wear off.
        sizes = (ops.sum(ops.square(x)) for x in gradients.values())
        valid = ops.isfinite(reduce(Tensor.__add__, sizes, mean + batch_sum(final["inputs"])))
        slots = {slot: final[slot] for slot in self.slots}
        return Update(gradients, self.optimized(gradients), mean, valid, slots)

    def is_finite(self, given: Collection[str]) -> Tensor:
        """1 if the inputs and the starting states are."""
        stored = (self._start(given, slot) for slot in self.slots if slot.argument in given)
        return are_finite([*stored, *(self.given(given, name) for name in self.wiring.inputs)])

    def given(self, given: Collection[str], name: str) -> Tensor:
        """A node's frames, or the value at which it is held."""
        shape = self.wiring.nodes[name].shape
        if f"frames/{name}" in given:
            return argument(f"frames/{name}", shape, Kind.FRAMES)
        return samples(f"clamp/{name}", shape)

    def _traced(self, given: Collection[str], stride: Stride) -> tuple[dict[Slot, Tensor], _Step]:
        """What an open loop carries, and the last timestep within it."""
        loop = Scan()
        stored = {slot: self._start(given, slot) for slot in self.slots}
        for _ in range(stride.lead):
            stored = _Step(self, given, loop, stored).following
        carried = loop.carry(stored)
        step = _Step(self, given, loop, carried)
        for _ in range(1, stride.length):
            step = _Step(self, given, loop, step.following)
        return carried, step

    def _start(self, given: Collection[str], slot: Slot) -> Tensor:
        shape = self.wiring.nodes[slot.node].shape
        start = samples(slot.argument, shape) if slot.argument in given else zero_samples(shape)
        return start if slot.age else _pushed(given, slot.node, start)


class _Step:
    """One timestep, from the `stored` slots to the `following` ones."""

    def __init__(
        self, model: FeedbackModel, given: Collection[str], loop: Scan, stored: dict[Slot, Tensor]
    ) -> None:
        self.model, self.wiring, self.given = model, model.wiring, given
        self.loop, self.stored, self.weights = loop, stored, model.wiring.weights()
        self.signals = Signals(self.wiring, self._read, self.weights)
        self.states: Tensors = {}
        for name in (*self.wiring.inputs, *model.schedule.order):
            value = self._fed(name) if name in self.wiring.inputs else self._new_value(name)
            self.states[name] = self.signals.intact(name, _pushed(given, name, value))
        self.following = {slot: self.states[slot.node] for slot in stored} | aged(stored)

    def loss(self, name: str) -> Tensor:
        target = self._fed(name)
        energy = total(
            term.weight * per_sample(term.energy(target, self._drive(term)))
            for term in self.model.predictions[name]
        )
        is_scored = self.loop.step >= argument(f"first/{name}")
        return is_scored * argument(f"scale/{name}") * energy

    def _new_value(self, name: str) -> Tensor:
        """The node's prediction; with several, their weighted mean; with none, what it had."""
        terms = self.model.predictions[name]
        if not terms:
            return self.stored[Slot(name)]
        weight = sum(term.weight for term in terms)
        parts = (
            (term.weight / weight if weight else 1 / len(terms))
            * term.energy.prediction(self._drive(term))
            for term in terms
        )
        return reduce(Tensor.__add__, parts)

    def _drive(self, term: Term) -> Tensor:
        return self.signals.drive(term.node, term.error)

    def _read(self, edge: Edge) -> Tensor:
        lag = self.model.lag(edge)
        return self.stored[Slot(edge.source, lag - 1)] if lag else self.states[edge.source]

    def _fed(self, name: str) -> Tensor:
        x = self.model.given(self.given, name)
        if x.node.type.kind != Kind.FRAMES:
            return x
        return self.loop.frame(x).reshape(None, *self.wiring.nodes[name].shape)


def _pushed(given: Collection[str], name: str, value: Tensor) -> Tensor:
    return value + samples(f"push/{name}", value.dims) if f"push/{name}" in given else value
