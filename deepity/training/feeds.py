"""Arrays, sources and iterables of batches, each as an epoch of this rank's shares."""

from __future__ import annotations

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import closing, nullcontext, suppress
from itertools import islice
from typing import Any

import numpy as np

from deepity.graphs.interventions import intervention_arguments
from deepity.runtime.inputs import Batch, Data, samples_in
from deepity.runtime.ranks import Ranks, Share
from deepity.runtime.sample_weights import add_weights, checked_weights
from deepity.training.batches import Read, checked, gives_batches, is_streamed
from deepity.training.pytorch import in_batches, is_indexed, is_torch, samples_of, shuffles
from deepity.training.sources import Rows, Source, checksum_of, in_parts, spread
from deepity.training.streams import Stream

GATHERED_AT_ONCE = 2**17  # elements: enough to repay the call, and few enough to stay in cache
FINGERPRINTED_ROWS = 16
LONE_ROW = (
    "The last batch has one row, from which BatchNorm cannot learn, so it is left out. Choose "
    "another batch size, or give fit the arrays or the Dataset."
)

Shares = Generator[tuple[Batch, Share], None, None]


class Feed(ABC):
    batches: int | None  # in an epoch, where that is known
    identity: dict[str, Any]  # what every rank, and a resumed run, must agree on
    is_random = False  # whether an epoch depends on its seed
    needs_two_rows = False  # in every batch
    stream: Stream | None = None  # where the batches may not be the same if they are read again

    def avoid_lone_row(self) -> None:
        """For a network that cannot learn from a last batch of one row."""
        self.needs_two_rows = True

    @abstractmethod
    def epoch(self, number: int = 0, seed: int = 0, start: int = 0) -> Shares:
        """This rank's share of each batch from `start` on."""

    @abstractmethod
    def contents(self) -> dict[str, Any]:
        """Checksums that tell it from other data. It has none if only an epoch would show."""


def feed_of(
    read: Read, X: Any, Y: Any, size: int, shuffle: bool, ranks: Ranks, weights: Any = None
) -> Feed:
    """`read` checks an X and a Y against the network."""
    if Y is not None and is_streamed(X):
        raise TypeError(f"A {type(X).__name__} of batches brings its own targets: leave out Y.")
    X = in_batches(X, size) if is_torch(X, "Dataset") else X
    if isinstance(X, Source):
        return SourceFeed(read, X, size, shuffle, ranks, weights)
    if Y is not None or not gives_batches(read, X):
        return ArrayFeed(read(X, Y), size, shuffle, ranks, weights)
    if weights is not None:
        raise ValueError("sample_weight needs samples with numbers: arrays, a source or a Dataset.")
    return IterableFeed(read, X, ranks)


class _NumberedFeed(Feed):
    """Samples that can be asked for by number."""

    batches: int

    def __init__(self, rows: int, size: int, shuffle: bool, ranks: Ranks, weights: Any) -> None:
        self.rows, self.size, self.shuffle, self.ranks = rows, size, shuffle, ranks
        self.batches = math.ceil(rows / size)
        self.identity = {"number of rows": rows, "batch_size": size, "shuffle": shuffle}
        self.weights = None if weights is None else checked_weights(weights, rows)
        if self.weights is not None and not self.weights.any():
            raise ValueError(
                "sample_weight is 0 in every row, so nothing would be learned. Give some row a "
                "weight above 0."
            )
        self.identity["sample_weight"] = (
            None if self.weights is None else checksum_of([self.weights.astype(np.float32)])
        )

    def avoid_lone_row(self) -> None:
        """It joins the batch before."""
        if self.rows > self.size and self.rows % self.size == 1:
            self.batches = self.rows // self.size

    def _plan(self, seed: int, start: int) -> Iterator[tuple[Rows, Share]]:
        order = np.arange(self.rows)
        if self.shuffle:
            np.random.default_rng(seed).shuffle(order)
        for index in range(start, self.batches):
            is_last = index == self.batches - 1
            batch = order[index * self.size : None if is_last else (index + 1) * self.size]
            share = self.ranks.share_of(len(batch))
            yield batch[share.samples], share


class ArrayFeed(_NumberedFeed):
    def __init__(self, data: Data, size: int, shuffle: bool, ranks: Ranks, weights: Any) -> None:
        super().__init__(data.count, size, shuffle, ranks, weights)
        add_weights(data, self.weights).require_finite()
        self.identity |= _interventions(data) | {"data": _fingerprint(data)}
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

    def contents(self) -> dict[str, Any]:
        size = 1 + GATHERED_AT_ONCE // self.data.sample_elements
        return {"checksum of the data": _checksum(batch for _, batch in self.data.chunks(size))}


class SourceFeed(_NumberedFeed):
    is_random = True

    def __init__(
        self, read: Read, source: Source, size: int, shuffle: bool, ranks: Ranks, weights: Any
    ) -> None:
        if not len(source):
            raise ValueError(f"This {type(source).__name__} has no rows.")
        super().__init__(len(source), size, shuffle, ranks, weights)
        self.read, self.source = read, source

    def epoch(self, number: int = 0, seed: int = 0, start: int = 0) -> Shares:
        plan = list(self._plan(seed, start))
        with closing(
            read_rows(self.read, self.source, [x for x, _ in plan], seed, start)
        ) as batches:
            for data, (rows, share) in zip(batches, plan, strict=True):
                weights = None if self.weights is None else self.weights[rows]
                yield add_weights(data, weights).take(), share

    def contents(self) -> dict[str, Any]:
        (first,) = read_rows(self.read, self.source, [np.arange(min(self.size, self.rows))])
        if (checksum := self.source.checksum()) is not None:
            return _interventions(first) | {"content of the data": checksum}
        return _interventions(first) | _repeatable(
            lambda: _sampled(self.read, self.source, self.size)
        )


class IterableFeed(Feed):
    """Batches that come in an order of their own, such as a PyTorch DataLoader's."""

    def __init__(self, read: Read, pairs: Iterable[Any], ranks: Ranks) -> None:
        self.read, self.pairs, self.ranks = read, pairs, ranks
        self._stream = Stream(read, pairs)
        self.stream = None if isinstance(pairs, list | tuple) else self._stream
        self.batches = None
        with suppress(TypeError):  # a DataLoader has __len__ even where its data has no length
            self.batches = len(pairs) if isinstance(pairs, Sized) else None
        self.identity = {"number of batches": self.batches}
        if is_torch(pairs, "DataLoader"):
            self.identity["batch_size"] = getattr(pairs, "batch_size", None)

    def epoch(self, number: int = 0, seed: int = 0, start: int = 0) -> Shares:
        index, stream = start, self._stream.epoch(number, start)
        for data in stream:
            batch, share = self._share(data, index)
            # Any other batch of one row is refused, so nothing is lost by looking ahead.
            if self.needs_two_rows and share.whole == 1 and index and next(stream, None) is None:
                warnings.warn(LONE_ROW, stacklevel=1)
                break
            yield batch, share
            index += 1
        self._agree(None, index)

    def contents(self) -> dict[str, Any]:
        if self.stream is None:
            batches = (data.take() for data in self._stream.epoch(0, 0))
            return {"checksum of the data": _checksum(batches)}
        loader: Any = self.pairs
        if not (self.batches and is_indexed(loader)):
            return {}

        def checksums() -> dict[str, int]:
            source = samples_of(loader)
            chosen = {"samples": checksum_of([repr(source.keys).encode()])}
            return chosen | _sampled(self.read, source, loader.batch_size or 1)

        return _repeatable(checksums) | {"shuffle": shuffles(loader)}

    def _share(self, data: Data, index: int) -> tuple[Batch, Share]:
        sampler = getattr(self.pairs, "sampler", None)
        if getattr(sampler, "num_replicas", 1) == self.ranks.size > 1:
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


def read_rows(
    read: Read, source: Source, plan: list[Rows], seed: int = 0, start: int = 0
) -> Generator[Data, None, None]:
    pairs = source.batches(iter(plan), seed)
    with closing(pairs) if isinstance(pairs, Generator) else nullcontext():
        for index, (pair, rows) in enumerate(zip(pairs, plan, strict=True), start):
            data = checked(read, pair, index)
            if data.count != len(rows):
                raise ValueError(
                    f"{type(source).__name__} gave {data.count} rows for batch {index}, but was "
                    f"asked for {len(rows)}."
                )
            yield data


def _sampled(read: Read, source: Source, size: int) -> dict[str, int]:
    """A checksum of each of the source's arrays, over samples spread through it."""
    sums: dict[str, int] = {}
    for data in read_rows(read, source, in_parts(spread(len(source)), size)):
        sums |= {key: checksum_of([x], sums.get(key, 0)) for key, x in data.take().items()}
    return sums


def _repeatable(checksums: Callable[[], dict[str, int]]) -> dict[str, Any]:
    """What changes from one reading to the next is random, and says nothing of the data."""
    steady = dict(sorted(checksums().items() & checksums().items()))
    return {"content of the data": steady}


def _interventions(data: Data) -> dict[str, int]:
    """Their keys say where they act, and how."""
    batch = data.take(spread(data.count, FINGERPRINTED_ROWS))
    parts = [(key.encode(), batch[key]) for key in intervention_arguments(batch)]
    return {"list of interventions": checksum_of(x for part in parts for x in part)}


def _fingerprint(data: Data) -> int:
    """A checksum of a few rows, spread through the data."""
    return _checksum([data.take(spread(data.count, FINGERPRINTED_ROWS))])


def _checksum(batches: Iterable[Batch]) -> int:
    return checksum_of(x for batch in batches for x in batch.values())
