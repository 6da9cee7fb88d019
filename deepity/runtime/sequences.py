"""Reading a feedback network's arguments: what is held, and what has a frame for each step."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from deepity.compiler.trace.tensor import Shape
from deepity.errors import whole_number
from deepity.rules.delays import Slot
from deepity.runtime.inputs import Batch, Data
from deepity.runtime.samples import Frames, Port, real_array


def marked_inputs(X: Any, sequence: Any) -> Any:
    """A call's X and `sequence` as one X, with its sequences marked as `Frames`."""
    if sequence is None or isinstance(sequence, bool):
        if X is None:
            raise TypeError(
                "X is None. Give X, to hold at every step, or sequence=, to feed a frame a step."
            )
        return Frames(X) if sequence else X
    if X is None:
        return Frames(sequence)
    if isinstance(X, Mapping) and isinstance(sequence, Mapping) and not X.keys() & sequence.keys():
        return {**X, **{name: Frames(frames) for name, frames in sequence.items()}}
    raise TypeError(
        "An input is either held, as X, or fed from sequence=, but this call gives it as both. "
        "Beside sequence=, name the targets: Y=."
    )


def unmarked(X: Any) -> Any:
    if isinstance(X, Mapping):
        return {name: unmarked(x) for name, x in X.items()}
    return X.values if isinstance(X, Frames) else X


def fed_inputs(inputs: Any, names: tuple[str, ...]) -> tuple[str, ...]:
    """Those of these names that the marked `inputs` feed a frame a step."""
    if isinstance(inputs, Mapping):
        return tuple(name for name in names if isinstance(inputs.get(name), Frames))
    return names if isinstance(inputs, Frames) else ()


def marked_like(inputs: Any, X: Any) -> Any:
    """X, with `Frames` wherever the marked `inputs` have them."""
    if isinstance(inputs, Mapping) and isinstance(X, Mapping):
        return {name: marked_like(inputs.get(name), x) for name, x in X.items()}
    return Frames(X) if isinstance(inputs, Frames) else X


def marked_target(what: str, values: Any, shape: Shape, X: Data, loss_at: str) -> Any:
    """A target, marked as `Frames` if it has one for each step."""
    y = values if hasattr(values, "shape") else real_array(what, values)
    found, rows = tuple(y.shape), X.count
    if loss_at != "all" and found == (rows, *shape):
        return y
    if X.is_single and loss_at == "all" and _has_steps_but_no_rows(found, shape):
        return Frames(y)
    could_list_frames = len(shape) == 1 and found[1:] in ((rows,), (rows, 1))
    is_held = found in ((rows, *shape), (rows, 1))
    is_square = loss_at == "all" and could_list_frames and is_held
    if is_square and _may_last(X, rows) and _lists_classes(real_array(what, y), shape[0]):
        raise ValueError(
            f"{what}, of shape {found}, could be a target for each row or a class for each step "
            f"and row. Give it as (steps, rows, {shape[0]}): repeated, or one-hot."
        )
    if found[1:] != (rows, *shape) and (is_held or not could_list_frames):
        return y
    if loss_at != "all":
        raise ValueError(
            f"{what}, of shape {found}, has a target for each step, but loss_at={loss_at!r} "
            'scores only one. Give loss_at="all", or just the last target.'
        )
    return Frames(y)


def add_state(data: Data, memory: Sequence[Slot], state: Any, what: str = "state") -> Data:
    keys = [slot.key for slot in memory]
    if not isinstance(state, Mapping) or set(state) != set(keys):
        found = list(state) if isinstance(state, Mapping) else type(state).__name__
        raise ValueError(
            f"{what} must be a dict with the keys {keys}, as the network gives it, not {found}."
        )
    for slot in memory:
        shape = data.wiring.shapes[slot.node]
        data.add(Port(slot.argument, f"{what}[{slot.key!r}]", slot.node, shape), state[slot.key])
    return data


def steps_of(batch: Batch, steps: int | None, labels: Mapping[str, str]) -> int | None:
    """The number of timesteps that a call's `steps` and its sequences agree on, if it has any."""
    steps, source = None if steps is None else whole_number("steps", steps, least=0), "steps"
    for key, x in batch.items():
        if x.ndim == 3 and len(x) != steps:
            length = f"the length of {labels.get(key, key)}"
            if steps is not None:
                raise ValueError(
                    f"A sequence has one frame for each timestep, but {source} is {steps} and "
                    f"{length} is {len(x)}."
                )
            steps, source = len(x), length
    return steps


def window(batch: Batch, start: int, stop: int) -> Batch:
    return {name: x[start:stop] if x.ndim == 3 else x for name, x in batch.items()}


def _has_steps_but_no_rows(found: Shape, shape: Shape) -> bool:
    is_one_target = math.prod(found) in (1, math.prod(shape))
    return not is_one_target and (found[1:] == shape or len(found) == len(shape) == 1)


def _may_last(X: Data, steps: int) -> bool:
    return all(length == steps for length in X.lengths)


def _lists_classes(y: Any, width: int) -> bool:
    is_one_hot = bool(np.all(y.sum(axis=1) == 1))
    is_whole = y.dtype.kind in "iu" or (y.max() > 1 and bool(np.all(y % 1 == 0)))
    return bool(is_whole and y.size > 1 and y.min() >= 0 and y.max() < width and not is_one_hot)
