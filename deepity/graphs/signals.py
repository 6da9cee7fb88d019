"""What passes along edges and through junctions, on its way from states to drives."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from deepity.compiler.trace import ops
from deepity.compiler.trace.batch import zero_samples
from deepity.compiler.trace.context import Context
from deepity.compiler.trace.tensor import Tensor, Tensors
from deepity.graphs.dynamics import memories_of
from deepity.graphs.graph import Edge
from deepity.graphs.shapes import merged
from deepity.layers.cells import Cell

if TYPE_CHECKING:
    from deepity.graphs.wiring import Wiring

# The value that an edge takes from its source, which is a state.
Read = Callable[[Edge], Tensor]


class Signals:
    """Those of one reading of the states. Each is traced once, however many drives it feeds.

    `before(name)` is what a cell's state or memory was a timestep ago, and `changed(name, x)` is
    a new value after any interventions on it.
    """

    def __init__(
        self,
        wiring: Wiring,
        read: Read,
        weights: Mapping[str, Tensor],
        before: Callable[[str], Tensor] | None = None,
        changed: Callable[[str, Tensor], Tensor] = lambda name, x: x,
        context: Context | None = None,
    ) -> None:
        self.context = context or Context()
        self.wiring, self.read, self.changed = wiring, read, changed
        self.weights = {**weights, **wiring.buffer_values()} if wiring.buffers else weights
        self.before = before or (lambda name: zero_samples(wiring.shapes[name]))
        self._carried: Tensors = {}  # by edges
        self._nodes: Tensors = {}  # junctions, and cells' memories

    def drive(self, name: str, error: str | None = None) -> Tensor:
        """A node's merged incoming edges, and then its activation."""
        for edge in self.wiring.edges_behind(name, error, self._nodes):
            if edge.name not in self._carried:
                self._carried[edge.name] = self._along(edge)
        return self._merged(name, error)

    def value(self, name: str) -> Tensor:
        """Of a junction or an edge; or of a cell's memory, once its node has been driven."""
        if name in self.wiring.memories:
            return self._nodes[name]
        if name in self.wiring.nodes:
            return self.finished(name, self.drive(name))
        edge = self.wiring.edges[name]
        self.drive(edge.target, edge.error)
        return self._carried[name]

    def finished(self, name: str, x: Tensor) -> Tensor:
        """A new value as its readers see it: after any interventions, and then any lesion."""
        return self.intact(name, self.changed(name, x))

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
            if source not in self._nodes:
                self._nodes[source] = self.finished(source, self._merged(source))
            x = self._nodes[source]
        for key, layer in edge.layers:
            weights = {name: self.weights[k] for name, k in self.wiring.layer_keys[key].items()}
            with self.context.at(key):
                if isinstance(layer, Cell):
                    x = self._stepped(layer, edge.target, x, weights)
                else:
                    x = layer.forward(x, **weights)
        return self.finished(edge.name, x)

    def _stepped(self, cell: Cell, node: str, x: Tensor, weights: Tensors) -> Tensor:
        names = memories_of(node, cell)
        before = [self.intact(name, self.before(name)) for name in names]
        state, *memories = cell.step(x, before, **weights)
        for name, memory in zip(names[1:], memories, strict=True):
            self._nodes[name] = self.finished(name, memory)
        return state

    def _merged(self, name: str, error: str | None = None) -> Tensor:
        wiring, node = self.wiring, self.wiring.nodes[name]
        parts = {edge.name: self._carried[edge.name] for edge in wiring.edges_into(name, error)}
        for gate in wiring.gates.intersection(parts, wiring.kept):
            parts[gate] = ops.where(wiring.kept[gate], parts[gate], 1)
        with self.context.at(f"{name}/{error}"):
            total = merged(name, node.merge, parts) if parts else zero_samples(node.shape)
            return node.activation.forward(total) if node.activation else total
