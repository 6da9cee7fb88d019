"""Queries on data that comes in batches."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from deepity.runtime.inputs import Data
from deepity.runtime.samples import Frames
from deepity.training.batches import checked, is_streamed
from deepity.training.classes import Names, Renumbering
from deepity.training.feeds import read_rows
from deepity.training.pytorch import TimeFirst, in_batches, is_torch, shuffles
from deepity.training.sources import Source, in_parts


def comes_in_batches(X: Any) -> bool:
    X = X.values if type(X) is Frames else X
    return is_streamed(X) and not isinstance(X, Sequence)


def joined(
    query: Callable[[Data], Any], read: Callable[[Any], Data], X: Any, classes: Names, size: int
) -> Any:
    """The results for every batch of X, in its order. Any targets are passed over."""
    has_frames = type(X) is Frames
    X = X.values if has_frames else X
    if shuffles(X):
        raise ValueError(
            "This DataLoader shuffles, so nothing would say which result is which sample's. Give "
            "its .dataset, or a DataLoader with shuffle=False."
        )
    renumbering = Renumbering(X, classes, "X")
    turn = TimeFirst(X) if has_frames and is_torch(X, "Dataset", "DataLoader") else None

    def read_inputs(x: Any, _: Any) -> Data:
        x = renumbering.inputs(x)
        data = read(Frames(turn(x) if turn else x) if has_frames else x)
        data.is_single = False
        return data

    pairs = in_batches(X, size) if is_torch(X, "Dataset") else X
    if isinstance(pairs, Source):
        plan = in_parts(np.arange(len(pairs)), size)
        with closing(read_rows(read_inputs, pairs, plan)) as batches:
            parts = list(map(query, batches))
    else:
        parts = [query(checked(read_inputs, pair, index)) for index, pair in enumerate(pairs)]
    if not parts:
        raise ValueError(f"This {type(X).__name__} has no rows.")
    if isinstance(parts[0], Mapping):
        return {name: concatenated([part[name] for part in parts]) for name in parts[0]}
    return concatenated(parts)


def concatenated(parts: Sequence[Any]) -> Any:
    if len({x.shape[1:] for x in parts}) > 1:
        raise ValueError(
            "These batches have different numbers of tokens, so their results do not make one "
            "array. Take each length on its own."
        )
    return np.concatenate(parts)
