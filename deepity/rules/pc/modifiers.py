"""Parts that change how states settle. Any of them combine."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from deepity.compiler.trace import ops
from deepity.compiler.trace.batch import per_sample, spread, variable, zero_samples
from deepity.compiler.trace.context import outside_layers
from deepity.compiler.trace.tensor import Tensor, Tensors
from deepity.errors import one_of
from deepity.graphs.graph import Edge
from deepity.rules.delays import Slot, aged, slots_for
from deepity.rules.pc.energy import NetworkEnergy
from deepity.rules.pc.solvers import Move, Solver
from deepity.rules.pc.start import noise

# One step of an optimiser: from gradients and the variables changed so far, their new values.
Optimize = Callable[[Tensors, Tensors], Tensors]
Memory = dict[Any, Tensor]

_EXCESS, _OVERSHOT = ("excess",), ("overshot",)  # tuples cannot clash with a node's name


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

    def probed(self, step: Step, position: Tensors) -> Tensors:
        """Where the pulls are taken."""
        return position

    def pulls(
        self, step: Step, energy: NetworkEnergy, position: Tensors, nodes: list[str]
    ) -> Tensors | None:
        """What moves these nodes, in place of the energy's gradient."""
        return None

    def move(self, step: Step, name: str, state: Tensor, displacement: Tensor) -> Tensor:
        """How far a node moves, given how far it would. The first is given the pull."""
        return displacement


class _Slots(dict[str, Tensor]):
    def __missing__(self, slot: str) -> Tensor:
        raise ValueError(f"The solver has no slot {slot!r}. Declare it, as in slots = ({slot!r},).")


@dataclass(frozen=True)
class Solving(Modifier):
    """A solver's part in each step."""

    solver: Solver

    def first_memory(self, energy: NetworkEnergy, start: Tensors) -> Memory:
        slots = ((name, slot) for name in energy.settling for slot in self.solver.slots)
        return {key: ops.zeros_like(start[key[0]]) for key in slots}

    def probed(self, step: Step, position: Tensors) -> Tensors:
        if type(self.solver).lookahead is Solver.lookahead:
            return position
        moves = (self._move(step, name, position[name]) for name in step.energy.settling)
        return position | {x.node: x.state + self.solver.lookahead(x) for x in moves}

    def move(self, step: Step, name: str, state: Tensor, displacement: Tensor) -> Tensor:
        move = self._move(step, name, state)
        with outside_layers():
            displacement = self.solver.displacement(move, displacement)
        if not isinstance(displacement, Tensor):
            raise TypeError(f"A solver's displacement must return an array, not {displacement!r}.")
        for slot, x in move.memory.items():
            step.memory[name, one_of("slot", slot, self.solver.slots)] = x
        return displacement

    def _move(self, step: Step, name: str, state: Tensor) -> Move:
        memory = _Slots((slot, step.memory[name, slot]) for slot in self.solver.slots)
        rate, depth = step.energy.rate(name, state), len(step.energy.settling)
        return Move(name, state, rate, spread(step.number, state), memory, depth)


class Overshoots(Modifier):
    """Notes the samples for which plain descent may have taken too long a step. It goes first.

    A step multiplies the pull along each curvature c by 1 - rate c, which is below -1 where it is
    unstable. So while no step changes the pull by more than its length, such directions hold under
    half of it. A node whose pull turns back is noted too, since a larger one could hide that.
    """

    def first_memory(self, energy: NetworkEnergy, start: Tensors) -> Memory:
        pulls: Memory = {name: ops.zeros_like(start[name]) for name in energy.settling}
        return pulls | {_EXCESS: zero_samples(()), _OVERSHOT: zero_samples(())}

    def observe(self, step: Step, states: Tensors) -> None:
        self._close(step.memory, step.number)

    def move(self, step: Step, name: str, state: Tensor, displacement: Tensor) -> Tensor:
        self._compare(step.memory, name, displacement)
        return displacement

    def found(self, memory: Memory, steps: Tensor, last_pulls: Tensors) -> Tensor:
        """1 for each such sample, once settling has ended."""
        memory = dict(memory)
        self._close(memory, steps)
        for name in (x for x in last_pulls if x in memory):
            self._compare(memory, name, last_pulls[name])
        self._close(memory, steps + 1)
        return memory[_OVERSHOT]

    def _compare(self, memory: Memory, name: str, pull: Tensor) -> None:
        along, memory[name] = per_sample(pull * memory[name]), pull
        # |pull - before|^2 - |before|^2
        memory[_EXCESS] += per_sample(ops.square(pull)) - 2 * along
        memory[_OVERSHOT] |= along < 0

    def _close(self, memory: Memory, pulls_seen: Tensor) -> None:
        memory[_OVERSHOT] |= (memory[_EXCESS] > 0) & (pulls_seen > 1)
        memory[_EXCESS] = zero_samples(())


@dataclass(frozen=True)
class Langevin(Modifier):
    """Adds scale sqrt(2 rate) of standard noise. At scale 1 the states sample exp(-F)."""

    scale: float
    descends = False

    def move(self, step: Step, name: str, state: Tensor, displacement: Tensor) -> Tensor:
        size = ops.sqrt(2 * step.energy.rate(name, state))
        return displacement + self.scale * size * noise(step.energy, name, step.number)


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
