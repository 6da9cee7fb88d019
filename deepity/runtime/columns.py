"""Matching a table's columns by name."""

from __future__ import annotations

from typing import Any


def column_names(values: Any) -> tuple[str, ...]:
    """There are none, unless this is a table whose columns are all named with text."""
    names = tuple(getattr(values, "columns", ()))
    return tuple(map(str, names)) if all(isinstance(name, str) for name in names) else ()


def with_columns(what: str, values: Any, known: tuple[str, ...]) -> Any:
    """A table, or a row of one, in the `known` order. Anything else is left as it is."""
    names = column_names(values)
    if getattr(values, "ndim", 0) == 1 and hasattr(values, "keys") and len(values) == len(known):
        names = tuple(values.keys()) if set(values.keys()) == set(known) else ()
    if not names or names == known:
        return values
    if len(names) == len(set(known)) == len(known) and set(names) == set(known):
        return values[list(known)]
    lacking, new = sorted({*known} - {*names})[:5], sorted({*names} - {*known})[:5]
    raise ValueError(
        f"{what} does not have the columns that the network learned from: it lacks {lacking} and "
        f"adds {new}. To take its columns by position, give its .to_numpy()."
    )
