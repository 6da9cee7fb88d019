"""What a rule sees: a network at one set of states, on one batch."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from deepity.compiler.autodiff.gradients import gradient
from deepity.compiler.trace.batch import (
    argument,
    normal,
    per_batch,
    per_sample,
    samples,
    spread,
    total,
    variable,
)
from deepity.compiler.trace.tensor import Shape, Tensor, Tensors
from deepity.errors import one_of, refuse
from deepity.graphs.graph import Graph
from deepity.rules.energies import Energy, Gaussian
from deepity.rules.pc.energy import NetworkEnergy
from deepity.rules.pc.modifiers import Memory, Modifier, Step
from deepity.rules.pc.rule import Rule
from deepity.rules.pc.start import starting_states, with_held_statistics
from deepity.rules.terms import Term, TermKey

if TYPE_CHECKING:
    from deepity.rules.pc.model import Outcome, PCModel, Query

ByTerm = dict[TermKey, Tensor]


@dataclass
class Trial:
    """What the views of one batch share, and what the rule has done with them."""

    model: PCModel
    query: Query
    energy: NetworkEnergy
    clamp: Tensors
    outcomes: list[Outcome] = field(default_factory=list)
    deltas: Callable[[], ByTerm] = dict  # gives those from which the last gradients came
    reported: Tensor | None = None
    draws: int = 0

    @cached_property
    def forward(self) -> View:
        states = starting_states(self.energy, "forward", self.clamp, {})
        return View(self, with_held_statistics(self.energy, states), states)

    @cached_property
    def kept(self) -> Tensors:
        shapes = self.model.rule.variables(self.model.wiring.graph.copy())
        return {name: variable(f"rule/{name}", tuple(shape)) for name, shape in shapes.items()}


@dataclass
class View:
    """Its arrays are traced, as a layer's are. A prediction is keyed as in `Settled.errors`."""

    _trial: Trial
    _energy: NetworkEnergy
    states: Tensors
    memory: Memory = field(default_factory=dict)
    _is_in_loop: bool = False

    # The network

    @property
    def graph(self) -> Graph:
        return self._energy.wiring.graph.copy()

    @property
    def weights(self) -> Tensors:
        return self._energy.weights

    @property
    def kept(self) -> Tensors:
        """The rule's `variables`. What `learn` leaves here lasts to the next batch."""
        return self._trial.kept

    @property
    def is_chain(self) -> bool:
        return self._trial.model.schedule.name == "chain"

    @cached_property
    def hidden(self) -> list[str]:
        """The states that settle, have a main prediction, and hold no data."""
        energy = self._energy
        predicted = {term.key for term in energy.terms if term.reads}
        return [x for x in energy.settling if x in predicted and x not in energy.clamped]

    @property
    def sources(self) -> dict[TermKey, tuple[str, ...]]:
        """The states that each prediction reads."""
        return {term.key: term.sources for term in self._predictions}

    @property
    def encoders(self) -> list[TermKey]:
        """The predictions of weight 0."""
        return [term.key for term in self._predictions if not term.weight]

    @property
    def hops(self) -> dict[Any, float]:
        """The most edges between each state and an output, going forward."""
        return dict.fromkeys(self.states, math.inf) | self._trial.model.hops

    def require_plain_hidden_states(self) -> None:
        """Refuse a hidden state whose energy is not just half its squared error."""
        hidden = set(self.hidden)
        terms = (x for x in self._energy.terms if x.node in hidden)
        refuse(
            [repr(x.node) for x in terms if (x.energy, x.weight, x.error) != (Gaussian(), 1, None)],
            f"has an energy, prior or weight of its own, which {self._trial.model.rule!r} would "
            "ignore.",
        )

    # These states

    @property
    def forward(self) -> Tensors:
        """The states of the forward pass, with the clamps."""
        return self._trial.forward.states

    @property
    def targets(self) -> Tensors:
        clamp, outputs = self._trial.clamp, self._energy.wiring.outputs
        refuse(
            [repr(self._trial.model.rule)] * (not clamp.keys() >= set(outputs) > set()), "needs Y."
        )
        refuse(
            [f"mask[{x!r}]" for x in outputs if x in self._trial.query.masked],
            f"cannot be used with {self._trial.model.rule!r}, which reads all of each target.",
        )
        return {name: clamp[name] for name in outputs}

    @property
    def step(self) -> Tensor | float:
        """The number of steps taken, for each sample."""
        return self._energy.step

    def step_like(self, x: Tensor) -> Tensor | float:
        """`step`, shaped to broadcast against `x`."""
        return spread(self.step, x)

    @property
    def steps(self) -> Tensor:
        """The number that this call takes."""
        return argument("steps")

    @cached_property
    def errors(self) -> ByTerm:
        """Each state less its prediction."""
        return {term.key: self._energy.error(term, self.states) for term in self._predictions}

    @cached_property
    def deltas(self) -> ByTerm:
        """Minus the energy's gradient in each drive: the error, times any weight or precision."""
        energy = self._energy
        return {
            x.key: -energy.slopes(x, *energy.compared(x, self.states))[1] for x in self._predictions
        }

    def pulls_on(self, nodes: list[str]) -> Tensors:
        """Minus the energy's gradient in each of these states."""
        return self._energy.descent(self.states, nodes)

    def pulls_from(self, deltas: ByTerm, nodes: list[str]) -> Tensors:
        """The pulls if the deltas were these: those above carried back, less a node's own."""
        energy, terms = self._energy, self._energy.terms_moved_by(nodes)

        def work(unknowns: Tensors) -> list[Tensor]:
            compared = {x.key: energy.compared(x, self.states | unknowns) for x in terms if x.reads}
            return [deltas[key] * (drive - state) for key, (state, drive) in compared.items()]

        return gradient(work, {name: self.states[name] for name in nodes}, energy.feedback)

    def gradients(self, weight: Tensor | float = 1.0) -> Tensors:
        """The energy's gradient in each weight: the mean over samples, each times its `weight`."""
        self._learn_from(lambda: self.deltas)
        weighted = replace(self._energy, sample_weight=self._energy.sample_weight * weight)
        return weighted.weight_gradients(self.states)

    def gradients_from(self, deltas: ByTerm) -> Tensors:
        """The gradients if the deltas were these. Predictions that are left out learn nothing."""
        terms, energy = {term.key: term for term in self._predictions}, self._energy.unheld()
        chosen = {terms[one_of("prediction", key, terms)]: x for key, x in deltas.items()}
        self._learn_from(lambda: deltas)

        def work(weights: Tensors) -> list[Tensor]:
            drive, read = energy.with_weights(weights).drive, energy.reader(self.states)
            return [-energy.weighted(x) * drive(term, read) for term, x in chosen.items()]

        return {key: per_batch(x) for key, x in gradient(work, energy.weights).items()}

    def backpropagated(self) -> Tensors:
        """The gradients of the energy after the forward pass, through that pass."""
        energy, clamp = self._trial.energy, self._trial.clamp

        def loss(weights: Tensors) -> list[Tensor]:
            trial = energy.with_weights(weights)
            return [energy.weighted(trial.cost(starting_states(trial, "forward", clamp, {})))]

        return {key: per_batch(x) for key, x in gradient(loss, energy.weights).items()}

    # Other states

    def at(self, states: Tensors) -> View:
        """The network with these states in place of its own."""
        if states is self.forward:
            return self._trial.forward
        return replace(self, states=self.states | states)

    def settle(self, nudge: Tensor | float | None = None) -> View:
        """Where the call's steps lead from here. `nudge` times the loss is added to the energy."""
        if self._is_in_loop:
            raise ValueError("A rule can settle only in its `learn`, and not within a step.")
        trial, terms = self._trial, [x for x in self._energy.terms if type(x.energy) is not _Loss]
        if nudge is not None:
            refuse(["A nudge"] * (not self._is_released), "needs free outputs: use released().")
            terms += self._losses(nudge)
        energy = replace(self._energy, terms=terms, step=0.0, rescored=None)
        outcome = trial.model.settle(energy, self.states, trial.query, _Hooks(trial))
        trial.outcomes.append(outcome)
        settling = outcome.settling
        return View(trial, settling.energy, settling.states, settling.memories[-1])

    def released(self) -> View:
        """The network settled with its outputs free. One with a softmax or a sigmoid becomes a
        Gaussian state of its logits."""
        trial, outputs = self._trial, self.targets
        terms = [
            replace(x, energy=Gaussian()) if x.node in outputs and not x.energy.settles else x
            for x in trial.energy.terms
        ]
        clamp = {name: x for name, x in trial.clamp.items() if name not in outputs}
        model, query = trial.model, trial.query
        reads = trial.energy.fixed_reads if query.carried else {}
        energy = replace(trial.energy, terms=terms, clamped=tuple(clamp), fixed_reads=reads)
        given = model.given("start", query.started)
        start = View(trial, energy, starting_states(energy, model.options.init, clamp, given))
        is_settled = model.forward_pass_is_settled and not (query.started or query.masked)
        return start if is_settled else start.settle()

    def loss(self) -> Tensor:
        """Each sample's, on released outputs: their own energy, such as cross-entropy."""
        return total(
            per_sample(x.energy(self.states[x.node], self.states[x.node]))
            for x in self._losses(1.0)
        )

    def normal(self, shape: Shape = ()) -> Tensor:
        """Fresh standard normal numbers for each sample, if the rule `is_random`."""
        if not self._trial.model.rule.is_random:
            raise ValueError("A rule that calls normal must have is_random = True.")
        self._trial.draws += 1
        stream = len(self.states) + self._trial.draws  # the states' own noise has those before
        dims = tuple(n for n in shape if n is not None)  # a traced array's shape will do
        return normal(dims, samples("keys", (2,)), self.step, stream)

    def report(self, energy: Tensor) -> None:
        """Have `train_step` return the mean of this, in place of the last settled energy."""
        self._trial.reported = energy

    @property
    def _predictions(self) -> list[Term]:
        return [term for term in self._energy.terms if term.reads]

    @property
    def _is_released(self) -> bool:
        return set(self._energy.clamped).isdisjoint(self._energy.wiring.outputs)

    def _losses(self, factor: Tensor | float) -> list[Term]:
        own = {x.node: x.energy for x in self._trial.energy.terms if not x.energy.settles}
        losses = {x: _Loss(own.get(x, Gaussian()), y, factor) for x, y in self.targets.items()}
        return [Term(name, "loss", loss) for name, loss in losses.items()]

    def _learn_from(self, deltas: Callable[[], ByTerm]) -> None:
        if not self._is_in_loop:
            self._trial.deltas = deltas


@dataclass(frozen=True, eq=False)
class _Loss(Energy):
    """The target's energy, with the state as its drive."""

    energy: Energy
    target: Tensor
    factor: Tensor | float

    def __call__(self, state: Tensor, drive: Tensor) -> Tensor:
        return spread(self.factor, state) * self.energy(self.target, state)


class _Hooks(Modifier):
    """A rule's part in each step."""

    def __init__(self, trial: Trial) -> None:
        self.trial, self.rule = trial, trial.model.rule

    def first_memory(self, energy: NetworkEnergy, start: Tensors) -> Memory:
        return dict(self.rule.start(View(self.trial, energy, start)))

    def reshaped(self, energy: NetworkEnergy, position: Tensors, memory: Memory) -> NetworkEnergy:
        def rescored(seen: NetworkEnergy, term: Term, each: Tensor, error: Tensor) -> Tensor:
            view = View(self.trial, replace(energy, step=seen.step), position, memory, True)
            return self.rule.energy(view, term.key, each, error)

        is_own = type(self.rule).energy is not Rule.energy
        return replace(energy, rescored=rescored) if is_own else energy

    def observe(self, step: Step, states: Tensors) -> None:
        keys = set(step.memory)
        self.rule.observe(View(self.trial, step.energy, states, step.memory, True))
        refuse(
            [f"memory[{key!r}]" for key in step.memory.keys() - keys],
            "has no first value: give it one in the rule's `start`.",
        )

    def pulls(
        self, step: Step, energy: NetworkEnergy, position: Tensors, nodes: list[str]
    ) -> Tensors:
        return self.rule.pulls(View(self.trial, energy, position, step.memory, True), nodes)
