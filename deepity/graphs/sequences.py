"""Lowering lists of layers, and lists of widths, to graphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise

from deepity.compiler.autodiff.gradients import placeholder
from deepity.compiler.ir.node import tracing
from deepity.compiler.trace.batch import zero_samples
from deepity.compiler.trace.tensor import Shape
from deepity.errors import suggestion
from deepity.graphs.graph import Edge, Graph, Merge, checked_layer
from deepity.graphs.shapes import merged, probe
from deepity.graphs.splitters import Item, Merger, Splitter
from deepity.layers.base import Layer
from deepity.layers.cells import Cell
from deepity.layers.linear import Linear

INPUT, OUTPUT = "input", "output"


def graph_of_layers(
    items: Sequence[Item], input_shape: Shape | None, implicit_states: bool = True
) -> Graph:
    """Splitters become states, and Mergers junctions. With no Splitter and `implicit_states`, a
    state follows each layer that has weights, and trailing weightless ones join the output's.
    A cell always has a state, which a Splitter straight after it names."""
    shapes = stream_shapes(items, input_shape)
    states = {i: x.name for i, x in enumerate(items) if isinstance(x, Splitter)}
    if implicit_states and not states:
        weighted = [
            i for i, x in enumerate(items) if isinstance(x, Layer) and x.parameters(shapes[i])
        ]
        states = dict(zip(weighted[:-1], _names(len(weighted) + 1)[1:], strict=False))
    for index, (item, following) in enumerate(pairwise(items)):
        if isinstance(item, Cell) and not isinstance(following, Splitter):
            states.setdefault(index, f"cell{index}")
    graph = Graph().node(INPUT, shapes[0])
    edges: list[Edge] = []
    source = INPUT
    pending: list[tuple[str, Layer]] = []

    def arrive(name: str, shape: Shape, merge: Merge = "add", state: bool = True) -> None:
        nonlocal source, pending
        graph.node(name, shape, merge, state=state)
        edges.append(Edge(f"{source}->{name}", source, name, tuple(pending)))
        source, pending = name, []

    for index, item in enumerate(items):
        if isinstance(item, Layer):
            pending.append((str(index), item))
        elif isinstance(item, Merger):
            arrive(f"merger{index}", shapes[index + 1], item.op, state=False)
            keyed = tuple((f"{index}.{inner}", x) for inner, x in enumerate(item.layers))
            name = f"{item.name}->{source}"
            name += " (feedback)" * (name == edges[-1].name)
            edges.append(Edge(name, item.name, source, keyed, feedback=True))
        if index in states:
            arrive(states[index], shapes[index + 1])
    arrive(OUTPUT, shapes[-1])
    for edge in edges:
        graph.add(edge)
    return graph


def stream_shapes(items: Sequence[Item], input_shape: Shape | None) -> list[Shape]:
    """The shape of the stream before each item, and after the last."""
    splitters = _splitters(items)
    start = input_shape or _input_shape(items)
    # A Merger's result may depend on the shape of a later Splitter, which depends on it in turn.
    stored: dict[str, Shape] = {}
    for _ in range(len(splitters) + 2):
        shapes = _shapes_given(items, start, stored)
        assumed, stored = stored, {name: shapes[index] for name, index in splitters.items()}
        if stored == assumed:
            return shapes
    name = next(name for name in stored if stored[name] != assumed[name])
    raise ValueError(
        f"The shape of Splitter {name!r} changes at every timestep, from {assumed[name]} to "
        f"{stored[name]}. Put a layer with a fixed output size between it and its Merger."
    )


def _shapes_given(items: Sequence[Item], shape: Shape, stored: Mapping[str, Shape]) -> list[Shape]:
    shapes, guessing = [shape], False
    for index, item in enumerate(items):
        if isinstance(item, Layer):
            if guessing and item.input_shape:
                shape = (*shape[: -len(item.input_shape)], *item.input_shape)
            shape = probe(str(index), item, shape)[0]
        elif isinstance(item, Merger) and not item.keeps_shape:
            if item.name in stored:
                shape = _merged_shape(index, item, shape, stored[item.name])
            else:
                guessing = True
        shapes.append(shape)
    return shapes


def _merged_shape(index: int, merger: Merger, stream: Shape, fed_back: Shape) -> Shape:
    for inner, layer in enumerate(merger.layers):
        fed_back = probe(f"{index}.{inner}", layer, fed_back)[0]
    with tracing():
        parts = {"the stream": stream, repr(merger): fed_back}
        traced = {name: placeholder(zero_samples(shape)) for name, shape in parts.items()}
        return merged(f"merger{index}", merger.op, traced).dims


def _splitters(items: Sequence[Item]) -> dict[str, int]:
    """Where each Splitter is, once the list has been checked."""
    places: dict[str, int] = {}
    for index, item in enumerate(items):
        if isinstance(item, Splitter):
            if places.setdefault(item.name, index) != index or item.name in (INPUT, OUTPUT):
                raise ValueError(
                    f"The name {item.name!r} is used twice. Give each Splitter its own, other "
                    f"than {INPUT!r} and {OUTPUT!r}."
                )
        elif not isinstance(item, Merger):
            checked_layer(item)
    for item in items:
        if isinstance(item, Merger) and item.name not in places:
            repair = suggestion(item.name, places) if places else f"Add Splitter({item.name!r})."
            raise ValueError(f"Merger {item.name!r} has no Splitter of that name. {repair}")
    return places


def _input_shape(items: Sequence[Item]) -> Shape:
    for item in items:
        if isinstance(item, Cell) or (isinstance(item, Merger) and not item.keeps_shape):
            break
        if isinstance(item, Layer) and item.input_shape:
            return item.input_shape
    raise ValueError("These layers do not fix the size of the input: give input_shape=.")


def graph_of_widths(widths: Sequence[int], activation: Layer) -> Graph:
    """A generative network: data first, and each layer predicting the one before it."""
    if len(widths) < 2:
        raise ValueError(f"A list of widths needs the data's and at least one more, not {widths}.")
    names = _names(len(widths))
    graph = Graph()
    for name, width in zip(names, widths, strict=True):
        graph.node(name, width)
    for index in range(len(names) - 1, 0, -1):
        before = [] if names[index] == OUTPUT else [activation]
        graph.connect(
            names[index], names[index - 1], *before, Linear(widths[index], widths[index - 1])
        )
    return graph


def _names(count: int) -> list[str]:
    return [INPUT, *(f"h{index}" for index in range(1, count - 1)), OUTPUT]
