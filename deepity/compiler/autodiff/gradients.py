"""Reverse-mode gradients, from the rule in each op's definition."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from deepity.compiler.ir.node import Constant, Kind, Node, Placeholder, Type, walk
from deepity.compiler.ir.tables import Table
from deepity.compiler.trace import algebra, ops, structured
from deepity.compiler.trace.elementwise import Elementwise
from deepity.compiler.trace.tensor import Tensor, shapeless


def has_poles(values: Iterable[Node]) -> bool:
    """Whether these can be finite where their gradients are not, as a square root is at 0."""
    return any(
        not isinstance(node.args[node.op.pole_in], Constant)
        for node in walk(values)
        if isinstance(node.op, Elementwise) and node.op.pole_in is not None
    )


def placeholder(like: Tensor) -> Tensor:
    """A new unknown. Nothing simplifies against it, so it is safe to differentiate by."""
    return Tensor(Placeholder(like.node.type), like.dims)


def substitute[K: Hashable](
    tensors: Mapping[K, Tensor], replacements: Iterable[tuple[Tensor, Tensor]]
) -> dict[K, Tensor]:
    """`tensors`, with the first of each pair replaced by the second."""
    new = algebra.substitute(
        (x.node for x in tensors.values()),
        {
            old.node: algebra.broadcast(new.node_as(old.kind), old.node.type)
            for old, new in replacements
        },
    )
    return {key: Tensor(new[x.node], x.dims) for key, x in tensors.items()}


def backward[K: Hashable](
    seeds: Iterable[tuple[Tensor, Tensor | float]],
    unknowns: Mapping[K, Tensor],
    feedback: Iterable[tuple[Tensor, Tensor]] = (),
) -> dict[K, Tensor]:
    """The gradient of the sum of every `value * seed`, seeds held fixed, in each unknown.

    Each pair in `feedback` names weights and what carries gradients back in their place.
    """
    wanted = {x.stored for x in unknowns.values()}
    oldest = min((node.serial for node in wanted), default=0)
    swapped = {weights.node: carrier.node for weights, carrier in feedback}
    found: dict[Node, Node] = {}

    def add(node: Node, gradient: Node) -> None:
        known = found.get(node)
        found[node] = gradient if known is None else algebra.elementwise(ops.add, known, gradient)

    for value, seed in seeds:
        add(value.node, (ops.zeros_like(value) + seed).node)
    reached = set(wanted)
    path = []
    for node in walk(list(found), lambda node: node.serial > oldest and node not in wanted):
        if node.op.gradient and not reached.isdisjoint(node.args):
            reached.add(node)
            path.append(node)
    for node in reversed(path):
        if node in found:
            for arg, gradient in zip(node.args, _rule(node, found[node], swapped), strict=True):
                if arg in reached and gradient is not None:
                    add(arg, _summed_to(gradient() if callable(gradient) else gradient, arg.type))
    return {
        key: Tensor(found[x.stored], x.dims, x.order) if x.stored in found else ops.zeros_like(x)
        for key, x in unknowns.items()
    }


def gradient[K: Hashable](
    function: Callable[[dict[K, Tensor]], Iterable[Tensor]],
    at: Mapping[K, Tensor],
    feedback: Iterable[tuple[Tensor, Tensor]] = (),
) -> dict[K, Tensor]:
    """The gradient of the sum of everything that `function` gives, in each of its inputs."""
    unknowns = {key: placeholder(x) for key, x in at.items()}
    gradients = backward([(value, 1.0) for value in function(unknowns)], unknowns, feedback)
    return substitute(gradients, [(unknowns[key], x) for key, x in at.items()])


def _rule(node: Node, g: Node, swapped: Mapping[Node, Node]) -> Iterable[Any]:
    rule = node.op.gradient
    assert rule
    if node.op.is_elementwise:
        parts = rule(*map(shapeless, (g, node, *node.args)))
        return [None if part is None else part.stored for part in parts]
    if swapped and node.op is structured.product:
        x, weights = node.args
        node = Node(node.op, (x, algebra.substitute([weights], swapped)[weights]), node.attr)
    return rule(g, node)


def _summed_to(g: Node, type: Type) -> Node:
    """Undo broadcasting."""
    if g.type.positions > type.positions:
        g = structured.sum_pool(g, by=Table(np.arange(g.type.positions)[None]))
    if g.type.width > type.width:
        g = structured.sum_columns(g)
    if g.type.kind != Kind.SHARED and type.kind == Kind.SHARED:
        g = structured.sum_batch(g)
    return g
