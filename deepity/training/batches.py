"""Telling batches from arrays, and reading each batch as a network takes it."""

from __future__ import annotations

import copy
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepity.compiler.trace.tensor import Shape
from deepity.runtime.inputs import CHECKED_AT_ONCE, Data, by_node
from deepity.runtime.samples import Frames, real_array
from deepity.runtime.targets import require_usable
from deepity.training.classes import Names, Renumbering
from deepity.training.pytorch import TimeFirst, is_torch
from deepity.training.sources import Source
from deepity.training.trainee import Trainee

Read = Callable[[Any, Any], Data]


def is_streamed(X: Any) -> bool:
    """Whether X gives batches, and is nothing that could be an array."""
    if isinstance(X, Source) or is_torch(X, "Dataset"):
        return True
    is_array = isinstance(X, list | tuple | range | str | Mapping) or hasattr(X, "shape")
    return isinstance(X, Iterable) and not is_array


def gives_batches(read: Read, X: Any) -> bool:
    """Whether an X that has no Y beside it is anything but arrays."""
    return is_streamed(X) or lists_batches(read, X)


def lists_batches(read: Read, X: Any) -> bool:
    """Whether X is a list of batches, as opposed to a list of samples."""
    if not isinstance(X, list | tuple) or not X:
        return False
    if is_pair(X[0]) or isinstance(X[0], Mapping):
        return True
    are_batches = getattr(X[0], "ndim", 0) > 1 and not read(X[0], None).is_single
    if are_batches and isinstance(X, tuple) and len(X) == 2:
        raise TypeError(
            "X is a pair of arrays. If they are X and Y, unpack them: fit(*pair). If they are two "
            "batches, put them in a list."
        )
    return are_batches


def is_pair(item: Any) -> bool:
    """Whether this is (X, Y) or (X,), as opposed to an X made of lists."""
    if not isinstance(item, list | tuple) or len(item) not in (1, 2):
        return False
    if isinstance(item, tuple):
        return not isinstance(item[0], numbers.Number)
    return getattr(item[0], "ndim", 0) > 0 or isinstance(item[0], Mapping | Frames)


def checked(read: Read, item: Any, index: int) -> Data:
    """One of the items that a source or an iterable gives."""
    try:
        if isinstance(item, list | tuple) and len(item) > 2 and is_pair(item[:2]):
            raise ValueError(f"A batch must be (X, Y) or X, but this one has {len(item)} parts.")
        data = read(*(*item, None)[:2]) if is_pair(item) else read(item, None)
        data.require_finite()
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"In batch {index}: {error}") from error
    return data


def adapted(read: Read, net: Trainee, data: Any, classes: Names, what: str) -> Read:
    """`read`, for what `data` gives: classes renumbered, sequences time first, targets checked."""
    renumbering, wiring = Renumbering(data, classes, what), net.network.wiring
    turn = TimeFirst(data) if is_torch(data, "Dataset", "DataLoader") else None

    def read_batch(X: Any, Y: Any) -> Data:
        X, Y = renumbering.inputs(X), renumbering.targets(Y)
        if turn and net.sequences:
            inputs = by_node("X", X, wiring.inputs).items()
            X = {name: turn(x) if name in net.sequences else x for name, x in inputs}
        loss_at = net.settings.get("loss_at", net.sequences and "all")
        if turn and Y is not None and loss_at:
            targets = by_node("Y", Y, wiring.outputs).items()
            Y = {x: _target_time_first(y, wiring.nodes[x].shape, loss_at) for x, y in targets}
        return _scorable(net, read(X, Y))

    return read_batch


def _scorable(net: Trainee, data: Data) -> Data:
    """A step would find a target that its energy cannot score, but late, and not in validation."""
    model, targets = net.model(), copy.copy(data)
    limited = {term.node for term in model.terms if term.energy.scores}
    targets.arrays = [
        (port, x, form)
        for port, x, form in data.arrays
        if port.node in limited and (form is None or form.class_axis is None)
    ]
    if targets.arrays:
        targets.arrays += [x for x in data.arrays if x[0].node in net.executor.token_inputs]
        for part, chunk in targets.chunks(1 + CHECKED_AT_ONCE // targets.sample_elements):
            try:
                require_usable(net.executor, model, chunk, data.labels)
            except ValueError:  # again from the start, to name the row within the whole
                require_usable(net.executor, model, targets.take(slice(part.stop)), data.labels)
                raise
    return data


def _target_time_first(Y: Any, shape: Shape, loss_at: str) -> Any:
    """Y has the batch first, and then either one target or one for each step."""
    y = real_array("Y", Y)
    if y.ndim < 2:
        return y
    if loss_at == "all" and y.shape[1:] == shape[:1] != (1,) and _could_be_classes(y):
        raise ValueError(
            f"Y, of shape {y.shape}, could be a target for each row or a class for each row and "
            "step. Give the first as floats, or the second as (rows, steps, 1)."
        )
    if y[0].size in (1, math.prod(shape)) and y.shape[1:] != (*shape, 1):
        return y
    return np.atleast_3d(y).swapaxes(0, 1)


def _could_be_classes(y: NDArray[Any]) -> bool:
    is_in_range = y.dtype.kind in "iu" and 0 <= y.min() <= y.max() < y.shape[1]
    return is_in_range and not (y.sum(axis=1) == 1).all()
