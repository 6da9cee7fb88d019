"""Showing how far `fit` has got."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from deepity.runtime.ranks import Ranks
from deepity.training.places import Place


class Report:
    """One that shows nothing."""

    def batches(self, count: int) -> None:
        pass

    def epoch(self, number: int, metrics: Mapping[str, float]) -> None:
        pass

    def close(self) -> None:
        pass


class Bar(Report):
    def __init__(self, total: int | None, done: int) -> None:
        from tqdm.auto import tqdm

        self.bar = tqdm(total=total, initial=done, unit="batch")

    def batches(self, count: int) -> None:
        self.bar.update(count)

    def epoch(self, number: int, metrics: Mapping[str, float]) -> None:
        self.bar.set_postfix(metrics, refresh=False)

    def close(self) -> None:
        self.bar.close()


class Lines(Report):
    """For MPI jobs. Some launchers wait for the end of a line, and serve no rank meanwhile."""

    def __init__(self, epochs: int) -> None:
        self.epochs = epochs

    def epoch(self, number: int, metrics: Mapping[str, float]) -> None:
        values = ", ".join(f"{name}={x:.4g}" for name, x in metrics.items())
        sys.stderr.write(f"epoch {number}/{self.epochs}: {values}\n")


def report_for(shown: bool, ranks: Ranks, epochs: int, batches: int | None, place: Place) -> Report:
    if not shown or ranks.rank:
        return Report()
    if ranks.size > 1:
        return Lines(epochs)
    return Bar(batches and epochs * batches, place.epoch * (batches or 0) + place.batch)
