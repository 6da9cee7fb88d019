"""The primitives, each built through the simplifications that apply to it.

Simplifying is exact for finite values, so an expression has one value wherever it is built.
`deepity.backends.interpreter` defines what each primitive computes.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from deepity.program.node import SCALAR, Kind, Node, Type, intern, walk
from deepity.program.tables import DENSE, Table, Window

TRANSCENDENTAL = frozenset({"exp", "log", "tanh", "sigmoid", "erf", "sin", "cos"})
ELEMENTWISE = TRANSCENDENTAL | {
    *("broadcast", "detach", "negative", "abs", "square", "sqrt", "isfinite"),
    *("add", "subtract", "multiply", "divide", "maximum", "minimum"),
    *("greater", "greater_equal", "equal", "where", "hash"),
}
IMMEDIATE = ("constant", "step")  # known to a kernel without reading memory

# The arguments in which each structured primitive is linear.
LINEAR_IN = {
    "product": (0, 1),
    "outer": (0, 1),
    "transpose": (0,),
    "sum_columns": (0,),
    "sum_rows": (0,),
    "sum_pool": (0,),
    "unpool": (0,),
    "take": (0,),
}

_FOLDED: dict[str, Callable[..., float]] = {
    "negative": operator.neg,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "square": lambda x: x * x,
}


def constant(value: float) -> Node:
    return intern("constant", SCALAR, attr=float(value))


def broadcast(x: Node, type: Type) -> Node:
    return x if x.type == type else intern("broadcast", type, (_narrow(x),))


def zeros(type: Type) -> Node:
    return broadcast(constant(0), type)


def is_zero(x: Node) -> bool:
    return _number(_narrow(x)) == 0


def elementwise(op: str, *args: Node) -> Node:
    """Apply `op` to each element. An axis of length one, or a shared value, is repeated."""
    narrow = tuple(map(_narrow, args))
    node = _simplified(op, narrow) or intern(op, _joint_type(narrow), narrow)
    return broadcast(node, _joint_type(args))


def product(x: Node, weights: Node, window: Window) -> Node:
    """Each output position sums, over the taps, its source times that tap's block of rows."""
    if window == DENSE and x.op == "take" and x.attr.permutes(math.prod(x.args[0].type[1:])):
        # Reordering the weights once is cheaper than flattening an image at every step.
        weights = pool("sum", weights, x.attr.inverse(x.type.width))
        x = x.args[0]
        window = Window(size=(x.type.positions, 1), kernel=(x.type.positions, 1))
    type = Type(x.type.kind, window.outputs, weights.type.width)
    return structured("product", type, (x, weights), window)


def outer(x: Node, y: Node, window: Window) -> Node:
    """The gradient of `product(x, weights)` in its weights, summed over samples and frames."""
    type = Type(Kind.SHARED, window.taps * x.type.width, y.type.width)
    return structured("outer", type, (x, y), window)


def transpose(weights: Node, taps: int = 1) -> Node:
    """Transpose each tap's block of rows."""
    _, rows, width = weights.type
    return structured("transpose", Type(Kind.SHARED, taps * width, rows // taps), (weights,), taps)


def reduce_columns(how: str, x: Node) -> Node:
    """The "sum" or "max" along the width."""
    return x if x.type.width == 1 else structured(f"{how}_columns", x.type._replace(width=1), (x,))


def sum_rows(x: Node) -> Node:
    """The sum over samples, and over frames if there are any."""
    return structured("sum_rows", x.type._replace(kind=Kind.SHARED), (x,))


def pool(how: str, x: Node, table: Table) -> Node:
    """The "sum", "max" or "argmax" (the first) of the positions that `table` lists."""
    return structured(f"{how}_pool", x.type._replace(positions=table.outputs), (x,), table)


def unpool(y: Node, winners: Node, table: Table) -> Node:
    """Each position sums `y` over the listed windows of which it is the winner."""
    return structured("unpool", y.type._replace(positions=table.outputs), (y, winners), table)


def take(x: Node, table: Table, positions: int, width: int) -> Node:
    """Each element of a new matrix sums the elements of `x` that `table` lists."""
    return structured("take", Type(x.type.kind, positions, width), (x,), table)


def structured(op: str, type: Type, args: tuple[Node, ...], attr: Any = None) -> Node:
    for index in LINEAR_IN.get(op, ()):
        arg = args[index]
        if is_zero(arg):
            return zeros(type)
        # A sign moves outwards, where it costs nothing and leaves one array to read.
        if arg.op == "negative":
            unsigned = (*args[:index], arg.args[0], *args[index + 1 :])
            return elementwise("negative", structured(op, type, unsigned, attr))
    if op == "transpose" and args[0].op == "transpose" and args[0].attr == attr:
        return args[0].args[0]
    if op == "sum_pool" and args[0].type.positions == 1 and attr.repeats_one:
        return broadcast(args[0], type)
    # Structured operations read memory, so an immediate is first written out.
    stored = (intern("broadcast", x.type, (x,)) if x.op in IMMEDIATE else x for x in args)
    return intern(op, type, tuple(stored), attr)


def rebuild(node: Node, args: tuple[Node, ...]) -> Node:
    """The same operation on other arguments of the same types."""
    if args == node.args:
        return node
    if node.op == "broadcast":
        return broadcast(args[0], node.type)
    if node.op in ELEMENTWISE:
        return elementwise(node.op, *args)
    return structured(node.op, node.type, args, node.attr)


def substitute(roots: Iterable[Node], replacements: Mapping[Node, Node]) -> dict[Node, Node]:
    """What each root, and each affected node under it, becomes after the replacements."""
    roots = list(roots)
    oldest = min((node.serial for node in replacements), default=0)
    new = {root: root for root in roots} | dict(replacements)
    for node in walk(roots, lambda node: node.serial > oldest and node not in replacements):
        new[node] = rebuild(node, tuple([new.get(arg, arg) for arg in node.args]))
    return new


def _joint_type(args: tuple[Node, ...]) -> Type:
    type = args[0].type
    for arg in args[1:]:
        if arg.type != type and arg.type != SCALAR:
            type = Type(*map(max, type, arg.type))  # type: ignore[arg-type]
    return type


def _narrow(x: Node) -> Node:
    return x.args[0] if x.op == "broadcast" else x


def _number(x: Node) -> float | None:
    return x.attr if x.op == "constant" else None


def _simplified(op: str, args: tuple[Node, ...]) -> Node | None:
    numbers = [_number(arg) for arg in args]
    if op in _FOLDED and None not in numbers:
        return constant(_FOLDED[op](*numbers))
    match op, *numbers:
        case ("add" | "subtract", _, 0) | ("multiply" | "divide", _, 1):
            return args[0]
        case ("add", 0, _) | ("multiply", 1, _):
            return args[1]
        case ("subtract", 0, _) | ("multiply", -1, _):
            return elementwise("negative", args[1])
        case ("multiply", _, -1):
            return elementwise("negative", args[0])
        case ("multiply" | "divide", 0, _) | ("multiply", _, 0) | ("tanh" | "abs" | "detach", 0):
            return constant(0)
        case ("subtract", _, _) if args[0] is args[1]:
            return constant(0)
        case ("where", condition, _, _) if condition is not None or args[1] is args[2]:
            return args[1] if condition else args[2]
    return _sign_moved_out(op, args)


def _sign_moved_out(op: str, args: tuple[Node, ...]) -> Node | None:
    negated = [arg.op == "negative" for arg in args]
    if not any(negated):
        return None
    bare = [arg.args[0] if sign else arg for arg, sign in zip(args, negated, strict=True)]
    match op, *negated:
        case ("negative", True):
            return bare[0]
        case ("add", _, True):
            return elementwise("subtract", args[0], bare[1])
        case ("add", True, False):
            return elementwise("subtract", args[1], bare[0])
        case ("subtract", _, True):
            return elementwise("add", args[0], bare[1])
        case ("subtract", True, False):
            return elementwise("negative", elementwise("add", *bare))
        case ("multiply" | "divide", True, True) | ("square" | "abs", True):
            return elementwise(op, *bare)
        case ("multiply" | "divide", _, _):
            return elementwise("negative", elementwise(op, *bare))
        case ("where", False, _, _) if is_zero(args[1]) or is_zero(args[2]):
            return elementwise("negative", elementwise(op, *bare))
    return None
