"""The values of a program.

Every value is a matrix of `positions` x `width`: one for the whole network, one for each
sample, or one for each sample and step. A vector has one position; an image has one per pixel.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from deepity.program.loops import Loop


class Kind(IntEnum):
    SHARED = 0  # (positions, width): weights, rates
    ROWS = 1  # (batch, positions, width)
    FRAMES = 2  # (steps, batch, positions, width)


class Type(NamedTuple):
    kind: Kind
    positions: int
    width: int


SCALAR = Type(Kind.SHARED, 1, 1)

_serials = itertools.count()
_traced: ContextVar[dict[Hashable, Node]] = ContextVar("traced")
coarse_products = ContextVar("coarse_products", default=False)


class Node:
    """One operation. `loop` is the loop whose steps change it, if there is one."""

    __slots__ = ("args", "attr", "loop", "op", "serial", "type")

    def __init__(
        self,
        op: str,
        type: Type,
        args: tuple[Node, ...] = (),
        attr: Any = None,
        loop: Loop | None = None,
    ) -> None:
        self.op = op
        self.type = type
        self.args = args
        self.attr = attr
        self.serial = next(_serials)
        for arg in args:
            loop = loop or arg.loop
        self.loop: Loop | None = loop

    def __repr__(self) -> str:
        return f"%{self.serial} = {self.op}({', '.join(f'%{arg.serial}' for arg in self.args)})"


@contextmanager
def tracing(coarse: bool = False) -> Iterator[None]:
    """Open a scope in which equal expressions are one node. `coarse` is for mixed precision."""
    with _setting(_traced, {}), _setting(coarse_products, coarse):
        yield


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def intern(
    op: str, type: Type, args: tuple[Node, ...] = (), attr: Any = None, loop: Loop | None = None
) -> Node:
    """The one node for this expression, which removes common subexpressions as they arise."""
    traced = _traced.get(None)
    if traced is None:
        raise RuntimeError(
            "deepity.ops works on the traced arrays that a network hands to a layer. "
            "To evaluate a layer, put it in a network and call predict."
        )
    key = (op, type, args, attr)
    node = traced.get(key)
    if node is None:
        node = traced[key] = Node(op, type, args, attr, loop)
    return node


def equate(expression: Node, known: Node) -> None:
    """From now on, tracing this expression gives `known`."""
    _traced.get()[expression.op, expression.type, expression.args, expression.attr] = known


def walk(roots: Iterable[Node], within: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """The nodes that `roots` are made from, arguments first, going only where `within` holds."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        parent, children = stack[-1]
        for child in children:
            if child not in seen and within(child):
                seen.add(child)
                stack.append((child, iter(child.args)))
                break
        else:
            stack.pop()
            if parent is not None:
                order.append(parent)
    return order


def users_of(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """For each argument of `nodes`, the nodes that take it."""
    users: dict[Node, list[Node]] = {}
    for node in nodes:
        for arg in dict.fromkeys(node.args):
            users.setdefault(arg, []).append(node)
    return users
