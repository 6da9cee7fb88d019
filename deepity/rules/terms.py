"""The terms of a network's energy: one for each prediction of a node, and one for each prior."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from deepity.compiler.autodiff.gradients import placeholder
from deepity.compiler.trace.batch import zero_samples
from deepity.compiler.trace.context import Context
from deepity.compiler.trace.tensor import Tensor
from deepity.graphs.graph import Edge
from deepity.graphs.meanings import class_axis
from deepity.graphs.signals import Signals
from deepity.graphs.wiring import Wiring
from deepity.rules.energies import CrossEntropy, Energy, as_energy

TermKey = str | tuple[str, str]


@dataclass(frozen=True, eq=False)
class Term:
    """One prediction of a node, or its prior, with the energy that scores it."""

    node: str
    error: str | None
    energy: Energy
    weight: float = 1.0
    reads: tuple[Edge, ...] = ()  # a prior has none, and its drive is zero
    skip: Edge | None = None  # a residual connection adds this edge's source to the drive

    @property
    def key(self) -> TermKey:
        return self.node if self.error is None else (self.node, self.error)

    @cached_property
    def sources(self) -> tuple[str, ...]:
        return tuple(edge.source for edge in self.reads)

    @cached_property
    def states(self) -> tuple[str, ...]:
        return (self.node, *self.sources)


def terms_of(wiring: Wiring, cross_entropy: bool = False) -> list[Term]:
    terms = []
    for name in wiring.states:
        node = wiring.nodes[name]
        energy = _energy_of(wiring, name, cross_entropy and name in wiring.outputs)
        for error in wiring.errors_of(name):
            weights = {edge.weight for edge in wiring.edges_into(name, error)}
            if len(weights) > 1:
                raise ValueError(
                    f"The edges that share a prediction of {name!r} must share its weight, but "
                    f"have {sorted(weights)}. Give one of them error= for a prediction of its own."
                )
            terms.append(Term(name, error, energy, weights.pop(), tuple(wiring.reads(name, error))))
        if node.prior is not None:
            prior = as_energy(node.prior)
            if not prior.settles or "prior" in wiring.errors_of(name):
                raise ValueError(
                    f"The prior of {name!r} must be an energy that states settle under, such as "
                    "'gaussian' or 'sparse', and no edge into that node may have error='prior'."
                )
            terms.append(Term(name, "prior" if wiring.incoming[name] else None, prior))
    return terms


def leading_terms(terms: Sequence[Term]) -> dict[str, Term]:
    """For each predicted node, the prediction that the forward pass gives it.

    Of several, one that forward edges feed is the informed one.
    """
    leading: dict[str, Term] = {}
    for term in sorted(terms, key=lambda term: all(edge.feedback for edge in term.reads)):
        if term.reads:
            leading.setdefault(term.node, term)
    return leading


def edges_of(wiring: Wiring, node: str, error: str | None = None) -> list[Edge]:
    """Every edge of one prediction, through junctions too."""
    return wiring.edges_behind(node, error)


def drives(wiring: Wiring, context: Context) -> list[tuple[str, Tensor]]:
    """Each of every node's drives, traced from states that could be anything."""
    states = {x: placeholder(zero_samples(wiring.nodes[x].shape)) for x in wiring.states}
    signals = Signals(wiring, lambda edge: states[edge.source], wiring.weights(), context=context)
    return [(x, signals.drive(x, error)) for x in wiring.nodes for error in wiring.errors_of(x)]


def _energy_of(wiring: Wiring, name: str, categorical: bool) -> Energy:
    node = wiring.nodes[name]
    energy = CrossEntropy() if categorical and node.energy is None else as_energy(node.energy)
    if categorical and not isinstance(energy, CrossEntropy):
        raise ValueError(f"use_cross_entropy would replace the energy of {name!r}, {energy!r}.")
    if node.energy is not None and not wiring.incoming[name]:
        raise ValueError(f"Nothing predicts {name!r}, so its energy= scores nothing: use prior=.")
    if not isinstance(energy, CrossEntropy):
        return energy
    if energy.axis and abs(energy.axis) > len(node.shape):
        raise ValueError(f"{energy!r} names an axis that {name!r}, of shape {node.shape}, lacks.")
    axis = class_axis(wiring, name)
    if node.shape[axis - 1] == 1:
        raise ValueError(
            f"Cross-entropy needs two classes or more, and {name!r} has one unit. Give it two, "
            "or declare it in a Graph with energy='bernoulli'."
        )
    return replace(energy, axis=axis) if type(energy) is CrossEntropy else energy
