"""Elementwise code that is traced once and used many times, as an optimiser's step is.

Each use is one node for each type of value that the code computes, and one for each result. So
whatever handles a program has a few nodes to visit for a weight, and not the optimiser's dozens.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeVar

from deepity.compiler.ir.node import Constant, Node, Op, Placeholder, Type, intern, users_of, walk
from deepity.compiler.trace.tensor import Tensor, Tensors

K = TypeVar("K")
V = TypeVar("V")

# A constant, or an op and the numbers of its arguments. A composite's own are numbered first.
Line = float | tuple[Op, tuple[int, ...]]


@dataclass(frozen=True, eq=False, repr=False)
class Composite(Op):
    """Its node's attribute is its type. It has several values, which only a `Part` can read."""

    lines: tuple[Line, ...] = ()
    results: tuple[int, ...] = ()

    is_elementwise = is_composite = True

    def values(
        self, args: Sequence[V], constant: Callable[[float], V], apply: Callable[..., V]
    ) -> list[V]:
        values = list(args)
        for line in self.lines:
            if isinstance(line, tuple):
                values.append(apply(line[0], *[values[number] for number in line[1]]))
            else:
                values.append(constant(line))
        return [values[number] for number in self.results]


@dataclass(frozen=True, eq=False, repr=False)
class Part(Op):
    index: int = 0

    is_elementwise = True


class _Call(NamedTuple):
    op: Composite
    type: Type
    args: list[Node]
    results: list[Node]


class _Template(NamedTuple):
    operands: list[Node]
    calls: list[_Call]
    results: dict[Any, Tensor]


def traced_once(function: Callable[..., dict[K, Tensor]]) -> Callable[..., dict[K, Tensor]]:
    """For use within one trace. `function` is traced for each set of shapes and of arguments that
    are not tensors. It is simply called if its code is not all elementwise, and in a loop, whose
    passes need to see each op."""
    templates: dict[Any, _Template | None] = {}

    def call(*args: Any, **named: Tensor) -> dict[K, Tensor]:
        given = *args, *named.values()
        key = *named, *[(x.dims, x.kind) if type(x) is Tensor else x for x in given]
        if key not in templates:
            templates[key] = _template(function, args, named)
        template, nodes = templates[key], [x.node for x in given if type(x) is Tensor]
        if template is None or any(node.loop for node in nodes):
            return function(*args, **named)
        new = dict(zip(template.operands, nodes, strict=True))
        for op, result_type, operands, results in template.calls:
            whole = (intern(Node, op, tuple(map(new.get, operands, operands)), result_type),)
            for index, result in enumerate(results):
                new[result] = intern(Node, _part(index), whole, None)
        return {k: Tensor(new.get(x.stored, x.stored), x.dims) for k, x in template.results.items()}

    return call


def _template(
    function: Callable[..., dict[K, Tensor]], given: Sequence[Any], named: Tensors
) -> _Template | None:
    operands: list[Node] = []

    def unknown(x: Any) -> Any:
        if type(x) is not Tensor:
            return x
        operands.append(Placeholder(x.node.type))
        return Tensor(operands[-1], x.dims)

    args = list(map(unknown, given))
    found = function(*args, **{name: unknown(x) for name, x in named.items()})
    results = {key: Tensor(x.node, x.dims) for key, x in found.items()}
    wanted = [x.stored for x in results.values()]
    if not all(node.op.is_elementwise for node in walk(wanted) if node.args):
        return None
    return _Template(operands, _calls(wanted), results)


def _calls(wanted: list[Node]) -> list[_Call]:
    nodes = [node for node in walk(wanted) if node.args]
    users, calls = users_of(nodes), []
    # An elementwise op's type is at least that of each argument, so this order is valid.
    for type in sorted({node.type for node in nodes}):
        own = [node for node in nodes if node.type == type]
        read = dict.fromkeys(arg for node in own for arg in node.args if arg not in own)
        args = [x for x in read if not isinstance(x, Constant)]
        constants = [x for x in read if isinstance(x, Constant)]
        leaving = [x for x in own if x in wanted or any(user.type != type for user in users[x])]
        number = [*args, *constants, *own].index
        lines = *(x.value for x in constants), *((x.op, tuple(map(number, x.args))) for x in own)
        calls.append(_Call(_composite(lines, tuple(map(number, leaving))), type, args, leaving))
    return calls


@cache
def _composite(lines: tuple[Line, ...], results: tuple[int, ...]) -> Composite:
    """One op for equal code, in any trace, so that a back end compiles it once."""
    ops = [line[0] for line in lines if isinstance(line, tuple)]
    return Composite(
        "composite",
        result_type=lambda type, *_: type,
        cost=sum(op.cost for op in ops),
        size=len(ops),
        lines=lines,
        results=results,
    )


@cache
def _part(index: int) -> Part:
    return Part(f"part{index}", result_type=lambda _, whole: whole, cost=0, size=0, index=index)
