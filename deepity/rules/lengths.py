"""A network as it is for a call that brings fewer tokens than its inputs were declared with."""

from __future__ import annotations

import copy
from dataclasses import replace

from deepity.compiler.autodiff.gradients import placeholder
from deepity.compiler.ir.node import tracing
from deepity.compiler.trace.batch import zero_samples
from deepity.compiler.trace.context import Context
from deepity.compiler.trace.tensor import Shape
from deepity.graphs.graph import Edge
from deepity.graphs.meanings import vocabulary
from deepity.graphs.wiring import Wiring
from deepity.rules.terms import drives

Lengths = tuple[tuple[str, int], ...]  # the inputs that are short, each with its number of tokens


def token_inputs(wiring: Wiring) -> dict[str, Shape]:
    """The inputs whose first axis may count tokens."""
    shapes = {name: wiring.shapes[name] for name in wiring.inputs}
    return {
        name: shape
        for name, shape in shapes.items()
        if shape[0] > 1 and len(shape) <= 2 and (len(shape) == 2 or vocabulary(wiring, name))
    }


def shortened(wiring: Wiring, lengths: Lengths) -> Wiring:
    """It has the same weights, and every other shape follows from running the layers on them."""
    shapes = wiring.shapes | {x: (length, *wiring.shapes[x][1:]) for x, length in lengths}
    for _ in wiring.nodes:  # a feedback edge may need another round
        before = dict(shapes)
        for name in wiring.order:
            edges = wiring.incoming[name]
            shapes |= {x.name: _carried(wiring, x, shapes[x.source]) for x in edges}
            if edges and name not in wiring.inputs:
                shapes[name] = _merged(wiring, name, shapes)
        if shapes == before:
            break
    short = copy.copy(wiring)
    short.graph, short.shapes = wiring.graph.copy(), shapes
    short.nodes = short.graph.nodes
    short.nodes.update({name: replace(x, shape=shapes[name]) for name, x in wiring.nodes.items()})
    short.kept = {x: kept[tuple(map(slice, shapes[x]))] for x, kept in wiring.kept.items()}
    with tracing():
        for name, drive in drives(short, Context()):
            if drive.dims != shapes[name]:
                raise ValueError(
                    f"Node {name!r} would have shape {shapes[name]} but get {drive.dims}."
                )
    return short


def _carried(wiring: Wiring, edge: Edge, shape: Shape) -> Shape:
    if shape == wiring.shapes[edge.source]:
        return wiring.shapes[edge.name]
    with tracing():
        x, weights = placeholder(zero_samples(shape)), wiring.weights() | wiring.buffer_values()
        for key, layer in edge.layers:
            try:
                if edge.target in wiring.cells and layer is wiring.cells[edge.target]:
                    raise ValueError("A cell's state has one size.")
                own = {name: weights[x] for name, x in wiring.layer_keys[key].items()}
                x = layer.forward(x, **own)
            except (ValueError, IndexError) as error:
                raise ValueError(f"Layer {key}, {layer!r}: {error}") from error
        return x.dims


def _merged(wiring: Wiring, name: str, shapes: dict[str, Shape]) -> Shape:
    node = wiring.nodes[name]
    edges = [x.name for x in wiring.edges_into(name, wiring.errors_of(name)[0])]
    if node.merge == "concat":
        return sum(shapes[x][0] for x in edges), *shapes[edges[0]][1:]
    whole = (x.name for x in wiring.incoming[name] if wiring.shapes[x.name] == node.shape)
    return next((shapes[x] for x in whole if shapes[x] != node.shape), node.shape)
