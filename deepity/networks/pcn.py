"""The predictive coding network."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from deepity.analysis.diagnosis import Diagnosis, diagnosis, measurements
from deepity.analysis.recording import dataset
from deepity.analysis.sensitivities import read_score
from deepity.backends.base import Array
from deepity.checkpoints.files import FilePath
from deepity.checkpoints.values import built_in
from deepity.checkpoints.weights import Unmatched
from deepity.compiler.trace.batch import HASH_RANGE
from deepity.errors import aliased_steps, one_of, real_number, refuse, whole_number
from deepity.graphs.lesions import watched_sites
from deepity.networks.network import Network
from deepity.rules.energies import CrossEntropy
from deepity.rules.experiments import Changes
from deepity.rules.pc import programs
from deepity.rules.pc.model import PCModel, Query
from deepity.rules.pc.options import SETTLING_OPTIONS, PCOptions, varies
from deepity.rules.pc.rule import Rule
from deepity.rules.terms import TermKey
from deepity.runtime.clamps import Clamping, ClampReader, TrainingClamping
from deepity.runtime.executor import Recipe
from deepity.runtime.inputs import Batch, Data, alone_or_all, by_node, sample_count
from deepity.runtime.interventions import add_to_settling
from deepity.runtime.ranks import TrainingStep
from deepity.runtime.rate import Call, RateController, RateState
from deepity.runtime.sequences import fed_inputs, marked_inputs, marked_like, unmarked
from deepity.runtime.settled import Settled, settled_from
from deepity.runtime.temporal import each_frame, learn_frames, mean_gradients
from deepity.training.batches import gives_batches
from deepity.training.fit import History, fit

if TYPE_CHECKING:
    import xarray as xr

STEP_CAP = 1000  # for a query that runs until it has settled


@built_in
class PCN(Network[PCModel]):
    """A predictive coding network, from layers, a `Graph`, or a list of widths.

    >>> from deepity import Linear, TanH
    >>> net = PCN(Linear(2, 8), TanH(), Linear(8, 1)).configure(seed=0)
    >>> net.predict([[1, -1], [1, 1]]).shape
    (2, 1)
    """

    _model_type = PCModel

    # Options

    def configure(self, **options: Any) -> Self:
        """Choose how the network learns, draw its weights, and return it.

        The options are the fields of `deepity.rules.pc.options.PCOptions`.
        """
        if options.get("rule") == "backprop":  # the control drops a preset's way of settling
            preset = self._default_options.keys() & SETTLING_OPTIONS
            options = {name: getattr(PCOptions, name) for name in preset} | options
        return super().configure(**options)

    def set_use_ipc(self, use: bool = True) -> None:
        """Incremental PC: the weights take a step whenever the states do."""
        self._set(use_ipc=use)

    def set_use_epc(self, use: bool = True) -> None:
        """Error-based PC: the errors settle, and the states follow from them."""
        self._set(use_epc=use)

    def set_use_momentum(self, use: bool = True, beta: float | None = None) -> None:
        """Momentum in settling. `beta` replaces `momentum_beta`."""
        beta = self.options.momentum_beta if beta is None else beta
        self._set(use_momentum=use, momentum_beta=beta)

    def set_nudge(self, nudge: float) -> None:
        """How far each target is from the forward output, as a share of the way."""
        self._set(nudge=nudge)

    def set_use_mu_pc_scaling(self, use: bool = True) -> None:
        """Only before `configure`."""
        self._set_before_configuring("use_mu_pc_scaling", use)

    def set_use_residual_connections(self, use: bool = True) -> None:
        """Only before `configure`."""
        self._set_before_configuring("use_residual_connections", use)

    @property
    def inference_rate(self) -> Any:
        """The settling rate in use, whether chosen or automatic."""
        return self._rate.rate(self._model)

    def set_inference_rate(self, rate: Any) -> None:
        """A number, a dict by node, a function of (node, step), or None for the automatic rate."""
        with self._executor.lock:
            model = self._intact
            if varies(rate) or model.rates_vary or "inference_rate" not in model.rule.takes:
                self._set(inference_rate=rate)
            else:
                self._set_rate("inference_rate", rate)
            self._rate.state = self._rate.state._replace(batches_to_measurement=0)

    @property
    def feedback_rate(self) -> float:
        return self._model.options.feedback_rate

    def set_feedback_rate(self, rate: float) -> None:
        """The learning rate of the direct feedback matrices."""
        if self.options.feedback != "direct":
            raise ValueError("feedback_rate needs feedback='direct'.")
        self._set_rate("feedback_rate", rate)

    @property
    def feedback_matrices(self) -> dict[Any, NDArray[Any]]:
        """Copies. Random feedback's are keyed like the weights that they stand in for. Direct
        feedback's are keyed by hidden node, or by (node, output) if there are several outputs."""
        names: dict[Any, str] = dict(self._model.carrier_names)
        if direct := self._model.direct:
            several = len(self.wiring.outputs) > 1
            names |= {pair if several else pair[0]: x for pair, x in direct.names.items()}
        return self._executor.read(self._model, names)

    @property
    def precisions(self) -> dict[TermKey, NDArray[Any]]:
        """Each unit's learned precision, keyed as `Settled.errors` is."""
        names = {term.key: name for term, name in self._model.precision_names.items()}
        return {key: np.exp(x) for key, x in self._executor.read(self._model, names).items()}

    def _set_before_configuring(self, name: str, use: Any) -> None:
        if not self._executor.has_weights:
            self._set(**{name: use})
        elif use != getattr(self.options, name):
            raise RuntimeError(
                f"{name} cannot change once the network is configured: it changes what the "
                f"weights mean. Pass {name}={use} to configure on a new network."
            )

    def _set(self, **options: Any) -> None:
        with self._executor.lock:
            before = self.options
            super()._set(**options)
            if self.options != before:
                self._resume()

    def load_state_dict(
        self, weights: Mapping[str, Any] | FilePath, strict: bool = True
    ) -> Unmatched:
        with self._executor.lock:
            unmatched = super().load_state_dict(weights, strict)
            self._resume()
        return unmatched

    def _resume(self, **remembered: Any) -> None:
        self._rate = RateController(self._executor, RateState(**remembered))

    def _remembered(self) -> dict[str, Any]:
        return self._rate.state._asdict()

    # Training

    def train_step(
        self,
        X: Any = None,
        Y: Any = None,
        steps: int | None = None,
        *,
        sequence: Any = None,
        tol: float | None = None,
        return_state: bool = False,
        inference_steps: int | None = None,
        **clamping: Unpack[TrainingClamping],
    ) -> Any:
        """Settle, update the weights, and return the settled energy averaged over the batch.

        Without `steps`: 10 or four per hidden layer, whichever is more; one with direct feedback.
        `start`, `mask` and `tol` are as in `settle`. A mask that names no node is Y's, or else X's.
        `sample_weight` multiplies each sample's energy and gradients in those means.

        `sequence`, of shape (frames, batch, ...), is for temporal PC. Each frame is settled and
        learned in turn, while the feedback edges read the states that the one before settled to:
        at first zeros, or `state`. Y is held, or has a target for each frame. The energy is the
        mean over the frames; with `return_state`, the last state follows it.
        """
        if inference_steps is not None:
            steps = aliased_steps(steps, inference_steps)
        if sequence is None and not clamping:
            data = self._reader.data(X, Y, True)
        else:
            data = self._training_data(X, Y, steps, sequence, tol, clamping)
        if not return_state:
            return float(self._learned(data.take(to_run=True), steps, None, tol)["energy"])
        refuse(["return_state="] * (not data.lengths), "needs sequence=. See settle(learn=True).")
        results = self._learned(data.take(), steps, None, tol)
        return float(results["energy"]), self._states_in(data, results, self._model.carried)

    def gradients(
        self,
        X: Any = None,
        Y: Any = None,
        steps: int | None = None,
        rule: str | Rule | None = None,
        *,
        sequence: Any = None,
        tol: float | None = None,
        **clamping: Unpack[TrainingClamping],
    ) -> dict[str, NDArray[Any]]:
        """What `train_step` would hand the optimiser, keyed like `state_dict`.

        `rule` may be another than the network's own, such as "backprop". For a `sequence` it is
        the mean over the frames, with no update between them.
        """
        if sequence is None and not clamping:
            data = self._reader.data(X, Y, True)
        else:
            data = self._training_data(X, Y, steps, sequence, tol, clamping)
        batch, model = data.take(), self._model
        trained = model if rule is None else model.under(rule)
        refuse(
            trained.mid_batch_options,
            "updates the weights in mid-batch, so has no one gradient to give. Use train_step, "
            "diagnose, or rule='backprop'.",
        )
        query = Query.of(tuple(batch), tol is not None)
        steps = trained.training_steps(steps) if tol is None else self._most_steps(steps, tol)
        # Gradients by the network's own rule are part of training, and keep its rate up to date.
        run, other = self._rate.train, None
        if trained is not model:
            run, other = self._rate.query, trained.options.rule
            batch = self._rate.with_fixed_noise(model, batch)
        recipe, labels = (programs.gradients, query, other), self._reader.labels.copy
        call = Call(model, recipe, query, batch, steps, labels, tol, None, True)
        if query.carried:
            return mean_gradients(self._executor, call, run)
        return self._executor.gradients_in(run(call))

    def fit(
        self,
        X: Any = None,
        Y: Any = None,
        epochs: int = 1,
        steps: int | None = None,
        *args: Any,
        sequence: Any = None,
        tol: float | None = None,
        **options: Any,
    ) -> History:
        """`Network.fit`, with the options of `train_step`.

        Validation inputs are sequences if the training ones are. No mask, start, state or
        intervention applies to them.
        """
        inputs = marked_inputs(X, sequence)
        X, settled = unmarked(inputs), self._timed_steps(steps, tol)
        clamping = {x: options.pop(x) for x in Clamping.__annotations__ if x in options}
        is_streamed = Y is None and gives_batches(
            lambda x, _: self._reader.data(marked_like(inputs, x)), X
        )

        def read(x: Any, y: Any = None, to_learn: bool = False, whose: str = "") -> Data:
            clamps, own = ClampReader(self._model, self._reader, is_streamed), not whose
            x = marked_like(inputs, x)
            return clamps.data(x, y, settled, to_learn, whose, **clamping if own else {})

        trainee = self._trainee(read, tol=tol)._replace(
            energy=partial(self._energy, tol=tol), sequences=fed_inputs(inputs, self.wiring.inputs)
        )
        if trainee.sequences:  # whose `steps` would be the number of frames
            trainee = trainee._replace(
                outputs=lambda batch, _: self._tracked(self._prediction(batch, None))
            )
        return fit(trainee, X, Y, epochs, steps, *args, **options)

    def _training_data(
        self, X: Any, Y: Any, steps: int | None, sequence: Any, tol: float | None, clamping: Any
    ) -> Data:
        clamps, steps = ClampReader(self._model, self._reader), self._timed_steps(steps, tol)
        return clamps.data(marked_inputs(X, sequence), Y, steps, True, **clamping)

    def _timed_steps(self, steps: int | None, tol: float | None) -> int | None:
        """Those that an intervention's `at` can count."""
        return self._model.settling.training_steps(steps) if tol is None else None

    def _most_steps(self, steps: int | None, tol: float) -> int:
        self._stops_early(steps, real_number("tol", tol))  # which refuses noise
        return _query_steps(steps)

    def diagnose(self, X: Any, Y: Any = None, steps: int | None = None) -> Diagnosis:
        """Each layer's energy, gradient size, dead units, distance from equilibrium, angle to
        the backprop gradient and movement, as `train_step` would find them. It changes nothing."""
        batch, model = self._reader.data(X, Y, True).take(), self._model
        query, steps = Query.of(tuple(batch), False), model.settling.training_steps(steps)
        results = self._noiseless((measurements, query), query, batch, steps)
        gradients = self._executor.gradients_in(results)
        try:
            control = self.gradients(X, Y, rule="backprop")
        except ValueError:  # backpropagation does not apply to this graph, or to these clamps
            control = {key: np.zeros(x.shape) for key, x in gradients.items()}
        lengths = self._executor.lengths_in(batch)
        on_host = {name: self._executor.workspace.to_numpy(x) for name, x in results.items()}
        return diagnosis(
            model.shortened(lengths) if lengths else model, on_host, gradients, control
        )

    def _update(
        self, batch: Batch, steps: int | None, step: TrainingStep | None, tol: float | None = None
    ) -> float:
        return float(self._learned(batch, steps, step, tol)["energy"])

    def _attempt(
        self, batch: Batch, steps: int | None, step: TrainingStep | None, tol: float | None = None
    ) -> Array:
        return self._learned(batch, steps, step, tol, waits=False)["energy"]

    def _learned(
        self,
        batch: Batch,
        steps: int | None,
        step: TrainingStep | None,
        tol: float | None,
        waits: bool = True,
    ) -> dict[str, Array]:
        model = self._model if self._lesions else self._intact
        query, recipe = _training_recipe(tol is not None, *batch)
        steps = model.training_steps(steps) if tol is None else self._most_steps(steps, tol)
        if steps < model.least_training_steps and not (query.started or query.carried):
            _warn_of_idle_layers(model, steps)
        call = Call(model, recipe, query, batch, steps, self._reader.labels.copy, tol, step, True)
        if query.carried:  # a frame that was refused must be made good before the next
            return learn_frames(self._rate, call)
        results = self._rate.train(call) if waits else self._rate.attempt(call)
        self._executor.is_trained = True
        return results

    def _energy(self, batch: Batch, steps: int | None, tol: float | None = None) -> float:
        model, query = self._model, Query.of(tuple(batch), tol is not None, False)
        steps = model.training_steps(steps) if tol is None else self._most_steps(steps, tol)
        batch = self._seeded(batch, _generator(0))
        recipe, labels = (programs.settled_energy, query), self._reader.labels.copy
        call = Call(model, recipe, query, batch, steps, labels, tol, None, True)
        frames = each_frame(call, self._rate.query) if query.carried else [self._rate.query(call)]
        return float(np.mean([float(x["total"].mean(dtype=np.float64)) for x in frames]))

    # Queries

    def predict(
        self,
        X: Any = None,
        steps: int | None = None,
        *,
        sequence: Any = None,
        state: Mapping[str, Any] | None = None,
        interventions: Any = (),
    ) -> Any:
        """The settled output, or a dict of them: probabilities, under cross-entropy.

        Without `steps` it runs until settled, for 1,000 steps at most. It adds no noise. For a
        `sequence`, it is the last frame's.
        """
        if sequence is None and state is None and not interventions:
            return self._predict(X, steps)
        read = partial(self._read, steps=steps, state=state, interventions=interventions)
        return self._predict(marked_inputs(X, sequence), steps, read)

    def run(
        self,
        X: Any = None,
        steps: int | None = None,
        *,
        sequence: Any,
        nodes: str | Sequence[str] | None = None,
        tol: float | None = None,
        return_state: bool = False,
        **clamping: Unpack[Clamping],
    ) -> Any:
        """The output that each frame of a sequence settles to, as (frames, batch, ...); with
        `return_state`, and then the last state. See `train_step`, and `settle` for `steps`.

        `nodes` picks other states: one name, or for a dict, a list or "all". With no output they
        are the inputs, in which whatever `mask` does not hold is filled in.
        """
        model, wiring, stops_early = self._model, self.wiring, self._stops_early(steps, tol)
        is_alone = nodes is None or (isinstance(nodes, str) and nodes in wiring.states)
        if isinstance(nodes, str):
            nodes = wiring.states if nodes == "all" and not is_alone else [nodes]
        names = [
            one_of("state", x, wiring.states) for x in nodes or wiring.outputs or wiring.inputs
        ]
        data = self._read(marked_inputs(X, sequence), steps, **clamping)
        refuse(["run"] * (not data.lengths), "needs a sequence=. For one frame, use settle.")
        batch = data.take()
        query = Query.of(tuple(batch), stops_early, False)
        recipe, labels = (programs.settled_states, query, tuple(names)), lambda: data.labels
        tol = None if tol is None else real_number("tol", tol)
        results = self._tracked(Call(model, recipe, query, batch, _query_steps(steps), labels, tol))
        frames = self._states_in(data, results, names)
        recorded = alone_or_all(frames) if is_alone else frames
        if not return_state:
            return recorded
        last = {key: x[-1].copy() for key, x in results.items()}
        return recorded, self._states_in(data, last, model.carried)

    def _tracked(self, call: Call) -> dict[str, Array]:
        """Each "state/<node>" of a query on a sequence, as (frames, batch, n)."""
        frames = list(each_frame(call, self._rate.query))
        states = (key for key in frames[0] if key.startswith("state/"))
        return {key: np.stack([each[key] for each in frames]) for key in states}

    def _states_in(
        self, data: Data, results: Mapping[str, Array], names: Sequence[str]
    ) -> dict[str, Array]:
        return {name: data.shaped(results[f"state/{name}"], name) for name in names}

    def input_gradients(
        self,
        X: Any,
        steps: int | None = None,
        *,
        of: Any = None,
        units: Any = None,
        interventions: Any = (),
    ) -> Any:
        """As `FeedbackNet.input_gradients`, back through the steps that `predict` would settle."""
        model, data = self._model, self._read(X, steps, interventions=interventions)
        name, f = read_score(model, data, of, units)

        def slopes(batch: Batch, steps: int | None) -> dict[str, Array]:
            call = self._prediction(batch, steps)
            if steps is None and call.steps:
                taken = self._rate.query(
                    replace(call, recipe=(programs.everything_settled, call.query, False))
                )
                call.steps = int(taken["steps"].max())
            query = call.query = call.query._replace(stop_early=False)
            call.recipe = (
                programs.input_gradients,
                query,
                name,
                f,
                units is not None,
                call.steps > 0,
            )
            return self._rate.query(call)

        ports = [self._reader.port("gradient", name) for name in self.wiring.inputs]
        return data.gathered(slopes, steps, ports, self._reader.chunk_size)

    def _read(self, X: Any, steps: int | None, **clamping: Any) -> Data:
        steps = None if steps is None else _query_steps(steps)
        return ClampReader(self._model, self._reader).data(X, None, steps, **clamping)

    def generate(self, Y: Any, steps: int | None = None, seed: int | None = None) -> Any:
        """The input, or a dict of them, that the network settles on with its output held at Y.

        States start from a sweep down the edges that lead from the output. `seed` fixes any noise.
        """
        reader, wiring, rng = self._reader, self.wiring, _generator(seed)
        query = Query(wiring.outputs, sweep=True, stop_early=self._stops_early(steps, None))

        def inputs(chunk: Batch, steps: int) -> dict[str, Array]:
            return self._rate.query(
                self._states(query, self._seeded(chunk, rng), wiring.inputs, steps)
            )

        data = reader.empty()
        for port, y in reader.ports("Y", Y):
            data.add(port, y)
        return data.gathered(inputs, _query_steps(steps), reader.inputs, reader.chunk_size)

    def class_energies(self, X: Any, steps: int | None = None) -> Any:
        """The settled energy with each class in turn held on the output, as (rows, classes).

        `class_energies(X).argmin(1)` classifies by least energy.
        """
        if [len(self.wiring.nodes[name].shape) for name in self.wiring.outputs] != [1]:
            raise ValueError("class_energies needs one output, with a unit for each class.")
        (output,) = self.wiring.outputs
        shape = self.wiring.nodes[output].shape
        query = Query((*self.wiring.inputs, output), noisy=False, stop_early=steps is None)

        def energies(chunk: Batch, steps: int) -> dict[str, Array]:
            columns = []
            for label in np.eye(*shape, dtype=self._executor.workspace.dtype):
                batch = chunk | {f"clamp/{output}": np.tile(label, (sample_count(chunk), 1))}
                results = self._noiseless((programs.settled_energy, query), query, batch, steps)
                columns.append(results["total"])
            return {f"state/{output}": np.concatenate(columns, axis=1)}

        reader = self._reader
        return reader.data(X).gathered(
            energies, _query_steps(steps), reader.outputs, reader.chunk_size
        )

    def settle(
        self,
        clamp: Mapping[str, Any],
        steps: int | None = None,
        mask: Mapping[str, Any] | None = None,
        start: Mapping[str, Any] | None = None,
        tol: float | None = None,
        record: bool = False,
        learn: bool = False,
        batch: int | None = None,
        seed: int | None = None,
        *,
        interventions: Any = (),
        nodes: str | Sequence[str] = (),
        gradients: bool = False,
    ) -> Settled:
        """Hold the nodes in `clamp` and settle the rest, starting any in `start` from there.

        `mask[name]` is True where an element is held; the clamp's other elements are never read.
        A sample stops once no element of its gradient exceeds `tol`. Without `steps` that is 1e-4,
        or less for small data, for 1,000 steps at most.
        With `learn`, the weights are updated afterwards. For sampling,
        `batch` is the number of rows, which repeats a single one, and `seed` fixes the noise.
        `nodes` names junctions and edges to report among the states, or is "all".
        With `gradients`, the result has the weights' gradients at the settled states.
        """
        start = {} if start is None else start
        data, arrays = self._reader.by_role({"clamp": clamp, "start": start}, batch, learn)
        if mask is not None:
            categorical = (t.node for t in self._model.terms if isinstance(t.energy, CrossEntropy))
            arrays = self._reader.masked(data, arrays, mask, categorical)
        mask = mask or {}
        names = tuple(clamp), tuple(mask), tuple(start)
        query = Query.for_settling(*names, self._stops_early(steps, tol), bool(record))
        if interventions or nodes:
            added, count = self._reader.empty(), None if query.stop_early else _query_steps(steps)
            added.count, added.is_single, added.wiring = sample_count(arrays), False, data.wiring
            arrays |= add_to_settling(added, self._model, interventions, count).take()
            sites = watched_sites(self.wiring, nodes).values()
            watched = tuple(name for name in sites if name not in self.wiring.states)
            query = query.with_interventions(arrays)._replace(watched=watched)
        tol = None if tol is None else real_number("tol", tol)
        return self._settled(query, data, arrays, steps, seed, tol, bool(learn), bool(gradients))

    def record(
        self,
        clamp: Any,
        steps: int | None = None,
        *,
        nodes: str | Sequence[str] = "all",
        **options: Any,
    ) -> xr.Dataset:
        """`settle`'s history as an `xarray.Dataset`, whose step 0 is the start. `clamp` may be X.

        With "all", each error is there too, as "<node>.error". It needs the extra `xarray`.
        """
        if not isinstance(clamp, Mapping):
            clamp = by_node("clamp", clamp, self.wiring.inputs)
        settled = self.settle(clamp, steps, record=True, nodes=nodes, **options)
        sites = watched_sites(self.wiring, nodes)
        frames = {key: settled.history[name] for key, name in sites.items()}
        for term in self._model.terms if nodes == "all" else ():
            key = ".".join(filter(None, (term.node, term.error, "error")))
            sites[key], frames[key] = term.node, settled.error_history[term.key]
        return dataset(self.wiring, sites, frames)

    def _history(
        self, clamp: Mapping[str, Any], steps: int, disturbance: Mapping[str, Any], seed: int
    ) -> dict[str, Array]:
        data, batch = self._reader.by_role({"clamp": clamp, "disturbance": disturbance}, None)
        query = Query(tuple(clamp), disturbed=tuple(disturbance), record=True)
        return self._settled(query, data, batch, steps, seed).history

    def _outputs(self, batch: Batch, steps: int | None = None) -> dict[str, Array]:
        call = self._prediction(batch, steps)
        if call.query.carried:
            return deque(each_frame(call, self._rate.query), maxlen=1)[0]
        return self._rate.query(call)

    def _prediction(self, batch: Batch, steps: int | None) -> Call:
        model = self._model
        query, steps = model.prediction[steps is None], _query_steps(steps)
        if len(batch) > len(query.clamped):
            query = Query.of(tuple(batch), query.stop_early, False)._replace(noisy=False)
        if steps < model.steps_to_predict:
            raise ValueError(
                f"The input needs {model.steps_to_predict} steps to reach the output on the "
                f"{model.schedule.name} schedule, so steps={steps} could only give a guess."
            )
        if model.forward_pass_is_settled and not (
            query.intervened and Changes(query.intervened).pushes(model.wiring.states)
        ):
            steps = 0
        batch = self._rate.with_fixed_noise(model, batch)
        return self._states(query, batch, model.wiring.outputs, steps)

    def _states(self, query: Query, batch: Batch, names: tuple[str, ...], steps: int) -> Call:
        recipe = programs.settled_states if steps else programs.starting_states, query, names
        return Call(self._model, recipe, query, batch, steps, self._reader.labels.copy)

    def _noiseless(
        self, recipe: Recipe, query: Query, batch: Batch, steps: int
    ) -> dict[str, Array]:
        model = self._model
        batch = self._rate.with_fixed_noise(model, batch)
        call = Call(model, recipe, query, batch, steps, self._reader.labels.copy)
        call.reads_errors = recipe[0] is not programs.settled_energy
        return self._rate.query(call)

    def _settled(
        self,
        query: Query,
        data: Data,
        batch: Batch,
        steps: int | None,
        seed: int | None,
        tol: float | None = None,
        learn: bool = False,
        gradients: bool = False,
    ) -> Settled:
        model, steps = self._model, _query_steps(steps)
        if learn:
            query = query._replace(is_training=True)
            refuse(
                model.options.chosen("rule", "use_ipc", "nudge") + model.options.chosen_direct,
                "does not learn from settled states alone, as learn=True would. Use train_step.",
            )
        if query.record:
            self._reader.require_room(sample_count(batch), steps)
        recipe, batch = (
            (programs.everything_settled, query, learn, gradients),
            self._seeded(batch, _generator(seed)),
        )
        call = Call(model, recipe, query, batch, steps, lambda: data.labels, tol, None, True)
        results = self._rate.train(call) if learn else self._rate.query(call)
        self._executor.is_trained |= learn
        slopes = dict(self._executor.gradients_in(results)) if gradients else None
        return settled_from(
            results, data.returned, data.wiring, model.terms, steps, query.watched, slopes
        )

    def _seeded(self, batch: Batch, rng: np.random.Generator | None) -> Batch:
        """The batch with its noise drawn: by `rng`, or else from the network's own stream."""
        model, executor = self._model, self._executor
        if not model.draws_noise:
            return batch
        count = sample_count(batch)
        if rng is None:
            return batch | {"keys": executor.noise_keys(model, count)}
        return batch | {
            "keys": rng.integers(HASH_RANGE, size=(count, 2)).astype(executor.workspace.dtype)
        }

    def _stops_early(self, steps: int | None, tol: float | None) -> bool:
        noise = self._model.options.noise
        if noise and tol is not None:
            raise ValueError("tol cannot be used with noise, since sampled states never settle.")
        return tol is not None or (steps is None and not noise)


@lru_cache
def _training_recipe(stop_early: bool, *arguments: str) -> tuple[Query, Recipe]:
    query = Query.of(arguments, stop_early)
    return query, (programs.training_step, query)


def _warn_of_idle_layers(model: PCModel, steps: int) -> None:
    needs = {
        edge: needed
        for edge, needed in model.steps_to_learn.items()
        if needed > steps and edge.name not in model.frozen
    }
    if needs:
        edge = max(needs, key=needs.__getitem__)
        weights = ", ".join(map(repr, model.wiring.keys_of(edge)))
        others = f" and {len(needs) - 1} more" if len(needs) > 1 else ""
        warnings.warn(
            f"With steps={steps} no error reaches layer {edge.name!r} ({weights}){others}, "
            f"which will learn nothing. Use steps={needs[edge]} or more.",
            stacklevel=4,
        )


def _query_steps(steps: int | None) -> int:
    return STEP_CAP if steps is None else whole_number("steps", steps, least=0)


def _generator(seed: int | None) -> np.random.Generator | None:
    return None if seed is None else np.random.default_rng(whole_number("seed", seed, least=0))
