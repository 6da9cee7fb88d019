"""From whatever a network's constructor was given to its wiring."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

from deepity.errors import shape_of
from deepity.graphs.graph import Graph, checked_layer
from deepity.graphs.sequences import INPUT, OUTPUT, graph_of_layers, graph_of_widths
from deepity.graphs.wiring import Wiring
from deepity.layers.activations import TanH
from deepity.layers.base import Layer


def wiring_of(
    given: Sequence[Any],
    input_shape: int | Sequence[int] | None,
    inputs: str | Sequence[str] | None,
    outputs: str | Sequence[str] | None,
    activation: Layer | None,
    implicit_states: bool = True,
) -> Wiring:
    """With `implicit_states`, a list that has no Splitter gets a state after each weight."""

    def refuse(kind: str, **options: object) -> None:
        for name, value in options.items():
            if value is not None:
                raise ValueError(f"{name}= does not apply to a network made from {kind}.")

    if len(given) == 1 and isinstance(given[0], Graph):
        refuse("a Graph", input_shape=input_shape, activation=activation)
        if inputs is None:
            raise ValueError("A network made from a Graph needs inputs=, and usually outputs=.")
        return Wiring(given[0], _names("inputs", inputs), _names("outputs", outputs), is_new=True)
    items = list(given[0]) if len(given) == 1 and isinstance(given[0], Iterable) else list(given)
    if not items:
        raise ValueError("A network needs layers, a Graph or a list of widths.")
    if all(isinstance(item, numbers.Integral) for item in items):
        refuse("widths", input_shape=input_shape, inputs=inputs, outputs=outputs)
        graph = graph_of_widths(items, checked_layer(activation or TanH()))
        return Wiring(graph, [INPUT], [OUTPUT], is_new=True)
    refuse("layers", inputs=inputs, outputs=outputs, activation=activation)
    shape = None if input_shape is None else shape_of("input_shape", input_shape)
    graph = graph_of_layers(items, shape, implicit_states)
    return Wiring(graph, [INPUT], [OUTPUT], items, is_new=True)


def _names(option: str, given: Any) -> list[str]:
    if given is None:
        return []
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for name in names:
        if not isinstance(name, str):
            raise ValueError(
                f"{option}= takes the names of nodes, which are strings, even in a graph from "
                f"NetworkX. Write {str(name)!r}, not {name!r}."
            )
    return names
