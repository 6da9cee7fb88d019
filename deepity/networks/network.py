"""What every kind of network has, and the way from a user's arrays to its programs."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from deepity.backends.base import Array
from deepity.checkpoints.files import FilePath
from deepity.checkpoints.networks import save
from deepity.networks.columns import column_names, with_columns
from deepity.networks.copies import Copies
from deepity.networks.core import OptionsT
from deepity.networks.inputs import Batch, Data, Frames, Given, by_node, shaped
from deepity.training.fit import fit

QUERY_ELEMENTS = 2**22  # of states, in one chunk of a long query


class Network(Copies[OptionsT]):
    """The base of `PCN` and `FeedbackNet`."""

    @abstractmethod
    def _try_step(self, batch: Batch, steps: int | None) -> Array:
        """Queue one update. The result is its energy; or NaN, if it was refused and not made."""

    @abstractmethod
    def _step(self, batch: Batch, steps: int | None) -> float:
        """Make one update, or raise the reason why it cannot be made."""

    @abstractmethod
    def predict(self, X: Any, steps: int | None = None) -> Any:
        """The outputs for these inputs."""

    fit = fit

    def save(self, path: FilePath) -> None:
        """Write the network and its training state to one file, which `deepity.load` opens."""
        save(self, path)

    @cached_property
    def _labels(self) -> dict[str, str]:
        """The user's name for each argument, such as X for "clamp/input"."""
        return {
            f"{role}/{name}": what if len(names) == 1 else f"{what}[{name!r}]"
            for what, names in (("X", self.wiring.inputs), ("Y", self.wiring.outputs))
            for name in names
            for role in ("clamp", "frames")
        }

    def _data(
        self,
        X: Any,
        Y: Any = None,
        whose: str = "",
        also: Mapping[str, Given] = {},
        to_learn: bool = False,
    ) -> Data:
        """X and Y, checked but not yet converted. `whose` goes before their names in errors."""
        given = {}
        for what, values, names in (("X", X, self.wiring.inputs), ("Y", Y, self.wiring.outputs)):
            if what == "X" or values is not None:
                for name, x in by_node(whose + what, values, names).items():
                    if type(x) is np.ndarray:
                        key = "clamp/" + name
                    else:
                        key = ("frames/" if type(x) is Frames else "clamp/") + name
                        x = self._in_column_order(name, x, whose + self._labels[key], to_learn)
                    shape = self.wiring.nodes[name].shape
                    given[key] = Given(whose + self._labels[key], x, shape, classes=what == "Y")
        return Data(self._workspace, {**given, **also})

    def _in_column_order(self, node: str, values: Any, what: str, to_learn: bool = False) -> Any:
        """A table for this node, with its columns as in the first that the network learned from."""
        is_open = to_learn and not (self._trained and node in self._columns)
        if is_open and len(names := column_names(values)) == self.wiring.nodes[node].shape[0]:
            self._ready()  # now, since drawing the weights forgets the columns
            self._columns = {**self._columns, node: names}
        return with_columns(what, values, self._columns[node]) if node in self._columns else values

    def _batch(self, X: Any, Y: Any = None) -> Batch:
        """X and Y as a program's arguments."""
        if ends := self._sole_ends:
            x, y = self._plain_rows(X, ends[0]), self._plain_rows(Y, ends[1])
            if x is not None and y is not None and len(x) == len(y):
                return {"clamp/" + ends[0]: x, "clamp/" + ends[1]: y}
        return self._data(X, Y, to_learn=True).whole()

    def _outputs(self, X: Any, query: Callable[[Batch], Mapping[str, Array]]) -> Any:
        """The outputs that `query` gives for X."""
        if ends := self._sole_ends:
            x = self._plain_rows(X, ends[0])
            if x is not None and len(x) <= self._chunk_rows:
                rows = self._workspace.returning(like=x)(query({"clamp/" + ends[0]: x})[ends[1]])
                return shaped(rows, self.wiring.nodes[ends[1]].shape)
        return self._answers(self._data(X), query)

    @cached_property
    def _sole_ends(self) -> tuple[str, ...]:
        """The input and the output, if there is one of each."""
        inputs, outputs = self.wiring.inputs, self.wiring.outputs
        return inputs + outputs if len(inputs) == len(outputs) == 1 else ()

    def _plain_rows(self, values: Any, node: str) -> Array | None:
        """An array as a program takes it, if it needs no converting. That is quick to tell."""
        workspace, shape = self._workspace, self.wiring.nodes[node].shape
        if (
            type(values) in (np.ndarray, workspace.array_type)
            and values.dtype == workspace.dtype
            and values.shape[1:] == shape
            and len(values)
        ):
            return values if len(shape) == 1 else values.reshape(len(values), -1)
        return None

    def _answers(
        self,
        data: Data,
        query: Callable[[Batch], Mapping[str, Array]],
        names: Sequence[str] | None = None,
    ) -> Any:
        """The values that `query` gives these nodes, by default the outputs, a chunk at a time.

        With several nodes the result is a dict.
        """
        shapes = {name: self.wiring.nodes[name].shape for name in names or self.wiring.outputs}
        answers = data.gathered(query, shapes, self._chunk_rows)
        return answers if len(answers) != 1 else answers.popitem()[1]

    @cached_property
    def _chunk_rows(self) -> int:
        elements = sum(math.prod(node.shape) for node in self.wiring.nodes.values())
        return min(4096, max(32, QUERY_ELEMENTS // elements))
