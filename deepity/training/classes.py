"""Matching the classes of a source by name to those that a network has learned."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from deepity.errors import listed
from deepity.runtime.samples import real_array
from deepity.training.pytorch import class_owners
from deepity.training.sources import Rows

Names = tuple[str, ...]


def class_names(data: Any) -> Names:
    """There are none, unless this data has `classes` that each have a name of their own."""
    return max(map(_own_names, class_owners(data)), key=len, default=())


def _own_names(owner: Any) -> Names:
    names = getattr(owner, "classes", ())
    is_list = isinstance(names, Sequence | np.ndarray)
    return tuple(map(str, names)) if is_list and _are_names(names) else ()


def _are_names(names: Any) -> bool:
    return all(isinstance(name, str) for name in names) and len(set(names)) == len(names)


def distinct_names(what: str, given: Iterable[str]) -> Names:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{what} must be a list of names, each a string.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{what} has {listed(repeated)} more than once.")
    return tuple(map(str, names))


class Renumbering:
    """From the class numbers of `data` to those of the `known` classes."""

    def __init__(self, data: Any, known: Names, what: str) -> None:
        self.names, self.known, self.what = class_names(data), known, what
        self.is_needed = bool(self.names and known) and self.names != known
        self.has_inputs = getattr(data, "inputs_are_classes", False)
        self._parts = [_own_names(owner) for owner in class_owners(data)]

    def require_known(self) -> None:
        """A batch does not say which data set each row is from, so one numbering must serve."""
        for part in self._parts:
            if part != self.names[: len(part)] or (not part and self._moves_any):
                raise ValueError(
                    f"{self.what} joins data sets that may number their classes differently: one "
                    f"has {listed(self.names)}, and another {listed(part) if part else 'no names'}"
                    ". Give them all the same `classes`, with labels to match. If their labels "
                    "already agree, set `classes` on the joined data set itself."
                )
        if self.is_needed and (new := sorted({*self.names} - {*self.known})):
            raise ValueError(
                f"{self.what} has classes that the network has not learned: {listed(new)}. It has "
                f"{listed(self.known)}. To teach it other classes, set net.classes = None first."
            )

    @property
    def _moves_any(self) -> bool:
        return self.is_needed and self.names != self.known[: len(self.names)]

    def inputs(self, X: Any) -> Any:
        return self.targets(X) if self.has_inputs else X

    def targets(self, Y: Any) -> Any:
        if not self.is_needed or Y is None:
            return Y
        y = real_array(f"The Y of {self.what}", Y)
        is_one_hot = y.ndim > 1 and y.shape[-1] == len(self.names) and y.max() <= 1
        if (is_one_hot and not self.has_inputs) or not np.isin(y, range(len(self.names))).all():
            raise ValueError(
                f"{self.what} numbers its classes otherwise than the network does, and its Y is "
                "not class indices that could be renumbered. Give it the classes in net.classes."
            )
        return self._numbers[y.astype(np.int64)]

    @cached_property
    def _numbers(self) -> Rows:
        self.require_known()
        numbers = {name: number for number, name in enumerate(self.known)}
        return np.array([numbers[name] for name in self.names])
