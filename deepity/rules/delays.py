"""Delay lines: the earlier values of states, for the edges that read them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from deepity.compiler.trace.tensor import Tensor


class Slot(NamedTuple):
    """A stored value of a node: its newest, or the one from `age` timesteps before that."""

    node: str
    age: int = 0

    @property
    def key(self) -> str | tuple[str, int]:
        return (self.node, self.age) if self.age else self.node

    @property
    def argument(self) -> str:
        return f"state/{self.age}/{self.node}"


def slots_for(reads: Iterable[tuple[str, int]]) -> list[Slot]:
    """What must be stored for each (node, lag) to be read, which is from `Slot(node, lag - 1)`."""
    depths: dict[str, int] = {}
    for node, lag in reads:
        depths[node] = max(lag, depths.get(node, 0))
    return [Slot(node, age) for node, depth in depths.items() for age in range(depth)]


def aged(stored: Mapping[Slot, Tensor]) -> dict[Slot, Tensor]:
    """The slots other than the newest, one timestep later."""
    return {slot: stored[Slot(slot.node, slot.age - 1)] for slot in stored if slot.age}
