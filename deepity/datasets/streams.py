"""Images that are prepared in the background, a few batches ahead of the network."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepity.compiler.trace.tensor import Shape
from deepity.datasets.transforms import Transform
from deepity.errors import one_of, whole_number
from deepity.runtime.samples import real_array
from deepity.training.sources import Rows, Source, checksum_of

MOST_DEFAULT_WORKERS = 8
MOST_COLOURS = 4  # red, green, blue and alpha


class ImageStream(Source):
    """Labelled images for `fit`. `shape` is one transformed image's: a network's input_shape."""

    def __init__(
        self, labels: NDArray[Any], shape: Shape, transform: Transform | None, workers: int | None
    ) -> None:
        if not isinstance(transform, Transform | None):
            raise TypeError(f"transform must be a deepity.datasets.Transform, not {transform!r}.")
        self.labels, self.transform = labels, transform or Transform()
        self.shape = self.transform.shape(shape)
        default = min(os.cpu_count() or 1, MOST_DEFAULT_WORKERS)
        self.workers = default if workers is None else whole_number("workers", workers)

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, rows: Sequence[int] | Rows, seed: int = 0) -> tuple[NDArray[Any], NDArray[Any]]:
        """These samples, as one batch (X, y)."""
        labels = self.labels[np.asarray(rows)]
        rows = np.mod(rows, len(self))
        return self.transform(self._images(rows), rows, seed), labels

    def batches(self, rows: Iterable[Rows], seed: int) -> Iterator[tuple[Any, Any]]:
        from concurrent.futures import Future, ThreadPoolExecutor

        pool = ThreadPoolExecutor(self.workers, "deepity-images")
        ahead: deque[Future[tuple[Any, Any]]] = deque()
        try:
            for batch in rows:
                ahead.append(pool.submit(self.read, batch, seed))
                if len(ahead) > self.workers:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def checksum(self) -> int:
        recipe = repr((self.shape, self.transform, tuple(self.classes))).encode()
        return checksum_of(self._contents(), checksum_of([recipe, self.labels]))

    @abstractmethod
    def _contents(self) -> Iterator[NDArray[Any] | bytes]:
        """What tells its images from others."""

    @abstractmethod
    def _images(self, rows: Rows) -> NDArray[Any]:
        """These samples before the transform, as (rows, channels, height, width)."""


class ImageArrays(ImageStream):
    """Images in an array or a memory map, with their targets. Batches have their channels first.

    X is (N, channels, height, width), (N, height, width, channels) or (N, height, width). Where
    its shape does not show which, `channels` must say "first" or "last".
    """

    def __init__(
        self,
        X: Any,
        Y: Any,
        transform: Transform | None = None,
        *,
        channels: str | None = None,
        workers: int | None = None,
    ) -> None:
        images, labels = real_array("X", X), real_array("Y", Y)
        if images.ndim not in (3, 4) or labels.shape[:1] != images.shape[:1]:
            raise ValueError(
                "X must be (N, channels, height, width) and Y must have N rows, "
                f"but their shapes are {images.shape} and {labels.shape}."
            )
        one_of("place for channels", channels, (None, "first", "last"))
        if images.ndim == 3:
            images = images[:, None]
        elif (channels or _place_of_channels(images.shape)) == "last":
            images = np.moveaxis(images, -1, 1)
        self.images = images
        super().__init__(labels, images.shape[1:], transform, workers)

    def _images(self, rows: Rows) -> NDArray[Any]:
        return self.images[rows]  # type: ignore[no-any-return]

    def _contents(self) -> Iterator[NDArray[Any] | bytes]:
        yield from self.images


def _place_of_channels(shape: Shape) -> str:
    _, first, middle, last = shape
    if first <= MOST_COLOURS or middle == last:
        return "first"
    if last <= MOST_COLOURS < middle:
        return "last"
    if first < min(middle, last):
        return "first"
    raise ValueError(
        f"X, of shape {shape}, could have {first} channels or {last}. Say which with "
        'channels="first" or channels="last".'
    )
