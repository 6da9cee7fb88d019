"""The questions that a PCN answers by settling."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from deepity.backends.base import Array
from deepity.errors import one_of, real_number, refuse, whole_number
from deepity.memory import require_memory
from deepity.networks.inputs import Batch, Data, Given, by_node, require_finite, row_count
from deepity.networks.pcn.base import Call
from deepity.networks.pcn.masks import mask_rows, require_whole_distributions
from deepity.networks.pcn.rate import RateControl
from deepity.networks.settled import Settled, settled_from, settled_results
from deepity.program.batch import HASH_RANGE, are_finite
from deepity.program.program import Program
from deepity.program.tensor import Tensor
from deepity.rules.energies import CrossEntropy
from deepity.rules.learning import settled_lesson
from deepity.rules.optimizers import committed
from deepity.rules.predictive_coding import Outcome, Query

STEP_CAP = 1000  # for a query that runs until it has settled

Returned = Callable[[Array], Array]  # gives a program's result as the user gets it


class Queries(RateControl):
    def predict(self, X: Any, steps: int | None = None) -> Any:
        """The settled output, or a dict of them: probabilities, under cross-entropy.

        Without `steps` it runs until settled, for 1,000 steps at most. It adds no noise.
        """
        query = Query(self.wiring.inputs, noisy=False, stop_early=steps is None)
        steps, rule = _query_steps(steps), self._rule
        if steps < rule.steps_to_predict:
            raise ValueError(
                f"The input needs {rule.steps_to_predict} steps to reach the output on the "
                f"{self.schedule.name} schedule, so steps={steps} could only give a guess."
            )
        settles = not rule.forward_pass_is_settled
        return self._outputs(
            X,
            lambda chunk: self._states(
                query, self._with_fixed_noise(chunk), self.wiring.outputs, steps * settles
            ),
        )

    def generate(self, Y: Any, steps: int | None = None, seed: int | None = None) -> Any:
        """The input, or a dict of them, that the network settles on with its output held at Y.

        States start from a sweep down the edges that lead from the output. `seed` fixes any noise.
        """
        outputs = by_node("Y", Y, self.wiring.outputs)
        given = {f"clamp/{name}": self._for_node(name, y, "Y") for name, y in outputs.items()}
        query = Query(self.wiring.outputs, sweep=True, stop_early=self._stops_early(steps, None))
        steps, rng = _query_steps(steps), _generator(seed)
        return self._answers(
            Data(self._workspace, given),
            lambda chunk: self._states(query, self._seeded(chunk, rng), self.wiring.inputs, steps),
            self.wiring.inputs,
        )

    def class_energies(self, X: Any, steps: int | None = None) -> Any:
        """The settled energy with each class in turn held on the output, as (rows, classes).

        `class_energies(X).argmin(1)` classifies by least energy.
        """
        if [len(self.wiring.nodes[name].shape) for name in self.wiring.outputs] != [1]:
            raise ValueError("class_energies needs one output, with a unit for each class.")
        (output,) = self.wiring.outputs
        shape = self.wiring.nodes[output].shape
        query = Query((*self.wiring.inputs, output), noisy=False, stop_early=steps is None)
        steps = _query_steps(steps)

        def build() -> Program:
            outcome = self._rule.outcome(query)
            energy = outcome.settling.landscape.energy(outcome.settling.states)
            return Program({"energy": energy, "unsound": self._unsound(query, outcome)})

        def energies(chunk: Batch) -> dict[str, Array]:
            chunk, columns = self._with_fixed_noise(chunk), []
            for label in np.eye(*shape, dtype=self._workspace.dtype):
                batch = chunk | {f"clamp/{output}": np.tile(label, (row_count(chunk), 1))}
                call = Call(("energy", query), build, query, batch, steps)
                columns.append(self._ask(call)["energy"])
            return {output: np.concatenate(columns, axis=1)}

        return self._answers(self._data(X), energies)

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
    ) -> Settled:
        """Hold the nodes in `clamp` and settle the rest, starting any in `start` from there.

        `mask[name]` is True where an element is held; the clamp's other elements are never read.
        A sample stops once no element of its gradient exceeds `tol`. Without `steps` that is 1e-4,
        or less for small data, for 1,000 steps at most.
        With `learn`, the weights are updated afterwards. For sampling,
        `batch` is the number of rows, which repeats a single one, and `seed` fixes the noise.
        """
        is_simple = mask is None and start is None and batch is None
        mask, start = {} if mask is None else mask, {} if start is None else start
        plain = self._plain_clamp(clamp) if is_simple else None
        returned, arrays = plain or self._given(
            {"clamp": clamp, "start": start}, mask, batch, learn
        )
        refuse(
            [f"start[{name!r}]" for name in start if name in clamp and name not in mask],
            "could do nothing, since that node is clamped. Give it a mask, or drop one of the two.",
        )
        clamped, masked, started = map(tuple, map(sorted, (clamp, mask, start)))
        stop_early = self._stops_early(steps, tol)
        query = Query(clamped, masked, started, stop_early=stop_early, record=bool(record))
        tol = None if tol is None else real_number("tol", tol)
        arrays = self._seeded(arrays, _generator(seed))
        return self._settled(query, returned, arrays, _query_steps(steps), tol, learn)

    def _history(
        self, clamp: Mapping[str, Any], steps: int, disturbance: Mapping[str, Any], seed: int = 0
    ) -> dict[str, Array]:
        """Every state at every step, with these nodes' stored and new values shifted."""
        returned, arrays = self._given({"clamp": clamp, "disturbance": disturbance}, {}, None)
        query = Query(tuple(clamp), disturbed=tuple(disturbance), record=True)
        arrays = self._seeded(arrays, _generator(seed))
        return self._settled(query, returned, arrays, _query_steps(steps), None, False).history

    def _states(
        self, query: Query, batch: Batch, names: Sequence[str], steps: int
    ) -> dict[str, Array]:
        """These nodes' settled states."""

        def build() -> Program:
            if steps:
                outcome = self._rule.outcome(query)
                states, unsound = outcome.settling.states, self._unsound(query, outcome)
            else:
                states = self._rule.start(self._rule.landscape(query), query)
                unsound = 1 - are_finite(states[name] for name in (*query.clamped, *names))
            return Program({f"state/{name}": states[name] for name in names} | {"unsound": unsound})

        results = self._ask(Call(("states", query, steps > 0), build, query, batch, steps))
        return {name: results["state/" + name] for name in names}

    def _settled(
        self,
        query: Query,
        returned: Returned,
        batch: Batch,
        steps: int,
        tol: float | None,
        learn: bool,
    ) -> Settled:
        rule = self._rule
        if learn:
            refuse(
                self.options.chosen("rule", "use_ipc", "nudge") + self.options.chosen_direct,
                "does not learn from settled states alone, as learn=True would. Use train_step.",
            )
        if query.record:
            self._require_room_to_record(row_count(batch), steps)

        def build() -> Program:
            outcome = rule.outcome(query)
            results = settled_results(outcome.settling, query.stop_early)
            if not learn:
                return Program(results | {"unsound": self._unsound(query, outcome)})
            lesson = settled_lesson(rule, query, outcome, self._optimized)
            updates = committed(lesson.changed, lesson.sound)
            return Program(results | {"energy": lesson.energy}, updates)

        run = self._teach if learn else self._ask
        try:
            results = run(Call(("settle", query, bool(learn)), build, query, batch, steps, tol))
        except ValueError:
            require_finite(batch, {key: _label(*key.split("/", 1)) for key in batch if "/" in key})
            raise
        self._trained |= bool(learn)
        return settled_from(results, returned, self.wiring, rule.terms, steps)

    def _unsound(self, query: Query, outcome: Outcome) -> Tensor:
        return outcome.unsound_samples + (1 - self._rule.is_finite(query))

    def _plain_clamp(self, clamp: Mapping[str, Any]) -> tuple[Returned, Batch] | None:
        """What `_given` would make of rows that need no converting."""
        if type(clamp) is not dict or not clamp:
            return None
        batch: Batch = {}
        for name, values in clamp.items():
            rows = self._plain_rows(values, name) if name in self.wiring.states else None
            if rows is None:
                return None
            batch["clamp/" + name] = rows
        first, *others = batch.values()
        if any(len(x) != len(first) for x in others):
            return None
        self._require_room_to_record(len(first), 0)
        return self._workspace.returning(like=first), batch

    def _given(
        self,
        roles: Mapping[str, Mapping[str, Any]],
        mask: Mapping[str, Any],
        rows: int | None,
        learn: bool = False,
    ) -> tuple[Returned, Batch]:
        """The values that a query gives its nodes in each role, checked, as a batch."""
        given = {}
        for role, values in (*roles.items(), ("mask", mask)):
            if not isinstance(values, Mapping):
                raise TypeError(f"{role} must be a dict from node names to arrays.")
        for role, values in roles.items():
            for name, x in values.items():
                one_of("state", name, self.wiring.states)
                given[f"{role}/{name}"] = self._for_node(name, x, _label(role, name), learn)
        data = Data(self._workspace, given) if given else None
        if data is None and rows is None:
            raise ValueError("With no clamp and no start, batch= must give the number of rows.")
        rows = data.rows if data and rows is None else whole_number("batch", rows)
        if data and data.rows not in (1, rows):
            raise ValueError(f"batch={rows}, but the arrays have {data.rows} rows.")
        self._require_room_to_record(rows, 0)
        batch = data.whole() if data else {"keys": np.zeros((rows, 2))}
        if data and data.rows != rows:
            batch = {name: np.repeat(x, rows, axis=0) for name, x in batch.items()}
        for name, values in mask.items():
            clamp = batch[f"clamp/{one_of('clamped node', name, roles['clamp'])}"]
            what, ordered, shape, *_ = self._for_node(name, values, f"mask[{name!r}]")
            held = mask_rows(what, ordered, rows, shape)
            if any(t.node == name and isinstance(t.energy, CrossEntropy) for t in self._rule.terms):
                require_whole_distributions(name, held, shape)
            batch[f"mask/{name}"] = held = np.asarray(held, clamp.dtype, like=clamp)
            batch[f"clamp/{name}"] = np.where(held, clamp, 0)
        return data.result if data else self._workspace.to_numpy, batch

    def _for_node(self, name: str, values: Any, what: str, to_learn: bool = False) -> Given:
        ordered = self._in_column_order(name, values, what, to_learn)
        return Given(what, ordered, self.wiring.nodes[name].shape, name in self.wiring.outputs)

    def _seeded(self, batch: Batch, rng: np.random.Generator | None) -> Batch:
        """The batch with its noise drawn: by `rng`, or else from the network's own stream."""
        if not self.options.draws_noise:
            return batch
        rows = row_count(batch)
        keys = self._noise_keys(rows) if rng is None else rng.integers(HASH_RANGE, size=(rows, 2))
        return batch | {"keys": keys.astype(self._workspace.dtype)}

    def _stops_early(self, steps: int | None, tol: float | None) -> bool:
        if self.options.noise and tol is not None:
            raise ValueError("tol cannot be used with noise, since sampled states never settle.")
        return tol is not None or (steps is None and not self.options.noise)

    @cached_property
    def _state_elements(self) -> int:
        return sum(math.prod(self.wiring.nodes[name].shape) for name in self.wiring.states)

    def _require_room_to_record(self, rows: int, steps: int) -> None:
        # States and errors, each on the device and in the result.
        size = 4 * (steps + 1) * rows * self._state_elements * self._workspace.dtype.itemsize
        recording = f" and recording {steps:,} steps" if steps else ""
        require_memory(f"Settling {rows:,} rows{recording}", size, "Ask for fewer.")


def _label(role: str, name: str) -> str:
    return f"{role}[{name!r}]"


def _query_steps(steps: int | None) -> int:
    return STEP_CAP if steps is None else whole_number("steps", steps, least=0)


def _generator(seed: int | None) -> np.random.Generator | None:
    return None if seed is None else np.random.default_rng(whole_number("seed", seed, least=0))
