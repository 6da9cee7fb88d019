"""Schedules: which timestep each read comes from, and how long signals then take."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from deepity.errors import one_of
from deepity.graphs.wiring import Wiring

SCHEDULES = ("tree", "chain")

# (a, b, lag): b's update reads a as it was `lag` timesteps ago. None leaves the lag to the order.
Influence = tuple[str, str, int | None]


class Schedule:
    """The order in which a network's states move within one timestep.

    In a "tree" they all move at once, reading the previous timestep. In a "chain" they move in
    topological order, and each reads the newest values.
    """

    def __init__(self, name: str, wiring: Wiring, influences: Iterable[Influence]) -> None:
        self.name = one_of("schedule", name, SCHEDULES)
        self.wiring = wiring
        self.order = [state for state in wiring.states if state not in wiring.inputs]
        turn = {
            state: index for index, group in enumerate(self.groups(self.order)) for state in group
        }
        resolved = (
            (a, b, int(turn.get(a, -1) >= turn[b]) if lag is None else lag)
            for a, b, lag in influences
            if b in turn
        )
        self.reads = list(dict.fromkeys(resolved))
        self._from_inputs = [self._shortest_lags(name, 0) for name in wiring.inputs]
        for output in wiring.outputs if wiring.inputs and not wiring.lesions else ():
            if not any(output in reached for reached in self._from_inputs):
                raise ValueError(
                    f"No input reaches the output {output!r}. Connect it to one of "
                    f"{list(wiring.inputs)}, directly or through other nodes."
                )

    def groups(self, states: Sequence[str]) -> list[list[str]]:
        """The states that move together, in turn."""
        return [[state] for state in states] if self.name == "chain" else [list(states)]

    def latency(self, a: str, b: str) -> float:
        """How many timesteps must run before a disturbance of `a` can change `b`.

        Both the stored value of `a` and each new one are disturbed. The count is structural:
        it is `math.inf` only where no path exists.
        """
        return self.latencies(a).get(one_of("state", b, self.wiring.states), math.inf)

    def latencies(self, a: str) -> dict[str, int]:
        """`latency(a, b)` for every `b` that `a` can reach."""
        return self._shortest_lags(one_of("state", a, self.wiring.states), 1)

    def steps_to_reach(self, state: str) -> int:
        """The timestep, from 1, by which every input that can reach `state` has done so."""
        return 1 + max((lags.get(state, 0) for lags in self._from_inputs), default=0)

    def _shortest_lags(self, a: str, least_first_lag: int) -> dict[str, int]:
        import networkx as nx

        paths: nx.MultiDiGraph[str] = nx.MultiDiGraph()
        paths.add_node(a)
        paths.add_weighted_edges_from(
            (source, target, max(lag, least_first_lag) if source == a else lag)
            for source, target, lag in self.reads
        )
        return {b: int(n) for b, n in nx.single_source_dijkstra_path_length(paths, a).items()}

    def __eq__(self, other: object) -> bool:
        return self is other or self.name == other

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        turns = (", ".join(group) for group in self.groups(self.order))
        lines = [f"  {number}. {turn}" for number, turn in enumerate(turns, 1)]
        return "\n".join([f"{self.name} schedule; each timestep updates", *lines])
