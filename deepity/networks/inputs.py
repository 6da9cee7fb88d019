"""A call's arrays, checked against each other and turned into the rows that programs take."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from deepity.backends.base import Array, Workspace
from deepity.networks.samples import Frames, Given, Samples, samples_of
from deepity.program.tensor import Shape

__all__ = [
    "Batch",
    "Data",
    "Frames",
    "Given",
    "by_node",
    "require_finite",
    "row_count",
    "rows_of",
    "shaped",
]

# A program's array arguments by name: rows as (batch, n), or frames as (steps, batch, n).
Batch = dict[str, Array]

CHECKED_AT_ONCE = 2**20  # elements


class Data:
    """The arrays of one call, keyed by the argument that each becomes."""

    def __init__(self, workspace: Workspace, given: Mapping[str, Given]) -> None:
        self.workspace = workspace
        self.samples: dict[str, Samples] = {}
        self.labels: dict[str, str] = {}
        self.rows, self.is_single = 0, True
        # Class indices go last, since the other arrays' length may be needed to recognise them.
        for name in sorted(given, key=lambda name: given[name].classes):
            samples = self.samples[name] = samples_of(given[name], workspace, self.rows)
            self.labels[name] = given[name].what
            if self.rows and len(samples.array) != self.rows:
                sizes = (f"{self.labels[x]} has {len(y.array)}" for x, y in self.samples.items())
                raise ValueError(
                    f"Every array must have the same number of rows, but {', '.join(sizes)}."
                )
            self.rows, self.is_single = len(samples.array), self.is_single and samples.is_single

    def take(self, rows: slice | Array) -> Batch:
        return {name: x.take(rows, self.workspace.dtype) for name, x in self.samples.items()}

    def whole(self) -> Batch:
        return self.take(slice(None))

    def chunks(self, size: int) -> Iterator[tuple[slice, Batch]]:
        for first in range(0, self.rows, size):
            part = slice(first, first + size)
            yield part, self.take(part)

    def require_finite(self) -> None:
        if any(x.array.dtype.kind not in "biu" for x in self.samples.values()):
            for part, chunk in self.chunks(1 + CHECKED_AT_ONCE // self.row_elements):
                require_finite(chunk, self.labels, part.start)

    @property
    def row_elements(self) -> int:
        return sum(
            x.width * (x.array.shape[1] if x.has_frames else 1) for x in self.samples.values()
        )

    def make_resident(self) -> None:
        """Keep the arrays on the device, if it has room, for rows to be taken from many times."""
        for name, x in self.samples.items():
            # A GPU has no swapped bytes and no add-on types.
            if x.array.dtype.isnative and x.array.dtype.kind in "biuf":
                self.samples[name] = x._replace(array=self.workspace.resident(x.array))

    def gathered(
        self, query: Callable[[Batch], Mapping[str, Array]], shapes: Mapping[str, Shape], size: int
    ) -> dict[str, Array]:
        """The results of these shapes that `query` gives for every row, `size` rows at a time.

        `query` must refuse values that are not finite, which a program finds for next to nothing.
        """
        whole: dict[str, Array] = {}
        for part, chunk in self.chunks(size):
            try:
                results = query(chunk)
            except ValueError:
                require_finite(chunk, self.labels, part.start)  # to name the row within the whole
                raise
            for name, shape in shapes.items():
                rows = shaped(self.result(results[name]), shape)
                if self.rows <= size:
                    whole[name] = rows
                    continue
                if name not in whole:
                    whole[name] = np.empty_like(rows, shape=(self.rows, *shape), order="C")
                whole[name][part] = rows
        return {name: x[0] for name, x in whole.items()} if self.is_single else whole

    @property
    def result(self) -> Callable[[Array], Array]:
        """Gives a runner's result as the user gets it: CuPy's, where the first array was."""
        return self.workspace.returning(like=next(iter(self.samples.values())).array)


def by_node(what: str, values: Any, names: Sequence[str]) -> Mapping[str, Any]:
    """X or Y for each of these nodes. With several nodes it must be a dict."""
    if type(values) is Frames and isinstance(values.values, Mapping):
        values = {name: Frames(x) for name, x in values.values.items()}
    if type(values) is np.ndarray or not isinstance(values, Mapping):
        if len(names) != 1:
            raise ValueError(f"{what} must be a dict with an array for each of {list(names)}.")
        return {names[0]: values}
    if set(values) != set(names):
        raise ValueError(f"{what} must have the keys {list(names)}, not {list(values)}.")
    return {name: values[name] for name in names}


def row_count(batch: Batch) -> int:
    return int(next(iter(batch.values())).shape[-2])


def shaped(rows: Array, shape: Shape) -> Array:
    """A program's flat rows, in their node's shape."""
    return rows if len(shape) == 1 else rows.reshape(-1, *shape)


def rows_of(batch: Batch, rows: slice) -> Batch:
    return {name: x[..., rows, :] for name, x in batch.items()}


def require_finite(batch: Batch, labels: Mapping[str, str], first_row: int = 0) -> None:
    for name, array in batch.items():
        finite = np.isfinite(array)
        if not finite.all():
            row = first_row + int(finite.reshape(-1, *array.shape[-2:]).all(axis=(0, 2)).argmin())
            raise ValueError(
                f"{labels.get(name, name)} has a NaN, an infinity or a value too large for "
                f"{array.dtype} in row {row}."
            )
