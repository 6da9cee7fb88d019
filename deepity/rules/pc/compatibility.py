"""The options that do not suit a given graph."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from deepity.compiler.autodiff.gradients import placeholder
from deepity.compiler.ir.node import walk
from deepity.compiler.trace.batch import zero_samples
from deepity.errors import one_of, refuse
from deepity.graphs.wiring import Wiring
from deepity.rules.energies import Gaussian
from deepity.rules.pc.energy import NetworkEnergy
from deepity.rules.pc.options import PCOptions
from deepity.rules.pc.published import as_rule
from deepity.rules.pc.solvers import as_solver

if TYPE_CHECKING:
    from deepity.rules.pc.model import Query


def check_options(wiring: Wiring, options: PCOptions) -> None:
    rule = as_rule(options.rule)
    for name in ("inference_rate", "precision"):
        for node in option if isinstance(option := getattr(options, name), Mapping) else ():
            one_of(f"state in {name}", node, wiring.states)
    for name, node in wiring.nodes.items():
        if node.prox is not None:
            unsuited = options.chosen("use_epc") + options.chosen("rule") * (
                "prox" not in rule.takes
            )
            refuse(unsuited, f"cannot take the prox= of {name!r}.")
            if node.prox != "nonnegative" and as_solver(options.solver).rate is not None:
                raise ValueError(
                    f"solver={options.solver!r} does not move by the rate times the pull, so the "
                    f"prox= of {name!r} would settle to the wrong states. Use 'gradient' or "
                    "'nesterov'."
                )
    for edge in wiring.edges.values():
        if edge.feedback or edge.delay:
            refuse(
                options.chosen("use_epc") + options.chosen("rule") * rule.needs_forward_graph,
                f"needs one pass to give every state, but edge {edge.name!r} reads an earlier "
                "step. Use plain PC, or a FeedbackNet for backpropagation through time.",
            )
    if not wiring.outputs or not all(wiring.incoming[name] for name in wiring.outputs):
        refuse(
            options.chosen("use_cross_entropy", "nudge") + options.chosen_direct,
            "works on the error of a predicted output, and this network has none. "
            "A generative network's output is its top layer.",
        )


def check_clamps(wiring: Wiring, options: PCOptions, clamped: Collection[str]) -> None:
    """Refuse training with only these nodes clamped, where it could learn nothing."""
    if not any(wiring.incoming[name] for name in clamped):
        raise ValueError("Nothing predicts this network's input, so it needs Y to learn from.")
    if not all(name in clamped for name in wiring.outputs):
        refuse(options.chosen("nudge") + options.chosen_direct, "needs Y.")
    for name in wiring.states:
        if (
            name not in clamped
            and not wiring.incoming[name]
            and as_rule(options.rule).needs_forward_graph
        ):
            refuse(options.chosen("rule"), f"cannot infer {name!r}, so needs it to be given.")


def check_training(wiring: Wiring, options: PCOptions, query: Query) -> None:
    """Refuse a `tol`, a `start` or a `mask` that the rule would ignore, or could not follow."""
    check_clamps(wiring, options, query.clamped)
    rule, named = as_rule(options.rule), f"rule={options.rule!r}"
    if query.stop_early:
        refuse(
            ["tol"] * (not rule.converges), f"cannot be used with {named}, which may not meet it."
        )
        refuse(
            options.chosen("use_ipc"),
            "cannot be used with tol, since the weights would go on moving under settled samples.",
        )
    if query.started and "init" not in rule.takes:
        raise ValueError(f"start= cannot be used with {named}, which starts from the forward pass.")
    if query.started and options.nudge < 0:
        raise ValueError(
            "start= cannot be used with a negative nudge, which would climb its errors."
        )
    refuse(
        [f"mask[{x!r}]" for x in query.masked if rule.needs_forward_graph and x in wiring.inputs],
        f"leaves part of an input to be inferred, which {named} cannot do.",
    )


def refuse_unbounded(energy: NetworkEnergy) -> None:
    """A free state whose own energy is a straight line in it would run away, and never settle."""
    settling, curved, straight = (
        set(energy.free).difference(energy.followers),
        set[str](),
        set[str](),
    )
    for term in energy.terms:
        if term.node in settling and type(term.energy) is Gaussian:
            curved.add(term.node)
        elif term.node in settling:
            like = zero_samples(energy.wiring.nodes[term.node].shape)
            state = placeholder(like)
            slope, _ = energy.slopes(replace(term, weight=1.0), state, placeholder(like))
            (curved if state.node in walk([slope.node]) else straight).add(term.node)
    refuse(
        sorted(map(repr, straight - curved)),
        "cannot settle, since its energy falls for ever as its state grows. Give it a prior; or "
        "if a free state should be its prediction, as under cross-entropy, subclass Energy with "
        "settles = False and a prediction method.",
    )
