"""How many settling steps signals need to cross a predictive coding network."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from deepity.graphs.graph import Edge
from deepity.graphs.schedules import Influence, Schedule
from deepity.graphs.wiring import Wiring
from deepity.rules.terms import Term, edges_of, leading_terms, terms_of


def neighbours(wiring: Wiring) -> Iterator[Influence]:
    """States that share an energy term move each other. A delayed one moves, but is not moved."""
    for term in terms_of(wiring):
        moved = [term.node, *(edge.source for edge in term.reads if not edge.delay)]
        movers = [(term.node, None), *((edge.source, edge.delay or None) for edge in term.reads)]
        yield from ((a, b, lag) for a, lag in movers for b in moved if a != b)


def forward_reach(wiring: Wiring) -> set[str]:
    """The states that the inputs reach in the forward pass."""
    reached = set(wiring.inputs)
    for name, term in leading_terms(terms_of(wiring)).items():
        if any(e.source in (wiring.inputs if e.feedback else reached) for e in term.reads):
            reached.add(name)
    return reached


def steps_from(schedule: Schedule, sources: Iterable[str]) -> dict[str, int]:
    """For each state that these can reach, the steps until the first of them does."""
    steps: dict[str, int] = {}
    for source in sources:
        steps |= {x: min(n, steps.get(x, n)) for x, n in schedule.latencies(source).items()}
    return steps


def steps_to_learn(schedule: Schedule, terms: Sequence[Term]) -> dict[Edge, int]:
    """The steps until an error on the data reaches each edge with weights, where one can."""
    wiring = schedule.wiring
    steps = steps_from(schedule, (x for x in wiring.inputs + wiring.outputs if wiring.incoming[x]))
    return {
        edge: min(steps[name] for name in term.states if name in steps)
        for term in terms
        if not steps.keys().isdisjoint(term.states)
        for edge in edges_of(wiring, term.node, term.error)
        if wiring.keys_of(edge)
    }


def resisted_nodes(wiring: Wiring) -> set[str]:
    """Those whose errors outlast settling, since they lead to something that resists: a clamped
    node, a prior or a second prediction."""
    import networkx as nx

    paths: nx.DiGraph[str] = nx.DiGraph()
    paths.add_nodes_from(wiring.nodes)
    paths.add_edges_from(
        (e.source, e.target) for e in wiring.edges.values() if e.name not in wiring.cut
    )
    anchors = [
        name
        for name, node in wiring.nodes.items()
        if name in wiring.inputs + wiring.outputs
        or node.prior is not None
        or len(wiring.errors_of(name)) > 1
    ]
    return set(anchors).union(*(nx.ancestors(paths, name) for name in anchors))


@lru_cache
def attenuation(hops: int, rate: float, steps: int) -> float:
    """Roughly what share of the output's error has crossed this many states: the chance that so
    many of the steps succeed, each with probability `rate`."""
    if not 0 < rate < 1 or not 0 < hops <= steps:
        return float(hops == 0 or (rate >= 1 and hops <= steps))

    def chance(k: int) -> float:
        ways = math.lgamma(steps + 1) - math.lgamma(k + 1) - math.lgamma(steps - k + 1)
        return math.exp(ways + k * math.log(rate) + (steps - k) * math.log1p(-rate))

    if hops <= rate * steps:
        return 1 - sum(map(chance, range(hops)))
    return sum(map(chance, range(hops, min(steps, 3 * hops + 30) + 1)))
