"""A network as plain values: what is copied, pickled and saved."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from deepity.graphs.graph import Graph
from deepity.graphs.splitters import Item


@dataclass(frozen=True)
class Design:
    """What a network's constructor settles, apart from where it runs."""

    graph: Graph
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    layers: tuple[Item, ...]  # the list that the graph was lowered from, if any
    schedule: str
    dtype: str
    batch_size: int


@dataclass(frozen=True)
class Progress:
    """Everything that `configure`, the setters and training can change.

    `variables` holds the weights and all that the rule and the optimisers keep beside them.
    """

    options: Mapping[str, Any]
    variables: Mapping[str, NDArray[Any]]
    random_state: Mapping[str, Any]
    attributes: Mapping[str, Any]
    is_configured: bool
    is_trained: bool


@dataclass(frozen=True)
class Snapshot:
    kind: Any  # the network's class
    design: Design
    progress: Progress
    fuse: bool
