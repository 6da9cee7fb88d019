"""Building nodes, through the simplifications that apply to them.

Simplifying is exact for finite values, so an expression has one value wherever it is built.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from operator import attrgetter

from deepity.compiler.ir.node import (
    SCALAR,
    Attribute,
    Constant,
    Immediate,
    Node,
    Op,
    Step,
    Type,
    intern,
    newer,
    operation,
)
from deepity.compiler.trace import elementwise as ew
from deepity.compiler.trace.elementwise import Elementwise

_OP, _TYPE, _SERIAL = map(attrgetter, ("op", "type", "serial"))
_SIMPLIFIED = frozenset({Constant.op, Step.op, ew.broadcast, ew.negative})  # as arguments
_SPECIAL_NUMBERS = frozenset({0, 1, -1})


def constant(value: float) -> Node:
    return intern(Constant, SCALAR, float(value))


def broadcast(x: Node, type: Type) -> Node:
    return x if x.type == type else operation(ew.broadcast, (_narrow(x),), type)


def zeros(type: Type) -> Node:
    return broadcast(constant(0), type)


def is_zero(x: Node) -> bool:
    x = _narrow(x)
    return type(x) is Constant and x.value == 0


def elementwise(op: Elementwise, *args: Node) -> Node:
    previous = None
    for x in args:
        if x.op in _SIMPLIFIED or x is previous:
            return _simplified(op, args) or operation(op, args)
        previous = x
    return operation(op, args)


def _simplified(op: Elementwise, args: tuple[Node, ...]) -> Node | None:
    ops = list(map(_OP, args))
    simpler = (
        (ew.broadcast in ops and _narrowed(op, args))
        or (Constant.op in ops and _folded(op, args))
        or (args[-1] in args[:-1] and _of_equal_arguments(op, args))
        or (ew.negative in ops and _sign_moved_out(op, args))
    )
    return broadcast(simpler, ew.joint_type(None, *map(_TYPE, args))) if simpler else None


def structured(op: Op, args: tuple[Node, ...], attr: Attribute = None) -> Node:
    if _SIMPLIFIED.isdisjoint(map(_OP, args)):
        return op.shortcut(args, attr) or operation(op, args, attr)
    for index in op.linear_in:
        arg = args[index]
        if is_zero(arg):
            return zeros(op.result_type(attr, *map(_TYPE, args)))
        # A sign moves outwards, where it costs nothing and leaves one array to read.
        if arg.op is ew.negative:
            unsigned = (*args[:index], arg.args[0], *args[index + 1 :])
            return elementwise(ew.negative, structured(op, unsigned, attr))
    return op.shortcut(args, attr) or operation(op, tuple(map(_in_memory, args)), attr)


def rebuild(node: Node, args: tuple[Node, ...]) -> Node:
    """The same operation on other arguments."""
    if args == node.args:
        return node
    op = node.op
    if type(op) is Elementwise:
        return broadcast(args[0], node.type) if op is ew.broadcast else elementwise(op, *args)
    return (operation if op.is_elementwise else structured)(op, args, node.attr)


def substitute(roots: Iterable[Node], replacements: Mapping[Node, Node]) -> dict[Node, Node]:
    """What each root, and each affected node under it, becomes after the replacements."""
    new = {x: x for x in roots}
    nodes = newer(new, min(map(_SERIAL, replacements), default=0), replacements)
    new.update(replacements)
    for node in nodes:
        new[node] = rebuild(node, tuple(map(new.get, node.args, node.args)))
    return new


def _narrowed(op: Elementwise, args: tuple[Node, ...]) -> Node:
    return elementwise(op, *map(_narrow, args))


def _in_memory(x: Node) -> Node:
    return operation(ew.broadcast, (x,), x.type) if isinstance(x, Immediate) else x


def _narrow(x: Node) -> Node:
    return x.args[0] if x.op is ew.broadcast else x


def _folded(op: Elementwise, args: tuple[Node, ...]) -> Node | None:
    numbers = [x.value if type(x) is Constant else None for x in args]
    if op.fold and None not in numbers:
        return constant(op.fold(*numbers))
    if op is not ew.where and _SPECIAL_NUMBERS.isdisjoint(numbers):
        return None
    if 0 in numbers and (op.keeps_zero or any(numbers[index] == 0 for index in op.linear_in)):
        return constant(0)
    match op, *numbers:
        case (ew.add | ew.subtract, _, 0) | (ew.multiply | ew.divide, _, 1):
            return args[0]
        case (ew.tanh_from | ew.sigmoid_from, _, 0, _):
            return args[2]
        case (ew.add, 0, _) | (ew.multiply, 1, _):
            return args[1]
        case (ew.subtract, 0, _) | (ew.multiply, -1, _):
            return elementwise(ew.negative, args[1])
        case (ew.multiply, _, -1):
            return elementwise(ew.negative, args[0])
        case (ew.where, condition, _, _) if condition is not None:
            return args[1] if condition else args[2]
    return None


def _of_equal_arguments(op: Elementwise, args: tuple[Node, ...]) -> Node | None:
    if op is ew.where and args[1] is args[2]:
        return args[1]
    return constant(0) if op is ew.subtract else None


def _sign_moved_out(op: Elementwise, args: tuple[Node, ...]) -> Node | None:
    negated = [arg.op is ew.negative for arg in args]
    bare = [arg.args[0] if sign else arg for arg, sign in zip(args, negated, strict=True)]
    match op, *negated:
        case (ew.negative, True):
            return bare[0]
        case (ew.add, _, True):
            return elementwise(ew.subtract, args[0], bare[1])
        case (ew.add, True, False):
            return elementwise(ew.subtract, args[1], bare[0])
        case (ew.subtract, _, True):
            return elementwise(ew.add, args[0], bare[1])
        case (ew.subtract, True, False):
            return elementwise(ew.negative, elementwise(ew.add, *bare))
        case (ew.multiply | ew.divide, True, True) | (ew.square | ew.abs, True):
            return elementwise(op, *bare)
        case (ew.multiply | ew.divide, _, _):
            return elementwise(ew.negative, elementwise(op, *bare))
        case (ew.where, False, _, _) if is_zero(args[1]) or is_zero(args[2]):
            return elementwise(ew.negative, elementwise(op, *bare))
    return None
