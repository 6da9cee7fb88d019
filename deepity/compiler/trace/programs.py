"""Finishing a trace."""

from __future__ import annotations

from collections.abc import Mapping

from deepity.compiler.ir.node import Kind, Node, Result
from deepity.compiler.ir.program import Program
from deepity.compiler.trace import ops
from deepity.compiler.trace.batch import is_stored_flat, variable
from deepity.compiler.trace.tensor import Tensor


def program_of(
    results: Mapping[str, Tensor], changed: Mapping[str, Tensor] = {}, allowed: Tensor | float = 1.0
) -> Program:
    """What computes `results`, and gives variables their `changed` values unless `allowed` is 0.

    A batched result is flattened; a shared one is its matrix.
    """
    named: dict[str, Node] = {}
    assignments: dict[Node, Node] = {}
    for name, x in results.items():
        if x.node.type.kind == Kind.FRAMES:
            named[name] = x.node
        else:
            value = (x.reshape(None, -1) if x.batched and not is_stored_flat(x.dims) else x).node
            named[name] = Result(value.type)
            assignments[named[name]] = value
    for name, x in changed.items():
        old = variable(name, x.dims)
        assignments[old.node] = ops.where(allowed, x, old).node
    return Program.traced(named, assignments)
