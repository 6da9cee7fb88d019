"""What a layer can know beyond its input and weights: whether this is training, random numbers,
and statistics of the batch."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count, repeat
from typing import Any, cast

from deepity.compiler.ir.node import Variable
from deepity.compiler.trace import batch
from deepity.compiler.trace.tensor import Shape, Tensor, Tensors

# A layer's key in its network, and how many times it has asked for something before.
Place = tuple[str, int]


@dataclass(frozen=True)
class Context:
    """One for each pass through a network. It notes what the layers ask of it.

    Random numbers depend on the call's "keys", the `timestep` and their place alone, so a layer
    that is traced again gets the same ones. Any statistics that are `held` are not recomputed.
    """

    is_training: bool = False
    timestep: Tensor | float = 0
    held: Mapping[Place, Tensor] = field(default_factory=dict)
    draws: set[Place] = field(default_factory=set)
    statistics: dict[Place, Tensor] = field(default_factory=dict)
    updates: dict[Place, tuple[str, Callable[[Tensor], Tensor]]] = field(default_factory=dict)

    def at(self, key: str) -> AbstractContextManager[None]:
        """Open while the layer of this key is traced."""
        return _Entered((self, zip(repeat(key), count())))

    def updated(self, buffers: Tensors) -> Tensors:
        """These buffers, after every update that a layer has asked for."""
        buffers = dict(buffers)
        for key, update in self.updates.values():
            buffers[key] = update(buffers[key])
        return buffers


_current: ContextVar[tuple[Context, Iterator[Place]]] = ContextVar("context")


@dataclass(slots=True)
class _Entered:
    """It is entered for every layer, and is quicker than a generator."""

    current: tuple[Context, Iterator[Place]]
    token: Any = None

    def __enter__(self) -> None:
        self.token = _current.set(self.current)

    def __exit__(self, *_: object) -> None:
        _current.reset(self.token)


_NO_LAYER = Context()


def outside_layers() -> AbstractContextManager[None]:
    """Open while a rule or a solver is traced, whose draws would otherwise be their mean."""
    return _NO_LAYER.at("")


def renamed(key: str) -> AbstractContextManager[None]:
    """Open to give part of a layer a key of its own."""
    current = _current.get(None)
    return (current[0] if current else Context()).at(key)


def is_training() -> bool:
    """Whether the network is learning from this batch, as opposed to predicting."""
    current = _current.get(None)
    return current is not None and current[0].is_training


def normal(shape: Sequence[Any]) -> Tensor:
    """Standard normal numbers for each sample, of a shape such as `x.shape`, in training.

    Otherwise they are their mean, 0. They stay the same while a PCN settles.
    """
    return _drawn(batch.normal, shape, mean=0.0)


def uniform(shape: Sequence[Any]) -> Tensor:
    """As `normal`, but uniform from 0 to below 1, with a mean of 0.5."""
    return _drawn(batch.uniform, shape, mean=0.5)


def batch_mean(x: Tensor) -> Tensor:
    """The mean over the batch, in training."""
    context, places = _current.get()
    place = next(places)
    held = context.held.get(place)
    mean = context.statistics[place] = batch.batch_mean(x) if held is None else held
    return mean


def update(buffer: Tensor, function: Callable[[Tensor], Tensor]) -> None:
    """Have the training step replace one of the layer's buffers by this function of it."""
    context, places = _current.get()
    context.updates[next(places)] = cast(Variable, buffer.node).name, function


def _drawn(
    draw: Callable[[Shape, Tensor, Tensor | float, int], Tensor], shape: Sequence[Any], mean: float
) -> Tensor:
    if not isinstance(shape, tuple | list) or not shape or shape[0] is not None:
        raise ValueError(f"Random numbers need a shape like x.shape, (None, ...), not {shape!r}.")
    dims = tuple(shape[1:])
    if _current.get((None,))[0] is _NO_LAYER:
        raise ValueError(
            "ops.normal and ops.uniform are for layers. In a rule, set is_random = True and call "
            "net.normal; to add noise to a solver's moves, configure noise=."
        )
    if not is_training():
        return batch.zero_samples(dims) + mean
    context, places = _current.get()
    context.draws.add(place := next(places))
    stream = zlib.crc32(repr(place).encode()) % batch.HASH_RANGE
    return draw(dims, batch.samples("keys", (2,)), context.timestep, stream)
