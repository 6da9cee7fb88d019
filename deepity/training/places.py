"""How far `fit` has got."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

History = dict[str, list[float]]


@dataclass
class Place:
    """Checkpoints hold these fields by name. `rate` is the learning rate before any decay."""

    rate: float
    history: History = field(default_factory=dict)
    epoch: int = 0
    step: int = 0  # the number of batches in all the epochs so far
    # A run that callbacks stop still owes them the call, so that resuming it asks them again.
    owes_callbacks: bool = False
    owes_batch_callbacks: bool = False
    # The epoch under way: the seed of its order, and its totals so far.
    seed: int | None = None
    batch: int = 0
    rows: int = 0
    energy: float = 0.0
    seconds: float = 0.0
    last_rate: float = 0.0
    last_energy: float = 0.0

    def close_epoch(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self.history.setdefault(name, []).append(value)
        vars(self).update(vars(Place(self.rate, self.history, self.epoch + 1, self.step)))

    @property
    def last_batch(self) -> dict[str, float]:
        """As a batch callback is told of it."""
        return {
            "epoch": self.epoch,
            "step": self.step,
            "energy": self.last_energy,
            "learning_rate": self.last_rate,
        }
