"""What a predictive coding network learns from a batch."""

from __future__ import annotations

from dataclasses import replace

from deepity.compiler.autodiff.gradients import gradient
from deepity.compiler.trace import ops
from deepity.compiler.trace.batch import (
    argument,
    batch_mean,
    batch_sum,
    per_batch,
    per_sample,
    total,
)
from deepity.compiler.trace.tensor import Tensor, Tensors
from deepity.optimizers.methods import Adam, as_optimizer
from deepity.optimizers.step import Scales, optimizer_step
from deepity.rules.model import buffer_statistics
from deepity.rules.pc.compatibility import check_clamps
from deepity.rules.pc.energy import NetworkEnergy
from deepity.rules.pc.model import Outcome, PCModel, Query
from deepity.rules.pc.modifiers import Incremental
from deepity.rules.pc.precisions import precision_slopes
from deepity.rules.pc.start import starting_states, with_held_statistics
from deepity.rules.terms import edges_of, leading_terms
from deepity.rules.update import Update

GRADIENT_PER_ENERGY = 10  # on large data, both grow as its square


def training_update(model: PCModel, query: Query) -> Update[Outcome | None]:
    check_clamps(model.wiring, model.options, query.clamped)
    return (_by_backprop if model.options.rule == "backprop" else _by_settling)(model, query)


def _by_settling(model: PCModel, query: Query) -> Update[Outcome | None]:
    options = model.options
    energy, valid = _without_label_leaks(model, query)
    clamp = model.given("clamp", query.clamped)
    valid = model.is_usable(query) & valid
    if options.nudge != 1:
        clamp |= _nudged(energy, clamp, float(options.nudge))
    start = starting_states(energy, options.init, clamp, {})

    def unnudged(gradients: Tensors) -> Tensors:
        return {key: x / float(options.nudge) for key, x in gradients.items()}

    def learn(gradients: Tensors, changed: Tensors) -> Tensors:
        scales = Scales({}) if query.keeps_changes else None
        return changed | model.optimized(unnudged(gradients), changed, scales)

    early: Tensors = {}
    changed: Tensors = {}
    if model.direct:
        forward = starting_states(energy, "forward", clamp, {})
        early = model.direct.weight_gradients(energy, forward)
        changed = learn(early, changed)
        energy = energy.with_weights(changed)

    incremental = [Incremental(learn, changed)] if options.use_ipc else []
    outcome = model.settle(energy, start, query, *incremental)
    energy, states = outcome.settling.energy, outcome.settling.states
    gradients = energy.weight_gradients(states)
    if not incremental and not model.direct:
        return _concluded(model, query, outcome, unnudged(gradients), valid)
    changed = outcome.settling.memories[-1] if incremental else learn(gradients, changed)
    if model.direct:
        optimizer, rate = as_optimizer(options.psi_optimizer), argument("feedback_rate")
        slopes = unnudged(model.direct.psi_gradients(energy, states))
        changed |= optimizer_step(optimizer, {}, slopes, rate, {}, "psi_optimizer")
    gradients = unnudged({key: x + early.get(key, 0.0) for key, x in gradients.items()})
    return _concluded(model, query, outcome, gradients, valid, changed)


def settled_update(model: PCModel, query: Query, outcome: Outcome) -> Update[Outcome | None]:
    """Learn from states that have settled, however they were asked to."""
    gradients = outcome.settling.energy.weight_gradients(outcome.settling.states)
    return _concluded(model, query, outcome, gradients, model.is_usable(query))


def _by_backprop(model: PCModel, query: Query) -> Update[Outcome | None]:
    """The control: the gradient of the energy after the forward pass, through that pass."""
    energy, clamp = model.energy(query), model.given("clamp", query.clamped)

    def loss(weights: Tensors) -> Tensor:
        trial = energy.with_weights(weights)
        return energy.weighted(trial.cost(starting_states(trial, "forward", clamp, {})))

    sums = gradient(lambda weights: [loss(weights)], energy.weights)
    gradients = {key: per_batch(x) for key, x in sums.items()}
    mean = batch_mean(loss(energy.weights))
    statistics = _buffers(with_held_statistics(energy, clamp))
    changed = model.completed(gradients, statistics)
    valid = model.is_usable(query) & _usable(model, mean, gradients, changed)
    return Update(gradients, changed, mean, valid, None, statistics)


def _concluded(
    model: PCModel,
    query: Query,
    outcome: Outcome,
    gradients: Tensors,
    valid: Tensor | float,
    changed: Tensors | None = None,
) -> Update[Outcome | None]:
    """`changed` is given where the rule has already taken the optimiser's steps."""
    energy, states = outcome.settling.energy, outcome.settling.states
    statistics = precision_slopes(energy, states) | _buffers(energy)
    if changed is None:
        statistics |= _scales(energy, states) if query.keeps_changes else {}
        changed = model.completed(gradients, statistics)
    else:
        changed = changed | model.tracked(statistics)
    mean = batch_mean(energy.weighted(energy.total(states)))
    valid = outcome.is_valid & valid & _usable(model, mean, gradients, changed)
    return Update(gradients, changed, mean, valid, outcome, statistics)


def _buffers(held: NetworkEnergy) -> Tensors:
    return buffer_statistics(held.context.updated(held.wiring.buffer_values()))


def _scales(energy: NetworkEnergy, states: Tensors) -> Tensors:
    """For each weight, its prediction's share of all the error, which no square has underflowed."""
    wiring, scales = energy.wiring, {"regime": argument("inference_rate") * argument("steps")}
    sizes = {
        term: per_sample(abs(energy.slopes(term, *energy.compared(term, states))[1]))
        for term in energy.terms
    }
    whole = batch_sum(total(sizes.values()))
    for term, size in sizes.items():
        share = batch_sum(size) / whole
        for key in (k for e in edges_of(wiring, term.node, term.error) for k in wiring.keys_of(e)):
            scales[f"scale/{key}"] = share + scales.get(f"scale/{key}", 0.0)
    return scales


def _usable(model: PCModel, energy: Tensor, gradients: Tensors, changed: Tensors) -> Tensor:
    """1 if the optimiser can take the gradients in use.

    Reading them costs a pass, so is done only if they may have poles. Otherwise the energy
    stands in for their size. An overflow in Adam's squares would stop learning for good.
    """
    squares = isinstance(as_optimizer(model.options.optimizer), Adam)
    sums = [ops.sum(x) for key, x in gradients.items() if key in changed and model.has_poles]
    return ops.isfinite(sum(sums, ops.square(GRADIENT_PER_ENERGY * energy) if squares else energy))


def _nudged(energy: NetworkEnergy, clamp: Tensors, nudge: float) -> Tensors:
    """Each target, moved to that fraction of the way from the forward output."""
    read = energy.reader(starting_states(energy, "forward", clamp, {}))
    leading = leading_terms(energy.terms)
    outputs = {x: energy.prediction(leading[x], read) for x in energy.wiring.outputs}
    return {name: x + nudge * (clamp[name] - x) for name, x in outputs.items()}


def _without_label_leaks(model: PCModel, query: Query) -> tuple[NetworkEnergy, Tensor | float]:
    """A feedback edge that merged the label into another prediction would let the network learn to
    copy it. Such an edge reads what the target settles to when it is free.

    Gives the energy, and whether that first settling was valid.
    """
    energy = model.energy(query)
    wiring = model.wiring
    targets = set(query.clamped) - set(wiring.inputs)
    # A state that a target copies with no weights between, such as a last Splitter, is one too.
    for name in reversed(wiring.states):
        edges = wiring.incoming[name]
        if name in targets and len(edges) == 1 and not wiring.keys_of(edges[0]):
            targets |= {edges[0].source} - set(wiring.inputs)
    leaks = [
        edge
        for term in model.terms
        for edge in term.reads
        if edge.feedback and edge.source in targets and term.error is None
        if term.node in targets or not targets.issuperset(term.sources)
    ]
    if not leaks:
        return energy, 1.0
    guess = model.outcome(query._replace(clamped=wiring.inputs, noisy=False, keeps_changes=False))
    reads = {edge.name: guess.settling.states[edge.source] for edge in leaks}
    return replace(energy, fixed_reads=reads), guess.is_valid
