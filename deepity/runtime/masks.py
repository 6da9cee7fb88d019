"""A mask in any usual form, as one row for each sample."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepity.compiler.trace.tensor import Shape
from deepity.runtime.inputs import Data
from deepity.runtime.samples import Frames, Port, real_array

TARGET_IS_USED = "a target is used"


def mask_samples(what: str, values: Any, count: int, shape: Shape) -> NDArray[np.bool_]:
    """The mask may have a value for each element of each sample, one sample's elements that
    serve for all (an image's need not have channels), one value for each sample, or just one."""
    mask, width = _booleans(what, values, "an element is held"), math.prod(shape)
    readings: list[NDArray[np.bool_]] = [
        np.broadcast_to(sample, (count, *shape)).reshape(count, width)
        for lead, rest in ((1, mask.shape), (mask.shape[:1], mask.shape[1:]))
        if lead in (1, (1,), (count,)) and (dims := _sample_dims(rest, shape)) is not None
        for sample in [mask.reshape(-1, *dims)]
    ]
    if not readings:
        raise ValueError(
            f"{what} has shape {mask.shape}. It must be {(count, *shape)} for every element, "
            f"{shape} for one mask on all samples, or ({count},) for whole samples."
        )
    if not np.array_equal(readings[0], readings[-1]):
        raise ValueError(
            f"{what} of shape {mask.shape} could run over the samples or over the elements. Give "
            f"it shape {(1, *shape)} for one mask on all samples, or "
            f"{(count, *[1] * len(shape))} for whole samples."
        )
    return readings[0]


def target_mask(
    what: str, values: Any, steps: int, count: int, shape: Shape, meaning: str = TARGET_IS_USED
) -> NDArray[np.bool_]:
    """A mask by step, sample or element, or several of them in that order, as (steps or 1,
    samples or 1, elements)."""
    mask, readings = _booleans(what, values, meaning), []
    for has in itertools.product((True, False), repeat=3):
        if has == (True, False, True) and count > 1:
            continue
        sizes, present = (steps, count, *shape), (*has[:2], *has[2:] * len(shape))
        if sum(present) == mask.ndim:
            reading = np.expand_dims(mask, [axis for axis, x in enumerate(present) if not x])
            if all(n in (1, size) for n, size in zip(reading.shape, sizes, strict=True)):
                readings.append(reading)
    if not readings:
        hint = ' A mask by step needs loss_at="all".' * (steps == 1 and meaning == TARGET_IS_USED)
        raise ValueError(
            f"{what} has shape {mask.shape}. It must run over the scored steps ({steps}), the rows "
            f"({count}), the elements {shape}, or several of those in that order.{hint}"
        )
    first, leading = readings[0], readings[0].shape[:2]
    if any((first != other).any() for other in readings[1:]):
        raise ValueError(
            f"{what} of shape {mask.shape} could run over more than one of the steps, the rows and "
            f"the elements. Give it every axis of {(steps, count, *shape)}, with 1 for any that "
            "it is the same along."
        )
    return np.broadcast_to(first, (*leading, *shape)).reshape(*leading, -1)


def blanked(data: Data, port: Port, values: Any, mask: NDArray[np.bool_], filler: float) -> Any:
    """Samples, `Frames` or class indices, with `filler` or class 0 wherever a mask in
    `target_mask`'s form says that they are never read."""
    shape, axis, has_frames = port.shape, port.class_axis or 0, type(values) is Frames
    array = real_array(port.what, data.ordered(port, values.values if has_frames else values))
    rows = (len(array), data.count) if has_frames else (data.count,)
    read: Any = mask if has_frames else mask.any(0)
    by_class = read.reshape(*read.shape[:-1], *shape).any(axis - len(shape))
    for kept, harmless in ((read, filler), (by_class.reshape(*read.shape[:-1], -1), 0)):
        if array.size == math.prod(rows) * kept.shape[-1] and len(kept) in (1, rows[0]):
            array = np.where(kept, array.reshape(*rows, -1), harmless).reshape(array.shape)
            break
    return Frames(array) if has_frames else array


def require_whole_distributions(
    name: str, held: NDArray[np.bool_], shape: Shape, axis: int = 0
) -> None:
    """Cross-entropy would ignore a class held at 0, and the others would no longer sum to 1."""
    by_class = held.reshape(len(held) * math.prod(shape[:axis]), shape[axis], -1)
    if (by_class != by_class[:, :1]).any():
        raise ValueError(
            f"mask[{name!r}] holds some of a sample's classes and not others, but cross-entropy "
            "scores them together. Hold all of them or none, or use energy='bernoulli'."
        )


def _booleans(what: str, values: Any, meaning: str) -> NDArray[np.bool_]:
    mask = real_array(what, values)
    if not np.isin(mask, (0, 1)).all():
        raise ValueError(f"{what} must be True or 1 where {meaning}, else False or 0.")
    return np.asarray(mask != 0)


def _sample_dims(found: Shape, shape: Shape) -> Shape | None:
    """How one sample's mask lines up with the sample, if it does."""
    if len(shape) == 1:
        is_flat_or_square = len(found) < 2 or found[-1] == found[-2]
        fits = math.prod(found) == 1 or (math.prod(found) == shape[0] and is_flat_or_square)
        return (math.prod(found),) if fits else None
    if found == (math.prod(shape),) and shape[0] == 1:
        return shape
    dims = (1,) * (len(shape) - len(found)) + found
    is_aligned = len(found) >= len(shape) - 1 or math.prod(found) == 1
    fits = len(dims) == len(shape) and all(a in (1, b) for a, b in zip(dims, shape, strict=True))
    return dims if is_aligned and fits else None
