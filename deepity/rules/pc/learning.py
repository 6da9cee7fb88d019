"""What a predictive coding network learns from a batch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from deepity.compiler.ir.node import Constant, ConstantArray, Node
from deepity.compiler.trace import ops
from deepity.compiler.trace.batch import (
    argument,
    batch_mean,
    batch_sum,
    changed_if,
    per_sample,
    total,
)
from deepity.compiler.trace.context import outside_layers
from deepity.compiler.trace.tensor import Tensor, Tensors
from deepity.errors import one_of, refuse
from deepity.optimizers.methods import Adam, as_optimizer
from deepity.optimizers.step import optimizer_step, without_units
from deepity.rules.model import buffer_statistics
from deepity.rules.pc.compatibility import check_training
from deepity.rules.pc.energy import NetworkEnergy
from deepity.rules.pc.model import Outcome, PCModel, Query
from deepity.rules.pc.modifiers import Incremental
from deepity.rules.pc.precisions import precision_slopes
from deepity.rules.pc.published import Backprop, PredictiveCoding
from deepity.rules.pc.start import starting_states, with_held_statistics
from deepity.rules.pc.view import ByTerm, Trial, View
from deepity.rules.terms import edges_of, leading_terms
from deepity.rules.update import Update

GRADIENT_PER_ENERGY = 10  # on large data, both grow as its square
LARGEST_SCALE = 1e4  # of an error, where the data has none


def training_update(model: PCModel, query: Query) -> Update[Outcome | None]:
    update = _traced_update(model, query)
    own = [x for x in (model.rule, model.solver) if not type(x).__module__.startswith("deepity.")]
    if own and _constants(update) != _constants(_traced_update(model, query)):
        raise ValueError(
            f"{' or '.join(map(repr, own))} gives another result each time. It is traced once and "
            "compiled, so it cannot draw from NumPy or keep a count. Use net.normal and net.kept."
        )
    return update


def _constants(update: Update[Outcome | None]) -> set[Node]:
    return {x for x in update.reported().nodes if isinstance(x, Constant | ConstantArray)}


def _traced_update(model: PCModel, query: Query) -> Update[Outcome | None]:
    options = model.options
    check_training(model.wiring, options, query)
    energy, guessed = _without_label_leaks(model, query)
    clamp = model.given("clamp", query.clamped)
    if options.nudge != 1:
        clamp |= _nudged(energy, clamp, float(options.nudge))
    trial = Trial(model, query, energy, clamp)
    start = starting_states(energy, options.init, clamp, model.given("start", query.started))
    changed = None
    if model.direct or options.use_ipc:
        gradients, changed = _in_mid_batch(trial, start)
    else:
        with outside_layers():
            gradients = model.rule.learn(View(trial, energy, start))
        gradients = _unnudged(model, _checked(model, gradients))
        declared = model.own_shapes()
        refuse(
            [f"kept[{x!r}]" for x in trial.kept if f"rule/{x}" not in declared],
            "is not among the rule's `variables`, so would not last. Give its shape there.",
        )
    if not trial.outcomes:
        refuse(
            ["tol"] * query.stop_early + ["sequence="] * bool(query.carried),
            f"cannot be used with rule={options.rule!r}, which does not settle.",
        )
    # A rule that frees the targets has no use for the guess.
    is_guessed = any(x.settling.energy.fixed_reads for x in trial.outcomes)
    return _concluded(trial, gradients, guessed if is_guessed else 1.0, changed)


def settled_update(model: PCModel, query: Query, outcome: Outcome) -> Update[Outcome | None]:
    """Learn from states that have settled, however they were asked to."""
    energy, states = outcome.settling.energy, outcome.settling.states
    trial = Trial(model, query, energy, {}, [outcome])
    return _concluded(trial, View(trial, energy, states).gradients())


def _in_mid_batch(trial: Trial, start: Tensors) -> tuple[Tensors, Tensors]:
    """The gradients and changed variables, where the optimiser steps before or while settling."""
    model, energy, options = trial.model, trial.energy, trial.model.options

    def learn(gradients: Tensors, changed: Tensors) -> Tensors:
        return changed | model.optimized(_unnudged(model, gradients), changed)

    early: Tensors = {}
    changed: Tensors = {}
    if trial.query.keeps_changes:  # earlier steps, by another rule, may have left units
        still = model.wiring.still_keys(model.frozen)
        shapes = {key: x.dims for key, x in energy.weights.items() if key not in still}
        changed = without_units(as_optimizer(options.optimizer), shapes)
    if model.direct:
        early = model.direct.weight_gradients(energy, trial.forward.states)
        changed = learn(early, changed)
        energy = energy.with_weights(changed)

    incremental = [Incremental(learn, changed)] if options.use_ipc else []
    trial.outcomes.append(model.settle(energy, start, trial.query, *incremental))
    settling = trial.outcomes[-1].settling
    gradients = settling.energy.weight_gradients(settling.states)
    changed = changed | settling.memories[-1] if incremental else learn(gradients, changed)
    if model.direct:
        slopes = _unnudged(model, model.direct.psi_gradients(settling.energy, settling.states))
        optimizer, rates = (
            as_optimizer(options.psi_optimizer),
            dict.fromkeys(slopes, argument("feedback_rate")),
        )
        changed |= optimizer_step(optimizer, {}, slopes, rates, {}, "psi_optimizer")
    return _unnudged(model, {key: x + early.get(key, 0.0) for key, x in gradients.items()}), changed


def _unnudged(model: PCModel, gradients: Tensors) -> Tensors:
    nudge = float(model.options.nudge)
    return gradients if nudge == 1 else {key: x / nudge for key, x in gradients.items()}


def _checked(model: PCModel, gradients: Any) -> Tensors:
    if not isinstance(gradients, Mapping):
        raise TypeError(f"A rule's learn must return a dict of gradients, not {gradients!r}.")
    shapes = {key: tuple(p.shape) for key, p in model.wiring.parameters.items() if not p.is_buffer}
    for key, x in gradients.items():
        if getattr(x, "shape", None) != shapes[one_of("weight", key, shapes)]:
            raise ValueError(
                f"The rule's gradient for {key!r} must have shape {shapes[key]}, not {x!r}."
            )
    return dict(gradients)


def _concluded(
    trial: Trial, gradients: Tensors, valid: Tensor | float = 1.0, changed: Tensors | None = None
) -> Update[Outcome | None]:
    """`changed` is given where the optimiser has already taken its steps."""
    model, last = trial.model, trial.outcomes[-1] if trial.outcomes else None
    if last:
        energy, states = last.settling.energy, last.settling.states
        energy = replace(energy, rescored=None) if energy.rescored else energy
    else:
        states = trial.forward.states
        energy = with_held_statistics(trial.energy, states)
    statistics = precision_slopes(energy, states) | _buffers(energy)
    statistics |= {f"rule/{name}": x for name, x in trial.kept.items()}
    mean = batch_mean(
        energy.weighted(energy.total(states) if trial.reported is None else trial.reported)
    )
    valid = model.is_usable(trial.query) & valid & _usable(model, mean, gradients)
    for outcome in trial.outcomes:
        valid = valid & outcome.is_valid
    if changed is None:
        statistics |= _scales(energy, trial.deltas()) if trial.query.keeps_changes else {}
        changed = model.completed(gradients, statistics, valid)
    else:
        changed = changed_if(valid, changed | model.tracked(statistics))
    return Update(gradients, changed, mean, valid, last, statistics)


def _buffers(held: NetworkEnergy) -> Tensors:
    return buffer_statistics(held.context.updated(held.wiring.buffer_values()))


def _scales(energy: NetworkEnergy, deltas: ByTerm) -> Tensors:
    """For each weight, its prediction's error over that of the data, where errors start.

    Hidden errors stay out of the divisor, or a lower rate would shrink every layer's steps.
    """
    wiring, scales = energy.wiring, {"regime": argument("inference_rate") * argument("steps")}
    # Sums of sizes, since a square would underflow.
    sizes = {x: per_sample(abs(deltas[x.key])) for x in energy.terms if x.key in deltas}
    data = {*energy.clamped, *wiring.outputs}
    whole = batch_sum(total(x if t.node in data else x / LARGEST_SCALE for t, x in sizes.items()))
    for term, size in sizes.items():
        share = batch_sum(size) / whole
        for key in (k for e in edges_of(wiring, term.node, term.error) for k in wiring.keys_of(e)):
            scales[f"scale/{key}"] = share + scales.get(f"scale/{key}", 0.0)
    return scales


def _usable(model: PCModel, energy: Tensor, gradients: Tensors) -> Tensor:
    """1 if the optimiser can take the gradients in use.

    Reading them costs a pass, so is done only if they may have poles. Otherwise the energy
    stands in for their size. An overflow in Adam's squares would stop learning for good.
    """
    squares = isinstance(as_optimizer(model.options.optimizer), Adam)
    is_doubtful = model.wiring.has_poles or type(model.rule) not in (PredictiveCoding, Backprop)
    unread = model.wiring.still_keys(model.frozen) if is_doubtful else gradients
    sums = [ops.sum(x) for key, x in gradients.items() if key not in unread]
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
    if not leaks or query.carried:  # in a sequence they read the label of the frame before
        return energy, 1.0
    masked = tuple(name for name in query.masked if name in wiring.inputs)
    guess = model.outcome(
        query._replace(clamped=wiring.inputs, masked=masked, noisy=False, keeps_changes=False)
    )
    reads = {edge.name: guess.settling.states[edge.source] for edge in leaks}
    return replace(energy, fixed_reads=reads), guess.is_valid
