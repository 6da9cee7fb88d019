"""Finishing a trace."""

from __future__ import annotations

from collections.abc import Mapping

from deepity.compiler.ir.node import Kind, Node, Result
from deepity.compiler.ir.program import Program
from deepity.compiler.trace.batch import is_stored_flat, variable
from deepity.compiler.trace.tensor import Tensor


def program_of(results: Mapping[str, Tensor], changed: Mapping[str, Tensor] = {}) -> Program:
    """What computes `results`, and gives variables their `changed` values.

    A batched result is flattened; a shared one is its matrix.
    """
    named: dict[str, Node] = {}
    places: dict[Node, Node] = {}  # results with one value have one place
    for name, x in results.items():
        if x.node.type.kind == Kind.FRAMES:
            named[name] = x.node
        else:
            value = (x.reshape(None, -1) if x.batched and not is_stored_flat(x.dims) else x).node
            named[name] = places.setdefault(value, Result(value.type))
    assignments = {place: value for value, place in places.items()}
    assignments |= {variable(name, x.dims).node: x.node for name, x in changed.items()}
    return Program.traced(named, assignments)
