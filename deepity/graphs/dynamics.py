"""How a feedback network's state moves: its time constant, its start, and any cell behind it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from deepity.graphs.graph import LEARNED, Edge, Node
from deepity.layers.base import Parameter
from deepity.layers.cells import Cell


def cells_in(nodes: Mapping[str, Node], incoming: Mapping[str, Sequence[Edge]]) -> dict[str, Cell]:
    """The cell of each node that has one."""
    cells = {}
    for name, edges in incoming.items():
        for edge in edges:
            for key, layer in edge.layers:
                if not isinstance(layer, Cell):
                    continue
                is_alone = len(edges) == 1 and key == edge.layers[-1][0]
                if not is_alone or not nodes[name].state or nodes[name].activation:
                    raise ValueError(
                        f"{layer!r} on edge {edge.name!r} must give {name!r} its whole state: be "
                        "the last layer of its only edge, with no activation after. To give a "
                        "cell several inputs, merge them in a junction before it."
                    )
                cells[name] = layer
    return cells


def memories_of(name: str, cell: Cell | None) -> list[str]:
    """The names of all that a state keeps: its own value, and then its cell's memories."""
    return [name, *(f"{name}.{memory}" for memory in (cell.memories if cell else ()))]


def own_parameters(node: Node, cell: Cell | None) -> dict[str, Parameter]:
    """1 / tau is the sigmoid of "<node>.rate_logit", so that a learned tau stays above 1."""
    keys = [f"{node.name}.rate_logit"] if isinstance(node.tau, str) else []
    if node.initial == LEARNED:
        keys += [f"{name}.initial" for name in memories_of(node.name, cell)]
    return {key: Parameter.constant(node.shape, 0.0) for key in keys}
