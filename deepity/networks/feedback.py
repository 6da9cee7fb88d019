"""The feedback network, trained by backpropagation through time."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from deepity.analysis.dynamics import FixedPoints, Timestep, fixed_points
from deepity.analysis.recording import dataset
from deepity.analysis.sensitivities import input_gradients
from deepity.backends.base import Array
from deepity.checkpoints.values import built_in
from deepity.errors import aliased_steps, whole_number
from deepity.graphs.lesions import watched_sites
from deepity.graphs.sequences import INPUT, stream_shapes
from deepity.graphs.splitters import Item
from deepity.networks.network import Network
from deepity.rules.delays import Slot
from deepity.rules.recurrent import programs
from deepity.rules.recurrent.model import FeedbackModel
from deepity.runtime.conditions import CallReader, Conditions, TrainingConditions
from deepity.runtime.gradients import Gradients
from deepity.runtime.inputs import Batch, Data, alone_or_all, sample_count
from deepity.runtime.ranks import TrainingStep
from deepity.runtime.sequences import fed_inputs, marked_inputs, marked_like, unmarked
from deepity.runtime.timesteps import Unroller
from deepity.training.fit import History, fit

if TYPE_CHECKING:
    import xarray as xr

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

    Calls that run it also take `state=` to start from, `interventions=`, and `closed_loop=`, with
    which the output becomes the next input once the given frames end.
    """

    _model_type = FeedbackModel

    def _resume(self, **remembered: Any) -> None:
        self._unroller = Unroller(self._executor, self._reader.labels, **remembered)

    def _remembered(self) -> dict[str, Any]:
        return {"trained_steps": self._unroller.trained_steps}

    @property
    def _calls(self) -> CallReader:
        return CallReader(self._model, self._reader, self._unroller)

    # Running

    def initial_state(self, batch: int = 1) -> State:
        """Where everything that the network remembers starts: at zero, or where it has learned."""
        model, count, wiring = self._model, whole_number("batch", batch), self.wiring
        if model.options.init == "forward":
            raise ValueError("With init='forward' the start depends on X: give None as the state.")
        keys = {
            x: f"{x.node}.initial" for x in model.memory if f"{x.node}.initial" in wiring.parameters
        }
        learned, dtype = self._executor.read(model, keys), self._executor.workspace.dtype
        return {
            x.key: np.full((count, *wiring.shapes[x.node]), learned.get(x, 0), dtype)
            for x in model.memory
        }

    def step(
        self, state: Mapping[Any, Any] | None, X: Any, *, interventions: Any = ()
    ) -> tuple[State, Any]:
        """One timestep: the new state, and the output. A `state` of None is the usual start."""
        data = self._calls.query(X, 1, state=state, interventions=interventions)
        results = self._records(data, 1, (), ends=True)
        outputs = {x: data.shaped(results[Slot(x).argument], x).copy() for x in self.wiring.outputs}
        return self._state_in(data, results), alone_or_all(outputs)

    def run(
        self,
        X: Any = None,
        steps: int | None = None,
        *,
        sequence: Any = None,
        nodes: str | Sequence[str] | None = None,
        return_state: bool = False,
        **conditions: Unpack[Conditions],
    ) -> Any:
        """The output after each timestep, as (steps, batch, ...); with `return_state`, and then
        the last state.

        `nodes` picks other nodes or edges to return: one name, or for a dict, a list or "all".
        """
        watched = watched_sites(self.wiring, nodes or self.wiring.outputs)
        is_alone = nodes is None or (isinstance(nodes, str) and nodes in watched)
        data = self._calls.query(marked_inputs(X, sequence), steps, **conditions)
        results = self._records(data, steps, tuple(watched.values()), bool(return_state))
        frames = {key: data.shaped(results[f"record/{x}"], x) for key, x in watched.items()}
        recorded = alone_or_all(frames) if is_alone else frames
        return (recorded, self._state_in(data, results)) if return_state else recorded

    def record(
        self,
        X: Any = None,
        steps: int | None = None,
        *,
        sequence: Any = None,
        nodes: str | Sequence[str] = "all",
        **conditions: Unpack[Conditions],
    ) -> xr.Dataset:
        """What `run` gives, as an `xarray.Dataset` with named axes. It needs the extra `xarray`."""
        watched = watched_sites(self.wiring, nodes)
        frames = self.run(X, steps, sequence=sequence, nodes=list(watched), **conditions)
        return dataset(self.wiring, watched, frames)

    def predict(
        self,
        X: Any = None,
        steps: int | None = None,
        *,
        sequence: Any = None,
        **conditions: Unpack[Conditions],
    ) -> Any:
        """The output after the last timestep, with no noise: probabilities, under cross-entropy."""
        read = partial(self._calls.query, steps=steps, **conditions) if conditions else None
        return self._predict(marked_inputs(X, sequence), steps, read)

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
        results = self._unroller.records(
            self._model, batch, steps, tuple(self.wiring.states), False
        )
        history = {}
        for name in self.wiring.states:
            later = workspace.to_numpy(results[f"record/{name}"])
            start = np.zeros((1, *later.shape[1:])) + pushes.get(name, 0.0)
            history[name] = np.concatenate([start, later])
        return history

    def _records(self, data: Data, steps: int | None, watched: tuple[str, ...], ends: bool) -> Any:
        model, unroller, batch = self._model, self._unroller, data.take()
        steps, batch = unroller.steps(model, batch, steps), unroller.with_noise(model, batch)
        return unroller.records(model, batch, steps, watched, ends, data.labels)

    def _state_in(self, data: Data, results: Mapping[str, Array]) -> State:
        return {x.key: data.shaped(results[x.argument], x.node) for x in self._model.memory}

    # Sensitivities

    def input_gradients(
        self,
        X: Any = None,
        steps: int | None = None,
        *,
        of: Any = None,
        units: Any = None,
        sequence: Any = None,
        state: Mapping[Any, Any] | None = None,
        interventions: Any = (),
    ) -> Any:
        """For each sample, the gradient in X, or in each frame, of a sum after the last step.

        The sum is over the `units` `of` a node or an edge, by default the output. `of` may be a
        traced function of the output, or (name, function). `units` indexes one sample, or is an
        array of the whole batch's shape that weighs each sample's units.
        """
        calls = self._calls
        data = calls.query(
            marked_inputs(X, sequence), steps, state=state, interventions=interventions
        )
        gradients = input_gradients(calls, data, of, units, steps)
        return alone_or_all({name: data.shaped(x, name) for name, x in gradients.items()})

    def jacobian(self, state: Any, X: Any) -> NDArray[Any]:
        """The derivatives of the next state in this one, as (batch, units after, units before).

        The units are those of `initial_state`'s arrays, flattened and joined in its order.
        """
        timestep = Timestep(self._calls, state, X)
        jacobians = timestep.jacobian(np.arange(len(timestep.start)), timestep.start)
        return jacobians[0] if timestep.is_single else jacobians

    def fixed_points(
        self, X: Any, starts: Any, *, tol: float = 1e-8, iterations: int = 200
    ) -> FixedPoints:
        """The states, stable or not, in which no unit moves by more than `tol` with X held.

        A search in float64 begins at each row of the state `starts`.
        """
        timestep = Timestep(self._copy(dtype="float64")._calls, starts, X, "starts")
        return fixed_points(timestep, tol, iterations)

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
        return_state: bool = False,
        **conditions: Unpack[TrainingConditions],
    ) -> Any:
        """Run, update the weights once, and return the mean loss; with `return_state`, and then
        the last state.

        `loss_at="all"` averages the loss over the steps from the input's arrival on, and then Y
        may have a target for each step. `truncate=k` cuts time into windows of k steps, counted
        back from the last. States cross from one to the next, and gradients do not. `mask` is
        true for the steps, samples or elements whose targets are used, and `sample_weight` weighs
        each sample. Where nodes have priors, Y may be left out.
        """
        if inference_steps is not None:
            steps = aliased_steps(steps, inference_steps)
        data = self._calls.training(marked_inputs(X, sequence), Y, steps, loss_at, **conditions)
        scoring = loss_at, truncate, bool(return_state)
        results = self._unroller.update(self._model, data.take(), steps, None, *scoring)
        loss = float(results["energy"])
        return (loss, self._state_in(data, results)) if return_state else loss

    def gradients(
        self,
        X: Any = None,
        Y: Any = None,
        steps: int | None = None,
        *,
        sequence: Any = None,
        loss_at: str = "last",
        truncate: int | None = None,
        **conditions: Unpack[TrainingConditions],
    ) -> dict[str, NDArray[Any]]:
        """What `train_step` would hand the optimiser, keyed like `state_dict`."""
        data = self._calls.training(marked_inputs(X, sequence), Y, steps, loss_at, **conditions)
        model, unroller, batch = self._model, self._unroller, data.take()
        with self._executor.lock:
            steps = unroller.enough_steps(model, batch, steps)
            results, gradients = unroller.in_windows(model, batch, steps, loss_at, truncate)
        if math.isnan(results["energy"]):
            unroller.refuse(self._model, batch)
        gradients.steps = steps
        return gradients

    def apply_gradients(self, gradients: Mapping[str, Any]) -> None:
        with self._executor.lock:
            super().apply_gradients(gradients)
            if isinstance(gradients, Gradients) and gradients.steps:
                self._unroller.trained_steps = gradients.steps

    def fit(
        self,
        X: Any = None,
        Y: Any = None,
        epochs: int = 1,
        steps: int | None = None,
        *args: Any,
        sequence: Any = None,
        loss_at: str = "last",
        truncate: int | None = None,
        **options: Any,
    ) -> History:
        """`Network.fit`, with the options of `train_step`.

        Validation inputs are sequences if the training ones are. They are scored at the steps that
        the loss is, and no mask, weight, state or intervention applies to them.
        """
        inputs = marked_inputs(X, sequence)
        conditions = {
            x: options.pop(x) for x in (*Conditions.__annotations__, "mask") if x in options
        }

        def read(x: Any, y: Any, to_learn: bool = False, whose: str = "") -> Data:
            own = {k: v for k, v in conditions.items() if not whose or k == "closed_loop"}
            calls = self._calls
            data = calls.training(marked_like(inputs, x), y, steps, loss_at, to_learn, whose, **own)
            calls.require_scored(data)
            return data

        trainee = self._trainee(read, loss_at=loss_at, truncate=truncate)
        trainee = trainee._replace(sequences=fed_inputs(inputs, self.wiring.inputs))
        if loss_at == "all":
            trainee = trainee._replace(outputs=lambda *x: self._unroller.arrived(self._model, *x))
        return fit(trainee, unmarked(inputs), Y, epochs, steps, *args, **options)

    def _attempt(
        self, batch: Batch, steps: int | None, step: TrainingStep | None, **scoring: Any
    ) -> Array:
        return self._unroller.attempt(self._model, batch, steps, step, **scoring)["energy"]

    def _update(
        self, batch: Batch, steps: int | None, step: TrainingStep | None, **scoring: Any
    ) -> float:
        return float(self._unroller.update(self._model, batch, steps, step, **scoring)["energy"])

    def _energy(self, batch: Batch, steps: int | None) -> float:
        return self._unroller.penalty(self._model, batch, steps)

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
