"""Predictive coding: the parts that a network's options pick, put together for one query."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deepity.compiler.trace import ops
from deepity.compiler.trace.batch import (
    are_finite,
    argument,
    batch_mean,
    batch_sum,
    samples,
    total,
    variable,
)
from deepity.compiler.trace.context import Context
from deepity.compiler.trace.tensor import Shape, Tensor, Tensors
from deepity.errors import refuse, whole_number
from deepity.graphs.graph import Edge
from deepity.graphs.interventions import intervention_arguments
from deepity.layers.base import Parameter
from deepity.rules.arguments import within_frame
from deepity.rules.delays import Slot
from deepity.rules.model import Model
from deepity.rules.options import distribution
from deepity.rules.pc.compatibility import check_options, refuse_unbounded
from deepity.rules.pc.depth import mu_pc_multipliers, with_skips
from deepity.rules.pc.direct_feedback import DirectFeedback
from deepity.rules.pc.energy import NetworkEnergy
from deepity.rules.pc.error_based import ErrorBasedEnergy
from deepity.rules.pc.experiments import checked_changes
from deepity.rules.pc.modifiers import Delays, Langevin, Modifier, Overshoots, Solving
from deepity.rules.pc.options import PCOptions, varies
from deepity.rules.pc.precisions import learned_precision, precision_names
from deepity.rules.pc.published import Backprop, as_rule
from deepity.rules.pc.reach import (
    forward_reach,
    neighbours,
    resisted_nodes,
    steps_from,
    steps_to_learn,
)
from deepity.rules.pc.rule import Rule
from deepity.rules.pc.settling import Settling, settle
from deepity.rules.pc.solvers import GradientSolver, MomentumSolver, Solver, as_solver
from deepity.rules.pc.start import starting_states, swept_states, with_held_statistics
from deepity.rules.targets import misfits
from deepity.rules.terms import Term, terms_of

READOUT_SCALE = 0.01
# Stable descent lowers the energy. It may double, and a little more, for kinks and rounding.
DESCENT_SLACK = 1e-6
# Elsewhere it may rise by this factor, once a unit of error is added for every element.
WANDERING_GROWTH = 10.0
BLOW_UP = 1e6  # and by this, under a rule or a solver that need not lower it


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
    carried: tuple[str, ...] = ()  # the states that feedback edges read from the frame before
    weighted: bool = False  # each sample counts by its "weight"
    is_training: bool = False  # as layers see it
    keeps_changes: bool = False  # to full precision, and Adam is told each error's scale
    seeks_overshoots: bool = False  # which would show that the rate may be too high
    intervened: tuple[str, ...] = ()  # the arguments of its interventions
    watched: tuple[str, ...] = ()  # the junctions and edges to report

    @staticmethod
    @lru_cache
    def for_settling(
        clamped: tuple[str, ...],
        masked: tuple[str, ...],
        started: tuple[str, ...],
        stop_early: bool,
        record: bool,
    ) -> Query:
        refuse(
            [f"start[{name!r}]" for name in started if name in clamped and name not in masked],
            "could do nothing, since that node is clamped. Give it a mask, or drop one of the two.",
        )
        clamped, masked, started = (tuple(sorted(x)) for x in (clamped, masked, started))
        return Query(clamped, masked, started, stop_early=stop_early, record=record)

    @staticmethod
    @lru_cache
    def of(arguments: tuple[str, ...], stop_early: bool, is_training: bool = True) -> Query:
        """For a batch with these arrays, or for each of its frames."""
        intervened = intervention_arguments(arguments)
        keys = [within_frame(x) for x in arguments if x not in intervened]
        clamped, masked, started, carried = (
            tuple(x.removeprefix(role) for x in keys if x.startswith(role))
            for role in ("clamp/", "mask/", "start/", "state/0/")
        )
        return Query.for_settling(clamped, masked, started, stop_early, False)._replace(
            clamped=clamped,
            carried=carried,
            weighted="weight" in arguments,
            is_training=is_training,
            intervened=intervened,
        )

    @property
    def beginning(self) -> Query:
        """All that decides where its states start, and what energy they meet."""
        kept = "masked", "started", "sweep", "carried", "is_training", "intervened"
        return Query(self.clamped, **{name: getattr(self, name) for name in kept})

    def with_interventions(self, arguments: Iterable[str]) -> Query:
        return self._replace(intervened=intervention_arguments(arguments))


@dataclass(frozen=True)
class Outcome:
    """A `Settling`, with each sample's cost and the most that a stable run could have left."""

    start: Tensors
    settling: Settling
    cost: Tensor
    limit: Tensor
    overshot: Tensor | None = None  # for each sample, where that was sought and can be told

    @property
    def is_valid(self) -> Tensor:
        cost = batch_mean(self.cost)
        return ops.isfinite(cost) & (cost <= batch_mean(self.limit))

    @property
    def invalid_samples(self) -> Tensor:
        """How many blew up. One sample's energy is less steady than a mean, so gets more room."""
        valid = ops.isfinite(self.cost) & (self.cost <= self.limit + 4 * abs(self.limit))
        return batch_sum(1 - valid)


class PCModel(Model[PCOptions]):
    options_type = PCOptions
    influences = staticmethod(neighbours)

    @cached_property
    def terms(self) -> list[Term]:
        options = self.options
        check_options(self.wiring, options)
        terms = terms_of(self.wiring, options.use_cross_entropy)
        if not precision_names(terms):
            refuse(options.chosen("precision_rate"), "needs a Gaussian prediction to weigh.")
        return with_skips(self.wiring, terms) if options.use_residual_connections else terms

    @cached_property
    def rule(self) -> Rule:
        return as_rule(self.options.rule)

    @cached_property
    def solver(self) -> Solver:
        options = self.options
        if options.use_momentum:
            return MomentumSolver(float(options.momentum_beta))
        return as_solver(options.solver)

    def chosen_rate(self, is_training: bool) -> float | None:
        """The rate that programs are given, unless it is automatic."""
        rate = self.options.inference_rate
        if rate is None:
            return (self.rule.rate if is_training else None) or self.solver.rate
        return 1.0 if self.rates_vary else rate

    @cached_property
    def rates_vary(self) -> bool:
        return varies(self.options.inference_rate)

    @cached_property
    def hops(self) -> dict[str, int]:
        """For each state that leads to an output, the most forward edges between the two."""
        hops = dict.fromkeys(self.wiring.outputs, 0)
        for term in (term for term in reversed(self.terms) if term.node in hops):
            for source in (edge.source for edge in term.reads if not edge.feedback):
                hops[source] = max(hops.get(source, 0), hops[term.node] + 1)
        return hops

    @cached_property
    def multipliers(self) -> dict[str, float]:
        residual = self.options.use_residual_connections
        return mu_pc_multipliers(self.wiring, residual) if self.options.use_mu_pc_scaling else {}

    @cached_property
    def direct(self) -> DirectFeedback | None:
        return DirectFeedback(self.wiring) if self.options.feedback == "direct" else None

    @cached_property
    def precision_names(self) -> dict[Term, str]:
        return precision_names(self.terms) if self.options.precision_rate else {}

    @cached_property
    def carrier_names(self) -> dict[str, str]:
        weights = (key for key, p in self.wiring.parameters.items() if p.is_weight)
        return {key: f"feedback/{key}" for key in weights if self.options.feedback == "random"}

    def under(self, rule: Any) -> PCModel:
        """This network, trained by another rule."""
        is_own = rule in (None, self.options.rule)
        return self if is_own else self.with_options(self.options.under(rule))

    @property
    def settling(self) -> PCModel:
        """This network, with plain PC in place of backpropagation."""
        return self.under("pc") if type(self.rule) is Backprop else self

    @cached_property
    def mid_batch_options(self) -> list[str]:
        """Those under which the weights move before settling has ended."""
        return self.options.chosen("use_ipc") + self.options.chosen_direct

    @cached_property
    def draws_noise(self) -> bool:
        is_random = self.options.init == "random" or self.rule.is_random
        return is_random or self.options.noise > 0 or self.wiring.draws_noise

    def has_free_states(self, query: Query) -> bool:
        return any(x not in query.clamped or x in query.masked for x in self._settling_states)

    @cached_property
    def _settling_states(self) -> list[str]:
        followers = {term.node for term in self.terms if not term.energy.settles}
        return [name for name in self.wiring.states if name not in followers]

    def initial_variables(self, rng: np.random.Generator) -> dict[str, NDArray[Any]]:
        variables, wiring, options = super().initial_variables(rng), self.wiring, self.options
        if options.feedback != "transpose" and not (options.dist or self.multipliers):
            # The weights must come to agree with the feedback. Large random ones at the output
            # disagree, and the layers below are driven to saturate or die before that is undone.
            edges = (edge for name in wiring.outputs for edge in wiring.edges_behind(name))
            weights = (
                [k for k in wiring.keys_of(x) if wiring.parameters[k].is_weight] for x in edges
            )
            variables |= {keys[-1]: READOUT_SCALE * variables[keys[-1]] for keys in weights if keys}
        return variables

    def own_parameters(self) -> dict[str, Parameter]:
        """The variables that the rule adds to the weights, and the weights that it redraws."""
        weights = {key: p for key, p in self.wiring.parameters.items() if p.is_weight}
        dist = self.options.dist or ("normal(0,1)" if self.multipliers else None)
        if dist:
            weights = {key: replace(p, init=distribution(dist)) for key, p in weights.items()}
        own = {name: weights[key] for key, name in self.carrier_names.items()}
        own |= {
            name: Parameter(self.wiring.nodes[term.node].shape, lambda _, shape: np.zeros(shape))
            for term, name in self.precision_names.items()
        }
        redrawn = weights if dist and not self.options.dist else {}
        return redrawn | own | (self.direct.parameters if self.direct else {})

    def own_shapes(self) -> dict[str, Shape]:
        return super().own_shapes() | self._kept_shapes()

    def _kept_shapes(self) -> dict[str, Shape]:
        shapes = self.rule.variables(self.wiring.graph.copy())
        return {f"rule/{name}": tuple(shape) for name, shape in shapes.items()}

    def tracked(self, statistics: Mapping[str, Tensor]) -> Tensors:
        rate, nodes = float(self.options.precision_rate), self.wiring.nodes
        shapes = self._kept_shapes()
        kept = {k: Tensor(statistics[k].node, x) for k, x in shapes.items() if k in statistics}
        return (
            super().tracked(statistics)
            | kept
            | {
                name: learned_precision(
                    variable(name, nodes[term.node].shape), statistics[name], rate
                )
                for term, name in self.precision_names.items()
                if name in statistics
            }
        )

    @cached_property
    def carried(self) -> tuple[str, ...]:
        """The states that pass from each frame of a sequence to the next."""
        edges = self.wiring.edges.values()
        refuse(
            [f"Edge {edge.name!r}" for edge in edges if edge.delay is not None],
            "has a delay=, which a PCN counts in steps of settling, so cannot go with sequence=.",
        )
        if not (sources := [edge.source for edge in edges if edge.feedback]):
            raise ValueError(
                "sequence= needs an edge with feedback=True, or a Merger, to carry a state from "
                "each frame to the next. Without one, give the frames as rows."
            )
        return tuple(dict.fromkeys(sources))

    # Steps

    def training_steps(self, steps: int | None) -> int:
        if type(steps) is not int or steps < 0:
            steps = self._default_steps if steps is None else whole_number("steps", steps, least=0)
        return 0 if self.options.rule == "backprop" else steps

    @cached_property
    def _default_steps(self) -> int:
        hidden = set(self.wiring.states).difference(self.wiring.inputs, self.wiring.outputs)
        own = self.rule.steps(max((self.hops.get(name, 0) for name in hidden), default=0))
        if own is not None:
            return max(own, self.least_training_steps)
        return 1 if self.direct else max(10, 4 * len(hidden), self.least_training_steps)

    @cached_property
    def steps_to_learn(self) -> dict[Edge, int]:
        """The fewest steps with which each edge that has weights learns from the data."""
        if self.direct or type(self.rule) is Backprop:
            return {}
        needed = steps_to_learn(self.schedule, self.terms)
        # Errors cross the network in one error-based step; incremental PC learns before a step.
        epc, ipc = self.options.use_epc, self.options.use_ipc
        return {edge: (min(steps, 1) if epc else steps) + ipc for edge, steps in needed.items()}

    def steps_for_gradients(self) -> dict[str, float]:
        needed = {edge.name: steps for edge, steps in self.steps_to_learn.items()}
        resisted, cut = resisted_nodes(self.wiring), self.wiring.cut
        return {
            name: needed.get(name, 0) if edge.target in resisted and name not in cut else math.inf
            for name, edge in self.wiring.edges.items()
        }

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
    def prediction(self) -> tuple[Query, Query]:
        """What `predict` asks: for a given number of steps, and until settled."""
        query = Query(self.wiring.inputs, noisy=False)
        return query, query._replace(stop_early=True)

    @cached_property
    def forward_pass_is_settled(self) -> bool:
        """Whether every error is zero after the forward pass, with only the inputs clamped."""
        predicted = [term.node for term in self.terms]
        return (
            self.options.init == "forward"
            and not any(edge.feedback for edge in self.wiring.edges.values())
            and all(term.reads and term.energy.is_least_at_prediction for term in self.terms)
            and all(node.prox is None for node in self.wiring.nodes.values())
            and len(set(predicted)) == len(predicted)
            and set(predicted).isdisjoint(self.wiring.inputs)
        )

    # Tracing

    def given(self, role: str, names: Sequence[str]) -> Tensors:
        return {name: samples(f"{role}/{name}", self.wiring.nodes[name].shape) for name in names}

    def is_usable(self, query: Query) -> Tensor:
        """1 if all that the call gives is finite, and can be scored."""
        clamp, masks = self.given("clamp", query.clamped), self.given("mask", query.masked)
        terms = (term for term in self.terms if term.node in clamp)
        bad = total(misfits([x], clamp[x.node], masks.get(x.node, 1.0)) for x in terms)
        starts = self.given("start", query.started), self.given("state/0", query.carried)
        finite = are_finite(x for each in (clamp, *starts) for x in each.values())
        return ops.where(batch_sum(bad), 0, finite)

    def energy(self, query: Query) -> NetworkEnergy:
        wiring, weights = self.wiring, self.wiring.weights()
        return (ErrorBasedEnergy if self.options.use_epc else NetworkEnergy)(
            wiring,
            self.terms,
            weights,
            query.clamped,
            masks=self.given("mask", query.masked),
            sample_weight=samples("weight", ()) if query.weighted else 1.0,
            multipliers=self.multipliers,
            precision=self.options.precision,
            rates=self.options.inference_rate if self.rates_vary else 1.0,
            fixed_reads={
                edge.name: samples(Slot(edge.source).argument, wiring.nodes[edge.source].shape)
                for edge in wiring.edges.values()
                if edge.feedback and query.carried
            },
            context=Context(query.is_training),
            changed=checked_changes(self, query),
            watched=query.watched,
            carriers={k: variable(name, weights[k].dims) for k, name in self.carrier_names.items()},
            log_precisions={
                term: variable(name, wiring.nodes[term.node].shape)
                for term, name in self.precision_names.items()
            },
        )

    def start(self, energy: NetworkEnergy, query: Query) -> Tensors:
        clamp = self.given("clamp", query.clamped)
        start = swept_states(energy, clamp) if query.sweep else {}
        start |= self.given("start", query.started)
        return starting_states(energy, self.options.init, clamp, start)

    def outcome(self, query: Query) -> Outcome:
        energy = self.energy(query)
        return self.settle(energy, self.start(energy, query), query)

    def settle(
        self, energy: NetworkEnergy, start: Tensors, query: Query, *more: Modifier
    ) -> Outcome:
        """Settle under the modifiers that the options pick, and then any `more`."""
        options = self.options
        refuse_unbounded(energy)
        energy = with_held_statistics(energy, start)
        lags = {edge: edge.delay for edge in self.wiring.edges.values() if edge.delay}
        if isinstance(energy.rates, Mapping):
            unnamed = [repr(name) for name in energy.settling if name not in energy.rates]
            refuse(unnamed, "settles in this call, so needs a rate in the dict inference_rate.")
        modifiers: list[Modifier] = [Solving(self.solver), *([Delays(lags)] if lags else [])]
        if options.noise and query.noisy:
            modifiers.append(Langevin(float(options.noise)))
        modifiers += more
        is_plain = len(modifiers) == 1 and type(self.solver) is GradientSolver
        is_changed = query.intervened or query.disturbed or query.keeps_changes
        seeks = query.seeks_overshoots and is_plain and not is_changed and self._descends(energy)
        modifiers = [Overshoots(), *modifiers] if seeks else modifiers
        # No path between two nodes is longer than this.
        crossing = len(energy.free) + sum(lags.values())
        disturbance = self.given("disturbance", query.disturbed)
        settling = settle(
            energy,
            self.schedule,
            start,
            modifiers,
            crossing if query.stop_early else None,
            query.record,
            disturbance,
            query.keeps_changes,
        )
        before, elements = energy.cost(start), sum(math.prod(x.dims) for x in start.values())
        if disturbance or energy.changed.pushes(self.wiring.states):
            limit = before + math.inf  # the push is the caller's, and may be of any size
        elif not self.solver.descends or not (self.rule.descends or not query.is_training):
            limit = before + BLOW_UP * (abs(before) + elements)
        elif self._descends(energy) and all(modifier.descends for modifier in modifiers):
            limit = before + abs(before) + DESCENT_SLACK
        else:
            limit = before + WANDERING_GROWTH * (abs(before) + elements * (1 + options.noise**2))
        overshot = None
        if seeks:
            overshot = Overshoots().found(settling.memories[0], argument("steps"), settling.pulls)
        return Outcome(start, settling, settling.energy.cost(settling.states), limit, overshot)

    def _descends(self, energy: NetworkEnergy) -> bool:
        """Whether every move is down the energy's own gradient."""
        jumping = energy.followers.keys() & energy.free
        is_smooth = all(self.wiring.nodes[name].prox is None for name in energy.free)
        is_steady = not energy.carriers and not callable(energy.precision)
        return is_smooth and is_steady and all(jumping.isdisjoint(t.sources) for t in self.terms)
