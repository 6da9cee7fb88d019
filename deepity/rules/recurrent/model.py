"""Feedback networks, whose states are overwritten at each timestep, as the programs they run."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

from deepity.compiler.autodiff.through_time import through_time
from deepity.compiler.trace import ops
from deepity.compiler.trace.batch import (
    are_finite,
    batch_mean,
    batch_sum,
    per_batch,
    per_sample,
    total,
    zero_samples,
)
from deepity.compiler.trace.loops import Scan
from deepity.compiler.trace.tensor import Tensor, Tensors
from deepity.errors import one_of
from deepity.graphs.graph import Edge
from deepity.graphs.schedules import Influence
from deepity.graphs.wiring import Wiring
from deepity.rules.arguments import TRAINING, Arguments
from deepity.rules.delays import Slot, slots_for
from deepity.rules.model import Model, buffer_statistics
from deepity.rules.options import Options
from deepity.rules.recurrent.checks import check_links, check_wiring
from deepity.rules.recurrent.step import Slots, Step, starting_slots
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
    check_wiring(wiring)
    for name in wiring.states:
        for error in wiring.errors_of(name):
            for edge in wiring.reads(name, error):
                yield edge.source, name, fixed_lag(wiring, edge)


@dataclass(frozen=True, kw_only=True)
class FeedbackOptions(Options):
    """The options of a feedback network."""

    init: str = "zeros"

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("init", self.init, ("zeros", "forward"))


class FeedbackModel(Model[FeedbackOptions]):
    options_type = FeedbackOptions
    has_implicit_states = False
    overwrites_states = True
    influences = staticmethod(influences)

    @cached_property
    def terms(self) -> list[Term]:
        terms = terms_of(self.wiring, self.options.use_cross_entropy)
        check_links(self.wiring, terms)
        return terms

    @cached_property
    def priors(self) -> dict[str, Term]:
        return {term.node: term for term in self.terms if not term.reads}

    @cached_property
    def is_noisy(self) -> bool:
        return self.wiring.draws_noise or any(node.noise_std for node in self.wiring.nodes.values())

    @cached_property
    def predictions(self) -> dict[str, list[Term]]:
        """Those of each state that moves."""
        found: dict[str, list[Term]] = {name: [] for name in self.wiring.states}
        for term in self.terms:
            found[term.node] += [term] if term.reads else []
        return found

    @cached_property
    def slots(self) -> list[Slot]:
        wiring = self.wiring
        edges = (edge for edge in wiring.edges.values() if wiring.nodes[edge.source].state)
        moving = (*self.schedule.order, *wiring.memories)
        own = [*((x, 0) for x in wiring.inputs), *((x, 1) for x in moving)]
        return slots_for([*own, *((edge.source, self.lag(edge)) for edge in edges)])

    @cached_property
    def memory(self) -> list[Slot]:
        """What must pass from one call to the next."""
        wiring = self.wiring
        read = {*wiring.cells, *(edge.source for edge in wiring.edges.values())}
        unread = {x for x in wiring.outputs if x not in read and not wiring.nodes[x].is_smoothed}
        return [slot for slot in self.slots if slot.node not in unread]

    @cached_property
    def steps_to_reach(self) -> dict[str, int]:
        wiring = self.wiring
        started = set(wiring.inputs if self.options.init == "forward" else ())
        for name in wiring.states if started else ():
            edges = (x for error in wiring.errors_of(name) for x in wiring.reads(name, error))
            if any(edge.source in started and not edge.feedback for edge in edges):
                started.add(name)
        return {x: 1 if x in started else self.schedule.steps_to_reach(x) for x in wiring.outputs}

    @cached_property
    def steps_to_reach_all(self) -> int:
        return max(self.steps_to_reach.values())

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
        if self.wiring.dynamics or self.wiring.buffers or self.is_noisy or self.priors:
            return 1
        used, _, after = self._paths
        inner = (edge for edge in used if edge.source not in self.wiring.inputs)
        return math.gcd(*(self.lag(e) + after[e.target] - after[e.source] for e in inner))

    @cached_property
    def _paths(self) -> tuple[list[Edge], dict[str, int], dict[str, int]]:
        """The edges that lead to an output or a prior; and each node's least lag from the inputs,
        and to those."""
        import networkx as nx

        wiring = self.wiring
        paths: nx.MultiDiGraph[str] = nx.MultiDiGraph()
        paths.add_nodes_from(wiring.nodes)
        live = [e for e in wiring.edges.values() if e.target not in wiring.inputs]
        live = [edge for edge in live if edge.name not in wiring.cut]
        paths.add_weighted_edges_from((e.source, e.target, self.lag(e)) for e in live)
        scored = {*wiring.outputs, *self.priors}
        before, after = (
            {name: int(n) for name, n in nx.multi_source_dijkstra_path_length(way, ends).items()}
            for way, ends in ((paths, wiring.inputs), (paths.reverse(), scored))
        )
        return [edge for edge in live if edge.target in after], before, after

    def run(
        self, given: Collection[str], watched: Collection[str] = (), stride: Stride = EVERY_STEP
    ) -> tuple[Slots, Tensors]:
        """Every slot after the last step, and the `watched` values after each."""
        _, step = self.traced(given, stride)
        loop = step.arguments.loop
        records = {name: loop.record(step.value(name).reshape(None, -1)) for name in watched}
        return loop.close(step.following), records

    def update(self, given: Collection[str], stride: Stride = EVERY_STEP) -> Update[Slots]:
        carried, step = self.traced((*given, TRAINING), stride)
        loop, loss = step.arguments.loop, step.loss()
        slopes = self.through_time(carried, step, loss, step.weights)

        sums = loop.carry({"loss": zero_samples(()), "inputs": zero_samples(())})
        inputs = total(per_sample(step.states[name]) for name in self.wiring.inputs)
        added = {"loss": sums["loss"] + loss, "inputs": sums["inputs"] + inputs}
        buffers = step.context.updated(loop.carry(self.wiring.buffer_values()))
        final = loop.close({**step.following, **added, **buffers})
        statistics = buffer_statistics({key: final[key] for key in buffers})
        gradients = {key: per_batch(x) for key, x in slopes.items()}
        mean = batch_mean(final["loss"])
        # Squares, since optimisers keep them: an overflow there would never wear off.
        sizes = (ops.sum(ops.square(x)) for x in gradients.values())
        valid = ops.isfinite(reduce(Tensor.__add__, sizes, mean + batch_sum(final["inputs"])))
        slots = {slot: final[slot] for slot in self.slots}
        changed = self.completed(gradients, statistics, valid)
        return Update(gradients, changed, mean, valid, slots, statistics)

    @staticmethod
    def through_time(carried: Slots, step: Step, loss: Tensor, unknowns: Tensors) -> Tensors:
        handed_on = {carried[slot].node: x.node for slot, x in step.following.items()}
        return through_time(step.arguments.loop, handed_on, loss, unknowns)

    def is_finite(self, given: Collection[str]) -> Tensor:
        """1 if the inputs and the starting states are."""
        arguments, shapes = Arguments(given, Scan()), self.wiring.shapes
        nodes = {slot.argument: slot.node for slot in self.slots if slot.argument in given}
        nodes |= {f"clamp/{name}": name for name in self.wiring.inputs}
        return are_finite(arguments.whole(key, shapes[name]) for key, name in nodes.items())

    def traced(self, given: Collection[str], stride: Stride = EVERY_STEP) -> tuple[Slots, Step]:
        """What an open loop carries, and the last timestep within it."""
        arguments = Arguments(given, Scan())
        stored = starting_slots(self, arguments)
        for _ in range(stride.lead):
            stored = Step(self, arguments, stored).following
        carried = arguments.loop.carry(stored)
        step = Step(self, arguments, carried)
        for _ in range(1, stride.length):
            step = Step(self, arguments, step.following)
        return carried, step
