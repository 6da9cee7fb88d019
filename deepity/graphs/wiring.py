"""A checked graph with its inputs and outputs: what rules trace and schedules order."""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from deepity.compiler.autodiff.gradients import has_poles, placeholder
from deepity.compiler.ir.node import Node, tracing
from deepity.compiler.passes.row_orders import wanted_orders
from deepity.compiler.trace.batch import variable, zero_samples
from deepity.compiler.trace.context import Context
from deepity.compiler.trace.tensor import Shape, Tensor
from deepity.errors import one_of
from deepity.graphs.dynamics import cells_in, memories_of, own_parameters
from deepity.graphs.graph import Edge, Graph
from deepity.graphs.parts import changeable, fingerprint, refuse_reuse
from deepity.graphs.shapes import probe
from deepity.graphs.signals import Read, Signals
from deepity.graphs.splitters import Item, Merger
from deepity.layers.base import Parameter
from deepity.layers.shared import SharedParameter

# A node or an edge: all of it, or the units at these flat places.
Lesion = str | tuple[str, tuple[int, ...]]


class Wiring:
    """`layers` is the list that the graph was lowered from, if there was one.

    One that `is_new` is held to every rule. A copy or a checkpoint may be older than some.
    """

    lesions: frozenset[Lesion] = frozenset()
    kept: Mapping[str, NDArray[np.bool_]] = {}  # the units that they leave each node or edge
    cut: frozenset[str] = frozenset()  # the edges that they leave none
    unread: frozenset[str] = frozenset()  # the edges that `reads` passes over

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[str],
        outputs: Sequence[str],
        layers: Sequence[Item] = (),
        is_new: bool = False,
    ) -> None:
        self.graph, self.is_new = graph.copy(), is_new
        self.layers = tuple(layers)
        self.nodes, self.edges = self.graph.nodes, self.graph.edges
        self.inputs = tuple(one_of("input node", name, self.nodes) for name in inputs)
        self.outputs = tuple(one_of("output node", name, self.nodes) for name in outputs)
        self.incoming: dict[str, list[Edge]] = {name: [] for name in self.nodes}
        for edge in self.edges.values():
            self.incoming[edge.target].append(edge)
        self.order = self._forward_order()
        self.states = [name for name in self.order if self.nodes[name].state]
        self.cells = cells_in(self.nodes, self.incoming)
        # The node that each of their memories belongs to.
        self.memories = {x: n for n, cell in self.cells.items() for x in memories_of(n, cell)[1:]}
        self.parameters: dict[str, Parameter] = {}
        self.layer_keys: dict[str, dict[str, str]] = {}  # by each parameter's name in its layer
        self.shapes: dict[str, Shape] = {}  # of every node, memory and edge
        self.gates = frozenset(
            self.merger_edge(index)
            for index, item in enumerate(layers)
            if isinstance(item, Merger) and item.op == "mul"
        )
        self._check_junctions()
        self._check_nothing_is_ignored()
        self._find_parameters()
        self.buffers = {key: p.shape for key, p in self.parameters.items() if p.is_buffer}
        training = Context(is_training=True)
        drives = self._checked_drives(training)
        self.row_orders, self.has_poles = wanted_orders(drives), has_poles(drives)
        self.draws_noise = bool(training.draws)  # whether a layer does, in training
        self._changeable = changeable([*self.nodes.values(), *self.edges.values()])
        self._fingerprint = fingerprint(self._changeable) if self._changeable else ""

    def fingerprint(self) -> str:
        """Of whatever a user can still change in its layers and energies."""
        if self._changeable and (now := fingerprint(self._changeable)) != self._fingerprint:
            changed = Wiring(self.graph, self.inputs, self.outputs)
            old, new = ({(k, p.shape) for k, p in x.parameters.items()} for x in (self, changed))
            if old != new:
                raise ValueError(
                    f"A layer has been changed, and the weights {min(old ^ new)[0]!r} no longer "
                    "fit it. Change it back, or make a new network."
                )
            self._fingerprint = now
        return self._fingerprint

    def merger_edge(self, index: int) -> str:
        """The edge by which the Merger at this place in the list reads its Splitter."""
        return self.incoming[f"merger{index}"][-1].name

    def weights(self) -> dict[str, Tensor]:
        """Every parameter but the buffers, as a variable of the program being traced."""
        return {
            k: variable(k, tuple(p.shape)) for k, p in self.parameters.items() if not p.is_buffer
        }

    def buffer_values(self) -> dict[str, Tensor]:
        return {key: variable(key, shape) for key, shape in self.buffers.items()}

    def keys_of(self, edge: Edge, with_buffers: bool = False) -> list[str]:
        """The keys of an edge's parameters."""
        keys = (x for key, _ in edge.layers for x in self.layer_keys[key].values())
        return [x for x in keys if with_buffers or x not in self.buffers]

    def still_keys(self, frozen: Collection[str]) -> set[str]:
        """The parameters that do not learn: a frozen edge's, those that only cut edges use, and
        a node's own once every edge into it is frozen."""
        edges = self.edges.values()
        live = {key for x in edges if x.name not in self.cut for key in self.keys_of(x, True)}
        still = {
            k for x in edges for k in self.keys_of(x, True) if x.name in frozen or k not in live
        }
        for name, node in self.nodes.items():
            if all(edge.name in frozen for edge in self.incoming[name] or edges):
                still.update(own_parameters(node, self.cells.get(name)))
        return still

    @property
    def dynamics(self) -> list[str]:
        """All that it declares which only a feedback network can run."""
        options = [f"{x} on {name!r}" for name, node in self.nodes.items() for x in node.dynamics]
        return options + [repr(cell) for cell in self.cells.values()]

    def errors_of(self, name: str) -> list[str | None]:
        """The separate predictions that a node gets. None is the main one."""
        return list(dict.fromkeys(edge.error for edge in self.incoming[name]))

    def edges_into(self, name: str, error: str | None = None) -> list[Edge]:
        return [edge for edge in self.incoming[name] if edge.error == error]

    def edges_behind(
        self, name: str, error: str | None = None, known: Container[str] = ()
    ) -> list[Edge]:
        """Every edge of one drive, each after those that feed it. It looks through all junctions
        but the `known` ones, and passes over the `unread` edges."""
        found, entered = [], set()
        stack = self.edges_into(name, error)[::-1]
        while stack:
            edge = stack[-1]
            source = edge.source
            if edge.name in self.unread:
                stack.pop()
            elif self.nodes[source].state or source in entered or source in known:
                found.append(stack.pop())
            else:
                entered.add(source)
                stack += self.incoming[source][::-1]
        return found

    def reads(self, name: str, error: str | None = None) -> list[Edge]:
        """The edges by which a drive reads states."""
        return [edge for edge in self.edges_behind(name, error) if self.nodes[edge.source].state]

    def drive(
        self, name: str, read: Read, weights: Mapping[str, Tensor], error: str | None = None
    ) -> Tensor:
        """A node's merged incoming edges, and then its activation."""
        return Signals(self, read, weights).drive(name, error)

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
        weighted = []
        for edge in self.edges.values():
            shape = self.nodes[edge.source].shape
            for key, layer in edge.layers:
                shape, parameters = probe(key, layer, shape)
                self.layer_keys[key] = {
                    x: self._add(f"{key}.{x}", parameters[x]) for x in parameters
                }
                weighted += [(key, layer)] * bool(parameters)
            self.shapes[edge.name] = shape
        for name, node in self.nodes.items():
            self.shapes[name] = node.shape
            for key, parameter in own_parameters(node, self.cells.get(name)).items():
                self._add(key, parameter)
        for name, owner in self.memories.items():
            if name in self.shapes:
                raise ValueError(f"{name!r} names the memory of a cell. Give yours another name.")
            self.shapes[name] = self.shapes[owner]
        if self.is_new:
            refuse_reuse(weighted)

    def _add(self, key: str, parameter: Parameter) -> str:
        """The key that it gets."""
        key = parameter.key if isinstance(parameter, SharedParameter) else key
        first = self.parameters.setdefault(key, parameter)
        are_shared = all(isinstance(x, SharedParameter) for x in (first, parameter))
        if first is not parameter and not are_shared:
            raise ValueError(f"Two parameters would have the key {key!r}. Rename one's owner.")
        if first.shape != parameter.shape:
            raise ValueError(
                f"The shared {key!r} has shape {first.shape} in one use and {parameter.shape} in "
                "another. Give layers that match, or transpose=True for one that runs backwards."
            )
        return key

    def _checked_drives(self, context: Context) -> list[Node]:
        drives = []
        with tracing():
            states = {
                name: placeholder(zero_samples(self.nodes[name].shape)) for name in self.states
            }
            signals = Signals(
                self, lambda edge: states[edge.source], self.weights(), context=context
            )
            for name, node in self.nodes.items():
                if node.activation and node.activation.parameters(node.shape):
                    raise ValueError(f"The activation of {name!r} has weights: put it on an edge.")
                for error in self.errors_of(name):
                    drive = signals.drive(name, error)
                    if drive.dims != node.shape:
                        edges = ", ".join(repr(e.name) for e in self.edges_into(name, error))
                        raise ValueError(
                            f"Node {name!r} has shape {node.shape}, "
                            f"but gets {drive.dims} from {edges}."
                        )
                    drives.append(drive.node)
        return drives
