"""Moving, copying and pickling a network, with all of its training state."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from deepity.backends.base import Backend
from deepity.graphs.wiring import Wiring
from deepity.networks.core import Core, OptionsT
from deepity.networks.flow import FlowTools
from deepity.networks.snapshot import Design, Progress
from deepity.networks.weights import Weights


class Copies(FlowTools, Weights[OptionsT]):
    # The attributes that copies and checkpoints keep, by their names in a file. Those are made
    # without a subclass's __init__, so its other attributes need defaults on the class.
    _saved: ClassVar[dict[str, str]] = {"frozen": "frozen", "columns": "_columns"}

    def to(self, device: str | Backend) -> Self:
        """Move the network, with its training state, and return it."""
        with self._lock:
            workspace = self._new_workspace(device)
            for name in self._workspace.shapes:
                workspace.write(name, self._workspace.read(name))
            self.device, self._workspace, self._runners = device, workspace, {}
        return self

    def with_schedule(self, schedule: str) -> Self:
        """The same network, with a copy of its weights and training state, on this schedule."""
        design = replace(self._design(), schedule=schedule)
        twin = self._assembled(design, self._progress(), self.device, self.fuse)
        vars(twin).update(copy.deepcopy(self._added_attributes(), {id(self): twin}))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        parts = self._design(), self._progress(), self.device, self.fuse
        return self._assembled, parts, self._added_attributes()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        with self._lock:
            twin = self._assembled(
                self._design(may_be_lesioned=True), self._progress(), self.device, self.fuse
            )
            twin._rewire(self.wiring, self.schedule)
        vars(twin).update(copy.deepcopy(self._added_attributes(), memo | {id(self): twin}))
        return twin

    def _added_attributes(self) -> dict[str, Any]:
        """The public attributes that a subclass or a user has added."""
        ours = ("wiring", "schedule", "dtype", "fuse", "batch_size", "device", "options", "frozen")
        return {name: x for name, x in vars(self).items() if name[0] != "_" and name not in ours}

    def _design(self, may_be_lesioned: bool = False) -> Design:
        wiring = self.wiring
        if wiring.cut and not may_be_lesioned:
            raise RuntimeError("This would lose the lesion. Do it outside the `with` block.")
        parts = (self.graph, wiring.inputs, wiring.outputs, wiring.layers)
        return Design(*parts, self.schedule.name, self.dtype, self.batch_size)

    def _progress(self) -> Progress:
        with self._lock:
            workspace = self._ready()
            return Progress(
                dict(vars(self.options)),
                {name: workspace.read(name) for name in workspace.shapes},
                self._rng.bit_generator.state,
                {name: copy.deepcopy(getattr(self, attr)) for name, attr in self._saved.items()},
                self._configured,
                self._trained,
            )

    @classmethod
    def _assembled(
        cls, design: Design, progress: Progress, device: str | Backend, fuse: bool
    ) -> Self:
        net = cls.__new__(cls)
        wiring = Wiring(design.graph, design.inputs, design.outputs, design.layers)
        Core.__init__(net, wiring, design.schedule, device, design.dtype, fuse, design.batch_size)
        net._restore(progress)
        return net

    def _restore(self, progress: Progress) -> None:
        """Nothing changes unless all of it fits this network."""
        options = self._options_type.named(dict(progress.options))
        attributes = {self._saved[name]: x for name, x in progress.attributes.items()}
        rng = np.random.default_rng()
        rng.bit_generator.state = progress.random_state
        for key, parameter in self.wiring.parameters.items():
            if progress.variables[key].shape != tuple(parameter.shape):
                raise ValueError(f"its {key!r} does not have the shape that its layer takes.")
        workspace = self._new_workspace(self.device)
        for name, array in progress.variables.items():
            workspace.write(name, array)
        with self._lock:
            vars(self).update(attributes)
            self.options, self._rng, self._workspace, self._runners = options, rng, workspace, {}
            self._has_weights = True
            self._configured, self._trained = progress.is_configured, progress.is_trained
