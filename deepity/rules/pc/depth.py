"""muPC (Innocenti et al., arXiv:2505.13124) and residual connections, for very deep networks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from deepity.graphs.wiring import Wiring
from deepity.rules.terms import Term


def mu_pc_multipliers(wiring: Wiring, residual: bool) -> dict[str, float]:
    """What each weight is multiplied by. Its width N is its fan-in, for a convolution too."""
    import networkx as nx

    weights = {key: p for key, p in wiring.parameters.items() if p.is_weight}
    # Along each forward edge, its weights stand in a row between its two nodes.
    flow: nx.DiGraph[object] = nx.DiGraph()
    for edge in wiring.edges.values():
        if not edge.feedback:
            keys = [key for key in wiring.keys_of(edge) if key in weights]
            nx.add_path(flow, [(edge.source,), *keys, (edge.target,)])

    def multiplier(key: str, width: int) -> float:
        if key in flow and nx.ancestors(flow, key).isdisjoint(weights):
            return float(width**-0.5)
        if key in flow and nx.descendants(flow, key).isdisjoint(weights):
            return 1 / width
        return float((width * (len(weights) if residual else 1)) ** -0.5)

    return {key: multiplier(key, p.fan_in) for key, p in weights.items()}


def with_skips(wiring: Wiring, terms: Sequence[Term]) -> list[Term]:
    """Each prediction of a hidden state from another gains that state, unscaled."""
    hidden = set(wiring.states).difference(wiring.inputs, wiring.outputs)

    def with_skip(term: Term) -> Term:
        before = {e.source: e for e in term.reads if not e.feedback and e.source in hidden}
        if term.node not in hidden or not before:
            return term
        if len(before) > 1:
            raise ValueError(
                f"use_residual_connections cannot choose which of {list(before)} to add to "
                f"{term.node!r}. Declare the skips as edges with no layers."
            )
        ((source, edge),) = before.items()
        shapes = wiring.nodes[source].shape, wiring.nodes[term.node].shape
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"use_residual_connections adds {source!r} to the prediction of {term.node!r}, so "
                f"they need equal widths, but their shapes are {shapes[0]} and {shapes[1]}."
            )
        return replace(term, skip=edge)

    skipping = [with_skip(term) for term in terms]
    if not any(term.skip for term in skipping):
        raise ValueError(
            "use_residual_connections joins hidden layers of equal width, and this network has no "
            "two hidden layers in a row."
        )
    return skipping
