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
from deepity.errors import whole_number
from deepity.training.sources import Rows, Source

MOST_DEFAULT_WORKERS = 8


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

    @abstractmethod
    def _images(self, rows: Rows) -> NDArray[Any]:
        """These samples before the transform, as (rows, channels, height, width)."""


class ImageArrays(ImageStream):
    """Images in an array or a memory map, (N, channels, height, width), with their targets."""

    def __init__(
        self, X: Any, Y: Any, transform: Transform | None = None, *, workers: int | None = None
    ) -> None:
        self.images, labels = np.asarray(X), np.asarray(Y)
        if self.images.ndim != 4 or labels.shape[:1] != self.images.shape[:1]:
            raise ValueError(
                "X must be (N, channels, height, width) and Y must have N rows, "
                f"but their shapes are {self.images.shape} and {labels.shape}."
            )
        super().__init__(labels, self.images.shape[1:], transform, workers)

    def _images(self, rows: Rows) -> NDArray[Any]:
        return self.images[rows]
