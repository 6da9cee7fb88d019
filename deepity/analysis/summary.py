"""A network as text."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from deepity.graphs.graph import Edge
from deepity.graphs.schedules import Schedule
from deepity.graphs.wiring import Wiring
from deepity.rules.model import Model


def summary(kind: str, model: Model[Any], steps: int | None) -> str:
    wiring, schedule, steps_to_learn = model.wiring, model.schedule, model.steps_for_gradients()
    counts = {name: _parameter_count(wiring, edge) for name, edge in wiring.edges.items()}

    def note(name: str) -> str:
        if name in wiring.cut:
            return "lesioned"
        if not counts[name]:
            return ""
        if steps_to_learn[name] == math.inf:
            return "no gradient"
        if steps is not None and steps < steps_to_learn[name]:
            return f"needs {steps_to_learn[name]} steps to learn"
        return "frozen" if name in model.frozen else ""

    edges = [["edge", "kind", "layers", "parameters", ""]]
    for name, edge in wiring.edges.items():
        layers = ", ".join(repr(x) for _, x in edge.layers)
        edges.append([name, _kind(edge), layers, f"{counts[name]:,}", note(name)])
    count = sum(math.prod(p.shape) for p in wiring.parameters.values() if not p.is_buffer)
    title = f"{kind}, {schedule.name} schedule, {count:,} parameters"
    return "\n\n".join([title, _states_table(schedule), table(edges)])


def _states_table(schedule: Schedule) -> str:
    wiring = schedule.wiring
    latencies = {name: schedule.latencies(name) for name in wiring.states}
    rows = [["state", "shape"]]
    rows[0] += [f"latency from {name}" for name in wiring.inputs]
    rows[0] += [f"latency to {name}" for name in wiring.outputs]
    for name in wiring.states:
        found = [latencies[x].get(name) for x in wiring.inputs]
        found += [latencies[name].get(y) for y in wiring.outputs]
        shape = " x ".join(map(str, wiring.nodes[name].shape))
        rows.append([name, shape, *("never" if n is None else str(n) for n in found)])
    return table(rows)


def _parameter_count(wiring: Wiring, edge: Edge) -> int:
    return sum(math.prod(wiring.parameters[key].shape) for key in wiring.keys_of(edge))


def _kind(edge: Edge) -> str:
    parts = ["feedback" if edge.feedback else "forward"]
    parts += [f"delay {edge.delay}"] if edge.delay else []
    parts += [f"error {edge.error!r}"] if edge.error else []
    parts += [f"weight {edge.weight:g}"] if edge.weight != 1 else []
    return ", ".join(parts)


def table(rows: Sequence[Sequence[str]], justify: Callable[[str, int], str] = str.ljust) -> str:
    """`justify` pads every column but the first."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ([name.ljust(first), *map(justify, cells, widths)] for name, *cells in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)
