"""What an energy needs of its node: values that it can score, and a drive that it can take."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from deepity.compiler.autodiff.gradients import placeholder
from deepity.compiler.ir.node import Node, tracing, walk
from deepity.compiler.ir.program import Program
from deepity.compiler.trace import ops, structured
from deepity.compiler.trace.batch import per_sample, samples, total, zero_samples
from deepity.compiler.trace.programs import program_of
from deepity.compiler.trace.tensor import Tensor
from deepity.graphs.wiring import Wiring
from deepity.rules.energies import Bernoulli, CrossEntropy
from deepity.rules.terms import Term


def misfits(terms: Iterable[Term], target: Tensor, held: Tensor | float = 1.0) -> Tensor:
    """For each sample, more than 0 if these terms cannot score the held part of its target."""
    return total(per_sample(held * term.energy.misfit(target)) for term in terms)


def misfitting(model: Any, name: str) -> Program:
    """Those of one node, for the arguments "target" and "held"."""
    target, held = (samples(x, model.wiring.nodes[name].shape) for x in ("target", "held"))
    terms = (term for term in model.terms if term.node == name)
    return program_of({"misfits": misfits(terms, target, held)})


def refuse_double_links(wiring: Wiring, terms: Iterable[Term]) -> None:
    """Cross-entropy takes a softmax itself, and Bernoulli's energy a sigmoid."""
    for term in (x for x in terms if isinstance(x.energy, CrossEntropy | Bernoulli)):
        node = _drive(wiring, term)
        while node.op is structured.take:
            (node,) = node.args
        is_bernoulli = isinstance(term.energy, Bernoulli)
        if node.op is ops.sigmoid if is_bernoulli else _is_softmax(node):
            raise ValueError(
                f"The energy of {term.node!r}, {type(term.energy).__name__}, applies a "
                f"{'sigmoid' if is_bernoulli else 'softmax'} itself, so the one before it would be "
                "applied twice. Remove that layer: predict still gives probabilities."
            )


def _drive(wiring: Wiring, term: Term) -> Node:
    with tracing():
        states = {x: placeholder(zero_samples(wiring.nodes[x].shape)) for x in term.sources}
        return wiring.drive(
            term.node, lambda e: states[e.source], wiring.weights(), term.error
        ).node


def _is_softmax(node: Node) -> bool:
    if node.op is not ops.divide or node.args[0].op is not ops.exp:
        return False
    sums = walk([node.args[1]], lambda x: bool(x.op.linear_in) and not x.op.is_elementwise)
    return any(node.args[0] in x.args for x in sums)
