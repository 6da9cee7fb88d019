"""Where states start before they settle."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from deepity.compiler.trace.batch import HASH_RANGE, normal, samples, zero_samples
from deepity.compiler.trace.tensor import Tensor, Tensors
from deepity.graphs.graph import Edge
from deepity.rules.pc.energy import NetworkEnergy
from deepity.rules.terms import leading_terms

RANDOM_START_STD = 0.1


def noise(energy: NetworkEnergy, name: str, draw: Tensor | float) -> Tensor:
    """Standard normal noise for a node, from the "keys" that the network draws for each call."""
    wiring = energy.wiring
    return normal(wiring.nodes[name].shape, samples("keys", (2,)), draw, wiring.states.index(name))


def starting_states(
    energy: NetworkEnergy, init: str, clamp: Mapping[str, Tensor], start: Mapping[str, Tensor]
) -> Tensors:
    """Each state's clamp where it is held, else its `start`, else what `init` gives.

    In the forward pass a feedback edge reads its source's given value, or zero.
    """
    wiring, leading = energy.wiring, leading_terms(energy.terms)
    given = {
        name: energy.holding(
            name, clamp.get(name), start.get(name, zero_samples(wiring.nodes[name].shape))
        )
        for name in wiring.states
    }
    given = {name: energy.changed(name, x) for name, x in given.items()}
    states = dict(given)

    def read(edge: Edge) -> Tensor:
        return energy.reader(given if edge.feedback else states)(edge)

    for name in wiring.states:
        if name in start:
            continue
        if init == "random":
            value = RANDOM_START_STD * noise(energy, name, HASH_RANGE - 1)
        elif init == "forward" and name in leading:
            value = energy.prediction(leading[name], read)
        else:
            continue
        states[name] = energy.changed(
            name, energy.holding(name, clamp.get(name), energy.proximal(name, value, 0.0))
        )
    return states


def with_held_statistics(energy: NetworkEnergy, start: Tensors) -> NetworkEnergy:
    """The energy with the batch statistics of the forward pass, under which samples settle apart.

    Its context has the updates that this pass makes to the buffers.
    """
    if not energy.context.is_training or not energy.wiring.buffers:
        return energy
    clamp = {name: start[name] for name in energy.clamped}
    forward, live = starting_states(energy.unheld(), "forward", clamp, {}), energy.unheld()
    for term in energy.terms:
        live.compared(term, forward)
    return replace(energy, context=replace(live.context, held=dict(live.context.statistics)))


def swept_states(energy: NetworkEnergy, clamp: Mapping[str, Tensor]) -> Tensors:
    """The states that a sweep along the edges leading from the clamped nodes gives, feedback or
    not. A node waits for all of its sources where it can, and otherwise reads the rest as zero."""
    swept = dict(clamp)
    zeros = {x: zero_samples(energy.wiring.nodes[x].shape) for x in energy.wiring.states}
    while reached := [
        term
        for term in energy.terms
        if term.node not in swept and not swept.keys().isdisjoint(term.sources)
    ]:
        term = min(reached, key=lambda term: len(set(term.sources) - swept.keys() - {term.node}))
        swept[term.node] = energy.prediction(term, energy.reader(zeros | swept))
    return swept
