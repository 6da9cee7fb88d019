"""The training loop."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from deepity.errors import one_of, real_number, whole_number
from deepity.interrupts import HeldInterrupt
from deepity.runtime.inputs import Batch
from deepity.runtime.ranks import ALONE, Ranks, TrainingStep, launched_ranks
from deepity.training.feeds import Feed, IterableFeed, Shares, feed_of
from deepity.training.lr_schedules import LRSchedule, as_lr_schedule
from deepity.training.reports import Report, report_for
from deepity.training.resuming import Bookmark, History, Place, require_same
from deepity.training.trainee import Trainee
from deepity.training.validation import validated, validation_feed

__all__ = ["Callback", "History", "fit"]

Callback = Callable[[Any, History], bool | None]


def fit(
    net: Trainee,
    X: Any,
    Y: Any = None,
    epochs: int = 1,
    steps: int | None = None,
    initial_lr: float | None = None,
    decay_rate: float = 1.0,
    shuffle: bool = True,
    *,
    batch_size: int | None = None,
    validation: Any = None,
    lr_schedule: str | LRSchedule | None = None,
    callbacks: Sequence[Callback] = (),
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: float | None = None,
    progress: bool = True,
    parallel: bool = True,
) -> History:
    """Train for some epochs, and return each one's energy and validation metrics.

    X is an array, a `Source`, or an iterable of (X, Y) batches; `validation` is (X, Y) or either
    of the last two. The rate starts at `initial_lr`, or the network's own, and is multiplied by
    `decay_rate` after each epoch and by `lr_schedule` throughout. Each callback gets the network
    and the history after an epoch, and stops training by returning True.

    `checkpoint` is a file, saved after each epoch, on Ctrl-C and every `checkpoint_every`
    seconds (300). If it exists, training goes on from it. Under `mpiexec` the ranks share each
    batch, unless `parallel` is False.
    """
    for name, flag in (("shuffle", shuffle), ("progress", progress), ("parallel", parallel)):
        one_of(f"value for {name}", flag, (True, False))
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise TypeError(f"callbacks must be a list of functions, not {callbacks!r}.")
    if checkpoint is None and checkpoint_every is not None:
        raise ValueError("checkpoint_every needs checkpoint=, the file to save to.")
    epochs = whole_number("epochs", epochs)
    size = net.network.batch_size if batch_size is None else whole_number("batch_size", batch_size)
    initial_lr = None if initial_lr is None else real_number("initial_lr", initial_lr)
    decay_rate, schedule = real_number("decay_rate", decay_rate), as_lr_schedule(lr_schedule)

    ranks = launched_ranks() if parallel else ALONE
    with ranks.failing_together():
        feed = feed_of(partial(net.read, to_learn=True), X, Y, size, bool(shuffle), ranks)
        held_out = None if validation is None else validation_feed(net, validation, ranks)
        _check_iterables(feed, held_out, epochs, batch_size, lr_schedule)
        settings = {
            **feed.identity,
            **net.settings,
            "steps": steps,
            "initial_lr": initial_lr,
            "decay_rate": decay_rate,
            "lr_schedule": tuple(round(schedule(x), 9) for x in (0.01, 0.1, 0.4, 0.9)),
            "use of validation": held_out is not None,
        }
        first, *others = ranks.gather(settings | {"epochs": epochs})
        for rank, theirs in enumerate(others, 1):
            require_same(first, theirs, f"Rank {rank} differs from rank 0")
        if checkpoint is not None and not ranks.rank:
            settings["checksum of the data"] = feed.checksum()
        bookmark = Bookmark(net, checkpoint, checkpoint_every, settings, ranks)
        place = bookmark.open(
            net.network.learning_rate if initial_lr is None else initial_lr, epochs
        )
        report = report_for(progress, ranks, epochs, feed.batches, place)
        with closing(bookmark), closing(report):
            parts = (feed, held_out, ranks, bookmark, place, report)
            _Loop(net, *parts, epochs, decay_rate, schedule, steps).run(callbacks)
    return place.history


def _check_iterables(
    feed: Feed, held_out: Feed | None, epochs: int, batch_size: int | None, lr_schedule: Any
) -> None:
    if isinstance(feed, IterableFeed) and batch_size is not None:
        raise ValueError("batch_size= does not apply to an X that already comes in batches.")
    if feed.batches is None and lr_schedule is not None:
        raise ValueError("lr_schedule needs an X with a len(), to know how much is left to do.")
    for what, each in (("X", feed), ("validation", held_out)):
        if epochs > 1 and isinstance(each, IterableFeed) and isinstance(each.pairs, Iterator):
            raise ValueError(
                f"{what} is an iterator, which one epoch would use up. For {epochs} epochs give "
                "a list, a DataLoader, or another object that can be iterated again."
            )


@dataclass
class _Loop:
    net: Trainee
    feed: Feed
    held_out: Feed | None
    ranks: Ranks
    bookmark: Bookmark
    place: Place
    report: Report
    epochs: int
    decay_rate: float
    schedule: LRSchedule
    steps: int | None

    def run(self, callbacks: Sequence[Callback]) -> None:
        place = self.place
        while not (place.owes_callbacks and self._stopped_by(callbacks)):
            if place.epoch == self.epochs:
                return
            with HeldInterrupt() as interrupt:
                if self._train_epoch(interrupt):
                    self._close_epoch()
                    place.owes_callbacks = bool(callbacks)
                self.bookmark.save(place)

    def _train_epoch(self, interrupt: HeldInterrupt) -> bool:
        """Whether it got to the end."""
        place, self._clock = self.place, time.perf_counter()
        if place.seed is None:
            place.seed = int(self.net.executor.rng.integers(2**63)) if self.feed.is_random else 0
        with closing(self.feed.epoch(place.epoch, place.seed, place.batch)) as shares:
            while self._train_on(shares):
                self._count_time()
                if interrupt.pending:
                    return False
                if self.bookmark.is_due:
                    self.bookmark.save(place)
        return True

    def _train_on(self, shares: Shares) -> int:
        """Take as many steps as the device can queue, and tell how many there were."""
        net, place = self.net, self.place
        depth = net.executor.workspace.queue_depth if self.ranks.size == 1 else 1
        queued = []
        for index, (batch, share) in enumerate(islice(shares, depth), place.batch):
            step = TrainingStep(self._rate(index), self.ranks, share)
            update = net.attempt if depth > 1 else net.update
            queued.append((batch, step, self._taking(update, batch, step)))
        for batch, step, outcome in queued:
            if math.isnan(energy := float(outcome)):  # refused, and so not made
                energy = self._taking(net.update, batch, step)
            place.energy += energy * step.share.whole
            place.rows += step.share.whole
            place.last_rate = step.learning_rate
        place.batch += len(queued)
        self.report.batches(len(queued))
        return len(queued)

    def _taking(self, update: Callable[..., Any], batch: Batch, step: TrainingStep) -> Any:
        executor = self.net.executor
        with executor.lock:
            energy = update(batch, self.steps, step)
            executor.is_trained = True
        return energy

    def _rate(self, batch: int) -> float:
        epoch = self.place.epoch
        done = (epoch + (batch + 0.5) / (self.feed.batches or math.inf)) / self.epochs
        factor = self.schedule(done)
        if not 0 <= factor < math.inf:
            raise ValueError(f"lr_schedule({done:g}) gave {factor}, but must give 0 or more.")
        return self.place.rate * self.decay_rate**epoch * float(factor)

    def _count_time(self) -> None:
        before, self._clock = self._clock, time.perf_counter()
        self.place.seconds += self._clock - before

    def _close_epoch(self) -> None:
        place = self.place
        metrics = {"energy": place.energy / place.rows}
        if self.held_out is not None:
            metrics |= validated(self.net, self.held_out, self.ranks)
        self.report.epoch(place.epoch + 1, metrics)
        self._count_time()
        place.close_epoch(metrics | {"learning_rate": place.last_rate, "seconds": place.seconds})

    def _stopped_by(self, callbacks: Sequence[Callback]) -> bool:
        """A run that they stop still owes them the call, so that resuming it asks them again."""
        own_rate = self.net.network.learning_rate
        stops = [callback(self.net.network, self.place.history) for callback in callbacks]
        if any(self.ranks.gather(any(map(_is_true, stops)))):
            return True
        if self.net.network.learning_rate != own_rate:
            self.place.rate = self.net.network.learning_rate
        self.place.owes_callbacks = False
        self.bookmark.save(self.place)
        return False


def _is_true(answer: Any) -> bool:
    """Any library's True, and not whatever else a logging call happens to return."""
    return "bool" in str(getattr(answer, "dtype", type(answer).__name__)) and bool(answer)
