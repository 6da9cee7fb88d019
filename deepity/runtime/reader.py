"""The one way from a user's arrays to a network's programs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from deepity.errors import one_of, whole_number
from deepity.graphs.meanings import class_axis, vocabulary
from deepity.graphs.wiring import Wiring
from deepity.memory import memory_limit, require_memory
from deepity.rules.lengths import shortened
from deepity.runtime.columns import column_names, with_columns
from deepity.runtime.executor import Executor
from deepity.runtime.inputs import Batch, Data, by_node
from deepity.runtime.masks import mask_samples, require_whole_distributions
from deepity.runtime.sample_weights import WEIGHT
from deepity.runtime.samples import Port, fewer_tokens

QUERY_ELEMENTS = 2**22  # of states, in one chunk of a long query
MOST_LENGTHS = 1024  # whose shapes are remembered


class Reader:
    """It remembers the `columns` of the first table that each node learned from."""

    def __init__(self, wiring: Wiring, executor: Executor) -> None:
        self.wiring, self.executor = wiring, executor
        self.columns: dict[str, tuple[str, ...]] = {}
        self.port = cache(partial(_port, wiring))
        self._shortened = lru_cache(MOST_LENGTHS)(partial(shortened, wiring))
        self._ends = {what: _ends(wiring, what) for what in "XY"}
        # Each is None unless it is the only one, and has the same shape in every call.
        self._lone_ends = [
            ports[0] if len(ports) == 1 and not executor.token_inputs else None
            for ports in self._ends.values()
        ]
        self.inputs, self.outputs = (
            [self.port("state", name) for name in names]
            for names in (wiring.inputs, wiring.outputs)
        )
        self._elements = sum(math.prod(wiring.nodes[name].shape) for name in wiring.states)
        every = sum(math.prod(node.shape) for node in wiring.nodes.values())
        self.chunk_size = min(4096, max(32, QUERY_ELEMENTS // every))
        self.labels = {
            key: port.what
            for port in (*self._ends["X"], *self._ends["Y"])
            for key in (port.key, f"frames/{port.node}")
        } | {f"start/{name}": f"start[{name!r}]" for name in wiring.states}
        self.labels[WEIGHT.key] = WEIGHT.what

    def data(self, X: Any, Y: Any = None, to_learn: bool = False, whose: str = "") -> Data:
        """X and Y, checked but not yet converted. `whose` goes before their names in errors."""
        x, y = self._lone_ends
        ordered = self._learning_order if to_learn else self._ordered
        data = Data(self.wiring, self.executor.workspace, ordered)
        if x and not whose and hasattr(X, "shape"):
            data.add(x, X)
        else:
            for port, values in self._measured(data, self.ports("X", X, whose)):
                data.add(port, values)
        if y and not whose and hasattr(Y, "shape"):
            data.add(y, Y)
        elif Y is not None:
            for port, values in self.ports("Y", Y, whose, data):
                data.add(port, values)
        return data

    def empty(self, to_learn: bool = False) -> Data:
        ordered = self._learning_order if to_learn else self._ordered
        return Data(self.wiring, self.executor.workspace, ordered)

    def wiring_for(self, batch: Batch) -> Wiring:
        """The network's, with as many tokens as this batch has."""
        lengths = self.executor.lengths_in(batch)
        return self._shortened(lengths) if lengths else self.wiring

    def ports(
        self, what: str, values: Any, whose: str = "", beside: Data | None = None
    ) -> Iterable[tuple[Port, Any]]:
        """Where each array of an "X" or a "Y" goes, with as many tokens as the data `beside` it."""
        ports = _ends(self.wiring, what, whose) if whose else self._ends[what]
        if beside and beside.wiring is not self.wiring:
            ports = list(map(beside.fitted, ports))
        if len(ports) == 1 and hasattr(values, "shape"):
            return ((ports[0], values),)
        arrays = by_node(whose + what, values, [port.node for port in ports])
        return zip(ports, arrays.values(), strict=True)

    def by_role(
        self, roles: Mapping[str, Any], count: int | None, to_learn: bool = False
    ) -> tuple[Data, Batch]:
        """The values that a query gives nodes in each role, such as "clamp", as `count` samples."""
        data, given, classes = self.empty(to_learn), [], []
        for role, values in roles.items():
            for name, x in (values if type(values) is dict else node_dict(role, values)).items():
                given.append((self.port(role, name), x))
        if self.executor.token_inputs:
            given = self._measured(data, given)
        for port, x in given:
            classes.append((port, x)) if port.classes else data.add(port, x)
        for port, x in classes:
            data.add(port, x)
        if count is None and not data.count:
            raise ValueError("With no clamp and no start, batch= must give the number of rows.")
        count = data.count if count is None else whole_number("batch", count)
        if data.count != count and data.count > 1:
            raise ValueError(f"batch={count}, but the arrays have {data.count} rows.")
        self.require_room(count)
        batch = data.take() if data.count else {"keys": np.zeros((count, 2))}
        if 0 < data.count < count:
            batch = {name: np.repeat(x, count, axis=0) for name, x in batch.items()}
        return data, batch

    def masked(self, data: Data, batch: Batch, masks: Any, categorical: Iterable[str]) -> Batch:
        """The batch with each mask, and with zeros where its clamp is not to be read."""
        clamped = [key.removeprefix("clamp/") for key in batch if key.startswith("clamp/")]
        batch, categorical = dict(batch), set(categorical)
        for name, values in node_dict("mask", masks).items():
            clamp = batch[f"clamp/{one_of('clamped node', name, clamped)}"]
            port = data.fitted(self.port("mask", name))
            held = mask_samples(port.what, self._ordered(port, values), len(clamp), port.shape)
            if name in categorical:
                require_whole_distributions(
                    name, held, port.shape, class_axis(self.wiring, name) - 1
                )
            batch[port.key] = held = np.asarray(held, clamp.dtype, like=clamp)
            batch[f"clamp/{name}"] = np.where(held, clamp, 0)
        return batch

    def require_room(self, count: int, recorded_steps: int = 0) -> None:
        # States and errors, each on the device and in the result.
        size = 4 * (recorded_steps + 1) * count * self._elements
        if (size := size * self.executor.workspace.dtype.itemsize) > memory_limit():
            recording = f" and recording {recorded_steps:,} steps" if recorded_steps else ""
            require_memory(f"Settling {count:,} rows{recording}", size, "Ask for fewer.")

    def _measured(self, data: Data, given: Iterable[tuple[Port, Any]]) -> list[tuple[Port, Any]]:
        """Fits the data's wiring, and these ports, to the inputs' numbers of tokens."""
        given, inputs = list(given), self.executor.token_inputs
        ends = (
            (port, x) for port, x in given if port.node in inputs and port.key.startswith("clamp/")
        )
        short = {port: length for port, x in ends if (length := fewer_tokens(port, x))}
        if not short:
            return given
        try:
            data.wiring = self._shortened(tuple(sorted((x.node, n) for x, n in short.items())))
        except ValueError as error:
            port, length = next(iter(short.items()))
            raise ValueError(
                f"{port.what} must have shape (rows, {', '.join(map(str, port.shape))}), but has "
                f"{length} in place of {port.shape[0]}. This network cannot take fewer tokens. "
                f"{error}"
            ) from error
        return [(data.fitted(port), x) for port, x in given]

    def _ordered(self, port: Port, values: Any) -> Any:
        known = self.columns.get(port.node)
        return values if known is None else with_columns(port.what, values, known)

    def _learning_order(self, port: Port, values: Any) -> Any:
        is_open = not (self.executor.is_trained and port.node in self.columns)
        if is_open and len(names := column_names(values)) == port.shape[0]:
            self.columns = {**self.columns, port.node: names}
        return self._ordered(port, values)


def _port(wiring: Wiring, role: str, node: str) -> Port:
    shape = wiring.nodes[one_of("state", node, wiring.states)].shape
    is_output = node in wiring.outputs
    axis = class_axis(wiring, node) - 1 if is_output else None
    tokens = vocabulary(wiring, node) if role in ("clamp", "start") else None
    return Port(f"{role}/{node}", f"{role}[{node!r}]", node, shape, is_output, axis, tokens)


def _ends(wiring: Wiring, what: str, whose: str = "") -> list[Port]:
    names = wiring.inputs if what == "X" else wiring.outputs
    labels = [what] if len(names) == 1 else [f"{what}[{name!r}]" for name in names]
    return [
        replace(_port(wiring, "clamp", name), what=whose + label, classes=what == "Y")
        for name, label in zip(names, labels, strict=True)
    ]


def node_dict(role: str, values: Any) -> Mapping[str, Any]:
    if not isinstance(values, Mapping):
        raise TypeError(f"{role} must be a dict from node names to arrays.")
    return values
