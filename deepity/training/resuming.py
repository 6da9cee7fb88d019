"""How far `fit` has got, and the checkpoint that lets it go on from there."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from deepity.checkpoints.files import CheckpointError, checksum, location, read, refusing, write
from deepity.checkpoints.networks import described, progress_in
from deepity.checkpoints.values import Decoder, Encoder
from deepity.errors import real_number
from deepity.runtime.ranks import Ranks
from deepity.training.trainee import Trainee

SECONDS_BETWEEN_SAVES = 300.0

History = dict[str, list[float]]

# For each network and checkpoint, a checksum of the weights that `fit` last left it with.
_LEFT_WITH: weakref.WeakKeyDictionary[Any, dict[Path, str]] = weakref.WeakKeyDictionary()


@dataclass
class Place:
    """Checkpoints hold these fields by name. `rate` is the learning rate before any decay."""

    rate: float
    history: History = field(default_factory=dict)
    epoch: int = 0
    owes_callbacks: bool = False
    # The epoch under way: the seed of its order, and its totals so far.
    seed: int | None = None
    batch: int = 0
    rows: int = 0
    energy: float = 0.0
    seconds: float = 0.0
    last_rate: float = 0.0

    def close_epoch(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self.history.setdefault(name, []).append(value)
        vars(self).update(vars(Place(self.rate, self.history, self.epoch + 1)))


class Bookmark:
    """The checkpoint of one call of `fit`. Only the first rank touches the file."""

    def __init__(
        self,
        net: Trainee,
        path: str | os.PathLike[str] | None,
        seconds: float | None,
        settings: Mapping[str, Any],
        ranks: Ranks,
    ) -> None:
        self.net, self.settings, self.ranks = net, settings, ranks
        self.path = None if ranks.rank else path
        self.seconds = (
            SECONDS_BETWEEN_SAVES if seconds is None else real_number("checkpoint_every", seconds)
        )
        self._saved_at = time.monotonic()
        # Callbacks may change the options, so a script that runs again has the first ones.
        self._first_options: dict[str, Any] | None = None

    def open(self, rate: float, epochs: int) -> Place:
        """Bring the network, on every rank, to where training starts or goes on from."""
        place = self.ranks.from_first(lambda: self._opened(rate, epochs))
        if self.ranks.size > 1:
            progress = self.ranks.from_first(lambda: self.net.snapshot().progress)
            if self.ranks.rank:
                self.net.restore(progress)
        return place

    def close(self) -> None:
        if self.path is not None:
            _LEFT_WITH.setdefault(self.net.network, {})[location(self.path)] = self._weights()

    def _weights(self) -> str:
        return checksum("", self.net.network.state_dict())

    @property
    def is_due(self) -> bool:
        return self.path is not None and time.monotonic() - self._saved_at >= self.seconds

    def save(self, place: Place) -> None:
        if self.path is None:
            return
        encoder = Encoder()
        description, arrays = described(self.net.snapshot(), encoder)
        self._first_options = self._first_options or _chosen(description)
        description["fit"] = {
            "settings": encoder.fields(self.settings),
            "first_options": self._first_options,
            "place": encoder.fields(vars(place)),
        }
        write(self.path, description, arrays | encoder.arrays)
        self._saved_at = time.monotonic()

    def _opened(self, rate: float, epochs: int) -> Place:
        path = self.path
        if path is not None and location(path).exists() and (place := self._resumed(path, epochs)):
            return place
        place = Place(rate)
        self.save(place)  # so that a path that cannot be written is found before any training
        return place

    def _resumed(self, path: str | os.PathLike[str], epochs: int) -> Place | None:
        """None where the file is from a call with other settings that saved no training."""
        saved, arrays = read(path)
        encoder = Encoder()
        ours, _ = described(self.net.snapshot(), encoder)
        with refusing(path):
            if "fit" not in saved:
                raise CheckpointError(
                    "it holds a network, but no run of fit to go on with. Open it with "
                    "deepity.load, and give checkpoint= another path."
                )
            decoder, run = Decoder(arrays, encoder.custom), saved["fit"]
            lead = "it is from a different run, so delete it or give checkpoint= another path"
            require_same(_built(saved), _built(ours), lead)
            place = Place(**decoder.fields(run["place"]))
            try:
                require_same(run["settings"], encoder.fields(self.settings), lead)
                if not _agrees(_chosen(saved), _chosen(ours)):
                    require_same(run["first_options"], _chosen(ours), lead)
            except ValueError:
                if place.epoch == place.batch == 0:
                    return None
                raise
            left_with = _LEFT_WITH.get(self.net.network, {}).get(location(path))
            if self.net.executor.is_trained and left_with and left_with != self._weights():
                raise CheckpointError(
                    "this network's weights have changed since that run, and resuming would erase "
                    "them. Give checkpoint= another path, or resume with deepity.load's network."
                )
            if place.epoch + (place.batch > 0) > epochs:
                raise CheckpointError(f"it is already past epochs={epochs}.")
            self.net.restore(progress_in(saved, arrays, decoder))
        self._first_options = run["first_options"]
        return place


def require_same(theirs: Mapping[str, Any], ours: Mapping[str, Any], lead: str) -> None:
    for name, value in theirs.items():
        if not _agrees(value, ours.get(name)):
            values = f"{value!r} there and {ours.get(name)!r} here"
            detail = f" ({values})" if len(values) < 120 and name != "data" else ""
            raise ValueError(f"{lead}: the {name} is not the same{detail}.")


def _agrees(theirs: Any, ours: Any) -> bool:
    """Equality, except that ours may have fields that an earlier release did not write."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return all(name in ours and _agrees(x, ours[name]) for name, x in theirs.items())
    if isinstance(theirs, list) and isinstance(ours, list):
        return len(theirs) == len(ours) and all(map(_agrees, theirs, ours))
    return bool(theirs == ours)


def _built(description: Mapping[str, Any]) -> dict[str, Any]:
    names = ("network", "graph", "inputs", "outputs", "schedule", "dtype")
    return {name: description[name] for name in names}


def _chosen(description: Mapping[str, Any]) -> dict[str, Any]:
    return {**description["options"], "set of frozen edges": description["state"]["frozen"]}
