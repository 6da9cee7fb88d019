"""Recurrent cells, for feedback networks."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from deepity.compiler.trace import ops
from deepity.compiler.trace.images import channels_of, conv2d
from deepity.compiler.trace.tensor import Shape, Tensor
from deepity.errors import one_of, whole_number
from deepity.layers.base import Layer, Parameter
from deepity.layers.bias import Bias


class Cell(Layer):
    """A layer whose output is a node's state, and which reads that state a timestep later.

    It may keep other `memories` of the same shape, each named "<node>.<memory>".
    """

    memories: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def state_shape(self, shape: Shape) -> Shape:
        """For input samples of this shape."""

    @abstractmethod
    def step(self, x: Tensor, before: Sequence[Tensor], **parameters: Tensor) -> list[Tensor]:
        """The state and then each memory, from what they were `before`."""

    def forward(self, x: Tensor, **parameters: Any) -> Tensor:
        raise ValueError(
            f"{self!r} keeps a state, so it cannot be inside another layer. Put it in the "
            "network's list, or last on an edge."
        )


@dataclass(frozen=True)
class _DenseCell(Cell):
    width: int

    gates: ClassVar[int]

    def __post_init__(self) -> None:
        whole_number(f"{type(self).__name__}'s width", self.width)

    def state_shape(self, shape: Shape) -> Shape:
        return (self.width,)

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        if len(shape) > 1:
            raise ValueError(f"It takes vectors, but gets shape {shape}. Put Flatten() before it.")
        rows, bias = self.gates * self.width, Parameter.bias((self.gates * self.width,), self.width)
        return {
            "weight_ih_l0": Parameter((rows, shape[0]), bias.init, fan_in=shape[0]),
            "weight_hh_l0": Parameter((rows, self.width), bias.init, fan_in=self.width),
            "bias_ih_l0": bias,
            "bias_hh_l0": bias,
        }

    def _drives(self, x: Tensor, h: Tensor, parameters: dict[str, Tensor]) -> Iterator[Tensor]:
        """Of all the gates: from the input, and then from the state."""
        for source, side in ((x, "ih"), (h, "hh")):
            yield source @ parameters[f"weight_{side}_l0"].T + parameters[f"bias_{side}_l0"]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.width})"


@dataclass(frozen=True, repr=False)
class GRU(_DenseCell):
    """PyTorch's `nn.GRU` of one layer, with its keys and its starting weights."""

    gates = 3

    def step(self, x: Tensor, before: Sequence[Tensor], **parameters: Tensor) -> list[Tensor]:
        (h,) = before
        given, own = (_split(drives, 3) for drives in self._drives(x, h, parameters))
        reset, keep = ops.sigmoid(given[0] + own[0]), ops.sigmoid(given[1] + own[1])
        new = ops.tanh(given[2] + reset * own[2])
        return [new + keep * (h - new)]


@dataclass(frozen=True, repr=False)
class LSTM(_DenseCell):
    """PyTorch's `nn.LSTM` of one layer, with its keys and its starting weights."""

    gates = 4
    memories = ("c",)

    def step(self, x: Tensor, before: Sequence[Tensor], **parameters: Tensor) -> list[Tensor]:
        h, c = before
        given, own = self._drives(x, h, parameters)
        return _gated(given + own, c, ops.sigmoid)


@dataclass(frozen=True)
class ConvLSTM(Cell):
    """An LSTM whose products are convolutions, padded to keep the image's size.

    "weight_ih", "weight_hh" and "bias" stack the gates in PyTorch's order: input, forget, cell,
    output. With `hard_gates`, a gate is clip(0.2 x + 0.5, 0, 1) and not a sigmoid.
    """

    channels: int
    kernel: int
    hard_gates: bool = False

    memories = ("c",)

    def __post_init__(self) -> None:
        whole_number("ConvLSTM's channels", self.channels)
        one_of("value for hard_gates", self.hard_gates, (True, False))
        if whole_number("ConvLSTM's kernel", self.kernel) % 2 == 0:
            raise ValueError(f"ConvLSTM's kernel must be odd to keep the size, not {self.kernel}.")

    def state_shape(self, shape: Shape) -> Shape:
        return (self.channels, *shape[1:])

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        reads, taps = {"ih": channels_of(shape), "hh": self.channels}, (self.kernel, self.kernel)
        fan_in, fan_out = (n * math.prod(taps) for n in (sum(reads.values()), self.channels))
        weights = {
            f"weight_{side}": Parameter.weight((4 * self.channels, n, *taps), fan_in, fan_out)
            for side, n in reads.items()
        }
        return weights | Bias().parameters((4 * self.channels,))

    def step(self, x: Tensor, before: Sequence[Tensor], **parameters: Tensor) -> list[Tensor]:
        (h, c), pad = before, self.kernel // 2
        given, own = (
            conv2d(y, parameters[f"weight_{side}"], 1, pad) for y, side in ((x, "ih"), (h, "hh"))
        )
        drives = given + own + parameters["bias"].reshape(-1, 1, 1)
        return _gated(drives, c, _hard_sigmoid if self.hard_gates else ops.sigmoid)


@dataclass(frozen=True)
class RectifiedErrors(Layer):
    """PredNet's error units. From a prediction p and a target a, concatenated, it gives
    relu(p - a) and relu(a - p), concatenated."""

    def forward(self, x: Tensor) -> Tensor:
        half = x.dims[0] // 2
        if x.dims[0] % 2:
            raise ValueError(f"It takes two equal halves, concatenated, but gets shape {x.dims}.")
        return ops.larger(x - ops.concat([x[:, half:], x[:, :half]]), 0)


def _split(stacked: Tensor, count: int) -> list[Tensor]:
    size = stacked.dims[0] // count
    return [stacked[:, index * size : (index + 1) * size] for index in range(count)]


def _gated(drives: Tensor, c: Tensor, gate: Callable[[Tensor], Tensor]) -> list[Tensor]:
    admit, keep, new, show = _split(drives, 4)
    c = gate(keep) * c + gate(admit) * ops.tanh(new)
    return [gate(show) * ops.tanh(c), c]


def _hard_sigmoid(x: Tensor) -> Tensor:
    return ops.clip(0.2 * x + 0.5, 0, 1)
