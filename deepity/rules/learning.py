"""What a batch teaches a predictive coding network."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from deepity.program import ops
from deepity.program.batch import argument, batch_mean, per_batch
from deepity.program.gradients import gradient
from deepity.program.tensor import Tensor
from deepity.rules.landscape import Landscape, Tensors
from deepity.rules.modifiers import Incremental, Optimize
from deepity.rules.optimizers import Adam, as_optimizer, optimizer_step
from deepity.rules.precisions import learned_precisions
from deepity.rules.predictive_coding import Outcome, PredictiveCoding, Query
from deepity.rules.start import starting_states
from deepity.rules.terms import leading_terms

GRADIENT_PER_ENERGY = 10  # on large data, both grow as its square


@dataclass(frozen=True)
class Lesson:
    """`changed` holds each variable's new value, to be kept only if the batch was `sound`."""

    gradients: Tensors
    changed: Tensors
    mean_energy: Tensor
    sound: Tensor
    outcome: Outcome | None = None

    @property
    def energy(self) -> Tensor:
        """The batch's mean energy, or NaN if it was not sound."""
        return ops.where(self.sound, self.mean_energy, math.nan)


def pc_lesson(rule: PredictiveCoding, query: Query, optimize: Optimize) -> Lesson:
    """Settle on a training batch, and learn from it."""
    options = rule.options
    landscape, sound = _without_label_leaks(rule, query)
    clamp = rule.given("clamp", query.clamped)
    sound = rule.is_finite(query) & sound
    if options.nudge != 1:
        clamp |= _nudged(landscape, clamp, float(options.nudge))
    start = starting_states(landscape, options.init, clamp, {})

    def unnudged(gradients: Tensors) -> Tensors:
        return {key: x / float(options.nudge) for key, x in gradients.items()}

    def learn(gradients: Tensors, changed: Tensors) -> Tensors:
        return changed | optimize(unnudged(gradients), changed)

    early: Tensors = {}
    changed: Tensors = {}
    if rule.direct:
        forward = starting_states(landscape, "forward", clamp, {})
        early = rule.direct.weight_gradients(landscape, forward)
        changed = learn(early, changed)
        landscape = landscape.with_weights(changed)

    incremental = [Incremental(learn, changed)] if options.use_ipc else []
    outcome = rule.settle(landscape, start, query, *incremental)
    landscape, states = outcome.settling.landscape, outcome.settling.states
    gradients = landscape.weight_gradients(states)
    changed = outcome.settling.memories[-1] if incremental else learn(gradients, changed)

    if rule.direct:
        optimizer, rate = as_optimizer(options.psi_optimizer), argument("feedback_rate")
        slopes = unnudged(rule.direct.psi_gradients(landscape, states))
        changed |= optimizer_step(optimizer, {}, slopes, rate, {}, "psi_optimizer")
    gradients = unnudged({key: x + early.get(key, 0.0) for key, x in gradients.items()})
    return _concluded(rule, outcome, gradients, changed, sound)


def settled_lesson(
    rule: PredictiveCoding, query: Query, outcome: Outcome, optimize: Optimize
) -> Lesson:
    """Learn from states that have settled, however they were asked to."""
    gradients = outcome.settling.landscape.weight_gradients(outcome.settling.states)
    return _concluded(rule, outcome, gradients, optimize(gradients, {}), rule.is_finite(query))


def backprop_lesson(rule: PredictiveCoding, query: Query, optimize: Optimize) -> Lesson:
    """The control: the gradient of the energy after the forward pass, through that pass."""
    landscape, clamp = rule.landscape(query), rule.given("clamp", query.clamped)

    def loss(weights: Tensors) -> Tensor:
        weighted = landscape.with_weights(weights)
        return weighted.cost(starting_states(weighted, "forward", clamp, {}))

    sums = gradient(lambda weights: [loss(weights)], landscape.weights)
    gradients = {key: per_batch(x) for key, x in sums.items()}
    energy = batch_mean(loss(landscape.weights))
    changed = optimize(gradients, {})
    sound = rule.is_finite(query) & _usable(rule, energy, gradients, changed)
    return Lesson(gradients, changed, energy, sound)


def _concluded(
    rule: PredictiveCoding,
    outcome: Outcome,
    gradients: Tensors,
    changed: Tensors,
    sound: Tensor | float,
) -> Lesson:
    landscape, states = outcome.settling.landscape, outcome.settling.states
    changed = changed | learned_precisions(landscape, states, float(rule.options.precision_rate))
    energy = batch_mean(landscape.energy(states))
    sound = outcome.batch_is_sound & sound & _usable(rule, energy, gradients, changed)
    return Lesson(gradients, changed, energy, sound, outcome)


def _usable(rule: PredictiveCoding, energy: Tensor, gradients: Tensors, changed: Tensors) -> Tensor:
    """1 if the optimiser can take the gradients in use.

    Reading them costs a pass, so is done only if they may have poles. Otherwise the energy
    stands in for their size. An overflow in Adam's squares would stop learning for good.
    """
    squares = isinstance(as_optimizer(rule.options.optimizer), Adam)
    sums = [ops.sum(x) for key, x in gradients.items() if key in changed and rule.has_poles]
    return ops.isfinite(sum(sums, ops.square(GRADIENT_PER_ENERGY * energy) if squares else energy))


def _nudged(landscape: Landscape, clamp: Tensors, nudge: float) -> Tensors:
    """Each target, moved to that fraction of the way from the forward output."""
    read = landscape.reader(starting_states(landscape, "forward", clamp, {}))
    leading = leading_terms(landscape.terms)
    outputs = {x: landscape.prediction(leading[x], read) for x in landscape.wiring.outputs}
    return {name: x + nudge * (clamp[name] - x) for name, x in outputs.items()}


def _without_label_leaks(rule: PredictiveCoding, query: Query) -> tuple[Landscape, Tensor | float]:
    """A feedback edge that merged the label into another prediction would teach the network to
    copy it. Such an edge reads what the target settles to when it is free.

    Gives the landscape, and whether that first settling was sound.
    """
    landscape = rule.landscape(query)
    wiring = rule.wiring
    targets = set(query.clamped) - set(wiring.inputs)
    # A state that a target copies with no weights between, such as a last Splitter, is one too.
    for name in reversed(wiring.states):
        edges = wiring.incoming[name]
        if name in targets and len(edges) == 1 and not wiring.keys_of(edges[0]):
            targets |= {edges[0].source} - set(wiring.inputs)
    leaks = [
        edge
        for term in rule.terms
        for edge in term.reads
        if edge.feedback and edge.source in targets and term.error is None
        if term.node in targets or not targets.issuperset(term.sources)
    ]
    if not leaks:
        return landscape, 1.0
    guess = rule.outcome(Query(wiring.inputs, noisy=False))
    reads = {edge.name: guess.settling.states[edge.source] for edge in leaks}
    return replace(landscape, fixed_reads=reads), guess.batch_is_sound
