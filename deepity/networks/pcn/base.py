"""What all of a PCN's calls share: its rule, and the way to run a program that settles."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deepity.backends.base import Array
from deepity.networks.inputs import Batch, row_count
from deepity.networks.network import Network
from deepity.program.program import Program
from deepity.rules.options import PCOptions
from deepity.rules.predictive_coding import PredictiveCoding, Query
from deepity.rules.reach import neighbours

DEFAULT_TOL = 1e-4


class Call(NamedTuple):
    """A program that settles, traced by `build` once for each `key`, and what to run it on."""

    key: Hashable
    build: Callable[[], Program]
    query: Query
    batch: Batch
    steps: int
    tol: float | None = None


class SettlingNetwork(Network[PCOptions]):
    _options_type = PCOptions
    _rule_and_runners: tuple[PredictiveCoding, object] | None = None

    @property
    def _rule(self) -> PredictiveCoding:
        """Whatever changes the rule discards the compiled programs, so it lasts as they do."""
        kept = self._rule_and_runners
        if kept is None or kept[1] is not self._runners:
            with self._lock:
                rule = PredictiveCoding(self.wiring, self.schedule, self.options)
                kept = self._rule_and_runners = rule, self._runners
        return kept[0]

    def _use(self, options: PCOptions) -> None:
        with self._lock:
            rule = PredictiveCoding(self.wiring, self.schedule, options)
            super()._use(options)
            self._rule_and_runners = rule, self._runners

    def _influences(self) -> Iterable[tuple[str, str, int | None]]:
        return neighbours(self.wiring)

    def _initial_variables(self) -> dict[str, NDArray[Any]]:
        weights, own = super()._initial_variables(), self._rule.own_parameters()
        return weights | {
            name: np.broadcast_to(p.init(self._rng, p.shape), p.shape) for name, p in own.items()
        }

    def _call(self, call: Call, rate: float) -> dict[str, Array]:
        """Any noise is drawn from the network's own stream, unless the batch has its "keys"."""
        key, build, _, batch, steps, tol = call
        rows = row_count(batch)
        arguments = {
            **batch,
            "batch": rows,
            "steps": steps,
            "inference_rate": rate,
            "feedback_rate": self.options.feedback_rate,
            "tol": DEFAULT_TOL if tol is None else tol,
            "tol_is_default": float(tol is None),
        }
        if self.options.draws_noise and "keys" not in batch:
            arguments["keys"] = self._noise_keys(rows)
        return self._run(key, build, arguments)

    def _with_fixed_noise(self, batch: Batch) -> Batch:
        """The batch, for a call whose answer must not vary or use up the network's stream."""
        if not self.options.draws_noise:
            return batch
        return {**batch, "keys": np.zeros((row_count(batch), 2), self._workspace.dtype)}
