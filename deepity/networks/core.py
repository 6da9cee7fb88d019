"""The heart of every network: its options, its variables on a device, and its compiled programs."""

from __future__ import annotations

import math
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from deepity.backends.base import Array, Backend, Runner, Workspace
from deepity.errors import one_of, whole_number
from deepity.graphs.graph import Graph
from deepity.graphs.schedules import Schedule
from deepity.graphs.wiring import Wiring
from deepity.memory import require_memory
from deepity.networks.devices import backend_for
from deepity.program.batch import HASH_RANGE
from deepity.program.program import Program
from deepity.rules.optimizers import as_optimizer
from deepity.rules.options import Options, distribution
from deepity.training.ranks import ALONE, Turn

DTYPES = ("float32", "float64", "mixed")

OptionsT = TypeVar("OptionsT", bound=Options)


class Core(ABC, Generic[OptionsT]):
    _options_type: type[OptionsT]
    _default_options: ClassVar[dict[str, Any]] = {}
    _default_schedule: ClassVar[str] = "tree"

    _turn: Turn | None = None  # set, under the lock, for each step of `fit`
    _columns: Mapping[str, tuple[str, ...]] = {}  # for each node that learned from a table

    def __init__(
        self,
        wiring: Wiring,
        schedule: str | None,
        device: str | Backend,
        dtype: Any,
        fuse: bool,
        batch_size: int,
    ) -> None:
        self.wiring = wiring
        schedule = self._default_schedule if schedule is None else schedule
        self.schedule = Schedule(schedule, wiring, self._influences())
        self.dtype = one_of(
            "dtype", dtype if isinstance(dtype, str) else np.dtype(dtype).name, DTYPES
        )
        self.fuse = one_of("value for fuse", fuse, (True, False))
        self.batch_size = whole_number("batch_size", batch_size)
        self.device = device
        self.options = self._options_type.named(self._default_options)
        self._workspace = self._new_workspace(device)
        self._lock = threading.RLock()
        self._runners: dict[Hashable, Runner] = {}
        self._rng = np.random.default_rng()
        self._has_weights = self._configured = self._trained = False
        self._require_memory(copies=1)
        _NETWORKS.add(self)

    @abstractmethod
    def _influences(self) -> Iterable[tuple[str, str, int | None]]:
        """Which states' updates read which: see `Schedule`."""

    @property
    def graph(self) -> Graph:
        """A copy of the network's graph."""
        return self.wiring.graph.copy()

    def configure(self, **options: Any) -> Self:
        """Choose how the network learns, draw its weights, and return it."""
        with self._lock:
            if self._trained:
                raise RuntimeError(
                    "This network has been trained or loaded, and configure would erase its "
                    "weights. Use the set_ methods, or reinitialize() first."
                )
            before = self.options
            unstated = self._default_options if self._configured else vars(before)
            self._use(self._options_type.named(unstated | options))
            try:
                self.reinitialize(self.options.seed)
            except BaseException:
                self._use(before)
                raise
            self._configured = True
        return self

    def reinitialize(self, seed: int | None = None) -> Self:
        """Draw new weights and forget all training. Without a seed, the random stream goes on."""
        with self._lock:
            # The weights, their transposes, their gradients and the optimiser's slots.
            self._require_memory(copies=3 + len(as_optimizer(self.options.optimizer).slots))
            if seed is not None:
                self._rng = np.random.default_rng(whole_number("seed", seed, least=0))
            workspace = self._new_workspace(self.device)
            for name, array in self._initial_variables().items():
                workspace.write(name, array)
            self._workspace, self._runners, self._columns = workspace, {}, {}
            self._has_weights, self._trained = True, False
        return self

    @property
    def learning_rate(self) -> float:
        return self.options.learning_rate

    def set_learning_rate(self, rate: float) -> None:
        self.options = self.options.with_rate("learning_rate", rate)

    def set_use_cross_entropy(self, use: bool = True) -> None:
        self._use(replace(self.options, use_cross_entropy=use))

    def _use(self, options: OptionsT) -> None:
        """Take on options that change the programs."""
        with self._lock:
            self.options, self._runners = options, {}

    def _new_workspace(self, device: str | Backend) -> Workspace:
        workspace = backend_for(device, self.fuse).workspace(self.dtype)
        workspace.row_orders = self.wiring.row_orders
        return workspace

    def _initial_variables(self) -> dict[str, NDArray[Any]]:
        chosen = distribution(self.options.dist) if self.options.dist else None
        return {
            key: np.broadcast_to(
                (chosen if chosen and p.is_weight else p.init)(self._rng, p.shape), p.shape
            )
            for key, p in self.wiring.parameters.items()
        }

    def _require_memory(self, copies: int) -> None:
        count = sum(math.prod(p.shape) for p in self.wiring.parameters.values())
        size = copies * count * self._workspace.dtype.itemsize
        require_memory(f"A network of {count:,} weights", size, "Make its layers narrower.")

    def _ready(self) -> Workspace:
        """The workspace, with default weights if the network was never configured."""
        with self._lock:
            if not self._has_weights:
                self.reinitialize()
            return self._workspace

    def _noise_keys(self, rows: int) -> Array:
        """Two random whole numbers for each row, whichever rank has it."""
        with self._lock:
            self._ready()
            share = self._turn.share if self._turn else ALONE.share_of(rows)
            keys = self._rng.integers(HASH_RANGE, size=(share.whole, 2))
        return keys[share.rows].astype(self._workspace.dtype)

    def _run(
        self, key: Hashable, build: Callable[[], Program], arguments: dict[str, Any]
    ) -> dict[str, Array]:
        """Run the program that `build` traces, compiling it on the first call with this key."""
        with self._lock:
            ranks, arguments["learning_rate"] = ALONE, self.options.learning_rate
            if self._turn:
                arguments["learning_rate"], ranks, arguments["share"] = self._turn
                key = key if ranks is ALONE else (ranks, key)
            runner = self._runners.get(key)
            if runner is None:
                workspace = self._ready()
                runner = self._runners[key] = ranks.runner(workspace, build)
            return runner(arguments)


def _renew_locks() -> None:
    """A lock that another thread held at a fork would never be released in the child."""
    for net in _NETWORKS:
        net._lock = threading.RLock()


_NETWORKS: weakref.WeakSet[Core[Any]] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
