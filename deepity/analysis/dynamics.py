"""A feedback network as a dynamical system: the Jacobian of one timestep, and its fixed points."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepity.errors import real_number, whole_number
from deepity.memory import require_memory
from deepity.rules.recurrent import programs
from deepity.runtime.conditions import CallReader
from deepity.runtime.samples import real_array

Floats = NDArray[np.float64]

SAME_POINT = 1e-4  # relative distance
FIRST_DAMPING, MOST_DAMPING = 1e-2, 1e12


@dataclass(frozen=True)
class FixedPoints:
    """The distinct states that one timestep leaves as they are, with a row for each."""

    state: dict[Any, Floats]  # as `initial_state` gives, so that a run can start from them
    residuals: Floats  # the most that any unit still moves in a timestep
    eigenvalues: NDArray[np.complex128]  # of the Jacobian, the largest in size first
    starts: NDArray[np.int64]  # the first of the starts that led to it

    @property
    def is_stable(self) -> NDArray[np.bool_]:
        return np.asarray(np.abs(self.eigenvalues[:, 0]) < 1)

    def __len__(self) -> int:
        return len(self.residuals)


class Timestep:
    """The map from a network's memory, as one vector for each row, to the next, with X held.

    Either of `state` and X may have one row, to serve for all of the other's.
    """

    def __init__(self, calls: CallReader, state: Any, X: Any, what: str = "state") -> None:
        self.calls, self.memory = calls, calls.model.memory
        if not self.memory:
            raise ValueError("This network keeps no state from one timestep to the next.")
        if len(self.memory) == 1 and not isinstance(state, Mapping):
            state = {self.memory[0].key: state}
        inputs, starts = calls.reader.data(X), calls.reader.empty()
        self.wiring = starts.wiring = inputs.wiring
        given = calls.add_state(starts, state, what), inputs
        count = max(data.count for data in given)
        if any(data.count not in (1, count) for data in given):
            raise ValueError(f"{what} has {given[0].count} rows, but X has {given[1].count}.")
        for data in given:
            data.require_finite()
        states, self.held = (
            {
                k: np.broadcast_to(real_array(k, x), (count, x.shape[1]))
                for k, x in data.take().items()
            }
            for data in given
        )
        self.start: Floats = np.hstack(list(states.values()))
        self.is_single = all(data.is_single for data in given)
        self._ends = np.cumsum([x.shape[1] for x in states.values()])[:-1]

    def following(self, rows: NDArray[np.int64], z: Floats) -> Floats:
        return self._run(rows, z, np.zeros_like(z), "")

    def jacobian(self, rows: NDArray[np.int64], z: Floats) -> Floats:
        """[row, i, j] is the derivative of the next unit i in this unit j."""
        width, size = z.shape[1], self.calls.reader.chunk_size
        require_memory(
            f"{len(z):,} Jacobians of {width:,} units", 32 * z.size * width, "Ask for fewer."
        )
        lines = np.empty((z.size, width), z.dtype)
        for first in range(0, z.size, size):
            sample, unit = np.divmod(np.arange(first, min(first + size, z.size)), width)
            seeds = (unit[:, None] == np.arange(width)).astype(z.dtype)
            lines[first : first + size] = self._run(rows[sample], z[sample], seeds, "slope/")
        return lines.reshape(len(z), width, width)

    def as_state(self, z: Floats) -> dict[Any, Floats]:
        shapes, parts = self.wiring.shapes, np.hsplit(z, self._ends)
        return {
            x.key: part.reshape(len(z), *shapes[x.node])
            for x, part in zip(self.memory, parts, strict=True)
        }

    def _run(self, rows: NDArray[np.int64], z: Floats, seeds: Floats, wanted: str) -> Floats:
        batch = {key: x[rows] for key, x in self.held.items()}
        for role, values in (("", z), ("seed/", seeds)):
            parts = zip(self.memory, np.hsplit(values, self._ends), strict=True)
            batch |= {role + slot.argument: x for slot, x in parts}
        unroller = self.calls.unroller
        results = unroller.run(self.calls.model, (programs.pulled_back, tuple(batch)), batch, 0)
        to_numpy = unroller.executor.workspace.to_numpy
        return np.hstack([to_numpy(results[wanted + slot.argument]) for slot in self.memory])


def fixed_points(timestep: Timestep, tol: float, iterations: int) -> FixedPoints:
    """Levenberg-Marquardt on the change in one timestep, which finds unstable points too."""
    tol, z = real_number("tol", tol), timestep.start.copy()
    rows, identity = np.arange(len(z)), np.eye(z.shape[1])
    change, damping = timestep.following(rows, z) - z, np.full(len(z), FIRST_DAMPING)
    for _ in range(whole_number("iterations", iterations)):
        size = np.abs(change).max(1)
        (active,) = np.nonzero(
            (size > min(tol, 1e-12)) & (size < math.inf) & (damping < MOST_DAMPING)
        )
        if not active.size:
            break
        slope = timestep.jacobian(active, z[active]) - identity
        normal = slope.mT @ slope + damping[active, None, None] * identity
        trial = z[active] - np.linalg.solve(normal, slope.mT @ change[active, :, None])[..., 0]
        left = timestep.following(active, trial) - trial
        after, before = np.hypot.reduce([left, change[active]], -1, initial=0)
        is_better = after < before
        z[active[is_better]], change[active[is_better]] = trial[is_better], left[is_better]
        damping[active] = np.maximum(damping[active] * np.where(is_better, 0.2, 10), 1e-12)

    residuals, points = np.abs(change).max(1), np.hstack([z, *timestep.held.values()])
    found = rows[:0]
    for row in rows[residuals <= tol]:
        if not np.isclose(points[found], points[row], SAME_POINT, SAME_POINT).all(1).any():
            found = np.append(found, row)
    values = np.linalg.eigvals(timestep.jacobian(found, z[found])).astype(complex)
    values = np.take_along_axis(values, np.argsort(-np.abs(values), 1, kind="stable"), 1)
    return FixedPoints(timestep.as_state(z[found]), residuals[found], values, found)
