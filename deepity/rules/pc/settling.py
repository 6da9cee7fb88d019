"""Settling: the states move down the energy, in the order that the schedule gives."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

from deepity.compiler.trace import ops
from deepity.compiler.trace.batch import argument, spread, sum_of_all, zero_samples
from deepity.compiler.trace.loops import Scan
from deepity.compiler.trace.tensor import Tensor, Tensors
from deepity.graphs.schedules import Schedule
from deepity.rules.pc.energy import NetworkEnergy
from deepity.rules.pc.modifiers import Memory, Modifier, Step

_RUNNING, _STEPS = ("running",), ("steps",)  # tuples cannot clash with a node's name


@dataclass(frozen=True)
class Settling:
    """How settling ended. `energy` scores `states`, and has any weights that changed."""

    energy: NetworkEnergy
    states: Tensors
    steps: Tensor  # for each sample, as is `converged`
    records: Tensors  # what was `observed` at the start of each step
    memories: list[Memory]  # each modifier's
    _start: Tensors
    _seen: NetworkEnergy  # as a further step would see it, from this position
    _position: Tensors
    _running: Tensor | None  # if samples could stop early

    @cached_property
    def pulls(self) -> Tensors:
        """The gradient that remains on each free node. Most programs never ask for it."""
        return self._seen.descent(self._position, self._seen.free)

    @property
    def converged(self) -> Tensor:
        if self._running is not None:
            return 1 - self._running
        return 1 - _is_unsettled(self._seen, self._position, self.pulls, self._start)


def settle(
    energy: NetworkEnergy,
    schedule: Schedule,
    start: Tensors,
    modifiers: Sequence[Modifier] = (),
    least_steps: int | None = None,
    record: bool = False,
    disturbance: Mapping[str, Tensor] = {},
    keeps_changes: bool = False,
) -> Settling:
    """Run the call's `steps` steps at its `inference_rate`. A solver is among the modifiers.

    After `least_steps`, if given, a sample stops once no element of its gradient exceeds the
    call's `tol`. `disturbance` shifts a node's starting value, and each new one.
    """
    loop = Scan(keeps_changes=keeps_changes)
    memories = [modifier.first_memory(energy, start) for modifier in modifiers]
    first = _shifted(energy.position(start), disturbance)

    def packed(position: Tensors, memories: list[Memory]) -> dict[Hashable, Tensor]:
        values: dict[Hashable, Tensor] = {name: position[name] for name in energy.free}
        return values | {(i, key): x for i, each in enumerate(memories) for key, x in each.items()}

    def unpacked(values: Mapping[Hashable, Tensor]) -> tuple[NetworkEnergy, Tensors, list[Memory]]:
        position = first | {name: values[name] for name in energy.free}
        recalled = [{key: values[i, key] for key in each} for i, each in enumerate(memories)]
        seen = energy
        for modifier, memory in zip(modifiers, recalled, strict=True):
            seen = modifier.reshaped(seen, position, memory)
        return seen, position, recalled

    counters: dict[Hashable, Tensor] = {_RUNNING: zero_samples(()) + 1, _STEPS: zero_samples(())}
    carried = loop.carry(packed(first, memories) | counters)
    seen, position, recalled = unpacked(carried)
    seen, position = seen.during(loop, position)
    scoring, states = seen.at(position)
    watched = observed(scoring, states) if record else {}
    records = {key: loop.record(x.reshape(None, -1)) for key, x in watched.items()}
    steps = [Step(scoring, loop.step, memory) for memory in recalled]
    parts = list(zip(modifiers, steps, strict=True))
    for modifier, step in parts:
        modifier.observe(step, states)
    position, pulls = _sweep(seen, schedule, position, parts, disturbance)

    following, running = packed(position, recalled), carried[_RUNNING]
    taken = carried[_STEPS] + running
    if least_steps is not None:
        following = {k: ops.where(spread(running, x), x, carried[k]) for k, x in following.items()}
        running = running & (_is_unsettled(seen, position, pulls, start) | (taken < least_steps))
    following |= {_RUNNING: running, _STEPS: taken}
    final = loop.close(following, None if least_steps is None else running)

    seen, position, recalled = unpacked(final)
    seen = replace(seen, step=argument("steps"))
    still_running = None if least_steps is None else final[_RUNNING]
    return Settling(
        *seen.at(position), final[_STEPS], records, recalled, start, seen, position, still_running
    )


def observed(energy: NetworkEnergy, states: Tensors) -> Tensors:
    """Each "state/<node>", and each term's "error/<number>" and "energy/<number>"."""
    values = {f"state/{name}": energy.value(name, states) for name in (*states, *energy.watched)}
    for index, term in enumerate(energy.terms):
        values[f"error/{index}"] = energy.error(term, states)
        values[f"energy/{index}"] = energy.total(states, [term])
    return values


def _sweep(
    energy: NetworkEnergy,
    schedule: Schedule,
    position: Tensors,
    modifiers: Sequence[tuple[Modifier, Step]],
    disturbance: Mapping[str, Tensor],
) -> tuple[Tensors, Tensors]:
    """One timestep: the new position, and the pull that moved each node."""
    pulls: Tensors = {}
    for group in energy.groups(schedule):
        probed = position
        for modifier, step in modifiers:
            probed = modifier.probed(step, probed)
        own = (modifier.pulls(step, energy, probed, group) for modifier, step in modifiers)
        pulls |= next((x for x in own if x), {}) or energy.descent(probed, group)
        moved = {}
        for name in group:
            if name in energy.followers:
                value = energy.followed(name, position)
            else:
                displacement = pulls[name]
                for modifier, step in modifiers:
                    displacement = modifier.move(step, name, position[name], displacement)
                value = position[name] + displacement
                value = energy.proximal(name, value, energy.rate(name, value))
            value = energy.changed(name, value + disturbance.get(name, 0.0))
            moved[name] = energy.holding(name, position[name], value)
        position = position | moved
    return position, pulls


def _shifted(position: Tensors, disturbance: Mapping[str, Tensor]) -> Tensors:
    return position | {name: position[name] + shift for name, shift in disturbance.items()}


def _tolerance(clamped: Iterable[Tensor]) -> Tensor:
    """Each sample's `tol`. The default one shrinks with data that is smaller than 1."""
    sizes = (ops.max(ops.max(abs(x), tuple(range(2, x.ndim))), 1) for x in clamped)
    size = reduce(ops.maximum, sizes, zero_samples(()))
    return argument("tol") * ops.where(
        argument("tol_is_default") & (size > 0) & (size < 1), size, 1
    )


def _is_unsettled(
    energy: NetworkEnergy, position: Tensors, pulls: Tensors, start: Tensors
) -> Tensor:
    tol = _tolerance(start[name] for name in energy.clamped)
    return sum_of_all(abs(x) > spread(tol, x) for x in energy.unopposed(position, pulls)) > 0
