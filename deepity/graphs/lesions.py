"""Naming edges, and wirings in which some are silent."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from deepity.errors import one_of
from deepity.graphs.graph import Edge
from deepity.graphs.splitters import Merger
from deepity.graphs.wiring import Wiring


def silenced(wiring: Wiring, edges: Iterable[str]) -> Wiring:
    """The wiring with these edges carrying nothing."""
    lesioned = copy.copy(wiring)
    lesioned.cut = wiring.cut.union(edges)
    return lesioned


def pruned(wiring: Wiring) -> Wiring:
    """The wiring with its silent edges gone: good for asking what reads what, not for running."""
    bare = copy.copy(wiring)
    bare.unread = wiring.cut
    return bare


def edges_meant(wiring: Wiring, edges: Sequence[Any], whole_way: bool = False) -> list[str]:
    """The names of edges given as names, `Edge`s, Mergers, or the states that they join.

    Where junctions lie between two states, that is the first edge; or with `whole_way`, for a
    forward one, those after the junctions too.
    """
    if not edges:
        raise ValueError("Name at least one edge, such as those in net.graph.feedback_edges.")
    names: dict[Any, list[str]] = {}
    for target in wiring.states:
        for first, *rest in _ways_into(wiring, target):
            meant = [first, *rest] if whole_way and not first.feedback else [first]
            names.setdefault(f"{first.source}->{target}", []).extend(x.name for x in meant)
    names |= {name: [name] for name in wiring.edges}
    return [name for given in edges for name in names[one_of("edge", _name(wiring, given), names)]]


def _ways_into(wiring: Wiring, node: str) -> Iterator[list[Edge]]:
    for edge in wiring.incoming[node]:
        before = [[]] if wiring.nodes[edge.source].state else _ways_into(wiring, edge.source)
        yield from ([*way, edge] for way in before)


def _name(wiring: Wiring, given: Any) -> Any:
    if isinstance(given, Merger):
        places = [index for index, item in enumerate(wiring.layers) if item is given]
        if len(places) != 1:
            raise ValueError(f"{given!r} must be one of this network's own, such as net[0].")
        return wiring.incoming[f"merger{places[0]}"][-1].name
    if isinstance(given, tuple) and len(given) == 2:
        return f"{given[0]}->{given[1]}"
    return given.name if isinstance(given, Edge) else given
