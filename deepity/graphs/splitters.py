"""Feedback in a list of layers, in the two words of FeedbackNets.jl."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from deepity.graphs.graph import Merge, checked_layer, checked_merge, checked_name
from deepity.layers.base import Layer


@dataclass(frozen=True)
class Splitter:
    """Stores the stream as the state `name`, for Mergers to read."""

    name: str

    def __post_init__(self) -> None:
        checked_name("A Splitter", self.name)

    def __repr__(self) -> str:
        return f"Splitter({self.name!r})"


@dataclass(frozen=True, init=False)
class Merger:
    """Turns the stream x into `op(x, layers(s))`, where s is what the Splitter `name` stored in
    the previous timestep. `op` is "add", "mul", "concat" or a function of the two."""

    name: str
    layers: tuple[Layer, ...]
    op: Merge

    def __init__(
        self, name: str, *through: Layer, op: Merge = "add", layers: Sequence[Layer] = ()
    ) -> None:
        vars(self).update(
            name=checked_name("A Merger", name),
            layers=tuple(map(checked_layer, (*through, *layers))),
            op=checked_merge("op", op),
        )

    @property
    def keeps_shape(self) -> bool:
        return self.op in ("add", "mul")

    def __repr__(self) -> str:
        op = [] if self.op == "add" else [f"op={getattr(self.op, '__name__', repr(self.op))}"]
        return f"Merger({', '.join([repr(self.name), *map(repr, self.layers), *op])})"


Item = Layer | Splitter | Merger
