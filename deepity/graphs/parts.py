"""The objects that a network is declared with: those used twice, and those that can change."""

from __future__ import annotations

import inspect
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from numbers import Number
from types import FunctionType
from typing import Any

import numpy as np

from deepity.layers.base import Layer
from deepity.layers.shared import Shared

_ATOMS = {str, int, float, bool, type(None)}  # most of what is reached, and quick to tell


def refuse_reuse(layers: Iterable[tuple[str, Layer]]) -> None:
    """Of these layers with weights, and those within them, none may be one object twice."""
    places: dict[int, str] = {}
    for key, outer in layers:
        for layer in _unshared(outer):
            if id(layer) in places:
                first = places[id(layer)]
                where = f"layer {key}" if first == key else f"layers {first} and {key}"
                raise ValueError(
                    f"One {layer!r} object is used twice, in {where}, which could mean one set of "
                    'weights or two. To tie them, wrap it: Shared("name", layer). To keep them '
                    "apart, make a new object for each use; `[layer] * n` repeats one."
                )
            places[id(layer)] = key


def changeable(parts: Iterable[Any]) -> list[Any]:
    """The outermost things in these that can be changed in place. Built-in layers have none."""
    return [x for x, is_fixed in _reached(parts, enters=_is_fixed) if not is_fixed]


def fingerprint(parts: Iterable[Any]) -> str:
    """It differs once any attribute, item or element within these has been changed."""
    return repr([_mark(x) for x, _ in _reached(parts, enters=lambda _: True)])


def _unshared(layer: Layer) -> Iterator[Layer]:
    if isinstance(layer, Shared) or type(layer).parameters is Layer.parameters:
        return
    held = (x for part in _within(layer) for x in (part if type(part) in (list, tuple) else [part]))
    inner = [x for x in held if isinstance(x, Layer)]
    if not inner:
        yield layer
    for x in inner:
        yield from _unshared(x)


def _reached(parts: Iterable[Any], enters: Callable[[Any], bool]) -> Iterator[tuple[Any, bool]]:
    """Each, and whether it `enters` that."""
    stack, entered = list(parts), set()
    while stack:
        x = stack.pop()
        yield x, (is_open := enters(x))
        if is_open and id(x) not in entered:
            entered.add(id(x))
            stack += _within(x)


def _within(x: Any) -> list[Any]:
    if type(x) in _ATOMS:
        return []
    if isinstance(x, Mapping):
        return [*x, *x.values()]
    if isinstance(x, list | tuple):
        return list(x)
    if not _has_attributes(x):
        return _captured(x)
    slots = (getattr(x, name, None) for name in getattr(x, "__slots__", ()))
    return [*getattr(x, "__dict__", {}).values(), *slots]


def _captured(f: Any) -> list[Any]:
    """The numbers, arrays and functions that a user's function reads from the scopes around it."""
    if not inspect.isfunction(f) or str(f.__module__).startswith("deepity."):
        return []
    found = [f.__globals__.get(name) for name in f.__code__.co_names]
    for cell in f.__closure__ or ():
        with suppress(ValueError):  # it has no value yet
            found.append(cell.cell_contents)
    return [x for x in found if isinstance(x, Number | np.ndarray | FunctionType)]


def _has_attributes(x: Any) -> bool:
    """Whether it is an object, as opposed to code."""
    is_code = inspect.isroutine(x) or inspect.isclass(x) or inspect.ismodule(x)
    return not is_code and (hasattr(x, "__dict__") or isinstance(x, Layer))


def _is_fixed(x: Any) -> bool:
    if type(x) in _ATOMS:
        return True
    if isinstance(x, np.ndarray):
        return not x.flags.writeable
    if _has_attributes(x):
        return bool(getattr(getattr(x, "__dataclass_params__", None), "frozen", False))
    return not isinstance(x, list | Mapping) and not _captured(x)


def _mark(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return x.shape, zlib.crc32(x.tobytes())
    if isinstance(x, int | float | str | np.generic | None):
        return x
    return len(x) if isinstance(x, list | tuple | Mapping) else id(x)
