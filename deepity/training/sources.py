"""Where the batches of `fit` come from."""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]

SAMPLED_ROWS = 1024  # that stand for data which would take too long to read in full


class Source(ABC):
    """Samples that are read on demand. `fit` shuffles them, resumes them and shares them out.

    `classes` may name the class that each number in Y stands for; and in X too, as for tokens,
    if `inputs_are_classes`. A network matches later sources to the first by those names.
    """

    classes: Sequence[str] = ()
    inputs_are_classes = False

    @abstractmethod
    def __len__(self) -> int:
        """The number of samples."""

    @abstractmethod
    def batches(self, rows: Iterable[Rows], seed: int) -> Iterator[tuple[Any, Any]]:
        """An (X, Y) for each array of sample numbers in `rows`, which may be read ahead.

        Whatever is random about a sample must depend on `seed` and its number alone.
        """

    def checksum(self) -> int | None:
        """A number that tells this data from any other, for resuming. Without one, `fit` reads
        and compares 1,024 of the samples."""
        return None


def spread(count: int, most: int = SAMPLED_ROWS) -> Rows:
    """The numbers of some samples, evenly spaced from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).astype(np.int64)


def in_parts(rows: Rows, size: int) -> list[Rows]:
    return [rows[first : first + size] for first in range(0, len(rows), size)]


def checksum_of(parts: Iterable[NDArray[Any] | bytes], total: int = 0) -> int:
    for part in parts:
        total = zlib.crc32(part if isinstance(part, bytes) else part.tobytes(), total)
    return total
