"""The feedback network, trained by backpropagation through time."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray

from deepity.backends.base import Array
from deepity.checkpoints.values import built_in
from deepity.errors import aliased_steps, one_of, whole_number
from deepity.graphs.sequences import INPUT, stream_shapes
from deepity.graphs.splitters import Item
from deepity.networks.network import Network
from deepity.rules.delays import Slot
from deepity.rules.recurrent import programs
from deepity.rules.recurrent.model import FeedbackModel
from deepity.runtime.inputs import Batch, Data, sample_count
from deepity.runtime.ranks import TrainingStep
from deepity.runtime.samples import Port
from deepity.runtime.sequences import marked_inputs, marked_like, marked_target, unmarked
from deepity.runtime.timesteps import Unroller
from deepity.training.fit import History, fit

LOSS_AT = ("last", "all")

State = dict[Any, Array]  # keyed by a node's name, or by (name, age) for its older values


@built_in
class FeedbackNet(Network[FeedbackModel]):
    """A network whose states are overwritten at each timestep, from layers or a `Graph`.

    >>> from deepity import Linear, Merger, Splitter
    >>> net = FeedbackNet(Merger("s", Linear(5, 10)), Linear(10, 5), Splitter("s"), Linear(5, 1))
    >>> net.run(np.ones((8, 10)), steps=3).shape
    (3, 8, 1)

    X is held at every step; `sequence`, of shape (steps, batch, ...), is fed a frame a step.
    `sequence=True` says that X is one. With neither `steps` nor a sequence, a call takes as many
    steps as the last training step did; before any, enough for the input to use every edge.
    """

    _model_type = FeedbackModel

    def _resume(self, **remembered: Any) -> None:
        self._unroller = Unroller(self._executor, self._reader.labels, **remembered)

    def _remembered(self) -> dict[str, Any]:
        return {"trained_steps": self._unroller.trained_steps}

    # Running

    def initial_state(self, batch: int = 1) -> State:
        """Zeros for everything that the network remembers between timesteps."""
        count, dtype = whole_number("batch", batch), self._executor.workspace.dtype
        nodes = self.wiring.nodes
        return {x.key: np.zeros((count, *nodes[x.node].shape), dtype) for x in self._model.memory}

    def step(self, state: Mapping[Any, Any], X: Any) -> tuple[State, Any]:
        """One timestep: the new state, and the output."""
        model, data = self._model, self._data_from(state, X)
        batch = data.take()
        results = self._unroller.query(
            model, (programs.last_slots, tuple(batch)), batch, 1, data.labels
        )
        final = {x: self._shaped(data, results[x.argument], x.node) for x in model.slots}
        outputs = {name: final[Slot(name)].copy() for name in model.wiring.outputs}
        return {slot.key: final[slot] for slot in model.memory}, _alone_or_all(outputs)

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
        model, batch = self._model, data.take()
        steps, recipe = (
            self._unroller.steps(model, batch, steps),
            (programs.records, tuple(batch), watched),
        )
        results = self._unroller.query(model, recipe, batch, steps, data.labels)
        frames = {name: self._shaped(data, results[f"record/{name}"], name) for name in watched}
        return _alone_or_all(frames) if nodes is None or isinstance(nodes, str) else frames

    def predict(self, X: Any = None, steps: int | None = None, *, sequence: Any = None) -> Any:
        """The output after the last timestep: probabilities, under cross-entropy."""
        return self._predict(marked_inputs(X, sequence), steps)

    def _outputs(self, batch: Batch, steps: int | None = None) -> dict[str, Array]:
        model = self._model
        steps = self._unroller.enough_steps(model, batch, steps)
        stride = model.stride(batch, steps)
        recipe = programs.last_outputs, tuple(batch), stride
        return self._unroller.query(model, recipe, batch, steps // stride.length)

    def _history(
        self, clamp: Mapping[str, Any], steps: int, disturbance: Mapping[str, Any], seed: int
    ) -> dict[str, NDArray[Any]]:
        batch, workspace = self._reader.data(clamp).take(), self._executor.workspace
        pushes = {name: x.reshape(sample_count(batch), -1) for name, x in disturbance.items()}
        batch |= {f"push/{name}": workspace.asarray(x) for name, x in pushes.items()}
        recipe = programs.records, tuple(batch), tuple(self.wiring.states)
        results, history = self._unroller.query(self._model, recipe, batch, steps), {}
        for name in self.wiring.states:
            later = workspace.to_numpy(results[f"record/{name}"])
            start = np.zeros((1, *later.shape[1:])) + pushes.get(name, 0.0)
            history[name] = np.concatenate([start, later])
        return history

    def _data_from(self, state: Mapping[Any, Any] | None, X: Any) -> Data:
        data = self._reader.data(X)
        if state is not None:
            keys = [slot.key for slot in self._model.memory]
            if not isinstance(state, Mapping) or set(state) != set(keys):
                found = list(state) if isinstance(state, Mapping) else type(state).__name__
                raise ValueError(
                    f"state must be a dict with the keys {keys}, as initial_state gives, "
                    f"not {found}."
                )
            for slot in self._model.memory:
                shape = self.wiring.nodes[slot.node].shape
                port = Port(slot.argument, f"state[{slot.key!r}]", slot.node, shape)
                data.add(port, state[slot.key])
        return data

    def _shaped(self, data: Data, result: Array, node: str) -> Array:
        leading = result.shape[: -1 - data.is_single]
        return data.returned(result).reshape(*leading, *self.wiring.nodes[node].shape)

    # Training

    def train_step(
        self,
        X: Any = None,
        Y: Any = None,
        steps: int | None = None,
        *,
        sequence: Any = None,
        loss_at: str = "last",
        truncate: int | None = None,
        inference_steps: int | None = None,
    ) -> float:
        """Run from zero states, update the weights once, and return the mean loss.

        `loss_at="all"` averages the loss over the steps from the input's arrival on, and then Y
        may have a target for each step. `truncate=k` cuts time into windows of k steps, counted
        back from the last. States cross from one to the next, and gradients do not.
        """
        if inference_steps is not None:
            steps = aliased_steps(steps, inference_steps)
        batch = self._labelled(marked_inputs(X, sequence), Y, loss_at).take()
        return self._update(batch, steps, None, loss_at=loss_at, truncate=truncate)

    def gradients(
        self,
        X: Any = None,
        Y: Any = None,
        steps: int | None = None,
        *,
        sequence: Any = None,
        loss_at: str = "last",
        truncate: int | None = None,
    ) -> dict[str, NDArray[Any]]:
        """What `train_step` would hand the optimiser, keyed like `state_dict`."""
        batch = self._labelled(marked_inputs(X, sequence), Y, loss_at).take()
        model, unroller = self._model, self._unroller
        with self._executor.lock:
            steps = unroller.enough_steps(model, batch, steps)
            loss, gradients = unroller.in_windows(model, batch, steps, loss_at, truncate)
        if math.isnan(loss):
            unroller.refuse(batch)
        return gradients

    def fit(
        self,
        X: Any = None,
        Y: Any = None,
        *args: Any,
        sequence: Any = None,
        loss_at: str = "last",
        truncate: int | None = None,
        **options: Any,
    ) -> History:
        """`Network.fit`, with the options of `train_step`.

        Validation inputs are sequences if the training ones are. They are scored at the last step.
        """
        inputs = marked_inputs(X, sequence)

        def read(x: Any, y: Any, to_learn: bool = False, whose: str = "") -> Data:
            return self._labelled(marked_like(inputs, x), y, loss_at, to_learn, whose)

        trainee = self._trainee(read, loss_at=loss_at, truncate=truncate)
        return fit(trainee, unmarked(inputs), Y, *args, **options)

    def _attempt(
        self, batch: Batch, steps: int | None, step: TrainingStep | None, **scoring: Any
    ) -> Array:
        return self._unroller.attempt(self._model, batch, steps, step, **scoring)

    def _update(
        self, batch: Batch, steps: int | None, step: TrainingStep | None, **scoring: Any
    ) -> float:
        with self._executor.lock:
            unroller, before = self._unroller, self._unroller.trained_steps
            loss = float(unroller.attempt(self._model, batch, steps, step, **scoring))
            if math.isnan(loss):
                unroller.trained_steps = before
                unroller.refuse(batch)
            self._executor.is_trained = True
        return loss

    def _labelled(
        self, X: Any, Y: Any, loss_at: str, to_learn: bool = True, whose: str = ""
    ) -> Data:
        """X, and Y with any target that changes from step to step read as frames."""
        one_of("loss_at", loss_at, LOSS_AT)
        if Y is None:
            raise ValueError("A feedback network learns from targets: give Y.")
        reader = self._reader
        data = reader.data(X, None, to_learn, whose)
        for port, y in reader.ports("Y", Y, whose):
            data.add(port, marked_target(port.what, y, port.shape, data, loss_at))
        return data

    # Indexing

    def __len__(self) -> int:
        return len(self._layers)

    def __bool__(self) -> bool:
        return True

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Item | Self:
        """A layer; or for a slice, a new network with a copy of those layers' weights."""
        layers = self._layers
        if not isinstance(index, slice):
            return layers[index]
        self._require_intact()
        places = range(len(layers))[index]
        options = dict(vars(self.options))
        if len(layers) - 1 not in places:  # what it ends in are features, and not class scores
            options["use_cross_entropy"] = False
        shapes = stream_shapes(layers, self.wiring.nodes[INPUT].shape)
        part = type(self)(
            layers[index],
            schedule=self.schedule.name,
            device=self.device,
            dtype=self.dtype,
            fuse=self.fuse,
            batch_size=self.batch_size,
            input_shape=shapes[places[0]] if places else None,
        ).configure(**options)
        ours: dict[str, str] = {}
        for layer, keys in part.wiring.layer_keys.items():
            place, dot, rest = layer.partition(".")
            own = self.wiring.layer_keys[f"{places[int(place)]}{dot}{rest}"]
            ours |= {key: own[name] for name, key in keys.items()}
        weights = self.state_dict()
        part.load_state_dict({key: weights[x] for key, x in ours.items()})
        held = {key for name in self.frozen for key in self.wiring.keys_of(self.wiring.edges[name])}
        frozen = tuple(
            name
            for name, edge in part.wiring.edges.items()
            if any(ours[key] in held for key in part.wiring.keys_of(edge))
        )
        part._intact = replace(part._intact, frozen=frozen)
        part._executor.is_trained = self._executor.is_trained
        part._resume(**self._remembered())
        if places[0] == 0 and INPUT in self._reader.columns:
            part._reader.columns = {INPUT: self._reader.columns[INPUT]}
        return part

    @property
    def _layers(self) -> tuple[Item, ...]:
        if not self.wiring.layers:
            raise TypeError("A network made from a Graph is not a list. See its .graph.")
        return self.wiring.layers


@built_in
class FeedbackChain(FeedbackNet):
    """A `FeedbackNet` on the chain schedule: the input reaches the output within one timestep."""

    _default_schedule = "chain"


@built_in
class FeedbackTree(FeedbackNet):
    """A `FeedbackNet` on the tree schedule: a signal passes one Splitter in each timestep."""


def _alone_or_all(values: dict[str, Array]) -> Any:
    return values if len(values) > 1 else next(iter(values.values()))
