"""`fit`: its arguments, checked and put together as a loop."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from deepity.errors import one_of, real_number, whole_number
from deepity.runtime.ranks import ALONE, launched_ranks
from deepity.training.agreement import require_same_networks, require_same_ranks
from deepity.training.batches import adapted
from deepity.training.callbacks import BatchCallback, Callback, require_functions
from deepity.training.classes import Renumbering, class_names
from deepity.training.feeds import Feed, IterableFeed, feed_of
from deepity.training.loop import Loop
from deepity.training.lr_schedules import LRSchedule, as_lr_schedule
from deepity.training.places import History
from deepity.training.pytorch import is_torch, shuffles
from deepity.training.reports import report_for
from deepity.training.resuming import Bookmark
from deepity.training.trainee import Trainee
from deepity.training.validation import Metric, Validation, named_metrics

__all__ = ["Callback", "History", "fit"]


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
    sample_weight: Any = None,
    validation: Any = None,
    metrics: Mapping[str, Metric] | Sequence[Metric] = (),
    lr_schedule: str | LRSchedule | None = None,
    callbacks: Sequence[Callback] = (),
    batch_callbacks: Sequence[BatchCallback] = (),
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: float | None = None,
    progress: bool = True,
    parallel: bool = True,
) -> History:
    """Train for some epochs, and return each one's energy and validation metrics.

    X is an array, a `Source`, a PyTorch Dataset, or an iterable of (X, Y) batches. `validation`
    is (X, Y) or any of those, and `metrics` adds functions of its (outputs, targets).
    `sample_weight` multiplies each training sample's energy.

    The rate starts at `initial_lr`, or the network's own, and is multiplied by `decay_rate` after
    each epoch and by `lr_schedule` throughout. `callbacks` get the network and the history after
    each epoch, and `batch_callbacks` the network and a dict of numbers after each batch. Either
    stops training by returning True.

    `checkpoint` is a file, saved after each epoch, on Ctrl-C and every `checkpoint_every`
    seconds (300). If it exists, training goes on from it. Under `mpiexec` the ranks share each
    batch, unless `parallel` is False.
    """
    for name, flag in (("shuffle", shuffle), ("progress", progress), ("parallel", parallel)):
        one_of(f"value for {name}", flag, (True, False))
    require_functions("callbacks", callbacks)
    require_functions("batch_callbacks", batch_callbacks)
    if checkpoint is None and checkpoint_every is not None:
        raise ValueError("checkpoint_every needs checkpoint=, the file to save to.")
    if checkpoint is not None and net.network.wiring.lesions:
        raise RuntimeError(
            "checkpoint= cannot record a lesion. Leave out checkpoint=, and call net.save(path) "
            "after the `with` block."
        )
    if (metrics := named_metrics(metrics)) and validation is None:
        raise ValueError("metrics needs validation=, the data to compute them on.")
    epochs = whole_number("epochs", epochs)
    size = net.network.batch_size if batch_size is None else whole_number("batch_size", batch_size)
    initial_lr = None if initial_lr is None else real_number("initial_lr", initial_lr)
    decay_rate, schedule = real_number("decay_rate", decay_rate), as_lr_schedule(lr_schedule)

    ranks = launched_ranks() if parallel else ALONE
    with ranks.failing_together():
        require_same_networks(net, ranks)
        classes = ranks.from_first(lambda: net.network.classes or class_names(X))
        Renumbering(X, classes, "X").require_known()
        read = adapted(partial(net.read, to_learn=True), net, X, classes, "X")
        feed = feed_of(read, X, Y, size, bool(shuffle), ranks, sample_weight)
        if net.model().needs_two_samples:
            feed.avoid_lone_row()
        scored = (
            None if validation is None else Validation(net, validation, metrics, classes, ranks)
        )
        _check_batching(X, feed, batch_size, shuffle, lr_schedule)
        _check_passes({"X": feed, "validation": scored.feed if scored else None}, epochs)
        settings = {
            **feed.identity,
            **net.settings,
            "steps": steps,
            "initial_lr": initial_lr,
            "decay_rate": decay_rate,
            "lr_schedule": tuple(round(schedule(x), 9) for x in (0.01, 0.1, 0.4, 0.9)),
            "use of validation": scored is not None,
            "set of metrics": tuple(metrics),
        }
        used = {"use of callbacks": (bool(callbacks), bool(batch_callbacks))}
        require_same_ranks(settings | used | {"epochs": epochs}, ranks)
        if checkpoint is not None and not ranks.rank:
            settings |= feed.contents() | {"validation data": scored and scored.feed.contents()}
        bookmark = Bookmark(net, checkpoint, checkpoint_every, settings, feed.stream, ranks)
        place = bookmark.open(
            net.network.learning_rate if initial_lr is None else initial_lr, epochs
        )
        report = report_for(progress, ranks, epochs, feed.batches, place)
        with closing(bookmark), closing(report):
            Loop(
                *(net, feed, classes, scored, ranks, bookmark, place, report),
                *(epochs, decay_rate, schedule, steps, callbacks, batch_callbacks),
            ).run()
    return place.history


def _check_batching(
    X: Any, feed: Feed, batch_size: int | None, shuffle: bool, lr_schedule: Any
) -> None:
    if isinstance(feed, IterableFeed) and batch_size is not None and not is_torch(X, "Dataset"):
        raise ValueError("batch_size= does not apply to an X that already comes in batches.")
    if not shuffle and shuffles(X):
        raise ValueError("shuffle=False cannot stop a DataLoader from shuffling: tell it instead.")
    if feed.batches is None and lr_schedule is not None:
        raise ValueError("lr_schedule needs an X with a len(), to know how much is left to do.")


def _check_passes(feeds: Mapping[str, Feed | None], epochs: int) -> None:
    for what, feed in feeds.items():
        if epochs > 1 and feed and feed.stream and feed.stream.is_one_pass:
            raise ValueError(
                f"{what} is an iterator, which one epoch would use up. For {epochs} epochs give "
                "a list, a DataLoader, or another object that can be iterated again."
            )
