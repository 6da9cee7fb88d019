"""Crops, flips and normalisation."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepity.compiler.trace.images import Sizes, pair
from deepity.compiler.trace.tensor import Shape
from deepity.errors import whole_number


@dataclass(frozen=True)
class Transform:
    """Pads an image with zeros, crops it, perhaps mirrors it, and gives (pixels - mean) / std.

    The crop is the image's own size unless given, and lies at a random place unless `centre`.
    `flip` mirrors half of the images. `mean` and `std` are one number, or one for each channel.

    >>> Transform(crop=56, flip=True).shape((3, 64, 64))
    (3, 56, 56)
    """

    crop: Sizes | None = None
    padding: int = 0
    flip: bool = False
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    centre: bool = False

    def __post_init__(self) -> None:
        if self.crop is not None:
            pair("crop", self.crop)
        whole_number("padding", self.padding, least=0)
        if not np.isfinite(np.append(self.mean, self.std)).all() or np.min(self.std) <= 0:
            raise ValueError(
                f"mean and std must be finite, and std above 0, not {self.mean} and {self.std}."
            )

    def for_testing(self) -> Transform:
        """The same with nothing random: a central crop and no flip."""
        return replace(self, flip=False, centre=True)

    def shape(self, given: Shape) -> Shape:
        """The shape that an image of shape `given` takes."""
        channels, *size = given
        crop = pair("crop", size if self.crop is None else self.crop)
        if any(side > whole + 2 * self.padding for side, whole in zip(crop, size, strict=True)):
            raise ValueError(
                f"A crop of {crop} does not fit in images of {tuple(size)} "
                f"with padding {self.padding}."
            )
        if not {np.shape(self.mean), np.shape(self.std)} <= {(), (1,), (channels,)}:
            raise ValueError(
                f"mean and std must each be one number, or one for each of the {channels} "
                f"channels, not {self.mean} and {self.std}."
            )
        return channels, *crop

    def __call__(self, images: NDArray[Any], rows: Iterable[int], seed: int) -> NDArray[Any]:
        """Transform a batch. Each image's crop and flip depend on `seed` and its row alone."""
        channels, height, width = self.shape(images.shape[1:])
        padded = np.pad(images, [(0, 0)] * 2 + [(self.padding, self.padding)] * 2)
        room = np.subtract(padded.shape[2:], (height, width))
        batch = np.empty((len(images), channels, height, width), np.result_type(images, "float32"))
        for out, image, row in zip(batch, padded, rows, strict=True):
            *corner, mirrored = np.random.default_rng([seed, row]).integers([*room + 1, 2])
            top, left = room // 2 if self.centre else corner
            crop = image[:, top : top + height, left : left + width]
            out[:] = crop[..., ::-1] if self.flip and mirrored else crop
        batch -= np.asarray(self.mean, batch.dtype).reshape(-1, 1, 1)
        batch /= np.asarray(self.std, batch.dtype).reshape(-1, 1, 1)
        return batch
