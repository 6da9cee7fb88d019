"""Arrays, sources and iterables of batches, each as an epoch of this rank's shares."""

from __future__ import annotations

import math
import numbers
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from contextlib import closing, nullcontext, suppress
from itertools import islice
from typing import Any

import numpy as np

from deepity.runtime.inputs import Batch, Data, sample_count, samples_in
from deepity.runtime.ranks import Ranks, Share
from deepity.runtime.samples import Frames
from deepity.training.sources import Rows, Source

GATHERED_AT_ONCE = 2**17  # elements: enough to repay the call, and few enough to stay in cache
FINGERPRINTED_ROWS = 16

Read = Callable[[Any, Any], Data]
Shares = Generator[tuple[Batch, Share], None, None]


class Feed(ABC):
    batches: int | None  # in an epoch, where that is known
    identity: dict[str, Any]  # what every rank, and a resumed run, must agree on
    is_random = False  # whether an epoch depends on its seed

    @abstractmethod
    def epoch(self, number: int = 0, seed: int = 0, start: int = 0) -> Shares:
        """This rank's share of each batch from `start` on."""

    def checksum(self) -> int | None:
        """Of every value, where all of them are at hand."""
        return None


def feed_of(read: Read, X: Any, Y: Any, size: int, shuffle: bool, ranks: Ranks) -> Feed:
    """`read` checks an X and a Y against the network."""
    if Y is not None and (isinstance(X, Source) or _is_stream(X)):
        raise TypeError(f"A {type(X).__name__} of batches brings its own targets: leave out Y.")
    if isinstance(X, Source):
        return SourceFeed(read, X, size, shuffle, ranks)
    if Y is None and (_is_stream(X) or _lists_batches(read, X)):
        return IterableFeed(read, X, ranks)
    return ArrayFeed(read(X, Y), size, shuffle, ranks)


class _NumberedFeed(Feed):
    """Samples that can be asked for by number."""

    def __init__(self, rows: int, size: int, shuffle: bool, ranks: Ranks) -> None:
        self.rows, self.size, self.shuffle, self.ranks = rows, size, shuffle, ranks
        self.batches = math.ceil(rows / size)
        self.identity = {"number of rows": rows, "batch_size": size, "shuffle": shuffle}

    def _plan(self, seed: int, start: int) -> Iterator[tuple[Rows, Share]]:
        order = np.arange(self.rows)
        if self.shuffle:
            np.random.default_rng(seed).shuffle(order)
        for first in range(start * self.size, self.rows, self.size):
            batch = order[first : first + self.size]
            share = self.ranks.share_of(len(batch))
            yield batch[share.samples], share


class ArrayFeed(_NumberedFeed):
    def __init__(self, data: Data, size: int, shuffle: bool, ranks: Ranks) -> None:
        super().__init__(data.count, size, shuffle, ranks)
        data.require_finite()
        self.identity["data"] = _fingerprint(data)
        data.make_resident()
        self.data, self.is_random = data, shuffle

    def epoch(self, number: int = 0, seed: int = 0, start: int = 0) -> Shares:
        elements = GATHERED_AT_ONCE * self.data.workspace.queue_depth
        plan = self._plan(seed, start)
        while block := list(islice(plan, 1 + elements // (self.size * self.data.sample_elements))):
            gathered, first = self.data.take(np.concatenate([rows for rows, _ in block])), 0
            for rows, share in block:
                yield samples_in(gathered, slice(first, first + len(rows))), share
                first += len(rows)

    def checksum(self) -> int:
        size = 1 + GATHERED_AT_ONCE // self.data.sample_elements
        return _checksum(batch for _, batch in self.data.chunks(size))


class SourceFeed(_NumberedFeed):
    is_random = True

    def __init__(self, read: Read, source: Source, size: int, shuffle: bool, ranks: Ranks) -> None:
        if not len(source):
            raise ValueError(f"This {type(source).__name__} has no rows.")
        super().__init__(len(source), size, shuffle, ranks)
        self.read, self.source = read, source

    def epoch(self, number: int = 0, seed: int = 0, start: int = 0) -> Shares:
        plan = list(self._plan(seed, start))
        pairs = self.source.batches((rows for rows, _ in plan), seed)
        with closing(pairs) if isinstance(pairs, Generator) else nullcontext():
            for index, (pair, (rows, share)) in enumerate(zip(pairs, plan, strict=True), start):
                batch = _checked(self.read, pair, index).take()
                if sample_count(batch) != len(rows):
                    raise ValueError(
                        f"{type(self.source).__name__} gave {sample_count(batch)} rows for batch "
                        f"{index}, but was asked for {len(rows)}."
                    )
                yield batch, share


class IterableFeed(Feed):
    """Batches that come in an order of their own, such as a PyTorch DataLoader's."""

    def __init__(self, read: Read, pairs: Iterable[Any], ranks: Ranks) -> None:
        self.read, self.pairs, self.ranks = read, pairs, ranks
        self.sampler = getattr(pairs, "sampler", None)
        self.batches = None
        with suppress(TypeError):  # a DataLoader has __len__ even where its data has no length
            self.batches = len(pairs) if isinstance(pairs, Sized) else None
        self.identity = {"number of batches": self.batches}

    def epoch(self, number: int = 0, seed: int = 0, start: int = 0) -> Shares:
        if set_epoch := getattr(self.sampler, "set_epoch", None):
            set_epoch(number)
        index = -1
        for index, pair in enumerate(self.pairs):
            if index >= start:
                yield self._share(_checked(self.read, pair, index), index)
        if index < 0:
            raise ValueError(f"The {type(self.pairs).__name__} gave no batches in epoch {number}.")
        self._agree(None, index + 1)

    def checksum(self) -> int | None:
        if not isinstance(self.pairs, list | tuple):
            return None
        return _checksum(_checked(self.read, x, i).take() for i, x in enumerate(self.pairs))

    def _share(self, data: Data, index: int) -> tuple[Batch, Share]:
        if getattr(self.sampler, "num_replicas", 1) == self.ranks.size > 1:
            self._agree("a share", index)
            sizes = self.ranks.gather(data.count)
            return data.take(), Share(sum(sizes[: self.ranks.rank]), data.count, sum(sizes))
        if self.ranks.size > 1:
            self._agree(_fingerprint(data), index)
        share = self.ranks.share_of(data.count)
        return data.take(share.samples), share

    def _agree(self, batch: Any, index: int) -> None:
        if len(set(self.ranks.gather(batch))) > 1:
            raise ValueError(
                f"The ranks differ at batch {index}. Each takes its own rows of the same batch, so "
                "shuffle with one seed on all of them, or give the DataLoader a DistributedSampler."
            )


def _is_stream(X: Any) -> bool:
    """Whether X can be iterated, and is nothing that could be an array."""
    is_array = isinstance(X, list | tuple | range | str | Mapping) or hasattr(X, "shape")
    return isinstance(X, Iterable) and not is_array


def _lists_batches(read: Read, X: Any) -> bool:
    """Whether X is a list of batches, as opposed to a list of samples."""
    if not isinstance(X, list | tuple) or not X:
        return False
    if is_pair(X[0]) or isinstance(X[0], Mapping):
        return True
    are_batches = getattr(X[0], "ndim", 0) > 1 and not read(X[0], None).is_single
    if are_batches and isinstance(X, tuple) and len(X) == 2:
        raise TypeError(
            "X is a pair of arrays. If they are X and Y, unpack them: fit(*pair). If they are two "
            "batches, put them in a list."
        )
    return are_batches


def is_pair(item: Any) -> bool:
    """Whether this is (X, Y) or (X,), as opposed to an X made of lists."""
    if not isinstance(item, list | tuple) or len(item) not in (1, 2):
        return False
    if isinstance(item, tuple):
        return not isinstance(item[0], numbers.Number)
    return getattr(item[0], "ndim", 0) > 0 or isinstance(item[0], Mapping | Frames)


def _checked(read: Read, item: Any, index: int) -> Data:
    try:
        if isinstance(item, list | tuple) and len(item) > 2 and is_pair(item[:2]):
            raise ValueError(f"A batch must be (X, Y) or X, but this one has {len(item)} parts.")
        data = read(*(*item, None)[:2]) if is_pair(item) else read(item, None)
        data.require_finite()
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"In batch {index}: {error}") from error
    return data


def _fingerprint(data: Data) -> int:
    """A checksum of a few rows, spread through the data."""
    rows = np.linspace(0, data.count - 1, min(data.count, FINGERPRINTED_ROWS)).astype(np.int64)
    return _checksum([data.take(rows)])


def _checksum(batches: Iterable[Batch]) -> int:
    total = 0
    for batch in batches:
        for x in batch.values():
            total = zlib.crc32(x.tobytes(), total)
    return total
