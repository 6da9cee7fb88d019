"""Declaring a network as nodes and edges."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from deepity.compiler.trace.tensor import Shape, Tensor
from deepity.errors import one_of, real_number, refuse, shape_of, whole_number
from deepity.graphs.connectomes import LayersOf, add_networkx
from deepity.layers.activations import Function
from deepity.layers.base import Layer
from deepity.layers.constraints import as_prox

if TYPE_CHECKING:
    import networkx as nx

MERGES = ("add", "mul", "concat")
LEARNED = "learned"
LONGEST_DELAY = 256  # each timestep of delay is one more stored copy of the source
Merge = str | Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Node:
    """A state; or a junction, which merges within the timestep and holds nothing."""

    name: str
    shape: Shape
    merge: Merge = "add"
    activation: Layer | None = None
    energy: Any = None
    prior: Any = None
    state: bool = True
    tau: Any = 1.0
    noise_std: float = 0.0
    initial: str = "zeros"
    prox: Any = None

    @property
    def is_smoothed(self) -> bool:
        """Whether it moves only part of the way to its drive."""
        return isinstance(self.tau, str) or bool(np.any(self.tau != 1))

    @property
    def dynamics(self) -> list[str]:
        """Those of its options that only a feedback network's states can have."""
        chosen = (self.is_smoothed, self.noise_std, self.initial == LEARNED)
        return list(compress(("tau=", "noise_std=", "initial="), chosen))


@dataclass(frozen=True)
class Edge:
    """`layers` pairs each layer with the prefix of its weights' keys."""

    name: str
    source: str
    target: str
    layers: tuple[tuple[str, Layer], ...] = ()
    feedback: bool = False
    error: str | None = None
    weight: float = 1.0
    delay: int | None = None  # timesteps back that it reads; None leaves that to the schedule


class Graph:
    """A network's nodes and edges, in the order declared.

    >>> from deepity import Linear
    >>> g = Graph().node("x", 4).node("y", 2).connect("x", "y", Linear(4, 2))
    >>> list(g.edges)
    ['x->y']
    """

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.edges: dict[str, Edge] = {}

    def node(
        self,
        name: str,
        shape: int | Sequence[int],
        merge: Merge = "add",
        activation: Layer | Callable[[Tensor], Tensor] | None = None,
        energy: Any = None,
        prior: Any = None,
        state: bool = True,
        *,
        tau: Any = 1.0,
        noise_std: float = 0.0,
        initial: str = "zeros",
        prox: Any = None,
    ) -> Graph:
        """Add a node, whose drive is its merged incoming edges and then its `activation`.

        In a feedback network its state moves 1 / `tau` of the way to its drive at each timestep,
        and then gains noise. `tau` is a number, an array or "learned", as `initial` may be.
        In a PCN, `prox` acts after each move: "nonnegative", `L1(weight)` or f(state, rate).
        """
        if checked_name("A node", name) in self.nodes:
            raise ValueError(f"The name {name!r} is used twice. Give each node its own.")
        checked_merge("merge", merge)
        one_of("value for state", state, (True, False))
        if activation is not None:
            plain = callable(activation) and not isinstance(activation, type)
            activation = Function(activation) if plain else checked_layer(activation)  # type: ignore[arg-type]
        size = shape_of(f"The size of node {name!r}", shape)
        tau = _checked_tau(name, tau, size)
        noise_std = real_number(f"The noise_std of node {name!r}", noise_std)
        initial = one_of("value for initial", str(initial), ("zeros", LEARNED))
        node = Node(
            name, size, merge, activation, energy, prior, state, tau, noise_std, initial, prox
        )
        proximal = [] if prox is None else ["prox="] * callable(as_prox(prox))
        refuse(
            [] if state else node.dynamics + proximal, f"needs a state, and {name!r} is a junction."
        )
        self.nodes[name] = node
        return self

    def connect(
        self,
        source: str,
        target: str,
        *layers: Layer,
        feedback: bool = False,
        name: str | None = None,
        error: str | None = None,
        weight: float = 1.0,
        delay: int | None = None,
    ) -> Graph:
        """Add an edge through `layers`. Its weights are keyed "source->target.0.weight".

        `name` replaces "source->target", to tell parallel edges apart. In a PCN, `error` puts
        the edge in a prediction of its own, and `weight` scales that prediction's energy. With
        `delay=k` the edge reads its source as it was k timesteps ago, under either schedule.
        """
        name = f"{source}->{target}" if name is None else checked_name("An edge", name)
        keyed = tuple((f"{name}.{index}", checked_layer(x)) for index, x in enumerate(layers))
        weight = real_number(f"The weight of edge {name!r}", weight)
        if delay is not None and whole_number(f"The delay of edge {name!r}", delay) > LONGEST_DELAY:
            raise ValueError(f"The delay of edge {name!r} may be at most {LONGEST_DELAY}.")
        feedback = one_of("value for feedback", feedback, (True, False)) or source == target
        return self.add(Edge(name, source, target, keyed, feedback, error, weight, delay))

    def add(self, edge: Edge) -> Graph:
        one_of("node", edge.source, self.nodes)
        one_of("node", edge.target, self.nodes)
        if edge.name in self.edges:
            raise ValueError(f"There is already an edge {edge.name!r}. Give this one a name=.")
        self.edges[edge.name] = edge
        return self

    @property
    def feedback_edges(self) -> list[str]:
        return [name for name, edge in self.edges.items() if edge.feedback]

    def copy(self) -> Graph:
        graph = Graph()
        graph.nodes, graph.edges = dict(self.nodes), dict(self.edges)
        return graph

    def include(self, other: Graph, prefix: str) -> Graph:
        """Add a copy of `other`, with weights of its own, in which "a" is "<prefix>.a".

        The edge "a->b" is "<prefix>.a-><prefix>.b". Weights that are `Shared` stay so.
        """
        prefix = f"{checked_name('An included graph', prefix)}."
        joined, nodes, edges = self.copy(), other.nodes.values(), deepcopy(other.edges).values()
        for node in nodes:
            joined.node(**vars(replace(node, name=prefix + node.name)))
        for edge in edges:
            is_named = edge.name != f"{edge.source}->{edge.target}"
            joined.connect(
                prefix + edge.source,
                prefix + edge.target,
                *(layer for _, layer in edge.layers),
                name=prefix + edge.name if is_named else None,
                **{key: getattr(edge, key) for key in ("feedback", "error", "weight", "delay")},
            )
        self.nodes, self.edges = joined.nodes, joined.edges
        return self

    @classmethod
    def from_networkx(
        cls, graph: nx.Graph[Any], inputs: Any = None, layers: LayersOf | None = None, **node: Any
    ) -> Graph:
        """Attributes named as the options of `node` and `connect` are used as those.

        Other keywords, such as `shape=`, are defaults for the nodes; `inputs` take only the shape.
        An edge with no "layers" gets `layers(source, target, attributes)`, or a `Linear`, and its
        "weight" is for that function alone. An edge in a cycle, unless its "feedback" says
        otherwise, is feedback if it leads back towards the `inputs`: by default, the nodes that no
        edge enters. An undirected edge runs both ways.
        """
        return add_networkx(cls(), graph, inputs, layers, node)

    def to_networkx(self) -> nx.MultiDiGraph[str]:
        """A copy whose edges are keyed by name, with every declared property as an attribute."""
        import networkx as nx

        graph: nx.MultiDiGraph[str] = nx.MultiDiGraph()
        graph.add_nodes_from((name, vars(node)) for name, node in self.nodes.items())
        for name, edge in self.edges.items():
            graph.add_edge(edge.source, edge.target, name, **vars(edge))
        return graph


def _checked_tau(name: str, tau: Any, shape: Shape) -> Any:
    if isinstance(tau, str):
        return one_of("value for tau", tau, [LEARNED])
    array = np.array(tau, float)
    sides = zip(reversed(array.shape), reversed(shape), strict=False)
    fits = array.ndim <= len(shape) and all(a in (1, n) for a, n in sides)
    if not fits or not np.all((array >= 1) & (array < np.inf)):
        raise ValueError(
            f"The tau of node {name!r} counts timesteps. It must be a finite number of at least "
            f"1, an array of them that broadcasts to {shape}, or 'learned', not {tau!r}."
        )
    array.flags.writeable = False
    return array if array.ndim else float(array)


def checked_name(owner: str, name: Any) -> str:
    if not isinstance(name, str) or not name:
        raise ValueError(f"{owner}'s name must be some text, not {name!r}.")
    return name


def checked_merge(what: str, merge: Merge) -> Merge:
    return merge if callable(merge) else one_of(what, merge, MERGES)


def checked_layer(layer: Any) -> Layer:
    if isinstance(layer, type) and issubclass(layer, Layer):
        raise TypeError(f"{layer.__name__} is a class. Write {layer.__name__}() to make a layer.")
    if not isinstance(layer, Layer):
        raise TypeError(
            f"{layer!r} is not a layer. Wrap a function in Function, or subclass Layer."
        )
    return layer
