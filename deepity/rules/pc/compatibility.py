"""The options that do not suit a given graph."""

from __future__ import annotations

from collections.abc import Collection

from deepity.errors import refuse
from deepity.graphs.wiring import Wiring
from deepity.rules.options import PCOptions


def check_options(wiring: Wiring, options: PCOptions) -> None:
    for edge in wiring.edges.values():
        if edge.feedback or edge.delay:
            refuse(
                options.chosen("use_epc", "rule"),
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
        if name not in clamped and not wiring.incoming[name]:
            refuse(options.chosen("rule"), f"cannot infer {name!r}, so needs it to be given.")
