"""An iterable of batches, and finding the place in it that an earlier process had reached."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from deepity.runtime.inputs import Data
from deepity.training.batches import Read, checked
from deepity.training.generators import Generators, States
from deepity.training.pytorch import set_epoch


@dataclass
class Trail:
    """What an epoch began from, and has given so far. Checkpoints hold these fields by name."""

    epoch: int
    generators: States
    batches: int = 0
    checksum: int = 0  # of its samples, in whichever order they came
    is_whole: bool = False


class Stream:
    """Once `leaves_trail` is set, `trail` follows the latest epoch."""

    def __init__(self, read: Read, pairs: Iterable[Any]) -> None:
        self.read, self.pairs, self.generators = read, pairs, Generators(pairs)
        self.leaves_trail, self.trail = False, Trail(0, {})
        self._retraced: Iterator[Data] | None = None

    @property
    def is_one_pass(self) -> bool:
        return isinstance(self.pairs, Iterator)

    def epoch(self, number: int, start: int) -> Iterator[Data]:
        retraced, self._retraced = self._retraced, None
        return retraced if retraced and start else islice(self._pass(number), start, None)

    def retrace(self, trail: Trail) -> int:
        """Read that epoch again as far as it got, and give the checksum of what came this time."""
        self.generators.restore(trail.generators)
        self._retraced = self._pass(trail.epoch)
        deque(islice(self._retraced, trail.batches + trail.is_whole), maxlen=0)
        return self.trail.checksum

    def _pass(self, number: int) -> Iterator[Data]:
        set_epoch(self.pairs, number)
        if self.leaves_trail:
            self.trail = Trail(number, self.generators.states())
        trail, index = self.trail, -1
        for index, pair in enumerate(self.pairs):
            data = checked(self.read, pair, index)
            if self.leaves_trail:
                trail.batches, trail.checksum = index + 1, trail.checksum + _unordered(data)
            yield data
        if index < 0:
            raise ValueError(f"The {type(self.pairs).__name__} gave no batches in epoch {number}.")
        trail.is_whole = True


def _unordered(data: Data) -> int:
    sums = [0] * data.count
    for x in data.take().values():
        samples = x.swapaxes(0, -2)
        sums = [zlib.crc32(sample.tobytes(), n) for sample, n in zip(samples, sums, strict=True)]
    return sum(sums)
