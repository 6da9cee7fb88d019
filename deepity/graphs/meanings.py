"""What a node's values mean, as the layers on either side of it say."""

from __future__ import annotations

from deepity.graphs.wiring import Wiring


def class_axis(wiring: Wiring, name: str) -> int:
    """The axis of a batch along which a node's classes lie: the one that its energy names, or else
    the one that the last weights before it produce."""
    node = wiring.nodes[name]
    layers = [layer for edge in wiring.edges_behind(name) for _, layer in edge.layers]
    named = getattr(node.energy, "axis", None), *(x.feature_axis for x in reversed(layers))
    return next(filter(None, named), 1) % (1 + len(node.shape))


def vocabulary(wiring: Wiring, name: str) -> int | None:
    """How many tokens there are, if a layer reads the node as tokens."""
    readers = (x.layers[0][1] for x in wiring.edges.values() if x.source == name and x.layers)
    return min(filter(None, (layer.vocabulary for layer in readers)), default=None)
