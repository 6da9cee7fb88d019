"""What passes along edges and through junctions, on its way from states to drives."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from deepity.compiler.trace import ops
from deepity.compiler.trace.batch import zero_samples
from deepity.compiler.trace.tensor import Tensor, Tensors
from deepity.graphs.graph import Edge
from deepity.graphs.shapes import merged
from deepity.layers.base import Layer

if TYPE_CHECKING:
    from deepity.graphs.wiring import Wiring

# The value that an edge takes from its source, which is a state.
Read = Callable[[Edge], Tensor]


class Signals:
    """Those of one reading of the states. Each is traced once, however many drives it feeds."""

    def __init__(self, wiring: Wiring, read: Read, weights: Mapping[str, Tensor]) -> None:
        self.wiring, self.read, self.weights = wiring, read, weights
        self._carried: Tensors = {}
        self._junctions: Tensors = {}

    def drive(self, name: str, error: str | None = None) -> Tensor:
        """A node's merged incoming edges, and then its activation."""
        for edge in self.wiring.edges_behind(name, error, self._junctions):
            if edge.name not in self._carried:
                self._carried[edge.name] = self._along(edge)
        return self._merged(name, error)

    def intact(self, name: str, x: Tensor) -> Tensor:
        """A node's or an edge's value, with zeros where it is lesioned."""
        kept = self.wiring.kept.get(name)
        if kept is None:
            return x
        return ops.where(kept, x, 0) if kept.any() else ops.zeros_like(x)

    def _along(self, edge: Edge) -> Tensor:
        source = edge.source
        if self.wiring.nodes[source].state:
            x = self.intact(source, self.read(edge))
        else:
            if source not in self._junctions:
                self._junctions[source] = self.intact(source, self._merged(source))
            x = self._junctions[source]
        for key, layer in edge.layers:
            x = self._through(key, layer, x)
        return self.intact(edge.name, x)

    def _through(self, key: str, layer: Layer, x: Tensor) -> Tensor:
        return layer.forward(x, **self._weights_of(key))

    def _weights_of(self, key: str) -> Tensors:
        return {name: self.weights[x] for name, x in self.wiring.layer_keys[key].items()}

    def _merged(self, name: str, error: str | None = None) -> Tensor:
        wiring, node = self.wiring, self.wiring.nodes[name]
        parts = {edge.name: self._carried[edge.name] for edge in wiring.edges_into(name, error)}
        for gate in wiring.gates.intersection(parts, wiring.kept):
            parts[gate] = ops.where(wiring.kept[gate], parts[gate], 1)
        total = merged(name, node.merge, parts) if parts else zero_samples(node.shape)
        return node.activation.forward(total) if node.activation else total
