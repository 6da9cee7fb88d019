"""A call's arrays, checked against each other and turned into the batches that programs take."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np
from numpy import ndarray

from deepity.backends.base import Array, Workspace
from deepity.compiler.trace.tensor import Shape
from deepity.graphs.wiring import Wiring
from deepity.runtime.samples import (
    REAL,
    Form,
    Frames,
    Port,
    check_indices,
    converted,
    device_array,
    samples_first,
)

# A program's array arguments by name: samples as (batch, n), or frames as (steps, batch, n).
Batch = dict[str, Array]

CHECKED_AT_ONCE = 2**20  # elements


class Data:
    """The arrays of one call, which have `count` samples each.

    Its `wiring` has the shapes that they fit. `ordered(port, table)` puts a table's columns in
    the order that the network knows.
    """

    __slots__ = ("arrays", "count", "is_single", "ordered", "wiring", "workspace")

    def __init__(
        self, wiring: Wiring, workspace: Workspace, ordered: Callable[[Port, Any], Any]
    ) -> None:
        self.wiring, self.workspace, self.ordered = wiring, workspace, ordered
        self.count, self.is_single = 0, True
        self.arrays: list[tuple[Port, Array, Form | None]] = []

    def add(self, port: Port, array: Any) -> None:
        """Class indices go last, since the others' length may be needed to recognise them."""
        if type(array) is ndarray and array.shape[1:] == port.shape and array.dtype.kind in REAL:
            form, self.is_single = None, False
        else:
            port, array, form = self._as_samples(port, array)
        self.arrays.append((port, array, form))
        count = len(array)
        if not count or (self.count and count != self.count):
            self._refuse_count()
        if port.tokens:
            check_indices(port, array, port.tokens, "token")
        self.count = count

    def _as_samples(self, port: Port, array: Any) -> tuple[Port, Array, Form | None]:
        form, has_frames = None, type(array) is Frames
        if has_frames:
            array, port = array.values, _for_frames(port)
        if type(array) is not ndarray or array.dtype.kind not in REAL:
            array = device_array(port.what, self.ordered(port, array), self.workspace)
        if not array.size:
            raise ValueError(f"{port.what} has no rows: its shape is {array.shape}.")
        if has_frames or array.shape[1:] != port.shape:
            array, form = samples_first(port, array, has_frames, self.count)
        if form is None or not form.is_single:
            self.is_single = False
        return port, array, form

    def _refuse_count(self) -> NoReturn:
        port, array, _ = self.arrays[-1]
        if not len(array):
            raise ValueError(f"{port.what} has no rows: its shape is {array.shape}.")
        sizes = ", ".join(f"{port.what} has {len(x)}" for port, x, _ in self.arrays)
        raise ValueError(f"Every array must have the same number of rows, but {sizes}.")

    def fitted(self, port: Port) -> Port:
        """A node's port, for as many tokens as this call has."""
        shape = self.wiring.shapes[port.node]
        return port if shape == port.shape else replace(port, shape=shape, is_short=True)

    @property
    def labels(self) -> dict[str, str]:
        return {port.key: port.what for port, _, _ in self.arrays}

    @property
    def lengths(self) -> list[int]:
        """Of the sequences among them."""
        return [x.shape[1] for _, x, form in self.arrays if form and form.has_frames]

    def take(self, chosen: slice | Array | None = None, to_run: bool = False) -> Batch:
        """These samples, or all. If they are only `to_run`, a runner may convert them."""
        batch, dtype = {}, self.workspace.dtype
        for port, part, form in self.arrays:
            if chosen is not None:
                # `take` is quicker than indexing, unless it must first copy the whole.
                is_listed = type(chosen) is ndarray and part.flags.c_contiguous
                part = part.take(chosen, 0) if is_listed else part[chosen]
            if form:
                part = form.expanded(part, port.shape, dtype)
            elif part.ndim > 2:
                part = part.reshape(len(part), -1)
            is_ready = part.dtype is dtype or (
                to_run
                and self.workspace.takes_float64
                and part.dtype == np.float64
                and part.flags.c_contiguous
            )
            batch[port.key] = part if is_ready else converted(part, dtype)
        return batch

    def chunks(self, size: int) -> Iterator[tuple[slice, Batch]]:
        return ((part, self.take(part)) for part in _parts(self.count, size))

    def require_finite(self) -> None:
        if any(x.dtype.kind not in "biu" for _, x, _ in self.arrays):
            for part, chunk in self.chunks(1 + CHECKED_AT_ONCE // self.sample_elements):
                require_finite(chunk, self.labels, self.workspace.dtype, part.start)

    @property
    def sample_elements(self) -> int:
        return sum(x.size for x in self.take(slice(1)).values())

    def make_resident(self) -> None:
        """Keep the arrays on the device, if it has room, for samples to be taken many times."""
        for index, (port, x, form) in enumerate(self.arrays):
            # A GPU has no swapped bytes and no add-on types.
            if x.dtype.isnative and x.dtype.kind in "biuf":
                self.arrays[index] = port, self.workspace.resident(x), form

    def gathered(
        self,
        query: Callable[[Batch, Any], Mapping[str, Array]],
        steps: int | None,
        wanted: Sequence[Port],
        size: int,
    ) -> Any:
        """The results that `query` gives for every sample, `size` samples at a time: for one port
        an array, and for several a dict by node.

        `query` must refuse values that are not finite, which a program finds for next to nothing.
        """
        count, returned, whole = self.count, self.returned, {}
        for part in (None,) if count <= size else _parts(count, size):
            chunk = self.take(part, to_run=True)
            try:
                results = query(chunk, steps)
            except ValueError:
                # To name the row within the whole.
                require_finite(chunk, self.labels, self.workspace.dtype, part.start if part else 0)
                raise
            for port in wanted:
                node, values = port.node, returned(results[port.key])
                if len(port.shape) > 1:
                    values = values.reshape(-1, *self.wiring.shapes[node])
                if part is None:
                    whole[node] = values[0] if self.is_single else values
                    continue
                if not part.start:
                    whole[node] = np.empty_like(values, shape=(count, *values.shape[1:]), order="C")
                whole[node][part] = values
        return whole[node] if len(whole) == 1 else whole

    def shaped(self, result: Array, name: str) -> Array:
        """A program's samples or frames of a node or an edge, as the user gets them."""
        leading = result.shape[: -1 - self.is_single]
        return self.returned(result).reshape(*leading, *self.wiring.shapes[name])

    @property
    def returned(self) -> Callable[[Array], Array]:
        """Gives a runner's result as the user gets it: CuPy's, where the first array was."""
        first = self.arrays[0][1] if self.arrays else None
        return (
            self.workspace.to_numpy
            if type(first) is np.ndarray
            else self.workspace.returning(first)
        )


@lru_cache
def _for_frames(port: Port) -> Port:
    return replace(port, key=f"frames/{port.node}")


def _parts(count: int, size: int) -> Iterator[slice]:
    return (slice(first, first + size) for first in range(0, count, size))


def by_node(what: str, values: Any, names: Sequence[str]) -> Mapping[str, Any]:
    """X or Y for each of these nodes. With several nodes it must be a dict."""
    if type(values) is Frames and isinstance(values.values, Mapping):
        values = {name: Frames(x) for name, x in values.values.items()}
    if not isinstance(values, Mapping):
        if len(names) != 1:
            raise ValueError(f"{what} must be a dict with an array for each of {list(names)}.")
        return {names[0]: values}
    if set(values) != set(names):
        raise ValueError(f"{what} must have the keys {list(names)}, not {list(values)}.")
    return {name: values[name] for name in names}


def alone_or_all(values: dict[str, Array]) -> Any:
    return values if len(values) > 1 else next(iter(values.values()))


def sample_count(batch: Batch) -> int:
    for array in batch.values():
        return array.shape[-2]  # type: ignore[no-any-return]
    return 0


def shaped(flat: Array, shape: Shape) -> Array:
    """A program's flat samples, in their node's shape."""
    return flat if len(shape) == 1 else flat.reshape(-1, *shape)


def samples_in(batch: Batch, chosen: slice) -> Batch:
    return {name: x[..., chosen, :] for name, x in batch.items()}


def require_finite(
    batch: Batch, labels: Mapping[str, str], dtype: np.dtype[Any], first_row: int = 0
) -> None:
    for name, array in batch.items():
        finite = np.isfinite(converted(array, dtype))
        if not finite.all():
            row = first_row + int(finite.reshape(-1, *array.shape[-2:]).all(axis=(0, 2)).argmin())
            raise ValueError(
                f"{labels.get(name, name)} has a NaN, an infinity or a value too large for "
                f"{dtype} in row {row}."
            )
