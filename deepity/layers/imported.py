"""A stretch of a PyTorch module, as data that a checkpoint can hold."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from deepity.compiler.trace import context
from deepity.compiler.trace.tensor import Shape, Tensor
from deepity.errors import one_of
from deepity.layers.base import Layer, Parameter
from deepity.layers.shared import SharedParameter
from deepity.layers.torch_functions import FEATURE_AXES, FUNCTIONS

# The name of its value, its function, its arguments, and its keywords as pairs. Any argument that
# is a tuple is tagged: ("value", name), ("tuple", *items), ("slice", *ends) or ("...",).
type Call = tuple[str, str, tuple[Any, ...], tuple[tuple[str, Any], ...]]
# Its keys in the module, which are several if it is tied; its shape; and whether it is learned.
type Weight = tuple[tuple[str, ...], Shape, bool]


@dataclass(frozen=True, eq=False)
class Imported(Layer):
    """What `from_torch` puts on an edge: `calls` that lead from the `inputs` to the last value.

    A weight is the value "/<key>", and keeps its key in the network.
    """

    inputs: tuple[str, ...]
    calls: tuple[Call, ...]
    weights: tuple[Weight, ...] = ()

    def __post_init__(self) -> None:
        for _, function, _, _ in self.calls:
            one_of("PyTorch function", function, FUNCTIONS)

    @property
    def feature_axis(self) -> int | None:
        return next(filter(None, (FEATURE_AXES.get(x[1]) for x in reversed(self.calls))), None)

    @property
    def vocabulary(self) -> int | None:
        rows = {("value", f"/{keys[0]}"): shape[0] for keys, shape, _ in self.weights if shape}
        lookups = (args for _, function, args, _ in self.calls if function == "embedding")
        read = (x for x in lookups if isinstance(x[0], tuple) and isinstance(x[1], tuple))
        return next((rows.get(x[1]) for x in read if x[0] == ("value", *self.inputs)), None)

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        return {f"/{weight[0][0]}": _parameter(*weight) for weight in self.weights}

    def forward(self, x: Tensor, **parameters: Tensor) -> Tensor:
        return self(x, **parameters)

    def __call__(self, *given: Tensor, **parameters: Tensor) -> Tensor:
        values = parameters | dict(zip(self.inputs, given, strict=True))
        for call in self.calls:
            values[call[0]] = evaluated(call, values)
        return values[self.calls[-1][0]] if self.calls else given[0]

    def __repr__(self) -> str:
        names = [function for _, function, _, _ in self.calls]
        shown = names if len(names) < 7 else [*names[:3], f"<{len(names) - 5} more>", *names[-2:]]
        return f"Imported({', '.join(shown)})"


def evaluated(call: Call, values: Mapping[str, Any]) -> Any:
    def decoded(x: Any) -> Any:
        match x if isinstance(x, tuple) else None:
            case ("value", name):
                return values[name]
            case ("tuple", *items):
                return tuple(map(decoded, items))
            case ("slice", *ends):
                return slice(*ends)
            case ("...",):
                return ...
        return x

    name, function, args, keywords = call
    # A call that several edges share then draws one mask, and moves its buffers once.
    with context.renamed(name):
        return FUNCTIONS[function](*map(decoded, args), **{k: decoded(x) for k, x in keywords})


def values_read(call: Call) -> list[str]:
    def within(x: Any) -> Iterator[str]:
        if isinstance(x, tuple) and x[0] == "value":
            yield x[1]
        elif isinstance(x, tuple) and x[0] == "tuple":
            yield from (name for item in x[1:] for name in within(item))

    _, _, args, keywords = call
    return list(within(("tuple", *args, *(x for _, x in keywords))))


def _parameter(keys: tuple[str, ...], shape: Shape, is_learned: bool) -> Parameter:
    """How it starts matters only to `reinitialize`."""
    if len(shape) > 1:
        own = Parameter.weight(shape, math.prod(shape[1:]), math.prod(shape) // shape[1])
    else:
        own = Parameter.constant(shape, float(keys[0].endswith(("weight", "var"))))
    is_weight = own.is_weight and is_learned
    return SharedParameter(
        shape, own.init, is_weight, own.fan_in, None, not is_learned, key=keys[0], aliases=keys[1:]
    )
