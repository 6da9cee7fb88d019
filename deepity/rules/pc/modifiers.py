"""Parts that change how states settle. Any of them combine."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from deepity.compiler.trace import ops
from deepity.compiler.trace.batch import argument, variable
from deepity.compiler.trace.tensor import Tensor, Tensors
from deepity.graphs.graph import Edge
from deepity.rules.delays import Slot, aged, slots_for
from deepity.rules.pc.energy import NetworkEnergy
from deepity.rules.pc.start import noise

# One step of an optimiser: from gradients and the variables changed so far, their new values.
Optimize = Callable[[Tensors, Tensors], Tensors]
Memory = dict[Any, Tensor]


@dataclass(frozen=True)
class Step:
    """One settling step, as a modifier sees it. What it writes to `memory` lasts to the next."""

    energy: NetworkEnergy
    number: Tensor
    memory: Memory


class Modifier:
    """Each method's default changes nothing."""

    # False if the energy may rise although settling is stable.
    descends = True

    def first_memory(self, energy: NetworkEnergy, start: Tensors) -> Memory:
        """The values that it carries from step to step, as they start."""
        return {}

    def reshaped(self, energy: NetworkEnergy, position: Tensors, memory: Memory) -> NetworkEnergy:
        """The energy that a step sees."""
        return energy

    def observe(self, step: Step, states: Tensors) -> None:
        """Called with the states at the start of each step."""

    def move(self, step: Step, name: str, displacement: Tensor) -> Tensor:
        """How far a node moves, given how far it would."""
        return displacement


@dataclass(frozen=True)
class Momentum(Modifier):
    """v = beta v + (1 - beta) d, starting from rest."""

    beta: float

    def first_memory(self, energy: NetworkEnergy, start: Tensors) -> Memory:
        return {name: ops.zeros_like(start[name]) for name in energy.free}

    def move(self, step: Step, name: str, displacement: Tensor) -> Tensor:
        step.memory[name] = self.beta * step.memory[name] + (1 - self.beta) * displacement
        return step.memory[name]


@dataclass(frozen=True)
class Langevin(Modifier):
    """Adds scale sqrt(2 rate) of standard noise. At scale 1 the states sample exp(-F)."""

    scale: float
    descends = False

    def move(self, step: Step, name: str, displacement: Tensor) -> Tensor:
        spread = ops.sqrt(2 * argument("inference_rate") * step.energy.mobility(name))
        return displacement + self.scale * spread * noise(step.energy, name, step.number)


@dataclass(frozen=True)
class Delays(Modifier):
    """Each edge reads, as a constant, what its source was that many steps ago."""

    lags: Mapping[Edge, int]
    descends = False

    def first_memory(self, energy: NetworkEnergy, start: Tensors) -> Memory:
        slots = slots_for((edge.source, lag) for edge, lag in self.lags.items())
        return {slot: start[slot.node] for slot in slots if slot.age}

    def reshaped(self, energy: NetworkEnergy, position: Tensors, memory: Memory) -> NetworkEnergy:
        stored = _with_newest(memory, position)
        reads = {edge.name: stored[Slot(edge.source, lag - 1)] for edge, lag in self.lags.items()}
        return replace(energy, fixed_reads=reads | dict(energy.fixed_reads))

    def observe(self, step: Step, states: Tensors) -> None:
        step.memory.update(aged(_with_newest(step.memory, states)))


def _with_newest(older: Memory, states: Tensors) -> dict[Slot, Tensor]:
    return older | {Slot(name): x for name, x in states.items()}


@dataclass(frozen=True)
class Incremental(Modifier):
    """Incremental PC (Salvatori et al., arXiv:2212.00720): the optimiser steps as the states do.

    Its memory is every variable that learning changes, starting from those already `changed`.
    """

    learn: Optimize
    changed: Mapping[str, Tensor]
    descends = False

    def first_memory(self, energy: NetworkEnergy, start: Tensors) -> Memory:
        learned = self.learn(energy.weights, {})
        return {name: self.changed.get(name, variable(name, x.dims)) for name, x in learned.items()}

    def reshaped(self, energy: NetworkEnergy, position: Tensors, memory: Memory) -> NetworkEnergy:
        return energy.with_weights(memory)

    def observe(self, step: Step, states: Tensors) -> None:
        step.memory.update(self.learn(step.energy.weight_gradients(states), step.memory))
