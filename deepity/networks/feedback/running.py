"""Running a feedback network in time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepity.backends.base import Array
from deepity.errors import one_of, whole_number
from deepity.networks.feedback.arguments import (
    marked_inputs,
    steps_of,
)
from deepity.networks.inputs import Batch, Data, Given, require_finite, row_count
from deepity.networks.network import Network
from deepity.program.program import Program
from deepity.rules.options import Options
from deepity.rules.recurrence import Recurrence, Slot, influences

State = dict[Any, Array]  # keyed by a node's name, or by (name, age) for its older values


class RunningNetwork(Network[Options]):
    """The half of `FeedbackNet` that runs it and changes nothing."""

    _options_type = Options
    _saved = Network._saved | {"trained_steps": "_trained_steps"}
    _trained_steps = 0
    _last_rule: tuple[tuple[Any, ...], Recurrence] | None = None

    def initial_state(self, batch: int = 1) -> State:
        """Zeros for everything that the network remembers between timesteps."""
        rows, nodes = whole_number("batch", batch), self.wiring.nodes
        return {
            slot.key: np.zeros((rows, *nodes[slot.node].shape), self._workspace.dtype)
            for slot in self._rule.memory
        }

    def step(self, state: Mapping[Any, Any], X: Any) -> tuple[State, Any]:
        """One timestep: the new state, and the output."""
        data = self._data_from(state, X)
        results = self._advance(_finite(data), 1)
        final = {x: self._shaped(data, results[x.argument], x.node) for x in self._rule.slots}
        outputs = {name: final[Slot(name)].copy() for name in self.wiring.outputs}
        return {slot.key: final[slot] for slot in self._rule.memory}, _alone_or_all(outputs)

    def run(
        self,
        X: Any = None,
        steps: int | None = None,
        *,
        sequence: Any = None,
        state: Mapping[Any, Any] | None = None,
        nodes: str | Sequence[str] | None = None,
    ) -> Any:
        """The output after each timestep, as (steps, batch, ...), starting from `state`.

        `nodes` picks other states to return: one name, or a list of them for a dict.
        """
        names = [nodes] if isinstance(nodes, str) else nodes or self.wiring.outputs
        watched = tuple(one_of("state", name, self.wiring.states) for name in names)
        data = self._data_from(state, marked_inputs(X, sequence))
        batch = _finite(data)
        results = self._advance(batch, self._steps(batch, steps), watched)
        frames = {name: self._shaped(data, results[f"record/{name}"], name) for name in watched}
        return _alone_or_all(frames) if nodes is None or isinstance(nodes, str) else frames

    def predict(self, X: Any = None, steps: int | None = None, *, sequence: Any = None) -> Any:
        """The output after the last timestep: probabilities, under cross-entropy."""

        def outputs(batch: Batch) -> dict[str, Array]:
            require_finite(batch, self._labels)
            count = self._enough_steps(batch, steps)
            stride = self._rule.stride(batch, count)

            def build() -> Program:
                final, _ = self._rule.run(batch, stride=stride)
                return Program({name: final[Slot(name)] for name in self.wiring.outputs})

            return self._call(("predict", stride, *batch), build, batch, count // stride.length)

        return self._outputs(marked_inputs(X, sequence), outputs)

    def _advance(self, batch: Batch, steps: int, watched: tuple[str, ...] = ()) -> dict[str, Array]:
        """The `watched` states after each step; or with none, every slot after the last."""

        def build() -> Program:
            final, records = self._rule.run(batch, watched)
            if watched:
                return Program({f"record/{name}": x for name, x in records.items()})
            return Program({slot.argument: x for slot, x in final.items()})

        return self._call(("run", watched, *batch), build, batch, steps)

    def _history(
        self, clamp: Mapping[str, Any], steps: int, disturbance: Mapping[str, Any], seed: int = 0
    ) -> dict[str, NDArray[Any]]:
        batch = self._data(clamp).whole()
        rows = row_count(batch)
        pushes = {name: x.reshape(rows, -1) for name, x in disturbance.items()}
        batch |= {f"push/{name}": self._workspace.asarray(x) for name, x in pushes.items()}
        results = self._advance(batch, steps, tuple(self.wiring.states))
        history = {}
        for name in self.wiring.states:
            later = self._workspace.to_numpy(results[f"record/{name}"])
            start = np.zeros((1, *later.shape[1:])) + pushes.get(name, 0.0)
            history[name] = np.concatenate([start, later])
        return history

    def _influences(self) -> Iterable[tuple[str, str, int | None]]:
        return influences(self.wiring)

    @property
    def _rule(self) -> Recurrence:
        parts = self.wiring, self.schedule, self.options.use_cross_entropy
        if self._last_rule is None or self._last_rule[0] != parts:
            self._last_rule = parts, Recurrence(*parts)
        return self._last_rule[1]

    def _steps_to_learn(self) -> Mapping[str, float]:
        return self._rule.steps_to_use

    def _steps(self, batch: Batch, steps: int | None) -> int:
        count = steps_of(batch, steps, self._labels)
        if count is not None:
            return count
        if self._trained_steps:
            return max(self._trained_steps, *map(self.schedule.steps_to_reach, self.wiring.outputs))
        return int(max((n for n in self._rule.steps_to_use.values() if n < math.inf), default=1))

    def _enough_steps(self, batch: Batch, steps: int | None) -> int:
        count = self._steps(batch, steps)
        output = max(self.wiring.outputs, key=self.schedule.steps_to_reach)
        needed = self.schedule.steps_to_reach(output)
        if count < needed:
            raise ValueError(
                f"The input needs {needed} steps to reach {output!r} on the {self.schedule.name} "
                f"schedule, but this call takes {count}. Give it at least {needed}."
            )
        return count

    def _data_from(self, state: Mapping[Any, Any] | None, X: Any) -> Data:
        given = {}
        if state is not None:
            keys = [slot.key for slot in self._rule.memory]
            if not isinstance(state, Mapping) or set(state) != set(keys):
                found = list(state) if isinstance(state, Mapping) else type(state).__name__
                raise ValueError(
                    f"state must be a dict with the keys {keys}, as initial_state gives, "
                    f"not {found}."
                )
            for slot in self._rule.memory:
                shape = self.wiring.nodes[slot.node].shape
                given[slot.argument] = Given(f"state[{slot.key!r}]", state[slot.key], shape)
        return self._data(X, also=given)

    def _shaped(self, data: Data, result: Array, node: str) -> Array:
        leading = result.shape[: -1 - data.is_single]
        return data.result(result).reshape(*leading, *self.wiring.nodes[node].shape)

    def _call(
        self,
        key: tuple[Any, ...],
        build: Callable[[], Program],
        batch: Batch,
        steps: int,
        scalars: Mapping[str, float] = {},
    ) -> dict[str, Array]:
        arguments = {**batch, **scalars, "batch": row_count(batch), "steps": steps}
        return self._run(key, build, arguments)


def _finite(data: Data) -> Batch:
    batch = data.whole()
    require_finite(batch, data.labels)
    return batch


def _alone_or_all(values: dict[str, Array]) -> Any:
    return values if len(values) > 1 else next(iter(values.values()))
