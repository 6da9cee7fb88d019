"""Naming nodes, edges and units, and wirings in which some are silent."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepity.compiler.trace.tensor import Shape
from deepity.errors import one_of
from deepity.graphs.graph import Edge
from deepity.graphs.splitters import Merger
from deepity.graphs.wiring import Lesion, Wiring


def silenced(wiring: Wiring, lesions: Iterable[Lesion]) -> Wiring:
    """The wiring with these carrying zeros too."""
    lesioned = copy.copy(wiring)
    lesioned.lesions, kept = wiring.lesions.union(lesions), dict[str, NDArray[np.bool_]]()
    for lesion in lesioned.lesions:
        name, units = (lesion, None) if isinstance(lesion, str) else lesion
        mask = kept.setdefault(name, np.ones(wiring.shapes[name], bool))
        mask.flat[slice(None) if units is None else list(units)] = False
    lesioned.kept = kept
    lesioned.cut = frozenset(x for x in kept if x in wiring.edges and not kept[x].any())
    return lesioned


def pruned(wiring: Wiring) -> Wiring:
    """The wiring with its silent edges gone: good for asking what reads what, not for running."""
    bare, dead = copy.copy(wiring), {name for name, kept in wiring.kept.items() if not kept.any()}
    bare.unread = frozenset(
        name for name, edge in wiring.edges.items() if dead & {name, edge.source, edge.target}
    )
    return bare


def lesions_meant(wiring: Wiring, names: Sequence[Any], units: Any = None) -> list[Lesion]:
    """Nodes and edges, or these units of each."""
    if units is not None and not names:
        raise ValueError("units= needs the name of the node or edge that they belong to.")
    return [
        name if units is None else (name, tuple(places.ravel().tolist()))
        for given in names
        for name in sites_meant(wiring, given)
        for places in [units_meant(name, wiring.shapes[name], units)]
    ]


def sites_meant(wiring: Wiring, given: Any) -> list[str]:
    """A node, or the edges that `edges_meant` finds."""
    name = _name(wiring, given)
    if isinstance(name, str) and name in wiring.shapes:
        return [name]
    ways = _first_edges(wiring)
    return [edge.name for edge, _ in ways[one_of("node or edge", name, {**wiring.shapes, **ways})]]


def site_meant(wiring: Wiring, given: Any) -> str:
    first, *others = sites_meant(wiring, given)
    if others:
        raise ValueError(f"{given!r} could be any of the edges {[first, *others]}. Name one.")
    return first


def watched_sites(wiring: Wiring, nodes: Any) -> dict[Any, str]:
    """The node or edge that each name means, for one name, a list of them, or "all"."""
    if nodes == "all" and nodes not in wiring.shapes:
        nodes = [*wiring.nodes, *wiring.memories, *wiring.edges]
    return {x: site_meant(wiring, x) for x in ([nodes] if isinstance(nodes, str) else nodes)}


def units_meant(name: str, shape: Shape, units: Any) -> NDArray[np.int64]:
    """The flat places of `sample[units]`, in its shape. None stands for all."""
    places = np.arange(math.prod(shape)).reshape(shape)
    if units is None:
        return places
    try:
        places = np.asarray(places[sorted(units) if isinstance(units, set | frozenset) else units])
    except (IndexError, TypeError) as error:
        raise ValueError(
            f"units= must index one sample of {name!r}, of shape {shape}, as a number, a list, a "
            f"slice or a mask of booleans does: {error}"
        ) from error
    if type(units) is not slice:
        refuse_repeats(f"units= of {name!r}", places)
    return places


def refuse_repeats(what: str, indices: NDArray[Any]) -> None:
    """A mask of 0s and 1s would otherwise pass for the indices 0 and 1."""
    if len(set(indices.ravel().tolist())) < indices.size:
        raise ValueError(
            f"{what} repeats an index. Give each once; or if it is a mask, give booleans, as "
            "np.asarray(mask, bool) does."
        )


def edges_meant(wiring: Wiring, edges: Sequence[Any], whole_way: bool = False) -> list[str]:
    """The names of edges given as names, `Edge`s, Mergers, or the states that they join.

    Where junctions lie between two states, that is the first edge; or with `whole_way`, for a
    forward one, those after the junctions too.
    """
    ways, found = _first_edges(wiring), []
    for given in edges:
        name = one_of("edge", _name(wiring, given), {**wiring.edges, **ways})
        if name in wiring.edges:
            found.append(name)
            continue
        for first, behind in ways[name]:
            found.append(first.name)
            passed = {first.target} if whole_way and not first.feedback else set()
            for edge in behind:
                if edge.source in passed and not wiring.nodes[edge.source].state:
                    found.append(edge.name)
                    passed.add(edge.target)
    return found


def _first_edges(wiring: Wiring) -> dict[str, list[tuple[Edge, list[Edge]]]]:
    """For "a->b", each edge by which state b reads state a, and all the edges of that drive."""
    ways: dict[str, list[tuple[Edge, list[Edge]]]] = {}
    for target in wiring.states:
        for error in wiring.errors_of(target):
            behind = wiring.edges_behind(target, error)
            for edge in behind:
                if wiring.nodes[edge.source].state:
                    ways.setdefault(f"{edge.source}->{target}", []).append((edge, behind))
    return ways


def _name(wiring: Wiring, given: Any) -> Any:
    if isinstance(given, Merger):
        places = [index for index, item in enumerate(wiring.layers) if item is given]
        if len(places) != 1:
            raise ValueError(f"{given!r} must be one of this network's own, such as net[0].")
        return wiring.merger_edge(places[0])
    if isinstance(given, tuple) and len(given) == 2:
        return f"{given[0]}->{given[1]}"
    given = given.name if isinstance(given, Edge) else given
    if isinstance(given, str) and given in wiring.nodes and given in wiring.edges:
        raise ValueError(f"{given!r} is both a node and an edge. Give the edge another name=.")
    return given
