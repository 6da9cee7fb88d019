"""How a disturbance spreads through a network of either kind."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepity.errors import one_of, real_number, whole_number
from deepity.graphs.schedules import Schedule
from deepity.runtime.inputs import Data
from deepity.runtime.samples import real_array


@dataclass(frozen=True)
class Response:
    """How far each state moved from its undisturbed course, once `source` was disturbed.

    `changes[name][t]` is the root mean square of the difference after t timesteps, as a multiple
    of the disturbance's.
    """

    source: str
    changes: dict[str, NDArray[np.float64]]

    def __getitem__(self, name: str) -> NDArray[np.float64]:
        return self.changes[one_of("state", name, self.changes)]

    def latency(self, name: str) -> float:
        """The timestep at which the state first differed; `math.inf` if it never did."""
        moved = np.flatnonzero(self[name])
        return int(moved[0]) if moved.size else math.inf


def response(
    schedule: Schedule,
    read: Callable[[Any], Data],
    history: Callable[..., dict[str, NDArray[Any]]],
    node: str,
    X: Any,
    steps: int | None,
    size: float,
    seed: int,
) -> Response:
    """`history(clamp, steps, disturbance, seed)` gives every state at every step."""
    wiring, rng = schedule.wiring, np.random.default_rng(whole_number("seed", seed, least=0))
    latest = max(schedule.latencies(node).values())
    steps = latest + 2 if steps is None else whole_number("steps", steps, least=0)
    if real_number("size", size) == 0:
        raise ValueError("A disturbance of size 0 changes nothing: give a positive size.")
    shapes = wiring.shapes
    data = read({x: rng.normal(size=(8, *shapes[x])) for x in wiring.inputs} if X is None else X)
    data.require_finite()
    shapes = data.wiring.shapes
    batch = {key: real_array("X", x) for key, x in data.take().items()}
    clamp = {x: batch[f"clamp/{x}"].reshape(-1, *shapes[x]) for x in wiring.inputs}
    push = rng.normal(size=(data.count, *shapes[node]))
    push *= size / _root_mean_square(push[None])
    calm, disturbed = (history(clamp, steps, {node: x}, seed) for x in (0 * push, push))
    return Response(
        node, {x: _root_mean_square(disturbed[x] - calm[x]) / size for x in wiring.states}
    )


def _root_mean_square(frames: NDArray[Any]) -> NDArray[np.float64]:
    # hypot, since the square of a faint signal would round to zero.
    flat = frames.reshape(len(frames), -1)
    return np.asarray(np.hypot.reduce(flat, axis=1, initial=0.0) / math.sqrt(flat.shape[1]))
