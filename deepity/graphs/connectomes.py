"""Graphs from NetworkX, in which the edges that close cycles need not be marked."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from deepity.errors import one_of
from deepity.layers.base import Layer
from deepity.layers.linear import Linear

if TYPE_CHECKING:
    import networkx as nx

    from deepity.graphs.graph import Graph, Node

# An edge's layers, from its source, its target and its attributes.
LayersOf = Callable[["Node", "Node", Mapping[str, Any]], Layer | Sequence[Layer]]


def add_networkx(
    graph: Graph,
    given: nx.Graph[Any],
    inputs: Any,
    layers: LayersOf | None,
    defaults: Mapping[str, Any],
) -> Graph:
    """See `Graph.from_networkx`."""
    import networkx as nx

    layers = layers or _dense
    options = list(inspect.signature(graph.node).parameters)[1:]
    for option in defaults:
        one_of("option of a node", option, options)
    directed: nx.MultiDiGraph[Any] = nx.MultiDiGraph(given.to_directed(as_view=True))
    is_one = isinstance(inputs, Hashable) and inputs in directed
    entries = [one_of("input", x, directed) for x in ([inputs] if is_one else inputs or ())]
    entries = entries or [name for name, count in directed.in_degree if not count]
    for name, attributes in directed.nodes(data=True):
        chosen = {k: x for k, x in defaults.items() if k == "shape" or name not in entries}
        chosen |= {key: attributes[key] for key in options if key in attributes}
        if "shape" not in chosen:
            raise ValueError(
                f"Node {name!r} has no 'shape' attribute. Give it one, or give shape=."
            )
        graph.node(str(name), **chosen)

    closing = _closing_cycles(directed, entries)
    for a, b, key, attributes in directed.edges(keys=True, data=True):
        source, target = graph.nodes[str(a)], graph.nodes[str(b)]
        has_layers = "layers" in attributes
        # Elsewhere a "weight" is the strength of a connection, which is for `layers` to use.
        own = ("name", "delay", "error", "weight") if has_layers else ("name", "delay")
        chosen = {option: attributes[option] for option in own if option in attributes}
        chosen["feedback"] = attributes.get("feedback", (a, b) in closing)
        chosen.setdefault("name", f"{a}->{b}" + f" ({key})" * (len(directed[a][b]) > 1))
        path = attributes["layers"] if has_layers else layers(source, target, attributes)
        path = [path] if isinstance(path, Layer) else path
        keyed = tuple(x for x in path if isinstance(x, tuple))  # as `to_networkx` gives them
        graph.connect(source.name, target.name, *([x for _, x in keyed] or path), **chosen)
        if keyed:
            graph.edges[chosen["name"]] = replace(graph.edges[chosen["name"]], layers=keyed)
    return graph


def _dense(source: Node, target: Node, attributes: Mapping[str, Any]) -> Layer:
    if len(source.shape + target.shape) > 2:
        raise ValueError(f"{source.name!r} and {target.name!r} are not both vectors: give layers=.")
    return Linear(source.shape[0], target.shape[0])


def _closing_cycles(directed: nx.MultiDiGraph[Any], entries: list[Any]) -> set[tuple[Any, Any]]:
    """The edges within cycles that lead back: to a node nearer the entries, or declared earlier."""
    import networkx as nx

    forward: nx.DiGraph[Any] = nx.DiGraph()
    forward.add_nodes_from(directed)
    forward.add_edges_from((a, b) for a, b, x in directed.edges(data=True) if not x.get("feedback"))
    depth = {name: n for n, layer in enumerate(nx.bfs_layers(forward, entries)) for name in layer}
    rank = {name: (depth.get(name, math.inf), index) for index, name in enumerate(directed)}
    cycle = {
        x: n for n, names in enumerate(nx.strongly_connected_components(forward)) for x in names
    }
    return {(a, b) for a, b in forward.edges if cycle[a] == cycle[b] and rank[a] >= rank[b]}
