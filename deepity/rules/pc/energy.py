"""The energy of a whole network, as a function of its states and weights."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, Self

from deepity.compiler.autodiff.gradients import backward, gradient, placeholder, substitute
from deepity.compiler.trace import ops
from deepity.compiler.trace.batch import (
    argument,
    per_batch,
    per_sample,
    spread,
    sum_of_all,
    total,
    zero_samples,
)
from deepity.compiler.trace.context import Context
from deepity.compiler.trace.loops import Scan
from deepity.compiler.trace.tensor import Tensor, Tensors
from deepity.graphs.graph import Edge
from deepity.graphs.schedules import Schedule
from deepity.graphs.signals import Read, Signals
from deepity.graphs.wiring import Wiring
from deepity.layers.constraints import L1, as_prox
from deepity.rules.experiments import Changes
from deepity.rules.terms import Term


@dataclass(frozen=True)
class NetworkEnergy:
    """Settling moves a position down this energy. Here the position is the states themselves."""

    wiring: Wiring
    terms: Sequence[Term]
    weights: Tensors
    clamped: Sequence[str]
    # For the clamped nodes that are held only in part, 1 where they are.
    masks: Mapping[str, Tensor] = field(default_factory=dict)
    # How much each sample counts for the weights. Its states settle alike whatever that is.
    sample_weight: Tensor | float = 1.0
    # What each of these weights is multiplied by, wherever it is used.
    multipliers: Mapping[str, float] = field(default_factory=dict)
    # What carries errors back in place of each of these weights.
    carriers: Mapping[str, Tensor] = field(default_factory=dict)
    log_precisions: Mapping[Term, Tensor] = field(default_factory=dict)
    # The edges that read a fixed value in place of their source's state.
    fixed_reads: Mapping[str, Tensor] = field(default_factory=dict)
    context: Context = field(default_factory=Context)
    changed: Changes = field(default_factory=Changes)
    # Each is a number, a dict by node, or a function of the node and the step.
    precision: Any = 1.0
    rates: Any = 1.0  # multiplies the call's
    step: Tensor | float = 0.0
    # A rule's own version of a term's energy, from that energy and the error.
    rescored: Callable[[NetworkEnergy, Term, Tensor, Tensor], Tensor] | None = None
    watched: Sequence[str] = ()  # the junctions and edges to report beside the states

    @cached_property
    def free(self) -> list[str]:
        """The states that can move, wholly or in part."""
        return [x for x in self.wiring.states if x not in self.clamped or x in self.masks]

    @cached_property
    def followers(self) -> dict[str, Term]:
        """The nodes that, where free, are their prediction and do not settle."""
        return {term.node: term for term in reversed(self.terms) if not term.energy.settles}

    @cached_property
    def settling(self) -> list[str]:
        return [name for name in self.free if name not in self.followers]

    def with_weights(self, variables: Mapping[str, Tensor]) -> Self:
        """The same energy, with any weights that are among these variables."""
        return replace(self, weights={k: variables.get(k, w) for k, w in self.weights.items()})

    def unheld(self) -> Self:
        """The same energy, with batch statistics that follow the states and the weights."""
        return replace(self, context=Context(self.context.is_training))

    def holding(self, name: str, clamp: Tensor | None, value: Tensor) -> Tensor:
        """`value`, except where the node is held."""
        if clamp is None or name not in self.clamped:
            return value
        return ops.where(self.held(name), clamp, value)

    def held(self, name: str) -> Tensor | float:
        """1 where the node is held, and 0 elsewhere."""
        return self.masks.get(name, float(name in self.clamped))

    # Predictions

    def reader(self, states: Mapping[str, Tensor]) -> Read:
        def read(edge: Edge) -> Tensor:
            return self.fixed_reads.get(edge.name, states[edge.source])

        return read

    def signals(self, read: Read) -> Signals:
        return Signals(self.wiring, read, self._multiplied, None, self.changed, self.context)

    def value(self, name: str, states: Tensors) -> Tensor:
        """Of a state, a junction or an edge."""
        return states[name] if name in states else self.signals(self.reader(states)).value(name)

    def drive(self, term: Term, read: Read) -> Tensor:
        if not term.reads:
            return zero_samples(self.wiring.nodes[term.node].shape)
        signals = self.signals(read)
        drive = signals.intact(term.node, signals.drive(term.node, term.error))
        return drive if term.skip is None else drive + read(term.skip)

    def prediction(self, term: Term, read: Read) -> Tensor:
        return term.energy.prediction(self.drive(term, read))

    def compared(self, term: Term, states: Tensors) -> tuple[Tensor, Tensor]:
        """The state and the drive that a term scores."""
        sources = term, *[(states[x].stored, states[x].order) for x in term.sources]
        if sources not in self._drives:
            self._drives[sources] = self.drive(term, self.reader(states))
        return states[term.node], self._drives[sources]

    def error(self, term: Term, states: Tensors) -> Tensor:
        state, drive = self.compared(term, states)
        return state - term.energy.prediction(drive)

    @cached_property
    def _multiplied(self) -> Tensors:
        return self.weights | {key: self.weights[key] * x for key, x in self.multipliers.items()}

    @cached_property
    def _drives(self) -> dict[Hashable, Tensor]:
        """Those traced so far, since costs, errors and slopes are often of the same states."""
        return {}

    @cached_property
    def _traced(self) -> dict[Hashable, dict[int, Tensor]]:
        """For `slopes`: the unknowns of each shape, and each score's gradients in them."""
        return {}

    # Energies, each for every sample

    def score(self, term: Term, state: Tensor, drive: Tensor) -> Tensor:
        """For each element."""
        each = term.energy(state, drive)
        if term in self.log_precisions:
            each = each * ops.exp(self.log_precisions[term])
        if term.reads:
            each = each * self._for(self.precision, term.node, each)
            if self.rescored:
                each = self.rescored(self, term, each, state - term.energy.prediction(drive))
        if not term.energy.settles:
            each = each * self.held(term.node)
        return term.weight * each

    def cost(self, states: Tensors, terms: Iterable[Term] | None = None) -> Tensor:
        """The part of the energy that depends on the states and the weights."""
        terms = self.terms if terms is None else terms
        return sum_of_all(self.score(term, *self.compared(term, states)) for term in terms)

    def total(self, states: Tensors, terms: Sequence[Term] | None = None) -> Tensor:
        """The cost, less half of every log-precision; and if it is of all the terms, any `L1`."""
        proxes = ((x, self.wiring.nodes[x].prox) for x in self.free if terms is None)
        sparse = total(p.weight * per_sample(abs(states[x])) for x, p in proxes if type(p) is L1)
        terms = self.terms if terms is None else terms
        logs = (
            t.weight * ops.sum(self.log_precisions[t]) for t in terms if t in self.log_precisions
        )
        return self.cost(states, terms) - 0.5 * total(logs) + sparse

    def weighted(self, x: Tensor) -> Tensor:
        """Each sample's part of `x`, times that sample's weight."""
        return x * spread(self.sample_weight, x)

    # Gradients

    def slopes(self, term: Term, state: Tensor, drive: Tensor) -> tuple[Tensor, Tensor]:
        """The derivatives of one term's energy in its state and in its drive."""
        shapes, known = (state.shape, drive.shape), self._traced
        if shapes not in known:
            known[shapes] = {0: placeholder(state), 1: placeholder(drive)}
        # With the same unknowns, like terms have one score, which is differentiated once.
        unknowns = known[shapes]
        score = self.score(term, unknowns[0], unknowns[1])
        if (key := (shapes, score.stored)) not in known:
            known[key] = backward([(score, 1.0)], unknowns)
        slopes = substitute(known[key], [(unknowns[0], state), (unknowns[1], drive)])
        return slopes[0], slopes[1]

    @property
    def feedback(self) -> list[tuple[Tensor, Tensor]]:
        return [(self.weights[key], carrier) for key, carrier in self.carriers.items()]

    def weight_gradients(self, states: Tensors) -> Tensors:
        """dF/dW with the states held, averaged over the batch."""
        live = self.unheld()  # or a weight before a norm would be free to grow
        sums = gradient(lambda w: [self.weighted(live.with_weights(w).cost(states))], self.weights)
        return {key: per_batch(x) for key, x in sums.items()}

    # Moving

    def position(self, states: Tensors) -> Tensors:
        return states

    def at(self, position: Tensors) -> tuple[NetworkEnergy, Tensors]:
        """The states at a position, and the energy that scores them."""
        return self, position

    def groups(self, schedule: Schedule) -> list[list[str]]:
        """The free nodes that move together, in turn."""
        return schedule.groups(self.free)

    def terms_moved_by(self, names: Iterable[str]) -> Sequence[Term]:
        moving = set(names)
        return [term for term in self.terms if not moving.isdisjoint(term.states)]

    def descent(self, position: Tensors, names: Sequence[str]) -> Tensors:
        """Where each of these nodes is pulled: -dF/dz, or for a follower, to its prediction."""

        def cost(unknowns: Tensors) -> list[Tensor]:
            energy, states = self.at(position | unknowns)
            return [energy.cost(states, self.terms_moved_by(unknowns))]

        settling = {name: position[name] for name in names if name not in self.followers}
        pulls = {name: -x for name, x in gradient(cost, settling, self.feedback).items()}
        for name in names:
            if name in self.followers:
                pulls[name] = self.followed(name, position) - position[name]
        return {name: self.holding(name, ops.zeros_like(x), x) for name, x in pulls.items()}

    def during(self, loop: Scan, position: Tensors) -> tuple[Self, Tensors]:
        """The energy and the clamps within a step, where timed interventions act too."""
        changed, fixed = self.changed.within(loop), set(self.clamped).difference(self.free)
        clamps = {name: changed.timed(name, x) for name, x in position.items() if name in fixed}
        return replace(self, changed=changed, step=loop.step), position | clamps

    def unopposed(self, position: Tensors, pulls: Tensors) -> Iterator[Tensor]:
        """The pulls, less what interventions and proximal steps undo of a step along them."""
        for name, pull in pulls.items():
            if name in self.changed or self.wiring.nodes[name].prox is not None:
                length = 1.0 if name in self.followers else self.rate(name, pull)
                moved = self.changed(
                    name, self.proximal(name, position[name] + length * pull, length)
                )
                pull = self.holding(name, ops.zeros_like(pull), (moved - position[name]) / length)
            yield pull

    def followed(self, name: str, position: Tensors) -> Tensor:
        """A follower's prediction."""
        return self.prediction(self.followers[name], self.reader(self.at(position)[1]))

    def rate(self, name: str, like: Tensor) -> Tensor:
        factor: Tensor | float = self._for(self.rates, name, like)
        return argument("inference_rate") * factor * self.mobility(name)

    def proximal(self, name: str, value: Tensor, rate: Tensor | float) -> Tensor:
        prox = self.wiring.nodes[name].prox
        return value if prox is None else as_prox(prox)(value, rate)

    def _for(self, option: Any, name: str, like: Tensor) -> Any:
        if callable(option):
            return option(name, spread(zero_samples(()) + self.step, like))
        return option.get(name, 1.0) if isinstance(option, Mapping) else option

    def mobility(self, name: str) -> Tensor | float:
        """1 / max(precision, 1), which keeps a growing precision from upsetting the steps."""
        logs = [s for term, s in self.log_precisions.items() if term.node == name]
        return ops.exp(-reduce(ops.maximum, logs, ops.zeros_like(logs[0]))) if logs else 1.0
