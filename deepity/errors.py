"""Deepity's own errors, and the checks behind its messages."""

from __future__ import annotations

import difflib
import math
import numbers
from collections.abc import Collection, Sequence
from itertools import islice
from typing import Any

MOST_LISTED = 20

# The built-in types come first, since an abstract class is slow to check.
_WHOLE, _REAL = (int, numbers.Integral), (float, numbers.Real)


class DivergenceError(ArithmeticError):
    """The states blew up while settling. The weights are as they were before the call."""


def one_of[T](what: str, value: T, choices: Collection[Any]) -> T:
    if value not in (choices if type(value) is str and type(choices) is dict else tuple(choices)):
        raise ValueError(f"Unknown {what} {value!r}. {suggestion(value, choices)}")
    return value


def refuse(options: Sequence[str], reason: str) -> None:
    """Raise if any of these options was chosen. `reason` follows their names."""
    if options:
        raise ValueError(f"{' and '.join(options)} {reason}")


def refuse_keywords(unknown: Collection[str]) -> None:
    """Raise if a call was given keywords that nothing has read."""
    if unknown:
        raise TypeError(f"This call takes no {' or '.join(f'{x}=' for x in unknown)}.")


def suggestion(value: object, choices: Collection[Any]) -> str:
    close = difflib.get_close_matches(str(value), [str(choice) for choice in choices], n=1)
    if close:
        return f"Did you mean {close[0]!r}?"
    return f"Choose from {listed(choices)}."


def listed(names: Collection[Any]) -> str:
    """For a message: all of them, or the first few and the number of the rest."""
    shown = len(names) if len(names) <= MOST_LISTED else MOST_LISTED // 2
    rest = f" and {len(names) - shown:,} more" if shown < len(names) else ""
    return ", ".join(map(repr, islice(names, shown))) + rest


def whole_number(what: str, value: Any, least: int = 1) -> int:
    if type(value) is bool or not isinstance(value, _WHOLE) or value < least:
        raise ValueError(f"{what} must be a whole number, at least {least}, not {value!r}.")
    return int(value)


def real_number(what: str, value: Any, least: float = 0.0, below: float = math.inf) -> float:
    if not isinstance(value, _REAL) or not least <= float(value) < below:
        limit = f" and below {below:g}" if below < math.inf else ""
        raise ValueError(
            f"{what} must be a finite number, at least {least:g}{limit}, not {value!r}."
        )
    return float(value)


def shape_of(what: str, value: Any) -> tuple[int, ...]:
    """A width or a shape, as a shape."""
    sizes = value if isinstance(value, tuple | list) and value else (value,)
    return tuple(whole_number(what, size) for size in sizes)


def aliased_steps(steps: int | None, inference_steps: int) -> int:
    if steps is not None:
        raise TypeError("steps and inference_steps are the same thing: give only one.")
    return inference_steps
