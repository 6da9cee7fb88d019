"""A network's variables on a device, its random stream, and its compiled programs."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepity.backends.base import Array, Backend, Runner, Workspace
from deepity.compiler.ir.node import tracing
from deepity.compiler.ir.program import Program
from deepity.compiler.trace.batch import HASH_RANGE
from deepity.compiler.trace.tensor import from_matrix, to_matrix
from deepity.errors import one_of, whole_number
from deepity.memory import require_memory
from deepity.optimizers.methods import as_optimizer
from deepity.optimizers.step import REGIME
from deepity.rules.lengths import Lengths, token_inputs
from deepity.rules.model import Model
from deepity.runtime.devices import backend_for
from deepity.runtime.gradients import Gradients, statistics_for
from deepity.runtime.ranks import ALONE, TrainingStep
from deepity.runtime.samples import real_array

DTYPES = ("float32", "float64", "mixed")
MOST_MODELS = 3  # whose programs are kept, so that going in and out of a lesion compiles nothing
# The states and weights of all the programs kept for fewer tokens, and what one counts for itself.
SHORT_ELEMENTS, LENGTH_OVERHEAD = 2**23, 2**15

# A function that traces a program, and what it takes after the model.
Recipe = tuple[Callable[..., Program], *tuple[Hashable, ...]]
Programs = tuple[Model[Any], dict[Hashable, Runner]]
Variables = dict[str, NDArray[Any]]


class Executor:
    def __init__(self, model: Model[Any], device: str | Backend, dtype: Any, fuse: bool) -> None:
        self.dtype = one_of(
            "dtype", dtype if isinstance(dtype, str) else np.dtype(dtype).name, DTYPES
        )
        self.fuse = one_of("value for fuse", fuse, (True, False))
        self.parameters, self._row_orders = model.wiring.parameters, model.wiring.row_orders
        self._weight_count = sum(math.prod(p.shape) for p in self.parameters.values())
        self._gradient_names = [(f"gradient/{k}", k, p.shape) for k, p in self.parameters.items()]
        self.token_inputs = token_inputs(model.wiring)
        self.lock = threading.RLock()
        self.rng = np.random.default_rng()
        self.has_weights = self.is_trained = False
        self.use(self.workspace_of({}, device), device)
        self._require_memory(copies=1)
        _EXECUTORS.add(self)

    # Variables

    def workspace_of(self, variables: Variables, device: str | Backend) -> Workspace:
        workspace = backend_for(device, self.fuse).workspace(self.dtype)
        workspace.row_orders = self._row_orders
        for name, array in variables.items():
            workspace.write(name, array)
        return workspace

    def use(self, workspace: Workspace, device: str | Backend) -> None:
        self.workspace, self.device = workspace, device
        # By signature. Each keeps its model, and so the objects that the signature names.
        self.programs: dict[str, Programs] = {}
        self._short: dict[tuple[str, Lengths], tuple[Programs, int]] = {}

    def initialize(self, model: Model[Any], seed: int | None = None) -> None:
        """Draw new weights. Without a seed, the random stream goes on."""
        # The weights, their transposes, their gradients and the optimiser's slots.
        self._require_memory(copies=3 + len(as_optimizer(model.options.optimizer).slots))
        if seed is not None:
            self.rng = np.random.default_rng(whole_number("seed", seed, least=0))
        self.use(self.workspace_of(model.initial_variables(self.rng), self.device), self.device)
        self.has_weights, self.is_trained = True, False
        if any(p.constraint for p in self.parameters.values()):
            self.run(model, (Model.constraining,), {"batch": 1, "steps": 0})

    def ready(self, model: Model[Any]) -> Workspace:
        """The workspace, with default weights if the network was never configured."""
        with self.lock:
            if not self.has_weights:
                self.initialize(model)
            return self.workspace

    def read(self, model: Model[Any], names: Mapping[Any, str] | None = None) -> dict[Any, Any]:
        """Copies of the variables of these names, under their keys; by default, of all."""
        with self.lock:
            workspace = self.ready(model)
            names = {name: name for name in workspace.shapes} if names is None else names
            return {key: workspace.read(name) for key, name in names.items()}

    def like_parameters(self, arrays: Mapping[str, Any]) -> Variables:
        """A user's weights or gradients, checked."""
        checked = {}
        for key, values in arrays.items():
            shape = self.parameters[one_of("weight", key, self.parameters)].shape
            with np.errstate(over="ignore"):
                checked[key] = real_array(repr(key), values).astype(self.workspace.dtype)
            if checked[key].shape != shape:
                raise ValueError(f"{key!r} must have shape {shape}, not {checked[key].shape}.")
            if not np.isfinite(checked[key]).all():
                raise ValueError(f"{key!r} has a value that is not finite.")
        return checked

    def gradients_in(self, results: Mapping[str, Array]) -> Gradients:
        """The results "gradient/<key>", in the shapes of those weights, and "statistic/<name>"."""
        to_numpy, dtype = self.workspace.to_numpy, self.workspace.dtype
        gradients, statistics = Gradients(), {}
        for name, key, shape in self._gradient_names:
            if name in results:
                gradients[key] = from_matrix(to_numpy(results[name]), shape).astype(dtype, "C")
        for name in results:
            if name.startswith("statistic/"):
                statistics[name.removeprefix("statistic/")] = to_numpy(results[name])
        gradients.statistics = statistics
        return gradients

    @property
    def is_scaled(self) -> bool:
        """Whether Adam's moments are kept in units, which every later step must then respect."""
        return REGIME in self.workspace.shapes

    def _require_memory(self, copies: int) -> None:
        count = self._weight_count
        size = copies * count * self.workspace.dtype.itemsize
        require_memory(f"A network of {count:,} weights", size, "Make its layers narrower.")

    # Programs

    def run(
        self,
        model: Model[Any],
        recipe: Recipe,
        arguments: dict[str, Any],
        step: TrainingStep | None = None,
    ) -> dict[str, Array]:
        """Run a program, compiling it on the first call with this model and recipe."""
        ranks, key = ALONE, recipe
        if step is None:
            arguments["learning_rate"] = model.options.learning_rate
        else:
            arguments["learning_rate"], ranks, arguments["share"] = step
            key = recipe if ranks is ALONE else (*recipe, ranks)
        with self.lock:
            signature = model.fixed_signature or model.signature
            _, runners = self.programs.get(signature) or self._admit(model)
            if self.token_inputs and (lengths := self.lengths_in(arguments)):
                model, runners = self._short_programs(model, lengths, arguments["batch"])
            runner = runners.get(key)
            if runner is None:
                with tracing():
                    program = self.workspace.optimized(recipe[0](model, *recipe[1:]))
                    runner = runners[key] = ranks.runner(self.workspace, program)
            return runner(arguments)

    def lengths_in(self, batch: Mapping[str, Any]) -> Lengths:
        """Of the inputs for which a batch has fewer tokens than the network was declared with."""
        lengths = []
        for name, (most, *features) in self.token_inputs.items():
            x = batch.get(f"clamp/{name}", batch.get(f"frames/{name}"))
            if x is not None and (length := x.shape[-1] // math.prod(features)) < most:
                lengths.append((name, length))
        return tuple(sorted(lengths))

    def apply(
        self, model: Model[Any], gradients: Mapping[str, Any], step: TrainingStep | None = None
    ) -> None:
        arrays = self.like_parameters(gradients)
        statistics = statistics_for(gradients, arrays, self.is_scaled)
        given = {f"gradient/{key}": to_matrix(x) for key, x in arrays.items()}
        given |= {f"statistic/{name}": x for name, x in statistics.items()}
        arguments = {name: x if x.size > 1 else x.item() for name, x in given.items()}
        matrices = tuple(
            (name, x.shape[::-1] if x.size > 1 else ()) for name, x in statistics.items()
        )
        recipe = type(model).applying, tuple(arrays), matrices
        self.run(model, recipe, arguments | {"batch": 1, "steps": 0}, step)
        self.is_trained = True

    def noise_keys(self, model: Model[Any], count: int, step: TrainingStep | None = None) -> Array:
        """Two random whole numbers for each sample, whichever rank has it."""
        share = step.share if step else ALONE.share_of(count)
        with self.lock:
            dtype = self.ready(model).dtype
            fractions = self.rng.random((share.whole, 2), np.float32)  # quicker than `integers`
            return (HASH_RANGE * fractions[share.samples]).astype(dtype)

    def _short_programs(self, model: Model[Any], lengths: Lengths, count: int) -> Programs:
        """Each length has buffers of its own, so those used longest ago make room."""
        key, kept = (model.signature, lengths), self._short
        programs, size = kept.pop(key) if key in kept else ((model.shortened(lengths), {}), 0)
        states = sum(math.prod(x.shape) for x in programs[0].wiring.nodes.values())
        kept[key] = programs, max(size, count * states + self._weight_count + LENGTH_OVERHEAD)
        while len(kept) > 2 and sum(size for _, size in kept.values()) > SHORT_ELEMENTS:
            del kept[next(iter(kept))]
        return programs

    def _admit(self, model: Model[Any]) -> Programs:
        self.ready(model)
        if len(self.programs) == MOST_MODELS:
            del self.programs[next(iter(self.programs))]
        return self.programs.setdefault(model.signature, (model, {}))


def _renew_locks() -> None:
    """A lock that another thread held at a fork would never be released in the child."""
    for executor in _EXECUTORS:
        executor.lock = threading.RLock()


_EXECUTORS: weakref.WeakSet[Executor] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
