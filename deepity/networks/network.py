"""What every kind of network can do."""

from __future__ import annotations

import copy
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, wraps
from typing import Any, ClassVar, Concatenate, Self

import numpy as np
from numpy.typing import NDArray

from deepity.analysis.response import Response, response
from deepity.analysis.summary import summary
from deepity.backends.base import Array, Backend
from deepity.checkpoints.files import FORMAT, FilePath, location, read, refusing
from deepity.checkpoints.networks import save, snapshot_in
from deepity.checkpoints.snapshots import Design, Progress, Snapshot
from deepity.checkpoints.weights import Unmatched, matched, read_weights, state_keys
from deepity.errors import one_of, whole_number
from deepity.graphs.declarations import wiring_of
from deepity.graphs.graph import Graph
from deepity.graphs.lesions import edges_meant, lesions_meant
from deepity.graphs.schedules import Schedule
from deepity.graphs.splitters import Item
from deepity.graphs.wiring import Wiring
from deepity.layers.base import Layer
from deepity.rules.model import Model
from deepity.rules.targets import refuse_double_links
from deepity.rules.terms import terms_of
from deepity.runtime.devices import backend_for
from deepity.runtime.executor import Executor
from deepity.runtime.inputs import Batch
from deepity.runtime.ranks import TrainingStep
from deepity.runtime.reader import Reader
from deepity.training.classes import Names, distinct_names
from deepity.training.fit import History, fit
from deepity.training.predicting import comes_in_batches, joined
from deepity.training.trainee import Trainee


def _as_method[**P](
    train: Callable[Concatenate[Trainee, P], History],
) -> Callable[Concatenate[Network[Any], P], History]:
    @wraps(train)
    def method(self: Network[Any], /, *args: P.args, **options: P.kwargs) -> History:
        return train(self._trainee(self._reader.data), *args, **options)

    return method


class Network[M: Model[Any]](ABC):
    """The base of `PCN` and `FeedbackNet`.

    Copies and checkpoints are made without a subclass's __init__, so any attribute that it sets
    needs a default on the class.
    """

    _model_type: type[M]
    _default_options: ClassVar[dict[str, Any]] = {}
    _default_schedule: ClassVar[str] = "tree"

    def __init__(
        self,
        *layers: Item | Graph | Sequence[Item] | Sequence[int],
        schedule: str | None = None,
        device: str | Backend = "cpu",
        dtype: Any = "float32",
        fuse: bool = True,
        batch_size: int = 32,
        input_shape: int | Sequence[int] | None = None,
        inputs: str | Sequence[str] | None = None,
        outputs: str | Sequence[str] | None = None,
        activation: Layer | None = None,
    ) -> None:
        implicit_states = self._model_type.has_implicit_states
        wiring = wiring_of(layers, input_shape, inputs, outputs, activation, implicit_states)
        self._build(wiring, schedule, device, dtype, fuse, batch_size)
        refuse_double_links(wiring, terms_of(wiring))

    def _build(
        self, wiring: Wiring, schedule: Any, device: Any, dtype: Any, fuse: bool, batch_size: int
    ) -> None:
        schedule = self._default_schedule if schedule is None else schedule
        options = self._model_type.options_type.named(self._default_options)
        self._intact = self._model_type.of(wiring, schedule, options)
        self._lesions: dict[int, tuple[M, M]] = {}  # by thread: a model, and its lesioned form
        self.batch_size = whole_number("batch_size", batch_size)
        self._executor = Executor(self._model, device, dtype, fuse)
        self._reader = Reader(wiring, self._executor)
        self._is_configured, self._classes = False, Names()
        self._resume()

    # What each kind of network supplies

    @abstractmethod
    def _resume(self, **remembered: Any) -> None:
        """Start the part that controls its steps, afresh or from what was `_remembered`."""

    @abstractmethod
    def _remembered(self) -> dict[str, Any]:
        """That part's state, under its names in a checkpoint."""

    @abstractmethod
    def _outputs(self, batch: Batch, steps: int | None = None) -> dict[str, Array]:
        """Each output, as "state/<node>"."""

    @abstractmethod
    def _attempt(self, batch: Batch, steps: int | None, step: TrainingStep | None) -> Array:
        """See `Trainee`, for `_update` and `_energy` too."""

    @abstractmethod
    def _update(self, batch: Batch, steps: int | None, step: TrainingStep | None) -> float: ...

    @abstractmethod
    def _energy(self, batch: Batch, steps: int | None) -> float: ...

    @abstractmethod
    def _history(
        self, clamp: Mapping[str, Any], steps: int, disturbance: Mapping[str, Any], seed: int
    ) -> dict[str, NDArray[Any]]:
        """Every state before each step and after the last, as (steps + 1, batch, ...).

        Each disturbance is added to its state's stored value, and to each new one.
        """

    # What it is

    wiring: Wiring = property(lambda self: self._model.wiring)  # type: ignore[assignment]
    schedule: Schedule = property(lambda self: self._model.schedule)  # type: ignore[assignment]
    options: Any = property(lambda self: self._intact.options)
    frozen: tuple[str, ...] = property(lambda self: self._intact.frozen)  # type: ignore[assignment]
    device: Any = property(lambda self: self._executor.device)
    dtype: Any = property(lambda self: self._executor.dtype)
    fuse: Any = property(lambda self: self._executor.fuse)

    @property
    def graph(self) -> Graph:
        """A copy of the network's graph."""
        return self.wiring.graph.copy()

    def summary(self, steps: int | None = None) -> str:
        """Tables of the states and edges, to print: shapes, latencies, parameter counts, and the
        edges that can get no gradient, at all or within `steps` steps of training."""
        steps = None if steps is None else whole_number("steps", steps, least=0)
        return summary(type(self).__name__, self._model, steps)

    def __str__(self) -> str:
        return self.summary()

    def __repr__(self) -> str:
        model = self._intact
        wiring, defaults = model.wiring, vars(model.options_type.named(self._default_options))
        parts = [*map(repr, wiring.layers)] or [
            f"<{len(wiring.states)} states, {len(wiring.edges)} edges>"
        ]
        parts[4:-2] = [f"<{len(parts) - 6} more>"] if len(parts) > 8 else parts[4:-2]
        built = ", ".join([*parts, f"schedule={model.schedule.name!r}", f"device={self.device!r}"])
        chosen = [f"{k}={x!r}" for k, x in vars(model.options).items() if x != defaults[k]]
        return f"{type(self).__name__}({built})" + f".configure({', '.join(chosen)})" * bool(chosen)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._model_type.options_type.__dataclass_fields__:
            setter = f"set_{name}"
            repair = f"Use {setter}()" if hasattr(self, setter) else f"Pass {name}= to configure"
            raise AttributeError(f"Assigning to {name} would not change the network. {repair}.")
        super().__setattr__(name, value)

    # Options

    def configure(self, **options: Any) -> Self:
        """Choose how the network learns, draw its weights, and return it."""
        with self._executor.lock:
            if self._executor.is_trained:
                raise RuntimeError(
                    "This network has been trained or loaded, and configure would erase its "
                    "weights. Use the set_ methods, or reinitialize() first."
                )
            before = self._intact
            unstated = self._default_options if self._is_configured else vars(before.options)
            self._intact = before.with_options(before.options_type.named(unstated | options))
            try:
                self.reinitialize(self.options.seed)
            except BaseException:
                self._intact = before
                raise
            self._is_configured = True
        return self

    def reinitialize(self, seed: int | None = None) -> Self:
        """Draw new weights and forget all training. Without a seed, the random stream goes on."""
        with self._executor.lock:
            if seed is not None:
                self._set(seed=seed)
            self._executor.initialize(self._model, seed)
            self._reader.columns, self._classes = {}, ()
            self._resume()
        return self

    @property
    def learning_rate(self) -> float:
        return float(self.options.learning_rate)

    def set_learning_rate(self, rate: float) -> None:
        self._set_rate("learning_rate", rate)

    def set_use_cross_entropy(self, use: bool = True) -> None:
        self._set(use_cross_entropy=use)

    def _set(self, **options: Any) -> None:
        with self._executor.lock:
            self._intact = self._intact.with_options(replace(self.options, **options))

    def _set_rate(self, name: str, rate: float | None) -> None:
        with self._executor.lock:
            self._intact = self._intact.with_rate(name, rate)

    # Weights

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Copies of the weights. For a list of layers, keys and layouts are PyTorch's."""
        return self._executor.read(self._model, state_keys(self.wiring.parameters))

    def load_state_dict(
        self, weights: Mapping[str, Any] | FilePath, strict: bool = True
    ) -> Unmatched:
        """Replace every weight, from a dict, a safetensors file or a file that `save` wrote.

        Nothing changes unless all fit. With `strict=False` it loads those whose keys and shapes
        match, and returns the `missing_keys` and the `unexpected_keys`.
        """
        given = self._weights_in(weights) if isinstance(weights, str | os.PathLike) else weights
        found, unmatched = matched(given, self.wiring.parameters, strict)
        arrays = self._executor.like_parameters(found)
        with self._executor.lock:
            workspace = self._executor.ready(self._model)
            for key, array in arrays.items():
                workspace.write(key, self.wiring.parameters[key].masked(array))
            self._executor.is_trained = True
        return unmatched

    def _weights_in(self, path: FilePath) -> Mapping[str, Any]:
        from safetensors import safe_open

        arrays = read_weights(path)
        with safe_open(location(path), "numpy") as file:
            if (file.metadata() or {}).get("format") != FORMAT:
                return arrays
        description, arrays = read(path)  # whose training state is under "<scope>/"
        ours = state_keys(self.wiring.parameters)
        return {x: arrays[x] for x in description["variables"] if x in ours or "/" not in x}

    def apply_gradients(self, gradients: Mapping[str, Any]) -> None:
        """Take one optimiser step on these gradients, keyed as `gradients` gives them.

        What `gradients` gave completes that step, as `train_step` would have. A plain dict moves
        only the weights that it names.
        """
        self._executor.apply(self._model, gradients)

    def freeze(self, *edges: Any) -> None:
        """Stop these edges' weights from learning or decaying; with none named, every edge's.

        Edges are named as for `lesion`.
        """
        self._set_frozen(edges, True)

    def unfreeze(self, *edges: Any) -> None:
        """Let these edges learn again; with none named, every edge."""
        self._set_frozen(edges, False)

    def _set_frozen(self, edges: Sequence[Any], frozen: bool) -> None:
        every = self.wiring.edges
        named = set(edges_meant(self.wiring, edges, whole_way=True) if edges else every)
        with self._executor.lock:
            chosen = named.union(self.frozen) if frozen else set(self.frozen) - named
            self._intact = replace(self._intact, frozen=tuple(x for x in every if x in chosen))

    # Training and queries

    fit = _as_method(fit)

    @property
    def classes(self) -> Names | None:
        """The name of each class, as the first source that it learned from has them."""
        return self._classes or None

    @classes.setter
    def classes(self, names: Iterable[str] | None) -> None:
        self._classes = () if names is None else distinct_names("classes", names)

    def _trainee(self, read: Callable[..., Any], **settings: Any) -> Trainee:
        self._executor.ready(self._model)
        return Trainee(
            self,
            self._executor,
            read,
            self._reader.chunk_size,
            lambda: self._model,
            self._outputs,
            partial(self._attempt, **settings),
            partial(self._update, **settings),
            self._snapshot,
            self._restore,
            settings,
            self._energy,
            self._reader.wiring_for,
        )

    def _predict(self, X: Any, steps: int | None, read: Callable[..., Any] | None = None) -> Any:
        reader, read = self._reader, read or self._reader.data
        how = self._outputs, steps, reader.outputs, reader.chunk_size
        if type(X) is np.ndarray or not comes_in_batches(X):
            return read(X).gathered(*how)
        return joined(lambda x: x.gathered(*how), read, X, self._classes, reader.chunk_size)

    # Information flow

    def response(
        self, node: str, X: Any = None, steps: int | None = None, size: float = 0.1, seed: int = 0
    ) -> Response:
        """Disturb `node`, and measure how much every state changes at each timestep.

        The network runs twice from its usual start, in float64, with only X held (by default,
        random rows). The second time, a fixed random vector of root mean square `size` is added
        to the node's stored value and to each new one. By default there are enough `steps` for
        it to arrive everywhere that it can.
        """
        twin = self._copy(dtype="float64")
        return response(self.schedule, twin._reader.data, twin._history, node, X, steps, size, seed)

    @contextmanager
    def lesion(self, *names: Any, units: Any = None) -> Iterator[Self]:
        """Silence nodes or edges, or just these `units` of them, within a `with` block.

        Name an edge by its name, by the two states that it joins ("a->b"), or by its Merger. What
        is lesioned carries zeros, except that a Merger's gate leaves the stream as it is. A
        silent edge does not learn. A lesion holds only in the thread that makes it.
        """
        thread, lesions = threading.get_ident(), self._lesions
        outer, intact = lesions.get(thread), self._intact
        earlier = outer[1].wiring.lesions if outer else ()
        named = lesions_meant(intact.wiring, names, units)
        lesions[thread] = intact, intact.lesioned([*earlier, *named])
        try:
            yield self
        finally:
            if outer:
                lesions[thread] = outer
            else:
                del lesions[thread]

    @property
    def _model(self) -> M:
        """The model as this thread sees it."""
        intact = self._intact
        if not self._lesions:
            return intact
        thread = threading.get_ident()
        if thread not in self._lesions:
            if threading.main_thread().ident in self._lesions:
                raise RuntimeError(
                    "The main thread has lesioned this network, and a lesion holds only in the "
                    "thread that makes it. Make the lesion in this thread too, or write "
                    "`with net.lesion():` here for the whole network."
                )
            return intact
        made_from, lesioned = self._lesions[thread]
        if made_from is not intact:  # a setter has been used within the block
            lesioned = replace(intact, wiring=lesioned.wiring, schedule=lesioned.schedule)
            self._lesions[thread] = intact, lesioned
        return lesioned

    # Copies

    def to(self, device: str | Backend) -> Self:
        """Move the network, with its training state, and return it."""
        executor = self._executor
        with executor.lock:
            variables = executor.read(self._model) if executor.has_weights else {}
            executor.use(executor.workspace_of(variables, device), device)
        return self

    def to_torch(self, steps: int | None = None) -> Any:
        """A differentiable `torch.nn.Module` that computes `predict(X, steps)`, with a copy of
        the weights under the same keys."""
        from deepity.runtime.torch_module import TorchModule

        return TorchModule(self._copy(), state_keys(self.wiring.parameters), steps)

    def with_schedule(self, schedule: str) -> Self:
        """The same network, with a copy of its weights and training state, on this schedule."""
        self._require_intact()
        return self._with_attributes(self._copy(schedule=schedule), {})

    def save(self, path: FilePath) -> None:
        """Write the network and its training state to one file, which `deepity.load` opens."""
        save(self._snapshot(), path)

    def __reduce__(self) -> tuple[Any, ...]:
        return _assembled, (self._snapshot(), self.device), self._added_attributes()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._with_attributes(self._copy(), memo)

    def _copy(self, **design: Any) -> Self:
        snapshot = self._snapshot(may_be_lesioned=True)
        twin: Self = _assembled(
            replace(snapshot, design=replace(snapshot.design, **design)), self.device
        )
        twin._intact = twin._intact.lesioned(self.wiring.lesions)
        return twin

    def _with_attributes(self, twin: Self, memo: dict[int, Any]) -> Self:
        vars(twin).update(copy.deepcopy(self._added_attributes(), memo | {id(self): twin}))
        return twin

    def _added_attributes(self) -> dict[str, Any]:
        """The public attributes that a subclass or a user has added."""
        return {name: x for name, x in vars(self).items() if name[0] != "_"}

    def _require_intact(self) -> None:
        if self.wiring.lesions:
            raise RuntimeError("This would lose the lesion. Do it outside the `with` block.")

    def _snapshot(self, may_be_lesioned: bool = False) -> Snapshot:
        if not may_be_lesioned:
            self._require_intact()
        executor, wiring = self._executor, self.wiring
        wiring.fingerprint()  # which refuses a layer that no longer fits its weights
        ends = wiring.inputs, wiring.outputs, wiring.layers
        design = Design(self.graph, *ends, self.schedule.name, self.dtype, self.batch_size)
        with executor.lock:
            progress = Progress(
                dict(vars(self.options)),
                executor.read(self._model),
                executor.rng.bit_generator.state,
                {
                    "frozen": self.frozen,
                    "columns": dict(self._reader.columns),
                    "classes": self._classes,
                    **self._remembered(),
                },
                self._is_configured,
                executor.is_trained,
            )
        return Snapshot(type(self), design, progress, bool(self.fuse))

    def _restore(self, progress: Progress) -> None:
        """Nothing changes unless all of it fits this network."""
        executor, attributes = self._executor, dict(progress.attributes)
        options = self._model.options_type.named(dict(progress.options))
        frozen = tuple(one_of("edge", x, self.wiring.edges) for x in attributes.pop("frozen", ()))
        model, variables = (
            replace(self._intact, options=options, frozen=frozen),
            dict(progress.variables),
        )
        columns, rng = attributes.pop("columns", {}), np.random.default_rng()
        classes = attributes.pop("classes", ())
        rng.bit_generator.state = progress.random_state
        for key, parameter in self.wiring.parameters.items():
            if progress.variables[key].shape != parameter.shape:
                raise ValueError(f"its {key!r} does not have the shape that its layer takes.")
            variables[key] = parameter.masked(variables[key])
        workspace = executor.workspace_of(variables, self.device)
        with executor.lock:
            self._resume(**attributes)
            executor.use(workspace, self.device)
            executor.rng, executor.has_weights, executor.is_trained = rng, True, progress.is_trained
            self._intact, self._reader.columns = model, columns
            self._is_configured, self._classes = progress.is_configured, classes


def load(
    path: FilePath,
    device: str | Backend = "cpu",
    custom: Mapping[str, Any] | Iterable[Any] = (),
    fuse: bool | None = None,
) -> Any:
    """The network in this file, with its training state, on `device`.

    A file holds no code. `custom` supplies the classes and functions of your own that the network
    uses, as a list or by name. `fuse` is as it was saved, unless it is given.
    """
    description, arrays = read(path)
    fuse = bool(description.get("fuse")) if fuse is None else fuse
    backend_for(device, fuse)  # a bad device is no fault of the file's
    with refusing(path):
        return _assembled(replace(snapshot_in(description, arrays, custom), fuse=fuse), device)


def _assembled(snapshot: Snapshot, device: str | Backend) -> Any:
    net, design = snapshot.kind.__new__(snapshot.kind), snapshot.design
    wiring = Wiring(design.graph, design.inputs, design.outputs, design.layers)
    net._build(wiring, design.schedule, device, design.dtype, snapshot.fuse, design.batch_size)
    net._restore(snapshot.progress)
    return net
