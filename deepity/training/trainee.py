"""All that `fit` knows of a network."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from deepity.backends.base import Array
from deepity.checkpoints.snapshots import Progress, Snapshot
from deepity.graphs.wiring import Wiring
from deepity.rules.model import Model
from deepity.runtime.executor import Executor
from deepity.runtime.inputs import Batch, Data
from deepity.runtime.ranks import TrainingStep


class Trainee(NamedTuple):
    network: Any  # for callbacks, and for its public members
    executor: Executor
    read: Callable[..., Data]  # as `Reader.data`
    chunk_size: int  # for a query
    model: Callable[[], Model[Any]]  # as it is now, since callbacks may change it
    # As "state/<node>", after so many steps: (batch, n), or (steps, batch, n) for the last steps.
    outputs: Callable[[Batch, int | None], dict[str, Array]]
    # One update, whose result is its energy. `attempt` only queues it, and gives NaN if it was
    # refused and not made; `update` raises the reason.
    attempt: Callable[[Batch, int | None, TrainingStep], Array]
    update: Callable[[Batch, int | None, TrainingStep], float]
    snapshot: Callable[[], Snapshot]
    restore: Callable[[Progress], None]
    settings: Mapping[str, Any]  # what else an update depends on, which a resumed run must keep
    energy: Callable[[Batch, int | None], float]  # the mean, of inputs with no targets
    wiring_for: Callable[[Batch], Wiring]  # with as many tokens as a batch has
    sequences: tuple[str, ...] = ()  # the inputs that are fed a frame a step
