"""One of the user's arrays, read as samples of a node. Nothing is converted until it is taken."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np

from deepity.backends.base import Array, Workspace
from deepity.compiler.trace.tensor import Shape

REAL = "fiub"  # kinds of dtype
MOST_TABULATED = 256  # classes, whose one-hot rows are looked up


@dataclass(frozen=True)
class Frames:
    """Marks an array as (steps, batch, ...): one frame for each timestep."""

    values: Any


@dataclass(frozen=True, slots=True)
class Port:
    """Where an array goes: the argument `key`. `what` is the user's name for it, such as "X"."""

    key: str
    what: str
    node: str
    shape: Shape
    classes: bool = False  # whether class indices may stand for one-hot rows
    class_axis: int | None = None  # where a sample of several axes has its classes, if it has any
    tokens: int | None = None  # how many there are, if its values number the rows of a table
    is_short: bool = False  # its shape is that of a call with fewer tokens


class Form(NamedTuple):
    """How an array is to be read, where it is not simply samples of its node."""

    class_axis: int | None = None  # it holds class indices, and lacks this axis of its node
    has_frames: bool = False  # its steps follow its samples
    is_single: bool = False  # it came with no batch axis

    def expanded(self, part: Array, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """Some samples as a runner takes them: (batch, n), or (steps, batch, n)."""
        axis, has_frames, _ = self
        flat = (*part.shape[: 1 + has_frames], -1)
        if axis is None:
            part = converted(part.reshape(flat), dtype)
        elif type(part) is np.ndarray and axis == len(shape) - 1 and shape[axis] <= MOST_TABULATED:
            rows = part.astype(np.intp, copy=False)
            part = _identity(shape[axis], dtype).take(rows, 0).reshape(flat)
        else:
            indices = part.reshape(*flat[:-1], math.prod(shape[:axis]), 1, -1)
            part = (
                (indices == np.arange(shape[axis], like=part)[:, None]).reshape(flat).astype(dtype)
            )
        return part.swapaxes(0, 1) if has_frames else part


_form = cache(Form)


@lru_cache(8)
def _identity(width: int, dtype: np.dtype[Any]) -> Array:
    return np.eye(width, dtype=dtype)


@np.errstate(over="ignore")
def converted(array: Array, dtype: np.dtype[Any]) -> Array:
    """A value that is too large becomes infinite, and is refused with the others."""
    return array.astype(dtype, copy=False)


def samples_first(port: Port, array: Array, has_frames: bool, count: int) -> tuple[Array, Form]:
    """An array whose shape is not (samples, *its node's), with its samples on the first axis.

    `count` is the number of samples in the call's other arrays, or 0 if there are none.
    """
    what, shape, axis = port.what, port.shape, None
    lead, found = 1 + has_frames, array.shape
    if port.is_short and found[lead - 1 :] == shape:  # even where that is one token
        is_single = True
    elif port.classes and _are_classes(what, array, shape, lead, count):
        axis, is_single = 0, len(found) < lead
    elif len(found) >= lead and _fits(found[lead:], shape):
        is_single = False
    elif found[lead:] == _without_classes(port):
        axis, is_single = port.class_axis, False
    elif len(found) >= lead - 1 and _is_one_sample(found[lead - 1 :], shape):
        is_single = True
    else:
        _refuse_shape(port, found, lead)

    if is_single:
        array = array[None]
    elif has_frames:
        array = array.swapaxes(0, 1)
    if axis is not None:
        check_indices(port, array, shape[axis], "class")
    return array, _form(axis, has_frames, is_single)


def fewer_tokens(port: Port, values: Any) -> int | None:
    """How many an input of (tokens,) or (tokens, features) has, if that is less than its node."""
    has_frames, (most, *features) = type(values) is Frames, port.shape
    values = values.values if has_frames else values
    found = tuple((values if hasattr(values, "shape") else real_array(port.what, values)).shape)
    leading = len(found) - len(port.shape)
    if leading - has_frames not in (0, 1) or list(found[leading + 1 :]) != features:
        return None
    if found[leading] > most:
        raise ValueError(
            f"{port.what} must have shape ({_listed('rows', *port.shape)}), not {found}. If its "
            f"{found[leading]} are tokens, the network takes at most {most}: give the last {most}, "
            "or make one with a longer input_shape."
        )
    return found[leading] if found[leading] < most else None


def device_array(what: str, values: Any, workspace: Workspace) -> Array:
    """As `real_array`, but one that is on the workspace's GPU stays there."""
    on_device = workspace.on_device(values)
    return real_array(what, values) if on_device is None else _checked(what, on_device)


def real_array(what: str, values: Any) -> Array:
    """Any library's array, or nested lists, as a NumPy array. It is a view where it can be."""
    if values is None:
        raise TypeError(f"{what} is None, but must be an array.")
    if type(values) is float or type(values) is int:
        values = np.asarray(values)
    elif type(values) is not np.ndarray:
        table, values = values, _unwrapped(what, values)
        if values.dtype == object and hasattr(table, "columns"):
            for name, column in zip(table.columns, values.T, strict=True):
                real_array(f"Column {name!r} of {what}", column)
    if values.dtype == object and not any(isinstance(x, str | bytes) for x in values.flat):
        try:
            return values.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{what} must be a dense array of real numbers, with none missing: {error}"
            ) from error
    return _checked(what, values)


def _checked(what: str, values: Array) -> Array:
    if values.dtype.kind not in REAL and not np.can_cast(values.dtype, np.float64, "same_kind"):
        is_text = values.dtype.kind in "OSUT"
        held = "text" if is_text else values.dtype
        repair = " Number labels with np.unique, or a text with datasets.TextWindows." * is_text
        raise TypeError(f"{what} must hold real numbers, not {held}.{repair}")
    return values


def _unwrapped(what: str, values: Any) -> Array:
    from array_api_compat import is_cupy_array, is_torch_array

    first = values[0] if isinstance(values, list | tuple) and values else None
    if is_torch_array(first) or is_cupy_array(first) or np.ma.isMaskedArray(first):
        values = [_unwrapped(what, x) for x in values]
    elif is_torch_array(values):
        values = values.detach().cpu()
        is_narrow = values.is_floating_point() and values.itemsize < 4  # NumPy lacks bfloat16
        values = values.float() if is_narrow else values
    elif is_cupy_array(values):
        values = values.get()
    elif np.ma.is_masked(values):
        values = values.astype(np.float64).filled(np.nan)
    try:
        return np.asarray(values)
    except ValueError as error:
        raise ValueError(f"The rows of {what} must all have one shape: {error}") from error


def _fits(found: Shape, shape: Shape) -> bool:
    """Whether samples of shape `found` have just one reading as samples of `shape`."""
    if math.prod(found) != math.prod(shape):
        return False
    is_flat_grey_image = len(found) == 1 and shape[0] == 1
    return len(shape) == 1 or is_flat_grey_image or _long_axes(found) == _long_axes(shape)


def _is_one_sample(found: Shape, shape: Shape) -> bool:
    # Only a square is taken for an image: four rows of 2 are a mistake, not one sample of 8.
    is_square_or_flat = len(found) < 2 or found[-1] == found[-2]
    return _fits(found, shape) and (len(shape) > 1 or is_square_or_flat)


def _long_axes(shape: Shape) -> list[int]:
    return [size for size in shape if size > 1]


def _are_classes(what: str, array: Array, shape: Shape, lead: int, count: int) -> bool:
    width = shape[0]
    if (
        len(shape) > 1
        or width == 1
        or array.ndim < lead - 1
        or array.shape[lead:] not in ((), (1,))
    ):
        return False
    if array.shape[lead - 1 :] != shape:
        return True
    # As many numbers as there are classes may be a class for each sample, or one sample's values.
    if count:
        return count > 1
    if array.dtype.kind not in "biu" or array.min() < 0 or array.max() >= width:
        return False
    if array.max() <= 1 and width > 2:
        raise ValueError(
            f"{what} could be one sample or the classes of {width}. Give it shape (1, {width}) "
            f"for the first, or ({width}, 1) for the second."
        )
    return True


def _without_classes(port: Port) -> Shape | None:
    """The shape of one sample's class indices, if it has several."""
    axis, shape = port.class_axis, port.shape
    return None if axis is None or len(shape) < 2 else shape[:axis] + shape[axis + 1 :]


def check_indices(port: Port, indices: Array, count: int, noun: str) -> None:
    flat = indices.ravel()
    # These take a fraction of the time that `min` and `max` do on a small batch.
    if flat.dtype.kind in "iu" and flat[flat.argmin()] >= 0 and flat[flat.argmax()] < count:
        return
    with np.errstate(invalid="ignore"):
        valid = (indices >= 0) & (indices < count) & (indices % 1 == 0)
    if not valid.all():
        place, shape = (
            np.unravel_index(int(valid.argmin()), valid.shape),
            _listed("rows", *port.shape),
        )
        plural, repair = "tokens", ""
        if noun == "class":
            plural, repair = "classes", f" Targets that are not classes must have shape ({shape})."
        raise ValueError(
            f"{port.what} has {noun} {indices[place]} in row {place[0]}; {plural} run from 0 to "
            f"{count - 1}.{repair}"
        )


def _listed(*sizes: object) -> str:
    return ", ".join(map(str, sizes))


def _refuse_shape(port: Port, found: Shape, lead: int) -> NoReturn:
    what, shape, leading = port.what, port.shape, ("steps", "rows")[-lead:]
    expected, repair = _listed(*leading, *shape), ""
    if indices := _without_classes(port):
        repair = f" Class indices must have shape ({_listed(*leading, *indices)})."
    elif len(shape) == 3 and found[-3:] == (*shape[1:], shape[0]):
        repair = " It has its channels last: put them first with np.moveaxis(images, -1, -3)."
    elif len(shape) > 1 and found[-1:] == (math.prod(shape),):
        repair = " Flat rows do not say where their channels are: reshape them."
    elif len(found) == 2 and found[:1] == shape:
        repair = " If its columns are the samples, transpose it."
    raise ValueError(f"{what} must have shape ({expected}), not {found}.{repair}")
