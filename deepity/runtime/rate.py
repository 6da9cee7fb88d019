"""The settling rate: chosen by the user, or kept just under what the curvature allows."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from deepity.backends.base import Array
from deepity.errors import DivergenceError
from deepity.optimizers.step import REGIME
from deepity.rules.pc.model import PCModel, Query
from deepity.rules.pc.programs import keeping_changes, sharpest_curvature
from deepity.rules.pc.reach import attenuation
from deepity.runtime.executor import Executor, Recipe
from deepity.runtime.inputs import Batch, sample_count
from deepity.runtime.ranks import TrainingStep
from deepity.runtime.targets import require_usable

DEFAULT_TOL = 1e-4
# With room for the other numbers too, since a dict that has to grow is slow.
_DEFAULTS: dict[str, Any] = {"tol": DEFAULT_TOL, "tol_is_default": 1.0} | dict.fromkeys(
    ("batch", "steps", "inference_rate", "feedback_rate", "learning_rate")
)
HIGHEST_RATE, LOWEST_RATE = 0.1, 1e-15
# Automatic rates lie on a ladder, so that rounding seldom gives two devices different ones.
RUNG = 2**0.25
POWER_ITERATIONS = 12
SHORT_QUERY = 4 * POWER_ITERATIONS  # steps, beyond which measuring first costs little
# Training measures the curvature at gaps that grow by the first number, up to the second.
GAP_GROWTH, LONGEST_GAP = 4, 128
# Settling is stable while rate x curvature is under 2. Queries leave the rate alone up to here.
STABLE_PRODUCT = 1.5
# Training keeps that product at 1, but error-based PC at this. Where its errors settle far, weights
# lower the energy by amplifying them rather than by predicting, and the curvature runs away.
ERROR_BASED_PRODUCT = 0.05
# Plain arithmetic keeps an error to 0.1% if it is at least this share of the output's, allowing
# for each layer's shrinking it by the second number.
PLAIN_SHARE, LAYER_GAIN = 0.01, 0.25
FAINT_SHARE = 1e-12  # an estimated share, below which the measured one is checked for underflow
UNDERFLOWED = 1e-34  # an error's share of the output's, below which float32 drops much of it
POLE_HINT = (
    "Or a layer's gradient is not finite, as that of sqrt, log or a division is at 0, even in the "
    "branch that `where` drops: keep the argument away from 0. "
)


@dataclass(slots=True)
class Call:
    """A program that settles, and what to run it on. The recipe's first argument is the query,
    and `labels` names the batch's arrays."""

    model: PCModel
    recipe: Recipe
    query: Query
    batch: Batch
    steps: int
    labels: Callable[[], Mapping[str, str]]
    tol: float | None = None
    step: TrainingStep | None = None
    reads_errors: bool = False  # where it does not, rounding them is harmless


class RateState(NamedTuple):
    """Checkpoints hold these fields by name."""

    automatic_rate: float = HIGHEST_RATE
    batches_to_measurement: int = 0
    batches_between_measurements: int = 0


class RateController:
    """Runs a PCN's programs, at a rate at which they are stable."""

    def __init__(self, executor: Executor, state: RateState) -> None:
        self.executor, self.state = executor, state
        self._underflow_checked_at = (0.0, 0)  # a rate and steps
        self._lost_layers_reported = 0

    def rate(self, model: PCModel) -> Any:
        chosen = model.options.inference_rate if model.rates_vary else model.chosen_rate(True)
        return self.state.automatic_rate if chosen is None else chosen

    def attempt(self, call: Call) -> dict[str, Array]:
        """Queue a program that learns. Only now and then does this wait for the device."""
        rate = call.model.chosen_rate(True)
        return self._run(call, self._automatic_rate(call) if rate is None else rate)

    def train(self, call: Call) -> dict[str, Array]:
        """Run a program that learns, lowering the automatic rate until its "energy" is not NaN."""
        with self.executor.lock:
            before, rate = self.state, call.model.chosen_rate(True)
            try:
                if rate is None:
                    rate = self._automatic_rate(call)
                while math.isnan((results := self._run(call, rate))["energy"]):
                    rate = self._lowered(call, rate)
                    self.state = self.state._replace(automatic_rate=rate)
            except (ValueError, DivergenceError):
                self.state = before
                raise
            return results

    def query(self, call: Call) -> dict[str, Array]:
        """Run a program that counts its "invalid" samples, at a rate at which there are none.

        Other clamps meet other curvatures, so an automatic rate may be lowered for this call.
        """
        rate = call.model.chosen_rate(call.query.is_training)
        if rate is None:
            rate = self.state.automatic_rate
            if call.steps:
                rate, results = self._stable_rate(call, rate)
                if results:
                    return results
        while float((results := self._run(call, rate))["invalid"]):
            rate = self._lowered(call, rate)
        return results

    def _stable_rate(self, call: Call, rate: float) -> tuple[float, dict[str, Array]]:
        """For a query; and its results, if they have been found on the way.

        A short one is run first, and needs no measurement if none of its steps overshot.
        """
        query, results = call.query, {}
        if call.steps <= SHORT_QUERY and not (query.is_training or query.stop_early):
            call.query, call.recipe = _seeking_overshoots(*call.recipe)
            results = self._run(call, rate)
            if float(results["invalid"]):
                results = {}
            elif not float(results.get("overshot", 1)):
                return rate, results
        sharpest = self._curvature(call, rate)[0] * _stiffness(call.model, query.is_training)
        return (
            (rate, results)
            if rate * sharpest <= STABLE_PRODUCT
            else (_rate_for(sharpest, rate), {})
        )

    def with_fixed_noise(self, model: PCModel, batch: Batch) -> Batch:
        """The batch, for a call whose answer must not vary or use up the network's stream."""
        if not model.draws_noise:
            return batch
        return {**batch, "keys": np.zeros((sample_count(batch), 2), self.executor.workspace.dtype)}

    def _run(self, call: Call, rate: float) -> dict[str, Array]:
        """Any noise is drawn from the network's own stream, unless the batch has its "keys"."""
        model, executor, arguments = call.model, self.executor, _DEFAULTS | call.batch
        arguments["batch"] = count = sample_count(call.batch)
        arguments["steps"], arguments["inference_rate"] = call.steps, rate
        arguments["feedback_rate"] = model.options.feedback_rate
        if call.tol is not None:
            arguments["tol"], arguments["tol_is_default"] = call.tol, 0.0
        if count == 1 and call.query.is_training and not (call.step and call.step.share.whole > 1):
            model.require_variance()
        if model.draws_noise and "keys" not in arguments:
            arguments["keys"] = executor.noise_keys(model, count, call.step)
        hops = model.least_training_steps
        if not call.reads_errors or (
            _is_plain_enough(hops, rate, call.steps)
            and not model.rates_vary
            and REGIME not in executor.workspace.shapes
        ):
            return executor.run(model, call.recipe, arguments, call.step)
        results = executor.run(model, (keeping_changes, *call.recipe), arguments, call.step)
        is_unchecked = (rate, call.steps) != self._underflow_checked_at
        if is_unchecked and attenuation(hops, rate, call.steps) < FAINT_SHARE:
            self._warn_of_underflow(call, rate, results)
        return results

    def _warn_of_underflow(self, call: Call, rate: float, results: Mapping[str, Array]) -> None:
        model, sizes = call.model, {k: x for k, x in results.items() if k.startswith("scale/")}
        if not sizes or self.executor.dtype == "float64":
            return
        self._underflow_checked_at = rate, call.steps
        lost = [
            edge.name
            for edge, hops in model.steps_to_learn.items()
            if edge.name not in model.frozen
            and hops <= call.steps
            and attenuation(hops, rate, call.steps) < FAINT_SHARE
            if float(sizes.get("scale/" + model.wiring.keys_of(edge)[0], 1)) < UNDERFLOWED
        ]
        if len(lost) > self._lost_layers_reported:
            self._lost_layers_reported = len(lost)
            layers = (
                f"{len(lost)} layers, {lost[0]!r} to {lost[-1]!r}" if lost[1:] else repr(lost[0])
            )
            warnings.warn(
                f"With steps={call.steps} at an inference rate of {rate:.2g}, the error is too "
                f"small for float32 before it reaches {layers}, which may learn little. Use more "
                "steps, use_epc=True, or dtype='float64'.",
                stacklevel=6,
            )

    def _automatic_rate(self, call: Call) -> float:
        model, (rate, countdown, gap) = call.model, self.state
        if countdown <= 0:
            if model.options.rule != "backprop":
                sharpest = self._curvature(call, rate)[0] * _stiffness(model, True)
                sharpest /= ERROR_BASED_PRODUCT if model.options.use_epc else 1
                # It climbs by one rung at most, since one easy batch proves little.
                rate = _rate_for(sharpest, min(rate * RUNG if gap else 1, model.rule.highest_rate))
            countdown = gap = min(gap + GAP_GROWTH, LONGEST_GAP)
        self.state = RateState(rate, countdown - 1, gap)
        return rate

    def _lowered(self, call: Call, rate: float) -> float:
        """After a refused batch: the automatic rate to try next, or the error that says why not."""
        require_usable(self.executor, call.model, call.batch, call.labels())
        options = call.model.options
        sharpest, node = self._curvature(call, rate, located=True) if call.steps else (0.0, None)
        lower = _rate_for(sharpest, rate / 2)
        end = (POLE_HINT if call.model.wiring.has_poles else "") + "The weights are unchanged."
        if node is None or lower < LOWEST_RATE:
            raise DivergenceError(
                "The energy is out of range at any inference_rate: the weights or the data are "
                f"too large. Scale the data, or lower learning_rate. {end}"
            )
        if call.model.rates_vary:
            raise DivergenceError(
                f"Node {node!r} blew up while settling. Lower its inference_rate, or use None for "
                f"the automatic rate. {end}"
            )
        if call.model.chosen_rate(call.query.is_training) is not None:
            also = ", or a lower learning_rate" if options.use_ipc else ""
            raise DivergenceError(
                f"Node {node!r} blew up while settling at inference_rate={rate:g}. Try "
                f"{lower:.2g}, or None for the automatic rate{also}. {end}"
            )
        return lower

    def _curvature(
        self, call: Call, rate: float, located: bool = False
    ) -> tuple[float, str | None]:
        """The sharpest curvature where this query starts; and if asked, its main node."""
        query = call.query.beginning
        if not call.model.has_free_states(query):
            return 0.0, None
        recipe = sharpest_curvature, query, located
        batch = self.with_fixed_noise(call.model, call.batch)
        probe = Call(
            call.model, recipe, query, batch, POWER_ITERATIONS, call.labels, None, call.step
        )
        results = self._run(probe, rate)
        sharpest = float(results.pop("curvature"))
        shares = {name.removeprefix("share/"): float(x) for name, x in results.items()}
        return sharpest, max(shares, key=shares.__getitem__, default=None)


@lru_cache
def _is_plain_enough(hops: int, rate: float, steps: int) -> bool:
    return not steps or attenuation(hops, rate, steps) * LAYER_GAIN**hops >= PLAIN_SHARE


def _seeking_overshoots(build: Any, query: Any, *rest: Any) -> tuple[Query, Recipe]:
    query = query._replace(seeks_overshoots=True)
    return query, (build, query, *rest)


def _stiffness(model: PCModel, is_training: bool) -> float:
    """How much lower than plain settling's the rate must be."""
    return (model.rule.stiffness if is_training else 1) * 2 / model.solver.stability


def _rate_for(curvature: float, most: float) -> float:
    """The highest rung that is at most 1 / `curvature`, and at most `most`.

    A curvature that overflowed says nothing, and the energy will show whether the rate holds.
    """
    limit = min(most, 1 / curvature if 0 < curvature < math.inf else most)
    rungs = math.ceil(math.log(HIGHEST_RATE / limit, RUNG) - 1e-9) if limit else math.inf
    return float(HIGHEST_RATE / RUNG**rungs)
