"""Where a graph's nodes go in a picture, in units of about an inch, and what its edges are."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from deepity.graphs.wiring import Wiring
from deepity.plot.style import FEEDBACK, FORWARD, LATERAL

Point = tuple[float, float]

COLORS = {"forward": FORWARD, "top-down": FEEDBACK, "lateral": LATERAL}
MOST_COLUMNS = 13
SPACING = 0.7  # between neighbours, where they are not in columns
WIDEST = 12


def edge_kinds(wiring: Wiring) -> dict[str, str]:
    """Feedback is lateral between nodes that are equally few states from an input, and then so is
    a forward edge that answers it. A junction counts with the state that it leads to."""
    depths: dict[str, int] = {}
    for name in wiring.order:
        sources = (edge.source for edge in wiring.incoming[name] if not edge.feedback)
        fed = (x for x in sources if depths[x] or x in wiring.inputs or not wiring.inputs)
        depths[name] = min((depths[x] + wiring.nodes[x].state for x in fed), default=0)
    edges = wiring.edges.values()
    level = (x for x in edges if x.feedback and depths[x.source] == depths[x.target])
    pairs = {frozenset((x.source, x.target)) for x in level}
    kinds = {x.name: "top-down" if x.feedback else "forward" for x in edges}
    lateral = (x for x in edges if {x.source, x.target} in pairs and wiring.nodes[x.source].state)
    return kinds | {x.name: "lateral" for x in lateral}


def in_columns(wiring: Wiring, kinds: Mapping[str, str]) -> dict[str, Point] | None:
    """A column for each generation of the forward edges, centred on zero; if few enough."""
    import networkx as nx

    forward = wiring.graph.to_networkx()
    forward.remove_edges_from([x for x in forward.edges if kinds[x[-1]] != "forward"])
    columns = list(nx.topological_generations(forward))
    if len(columns) > MOST_COLUMNS:
        return None
    return {
        name: (column, (len(names) - 1) / 2 - row)
        for column, names in enumerate(columns)
        for row, name in enumerate(names)
    }


def on_a_circle(wiring: Wiring) -> dict[str, Point]:
    """Clockwise from the left, in the order of the forward edges."""
    turn = 2 * math.pi / len(wiring.order)
    radius = SPACING / turn
    return {
        name: (-radius * math.cos(index * turn), radius * math.sin(index * turn))
        for index, name in enumerate(wiring.order)
    }


def given_places(wiring: Wiring, pos: Mapping[str, Sequence[float]]) -> dict[str, Point]:
    """Scaled so that the nearest two do not touch, as far as a page allows."""
    named = {str(name): place for name, place in pos.items()}
    if lacking := [name for name in wiring.nodes if np.shape(named.get(name, ())) != (2,)]:
        raise ValueError(f"pos must give every node an (x, y), but has none for {lacking[0]!r}.")
    points = np.array([named[name] for name in wiring.nodes], float)
    gaps = np.linalg.norm(points[:, None] - points, axis=2)
    if gaps.any():
        points *= min(1 / gaps[gaps > 0].min(), WIDEST / gaps.max())
    return {name: (x, y) for name, (x, y) in zip(wiring.nodes, points.tolist(), strict=True)}
