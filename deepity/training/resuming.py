"""The checkpoint that lets `fit` go on from where it had got to, and from nowhere else."""

from __future__ import annotations

import time
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

from deepity.checkpoints.files import (
    CheckpointError,
    FileInUseError,
    FilePath,
    checksum,
    location,
    read,
    refusing,
    write,
)
from deepity.checkpoints.networks import described, progress_in
from deepity.checkpoints.snapshots import Progress
from deepity.checkpoints.values import Decoder, Encoder
from deepity.errors import real_number
from deepity.runtime.ranks import Ranks
from deepity.training.agreement import built, chosen, difference, require_same
from deepity.training.generators import States
from deepity.training.places import Place
from deepity.training.streams import Stream, Trail
from deepity.training.trainee import Trainee

SECONDS_BETWEEN_SAVES = 300.0
ANOTHER_RUN = "it is from a different run, so delete it or give checkpoint= another path"

# For each network, checksums of the weights that `fit` last saved and of those that it left it
# with. An error or a second Ctrl-C leaves a network ahead of its file, but still on its run.
_LEFT_WITH: weakref.WeakKeyDictionary[Any, tuple[str, str]] = weakref.WeakKeyDictionary()


class Bookmark:
    """The checkpoint of one call of `fit`. Only the first rank touches the file."""

    def __init__(
        self,
        net: Trainee,
        path: FilePath | None,
        seconds: float | None,
        settings: Mapping[str, Any],
        stream: Stream | None,
        ranks: Ranks,
    ) -> None:
        self.net, self.settings, self.stream, self.ranks = net, settings, stream, ranks
        self.path, self.is_kept = None if ranks.rank else path, path is not None
        self.seconds = (
            SECONDS_BETWEEN_SAVES if seconds is None else real_number("checkpoint_every", seconds)
        )
        self._saved_at, self._saved_weights = time.monotonic(), ""
        self._origin: dict[str, Any] = {}  # what a script that runs again comes with
        # For a stream, which may not give an epoch's batches again: the run at that epoch's start.
        self._epoch_start: dict[str, Any] | None = None
        self._generators: States | None = None  # as a resumed stream's epoch begins with them
        if stream:
            stream.leaves_trail = self.path is not None

    def open(self, rate: float, epochs: int) -> Place:
        """Bring the network, on every rank, to where training starts or goes on from."""
        place = self.ranks.from_first(lambda: self._opened(rate, epochs))
        if self.ranks.size > 1:
            progress = self.ranks.from_first(lambda: self.net.snapshot().progress)
            generators = self.ranks.from_first(lambda: self._generators)
            if self.ranks.rank:
                self.net.restore(progress)
                if self.stream and generators:
                    self.stream.generators.restore(generators)
        return place

    def close(self) -> None:
        if self.path is not None:
            ours = self._weights(self.net.executor.read(self.net.model()))
            _LEFT_WITH[self.net.network] = self._saved_weights, ours

    @property
    def is_due(self) -> bool:
        return self.path is not None and time.monotonic() - self._saved_at >= self.seconds

    def save(self, place: Place) -> None:
        if self.path is None:
            return
        encoder, snapshot = Encoder(), self.net.snapshot()
        description, arrays = described(snapshot, encoder)
        weights = self._weights(arrays)
        is_arbitrary = not snapshot.progress.is_trained and description["options"]["seed"] is None
        self._origin = self._origin or {
            "first_options": chosen(description),
            "first_weights": None if is_arbitrary else weights,
        }
        description["fit"] = run = {
            "settings": encoder.fields(self.settings),
            **self._origin,
            "place": encoder.fields(vars(place)),
        }
        if self.stream:
            if not place.batch:
                self._note_epoch_start(snapshot.progress, place)
            marks = {
                "trail": vars(self.stream.trail),
                "generators": self.stream.generators.states(),
                "epoch_start": self._epoch_start if place.batch else None,
            }
            run["stream"] = encoder.fields(marks)
        try:
            write(self.path, description, arrays | encoder.arrays)
            self._saved_weights = weights
        except FileInUseError as error:  # nothing is lost, and the next save tries again
            warnings.warn(str(error), stacklevel=1)
        self._saved_at = time.monotonic()

    def _weights(self, variables: Mapping[str, Any]) -> str:
        return checksum("", {key: variables[key] for key in self.net.network.wiring.parameters})

    def _opened(self, rate: float, epochs: int) -> Place:
        path = self.path
        if path is not None and location(path).exists() and (place := self._resumed(path, epochs)):
            return place
        place = Place(rate)
        self.save(place)  # so that a path that cannot be written is found before any training
        return place

    def _resumed(self, path: FilePath, epochs: int) -> Place | None:
        """None where the file has no training in it yet."""
        saved, arrays = read(path)
        encoder = Encoder()
        ours, variables = described(self.net.snapshot(), encoder)
        with refusing(path):
            if "fit" not in saved:
                raise CheckpointError(
                    "it holds a network, but no run of fit to go on with. Open it with "
                    "deepity.load, and give checkpoint= another path."
                )
            decoder, run = Decoder(arrays, encoder.custom), saved["fit"]
            require_same(built(saved), built(ours), ANOTHER_RUN)
            place = Place(**decoder.fields(run["place"]))
            if place.epoch == place.batch == 0:
                return None
            require_same(run["settings"], encoder.fields(self.settings), ANOTHER_RUN)
            if difference(chosen(saved), chosen(ours)):
                require_same(run["first_options"], chosen(ours), ANOTHER_RUN)
            self._origin = {name: run.get(name) for name in ("first_options", "first_weights")}
            self._saved_weights = self._weights(arrays)
            self._require_weights_of_the_run(self._weights(variables))
            if place.epoch + (place.batch > 0) > epochs:
                raise CheckpointError(f"it is already past epochs={epochs}.")
            progress, marks = (
                progress_in(saved, arrays, decoder),
                decoder.fields(run.get("stream", {})),
            )
        if self.stream and marks and not self._finds_place(self.stream, marks, place, path):
            start = marks["epoch_start"]
            place, progress = Place(**start["place"]), Progress(**start["progress"])
        with refusing(path):
            self.net.restore(progress)
        self._epoch_start = marks.get("epoch_start")
        if not place.batch:
            self._note_epoch_start(progress, place)
        return place

    def _note_epoch_start(self, progress: Progress, place: Place) -> None:
        self._epoch_start = {"progress": vars(progress), "place": {**vars(place)}}

    def _require_weights_of_the_run(self, ours: str) -> None:
        """Those that it began with, that it saved, or that it left this network with."""
        first, saved = self._origin["first_weights"], self._saved_weights
        is_as_new = first is None and not self.net.executor.is_trained
        if is_as_new or ours in (first, saved) or _LEFT_WITH.get(self.net.network) == (saved, ours):
            return
        raise CheckpointError(
            "this network's weights are neither those that its run began with nor those that it "
            "saved, and resuming would erase them. Give checkpoint= another path, or resume with "
            "deepity.load's network."
        )

    def _finds_place(
        self, stream: Stream, marks: Mapping[str, Any], place: Place, path: FilePath
    ) -> bool:
        """Whether the stream can go on from there, and need not begin its epoch again."""
        trail, is_known = Trail(**marks["trail"]), "content of the data" in self.settings
        found = trail.checksum if is_known and not place.batch else stream.retrace(trail)
        is_same = found == trail.checksum
        # Other samples that come twice running are other data, and not chance.
        if not (is_same or is_known) and (stream.is_one_pass or stream.retrace(trail) == found):
            with refusing(path):
                raise CheckpointError(f"{ANOTHER_RUN}: the data is not the same.")
        self._generators = trail.generators if place.batch else marks["generators"]
        if not (is_same and place.batch):
            stream.generators.restore(self._generators)
        return is_same or not place.batch
