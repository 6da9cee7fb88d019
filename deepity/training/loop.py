"""The training loop."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

from deepity.interrupts import HeldInterrupt
from deepity.runtime.inputs import Batch
from deepity.runtime.ranks import Ranks, TrainingStep
from deepity.training.callbacks import BatchCallback, Callback, stopped_by
from deepity.training.classes import Names
from deepity.training.feeds import Feed, Shares
from deepity.training.lr_schedules import LRSchedule
from deepity.training.places import Place
from deepity.training.reports import Report
from deepity.training.resuming import Bookmark
from deepity.training.trainee import Trainee
from deepity.training.validation import Validation


@dataclass
class Loop:
    net: Trainee
    feed: Feed
    classes: Names
    validation: Validation | None
    ranks: Ranks
    bookmark: Bookmark
    place: Place
    report: Report
    epochs: int
    decay_rate: float
    schedule: LRSchedule
    steps: int | None
    callbacks: Sequence[Callback]
    batch_callbacks: Sequence[BatchCallback]

    def run(self) -> None:
        place, self._has_begun = self.place, False
        while not self._stops_after_epoch() and place.epoch < self.epochs:
            with HeldInterrupt(wanted=self.bookmark.is_kept) as interrupt:
                if is_whole := self._train_epoch(interrupt):
                    self._close_epoch()
                    place.owes_callbacks = bool(self.callbacks)
                self.bookmark.save(place)
            if not is_whole:
                return

    def _train_epoch(self, interrupt: HeldInterrupt) -> bool:
        """Whether it got to the end."""
        place, self._clock = self.place, time.perf_counter()
        if place.seed is None:
            place.seed = int(self.net.executor.rng.integers(2**63)) if self.feed.is_random else 0
        if self._stops_after_batch():
            return False
        with closing(self.feed.epoch(place.epoch, place.seed, place.batch)) as shares:
            while self._train_on(shares):
                stops = self._stops_after_batch()
                self._count_time()
                if stops or interrupt.pending:
                    return False
                if self.bookmark.is_due:
                    self.bookmark.save(place)
        return True

    def _train_on(self, shares: Shares) -> int:
        """Take as many steps as the device can queue, and tell how many there were."""
        net, place = self.net, self.place
        waits = self.ranks.size > 1 or self.batch_callbacks
        depth = 1 if waits else net.executor.workspace.queue_depth
        queued = []
        for index, (batch, share) in enumerate(islice(shares, depth), place.batch):
            if not self._has_begun:
                self._begin(batch)
            step = TrainingStep(self._rate(index), self.ranks, share)
            update = net.attempt if depth > 1 else net.update
            queued.append((batch, step, self._taking(update, batch, step)))
        for batch, step, outcome in queued:
            if math.isnan(energy := float(outcome)):  # refused, and so not made
                energy = self._taking(net.update, batch, step)
            place.energy += energy * step.share.whole
            place.rows += step.share.whole
            place.last_rate, place.last_energy = step.learning_rate, energy
            place.owes_batch_callbacks = bool(self.batch_callbacks)
        place.batch += len(queued)
        place.step += len(queued)
        self.report.batches(len(queued))
        return len(queued)

    def _begin(self, batch: Batch) -> None:
        """Only a batch shows that the data suits the network, and whether it has targets."""
        if self.validation:
            self.validation.note_training_batch(batch)
        self.net.network.classes, self._has_begun = self.classes or None, True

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
        if self.validation:
            metrics |= self.validation.scores(self.steps)
        self.report.epoch(place.epoch + 1, metrics)
        self._count_time()
        place.close_epoch(metrics | {"learning_rate": place.last_rate, "seconds": place.seconds})

    def _stops_after_batch(self) -> bool:
        place = self.place
        if place.owes_batch_callbacks:
            place.owes_batch_callbacks = self._stopped_by(self.batch_callbacks, place.last_batch)
        return place.owes_batch_callbacks

    def _stops_after_epoch(self) -> bool:
        place = self.place
        if place.owes_callbacks and not self._stopped_by(self.callbacks, place.history):
            place.owes_callbacks = False
            self.bookmark.save(place)
        return place.owes_callbacks

    def _stopped_by(self, callbacks: Sequence[Callable[[Any, Any], Any]], news: Any) -> bool:
        return stopped_by(callbacks, self.net.network, news, self.place, self.ranks)
