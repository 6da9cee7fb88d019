"""Shapes and parameters, found by running the forward code on traced arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce

from deepity.compiler.autodiff.gradients import placeholder
from deepity.compiler.ir.node import tracing
from deepity.compiler.trace import ops
from deepity.compiler.trace.batch import spread, variable, zero_samples
from deepity.compiler.trace.tensor import Shape, Tensor
from deepity.graphs.graph import Merge
from deepity.layers.base import Layer, Parameter
from deepity.layers.cells import Cell


def probe(key: str, layer: Layer, shape: Shape) -> tuple[Shape, dict[str, Parameter]]:
    """A layer's output shape and parameters, for input samples of this shape."""
    try:
        parameters = layer.parameters(shape)
        with tracing():
            weights = {name: variable(name, tuple(p.shape)) for name, p in parameters.items()}
            x = placeholder(zero_samples(shape))
            y, again = (_first_output(layer, x, weights) for _ in range(2))
        if not isinstance(y, Tensor) or not y.batched or not y.dims:
            raise ValueError(f"It must return an array of shape (batch, ...), not {y!r}.")
        if again.stored is not y.stored:
            raise ValueError(
                "It computes something else each time. A layer is traced, not run on each batch, "
                "so it cannot draw random numbers from NumPy or keep a count. Use ops.normal or "
                "ops.uniform."
            )
    except ValueError as error:
        raise ValueError(f"Layer {key}, {layer!r}: {error}") from error
    return y.dims, parameters


def _first_output(layer: Layer, x: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
    if not isinstance(layer, Cell):
        return layer.forward(x, **weights)
    zeros = zero_samples(layer.state_shape(x.dims))
    return layer.step(x, [zeros] * (1 + len(layer.memories)), **weights)[0]


def merged(name: str, merge: Merge, parts: Mapping[str, Tensor]) -> Tensor:
    """What arrives at node `name` along these edges, as one array."""
    values: Sequence[Tensor] = list(parts.values())
    if callable(merge):
        return reduce(merge, values)
    # In a product, one number may be the gain of a whole node.
    whole = [x for x in values if merge != "mul" or set(x.dims) != {1}] or values
    values = [x if any(x is y for y in whole) else spread(x, whole[0]) for x in values]
    if len({x.dims[merge == "concat" :] for x in whole}) > 1:
        shapes = ", ".join(f"{edge!r} gives {x.dims}" for edge, x in parts.items())
        raise ValueError(f"Node {name!r} cannot {merge} shapes that differ: {shapes}.")
    if merge == "concat":
        return ops.concat(values, axis=1)
    return reduce(Tensor.__add__ if merge == "add" else Tensor.__mul__, values)
