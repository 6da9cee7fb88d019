"""Predictive coding: the parts that a network's options pick, put together for one query."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from deepity.errors import refuse, whole_number
from deepity.graphs.graph import Edge
from deepity.graphs.schedules import Schedule
from deepity.graphs.wiring import Wiring
from deepity.layers.base import Parameter
from deepity.program import ops
from deepity.program.batch import are_finite, batch_mean, batch_sum, rows, variable
from deepity.program.gradients import has_poles
from deepity.program.node import tracing
from deepity.program.tensor import Tensor
from deepity.rules.compatibility import check_options
from deepity.rules.depth import mu_pc_multipliers, with_skips
from deepity.rules.direct_feedback import DirectFeedback
from deepity.rules.error_based import ErrorLandscape
from deepity.rules.landscape import Landscape, Tensors
from deepity.rules.modifiers import Delay, Langevin, Modifier, Momentum
from deepity.rules.options import PCOptions, distribution
from deepity.rules.precisions import precision_names
from deepity.rules.reach import forward_reach, steps_from, steps_to_learn
from deepity.rules.settling import Settling, settle
from deepity.rules.start import starting_states, swept_states
from deepity.rules.terms import terms_of

# Stable descent lowers the energy. It may double, and a little more, for kinks and rounding.
DESCENT_SLACK = 1e-6
# Elsewhere it may rise by this factor, once a unit of error is added for every element.
WANDERING_GROWTH = 10.0


class Query(NamedTuple):
    """Which nodes a call gives values for, in arguments such as "clamp/h1" and "mask/h1"."""

    clamped: tuple[str, ...]
    masked: tuple[str, ...] = ()
    started: tuple[str, ...] = ()
    disturbed: tuple[str, ...] = ()
    sweep: bool = False  # start from a sweep along the edges that lead from the clamped nodes
    noisy: bool = True
    stop_early: bool = False
    record: bool = False


@dataclass(frozen=True)
class Outcome:
    """A `Settling`, with each sample's cost and the most that a stable run could have left."""

    settling: Settling
    cost: Tensor
    limit: Tensor

    @property
    def batch_is_sound(self) -> Tensor:
        cost = batch_mean(self.cost)
        return ops.isfinite(cost) & (cost <= batch_mean(self.limit))

    @property
    def unsound_samples(self) -> Tensor:
        """How many blew up. One sample's energy is less steady than a mean, so gets more room."""
        sound = ops.isfinite(self.cost) & (self.cost <= self.limit + 4 * abs(self.limit))
        return batch_sum(1 - sound)


class PredictiveCoding:
    """Making one checks that the options suit each other and the graph. It reads no rates."""

    def __init__(self, wiring: Wiring, schedule: Schedule, options: PCOptions) -> None:
        check_options(wiring, options)
        self.wiring = wiring
        self.schedule = schedule
        self.options = options
        self.terms = terms_of(wiring, options.use_cross_entropy)
        residual = options.use_residual_connections
        if residual:
            self.terms = with_skips(wiring, self.terms)
        self.multipliers = mu_pc_multipliers(wiring, residual) if options.use_mu_pc_scaling else {}
        self.direct = DirectFeedback(wiring) if options.feedback == "direct" else None
        self.precision_names = precision_names(self.terms) if options.precision_rate else {}
        if not self.precision_names:
            refuse(options.chosen("precision_rate"), "needs a Gaussian prediction to weigh.")
        self.carrier_names = {
            key: f"feedback/{key}"
            for key, p in wiring.parameters.items()
            if p.is_weight and options.feedback == "random"
        }
        self.delays = [Delay(edge, edge.delay) for edge in wiring.edges.values() if edge.delay]

    def under(self, rule: Any) -> PredictiveCoding:
        """This network, trained by "pc" or by "backprop"."""
        if rule in (None, self.options.rule):
            return self
        return PredictiveCoding(self.wiring, self.schedule, self.options.under(rule))

    def has_free_states(self, query: Query) -> bool:
        held = set(query.clamped).difference(query.masked)
        followers = {term.node for term in self.terms if not term.energy.settles}
        return not held.union(followers).issuperset(self.wiring.states)

    @cached_property
    def has_poles(self) -> bool:
        """Whether some layer's gradient can be NaN although the energy is finite."""
        with tracing():
            landscape = self.landscape(Query(()))
            read = landscape.reader(self.given("start", self.wiring.states))
            return has_poles(landscape.drive(term, read) for term in self.terms)

    def own_parameters(self) -> dict[str, Parameter]:
        """The variables that the rule adds to the weights, and the weights that it redraws."""
        weights = {key: p for key, p in self.wiring.parameters.items() if p.is_weight}
        dist = self.options.dist or ("normal(0,1)" if self.multipliers else None)
        if dist:
            weights = {key: Parameter(p.shape, distribution(dist)) for key, p in weights.items()}
        own = {name: weights[key] for key, name in self.carrier_names.items()}
        own |= {
            name: Parameter(self.wiring.nodes[term.node].shape, lambda _, shape: np.zeros(shape))
            for term, name in self.precision_names.items()
        }
        redrawn = weights if dist and not self.options.dist else {}
        return redrawn | own | (self.direct.parameters if self.direct else {})

    # Steps

    def training_steps(self, steps: int | None) -> int:
        steps = self._default_steps if steps is None else whole_number("steps", steps, least=0)
        return steps if self.options.rule == "pc" else 0

    @cached_property
    def _default_steps(self) -> int:
        hidden = set(self.wiring.states).difference(self.wiring.inputs, self.wiring.outputs)
        return 1 if self.direct else max(10, 4 * len(hidden), self.least_training_steps)

    @cached_property
    def steps_to_learn(self) -> dict[Edge, int]:
        """The fewest steps with which the data teaches each edge that has weights."""
        if self.direct or self.options.rule == "backprop":
            return {}
        needed = steps_to_learn(self.schedule, self.terms)
        # Errors cross the network in one error-based step; incremental PC learns before a step.
        epc, ipc = self.options.use_epc, self.options.use_ipc
        return {edge: (min(steps, 1) if epc else steps) + ipc for edge, steps in needed.items()}

    @cached_property
    def least_training_steps(self) -> int:
        return max(self.steps_to_learn.values(), default=0)

    @cached_property
    def steps_to_predict(self) -> int:
        """The fewest steps with which the inputs reach every output."""
        started = forward_reach(self.wiring) if self.options.init == "forward" else set()
        needed = steps_from(self.schedule, self.wiring.inputs)
        steps = max((needed.get(x, 0) for x in self.wiring.outputs if x not in started), default=0)
        return min(steps, 1) if self.options.use_epc else steps

    @cached_property
    def forward_pass_is_settled(self) -> bool:
        """Whether every error is zero after the forward pass, with only the inputs clamped."""
        predicted = [term.node for term in self.terms]
        return (
            self.options.init == "forward"
            and not any(edge.feedback for edge in self.wiring.edges.values())
            and all(term.reads and term.energy.is_least_at_prediction for term in self.terms)
            and len(set(predicted)) == len(predicted)
            and set(predicted).isdisjoint(self.wiring.inputs)
        )

    # Tracing

    def given(self, role: str, names: Sequence[str]) -> Tensors:
        return {name: rows(f"{role}/{name}", self.wiring.nodes[name].shape) for name in names}

    def is_finite(self, query: Query) -> Tensor:
        """1 if all that the call gives is."""
        given = self.given("clamp", query.clamped), self.given("start", query.started)
        return are_finite(x for values in given for x in values.values())

    def landscape(self, query: Query) -> Landscape:
        wiring, weights = self.wiring, self.wiring.weights()
        return (ErrorLandscape if self.options.use_epc else Landscape)(
            wiring,
            self.terms,
            weights,
            held=dict.fromkeys(query.clamped, 1.0) | self.given("mask", query.masked),
            multipliers=self.multipliers,
            carriers={k: variable(name, weights[k].dims) for k, name in self.carrier_names.items()},
            log_precisions={
                term: variable(name, wiring.nodes[term.node].shape)
                for term, name in self.precision_names.items()
            },
        )

    def start(self, landscape: Landscape, query: Query) -> Tensors:
        clamp = self.given("clamp", query.clamped)
        start = swept_states(landscape, clamp) if query.sweep else {}
        start |= self.given("start", query.started)
        return starting_states(landscape, self.options.init, clamp, start)

    def outcome(self, query: Query) -> Outcome:
        landscape = self.landscape(query)
        return self.settle(landscape, self.start(landscape, query), query)

    def settle(
        self, landscape: Landscape, start: Tensors, query: Query, *more: Modifier
    ) -> Outcome:
        """Settle under the modifiers that the options pick, and then any `more`."""
        options = self.options
        modifiers: list[Modifier] = [*self.delays]
        if options.use_momentum:
            modifiers.append(Momentum(float(options.momentum_beta)))
        if options.noise and query.noisy:
            modifiers.append(Langevin(float(options.noise)))
        modifiers += more
        # No path between two nodes is longer than this.
        crossing = len(landscape.free) + sum(delay.lag for delay in self.delays)
        disturbance = self.given("disturbance", query.disturbed)
        settling = settle(
            landscape,
            self.schedule,
            start,
            modifiers,
            crossing if query.stop_early else None,
            query.record,
            disturbance,
        )
        before = landscape.cost(start)
        if disturbance:
            limit = before + math.inf  # the push is the caller's, and may be of any size
        elif self._descends(landscape) and all(modifier.descends for modifier in modifiers):
            limit = before + abs(before) + DESCENT_SLACK
        else:
            elements = sum(math.prod(x.dims) for x in start.values())
            limit = before + WANDERING_GROWTH * (abs(before) + elements * (1 + options.noise**2))
        return Outcome(settling, settling.landscape.cost(settling.states), limit)

    def _descends(self, landscape: Landscape) -> bool:
        """Whether every move is down the energy's own gradient."""
        jumping = landscape.followers.keys() & landscape.free
        return not landscape.carriers and all(jumping.isdisjoint(t.sources) for t in self.terms)
