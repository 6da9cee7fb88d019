"""A checked graph with its inputs and outputs: what rules trace and schedules order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from deepity.compiler.autodiff.gradients import placeholder
from deepity.compiler.ir.node import Node, tracing
from deepity.compiler.passes.row_orders import wanted_orders
from deepity.compiler.trace import ops
from deepity.compiler.trace.batch import variable, zero_samples
from deepity.compiler.trace.tensor import Tensor
from deepity.errors import one_of
from deepity.graphs.graph import Edge, Graph
from deepity.graphs.shapes import merged, probe
from deepity.graphs.splitters import Item
from deepity.layers.base import Parameter

# The value that an edge takes from its source, which is a state.
Read = Callable[[Edge], Tensor]


class Wiring:
    """`layers` is the list that the graph was lowered from, if there was one."""

    cut: frozenset[str] = frozenset()  # the edges that a lesion has silenced
    unread: frozenset[str] = frozenset()  # the edges that `reads` passes over

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[str],
        outputs: Sequence[str],
        layers: Sequence[Item] = (),
    ) -> None:
        self.graph = graph.copy()
        self.layers = tuple(layers)
        self.nodes, self.edges = self.graph.nodes, self.graph.edges
        self.inputs = tuple(one_of("input node", name, self.nodes) for name in inputs)
        self.outputs = tuple(one_of("output node", name, self.nodes) for name in outputs)
        self.incoming: dict[str, list[Edge]] = {name: [] for name in self.nodes}
        for edge in self.edges.values():
            self.incoming[edge.target].append(edge)
        self.states = [name for name in self._forward_order() if self.nodes[name].state]
        self.parameters: dict[str, Parameter] = {}
        self._parameter_names: dict[str, list[str]] = {}
        self._check_junctions()
        self._check_nothing_is_ignored()
        self._find_parameters()
        self.row_orders = wanted_orders(self._checked_drives())

    def weights(self) -> dict[str, Tensor]:
        """Every parameter, as a variable of the program being traced."""
        return {key: variable(key, tuple(p.shape)) for key, p in self.parameters.items()}

    def keys_of(self, edge: Edge) -> list[str]:
        """The keys of an edge's parameters."""
        return [f"{key}.{name}" for key, _ in edge.layers for name in self._parameter_names[key]]

    def errors_of(self, name: str) -> list[str | None]:
        """The separate predictions that a node gets. None is the main one."""
        return list(dict.fromkeys(edge.error for edge in self.incoming[name]))

    def edges_into(self, name: str, error: str | None = None) -> list[Edge]:
        return [edge for edge in self.incoming[name] if edge.error == error]

    def reads(self, name: str, error: str | None = None) -> Iterator[Edge]:
        """The edges by which a drive reads states, looking through junctions."""
        for edge in self.edges_into(name, error):
            if edge.name in self.unread:
                continue
            if self.nodes[edge.source].state:
                yield edge
            else:
                yield from self.reads(edge.source)

    def drive(
        self, name: str, read: Read, weights: Mapping[str, Tensor], error: str | None = None
    ) -> Tensor:
        """A node's merged incoming edges, and then its activation."""
        node = self.nodes[name]
        parts = {}
        for edge in self.edges_into(name, error):
            is_state = self.nodes[edge.source].state
            x = read(edge) if is_state else self.drive(edge.source, read, weights)
            for key, layer in edge.layers:
                x = layer.forward(
                    x, **{p: weights[f"{key}.{p}"] for p in self._parameter_names[key]}
                )
            if edge.name not in self.cut:
                parts[edge.name] = x
            elif node.merge == "concat":
                parts[edge.name] = ops.zeros_like(x)
        total = merged(name, node.merge, parts) if parts else zero_samples(node.shape)
        return node.activation.forward(total) if node.activation else total

    def _forward_order(self) -> list[str]:
        """Topological along the forward edges, with ties as declared."""
        import networkx as nx

        forward: nx.DiGraph[str] = nx.DiGraph()
        forward.add_nodes_from(self.nodes)
        forward.add_edges_from((e.source, e.target) for e in self.edges.values() if not e.feedback)
        if not nx.is_directed_acyclic_graph(forward):
            cycle = [edge[0] for edge in nx.find_cycle(forward)]
            raise ValueError(
                f"The forward edges form a cycle: {' -> '.join([*cycle, cycle[0]])}. "
                "Mark one of them feedback=True."
            )
        declared = {name: index for index, name in enumerate(self.nodes)}
        return list(nx.lexicographical_topological_sort(forward, declared.__getitem__))

    def _check_junctions(self) -> None:
        for name, node in self.nodes.items():
            if node.state:
                continue
            if name in self.inputs + self.outputs:
                raise ValueError(
                    f"Junction {name!r} has no state, so cannot be an input or output."
                )
            if self.errors_of(name) != [None] or node.energy or node.prior:
                raise ValueError(
                    f"Junction {name!r} needs an incoming edge, and can have no error."
                )
        for edge in self.edges.values():
            if (edge.feedback or edge.delay) and not self.nodes[edge.source].state:
                raise ValueError(
                    f"Edge {edge.name!r} reads an earlier timestep of junction {edge.source!r}, "
                    "which keeps nothing. Give that node a state."
                )

    def _check_nothing_is_ignored(self) -> None:
        for what, names in (("inputs", self.inputs), ("outputs", self.outputs)):
            if len(set(names)) < len(names):
                raise ValueError(f"{what}= names a node twice: {list(names)}.")
        for name, node in self.nodes.items():
            if node.activation and not self.incoming[name]:
                raise ValueError(
                    f"Nothing drives {name!r}, so its activation= would never apply. Put it on "
                    "the edges that leave the node."
                )
        for edge in self.edges.values():
            if edge.weight != 1 and not self.nodes[edge.target].state:
                raise ValueError(
                    f"Edge {edge.name!r} ends in a junction, which has no energy for weight= to "
                    "scale. Give the weight to the edge that reaches a state."
                )

    def _find_parameters(self) -> None:
        for edge in self.edges.values():
            shape = self.nodes[edge.source].shape
            for key, layer in edge.layers:
                shape, parameters = probe(key, layer, shape)
                self._parameter_names[key] = list(parameters)
                self.parameters |= {f"{key}.{name}": p for name, p in parameters.items()}

    def _checked_drives(self) -> list[Node]:
        drives = []
        with tracing():
            weights = self.weights()
            states = {
                name: placeholder(zero_samples(self.nodes[name].shape)) for name in self.states
            }
            for name, node in self.nodes.items():
                if node.activation and node.activation.parameters(node.shape):
                    raise ValueError(f"The activation of {name!r} has weights: put it on an edge.")
                for error in self.errors_of(name):
                    drive = self.drive(name, lambda edge: states[edge.source], weights, error)
                    if drive.dims != node.shape:
                        edges = ", ".join(repr(e.name) for e in self.edges_into(name, error))
                        raise ValueError(
                            f"Node {name!r} has shape {node.shape}, "
                            f"but gets {drive.dims} from {edges}."
                        )
                    drives.append(drive.node)
        return drives
