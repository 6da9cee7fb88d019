"""The settling rate: chosen by the user, or kept just under what the curvature allows."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

from deepity.backends.base import Array
from deepity.errors import DivergenceError
from deepity.networks.inputs import require_finite
from deepity.networks.pcn.base import Call, SettlingNetwork
from deepity.program.program import Program
from deepity.rules.curvature import curvature
from deepity.rules.options import PCOptions
from deepity.rules.predictive_coding import Query

HIGHEST_RATE, LOWEST_RATE = 0.1, 1e-15
# Automatic rates lie on a ladder, so that rounding seldom gives two devices different ones.
RUNG = 2**0.25
POWER_ITERATIONS = 12
# Training measures the curvature at gaps that grow by the first number, up to the second.
GAP_GROWTH, LONGEST_GAP = 4, 128
# Settling is stable while rate x curvature is under 2. Queries leave the rate alone up to here.
STABLE_PRODUCT = 1.5
# Training keeps that product at 1, but error-based PC at this. Where its errors settle far, weights
# lower the energy by amplifying them rather than by predicting, and the curvature runs away.
ERROR_BASED_PRODUCT = 0.05
POLE_HINT = (
    "Or a layer's gradient is not finite, as that of sqrt, log or a division is at 0, even in the "
    "branch that `where` drops: keep the argument away from 0. "
)


class RateControl(SettlingNetwork):
    _saved: ClassVar[dict[str, str]] = SettlingNetwork._saved | {
        "automatic_rate": "_automatic_rate",
        "batches_to_measurement": "_countdown",
        "batches_between_measurements": "_gap",
    }
    _automatic_rate, _countdown, _gap = HIGHEST_RATE, 0, 0

    @property
    def inference_rate(self) -> float:
        """The settling rate in use, whether chosen or automatic."""
        chosen = self.options.inference_rate
        return self._automatic_rate if chosen is None else chosen

    def set_inference_rate(self, rate: float | None) -> None:
        """None makes the rate automatic."""
        with self._lock:
            self.options = replace(self.options, inference_rate=rate)
            self._countdown = 0

    def reinitialize(self, seed: int | None = None) -> Self:
        with self._lock:
            super().reinitialize(seed)
            self._forget_curvature()
        return self

    def load_state_dict(self, weights: Mapping[str, Any]) -> None:
        with self._lock:
            super().load_state_dict(weights)
            self._forget_curvature()

    def _use(self, options: PCOptions) -> None:
        with self._lock:
            before = self.options
            super()._use(options)
            if options != before:
                self._forget_curvature()

    def _forget_curvature(self) -> None:
        self._automatic_rate, self._countdown, self._gap = HIGHEST_RATE, 0, 0

    def _training_rate(self, call: Call) -> float:
        """The rate for this batch. Only now and then does finding it wait for the device."""
        if self.options.inference_rate is not None:
            return self.options.inference_rate
        if self._countdown <= 0:
            if self.options.rule == "pc":
                sharpest, _ = self._curvature(call, self._automatic_rate)
                sharpest /= ERROR_BASED_PRODUCT if self.options.use_epc else 1
                # It climbs by one rung at most, since one easy batch proves little.
                self._automatic_rate = _rate_for(sharpest, self._automatic_rate * RUNG)
            self._countdown = self._gap = min(self._gap + GAP_GROWTH, LONGEST_GAP)
        self._countdown -= 1
        return self._automatic_rate

    def _teach(self, call: Call) -> dict[str, Array]:
        """Run a program that learns, lowering the automatic rate until its "energy" is not NaN."""
        with self._lock:
            before = self._automatic_rate, self._countdown, self._gap
            try:
                rate = self._training_rate(call)
                while math.isnan((results := self._call(call, rate))["energy"]):
                    rate = self._automatic_rate = self._lowered(call, rate)
            except (ValueError, DivergenceError):
                self._automatic_rate, self._countdown, self._gap = before
                raise
            return results

    def _ask(self, call: Call) -> dict[str, Array]:
        """Run a program that counts its "unsound" samples, at a rate at which there are none.

        Other clamps meet other curvatures, so an automatic rate may be lowered for this call.
        """
        with self._lock:
            rate = self.inference_rate
            if self.options.inference_rate is None and call.steps:
                sharpest, _ = self._curvature(call, rate)
                rate = rate if rate * sharpest <= STABLE_PRODUCT else _rate_for(sharpest, rate)
            while float((results := self._call(call, rate))["unsound"]):
                rate = self._lowered(call, rate)
            return results

    def _lowered(self, call: Call, rate: float) -> float:
        """After a refused batch: the automatic rate to try next, or the error that says why not."""
        require_finite(call.batch, self._labels)
        sharpest, node = self._curvature(call, rate, located=True) if call.steps else (0.0, None)
        lower = _rate_for(sharpest, rate / 2)
        end = (POLE_HINT if self._rule.has_poles else "") + "The weights are unchanged."
        if node is None or lower < LOWEST_RATE:
            raise DivergenceError(
                "The energy is out of range at any inference_rate: the weights or the data are "
                f"too large. Scale the data, or lower learning_rate. {end}"
            )
        if self.options.inference_rate is not None:
            also = ", or a lower learning_rate" if self.options.use_ipc else ""
            raise DivergenceError(
                f"Node {node!r} blew up while settling at inference_rate={rate:g}. Try "
                f"{lower:.2g}, or None for the automatic rate{also}. {end}"
            )
        return lower

    def _curvature(
        self, call: Call, rate: float, located: bool = False
    ) -> tuple[float, str | None]:
        """The sharpest curvature where this query starts; and if asked, its main node."""
        asked = call.query
        query = Query(asked.clamped, asked.masked, asked.started, sweep=asked.sweep)
        if not self._rule.has_free_states(query):
            return 0.0, None

        def build() -> Program:
            landscape = self._rule.landscape(query)
            return Program(curvature(landscape, self._rule.start(landscape, query), located))

        batch = self._with_fixed_noise(call.batch)
        results = self._call(
            Call(("curvature", query, located), build, query, batch, POWER_ITERATIONS), rate
        )
        sharpest = float(results.pop("curvature"))
        shares = {name.removeprefix("share/"): float(x) for name, x in results.items()}
        return sharpest, max(shares, key=shares.__getitem__, default=None)


def _rate_for(curvature: float, most: float) -> float:
    """The highest rung that is at most 1 / `curvature`, and at most `most`.

    A curvature that overflowed says nothing, and the energy will show whether the rate holds.
    """
    limit = min(most, 1 / curvature if 0 < curvature < math.inf else most, HIGHEST_RATE)
    rungs = math.ceil(math.log(HIGHEST_RATE / limit, RUNG) - 1e-9) if limit else math.inf
    return float(HIGHEST_RATE / RUNG**rungs)
