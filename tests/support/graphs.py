"""Seeded random graphs with junctions, merges and feedback edges."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

import deepity as dp

WIDTHS = (1, 2, 3, 7, 15, 16, 17, 33, 65, 81, 130)
ACTIVATIONS = (dp.TanH(), dp.Sigmoid(), dp.ReLU(), dp.LeakyReLU(), dp.HardTanH(), dp.GeLU())


def random_graph(seed, widths=WIDTHS, activations=ACTIVATIONS):
    """A graph from "x" to "y"."""
    rng = np.random.default_rng(seed)

    def pick(choices):
        return choices[rng.integers(len(choices))]

    names = ["x", *(f"n{i}" for i in range(rng.integers(1, 6))), "y"]
    states = [name for name in names if name in "xy" or rng.random() < 0.75]
    graph, edges = dp.Graph(), []
    for index, name in enumerate(names):
        sources = [
            (s, False) for s in names[:index] if s == names[index - 1] or rng.random() < 0.25
        ]
        if index > 0:
            sources += [(s, True) for s in names[index:] if s in states and rng.random() < 0.25]
        merge, width = pick(["add", "add", "mul", "concat"]), pick(widths)
        parts = len(sources) if merge == "concat" and sources else 1
        activation = pick([None, None, *activations[:1]]) if sources else None
        graph.node(name, width * parts, merge, activation, state=name in states)
        edges += [(source, name, width, feedback) for source, feedback in sources]
    for source, target, width, feedback in edges:
        layers = [pick(activations)] * (rng.random() < 0.8)
        linear = dp.Linear(graph.nodes[source].shape[0], width, bias=bool(rng.random() < 0.8))
        graph.connect(source, target, *layers, linear, feedback=feedback)
    return graph


def random_batch(graph, rows, seed=0):
    rng = np.random.default_rng(seed)
    return tuple(rng.normal(size=(rows, *graph.nodes[name].shape)) for name in "xy")


def with_delays(graph, seed):
    """The graph with a delay on about a third of the edges that leave states."""
    rng, graph = np.random.default_rng(seed), graph.copy()
    for name, edge in graph.edges.items():
        if graph.nodes[edge.source].state and rng.random() < 0.3:
            graph.edges[name] = replace(edge, delay=int(rng.integers(1, 4)))
    return graph


def stack(depth, width, *before, bias=True):
    """`depth` square layers, each after the layers `before`."""
    return [x for _ in range(depth) for x in (*before, dp.Linear(width, width, bias))]


def ladder(depth, width=4, error=None):
    """Layers "h1" to "h<depth>", each feeding back to the one below."""
    graph, names = dp.Graph().node("x", width), [f"h{i}" for i in range(1, depth + 1)]
    for below, name in pairwise(["x", *names]):
        graph.node(name, width).connect(below, name, dp.TanH(), dp.Linear(width, width))
    for below, name in pairwise(names):
        graph.connect(name, below, dp.TanH(), dp.Linear(width, width), feedback=True, error=error)
    return graph
